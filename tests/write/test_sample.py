"""Saving from Python. ``tests/cli`` covers the formats and the guards through the command."""

import os

import anndata
import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr

from dask_sampling import balanced_indices, open_array, save_sample
from tests.arrays import assert_same, positional
from tests.labels.cells import CELLS, X, write_cells


@pytest.mark.parametrize("block", ["100kB", "1MiB", "2.5MB", "64MB"])
@pytest.mark.parametrize("shape", [(3000, 256), (3, 300_000), (700_000,)])
def test_blocks_of_any_size_fill_the_chunks_of_a_store(tmp_path, shape, block):
    values = positional(shape, ">f4")
    selection = balanced_indices(np.zeros(len(values), int), len(values) - 1, rng=0)
    with dask.config.set({"array.chunk-size": block}):
        save_sample(tmp_path / "out.zarr", values, selection)
    stored = zarr.open_group(tmp_path / "out.zarr", mode="r")
    assert_same(stored["rows"][...], values[selection.indices])


def test_sparse_rows_grow_over_several_chunks(tmp_path):
    dense = positional((500, 400), "f4")
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.csr_matrix(dense))
    selection = balanced_indices(np.arange(500) % 2, 450, rng=0)
    with dask.config.set({"array.chunk-size": "300kB"}):
        save_sample(tmp_path / "out.zarr", tmp_path / "x.npz", selection)
    found = open_array(tmp_path / "out.zarr", "rows").compute()
    assert_same(found.toarray(), dense[selection.indices])


def test_cells_are_saved_from_a_path(tmp_path):
    selection = balanced_indices(np.arange(12) % 2, 4, rng=0)
    path = write_cells(tmp_path / "cells.h5ad", "current")
    save_sample(tmp_path / "out.h5ad", path, selection)
    small = anndata.read_h5ad(tmp_path / "out.h5ad")
    assert list(small.obs_names) == [CELLS[row] for row in selection]
    assert_same(small.X.toarray(), X[selection.indices])


def test_saving_guards_its_target_in_the_words_of_python(tmp_path):
    path, selection = tmp_path / "x.npz", balanced_indices([0, 0, 1], 2, rng=0)
    np.savez(path, x=np.arange(3))
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="Pass overwrite=True"):
        save_sample(path, np.arange(3), selection)
    with pytest.raises(FileExistsError, match="would change the input"):
        save_sample(path, path, selection, overwrite=True)
    with pytest.raises(ValueError, match="Only AnnData"):
        save_sample(tmp_path / "out.h5ad", np.arange(3), selection)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, ["x.npz"])


def test_a_shuffled_selection_is_saved_in_ascending_order_beside_its_labels(tmp_path):
    values, labels = positional((3, 40), "i4"), np.arange(40) % 7 // 5
    selection = balanced_indices(labels, 30, order="shuffle", oversample=True, rng=0)
    for data in (values, da.from_array(values, chunks=7) + 0):
        save_sample(tmp_path / "out.npz", data, selection, axis=1, overwrite=True)
        with np.load(tmp_path / "out.npz") as saved:
            rows = np.sort(selection.indices)
            assert_same(saved["indices"], rows)
            assert_same(saved["rows"], values.T[rows])
            assert_same(saved["labels"], labels[rows])
            assert_same(saved["weights"], (selection.sizes / selection.counts)[labels[rows]])


def test_pixels_are_saved_first_and_follow_the_names_of_dimensions(tmp_path):
    cube = xr.DataArray(positional((2, 4, 4), "f4"), {"y": range(4)}, ("band", "y", "x"))
    land = (cube[0] % 3).T
    selection = balanced_indices(land, 6, rng=0)
    save_sample(tmp_path / "out.npz", cube, selection)
    x, y = selection.coords
    assert_same(np.load(tmp_path / "out.npz")["rows"], cube.values[:, y, x].T)
    with pytest.raises(ValueError, match="opposite 'y'"):
        save_sample(tmp_path / "no.npz", cube[:, ::-1], selection)


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        (balanced_indices([0, 1], 2), {}, "2 labels, but axis 0 of data has length 3"),
        ([0, 1], {}, "must be a Selection"),
        (balanced_indices([0, 1, 1], 2), {"columns": [0]}, "not an AnnData. Leave columns out"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_written(tmp_path, rows, options, words):
    with pytest.raises(ValueError, match=words):
        save_sample(tmp_path / "out.h5", np.eye(3), rows, **options)
    assert not os.listdir(tmp_path)

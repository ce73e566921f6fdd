"""Saving from Python. ``tests/cli`` covers the formats and the guards through the command."""

import os

import anndata
import dask
import numpy as np
import pytest
import scipy.sparse
import zarr

from dask_sampling import balanced_indices, open_array
from dask_sampling.write.sample import SampleWriter
from tests.arrays import assert_same, positional
from tests.labels.cells import CELLS, X, write_cells


@pytest.mark.parametrize("block", ["100kB", "1MiB", "2.5MB", "64MB"])
@pytest.mark.parametrize("shape", [(3000, 256), (3, 300_000), (700_000,)])
def test_blocks_of_any_size_fill_the_chunks_of_a_store(tmp_path, shape, block):
    values = positional(shape, ">f4")
    selection = balanced_indices(np.zeros(len(values), int), len(values) - 1, rng=0)
    with dask.config.set({"array.chunk-size": block}):
        SampleWriter.of(tmp_path / "out.zarr", values).save(selection)
    stored = zarr.open_group(tmp_path / "out.zarr", mode="r")
    assert_same(stored["rows"][...], values[selection.indices])


def test_sparse_rows_grow_over_several_chunks(tmp_path):
    dense = positional((500, 400), "f4")
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.csr_matrix(dense))
    selection = balanced_indices(np.arange(500) % 2, 450, rng=0)
    with dask.config.set({"array.chunk-size": "300kB"}):
        SampleWriter.of(tmp_path / "out.zarr", tmp_path / "x.npz").save(selection)
    found = open_array(tmp_path / "out.zarr", "rows").compute()
    assert_same(found.toarray(), dense[selection.indices])


def test_cells_are_saved_from_a_path(tmp_path):
    selection = balanced_indices(np.arange(12) % 2, 4, rng=0)
    path = write_cells(tmp_path / "cells.h5ad", "current")
    SampleWriter.of(tmp_path / "out.h5ad", path).save(selection)
    small = anndata.read_h5ad(tmp_path / "out.h5ad")
    assert list(small.obs_names) == [CELLS[row] for row in selection]
    assert_same(small.X.toarray(), X[selection.indices])


def test_saving_guards_its_target_in_the_words_of_python(tmp_path):
    path, selection = tmp_path / "x.npz", balanced_indices([0, 0, 1], 2, rng=0)
    np.savez(path, x=np.arange(3))
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="Pass overwrite=True"):
        SampleWriter.of(path, np.arange(3)).save(selection)
    with pytest.raises(FileExistsError, match="would change the input"):
        SampleWriter.of(path, path, overwrite=True).save(selection)
    with pytest.raises(ValueError, match="one AnnData file"):
        SampleWriter.of(tmp_path / "out.h5ad", np.arange(3))
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, ["x.npz"])

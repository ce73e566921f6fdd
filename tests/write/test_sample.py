"""Saving from Python. ``tests/cli`` covers the formats and the guards through the command."""

import os

import anndata
import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr
from dask.callbacks import Callback

from dask_sampling import balanced_indices, open_array, read_labels, save_sample, take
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


def held_by_xarray(path):
    return xr.open_dataset(path, engine="h5netcdf")["when"]


HIDDEN = {
    "a sample": lambda path: take(open_array(path, "x"), [2, 1, 0]),
    "a lock": lambda path: da.from_array(h5py.File(path)["x"], lock=True),
    "a computation": lambda path: open_array(path, "x").cumsum(0),
    "a closure": lambda path: da.from_delayed(
        dask.delayed(lambda: h5py.File(path)["x"][:])(), (3,), "i8"
    ),
    "times": held_by_xarray,
    "chunked times": lambda path: held_by_xarray(path).chunk(),
}


@pytest.mark.parametrize("is_a_sample", [False, True])
@pytest.mark.parametrize("hide", HIDDEN.values(), ids=HIDDEN)
def test_an_input_is_not_replaced_whatever_it_is_behind(tmp_path, hide, is_a_sample):
    path, selection = tmp_path / "in.h5", balanced_indices([0, 1, 2], 3)
    record = dict.fromkeys(
        ["format_version", "seed", "indices", "origin"] if is_a_sample else [], 1
    )
    times = np.arange(3).astype("M8[D]").astype("M8[ns]")
    xr.Dataset({"x": ("n", [4, 5, 6]), "when": ("n", times), **record}).to_netcdf(
        path, engine="h5netcdf"
    )
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="would change the input"):
        save_sample(path, hide(path), selection, overwrite=True)
    assert path.read_bytes() == before


def test_a_view_of_backed_cells_does_not_replace_its_file(tmp_path):
    path = write_cells(tmp_path / "cells.h5ad", "current")
    view = anndata.read_h5ad(path, backed="r")[:, :1]
    with pytest.raises(FileExistsError, match="would change the input"):
        save_sample(path, view, balanced_indices(np.arange(12) % 2, 4), overwrite=True)


def test_data_of_unknown_inputs_replaces_only_a_saved_sample(tmp_path):
    path, selection, computed = (
        tmp_path / "a.npz",
        balanced_indices([0, 1, 2], 3),
        da.arange(3).cumsum(0),
    )
    np.savez(path, x=[1])
    with pytest.raises(FileExistsError, match="only an earlier saved sample"):
        save_sample(path, computed, selection, overwrite=True)
    save_sample(path, np.arange(3), selection, overwrite=True)
    save_sample(path, computed, selection, overwrite=True)
    assert np.load(path)["rows"].tolist() == [0, 1, 3]


def test_masked_values_are_saved_as_nan_or_refused(tmp_path):
    selection = balanced_indices([0, 1, 2], 3)
    save_sample(tmp_path / "a.npz", np.ma.masked_equal([1.0, -9, 3], -9), selection)
    assert_same(np.load(tmp_path / "a.npz")["rows"], np.array([1, np.nan, 3]))
    save_sample(tmp_path / "b.npz", np.ma.masked_equal([1, 2, 3], -9), selection)
    with pytest.raises(ValueError, match="masked values"):
        save_sample(tmp_path / "c.h5", np.ma.masked_equal([1, -9, 3], -9), selection)
    assert sorted(os.listdir(tmp_path)) == ["a.npz", "b.npz"]


@pytest.mark.parametrize("suffix", [".h5", ".zarr"])
def test_packed_values_are_saved_with_what_unpacks_them(tmp_path, suffix):
    path, selection = tmp_path / "t.nc", balanced_indices([0, 1, 2], 3)
    values = xr.DataArray([20.5, np.nan, 7], dims="n", attrs={"units": "degC"}, name="t")
    packing = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 1.0, "_FillValue": -1}
    values.to_netcdf(path, engine="h5netcdf", encoding={"t": packing})
    undecoded = xr.open_dataarray(path, engine="h5netcdf", decode_cf=False)
    for data in (open_array(path, "t"), open_array(path, "t")[::1, None][:, 0], undecoded):
        save_sample(tmp_path / f"out{suffix}", data, selection, overwrite=True)
        opener = h5py.File if suffix == ".h5" else zarr.open_group
        rows = opener(tmp_path / f"out{suffix}", mode="r")["rows"]
        stored = xr.Dataset({"t": ("n", rows[...], dict(rows.attrs))})
        xr.testing.assert_identical(xr.decode_cf(stored)["t"], values)
        with pytest.raises(ValueError, match=r"packed.*\.h5"):
            save_sample(tmp_path / "out.npz", data, selection)
    save_sample(tmp_path / "scaled.h5", open_array(path, "t") * 0.5, selection)
    assert not h5py.File(tmp_path / "scaled.h5")["rows"].attrs


def test_a_fill_value_in_the_sample_needs_a_format_that_can_name_it(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=[1, -9, 3]).attrs["_FillValue"] = -9
    save_sample(tmp_path / "a.npz", tmp_path / "x.h5", balanced_indices([0, 1, 2], exclude=[1]))
    with pytest.raises(ValueError, match="stored as -9"):
        save_sample(tmp_path / "b.npz", tmp_path / "x.h5", balanced_indices([0, 1, 2]))


def test_a_file_that_is_replaced_during_a_save_fails_it(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((1000, 8)))
    np.save(tmp_path / "new.npy", np.ones((1000, 8)))

    def replace_once(*_):
        if (tmp_path / "new.npy").exists():
            os.replace(tmp_path / "new.npy", tmp_path / "x.npy")

    with (
        dask.config.set({"array.chunk-size": "4KiB"}),
        Callback(finish=replace_once),
        pytest.raises(OSError, match="changed"),
    ):
        save_sample(tmp_path / "out.h5", tmp_path / "x.npy", balanced_indices(np.arange(1000) % 2))
    assert os.listdir(tmp_path) == ["x.npy"]


@pytest.mark.parametrize("read", [read_labels, open_array])
def test_the_file_of_the_labels_is_an_input_too(tmp_path, read):
    with h5py.File(tmp_path / "labels.h5", "w") as file:
        file["y"] = [0, 1, 2]
    selection = balanced_indices(read(tmp_path / "labels.h5", "y"))
    with pytest.raises(FileExistsError, match="would change the input"):
        save_sample(tmp_path / "labels.h5", np.arange(3), selection, overwrite=True)


def test_a_store_that_is_one_array_keeps_its_packing(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=np.arange(3), attributes={"scale_factor": 0.5})
    for data in (tmp_path / "x.zarr", da.from_zarr(tmp_path / "x.zarr")):
        save_sample(tmp_path / "out.h5", data, balanced_indices([0, 1, 2]), overwrite=True)
        with h5py.File(tmp_path / "out.h5") as file:
            assert dict(file["rows"].attrs) == {"scale_factor": 0.5}

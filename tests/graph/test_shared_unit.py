"""``share_chunks=True`` finds the unit that is really decoded, also through views."""

import blosc2
import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr

from dask_sampling import balanced_indices, balanced_take, explain, open_array, take, window_view
from tests.arrays import assert_same, positional
from tests.matrices import write_sparse

VALUES = positional((1200, 8), "f4")
OPTIONS = {"per_cluster": 4, "rng": 1}
UNIT = 30


def labels_of(*shape):
    return np.random.default_rng(0).integers(6, size=shape)


def hdf5(path, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=VALUES, **options)


def npy(path):
    with open(path, "wb") as file:
        np.save(file, VALUES)


PACKED = {
    "chunk": lambda path: hdf5(path, chunks=(UNIT, 4), compression="gzip"),
    "shard": lambda path: zarr.create_array(path, data=VALUES, chunks=(UNIT, 4), shards=(300, 8)),
    "block": lambda path: blosc2.asarray(
        VALUES, chunks=(300, 8), blocks=(UNIT, 4), urlpath=str(path)
    ),
    "sparse": lambda path: write_sparse(
        path, scipy.sparse.csr_matrix(VALUES), chunks=(8 * UNIT,), compression="gzip"
    ),
}
PLAIN = {
    "contiguous": hdf5,
    "uncompressed chunks": lambda path: hdf5(path, chunks=(UNIT, 4)),
    "npy": npy,
    "sparse": lambda path: write_sparse(path, scipy.sparse.csr_matrix(VALUES)),
}
# A view, the axis on which the stored rows then lie, and how many of them share a unit.
VIEWS = {
    "itself": (lambda a: a, 0, UNIT),
    "slice": (lambda a: a[300:900, 2:], 0, UNIT),
    "step": (lambda a: a[::3], 0, UNIT // 3),
    "backwards": (lambda a: a[::-2], 0, UNIT // 2),
    "step over units": (lambda a: a[::UNIT], 0, None),
    "transpose": (lambda a: a.T, 1, UNIT),
    "elementwise": (lambda a: (a * 2).astype("f8"), 0, UNIT),
    "rechunk": (lambda a: a.rechunk((500, -1)), 0, UNIT),
    "join": (lambda a: da.concatenate([a, a[:600]]), 0, UNIT),
    "join of columns": (lambda a: da.concatenate([a, a], axis=1), 0, UNIT),
    "chain": (lambda a: (da.concatenate([a, a])[::2] * 2).T, 1, UNIT // 2),
    "windows": (lambda a: window_view(a, 3), 0, UNIT),
    "windows of a step": (lambda a: window_view(a[::2], 3), 0, UNIT // 2),
}
DENSE_VIEWS = {
    "column": (lambda a: a[:, 3], 0, UNIT),
    "stack": (lambda a: da.stack([a, a]), 1, UNIT),
    "xarray": (lambda a: xr.DataArray(a, dims=("t", "c")).isel(t=slice(0, None, 2)).T, 1, 15),
}


def opened(tmp_path, write):
    write(tmp_path / "data")
    return open_array(tmp_path / "data")


def dense(sample):
    rows = sample.compute()
    return rows.toarray() if scipy.sparse.issparse(rows) else rows


def assert_shares(darr, axis, unit):
    labels = labels_of(darr.shape[axis])
    expected = balanced_indices(labels, share_chunks=unit, **OPTIONS)
    sample = balanced_take(darr, labels, axis=axis, share_chunks=True, **OPTIONS)
    assert_same(dense(sample), dense(take(darr, expected, axis=axis)))
    if axis == 0:
        assert balanced_indices(labels, share_chunks=darr).chunk_shape == (unit and (unit,))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("layout", PACKED)
def test_the_decoded_unit_is_found_through_a_view(tmp_path, layout, view):
    change, axis, unit = VIEWS[view]
    assert_shares(change(opened(tmp_path, PACKED[layout])), axis, unit)


@pytest.mark.parametrize("view", DENSE_VIEWS)
@pytest.mark.parametrize("layout", ["chunk", "shard", "block"])
def test_the_decoded_unit_is_found_through_a_view_with_other_axes(tmp_path, layout, view):
    change, axis, unit = DENSE_VIEWS[view]
    assert_shares(change(opened(tmp_path, PACKED[layout])), axis, unit)


@pytest.mark.parametrize("layout", PLAIN)
def test_an_uncompressed_file_has_nothing_to_share_through_any_view(tmp_path, layout):
    darr = opened(tmp_path, PLAIN[layout])
    for change, axis, _ in VIEWS.values():
        assert_shares(change(darr), axis, None)


@pytest.mark.parametrize("layout", ["chunk", "shard", "block"])
def test_a_raster_and_its_patches_share_both_axes_of_the_unit(tmp_path, layout):
    darr, labels = opened(tmp_path, PACKED[layout]).T, labels_of(8, 1200)
    ys, xs = balanced_indices(labels, share_chunks=(4, UNIT), **OPTIONS).coords
    options = {"axis": (0, 1), "share_chunks": True, **OPTIONS}
    assert_same(balanced_take(darr, labels, **options).compute(), VALUES.T[ys, xs])
    patches = balanced_take(window_view(darr, (3, 3), axis=(0, 1)), labels, **options)
    assert_same(patches.compute()[:, 1, 1], VALUES.T[ys, xs])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("chunks", [None, {}, {"t": 600}], ids=["lazy", "stored", "blocks"])
@pytest.mark.parametrize(
    ("engine", "encoding", "unit"),
    [
        ("zarr", {"chunks": (UNIT, 4), "shards": (300, 8)}, UNIT),
        ("h5netcdf", {"chunksizes": (UNIT, 4), "zlib": True}, UNIT),
        ("h5netcdf", {}, None),
    ],
)
def test_xarray_shares_the_unit_of_its_file(tmp_path, engine, encoding, unit, chunks):
    data, path = xr.Dataset({"x": (("t", "c"), VALUES)}), tmp_path / "data"
    if engine == "zarr":
        data.to_zarr(path, encoding={"x": encoding})
    else:
        data.to_netcdf(path, engine=engine, encoding={"x": encoding})
    with xr.open_dataset(path, engine=engine, chunks=chunks) as dataset:
        assert_shares(dataset.x, 0, unit)
        assert_shares(dataset.x.isel(t=slice(None, None, 3)).T, 1, unit and unit // 3)


def test_several_files_share_the_unit_of_the_first(tmp_path):
    PACKED["chunk"](tmp_path / "a.h5")
    hdf5(tmp_path / "b.h5", chunks=(100, 8), compression="gzip")
    assert_shares(open_array([tmp_path / "a.h5", tmp_path / "b.h5"], "x"), 0, UNIT)


def test_the_general_path_shares_its_first_block_and_not_the_stored_chunk(tmp_path):
    blocks = opened(tmp_path, PACKED["chunk"]).rechunk(((200, 1000), -1))
    darr = blocks.map_blocks(np.cumsum, axis=0, dtype="f4")
    assert explain(take(darr, [0])).path == "general"
    assert_shares(darr, 0, 200)
    assert_shares(darr.T, 1, 200)
    assert_shares(darr[::2], 0, 100)


def test_a_contiguous_dataset_that_h5py_reads_has_nothing_to_share(tmp_path):
    with h5py.File(tmp_path / "text.h5", "w") as file:
        file["x"] = np.arange(9000).astype(str).astype(object)
    darr, labels = open_array(tmp_path / "text.h5"), np.arange(9000) % 7
    assert balanced_indices(labels, 20, share_chunks=darr).chunk_shape is None

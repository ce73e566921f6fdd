"""Changes that leave no trace in an array's own metadata are errors too."""

import os
import shutil
import time

import dask
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

from dask_sampling import SamplingError, iter_batches, open_array, take
from tests.arrays import assert_same, positional

VALUES = positional((400, 50)) + 1
ROWS = [399, 0, 137]
ZARR_LAYOUTS = {
    "format 2": {"zarr_format": 2},
    "format 3": {},
    "shards": {"shards": (200, 50)},
    "read by zarr": {"zarr_format": 2, "compressors": {"id": "bz2"}},
}


def wait_for_the_clock():
    time.sleep(0.02)  # A file's times move in ticks.


@pytest.fixture(params=ZARR_LAYOUTS)
def stored(request, tmp_path):
    options = ZARR_LAYOUTS[request.param]
    array = zarr.create_array(
        tmp_path / "x.zarr", shape=VALUES.shape, dtype=VALUES.dtype, chunks=(100, 50), **options
    )
    array[...] = VALUES
    return array


@pytest.fixture
def small_blocks():
    with dask.config.set({"array.chunk-size": "8KiB"}):
        yield


@pytest.mark.usefixtures("small_blocks")
def test_a_chunk_deleted_during_a_loop_of_batches_is_an_error(stored, tmp_path):
    batches = iter_batches(tmp_path / "x.zarr", np.arange(400) % 2, 4, n_batches=99, rng=0)
    next(batches)
    wait_for_the_clock()
    stored[...] = 0  # zarr deletes a chunk that holds nothing but the fill value.
    given = []
    with pytest.raises(SamplingError, match=r"x\.zarr.* changed while"):
        given.extend(rows for rows, _ in batches)
    assert all(rows.all() for rows in given)


@pytest.mark.usefixtures("small_blocks")
def test_a_folder_of_chunks_deleted_during_a_sample_is_an_error(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=VALUES, chunks=(100, 50))
    sample = take(tmp_path / "x.zarr", np.arange(400))
    wait_for_the_clock()
    shutil.rmtree(tmp_path / "x.zarr/c")
    with pytest.raises(SamplingError, match=r"x\.zarr changed while"):
        sample.compute()


@pytest.mark.usefixtures("small_blocks")
def test_a_chunk_that_was_absent_from_the_start_holds_the_fill_value(stored, tmp_path):
    stored[200:] = 0
    sample = take(tmp_path / "x.zarr", np.arange(400))
    wait_for_the_clock()
    (tmp_path / "notes.txt").write_text("beside the store")
    assert_same(sample.compute(), stored[...])


def write_hdf5(path, values, *, before=0, **options):
    with h5py.File(path, "w", **options) as file:
        file["other"], file["x"] = np.zeros(before), values
    return path


@pytest.mark.parametrize("by_path", [False, True])
def test_a_file_rewritten_behind_an_open_handle_is_an_error(tmp_path, by_path):
    path, new = write_hdf5(tmp_path / "x.h5", VALUES), tmp_path / "new.h5"
    write_hdf5(new, -VALUES, before=100)
    with h5py.File(path) as file:
        dataset = file["x"]
        path.write_bytes(new.read_bytes())
        with pytest.raises(SamplingError, match="while h5py has it open"):
            open_array(path, "x") if by_path else open_array(dataset)
    assert_same(take(open_array(path, "x"), ROWS).compute(), -VALUES[ROWS])


def test_a_rewrite_of_the_same_size_behind_a_handle_that_was_used_is_an_error(tmp_path):
    path, new = write_hdf5(tmp_path / "x.h5", VALUES), tmp_path / "new.h5"
    write_hdf5(new, VALUES.reshape(200, 100))
    assert path.stat().st_size == new.stat().st_size
    with h5py.File(path) as file:
        open_array(file["x"])
        path.write_bytes(new.read_bytes())
        with pytest.raises(SamplingError, match="while h5py has it open"):
            open_array(file["x"])


def test_a_file_rewritten_while_xarray_has_it_open_is_an_error(tmp_path):
    for name, length in [("x.nc", 100), ("new.nc", 10_000)]:
        xr.Dataset({"t": ("time", np.arange(length))}).to_netcdf(tmp_path / name, engine="h5netcdf")
    with xr.open_dataset(tmp_path / "x.nc", engine="h5netcdf", chunks={}) as data:
        shutil.copyfile(tmp_path / "new.nc", tmp_path / "x.nc")
        with pytest.raises(SamplingError, match="while h5py has it open"):
            take(data.t, [5]).compute()


@pytest.mark.parametrize("user_block", [0, 512])
@pytest.mark.parametrize("tail", [b"", b"bytes after the end"])
def test_an_open_handle_of_an_unchanged_file_is_read(tmp_path, user_block, tail):
    path = write_hdf5(tmp_path / "x.h5", VALUES, userblock_size=user_block)
    path.write_bytes(path.read_bytes() + tail)
    with h5py.File(path) as file:
        open_array(file["x"])
        os.chmod(path, 0o400)
        assert_same(take(file["x"], ROWS).compute(), VALUES[ROWS])

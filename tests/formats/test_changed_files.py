"""A file that changes, goes or is damaged gives its right rows or an error, never fill values."""

import os
import shutil
import time

import dask
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from dask.callbacks import Callback

from dask_sampling import SamplingError, iter_batches, open_array, take
from tests.arrays import assert_same, positional
from tests.catalogue import LAYOUTS

VALUES = positional((400, 50))
ROWS = [399, 0, 137, 137, 212]
NAMES = [
    *["npy", "hdf5-contiguous", "hdf5-gzip", "hdf5-latest", "hdf5-lzf", "zarr2-blosc", "zarr2-bz2"],
    *["zarr3-zstd", "zarr3-shards", "zarr3-raw-big-endian", "zarr3-zip", "blosc2", "blosc2-folder"],
]


class File:
    def __init__(self, name, folder):
        self.layout, self.path = LAYOUTS[name], folder / "the-file"
        self.write(VALUES)

    def write(self, values, chunks=(100, 50)):
        for old in self.path.parent.iterdir():
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        self.layout.write(self.path, values, chunks)

    def open(self):
        return open_array(self.path, self.layout.dataset)

    def data_files(self):
        if not self.path.is_dir():
            return [self.path]
        files = (each for each in self.path.rglob("*") if each.is_file())
        return [each for each in files if each.name[0].isdigit()]


@pytest.fixture(params=NAMES)
def file(request, tmp_path):
    return File(request.param, tmp_path)


def assert_refused(sample):
    with pytest.raises(SamplingError, match="the-file") as raised:
        sample.compute()
    assert isinstance(raised.value, OSError)


def test_a_file_rewritten_between_two_samples_gives_its_new_rows(file):
    darr = file.open()
    first = take(darr, ROWS)
    assert_same(first.compute(), VALUES[ROWS])
    file.write(-VALUES, chunks=(33, 7))
    second = take(darr, ROWS)
    assert second.name != first.name
    assert_same(second.compute(), -VALUES[ROWS])
    assert_same(first.compute(), -VALUES[ROWS])


@pytest.mark.parametrize("values", [VALUES[:-1], VALUES.astype("f4")])
def test_a_new_shape_or_dtype_is_an_error(file, values):
    sample = take(file.open(), ROWS)
    file.write(values)
    with pytest.raises(SamplingError, match=r"the-file.* has changed"):
        sample.compute()


def test_rows_of_two_versions_are_never_joined(file):
    sample, later = take(file.open(), [0, 399], parallelism=2), [-VALUES]
    with (
        Callback(posttask=lambda *state: later and file.write(later.pop())),
        pytest.raises(SamplingError, match="replaced"),
    ):
        sample.compute(scheduler="sync")


def test_a_relative_path_survives_a_change_of_directory(file, monkeypatch):
    monkeypatch.chdir(file.path.parent)
    darr = open_array(file.path.name, file.layout.dataset)
    monkeypatch.chdir("..")
    assert_same(take(darr, ROWS).compute(), VALUES[ROWS])


def test_a_file_that_has_gone_is_an_error(file):
    darr = file.open()
    sample = take(darr, ROWS)
    file.path.rename(file.path.with_name("other"))
    assert_refused(sample)
    assert_refused(darr)
    with pytest.raises(FileNotFoundError, match="the-file"):
        take(darr, ROWS)


@pytest.mark.parametrize("share", [0, 0.6])
def test_a_truncated_file_is_an_error(file, share):
    sample = take(file.open(), ROWS)
    for each in file.data_files():
        os.truncate(each, int(each.stat().st_size * share))
    assert_refused(sample)


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 0x55
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["hdf5-gzip", "hdf5-gzip-fletcher32", "hdf5-latest"])
@pytest.mark.parametrize("share", [0, 0.5, 0.9999])
def test_a_damaged_hdf5_chunk_is_an_error(tmp_path, name, share):
    file = File(name, tmp_path)
    with h5py.File(file.path) as stored:
        chunk = stored[file.layout.dataset].id.get_chunk_info(0)
    flip(file.path, chunk.byte_offset + int(chunk.size * share))
    assert_refused(take(file.open(), ROWS))


@pytest.mark.parametrize(
    ("name", "position"),
    [
        ("zarr3-zstd", 0),
        ("zarr3-in-group", -1),
        ("zarr3-blosc-crc32c", 100),
        ("zarr3-gzip-transposed", -6),
        ("zarr3-shards", -10),
        ("zarr3-shards-index-first", 7),
        ("zarr2-blosc", 5),
        ("zarr2-blosc", 19),
        ("zarr2-bz2", 40),
    ],
)
def test_a_damaged_zarr_chunk_or_shard_index_is_an_error(tmp_path, name, position):
    file = File(name, tmp_path)
    for each in file.data_files():
        flip(each, position)
    assert_refused(take(file.open(), ROWS))


def test_a_failed_zip_checksum_is_an_error(tmp_path):
    file = File("zarr2-zip-deflated", tmp_path)
    flip(file.path, file.path.read_bytes().index(b"0.0") + 100)
    assert_refused(take(file.open(), ROWS))


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b"", "empty"),
        (b"a,b\n1,2\n" * 200, "no array file"),
        (b"CDF\x01" + bytes(99), "nccopy"),
        (b"\x93NUMPY\x01\x00\x10\x00{'descr': (", "header"),
        (b"\x89HDF\r\n\x1a\n" + bytes(30), "HDF5"),
        (b"\x9e\xa8b2frame\x00\xd2", "Blosc2"),
        (b"PK\x03\x04" + bytes(30), "zip"),
    ],
)
def test_a_file_that_is_no_array_is_an_error(tmp_path, content, advice):
    (tmp_path / "the-file").write_bytes(content)
    with pytest.raises(SamplingError, match=f"the-file.*{advice}"):
        open_array(tmp_path / "the-file")


def test_an_object_npy_is_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}, []], object))
    with pytest.raises(ValueError, match=r"objects\.npy.*unpickling"):
        open_array(tmp_path / "objects.npy")


@pytest.mark.parametrize("step", [lambda x: x, lambda x: x.map_blocks(np.copy)])
def test_the_blocks_of_a_sample_are_of_one_version(file, step):
    darr = step(file.open())
    file.write(VALUES + 1)
    with dask.config.set({"array.chunk-size": "4KiB"}):
        sample = take(darr, np.arange(400))
    first = sample.blocks[0].compute()
    assert_same(first, VALUES[: len(first)] + 1)
    file.write(-VALUES)
    assert_refused(sample.blocks[-1])


def rewrite_chunks(file):
    zarr.open_array(file.path, path=file.layout.dataset or "", mode="r+")[...] = -VALUES


def rewrite_through_h5py(file):
    file.handle = h5py.File(file.path, "r+")
    file.handle[file.layout.dataset][...] = -VALUES


REWRITES = [
    *((name, lambda file: file.write(-VALUES)) for name in ("npy", "hdf5-gzip", "zarr3-zstd")),
    ("hdf5-contiguous", rewrite_through_h5py),
]


@pytest.mark.parametrize(
    ("name", "change", "step"),
    [
        *((*each, lambda x: x) for each in [*REWRITES, ("zarr3-shards", rewrite_chunks)]),
        *((*each, lambda x: {"x": x.map_blocks(np.copy)}) for each in REWRITES),
    ],
)
def test_a_loop_of_batches_never_gives_rows_of_a_later_version(tmp_path, name, change, step):
    file = File(name, tmp_path)
    with dask.config.set({"array.chunk-size": "8KiB"}):
        batches = iter_batches(step(file.open()), np.arange(400) % 2, 4, n_batches=99, rng=0)
        next(batches)
        time.sleep(0.02)  # A file's times move in ticks.
        change(file)
        given = []
        with pytest.raises(SamplingError, match="the-file"):
            given.extend(rows["x"] if isinstance(rows, dict) else rows for rows, _ in batches)
    assert all((rows >= 0).all() for rows in given)


@pytest.mark.parametrize("kind", ["h5netcdf", "netcdf4", "zarr"])
@pytest.mark.parametrize("is_planned", [False, True])
def test_new_bytes_are_never_unpacked_with_an_old_scale(tmp_path, kind, is_planned):
    def write(path, scale):
        data = xr.Dataset({"t": ("time", np.arange(100.0))})
        data.t.encoding = {"dtype": "i2", "scale_factor": scale, "_FillValue": -1}
        data.to_zarr(path, mode="w") if kind == "zarr" else data.to_netcdf(path, engine=kind)

    write(tmp_path / "old", 1.0)
    variable = xr.open_dataset(tmp_path / "old", engine=kind, chunks={}).t
    sample = take(variable, [5]) if is_planned else None
    write(tmp_path / "new", 0.01)
    (tmp_path / "old").rename(tmp_path / "gone")
    (tmp_path / "new").rename(tmp_path / "old")
    try:
        found = (sample if is_planned else take(variable, [5])).compute().tolist()
    except SamplingError:
        found = "refused"
    assert found in ("refused", [5])

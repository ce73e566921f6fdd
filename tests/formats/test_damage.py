"""Where a format's own library refuses a damaged file, we give the original rows or our error."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import blosc2
import h5py
import numpy as np
import pytest
import zarr

from dask_sampling import (
    SamplingError,
    balanced_indices,
    iter_batches,
    open_array,
    range_array,
    read_labels,
    take,
)
from tests.arrays import assert_same, positional
from tests.matrices import assert_same_matrix, sparse_values, write_sparse
from tests.specimens import SPECIMENS

VALUES = positional((1000, 4))


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


@pytest.mark.skipif(sys.platform != "linux", reason="the fuzzer forks, and caps memory")
@pytest.mark.parametrize(
    ("trials", "seed", "pattern"),
    [(30, 0, ""), (1, 1436, "blosc2-constants"), (1, 1109, "blosc2-batches")],
)
def test_no_parser_reads_past_random_damage(tmp_path, monkeypatch, trials, seed, pattern):
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)  # netCDF4 sets it, to another HDF5's
    command = [sys.executable, "-m", "tests.fuzz", tmp_path, str(trials), str(seed), pattern]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[2]).splitlines()
    results = {each["name"]: each for each in map(json.loads, lines)}
    faults = {name: each["faults"] for name, each in results.items()}
    assert faults == {name: [] for name in SPECIMENS if pattern in name}
    assert all(each["counts"].get("refused") for each in results.values())


@pytest.mark.parametrize("byte", [8, 16, 24], ids=["row", "column", "element"])
def test_a_damaged_chunk_key_is_no_unwritten_chunk(tmp_path, byte):
    path = tmp_path / "x.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(100, 4), compression="gzip")
    third_key = path.read_bytes().index(b"TREE\x01") + 24 + 2 * 40
    flip(path, third_key + byte)
    with pytest.raises(SamplingError, match="corrupt index"):
        take(path, [250, 3]).compute()


@pytest.mark.parametrize("blocks", [(50, 2), (25, 4), (50, 0), (0, 4)])
def test_blosc2_blocks_that_disagree_with_the_frame_are_refused(tmp_path, blocks):
    path = tmp_path / "x.b2nd"
    blosc2.asarray(VALUES, chunks=(200, 4), blocks=(50, 4), urlpath=str(path))
    true, false = (struct.pack(">BiBi", 0xD2, a, 0xD2, b) for a, b in [(50, 4), blocks])
    path.write_bytes(path.read_bytes().replace(true, false))
    with pytest.raises(SamplingError, match="corrupt"):
        take(path, [3, 777]).compute()


@pytest.mark.filterwarnings("ignore:.*stored chunk shape")
@pytest.mark.parametrize(("zarr_format", "name"), [(2, ".zarray"), (3, "zarr.json")])
def test_a_zarr_chunk_of_no_rows_is_refused(tmp_path, zarr_format, name):
    zarr.create_array(tmp_path, data=VALUES, chunks=(125, 4), zarr_format=zarr_format)
    (tmp_path / name).write_text((tmp_path / name).read_text().replace("125", "0"))
    with pytest.raises(SamplingError, match=r"corrupt|cannot be opened"):
        open_array(tmp_path)


def test_row_starts_that_wrapped_round_are_refused_but_spare_room_is_not(tmp_path):
    path, matrix = tmp_path / "x.h5", sparse_values((300, 40))
    write_sparse(path, matrix, chunks=(64,))
    with h5py.File(path, "r+") as file:
        for name in ("data", "indices"):
            file["X"][name].resize((matrix.nnz + 5,))
    assert_same_matrix(take(path, [299, 200]).compute(), matrix[[299, 200]])
    with h5py.File(path, "r+") as file:
        file["X/indptr"][150:] -= matrix.indptr[150]
    with pytest.raises(SamplingError, match="indptr does not ascend"):
        take(path, [200])


@pytest.mark.parametrize("rows", [100, 500_000])
def test_a_stored_npz_member_that_is_read_whole_is_verified(tmp_path, rows):
    path = tmp_path / "x.npz"
    np.savez(path, x=positional((rows, 4)))
    flip(path, rows * 8)
    for read in (lambda: open_array(path, chunks=rows // 4), lambda: take(path, np.arange(rows))):
        with pytest.raises(SamplingError, match="checksum"):
            read().compute()


@pytest.mark.parametrize("layout", [{"chunks": (10, 4), "shards": (250, 4)}, {"chunks": (250, 4)}])
def test_the_members_of_a_zipped_store_that_is_read_whole_are_verified(tmp_path, layout):
    path = tmp_path / "x.zip"
    with zarr.storage.ZipStore(path, mode="w") as store:
        zarr.create_array(store, data=VALUES, compressors=None, **layout)
    flip(path, path.read_bytes().index(VALUES[777].tobytes()))
    with pytest.raises(SamplingError, match="checksum"):
        open_array(path).compute()


@pytest.mark.parametrize(
    ("shape", "chunks", "act", "limit"),
    [
        ((10**18, 4), (10, 4), open_array, "30,000,000"),
        ((10**9, 4), (10, 4), lambda path: open_array(path, chunks=1), "30,000,000"),
        ((10**18, 100), (10, 4), open_array, r"2\*\*63"),
        ((10**18,), (1000,), read_labels, "1 TiB"),
        ((10**18,), (1000,), lambda path: balanced_indices(zarr.open_array(path)), "limit"),
        ((4, 10**15), (1, 1000), lambda path: take(path, [0]), "limit"),
        ((2**20, 10**9), (1, 10**6), lambda path: take(path, np.arange(2**20)), "1,000,000"),
    ],
)
def test_a_size_beyond_reason_is_refused_at_once(tmp_path, shape, chunks, act, limit):
    zarr.create_array(tmp_path / "x.zarr", shape=shape, chunks=chunks, dtype="i1")
    with pytest.raises(SamplingError, match=limit):
        act(tmp_path / "x.zarr")


def test_a_row_of_an_array_too_long_for_dask_is_read_from_its_path(tmp_path):
    stored = zarr.create_array(tmp_path / "x.zarr", shape=(10**18, 4), chunks=(10, 4), dtype="i4")
    stored[10**15] = VALUES[7]
    assert_same(take(tmp_path / "x.zarr", [10**15]).compute(), VALUES[[7]])


def test_a_batch_beyond_any_memory_is_refused_at_once():
    with pytest.raises(SamplingError, match="batch holds at most"):
        iter_batches(range_array(10), [0, 1] * 5, 10**11)

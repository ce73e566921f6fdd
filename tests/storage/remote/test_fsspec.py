"""Reads through other fsspec file systems, and chains of them."""

import uuid
import zipfile

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from dask_sampling import open_array, take
from tests.arrays import assert_same
from tests.stores import ROWS, VALUES, WRITERS, sample, write


@pytest.fixture
def in_memory():
    filesystem, root = fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}"

    def put(path):
        filesystem.put(str(path), f"{root}/{path.name}", recursive=True)
        return f"memory://{root}/{path.name}"

    yield put
    filesystem.rm(root, recursive=True)


@pytest.mark.parametrize("name", WRITERS)
def test_rows_are_those_of_the_local_file(name, in_memory, tmp_path):
    assert_same(sample(in_memory(write(tmp_path, name))), VALUES[ROWS])


def test_a_replaced_object_is_looked_up_again(in_memory, tmp_path):
    planned = take(open_array(in_memory(write(tmp_path, "hdf5-gzip"))), ROWS)
    in_memory(write(tmp_path, "hdf5-gzip", VALUES // 9))
    assert_same(planned.compute(), VALUES[ROWS] // 9)


def test_an_object_replaced_after_a_range_was_read_is_noticed(in_memory, tmp_path, monkeypatch):
    planned = take(open_array(in_memory(write(tmp_path, "npy"))), ROWS, parallelism=1)
    cat_file = MemoryFileSystem.cat_file

    def read_and_replace(*arguments, **options):
        monkeypatch.setattr(MemoryFileSystem, "cat_file", cat_file)
        content = cat_file(*arguments, **options)
        in_memory(write(tmp_path, "npy", -VALUES))
        return content

    monkeypatch.setattr(MemoryFileSystem, "cat_file", read_and_replace)
    assert_same(planned.compute(), -VALUES[ROWS])


def test_a_missing_chunk_is_fill_values(in_memory, tmp_path):
    path = write(tmp_path, "zarr")
    (path / "c/0/0").unlink()
    assert_same(sample(in_memory(path), rows=[5, 1005]), VALUES[[5, 1005]] * [[False], [True]])


def test_a_member_of_a_remote_zip_file_is_read_through_a_chain(http_server, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(write(tmp_path, "npy"), "inner/x.npy")
    assert_same(sample(f"zip://inner/x.npy::{http_server.url('a.zip')}"), VALUES[ROWS])


@pytest.mark.parametrize("status", [403, 500])
def test_a_failure_that_fsspec_calls_not_found_is_an_error(status, http_server, tmp_path):
    url = http_server.url(write(tmp_path, "zarr"))
    options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
    darr = open_array(f"simplecache::{url}", storage_options=options)
    assert_same(take(darr, [1005]).compute(), VALUES[[1005]])
    http_server.fault = lambda request: status if request.path.endswith("c/0/0") else None
    with pytest.raises(OSError, match=f"c/0/0 cannot be read.*{status}"):
        take(darr, [5]).compute()


def test_a_blocking_call_on_a_file_system_is_retried(http_server, tmp_path):
    write(tmp_path, "npy")
    http_server.folders = "page"
    http_server.fault = lambda seen: 503 if not seen.path and next(outage, False) else None
    outage = iter([True, True])
    assert_same(sample(http_server.url() + "np*"), VALUES[ROWS])
    assert not any(outage)
    with pytest.raises(FileNotFoundError, match="cannot be opened"):
        open_array(f"tar://npy::{http_server.url('absent.tar')}")

"""Caches and zip files in front of a URL."""

import zipfile

import numpy as np
import pytest

from dask_sampling import SamplingError, open_array, take
from tests.arrays import assert_same
from tests.memory import allocating_under
from tests.stores import ROWS, VALUES, sample, write

CACHES = ["simplecache", "filecache", "blockcache"]
HEAD = 1 << 16


@pytest.fixture
def cached(http_server, tmp_path):
    def opened(path, kind="simplecache", before=""):
        options = {kind: {"cache_storage": str(tmp_path / "cache")}}
        return open_array(f"{before}{kind}::{http_server.url(path)}", storage_options=options)

    return opened


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def write_large(folder):
    """Write a file of just over the 32 MiB that are fetched at once, which begins with VALUES."""
    path = folder / "npy"
    np.lib.format.open_memmap(path, "w+", VALUES.dtype, (84_000, 100))[: len(VALUES)] = VALUES
    return path


def zipped(folder, name, values=VALUES, compression=zipfile.ZIP_STORED):
    path = write(folder, name, values)
    with zipfile.ZipFile(folder / "a.zip", "w", compression, compresslevel=1) as archive:
        for file in path.rglob("*") if path.is_dir() else [path]:
            archive.write(file, f"inner/{file.relative_to(folder)}")
    return folder / "a.zip"


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("name", ["hdf5", "zarr-shards", "zarr-library"])
def test_a_cache_fetches_each_byte_once(name, kind, cached, http_server, tmp_path):
    path = write(tmp_path, name)
    size = bytes_in(tmp_path)
    assert_same(take(cached(path, kind), ROWS, parallelism=4).compute(), VALUES[ROWS])
    assert http_server.bytes_sent < size + 2 * HEAD
    http_server.reset_counts()
    assert_same(take(cached(path, kind), ROWS).compute(), VALUES[ROWS])
    assert http_server.bytes_sent < (HEAD + 50 if path.is_file() else 50)


def test_a_block_cache_fetches_only_the_blocks_that_are_read(cached, http_server, tmp_path):
    darr = cached(write(tmp_path, "npy"), "blockcache")
    rows = np.arange(2600, 2640)  # across the end of the first block
    assert_same(take(darr, rows).compute(), VALUES[rows])
    assert bytes_in(tmp_path / "cache") == 2 << 20


@pytest.mark.parametrize("ranges", [True, False])
def test_tasks_share_one_download_of_a_large_file(ranges, cached, http_server, tmp_path):
    http_server.ranges = ranges
    darr, rows = cached(write_large(tmp_path)), np.abs(ROWS)
    for copy in (tmp_path / "cache").glob("*/*"):
        copy.unlink()
    http_server.reset_counts()
    assert_same(take(darr, rows, parallelism=4).compute(num_workers=4), VALUES[rows])
    downloads = [seen for seen in http_server.requests if seen.headers.get("Range") != "bytes=0-0"]
    assert len(downloads) == (5 if ranges else 1)


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("name", ["npy", "hdf5-gzip", "zarr"])
def test_a_cache_never_gives_stale_rows(name, kind, cached, tmp_path):
    darr = cached(write(tmp_path, name), kind)
    assert_same(take(darr, [5]).compute(), VALUES[[5]])
    write(tmp_path, name, -VALUES)
    for array in (darr, cached(name, kind)):
        assert_same(take(array, [5, 7000]).compute(), -VALUES[[5, 7000]])
    assert bytes_in(tmp_path / "cache") < 1.2 * VALUES.nbytes


def test_an_object_that_tells_no_version_is_not_copied(cached, http_server, tmp_path):
    http_server.validator = None
    for values in (VALUES, -VALUES):
        assert_same(take(cached(write(tmp_path, "npy", values)), ROWS).compute(), values[ROWS])


def test_a_failed_download_leaves_no_copy(cached, http_server, tmp_path):
    path, second_batch = write_large(tmp_path), f"bytes={32 << 20}-"
    http_server.fault = lambda seen: 403 if second_batch in seen.headers.get("Range", "") else None
    with pytest.raises(OSError, match="403"):
        cached(path)
    assert bytes_in(tmp_path / "cache") == 0


def test_a_copy_that_is_cut_short_is_made_again(cached, tmp_path):
    darr = cached(write(tmp_path, "npy"))
    (copy,) = (tmp_path / "cache").glob("*/*.*")
    copy.write_bytes(b"")
    for _ in range(2):
        assert_same(take(darr, ROWS, parallelism=1).compute(), VALUES[ROWS])
    assert copy.read_bytes() == (tmp_path / "npy").read_bytes()


def test_options_reach_the_cache_and_the_server(http_server, tmp_path):
    http_server.fault = lambda seen: None if seen.headers.get("X-Key") == "open" else 401
    url, key = http_server.url(write(tmp_path, "npy")), {"headers": {"X-Key": "open"}}
    for options in ({"http": key}, {"target_options": key, "cache_storage": [tmp_path / "own"]}):
        assert_same(sample(f"filecache::{url}", options), VALUES[ROWS])
    assert bytes_in(tmp_path / "own") > VALUES.nbytes
    with pytest.raises(SamplingError, match="Choose another cache_storage"):
        sample(f"filecache::{url}", {"http": key, "cache_storage": tmp_path / "npy"})
    with pytest.raises(ValueError, match="Unpack the file"):
        sample(f"filecache::{url}", {"compression": "gzip"})


def test_workers_share_a_cache(cached, cluster, http_server, tmp_path):
    darr = cached(write(tmp_path, "hdf5"))
    http_server.reset_counts()
    assert_same(take(darr, ROWS, parallelism=2).compute(), VALUES[ROWS])
    assert http_server.bytes_sent < 50


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("name", ["hdf5", "zarr-shards"])
def test_a_member_of_a_cached_zip_file_follows_it(name, compression, cached, tmp_path):
    values = VALUES[:2100]
    darr = cached(zipped(tmp_path, name, values, compression), before=f"zip://inner/{name}::")
    assert_same(take(darr, [5, 2050]).compute(), values[[5, 2050]])
    zipped(tmp_path, name, -values, compression)
    assert_same(take(darr, [5, 2050]).compute(), -values[[5, 2050]])


def test_a_stored_member_costs_its_rows(http_server, tmp_path):
    darr = open_array(f"zip://inner/npy::{http_server.url(zipped(tmp_path, 'npy'))}")
    http_server.reset_counts()
    assert_same(take(darr, [7000]).compute(), VALUES[[7000]])
    assert http_server.bytes_sent < HEAD + 1000


def test_a_large_compressed_member_is_not_unpacked_into_memory(tmp_path):
    header = np.lib.format.header_data_from_array_1_0(VALUES) | {"shape": (680_050, 100)}
    with (
        zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("npy", "w") as member,
    ):
        np.lib.format.write_array_header_1_0(member, header)
        member.writelines([VALUES[:50].tobytes(), *[bytes(4_000_000)] * 68])  # over 256 MiB
    with allocating_under(50_000_000):
        found = sample(f"zip://npy::{tmp_path}/a.zip", rows=[49, 3])
    assert_same(found, VALUES[[49, 3]])


@pytest.mark.parametrize("archive", ["a.zip", "file:a.zip", "file://a.zip"])
@pytest.mark.parametrize("member", ["p1.npy", "p*.npy"])
def test_the_last_link_may_be_any_spelling_of_a_local_file(tmp_path, monkeypatch, archive, member):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", p1=VALUES[:3])
    (tmp_path / "a.npz").rename("a.zip")
    assert_same(sample(f"zip://{member}::{archive}", None, [2]), VALUES[[2]])


def test_a_glob_may_be_cached(http_server, tmp_path):
    http_server.folders = "page"
    for number in (1, 2):
        np.save(tmp_path / f"p{number}.npy", VALUES[number : number + 1])
    assert_same(sample(f"simplecache::{http_server.url()}p*.npy", None, [1, 0]), VALUES[[2, 1]])

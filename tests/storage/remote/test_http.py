"""Reads from a real HTTP server, well behaved and not."""

import gc
import multiprocessing
import shutil
import socket
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import zarr

from dask_sampling import SamplingError, explain, open_array, take
from tests.arrays import assert_same, positional
from tests.catalogue import LAYOUTS
from tests.stores import FILES, ROWS, VALUES, WRITERS, ZARRS, sample, write

IN_SEVERAL_FILES = {"hdf5-virtual", "hdf5-virtual-strided", "hdf5-linked", "blosc2-folder"}


@pytest.mark.parametrize("name", sorted(set(LAYOUTS) - IN_SEVERAL_FILES))
def test_every_layout_reads_as_it_does_locally(name, http_server, tmp_path):
    layout = LAYOUTS[name]
    values = layout.write(tmp_path / "a b#1", positional((150, 9, 11)), (40, 5, 8))
    darr = open_array(http_server.url("a b#1"), layout.dataset)
    assert_same(take(darr, [149, 0, 41, 41], parallelism=2).compute(), values[[149, 0, 41, 41]])
    assert_same(darr.compute(), values)
    assert {request.method for request in http_server.requests} == {"GET"}


@pytest.mark.parametrize("name", sorted(IN_SEVERAL_FILES))
def test_an_array_that_needs_files_beside_it_is_refused(name, http_server, tmp_path):
    layout = LAYOUTS[name]
    layout.write(tmp_path / "a", positional((150, 9)), (40, 5))
    with pytest.raises(SamplingError, match=http_server.url("a")):
        open_array(http_server.url("a"), layout.dataset)


@pytest.mark.parametrize("name", ["npy", "hdf5"])
def test_a_flat_file_costs_one_request_to_open_and_then_its_rows(name, http_server, tmp_path):
    darr = open_array(http_server.url(write(tmp_path, name)))
    assert len(http_server.requests) == 1
    http_server.reset_counts()
    (task,) = explain(take(darr, [1000, 4000, 7000]), analyze=True).tasks
    assert len(http_server.requests) == 3
    assert task.exec_stats.bytes_read == http_server.bytes_sent == 3 * 400


@pytest.mark.parametrize("refusal", [None, 400, 416, 501])
def test_a_shard_gives_its_index_with_its_size_if_the_server_can(refusal, http_server, tmp_path):
    darr = open_array(http_server.url(write(tmp_path, "zarr-shards")))
    http_server.fault = lambda seen: refusal if "=-" in seen.headers.get("Range", "") else None
    http_server.reset_counts()
    assert_same(take(darr, [5, 7000], parallelism=1).compute(), VALUES[[5, 7000]])
    of_shards = [seen for seen in http_server.requests if "/c/" in seen.path]
    assert len(of_shards) == (8 if refusal else 4)


@pytest.mark.parametrize("folders", [404, 403])
@pytest.mark.parametrize(
    ("store", "dataset", "trips"),
    [("a.zarr", None, [4, 2, 3]), ("a.zarr", "x", [5, 2, 3]), ("a", None, [1, 1, 2, 3])],
)
def test_round_trips_to_shards(store, dataset, trips, folders, http_server, tmp_path):
    """They are for the metadata, for the indexes, and for the chunks with the version check."""
    layout = {"chunks": (1000, 100), "shards": (2000, 100)}
    zarr.create_array(tmp_path / store, name=dataset, data=VALUES, **layout)
    # No request is answered until all of its trip have arrived, so none can wait for another.
    barriers = [each for n in trips for each in [threading.Barrier(n, timeout=10)] * n]

    def hold(request):
        barriers[request.number - 1].wait()

    http_server.fault, http_server.folders = hold, folders
    darr = open_array(http_server.url(store), dataset)
    assert_same(take(darr, [5, 7000], parallelism=1).compute(), VALUES[[5, 7000]])
    assert len(http_server.requests) == sum(trips)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_store_opens_in_one_trip_and_a_failed_guess_is_made_again(
    zarr_format, http_server, tmp_path
):
    zarr.create_array(tmp_path / "a.zarr", data=VALUES[:5], zarr_format=zarr_format)
    open_array(http_server.url("a.zarr"))
    assert len(http_server.requests) == 4
    http_server.reset_counts()
    http_server.fault = lambda request: 503 if request.number <= 4 else None
    assert_same(open_array(http_server.url("a.zarr")).compute(), VALUES[:5])


def test_a_file_may_be_named_like_a_store(http_server, tmp_path):
    write(tmp_path, "npy").rename(tmp_path / "a.zarr")
    assert_same(sample(http_server.url("a.zarr")), VALUES[ROWS])


def test_a_process_ends_cleanly_after_a_request_failed_inside_hdf5(http_server, tmp_path):
    url = http_server.url(write(tmp_path, "hdf5"))
    with open(tmp_path / "hdf5", "r+b") as file:
        file.seek(64)
        file.write((1 << 20).to_bytes(8, "little"))  # puts the root group past the first request
    http_server.fault = lambda seen: 403 if seen.number > 1 else None
    program = f"import dask_sampling; dask_sampling.open_array({url!r}, 'x')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, "403" in done.stderr) == (1, True)


def test_ranges_merge_across_wider_gaps_when_the_server_is_further(http_server, tmp_path):
    url, rows = http_server.url(write(tmp_path, "npy")), np.arange(2700, 5000, 200)

    def requests_at(delay):
        http_server.delay = delay
        darr = open_array(url, storage_options={"headers": {"X-Own-Connections": str(delay)}})
        http_server.reset_counts()
        assert_same(take(darr, rows, parallelism=1).compute(), VALUES[rows])
        return len(http_server.requests)

    assert (requests_at(0), requests_at(0.1)) == (len(rows), 1)


def test_requests_run_together_up_to_one_bound_for_all_tasks(http_server, tmp_path):
    values, bound, under_way = VALUES[:80], 128, []
    zarr.create_array(tmp_path / "x", data=values, chunks=(1, 100))
    # Other options mean another pool of connections, so no pool's own limit is the bound.
    pools = [{"headers": {"X-Own-Connections": name}} for name in "ab"]
    arrays = [open_array(http_server.url("x"), storage_options=options) for options in pools]
    planned = [take(darr, np.arange(80), parallelism=2) for darr in arrays]

    def count_requests():
        time.sleep(0.1)  # for any that would pass the bound
        under_way.append(len(http_server.requests))

    all_arrived = threading.Barrier(bound, count_requests, timeout=20)

    def hold(request):
        if request.number <= bound:
            all_arrived.wait()

    http_server.reset_counts()
    http_server.fault = hold
    for found in dask.compute(*planned, num_workers=4):
        assert_same(found, values)
    assert under_way == [bound]


def test_connections_are_used_again(http_server, tmp_path):
    zarr.create_array(tmp_path / "x", data=VALUES[:30], chunks=(1, 100))
    darr = open_array(http_server.url("x"))
    http_server.reset_counts()
    for rows in np.split(np.arange(30), 10):
        assert_same(take(darr, rows, parallelism=3).compute(), VALUES[rows])
    assert http_server.connections <= 3


def test_a_long_range_arrives_in_pieces(http_server, tmp_path):
    values = positional((42_000, 100))  # just over two pieces of 8 MiB
    assert_same(open_array(http_server.url(write(tmp_path, "npy", values))).compute(), values)
    assert len(http_server.requests) == 1 + 3


def test_a_chunk_index_is_looked_up_once_whatever_the_tasks(http_server, tmp_path):
    darr = open_array(http_server.url(write(tmp_path, "hdf5-gzip")))
    rows = np.arange(50, 8000, 1000)
    planned = take(darr, rows, parallelism=8)
    http_server.reset_counts()
    assert_same(planned.compute(), VALUES[rows])
    with h5py.File(tmp_path / "hdf5-gzip") as file:
        chunks = [file["x"].id.get_chunk_info(row // 100) for row in rows.tolist()]
    assert http_server.bytes_sent == sum(chunk.size for chunk in chunks)


@pytest.mark.parametrize("fault", [429, 500, 503, "reset", "cut", "short", "shifted"])
@pytest.mark.parametrize("name", ["hdf5-gzip", "zarr-shards"])
def test_a_passing_fault_is_retried(name, fault, http_server, tmp_path):
    url, asked = http_server.url(write(tmp_path, name)), set()

    def at_first(request):
        wanted = (request.path, request.headers.get("Range"))
        # Without a range, only its format can show that a well-formed response is wrong.
        if wanted in asked or (fault in ("short", "shifted") and wanted[1] is None):
            return None
        asked.add(wanted)
        return fault

    http_server.fault = at_first
    assert_same(sample(url), VALUES[ROWS])
    assert len(http_server.requests) > len(asked) > 2


def test_a_silent_server_times_out_and_is_asked_again(http_server, tmp_path):
    sampled, spoke = threading.Event(), []
    http_server.fault = lambda seen: spoke.append(sampled.wait(60)) if seen.number == 2 else None
    assert_same(sample(http_server.url(write(tmp_path, "npy")), {"timeout": 0.5}), VALUES[ROWS])
    assert not spoke
    sampled.set()


def test_retries_end_and_the_error_counts_them(http_server, tmp_path):
    darr = open_array(http_server.url(write(tmp_path, "npy")))
    http_server.reset_counts()
    http_server.fault = lambda request: 503
    with pytest.raises(OSError, match=r"/npy cannot be read after 7 attempts.*503") as caught:
        take(darr, [5000]).compute()
    assert isinstance(caught.value, SamplingError)
    # The one more asks whether the file has changed.
    assert len(http_server.requests) == 7 + 1


@pytest.mark.parametrize("fault", [401, 403, 410, 500, "cut", "short", "reset"])
@pytest.mark.parametrize("name", ZARRS)
def test_a_failing_chunk_is_an_error_and_never_fill_values(name, fault, http_server, tmp_path):
    darr = open_array(http_server.url(write(tmp_path, name)))
    http_server.fault = lambda request: fault if request.path.endswith("c/0/0") else None
    with pytest.raises(OSError, match=name) as caught:
        take(darr, [0, 999, 5000]).compute()
    assert isinstance(caught.value, SamplingError)
    assert not isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize("name", ZARRS)
def test_a_chunk_that_is_not_found_is_fill_values(name, http_server, tmp_path):
    path = write(tmp_path, name)
    (path / "c/0/0").unlink()
    expected = zarr.open_array(path)[...][ROWS]
    assert not expected[1].any()
    assert_same(sample(http_server.url(path)), expected)


@pytest.mark.parametrize("name", ["npy", "hdf5-scaleoffset", *ZARRS])
def test_an_array_that_has_gone_is_an_error(name, http_server, tmp_path):
    darr = open_array(http_server.url(write(tmp_path, name)))
    shutil.move(tmp_path / name, tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError, match=name):
        take(darr, ROWS).compute()


@pytest.mark.parametrize("name", WRITERS)
def test_a_server_that_ignores_ranges_gives_the_right_rows(name, http_server, tmp_path):
    http_server.ranges = False
    assert_same(sample(http_server.url(write(tmp_path, name))), VALUES[ROWS])


@pytest.mark.parametrize("fault", [None, "cut"])
def test_an_ignored_range_costs_one_pass_for_all_rows(fault, http_server, tmp_path):
    http_server.ranges = False
    darr, rows = open_array(http_server.url(write(tmp_path, "npy"))), np.arange(0, 8000, 400)
    http_server.reset_counts()
    http_server.fault = lambda request: fault if request.number == 1 else None
    assert_same(take(darr, rows, parallelism=1).compute(), VALUES[rows])
    assert len(http_server.requests) == (2 if fault else 1)


def test_a_server_may_stop_and_start_honouring_ranges(http_server, tmp_path):
    darr = open_array(http_server.url(write(tmp_path, "npy")))
    for http_server.ranges in (False, True, True):
        assert_same(take(darr, ROWS).compute(), VALUES[ROWS])


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("encoding", ["chunked", "gzip"])
@pytest.mark.parametrize("name", ["npy", "zarr-shards"])
def test_bodies_may_come_without_a_length_or_compressed(
    name, encoding, ranges, http_server, tmp_path
):
    http_server.encoding, http_server.ranges = encoding, ranges
    values = VALUES % 7 + np.arange(8000, dtype="i4")[:, None]
    assert_same(sample(http_server.url(write(tmp_path, name, values))), values[ROWS])


@pytest.mark.parametrize("folders", [404, 403, 405, "page"])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_store_opens_whatever_its_folder_answers(folders, zarr_format, http_server, tmp_path):
    group = zarr.open_group(tmp_path / "store", mode="w", zarr_format=zarr_format)
    group.create_array("a b/x%", data=VALUES[:50], chunks=(20, 100))
    http_server.folders = folders
    darr = open_array(http_server.url("store") + "/?sig=abcd", "a b/x%")
    assert_same(darr.compute(), VALUES[:50])
    assert {request.query for request in http_server.requests} == {"sig=abcd"}
    if folders == "page":
        assert_same(open_array(http_server.url("store")).compute(), VALUES[:50])
    else:
        with pytest.raises(SamplingError, match="store"):
            open_array(http_server.url("store"))


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified", None])
def test_any_validator_will_do(validator, http_server, tmp_path):
    http_server.validator = validator
    assert_same(sample(http_server.url(write(tmp_path, "hdf5-gzip"))), VALUES[ROWS])


@pytest.mark.parametrize("name", FILES)
def test_a_file_replaced_in_mid_sample_gives_rows_of_one_version(name, http_server, tmp_path):
    newer = VALUES[::-1] * 3
    planned = take(open_array(http_server.url(write(tmp_path, name))), ROWS, parallelism=1)
    (tmp_path / "next").mkdir()
    replacement = write(tmp_path / "next", name, newer)

    def replace(request):
        if request.number == 2:
            while not http_server.bytes_sent:  # the first is answered from the old file
                time.sleep(0.001)
            replacement.replace(tmp_path / name)

    http_server.reset_counts()
    http_server.fault = replace
    assert_same(planned.compute(), newer[ROWS])


def test_tasks_that_met_different_versions_are_an_error(http_server, tmp_path):
    planned = take(open_array(http_server.url(write(tmp_path, "npy"))), [0, 7000], parallelism=2)

    def replace(request):
        if request.number == 2:
            write(tmp_path, "npy", -VALUES)

    http_server.reset_counts()
    http_server.fault = replace
    with pytest.raises(OSError, match="replaced in the middle"):
        planned.compute(scheduler="sync")


@pytest.mark.parametrize("validator", ["ETag", None])
def test_a_shard_replaced_after_its_index_was_read_is_read_again(validator, http_server, tmp_path):
    http_server.validator = validator
    darr = open_array(http_server.url(write(tmp_path, "zarr-shards")))
    replaced = threading.Event()

    def replace(request):
        if request.number == 2:
            write(tmp_path, "zarr-shards", VALUES // 9)
            replaced.set()
        elif request.number > 2:
            replaced.wait(20)

    http_server.reset_counts()
    http_server.fault = replace
    assert_same(take(darr, [1500]).compute(), VALUES[[1500]] // 9)


def test_metadata_is_checked_after_every_shard_was_looked_up(http_server, tmp_path):
    path = write(tmp_path, "zarr-shards")
    darr = open_array(http_server.url(path))

    def delete(request):
        if request.path.endswith("c/3/0"):
            while not http_server.bytes_sent:  # the other shard's index is answered first
                time.sleep(0.001)
            (path / "c/3/0").unlink()
            (path / "zarr.json").unlink()

    http_server.reset_counts()
    http_server.fault = delete
    with pytest.raises(FileNotFoundError, match=r"zarr\.json"):
        take(darr, [5, 7000], parallelism=1).compute()


def test_a_file_replaced_by_a_shorter_one_is_an_error(http_server, tmp_path):
    darr = open_array(http_server.url(write(tmp_path, "npy")))
    write(tmp_path, "npy", VALUES[:10])
    with pytest.raises(OSError, match="has changed since it was opened"):
        take(darr, [7000]).compute()


def test_a_bad_address_says_what_is_wrong(http_server, tmp_path):
    (tmp_path / "empty").touch()
    with pytest.raises(ValueError, match="empty is empty"):
        open_array(http_server.url("empty"))
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        open_array(http_server.url("absent"))
    http_server.fault = lambda request: 403
    with pytest.raises(OSError, match=r"403 Forbidden.*credentials"):
        open_array(http_server.url("empty"))
    with pytest.raises(ValueError, match="'htp', which fsspec does not know"):
        open_array("htp://127.0.0.1/a")
    with pytest.raises(TypeError, match="storage_options must be a dict"):
        open_array(http_server.url("empty"), storage_options="anon")


def test_a_wrong_port_is_given_up_on_early():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match=r"after 3 attempts.*server is up"):
            open_array(f"http://127.0.0.1:{closed.getsockname()[1]}/a.h5")


def test_a_missing_library_names_the_extra(http_server, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ImportError, match=r"dask-sampling\[http\]"):
        open_array(http_server.url("a"), storage_options={"headers": {"X-First": "use"}})
    with pytest.raises(ImportError, match=r"dask-sampling\[s3\]"):
        open_array("s3://a/b", storage_options={"endpoint_url": http_server.url(), "anon": True})


def test_storage_options_reach_the_server(http_server, tmp_path):
    http_server.fault = lambda request: None if request.headers.get("X-Key") == "open" else 401
    options = {"headers": {"X-Key": "open"}}
    url = http_server.url(write(tmp_path, "zarr"))
    assert_same(sample(url, options), VALUES[ROWS])
    assert_same(sample(url, {"http": {"client_kwargs": options}}), VALUES[ROWS])
    planned = take(da.from_zarr(url, storage_options=options), ROWS)
    assert explain(planned).reason is None
    assert_same(planned.compute(), VALUES[ROWS])


@pytest.mark.parametrize("name", ["hdf5-gzip", "hdf5-scaleoffset", "zarr-library"])
def test_many_threads_sample_one_url(name, http_server, tmp_path):
    url = http_server.url(write(tmp_path, name))
    draws = [[row, row + 4000] for row in range(0, 4000, 500)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda rows: sample(url, rows=rows), draws))
    assert_same(np.array(found), VALUES[draws])
    assert gc.isenabled()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_forked_child_and_its_parent_both_go_on_reading(http_server, tmp_path):
    planned = take(open_array(http_server.url(write(tmp_path, "npy"))), ROWS)

    def check():
        assert_same(planned.compute(scheduler="sync"), VALUES[ROWS])
        gc.collect()

    check()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    child.join(20)
    assert child.exitcode == 0
    http_server.reset_counts()
    check()
    # A request on a connection that the child had spoiled would time out, and be sent again.
    assert len({request.headers["Range"] for request in http_server.requests}) == len(
        http_server.requests
    )

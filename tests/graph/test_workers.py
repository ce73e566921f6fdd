"""Sampling on worker processes."""

import gc
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import dask
import dask.array as da
import h5py
import numpy as np
import psutil
import pytest
import zarr
from dask.utils import key_split
from distributed import Client, LocalCluster, get_task_stream, wait

from dask_sampling import SamplingError, balanced_indices, balanced_take, explain, open_array, take
from tests.arrays import assert_same, positional
from tests.stores import ROWS, VALUES, WRITERS, sample, write


@pytest.mark.parametrize("name", ["hdf5-gzip", "hdf5-scaleoffset", "blosc2", "zarr-shards"])
def test_workers_read_a_url(name, cluster, http_server, tmp_path):
    planned = take(open_array(http_server.url(write(tmp_path, name))), ROWS, parallelism=2)
    assert_same(planned.compute(), VALUES[ROWS])


def test_workers_get_the_storage_options(cluster, s3, tmp_path):
    assert_same(sample(s3.upload(write(tmp_path, "hdf5-gzip")), s3.options), VALUES[ROWS])


def test_remote_dask_labels_choose_the_rows_that_numpy_labels_do(cluster, http_server, tmp_path):
    labels = np.arange(8000) ** 2 % 11
    np.save(tmp_path / "labels.npy", labels)
    lazy = open_array(http_server.url("labels.npy"), chunks=1500)
    planned = balanced_take(http_server.url(write(tmp_path, "zarr")), lazy, 60, rng=3)
    assert_same(planned.compute(), VALUES[balanced_indices(labels, 60, rng=3).indices])


@pytest.mark.parametrize("wrapper", ["open_array", "from_array", "from_zarr"])
def test_no_array_data_passes_through_the_client_or_the_graph(wrapper, cluster, tmp_path):
    rows, client = np.arange(0, 8000, 2), psutil.Process()
    with h5py.File(write(tmp_path, "hdf5")) as file:
        darr = {
            "open_array": lambda: open_array(tmp_path / "hdf5"),
            "from_array": lambda: da.from_array(file["x"]),
            "from_zarr": lambda: da.from_zarr(write(tmp_path, "zarr")),
        }[wrapper]()
        planned = take(darr, rows, parallelism=2)
        assert len(cloudpickle.dumps(dict(planned.dask))) < planned.nbytes / 100
        assert planned.sum().compute() == VALUES[rows].sum()
        if hasattr(client, "io_counters") and sys.platform == "linux":
            before = client.io_counters().read_chars
            assert planned.max().compute() == VALUES[rows].max()
            assert client.io_counters().read_chars - before < planned.nbytes / 4


@pytest.mark.parametrize("derived", [False, True])
def test_ten_million_indices_cause_no_large_graph_warning(derived, cluster, tmp_path):
    path, count = tmp_path / "long.npy", 10_000_000
    rows = np.random.default_rng(0).integers(1, 8, count).cumsum()
    values = np.resize(positional((251,), "u1"), rows[-1] + 1)
    np.save(path, values)
    darr = open_array(path) + 0 if derived else open_array(path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_same(take(darr, rows).compute(), values[rows])


def test_tasks_are_named_for_what_they_do(cluster, tmp_path):
    darr, rows = open_array(write(tmp_path, "npy")), np.random.default_rng(0).permutation(8000)
    with dask.config.set({"array.chunk-size": "1MB"}), get_task_stream(cluster) as stream:
        wait(take(darr, rows).persist())
    names = {key_split(task["key"]) for task in stream.data}
    assert names == {"read-rows", "sorted-rows", "route-rows", "sample-rows"}


def test_parallelism_is_that_of_the_scheduler_in_use(cluster, tmp_path):
    # Decoding a gigabyte is worth many tasks. Planning it reads nothing.
    stored = zarr.create_array(tmp_path, shape=(10**9,), chunks=(10**7,), dtype="u1")

    def count_tasks():
        return len(explain(take(stored, np.arange(0, 10**9, 10**7))).tasks)

    assert count_tasks() == 2
    with dask.config.set(scheduler="sync"):
        assert count_tasks() == 1
    with dask.config.set(scheduler="threads", num_workers=5):
        assert count_tasks() == 5


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("name", WRITERS)
def test_a_worker_that_cannot_see_the_file_says_so(name, cluster, tmp_path, monkeypatch):
    write(tmp_path, name)
    monkeypatch.chdir(tmp_path)
    # This path leads to another folder in each process.
    planned = take(open_array(f"/proc/self/cwd/{name}"), ROWS)
    assert_same(planned.compute(scheduler="sync"), VALUES[ROWS])
    with pytest.raises(FileNotFoundError, match=f"{name}.*every worker") as caught:
        planned.compute()
    assert isinstance(caught.value, SamplingError)


def test_a_worker_killed_in_mid_read_changes_nothing(http_server, tmp_path):
    rows = [7000, 1000, 3000, 5000]
    planned = take(open_array(http_server.url(write(tmp_path, "npy"))), rows, parallelism=4)
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        victim = min(client.run(os.getpid).values())
        # Each worker has one thread, so two requests at once mean that both are reading.
        both_reading = threading.Barrier(2, lambda: os.kill(victim, signal.SIGKILL), timeout=30)

        def hold(request):
            if request.number <= 2:
                both_reading.wait()

        http_server.reset_counts()
        http_server.fault = hold
        assert_same(planned.compute(scheduler=client), VALUES[rows])
        assert len(http_server.requests) == len(rows) + 1


def test_many_threads_sample_one_file_on_one_cluster(cluster, tmp_path):
    darr = open_array(write(tmp_path, "hdf5-gzip"))
    draws = [[row + 4000, row] for row in range(0, 4000, 250)]

    def read(rows):
        with cluster.as_current():
            return take(darr, rows).compute()

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(read, draws))
    assert_same(np.array(found), VALUES[draws])


def test_the_scheduler_forgets_finished_samples(cluster, tmp_path):
    darr = open_array(write(tmp_path, "npy"))
    kept = [take(darr, [row, row + 4000], parallelism=2) for row in range(10)]
    for planned in kept:
        planned.compute()
    tasks, deadline = cluster.cluster.scheduler.tasks, time.monotonic() + 10
    while any((planned.name, 0, 0) in tasks for planned in kept):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("name", "remote", "count"),
    [
        ("npy", False, 2000),
        ("hdf5-gzip", False, 300),
        ("blosc2", False, 200),
        ("zarr-shards", False, 200),
        ("hdf5-scaleoffset", False, 120),
        ("npy", True, 1200),  # bounded caches of the connection fill during the first 600
    ],
)
def test_reads_in_a_row_leave_nothing_behind(name, remote, count, http_server, tmp_path):
    path = write(tmp_path, name)
    planned = take(open_array(http_server.url(path) if remote else path), [7000])
    (task,) = planned.dask.values()
    pickled, process = pickle.dumps(task), psutil.Process()

    def held_after(reads):
        for _ in range(reads):
            values = pickle.loads(pickled)({})  # as a worker runs it
        assert_same(values, VALUES[[7000]])
        http_server.reset_counts()
        gc.collect()
        return np.array([process.num_fds(), threading.active_count(), sys.getallocatedblocks()])

    batch = count // 4
    held = np.array([held_after(reads) for reads in (10, *[batch] * 4)])
    handles, threads, _ = held[-1] - held[0]
    assert handles <= 2
    assert threads <= 2
    # A leak shows in every batch, unlike what other threads of this process allocate.
    assert np.diff(held[:, 2]).min() < 200 + batch

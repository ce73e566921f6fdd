"""One worker against two, the scheduler's cost per task, and what follows for a large cluster."""

from __future__ import annotations

import gc
import math
import os
import pickle
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import dask.array as da
import numpy as np
import psutil
from distributed import Client, LocalCluster

from benchmarks import arrays
from benchmarks.harness import Section, Settings, duration, race, ratio
from dask_sampling import explain, open_array, take
from dask_sampling.storage.remote.concurrent import IN_FLIGHT

LAYOUT = "hdf5-gzip"
# The projected array, and its cluster.
ARRAY_BYTES, WORKERS, THREADS = 100e12, 100, 4
SAMPLES = (10**3, 10**5, 10**6, 10**7)
DASK_BLOCK_BYTES = 128 << 20
REQUEST_SECONDS, WORKER_BYTES_PER_SECOND = 0.05, 1e9


@dataclass(frozen=True)
class Costs:
    """Measured seconds, and the chunks that they were measured on."""

    per_chunk: float
    per_task: float
    planning_per_row: float
    chunk_bytes: int
    stored_chunk_bytes: float


@contextmanager
def two_workers(settings: Settings) -> Iterator[Client]:
    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    processes = not settings.quick  # they take seconds to start
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=processes, **loopback) as cluster,
        Client(cluster) as client,
    ):
        yield client


def draw(settings: Settings, rng: np.random.Generator, count: int) -> np.ndarray:
    return np.sort(rng.choice(arrays.length(settings), count, replace=False))


def on_workers(
    client: Client, darr: da.Array, workers: int, tasks: int, rows: np.ndarray
) -> np.ndarray:
    names = sorted(client.nthreads())[:workers]
    return client.compute(take(darr, rows, parallelism=tasks), workers=names).result()


def timed(settings: Settings, contestants: dict, count: int) -> dict[str, float]:
    def check(name: str, rows: np.ndarray, result: np.ndarray) -> None:
        np.testing.assert_array_equal(result, arrays.expected_rows(settings, rows), strict=True)

    fresh = partial(draw, settings, np.random.default_rng(0), count)
    return race(contestants, fresh_input=fresh, check=check, rounds=settings.pick(5, quick=0))


def opened(settings: Settings, name: str) -> da.Array:
    path = arrays.stored(settings, name)
    arrays.warm(path)
    return open_array(path, "x")


def scaling(settings: Settings, client: Client) -> tuple[Section, float]:
    """Also return one worker's seconds for each chunk."""
    darr, count = opened(settings, LAYOUT), settings.pick(3000, quick=10)
    contestants = {str(n): partial(on_workers, client, darr, n, n) for n in (1, 2)}
    seconds = timed(settings, contestants, count)
    chunks = explain(take(darr, draw(settings, np.random.default_rng(1), count))).chunks_touched
    method = (
        f"{count} random rows of {arrays.LAYOUTS[LAYOUT].title}, in about {chunks} chunks, on "
        "worker processes of one thread each. The client and the scheduler share their cores."
    )
    rows = [[n, duration(time), ratio(seconds["1"] / time)] for n, time in seconds.items()]
    section = Section("One worker against two", method, ["workers", "time", "speed-up"], rows)
    return section, seconds["1"] / chunks


def task_cost(settings: Settings, client: Client) -> tuple[Section, float]:
    """Also return the seconds that one more task adds."""
    darr, counts = opened(settings, "hdf5-contiguous"), (2, settings.pick(1000, quick=20))
    contestants = {str(n): partial(on_workers, client, darr, 2, n) for n in counts}
    few, many = timed(settings, contestants, counts[1]).values()
    per_task = (many - few) / (counts[1] - counts[0])
    method = (
        f"The same {counts[1]} rows of a contiguous file on two workers, cut into few tasks and "
        "into many. The difference covers building, sending, scheduling and starting a task, and "
        "moving its result."
    )
    header = [*(f"{n} tasks" for n in counts), "each further task"]
    row = [duration(few), duration(many), duration(per_task)]
    return Section("The cost of a task on a cluster", method, header, [row]), per_task


def planning_cost(settings: Settings) -> float:
    darr, count = opened(settings, LAYOUT), settings.pick(1_000_000, quick=2000)
    rng, seconds = np.random.default_rng(0), []
    for _ in range(3):
        rows, start = draw(settings, rng, count), time.perf_counter()
        pickle.dumps(dict(take(darr, rows, parallelism=2).dask))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) / count


def endurance(settings: Settings, client: Client) -> Section:
    darr, count = opened(settings, LAYOUT), settings.pick(1000, quick=2)
    rng, rows = np.random.default_rng(0), []
    workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
    for done in (count, 2 * count):
        for _ in range(count):
            wanted = draw(settings, rng, 2)
            found = take(darr, wanted).compute()
            np.testing.assert_array_equal(found, arrays.expected_rows(settings, wanted))
        client.run(gc.collect)
        memory = sum(worker.memory_info().rss for worker in workers)
        rows.append([str(done), str(sum(w.num_fds() for w in workers)), f"{memory / 1e6:.0f} MB"])
    method = "Samples of two rows, one after another, and what both workers then hold together."
    return Section("Samples in a row", method, ["samples", "open handles", "memory"], rows)


def projection(costs: Costs) -> Section:
    chunks, blocks = ARRAY_BYTES / costs.chunk_bytes, ARRAY_BYTES / DASK_BLOCK_BYTES
    threads, rows = WORKERS * THREADS, []

    def touched(among: float, count: int) -> float:
        return among * -math.expm1(-count / among)

    for count in SAMPLES:
        read = touched(chunks, count)
        tasks = min(threads, read)
        fetching = read * costs.stored_chunk_bytes / (WORKERS * WORKER_BYTES_PER_SECOND)
        waiting = math.ceil(read / WORKERS / IN_FLIGHT) * REQUEST_SECONDS
        parts = [
            count * costs.planning_per_row,
            tasks * costs.per_task,
            max(fetching, waiting),
            read * costs.per_chunk / threads,
        ]
        stock_bytes = touched(blocks, count) * DASK_BLOCK_BYTES
        fewer = ratio(stock_bytes / (read * costs.chunk_bytes))
        rows.append([f"{count:,}", *map(duration, [*parts, sum(parts)]), fewer])
    method = (
        f"**A projection, not a measurement.** A {ARRAY_BYTES / 1e12:.0f} TB array with the "
        f"chunks measured above ({costs.chunk_bytes / 1e3:.0f} kB, stored in "
        f"{costs.stored_chunk_bytes / 1e3:.0f} kB) lies in an object store, and {WORKERS} workers "
        f"of {THREADS} threads read rows that have been chosen already. Measured here: "
        f"{costs.planning_per_row * 1e9:.0f} ns to plan a row, {duration(costs.per_task)} a task, "
        f"and {duration(costs.per_chunk)} to decode a chunk. Assumed: {duration(REQUEST_SECONDS)} "
        f"a request, {WORKER_BYTES_PER_SECOND / 1e9:.0f} GB/s to each worker, a store that keeps "
        "up, and decoding that scales with the threads. `n` rows touch `C × (1 − exp(−n / C))` of "
        "`C` chunks. Choosing them adds two passes over the labels. The last column is against "
        "dask's own indexing, which decodes whole blocks of 128 MiB."
    )
    header = ["rows", "planning", "scheduling", "fetching", "decoding", "total", "less to decode"]
    return Section("Projection: 100 TB on 100 workers", method, header, rows)


def run(settings: Settings) -> list[Section]:
    with two_workers(settings) as client:
        workers, per_chunk = scaling(settings, client)
        tasks, per_task = task_cost(settings, client)
        in_a_row = endurance(settings, client)
    chunk_rows = arrays.THOUSAND[0]
    stored = arrays.stored(settings, LAYOUT).stat().st_size * chunk_rows / arrays.length(settings)
    chunk_bytes = arrays.standard(settings)[:chunk_rows].nbytes
    costs = Costs(per_chunk, per_task, planning_cost(settings), chunk_bytes, stored)
    return [workers, tasks, in_a_row, projection(costs)]

"""One worker against two, and the scheduler's cost for each task."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

from benchmarks import arrays
from benchmarks.harness import Section, Settings, duration, race, ratio
from dask_sampling import explain, open_array, take

LAYOUT = "hdf5-gzip"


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


def scaling(settings: Settings, client: Client) -> Section:
    darr, count = opened(settings, LAYOUT), settings.pick(3000, quick=10)
    contestants = {str(n): partial(on_workers, client, darr, n, n) for n in (1, 2)}
    seconds = timed(settings, contestants, count)
    chunks = explain(take(darr, draw(settings, np.random.default_rng(1), count))).chunks_touched
    method = (
        f"{count} random rows of {arrays.LAYOUTS[LAYOUT].title}, in about {chunks} chunks, on "
        "worker processes of one thread each. The client and the scheduler share their cores."
    )
    rows = [[n, duration(time), ratio(seconds["1"] / time)] for n, time in seconds.items()]
    return Section("One worker against two", method, ["workers", "time", "speed-up"], rows)


def task_cost(settings: Settings, client: Client) -> Section:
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
    return Section("The cost of a task on a cluster", method, header, [row])


def run(settings: Settings) -> list[Section]:
    with two_workers(settings) as client:
        return [scaling(settings, client), task_cost(settings, client)]

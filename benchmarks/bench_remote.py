"""Rows over HTTP with the latency of an object store."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import fsspec
import h5py
import numpy as np
import tensorstore
import zarr

from benchmarks import arrays
from benchmarks.harness import OURS, Section, Settings, duration, race, ratio
from benchmarks.server import Server, serve
from dask_sampling import open_array, take

Contestant = Callable[[np.ndarray], np.ndarray]
LAYOUTS = ("hdf5-contiguous", "zarr-shards", "hdf5-gzip")
FAIL_EVERY = 25
# A peer that takes longer than this is timed once.
_PATIENCE_SECONDS = 5


@dataclass(frozen=True)
class Traffic:
    requests: int
    bytes_sent: int


def ours(url: str, dataset: str | None, rows: np.ndarray) -> np.ndarray:
    return take(open_array(url, dataset), rows).compute()


def with_h5py(settings: dict[str, object], url: str, rows: np.ndarray) -> np.ndarray:
    with fsspec.open(url, **settings) as stream, h5py.File(stream, "r") as file:
        return file["x"][rows]


def with_zarr(concurrency: int, url: str, rows: np.ndarray) -> np.ndarray:
    with zarr.config.set({"async.concurrency": concurrency}):
        return zarr.open_array(url, mode="r", zarr_format=3).oindex[rows]


def with_tensorstore(concurrency: int, url: str, rows: np.ndarray) -> np.ndarray:
    # Each open makes a new context, so no cache outlives a run.
    context = {"http_request_concurrency": {"limit": concurrency}}
    spec = {"driver": "zarr3", "kvstore": f"{url}/", "context": context}
    return tensorstore.open(spec).result().oindex[rows].read().result()


def contestants(name: str, url: str) -> dict[str, Contestant]:
    if name == "zarr-shards":
        return {
            OURS: partial(ours, url, None),
            "zarr `oindex`": partial(with_zarr, 10, url),
            "zarr `oindex`, concurrency 128": partial(with_zarr, 128, url),
            "TensorStore, concurrency 128": partial(with_tensorstore, 128, url),
        }
    return {
        OURS: partial(ours, url, "x"),
        "h5py over `fsspec.open`": partial(with_h5py, {}, url),
        "h5py over `fsspec.open`, 16 MiB blocks": partial(with_h5py, {"block_size": 16 << 20}, url),
    }


def compare(settings: Settings, server: Server, name: str, count: int) -> list[list[str]]:
    path, rng = arrays.stored(settings, name), np.random.default_rng(0)
    arrays.warm(path)
    entrants = contestants(name, f"{server.url}/{path.name}")
    faulty = f"{OURS}, one request in {FAIL_EVERY} gets a 503"

    def with_faults(rows: np.ndarray) -> np.ndarray:
        server.reset(fail_every=FAIL_EVERY)
        return entrants[OURS](rows)

    traffic: dict[str, Traffic] = {}

    def check(entrant: str, rows: np.ndarray, result: np.ndarray) -> None:
        traffic[entrant] = Traffic(server.requests, server.bytes_sent)
        np.testing.assert_array_equal(result, arrays.expected_rows(settings, rows), strict=True)

    seconds = race(
        {OURS: entrants[OURS], faulty: with_faults, **entrants},
        fresh_input=lambda: np.sort(rng.choice(arrays.length(settings), count, replace=False)),
        check=check,
        rounds=settings.pick(3, quick=0),
        before_each=server.reset,
        keeps=lambda entrant, first: (
            entrant in (OURS, faulty) or first[entrant] < _PATIENCE_SECONDS
        ),
    )
    return [
        [
            arrays.LAYOUTS[name].title if entrant == OURS else "",
            entrant,
            duration(time),
            ratio(time / seconds[OURS]),
            f"{traffic[entrant].requests:,}",
            f"{traffic[entrant].bytes_sent / 1e6:.1f} MB",
        ]
        for entrant, time in seconds.items()
    ]


def run(settings: Settings) -> list[Section]:
    count, delay = settings.pick(1000, quick=30), settings.pick(0.02, quick=0.001)
    with serve(settings.folder, delay) as server:
        rows = [row for name in LAYOUTS for row in compare(settings, server, name, count)]
    method = (
        f"{count} random rows of the standard array, from opening the URL to rows in hand, over "
        f"loopback HTTP with {delay * 1000:.0f} ms added to each request. The server has a process "
        "of its own on the same cores. Loopback has no bandwidth limit, which favours readers that "
        "fetch more. Times are medians of three rounds; a peer that needs more than "
        f"{_PATIENCE_SECONDS} s runs once. Requests and bytes are those of the last round."
    )
    header = ["layout", "reader", "time", f"time ÷ {OURS}", "requests", "fetched"]
    return [Section("Remote files", method, header, rows)]

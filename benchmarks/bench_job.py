"""The whole job: labels and a file in, a sample out, beside the fastest chooser and reader.

It also writes the README's table.
"""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.arrays import MAIN, expected_rows, length, stored, warm
from benchmarks.bench_choosing import N, skewed_labels
from benchmarks.choosers import Chooser, check_rows, choosers
from benchmarks.harness import Section, Settings, duration, race, ratio
from benchmarks.peers import Contestant, peers
from benchmarks.reading import require_equal
from benchmarks.server import Server, serve
from dask_sampling import balanced_indices, open_array, take

# The readers that win, or come close, in the table of layouts.
READERS = {
    "hdf5-gzip": ["h5py index", "h5py loop"],
    "zarr-zstd": ["TensorStore", "TensorStore, mmap"],
    "zarr-shards": ["TensorStore", "TensorStore, mmap"],
    "blosc2-small": ["blosc2 index, mmap"],
    "hdf5-contiguous": ["h5py index, no sieve"],
}
REMOTE = ("hdf5-gzip", "zarr-zstd")
ORDINARY, SHARED = "ordinary draw", "shared chunks"
Result = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Job:
    """One layout's median seconds. A layout with nothing to share has no ``shared``."""

    title: str
    reader: str
    peer: float
    ordinary: float
    shared: float | None

    def beside_peer(self, seconds: float | None) -> str:
        if seconds is None:
            return "nothing to share"
        return f"{duration(seconds)}, **{ratio(self.peer / seconds)}**"


def run(settings: Settings) -> list[Section]:
    labels, rounds = skewed_labels(length(settings), 300), settings.pick(9, quick=1)
    peers = choosers(labels, N)
    seconds = race(
        peers,
        fresh_input=count().__next__,
        check=lambda name, seed, rows: check_rows(name, rows, N),
        rounds=rounds,
    )
    fastest = min(seconds, key=seconds.__getitem__)
    jobs = [_local(settings, labels, peers[fastest], name, rounds) for name in READERS]
    delay = settings.pick(0.02, quick=0.001)
    with serve(settings.folder, delay) as server:
        remote = [row for name in REMOTE for row in _remote(settings, labels, name, rounds, server)]
    local = _table(jobs, fastest, rounds)
    if settings.docs:
        _rewrite_readme(settings.docs.parent / "README.md", local)
    method = (
        f"The same job from a URL, over loopback HTTP with {delay * 1000:.0f} ms added to each "
        f"request. Every figure is the median of {rounds} rounds, and includes opening."
    )
    header = ["layout", "draw", "time", "requests", "fetched"]
    return [local, Section("The whole job over HTTP", method, header, remote)]


def _local(settings: Settings, labels: np.ndarray, choose: Chooser, name: str, rounds: int) -> Job:
    path, readers = stored(settings, name), READERS[name]
    known = peers(path, MAIN[name])
    contestants = {reader: partial(_with_peers, choose, known[reader]) for reader in readers}
    contestants |= _draws(labels, path, name)
    warm(path)
    seconds = race(
        contestants, fresh_input=count().__next__, check=partial(_check, settings), rounds=rounds
    )
    best = min(readers, key=seconds.__getitem__)
    return Job(MAIN[name].title, best, seconds[best], seconds[ORDINARY], seconds.get(SHARED))


def _remote(
    settings: Settings, labels: np.ndarray, name: str, rounds: int, server: Server
) -> list[list[str]]:
    path, requests, sent = stored(settings, name), defaultdict(list), defaultdict(list)

    def check(draw: str, seed: int, result: Result) -> None:
        requests[draw].append(server.requests)
        sent[draw].append(server.bytes_sent)
        _check(settings, draw, seed, result)

    warm(path)
    seconds = race(
        _draws(labels, f"{server.url}/{path.name}", name),
        fresh_input=count().__next__,
        check=check,
        rounds=rounds,
        before_each=server.reset,
    )
    costs = {
        draw: (time, statistics.median(requests[draw][1:]), statistics.median(sent[draw][1:]))
        for draw, time in seconds.items()
    }
    rows = [
        [title, draw, duration(time), f"{asked:,.0f}", f"{fetched / 1e6:.1f} MB"]
        for title, (draw, (time, asked, fetched)) in zip(
            [MAIN[name].title, ""], costs.items(), strict=True
        )
    ]
    gains = np.divide(costs[ORDINARY], costs[SHARED])
    return [*rows, ["", "ordinary ÷ shared", *(f"**{ratio(gain)}**" for gain in gains)]]


def _draws(labels: np.ndarray, path: Path | str, name: str) -> dict[str, partial[Result]]:
    job = partial(_ours, labels, path, "x" if "hdf5" in name else None)
    draws = {ORDINARY: partial(job, share=False)}
    return draws if name == "hdf5-contiguous" else draws | {SHARED: partial(job, share=True)}


def _ours(
    labels: np.ndarray, path: Path | str, dataset: str | None, seed: int, *, share: bool
) -> Result:
    darr = open_array(path, dataset)
    selection = balanced_indices(labels, N, rng=seed, share_chunks=darr if share else None)
    return selection.indices, take(darr, selection).compute()


def _with_peers(choose: Chooser, read: Contestant, seed: int) -> Result:
    indices = np.sort(choose(seed)).astype(np.int64)
    return indices, read(indices)


def _check(settings: Settings, name: str, seed: int, result: Result) -> None:
    indices, rows = result
    require_equal(name, rows, expected_rows(settings, indices))
    check_rows(name, indices, N)


def _table(jobs: list[Job], chooser: str, rounds: int) -> Section:
    method = (
        f"{N} rows of the standard array, from shuffled int32 labels in 300 skewed clusters. The "
        f"peer is the fastest of pandas, polars and DuckDB, here {chooser}, and then the fastest "
        "reader of that "
        f"layout. Times are medians of {rounds} rounds, and bold is the speed-up over the peer."
    )
    rows = [
        [
            job.title,
            f"{duration(job.peer)} ({job.reader})",
            job.beside_peer(job.ordinary),
            job.beside_peer(job.shared),
        ]
        for job in jobs
    ]
    header = ["layout", f"{chooser} and reader", ORDINARY, SHARED]
    return Section("The whole job", method, header, rows)


def _rewrite_readme(readme: Path, section: Section) -> None:
    table = section.markdown().split("\n\n")[-1]
    text, found = re.subn(
        "(?<=<!-- job -->\n).*(?=<!-- /job -->)",
        lambda _: f"\n{table}\n",
        readme.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )
    if not found:
        raise RuntimeError(f"{readme} has no place marked for the table")
    readme.write_text(text, encoding="utf-8")

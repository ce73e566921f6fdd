"""Choosing rows from labels, beside other libraries, and the cost of a billion labels."""

from __future__ import annotations

import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import numpy as np
import pandas as pd

from benchmarks.arrays import warm
from benchmarks.choosers import check_rows, choosers
from benchmarks.harness import OURS, Section, Settings, duration, peak_memory, race, ratio
from benchmarks.streaming import draw_from_file
from dask_sampling import Selection, Strata, balanced_indices
from dask_sampling.choose import compiled
from dask_sampling.display import format_bytes

N = 1000
SLAB = 1_000_000


def run(settings: Settings) -> list[Section]:
    sections = [one_draw, beside_bincount, redraw, sharing, streamed]
    return [section(settings) for section in sections]


def skewed_labels(n_rows: int, n_clusters: int, seed: int = 0) -> np.ndarray:
    """Return shuffled int32 labels whose cluster sizes fall off as 1 / rank."""
    return _shuffled(n_rows, 1 / np.arange(1, n_clusters + 1), np.random.default_rng(seed))


def _shuffled(n_rows: int, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    sizes = 1 + rng.multinomial(n_rows - len(shares), shares / shares.sum())
    return rng.permutation(np.repeat(np.arange(len(shares), dtype=np.int32), sizes))


def both_shapes(settings: Settings) -> dict[str, np.ndarray]:
    """Return labels with no tiny cluster, and labels with many."""
    n_rows, rng = settings.pick(5_000_000, quick=20_000), np.random.default_rng(0)
    return {
        "1 / rank": skewed_labels(n_rows, 300),
        "Dirichlet(0.3)": _shuffled(n_rows, rng.dirichlet([0.3] * 300), rng),
    }


def check_selection(selection: Selection, labels: Any, n_rows: int) -> None:
    assert len(np.unique(selection.indices)) == len(selection) == n_rows
    assert np.array_equal(labels[selection.indices], selection.labels)


def one_draw(settings: Settings) -> Section:
    n_rows, many = settings.pick((5_000_000, 100_000), quick=(20_000, 400))
    ids = skewed_labels(n_rows, 300)
    names = np.array([f"cell type {number}" for number in range(300)])
    cases: dict[str, tuple[Any, int]] = {
        "int32, 300 clusters": (ids, N),
        "int64 ids far apart": (ids * np.int64(10**12), N),
        "strings as objects": (names.astype(object)[ids], N),
        "strings of fixed width": (names[ids], N),
        "strings in a pandas categorical": (pd.Categorical.from_codes(ids, names), N),
        f"int32, {many:,} clusters, N={2 * many:,}": (skewed_labels(n_rows, many), 2 * many),
    }
    rows = []
    for case, (labels, wanted) in cases.items():
        seconds = race_one_draw(labels, wanted, rounds=settings.pick(3 if rows else 15, quick=1))
        ours = seconds.pop(OURS)
        rows.append(
            [
                case,
                duration(ours),
                *map(duration, seconds.values()),
                f"**{ratio(min(seconds.values()) / ours)}**",
            ]
        )
    return Section(
        "Choosing rows",
        f"`balanced_indices(labels, N={N})` on {n_rows:,} generated labels whose cluster sizes "
        "fall off as 1 / rank. Each peer starts from its own table, already built, and takes about "
        "as many rows with the fastest query that we found (`benchmarks/choosers.py`).",
        ["labels", OURS, "pandas", "polars", "DuckDB", "speed-up over the fastest"],
        rows,
    )


def race_one_draw(
    labels: Any,
    wanted: int,
    rounds: int,
    draw: Callable[[int], Selection] | None = None,
    only: Any = None,
) -> dict[str, float]:
    plain = np.asarray(labels)

    def check(name: str, seed: int, result: Any) -> None:
        if name == OURS:
            check_selection(result, plain, wanted)
            assert result.counts.min() >= 1
        else:
            check_rows(name, result, wanted)
        assert only is None or set(plain[result]) == set(only)

    ours = draw or (lambda seed: balanced_indices(labels, wanted, rng=seed))
    contestants = {OURS: ours, **choosers(labels, wanted, only)}
    return race(contestants, fresh_input=count().__next__, check=check, rounds=rounds)


def beside_bincount(settings: Settings) -> Section:
    rows = []
    for shape, labels in both_shapes(settings).items():
        seconds = race_bincount(labels, settings.pick(41, quick=1))
        counting = seconds.pop("bincount")
        times = [f"{duration(each)} ({ratio(each / counting)})" for each in seconds.values()]
        rows.append([shape, duration(counting), *times])
    return Section(
        "Choosing beside counting",
        "The same draw on int32 labels in 300 clusters, beside `np.bincount`, which only counts "
        "them. In brackets is the draw's time as a multiple of that. Dirichlet shares give many "
        "tiny clusters.",
        ["shares", "`np.bincount`", "the draw", "the draw without the compiled loops"],
        rows,
    )


def race_bincount(labels: np.ndarray, rounds: int) -> dict[str, float]:
    def in_numpy(seed: int) -> Selection:
        with mock.patch.object(compiled, "loops", None):
            return balanced_indices(labels, N, rng=seed)

    def check(name: str, seed: int, result: Any) -> None:
        if name != "bincount":
            check_selection(result, labels, N)

    contestants = {
        "bincount": lambda seed: np.bincount(labels),
        "compiled": lambda seed: balanced_indices(labels, N, rng=seed),
        "numpy": in_numpy,
    }
    return race(contestants, fresh_input=count().__next__, check=check, rounds=rounds)


def redraw(settings: Settings) -> Section:
    labels = skewed_labels(settings.pick(5_000_000, quick=200_000), 300)
    start = time.perf_counter()
    strata = Strata(labels)
    indexing = time.perf_counter() - start
    rows = []
    for case, three in {
        "three small ones": np.arange(50, 53),
        "the three largest": np.arange(3),
    }.items():

        def draw(seed: int, three: np.ndarray = three) -> Selection:
            return strata.draw(N, clusters=three, rng=seed)

        seconds = race_one_draw(labels, N, settings.pick(9, quick=1), draw, three)
        ours = seconds.pop(OURS)
        best = min(seconds, key=seconds.__getitem__)
        rows.append(
            [
                case,
                duration(ours),
                f"{duration(seconds[best])} ({best})",
                ratio(seconds[best] / ours),
            ]
        )
    return Section(
        "Drawing again from a `Strata`",
        f"`strata.draw({N}, clusters=...)` on the int32 labels, which took {duration(indexing)} "
        "to index. The peers filter their tables to those clusters, and then sample.",
        ["clusters", OURS, "the fastest peer", "speed-up"],
        rows,
    )


def sharing(settings: Settings) -> Section:
    rows = []
    for shape, labels in both_shapes(settings).items():
        for length in settings.pick([64, 256, 1000, 4000, 16_000], quick=[64]):
            draws = [
                balanced_indices(labels, N, rng=0, share_chunks=each) for each in (None, length)
            ]
            touched = [f"{len(np.unique(draw.indices // length)):,}" for draw in draws]
            seconds = race_sharing(labels, length, settings.pick(21, quick=1))
            cost = (
                f"{duration(seconds['shared'])} ({ratio(seconds['shared'] / seconds['ordinary'])})"
            )
            rows.append([shape, f"{length:,}", *touched, cost])
    return Section(
        "Drawing with shared chunks",
        f"`balanced_indices(labels, N={N}, share_chunks=...)` on the int32 labels, with no row "
        "read. In brackets is its time as a multiple of the ordinary draw's in the same run. The "
        "chunks touched are those of seed 0.",
        ["shares", "rows in a chunk", "chunks, ordinary", "chunks, shared", "time"],
        rows,
    )


def race_sharing(labels: np.ndarray, length: int, rounds: int) -> dict[str, float]:
    return race(
        {
            "ordinary": lambda seed: balanced_indices(labels, N, rng=seed),
            "shared": lambda seed: balanced_indices(labels, N, rng=seed, share_chunks=length),
        },
        fresh_input=count().__next__,
        check=lambda name, seed, selection: check_selection(selection, labels, N),
        rounds=rounds,
    )


def streamed(settings: Settings) -> Section:
    n_rows = settings.pick(1_000_000_000, quick=SLAB)
    path = settings.built(f"labels-{n_rows}.h5", lambda path: write_labels(path, n_rows))
    rows = []
    warm(path)
    # A new process takes most of the quick run's time, so that run starts only one.
    for container in settings.pick(["h5py dataset", "dask array"], quick=["dask array"]):
        timing = settings.folder / "seconds.txt"
        before, peak = peak_memory(draw_from_file, path, container, SLAB, timing)
        seconds = float(timing.read_text())
        rows.append([container, duration(seconds), format_bytes(before), format_bytes(peak)])
    return Section(
        "Labels bigger than memory",
        f"`balanced_indices(labels, N={N})` on {n_rows:,} int32 labels "
        f"({format_bytes(4 * n_rows)}) in an HDF5 file, in a new process, with a warm page cache.",
        ["labels held as", "time", "memory after imports", "peak memory"],
        rows,
    )


def write_labels(path: Path, n_rows: int) -> None:
    slab = skewed_labels(SLAB, 300)
    with h5py.File(path, "w") as file:
        labels = file.create_dataset("labels", (n_rows,), np.int32)
        for turn, start in enumerate(range(0, n_rows, SLAB)):
            labels[start : start + SLAB] = np.roll(slab, turn)

"""Choosing rows from labels, beside pandas; and the memory that a billion labels need."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask.array as da
import h5py
import numpy as np
import pandas as pd

from benchmarks.harness import OURS, Section, Settings, duration, peak_memory, race, ratio
from dask_sampling import Selection, Strata, balanced_indices
from dask_sampling.display import format_bytes

N = 1000
SLAB = 1_000_000


def run(settings: Settings) -> list[Section]:
    return [one_draw(settings), redraw(settings), sharing(settings), streamed(settings)]


def skewed_labels(n_rows: int, n_clusters: int, seed: int = 0) -> np.ndarray:
    """Return shuffled int32 labels whose cluster sizes fall off as 1 / rank."""
    shares = 1 / np.arange(1, n_clusters + 1)
    rng = np.random.default_rng(seed)
    sizes = 1 + rng.multinomial(n_rows - n_clusters, shares / shares.sum())
    return rng.permutation(np.repeat(np.arange(n_clusters, dtype=np.int32), sizes))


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
        ours, peer = seconds[OURS], seconds["pandas"]
        rows.append([case, duration(ours), duration(peer), ratio(peer / ours)])
    return Section(
        "Choosing rows",
        f"`balanced_indices(labels, N={N})` on {n_rows:,} generated labels whose cluster sizes "
        "fall off as 1 / rank, beside pandas `groupby(...).sample(frac=...)` for as many rows. "
        "pandas starts from a DataFrame that is already built, and does not sort its groups.",
        ["labels", OURS, "pandas", "speed-up"],
        rows,
    )


def race_one_draw(labels: Any, wanted: int, rounds: int) -> dict[str, float]:
    frame, plain = pd.DataFrame({"label": labels}), np.asarray(labels)
    seeds = iter(range(1000))

    def check(name: str, seed: int, result: Any) -> None:
        if name == OURS:
            check_selection(result, plain, wanted)
            assert result.counts.min() >= 1
        else:
            check_frame(result, plain, wanted)

    return race(
        {
            OURS: lambda seed: balanced_indices(labels, wanted, rng=seed),
            "pandas": lambda seed: sample_frame(frame, wanted, seed),
        },
        fresh_input=lambda: next(seeds),
        check=check,
        rounds=rounds,
    )


def sample_frame(frame: pd.DataFrame, wanted: int, seed: int) -> pd.DataFrame:
    # With a Generator, pandas does not shuffle the whole of each group.
    return frame.groupby("label", sort=False, observed=True).sample(
        frac=min(wanted / len(frame), 1), random_state=np.random.default_rng(seed)
    )


def check_frame(sample: pd.DataFrame, labels: np.ndarray, wanted: int) -> None:
    assert sample.index.is_unique
    assert 0.5 * wanted < len(sample) < 1.5 * wanted  # pandas rounds each group by itself.
    assert np.array_equal(labels[sample.index], sample["label"].to_numpy())


def redraw(settings: Settings) -> Section:
    labels = skewed_labels(settings.pick(5_000_000, quick=20_000), 300)
    rng = np.random.default_rng(0)
    start = time.perf_counter()
    strata = Strata(labels)
    indexing = time.perf_counter() - start
    cases = {
        "three at random": lambda: rng.choice(300, 3, replace=False),
        "the three largest": lambda: np.arange(3),
    }
    rows = []
    for case, clusters in cases.items():
        seconds = race_redraw(labels, strata, clusters, rounds=settings.pick(9, quick=1))
        ours = seconds.pop(OURS)
        peers = [f"{duration(peer)} ({ratio(peer / ours)})" for peer in seconds.values()]
        rows.append([case, duration(ours), *peers])
    return Section(
        "Drawing again from a `Strata`",
        f"`strata.draw({N}, clusters=...)` on the int32 labels, which took {duration(indexing)} "
        "to index, beside `groupby(...).sample(frac=...)` on the whole frame, and on the rows "
        "that `isin` keeps. The speed-up is in brackets.",
        ["clusters", OURS, "pandas, whole frame", "pandas, after `isin`"],
        rows,
    )


def race_redraw(
    labels: np.ndarray, strata: Strata, clusters: Callable[[], np.ndarray], rounds: int
) -> dict[str, float]:
    frame = pd.DataFrame({"label": labels})

    def check(name: str, three: np.ndarray, result: Any) -> None:
        wanted = N if name == "whole" else min(N, strata.sizes[three].sum())
        if name == OURS:
            check_selection(result, labels, wanted)
            assert set(result.labels) == set(three)
        else:
            check_frame(result, labels, wanted)

    return race(
        {
            OURS: lambda three: strata.draw(N, clusters=three),
            "whole": lambda three: sample_frame(frame, N, 0),
            "isin": lambda three: sample_frame(frame[frame["label"].isin(three)], N, 0),
        },
        fresh_input=clusters,
        check=check,
        rounds=rounds,
    )


def sharing(settings: Settings) -> Section:
    labels = skewed_labels(settings.pick(5_000_000, quick=20_000), 300)
    strata, rounds = Strata(labels), settings.pick(9, quick=1)
    rows = []
    for length in settings.pick([64, 256, 1000, 4000, 16_000], quick=[64]):
        draws = [balanced_indices(labels, N, rng=0, share_chunks=each) for each in (None, length)]
        row = [f"{length:,}", *(f"{len(np.unique(draw.indices // length)):,}" for draw in draws)]
        for held in (labels, strata):
            seconds = race_sharing(labels, held, length, rounds)
            cost = ratio(seconds["shared"] / seconds["ordinary"])
            row.append(f"{duration(seconds['shared'])} ({cost})")
        rows.append(row)
    return Section(
        "Drawing with shared chunks",
        f"`balanced_indices(labels, N={N}, share_chunks=...)` on the int32 labels, with no row "
        "read. In brackets is its time as a multiple of the ordinary draw's in the same run. The "
        "chunks touched are those of seed 0.",
        ["rows in a chunk", "chunks, ordinary", "chunks, shared", "from labels", "from a `Strata`"],
        rows,
    )


def race_sharing(labels: np.ndarray, held: Any, length: int, rounds: int) -> dict[str, float]:
    seeds = iter(range(1000))
    return race(
        {
            "ordinary": lambda seed: balanced_indices(held, N, rng=seed),
            "shared": lambda seed: balanced_indices(held, N, rng=seed, share_chunks=length),
        },
        fresh_input=lambda: next(seeds),
        check=lambda name, seed, selection: check_selection(selection, labels, N),
        rounds=rounds,
    )


def streamed(settings: Settings) -> Section:
    n_rows = settings.pick(1_000_000_000, quick=SLAB)
    path = settings.built(f"labels-{n_rows}.h5", lambda path: write_labels(path, n_rows))
    rows = []
    # A new process takes most of the quick run's time, so that run starts only one.
    for container in settings.pick(["h5py dataset", "dask array"], quick=["dask array"]):
        start = time.perf_counter()
        before, peak = peak_memory(draw_from_file, path, container)
        seconds = time.perf_counter() - start
        rows.append([container, duration(seconds), format_bytes(before), format_bytes(peak)])
    return Section(
        "Labels bigger than memory",
        f"`balanced_indices(labels, N={N})` on {n_rows:,} int32 labels "
        f"({format_bytes(4 * n_rows)}) in an HDF5 file, in a new process, whose start is in the "
        "time. The dask array has dask's default blocks and runs on threads.",
        ["labels held as", "time", "memory after imports", "peak memory"],
        rows,
    )


def write_labels(path: Path, n_rows: int) -> None:
    slab = skewed_labels(SLAB, 300)
    with h5py.File(path, "w") as file:
        labels = file.create_dataset("labels", (n_rows,), np.int32)
        for turn, start in enumerate(range(0, n_rows, SLAB)):
            labels[start : start + SLAB] = np.roll(slab, turn)


def draw_from_file(path: Path, container: str) -> None:
    with h5py.File(path) as file:
        dataset = file["labels"]
        labels = da.from_array(dataset) if container == "dask array" else dataset
        selection = balanced_indices(labels, N, rng=0)
        check_selection(selection, dataset, N)
        assert np.array_equal(selection.sizes, np.bincount(dataset[:SLAB]) * (len(dataset) // SLAB))

"""Balanced training batches: beside h5py, with little memory, and resumed."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import dask
import h5py
import numpy as np

from benchmarks.arrays import (
    standard,
    stored,
    warm,
)
from benchmarks.bench_choosing import skewed_labels
from benchmarks.harness import OURS, Section, Settings, duration, race, ratio, standard_values
from benchmarks.reading import require_equal
from dask_sampling import Selection, Strata, iter_batches, open_array

BATCH_SIZE = 256
N_CLUSTERS = 300
SLAB = 100_000
LAYOUTS = {
    "contiguous": {},
    "gzip + shuffle, chunks (1000, 100)": {
        "chunks": (1000, 100),
        "compression": "gzip",
        "shuffle": True,
    },
}

Batches = Iterator[tuple[np.ndarray, np.ndarray]]


def run(settings: Settings) -> list[Section]:
    return [
        beside_h5py(settings),
        with_little_memory(settings),
        resuming(settings),
    ]


def beside_h5py(settings: Settings) -> Section:
    n_rows = settings.pick(5_000_000, quick=4000)
    labels = skewed_labels(n_rows, N_CLUSTERS)
    rows = []
    for layout, options in LAYOUTS.items():
        path = settings.built(
            f"batches-{layout.split()[0]}-{n_rows}.h5",
            lambda path, options=options: write(path, labels, options),
        )
        # The peer has no start-up cost and a steady rate, so fewer batches measure it.
        n_batches = settings.pick(
            {OURS: 2000, "h5py": 10 if options else 500}, quick={OURS: 3, "h5py": 1}
        )
        rates, waits = measure(path, labels, n_batches, rounds=settings.pick(2, quick=1))
        ours, peer = rates[OURS], rates["h5py"]
        rows.append([layout, f"{ours:,.0f}", f"{peer:,.0f}", ratio(ours / peer), f"{waits:.2f} s"])
    return Section(
        "Training batches",
        f"Rows per second at batch size {BATCH_SIZE} from {n_rows:,} × 100 float32 in HDF5, "
        f"equally from {N_CLUSTERS} skewed clusters, over 2,000 batches "
        "(h5py: 500, and 10 on gzip). "
        "The time of `iter_batches` includes opening the file and indexing the labels. The "
        "peer makes one `dset[row]` call for each row, with a 256 MiB chunk cache, and is "
        "handed its row numbers for free.",
        ["layout", OURS, "h5py, row by row", "speed-up", "wait for our first batch"],
        rows,
    )


def write(path: Path, labels: np.ndarray, options: dict) -> None:
    """Write standard values, but with each row's position and label in its first two columns."""
    values = standard_values(0, min(SLAB, len(labels)))
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", (len(labels), 100), np.float32, **options)
        for start in range(0, len(labels), len(values)):
            stop = start + len(values)
            values[:, 0], values[:, 1] = np.arange(start, stop), labels[start:stop]
            dataset[start:stop] = values


def measure(
    path: Path, labels: np.ndarray, n_batches: dict[str, int], rounds: int
) -> tuple[dict[str, float], float]:
    """Return each contestant's rows per second, and the seconds until our first batch."""
    values = standard_values(0, min(SLAB, len(labels)))
    seeds, waits = itertools.count(), []

    def ours(given: tuple[int, np.ndarray]) -> list:
        start = time.perf_counter()
        batches = iter_batches(
            open_array(path, "x"), labels, BATCH_SIZE, n_batches=n_batches[OURS], rng=given[0]
        )
        first = next(batches)
        waits.append(time.perf_counter() - start)
        return [first, *batches]

    def check(name: str, given: object, batches: list) -> None:
        assert len(batches) == n_batches[name]
        for rows, classes in batches:
            positions = rows[:, 0].astype(np.int64)
            assert rows.shape == (BATCH_SIZE, 100)
            assert np.array_equal(labels[positions], classes)
            assert np.array_equal(rows[:, 2:], values[positions % len(values), 2:])

    balanced_rows = weighted_sampler(labels, n_batches["h5py"])
    seconds = race(
        {OURS: ours, "h5py": lambda given: list(row_by_row(path, labels, given[1]))},
        fresh_input=lambda: (next(seeds), balanced_rows()),
        check=check,
        rounds=rounds,
    )
    rates = {name: n_batches[name] * BATCH_SIZE / seconds[name] for name in seconds}
    return rates, float(np.median(waits[1:]))


def weighted_sampler(labels: np.ndarray, n_batches: int) -> Callable[[], np.ndarray]:
    rng, weights = np.random.default_rng(0), 1 / np.bincount(labels)[labels]
    return lambda: rng.choice(len(labels), (n_batches, BATCH_SIZE), p=weights / weights.sum())


def row_by_row(path: Path, labels: np.ndarray, batches: np.ndarray) -> Batches:
    with h5py.File(path, rdcc_nbytes=256 * 2**20, rdcc_nslots=100_003) as file:
        dataset = file["x"]
        for batch in batches:
            yield np.array([dataset[row] for row in batch.tolist()]), labels[batch]


def walked_rows(strata: Strata, size: int, count: int, seed: int) -> np.ndarray:
    """Return the flat positions of a walk's batches."""
    positions = np.arange(np.prod(strata.shape)).reshape(strata.shape)
    axis = tuple(range(positions.ndim))
    batches = iter_batches(positions, strata, size, n_batches=count, axis=axis, rng=seed)
    return np.concatenate([rows for rows, _ in batches])


def with_little_memory(settings: Settings) -> Section:
    path, values = stored(settings, "hdf5-gzip"), standard(settings)
    ahead, size, passes = settings.pick((10_000, 250, 10), quick=(500, 250, 2))
    labels, seeds = skewed_labels(len(values), N_CLUSTERS), itertools.count(step=passes)
    darr, strata, count = open_array(path, "x"), Strata(labels), passes * ahead // size

    def draws(seed: int) -> Iterator[Selection]:
        options = {"strategy": "equal", "oversample": True, "order": "shuffle"}
        for each in range(seed, seed + passes):
            yield strata.draw(ahead, share_chunks=darr, rng=each, **options)

    def check(name: str, seed: int, batches: list) -> None:
        is_walk = name == "the walk"
        at = walked_rows(strata, size, count, seed) if is_walk else np.concatenate([*draws(seed)])
        rows, classes = map(np.concatenate, zip(*batches, strict=True))
        require_equal(name, rows, values[at])
        require_equal(name, classes, labels[at])

    contestants = {
        "the walk": lambda seed: list(iter_batches(darr, strata, size, n_batches=count, rng=seed)),
        "passes over draws with `share_chunks`": lambda seed: [
            batch for drawn in draws(seed) for batch in iter_batches(darr, drawn, size)
        ],
    }
    warm(path)
    with dask.config.set({"array.chunk-size": 2 * ahead * values[0].nbytes}):
        seconds = race(
            contestants, fresh_input=seeds.__next__, check=check, rounds=settings.pick(3, quick=1)
        )
    return Section(
        "Batches with little memory",
        f"{passes * ahead:,} rows of the standard gzip array, equally from {N_CLUSTERS} skewed "
        f"clusters, with room for {ahead:,} rows ahead. Each pass is a new draw of as many, and "
        "its time includes drawing. The labels are indexed already.",
        ["order", "rows a second", "speed-up"],
        [
            [name, f"{passes * ahead / taken:,.0f}", ratio(seconds["the walk"] / taken)]
            for name, taken in seconds.items()
        ],
    )


def resuming(settings: Settings) -> Section:
    n_rows, starts = settings.pick(5_000_000, quick=4000), (0, 1_000_000)
    labels, positions = skewed_labels(n_rows, N_CLUSTERS), np.arange(n_rows)
    strata, rows = Strata(labels), []

    def first_batch(size: int, strategy: str, start: int, seed: int) -> tuple:
        options = {"strategy": strategy, "start_batch": start, "rng": seed}
        return next(iter_batches(positions, strata, size, **options))

    for size, strategy in [(512, "equal"), (32, "equal"), (32, "blend")]:
        seconds = race(
            {start: partial(first_batch, size, strategy, start) for start in starts},
            fresh_input=itertools.count().__next__,
            check=lambda name, seed, batch: require_equal(name, batch[1], labels[batch[0]]),
            rounds=settings.pick(3, quick=1),
        )
        rows.append([str(size), strategy, *map(duration, seconds.values())])
    return Section(
        "Resuming batches",
        f"The wait for the first batch, from {n_rows:,} rows in {N_CLUSTERS} skewed clusters that "
        "are indexed already.",
        ["batch size", "strategy", *(f"from batch {start:,}" for start in starts)],
        rows,
    )

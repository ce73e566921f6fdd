"""The whole job: labels and a file in, a sample out, beside pandas and the fastest reader."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.arrays import MAIN, expected_rows, length, stored, warm
from benchmarks.bench_choosing import N, sample_frame, skewed_labels
from benchmarks.harness import OURS, Section, Settings, duration, race, ratio
from benchmarks.peers import Contestant, peers
from benchmarks.reading import require_equal
from dask_sampling import balanced_indices, open_array, take

# The readers that win, or come close, in the table of layouts.
READERS = {
    "hdf5-contiguous": ["h5py index, no sieve"],
    "hdf5-gzip": ["h5py index", "h5py loop"],
    "zarr-shards": ["TensorStore", "TensorStore, mmap"],
    "blosc2-small": ["blosc2 index, mmap"],
}
Result = tuple[np.ndarray, np.ndarray]


def run(settings: Settings) -> list[Section]:
    labels, seeds, table = skewed_labels(length(settings), 300), iter(range(1000)), []

    def check(name: str, seed: int, result: Result) -> None:
        indices, rows = result
        require_equal(name, rows, expected_rows(settings, indices))
        if not 0.5 * N < len(np.unique(indices)) < 1.5 * N:
            raise AssertionError(f"{name} drew {len(indices)} rows")

    for name, readers in READERS.items():
        path = stored(settings, name)
        known = peers(path, MAIN[name])
        contestants = {reader: partial(_with_pandas, labels, known[reader]) for reader in readers}
        contestants[OURS] = partial(_ours, labels, path, "x" if "hdf5" in name else None)
        warm(path)
        seconds = race(
            contestants,
            fresh_input=lambda: next(seeds),
            check=check,
            rounds=settings.pick(5, quick=1),
        )
        ours, best = seconds.pop(OURS), min(readers, key=seconds.__getitem__)
        peer = f"{duration(seconds[best])} ({best})"
        table.append([MAIN[name].title, duration(ours), peer, f"**{ratio(seconds[best] / ours)}**"])
    method = (
        f"{N} rows of the standard array, from int32 labels in 300 skewed clusters. The peer is "
        "pandas `groupby(...).sample(frac=...)`, and then the fastest reader of that layout."
    )
    return [
        Section("The whole job", method, ["layout", OURS, "pandas and reader", "speed-up"], table)
    ]


def _ours(labels: np.ndarray, path: Path, dataset: str | None, seed: int) -> Result:
    selection = balanced_indices(labels, N, rng=seed)
    return selection.indices, take(open_array(path, dataset), selection).compute()


def _with_pandas(labels: np.ndarray, read: Contestant, seed: int) -> Result:
    indices = np.sort(sample_frame(pd.DataFrame({"label": labels}, copy=False), N, seed).index)
    return indices, read(indices)

"""The general path against dask's own indexing, on arrays that have no direct path."""

from __future__ import annotations

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from benchmarks.arrays import fifth, standard
from benchmarks.harness import OURS, Section, Settings, duration, race, ratio
from benchmarks.reading import fresh_rows, require_equal
from dask_sampling import take


def run(settings: Settings) -> list[Section]:
    values, table = np.array(fifth(standard(settings))), []
    for blocks in settings.pick((4, 200), quick=(4,)):
        darr = da.from_array(values, chunks=(len(values) // blocks, -1), name=False) * 2
        for count in settings.pick((1000, 100_000), quick=(100,)):
            for order in ("ascending", "shuffled"):
                seconds = race(
                    {OURS: partial(_with_take, darr), "dask": partial(_with_dask, darr)},
                    fresh_input=partial(_rows, len(values), count, order),
                    check=lambda name, rows, result: require_equal(name, result, values[rows] * 2),
                    rounds=settings.pick(5 if count == 1000 or blocks == 4 else 2, quick=1),
                )
                times = [duration(seconds[OURS]), duration(seconds["dask"])]
                speedup = ratio(seconds["dask"] / seconds[OURS])
                table.append([f"{count:,} {order}", str(blocks), *times, f"**{speedup}**"])
    method = "Rows of `darr * 2`, where `darr` holds 1,000,000 × 100 standard values in memory."
    header = ["rows", "blocks", OURS, "`darr[rows]`", "speed-up"]
    return [Section("The general path", method, header, table)]


def _rows(length: int, count: int, order: str) -> np.ndarray:
    rows = fresh_rows(length, count)
    return rows if order == "ascending" else np.random.default_rng().permutation(rows)


def _with_take(darr: Any, rows: np.ndarray) -> np.ndarray:
    return take(darr, rows).compute()


def _with_dask(darr: Any, rows: np.ndarray) -> np.ndarray:
    return darr[rows].compute()

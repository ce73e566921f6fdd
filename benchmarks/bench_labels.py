"""A column of a clean CSV file, against pandas."""

from __future__ import annotations

import csv
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import OURS, Section, Settings, duration, race, ratio
from dask_sampling import read_labels

CLUSTERS = 300
NAMES = np.array([f"cell type {number}" for number in range(CLUSTERS)], object)
ENGINES = ("c", "pyarrow")


@dataclass(frozen=True)
class Summary:
    title: str
    values: np.ndarray
    other_columns: bool = False
    dialect: dict[str, Any] = field(default_factory=dict)

    def labels(self, rows: int) -> np.ndarray:
        return np.random.default_rng(0).choice(self.values, rows)

    def write(self, rows: int, path: Path) -> None:
        frame = pd.DataFrame({"label": self.labels(rows)})
        if self.other_columns:
            frame.insert(0, "score", np.arange(rows) % 9973 / 10_000)
            frame.insert(0, "cell", [f"AAACCTG{row:09}" for row in range(rows)])
        frame.to_csv(path, index=False, **self.dialect)


TABLES = {
    "integers": Summary("integers", np.arange(CLUSTERS)),
    "text": Summary("text", NAMES),
    "three": Summary("text, last of three columns", NAMES, True),
    "quoted": Summary(
        "the same, quoted, with CRLF",
        NAMES,
        True,
        {"quoting": csv.QUOTE_NONNUMERIC, "lineterminator": "\r\n"},
    ),
}


def run(settings: Settings) -> list[Section]:
    rows, lines = settings.pick(5_000_000, quick=50_000), []
    for name, table in TABLES.items():
        path = settings.built(f"labels-{name}-{rows}.csv", partial(table.write, rows))
        peers = {engine: partial(_with_pandas, engine) for engine in ENGINES}
        seconds = race(
            {OURS: partial(read_labels, column="label"), **peers},
            fresh_input=partial(Path, path),
            check=partial(_require_labels, table.labels(rows)),
            rounds=settings.pick(3, quick=1),
        )
        shares = [f"**{ratio(seconds[OURS] / seconds[engine])}**" for engine in ENGINES]
        lines.append([table.title, *map(duration, seconds.values()), *shares])
    method = (
        f"One column of {rows:,} rows and {CLUSTERS} clusters, with pyarrow installed. "
        "`pandas.read_csv` is given `usecols`, and each of its two engines. Below 1× is faster."
    )
    header = ["labels", OURS, "pandas, C", "pandas, pyarrow", "time ÷ C", "time ÷ pyarrow"]
    return [Section("Labels from CSV", method, header, lines)]


def _with_pandas(engine: str, path: Path) -> np.ndarray:
    return pd.read_csv(path, usecols=["label"], engine=engine)["label"].to_numpy()


def _require_labels(expected: np.ndarray, name: str, path: Path, found: np.ndarray) -> None:
    if found.dtype != expected.dtype or not np.array_equal(found, expected):
        raise AssertionError(f"{name} read other labels from {path}")

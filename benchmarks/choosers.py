"""The other ways to choose some rows of each cluster, each with the fastest query that was found.

Each starts from its own table, which is built beforehand, and returns the rows' positions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import duckdb
import numpy as np
import pandas as pd
import polars as pl

#: From a seed to the chosen rows.
Chooser = Callable[[int], np.ndarray]


def choosers(labels: Any, wanted: int, only: np.ndarray | None = None) -> dict[str, Chooser]:
    """Return the peers. With ``only``, each first keeps the rows of those clusters."""
    frame = pd.DataFrame({"label": labels})
    table = pl.from_pandas(frame).with_row_index("row")
    database = duckdb.connect()
    database.register("frame", frame)
    database.execute("CREATE TABLE labels AS SELECT label FROM frame")
    clusters = frame["label"].nunique() if only is None else len(only)
    count = max(wanted // clusters, 1)
    smallest = frame["label"].value_counts().min()

    def with_pandas(seed: int) -> np.ndarray:
        kept = frame if only is None else frame[frame["label"].isin(only)]
        # With a Generator, pandas does not shuffle the whole of each group.
        groups, rng = kept.groupby("label", sort=False, observed=True), np.random.default_rng(seed)
        return groups.sample(frac=min(wanted / len(kept), 1), random_state=rng).index.to_numpy()

    def with_polars(seed: int) -> np.ndarray:
        kept = table if only is None else table.filter(pl.col("label").is_in(only))
        size = count if count <= smallest else pl.col("row").list.len().clip(0, count)
        # With a seed of its own, sample would take the same places in every cluster.
        pl.set_random_seed(seed)
        lists = kept.group_by("label").agg("row").select(pl.col("row").list.sample(size))
        return lists["row"].explode().to_numpy()

    def with_duckdb(seed: int) -> np.ndarray:
        where = "" if only is None else f"WHERE label IN ({', '.join(map(str, only))})"
        lowest = f"min_by(rowid, hash(rowid + {seed * len(frame)}), {count})"
        query = f"SELECT unnest({lowest}) AS row FROM labels {where} GROUP BY label"
        return database.sql(query).fetchnumpy()["row"]

    return {"pandas": with_pandas, "polars": with_polars, "DuckDB": with_duckdb}


def check_rows(name: str, rows: np.ndarray, wanted: int) -> None:
    """A peer rounds each cluster's count by itself, so its total is only near the one wanted."""
    if not 0.5 * wanted < len(np.unique(rows)) == len(rows) < 1.5 * wanted:
        raise AssertionError(f"{name} drew {len(rows)} rows, of which some may repeat")

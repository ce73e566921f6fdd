"""The whole job on Parquet, beside polars and DuckDB, and beside Lance on its own format."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import duckdb
import lance
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.arrays import warm
from benchmarks.bench_choosing import N, skewed_labels
from benchmarks.choosers import check_rows
from benchmarks.harness import (
    Section,
    Settings,
    duration,
    peak_memory,
    race,
    ratio,
    standard_values,
)
from benchmarks.streaming import sample_table
from dask_sampling import explain
from dask_sampling.formats.parquet.footer import _FOOTERS

CLUSTERS, WIDTH = 300, 100
ORDINARY, SHARED = "ordinary", "shared"
SMALL_PAGES = {"data_page_size": 16 << 10, "write_page_index": True}
WRITERS: dict[str, Callable[[pa.Table, Path], object]] = {
    "pyarrow's defaults": pq.write_table,
    "polars' defaults": lambda table, path: pl.from_arrow(table).write_parquet(path),
    "DuckDB's defaults": lambda table, path: duckdb.from_arrow(table).write_parquet(str(path)),
    "pages of 16 kB, with an index": partial(pq.write_table, **SMALL_PAGES),
}


def vectors_table(length: int) -> pa.Table:
    vectors = pa.FixedSizeListArray.from_arrays(standard_values(0, length).ravel(), WIDTH)
    labels = skewed_labels(length, CLUSTERS)
    return pa.table({"id": np.arange(length), "label": labels, "value": vectors})


def text_table(length: int) -> pa.Table:
    """Each row has 30 words, of about 200 letters in all."""
    rng = np.random.default_rng(0)
    letters = rng.integers(97, 123, (20_000, 9), np.uint8)
    words = pa.array([bytes(row[: rng.integers(3, 10)]).decode() for row in letters])
    lists = pa.ListArray.from_arrays(
        np.arange(length + 1) * 30,
        words.take((len(words) ** rng.random(length * 30, "f4")).astype("i4") - 1),
    )
    return vectors_table(length).set_column(2, "value", pc.binary_join(lists, " "))


def run(settings: Settings) -> list[Section]:
    length, rounds = settings.pick(2_000_000, quick=20_000), settings.pick(5, quick=1)
    vectors, text, rows = vectors_table(length), text_table(length), []
    cases = [(title, vectors, write) for title, write in WRITERS.items()]
    cases += [("text, pyarrow's defaults", text, pq.write_table)]
    cases += [("text, pages of 16 kB", text, partial(pq.write_table, **SMALL_PAGES))]
    for number, (title, table, write) in enumerate(cases):
        path = settings.built(f"table-{number}.parquet", partial(write, table))
        rows.append(_line(title, path, path, table, _peers(path), rounds))
    path = settings.built("table.lance", partial(lance.write_dataset, vectors))
    peer = {"polars and Lance's `take`": partial(_with_lance, path)}
    rows.append(_line("Lance", path, partial(lance.dataset, path), vectors, peer, rounds))
    method = (
        f"{N} balanced rows of {length:,}, from the path to a table. Each row has an id, one of "
        f"{CLUSTERS} skewed labels, and {WIDTH} standard values or 30 words. The peer is the "
        "fastest of several queries in polars and DuckDB, which choose ids and then fetch them. "
        f"Times are medians of {rounds} rounds. The bytes are those of an ordinary draw's rows."
    )
    header = ["file", "fastest peer", "ordinary draw", "shared chunks", "bytes read"]
    return [Section("Tables", method, header, rows), _memory(settings, vectors)]


def _line(
    title: str, path: Path, data: object, table: pa.Table, peers: dict[str, Callable], rounds: int
) -> list[str]:
    def ours(share: bool, seed: int) -> pa.Table:
        return sample_table(data() if callable(data) else data, share, seed)

    def check(name: str, seed: int, found: pa.Table) -> None:
        ids = found["id"].to_numpy()
        check_rows(name, ids, N)
        if found.to_pydict() != table.take(ids).to_pydict():
            raise AssertionError(f"{name} gave other rows")

    warm(path)
    is_parquet = path.is_file()
    draws = {ORDINARY: partial(ours, False)} | ({SHARED: partial(ours, True)} if is_parquet else {})
    seconds = race(
        peers | draws,
        fresh_input=count().__next__,
        check=check,
        rounds=rounds,
        before_each=_FOOTERS.clear,  # Each run finds the pages anew.
        keeps=lambda name, first: name in draws or first[name] < 2 * min(map(first.get, peers)),
    )
    best, read = min(peers, key=seconds.__getitem__), ""
    if is_parquet:
        tasks = explain(ours(False, 0), analyze=True).tasks
        read = f"{sum(task.exec_stats.bytes_read for task in tasks) / path.stat().st_size:.0%}"
    cells = [
        f"{duration(seconds[name])}, **{ratio(seconds[best] / seconds[name])}**"
        if name in draws
        else ""
        for name in (ORDINARY, SHARED)
    ]
    return [title, f"{duration(seconds[best])} ({best.partition(',')[0]})", *cells, read]


def _peers(path: Path) -> dict[str, Callable[[int], pa.Table]]:
    return {
        "polars, by id": partial(_with_polars, path, "auto", "auto"),
        "polars, streaming": partial(_with_polars, path, "streaming", "prefiltered"),
        "polars, in memory": partial(_with_polars, path, "in-memory", "prefiltered"),
        "DuckDB, by list": partial(_with_duckdb, path, "id", True),
        "DuckDB, by join": partial(_with_duckdb, path, "id", False),
        "DuckDB, by number": partial(_with_duckdb, path, "file_row_number", False),
    }


def _polars_ids(labels: pl.LazyFrame, seed: int) -> pl.Series:
    pl.set_random_seed(seed)
    size = pl.col("id").list.len().clip(0, N // CLUSTERS)
    lists = labels.group_by("label").agg("id").select(pl.col("id").list.sample(size))
    return lists.collect()["id"].explode()


def _with_polars(path: Path, engine: str, parallel: str, seed: int) -> pa.Table:
    ids = _polars_ids(pl.scan_parquet(path), seed)
    wanted = pl.scan_parquet(path, parallel=parallel).filter(pl.col("id").is_in(ids.implode()))
    return wanted.collect(engine=engine).to_arrow()


def _with_duckdb(path: Path, key: str, as_list: bool, seed: int) -> pa.Table:
    file = f"read_parquet('{path}', file_row_number=true)"
    lowest = f"min_by({key}, hash({key} + {seed << 32}), {N // CLUSTERS})"
    ids = f"SELECT unnest({lowest}) FROM {file} GROUP BY label"
    if as_list:
        ids = ", ".join(str(each) for (each,) in duckdb.sql(ids).fetchall())
    return duckdb.sql(
        f"SELECT id, label, value FROM {file} WHERE {key} IN ({ids})"
    ).to_arrow_table()


def _with_lance(path: Path, seed: int) -> pa.Table:
    dataset = lance.dataset(path)
    labels = pl.from_arrow(dataset.to_table(["label"])).with_row_index("id")
    return dataset.take(_polars_ids(labels.lazy(), seed).sort().to_arrow())


def _memory(settings: Settings, table: pa.Table) -> Section:
    def tenfold(path: Path) -> None:
        with pq.ParquetWriter(path, table.schema) as writer:
            for _ in range(10):
                writer.write_table(table)

    paths = settings.folder / "table-0.parquet", settings.built("table-long.parquet", tenfold)
    rows = []
    for path in paths:
        before, peak = peak_memory(sample_table, path, False, 0)
        sizes = (f"{size / 1e6:,.0f} MB" for size in (path.stat().st_size, before, peak))
        rows.append([f"{pq.read_metadata(path).num_rows:,}", *sizes])
    method = "The same job on a file with pyarrow's defaults, in a new process."
    return Section("Memory for a table", method, ["rows", "file", "after imports", "peak"], rows)

"""Columns of Parquet files, read through pyarrow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from dask_sampling.choose.coding import Coded
from dask_sampling.errors import FormatError, import_extra
from dask_sampling.labels.columns import Column, position_of
from dask_sampling.labels.containers import sliceable
from dask_sampling.labels.values import Labels, decoded, expand
from dask_sampling.storage.stream import ReaderStream

MAGIC = b"PAR1"


def read_parquet(
    stream: ReaderStream, name: str, columns: Sequence[Column]
) -> list[tuple[str, Labels]]:
    """Return the name and the labels of each column, reading no other."""
    with _opened(stream, name) as file:
        wanted = [_column_name(column, file.schema_arrow, name) for column in columns]
        table = file.read(wanted, use_threads=False)
    return [(column, _labels(table[column])) for column in wanted]


def names_in(stream: ReaderStream, name: str) -> list[str]:
    with _opened(stream, name) as file:
        return list(file.schema_arrow.names)


@contextmanager
def _opened(stream: ReaderStream, name: str) -> Iterator[Any]:
    parquet = import_extra("pyarrow.parquet", extra="arrow", purpose=f"Reading {name}")
    import pyarrow

    try:
        yield parquet.ParquetFile(stream, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise stream.failure or FormatError(
            f"{name} cannot be read as Parquet, and may be truncated or corrupt: {error}"
        ) from error


def _column_name(column: Column, schema: Any, table: str) -> str:
    """pandas stores its index as the last columns, which only a name should reach."""
    names: list[str] = [name for name in schema.names if not name.startswith("__index_level_")]
    if not isinstance(column, str):
        with suppress(ValueError, TypeError, KeyError):  # Not pandas' metadata, or none.
            index = schema.pandas_metadata["index_columns"]
            names = [name for name in names if name not in index] or names
    return names[position_of(column, names, table)]


def _labels(column: Any) -> Labels:
    labels = sliceable(column, "column")
    if isinstance(labels, Coded):
        return expand(Coded(decoded(labels.values), labels.codes))
    plain: Labels = labels
    return plain

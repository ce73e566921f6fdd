"""Columns of Parquet files, read through pyarrow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dask_sampling.choose.coding import Coded
from dask_sampling.errors import FormatError, import_extra
from dask_sampling.labels.containers import sliceable
from dask_sampling.labels.files.columns import Column, position_of
from dask_sampling.labels.files.values import Labels, decoded, expand
from dask_sampling.storage.stream import ReaderStream

MAGIC = b"PAR1"


def read_parquet(
    stream: ReaderStream, name: str, columns: Sequence[Column]
) -> list[tuple[str, Labels]]:
    """Return the name and the labels of each column, reading no other."""
    parquet = import_extra("pyarrow.parquet", extra="arrow", purpose=f"Reading {name}")
    import pyarrow

    try:
        file = parquet.ParquetFile(stream, pre_buffer=False)
        # pandas adds its index as a last column, which -1 should not mean.
        names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
        wanted = [names[position_of(column, names, name)] for column in columns]
        table = file.read(wanted, use_threads=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise stream.failure or FormatError(
            f"{name} cannot be read as Parquet, and may be truncated or corrupt: {error}"
        ) from error
    return [(column, _labels(table[column])) for column in wanted]


def _labels(column: Any) -> Labels:
    labels = sliceable(column, "column")
    if isinstance(labels, Coded):
        return expand(Coded(decoded(labels.values), labels.codes))
    plain: Labels = labels
    return plain

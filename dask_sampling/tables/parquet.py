"""Columns of Parquet files, and of folders of them, read through pyarrow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
from dask.utils import natural_sort_key

from dask_sampling.choose.coding import Coded
from dask_sampling.errors import FormatError, import_extra
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location, key_in
from dask_sampling.storage.reader import Reader
from dask_sampling.storage.stream import ReaderStream
from dask_sampling.tables.frames import coded_arrow
from dask_sampling.tables.keys import ColumnKey, position_of
from dask_sampling.tables.values import Labels, TextColumn, decoded, expand

_SUFFIXES = (".parquet", ".parq", ".pq")
_ZARR = ("zarr.json", ".zarray", ".zgroup")
_MOST_NAMES = 1 << 30
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
# Delta Lake and Hudi keep the files of earlier versions beside the current ones.
_LOGS = ("_delta_log", ".hoodie")


@dataclass(frozen=True)
class ParquetFile:
    location: Location
    #: The columns that its folders name, as in ``year=2024/part.0.parquet``.
    partition: dict[str, str] = field(default_factory=dict)

    def names(self) -> list[str]:
        with self._opened() as file:
            return [*file.schema_arrow.names, *self.partition]

    def read(self, columns: Sequence[ColumnKey]) -> list[tuple[str, Labels | TextColumn]]:
        """Return the name and the labels of each column, reading no other."""
        with self._opened() as file:
            schema, rows = file.schema_arrow, file.metadata.num_rows
            wanted = [self._name_of(column, schema) for column in columns]
            table = file.read([name for name in wanted if name in schema.names], use_threads=False)
        return [
            (name, _labels(table[name]))
            if name in schema.names
            else (name, TextColumn([self.partition[name]], np.zeros(rows, np.int32)))
            for name in wanted
        ]

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        name = self.location.name()
        parquet = import_extra("pyarrow.parquet", extra="arrow", purpose=f"Reading {name}")
        import pyarrow

        with connect(self.location) as reader:
            stream = ReaderStream(reader)
            try:
                yield parquet.ParquetFile(stream, pre_buffer=False)
            except (pyarrow.ArrowException, OSError) as error:
                raise stream.failure or FormatError(
                    f"{name} cannot be read as Parquet, and may be truncated or corrupt: {error}"
                ) from error
            reader.confirm([""])

    def _name_of(self, column: ColumnKey, schema: Any) -> str:
        """pandas stores its index as the last columns, which only a name should reach."""
        names: list[str] = [name for name in schema.names if not name.startswith("__index_level_")]
        names += [name for name in self.partition if name not in names]
        if not isinstance(column, str):
            with suppress(ValueError, TypeError, KeyError):  # Not pandas' metadata, or none.
                index = schema.pandas_metadata["index_columns"]
                names = [name for name in names if name not in index] or names
        return names[position_of(column, names, self.location.name())]


def is_parquet(reader: Reader, key: str = "") -> bool:
    return reader.read(key, 0, 4) == b"PAR1"


def files_in_folder(location: Location) -> list[ParquetFile]:
    """Return the Parquet files at any depth below a folder, in the order of ``dask.dataframe``.

    A folder that has a Zarr store in it is taken for a group, and gives none.
    """
    with connect(location) as reader:
        keys = sorted(_keys_below(reader, ""), key=natural_sort_key)
    if _ZARR[0] in keys:
        return []
    escaped = quote if location.url.startswith(("http://", "https://")) else str
    return [
        ParquetFile(
            replace(location, url=f"{location.url.rstrip('/')}/{escaped(key)}"), _named(key)
        )
        for key in keys
    ]


def _keys_below(reader: Reader, folder: str) -> Iterator[str]:
    names = reader.names(folder, _MOST_NAMES)
    if log := next((name for name in _LOGS if name in names), None):
        raise FormatError(
            f"{reader.location.name(folder)} is a table with a history ({log}), so its files may "
            "hold deleted rows. Read it with its own library, and pass the column itself as labels."
        )
    if any(name in _ZARR for name in names):
        yield from _ZARR
        return
    keys = [key_in(folder, name) for name in names if not name.startswith((".", "_"))]
    for key, version in zip(keys, reader.versions(keys), strict=True):
        if version is None:
            yield from _keys_below(reader, key)
        # A damaged part must raise, as leaving it out would shift every later label.
        elif key.endswith(_SUFFIXES) or is_parquet(reader, key):
            yield key


def _named(key: str) -> dict[str, str]:
    pairs = (folder.split("=", 1) for folder in key.split("/")[:-1] if "=" in folder)
    return {unquote(name): "" if text == _NO_VALUE else unquote(text) for name, text in pairs}


def _labels(column: Any) -> Labels:
    labels = coded_arrow(column, "column")
    if isinstance(labels, Coded):
        return expand(Coded(decoded(labels.values), labels.codes))
    plain: Labels = labels
    return plain

"""Columns of Parquet files, and of folders of them, read through pyarrow."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
from dask.utils import natural_sort_key

from dask_sampling.choose.coding import Coded
from dask_sampling.errors import FormatError, import_extra
from dask_sampling.sources.memory import Range
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location, key_in
from dask_sampling.storage.reader import Reader, Version
from dask_sampling.storage.stream import ReaderStream
from dask_sampling.tables.column import Column, untyped_column
from dask_sampling.tables.frames import coded_arrow
from dask_sampling.tables.table import ColumnKey, Table, guess_names, position_of
from dask_sampling.tables.values import decoded

_SUFFIXES = (".parquet", ".parq", ".pq")
_ZARR = ("zarr.json", ".zarray", ".zgroup")
_MOST_TRIED = 300
_MOST_NAMES = 1 << 30
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
# These keep the files of earlier versions beside the current ones, as Iceberg does.
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


@dataclass(eq=False)
class ParquetFile(Table):
    """All that is read of it comes from the version that was first seen."""

    location: Location
    #: The columns that folders name, as in ``year=2024/part.0.parquet``, if it is part of a table.
    partition: dict[str, str | None] = field(default_factory=dict)
    version: Version | None = None
    titles_read: Sequence[ColumnKey] = ()

    def __post_init__(self) -> None:
        self.name = self.location.name()

    def titles(self) -> list[str]:
        with self._opened() as file:
            return list(dict.fromkeys([*file.schema_arrow.names, *self.partition]))

    def column(self, key: ColumnKey) -> Column:
        return self.columns([key])[0]

    def columns(self, keys: Sequence[ColumnKey]) -> list[Column]:
        # A glob or a list names the files of a table without their folder.
        folders = _named(self.location.url.partition("?")[0].replace(os.sep, "/")) | self.partition
        with self._opened() as file:
            schema, rows = file.schema_arrow, file.metadata.num_rows
            wanted = [key if key in folders else self._title_of(key, schema) for key in keys]
            table = file.read([each for each in wanted if each in schema.names], use_threads=False)
        self.titles_read = [*self.titles_read, *wanted]
        return [
            self._held(title, table[title])
            if title in schema.names
            else untyped_column(self.name, title, [folders[title]], np.zeros(rows, np.int8))
            for title in map(str, wanted)
        ]

    def row_names(self) -> Column | None:
        with self._opened() as file:
            index, rows = _index_of(file.schema_arrow), file.metadata.num_rows
            if len(index) == 1 and isinstance(index[0], dict) and index[0].get("step", 1) != 1:
                return Column.held(
                    self.name, index[0]["start"] + index[0]["step"] * np.arange(rows)
                )
            stored = [each for each in index if each in file.schema_arrow.names]
            self.guesses_row_names = len(stored) != 1
            if (title := self._guessed(file) if self.guesses_row_names else stored[0]) is None:
                return None
            names = file.read([title], use_threads=False)[title]
        if names.type.num_fields or hasattr(names.type, "storage_type"):
            return None  # Only pandas can turn these back into its periods or intervals.
        if str(names.type).startswith(("int", "uint")):
            return Column.held(self.name, names.to_numpy())
        return Column(self.name, Range((rows,)), decode=lambda at: names.take(at).to_numpy())

    def _guessed(self, file: Any) -> str | None:
        titles = file.schema_arrow.names[:2]
        simple = list(
            itertools.takewhile(lambda t: not file.schema_arrow.field(t).type.num_fields, titles)
        )
        head = next(file.iter_batches(_MOST_TRIED, columns=simple, use_threads=False), None)
        firsts = [
            column.to_numpy(zero_copy_only=False) for column in (head.columns if head else ())
        ]
        place = guess_names(firsts)
        return None if place is None or titles[place] in self.titles_read else titles[place]

    def _held(self, title: str, values: Any) -> Column:
        found = coded_arrow(values, "column")
        if isinstance(found, Coded):
            found = Coded(decoded(found.values), found.codes)
        return Column.held(f"{title!r} of {self.name}", found, title)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        name = self.location.name()
        parquet = import_extra("pyarrow.parquet", extra="arrow", purpose=f"Reading {name}")
        import pyarrow

        with connect(self.location) as reader:
            self.version = self.version or reader.require("")
            reader.pin("", self.version)
            stream = ReaderStream(reader)
            try:
                yield parquet.ParquetFile(stream, pre_buffer=False)
            except (pyarrow.ArrowException, OSError) as error:
                raise stream.failure or FormatError(
                    f"{name} cannot be read as Parquet, and may be truncated or corrupt: {error}"
                ) from error
            reader.confirm([""])

    def _title_of(self, key: ColumnKey, schema: Any) -> str:
        """pandas stores its index as the last columns, which only a name should reach."""
        names: list[str] = [name for name in schema.names if not name.startswith("__index_level_")]
        names += [name for name in self.partition if name not in names]
        if not isinstance(key, str):
            names = [name for name in names if name not in _index_of(schema)] or names
        return names[position_of(key, names, self.name)]


def _index_of(schema: Any) -> list[Any]:
    with suppress(ValueError, TypeError, KeyError):  # Not pandas' metadata, or none.
        return list(schema.pandas_metadata["index_columns"])
    return []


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
    log = next((library for name, library in _LOGS.items() if name in names), None)
    listed = reader.names(key_in(folder, "metadata"), _MOST_NAMES) if "metadata" in names else ()
    if log := "Iceberg" if any(name.endswith(".metadata.json") for name in listed) else log:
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


def _named(key: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in key.split("/")[:-1] if "=" in folder)
    return {unquote(name): None if text == _NO_VALUE else unquote(text) for name, text in pairs}

"""Parquet and Arrow files as tables: one file, and several end to end."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any
from urllib.parse import unquote

import numpy as np

from dask_sampling.errors import Argument, FormatError, Message
from dask_sampling.formats.table_file import TableSource
from dask_sampling.plan.request import Ints, rows_by_part
from dask_sampling.sources.arrow import column_of, import_arrow, table_of, taken
from dask_sampling.sources.source import digest
from dask_sampling.tables.column import Column, untyped_column
from dask_sampling.tables.frames import FetchedColumn
from dask_sampling.tables.table import (
    ROWS_TO_GUESS_FROM,
    ColumnKey,
    Table,
    guess_names,
    position_of,
)

#: The columns that folders name, as in ``year=2024/part.0.parquet``.
Partition = dict[str, str | None]

UNNAMED_INDEX = "__index_level_"
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def partition_of(folders: Sequence[str]) -> Partition:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {unquote(name): None if text == _NO_VALUE else unquote(text) for name, text in pairs}


@dataclass(eq=False)
class TableFile(Table):
    """All that is read of it comes from the version that was opened."""

    source: TableSource
    #: The folders that count among its columns. Any other can still be asked for by name.
    partition: Partition = field(default_factory=dict)
    #: The columns that were read as labels, and so are not the names of the rows.
    titles_read: Sequence[str] = ()

    def __post_init__(self) -> None:
        address = self.source.address
        self.name = address.location.name()
        self.identity = digest(address.location.digest(), address.version)

    def __len__(self) -> int:
        return self.source.shape[0]

    def __bool__(self) -> bool:
        return True

    @cached_property
    def folder_names(self) -> list[str]:
        url = self.source.address.location.url
        return url.partition("?")[0].replace(os.sep, "/").split("/")[:-1]

    @cached_property
    def folders(self) -> Partition:
        named = partition_of(self.folder_names) | self.partition
        return {title: text for title, text in named.items() if title not in self.source.sizes}

    def titles(self) -> list[str]:
        return list(dict.fromkeys([*self.source.schema.names, *self.partition]))

    def column(self, key: ColumnKey) -> Column:
        title = self.title_of(key)
        self.titles_read = [*self.titles_read, title]
        return self._column(title)

    def find(self, title: str) -> Column | None:
        return self._column(title) if title in self.titles() else None

    def _column(self, title: str) -> Column:
        if title in self.folders:
            codes = np.zeros(len(self), np.int8)
            return untyped_column(self.name, title, [self.folders[title]], codes)
        source = self.source.select([title])
        return FetchedColumn.of(
            self.name,
            title,
            len(self),
            partial(_only_column, source),
            is_integer=import_arrow().types.is_integer(source.schema.types[0]),
            identity=source.token(),
        )

    def title_of(self, key: ColumnKey) -> str:
        """pandas stores its index as the last columns, which only a name should reach."""
        if isinstance(key, str) and (key in self.folders or key in self.source.sizes):
            return key
        names = [name for name in self.titles() if not name.startswith(UNNAMED_INDEX)]
        if not isinstance(key, str):
            names = [name for name in names if name not in self._index] or names
        return names[position_of(key, names, self.name)]

    @cached_property
    def _index(self) -> list[Any]:
        return pandas_index(self.source.schema)

    @cached_property
    def _range(self) -> dict[str, Any] | None:
        """pandas keeps a ``RangeIndex`` in the metadata alone."""
        index = self._index[0] if len(self._index) == 1 else None
        is_default = isinstance(index, dict) and index.get("step", 1) == 1 and not index.get("name")
        return index if isinstance(index, dict) and not is_default else None

    def row_names(self) -> Column | None:
        if index := self._range:
            names = index["start"] + index["step"] * np.arange(len(self))
            return Column.held(self.name, names, str(index.get("name") or ""))
        if (title := self._title_of_names()) is None:
            return None
        kind = self.source.schema.field(title).type
        # Only pandas can turn such types back into its periods or intervals.
        return None if kind.num_fields or hasattr(kind, "storage_type") else self._column(title)

    @property
    def range_title(self) -> str | None:
        title = self._range and self._range.get("name")
        return title if isinstance(title, str) else None

    def id_title(self) -> str | None:
        title = self.range_title if self._range else self._title_of_names()
        return title if title and not title.startswith(UNNAMED_INDEX) else None

    def _title_of_names(self) -> str | None:
        stored: list[str] = [each for each in self._index if each in self.source.schema.names]
        self.guesses_row_names = len(stored) != 1
        if not self.guesses_row_names:
            return stored[0]
        titles = list(self._head)
        labels = [at for at, title in enumerate(titles) if title in self.titles_read]
        place = guess_names(self._head.values(), labels) if len(self) else None
        return None if place is None else titles[place]

    @cached_property
    def _head(self) -> dict[str, np.ndarray]:
        fields = itertools.islice(self.source.schema, 2)
        titles = [f.name for f in itertools.takewhile(lambda f: not f.type.num_fields, fields)]
        head = self.source.select(titles).read_rows(np.arange(min(len(self), ROWS_TO_GUESS_FROM)))
        return {title: head.column(title).to_numpy() for title in titles}


def pandas_index(schema: Any) -> list[Any]:
    """Return the title of each level of a pandas index, or the description of a range."""
    with suppress(ValueError, TypeError, KeyError):  # Not pandas' metadata, or none.
        return list(schema.pandas_metadata["index_columns"])
    return []


def _only_column(source: TableSource, rows: Ints | slice) -> Any:
    if isinstance(rows, slice):
        return source.read_rows(np.arange(rows.start, rows.stop)).column(0)
    distinct, places = np.unique(rows, return_inverse=True)
    return taken(source.read_rows(distinct).column(0), places)


class JoinedFiles:
    """Some columns of files that lie end to end, each in a type that holds it in all of them."""

    def __init__(
        self, files: Sequence[TableFile], titles: Sequence[str], *, fills_gaps: bool = False
    ) -> None:
        self.files, self.edges = files, np.cumsum([0, *map(len, files)])
        for title, file in () if fills_gaps else itertools.product(titles, files):
            if len(file) and title not in file.source.sizes and title not in file.folders:
                raise _not_in_all(title, file)
        self.sources = [
            file.source.select([title for title in titles if title in file.source.sizes])
            for file in files
        ]
        self._orders: dict[str, tuple[TableFile, Any]] = {}
        stored = {each.name: each for each in self._unified()}
        self._of_folders = {
            title: _folder_column(title, files) for title in titles if title not in stored
        }
        pa = import_arrow()
        fields = [stored.get(t) or pa.field(t, self._of_folders[t].type) for t in titles]
        self.schema = pa.schema(fields, next(filter(len, files), files[0]).source.schema.metadata)

    def _unified(self) -> Any:
        # A writer may leave an empty part, whose types it did not know.
        pairs = list(zip(self.files, self.sources, strict=True))
        (_, first), *others = [pair for pair in pairs if len(pair[0])] or pairs[:1]
        pa, schema = import_arrow(), first.schema
        for file, source in others:
            try:
                merged = pa.unify_schemas([schema, source.schema], promote_options="permissive")
            except pa.ArrowException as error:
                raise FormatError(
                    f"{file.name} cannot be joined to the files before it: {error}. Leave that "
                    "column out, or convert it."
                ) from error
            lacking = set(schema.names) ^ set(source.schema.names)
            schema = pa.schema(f.with_nullable(f.nullable or f.name in lacking) for f in merged)
        return schema

    def completed(self, number: int, read: Any, count: int) -> list[list[Any]]:
        """Return the pieces of each column for ``count`` rows that were ``read`` from one file."""
        pa, file, columns = import_arrow(), self.files[number], list[list[Any]]()
        for title, kind in zip(self.schema.names, self.schema.types, strict=True):
            if title in self._of_folders:
                values = self._of_folders[title].take(np.full(count, number))
            elif title in file.source.sizes:
                values = read.column(title)
            else:
                values = pa.array([file.folders.get(title)] * count)
            try:
                values = values if values.type == kind else values.cast(kind)
            except pa.ArrowException as error:
                raise FormatError(
                    f"{title!r} of {file.name} does not fit the type {kind}, which it has in "
                    f"another file: {error}."
                ) from error
            columns.append(getattr(values, "chunks", [values]))
            if getattr(kind, "ordered", False):
                self._require_one_order(title, file, columns[-1])
        return columns

    def _require_one_order(self, title: str, file: TableFile, pieces: Sequence[Any]) -> None:
        """Arrow would put the categories that only a later file has after all the others."""
        for own in (piece.dictionary for piece in pieces if len(piece.dictionary)):
            first, order = self._orders.setdefault(title, (file, own))
            if first is not file and not own.equals(order):
                raise FormatError(
                    f"The ordered categories of {title!r} differ between {first.name} and "
                    f"{file.name}, so they have no one order. Give all files the same."
                )

    def assembled(self, rows: Ints, answers: Sequence[Any]) -> Any:
        """Return the table of ascending rows, from what was read of each file in turn."""
        parts, left = [], iter(answers)
        for number, which in rows_by_part(rows, self.edges):
            count = len(which)
            while count:
                read = next(left) if self.sources[number].sizes else None
                length = count if read is None else len(read)
                parts.append(self.completed(number, read, length))
                count -= length
        columns = [list(itertools.chain(*own)) for own in zip(*parts, strict=True)]
        return table_of(columns, self.schema)

    def only_column(self, rows: Ints | slice) -> Any:
        """Read the first column here and now."""
        if isinstance(rows, slice):
            cuts = self.edges.clip(rows.start, rows.stop)
            spans = zip(cuts - self.edges, cuts[1:] - self.edges[:-1], strict=False)
            wanted = {at: np.arange(*span) for at, span in enumerate(spans) if span[0] < span[1]}
        else:
            distinct, places = np.unique(rows, return_inverse=True)
            parts = rows_by_part(distinct, self.edges)
            wanted = {at: distinct[which] - self.edges[at] for at, which in parts}
        pieces = [
            piece
            for at, own in wanted.items()
            for piece in self.completed(at, self.sources[at].read_rows(own), len(own))[0]
        ]
        column = column_of(pieces, self.schema.types[0])
        return column if isinstance(rows, slice) else taken(column, places)


def _not_in_all(title: str, file: TableFile) -> FormatError:
    return FormatError(
        Message(
            f"{file.name} has no column {title!r}, which other files have. Where a sample is read "
            "or saved, pass ",
            Argument("join", "inner", wording='join="inner"'),
            " to keep the columns that all have, or ",
            Argument("join", "outer", wording='join="outer"'),
            " to fill in nulls. Draws and batches need the column in every file.",
        )
    )


def _folder_column(title: str, files: Sequence[TableFile]) -> Any:
    """Return each file's value of a column that folders name, as pyarrow would type it."""
    pa = import_arrow()
    in_order = (file.folders.get(title) for file in sorted(files, key=lambda file: file.name))
    texts = [text for text in dict.fromkeys(in_order) if text is not None]
    numbers = [int(text) for text in texts if re.fullmatch(r"-?[0-9]{1,10}", text)]
    are_numbers = len(set(numbers)) == len(texts) and all(abs(n) < 2**31 for n in numbers)
    place: dict[str | None, int] = {text: at for at, text in enumerate(texts)}
    codes = pa.array([place.get(file.folders.get(title)) for file in files], pa.int32())
    values = pa.array(numbers, pa.int32()) if are_numbers else pa.array(texts, pa.string())
    return pa.DictionaryArray.from_arrays(codes, values)

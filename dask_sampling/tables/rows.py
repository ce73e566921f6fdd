"""Stored tables as the pairing rule sees them: names and columns, read at the sampled rows."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dask_sampling.align.names import Names, Numbering, plain_name, spellings
from dask_sampling.align.rows import DrawnRows, RowTable
from dask_sampling.errors import StorageError
from dask_sampling.plan.request import Ints, rows_by_part
from dask_sampling.sources.source import digest
from dask_sampling.storage.location import Location
from dask_sampling.tables.column import Column
from dask_sampling.tables.table import Table

_MOST_LOOKED_UP = 1000


@dataclass(frozen=True)
class TablePiece:
    """Some ``rows`` of one table. ``asked`` says which of the wanted rows they are."""

    table: Table
    rows: Ints
    asked: Ints


class StoredRows(RowTable):
    """Rows that lie in one table or several. Each column is opened once."""

    def pieces(self, rows: Ints) -> Iterator[TablePiece]:
        raise NotImplementedError

    @cached_property
    def _columns(self) -> dict[tuple[Table, Hashable], Column | None]:
        return {}

    def _opened(self, rows: Ints, title: Hashable = None) -> list[tuple[Column, TablePiece]]:
        """Return a column, or with no title the names, of each table that has it."""
        found = []
        for piece in self.pieces(rows):
            table, key = piece.table, (piece.table, title)
            if key not in self._columns:
                are_names = title is None or title == table.id_title()
                self._columns[key] = table.row_names() if are_names else table.find(str(title))
            if column := self._columns[key]:
                found.append((column, piece))
        return found

    def _first_table(self) -> Table | None:
        return next((piece.table for piece in self.pieces(np.zeros(1, np.int64))), None)

    def id_title(self) -> str | None:
        table = self._first_table()
        return table.id_title() if table else None

    def has_index(self) -> bool:
        table = self._first_table()
        return bool(table and table.row_names() and not table.guesses_row_names)

    def identity(self, rows: Ints) -> str | None:
        found = [(each.table.identity, each.rows.tobytes()) for each in self.pieces(rows)]
        return digest(found) if found and all(identity for identity, _ in found) else None

    def token(self, rows: Ints) -> str | None:
        found = [(column.token(), piece.rows.tobytes()) for column, piece in self._opened(rows)]
        return digest(found) if found else None

    def names(self, rows: Ints) -> Names | None:
        opened = self._opened(rows)
        numberings = {column.numbering for column, _ in opened}
        if numberings <= {Numbering.IN_ORDER}:
            return None
        is_shuffled = Numbering.SHUFFLED in numberings
        return _gathered(opened, rows, Numbering.SHUFFLED if is_shuffled else Numbering.NONE)

    def column(self, title: Hashable, rows: Ints) -> Names | None:
        opened = self._opened(rows, title)
        return _gathered(opened, rows, Numbering.NONE) if opened else None


def _gathered(opened: Sequence[tuple[Column, TablePiece]], rows: Ints, whole: Numbering) -> Names:
    parts = [column.read(piece.rows) for column, piece in opened]
    if len({part.dtype.kind for part in parts}) > 1:
        parts = [part.astype(object) for part in parts]
    # A row that is computed from several arrays goes by its name in the first.
    asked, first = np.unique(
        np.concatenate([piece.asked for _, piece in opened]), return_index=True
    )
    return Names(np.concatenate(parts)[first], rows[asked], whole)


class JoinedRows(StoredRows):
    """Tables end to end."""

    def __init__(self, tables: Sequence[Table], lengths: Sequence[int]) -> None:
        self._tables, self._edges = tables, np.cumsum([0, *lengths])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __bool__(self) -> bool:
        return True

    def pieces(self, rows: Ints) -> Iterator[TablePiece]:
        for part, which in rows_by_part(rows, self._edges):
            yield TablePiece(self._tables[part], rows[which] - self._edges[part], which)

    def is_guessed_wrong(self, other: Names) -> bool:
        if not any(table.guesses_row_names for table in self._tables):
            return False
        names = self.names(np.arange(len(self)))
        own = set(map(str, names.values.tolist())) if names else set()
        wanted = np.asarray(other.values)[:: len(other.values) // _MOST_LOOKED_UP + 1]
        if 2 * len(own.intersection(map(str, wanted))) >= len(wanted):
            return False
        plain, parts = set(map(plain_name, own)), set().union(*map(spellings, own))
        found = sum(
            plain_name(name) in parts or not plain.isdisjoint(spellings(name)) for name in wanted
        )
        return 2 * found < len(wanted)


class OwnLabelRows(JoinedRows):
    """A table in which the labels were named. A sample remembers their values at its rows."""

    def __init__(self, table: Table, length: int, titles: Sequence[str]) -> None:
        super().__init__([table], [length])
        self.checked_columns = tuple(titles)

    def remembered_at(self, rows: Ints | None) -> RowTable:
        if rows is None:
            return self
        return DrawnRows({title: self.column(title, rows) for title in self.checked_columns})


class LabelRows(JoinedRows):
    """The tables that labels were read from. They are read again only to compare rows."""

    def __init__(
        self,
        tables: Sequence[Table],
        lengths: Sequence[int],
        titles: Sequence[str],
        files: Sequence[Location] = (),
    ) -> None:
        super().__init__(tables, lengths)
        #: Held so that a save can tell that they are inputs.
        self.files = files
        self.checked_columns = tuple(filter(None, titles))

    @property
    def table_names(self) -> tuple[str, ...]:
        return tuple(table.name for table in self._tables)

    def remembered_at(self, rows: Ints | None) -> RowTable:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_columns"}

    def token(self, rows: Ints) -> str | None:
        with self._explained():
            return super().token(rows)

    def names(self, rows: Ints) -> Names | None:
        with self._explained():
            return super().names(rows)

    def column(self, title: Hashable, rows: Ints) -> Names | None:
        with self._explained():
            return super().column(title, rows)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            raise StorageError(
                f"The rows of the labels cannot be checked against those of the data: {error} "
                "Read the labels again or, to pair them by position, draw from labels.copy()."
            ) from error

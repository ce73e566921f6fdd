"""`Table`: named columns and the names of their rows, and how a caller's key finds a column."""

from __future__ import annotations

import itertools
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dask_sampling.align.names import Numbering
from dask_sampling.errors import Argument, Message, UnknownNameError, list_nearest
from dask_sampling.sources.source import ArraySource
from dask_sampling.tables.column import Column
from dask_sampling.tables.values import Labels

#: A name, a position, or ``None`` for the only column.
ColumnKey = str | int | None
#: How many first rows `guess_names` needs.
ROWS_TO_GUESS_FROM = 300


class Table(ABC):
    """Columns with one row each. ``name`` is for messages."""

    name: str
    #: Whether `row_names` are only a first column that looks as if it named the rows.
    guesses_row_names = False
    #: Equal for two tables only if they are the same version of the same file.
    identity: str | None = None

    @abstractmethod
    def titles(self) -> list[str]:
        """Return the names of the columns, in order."""

    @abstractmethod
    def column(self, key: ColumnKey) -> Column:
        """Return a column, or raise an error that says which there are."""

    def columns(self, keys: Sequence[ColumnKey]) -> list[Column]:
        """Return several columns. A file that must be parsed is parsed once for all."""
        return list(map(self.column, keys))

    def row_names(self) -> Column | None:
        return None

    def id_title(self) -> str | None:
        """Return the title of `row_names`, if another table may have a column of that title."""
        return None

    def find(self, title: str) -> Column | None:
        """Return the column of exactly this name, if there is one."""
        return self.column(title) if self.titles().count(title) == 1 else None

    def position(self, key: ColumnKey) -> int:
        return position_of(key, self.titles(), self.name)

    def positions(self, keys: Sequence[ColumnKey]) -> list[int]:
        places = self.exact_places()
        return [places[key] if key in places else self.position(key) for key in keys]

    def exact_places(self) -> dict[ColumnKey, int]:
        """Return the position of each title that occurs once, to look up many in linear time."""
        counts = Counter(titles := self.titles())
        return {title: at for at, title in enumerate(titles) if counts[title] == 1}


@dataclass(eq=False)
class OpenedTable(Table):
    """Columns that have been opened, and need no open file."""

    name: str
    by_title: Mapping[str, Column]
    index: Column | None

    def titles(self) -> list[str]:
        return list(self.by_title)

    def column(self, key: ColumnKey) -> Column:
        return self.by_title[self.titles()[self.position(key)]]

    def row_names(self) -> Column | None:
        return self.index


def spelling(name: str) -> str:
    """Return what is left of a name without its case, outer spaces and comment mark."""
    plain = unicodedata.normalize("NFKC", name).replace("\u200b", "").replace("\ufeff", "")
    return " ".join(plain.casefold().strip().lstrip("#").split())


def matches(name: str, names: Sequence[str]) -> list[int]:
    """Return the positions of ``name`` as it is spelled, or else of those spelled much like it."""
    for form in (str, spelling, lambda text: spelling(text).replace("_", " ").replace("-", " ")):
        wanted = form(name)
        if found := [at for at, other in enumerate(names) if form(other) == wanted]:
            return found
    return []


def position_of(column: ColumnKey, names: Sequence[str], table: str) -> int:
    """Return the position of a column among ``names``, or say which there are."""
    if column is None:
        if len(names) == 1:
            return 0
        raise UnknownNameError(
            Message(
                f"{table} has {len(names)} columns, so name one as ",
                Argument("column"),
                f". {_listed('label', names)}",
            )
        )
    if isinstance(column, int):
        return checked_position(column, len(names), table)
    found = matches(column, names)
    if not found:
        raise UnknownNameError(f"{table} has no column {column!r}. {_listed(column, names)}")
    if len(found) > 1:
        raise UnknownNameError(
            Message(
                f"{table} has {len(found)} columns called {column!r}, at the positions {found}. "
                "Give a position as ",
                Argument("column"),
                ".",
            )
        )
    return found[0]


def checked_position(column: int, width: int, table: str) -> int:
    if not -width <= column < width:
        raise UnknownNameError(
            f"{table} has {width} column{'' if width == 1 else 's'}, so none at position {column}. "
            "The first is 0, and the last is -1."
        )
    return column % width


def _listed(wanted: str, names: Sequence[str]) -> str:
    return f"It has {list_nearest(wanted, names, limit=20) or 'none'}."


def part_of_array(source: ArraySource, name: str, key: ColumnKey) -> Column:
    """Return an array, one of its fields, or one column of a matrix."""
    if key is None:
        return Column(name, source)
    if fields := source.dtype.names:
        field = fields[position_of(key, fields, name)]
        return Column(name, source, field, part=field)
    if isinstance(key, str) or len(source.shape) > 2:
        raise UnknownNameError(
            Message(
                f"{name} is one array, with no column {key!r}. Leave ", Argument("column"), " out."
            )
        )
    if len(source.shape) == 1:
        checked_position(key, 1, name)
        return Column(name, source)
    position = checked_position(key, source.shape[1], name)
    return Column(name, source, str(position), part=position)


def guess_names(first_values: Iterable[Labels], labels: Container[int] = ()) -> int | None:
    """Say which of a table's first two columns seems to name the rows, from its first values.

    One that only counts the rows comes second, as R writes such a column before the real names.
    The columns at the places ``labels`` name no rows.
    """
    counter = None
    for place, values in enumerate(itertools.islice(first_values, 2)):
        if Numbering.of(values) is not Numbering.IN_ORDER:
            names = {each for each in values.tolist() if isinstance(each, str | bytes | int)}
            are_names = len(names - {""}) == len(values) and values.dtype.kind in "iuOU"
            return place if are_names and place not in labels else counter
        if counter is None and place not in labels:
            counter = place
    return counter

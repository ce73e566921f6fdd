"""Columns of CSV and TSV files. No row is dropped or added, as that would shift later labels."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dask_sampling.errors import Argument, FormatError, Message, UnknownNameError
from dask_sampling.sources.memory import InMemory
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Version
from dask_sampling.storage.stream import ReaderStream
from dask_sampling.tables.column import Column, untyped_column
from dask_sampling.tables.csv.body import Body, NameCells
from dask_sampling.tables.csv.head import Head
from dask_sampling.tables.csv.header import is_second_header
from dask_sampling.tables.csv.text import text_blocks, trimmed
from dask_sampling.tables.joining import typed
from dask_sampling.tables.table import ColumnKey, Table, checked_position, guess_names, position_of
from dask_sampling.tables.values import Labels

AnyBody = TypeVar("AnyBody", bound=Body)

_MOST_TRIED = 300
_TOTALS = ("total", "totals", "total:", "grand total", "sum")


@dataclass(eq=False)
class CsvFile(Table):
    """All that is read of it comes from the version that was first seen."""

    location: Location
    encoding: str | None
    version: Version | None = None
    #: The keys that were last asked for, which tell where the header is.
    keys: Sequence[ColumnKey] = ()
    titles_read: Sequence[str] = ()
    #: The place of the column that names the rows, if any does.
    names_place: int | None = None
    names_title: str | None = None

    def __post_init__(self) -> None:
        self.name = self.location.name()

    def titles(self) -> list[str]:
        """Return none, as only the key of a column can tell whether the first row is data."""
        return []

    def column(self, key: ColumnKey) -> Column:
        return self.columns([key])[0]

    def columns(self, keys: Sequence[ColumnKey]) -> list[Column]:
        self.keys = keys
        head, body = self._read(Body)
        found = [self._column(head, *each) for each in zip(body.places, body.cells(), strict=True)]
        self._refuse_doubtful_lines(head, body, found)
        self.titles_read = [each.title for each in found] if head.header.names else ()
        firsts = [_as_names(head.cells(place)) for place in range(min(head.header.width, 2))]
        guess = guess_names(firsts, body.places)
        self.names_place = (
            0 if guess is None and head.is_unnamed(0) and 0 not in body.places else guess
        )
        self.guesses_row_names = not (self.names_place == 0 and head.is_unnamed(0))
        if head.header.names and self.names_place is not None and self.guesses_row_names:
            self.names_title = head.header.names[self.names_place]
        return found

    def id_title(self) -> str | None:
        return self.names_title

    def row_names(self) -> Column | None:
        if self.names_place is None:
            return None
        with warnings.catch_warnings(action="ignore"):  # They were given with the labels.
            _, body = self._read(NameCells, [self.names_place])
        names = _as_names(body.written)
        return Column(
            self.name, InMemory(names), decode=_trimmed if names.dtype == object else None
        )

    def find(self, title: str) -> Column | None:
        """Return one of the columns that have been read, of which alone the titles are known."""
        if title not in self.titles_read:
            return None
        with warnings.catch_warnings(action="ignore"):
            return typed(self.columns(self.keys)[self.titles_read.index(title)])

    def _read(self, kind: type[AnyBody], places: list[int] | None = None) -> tuple[Head, AnyBody]:
        with connect(self.location) as reader:
            self.version = self.version or reader.require("")
            reader.pin("", self.version)
            blocks = text_blocks(ReaderStream(reader), self.name, self.encoding)
            head, blocks = Head.read(blocks, self.name, self.keys)
            body = kind(self.name, head, places or [self._place(key, head) for key in self.keys])
            body.read(itertools.chain([head.text], blocks))
            reader.confirm([""])
        return head, body

    def _place(self, key: ColumnKey, head: Head) -> int:
        header = head.header
        if header.names is not None:
            # pandas and R put an unnamed index before the only column.
            only = key is None and header.width == 2 and not header.names[0]
            return 1 if only else position_of(key, header.names, self.name)
        if key is None and header.width > 1:
            raise UnknownNameError(
                Message(
                    f"{self.name} has {header.width} columns, so give one as ",
                    Argument("column"),
                    ": a name or a position (-1 is the last). "
                    f"Its first row is {head.rows[header.skip][:20]}.",
                )
            )
        return checked_position(key if isinstance(key, int) else 0, header.width, self.name)

    def _column(self, head: Head, place: int, cells: tuple[list[str], Labels]) -> Column:
        written, codes = cells
        is_bare_na_missing = "NA" in written and head.is_quoted(place)
        texts = [
            None if text in ("", "#N/A") or (cell == "NA" and is_bare_na_missing) else text
            for cell, text in zip(written, map(trimmed, written), strict=True)
        ]
        title = head.header.names[place] if head.header.names else str(place)
        return untyped_column(self.name, title, texts, codes)

    def _refuse_doubtful_lines(self, head: Head, body: Body, found: list[Column]) -> None:
        """Raise for a line that may or may not be a row, as a wrong guess shifts the labels."""
        header, first = head.header, f"Line {head.first_data_line} of {self.name}"
        if header.in_doubt and not any(map(_first_recurs, found)):
            raise FormatError(
                f"{first}, {head.rows[header.skip][:6]}, may be a header or the first row of data, "
                "and a wrong guess would shift every label. If it is a header, give the column by "
                "its name. If not, add a header line above it."
            )
        if is_second_header(head.rows, header):
            raise FormatError(
                f"{first} has words above columns of numbers, so it may hold units and be no row. "
                "Remove it or, if it is a row, read the file with pandas."
            )
        line, last = body.last
        lead = next(filter(None, map(trimmed, last)), "")
        if header.width > 1 and lead.casefold() in _TOTALS and head.cells(0).count(lead) < 2:
            raise FormatError(
                f"Line {line} of {self.name} begins with {lead!r}, so it may hold totals and be no "
                "row. Remove it or, if it is a row, read the file with pandas."
            )
        others = {*range(header.width)} - {*body.places}
        ends_empty = body.waiting and len(body.waiting[0][1]) == header.width > 1
        has_notes = any(any(map(trimmed, row)) for _, row in body.waiting)
        if ends_empty and not has_notes and not any(map(head.may_name_rows, others)):
            raise FormatError(
                f"Line {body.waiting[0][0]} of {self.name} has only empty cells, so it may be a "
                "row with no label, or a spreadsheet's padding. Remove such lines at the end or, "
                "if they are rows, read the file with pandas."
            )


def _as_names(cells: list[str]) -> Labels:
    """Return cells as integers if they are such, and else as they are."""
    names = np.array(cells, object)
    # Leading zeros make a code, and not a number.
    if all(cell.isdecimal() and cell == str(int(cell)) for cell in cells[:_MOST_TRIED]):
        with suppress(ValueError, OverflowError):
            return names.astype(np.int64)
    return names


def _trimmed(cells: Labels) -> Labels:
    return np.array([trimmed(cell) or None for cell in cells], object)


def _first_recurs(column: Column) -> bool:
    coded = column.coded()
    same = np.flatnonzero(coded.values == coded.values[coded.codes[0]])
    return coded.values[same[0]] is not None and bool(np.isin(coded.codes[1:], same).any())

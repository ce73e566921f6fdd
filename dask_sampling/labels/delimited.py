"""Columns of CSV and TSV files. No row is dropped or added, as that would shift later labels."""

from __future__ import annotations

import csv
import io
import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter

import numpy as np

from dask_sampling.errors import Argument, FormatError, Message, UnknownNameError, warn
from dask_sampling.labels.columns import Column, checked_position, position_of
from dask_sampling.labels.header import (
    NO_DELIMITER,
    Row,
    TableHeader,
    declared_delimiter,
    find_delimiter,
    find_header,
    is_one_column,
    is_second_header,
    may_have_row_names,
    parse,
)
from dask_sampling.labels.text import open_text, repaired
from dask_sampling.labels.values import TextColumn

_HEAD_LINES = 300
_HEAD_CHARACTERS = 1 << 18
_BATCH_ROWS = 256
_TOTALS = ("total", "totals", "total:", "grand total", "sum")


def read_delimited(
    stream: io.RawIOBase, name: str, columns: Sequence[Column], encoding: str | None
) -> list[tuple[str, TextColumn]]:
    """Return the name and the cells of each column."""
    with open_text(stream, name, encoding) as lines:
        head = _first_lines(lines)
        if declared := declared_delimiter(head[0] if head else ""):
            head[0] = "#\n"
        delimiter = declared or find_delimiter(head)
        rows, row_names = _first_rows(head, delimiter), may_have_row_names(head, delimiter)
        may_be_in_labels = not declared and not delimiter.isspace()
        if may_be_in_labels and is_one_column(rows, columns, row_names=row_names):
            delimiter, rows = NO_DELIMITER, _first_rows(head, NO_DELIMITER)
        if not any(map(any, rows)):
            raise FormatError(f"{name} is empty, so it holds no labels.")
        wanted = [column for column in columns if isinstance(column, str)]
        header = find_header(rows, wanted, row_names=row_names)
        places = [_place(column, header, rows, name) for column in columns]
        body = _Body(name, header, places)
        body.read(itertools.chain(head, lines), delimiter)
    found = body.cells()
    if header.in_doubt and not any(map(_first_recurs, found)):
        raise FormatError(
            f"Line {header.skip + 1} of {name}, {rows[header.skip][:6]}, may be a header or the "
            "first row of data, and a wrong guess would shift every label. If it is a header, "
            "give the column by its name. If not, add a header line above it."
        )
    if is_second_header(rows, header):
        warn(
            f"Line {header.skip + 1} of {name} has words above columns of numbers, and was counted "
            "as a row. If it holds units or types, remove it: it shifts every label."
        )
    if header.width > 1 and body.last and repaired(body.last[0]).casefold() in _TOTALS:
        warn(f"The last row of {name} looks like totals, and was counted. If it is, remove it.")
    return [
        (header.names[place] if header.names else str(place), cells)
        for place, cells in zip(places, found, strict=True)
    ]


def _first_lines(lines: Iterator[str]) -> list[str]:
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) >= _HEAD_LINES or (size > _HEAD_CHARACTERS and len(head) >= 20):
            break
    return head


def _first_rows(head: list[str], delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):  # The strict reader reports it later, with its line.
        rows.extend([*map(repaired, row)] for row in parse(head, delimiter, strict=False))
    return rows


def _place(column: Column, header: TableHeader, rows: list[Row], name: str) -> int:
    if header.names is not None:
        # pandas and R put an unnamed index before the only column.
        only = column is None and header.width == 2 and not header.names[0]
        return 1 if only else position_of(column, header.names, name)
    if column is None and header.width > 1:
        raise UnknownNameError(
            Message(
                f"{name} has {header.width} columns, so give one as ",
                Argument("column"),
                ": a name or a position (-1 is the last). "
                f"Its first row is {rows[header.skip][:20]}.",
            )
        )
    return checked_position(column if isinstance(column, int) else 0, header.width, name)


def _first_recurs(cells: TextColumn) -> bool:
    same = [code for code, text in enumerate(cells.texts) if text == cells.texts[cells.codes[0]]]
    return bool(cells.texts[same[0]]) and bool(np.isin(cells.codes[1:], same).any())


class _Body:
    """Collects the wanted cells of the rows below the header, as codes."""

    def __init__(self, name: str, header: TableHeader, places: list[int]) -> None:
        self.name, self.header, self.places = name, header, places
        self.tables: list[defaultdict[str, int]] = [
            defaultdict(itertools.count().__next__) for _ in places
        ]
        self.codes = [array("i") for _ in places]
        # Rows with nothing in them, which count only if data follows, and their first line.
        self.waiting: list[tuple[int, Row]] = []
        self.warned: set[str] = set()
        self.last: Row = []

    def read(self, lines: Iterator[str], delimiter: str) -> None:
        reader = parse(lines, delimiter, strict=True)
        batch: list[Row] = []
        line = 1
        try:
            batch.extend(itertools.islice(reader, self.header.skip))
            while True:
                line, batch = reader.line_num + 1, []
                batch.extend(itertools.islice(reader, _BATCH_ROWS))
                if not batch:
                    break
                self._add(batch if self._is_regular(batch) else self._tidied(batch, line))
        except csv.Error as error:
            line += sum(map(_lines_in, batch))
            raise FormatError(
                f"Line {line} of {self.name} cannot be read ({error}). A cell that starts with a "
                'quote must end with one, and each quote inside it must be doubled: "5"" disk".'
            ) from error

    def cells(self) -> list[TextColumn]:
        return [
            TextColumn([*map(repaired, table)], np.array(codes, np.int32))
            for table, codes in zip(self.tables, self.codes, strict=True)
        ]

    def _add(self, rows: list[Row]) -> None:
        self.last = rows[-1] if rows else self.last
        for place, table, codes in zip(self.places, self.tables, self.codes, strict=True):
            codes.fromlist([*map(table.__getitem__, map(itemgetter(place), rows))])

    def _is_regular(self, batch: list[Row]) -> bool:
        """Tell, without a Python loop, that a batch has no row that needs a second look."""
        width, names = self.header.width, self.header.names
        return (
            not self.waiting
            and set(map(len, batch)) == {width}
            and any(map(repaired, batch[-1]))
            and not (width > 1 and names and names[-1] in map(itemgetter(-1), batch))
        )

    def _tidied(self, batch: list[Row], line: int) -> list[Row]:
        rows = []
        for row in batch:
            trailing = self._may_be_trailing(row)
            self.waiting.append((line, row))
            if not trailing:
                rows += [fitted for entry in self.waiting if (fitted := self._fitted(*entry))]
                self.waiting.clear()
            line += _lines_in(row)
        return rows

    def _may_be_trailing(self, row: Row) -> bool:
        if self.header.width == 1:
            # pandas writes a missing value as "", to tell it from an empty line.
            return row != [""] and not any(map(repaired, row))
        is_note = bool(self.waiting) and len(row) == 1
        return is_note or not any(map(repaired, row))

    def _fitted(self, line: int, row: Row) -> Row | None:
        """Return a row at the table's width, or ``None`` for a line that is no row."""
        width, names = self.header.width, self.header.names
        if any(map(repaired, row[width:])):
            raise FormatError(
                f"Line {line} of {self.name} has {len(row)} cells, but the table has {width} "
                "columns. Put quotes round any cell that holds the delimiter."
            )
        if width > 1 and [*map(repaired, row[:width])] == names:
            raise FormatError(
                f"Line {line} of {self.name} repeats the header. Remove it, or pass the "
                "files that were joined as a list."
            )
        if len(row) >= width or width == 1:
            return row or [""]
        if len(row) == 1 and row[0].startswith("#"):
            return None
        if len(row) <= 1 and not any(map(repaired, row)):
            self._warn_once(
                line,
                "is blank, and blank lines were not counted as rows. For a row with missing "
                "labels, write its delimiters.",
            )
            return None
        self._warn_once(
            line,
            f"has {len(row)} of {width} cells. Such lines were counted as rows whose last cells "
            "are empty. Complete them, or remove those that are no rows.",
        )
        return row + [""] * (width - len(row))

    def _warn_once(self, line: int, problem: str) -> None:
        if (kind := problem.split()[0]) not in self.warned:
            self.warned.add(kind)
            warn(f"Line {line} of {self.name} {problem}")


def _lines_in(row: Row) -> int:
    return 1 + "".join(row).count("\n")

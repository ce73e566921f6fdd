"""The first lines of a text file, and what they show of its table."""

from __future__ import annotations

import csv
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from dask_sampling.errors import FormatError
from dask_sampling.tables.csv.header import (
    NO_DELIMITER,
    Row,
    TableHeader,
    declared_delimiter,
    find_delimiter,
    find_header,
    is_one_column,
    may_have_row_names,
    parse,
)
from dask_sampling.tables.csv.text import lines_of, trimmed
from dask_sampling.tables.table import ColumnKey

#: What a line that is no row begins with.
COMMENT = "# "
_HEAD_LINES = 300
_HEAD_CHARACTERS = 1 << 18
_COMMENTS_KEPT = 20
_FEWEST_IDS = 5


@dataclass(frozen=True)
class Head:
    """``text`` begins at the line ``first_line``, and ``rows`` are its cells."""

    text: str
    first_line: int
    delimiter: str
    rows: list[Row]
    header: TableHeader

    @classmethod
    def read(
        cls, blocks: Iterator[str], name: str, keys: Sequence[ColumnKey]
    ) -> tuple[Head, Iterator[str]]:
        """Return the head, and the blocks that follow it. ``keys`` help to find the header."""
        lines, skipped, blocks = _first_lines(blocks)
        if declared := declared_delimiter(lines[0] if lines else ""):
            lines[0] = "#\n"
        delimiter = declared or find_delimiter(lines)
        rows, row_names = _first_rows(lines, delimiter), may_have_row_names(lines, delimiter)
        may_be_in_labels = not declared and not delimiter.isspace()
        if may_be_in_labels and is_one_column(rows, keys, row_names=row_names):
            delimiter, rows = NO_DELIMITER, _first_rows(lines, NO_DELIMITER)
        if not any(map(any, rows)):
            raise FormatError(f"{name} is empty, so it holds no labels.")
        wanted = [key for key in keys if isinstance(key, str)]
        header = find_header(rows, wanted, row_names=row_names)
        return cls("".join(lines), skipped + 1, delimiter, rows, header), blocks

    @property
    def first_data_line(self) -> int:
        return self.first_line + self.header.skip

    def cells(self, place: int) -> list[str]:
        """Return a column's cells in the full rows below the header."""
        rows = self.rows[self.header.skip :]
        return [row[place] for row in rows if len(row) >= self.header.width and any(row)]

    def is_quoted(self, place: int) -> bool:
        """Tell whether all the text of a column is in quotes, as R writes it."""
        title = self.header.names[place : place + 1] if self.header.names else []
        texts = {*title, *self.cells(place)} - {"", "NA"}
        return bool(texts) and all(_is_quoted(text, self.text) for text in texts)

    def may_name_rows(self, place: int) -> bool:
        """Tell whether a column is an unnamed index, or has another cell in each row."""
        if self.is_unnamed(place):
            return True
        cells = self.cells(place)
        return len({*cells} - {""}) == len(cells) >= _FEWEST_IDS

    def is_unnamed(self, place: int) -> bool:
        names = self.header.names
        return names is not None and len(names) > 1 and names[place] in ("", "Unnamed: 0")


def _is_quoted(cell: str, text: str) -> bool:
    return '"{}"'.format(cell.replace('"', '""')) in text


def _first_lines(blocks: Iterator[str]) -> tuple[list[str], int, Iterator[str]]:
    """Return the first lines, how many comments above them were dropped, and the other blocks."""
    head: deque[str] = deque()
    size = skipped = 0
    is_preamble = True
    for block in map(lines_of, blocks):
        for line in block:
            is_preamble &= line.startswith("#") and line[1:2] in " \t#\n"
            if is_preamble and len(head) >= _COMMENTS_KEPT:
                size, skipped = size - len(head.popleft()), skipped + 1
            head.append(line)
            size += len(line)
            if not is_preamble and (
                len(head) >= _HEAD_LINES or (size > _HEAD_CHARACTERS and len(head) >= 40)
            ):
                return list(head), skipped, itertools.chain([block.read()], blocks)
    return list(head), skipped, blocks


def _first_rows(lines: list[str], delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):  # The strict reader reports it later, with its line.
        rows.extend([*map(trimmed, row)] for row in parse(lines, delimiter, strict=False))
    return rows

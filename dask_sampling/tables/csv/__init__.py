"""Columns of CSV and TSV files. No row is dropped or added, as that would shift later labels."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from dask_sampling.errors import Argument, FormatError, Message, UnknownNameError, warn
from dask_sampling.tables.csv.body import Body
from dask_sampling.tables.csv.header import (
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
from dask_sampling.tables.csv.text import lines_of, text_blocks, trimmed
from dask_sampling.tables.keys import ColumnKey, checked_position, position_of
from dask_sampling.tables.values import TextColumn

_HEAD_LINES = 300
_HEAD_CHARACTERS = 1 << 18
_TOTALS = ("total", "totals", "total:", "grand total", "sum")


def read_delimited(
    stream: io.RawIOBase, name: str, columns: Sequence[ColumnKey], encoding: str | None
) -> list[tuple[str, TextColumn]]:
    """Return the name and the cells of each column."""
    head, blocks = _first_lines(text_blocks(stream, name, encoding))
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
    body = Body(name, header, delimiter, places)
    body.read(itertools.chain(["".join(head)], blocks))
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
    if header.width > 1 and body.last and trimmed(body.last[0]).casefold() in _TOTALS:
        warn(f"The last row of {name} looks like totals, and was counted. If it is, remove it.")
    return [
        (header.names[place] if header.names else str(place), cells)
        for place, cells in zip(places, found, strict=True)
    ]


def _first_lines(blocks: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """Return the first lines, and the blocks that follow them."""
    head, size = [], 0
    for block in map(lines_of, blocks):
        for line in block:
            head.append(line)
            size += len(line)
            if len(head) >= _HEAD_LINES or (size > _HEAD_CHARACTERS and len(head) >= 20):
                return head, itertools.chain([block.read()], blocks)
    return head, blocks


def _first_rows(head: list[str], delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):  # The strict reader reports it later, with its line.
        rows.extend([*map(trimmed, row)] for row in parse(head, delimiter, strict=False))
    return rows


def _place(column: ColumnKey, header: TableHeader, rows: list[Row], name: str) -> int:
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

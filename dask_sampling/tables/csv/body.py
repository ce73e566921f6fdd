"""The rows below a text file's header, a block of lines at a time.

The ``csv`` module defines what is read, and names a doubtful line. pyarrow reads several times
faster but passes over such lines, so it gets only blocks that have none.
"""

from __future__ import annotations

import csv
import itertools
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from dask_sampling.errors import FormatError, warn
from dask_sampling.tables.csv.head import COMMENT, Head
from dask_sampling.tables.csv.header import Row, has_comments, parse
from dask_sampling.tables.csv.text import lines_of, trimmed
from dask_sampling.tables.values import Labels

_BATCH_ROWS = 256
# A shorter block is read sooner than pyarrow is imported.
_LEAST_FOR_ARROW = 1 << 17
_THREADS = 4


class Body:
    """Collects the cells at ``places`` in each row, as codes."""

    def __init__(self, name: str, head: Head, places: list[int]) -> None:
        self.name, self.places = name, places
        self.header, self.delimiter = head.header, head.delimiter
        self.skips_comments = has_comments(head.rows)
        self.tables: list[defaultdict[str, int]] = [
            defaultdict(itertools.count().__next__) for _ in places
        ]
        self.codes = [array("i") for _ in places]
        # The number of the next line, and how many rows still lie above the data.
        self.line, self.skip = head.first_line, head.header.skip
        # Rows with nothing in them, which count only if data follows, and their first line.
        self.waiting: list[tuple[int, Row]] = []
        self.has_warned = False
        # The last row of data, and its line.
        self.last: tuple[int, Row] = (0, [])

    def read(self, blocks: Iterable[str]) -> None:
        rest = ""
        for block, parsing in self._parsed_ahead(blocks):
            columns = parsing.result() if parsing else None
            if rest or not (columns and self._add_clean(block, columns)):
                rest = self._add_lines(rest + block, more_may_follow=True)
        self._add_lines(rest, more_may_follow=False)

    def _parsed_ahead(self, blocks: Iterable[str]) -> Iterator[tuple[str, Future[Any] | None]]:
        clean = partial(_clean_columns, self.delimiter, self.header.width, self.places)
        ahead: deque[tuple[str, Future[Any] | None]] = deque()
        with ThreadPoolExecutor(_THREADS) as pool:
            for block in blocks:
                # pyarrow does not take several spaces for one delimiter.
                suits = len(block) >= _LEAST_FOR_ARROW and self.delimiter != " " and _has_arrow()
                ahead.append((block, pool.submit(clean, block) if suits else None))
                if len(ahead) > _THREADS:
                    yield ahead.popleft()
            yield from ahead

    def _add_clean(self, block: str, columns: list[Any]) -> bool:
        """Add what pyarrow has read, unless a row of the block needs a second look."""
        texts = [column.dictionary.to_pylist() for column in columns]
        last = block[block.rfind("\n", 0, -1) + 1 :]
        *_, row = parse(lines_of(last), self.delimiter, strict=False)
        names = self.header.names if self.header.width > 1 else None
        title = names[self.places[0]] if names else ""
        may_repeat_header = names and self._has_cell(title, texts[0])
        if self.skip or self.waiting or may_repeat_header or self._may_be_trailing(row):
            return False
        if "#" in block and (block.startswith(COMMENT) or f"\n{COMMENT}" in block):
            return False
        for at, (column, own) in enumerate(zip(columns, texts, strict=True)):
            self._keep(at, own, column.indices.to_numpy())
        self.line += len(columns[0])
        self.last = (self.line - 1, row)
        return True

    def _add_lines(self, block: str, *, more_may_follow: bool) -> str:
        """Add a block through ``csv``. Return its last lines if it ends inside a quoted cell."""
        lines, first = list(lines_of(block)), self.line
        reader = parse(lines, self.delimiter, strict=True)
        while reader.line_num < len(lines):
            batch: list[Row] = []
            try:
                batch.extend(itertools.islice(reader, self.skip or _BATCH_ROWS))
            except csv.Error as error:
                self._add_rows(batch, lines[self.line - first :])
                self.line += sum(map(_lines_in, batch))
                if more_may_follow and reader.line_num == len(lines):
                    return "".join(lines[self.line - first :])
                raise FormatError(
                    f"Line {self.line} of {self.name} cannot be read "
                    f"({error}). A cell that starts with a quote must end with one, and each quote "
                    'inside it must be doubled: "5"" disk".'
                ) from error
            self._add_rows(batch, lines[self.line - first : reader.line_num])
            self.line = first + reader.line_num
        return ""

    def cells(self) -> list[tuple[list[str], Labels]]:
        """Return each column's distinct cells as they were written, and each row's among them."""
        pairs = zip(self.tables, self.codes, strict=True)
        return [(list(table), np.frombuffer(codes, np.intc)) for table, codes in pairs]

    def _add_rows(self, batch: list[Row], lines: list[str]) -> None:
        if self.skip:
            self.skip -= len(batch)
            return
        if self._is_regular(batch) and COMMENT not in "".join(lines):
            rows, self.last = batch, (self.line + len(lines) - _lines_in(batch[-1]), batch[-1])
        else:
            rows = self._tidied(batch, lines)
        for at, place in enumerate(self.places):
            self._keep(at, map(itemgetter(place), rows), None)

    def _keep(self, at: int, cells: Iterable[str], order: Labels | None) -> None:
        """Add cells to a column. With an ``order``, they are distinct, and it has each row's."""
        codes = np.fromiter(map(self.tables[at].__getitem__, cells), np.intc)
        self.codes[at].frombytes((codes if order is None else codes.take(order)).tobytes())

    def _has_cell(self, title: str, cells: list[str]) -> bool:
        return title in map(trimmed, cells)

    def _is_regular(self, batch: list[Row]) -> bool:
        """Tell, without a Python loop, that a batch has no row that needs a second look."""
        width, names = self.header.width, self.header.names
        return (
            not self.waiting
            and set(map(len, batch)) == {width}
            and any(map(trimmed, batch[-1]))
            and not (width > 1 and names and names[-1] in map(itemgetter(-1), batch))
        )

    def _tidied(self, batch: list[Row], lines: list[str]) -> list[Row]:
        rows, line = [], self.line
        for row in batch:
            if not (self.skips_comments and lines[line - self.line].startswith(COMMENT)):
                trailing = self._may_be_trailing(row)
                self.waiting.append((line, row))
                if not trailing:
                    rows += [fitted for entry in self.waiting if (fitted := self._fitted(*entry))]
                    self.waiting.clear()
                    self.last = (line, row)
            line += _lines_in(row)
        return rows

    def _may_be_trailing(self, row: Row) -> bool:
        if self.header.width == 1:
            # pandas writes a missing value as "", to tell it from an empty line.
            return row != [""] and not any(map(trimmed, row))
        is_note = bool(self.waiting) and len(row) == 1
        return is_note or not any(map(trimmed, row))

    def _fitted(self, line: int, row: Row) -> Row | None:
        """Return a row at the table's width, or ``None`` for a line that is no row."""
        width, names = self.header.width, self.header.names
        if any(map(trimmed, row[width:])):
            raise FormatError(
                f"Line {line} of {self.name} has {len(row)} cells, but the table has {width} "
                "columns. Put quotes round any cell that holds the delimiter."
            )
        if width > 1 and [*map(trimmed, row[:width])] == names:
            raise FormatError(
                f"Line {line} of {self.name} repeats the header. Remove it, or pass the "
                "files that were joined as a list."
            )
        if len(row) >= width or width == 1:
            return row or [""]
        if len(row) == 1 and row[0].startswith("#"):
            return None
        if len(row) > 1 or any(map(trimmed, row)):
            raise FormatError(
                f"{self.name} has only {len(row)} of {width} cells in line {line}, so it may be "
                "cut short. Complete that line, or remove it if it is no row."
            )
        if not self.has_warned:
            self.has_warned = True
            warn(
                f"Line {line} of {self.name} is blank, and blank lines were not counted as rows. "
                "For a row with missing labels, write its delimiters."
            )
        return None


class NameCells(Body):
    """Collects one column as it is written. Names are distinct, so coding them gains nothing."""

    def __init__(self, name: str, head: Head, places: list[int]) -> None:
        super().__init__(name, head, places)
        self.written: list[str] = []

    def _keep(self, at: int, cells: Iterable[str], order: Labels | None) -> None:
        own = list(cells)
        self.written += own if order is None or len(order) == len(own) else [own[i] for i in order]

    def _has_cell(self, title: str, cells: list[str]) -> bool:
        return False  # A repeated header was refused as the labels were read.


def _lines_in(row: Row) -> int:
    return 1 + "".join(row).count("\n")


def _has_arrow() -> bool:
    try:
        import pyarrow.compute
        import pyarrow.csv  # noqa: F401
    except ImportError:
        return False
    return True


def _clean_columns(delimiter: str, width: int, places: list[int], block: str) -> list[Any] | None:
    """Return columns as pyarrow's dictionary arrays, if each line is one row of full width."""
    import pyarrow as pa

    content, names = block.encode(), list(map(str, range(width)))
    codes = np.frombuffer(content, np.uint8)
    feeds, returns = codes == ord("\n"), codes == ord("\r")
    # A carriage return by itself ends a line, which would not be counted.
    if not feeds[-1] or (returns[:-1] > feeds[1:]).any():
        return None
    # pyarrow accepts a quote anywhere, and lets one that is never closed swallow the next rows.
    cut = rf"\x{{{ord(delimiter):x}}}\r\n"
    cells = rf'^(?:(?:"(?:[^"\r\n]|"")*"|[^"{cut}]*)[{cut}])*$'
    if b'"' in content and not pa.compute.match_substring_regex(content, cells).as_py():
        return None
    wanted = {names[place]: pa.dictionary(pa.int32(), pa.string()) for place in places}
    try:
        table = pa.csv.read_csv(
            pa.py_buffer(content),
            pa.csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
            pa.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=width > 1),
            pa.csv.ConvertOptions(include_columns=list(wanted), column_types=wanted),
        )
    except ValueError:
        return None
    if len(table) != np.count_nonzero(feeds):
        return None
    return [table[names[place]].combine_chunks() for place in places]

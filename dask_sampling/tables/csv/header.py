"""Reads a text file's first lines: what separates its cells, and where its table starts."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dask_sampling.tables.table import ColumnKey, matches, spelling

Row = list[str]

#: What "separates" the cells of a file with one column. No text holds it.
NO_DELIMITER = "\x1f"
# The rarer inside a cell, the earlier: "1,5;a" has a decimal comma.
_DELIMITERS = "\t;,|"
_DECLARED = re.compile(r'"?sep=([^"])"?[,;\t]*', re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_MOST_TITLE_ROWS = 100
_NONE = {"", "na", "n/a", "nan", "none", "null", "?"}
_GAPS = {*_NONE, "#n/a", "-", "inf", "-inf"}
# Words that people put among numbered classes.
_CLASSES = ("noise", "unknown", "unassigned", "other")
_WORD = (
    r"(label|class|cluster|(cell)?type|category|categories|group|target|id|name|index"
    r"|annotation|barcode|species|leiden|louvain)(e?s)?"
)
_HEADER_WORDS = re.compile(rf"(^|[ _.]){_WORD}$")
_USUAL_NAME = re.compile(rf"(({_WORD}|cell|seurat|kmeans|true|pred|predicted)[ _.]?)*{_WORD}")
# Too short to tell from a class, except above numbers. R calls a nameless column x or V1.
_NAMES_OF_NUMBERS = ("x", "y", "v1")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def parse(lines: Iterable[str], delimiter: str, *, strict: bool) -> Any:
    """Return a ``csv`` reader. A strict one refuses a quote that would swallow later rows."""
    if delimiter == " ":
        lines = map(str.strip, lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def declared_delimiter(line: str) -> str | None:
    """Return the delimiter that a first line such as ``sep=;`` gives to Excel."""
    match = _DECLARED.fullmatch(line.rstrip("\r\n"))
    return match[1] if match else None


def find_delimiter(lines: list[str]) -> str:
    """Return the delimiter that cuts the most lines into the same number of cells."""
    lines = [line for line in lines if line.strip()]
    lines = [line for line in lines if not line.startswith("#")] or lines
    best = max(_DELIMITERS, key=lambda delimiter: _agreement(lines, delimiter))
    if _agreement(lines, best):
        return best
    # numpy.savetxt and R separate by spaces, but so do the words of a class's name.
    cells = [line.split() for line in lines[1:] or lines]
    numbers = all(is_number(cell) for row in cells for cell in row)
    quoted = all(re.match(r'"[^"]*" \S', line) for line in lines[1:] or lines)
    return " " if (numbers or quoted) and _agreement(lines, " ") else NO_DELIMITER


def may_have_row_names(lines: list[str], delimiter: str) -> bool:
    """Tell whether the rows' first cells could be R's row names, and not pieces of labels."""
    rows: list[Row] = []
    with suppress(csv.Error):
        rows.extend(parse(lines, delimiter, strict=False))
    width = usual_width([row for row in rows if len(row) > 1])
    firsts = [row[0] for row in rows if len(row) == width and not row[0].startswith("#")]
    if len(set(firsts)) < len(firsts):
        return False
    counted = any(firsts == list(map(str, range(low, low + len(firsts)))) for low in (0, 1))
    quoted = re.compile(f'"([^"]|"")*"{re.escape(delimiter)}')
    # No label holds a tab, and spaces separate only numbers and quoted cells.
    return delimiter.isspace() or counted or sum(map(bool, map(quoted.match, lines))) >= len(firsts)


def usual_width(rows: list[Row]) -> int:
    """Return the commonest number of cells in a row; of two as common, the larger."""
    counts = Counter(len(row) for row in rows if any(row))
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _agreement(lines: list[str], delimiter: str) -> float:
    """Return the share of rows that have the usual width, or 0 if it gives no table."""
    rows: list[Row] = []
    with suppress(csv.Error):
        rows.extend(parse(lines, delimiter, strict=False))
    split = [row for row in rows if len(row) > 1]
    width = usual_width(split)
    # A first line with the delimiter may be a header, above rows without their empty last cells.
    if not split or (2 * len(split) <= len(rows) and not (len(rows[0]) == width < 2 * len(split))):
        return 0
    # A wrong delimiter may cut a quoted cell, which leaves half of its quotes behind.
    text = "".join(lines)
    whole = [row for row in split if not any(_is_half_quoted(cell, text) for cell in row)]
    return (sum(len(row) == width for row in whole) + 0.5) / len(rows)


def _is_half_quoted(cell: str, text: str) -> bool:
    return cell.count('"') % 2 == 1 and '"{}"'.format(cell.replace('"', '""')) not in text


def has_comments(rows: list[Row]) -> bool:
    """Tell whether a leading ``#`` marks a comment, as it does unless the data begins so too."""
    return not all(row[0].startswith("#") for row in rows[-3:] if row)


@dataclass(frozen=True)
class TableHeader:
    """The columns' ``names``, if the file has any, and how many rows lie above its data."""

    names: list[str] | None
    skip: int
    width: int
    #: Nothing in the first lines tells whether the first row is a header or data.
    in_doubt: bool = False


def is_one_column(rows: list[Row], columns: Sequence[ColumnKey], *, row_names: bool) -> bool:
    """Tell whether a delimiter that the first line lacks is only a part of the labels."""
    start = next((at for at, row in enumerate(rows) if len(row) > 1 and row[0][:1] != "#"), 0)
    above, below = [row[0] for row in rows[:start] if any(row)], [*filter(any, rows[start:])]
    if not above or not below or (row_names and usual_width(below) == 2):
        return False
    if wanted := [column for column in columns if isinstance(column, str)]:
        return all(matches(name, above) and not matches(name, below[0]) for name in wanted)
    is_title = above[-1].startswith("#") or not any(rows[start - 1])
    if is_title or not {*columns} <= {None, 0, -1} or _is_header(below[0], below[1:]):
        return False
    is_matrix = usual_width(below) > 2 and all(is_number(cell) for row in below for cell in row)
    return not is_matrix or any(map(_is_usual_name, above))


def find_header(rows: list[Row], wanted: Sequence[str], *, row_names: bool) -> TableHeader:
    """Find the header in a file's first rows.

    ``wanted`` are names that it must have. With ``row_names``, the first column may lack one.
    """
    width = usual_width(rows)
    start = _below_titles(rows, width)
    if wanted:
        named = _row_with(wanted[0], rows, start, width)
        return _header_at(rows, start if named is None else named, row_names)
    if start == len(rows):
        return TableHeader(None, start, width)
    verdict = _is_header(rows[start], [row for row in rows[start + 1 :] if any(row)])
    if verdict:
        return _header_at(rows, start, row_names)
    above = rows[start - 1] if start else []
    if len(above) == width > 1 and above[0].startswith("#") and all(above):
        return _header_at(rows, start - 1, row_names)
    # With no header below them, rows that only lack their other cells are data.
    while start and _is_sparse_data(rows[start - 1], rows[start:], width):
        start -= 1
    while start and not any(rows[start]):  # Below a title, an empty row only sets it apart.
        start += 1
    width = _used_width(rows[start:], max(width, len(rows[start])))
    return TableHeader(None, start, width, in_doubt=verdict is None)


def is_second_header(rows: list[Row], header: TableHeader) -> bool:
    """Tell whether the first row of data has words, such as units, above columns of numbers."""
    body = [row for row in rows[header.skip :] if len(row) == header.width]
    if header.names is None or header.width == 1 or len(body) < 3:
        return False
    tops = [top for top, *rest in zip(*body, strict=True) if all(map(is_number, rest))]
    words = {*map(str.casefold, tops)} - _NONE - {"#n/a", "inf", "-inf", *_CLASSES}
    # One dash may be a missing number, unless the row holds nothing else.
    are_dashes = len(tops) > 1 or _filled(body[0]) == 1
    return not any(map(is_number, tops)) and bool(words - {"-"} or (words and are_dashes))


def _used_width(rows: list[Row], width: int) -> int:
    """Leave out the empty columns that delimiters at the end of every line make."""
    while width > 1 and not any(any(row[width - 1 :]) for row in rows):
        width -= 1
    return width


def _header_at(rows: list[Row], at: int, row_names: bool) -> TableHeader:
    names = list(rows[at]) if at < len(rows) else []
    body = [row for row in rows[at + 1 :] if any(row)]
    # R writes no name above the row names.
    longer = all(len(row) == len(names) + 1 for row in body) and any(row[-1] for row in body)
    if row_names and longer:
        names.insert(0, "")
    del names[_used_width([names, *body], len(names)) :]
    return TableHeader(names, at + 1, len(names))


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def _below_titles(rows: list[Row], width: int) -> int:
    """Return the first row that is no title, note, comment or empty row."""
    fullest = max(map(_filled, rows), default=0)
    comments, notes = has_comments(rows), _block_of_notes(rows)
    for at, row in enumerate(rows[notes:_MOST_TITLE_ROWS], notes):
        below = [other for other in rows[at + 1 :] if any(other)]
        if not any(row) or (comments and re.match(r"#(\s|#|$)", row[0])):
            continue
        if below and _is_title(row, rows[at + 1], below, width):
            continue
        return at
    return 0 if fullest else len(rows)


def _block_of_notes(rows: list[Row]) -> int:
    """Count the first rows, if an empty one parts them from a header that is longer than each."""
    gap = next((at for at, row in enumerate(rows[:_MOST_TITLE_ROWS]) if not any(row)), 0)
    below = [row for row in rows[gap:] if any(row)]
    shorter = gap and below and max(map(_filled, rows[:gap])) < _filled(below[0])
    return gap if shorter and _is_header(below[0], below[1:]) else 0


def _is_title(row: Row, following: Row, below: list[Row], width: int) -> bool:
    if _filled(row) == 1 < max(map(_filled, below)) and row[0]:
        return not (len(row) == width - 1 == 1 and _is_header(row, below))
    if len(row) < width - 1:
        return True
    # A note such as "Exported,2024-01-01" is set apart from the header, or is shorter than it.
    apart = not any(following) or (bool(row[0]) and _filled(row) < _filled(below[0]))
    return (
        apart
        and len(below) > 1
        and not _sounds_like(row, below)
        and bool(_is_header(below[0], below[1:]))
    )


def _row_with(name: str, rows: list[Row], start: int, width: int) -> int | None:
    if start < len(rows) and matches(name, rows[start]):
        return start
    found = [at for at, row in enumerate(rows[:_MOST_TITLE_ROWS]) if matches(name, row)]
    if len(found) != 1:  # What occurs again is a label, not a column's name.
        return None
    at = found[0]
    if at < start:
        return at if len(rows[at]) >= width - 1 else None
    set_apart = not any(rows[at - 1]) or _filled(rows[at - 1]) < _filled(rows[at])
    return at if set_apart or (width == 1 and at <= 3) else None


def _is_sparse_data(row: Row, below: list[Row], width: int) -> bool:
    if not any(row):
        return width == 1 or len(row) == width
    column = [other[0] for other in below if other and other[0]]
    return len(row) == width > 1 and _is_name(row[0], column) is False


def _is_header(first: Row, body: list[Row]) -> bool | None:
    """Tell whether a row names the columns of those below it; ``None`` if that is unclear."""
    if not body and all(map(is_number, filter(None, first))):
        return False
    if body and _is_made_by_pandas_or_r(first, body):
        return True
    if not any(any(row[1:]) for row in (first, *body)):
        return _heads_only_column(first[0], [row[0] for row in body])
    votes = {
        _is_name(cell, [row[at] for row in body if at < len(row) and row[at]])
        for at, cell in enumerate(first)
    } - {None}
    return votes.pop() if len(votes) == 1 else _sounds_like(first, body)


def _heads_only_column(cell: str, column: list[str]) -> bool | None:
    """With no other column to go by, only a usual name is a header: "outlier" may be a class."""
    verdict, name = _is_name(cell, column), spelling(cell)
    if verdict is False:
        return False
    if verdict and name in _NAMES_OF_NUMBERS:
        return True
    alike = any(_is_usual_name(other) or spelling(other).endswith(name) for other in column)
    return True if _is_usual_name(cell) and not alike else None


def _is_usual_name(cell: str) -> bool:
    return len(cell) < 40 and _USUAL_NAME.fullmatch(spelling(cell)) is not None


def _is_made_by_pandas_or_r(first: Row, body: list[Row]) -> bool:
    """Recognise an unnamed index of row numbers, and the default names 0, 1, 2 and so on."""
    index = [row[0] for row in body]
    counted = any(index == list(map(str, range(low, low + len(index)))) for low in (0, 1))
    if counted and (not first[0] or all(len(row) == len(first) + 1 for row in body)):
        return not (first[0] and is_number(first[0]))
    names = first if first[0] else first[1:]
    if not names or names != list(map(str, range(len(names)))):
        return False
    columns = zip(*(row[-len(names) :] for row in body), strict=False)
    return any(not any(cell.lstrip("-").isdigit() or not cell for cell in c) for c in columns)


def _is_name(cell: str, column: list[str]) -> bool | None:
    """Tell whether a cell is unlike the others of its column; ``None`` if they do not show."""
    others = [other for other in column if other.casefold() not in _GAPS]
    if cell and cell in column:
        return False
    if cell.casefold() in _GAPS or not others:
        return None
    if is_number(cell):
        return False if any(map(is_number, others)) else None
    patterns = set(map(_pattern, others))
    if _pattern(cell) in patterns:
        return False
    # One word among numbers is a name, unless it is a class such as "noise".
    if all(map(is_number, others)):
        return None if spelling(cell) in _CLASSES else True
    return None


def _pattern(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _sounds_like(first: Row, body: list[Row]) -> bool | None:
    """Recognise a header by a usual word for a column, which no row below has."""

    def has_word(row: Row) -> bool:
        return any(_HEADER_WORDS.search(spelling(cell)) for cell in row)

    return True if has_word(first) and not any(map(has_word, body)) else None

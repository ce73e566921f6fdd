"""Telling from a text file's first lines what separates its cells."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

Row = list[str]

#: What "separates" the cells of a file with one column. No text holds it.
NO_DELIMITER = "\x1f"
# The rarer inside a cell, the earlier: "1,5;a" has a decimal comma.
_DELIMITERS = "\t;,|"
_DECLARED = re.compile(r'"?sep=([^"])"?[,;\t]*', re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)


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
    whole = [row for row in split if not any(cell.count('"') % 2 for cell in row)]
    return (sum(len(row) == width for row in whole) + 0.5) / len(rows)

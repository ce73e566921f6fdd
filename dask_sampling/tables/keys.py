"""Finding the column that a caller means, by its name or its position."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence

from dask_sampling.errors import Argument, Message, UnknownNameError, list_nearest

#: A name, a position, or ``None`` for the only column.
ColumnKey = str | int | None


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

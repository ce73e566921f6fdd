"""What the positions of one axis are called, and whether two lists of names disagree."""

from __future__ import annotations

import datetime
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.plan.request import Ints

_SEPARATOR = re.compile("[-_.:]")


class Numbering(Enum):
    """Whether names are only the numbers of the rows, as pandas' default index is."""

    NONE = auto()
    IN_ORDER = auto()
    SHUFFLED = auto()

    @classmethod
    def of(cls, values: Any) -> Numbering:
        """Judge all the names of an axis. pandas counts from 0, and R from 1."""
        if not (_are_integers(values) and len(values)) or getattr(values, "hasnans", False):
            return cls.NONE
        if (low := int(values.min())) not in (0, 1) or values.max() != low + len(values) - 1:
            return cls.NONE
        if getattr(values, "step", None) == 1:
            return cls.IN_ORDER
        count = np.arange(low, low + len(values))
        if np.array_equal(values, count):
            return cls.IN_ORDER
        return cls.SHUFFLED if np.array_equal(np.sort(values), count) else cls.NONE


@dataclass(frozen=True, eq=False)
class Names:
    """An index or coordinates: a pandas index or an array, for all positions or only some."""

    values: Any
    #: The ascending positions that ``values`` belong to, unless they are those of all.
    at: Ints | None = None
    #: The numbering of the whole axis, where ``values`` cannot tell it.
    whole: Numbering | None = None

    @cached_property
    def numbering(self) -> Numbering:
        if self.whole is not None:
            return self.whole
        numbering = Numbering.of(self.values)
        # An index from 1 is also what is left of the default one without its first row.
        is_shifted = numbering is Numbering.IN_ORDER and self.values[0] != 0
        return Numbering.NONE if is_shifted else numbering

    @property
    def only_count(self) -> bool:
        return self.numbering is Numbering.IN_ORDER

    def kept(self, positions: Ints | None) -> Names:
        """Return the names of those of some ascending positions that are known."""
        if positions is None:
            return self
        places = positions
        if self.at is not None:
            positions, places, _ = np.intersect1d(self.at, positions, True, return_indices=True)
        values = self.values.take(places)
        for shed in ("remove_unused_levels", "remove_unused_categories"):
            values = getattr(values, shed)() if hasattr(values, shed) else values
        return Names(values, positions, self.numbering)


@dataclass(frozen=True)
class Difference:
    """The first position that two things call by other names."""

    position: int
    ours: object
    theirs: object
    is_reversed: bool = False


def _are_integers(values: Any) -> bool:
    return values.dtype.kind in "iu"


def are_related(ours: Names, theirs: Names) -> bool:
    """Tell whether two indexes must agree. Row numbers and names need not."""
    numberings = {ours.numbering, theirs.numbering}
    if Numbering.SHUFFLED in numberings:
        return True
    if Numbering.IN_ORDER in numberings or not (len(ours.values) and len(theirs.values)):
        return False
    if _are_integers(ours.values) != _are_integers(theirs.values):
        return _are_ids_as_text(theirs if _are_integers(ours.values) else ours)
    # A file keeps only the first level of a MultiIndex as its names.
    return isinstance(ours.values[0], tuple) == isinstance(theirs.values[0], tuple)


def _are_ids_as_text(names: Names) -> bool:
    """anndata makes text of an integer index, and numbers the cells if it is given none."""
    if not all(isinstance(name, str) and name.isdecimal() for name in names.values):
        return False
    positions = range(len(names.values)) if names.at is None else names.at.tolist()
    return any(
        int(name) != position for name, position in zip(names.values, positions, strict=True)
    )


def difference(ours: Names, theirs: Names, *, allow_affix: bool = False) -> Difference | None:
    """Compare the names of the positions that both know.

    ``allow_affix`` accepts ``"c7-1"`` or ``"s1_c7"`` for ``"c7"``, as tools make names unique so.
    """
    return _first_difference(ours, theirs, _is_one_cell if allow_affix else _is_one_name)


def difference_in_column(ours: Names, theirs: Names) -> Difference | None:
    """Compare two copies of a column, which may have been stored in other types."""
    are_columns = np.ndim(ours.values) == np.ndim(theirs.values) == 1
    return (
        _first_difference(ours, theirs, _is_one_value, are_coordinates=False)
        if are_columns
        else None
    )


def _first_difference(
    ours: Names, theirs: Names, is_same: Callable[[Any, Any], bool], *, are_coordinates: bool = True
) -> Difference | None:
    a = ours.kept(theirs.at)
    b = theirs.kept(a.at)
    if a.values is b.values or (hasattr(a.values, "equals") and _are_equal(a.values, b.values)):
        return None
    tolerance = min(_hundredth_of_a_cell(each.values) for each in (ours, theirs)) * are_coordinates
    mine, its = np.asarray(a.values), np.asarray(b.values)
    for place in np.flatnonzero(_unequal(mine, its, tolerance)):
        if not is_same(mine[place], its[place]):
            is_reversed = a.at is None and not _unequal(mine, its[::-1], tolerance).any()
            position = place if a.at is None else a.at[place]
            return Difference(int(position), mine[place], its[place], is_reversed)
    return None


def _are_equal(index: Any, other: Any) -> bool:
    try:
        return bool(index.equals(other))
    except TypeError:  # Dates of two calendars cannot be compared.
        return False


def _hundredth_of_a_cell(values: Any) -> float:
    """Two writers of one grid may round its coordinates differently, but never by this much."""
    if values.dtype.kind != "f":
        return 0.0
    numbers = np.asarray(values, float)
    steps = np.abs(np.diff(numbers))
    if (steps > 0).any():
        return float(steps[steps > 0].min()) / 100
    return float(np.abs(numbers[np.isfinite(numbers)]).max(initial=0)) * 1e-6


def _unequal(ours: NDArray[Any], theirs: NDArray[Any], tolerance: float) -> NDArray[np.bool_]:
    """Mark the places that need a closer look."""
    if ours.dtype.kind == theirs.dtype.kind == "f":
        return np.asarray(~np.isclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True))
    try:
        return np.asarray(ours != theirs, bool)
    except TypeError:  # pandas' NA is neither equal nor unequal, and nor are two calendars.
        return np.array([repr(a) != repr(b) for a, b in zip(ours, theirs, strict=True)], bool)


def _is_one_name(one: Any, other: Any) -> bool:
    """Compare two names that may be stored in different types, such as a date and its text."""
    if _is_missing(one) or _is_missing(other):
        return _is_missing(one) and _is_missing(other)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_is_one_name, one, other))
    with suppress(TypeError, ValueError, ArithmeticError):
        if any(isinstance(each, datetime.date | np.datetime64) for each in (one, other)):
            return bool(_instant(one) == _instant(other))
        if isinstance(one, str) != isinstance(other, str):
            return str(one) == str(other) or Decimal(str(one)).compare(Decimal(str(other))) == 0
    return False


def _is_missing(value: Any) -> bool:
    return not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT")


def _instant(value: Any) -> np.datetime64:
    time = datetime.datetime.fromisoformat(value) if isinstance(value, str) else value
    if getattr(time, "tzinfo", None):
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(time, "us")


def _is_one_cell(one: Any, other: Any) -> bool:
    if not (isinstance(one, str) and isinstance(other, str)):
        return _is_one_name(one, other)
    return plain_name(one) in spellings(other) or plain_name(other) in spellings(one)


def plain_name(name: object) -> str:
    """Spell every separator alike. R, for one, turns each into a dot."""
    return _SEPARATOR.sub("-", str(name))


def spellings(name: object) -> set[str]:
    """Return a name, and what it may have been before it got a prefix or a suffix."""
    plain = plain_name(name)
    cuts = [at for at, char in enumerate(plain) if char == "-"]
    return {plain, *(plain[:at] for at in cuts), *(plain[at + 1 :] for at in cuts)}


def _is_one_value(*values: Any) -> bool:
    """Readers differ in what they take for missing, so only values that both have are compared."""
    texts = [each.decode(errors="replace") if isinstance(each, bytes) else each for each in values]
    if any(map(_is_missing, texts)) or _is_one_name(*texts):
        return True
    if all(isinstance(each, float | np.floating) for each in texts):
        return math.isclose(values[0], values[1], rel_tol=1e-6) and any(each % 1 for each in values)
    return len({str(each).strip().casefold() for each in texts}) == 1


def places_of(wanted: NDArray[Any], found: NDArray[Any]) -> Ints:
    """Return the position of each wanted name among those found, or -1."""
    position = {name: at for at, name in enumerate(found.tolist())}
    return np.array([position.get(name, -1) for name in wanted.tolist()], np.int64)

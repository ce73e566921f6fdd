"""What the positions of one axis are called, and whether two lists of names disagree."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.plan.request import Ints


class Numbering(Enum):
    """Whether names are only the numbers of the rows, as pandas' default index is."""

    NONE = auto()
    IN_ORDER = auto()
    SHUFFLED = auto()

    @classmethod
    def of(cls, values: Any, starts: tuple[int, ...] = (0,)) -> Numbering:
        """Judge all the names of an axis. A count may begin at any of ``starts``."""
        if not (are_integers(values) and len(values)):
            return cls.NONE
        if (low := int(values.min())) not in starts or values.max() != low + len(values) - 1:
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
        return self.whole or Numbering.of(self.values)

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


def are_integers(values: Any) -> bool:
    return isinstance(values.dtype, np.dtype) and values.dtype.kind in "iu"


def difference(ours: Names, theirs: Names, *, allow_suffix: bool = False) -> Difference | None:
    """Compare the names of the positions that both know.

    ``allow_suffix`` accepts ``"c7-1"`` for ``"c7"``, which is how anndata makes names unique.
    """
    a = ours.kept(theirs.at)
    b = theirs.kept(a.at)
    if a.values is b.values or (hasattr(a.values, "equals") and _are_equal(a.values, b.values)):
        return None
    tolerance = min(_hundredth_of_a_cell(each.values) for each in (ours, theirs))
    mine, its = np.asarray(a.values), np.asarray(b.values)
    for place in np.flatnonzero(_unequal(mine, its, tolerance)):
        if not (allow_suffix and _differ_by_suffix(mine[place], its[place])):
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
    if ours.dtype.kind == theirs.dtype.kind == "f":
        return np.asarray(~np.isclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True))
    if (
        are_integers(ours) != are_integers(theirs)
        and "f" not in ours.dtype.kind + theirs.dtype.kind
    ):
        ours, theirs = ours.astype(str), theirs.astype(str)  # anndata holds row numbers as text.
    try:
        return np.asarray((ours != theirs) & ((ours == ours) | (theirs == theirs)), bool)
    except TypeError:  # pandas' NA is neither equal nor unequal, and nor are two calendars.
        return np.array([repr(a) != repr(b) for a, b in zip(ours, theirs, strict=True)], bool)


def _differ_by_suffix(*names: object) -> bool:
    short, long = sorted(map(str, names), key=len)
    return long.startswith((f"{short}-", f"{short}_"))


def difference_in_column(ours: Names, theirs: Names) -> Difference | None:
    """Compare two copies of a column, which may have been stored in other types.

    Readers differ in what they take for a missing value, so only present values are compared.
    """
    a = ours.kept(theirs.at)
    mine, its = np.asarray(a.values), np.asarray(theirs.kept(a.at).values)
    if mine.ndim != 1 or its.ndim != 1 or (mine.dtype.kind in "Mm") != (its.dtype.kind in "Mm"):
        return None
    for place in np.flatnonzero(_unequal(mine, its, 0)):
        if not _are_one_value(mine[place], its[place]):
            position = place if a.at is None else a.at[place]
            return Difference(int(position), mine[place], its[place])
    return None


def _are_one_value(*values: Any) -> bool:
    texts = {
        str(each.decode(errors="replace") if isinstance(each, bytes) else each) for each in values
    }
    if len({text.strip().casefold() for text in texts}) == 1 or texts & {
        "None",
        "nan",
        "<NA>",
        "NaT",
    }:
        return True
    try:
        a, b = map(float, values)
    except (TypeError, ValueError):
        return False
    is_whole = a.is_integer() and b.is_integer()
    return a == b if is_whole else math.isclose(a, b, rel_tol=1e-6)


def places_of(wanted: NDArray[Any], found: NDArray[Any]) -> Ints:
    """Return the position of each wanted name among those found, or -1."""
    position = {name: at for at, name in enumerate(found.tolist())}
    return np.array([position.get(name, -1) for name in wanted.tolist()], np.int64)

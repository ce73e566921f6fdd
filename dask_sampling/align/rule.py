"""Compares what two things that are paired by position say of their axes, and refuses or warns."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from enum import IntEnum
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dask_sampling.align.dimensions import Dimension, Dimensions, thinned
from dask_sampling.errors import ArgumentError, warn

Difference = Literal["opposite", "reordered", "different"]
_NAMES_LOOKED_UP = 64


class Clash(IntEnum):
    """How surely a disagreement is a mistake. A call refuses some grades, and warns of less."""

    #: Dimensions have other names, or a default index meets its own numbers in another order.
    DOUBT = 0
    #: Indexes of tables differ, or coordinates that are not those of one dimension.
    INDEX = 1
    #: A dimension has other coordinates.
    COORDINATES = 2
    #: A dimension has the same coordinates in another order.
    ORDER = 3


def check_agreement(
    ours: Dimensions, role: str, theirs: Dimensions, their_role: str, refuse: Clash
) -> None:
    """Report the gravest clash of two things of one shape. Only ``ours`` may be a sample's."""
    if found := list(_clashes(ours, theirs)):
        clash, problem, remedy = max(found, key=lambda each: each[0])
        text = f"{role} and {their_role} have {problem}"
        if clash >= refuse:
            raise ArgumentError(f"{text}, so rows would be mislabelled. {remedy}")
        warn(f"{text}, but are paired by position, so rows may be mislabelled. {remedy}")


def check_sampled(
    labels: Dimensions, rows: NDArray[np.int64], indexes: Mapping[Hashable, Any], role: str
) -> None:
    """Compare the coordinates of sampled rows with ``indexes``, which has them by dimension."""
    for axis, positions in zip(labels.axes, np.unravel_index(rows, labels.shape), strict=True):
        name = axis.name if axis.name in indexes else None
        if name not in indexes or (name is None and len(labels.axes) > 1):
            continue
        ours, theirs = axis.taken(positions), Dimension(len(rows), name, indexes[name])
        # A table of other rows' values is less likely than one with another kind of index.
        if name is not None or difference(ours, theirs) != "different":
            sample = Dimensions((ours,))
            check_agreement(sample, "The Selection", Dimensions((theirs,)), role, Clash.ORDER)


def _clashes(ours: Dimensions, theirs: Dimensions) -> Iterator[tuple[Clash, str, str]]:
    pairs = list(zip(ours.axes, theirs.axes, strict=True))
    if any(a.is_named and b.is_named and a.name != b.name for a, b in pairs):
        remedy = "Check the axis, or give the dimensions the same names."
        yield Clash.DOUBT, f"the dimensions {ours.dims} and {theirs.dims}", remedy
    for a, b in pairs:
        if (how := difference(a, b)) and (clash := _grade(a, b, how)) is not None:
            yield clash, *_wording(a, b, how)
        elif _starts_with_other_cells(a, b) or _starts_with_other_cells(b, a):
            yield Clash.INDEX, *_wording(a, b, "different")
    for name, landmark in ours.landmarks.items():
        other = theirs.landmarks.get(name)
        is_shared = other is not None and set(landmark.dims) == set(other.dims) <= set(ours.dims)
        if is_shared and not _same_landmarks(landmark, other):
            remedy = f"Line them up first or, if that is as it should be, drop_vars({name!r})."
            yield Clash.INDEX, f"different {name!r} coordinates", remedy


def _starts_with_other_cells(ours: Dimension, theirs: Dimension) -> bool:
    if theirs.look_up is None or ours.coords is None or ours.name is not None:
        return False
    names = list(ours.coords[:_NAMES_LOOKED_UP])
    if not names or not isinstance(names[0], str):
        return False
    rows = np.arange(len(names)) if ours.at is None else ours.at[: len(names)]
    return any(map(is_other_cell, names, theirs.look_up(rows)))


def is_other_cell(indexed: object, name: object) -> bool:
    """Tell whether an index calls a cell otherwise. A suffix is how anndata makes names unique."""
    suffixed = f"{name}-", f"{name}_"
    return isinstance(indexed, str) and indexed != name and not indexed.startswith(suffixed)


def difference(ours: Dimension, theirs: Dimension) -> Difference | None:
    """Say how the coordinates of two axes of one length differ, if both have any."""
    mine, whole = ours.coords, theirs.coords
    if mine is None or whole is None or mine is whole:
        return None
    at = slice(None) if ours.at is None else ours.at
    if _same(mine, whole[at], whole):
        return None
    if _same(mine, whole[::-1][at], whole):
        return "opposite"
    if mine.nlevels != whole.nlevels or _is_number(mine) != _is_number(whole):
        return "different"
    if mine.dtype.kind in "iu" and mine.max() != whole.max():
        return "different"
    if mine.dtype != whole.dtype:  # isin would try to convert one to the other.
        mine, whole = mine.astype(object), whole.astype(object)
    return "reordered" if mine.isin(whole).all() else "different"


def _same(ours: Any, theirs: Any, whole: Any) -> bool:
    if ours.dtype.kind == theirs.dtype.kind == "f" and not ours.equals(theirs):
        # Two writers of one grid may round differently, but never by a hundredth of a cell.
        steps = np.abs(np.diff(np.asarray(whole)))
        cell = steps[steps > 0].min() if (steps > 0).any() else 0
        return bool(np.allclose(ours, theirs, rtol=0, atol=cell / 100, equal_nan=True))
    if hasattr(ours, "categories") or hasattr(theirs, "categories"):
        ours, theirs = ours.astype(object), theirs.astype(object)
    try:
        return bool(ours.equals(theirs))
    except TypeError:  # Dates of two calendars cannot be compared.
        return False


def _is_number(index: Any) -> bool:
    return index.dtype.kind in "iuf"


def _same_landmarks(ours: Any, theirs: Any) -> bool:
    ours, theirs = thinned(ours), thinned(theirs).compute().transpose(*ours.dims)
    if ours.dtype.kind == theirs.dtype.kind == "f":
        return bool(np.allclose(ours, theirs, rtol=1e-6, atol=0, equal_nan=True))
    return bool(ours.equals(theirs))


def _grade(ours: Dimension, theirs: Dimension, how: Difference) -> Clash | None:
    """Return None for coordinates that need not be about the same thing."""
    if ours.name is not None and ours.name == theirs.name:
        return Clash.COORDINATES if how == "different" else Clash.ORDER
    if ours.only_counts or theirs.only_counts:
        return None if how == "different" else Clash.DOUBT
    a, b = ours.coords, theirs.coords
    are_tables = ours.name is None and theirs.name is None
    are_alike = (a.name is not None and a.name == b.name) or (
        a.dtype.kind == b.dtype.kind and a.dtype.kind not in "iu"
    )
    return Clash.INDEX if how != "different" or are_tables or are_alike else None


def _wording(ours: Dimension, theirs: Dimension, how: Difference) -> tuple[str, str]:
    if ours.name is None or theirs.name is None:
        problem = "different indexes" if how == "different" else "one index in different orders"
        return problem, "Line them up first, with reindex, or drop an index that means nothing."
    names = " and ".join(map(repr, dict.fromkeys([ours.name, theirs.name])))
    return f"{how} {names} coordinates", "Line them up first, with reindex_like."

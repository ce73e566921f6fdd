"""The one rule for things that are paired by position: any disagreement is an error.

What is in memory is compared as the things are paired. Names that must be read from a file are
compared once the rows have been drawn, and only at those rows.
"""

from __future__ import annotations

import importlib
import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimension, Dimensions, corners
from dask_sampling.align.names import (
    Difference,
    Names,
    are_related,
    difference,
    difference_in_column,
)
from dask_sampling.align.rows import RowTable
from dask_sampling.errors import ArgumentError, FormatError
from dask_sampling.plan.request import Ints

_EPSG = re.compile(r'EPSG(?::|",\s*"?)([0-9]+)(?:"?\]\])?\s*$', re.IGNORECASE)
_HEIGHTS = re.compile(r",\s*VERT(?:_CS|CRS)\[")


@dataclass(frozen=True, eq=False)
class Side:
    """One of the things that are paired. ``role`` is what the caller knows it as."""

    role: str
    dimensions: Dimensions


@dataclass(frozen=True, eq=False)
class _Axis:
    side: Side
    dimension: Dimension

    @property
    def table(self) -> RowTable | None:
        return self.dimension.table

    def has_names(self, rows: Ints) -> bool:
        return self.dimension.tells_rows_apart or bool(self.table and self.table.token(rows))

    def names(self, rows: Ints) -> Names | None:
        if (coords := self.dimension.coords) is not None:
            return coords.kept(rows)
        return self.table.names(rows) if self.table else None

    def is_guessed_wrong(self, other: Names) -> bool:
        return self.dimension.coords is None and bool(
            self.table and self.table.is_guessed_wrong(other)
        )


@dataclass(frozen=True)
class Pairing:
    """Things with one entry for each row, which agree in all that has been compared so far.

    >>> import pandas as pd
    >>> kinds = pd.Series([0, 1], ["c0", "c1"])
    >>> pairing = Pairing.of("labels", Dimensions.of(kinds, ()))
    >>> try:
    ...     pairing.plus("where", Dimensions.of(kinds[::-1], ()))
    ... except ValueError as error:
    ...     print(str(error)[:45])
    labels and where have opposite row names: row
    """

    sides: tuple[Side, ...] = ()

    @classmethod
    def of(cls, role: str, dimensions: Dimensions) -> Pairing:
        return cls((Side(role, dimensions),))

    def plus(self, role: str, dimensions: Dimensions) -> Pairing:
        """Add one more thing, or raise if it disagrees with any other."""
        new = Side(role, dimensions)
        # Sides that say the same kinds of thing have been found to agree, so one stands for all.
        for side in {_kind(side.dimensions): side for side in reversed(self.sides)}.values():
            _compare(side, new)
        is_needed = any(axis.table for axis in dimensions.axes) or all(
            _kind(side.dimensions) != _kind(dimensions) for side in self.sides
        )
        return Pairing((*self.sides, new)) if is_needed else self

    def check_rows(self, rows: Ints) -> None:
        """Compare what has to be read, at some flat positions."""
        squeezed = [side.dimensions.squeezed() for side in self.sides]
        for at in range(len(squeezed[0].axes) if len(rows) and len(squeezed) > 1 else 0):
            axes = [
                _Axis(side, each.axes[at]) for side, each in zip(self.sides, squeezed, strict=True)
            ]
            axes = [each for each in axes if each.table or each.dimension.tells_rows_apart]
            if len(axes) > 1 and any(each.table for each in axes):
                _compare_tables(axes, squeezed[0].positions(rows, at))

    def merged(self) -> Dimensions:
        """Describe the first thing. Where it says nothing of an axis, another may."""
        first = self.sides[0].dimensions
        alike = [side.dimensions for side in self.sides if side.dimensions.shape == first.shape]
        axes = zip(*(each.axes for each in alike), strict=True)
        return replace(first, axes=tuple(next(filter(_is_known, own), own[0]) for own in axes))

    def remembered(self) -> Pairing:
        """Return the pairing without the caller's tables, for an index that outlives them."""
        return Pairing(
            tuple(Side(each.role, each.dimensions.remembered_at()) for each in self.sides)
        )


def joined_dimensions(
    files: Sequence[tuple[str, Dimensions | None]], axis: int
) -> Dimensions | None:
    """Describe maps that are joined along an axis, once they are found to agree on the others."""
    known = [(name, each) for name, each in files if each is not None]
    if not known[1:]:
        return None if files[1:] else files[0][1]
    first = known[0][1]
    others = [at for at in range(len(first.axes)) if at != axis]
    reference = Side(known[0][0], first.along(others))
    for name, each in known[1:]:
        try:
            _compare(reference, Side(name, each.along(others)))
        except ArgumentError as error:
            raise FormatError(
                f"These maps cannot be joined: {error} For tiles of one map, build a mosaic first."
            ) from None
    if len(known) < len(files):
        return None
    parts = [each.axes[axis] for _, each in known]
    values = [part.coords.values for part in parts if part.coords]
    coords = Names(np.concatenate(values)) if len(values) == len(parts) else None
    whole = Dimension(sum(part.length for part in parts), parts[0].name, coords)
    return replace(first, axes=(*first.axes[:axis], whole, *first.axes[axis + 1 :]))


def _kind(dimensions: Dimensions) -> Hashable:
    def of_names(names: Names) -> Hashable:
        return names.values.dtype.kind, names.numbering, names.at is None or id(names)

    axes = tuple((axis.name, axis.coords and of_names(axis.coords)) for axis in dimensions.axes)
    return axes, frozenset(dimensions.grids), dimensions.crs, bool(dimensions.rotated)


def _is_known(axis: Dimension) -> bool:
    if axis.coords is not None and axis.coords.at is not None:
        return False
    has_own_table = axis.table is not None and axis.table.remembered_at(None) is not None
    return axis.is_named or axis.tells_rows_apart or has_own_table


def _compare(one: Side, other: Side) -> None:
    ours, theirs = one.dimensions, other.dimensions
    if ours.shape != theirs.shape:
        ours, theirs = ours.squeezed(), theirs.squeezed()
    if ours.shape != theirs.shape:
        raise ArgumentError(
            f"{other.role} has shape {other.dimensions.shape}, but {one.role} has shape "
            f"{one.dimensions.shape}. They need one entry each for the same rows."
        )
    pairs = list(zip(ours.axes, theirs.axes, strict=True))
    if any(a.is_named and b.is_named and a.name != b.name for a, b in pairs):
        problem = f"the dimensions {ours.dims} and {theirs.dims}"
        raise _refusal(one, other, problem, "Check the axis, or rename the dimensions")
    if found := _difference_of_maps(ours, theirs):
        raise _refusal(one, other, found, "Reproject one, as with rio.reproject_match")
    for a, b in pairs:
        if a.coords and b.coords:
            _compare_names(_Axis(one, a), a.coords, _Axis(other, b), b.coords)
    for name in ours.grids.keys() & theirs.grids.keys():
        grid, its = ours.grids[name], theirs.grids[name]
        if {*grid.dims} == {*its.dims} <= {*ours.dims} and not _is_one_grid(grid, its):
            problem = f"different {name!r} coordinates"
            raise _refusal(one, other, problem, "Put them on one grid")


def _difference_of_maps(ours: Dimensions, theirs: Dimensions) -> str | None:
    if ours.crs and theirs.crs and not _is_one_crs(ours.crs, theirs.crs):
        return f"different coordinate reference systems (CRS), {ours.crs:.40} and {theirs.crs:.40}"
    if ours.rotated and theirs.rotated:
        cell = abs(ours.rotated[0]) + abs(ours.rotated[1])
        if not np.allclose(ours.rotated, theirs.rotated, 1e-9, np.tile([0, 0, cell / 100], 2)):
            return "different rotated grids"
    elif ours.rotated or theirs.rotated:
        upright = theirs if ours.rotated else ours
        if any(axis.name == "x" and axis.coords for axis in upright.axes):
            return "different grids, of which one is rotated"
    return None


def _compare_names(
    a: _Axis, ours: Names, b: _Axis, theirs: Names, *, allow_affix: bool = False
) -> bool:
    """Raise if two lists of names differ. Return whether they are names of the same things."""
    are_dimensions = a.dimension.name is not None and b.dimension.name is not None
    if not (are_dimensions or are_related(ours, theirs)):
        return False
    if (found := difference(ours, theirs, allow_affix=allow_affix and not are_dimensions)) is None:
        return True
    if a.is_guessed_wrong(theirs) or b.is_guessed_wrong(ours):
        return False
    how = "opposite" if found.is_reversed else "different"
    if are_dimensions:
        problem, remedy = (
            f"{how} {a.dimension.name!r} coordinates",
            "Line them up with reindex_like",
        )
    else:
        problem, remedy = f"{how} row names", "Put them in one order, as with reindex(names)"
    raise _refusal(a.side, b.side, f"{problem}: {_shown(found, a.side, b.side)}", remedy)


def _compare_tables(axes: Sequence[_Axis], rows: Ints) -> None:
    """Compare the names of some rows on one axis, or else a column that two sides have."""
    # The same rows of the same file agree, so one side stands for all such.
    ranked = sorted(axes, key=lambda axis: bool(axis.table and axis.table.checked_columns))
    distinct = {(axis.table and axis.table.identity(rows)) or axis: axis for axis in ranked}
    if len(axes := [axis for axis in axes if axis in distinct.values()]) < 2:
        return
    agreed = {frozenset((a, b)) for a, b in combinations(axes, 2) if _compare_ids(a, b, rows)}
    # A label file may have to be parsed, so it comes last, and only if another side has names.
    *others, last = (axis for axis in ranked if axis in axes)
    named = [axis for axis in others if axis.has_names(rows)]
    named += [last] if named and last.has_names(rows) else []
    names_of = cache(lambda axis: axis.names(rows))
    for a, b in combinations([axis for axis in axes if axis in named], 2):
        if frozenset((a, b)) in agreed:
            continue
        if _are_one_table(a, b, rows) or (
            names_of(a)
            and names_of(b)
            and _compare_names(a, names_of(a), b, names_of(b), allow_affix=True)
        ):
            agreed.add(frozenset((a, b)))
    for a in axes:
        for title, b in itertools.product(a.table.checked_columns if a.table else (), axes):
            if a.table and b.table and a is not b and frozenset((a, b)) not in agreed:
                _compare_column(title, a.side, a.table, b.side, b.table, rows)


def _compare_ids(a: _Axis, b: _Axis, rows: Ints) -> bool:
    """Compare one side's ids with the other's column of that title. Return whether it has one."""
    if a.dimension.name is not None and b.dimension.name is not None:
        return False
    title = a.dimension.id_title
    theirs = b.dimension.titled(title, rows) if title else None
    ours = a.dimension.titled(title, rows) if title and theirs else None
    if not (ours and theirs):
        return False
    if found := difference(ours, theirs, allow_affix=True):
        problem = f"different row names ({title!r}): {_shown(found, a.side, b.side)}"
        raise _refusal(a.side, b.side, problem, "Put them in one order, as with reindex(names)")
    return True


def _are_one_table(a: _Axis, b: _Axis, rows: Ints) -> bool:
    tokens = {axis.table and axis.table.token(rows) for axis in (a, b)}
    return len(tokens) == 1 and None not in tokens


def _compare_column(
    title: Hashable, one: Side, a: RowTable, other: Side, b: RowTable, rows: Ints
) -> None:
    theirs = b.column(title, rows)
    ours = theirs and a.column(title, rows)
    if ours and theirs and (found := difference_in_column(ours, theirs)):
        problem = f"different values of {title!r}: {_shown(found, one, other)}"
        raise _refusal(
            one, other, problem, f"Put them in one order, or use the {title!r} of {other.role}"
        )


def _shown(found: Difference, one: Side, other: Side) -> str:
    ours, theirs = (
        repr(str(name)) if isinstance(name, str) else str(name)
        for name in (found.ours, found.theirs)
    )
    return f"row {found.position} is {ours:.60} in {one.role} and {theirs:.60} in {other.role}"


def _refusal(one: Side, other: Side, problem: str, remedy: str) -> ArgumentError:
    ways = [side.dimensions.bare.format(side.role) for side in (one, other) if side.dimensions.bare]
    otherwise = f" To pair them by position all the same, use {' or '.join(ways)}." if ways else ""
    return ArgumentError(
        f"{one.role} and {other.role} have {problem}, so rows would be mislabelled. "
        f"{remedy}.{otherwise}"
    )


def _is_one_crs(*texts: str) -> bool:
    """One system has many spellings. They end in its EPSG code, or else pyproj may know."""
    # The heights that a system may also define do not move a pixel.
    codes = [found[1] for text in texts if (found := _EPSG.search(_HEIGHTS.split(text)[0]))]
    if len(codes) == 2 or len({"".join(text.split()) for text in texts}) == 1:
        return len(set(codes)) <= 1
    try:
        ours, theirs = map(importlib.import_module("pyproj").CRS, texts)
    except (ImportError, RuntimeError):
        return False
    return bool(ours.equals(theirs, ignore_axis_order=True))


def _is_one_grid(grid: Any, other: Any) -> bool:
    if grid is other or (grid.chunks and other.chunks and grid.data is other.data):
        return True
    ours, theirs = corners(grid), corners(other).transpose(*grid.dims)
    if ours.dtype.kind == theirs.dtype.kind == "f":
        return bool(np.allclose(ours, theirs, rtol=1e-6, atol=0, equal_nan=True))
    return bool(ours.equals(theirs))


def require_sampled_names(
    labels: Dimensions, rows: Ints, indexes: Mapping[Hashable, Any], role: str
) -> None:
    """Pair a sample with something that has one entry for each of its rows, in its order.

    ``indexes`` has that thing's coordinates by dimension, or its pandas index under ``None``.
    """
    for axis, positions in zip(labels.axes, np.unravel_index(rows, labels.shape), strict=True):
        name = axis.name if axis.name in indexes else None
        if indexes.get(name) is None or (name is None and len(labels.axes) > 1):
            continue
        theirs = Names(indexes[name])
        if name is None and theirs.only_count:
            continue
        drawn = _Axis(Side("the sample", Dimensions(())), replace(axis, name=name))
        given = _Axis(Side(role, Dimensions((), bare="{}.to_numpy()")), Dimension(len(rows), name))
        names = drawn.names(np.unique(positions))
        if names and not (names.only_count and axis.name is None):
            ours = names.values.take(np.searchsorted(np.asarray(names.at), positions))
        elif theirs.values.dtype.kind in "iu" and np.array_equal(
            np.sort(theirs.values), np.sort(positions)
        ):
            ours = positions  # The labels have no names, but the index is that of these rows.
        else:
            ours = np.arange(len(rows))
        _compare_names(drawn, Names(ours), given, theirs, allow_affix=True)

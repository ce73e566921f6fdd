"""Finds the axes of an array that labels, masks and samples lie along, and checks that they fit.

Dimensions match by name where both sides have the names, and else by position.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimensions, is_labelled
from dask_sampling.align.indices import checked_axis
from dask_sampling.align.rule import Clash, check_agreement, check_sampled
from dask_sampling.choose.selection import Selection, transposed
from dask_sampling.errors import ArgumentError, warn
from dask_sampling.graph.sharing import reordered
from dask_sampling.labels.containers import as_meant
from dask_sampling.labels.dimensions import axes_by_name, in_order, require_aligned
from dask_sampling.labels.filters import Filters
from dask_sampling.labels.population import filters_for, labels_dimensions, lined_up
from dask_sampling.libraries import is_data_array
from dask_sampling.opening.arrays import cell_names
from dask_sampling.plan.request import Shape
from dask_sampling.sources.source import ArraySource

_DEFAULT_AXES = (0,)


def dimensions_of(darr: Any, source: ArraySource) -> Dimensions:
    """Return what an array says of its axes, or what a view has kept of that."""
    kept: Dimensions | None = None if is_data_array(darr) else source.dimensions
    found = kept or Dimensions.of(darr, source.shape)
    if not found.axes or found.axes[0].name is not None or found.axes[0].coords is not None:
        return found
    rows = replace(found.axes[0], look_up=partial(cell_names, source))
    return replace(found, axes=(rows, *found.axes[1:]))


@dataclass(frozen=True)
class Matched:
    """The arguments of a draw, whose flat positions count in C order over ``axes`` of the data."""

    axes: tuple[int, ...]
    labels: Any
    filters: Filters
    share_chunks: Any


def match_labels(
    data: Dimensions,
    labels: Any,
    axis: Any,
    where: Any = None,
    exclude: Any = None,
    share_chunks: Any = None,
    role: str = "darr",
) -> Matched:
    """Lay labels, a ``Strata`` or a ``Selection`` along the data, or raise. Nothing is read."""
    labels = as_meant(labels)
    filters = filters_for(labels, where, exclude)
    if None not in data.dims and is_data_array(labels) and labels.ndim:
        named = axes_by_name(labels_dimensions(labels), "labels", data, role)
        given, axis = checked_axes(axis, len(data.shape)), tuple(sorted(named))
        if given != _DEFAULT_AXES and sorted(given) != list(axis):
            raise ArgumentError(f"The labels' dimensions are axes {axis} of the data, not {given}.")
        moves = tuple(map(named.index, axis))
        filters = filters.map(partial(_following, labels.shape, moves))
        labels, share_chunks = in_order(labels, data.dims), reordered(share_chunks, moves)
    axes = matched_axes(labels_dimensions(labels), "labels", data, role, axis, Clash.COORDINATES)
    filters = filters.map(partial(_laid_along, data, role, axes))
    return Matched(axes, labels, replace(filters, is_raster=len(axes) > 1), share_chunks)


def _laid_along(
    data: Dimensions, data_role: str, axes: tuple[int, ...], mask: Any, role: str
) -> Any:
    sampled = data.along(axes)
    if None not in data.dims and is_data_array(mask):
        require_aligned(mask, role, data, data_role)
        mask = in_order(mask, sampled.dims)
        if set(mask.dims) <= set(sampled.dims):
            return mask
    return lined_up(mask, role, sampled, data_role)


def _following(shape: Shape, moves: tuple[int, ...], where: Any, role: str) -> Any:
    """Make a mask without names follow labels of ``shape``, which are being transposed."""
    if is_data_array(where) or moves == tuple(sorted(moves)):
        return where
    where = np.asarray(where) if isinstance(where, list | tuple) else where
    if getattr(where, "shape", None) != shape:
        return where
    if isinstance(where, Selection):
        return transposed(where, moves)
    if shape != tuple(shape[axis] for axis in moves):
        return np.transpose(where, moves)
    warn(
        f"labels and darr have their dimensions in different orders, and {role} names none, so it "
        "is read in the order of darr. Pass it as a DataArray."
    )
    return where


def matched_axes(
    labels: Dimensions, role: str, data: Dimensions, data_role: str, axis: Any, refuse: Clash
) -> tuple[int, ...]:
    """Return the data's axis for each dimension of the labels, once all that they say agrees."""
    axes = checked_axes(axis, len(data.shape))
    has_all = None not in labels.dims and _sizes(labels) <= _sizes(data)
    if len(labels.shape) > len(axes) and not has_all:
        labels = labels.squeezed()
    if None not in labels.dims and set(labels.dims) <= set(data.dims):
        are_given = set(labels.dims) == set(data.along(axes).dims)
        if axes == _DEFAULT_AXES or (are_given and all(each.is_named for each in labels.axes)):
            axes = axes_by_name(labels, role, data, data_role)
    _check_lengths(data.shape, axes, labels.shape, data_role)
    check_agreement(labels, role, data.along(axes), data_role, refuse)
    return axes


def _sizes(dimensions: Dimensions) -> set[tuple[Hashable, int]]:
    return {(axis.name, axis.length) for axis in dimensions.axes}


def checked_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """Return one axis or several as a tuple of different, non-negative ones."""
    given = tuple(axis) if isinstance(axis, tuple | list) or np.ndim(axis) else (axis,)
    axes = tuple(checked_axis(each, ndim) for each in given)
    if not axes or len(set(axes)) < len(axes):
        raise ArgumentError(f"axis must name one or more different axes, not {axis}.")
    return axes


def _check_lengths(shape: Shape, axes: tuple[int, ...], found: Shape, role: str) -> None:
    lengths, array = tuple(shape[axis] for axis in axes), "the array" if role == "darr" else role
    if found == lengths:
        return
    if len(axes) == len(found) == 1:
        fits = f" They would fit axis={shape.index(found[0])}." if found[0] in shape else ""
        raise ArgumentError(
            f"There are {found[0]} labels, but axis {axes[0]} of {array} has length {lengths[0]}. "
            f"Each row needs exactly one.{fits}"
        )
    raise ArgumentError(
        f"The labels have shape {found}, but {array} has {lengths} along the axes {axes}. For a "
        "raster, give an axis for each dimension of the labels, as in axis=(1, 2). For one-hot "
        "labels, pass labels.argmax(axis=1)."
    )


def dimensions_of_rows(rows: Any) -> Dimensions | None:
    """Return the axes that a ``Selection`` or a labelled mask is of. Bare indices tell of none."""
    is_mask = is_labelled(rows) and rows.ndim == 1 and rows.dtype.kind == "b"
    return labels_dimensions(rows) if is_mask or isinstance(rows, Selection) else None


def check_rows(rows: Any, darr: Any, source: ArraySource, axis: int) -> None:
    """Check what is taken along one axis. Much that looks wrong may be meant, and only warns."""
    if (drawn := dimensions_of_rows(rows)) is None:
        return
    drawn, data = drawn.squeezed(), dimensions_of(darr, source).along([axis])
    length, index = source.shape[axis], data.axes[0].coords
    if drawn.shape == (length,):
        role = "The Selection" if isinstance(rows, Selection) else "The mask"
        check_agreement(drawn, role, data, "darr", Clash.ORDER)
    elif math.prod(drawn.shape) == length:
        # A raster may have been stacked, and perhaps in another order.
        stacked = set(drawn.dims) & set(getattr(index, "names", ())) - {None}
        levels = {name: index.take(rows.indices).get_level_values(name) for name in stacked}
        check_sampled(drawn, rows.indices, levels, "darr")
    elif isinstance(rows, Selection):
        remedy = (
            "Its indices are flat: for pixels, use balanced_take with an axis for each dimension."
            if len(drawn.shape) > 1
            else "Check the array and the axis, or pass selection.indices if that is meant."
        )
        warn(
            f"The Selection was drawn from labels of shape {rows.shape}, but axis {axis} of the "
            f"array has length {length}, so rows may be mislabelled. {remedy}"
        )


def check_points(coords: Mapping[int, Any], darr: Any, source: ArraySource) -> None:
    """Check the positions on each axis, and against each other where they name their entries."""
    labelled = []
    for axis, at in coords.items():
        check_rows(at, darr, source, axis)
        if is_labelled(at):
            labelled.append((Dimensions.of(at, ()), f"coords[{axis}]"))
    for (ours, role), (theirs, their_role) in pairwise(labelled):
        if ours.shape == theirs.shape:
            check_agreement(ours, role, theirs, their_role, Clash.ORDER)

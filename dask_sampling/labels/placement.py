"""Finds the axes of an array that labels, masks and samples lie along, and checks that they fit.

Dimensions match by name where both sides have the names, and else by position.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimensions, axes_by_name, is_labelled
from dask_sampling.align.indices import checked_axes, checked_rows
from dask_sampling.align.rule import Pairing, require_sampled_names
from dask_sampling.choose.design import Design
from dask_sampling.choose.selection import Selection, drawn_from, transposed
from dask_sampling.errors import ArgumentError
from dask_sampling.graph.origins import dimensions_of
from dask_sampling.graph.sharing import reordered
from dask_sampling.labels.containers import as_meant, one_cluster
from dask_sampling.labels.filters import Filters
from dask_sampling.labels.population import Labelled, dimensions_of_labels, turned
from dask_sampling.libraries import is_data_array
from dask_sampling.plan.request import Ints, Shape
from dask_sampling.sources.source import ArraySource

_DEFAULT_AXES = (0,)


@dataclass(frozen=True)
class Placed:
    """Labels whose flat positions count in C order over ``axes`` of the data."""

    axes: tuple[int, ...]
    labelled: Labelled
    design: Design


def place_labels(
    data: Dimensions, labels: Any, axis: Any, design: Design, role: str = "darr"
) -> Placed:
    """Lay labels, an index or a ``Selection`` along the data, or raise. No label is read."""
    labels = as_meant(labels)
    if labels is None:
        labels = one_cluster(design.p, data.along(checked_axes(axis, len(data.shape))))
    filters = Filters.checked(design, dimensions_of_labels(labels).shape)
    if None not in data.dims and is_data_array(labels) and labels.ndim:
        sizes = dict(zip(data.dims, data.shape, strict=True))
        single = [name for name, n in labels.sizes.items() if n == 1 != sizes.get(name)]
        labels = labels.squeeze(single[: labels.ndim - 1], drop=True)
        named = axes_by_name(dimensions_of_labels(labels), "labels", data, role)
        given, axis = checked_axes(axis, len(data.shape)), tuple(sorted(named))
        if given != _DEFAULT_AXES and sorted(given) != list(axis):
            raise ArgumentError(f"The labels' dimensions are axes {axis} of the data, not {given}.")
        moves = tuple(map(named.index, axis))
        filters = filters.map(partial(_following, labels.shape, moves))
        labels = labels.transpose(*data.along(axis).dims)
        design = replace(design, share_chunks=reordered(design.share_chunks, moves))
    axes = axes_of_labels(dimensions_of_labels(labels), data, role, axis)
    sampled = data.along(axes)
    filters = filters.map(lambda mask, argument: turned(mask, argument, sampled, role))
    labelled = Labelled.paired(labels, replace(filters, is_raster=len(axes) > 1))
    return Placed(axes, replace(labelled, pairing=labelled.pairing.plus(role, sampled)), design)


def place_selection(
    data: Dimensions, selection: Selection, axis: Any, role: str
) -> tuple[int, ...]:
    """Return the data's axes for a ``Selection``, once the two agree at all its rows."""
    axes = axes_of_labels(drawn_from(selection), data, role, axis)
    require_fit(selection, selection.indices, data.along(axes), role)
    return axes


def require_fit(rows: Any, positions: Ints, data: Dimensions, role: str) -> None:
    """Pair a ``Selection`` or a labelled mask, which picks ``positions``, with the data's axes."""
    if (pairing := pairing_of_rows(rows)).sides:
        pairing.plus(role, data).check_rows(positions)


def pairing_of_rows(rows: Any) -> Pairing:
    if (drawn := dimensions_of_rows(rows)) is None:
        return Pairing()
    return Pairing.of("the Selection" if isinstance(rows, Selection) else "the mask", drawn)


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
    raise ArgumentError(
        f"The labels and the data have their dimensions in different orders, and {role} names "
        "none, so it could lie as either does. Pass it as a DataArray, or transpose the labels."
    )


def axes_of_labels(
    labels: Dimensions, data: Dimensions, data_role: str, axis: Any
) -> tuple[int, ...]:
    """Return the data's axis for each dimension of the labels, which must have its length."""
    axes = checked_axes(axis, len(data.shape))
    has_all = None not in labels.dims and _sizes(labels) <= _sizes(data)
    if len(labels.shape) > len(axes) and not has_all:
        labels = labels.squeezed()
    if None not in labels.dims and set(labels.dims) <= set(data.dims):
        are_given = set(labels.dims) == set(data.along(axes).dims)
        if axes == _DEFAULT_AXES or (are_given and all(each.is_named for each in labels.axes)):
            axes = axes_by_name(labels, "labels", data, data_role)
    _check_lengths(data.shape, axes, labels.shape, data_role)
    return axes


def _sizes(dimensions: Dimensions) -> set[tuple[Hashable, int]]:
    return {(axis.name, axis.length) for axis in dimensions.axes}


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
    return dimensions_of_labels(rows) if is_mask or isinstance(rows, Selection) else None


def check_rows(rows: Any, darr: Any, source: ArraySource, axis: int) -> None:
    """Pair a ``Selection`` or a labelled mask with one axis of an array."""
    if (drawn := dimensions_of_rows(rows)) is None:
        return
    drawn, data = drawn.squeezed(), dimensions_of(darr, source).along([axis])
    length, names = source.shape[axis], data.axes[0].coords
    if drawn.shape == (length,):
        require_fit(rows, checked_rows(rows, axis, length), data, "darr")
    elif math.prod(drawn.shape) == length:
        # A raster may have been stacked, and perhaps in another order.
        index = names.values.take(rows.indices) if names else None
        stacked = set(drawn.dims) & set(getattr(index, "names", ())) - {None}
        levels = {name: index.get_level_values(name) for name in stacked if index is not None}
        require_sampled_names(drawn, rows.indices, levels, "darr")
    elif isinstance(rows, Selection):
        remedy = (
            "Its indices are flat: for pixels, use balanced_take with an axis for each dimension."
            if len(drawn.shape) > 1
            else "Check the array and the axis, or pass selection.indices if that is meant."
        )
        raise ArgumentError(
            f"The Selection was drawn from labels of shape {rows.shape}, but axis {axis} of the "
            f"array has length {length}, so rows would be mislabelled. {remedy}"
        )


def check_points(coords: Mapping[int, Any], darr: Any, source: ArraySource) -> None:
    """Check the positions on each axis, and against each other where they name their entries."""
    by_shape: dict[Shape, Pairing] = {}
    for axis, at in coords.items():
        check_rows(at, darr, source, axis)
        if is_labelled(at):
            pairing = by_shape.get(at.shape, Pairing())
            by_shape[at.shape] = pairing.plus(f"coords[{axis}]", Dimensions.of(at, ()))

"""Checks the caller's axes and indices, once, at the public edge."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Hashable
from typing import Any

import numpy as np

from dask_sampling.errors import (
    ArgumentError,
    ArgumentTypeError,
    IndexShapeError,
    IndexTypeError,
    RowIndexError,
)
from dask_sampling.libraries import is_data_array
from dask_sampling.plan.request import Ints


def checked_axis(axis: Any, ndim: int) -> int:
    try:
        number = operator.index(axis)
    except TypeError:
        raise ArgumentTypeError(f"axis must be an integer, not {axis!r}.") from None
    if not -ndim <= number < ndim:
        raise IndexShapeError(f"axis {number} is out of range for an array of {ndim} dimensions.")
    return number % ndim


def checked_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """Return one axis or several as a tuple of different, non-negative ones."""
    given = tuple(axis) if isinstance(axis, tuple | list) or np.ndim(axis) else (axis,)
    axes = tuple(checked_axis(each, ndim) for each in given)
    if not axes or len(set(axes)) < len(axes):
        raise ArgumentError(f"axis must name one or more different axes, not {axis}.")
    return axes


def checked_rows(indices: Any, axis: Hashable, length: int) -> Ints:
    """Return 1-D indices, or the rows that a mask selects, as new non-negative integers."""
    if isinstance(indices, slice):
        raise IndexShapeError("indices is a slice. Slice the data itself, or pass a range.")
    given = _as_array(indices)
    if given.shape[1:] == (1,):  # Kilosort and MATLAB save a list as a column.
        given = given[:, 0]
    if given.ndim != 1:
        raise IndexShapeError(
            f"indices must be one-dimensional, but have shape {given.shape}. For one row pass a "
            "list of one, and for single elements use take_points."
        )
    if given.dtype != bool:
        return checked_positions(given, axis, length)
    if len(given) != length:
        raise IndexShapeError(f"The mask has {len(given)} entries, but axis {axis!r} has {length}.")
    return np.flatnonzero(given).astype(np.int64, copy=False)


def checked_positions(indices: Any, axis: Hashable, length: int) -> Ints:
    """Return integers of any shape as a new C-contiguous array, with negative ones resolved."""
    given = _as_array(indices)
    if not given.size:
        return np.empty(given.shape, np.int64)
    # NumPy makes objects of integers beyond 64 bits.
    whole = given.dtype == object and all(
        type(at) is int or isinstance(at, np.integer) for at in given.flat
    )
    if given.dtype.kind not in "iu" and not whole:
        raise IndexTypeError(f"Indices must be integers, but these are {given.dtype}.")
    lowest, highest = int(given.min()), int(given.max())
    if lowest < -length or highest >= length:
        raise RowIndexError(
            f"Index {highest if highest >= length else lowest} is out of range for axis {axis!r}, "
            f"which has length {length}."
        )
    positions = np.array(given, np.int64, order="C")
    if lowest < 0:
        positions[positions < 0] += length
    return positions


def checked_slice(part: slice) -> slice:
    try:
        part.indices(0)
    except (TypeError, ValueError) as error:
        raise IndexTypeError(f"{part} is no valid slice: {error}.") from None
    return part


def _as_array(indices: Any) -> np.ndarray:
    if hasattr(indices, "__dask_graph__") and not is_data_array(indices):
        raise IndexTypeError("The indices decide the graph, so they cannot be lazy: compute them.")
    if isinstance(indices, np.ma.MaskedArray) and np.ma.is_masked(indices):
        raise IndexTypeError("Some of the indices are masked. Drop those, or fill them.")
    try:
        return np.asarray(indices)
    except ValueError as error:
        raise IndexShapeError(f"The indices do not form an array: {error}") from error


def whole_number(value: Any, argument: str, *, least: int = 0) -> int:
    """Return a count as an int. A float such as ``1e6`` will do."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{argument} must be a whole number, not {value!r}.")
    number: Any = value
    if not (least <= number < float("inf") and number == int(number)):
        raise ArgumentError(f"{argument} must be a whole number, {least} or more, not {value}.")
    return int(number)

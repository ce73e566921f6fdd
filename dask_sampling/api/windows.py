"""``window_view``: every position of an array as the stretch or the patch around it."""

from __future__ import annotations

import numbers
import operator
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from dask.array.core import Array

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.align.indices import checked_axes, whole_number
from dask_sampling.errors import ArgumentError, ArgumentTypeError, UnknownNameError, list_nearest
from dask_sampling.graph.open import wrap_source
from dask_sampling.graph.origins import dimensions_of
from dask_sampling.graph.recognise import source_of
from dask_sampling.plan.limits import MOST_WINDOW_BYTES
from dask_sampling.sources.windows import Windows


def window_view(
    darr: Any,
    size: int | tuple[int, ...],
    *,
    axis: int | str | tuple[int | str, ...] = 0,
    before: int | tuple[int, ...] | None = None,
    fill: Any = 0,
) -> Array:
    """View each position of an array as the window around it. Nothing is read or copied.

    Entry ``i`` is the stretch from ``i - before`` to ``i - before + size`` along ``axis``. Sample
    the view with `take` for waveforms around times, or with `balanced_take` for patches around
    pixels. A negative position is an error, and does not count from the end.

    Parameters
    ----------
    darr : dask array, NumPy array, xarray.DataArray, or whatever `open_array` accepts
        The array to view. The windows of a sparse matrix are dense.
    size : int or tuple of int
        The window's length, or one for each of ``axis``.
    axis : int, str, or tuple of those
        The axes to window, by number or by the name of their dimension.
    before : int or tuple of int, optional
        How much of the window lies before its position; by default ``size // 2``.
    fill : scalar
        What lies outside the array. The array's dtype must be able to hold it.

    Returns
    -------
    dask.array.Array
        It has the position axes first, in the order of ``axis``, and then the axes of ``darr``
        with ``size`` in place of the windowed lengths.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_sampling import take, window_view
    >>> take(window_view(np.arange(10, 20), 4, before=1, fill=-1), [0, 5]).compute()
    array([[-1, 10, 11, 12],
           [14, 15, 16, 17]])
    >>> window_view(np.zeros((3, 500, 600)), (32, 32), axis=(1, 2)).shape
    (500, 600, 3, 32, 32)
    """
    source = source_of(darr)
    dimensions = dimensions_of(darr, source)
    axes = checked_axes(_numbered(axis, dimensions), len(source.shape))
    sizes = [whole_number(each, "size", least=1) for each in _for_each(size, axes, "size")]
    if before is None:
        before = tuple(each // 2 for each in sizes)
    befores = list(map(_checked_before, _for_each(before, axes, "before")))
    view = Windows(source, axes, sizes, befores, _checked_fill(fill, source.dtype))
    if view.nbytes(tuple(sizes)) > MOST_WINDOW_BYTES:
        raise ArgumentError(f"size={size} makes windows of more than 64 GiB. Choose a smaller one.")
    if None not in dimensions.dims:
        view.dimensions = _windowed(dimensions, axes, sizes)
    return wrap_source(view)


def _numbered(axis: Any, dimensions: Dimensions) -> Any:
    if isinstance(axis, tuple | list):
        return tuple(_numbered(each, dimensions) for each in axis)
    if isinstance(axis, str) and axis not in dimensions.dims:
        known = list_nearest(axis, filter(None, dimensions.dims)) or "no names for its axes"
        raise UnknownNameError(f"The array has no dimension {axis!r}. It has {known}.")
    return dimensions.dims.index(axis) if isinstance(axis, str) else axis


def _for_each(given: Any, axes: tuple[int, ...], argument: str) -> tuple[Any, ...]:
    """Return one entry for each axis. A single number stands for all."""
    if not isinstance(given, tuple | list | np.ndarray):
        return (given,) * len(axes)
    if len(given) != len(axes):
        raise ArgumentError(
            f"{argument}={tuple(given)} needs one entry for each of the axes {axes}. To window "
            "several, name them, as in axis=(1, 2)."
        )
    return tuple(given)


def _checked_before(before: Any) -> int:
    if isinstance(before, bool) or not isinstance(before, numbers.Integral):
        raise ArgumentTypeError(f"before must be an integer, not {before!r}.")
    if abs(operator.index(before)) >= 2**60:
        raise ArgumentError(f"before={before} is too far from its position.")
    return operator.index(before)


def _checked_fill(fill: Any, dtype: np.dtype) -> np.ndarray:
    """Return ``fill`` as an item of the dtype. A float may round, and nothing else may change."""
    if type(fill) is int and not fill:
        return np.zeros((), dtype)  # also empty text, and a record of zeros
    item = np.empty((), dtype)
    try:
        with warnings.catch_warnings(action="error"), np.errstate(over="raise", invalid="raise"):
            item[()] = fill
        if dtype.kind == "O" or _is_kept(fill, item):
            return item
    except (TypeError, ValueError, ArithmeticError, Warning):
        pass
    raise ArgumentError(
        f"fill={fill!r} is no value of the array's dtype, {dtype}. Choose one that is, or cast the "
        "array first."
    )


def _is_kept(given: Any, item: np.ndarray) -> bool:
    if item.dtype.names:
        fields: Any = (
            given if isinstance(given, tuple | np.void) else [given] * len(item.dtype.names)
        )
        return all(map(_is_kept, fields, (item[name] for name in item.dtype.names)))
    if item.dtype.kind in "fc":
        return isinstance(given, int) or np.asarray(given).dtype.kind in "biufc"
    if item.dtype.kind in "mM":
        # Compared in the given unit, as a finer one may overflow.
        time = np.asarray(given, item.dtype.char)
        return bool(np.all(np.isnat(time) | ((item == time) & (item.astype(time.dtype) == time))))
    return bool(np.all(item.astype(object) == given))


def _windowed(dimensions: Dimensions, axes: tuple[int, ...], sizes: Sequence[int]) -> Dimensions:
    """Give a windowed dimension's name and coordinates to its positions."""
    inside = list(dimensions.axes)
    for axis, size in zip(axes, sizes, strict=True):
        inside[axis] = Dimension(size, f"{inside[axis].name} in window")
    return replace(dimensions, axes=(*dimensions.along(axes).axes, *inside))

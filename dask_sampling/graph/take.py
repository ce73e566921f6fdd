"""Takes rows or points of any array, by the direct path wherever that is sure to be right."""

from __future__ import annotations

from typing import Any

import numpy as np
from dask.array.core import Array

from dask_sampling.choose.allocation import whole_number
from dask_sampling.errors import IndexShapeError
from dask_sampling.formats.source import ArraySource
from dask_sampling.graph.dask_compat import from_classic
from dask_sampling.graph.explain import remember
from dask_sampling.graph.indices import checked_axis, checked_positions, checked_rows, checked_slice
from dask_sampling.graph.recognise import source_of
from dask_sampling.graph.sample import SamplePlan
from dask_sampling.plan.request import Request


def sample_of(source: ArraySource, request: Request, axis: int, parallelism: int | None) -> Array:
    """Return the answer to a request as a lazy array, with its boxes along ``axis``."""
    plan = _plan(source, request, parallelism)
    return remember(from_classic(plan.array(axis)), plan)


def _plan(source: ArraySource, request: Request, parallelism: int | None) -> SamplePlan:
    if parallelism is not None:
        parallelism = whole_number(parallelism, "parallelism", least=1)
    return SamplePlan.of(source, request, parallelism)


def take(darr: Any, indices: Any, *, axis: int = 0, parallelism: int | None = None) -> Array:
    """Take rows lazily, at a cost that follows the rows and not the array.

    Parameters
    ----------
    darr : dask array, NumPy array, xarray.DataArray, or whatever `open_array` accepts
        The array to read.
    indices : 1-D integers, boolean mask, or Selection
        In any order, and repeated, negative or empty, as for ``np.take``. A mask selects.
    axis : int
        The axis that the indices count along.
    parallelism : int, optional
        How many read tasks to aim for. By default as many as the scheduler has threads, and
        fewer for little work. A sample of several blocks may need more.

    Returns
    -------
    dask.array.Array

    Examples
    --------
    >>> import numpy as np
    >>> from dask_sampling import take
    >>> take(np.arange(20).reshape(10, 2), [7, 0, -1]).compute()
    array([[14, 15],
           [ 0,  1],
           [18, 19]])
    """
    source = source_of(darr)
    axis = checked_axis(axis, len(source.shape))
    rows = checked_rows(indices, axis, source.shape[axis])
    return sample_of(source, Request.at({axis: rows}, source.shape), axis, parallelism)


def take_points(darr: Any, *coords: Any, parallelism: int | None = None) -> Array:
    """Take single elements lazily, as ``darr.vindex[coords]`` does, chunk by chunk.

    Parameters
    ----------
    darr : dask array, NumPy array, xarray.DataArray, or whatever `open_array` accepts
        The array to read.
    *coords : integer arrays or slices
        One for each leading axis. The arrays are broadcast together, and their axes come first
        in the result. ``slice(None)`` keeps an axis whole.
    parallelism : int, optional
        As for `take`.

    Returns
    -------
    dask.array.Array

    Examples
    --------
    >>> import numpy as np
    >>> from dask_sampling import take_points
    >>> cube = np.arange(24).reshape(2, 3, 4)
    >>> take_points(cube, slice(None), [0, 2], [1, 3]).compute()
    array([[ 1, 13],
           [11, 23]])
    """
    source = source_of(darr)
    index = _one_per_axis(coords, len(source.shape))
    axes = tuple(axis for axis, part in enumerate(index) if not isinstance(part, slice))
    if not axes:
        raise IndexShapeError("take_points needs an array of coordinates for at least one axis.")
    ranges = {
        axis: range(source.shape[axis])[checked_slice(part)]
        for axis, part in enumerate(index)
        if isinstance(part, slice)
    }
    positions = [checked_positions(index[axis], axis, source.shape[axis]) for axis in axes]
    try:
        broadcast = np.broadcast_arrays(*positions)
    except ValueError:
        shapes = ", ".join(str(at.shape) for at in positions)
        raise IndexShapeError(
            f"Coordinates of shapes {shapes} do not broadcast together."
        ) from None
    flat = {axis: at.flatten() for axis, at in zip(axes, broadcast, strict=True)}
    request = Request.at(flat, source.shape)
    for axis, kept in ranges.items():
        low, high = (min(kept[0], kept[-1]), max(kept[0], kept[-1]) + 1) if kept else (0, 0)
        request = request.along(axis, low, high - low)
    plan = _plan(source, request, parallelism)
    sample = plan.array(0)
    if any(kept.step != 1 for kept in ranges.values()):
        sample = sample[:, *(slice(None, None, kept.step) for kept in ranges.values())]
    if broadcast[0].ndim != 1:
        sample = sample.reshape(*broadcast[0].shape, *sample.shape[1:])
    return remember(from_classic(sample), plan)


def _one_per_axis(coords: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    dots = next((place for place, part in enumerate(coords) if part is ...), len(coords))
    before, after = coords[:dots], coords[dots + 1 :]
    if len(before) + len(after) > ndim:
        raise IndexShapeError(f"{len(coords)} coordinates were given for {ndim} dimensions.")
    return (*before, *[slice(None)] * (ndim - len(before) - len(after)), *after)

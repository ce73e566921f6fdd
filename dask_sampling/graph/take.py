"""Takes rows or points of any array, by the direct path wherever that is sure to be right."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array

from dask_sampling.choose.allocation import whole_number
from dask_sampling.errors import ArgumentError, IndexShapeError
from dask_sampling.formats.opening import open_source
from dask_sampling.formats.source import ArraySource
from dask_sampling.graph.dask_compat import from_classic, is_dask_array, to_classic
from dask_sampling.graph.direct import DirectSample
from dask_sampling.graph.explain import remember
from dask_sampling.graph.general import GeneralSample
from dask_sampling.graph.indices import checked_axis, checked_positions, checked_rows, checked_slice
from dask_sampling.graph.recognise import recognise
from dask_sampling.labels.dimensions import is_data_array
from dask_sampling.plan.request import Points, Shape


@dataclass(frozen=True)
class Target:
    """What a sample is taken from: a source, or a dask array and why it has none."""

    array: ArraySource | Array
    reason: str = ""

    @classmethod
    def of(cls, darr: Any) -> Target:
        if is_data_array(darr):
            darr = _inner_array(darr)
        if isinstance(darr, np.ma.MaskedArray):
            darr = da.from_array(darr, chunks=-1, asarray=False)
        if not is_dask_array(darr):
            return cls(open_source(darr))
        if any(math.isnan(length) for length in darr.shape):
            raise ArgumentError(
                "The dask array has chunks of unknown size. Call its compute_chunk_sizes() first."
            )
        found = recognise(darr)
        return cls(to_classic(darr), found) if isinstance(found, str) else cls(found)

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape)

    def plan(self, points: Points, parallelism: int | None) -> DirectSample | GeneralSample:
        if parallelism is not None:
            parallelism = whole_number(parallelism, "parallelism", least=1)
        if isinstance(self.array, ArraySource):
            return DirectSample.of(self.array, points, parallelism)
        return GeneralSample.of(self.array, self.reason, points)

    def sample(self, points: Points, axis: int, parallelism: int | None) -> Array:
        """Return the points as a lazy array, along ``axis`` of the result."""
        plan = self.plan(points, parallelism)
        return remember(from_classic(plan.array(axis)), plan)


def _inner_array(named: Any) -> Any:
    """Return the array inside a ``DataArray``, without loading one that xarray reads lazily."""
    # xarray has no public test for values that are in memory. In doubt, dask keeps them lazy.
    if named.chunks is not None or getattr(named.variable, "_in_memory", False):
        return named.data
    return named.chunk(named.encoding.get("preferred_chunks") or "auto").data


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
    target = Target.of(darr)
    axis = checked_axis(axis, len(target.shape))
    rows = checked_rows(indices, axis, target.shape[axis])
    return target.sample(Points.along(axis, rows), axis, parallelism)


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
    target = Target.of(darr)
    index = _one_per_axis(coords, len(target.shape))
    axes = tuple(axis for axis, part in enumerate(index) if not isinstance(part, slice))
    if not axes:
        raise IndexShapeError("take_points needs an array of coordinates for at least one axis.")
    kept = [checked_slice(part) for part in index if isinstance(part, slice)]
    positions = [checked_positions(index[axis], axis, target.shape[axis]) for axis in axes]
    try:
        broadcast = np.broadcast_arrays(*positions)
    except ValueError:
        shapes = ", ".join(str(at.shape) for at in positions)
        raise IndexShapeError(
            f"Coordinates of shapes {shapes} do not broadcast together."
        ) from None
    plan = target.plan(Points(axes, tuple(at.flatten() for at in broadcast)), parallelism)
    sample = plan.array(0)[(slice(None), *kept)]
    if broadcast[0].ndim != 1:
        sample = sample.reshape(*broadcast[0].shape, *sample.shape[1:])
    return remember(from_classic(sample), plan)


def _one_per_axis(coords: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    dots = next((place for place, part in enumerate(coords) if part is ...), len(coords))
    before, after = coords[:dots], coords[dots + 1 :]
    if len(before) + len(after) > ndim:
        raise IndexShapeError(f"{len(coords)} coordinates were given for {ndim} dimensions.")
    return (*before, *[slice(None)] * (ndim - len(before) - len(after)), *after)

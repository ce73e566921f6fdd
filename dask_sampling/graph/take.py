"""Takes rows, points or a balanced sample of any array."""

from __future__ import annotations

from typing import Any

import numpy as np
from dask.array.core import Array

from dask_sampling.choose.allocation import Strategy, whole_number
from dask_sampling.choose.amount import PerCluster
from dask_sampling.choose.draw import Order
from dask_sampling.choose.priority import Seed
from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError, IndexShapeError
from dask_sampling.formats.source import ArraySource
from dask_sampling.graph.dask_compat import from_classic
from dask_sampling.graph.draw import balanced_indices, labels_shape
from dask_sampling.graph.explain import remember
from dask_sampling.graph.indices import checked_axis, checked_positions, checked_rows, checked_slice
from dask_sampling.graph.recognise import source_of
from dask_sampling.graph.sample import SamplePlan
from dask_sampling.graph.sharing import reordered, unit_along
from dask_sampling.labels.containers import reusable, transposed
from dask_sampling.labels.dimensions import dimensions_of, in_order, is_data_array, require_aligned
from dask_sampling.plan.request import Request, Shape


def sample_of(
    source: ArraySource,
    request: Request,
    axis: int,
    parallelism: int | None,
    selection: Selection | None = None,
) -> Array:
    """Return the answer to a request as a lazy array, with its boxes along ``axis``."""
    plan = _plan(source, request, parallelism)
    return remember(from_classic(plan.array(axis)), plan, selection)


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
    selection = indices if isinstance(indices, Selection) else None
    return sample_of(source, Request.at({axis: rows}, source.shape), axis, parallelism, selection)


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


def balanced_take(
    darr: Any,
    labels: Any,
    N: int | None = None,
    *,
    axis: int | tuple[int, ...] = 0,
    parallelism: int | None = None,
    per_cluster: PerCluster | None = None,
    strategy: Strategy = "blend",
    clusters: Any = None,
    exclude: Any = None,
    where: Any = None,
    order: Order = "row",
    rng: Seed = None,
    oversample: bool = False,
    share_chunks: Any = None,
) -> Array:
    """Draw a cluster-balanced sample of rows. They are chosen now, and read when it is computed.

    To keep the rows' indices, labels and weights too, draw with `balanced_indices` and pass
    its result as ``labels``.

    Parameters
    ----------
    darr : dask array, NumPy array, xarray.DataArray, or whatever `open_array` accepts
        The array to read.
    labels : array-like, Strata or Selection
        One label for each position along ``axis``.
    N : int, optional
        The total wanted; 1000 unless ``per_cluster`` is given.
    axis : int or tuple of int
        The axis of ``darr`` for each dimension of ``labels``. With ``axis=(1, 2)`` the sample is
        ``darr[:, y, x]``. If both are DataArrays, their dimensions match by name instead.
    parallelism : int, optional
        As for `take`.
    per_cluster, strategy, clusters, exclude, where, order, rng, oversample
        As for `balanced_indices`.
    share_chunks : bool, int or tuple of int, optional
        As for `balanced_indices`, or True for the chunks that ``darr`` is stored in.

    Returns
    -------
    dask.array.Array

    Examples
    --------
    >>> import numpy as np
    >>> from dask_sampling import balanced_take
    >>> labels = np.repeat([0, 1], [9997, 3])
    >>> balanced_take(np.arange(10_000), labels, N=20, rng=0).compute()[-3:]
    array([9997, 9998, 9999])
    """
    source, labels = source_of(darr), reusable(labels)
    given = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    axes = tuple(checked_axis(each, len(source.shape)) for each in given)
    named = dimensions_of(darr, source)
    if named is not None and is_data_array(labels):
        require_aligned(labels, "labels", named, "darr")
        own_dims, labels = labels.dims, in_order(labels, list(named.dims))
        moves = tuple(map(own_dims.index, labels.dims))
        where, share_chunks = transposed(where, moves), reordered(share_chunks, moves)
        axes = _named_axes(tuple(map(named.dims.index, labels.dims)), axes)
    if named is not None and is_data_array(where):
        require_aligned(where, "where", named, "darr")
        where = in_order(where, [named.dims[each] for each in axes])
    lengths = _checked_lengths(source.shape, axes, labels_shape(labels))
    options: dict[str, Any] = {
        "per_cluster": per_cluster,
        "clusters": clusters,
        "exclude": exclude,
        "where": where,
        "share_chunks": None if share_chunks is False else share_chunks,
    }
    if isinstance(labels, Selection):
        defaults = strategy == "blend" and order == "row" and not oversample
        _refuse_options(N=N, rng=rng, **options, defaults=defaults)
        selection = labels
    else:
        if share_chunks is True or share_chunks is np.True_ or share_chunks is darr:
            options["share_chunks"] = unit_along(source, axes)
        selection = balanced_indices(
            labels, N, strategy=strategy, order=order, rng=rng, oversample=oversample, **options
        )
    flat = checked_positions(selection.indices, axes[0], int(np.prod(lengths)))
    coords = dict(
        zip(axes, np.unravel_index(flat, lengths) if len(axes) > 1 else [flat], strict=True)
    )
    # As in NumPy, the points take the place of adjacent axes, and otherwise come first.
    place = min(axes) if max(axes) - min(axes) < len(axes) else 0
    positions = {each: np.ascontiguousarray(at, np.int64) for each, at in coords.items()}
    return sample_of(source, Request.at(positions, source.shape), place, parallelism, selection)


def _named_axes(named: tuple[int, ...], given: tuple[int, ...]) -> tuple[int, ...]:
    if given != (0,) and sorted(given) != list(named):
        raise ArgumentError(f"The labels' dimensions are axes {named} of the data, not {given}.")
    return named


def _checked_lengths(shape: Shape, axes: tuple[int, ...], found: Shape) -> Shape:
    if not axes or len(set(axes)) < len(axes):
        raise ArgumentError(f"axis must name one or more different axes, not {axes}.")
    lengths = tuple(shape[axis] for axis in axes)
    is_column = len(found) == 2 and 1 in found
    if found == lengths or (is_column and (found[0] * found[1],) == lengths):
        return lengths
    if len(axes) == 1 and (len(found) == 1 or is_column):
        count = int(np.prod(found))
        fits = f" They would fit axis={shape.index(count)}." if count in shape else ""
        raise ArgumentError(
            f"There are {count} labels, but axis {axes[0]} of the array has length {lengths[0]}. "
            f"Each row needs exactly one.{fits}"
        )
    raise ArgumentError(
        f"The labels have shape {found}, but the array has {lengths} along the axes {axes}. For a "
        "raster, give an axis for each dimension of the labels, as in axis=(1, 2). For one-hot "
        "labels, pass labels.argmax(axis=1)."
    )


def _refuse_options(*, defaults: bool, **options: object) -> None:
    if not defaults or any(value is not None for value in options.values()):
        raise ArgumentError(
            "labels is a Selection, which is already drawn, so N and the other options of a draw "
            "cannot apply. Give them to balanced_indices instead."
        )

"""Takes rows, points or a balanced sample of any array."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from dask.array.core import Array

from dask_sampling.align.indices import checked_axis, checked_positions, checked_rows, checked_slice
from dask_sampling.api.draw import unwrapped
from dask_sampling.choose.allocation import Strategy
from dask_sampling.choose.amount import PerCluster
from dask_sampling.choose.design import Design
from dask_sampling.choose.priority import Seed
from dask_sampling.choose.scope import Order
from dask_sampling.choose.selection import Selection
from dask_sampling.errors import IndexShapeError
from dask_sampling.graph.dask_compat import from_classic
from dask_sampling.graph.explain import remember
from dask_sampling.graph.origins import dimensions_of
from dask_sampling.graph.recognise import source_of
from dask_sampling.graph.sharing import unit_along
from dask_sampling.graph.take import plan_of, sample_at, sample_of
from dask_sampling.interop.named import Arguments
from dask_sampling.interop.tables import open_table
from dask_sampling.interop.tables.base import DataTable
from dask_sampling.labels.placement import check_points, check_rows, place_labels, place_selection
from dask_sampling.plan.request import Request
from dask_sampling.sources.windows import refuse_wrapping


def take(darr: Any, indices: Any, *, axis: int = 0, parallelism: int | None = None) -> Array:
    """Take rows lazily, at a cost that follows the rows and not the array.

    Parameters
    ----------
    darr : dask array, NumPy array, xarray.DataArray, or whatever `open_array` accepts
        The array to read.
    indices : 1-D integers, boolean mask, or Selection
        In any order, and repeated, negative or empty, as for ``np.take``. A mask selects.
        A `Selection` is checked against the axis's length and coordinates.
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
    check_rows(indices, darr, source, axis)
    rows = checked_rows(indices, axis, source.shape[axis])
    refuse_wrapping(indices, source, axis)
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
    check_points({axis: index[axis] for axis in axes}, darr, source)
    positions = [checked_positions(index[axis], axis, source.shape[axis]) for axis in axes]
    for axis in axes:
        refuse_wrapping(index[axis], source, axis)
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
    plan = plan_of(source, request, parallelism)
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
    p: Any = None,
    order: Order = "row",
    rng: Seed = None,
    oversample: bool = False,
    share_chunks: Any = None,
) -> Any:
    """Draw a cluster-balanced sample of rows. They are chosen now, and read when it is computed.

    To keep the rows' indices, labels and weights too, draw with `balanced_indices` and pass
    its result as ``labels``.

    Parameters
    ----------
    darr : dask array, NumPy array, xarray.DataArray, or whatever `open_array` accepts
        The array to read. It may also be a table, as for `subset`.
    labels : array-like, str, Strata or Selection
        One label for each position along ``axis``. A name, or a list of names, stands for a column
        of the table, of the AnnData's ``obs`` or of the array's Parquet file, or for a coordinate
        of the ``DataArray``. ``where`` may be an expression over those.
    N : int, optional
        The total wanted; 1000 unless ``per_cluster`` is given.
    axis : int or tuple of int
        The axis of ``darr`` for each dimension of ``labels``. With ``axis=(1, 2)`` the sample is
        ``darr[:, y, x]``. If both have xarray's dimensions, these match by name instead.
    parallelism : int, optional
        As for `take`.
    per_cluster, strategy, clusters, exclude, where, p, order, rng, oversample
        As for `balanced_indices`.
    share_chunks : bool, int or tuple of int, optional
        As for `balanced_indices`, or True for the chunks that ``darr`` is stored in.

    Returns
    -------
    dask.array.Array
        Of a table, it is what `subset` gives.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_sampling import balanced_take
    >>> labels = np.repeat([0, 1], [9997, 3])
    >>> balanced_take(np.arange(10_000), labels, N=20, rng=0).compute()[-3:]
    array([9997, 9998, 9999])
    """
    design = Design.of(
        N,
        per_cluster=per_cluster,
        strategy=strategy,
        clusters=clusters,
        exclude=exclude,
        where=where,
        p=p,
        order=order,
        rng=rng,
        oversample=oversample,
        share_chunks=share_chunks,
    )
    table = open_table(darr)
    given = Arguments.in_first(table or darr, unwrapped(labels), design)
    if table is not None:
        return _of_table(table, given, axis)
    labels, design, source = given.labels, given.design, source_of(darr)
    data = dimensions_of(darr, source)
    if isinstance(labels, Selection):
        design.refuse_for_selection()
        selection, axes = labels, place_selection(data, labels, axis, "darr")
    else:
        placed = place_labels(data, labels, axis, design)
        design, axes = placed.design, placed.axes
        if design.shares_own_chunks or share_chunks is darr:
            design = replace(design, share_chunks=unit_along(source, axes))
        selection = placed.labelled.draw(design)
    return sample_at(source, axes, selection.indices, parallelism, selection=selection)


def _of_table(table: DataTable, given: Arguments, axis: Any) -> Any:
    selection, design = given.labels, given.design
    if isinstance(selection, Selection):
        design.refuse_for_selection()
    else:
        if design.shares_own_chunks:
            design = replace(design, share_chunks=table.decoded_rows())
        placed = place_labels(table.dimensions(), given.labels, axis, design, "the table")
        selection = placed.labelled.draw(design)
    return table.take(table.checked_rows(selection), selection)

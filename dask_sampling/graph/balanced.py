"""The main job: choose rows by their labels, and take them."""

from __future__ import annotations

from typing import Any

import numpy as np
from dask.array.core import Array

from dask_sampling.choose.allocation import Strategy
from dask_sampling.choose.priority import Seed
from dask_sampling.choose.select import Order
from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError
from dask_sampling.graph.indices import checked_axis, checked_positions
from dask_sampling.graph.recognise import source_of
from dask_sampling.graph.take import sample_of
from dask_sampling.labels.balanced import balanced_indices, labels_shape
from dask_sampling.labels.containers import reusable
from dask_sampling.labels.dimensions import dimensions_of, in_order, is_data_array, require_aligned
from dask_sampling.plan.request import Request, Shape


def balanced_take(
    darr: Any,
    labels: Any,
    N: int | None = None,
    *,
    axis: int | tuple[int, ...] = 0,
    parallelism: int | None = None,
    per_cluster: int | None = None,
    strategy: Strategy = "blend",
    clusters: Any = None,
    exclude: Any = None,
    where: Any = None,
    order: Order = "row",
    rng: Seed = None,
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
    per_cluster, strategy, clusters, exclude, where, order, rng
        As for `balanced_indices`.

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
        labels = in_order(labels, list(named.dims))
        axes = _named_axes(tuple(map(named.dims.index, labels.dims)), axes)
    if named is not None and is_data_array(where):
        require_aligned(where, "where", named, "darr")
        where = in_order(where, [named.dims[each] for each in axes])
    lengths = _checked_lengths(source.shape, axes, labels_shape(labels))
    options = {"per_cluster": per_cluster, "clusters": clusters, "exclude": exclude, "where": where}
    if isinstance(labels, Selection):
        _refuse_options(N=N, rng=rng, **options, defaults=strategy == "blend" and order == "row")
        selection = labels
    else:
        selection = balanced_indices(labels, N, strategy=strategy, order=order, rng=rng, **options)
    flat = checked_positions(selection.indices, axes[0], int(np.prod(lengths)))
    coords = dict(
        zip(axes, np.unravel_index(flat, lengths) if len(axes) > 1 else [flat], strict=True)
    )
    # As in NumPy, the points take the place of adjacent axes, and otherwise come first.
    place = min(axes) if max(axes) - min(axes) < len(axes) else 0
    positions = {each: np.ascontiguousarray(at, np.int64) for each, at in coords.items()}
    return sample_of(source, Request.at(positions, source.shape), place, parallelism)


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

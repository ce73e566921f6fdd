"""Dask arrays that ``open_array`` does not give: stacked Blosc2 frames, and a synthetic range."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from dask.array.core import Array

from dask_sampling.choose.allocation import whole_number
from dask_sampling.errors import ArgumentError
from dask_sampling.graph.open import wrap_source
from dask_sampling.sources.opening import open_frames_source
from dask_sampling.sources.range import RangeSource


def open_frames(source: object, *, storage_options: Mapping[str, Any] | None = None) -> Array:
    """Open a Blosc2 ``BatchArray`` of equally shaped frames as one lazy array.

    Opening reads the first frame's shape and dtype. A frame that differs is an error when it is
    read. :func:`take_points` decodes only the parts of frames that hold its elements.

    Parameters
    ----------
    source : path, URL, list or glob of those, or blosc2.BatchArray
        Each item is an ``NDArray``, or the bytes of its ``to_cframe()``.
    storage_options : dict, optional
        Credentials and settings for a URL, as fsspec takes them.

    Returns
    -------
    dask.array.Array
        Of shape ``(n_frames, *frame_shape)``.

    Examples
    --------
    >>> import blosc2
    >>> from dask_sampling import open_frames, take_points
    >>> batches = blosc2.BatchArray()
    >>> _ = batches.append([blosc2.full(10**8, i, dtype="int64").to_cframe() for i in range(3)])
    >>> frames = open_frames(batches)
    >>> frames.shape
    (3, 100000000)
    >>> take_points(frames, [2, 0], [99_999_999, 5]).compute()
    array([2, 0])
    """
    return wrap_source(open_frames_source(source, storage_options))


def range_array(n: int, *, row_shape: tuple[int, ...] = (), chunks: Any = "auto") -> Array:
    """Return a synthetic int64 array whose row ``i`` is filled with ``i``.

    It stores nothing, and a sample of it shows which rows were taken.

    Parameters
    ----------
    n : int
        The number of rows.
    row_shape : tuple of int
        The shape of one row.
    chunks : optional
        The dask blocks, in any form that dask accepts.

    Returns
    -------
    dask.array.Array

    Examples
    --------
    >>> from dask_sampling import range_array, take
    >>> take(range_array(10**12, row_shape=(2,)), [-1]).compute()
    array([[999999999999, 999999999999]])
    """
    lengths = row_shape if isinstance(row_shape, tuple | list) else (row_shape,)
    shape = (whole_number(n, "n"), *(whole_number(length, "row_shape") for length in lengths))
    if math.prod(shape) >= 2**63:
        raise ArgumentError(f"n and row_shape give shape {shape}, which int64 cannot index.")
    return wrap_source(RangeSource(shape), chunks)

"""Opens stored arrays, stacked Blosc2 frames and a synthetic range as dask arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from dask.array.core import Array

from dask_sampling.align.indices import whole_number
from dask_sampling.errors import ArgumentError
from dask_sampling.graph.open import wrap_source
from dask_sampling.opening.arrays import open_frames_source, open_source
from dask_sampling.sources.memory import Range


def open_array(
    source: object,
    dataset: str | None = None,
    *,
    chunks: Any = "auto",
    storage_options: Mapping[str, Any] | None = None,
) -> Array:
    """Open a stored array as a lazy dask array, reading only its metadata.

    Parameters
    ----------
    source : path, URL, list or glob of those, array, or Source
        An HDF5, Zarr, Blosc2, TIFF, Parquet, Arrow, ``.npy`` or ``.npz`` file, told by its content;
        several such files, joined along axis 0; an open h5py, zarr, blosc2 or NumPy array; a zarr
        ``Store``; or a `Source`.
    dataset : str, optional
        The array's path inside the file, a table's column, or the number of a TIFF's series or
        level. It may be left out for a file's only array, AnnData's ``X`` and a TIFF's first image.
    chunks : optional
        The dask blocks, in any form that dask accepts. ``"auto"`` gives multiples of the storage
        chunks of about ``array.chunk-size``. The cost of a sample does not depend on them.
    storage_options : dict, optional
        Credentials and settings for a URL, as fsspec takes them.

    Returns
    -------
    dask.array.Array
        An ordinary dask array. Samples of it, and of its views, read the file directly.

    Examples
    --------
    >>> import numpy as np, os, tempfile
    >>> from dask_sampling import open_array
    >>> path = os.path.join(tempfile.mkdtemp(), "features.npy")
    >>> np.save(path, np.arange(12).reshape(6, 2))
    >>> open_array(path).sum(axis=0).compute()
    array([30, 36])
    """
    return wrap_source(open_source(source, dataset, storage_options), chunks)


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

    It stores nothing, and a sample of it shows which rows were taken. Beyond about 2 × 10¹² rows
    its blocks grow past ``array.chunk-size``, so use `take` on it rather than slices.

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
    return wrap_source(Range(shape), chunks)

"""Wraps sources as dask arrays: stored arrays, stacked Blosc2 frames, and a synthetic range."""

from __future__ import annotations

import math
import numbers
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array, normalize_chunks
from dask.utils import parse_bytes

from dask_sampling.choose.allocation import whole_number
from dask_sampling.errors import ArgumentError
from dask_sampling.formats.memory import Range
from dask_sampling.formats.opening import open_frames_source, open_source
from dask_sampling.formats.source import ArraySource, digest
from dask_sampling.graph.dask_compat import Deferred, block_bytes, from_classic
from dask_sampling.graph.general import Chunks, computed_parts, wrap_view
from dask_sampling.plan.answers import Block
from dask_sampling.plan.grid import even_blocks
from dask_sampling.plan.limits import check_blocks
from dask_sampling.plan.request import Box, Shape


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
        An HDF5, Zarr, Blosc2, ``.npy`` or ``.npz`` file, told by its content; several such files,
        joined along axis 0; an open h5py, zarr, blosc2 or NumPy array; a zarr ``Store``; or a
        `Source`.
    dataset : str, optional
        The array's path inside the file. It may be left out when the file holds one array, and
        for AnnData's ``X``.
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


def wrap_source(source: ArraySource, chunks: Any = "auto") -> Array:
    """Return the dask array of a source."""
    blocks = _blocks(source, chunks)
    # A scheduler reuses the results of equal names, so content of unknown version gets a new one.
    revisions = [leaf.revision() or uuid.uuid4().hex for leaf in source.leaves()]
    token = digest(source.token(), revisions, block_bytes() if _is_auto(chunks) else blocks)
    if computed_parts(source):
        return from_classic(wrap_view(source, f"view-{token}", blocks))
    name, meta = f"open-array-{token}", source.empty((0,) * len(source.shape))
    build = partial(
        da.from_array,
        SourceGetter(source, token),
        chunks=blocks,
        name=name,
        asarray=False,
        fancy=False,
        meta=meta,
        inline_array=True,
    )
    return Deferred.of(build, source, name, blocks, meta)


class SourceGetter:
    """What ``from_array`` slices: a source that answers integers and slices."""

    def __init__(self, source: ArraySource, name: str) -> None:
        self.source, self.name = source, name
        self.shape, self.dtype, self.ndim = source.shape, source.dtype, len(source.shape)

    def __dask_tokenize__(self) -> str:
        return self.name

    def __getitem__(self, index: Any) -> Block:
        index = index if isinstance(index, tuple) else (index,)
        index += (slice(None),) * (self.ndim - len(index))
        # Dask may fuse a later slice into the block's own.
        wanted = [range(length)[part] for length, part in zip(self.shape, index, strict=True)]
        values = self.source.read_box(_hull(wanted))
        within = tuple(0 if isinstance(at, int) else slice(None, None, at.step) for at in wanted)
        return values if all(part == slice(None, None, 1) for part in within) else values[within]


def _hull(wanted: list[Any]) -> Box:
    ends = [(at, at) if isinstance(at, int) else (at[0], at[-1]) if at else None for at in wanted]
    return tuple(slice(min(pair), max(pair) + 1) if pair else slice(0, 0) for pair in ends)


def _is_auto(chunks: Any) -> bool:
    return isinstance(chunks, str) and chunks == "auto"


def _blocks(source: ArraySource, chunks: Any) -> Chunks:
    if _is_auto(chunks):
        block = _auto_block(source)
        check_blocks(source.shape, block)
        rows, *others = block
        return (source.row_blocks(rows), *map(even_blocks, source.shape[1:], others))
    try:
        check_blocks(source.shape, _asked_block(source, chunks))
        blocks: Chunks = normalize_chunks(
            chunks, source.shape, dtype=source.dtype, previous_chunks=source.chunks
        )
    except ArgumentError:
        raise
    except (ValueError, TypeError, NotImplementedError, ZeroDivisionError) as error:
        raise ArgumentError(
            f"chunks={chunks!r} does not fit shape {source.shape}: {error}"
        ) from error
    return blocks


def _asked_block(source: ArraySource, chunks: Any) -> Shape:
    """Return about the largest block that ``chunks`` can mean, without listing any."""
    axes = range(len(source.shape))
    if isinstance(chunks, dict):
        chunks = [chunks.get(axis) for axis in axes]
    elif not isinstance(chunks, tuple | list | np.ndarray):
        chunks = [chunks] * len(axes)
    block = [max(length, 1) for length in source.shape]
    if len(chunks) != len(axes):
        return tuple(block)
    for axis, asked in enumerate(chunks):
        if isinstance(asked, numbers.Real) and float(asked) >= 1:
            block[axis] = int(min(float(asked), block[axis]))
    free = [axis for axis in axes if isinstance(chunks[axis], str)]
    for axis in free:
        limit = block_bytes() if _is_auto(chunks[axis]) else parse_bytes(chunks[axis])
        others = tuple(1 if at in free else block[at] for at in axes)
        block[axis] = max(source.chunks[axis], limit // max(1, source.nbytes(others)))
    return tuple(block)


def _auto_block(source: ArraySource) -> Shape:
    """Grow the storage chunk to ``array.chunk-size``, from the last axis to the first."""
    block = [max(1, min(pair)) for pair in zip(source.block_unit(), source.shape, strict=True)]
    limit = block_bytes()
    for axis in reversed(range(len(block))):
        factor = max(1, limit // max(1, source.nbytes(tuple(block))))
        block[axis] = max(1, min(source.shape[axis], block[axis] * factor))
    return tuple(block)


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

"""Wraps a source as a dask array, and chooses its blocks."""

from __future__ import annotations

import numbers
import uuid
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array, normalize_chunks
from dask.utils import parse_bytes

from dask_sampling.errors import ArgumentError
from dask_sampling.graph.dask_compat import Deferred, block_bytes, from_classic
from dask_sampling.graph.general import Chunks, computed_parts, wrap_view
from dask_sampling.plan.answers import Block
from dask_sampling.plan.grid import even_blocks
from dask_sampling.plan.limits import check_blocks
from dask_sampling.plan.request import Box, Shape
from dask_sampling.sources.source import ArraySource, digest


def wrap_source(source: ArraySource, chunks: Any = "auto") -> Array:
    """Return the dask array of a source."""
    blocks = _blocks(source, chunks)
    # A scheduler reuses the results of equal names, so content of unknown version gets a new one.
    revisions = [leaf.revision() or uuid.uuid4().hex for leaf in source.versioned()]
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

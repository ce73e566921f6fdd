"""Cutting an array of labels into blocks of bounded size, along its storage chunks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.blocks import Block
from dask_sampling.choose.coding import Coded, encode, is_missing
from dask_sampling.errors import ArgumentTypeError

Region = tuple[slice, ...]

BLOCK_ROWS = 1 << 20
_BLOCK_BYTES = 1 << 25


def tile_shape(labels: Any) -> tuple[int, ...]:
    """Return the shape of a block: whole storage chunks, grown from the last axis to the first."""
    itemsize = labels.dtype.itemsize if hasattr(labels, "dtype") else 1
    rows = min(BLOCK_ROWS, _BLOCK_BYTES // max(itemsize, 1))
    chunks = getattr(labels, "chunks", None) or (1,) * len(labels.shape)
    tile = [max(min(chunk, length), 1) for chunk, length in zip(chunks, labels.shape, strict=True)]
    for axis in reversed(range(len(tile))):
        grown = tile[axis] * max(rows // math.prod(tile), 1)
        tile[axis] = max(min(grown, labels.shape[axis]), 1)
    return tuple(tile)


def tiles(region: Region, tile: Sequence[int]) -> Iterator[Region]:
    """Cut a region along a grid of tiles that starts at the array's origin."""
    return itertools.product(*map(_cut, region, tile))


def _cut(part: slice, step: int) -> list[slice]:
    edges = [part.start, *range((part.start // step + 1) * step, part.stop, step), part.stop]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges) if stop > start]


def chunk_regions(chunks: Sequence[Sequence[int]]) -> Iterator[Region]:
    """Return the region of each block of a dask array, in C order."""
    edges = [itertools.pairwise(itertools.accumulate(axis, initial=0)) for axis in chunks]
    return itertools.product(*([slice(*pair) for pair in axis] for axis in edges))


def within(outer: Region, inner: Region) -> Region:
    """Return where ``inner`` lies in an array that holds only ``outer``."""
    return tuple(
        slice(part.start - origin.start, part.stop - origin.start)
        for origin, part in zip(outer, inner, strict=True)
    )


def make_block(labels: Any, where: Any, region: Region, shape: tuple[int, ...]) -> Block:
    """Code the labels that were read from ``region``, and mark the rows that are not eligible."""
    coded = labels if isinstance(labels, Coded) else encode(np.asanyarray(labels))
    codes = coded.codes.ravel()
    if where is not None:
        left_out = len(coded.values) + 1
        codes = codes.astype(np.min_scalar_type(left_out))
        np.putmask(codes, ~as_mask(where).ravel(), left_out)
    return Block(coded.values, codes, region, shape)


def as_mask(where: Any) -> NDArray[np.bool_]:
    """Return a part of ``where`` as booleans. A missing entry is not eligible."""
    if not isinstance(where, Coded):
        array = np.asanyarray(where)
        if array.dtype == bool:
            return np.asarray(np.ma.filled(array, False))
        coded = encode(array)
        where = Coded(coded.values, coded.codes.reshape(array.shape))
    present = ~is_missing(where.values)
    truth = np.zeros(len(present) + 1, bool)
    # Many files keep a mask as 0 and 1; anything else is more likely a list of rows.
    if not set(where.values[present].tolist()) <= {0, 1}:
        raise ArgumentTypeError(
            "where must be a boolean mask, but holds other values. Compare them to make one, "
            "as in where=quality > 0."
        )
    truth[:-1][present] = where.values[present].astype(bool)
    return np.asarray(truth[where.codes])

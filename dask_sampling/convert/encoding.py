"""Encodes the values of one stored object: a chunk, or a shard of them.

Shards are assembled here, as zarr spends far longer on a small inner chunk than its codec does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numcodecs
import numpy as np

from dask_sampling.convert import elements
from dask_sampling.convert.blosc import encode_rows
from dask_sampling.convert.compression import codecs_for
from dask_sampling.convert.metadata import ArrayFormat
from dask_sampling.plan.request import Ints, Shape, grid_shape
from dask_sampling.storage.boxes import whole

_ABSENT = 2**64 - 1


def encode_object(values: np.ndarray, form: ArrayFormat) -> bytes | None:
    """Return the object's bytes, or ``None`` if it holds only the fill value.

    At the array's edges, ``values`` is smaller than the object.
    """
    grid = form.grid
    counts = grid_shape(values.shape, grid.chunks)
    chunks = _one_chunk_a_row(values, grid.chunks, counts, form.fill)
    kept = np.arange(len(chunks)) if form.fill is None else _not_all_fill(chunks, form.fill)
    if not len(kept):
        return None
    encoded = _compressed(chunks if len(kept) == len(chunks) else chunks[kept], form)
    if grid.shards is None:
        return bytes(encoded[0])
    places = grid_shape(grid.shards, grid.chunks)
    slots = np.ravel_multi_index(np.unravel_index(kept, counts), places)
    return b"".join([*encoded, _shard_index(encoded, slots, math.prod(places))])


def _compressed(chunks: np.ndarray, form: ArrayFormat) -> list[Any]:
    codecs = codecs_for(form.compressors, form.typesize)
    encoded: list[Any]
    if chunks.dtype.hasobject:
        text = form.dtype == elements.TEXT
        encoded = list(map((numcodecs.VLenUTF8 if text else numcodecs.VLenBytes)().encode, chunks))
    else:
        rows = chunks.view(np.uint8)
        encoded = encode_rows(codecs.pop(0), rows) if codecs else list(rows)
    for codec in codecs:
        encoded = list(map(codec.encode, encoded))
    return encoded


def _one_chunk_a_row(
    values: np.ndarray, chunks: Shape, counts: Shape, fill: np.ndarray | None
) -> np.ndarray:
    """Pad values to whole chunks and rearrange them. Chunks of whole rows need no copy."""
    padded_shape = tuple(count * chunk for count, chunk in zip(counts, chunks, strict=True))
    if padded_shape != values.shape:
        padded = np.zeros(padded_shape, values.dtype)
        if fill is not None:
            padded[...] = fill
        elif values.dtype.hasobject:
            padded[...] = type(values.flat[0])()
        padded[whole(values.shape)] = values
        values = padded
    axes = 2 * len(chunks)
    split = values.reshape([size for pair in zip(counts, chunks, strict=True) for size in pair])
    by_chunk = split.transpose([*range(0, axes, 2), *range(1, axes, 2)])
    return np.ascontiguousarray(by_chunk).reshape(math.prod(counts), -1)


def _not_all_fill(chunks: np.ndarray, fill: np.ndarray) -> Ints:
    """Return the numbers of the chunks that differ from the fill value in any bit."""
    if chunks.dtype.hasobject:
        return np.flatnonzero((chunks != fill).any(axis=1))
    words, pattern = elements.as_words(chunks), elements.as_words(fill)
    # Most chunks give themselves away by their first item.
    differs = (words[:, 0] != pattern).any(axis=1)
    for index in np.flatnonzero(~differs).tolist():
        differs[index] = (words[index] != pattern).any()
    return np.flatnonzero(differs)


def _shard_index(encoded: Sequence[Any], slots: Any, slot_count: int) -> bytes:
    sizes = np.fromiter(map(len, encoded), np.uint64, len(encoded))
    index = np.full((slot_count, 2), _ABSENT, "<u8")
    index[slots, 0] = np.cumsum(sizes) - sizes
    index[slots, 1] = sizes
    content = index.tobytes()
    return content + int(google_crc32c.value(content)).to_bytes(4, "little")

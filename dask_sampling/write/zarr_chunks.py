"""Turns the values of a Zarr array into its stored objects: chunks, or shards of them.

Shards are assembled here, as zarr spends far longer on a small inner chunk than its codec does.
"""

from __future__ import annotations

import copy
import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
from numcodecs import Blosc

from dask_sampling.plan.boxes import part_of, whole, within
from dask_sampling.plan.request import Box, Ints, Shape, grid_shape
from dask_sampling.storage.location import key_in
from dask_sampling.storage.reader import Bytes
from dask_sampling.write.zarr_metadata import TEXT, ArrayFormat

#: Stores objects by their keys.
Write = Callable[[Mapping[str, bytes]], None]

_HELD_BYTES = 8 << 20
_ABSENT = 2**64 - 1
_HEADER_BYTES, _FIRST_BLOCK = 16, 20
_SIZES = struct.Struct("<4i")  # decoded bytes, block size, stored bytes, and the block's start
_UNCOMPRESSED = 0x02
# Blosc itself makes one block of a chunk whose size is in this range.
_ONE_BLOCK = range(128, (32 << 10) + 1)
_CALL_BYTES = 4 << 20


def write_objects(
    write: Write, path: str, form: ArrayFormat, box: Box, values: np.ndarray, cells: Iterable[Shape]
) -> dict[str, int]:
    """Write some of the objects that lie in a box, given its values. Return their sizes by key."""
    sizes: dict[str, int] = {}
    held: dict[str, bytes] = {}
    held_bytes = 0
    for cell in cells:
        content = encode_object(part_of(values, within(form.chunking.box_of(cell), box)), form)
        if content is not None:
            key = key_in(path, form.key(cell))
            held[key], sizes[key] = content, len(content)
            held_bytes += len(content)
        # Small objects are written together, which hides the latency of an object store.
        if held_bytes > _HELD_BYTES:
            write(held)
            held, held_bytes = {}, 0
    write(held)
    return sizes


def encode_object(values: np.ndarray, form: ArrayFormat) -> bytes | None:
    """Return the object's bytes, or ``None`` if it holds only the fill value.

    At the array's edges, ``values`` is smaller than the object.
    """
    chunking = form.chunking
    counts = grid_shape(values.shape, chunking.chunks)
    chunks = _one_chunk_a_row(values, chunking.chunks, counts, form.fill)
    kept = np.arange(len(chunks)) if form.fill is None else _not_all_fill(chunks, form.fill)
    if not len(kept):
        return None
    encoded = _compressed(chunks if len(kept) == len(chunks) else chunks[kept], form)
    if chunking.shards is None:
        return bytes(encoded[0])
    places = grid_shape(chunking.shards, chunking.chunks)
    slots = np.ravel_multi_index(np.unravel_index(kept, counts), places)
    return b"".join([*encoded, _shard_index(encoded, slots, math.prod(places))])


def _compressed(chunks: np.ndarray, form: ArrayFormat) -> list[Any]:
    codecs = form.codecs()
    encoded: list[Any]
    if chunks.dtype.hasobject:
        text = form.dtype == TEXT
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
    words, pattern = as_words(chunks), as_words(fill)
    # Most chunks already differ in their first item, which spares comparing the rest.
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


def as_words(values: np.ndarray) -> np.ndarray:
    """View each item's bytes as unsigned integers, along a new last axis."""
    width = next(size for size in (8, 4, 2, 1) if values.dtype.itemsize % size == 0)
    return values[..., None].view(f"u{width}")


def encode_rows(codec: Any, rows: Bytes) -> list[Any]:
    """Return ``codec.encode(row)`` for each row.

    Small rows are compressed in one call to Blosc, which saves 10-25% of a two-thread conversion.

    Blosc compresses blocks independently. So with one row in each block, a block only needs its own
    header to equal the bytes that a call for that row alone would give.
    """
    nbytes = rows.shape[1]
    # With other compressors, Blosc overrides the block size that it is given.
    suits = isinstance(codec, Blosc) and codec.cname == "zstd" and not codec.blocksize
    if not suits or nbytes not in _ONE_BLOCK:
        return list(map(codec.encode, rows))
    step = _CALL_BYTES // nbytes
    return [
        chunk
        for start in range(0, len(rows), step)
        for chunk in _encode_together(codec, rows[start : start + step])
    ]


def _encode_together(codec: Blosc, rows: Bytes) -> list[bytes]:
    nbytes, together = rows.shape[1], copy.copy(codec)
    together.blocksize = nbytes
    joint = together.encode(rows)
    if joint[2] & _UNCOMPRESSED or int.from_bytes(joint[8:12], "little") != nbytes:
        return list(map(codec.encode, rows))
    starts = np.frombuffer(joint, "<i4", len(rows), _HEADER_BYTES)
    # Blocks written by several threads are out of order: each ends at the next larger start.
    bounds = np.append(np.sort(starts), len(joint))
    stops = bounds[bounds.searchsorted(starts, side="right")]
    chunks = []
    for index, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
        stored = _FIRST_BLOCK + stop - start
        if stored > _HEADER_BYTES + nbytes:
            # Alone, a chunk that does not shrink is stored in another form.
            chunks.append(codec.encode(rows[index]))
        else:
            sizes = _SIZES.pack(nbytes, nbytes, stored, _FIRST_BLOCK)
            chunks.append(joint[:4] + sizes + joint[start:stop])
    return chunks

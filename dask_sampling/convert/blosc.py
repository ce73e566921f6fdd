"""Compresses many small chunks in one call to Blosc, which spares threads the fight for the GIL.

Blosc compresses blocks independently. So with one chunk to a block, each block only needs a header
of its own to be the very bytes that a call for that chunk alone would give.
"""

from __future__ import annotations

import copy
import struct
from typing import Any

import numpy as np
from numcodecs import Blosc

from dask_sampling.storage.reader import Bytes

_HEADER_BYTES, _FIRST_BLOCK = 16, 20
_SIZES = struct.Struct("<4i")  # decoded bytes, block size, stored bytes, and the block's start
_UNCOMPRESSED = 0x02
# Blosc itself makes one block of a chunk whose size is in this range.
_ONE_BLOCK = range(128, (32 << 10) + 1)
_CALL_BYTES = 4 << 20


def encode_rows(codec: Any, rows: Bytes) -> list[Any]:
    """Return ``codec.encode(row)`` for each row."""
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

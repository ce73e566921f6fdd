"""Reads a chunked dataset's layout message, for the two facts that h5py does not expose.

They are where its chunk index starts, and whether edge chunks skip the filters. Anything
unexpected gives ``None``, and h5py then does the reading.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import h5py

from dask_sampling.plan.points import Shape
from dask_sampling.storage.reader import Reader

_LAYOUT, _CONTINUATION = 0x08, 0x10
_CHUNKED = 2
_EDGES_UNFILTERED = 0x01
_UNDEFINED = 2**64 - 1
_MOST_BLOCKS = 64
_FIRST_READ = 1024


@dataclass(frozen=True)
class ChunkLayoutMessage:
    #: Whether the index is a version 1 B-tree, as it is unless a newer ``libver`` was asked for.
    has_btree: bool
    #: The address of that tree's root, or ``None`` before any chunk is written.
    root: int | None = None
    edges_unfiltered: bool = False


def read_layout(reader: Reader, dataset: h5py.Dataset, base: int) -> ChunkLayoutMessage | None:
    """Return the layout message. Addresses count from ``base``, the end of the user block."""
    try:
        # h5o.get_info would measure the whole chunk index on the way.
        low, high = h5py.h5g.get_objinfo(dataset.id).objno
        messages = _messages(lambda at, size: reader.read("", base + at, size), low | high << 32)
        body = next(body for kind, body in messages if kind == _LAYOUT)
        return _parse_layout(body, dataset.chunks)
    except (AttributeError, RuntimeError, StopIteration, IndexError, struct.error):
        return None


def _parse_layout(body: bytes, chunks: Shape) -> ChunkLayoutMessage | None:
    version = body[0]
    if version in (4, 5) and body[1] == _CHUNKED:
        return ChunkLayoutMessage(False, edges_unfiltered=bool(body[2] & _EDGES_UNFILTERED))
    if version > 3 or body[1 if version == 3 else 2] != _CHUNKED:
        return None
    root, *stored_chunks = struct.unpack_from(f"<Q{len(chunks)}I", body, 3 if version == 3 else 8)
    if tuple(stored_chunks) != chunks:
        return None
    return ChunkLayoutMessage(True, None if root == _UNDEFINED else root)


def _messages(read: Callable[[int, int], bytes], address: int) -> Iterator[tuple[int, bytes]]:
    """Yield the type and body of each message of the object header at an address."""
    head = read(address, _FIRST_READ)
    if head.startswith(b"OHDR\x02"):
        flags = head[5]
        at = 6 + (16 if flags & 0x20 else 0) + (4 if flags & 0x10 else 0)
        start = at + (1 << (flags & 3))
        size = int.from_bytes(head[at:start], "little")
        # A continued block opens with a signature and ends with a checksum.
        prefix, margin = struct.Struct("<BHxxx" if flags & 0x04 else "<BHx"), 4
    elif head[0] == 1:
        start, size = 16, int.from_bytes(head[8:12], "little")
        prefix, margin = struct.Struct("<HH4x"), 0
    else:
        return
    blocks = [(address + start, size)]
    for _ in range(_MOST_BLOCKS):
        at, size = blocks.pop(0)
        inside = address <= at and at + size <= address + len(head)
        block = head[at - address : at - address + size] if inside else read(at, size)
        position = 0
        while position + prefix.size <= len(block):
            kind, length = prefix.unpack_from(block, position)
            body = block[position + prefix.size : position + prefix.size + length]
            position += prefix.size + length
            if kind == _CONTINUATION:
                at, size = struct.unpack_from("<QQ", body)
                blocks.append((at + margin, size - 2 * margin))
            yield kind, body

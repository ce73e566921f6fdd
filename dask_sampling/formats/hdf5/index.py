"""Finds where chunks are stored, in time that depends on how many are wanted.

h5py does not expose where a chunk index starts, nor whether edge chunks skip the filters, so the
dataset's layout message is parsed here. On anything unexpected, h5py does the reading.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import h5py
import numpy as np

from dask_sampling.codecs.decoders import NotOnAllowList
from dask_sampling.errors import StorageError
from dask_sampling.plan.request import Ints, Shape, grid_shape
from dask_sampling.storage.extents import Extents, gather
from dask_sampling.storage.reader import Reader

#: One chunk's place in the file. ``size`` is 0 for a chunk that was never written, and bit ``i``
#: of ``skipped`` is set where filter ``i`` was not applied.
PLACE = np.dtype([("start", np.int64), ("size", np.int64), ("skipped", np.int64)])

_NODE_HEAD = np.dtype([("magic", "S5"), ("level", "u1"), ("used", "<u2"), ("siblings", "V16")])
_NODE_ENTRIES = 64
_LAYOUT, _CONTINUATION = 0x08, 0x10
_CHUNKED = 2
_EDGES_UNFILTERED = 0x01
_UNDEFINED = 2**64 - 1
_MOST_BLOCKS = 64
_FIRST_READ = 1024


@dataclass(frozen=True)
class BTree:
    """A version 1 B-tree, searched for all the chunks together, one level at a time."""

    root: int | None
    base: int
    chunks: Shape

    def find(self, reader: Reader, cells: Ints) -> np.ndarray:
        places = np.zeros(len(cells), PLACE)
        if self.root is None:
            return places
        wanted = _sortable(cells * self.chunks)
        nodes, above, passed = np.array([self.root]), 256, []
        while len(nodes):
            level, entries = self._read_nodes(reader, nodes)
            keys = _sortable(entries["offset"][:, :-1])
            is_ordered = (keys[1:] > keys[:-1]).all()
            # A chunk's last offset is that of a byte within an item, and so always 0.
            if level == 0 and (not is_ordered or entries["offset"][:, -1].any()):
                raise _corrupt(reader)
            if level >= above or not len(keys) or not is_ordered:
                raise NotOnAllowList
            passed.append(entries)
            slot = keys.searchsorted(wanted, side="right") - 1
            if level == 0:
                found = keys[slot] == wanted
                leaves = entries[slot[found]]
                places["start"][found] = leaves["child"] + self.base
                places["size"][found] = leaves["size"]
                places["skipped"][found] = leaves["skipped"]
                break
            nodes, above = entries["child"][np.unique(slot[slot >= 0])], level
        # Keys have no checksum, and a damaged one would pass for a chunk that was never written.
        if not places["size"].all() and not self._are_sound(passed, above_leaves=level > 0):
            raise _corrupt(reader)
        return places

    def _are_sound(self, levels: list[np.ndarray], *, above_leaves: bool) -> bool:
        """Tell whether all keys are multiples of the chunk shape, and no listed chunk is empty."""
        if any((entries["offset"][:, :-1] % self.chunks).any() for entries in levels):
            return False
        return above_leaves or bool(levels[-1]["size"].all())

    def _read_nodes(self, reader: Reader, nodes: Ints) -> tuple[int, np.ndarray]:
        """Return the level of these nodes, and their entries end to end."""
        entry = np.dtype(
            [
                ("size", "<u4"),
                ("skipped", "<u4"),
                ("offset", "<i8", len(self.chunks) + 1),
                ("child", "<i8"),
            ]
        )
        size = _NODE_HEAD.itemsize + _NODE_ENTRIES * entry.itemsize
        starts = nodes + self.base
        if starts.min() < 0 or starts.max() + size > reader.pinned[""].size:
            raise NotOnAllowList
        fetched = Extents.within(reader, "", starts, size).fetch()
        stored = gather(fetched.buffer, fetched.position, size)
        heads = stored[:, : _NODE_HEAD.itemsize].view(_NODE_HEAD).ravel()
        level = int(heads["level"][0])
        regular = (heads["magic"] == b"TREE\x01") & (heads["level"] == level)
        if not (regular & (heads["used"] <= _NODE_ENTRIES)).all():
            raise NotOnAllowList
        # Selecting opaque items is many times faster than selecting structs.
        entries = stored[:, _NODE_HEAD.itemsize :].view(f"V{entry.itemsize}")
        return level, entries[np.arange(_NODE_ENTRIES) < heads["used"][:, None]].view(entry)


def _corrupt(reader: Reader) -> StorageError:
    return StorageError(
        f"{reader.location.name()} has a corrupt index of chunks. Copy or write it again."
    )


def _sortable(offsets: np.ndarray) -> np.ndarray:
    """Turn rows of offsets into byte strings that sort as the rows do."""
    return np.ascontiguousarray(offsets, ">i8").view(f"S{8 * offsets.shape[1]}").ravel()


@dataclass(frozen=True)
class ChunkTable:
    """The chunks' places in the file, sorted by chunk number. Unlisted ones were never written."""

    grid: Shape
    numbers: Ints
    places: np.ndarray

    @classmethod
    def of_dataset(cls, dataset: h5py.Dataset) -> ChunkTable:
        """List every chunk in one pass."""
        found: list[h5py.h5d.StoreInfo] = []
        try:
            dataset.id.chunk_iter(found.append)
        except (AttributeError, OSError, RuntimeError) as error:
            raise NotOnAllowList from error
        grid = grid_shape(dataset.shape, dataset.chunks)
        offsets = np.array([info.chunk_offset for info in found], np.int64).reshape(-1, len(grid))
        places = np.array(
            [(info.byte_offset, info.size, info.filter_mask) for info in found], PLACE
        )
        inside = (offsets < dataset.shape).all(axis=1)
        return cls.of_cells(grid, offsets[inside] // dataset.chunks, places[inside])

    @classmethod
    def of_cells(cls, grid: Shape, cells: Ints, places: np.ndarray) -> ChunkTable:
        numbers = np.ravel_multi_index(tuple(cells.T), grid)
        order = np.argsort(numbers)
        return cls(grid, numbers[order], places[order])

    def find(self, reader: Reader, cells: Ints) -> np.ndarray:
        places = np.zeros(len(cells), PLACE)
        if len(self.numbers):
            wanted = np.ravel_multi_index(tuple(cells.T), self.grid)
            slot = self.numbers.searchsorted(wanted, side="right") - 1
            found = self.numbers[slot] == wanted
            places[found] = self.places[slot[found]]
        return places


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

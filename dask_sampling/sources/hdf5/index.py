"""Finds where chunks are stored, at a cost that follows the chunks wanted."""

from __future__ import annotations

from dataclasses import dataclass

import h5py
import numpy as np

from dask_sampling.plan.points import Ints, Shape, grid_shape
from dask_sampling.storage.codecs.base import NotOnAllowList
from dask_sampling.storage.extents import Extents, gather
from dask_sampling.storage.reader import Reader

#: One chunk's place in the file. ``size`` is 0 for a chunk that was never written, and bit ``i``
#: of ``skipped`` is set where filter ``i`` was not applied.
PLACE = np.dtype([("start", np.int64), ("size", np.int64), ("skipped", np.int64)])

_NODE_HEAD = np.dtype([("magic", "S5"), ("level", "u1"), ("used", "<u2"), ("siblings", "V16")])
_NODE_ENTRIES = 64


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
        nodes, above = np.array([self.root]), 256
        while len(nodes):
            level, entries = self._read_nodes(reader, nodes)
            keys = _sortable(entries["offset"][:, :-1])
            if level >= above or not len(keys) or (keys[1:] <= keys[:-1]).any():
                raise NotOnAllowList
            slot = keys.searchsorted(wanted, side="right") - 1
            if level == 0:
                found = keys[slot] == wanted
                leaves = entries[slot[found]]
                places["start"][found] = leaves["child"] + self.base
                places["size"][found] = leaves["size"]
                places["skipped"][found] = leaves["skipped"]
                break
            nodes, above = entries["child"][np.unique(slot[slot >= 0])], level
        return places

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


def _sortable(offsets: np.ndarray) -> np.ndarray:
    """Turn rows of offsets into byte strings that sort as the rows do."""
    return np.ascontiguousarray(offsets, ">i8").view(f"S{8 * offsets.shape[1]}").ravel()


@dataclass(frozen=True)
class ChunkTable:
    """Places by chunk number, in ascending order. A chunk that is not listed was never written."""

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

"""Caches the rows that batches repeat most often, so that they are read only once."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.batches.tables import TableRows
from dask_sampling.choose.draw import Rows
from dask_sampling.plan.answers import Block, inverted, is_sparse, join
from dask_sampling.plan.request import Ints

#: The same rows of each array of a mapping, by name.
NamedBlocks = dict[Any, Block]

# The index holds two int64 for each cached row: its position in the data, and in the cache.
_INDEX_BYTES = 16
# A part that is smaller than the budget divided by this is merged with the next.
_MOST_PARTS = 16


@dataclass(frozen=True)
class HeldRows:
    """Rows in memory, numbered consecutively. They stay in parts, as joining would copy them."""

    parts: tuple[NamedBlocks, ...] = ()
    edges: tuple[int, ...] = (0,)

    def __len__(self) -> int:
        return self.edges[-1]

    def plus(self, blocks: NamedBlocks, count: int) -> HeldRows:
        return HeldRows((*self.parts, blocks), (*self.edges, len(self) + count)) if count else self

    def gather(self, places: Ints) -> tuple[NamedBlocks, Ints]:
        """Return blocks that hold these rows, and where each is in them."""
        part = np.searchsorted(self.edges, places, side="right") - 1
        used = np.flatnonzero(np.bincount(part)).tolist()
        if len(used) == 1:
            return self.parts[used[0]], places - self.edges[used[0]]
        picked = [_picked(self.parts[at], places[part == at] - self.edges[at]) for at in used]
        return _joined(picked), inverted(np.argsort(part, kind="stable"))


class RowCache:
    """Holds the most often repeated clusters that fit whole into about ``budget`` bytes.

    ``laps`` is how often each cluster's rows are used. Rows enter when read, and never leave.
    """

    def __init__(self, sizes: NDArray[np.int64], laps: NDArray[np.float64], budget: int) -> None:
        order = np.argsort(-laps, kind="stable")
        # A cluster is cached if this many rows fit: its own, and those of all more repeated ones.
        self._needed = np.empty(len(sizes))
        self._needed[order] = np.cumsum(sizes[order])
        self._needed[laps <= 1] = np.inf
        self._budget = self._free = budget
        self._rows, self._places = np.empty(0, np.int64), np.empty(0, np.int64)
        self.held = HeldRows()

    def find(self, rows: Ints) -> Ints:
        """Return each row's place in ``held``, or -1."""
        if not len(self._rows):
            return np.full(len(rows), -1)
        at = self._rows.searchsorted(rows).clip(max=len(self._rows) - 1)
        return np.where(self._rows[at] == rows, self._places[at], -1)

    def offer(self, rows: Rows, read: NamedBlocks) -> None:
        """Cache those of the newly read rows whose clusters fit."""
        size, needed = row_bytes(read) + _INDEX_BYTES, self._needed[rows.cluster]
        new = np.flatnonzero(needed <= self._budget // size)
        new = new[np.argsort(needed[new], kind="stable")][: max(self._free, 0) // size]
        # A loop that changed a cached list or array in place would change all later batches.
        if not len(new) or any(map(_may_hold_mutable_objects, read.values())):
            return
        blocks, held = _picked(read, new), self.held
        self._free -= len(new) * (row_bytes(blocks) + _INDEX_BYTES)
        places = np.append(self._places, np.arange(len(new)) + len(held))
        positions = np.append(self._rows, rows.rows[new])
        order = np.argsort(positions)
        self._rows, self._places = positions[order], places[order]
        if held.parts and (len(held) - held.edges[-2]) * size * _MOST_PARTS < self._budget:
            blocks = _joined([held.parts[-1], blocks])
            held = HeldRows(held.parts[:-1], held.edges[:-1])
        self.held = held.plus(blocks, len(places) - len(held))


def _picked(blocks: NamedBlocks, places: Ints) -> NamedBlocks:
    return {name: block[places] for name, block in blocks.items()}


def _joined(parts: list[NamedBlocks]) -> NamedBlocks:
    joined: NamedBlocks = {
        name: (TableRows.joined if isinstance(first, TableRows) else join)([p[name] for p in parts])
        for name, first in parts[0].items()
    }
    return {
        name: block.asformat(parts[0][name].format) if is_sparse(block) else block
        for name, block in joined.items()
    }


def _may_hold_mutable_objects(block: Block) -> bool:
    if isinstance(block, TableRows):
        return block.holds_objects
    if block.dtype.names:
        return any(_may_hold_mutable_objects(block[name]) for name in block.dtype.names)
    return block.dtype == object and not set(map(type, block.flat)) <= {str, bytes}


def row_bytes(blocks: NamedBlocks) -> int:
    """Return the mean size of a row. For sparse rows and objects it is known only once read."""
    return max(sum(map(_row_bytes, blocks.values())), 1)


def _row_bytes(block: Block) -> int:
    if isinstance(block, TableRows):
        return block.row_bytes
    if hasattr(block, "indptr"):
        size = block.data.nbytes + block.indices.nbytes + block.indptr.nbytes
        return int(size // block.shape[0])
    some = block[:: max(len(block) // 16, 1)]
    size = some.nbytes + (sum(map(_object_bytes, some.flat)) if block.dtype == object else 0)
    return int(size // len(some))


def _object_bytes(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    inside = sum(map(_object_bytes, value)) if isinstance(value, list | tuple) else 0
    return inside + int(getattr(value, "nbytes", 0) or sys.getsizeof(value))

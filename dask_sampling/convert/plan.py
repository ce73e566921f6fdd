"""Chooses an array's chunks and shards, and cuts its copy into tiles. It does no I/O.

A stored object is a shard, or a chunk where there are no shards. A tile is the box that a task has
in memory at once. It holds whole objects, so that no two tasks write the same one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dask_sampling.plan.boxes import (
    cells_in,
    clipped_to,
    fitted,
    pieces,
    times,
    whole,
    whole_chunks,
)
from dask_sampling.plan.request import Box, Ints, Shape, concatenated_ranges, grid_shape
from dask_sampling.write.zarr_metadata import Chunking

#: A sampled row costs one inner chunk. Smaller ones compress worse, and save little more time.
INNER_CHUNK_BYTES = 16 << 10
#: The size of a chunk that is not in a shard, and so is a file of its own.
FILE_CHUNK_BYTES = 512 << 10
SHARD_BYTES = 32 << 20
#: A task with less to do than this spends too much of its time on starting.
TASK_BYTES = 16 << 20
_MOST_CHUNKS_IN_SHARD = 1 << 14
_OBJECTS_IN_TASK = 1024
# A tile stops growing along an axis when it decodes no more than this multiple of what it keeps.
_TOLERATED_WASTE = 1.125
# Decoding each chunk more often than this takes longer than copying it twice.
_MOST_DECODES = 4


@dataclass(frozen=True)
class Tile:
    """A box of whole objects, and the grid positions of those that are to be written."""

    box: Box
    #: ``None`` stands for every object in the box.
    cells: tuple[Shape, ...] | None = None

    def objects(self, chunking: Chunking) -> tuple[Shape, ...]:
        return tuple(cells_in(self.box, chunking.unit)) if self.cells is None else self.cells


def row_chunks(shape: Shape, itemsize: int, nbytes: int) -> Shape:
    """Return a chunk of at most ``nbytes``, or of one item: whole rows, or a part of one row.

    The parts are about as long on every axis, so that a pixel or a window costs little too.
    """
    room = max(nbytes // itemsize, 1)
    if math.prod(shape[1:]) <= room:
        return fitted(shape, room)
    chunk = [1] * len(shape)
    shortest_first = sorted(range(1, len(shape)), key=lambda axis: shape[axis])
    for axes_left, axis in zip(range(len(shape) - 1, 0, -1), shortest_first, strict=True):
        parts = -(-shape[axis] // min(round(room ** (1 / axes_left)), room))
        chunk[axis] = -(-shape[axis] // parts)
        room //= chunk[axis]
    return tuple(chunk)


def shards_around(shape: Shape, chunks: Shape, itemsize: int, source_chunks: Shape) -> Shape | None:
    """Return large shards of these chunks, or ``None`` if a shard would hold only one."""
    room = min(SHARD_BYTES // (itemsize * math.prod(chunks)), _MOST_CHUNKS_IN_SHARD)
    available = grid_shape(shape, chunks)
    counts = list(fitted(available, room))
    for axis, (chunk, source) in enumerate(zip(chunks, source_chunks, strict=True)):
        # A shard that ends where a source chunk ends shares none with its neighbour.
        step = math.lcm(chunk, source) // chunk
        if step <= counts[axis] < available[axis]:
            counts[axis] -= counts[axis] % step
    return times(tuple(counts), chunks) if math.prod(counts) > 1 else None


def dividing(chunks: Shape, shards: Shape) -> Shape:
    """Return the largest chunks, no larger than these, that divide the shards."""
    return tuple(
        next(size for size in range(min(chunk, shard), 0, -1) if shard % size == 0)
        for chunk, shard in zip(chunks, shards, strict=True)
    )


def clipped(shape: Shape, chunks: Shape, shards: Shape | None) -> Chunking:
    """Return these chunks and shards, cut down to what the array can fill."""
    chunks_used = clipped_to(shape, chunks)
    if shards is None:
        return Chunking(shape, chunks_used)
    counts = clipped_to(grid_shape(shape, chunks_used), grid_shape(shards, chunks))
    return Chunking(shape, chunks_used, times(counts, chunks_used))


def tile_shape(chunking: Chunking, itemsize: int, source_chunks: Shape, budget: int) -> Shape:
    """Return the shape of a tile: whole objects within ``budget`` bytes, or else one object.

    It grows first towards whole source chunks, as a tile decodes every chunk that it touches.
    """
    unit, available = chunking.unit, grid_shape(chunking.shape, chunking.unit)
    unit_bytes = itemsize * math.prod(unit)
    counts = [1] * len(unit)

    def waste(axis: int, count: int) -> float:
        length, source = count * unit[axis], source_chunks[axis]
        if count >= available[axis]:
            return 1
        return (length + source - math.gcd(length, source)) / length

    def most(axis: int, room: int) -> int:
        others = math.prod(counts) // counts[axis]
        return max(counts[axis], min(available[axis], room // others))

    for axis in sorted(range(len(unit)), key=lambda axis: -waste(axis, 1)):
        if waste(axis, 1) > _TOLERATED_WASTE:
            aligned = math.lcm(unit[axis], source_chunks[axis]) // unit[axis]
            enough = math.ceil(source_chunks[axis] / unit[axis] / (_TOLERATED_WASTE - 1))
            counts[axis] = min(aligned, enough, most(axis, budget // unit_bytes))
    room = min(min(TASK_BYTES, budget) // unit_bytes, _OBJECTS_IN_TASK)
    for axis in reversed(range(len(unit))):
        count = most(axis, room)
        counts[axis] = count if count == available[axis] else count - count % counts[axis]
    return times(tuple(counts), unit)


def staging(
    shape: Shape, tile: Shape, source_chunks: Shape, room: int
) -> tuple[Shape, Shape] | None:
    """Plan a first copy for chunks that lie across the tiles, as columns lie across rows.

    Each tile would decode them all, in quadratic time. So boxes of whole source chunks, of about
    ``room`` items, are first cut into pieces that fit the tiles too. Return the box and the piece.
    """
    decodes = math.prod(
        -(-min(c, n) // t) for c, n, t in zip(source_chunks, shape, tile, strict=True)
    )
    if decodes <= _MOST_DECODES:
        return None
    box = whole_chunks(shape, source_chunks, room)
    return box, tuple(map(min, box, tile))


def tiles(chunking: Chunking, tile: Shape, objects: Ints | None = None) -> list[Tile]:
    """Return the tiles that hold the objects at these grid positions, or by default all tiles."""
    if objects is None:
        return [Tile(box) for box in pieces(whole(chunking.shape), tile)]
    by_tile: dict[Shape, list[Shape]] = {}
    owners = objects // grid_shape(tile, chunking.unit)
    for owner, cell in zip(owners.tolist(), objects.tolist(), strict=True):
        by_tile.setdefault(tuple(owner), []).append(tuple(cell))
    return [Tile(_bounding_box(chunking, cells), tuple(cells)) for cells in by_tile.values()]


def objects_touched(chunking: Chunking, source_chunks: Shape, cells: Ints) -> Ints:
    """Return the grid positions of the objects that overlap the source's chunks at ``cells``."""
    for axis, (source, unit) in enumerate(zip(source_chunks, chunking.unit, strict=True)):
        first = cells[:, axis] * source // unit
        last = (np.minimum((cells[:, axis] + 1) * source, chunking.shape[axis]) - 1) // unit
        cells = np.repeat(cells, last - first + 1, axis=0)
        cells[:, axis] = concatenated_ranges(first, last - first + 1)
        cells = np.unique(cells, axis=0)
    return cells


def _bounding_box(chunking: Chunking, cells: list[Shape]) -> Box:
    low = chunking.box_of(tuple(map(min, zip(*cells, strict=True))))
    high = chunking.box_of(tuple(map(max, zip(*cells, strict=True))))
    return tuple(slice(first.start, last.stop) for first, last in zip(low, high, strict=True))

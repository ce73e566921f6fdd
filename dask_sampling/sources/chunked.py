"""Reads a request from a chunked array, by turning its boxes into runs of decoded bytes.

The format supplies the layout of a chunk, and a function that fetches runs of chunks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_sampling.codecs.decoders import Runs
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.layout import ChunkLayout, Slab
from dask_sampling.plan.request import Box, Ints, Request, Shape, box_shape, run_bounds
from dask_sampling.storage.extents import batches
from dask_sampling.storage.reader import Bytes

#: The memory that one pass may use for runs, their addresses and the headers of their chunks.
PASS_BYTES = 8 << 20
ADDRESS_BYTES = 64
_CHUNK_HEAD_BYTES = 4096

#: Fetches runs of chunks. Its first argument has one row of grid coordinates for each chunk.
ReadRuns = Callable[[Ints, Runs], Bytes]


def read_chunked(
    request: Request, grid: Grid, layout: ChunkLayout, dtype: np.dtype, read_runs: ReadRuns
) -> np.ndarray:
    """Answer a request on a regular grid whose chunks decode to items of ``dtype``."""
    rows = request.size[0]
    if not request.axes and layout.nbytes > PASS_BYTES and 1 < 2 * rows < grid.chunks[0]:
        # A few rows of huge chunks are cheaper one by one.
        by_row = request.along(0, request.starts[0] + np.arange(rows), 1)
        return read_chunked(by_row, grid, layout, dtype, read_runs).swapaxes(0, 1)
    slab, offsets = layout.slab(request), layout.offsets(request)
    tiles = _ChunksOfBox.covering(request, grid, slab)
    is_cropped = tiles.padded != request.size
    out = np.empty((len(request), *tiles.padded), dtype) if is_cropped else request.empty(dtype)
    # Where the runs of a box are its bytes in order, they are decoded straight into the answer.
    is_as_stored = tiles.count == 1 and slab.is_in_c_order and slab.nbytes == out[0].nbytes
    for span, bounds, numbers in _passes(run_bounds(grid.groups(request)), layout, slab, tiles):
        places = np.unravel_index(np.arange(numbers.start, numbers.stop), tiles.counts)
        cells = np.empty((len(numbers), len(bounds) - 1, len(grid.shape)), np.int64)
        for axis, (first, place) in enumerate(zip(tiles.first, places, strict=True)):
            if axis in request.axes:
                cells[:, :, axis] = request.starts[axis][bounds[:-1]] // grid.chunks[axis]
            else:
                cells[:, :, axis] = (first + place)[:, None]
        runs = _runs(slab, offsets[span], np.diff(bounds), len(numbers))
        if is_as_stored:
            room = out[span].reshape(-1).view(np.uint8).reshape(-1, runs.length)
            runs = replace(runs, room=room)
        stored = read_runs(cells.reshape(-1, len(grid.shape)), runs)
        if stored is not runs.room:
            slabs = slab.arrange(stored, dtype)[(slice(None), *tiles.used)]
            index: Any = (*places, span) if tiles.count > 1 else (*[0] * len(places), None, span)
            tiles.by_tile(out)[index] = slabs.reshape(len(numbers), -1, *slabs.shape[1:])
    return out[(slice(None), *tiles.crop)] if is_cropped else out


def _passes(
    bounds: Ints, layout: ChunkLayout, slab: Slab, tiles: _ChunksOfBox
) -> Iterator[tuple[slice, Ints, range]]:
    """Split the work into passes of bounded memory.

    Each pass is a slice of the boxes, the bounds of its groups of boxes that share chunks, and a
    range of tile numbers.
    """
    weight = slab.nbytes + ADDRESS_BYTES * len(slab.pattern)
    per_tile = np.diff(bounds) * weight + min(layout.nbytes, _CHUNK_HEAD_BYTES)
    for groups in batches(per_tile * tiles.count, PASS_BYTES):
        own = bounds[groups.start : groups.stop + 1]
        step = max(1, 2 * PASS_BYTES // int(per_tile[groups].sum()))
        for start in range(0, tiles.count, step):
            yield slice(own[0], own[-1]), own, range(start, min(start + step, tiles.count))


def _runs(slab: Slab, offsets: Ints, group_sizes: Ints, tile_count: int) -> Runs:
    """Return the runs of every box in every tile, tile by tile."""
    owner = np.repeat(
        np.arange(tile_count * len(group_sizes)),
        np.tile(group_sizes * len(slab.pattern), tile_count),
    )
    offset = np.tile((offsets[:, None] + slab.pattern).ravel(), tile_count)
    return Runs(owner, offset, slab.run_length)


@dataclass(frozen=True)
class _ChunksOfBox:
    """The chunks that one box covers, which are called its tiles here.

    On an axis where each box has its own position, a box lies within a single chunk.
    """

    first: Shape
    counts: Shape
    #: The part of each slab that is kept.
    used: Box
    #: The box, within the tiles laid side by side.
    crop: Box

    @classmethod
    def covering(cls, request: Request, grid: Grid, slab: Slab) -> _ChunksOfBox:
        spanned, used, crop = grid.spanned(request), [], []
        for axis, (size, chunk) in enumerate(zip(request.size, grid.chunks, strict=True)):
            start = 0 if axis in request.axes else request.starts[axis] % chunk - slab.origin[axis]
            # An axis with one tile is cropped at once, as its chunk may dwarf the box.
            is_single, wanted = len(spanned[axis]) == 1, slice(start, start + size)
            used.append(wanted if is_single else slice(0, chunk))
            crop.append(slice(None) if is_single else wanted)
        first = tuple(cells.start for cells in spanned)
        return cls(first, tuple(map(len, spanned)), tuple(used), tuple(crop))

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @property
    def size(self) -> Shape:
        return box_shape(self.used)

    @property
    def padded(self) -> Shape:
        return tuple(count * size for count, size in zip(self.counts, self.size, strict=True))

    def by_tile(self, out: np.ndarray) -> np.ndarray:
        """View ``(boxes, *padded)`` as ``(*counts, boxes, *size)``."""
        pairs = [length for pair in zip(self.counts, self.size, strict=True) for length in pair]
        ndim = len(pairs) + 1
        return out.reshape(len(out), *pairs).transpose(*range(1, ndim, 2), *range(0, ndim, 2))

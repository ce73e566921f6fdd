"""How an array is cut into storage chunks, and how the boxes of a request fall on them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dask_sampling.plan.answers import Pieces
from dask_sampling.plan.request import (
    Ints,
    Request,
    Shape,
    concatenated_ranges,
    grid_shape,
    run_bounds,
)


@dataclass(frozen=True, eq=False)
class Grid:
    """An array of ``shape`` in ``chunks``. Boxes that touch the same chunks form a group."""

    shape: Shape
    chunks: Shape
    #: The shape of the blocks within a chunk, if it has any. Boxes are cut at their borders.
    blocks: Shape | None = None
    #: Whether values are stored as they are, so that a part of a chunk costs only its own bytes.
    uncompressed: bool = False
    #: Whether there are no chunks at all. Each row then counts as one, and no box is ever cut.
    contiguous: bool = False
    #: For chunks of unequal lengths: where each begins on axis 0, followed by that axis's length.
    edges: Ints | None = None
    #: Whether the array is not stored in chunks, so that ``chunks`` only sets the size of a library
    #: call.
    nominal: bool = False

    @classmethod
    def unchunked(cls, shape: Shape) -> Grid:
        row = (1, *(max(length, 1) for length in shape[1:]))[: len(shape)]
        return cls(shape, row, uncompressed=True, contiguous=True)

    @property
    def counts(self) -> Shape:
        """The number of chunks along each axis."""
        counts = grid_shape(self.shape, self.chunks)
        return counts if self.edges is None else (len(self.edges) - 1, *counts[1:])

    def cell(self, axis: int, positions: Ints) -> Ints:
        """Return the chunk along an axis that holds each position."""
        if axis or self.edges is None:
            return positions // self.chunks[axis]
        return self.edges.searchsorted(positions, side="right") - 1

    def groups(self, request: Request) -> Ints:
        """Number the boxes, so that two share a number exactly if they start in the same chunk."""
        cells = list(map(self.cell, request.axes, request.positions))
        if len(cells) < 2:
            return cells[0] if cells else np.zeros(1, np.int64)
        counts = [max(self.counts[axis], 1) for axis in request.axes]
        if math.prod(counts) < 2**63:
            return np.asarray(np.ravel_multi_index(cells, counts), np.int64)
        return np.unique(np.column_stack(cells), axis=0, return_inverse=True)[1].ravel()

    def sort(self, request: Request) -> tuple[Request, Ints | None]:
        """Return the distinct boxes in reading order, and where each given box is among them."""
        return request.distinct(self.groups(request) if len(request.axes) > 1 else None)

    def spanned(self, request: Request) -> list[range]:
        """Return the chunks that all boxes cover on each axis: ``range(1)`` if it is sampled."""
        return [
            range(1)
            if axis in request.axes
            else range(self.cell(axis, start), self.cell(axis, start + size - 1) + 1 if size else 0)
            for axis, (start, size) in enumerate(zip(request.starts, request.size, strict=True))
        ]

    def chunks_per_group(self, request: Request) -> int:
        return math.prod(map(len, self.spanned(request)))

    def touched(self, request: Request) -> Ints:
        """Return the grid coordinates of the chunks that sorted boxes touch, one row for each."""
        leaders, spanned = request[run_bounds(self.groups(request))[:-1]], self.spanned(request)
        cells = np.empty((len(leaders), *map(len, spanned), len(spanned)), np.int64)
        for axis, own in enumerate(np.ix_(range(len(leaders)), *spanned)[1:]):
            if axis in request.axes:
                own = self.cell(axis, leaders.starts[axis]).reshape(-1, *[1] * len(spanned))
            cells[..., axis] = own
        return cells.reshape(-1, len(spanned))

    def count_touched(self, request: Request) -> int:
        """Return how many chunks sorted boxes touch."""
        if self.contiguous and 0 in request.axes:
            rows = request.size[0]
            return rows + int(np.minimum(np.diff(request.starts[0]), rows).sum())
        return (len(run_bounds(self.groups(request))) - 1) * self.chunks_per_group(request)

    def cut(self, request: Request) -> list[Pieces] | None:
        """Cut boxes at the borders of blocks or chunks. Return ``None`` if no box crosses one."""
        long_axes = [axis for axis in request.axes if request.size[axis] > 1]
        if self.contiguous or not long_axes:
            return None
        crosses = np.logical_or.reduce([self._blocks(request, axis)[1] > 1 for axis in long_axes])
        if not crosses.any():
            return None
        pieces, kept = Pieces.whole(request), []
        if self.uncompressed and long_axes[0] < len(self.shape) - 1:
            # Row by row, so that no byte outside a box is read.
            kept, pieces, axis = [pieces[~crosses]], pieces[crosses], long_axes.pop(0)
            starts, length = pieces.request.starts[axis], request.size[axis]
            rows = np.add.outer(starts, np.arange(length)).ravel()
            pieces = pieces[np.arange(len(rows)) // length].between(axis, rows, rows + 1, 1)
        for axis in long_axes:
            pieces = self._cut_along(pieces, axis)
        # Sorting the pieces into reading order now saves reordering their values after the read.
        order = np.lexsort((*pieces.request.positions[::-1], self.groups(pieces.request)))
        return [some for some in (*kept, pieces[order]) if len(some.box)]

    def _blocks(self, request: Request, axis: int) -> tuple[Ints, Ints]:
        """Return each box's first block along an axis, and how many blocks it covers.

        Blocks are numbered consecutively across all chunks.
        """
        chunk, block = self.chunks[axis], (self.blocks or self.chunks)[axis]
        starts = request.starts[axis]
        cells, within = np.divmod([starts, starts + request.size[axis] - 1], chunk)
        first, last = cells * -(-chunk // block) + within // block
        return first, last - first + 1

    def _cut_along(self, pieces: Pieces, axis: int) -> Pieces:
        chunk, block = self.chunks[axis], (self.blocks or self.chunks)[axis]
        first, counts = self._blocks(pieces.request, axis)
        cells, places = np.divmod(concatenated_ranges(first, counts), -(-chunk // block))
        low = cells * chunk + places * block
        high = np.minimum(np.minimum(low + block, (cells + 1) * chunk), self.shape[axis])
        width = min(pieces.request.size[axis], block)
        return pieces[np.repeat(np.arange(len(counts)), counts)].between(axis, low, high, width)


def even_blocks(length: int, block: int) -> tuple[int, ...]:
    whole, rest = divmod(length, block)
    return (block,) * whole + ((rest,) if rest or not whole else ())

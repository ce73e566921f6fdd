"""The positions to read, and how they fall on a grid of storage chunks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import numpy.typing as npt

Ints = npt.NDArray[np.int64]
Entry = TypeVar("Entry")
Shape = tuple[int, ...]
#: One slice with a start and a stop, and no step, for each axis.
Box = tuple[slice, ...]


@dataclass(frozen=True)
class Points:
    """Positions on some axes, in ascending order of axis; the other axes are taken whole.

    Rows are points on one axis. Reading gives ``(len(points), *other axes)``. A source may rely on
    points that are in range and distinct, and sorted by storage chunk and then by position.
    """

    axes: tuple[int, ...]
    coords: tuple[Ints, ...]

    @classmethod
    def along(cls, axis: int, positions: npt.ArrayLike) -> Points:
        return cls((axis,), (np.asarray(positions, np.int64),))

    def __len__(self) -> int:
        return len(self.coords[0])

    def __getitem__(self, which: slice | np.ndarray) -> Points:
        return Points(self.axes, tuple(positions[which] for positions in self.coords))

    def others(self, per_axis: tuple[Entry, ...]) -> tuple[Entry, ...]:
        """Return the entries of the axes that are taken whole."""
        return tuple(entry for axis, entry in enumerate(per_axis) if axis not in self.axes)

    def pick(self, block: np.ndarray) -> np.ndarray:
        """Return these points of an array in memory."""
        return np.moveaxis(block, self.axes, range(len(self.axes)))[self.coords]


def grid_shape(shape: Shape, chunks: Shape) -> Shape:
    """Return the number of chunks along each axis."""
    return tuple(-(-length // chunk) for length, chunk in zip(shape, chunks, strict=True))


def chunk_groups(points: Points, shape: Shape, chunks: Shape) -> Ints:
    """Number the points so that two get one number exactly when they touch the same chunks."""
    cells = [at // chunks[axis] for axis, at in zip(points.axes, points.coords, strict=True)]
    if len(cells) == 1:
        return cells[0]
    grid = grid_shape(shape, chunks)
    counts = [max(grid[axis], 1) for axis in points.axes]
    if math.prod(counts) < 2**63:
        return np.asarray(np.ravel_multi_index(cells, counts), np.int64)
    return np.unique(np.column_stack(cells), axis=0, return_inverse=True)[1].ravel()


def touched_cells(points: Points, shape: Shape, chunks: Shape) -> Ints:
    """Return the places in the grid of the chunks that sorted points touch, one a row."""
    leaders = points[run_bounds(chunk_groups(points, shape, chunks))[:-1]]
    tiles = points.others(grid_shape(shape, chunks))
    cells = np.empty((len(leaders), math.prod(tiles), len(shape)), np.int64)
    free_axes = list(points.others(tuple(range(len(shape)))))
    cells[:, :, free_axes] = np.indices(tiles).reshape(len(tiles), math.prod(tiles)).T
    for axis, at in zip(points.axes, leaders.coords, strict=True):
        cells[:, :, axis] = (at // chunks[axis])[:, None]
    return cells.reshape(-1, len(shape))


def sort_points(points: Points, groups_of: Callable[[Points], Ints]) -> tuple[Points, Ints | None]:
    """Return the distinct points in reading order, and where each given point is among them.

    The second result is ``None`` when the points were in that order already.
    """
    if not len(points):
        return points, None
    if len(points.axes) == 1:
        (positions,) = points.coords
        if (positions[1:] > positions[:-1]).all():
            return points, None
        order = np.argsort(positions)
    else:
        order = np.lexsort((*points.coords[::-1], groups_of(points)))
    ordered = points[order]
    is_new = np.ones(len(points), bool)
    is_new[1:] = np.logical_or.reduce([at[1:] != at[:-1] for at in ordered.coords])
    inverse = np.empty(len(points), np.int64)
    inverse[order] = np.cumsum(is_new) - 1
    return ordered[is_new], inverse


def run_bounds(values: npt.NDArray[np.integer]) -> Ints:
    """Return where each run of equal values begins, and at last the length."""
    opens = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=opens[1:-1])
    return np.flatnonzero(opens)


def concatenated_ranges(starts: Ints, counts: Ints) -> Ints:
    """Return ``arange(start, start + count)`` for each pair, end to end."""
    ends = np.cumsum(counts)
    positions: Ints = np.repeat(starts - ends + counts, counts)
    positions += np.arange(len(positions))
    return positions


def box_shape(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)

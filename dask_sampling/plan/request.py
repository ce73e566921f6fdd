"""``Request``, which says what to read from a source, and array helpers for the planners."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

Ints = npt.NDArray[np.int64]
Entry = TypeVar("Entry")
Shape = tuple[int, ...]
#: One slice with a start and a stop, and no step, for each axis.
Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Request:
    """The boxes (rectangular regions) to read from an array, all of one ``size``.

    On each axis, ``starts`` has either one start for all boxes, or an array with a position for
    each box. Axes of the second kind are the sampled axes.

    The answer has the shape ``(len(request), *size)``. In an array of ``(1000, 8)``:

    ==================  ===============  ===========
    request             ``starts``       ``size``
    ==================  ===============  ===========
    rows                ``(rows, 0)``    ``(1, 8)``
    a range of columns  ``(rows, 2)``    ``(1, 3)``
    points              ``(rows, at)``   ``(1, 1)``
    windows             ``(rows, 0)``    ``(82, 8)``
    one dask block      ``(500, 0)``     ``(250, 8)``
    ==================  ===============  ===========
    """

    starts: tuple[Any, ...]
    size: Shape
    #: A C-contiguous buffer that a leaf may write the answer into. Derived requests do not inherit
    #: it.
    room: np.ndarray | None = field(default=None, kw_only=True)
    #: The sampled axes, on which each box has its own position.
    axes: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        axes = tuple(axis for axis, at in enumerate(self.starts) if isinstance(at, np.ndarray))
        object.__setattr__(self, "axes", axes)

    @classmethod
    def at(cls, positions: Mapping[int, Ints], shape: Shape) -> Request:
        """Ask for positions on some axes, with the other axes whole."""
        starts = tuple(positions.get(axis, 0) for axis in range(len(shape)))
        return cls(starts, tuple(1 if axis in positions else n for axis, n in enumerate(shape)))

    @classmethod
    def of_box(cls, box: Box) -> Request:
        return cls(tuple(int(part.start) for part in box), box_shape(box))

    @classmethod
    def joined(cls, requests: Sequence[Request]) -> Request:
        """Concatenate requests that differ only in their positions."""
        if len(requests) == 1:
            return requests[0]
        columns = zip(*(request.starts for request in requests), strict=True)
        starts = (np.concatenate(at) if isinstance(at[0], np.ndarray) else at[0] for at in columns)
        return cls(tuple(starts), requests[0].size)

    @property
    def positions(self) -> tuple[Ints, ...]:
        return tuple(self.starts[axis] for axis in self.axes)

    @property
    def shape(self) -> Shape:
        """The shape of the answer."""
        return (len(self), *self.size)

    def __len__(self) -> int:
        return len(self.starts[self.axes[0]]) if self.axes else 1

    def __getitem__(self, which: slice | np.ndarray) -> Request:
        starts = (at[which] if isinstance(at, np.ndarray) else at for at in self.starts)
        return Request(tuple(starts), self.size)

    def empty(self, dtype: np.dtype) -> np.ndarray:
        """Return an array to hold the answer."""
        if self.room is not None and self.room.dtype == dtype:
            return self.room
        return np.empty(self.shape, dtype)

    def along(self, axis: int, start: int | Ints, size: int | None = None) -> Request:
        """Return the request with another start, and perhaps another size, on one axis."""
        sizes = self.size if size is None else replaced(self.size, axis, size)
        return Request(replaced(self.starts, axis, start), sizes)

    def transposed(self, order: Sequence[int]) -> Request:
        """Return the request with its axes permuted into ``order``."""
        return Request(tuple(self.starts[at] for at in order), tuple(self.size[at] for at in order))

    def others(self, per_axis: Sequence[Entry]) -> tuple[Entry, ...]:
        """Return the entries of the axes on which all boxes start at one place."""
        return tuple(entry for axis, entry in enumerate(per_axis) if axis not in self.axes)

    def hull(self) -> Box:
        """Return the smallest box that holds all the boxes."""
        if len(self) == 1:
            lows = highs = [int(at[0] if isinstance(at, np.ndarray) else at) for at in self.starts]
        else:
            lows = [int(at.min()) if isinstance(at, np.ndarray) else at for at in self.starts]
            highs = [int(at.max()) if isinstance(at, np.ndarray) else at for at in self.starts]
        return tuple(map(slice, lows, map(operator.add, highs, self.size)))

    def inside(self, box: Box) -> Request:
        """Return the request in coordinates relative to ``box``."""
        starts = (at - part.start for at, part in zip(self.starts, box, strict=True))
        return Request(tuple(starts), self.size)

    def pick(self, array: Any) -> Any:
        """Answer the request from an array in memory."""
        axes, count = self.axes, len(self.axes)
        region = tuple(
            slice(None) if axis in axes else slice(at, at + size)
            for axis, (at, size) in enumerate(zip(self.starts, self.size, strict=True))
        )
        if not axes:
            return array[(None, *region)]
        first = array[region].transpose((*axes, *self.others(range(len(region)))))
        if all(self.size[axis] == 1 for axis in axes):
            return first[self.positions].reshape(self.shape)
        steps = np.indices([self.size[axis] for axis in axes], sparse=True)
        index = tuple(np.add.outer(at, own) for at, own in zip(self.positions, steps, strict=True))
        return np.moveaxis(first[index], range(1, count + 1), [axis + 1 for axis in axes])

    def distinct(self, groups: Ints | None = None) -> tuple[Request, Ints | None]:
        """Return the distinct boxes by group and position, and where each given box is among them.

        The second result is ``None`` if the boxes were already sorted and distinct.
        """
        keys = self.positions if groups is None else (groups, *self.positions)
        if len(self) < 2 or _ascend(keys):
            return self, None
        order = np.argsort(keys[0]) if len(keys) == 1 else np.lexsort(keys[::-1])
        ordered = self[order]
        is_new = np.ones(len(self), bool)
        is_new[1:] = np.logical_or.reduce([at[1:] != at[:-1] for at in ordered.positions])
        inverse = np.empty(len(self), np.int64)
        inverse[order] = np.cumsum(is_new) - 1
        return ordered[is_new], inverse


def _ascend(keys: Sequence[Ints]) -> bool:
    rises = keys[-1][1:] > keys[-1][:-1]
    for key in keys[-2::-1]:
        rises = (key[1:] > key[:-1]) | ((key[1:] == key[:-1]) & rises)
    return bool(rises.all())


def replaced(entries: tuple[Entry, ...], axis: int, entry: Entry) -> tuple[Entry, ...]:
    return (*entries[:axis], entry, *entries[axis + 1 :])


def box_shape(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def grid_shape(shape: Shape, chunks: Shape) -> Shape:
    """Return the number of chunks along each axis."""
    return tuple(-(-length // chunk) for length, chunk in zip(shape, chunks, strict=True))


def run_bounds(values: npt.NDArray[np.integer]) -> Ints:
    """Return the index at which each run of equal values begins, followed by ``len(values)``."""
    opens = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=opens[1:-1])
    return np.flatnonzero(opens)


def concatenated_ranges(starts: Ints, counts: Ints) -> Ints:
    """Return ``arange(start, start + count)`` for each pair, end to end."""
    ends = np.cumsum(counts)
    positions: Ints = np.repeat(starts - ends + counts, counts)
    positions += np.arange(len(positions))
    return positions


def rows_by_part(rows: Ints, edges: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each part between ``edges`` that holds some of the rows, and which those are."""
    parts = edges.searchsorted(rows, side="right") - 1
    order = np.argsort(parts, kind="stable")
    for which in np.split(order, np.flatnonzero(np.diff(parts[order])) + 1) if len(rows) else ():
        yield int(parts[which[0]]), which

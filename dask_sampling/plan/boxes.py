"""Fitting, cutting and placing the boxes in which arrays are read and written. It does no I/O."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise, product

import numpy as np

from dask_sampling.plan.request import Box, Shape, grid_shape


def whole(shape: Shape) -> Box:
    return tuple(slice(0, length) for length in shape)


def fitted(shape: Shape, room: int) -> Shape:
    """Return a shape of at most ``room`` cells (at least one), filling the last axes first."""
    box = []
    for length in reversed(shape):
        box.append(max(1, min(length, room)))
        room //= box[-1]
    return tuple(reversed(box))


def whole_chunks(shape: Shape, chunks: Shape, room: int) -> Shape:
    """Return a box of whole chunks, cut to the array, of at most ``room`` items or one chunk."""
    chunk = clipped_to(shape, chunks)
    counts = fitted(grid_shape(shape, chunk), room // math.prod(chunk))
    return clipped_to(shape, times(counts, chunk))


def clipped_to(shape: Shape, box: Shape) -> Shape:
    """Cut a box's lengths down to an array's, but never to zero."""
    return tuple(max(1, min(pair)) for pair in zip(box, shape, strict=True))


def times(counts: Shape, sizes: Shape) -> Shape:
    return tuple(count * size for count, size in zip(counts, sizes, strict=True))


def pieces(box: Box, step: Shape) -> Iterator[Box]:
    """Cut a box at every multiple of ``step``. An empty box has no pieces."""
    return product(*map(_cut, box, step))


def _cut(part: slice, step: int) -> list[slice]:
    edges = [part.start, *range((part.start // step + 1) * step, part.stop, step), part.stop]
    return [slice(start, stop) for start, stop in pairwise(edges) if stop > start]


def cells_in(box: Box, step: Shape) -> Iterator[Shape]:
    """Return the places of the cells that a box touches, in a grid of cells of shape ``step``."""
    return product(*_spans(box, step))


def bounded_reads(box: Box, chunks: Shape, room: int) -> Iterator[Box]:
    """Cut a box, between chunks, into parts whose chunks hold at most ``room`` items."""
    spans = _spans(box, chunks)
    counts = fitted(tuple(map(len, spans)), room // math.prod(chunks))
    cuts = [
        [
            slice(max(part.start, first * chunk), min(part.stop, (first + count) * chunk))
            for first in span[::count]
        ]
        for part, span, count, chunk in zip(box, spans, counts, chunks, strict=True)
    ]
    return product(*cuts)


def _spans(box: Box, step: Shape) -> list[range]:
    return [
        range(part.start // size, -(-part.stop // size))
        for part, size in zip(box, step, strict=True)
    ]


def within(box: Box, outer: Box) -> Box:
    """Return a box in coordinates relative to the box ``outer``."""
    return tuple(
        slice(part.start - around.start, part.stop - around.start)
        for part, around in zip(box, outer, strict=True)
    )


def part_of(values: np.ndarray, box: Box) -> np.ndarray:
    """Slice an array. One with no axes stays an array."""
    return values[box] if box else values

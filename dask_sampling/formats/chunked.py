"""Reads points and boxes from raw bytes, given where each chunk is and how it is laid out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from dask_sampling.formats.spans import Spans, Windows
from dask_sampling.plan.layout import ChunkLayout, Slab
from dask_sampling.plan.request import (
    Box,
    Ints,
    Points,
    Shape,
    box_shape,
    chunk_groups,
    grid_shape,
    run_bounds,
)
from dask_sampling.storage.decoders import Runs
from dask_sampling.storage.extents import Extents, batches
from dask_sampling.storage.reader import Bytes, Reader

# The memory that one pass may use for runs, their addresses and the headers of their chunks.
_PASS_BYTES = 8 << 20
_ADDRESS_BYTES = 64
_CHUNK_HEAD_BYTES = 4096


class Access(Protocol):
    """One way to read an array, for the length of one task. Requests are never empty."""

    def points(self, points: Points) -> np.ndarray: ...

    def box(self, box: Box) -> np.ndarray: ...

    def spans(self, spans: Spans) -> np.ndarray: ...


class StoredChunks(Protocol):
    def read(self, cells: Ints, runs: Runs) -> Bytes:
        """Return runs of the chunks whose places in the grid are the rows of ``cells``."""
        ...


@dataclass(frozen=True)
class ChunkedAccess:
    """An array on a regular grid. ``divisible`` chunks cost nothing to visit twice."""

    shape: Shape
    stored_dtype: np.dtype
    layout: ChunkLayout
    stored: StoredChunks
    divisible: bool = False

    def points(self, points: Points) -> np.ndarray:
        whole = tuple(slice(0, length) for length in points.others(self.shape))
        return self._read(points, self.layout.offsets(points), whole)

    def box(self, box: Box) -> np.ndarray:
        rows = box[0]
        if (
            self.layout.nbytes > _PASS_BYTES
            and 2 * (rows.stop - rows.start) < self.layout.chunks[0]
        ):
            # A few rows of huge chunks are cheaper as points.
            points = Points.along(0, np.arange(rows.start, rows.stop))
            return self._read(points, self.layout.offsets(points), box[1:])
        # A box is one point on no axes, whose share of each chunk is all of it.
        values: np.ndarray = self._read(Points((), ()), np.zeros(1, np.int64), box)[0]
        return values

    def spans(self, spans: Spans) -> np.ndarray:
        windows, itemsize = Windows.covering(spans, self.layout.chunks[0]), self.layout.itemsize
        cells, owner = np.unique(windows.cell, return_inverse=True)
        runs = Runs(owner, windows.offset * itemsize, windows.width * itemsize)
        return windows.wanted(self.stored.read(cells[:, None], runs).view(self.stored_dtype))

    def _read(self, points: Points, offsets: Ints, box: Box) -> np.ndarray:
        slab = self.layout.slab(points.axes)
        tiles = _Tiles.covering(box, points.others(self.layout.chunks))
        out = None
        for span, bounds, numbers in self._passes(points, len(offsets), slab, tiles.count):
            places = tiles.places(numbers)
            cells = np.empty((len(numbers), len(bounds) - 1, len(self.shape)), np.int64)
            for axis, at in zip(points.axes, points.coords, strict=True):
                cells[:, :, axis] = at[bounds[:-1]] // self.layout.chunks[axis]
            for axis, first, place in zip(slab.axes, tiles.first, places, strict=True):
                cells[:, :, axis] = (first + place)[:, None]
            runs = _runs(slab, offsets[span], np.diff(bounds), len(numbers))
            stored = self.stored.read(cells.reshape(-1, len(self.shape)), runs)
            slabs = slab.arrange(stored, self.stored_dtype)[(slice(None), *tiles.used)]
            if tiles.count == 1 and len(slabs) == len(offsets):
                # A small view would keep all of a large chunk alive.
                return slabs.copy() if 2 * slabs.nbytes < stored.nbytes else slabs
            if out is None:
                out = np.empty((len(offsets), *tiles.padded), self.stored_dtype)
            index: Any = (*places, span)
            tiles.by_tile(out)[index] = slabs.reshape(len(numbers), -1, *slabs.shape[1:])
        assert out is not None
        return out[(slice(None), *tiles.crop)]

    def _passes(
        self, points: Points, count: int, slab: Slab, tile_count: int
    ) -> Iterator[tuple[slice, Ints, range]]:
        """Yield passes of bounded memory: points, the bounds of their groups, and tiles."""
        weight = slab.nbytes + _ADDRESS_BYTES * len(slab.pattern)
        bounds = np.array([0, 1])
        if points.axes:
            bounds = run_bounds(chunk_groups(points, self.shape, self.layout.chunks))
        if self.divisible and count * weight > _PASS_BYTES and len(bounds) <= count:
            bounds = np.union1d(bounds, np.arange(0, count, max(1, _PASS_BYTES // weight)))
        per_tile = np.diff(bounds) * weight + min(self.layout.nbytes, _CHUNK_HEAD_BYTES)
        for groups in batches(per_tile * tile_count, _PASS_BYTES):
            own = bounds[groups.start : groups.stop + 1]
            step = max(1, 2 * _PASS_BYTES // int(per_tile[groups].sum()))
            for start in range(0, tile_count, step):
                yield slice(own[0], own[-1]), own, range(start, min(start + step, tile_count))


def _runs(slab: Slab, offsets: Ints, group_sizes: Ints, tile_count: int) -> Runs:
    """Return the runs of every point in every tile, tile by tile."""
    owner = np.repeat(
        np.arange(tile_count * len(group_sizes)),
        np.tile(group_sizes * len(slab.pattern), tile_count),
    )
    offset = np.tile((offsets[:, None] + slab.pattern).ravel(), tile_count)
    return Runs(owner, offset, slab.run_length)


@dataclass(frozen=True)
class _Tiles:
    """The chunks that cover a box, on the axes that no point fixes."""

    first: Shape
    counts: Shape
    #: The part of each chunk that is kept.
    used: Box
    #: The box, within the tiles laid side by side.
    crop: Box

    @classmethod
    def covering(cls, box: Box, chunks: Shape) -> _Tiles:
        first = tuple(part.start // chunk for part, chunk in zip(box, chunks, strict=True))
        crop = tuple(
            slice(part.start - tile * chunk, part.stop - tile * chunk)
            for part, tile, chunk in zip(box, first, chunks, strict=True)
        )
        counts = grid_shape(tuple(part.stop for part in crop), chunks)
        # An axis with one tile is cropped at once, as its chunk may dwarf the box.
        used = tuple(
            part if count == 1 else slice(0, chunk)
            for part, count, chunk in zip(crop, counts, chunks, strict=True)
        )
        crop = tuple(slice(None) if n == 1 else part for part, n in zip(crop, counts, strict=True))
        return cls(first, counts, used, crop)

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    @property
    def size(self) -> Shape:
        return box_shape(self.used)

    @property
    def padded(self) -> Shape:
        return tuple(count * size for count, size in zip(self.counts, self.size, strict=True))

    def places(self, numbers: range) -> tuple[np.ndarray, ...]:
        flat = np.arange(numbers.start, numbers.stop)
        return np.unravel_index(flat, self.counts) if self.counts else ()

    def by_tile(self, out: np.ndarray) -> np.ndarray:
        """View ``(points, *padded)`` as ``(*counts, points, *size)``."""
        pairs = [length for pair in zip(self.counts, self.size, strict=True) for length in pair]
        ndim = len(pairs) + 1
        return out.reshape(len(out), *pairs).transpose(*range(1, ndim, 2), *range(0, ndim, 2))


@dataclass(frozen=True)
class FlatAccess:
    """An uncompressed, unchunked array that starts at ``offset`` in one object."""

    reader: Reader
    key: str
    offset: int
    shape: Shape
    dtype: np.dtype
    fortran: bool = False

    def points(self, points: Points) -> np.ndarray:
        if self.fortran:
            last = len(self.shape) - 1
            mirrored = Points(tuple(last - axis for axis in points.axes[::-1]), points.coords[::-1])
            return np.moveaxis(self._transposed().points(mirrored).T, -1, 0)
        if (lead := points.axes[0]) > 1:
            # With the leading axes as one, rows are short enough to read a few at a time.
            merged = replace(self, shape=(math.prod(self.shape[:lead]), *self.shape[lead:]))
            moved = Points(tuple(axis - lead + 1 for axis in points.axes), points.coords)
            return merged.points(moved).reshape(len(points), *points.others(self.shape))
        if points.axes == (0,) and len(points) * _ADDRESS_BYTES <= _PASS_BYTES:
            rows = self._fetch(points.coords[0] * self._row_bytes, self._row_bytes)
            return rows.view(self.dtype).reshape(len(points), *self.shape[1:])
        # Each row is read as a chunk of its own.
        layout = ChunkLayout((1, *self.shape[1:]), self.dtype.itemsize)
        return ChunkedAccess(self.shape, self.dtype, layout, self, divisible=True).points(points)

    def read(self, cells: Ints, runs: Runs) -> Bytes:
        return self._fetch(cells[:, 0][runs.owner] * self._row_bytes + runs.offset, runs.length)

    def box(self, box: Box) -> np.ndarray:
        if self.fortran:
            return self._transposed().box(box[::-1]).T
        sizes = box_shape(box)
        partial = [axis for axis, size in enumerate(sizes) if size < self.shape[axis]]
        run_axis = max(partial, default=0)
        starts = np.zeros(1, np.int64)
        for axis in range(run_axis):
            steps = np.arange(box[axis].start, box[axis].stop)
            starts = (starts[:, None] * self.shape[axis] + steps).ravel()
        stride = math.prod(self.shape[run_axis + 1 :]) * self.dtype.itemsize
        starts = (starts * self.shape[run_axis] + box[run_axis].start) * stride
        return self._fetch(starts, sizes[run_axis] * stride).view(self.dtype).reshape(sizes)

    def spans(self, spans: Spans) -> np.ndarray:
        one_chunk = ChunkLayout(self.shape, self.dtype.itemsize)
        return ChunkedAccess(self.shape, self.dtype, one_chunk, self).spans(spans)

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def _fetch(self, starts: Ints, length: int) -> Bytes:
        ranges = Extents.within(self.reader, self.key, self.offset + starts, length)
        return ranges.fetch_equal(length)

    def _transposed(self) -> FlatAccess:
        return FlatAccess(self.reader, self.key, self.offset, self.shape[::-1], self.dtype)

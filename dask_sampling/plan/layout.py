"""Where each element lies in the bytes of a decoded chunk."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dask_sampling.plan.request import Ints, Points, Shape, grid_shape


@dataclass(frozen=True)
class Dimension:
    """One dimension of the stored bytes. A step along it is ``step`` positions along ``axis``."""

    axis: int
    size: int
    step: int
    stride: int


@dataclass(frozen=True)
class ChunkLayout:
    """A chunk, stored at its full size even at the array's edge.

    ``order`` lists the axes from slowest to fastest; by default it is C order. With ``blocks``,
    the chunk is padded to whole blocks, which are stored one after another.
    """

    chunks: Shape
    itemsize: int
    order: Shape | None = None
    blocks: Shape | None = None

    @cached_property
    def dimensions(self) -> tuple[Dimension, ...]:
        axes = self.order or range(len(self.chunks))
        blocks = self.blocks or self.chunks
        counts = grid_shape(self.chunks, blocks)
        parts = [(axis, counts[axis], blocks[axis]) for axis in axes]
        parts += [(axis, blocks[axis], 1) for axis in axes]
        dimensions, stride = [], self.itemsize
        for axis, size, step in reversed(parts):
            if size > 1:
                dimensions.append(Dimension(axis, size, step, stride))
                stride *= size
        return tuple(reversed(dimensions))

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(dimension.size for dimension in self.dimensions)

    def offsets(self, points: Points) -> Ints:
        """Return the offset of each point's first element in its chunk."""
        offsets = np.zeros(len(points), np.int64)
        for axis, positions in zip(points.axes, points.coords, strict=True):
            local = positions % self.chunks[axis]
            own = [dimension for dimension in self.dimensions if dimension.axis == axis]
            for dimension in own:
                if dimension.step == 1:
                    offsets += local * dimension.stride
                else:
                    steps, local = np.divmod(local, dimension.step)
                    offsets += steps * dimension.stride
        return offsets

    def slab(self, axes: tuple[int, ...]) -> Slab:
        """Describe what is left of a chunk once the position on these axes is fixed."""
        strided, run_length = list(self.dimensions), self.itemsize
        while strided and strided[-1].axis not in axes:
            run_length *= strided.pop().size
        pattern = np.zeros(1, np.int64)
        for dimension in strided:
            if dimension.axis not in axes:
                pattern = (pattern[:, None] + np.arange(dimension.size) * dimension.stride).ravel()
        free_axes = tuple(axis for axis in range(len(self.chunks)) if axis not in axes)
        free = tuple(dimension for dimension in self.dimensions if dimension.axis in free_axes)
        return Slab(free_axes, free, pattern, run_length)


@dataclass(frozen=True)
class Slab:
    """One point's share of one chunk: equal runs of bytes, at ``pattern`` from its offset."""

    axes: tuple[int, ...]
    dimensions: tuple[Dimension, ...]
    pattern: Ints
    run_length: int

    @property
    def nbytes(self) -> int:
        return len(self.pattern) * self.run_length

    def arrange(self, runs: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Turn the runs of many slabs into ``(slabs, *axes)``, with any padding still in place."""
        stored = runs.view(dtype).reshape(-1, *(dimension.size for dimension in self.dimensions))
        by_axis = sorted(range(len(self.dimensions)), key=lambda index: self.dimensions[index].axis)
        padded = [
            math.prod(dimension.size for dimension in self.dimensions if dimension.axis == axis)
            for axis in self.axes
        ]
        return stored.transpose(0, *(index + 1 for index in by_axis)).reshape(len(stored), *padded)

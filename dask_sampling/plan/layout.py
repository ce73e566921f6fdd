"""Where each element lies in the bytes of a decoded chunk."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from dask_sampling.plan.request import Ints, Request, Shape, grid_shape

# One more run costs about as much as reading this many unwanted bytes.
_WORTH_SKIPPING = 4096


@dataclass(frozen=True)
class StoredAxis:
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
    def dimensions(self) -> tuple[StoredAxis, ...]:
        axes = self.order or range(len(self.chunks))
        blocks = self.blocks or self.chunks
        counts = grid_shape(self.chunks, blocks)
        parts = [(axis, counts[axis], blocks[axis]) for axis in axes]
        parts += [(axis, blocks[axis], 1) for axis in axes]
        dimensions, stride = [], self.itemsize
        for axis, size, step in reversed(parts):
            if size > 1:
                dimensions.append(StoredAxis(axis, size, step, stride))
                stride *= size
        return tuple(reversed(dimensions))

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(dimension.size for dimension in self.dimensions)

    def offsets(self, request: Request) -> Ints:
        """Return each box's byte offset in its chunk, counting only the sampled axes."""
        offsets = np.zeros(len(request), np.int64)
        for axis, positions in zip(request.axes, request.positions, strict=True):
            local = positions % self.chunks[axis]
            for dimension in self._of_axis(axis):
                if dimension.step == 1:
                    offsets += local * dimension.stride
                else:
                    steps, local = np.divmod(local, dimension.step)
                    offsets += steps * dimension.stride
        return offsets

    def slab(self, request: Request) -> Slab:
        """Describe the bytes that each box needs from a chunk.

        On the sampled axes, each box must lie within one block.
        """
        wanted: dict[StoredAxis, range] = {}
        origin = [0] * len(self.chunks)
        for axis, (start, size) in enumerate(zip(request.starts, request.size, strict=True)):
            if axis in request.axes:
                wanted |= {at: range(size if at.step == 1 else 1) for at in self._of_axis(axis)}
            elif self._narrows(request, axis):
                for at in self._of_axis(axis):
                    low = start % self.chunks[axis] - origin[axis]
                    wanted[at] = range(low // at.step, (low + size - 1) // at.step + 1)
                    origin[axis] += wanted[at].start * at.step
                    if len(wanted[at]) > 1:
                        break
        steps = [(at, wanted.get(at, range(at.size))) for at in self.dimensions]
        pattern = np.array([sum(own.start * at.stride for at, own in steps)])
        kept = tuple(replace(at, size=len(own)) for at, own in steps if len(own) > 1)
        strided, run_length = list(kept), self.itemsize
        while strided and strided[-1].stride == run_length:
            run_length *= strided.pop().size
        for dimension in strided:
            pattern = (pattern[:, None] + np.arange(dimension.size) * dimension.stride).ravel()
        return Slab(tuple(origin), kept, pattern, run_length)

    def _of_axis(self, axis: int) -> list[StoredAxis]:
        return [dimension for dimension in self.dimensions if dimension.axis == axis]

    def _narrows(self, request: Request, axis: int) -> bool:
        """Tell whether to skip what lies outside a range, at the price of more and shorter runs."""
        start, size, chunk = request.starts[axis], request.size[axis], self.chunks[axis]
        if size == chunk or start % chunk + size > chunk:
            return False
        order = self.order or range(len(self.chunks))
        adds_runs = any(request.size[slower] > 1 for slower in order[: order.index(axis)])
        return not adds_runs or (chunk - size) * self._of_axis(axis)[-1].stride >= _WORTH_SKIPPING


@dataclass(frozen=True)
class Slab:
    """The part of one chunk that one box needs: runs of ``run_length`` bytes.

    ``pattern`` holds the offsets of the runs, relative to the box's own offset.
    """

    #: Where in its chunk it begins, on the axes on which all boxes start at one place.
    origin: Shape
    dimensions: tuple[StoredAxis, ...]
    pattern: Ints
    run_length: int

    @property
    def nbytes(self) -> int:
        return len(self.pattern) * self.run_length

    @property
    def is_in_c_order(self) -> bool:
        return all(slower.axis <= faster.axis for slower, faster in pairwise(self.dimensions))

    def arrange(self, runs: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Turn the runs of many slabs into ``(slabs, *axes)``, with any padding still in place."""
        stored = runs.view(dtype).reshape(-1, *(dimension.size for dimension in self.dimensions))
        by_axis = sorted(range(len(self.dimensions)), key=lambda index: self.dimensions[index].axis)
        padded = [
            math.prod(dimension.size for dimension in self.dimensions if dimension.axis == axis)
            for axis in range(len(self.origin))
        ]
        return stored.transpose(0, *(index + 1 for index in by_axis)).reshape(len(stored), *padded)

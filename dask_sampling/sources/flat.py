"""Uncompressed, unchunked arrays that lie at an offset in a file."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from dask_sampling.plan.grid import Grid
from dask_sampling.plan.request import Ints, Request, Shape
from dask_sampling.sources.chunked import ADDRESS_BYTES, PASS_BYTES
from dask_sampling.sources.stored import Address, StoredSource
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.reader import Reader


@dataclass(frozen=True)
class FlatArray:
    """An array that starts at ``offset`` in the object ``key``."""

    key: str
    offset: int
    shape: Shape
    dtype: np.dtype
    fortran: bool = False

    def read(self, reader: Reader, request: Request) -> np.ndarray:
        """Fetch each box as runs of equal length, in the order in which they are stored."""
        ndim = len(self.shape)
        if self.fortran:
            mirror = FlatArray(self.key, self.offset, self.shape[::-1], self.dtype)
            values = mirror.read(reader, request.transposed(range(ndim)[::-1]))
            return values.transpose(0, *range(ndim, 0, -1))
        strides = [self.dtype.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(ndim)]
        size, last = request.size, self._run_axis(request)
        length, first = size[last] * strides[last], min((*request.axes, last))
        starts = np.atleast_1d(sum(map(operator.mul, request.starts, strides), self.offset))
        if not last and len(starts) * ADDRESS_BYTES <= PASS_BYTES:
            values = request.empty(self.dtype)
            rows = values.reshape(-1).view(np.uint8).reshape(-1, length)
            Extents.within(reader, self.key, starts, length).fetch_equal(length, rows)
            return values
        # In the file, the axes before the first sampled axis vary more slowly than the boxes, so
        # they form the outer loop.
        within = _offsets(np.arange(math.prod(size[first:last])), size[first:last], strides[first:])
        outer, boxes = math.prod(size[:first]), len(starts)

        def fetch(steps: range, some: slice) -> np.ndarray:
            at = starts[some] if last == first else np.add.outer(starts[some], within).ravel()
            if first:
                at = np.add.outer(
                    _offsets(np.arange(steps.start, steps.stop), size[:first], strides), at
                ).ravel()
            rows = Extents.within(reader, self.key, at, length).fetch_equal(length)
            return rows.reshape(len(steps), -1, len(within) * length)

        if outer * boxes * len(within) * ADDRESS_BYTES <= PASS_BYTES:
            out = fetch(range(outer), slice(None))
        else:
            out = np.empty((outer, boxes, len(within) * length), np.uint8)
            room = max(1, PASS_BYTES // (len(within) * (length + ADDRESS_BYTES)))
            step = max(1, room // boxes)
            for low, box in product(range(0, outer, step), range(0, boxes, room)):
                steps, some = range(low, min(low + step, outer)), slice(box, box + room)
                out[low : low + step, some] = fetch(steps, some)
        values = out.view(self.dtype).reshape(*size[:first], boxes, *size[first:])
        return np.moveaxis(values, first, 0) if first else values

    def runs_per_box(self, request: Request) -> int:
        if self.fortran:
            mirror = FlatArray(self.key, self.offset, self.shape[::-1], self.dtype)
            return mirror.runs_per_box(request.transposed(range(len(self.shape))[::-1]))
        return math.prod(request.size[: self._run_axis(request)])

    def _run_axis(self, request: Request) -> int:
        """Return the last axis that is not taken whole."""
        return max((axis for axis, n in enumerate(self.shape) if request.size[axis] < n), default=0)


def _offsets(numbers: Ints, size: Shape, strides: list[int]) -> Ints:
    """Return the byte offsets of the elements of a box that have these numbers in C order."""
    if len(size) < 2:
        return numbers * strides[0]
    return np.asarray(sum(map(np.multiply, np.unravel_index(numbers, size), strides)))


@dataclass(frozen=True, eq=False)
class FlatSource(StoredSource):
    array: FlatArray

    @classmethod
    def of(cls, address: Address, array: FlatArray) -> Self:
        return cls(address, Grid.unchunked(array.shape), array.dtype, None, array)

    def raw(self, reader: Reader, request: Request) -> np.ndarray:
        return self.array.read(reader, request)

    def reads_per_box(self, request: Request) -> int:
        return self.array.runs_per_box(request)

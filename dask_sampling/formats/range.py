"""A synthetic array whose every row holds its own position."""

from __future__ import annotations

import numpy as np

from dask_sampling.formats.npy import row_chunks
from dask_sampling.formats.source import ArraySource
from dask_sampling.plan.request import Box, Points, Shape, box_shape
from dask_sampling.plan.tasks import ReadCost

# Dask lists every block's length, so a longer array gets longer and narrower blocks.
_MOST_BLOCKS = 1 << 17


class RangeSource(ArraySource):
    def __init__(self, shape: Shape) -> None:
        self.shape, self.dtype, self.chunks = shape, np.dtype(np.int64), row_chunks(shape)
        self.reason = None

    def token(self) -> str:
        return f"range-{self.shape}"

    def revision(self) -> str | None:
        return "constant"

    def read_points(self, points: Points) -> np.ndarray:
        out = np.empty((len(points), *points.others(self.shape)), self.dtype)
        if 0 in points.axes:
            out.T[...] = points.coords[0]
        else:
            out.swapaxes(1, -1)[...] = np.arange(self.shape[0])
        return out

    def read_box(self, box: Box) -> np.ndarray:
        out = np.empty(box_shape(box), self.dtype)
        out.T[...] = np.arange(box[0].start, box[0].stop)
        return out

    def block_unit(self) -> Shape:
        return (max(1, -(-self.shape[0] // _MOST_BLOCKS)), *(1 for _ in self.shape[1:]))

    def cost(self, points: Points) -> ReadCost:
        return ReadCost(0, self.copy_seconds(points), divisible=True)

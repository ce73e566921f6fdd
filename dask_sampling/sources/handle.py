"""Arrays that only an object in this process can read: in memory, or behind an unusual handle."""

from __future__ import annotations

import uuid
from typing import Any

import numpy as np

from dask_sampling.plan.points import Box, Points, Shape, box_shape
from dask_sampling.sources.base import ArraySource
from dask_sampling.sources.library import LibraryAccess, nominal_chunks


class HandleSource(ArraySource):
    """Slices the caller's own object. A task that leaves the process takes its rows along."""

    def __init__(self, array: Any, reason: str, chunks: Shape | None = None) -> None:
        self.array, self.reason = array, reason
        # An HDF5 element may itself be an array, whose axes reads append.
        self.shape = (*array.shape, *array.dtype.shape)
        self.dtype = array.dtype.base
        if chunks:
            self.chunks = (*(max(chunk, 1) for chunk in chunks), *array.dtype.shape)
        else:
            self.chunks = nominal_chunks(self.shape, self.dtype)
        self._token = uuid.uuid4().hex

    def token(self) -> str:
        return self._token

    def in_process(self) -> bool:
        return True

    def read_points(self, points: Points) -> np.ndarray:
        shape = (len(points), *points.others(self.shape))
        if 0 in shape:
            return np.empty(shape, self.dtype)
        if isinstance(self.array, np.ndarray):
            return points.pick(np.asarray(self.array))
        return self._access().points(points)

    def read_box(self, box: Box) -> np.ndarray:
        return (
            np.empty(box_shape(box), self.dtype) if 0 in box_shape(box) else self._access().box(box)
        )

    def _access(self) -> LibraryAccess:
        name = f"The open {type(self.array).__name__}"
        return LibraryAccess(
            lambda box: slice_elements(self.array, box), self.shape, self.dtype, self.chunks, name
        )


def slice_elements(array: Any, box: Box) -> np.ndarray:
    """Slice an array by a box that also covers the axes of an array dtype."""
    ndim = len(array.shape)
    return np.asarray(array[box[:ndim]])[(slice(None),) * ndim + box[ndim:]]

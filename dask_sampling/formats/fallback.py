"""Reads through a format's own library, or the caller's own object, a storage chunk at a time."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np

from dask_sampling.errors import SamplingError, StorageError
from dask_sampling.formats.source import ArraySource, item_bytes
from dask_sampling.formats.spans import Spans
from dask_sampling.plan.request import Box, Points, Shape, box_shape, chunk_groups, run_bounds
from dask_sampling.storage.meter import current_meter

# A library call costs about as much as reading this many bytes more.
_CALL_BYTES = 1 << 18
# Neighbouring chunks of the same rows are read in one call, up to this size.
_BOX_BYTES = 16 << 20


def nominal_chunks(shape: Shape, dtype: np.dtype) -> Shape:
    """Return the pieces in which a library should read an array that has no chunks."""
    room, chunks = _CALL_BYTES // max(item_bytes(dtype), 1), []
    for length in reversed(shape):
        chunks.append(max(1, min(length, room)))
        room //= chunks[-1]
    return tuple(reversed(chunks))


@dataclass(frozen=True)
class LibraryAccess:
    """An array that ``getitem`` slices. ``name`` says which, when the library fails."""

    getitem: Callable[[Box], np.ndarray]
    shape: Shape
    dtype: np.dtype
    chunks: Shape
    name: str

    def points(self, points: Points) -> np.ndarray:
        out = np.empty((len(points), *points.others(self.shape)), self.dtype)
        bounds = run_bounds(chunk_groups(points, self.shape, self.chunks))
        tiles = self._tiles(points)
        for low, high in pairwise(bounds.tolist()):
            coords = points[low:high].coords
            hull = [slice(int(at.min()), int(at.max()) + 1) for at in coords]
            local = tuple(at - part.start for at, part in zip(coords, hull, strict=True))
            for tile in tiles:
                box = list(tile)
                for axis, part in zip(points.axes, hull, strict=True):
                    box.insert(axis, part)
                out[(slice(low, high), *tile)] = Points(points.axes, local).pick(
                    self.box(tuple(box))
                )
        return out

    def box(self, box: Box) -> np.ndarray:
        try:
            values = np.asarray(self.getitem(box))
        except (SamplingError, MemoryError):
            raise
        except Exception as error:
            # Each library, and each of its codecs, has errors of its own.
            raise StorageError(
                f"{self.name} cannot be read, and may be corrupt or closed: {error}"
            ) from error
        current_meter().chunks_decoded += math.prod(
            (part.stop - 1) // chunk - part.start // chunk + 1
            for part, chunk in zip(box, self.chunks, strict=True)
        )
        return values

    def spans(self, spans: Spans) -> np.ndarray:
        return spans.read_by_boxes(self.box, self.chunks[0], self.dtype)

    def _tiles(self, points: Points) -> list[Box]:
        room = _BOX_BYTES // max(math.prod(self.chunks) * item_bytes(self.dtype), 1)
        parts = []
        for length, chunk in zip(
            points.others(self.shape), points.others(self.chunks), strict=True
        ):
            together = max(1, min(room, -(-length // chunk)))
            room //= together
            starts = range(0, length, chunk * together)
            parts.append([slice(start, min(start + chunk * together, length)) for start in starts])
        return list(product(*parts))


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

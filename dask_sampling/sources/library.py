"""Reads through a format's own library, or the caller's own object, a storage chunk at a time."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np

from dask_sampling.errors import SamplingError, StorageError
from dask_sampling.plan.answers import item_bytes
from dask_sampling.plan.boxes import fitted
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.request import Box, Ints, Request, Shape, box_shape, run_bounds
from dask_sampling.sources.source import Leaf
from dask_sampling.storage.reader import current_meter

# A library call costs about as much as reading this many bytes more.
_CALL_BYTES = 1 << 18
# Neighbouring chunks of the same rows are read in one call, up to this size.
_BOX_BYTES = 16 << 20


def nominal_chunks(shape: Shape, dtype: np.dtype) -> Shape:
    """Return a chunk shape in which to read an array that is not stored in chunks."""
    return fitted(shape, _CALL_BYTES // max(item_bytes(dtype), 1))


@dataclass(frozen=True)
class Slicer:
    """Answers requests by slicing an array with ``getitem``. Errors call the array ``name``."""

    getitem: Callable[[Box], np.ndarray]
    shape: Shape
    dtype: np.dtype
    chunks: Shape
    name: str
    #: How much of neighbouring chunks to read in one call.
    call_bytes: int = _BOX_BYTES
    #: Reads single elements of a 1-D array, if that is cheaper than slicing the range around them.
    points: Callable[[Ints], np.ndarray] | None = None
    #: Raises for a request that the library would answer with made-up values.
    check: Callable[[Request], None] | None = None

    def read(self, request: Request) -> np.ndarray:
        """Group the boxes by chunk, and read each group's bounding box, in C order of chunks."""
        if self.check:
            self.check(request)
        if len(request) == 1:
            return self._slice(request.hull())[None]
        groups = Grid(self.shape, self.chunks).groups(request)
        if self.points and request.size == (1,):
            current_meter().chunks_decoded += len(np.unique(groups))
            return self._call(self.points, request.starts[0])[:, None]
        order = np.argsort(groups, kind="stable")
        members = [order[low:high] for low, high in pairwise(run_bounds(groups[order]).tolist())]
        calls = []
        for boxes, tile in product(members, self._tiles(request)):
            own = tile[boxes]
            hull = own.hull()
            cell = [part.start // chunk for part, chunk in zip(hull, self.chunks, strict=True)]
            calls.append((cell, boxes, own, hull))
        out = np.empty(request.shape, self.dtype)
        for _, boxes, own, hull in sorted(calls, key=lambda call: call[0]):
            place: list[Any] = [
                slice(None) if axis in request.axes else slice(part.start - at, part.stop - at)
                for axis, (part, at) in enumerate(zip(hull, request.starts, strict=True))
            ]
            out[boxes, *place] = own.inside(hull).pick(self._slice(hull))
        return out

    def _slice(self, box: Box) -> np.ndarray:
        # A piece of a box may reach past the array's end.
        inside = tuple(
            slice(at.start, min(at.stop, n)) for at, n in zip(box, self.shape, strict=True)
        )
        values = self._call(self.getitem, inside)
        current_meter().chunks_decoded += math.prod(
            (part.stop - 1) // chunk - part.start // chunk + 1
            for part, chunk in zip(inside, self.chunks, strict=True)
        )
        if inside == box:
            return values
        padded = np.zeros(box_shape(box), values.dtype)
        padded[tuple(map(slice, values.shape))] = values
        return padded

    def _call(self, read: Callable[[Any], np.ndarray], index: Box | Ints) -> np.ndarray:
        try:
            return np.asarray(read(index))
        except (SamplingError, MemoryError):
            raise
        except Exception as error:
            # Each library, and each of its codecs, has errors of its own.
            raise StorageError(
                f"{self.name} cannot be read, and may be corrupt or closed: {error}"
            ) from error

    def _tiles(self, request: Request) -> Iterator[Request]:
        """Cut the region that all boxes share into parts of a few whole chunks."""
        room = self.call_bytes // max(math.prod(self.chunks) * item_bytes(self.dtype), 1)
        cuts = []
        for axis, spanned in enumerate(Grid(self.shape, self.chunks).spanned(request)):
            start, size = request.starts[axis], request.size[axis]
            if axis in request.axes:
                cuts.append([(start, size)])
                continue
            together = max(1, min(room, len(spanned)))
            room //= together
            inner = (cell * self.chunks[axis] for cell in spanned[together::together])
            cuts.append(
                [(low, high - low) for low, high in pairwise([start, *inner, start + size])]
            )
        return (Request(*zip(*tile, strict=True)) for tile in product(*cuts))


class HandleSource(Leaf):
    """Reads by slicing the caller's own array object, which only this process can do.

    When a task is sent to another process, its rows are read first and sent with it.
    """

    def __init__(
        self,
        array: Any,
        reason: str,
        chunks: Shape | None = None,
        check: Callable[[Request], None] | None = None,
    ) -> None:
        self.array, self.reason, self._check = array, reason, check
        # An HDF5 element may itself be an array. Its axes come last in what is read.
        shape, self.dtype = (*array.shape, *array.dtype.shape), array.dtype.base
        if chunks:
            self.grid = Grid(shape, (*(max(chunk, 1) for chunk in chunks), *array.dtype.shape))
        else:
            self.grid = Grid(shape, nominal_chunks(shape, self.dtype), nominal=True)
        self._token = uuid.uuid4().hex

    def token(self) -> str:
        return self._token

    def in_process(self) -> bool:
        return True

    def read(self, request: Request) -> np.ndarray:
        name = f"The open {type(self.array).__name__}"
        getitem = partial(slice_elements, self.array)
        slicer = Slicer(getitem, self.shape, self.dtype, self.chunks, name, check=self._check)
        return slicer.read(request)


def slice_elements(array: Any, box: Box) -> np.ndarray:
    """Slice an array by a box that also covers the axes of an array dtype."""
    ndim = len(array.shape)
    return np.asarray(array[box[:ndim]])[(slice(None),) * ndim + box[ndim:]]

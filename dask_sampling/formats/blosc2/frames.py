"""A ``BatchArray`` whose items are CFrames of equally shaped arrays, as one array."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import blosc2
import numpy as np

from dask_sampling.errors import FormatError, SamplingError, StorageError
from dask_sampling.formats.blosc2 import refuse_recipe
from dask_sampling.formats.blosc2.batch_file import CFRAME, plain_extension
from dask_sampling.formats.blosc2.batches import BatchSource, rows_of
from dask_sampling.formats.fallback import Slicer
from dask_sampling.formats.hierarchy import Node
from dask_sampling.formats.source import Leaf
from dask_sampling.formats.stored import look_up
from dask_sampling.plan.request import (
    Box,
    Ints,
    Request,
    Shape,
    run_bounds,
)
from dask_sampling.plan.tasks import ReadCost
from dask_sampling.storage.blosc_frame import FrameHeader
from dask_sampling.storage.meter import metered
from dask_sampling.storage.reader import Reader

_MAGIC, _HEADER_SIZE, _FRAME_SIZE = slice(2, 10), slice(11, 15), slice(16, 24)
# The fields of a header that are not sizes of the stored bytes, which differ from frame to frame.
_FLAGS, _TYPESIZE, _METALAYERS = slice(24, 29), slice(47, 52), 87
_OPENING_SECONDS = 7e-5
# Dask lists every block's length, so very many large frames share blocks.
_MOST_BLOCKS = 1 << 16


@dataclass(frozen=True)
class FrameType:
    shape: Shape
    dtype: np.dtype
    blocks: Shape

    @classmethod
    def of(cls, item: object, name: str) -> FrameType:
        """Read the header of an item, which blosc2 sees only once it is known to be plain."""
        if not isinstance(item, bytes) or item[_MAGIC] != b"b2frame\0":
            raise FormatError(
                f"{name} is no Blosc2 frame, but of type {type(item).__name__}. Store arrays as "
                "array.to_cframe(), or read the items with open_array."
            )
        header = FrameHeader.parse(item[: int.from_bytes(item[_HEADER_SIZE])], name)
        refuse_recipe(header, name)
        meta = header.nd_meta()
        dtype = None if meta is None else meta.dtype()
        if meta is None or dtype is None or dtype.hasobject or dtype.shape:
            raise FormatError(f"{name} is a Blosc2 frame, but holds no array of plain values.")
        if not header.contiguous or header.frame_size != len(item):
            raise StorageError(f"{name} is truncated or corrupt. Write it again.")
        return cls(meta.shape, dtype, tuple(max(block, 1) for block in meta.blocks))


@dataclass(frozen=True, eq=False)
class FramesSource(BatchSource):
    """A storage chunk is still one block of items."""

    #: The type of frame 0, which all the others must have.
    frame: FrameType

    @classmethod
    def over(cls, items: BatchSource) -> FramesSource:
        address, batches = items.address, items.batches
        if not batches.item_count:
            raise FormatError(f"{address} is empty, so its frames have no shape. Append a batch.")
        with items.connect() as reader:
            reader.pin(address.key, address.version)
            (first,) = batches.items(reader, np.zeros(1, np.int64), _frame_bytes)
        frame = FrameType.of(first, f"Frame 0 of {address}")
        grid = batches.grid(frame.shape)
        return cls(address, grid, frame.dtype, None, batches, items.content, frame)

    def raw(self, reader: Reader, request: Request) -> np.ndarray:
        rows, within = rows_of(request), Request(request.starts[1:], request.size[1:])
        # Sorted by block and then by position, the boxes' frames ascend.
        bounds = run_bounds(rows)
        frames = self._frames(reader, rows[bounds[:-1]])
        if len(bounds) == 2:
            (frame,) = frames
            return frame.read(within)[:, None]  # a frame may be too large to copy lightly
        out = np.empty(request.shape, self.dtype)
        for frame, (low, high) in zip(frames, pairwise(bounds.tolist()), strict=True):
            if 0 in request.axes:
                out[low:high, 0] = frame.read(within[low:high])
            else:
                out[:, low] = frame.read(within)
        return out

    def look_up(self) -> Leaf:
        def stacked(node: Node) -> Leaf | None:
            items = node.source() if node.is_array else None
            return self.over(items) if isinstance(items, BatchSource) else None

        return look_up(self, self.address.location, "", stacked)

    def block_unit(self) -> Shape:
        return (-(-self.shape[0] // _MOST_BLOCKS), *self.frame.blocks)

    def cost(self, request: Request) -> ReadCost:
        items = super().cost(request)
        return ReadCost(items.per_group, items.per_box + _OPENING_SECONDS)

    def nbytes(self, shape: Shape) -> int:
        return math.prod(shape) * self.dtype.itemsize

    def _frames(self, reader: Reader, rows: Ints) -> Iterator[_Frame]:
        items = self.batches.items(reader, rows, _frame_bytes)
        checked, found = None, self.frame
        for row, item in zip(rows.tolist(), items, strict=True):
            name = f"Frame {row} of {self.batches.name}"
            # Frames that were written alike have one signature, which need be parsed only once.
            signature = _signature(item)
            if signature is None or signature != checked:
                checked, found = signature, FrameType.of(item, name)
                self._require_same(found, name)
            yield _Frame(item, found, name)

    def _require_same(self, found: FrameType, name: str) -> None:
        first = self.frame
        if (found.shape, found.dtype) != (first.shape, first.dtype):
            raise FormatError(
                f"{name} has shape {found.shape} and dtype {found.dtype}, but frame 0 has shape "
                f"{first.shape} and dtype {first.dtype}. Read unequal frames with open_array."
            )


def _frame_bytes(code: int, data: bytes) -> Any:
    """An ``NDArray`` that was appended as it is has been stored as its frame."""
    return data if code == CFRAME else plain_extension(code, data)


def _signature(item: object) -> bytes | None:
    if not isinstance(item, bytes) or int.from_bytes(item[_FRAME_SIZE]) != len(item):
        return None
    metalayers = item[_METALAYERS : int.from_bytes(item[_HEADER_SIZE])]
    return item[: _HEADER_SIZE.stop] + item[_FLAGS] + item[_TYPESIZE] + metalayers


class _Frame:
    """One checked frame. Slicing it decodes only the blocks in the slice."""

    def __init__(self, content: bytes, kind: FrameType, name: str) -> None:
        self._kind, self._name = kind, name
        with self._blaming():
            self._array = blosc2.ndarray_from_cframe(content)

    def read(self, request: Request) -> np.ndarray:
        if len(request) == 1:
            return self._slice(request.hull())[None]
        kind = self._kind
        with metered():  # a frame's own blocks are no storage chunks
            return Slicer(self._slice, kind.shape, kind.dtype, kind.blocks, self._name).read(
                request
            )

    def _slice(self, box: Box) -> np.ndarray:
        with self._blaming():
            return np.asarray(self._array[box])

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except (SamplingError, MemoryError):
            raise
        except Exception as error:
            # blosc2 raises errors of many kinds.
            raise StorageError(f"{self._name} is corrupt: {error}. Write it again.") from error

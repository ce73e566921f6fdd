"""A Blosc2 ``BatchArray`` as a 1-D array of its items, or as one array of its stacked frames.

A storage chunk is one block of a batch.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import blosc2
import msgpack
import numpy as np

from dask_sampling.codecs.blosc_frame import FrameHeader
from dask_sampling.errors import FormatError, SamplingError, StorageError
from dask_sampling.formats.blosc2.batch_file import (
    CFRAME,
    DAMAGE,
    BatchFile,
    Extension,
    Refused,
    count_items,
    pick_items,
    plain_extension,
    read_index,
)
from dask_sampling.formats.registry import open_tree
from dask_sampling.plan.grid import Grid, even_blocks
from dask_sampling.plan.request import (
    Box,
    Ints,
    Request,
    Shape,
    concatenated_ranges,
    run_bounds,
)
from dask_sampling.plan.tasks import ReadCost
from dask_sampling.sources.library import Slicer
from dask_sampling.sources.source import Leaf
from dask_sampling.sources.stored import Address, StoredSource, require_same_kind
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import MemoryReader, Reader, Version, metered

METALAYER = "batcharray"
_DECODED_BYTES_PER_SECOND = 2e9
_MAGIC, _HEADER_SIZE, _FRAME_SIZE = slice(2, 10), slice(11, 15), slice(16, 24)
# The header fields that frames of one type share. The compressed sizes differ, and are left out.
_FLAGS, _TYPESIZE, _METALAYERS = slice(24, 29), slice(47, 52), 87
_OPENING_SECONDS = 7e-5
# Dask lists every block's length, so very many large frames share blocks.
_MOST_BLOCKS = 1 << 16


@dataclass(frozen=True)
class ItemIndex:
    """Which items lie in which block. Blocks are numbered through all the batches."""

    name: str
    file: BatchFile
    serializer: str
    #: The serialised size of all the items.
    nbytes: int
    #: The number of each batch's first block, followed by the total number of blocks.
    first_blocks: Ints
    #: The number of each block's first item, followed by the total number of items.
    first_items: Ints

    @classmethod
    def read(cls, reader: Reader, address: Address, header: FrameHeader) -> ItemIndex:
        serializer, per_block = _settings(header, address)
        file, lengths = read_index(reader, address.key, header)
        if lengths is not None and per_block is not None:
            counts = -(-lengths // per_block)
            if counts.sum(dtype=float) > header.cbytes:
                raise StorageError(f"{address} has a corrupt list of lengths. Write it again.")
            before = concatenated_ranges(np.zeros_like(counts), counts) * per_block
            sizes = np.minimum(np.repeat(lengths, counts) - before, per_block)
        else:
            counts = file.block_counts(reader) if len(file.places) else np.empty(0, np.int64)
            sizes = _count_by_decoding(reader, file, counts, serializer, address)
        edges = [np.concatenate([[0], np.cumsum(each)]) for each in (counts, sizes)]
        return cls(str(address), file, serializer, header.nbytes, *edges)

    @property
    def block_count(self) -> int:
        return len(self.first_items) - 1

    @property
    def item_count(self) -> int:
        return int(self.first_items[-1])

    @cached_property
    def longest_block(self) -> int:
        return int(np.diff(self.first_items).max(initial=1))

    def grid(self, item_shape: Shape) -> Grid:
        """Return the grid of the items, each taken as an array of this shape."""
        item = tuple(max(length, 1) for length in item_shape)
        shape, chunks = (self.item_count, *item_shape), (self.longest_block, *item)
        return Grid(shape, chunks, blocks=(1, *item), edges=self.first_items)

    def blocks_of(self, rows: Ints) -> Ints:
        return self.first_items.searchsorted(rows, side="right") - 1

    def items(self, reader: Reader, rows: Ints, extension: Extension) -> Iterator[Any]:
        """Yield the items of sorted, distinct rows, holding one decoded block at a time."""
        blocks = self.blocks_of(rows)
        places, bounds = (rows - self.first_items[blocks]).tolist(), run_bounds(blocks)
        blocks = blocks[bounds[:-1]]
        sizes = (self.first_items[blocks + 1] - self.first_items[blocks]).tolist()
        batch = self.first_blocks.searchsorted(blocks, side="right") - 1
        first, beyond = self.first_blocks[batch], self.first_blocks[batch + 1]
        payloads = self.file.decode(reader, batch, blocks - first, beyond - first)
        for payload, size, (low, high) in zip(
            payloads, sizes, pairwise(bounds.tolist()), strict=True
        ):
            picked = pick_items(payload, self.serializer, size, places[low:high], extension)
            for number in range(low, high):
                try:
                    item = next(picked)
                except Refused as refusal:
                    raise FormatError(f"Item {rows[number]} of {self.name} {refusal}.") from None
                except DAMAGE as error:
                    raise StorageError(
                        f"Item {rows[number]} of {self.name} is corrupt: {error}. Write it again."
                    ) from error
                yield item


def _settings(header: FrameHeader, address: Address) -> tuple[str, int | None]:
    with suppress(*DAMAGE, AttributeError):
        settings = msgpack.unpackb(header.metalayers[METALAYER])
        serializer, per_block = (
            settings.get("serializer", "msgpack"),
            settings.get("items_per_block"),
        )
        sized = per_block is None or (isinstance(per_block, int) and 0 < per_block < 2**63)
        if settings.get("version", 1) == 1 and serializer in ("msgpack", "arrow") and sized:
            return serializer, per_block
    raise FormatError(
        f"{address} is a BatchArray of an unknown kind, or is corrupt. Write it again."
    )


def _count_by_decoding(
    reader: Reader, file: BatchFile, counts: Ints, serializer: str, address: Address
) -> Ints:
    """Return the length of every block of a file that does not record its batches' lengths."""
    if not len(counts):
        return counts
    batch = np.repeat(np.arange(len(counts)), counts)
    payloads = file.decode(reader, batch, concatenated_ranges(0 * counts, counts), counts[batch])
    try:
        return np.array([count_items(payload, serializer) for payload in payloads], np.int64)
    except Refused as refusal:
        raise FormatError(f"{address} {refusal}.") from None
    except DAMAGE as error:
        raise StorageError(f"{address} has a corrupt block: {error}. Write it again.") from error


@dataclass(frozen=True, eq=False)
class BatchSource(StoredSource):
    batches: ItemIndex
    #: The frame of a ``BatchArray`` that has no file.
    content: bytes | None
    advice = "write it with a smaller items_per_block"

    @classmethod
    def of(cls, reader: Reader, address: Address, header: FrameHeader) -> BatchSource:
        batches = ItemIndex.read(reader, address, header)
        return cls(address, batches.grid(()), np.dtype(object), None, batches, None)

    @classmethod
    def in_memory(cls, content: bytes) -> BatchSource:
        memory = _in_memory(content)
        version = memory.pin("", Version(len(content), hashlib.sha256(content).hexdigest()))
        address = Address(memory.location, "", "", version)
        return replace(
            BatchSource.of(memory, address, FrameHeader.read(memory, "")), content=content
        )

    def raw(self, reader: Reader, request: Request) -> np.ndarray:
        items = self.batches.items(reader, rows_of(request), plain_extension)
        return np.fromiter(items, object, len(request) * request.size[0]).reshape(request.shape)

    def connect(self) -> Reader:
        return super().connect() if self.content is None else _in_memory(self.content)

    def in_process(self) -> bool:
        return self.content is not None

    def revision(self) -> str | None:
        in_one_file = self.content is None and self.batches.file.contiguous
        return super().revision() if in_one_file else None

    def nbytes(self, shape: tuple[int, ...]) -> int:
        if self.dtype != object:
            return super().nbytes(shape)
        stored = self.batches.nbytes // max(1, self.batches.item_count)
        return super().nbytes(shape) + stored * (shape[0] if shape else 1)

    def block_unit(self) -> tuple[int, ...]:
        return (1,) * len(self.shape)

    def row_blocks(self, rows: int) -> tuple[int, ...]:
        edges, longest = self.batches.first_items, self.batches.longest_block
        if rows < longest or not self.shape[0]:
            return even_blocks(self.shape[0], rows)
        cuts = edges[self.batches.blocks_of(np.arange(0, self.shape[0], rows - longest + 1))]
        return tuple(np.diff(np.unique(cuts), append=self.shape[0]).tolist())

    def cost(self, request: Request) -> ReadCost:
        block_bytes = self.batches.nbytes / max(1, self.batches.block_count)
        fetching = 5e-4 if self.address.location.remote else 3e-5
        per_block = fetching + block_bytes / _DECODED_BYTES_PER_SECOND
        return replace(
            super().cost(request), per_group=per_block * self.grid.chunks_per_group(request)
        )


def rows_of(request: Request) -> Ints:
    """Return the rows of a request whose boxes are single rows, or all lie over the same ones."""
    start = request.starts[0]
    return start if 0 in request.axes else np.arange(start, start + request.size[0])


def _in_memory(content: bytes) -> MemoryReader:
    return MemoryReader(Location("a BatchArray in memory"), content)


@dataclass(frozen=True)
class FrameType:
    shape: Shape
    dtype: np.dtype
    blocks: Shape

    @classmethod
    def of(cls, item: object, name: str) -> FrameType:
        """Parse and check an item's header. blosc2 is given only items that pass this check."""
        if not isinstance(item, bytes) or item[_MAGIC] != b"b2frame\0":
            raise FormatError(
                f"{name} is no Blosc2 frame, but of type {type(item).__name__}. Store arrays as "
                "array.to_cframe(), or read the items with open_array."
            )
        header = FrameHeader.parse(item[: int.from_bytes(item[_HEADER_SIZE])], name)
        header.refuse_recipe(name)
        meta = header.nd_meta()
        dtype = None if meta is None else meta.dtype()
        if meta is None or dtype is None or dtype.hasobject or dtype.shape:
            raise FormatError(f"{name} is a Blosc2 frame, but holds no array of plain values.")
        if not header.contiguous or header.frame_size != len(item):
            raise StorageError(f"{name} is truncated or corrupt. Write it again.")
        return cls(meta.shape, dtype, tuple(max(block, 1) for block in meta.blocks))


@dataclass(frozen=True, eq=False)
class FramesSource(BatchSource):
    """The frames of a ``BatchArray``, stacked. A storage chunk is one block of frames."""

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
            # Avoid a copy, because a frame may be very large.
            return frame.read(within)[:, None]
        out = np.empty(request.shape, self.dtype)
        for frame, (low, high) in zip(frames, pairwise(bounds.tolist()), strict=True):
            if 0 in request.axes:
                out[low:high, 0] = frame.read(within[low:high])
            else:
                out[:, low] = frame.read(within)
        return out

    def look_up(self) -> Leaf:
        with open_tree(self.address.location) as root:
            items = root.source() if root.is_array else None
        current = self.over(items) if isinstance(items, BatchSource) else None
        return require_same_kind(str(self.address), self, current)

    def block_unit(self) -> Shape:
        return (-(-self.shape[0] // _MOST_BLOCKS), *self.frame.blocks)

    def cost(self, request: Request) -> ReadCost:
        items = super().cost(request)
        return replace(items, per_box=items.per_box + _OPENING_SECONDS)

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
    """Return the frame's bytes for an ``NDArray`` item, which blosc2 stores as a frame."""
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
        with self._reporting_damage():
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
        with self._reporting_damage():
            return np.asarray(self._array[box])

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (SamplingError, MemoryError):
            raise
        except Exception as error:
            # blosc2 raises errors of many kinds.
            raise StorageError(f"{self._name} is corrupt: {error}. Write it again.") from error

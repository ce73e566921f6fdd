"""A Blosc2 ``BatchArray`` as a 1-D array of its items. A storage chunk is one block of a batch."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import msgpack
import numpy as np

from dask_sampling.errors import FormatError, StorageError
from dask_sampling.formats.blosc2.batch_file import (
    DAMAGE,
    BatchFile,
    Extension,
    Refused,
    count_items,
    pick_items,
    plain_extension,
    read_index,
)
from dask_sampling.formats.stored import Address, StoredSource
from dask_sampling.plan.grid import Grid, even_blocks
from dask_sampling.plan.request import (
    Ints,
    Request,
    Shape,
    concatenated_ranges,
    run_bounds,
)
from dask_sampling.plan.tasks import ReadCost
from dask_sampling.storage.blosc_frame import FrameHeader
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import MemoryReader, Reader, Version

METALAYER = "batcharray"
_DECODED_BYTES_PER_SECOND = 2e9


@dataclass(frozen=True)
class Batches:
    """Which items lie in which block. Blocks are numbered through all the batches."""

    name: str
    file: BatchFile
    serializer: str
    #: The serialised size of all the items.
    nbytes: int
    #: The number of each batch's first block, and at last the number of blocks.
    first_blocks: Ints
    #: The number of each block's first item, and at last the number of items.
    first_items: Ints

    @classmethod
    def read(cls, reader: Reader, address: Address, header: FrameHeader) -> Batches:
        serializer, per_block = _settings(header, address)
        file, lengths = read_index(reader, address.key, header)
        if lengths is not None and per_block is not None:
            counts = -(-lengths // per_block)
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
    batches: Batches
    #: The frame of a ``BatchArray`` that has no file.
    content: bytes | None
    advice = "write it with a smaller items_per_block"

    @classmethod
    def of(cls, reader: Reader, address: Address, header: FrameHeader) -> BatchSource:
        batches = Batches.read(reader, address, header)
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
        per_box = super().cost(request).per_box
        return ReadCost(per_block * self.grid.chunks_per_group(request), per_box)


def rows_of(request: Request) -> Ints:
    """Return the rows of a request whose boxes are single rows, or all lie over the same ones."""
    start = request.starts[0]
    return start if 0 in request.axes else np.arange(start, start + request.size[0])


def _in_memory(content: bytes) -> MemoryReader:
    return MemoryReader(Location("a BatchArray in memory"), content)

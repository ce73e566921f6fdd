"""Holds many byte ranges as NumPy arrays, and fetches them in few reads and bounded memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from dask_sampling.errors import StorageError
from dask_sampling.plan.request import Ints, run_bounds
from dask_sampling.storage.reader import Bytes, MemoryReader, Ranges, Reader

Which = slice | npt.NDArray[np.integer] | npt.NDArray[np.bool_]
# Ranges are read straight into the output, unless merging them would cut the number of reads by
# more than this factor.
_WORTH_MERGING = 1.3


@dataclass(frozen=True)
class Fetched:
    """One buffer, and where in it each range begins."""

    buffer: Bytes
    position: Ints

    def views(self, sizes: Ints) -> list[memoryview]:
        whole, spans = self.buffer.data, zip(self.position.tolist(), sizes.tolist(), strict=True)
        return [whole[start : start + size] for start, size in spans]

    def end_to_end(self, sizes: Ints) -> Bytes:
        """Return the ranges in their order, with nothing between them."""
        ends = np.cumsum(sizes)
        if (self.position == ends - sizes).all():
            return self.buffer[: ends[-1]]
        return np.frombuffer(b"".join(self.views(sizes)), np.uint8)


@dataclass(frozen=True)
class Extents:
    """Range ``i`` is ``size[i]`` bytes at ``start[i]`` of the object ``keys[file[i]]``."""

    reader: Reader
    keys: Sequence[str]
    file: Ints
    start: Ints
    size: Ints

    @classmethod
    def within(cls, reader: Reader, key: str, start: npt.ArrayLike, size: npt.ArrayLike) -> Extents:
        """Return ranges of one object."""
        start = np.asarray(start, np.int64)
        return cls(reader, [key], np.zeros_like(start), start, np.full(start.shape, size, np.int64))

    @classmethod
    def holding(cls, origin: Reader, keys: Sequence[str], contents: Sequence[bytes]) -> Extents:
        """Return whole objects that have been fetched already; ``keys`` name them in errors."""
        sizes = np.array([len(content) for content in contents], np.int64)
        reader = MemoryReader(origin.location, b"".join(contents))
        return cls(reader, keys, np.arange(len(keys)), np.cumsum(sizes) - sizes, sizes)

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, which: Which) -> Extents:
        return Extents(
            self.reader, self.keys, self.file[which], self.start[which], self.size[which]
        )

    def part(self, offset: Ints | int, size: Ints | int) -> Extents:
        """Return ``size`` bytes at ``offset`` into each range."""
        sizes = np.full(len(self), size, np.int64)
        return Extents(self.reader, self.keys, self.file, self.start + offset, sizes)

    def require(self, holds: npt.NDArray[np.bool_], cause: str) -> None:
        """Raise a "corrupt chunk" error for the first range whose entry in ``holds`` is false."""
        if not holds.all():
            raise self.corrupt(int(holds.argmin()), cause)

    def corrupt(self, index: int, cause: object) -> StorageError:
        name = self.reader.location.name(self.keys[self.file[index]])
        return StorageError(
            f"{name} has a corrupt or truncated chunk: {cause}. Copy or write it again."
        )

    def fetch(self, *, headroom: int = 0, gap: int | None = None) -> Fetched:
        """Read all the ranges into one buffer that begins with ``headroom`` unused bytes."""
        if not len(self):
            return Fetched(np.empty(headroom, np.uint8), self.start)
        order = self._storage_order()
        ordered = self if order is None else self[order]
        gap = self.reader.gap if gap is None else gap
        if order is None and self._count_reads(gap) == len(self):
            return self._read(headroom)
        first, spans = ordered._merged(gap)
        fetched = spans._read(headroom)
        counts = np.append(first[1:], len(self)) - first
        position = np.repeat(fetched.position - spans.start, counts) + ordered.start
        if order is not None:
            position[order] = position.copy()
        return Fetched(fetched.buffer, position)

    def fetch_equal(self, length: int, out: Bytes | None = None) -> Bytes:
        """Read ranges that all have this length, as the rows of one array."""
        out = np.empty((len(self), length), np.uint8) if out is None else out
        order = self._storage_order()
        if order is None and len(self) <= self._count_reads(self.reader.gap) * _WORTH_MERGING:
            return self._read_into(out)
        ordered = self if order is None else self[order]
        first, spans = ordered._merged(self.reader.gap)
        if order is None and len(touching := self._merged(None)[1]) <= len(spans) * _WORTH_MERGING:
            return touching._read_into(out)
        bounds = np.append(first, len(self))
        # The gaps inside merged spans can be a thousand times larger than the ranges, so only a few
        # spans are held in memory at once.
        for batch in batches(spans.size, self.reader.batch_bytes):
            fetched = spans[batch]._read(0)
            inside = slice(bounds[batch.start], bounds[batch.stop])
            counts = np.diff(bounds[batch.start : batch.stop + 1])
            shift = np.repeat(fetched.position - spans.start[batch], counts)
            rows = gather(fetched.buffer, ordered.start[inside] + shift, length)
            out[inside if order is None else order[inside]] = rows
        return out

    def payloads(self) -> list[memoryview]:
        """Read all the ranges, and return a memoryview of each."""
        return self.fetch().views(self.size)

    def loaded(self) -> Extents:
        """Read all the ranges, and return extents that point into the copy in memory."""
        if isinstance(self.reader, MemoryReader):
            return self
        fetched = self.fetch()
        reader = MemoryReader(self.reader.location, fetched.buffer.data)
        return replace(self, reader=reader, start=fetched.position)

    def _storage_order(self) -> Ints | None:
        """Return the order that sorts the ranges by object and offset, or ``None`` if sorted."""
        ascending = self.start[1:] >= self.start[:-1]
        if len(self.keys) > 1:
            step = np.diff(self.file)
            ascending = (step > 0) | ((step == 0) & ascending)
        return None if ascending.all() else np.lexsort((self.start, self.file))

    def _count_reads(self, gap: int) -> int:
        """Count the reads needed for sorted ranges, if those within ``gap`` bytes are merged."""
        apart = self.start[1:] > self.start[:-1] + self.size[:-1] + gap
        if len(self.keys) > 1:
            apart |= self.file[1:] != self.file[:-1]
        return 1 + int(np.count_nonzero(apart))

    def _merged(self, gap: int | None) -> tuple[Ints, Extents]:
        """Join sorted ranges into spans; return each span's first range, and the spans.

        With no ``gap``, only ranges that meet exactly are joined, and overlapping ones are not.
        """
        end = self.start + self.size
        opens = np.ones(len(self), bool)
        opens[1:] = self.start[1:] != end[:-1] if gap is None else self.start[1:] > end[:-1] + gap
        # A span ends at each megabyte, so that it stays small and stores can work in parallel.
        opens[1:] |= self.start[1:] >> 20 != self.start[:-1] >> 20
        if len(self.keys) > 1:
            opens[1:] |= self.file[1:] != self.file[:-1]
        first = np.flatnonzero(opens)
        start = self.start[first]
        size = np.maximum.reduceat(end, first) - start
        return first, Extents(self.reader, self.keys, self.file[first], start, size)

    def _read(self, headroom: int) -> Fetched:
        ends = np.cumsum(self.size) + headroom
        buffer = np.empty(ends[-1], np.uint8)
        self._read_into(buffer[headroom:])
        return Fetched(buffer, ends - self.size)

    def _read_into(self, out: Bytes) -> Bytes:
        self.reader.read_into(Ranges(self.keys, self.file, self.start, self.size), out.reshape(-1))
        return out


def gather(buffer: Bytes | memoryview, position: Ints, length: int) -> Bytes:
    """Copy ``length`` bytes from each position of a flat buffer into the rows of a new array."""
    if length > 1 << 20:
        return np.stack([np.frombuffer(buffer, np.uint8, length, start) for start in position])
    item = np.dtype(f"u{length}" if length in (1, 2, 4, 8) else f"V{length}")
    windows = np.ndarray(len(buffer) - length + 1, item, buffer, strides=(1,))
    return windows[position].view(np.uint8).reshape(len(position), length)


def batches(sizes: Ints, limit: int) -> Iterator[slice]:
    """Group consecutive items into batches of about ``limit`` in total size, none empty."""
    for low, high in pairwise(run_bounds((np.cumsum(sizes) - sizes) // limit).tolist()):
        yield slice(low, high)

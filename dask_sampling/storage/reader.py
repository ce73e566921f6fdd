"""The interface through which all stored bytes are read, and the meter that counts them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import IO, Self

import numpy as np
import numpy.typing as npt

from dask_sampling.errors import MissingFileError, StorageError
from dask_sampling.plan.request import Ints
from dask_sampling.storage.location import Location

Bytes = npt.NDArray[np.uint8]


@dataclass
class Meter:
    """What one read cost, and which version of each file answered it."""

    bytes_read: int = 0
    chunks_decoded: int = 0
    versions: dict[str, object] = field(default_factory=dict)


_current: ContextVar[Meter | None] = ContextVar("meter", default=None)


def current_meter() -> Meter:
    """Return the meter of the enclosing ``metered`` block, or a throwaway one outside any."""
    return _current.get() or Meter()


@contextmanager
def metered() -> Iterator[Meter]:
    meter = Meter()
    token = _current.set(meter)
    try:
        yield meter
    finally:
        _current.reset(token)


@contextmanager
def counting_native_reads() -> Iterator[None]:
    """Add the bytes that a C library reads on this thread to the meter. It needs Linux."""
    before = _thread_bytes_read()
    yield
    current_meter().bytes_read += _thread_bytes_read() - before


def _thread_bytes_read() -> int:
    try:
        with open("/proc/thread-self/io", "rb") as counters:
            return int(counters.readline().split()[1])
    except OSError:
        return 0


class FileChanged(StorageError):
    """A file or object has changed since it was opened, or since an earlier read."""


@dataclass(frozen=True)
class Version:
    """One state of an object: its size, and its modification times or ETag."""

    size: int
    tag: object


@dataclass(frozen=True)
class Piece:
    """One range to read: the bytes of the object ``key`` from ``start`` on, to fill ``room``."""

    key: str
    start: int
    room: memoryview

    @property
    def end(self) -> int:
        return self.start + len(self.room)


@dataclass(frozen=True)
class Ranges:
    """Range ``i`` is ``size[i]`` bytes at ``start[i]`` of the object ``keys[file[i]]``."""

    keys: Sequence[str]
    file: Ints
    start: Ints
    size: Ints

    @classmethod
    def one(cls, key: str, start: int, size: int) -> Ranges:
        return cls([key], np.zeros(1, np.int64), np.array([start]), np.array([size]))

    def used_keys(self) -> list[str]:
        return [self.keys[file] for file in np.unique(self.file).tolist()]

    def pieces(self, out: Bytes) -> Iterator[Piece]:
        """Yield each range with its place in ``out``, where they lie back to back."""
        room = out.data
        columns = (self.file.tolist(), self.start.tolist(), self.size.tolist())
        for file, start, size in zip(*columns, strict=True):
            yield Piece(self.keys[file], start, room[:size])
            room = room[size:]


class Reader(ABC):
    """Reads the objects (files, URLs or zip members) at a location, for one task.

    The reader pins each object: it remembers the first version that it sees, and raises
    ``FileChanged`` if it later sees another.

    Methods return ``None`` only for an object that does not exist. Every other failure raises.
    """

    #: Ranges that are at most this many bytes apart are cheaper to read as one.
    gap: int = 4096
    #: How much to ask for in one call: enough to hide latency, little enough to bound memory.
    batch_bytes: int = 8 << 20
    #: Whether it is faster to fetch a whole object at once than to ask for its size first.
    prefers_whole: bool = False

    def __init__(self, location: Location) -> None:
        self.location = location
        self.meter = current_meter()
        self.pinned: dict[str, Version] = {}

    @abstractmethod
    def versions(self, keys: Sequence[str]) -> list[Version | None]:
        """Return and ``pin`` each object's current version. A folder gives ``None``."""

    @abstractmethod
    def read_whole(self, keys: Sequence[str]) -> list[bytes | None]:
        """Return all the bytes of each object."""

    @abstractmethod
    def read_into(self, ranges: Ranges, out: Bytes) -> None:
        """Fill ``out`` with the ranges, back to back. A short or missing object raises."""

    def versions_before(self, keys: Sequence[str], wanted: range) -> list[Version | None]:
        """Like ``versions``, with a hint that the range ``wanted`` of each object is read next.

        A range that starts below 0 counts from the end.
        """
        return self.versions(keys)

    def own_version(self, likely: Sequence[str]) -> Version | None:
        """Return the version of the location itself, with a hint at the objects read next."""
        return self.versions([""])[0]

    def will_confirm(self, key: str) -> None:  # noqa: B027
        """Hint that only ranges of pinned objects are left to read before ``key`` is confirmed."""

    def names(self, key: str, limit: int) -> list[str]:
        """Return at most ``limit`` names directly below ``key``; none if it cannot be listed."""
        return []

    def confirm(self, keys: Iterable[str]) -> None:
        """Raise unless these pinned objects, and all that were read in ranges, are unchanged."""
        for key in keys:
            self.require(key)

    def close(self) -> None:  # noqa: B027
        """Release what the reader holds."""

    def pin(self, key: str, version: Version) -> Version:
        if self.pinned.setdefault(key, version) != version:
            raise self.changed(key)
        return version

    def require(self, key: str) -> Version:
        """Return the current version of an object that must exist."""
        (version,) = self.versions([key])
        if version is None:
            raise self.missing(key)
        return version

    def read(self, key: str, start: int, size: int) -> bytes:
        """Return one range, cut short where the object ends."""
        end = (self.pinned.get(key) or self.require(key)).size
        out = np.empty(max(0, min(size, end - start)), np.uint8)
        if out.size:
            self.read_into(Ranges.one(key, start, out.size), out)
        return out.tobytes()

    def download(self, key: str, file: IO[bytes]) -> None:
        """Write all of a pinned object to an empty file."""
        for start in range(0, self.pinned[key].size, self.batch_bytes):
            file.write(self.read(key, start, self.batch_bytes))

    def changed(self, key: str) -> FileChanged:
        return FileChanged(
            f"{self.location.name(key)} changed while it was being read. Open it again when "
            "nothing is writing to it."
        )

    def missing(self, key: str) -> MissingFileError:
        return MissingFileError(
            f"{self.location.name(key)} does not exist. If it did when it was opened, it has been "
            "deleted or renamed, or this process cannot see it: every worker of a cluster needs "
            "the file at the same path, or a URL."
        )

    def truncated(self, key: str) -> StorageError:
        return StorageError(
            f"{self.location.name(key)} ends before the data that it should hold: it is truncated "
            "or corrupt. Copy or write it again."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class MemoryReader(Reader):
    """Reads bytes in memory. Every key gives the same bytes, which match any pinned version."""

    gap = 0

    def __init__(self, location: Location, content: bytes | memoryview) -> None:
        super().__init__(location)
        self._content = memoryview(content)

    def versions(self, keys: Sequence[str]) -> list[Version | None]:
        return [self.pinned.setdefault(key, Version(len(self._content), None)) for key in keys]

    def read_whole(self, keys: Sequence[str]) -> list[bytes | None]:
        return [bytes(self._content) for _ in keys]

    def read_into(self, ranges: Ranges, out: Bytes) -> None:
        for piece in ranges.pieces(out):
            if piece.start < 0 or piece.end > len(self._content):
                raise self.truncated(piece.key)
            piece.room[:] = self._content[piece.start : piece.end]

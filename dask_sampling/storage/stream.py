"""A seekable file object over a reader, for libraries that parse a file themselves."""

from __future__ import annotations

import gc
import io
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from dask_sampling.errors import SamplingError
from dask_sampling.storage.reader import Reader

_BLOCK = 1 << 16
_BLOCKS_KEPT = 64
_YOUNG_OBJECTS = 10_000


class ReaderStream(io.RawIOBase):
    """A file object that caches blocks, because parsers make many small reads of nearby bytes."""

    def __init__(self, reader: Reader, key: str = "", *, is_cached: bool = True) -> None:
        super().__init__()
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._reader, self._key, self._is_cached = reader, key, is_cached
        self._size = (reader.pinned.get(key) or reader.require(key)).size
        self._position = 0
        #: The first failed read. Parsers hide errors, or mistake them for a missing member.
        self.failure: SamplingError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._blocks.clear()
        super().close()

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("negative position")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer).cast("B")
        start, size = self._position, min(len(room), self._size - self._position)
        if size <= 0:
            return 0
        if size >= _BLOCK or not self._is_cached:
            room[:size] = self._fetch(start, size)
        else:
            numbers = range(start // _BLOCK, (start + size - 1) // _BLOCK + 1)
            content = b"".join(map(self._block, numbers))
            room[:size] = content[start % _BLOCK : start % _BLOCK + size]
        self._position += size
        return size

    def _block(self, number: int) -> bytes:
        if number not in self._blocks:
            self._blocks[number] = self._fetch(number * _BLOCK, _BLOCK)
            if len(self._blocks) > _BLOCKS_KEPT:
                self._blocks.popitem(last=False)
        self._blocks.move_to_end(number)
        return self._blocks[number]

    def _fetch(self, start: int, size: int) -> bytes:
        try:
            with collection_paused() if self._reader.location.remote else nullcontext():
                return self._reader.read(self._key, start, size)
        except SamplingError as error:
            self.failure = self.failure or error
            raise


class _Pauses:
    """Counts the threads that need the garbage collector off, as it is shared by all threads."""

    def __init__(self) -> None:
        self._lock, self._count, self._resume = threading.RLock(), 0, False

    def begin(self) -> None:
        with self._lock:
            if not self._count:
                self._resume = gc.isenabled()
                gc.disable()
            self._count += 1

    def end(self) -> None:
        with self._lock:
            self._count = max(0, self._count - 1)
            if self._resume and not self._count:
                gc.enable()
        # Overlapping pauses could keep the collector off for ever, so collect here, where it is
        # safe.
        if self._resume and self._count and gc.get_count()[0] > _YOUNG_OBJECTS:
            gc.collect(1)

    def end_all(self) -> None:
        """Forget the pauses of threads that a forked child does not inherit."""
        if self._resume and self._count:
            gc.enable()
        self._lock, self._count = threading.RLock(), 0


_pauses = _Pauses()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pauses.end_all)


@contextmanager
def collection_paused() -> Iterator[None]:
    """Keep the garbage collector from running on the network thread.

    h5py reads a stream under its lock. A collection on the network thread that frees an h5py object
    would wait for that lock, while h5py waits for the network thread.
    """
    _pauses.begin()
    try:
        yield
    finally:
        _pauses.end()

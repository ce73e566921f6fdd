"""Reads through ``simplecache::``, ``filecache::`` and ``blockcache::``, from copies on disk.

fsspec's own caches name a copy after its path alone, and expose it while it is half written. So
their copies of chunks or blocks may be of different versions. Here the name of a copy includes the
version.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

import numpy as np

from dask_sampling.errors import ArgumentError, SamplingError, StorageError
from dask_sampling.storage.cache import IndexCache
from dask_sampling.storage.local import LocalReader
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Bytes, Meter, Ranges, Reader, Version
from dask_sampling.storage.remote.chains import FirstLink

_WHOLE, _BLOCK = 1 << 62, 1 << 20
#: The size of the blocks in which each kind of cache copies an object.
CACHES = {"simplecache": _WHOLE, "filecache": _WHOLE, "blockcache": _BLOCK, "cached": _BLOCK}
_locks: IndexCache[threading.Lock] = IndexCache(64)


@dataclass(frozen=True)
class _CachedRange:
    """A byte range of an object, and the path of its copy inside the cache."""

    key: str
    start: int
    size: int
    name: str


class CopyReader(Reader):
    """Reads from the cache. It asks ``origin`` for versions, and for blocks not yet cached."""

    def __init__(self, location: Location, link: FirstLink, origin: Reader) -> None:
        super().__init__(location)
        if link.options.get("compression"):
            raise ArgumentError(
                f"{location.name()} cannot be unpacked into the cache. Unpack the file yourself."
            )
        self._origin, self.pinned, self.batch_bytes = origin, origin.pinned, origin.batch_bytes
        self._source, self._block_bytes = origin.location.digest(), CACHES[link.protocol]
        storage = link.options.get("cache_storage", "TMP")
        # Of several folders, fsspec writes to the last.
        storage = storage[-1] if isinstance(storage, list | tuple) else storage
        self._folder = Path(_temporary().name if storage == "TMP" else Location.of(storage).url)
        self._mode = link.options.get("cache_storage_mode") or 0o777

    def versions(self, keys: Sequence[str]) -> list[Version | None]:
        return self._origin.versions(keys)

    def read_whole(self, keys: Sequence[str]) -> list[bytes | None]:
        found = zip(keys, self.versions(keys), strict=True)
        return [None if each is None else self.read(key, 0, each.size) for key, each in found]

    def read_into(self, ranges: Ranges, out: Bytes) -> None:
        versions = [self.pinned.get(key) or self.require(key) for key in ranges.used_keys()]
        if any(version.tag is None for version in versions):
            # Without an ETag or a time, a stale copy could not be recognised, so nothing is cached.
            self._origin.read_into(ranges, out)
            return
        blocks, in_copies = self._in_blocks(ranges)
        if self._lacking(blocks):
            self._copy(blocks)
        copies = LocalReader(Location(str(self._folder)))
        copies.meter = Meter()  # only what is fetched counts
        try:
            copies.read_into(in_copies, out)
        except StorageError:
            # The cache has been cleared meanwhile, or a copy damaged. The next read copies again.
            for block in blocks:
                with suppress(OSError):
                    os.remove(self._folder / block.name)
            self._origin.read_into(ranges, out)

    def names(self, key: str, limit: int) -> list[str]:
        return self._origin.names(key, limit)

    def confirm(self, keys: Iterable[str]) -> None:
        self._origin.confirm(keys)

    def _in_blocks(self, ranges: Ranges) -> tuple[list[_CachedRange], Ranges]:
        """Return the blocks that ranges touch, and the same bytes as ranges of their copies."""
        numbers: dict[tuple[str, int], int] = {}
        parts, step = [], self._block_bytes
        columns = (ranges.file.tolist(), ranges.start.tolist(), ranges.size.tolist())
        for file, start, size in zip(*columns, strict=True):
            key, end = ranges.keys[file], start + size
            if start < 0 or end > self.pinned[key].size:
                raise self.truncated(key)
            for low in range(start - start % step, end, step):
                number, first = numbers.setdefault((key, low), len(numbers)), max(start, low)
                parts.append((number, first - low, min(end, low + step) - first))
        blocks = [self._block(key, low) for key, low in numbers]
        table = np.array(parts, np.int64).reshape(-1, 3)
        return blocks, Ranges([block.name for block in blocks], *table.T)

    def _block(self, key: str, start: int) -> _CachedRange:
        version = self.pinned[key]
        size = min(self._block_bytes, version.size - start)
        name = f"{_hashed(self._source, key)}/{_hashed(version)}.{start}.{size}"
        return _CachedRange(key, start, size, name)

    def _lacking(self, blocks: list[_CachedRange]) -> list[_CachedRange]:
        return [block for block in blocks if not (self._folder / block.name).exists()]

    def _copy(self, blocks: list[_CachedRange]) -> None:
        # Tasks that start on one file wait for a single download.
        with _locks.get(blocks[0].name, threading.Lock):
            batch: list[_CachedRange] = []
            room = self.batch_bytes
            for block in self._lacking(blocks):
                if block.size > self.batch_bytes:
                    with self._new_copy(block) as file:
                        self._origin.download(block.key, file)
                        self._origin.confirm([])
                    continue
                if block.size > room:
                    self._copy_together(batch)
                    batch, room = [], self.batch_bytes
                batch.append(block)
                room -= block.size
            if batch:
                self._copy_together(batch)

    def _copy_together(self, blocks: list[_CachedRange]) -> None:
        keys, files = np.unique([block.key for block in blocks], return_inverse=True)
        starts, sizes = np.array([(block.start, block.size) for block in blocks]).T
        ranges, out = Ranges(keys.tolist(), files, starts, sizes), np.empty(sizes.sum(), np.uint8)
        self._origin.read_into(ranges, out)
        self._origin.confirm([])
        for block, piece in zip(blocks, ranges.pieces(out), strict=True):
            with self._new_copy(block) as file:
                file.write(piece.room)

    @contextmanager
    def _new_copy(self, block: _CachedRange) -> Iterator[IO[bytes]]:
        """Yield a temporary file, and rename it to the block's cached copy once it is complete."""
        path = self._folder / block.name
        draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
        try:
            self._folder.mkdir(self._mode, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            _remove_other_versions(path)
            with open(draft, "wb") as file:
                yield file
            # Another process may have removed the draft or, on Windows, hold its own copy open.
            with suppress(FileNotFoundError, PermissionError):
                os.replace(draft, path)
        except SamplingError:
            raise
        except OSError as error:
            raise StorageError(
                f"{self.location.name(block.key)} cannot be copied to {self._folder}: "
                f"{error.strerror or error}. Choose another cache_storage."
            ) from error
        finally:
            with suppress(OSError):
                draft.unlink()


def _remove_other_versions(copy: Path) -> None:
    version = copy.name.partition(".")[0]
    # An empty marker file, named after the version, saves listing the folder for every block.
    if (mark := copy.with_name(version)).exists():
        return
    for other in copy.parent.iterdir():
        if not other.name.startswith(version):
            with suppress(OSError):
                other.unlink()
    mark.touch()


def _hashed(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    """Return the cache that lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="dask-sampling-", ignore_cleanup_errors=True)

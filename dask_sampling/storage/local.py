"""Reads local files with ``pread``. A memory map would kill the process on a truncated file."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Sequence
from itertools import islice, repeat

import numpy as np

from dask_sampling.errors import StorageError
from dask_sampling.storage.reader import Bytes, Reader, Request, Version

_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_ABSENT = (FileNotFoundError, NotADirectoryError)
# Below this mean size a range costs less as a new bytes object than as a slice of the output.
_SMALL_RANGE = 8192
_CLOCK_TICK_NS = 11_000_000


class LocalReader(Reader):
    """Opens a file for each call, so that no handle outlives it."""

    def versions(self, keys: Sequence[str]) -> list[Version | None]:
        return [self._version(key) for key in keys]

    def read_whole(self, keys: Sequence[str]) -> list[bytes | None]:
        return [self._whole(key) for key in keys]

    def read_into(self, requests: Sequence[Request], out: Bytes) -> None:
        filled = 0
        for request in requests:
            size = sum(request.sizes)
            try:
                self._read_request(request, out[filled : filled + size])
            except _ABSENT:
                raise self.missing(request.key) from None
            except StorageError:
                raise
            except OSError as error:
                raise self._unreadable(request.key, error) from error
            filled += size
        self.meter.bytes_read += filled

    def names(self, key: str, limit: int) -> list[str]:
        try:
            with os.scandir(self._path(key)) as entries:
                return sorted(entry.name for entry in islice(entries, limit))
        except OSError:
            return []

    def _path(self, key: str) -> str:
        return f"{self.location.url}/{key}" if key else self.location.url

    def _version(self, key: str) -> Version | None:
        try:
            status = os.stat(self._path(key))
        except _ABSENT:
            return None
        except (OSError, ValueError) as error:
            raise self._unreadable(key, error) from error
        return self.pin(key, _version_of(status)) if stat.S_ISREG(status.st_mode) else None

    def _whole(self, key: str) -> bytes | None:
        try:
            with open(self._path(key), "rb", buffering=0) as file:
                content, status = file.readall(), os.fstat(file.fileno())
        except (*_ABSENT, IsADirectoryError):
            return None
        except (OSError, ValueError) as error:
            raise self._unreadable(key, error) from error
        self.pin(key, _version_of(status))
        self.meter.bytes_read += len(content)
        return content

    def _read_request(self, request: Request, out: Bytes) -> None:
        descriptor = os.open(self._path(request.key), _READ_ONLY)
        try:
            if len(request.starts) > 1 and _is_cold(descriptor, request.starts):
                for start, size in zip(request.starts, request.sizes, strict=True):
                    os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)
            complete = _read_ranges(descriptor, request, out)
            # Checked afterwards, so that a write during the reads shows too.
            self.pin(request.key, _version_of(os.fstat(descriptor)))
        finally:
            os.close(descriptor)
        if not complete:
            raise self.truncated(request.key)

    def _unreadable(self, key: str, error: Exception) -> StorageError:
        cause = getattr(error, "strerror", None) or error
        return StorageError(f"{self.location.name(key)} cannot be read: {cause}.")


def wait_out_clock_tick(path: str) -> None:
    """Wait until a new write would give a just-written file another modification time."""
    try:
        age = time.time_ns() - os.stat(path).st_mtime_ns
    except (OSError, ValueError):
        return
    if 0 <= age < _CLOCK_TICK_NS:
        time.sleep((_CLOCK_TICK_NS - age) / 1e9)


def _version_of(status: os.stat_result) -> Version:
    # The change time gives away a copy that restored the modification time. The inode number is
    # left out, as machines that mount one file system need not agree on it.
    return Version(status.st_size, (status.st_mtime_ns, status.st_ctime_ns))


def _is_cold(descriptor: int, starts: list[int]) -> bool:
    """Tell from a few probes whether the ranges are worth announcing to the kernel."""
    if not hasattr(os, "posix_fadvise"):
        return False
    if not hasattr(os, "RWF_NOWAIT"):
        return True
    probe = [bytearray(1)]
    try:
        for start in starts[:: -max(32, len(starts) // 8)]:
            os.preadv(descriptor, probe, start, os.RWF_NOWAIT)
    except OSError:
        return True
    return False


def _read_ranges(descriptor: int, request: Request, out: Bytes) -> bool:
    """Fill ``out``; return false if the file ends first."""
    if out.size < _SMALL_RANGE * len(request.sizes) and hasattr(os, "pread"):
        content = b"".join(map(os.pread, repeat(descriptor), request.sizes, request.starts))
        if len(content) == out.size:
            out[:] = np.frombuffer(content, np.uint8)
            return True
    room = out.data
    for start, size in zip(request.starts, request.sizes, strict=True):
        # One call may give less than was asked: Linux stops at 2 GiB.
        while size:
            count = _read_at(descriptor, room[:size], start)
            if not count:
                return False
            room, start, size = room[count:], start + count, size - count
    return True


def _read_at(descriptor: int, room: memoryview, start: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [room], start)
    os.lseek(descriptor, start, os.SEEK_SET)
    content = os.read(descriptor, min(len(room), 1 << 30))
    room[: len(content)] = content
    return len(content)

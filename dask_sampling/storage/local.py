"""Reads local files with ``pread``. A memory map would kill the process on a truncated file."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import cast

import numpy as np

from dask_sampling.errors import StorageError
from dask_sampling.plan.request import Ints, run_bounds
from dask_sampling.storage.io_submit import read_batch
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Bytes, Ranges, Reader, Version

_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_ABSENT = (FileNotFoundError, NotADirectoryError)
# This is small, because every thread of the scheduler may hold this many files open.
_FILES_AT_ONCE = 12
_CLOCK_TICK_NS = 11_000_000
# Up to this many ranges are quicker to read one by one than in a batch.
_FEW_RANGES = 12
_RANGES_PER_PROBE = 128
#: When a file was modified, and when its status changed.
_Times = tuple[int, int]


class LocalReader(Reader):
    """Reads a local file or folder. Each call opens and closes its files, so none stays open."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._absent: set[str] = set()

    def versions(self, keys: Sequence[str]) -> list[Version | None]:
        return [self._version(key) for key in keys]

    def read_whole(self, keys: Sequence[str]) -> list[bytes | None]:
        return [self._whole(key) for key in keys]

    def read_into(self, ranges: Ranges, out: Bytes) -> None:
        places, bounds = np.cumsum(ranges.size) - ranges.size, run_bounds(ranges.file)
        for first in range(0, len(bounds) - 1, _FILES_AT_ONCE):
            edges = bounds[first : first + _FILES_AT_ONCE + 1]
            keys = [ranges.keys[file] for file in ranges.file[edges[:-1]].tolist()]
            some = slice(edges[0], edges[-1])
            with self._opened(keys) as descriptors:
                each = np.repeat(descriptors, edges[1:] - edges[:-1])
                short = OpenRanges(each, ranges.start[some], ranges.size[some], places[some]).read(
                    out
                )
            if short is not None:
                raise self.truncated(keys[descriptors.index(short)])
        self.meter.bytes_read += out.size

    def read(self, key: str, start: int, size: int) -> bytes:
        end = (self.pinned.get(key) or self.require(key)).size
        content = bytearray(max(0, min(size, end - start)))
        with self._opened([key]) as (descriptor,):
            complete = read_range(descriptor, start, memoryview(content))
        if not complete:
            raise self.truncated(key)
        self.meter.bytes_read += len(content)
        return bytes(content)

    def names(self, key: str, limit: int) -> list[str]:
        try:
            with os.scandir(self._path(key)) as entries:
                return sorted(entry.name for entry in islice(entries, limit))
        except OSError:
            return []

    def written_since(self, time_ns: int) -> list[str]:
        """Return the files, of those that were asked for, that have changed since a time.

        A missing file may have been deleted since then if its folder has changed, so that folder
        is returned too.
        """
        changed_at = {key: cast(_Times, seen.tag)[1] for key, seen in self.pinned.items()}
        for folder in {key.rpartition("/")[0] for key in self._absent}:
            while folder and not os.path.isdir(self._path(folder)):
                folder = folder.rpartition("/")[0]
            with suppress(OSError):
                changed_at[folder] = os.stat(self._path(folder)).st_ctime_ns
        # A time in the future comes from a file server whose clock is ahead, so it is ignored.
        span = range(time_ns + 1, time.time_ns())
        return [key for key, moment in changed_at.items() if moment in span]

    def _path(self, key: str) -> str:
        return f"{self.location.url}/{key}" if key else self.location.url

    def _version(self, key: str) -> Version | None:
        try:
            status = os.stat(self._path(key))
        except _ABSENT:
            self._absent.add(key)
            return None
        except (OSError, ValueError) as error:
            raise self._unreadable(key, error) from error
        return self.pin(key, _version_of(status)) if stat.S_ISREG(status.st_mode) else None

    def _whole(self, key: str) -> bytes | None:
        try:
            with open(self._path(key), "rb", buffering=0) as file:
                content, status = file.readall(), os.fstat(file.fileno())
        except _ABSENT:
            self._absent.add(key)
            return None
        except (OSError, ValueError) as error:
            # On Windows, opening a folder raises PermissionError.
            if os.path.isdir(self._path(key)):
                return None
            raise self._unreadable(key, error) from error
        self._pin_open(key, status)
        self.meter.bytes_read += len(content)
        return content

    @contextmanager
    def _opened(self, keys: list[str]) -> Iterator[list[int]]:
        descriptors: list[int] = []
        key = keys[0]
        try:
            for key in keys:
                descriptors.append(os.open(self._path(key), _READ_ONLY))
            yield descriptors
            # Checked afterwards, so that a write during the reads shows too.
            statuses = [os.fstat(descriptor) for descriptor in descriptors]
        except _ABSENT:
            raise self.missing(key) from None
        except (OSError, OverflowError) as error:
            raise self._unreadable(key, error) from error
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        for key, status in zip(keys, statuses, strict=True):
            self._pin_open(key, status)

    def _pin_open(self, key: str, status: os.stat_result) -> None:
        """Pin the version of a file that has been read, as ``stat`` tells it."""
        opened = _version_of(status)
        if opened == self.pinned.get(key):
            return
        # On Windows, stat and fstat give different change times for one unchanged file.
        named = self._version(key)
        if named is None:
            self.pin(key, opened)
        elif (named.size, cast(_Times, named.tag)[0]) != (status.st_size, status.st_mtime_ns):
            raise self.changed(key)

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
    # The status change time reveals a copy that restored the modification time. The inode number is
    # left out, because machines that mount one file system need not agree on it.
    return Version(status.st_size, (status.st_mtime_ns, status.st_ctime_ns))


@dataclass(frozen=True)
class OpenRanges:
    """Ranges of open files.

    Range ``i`` is ``sizes[i]`` bytes at ``starts[i]`` of the file ``descriptors[i]``, and goes to
    offset ``places[i]`` of the output.
    """

    descriptors: Ints
    starts: Ints
    sizes: Ints
    places: Ints

    def __getitem__(self, which: slice | np.ndarray) -> OpenRanges:
        return OpenRanges(
            self.descriptors[which], self.starts[which], self.sizes[which], self.places[which]
        )

    def read(self, out: Bytes) -> int | None:
        """Fill ``out``, and return the descriptor of any file that ends too early."""
        left = self
        if len(self.starts) > _FEW_RANGES:
            if self._is_cold():
                self._prefetch()
            # An incomplete range is read again by itself, which raises the real error if there is
            # one.
            counts = read_batch(self.descriptors, self.starts, self.sizes, self.places, out)
            left = self[counts != self.sizes]
        whole = out.data
        for (descriptor, start, size), place in zip(
            left._listed(), left.places.tolist(), strict=True
        ):
            if not read_range(descriptor, start, whole[place : place + size]):
                return descriptor
        return None

    def _is_cold(self) -> bool:
        """Tell whether the data is outside the page cache, by reading a byte of a few ranges."""
        if not hasattr(os, "posix_fadvise"):
            return False
        before = _blocks_from_disk()
        for descriptor, start, _ in self[
            :: -max(_RANGES_PER_PROBE, len(self.starts) // 16)
        ]._listed():
            os.pread(descriptor, 1, start)
        return _blocks_from_disk() > before

    def _prefetch(self) -> None:
        """Tell the kernel what is coming, so that the disk works on many ranges at once."""
        for descriptor, start, size in self._listed():
            if size:  # a size of 0 would mean the rest of the file
                os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)

    def _listed(self) -> zip[tuple[int, int, int]]:
        return zip(
            self.descriptors.tolist(), self.starts.tolist(), self.sizes.tolist(), strict=True
        )


def read_range(descriptor: int, start: int, room: memoryview) -> bool:
    """Fill ``room``; return false if the file ends first."""
    # One call may give less than was asked: Linux stops at 2 GiB.
    while len(room):
        if hasattr(os, "preadv"):
            count = os.preadv(descriptor, [room], start)
        else:
            os.lseek(descriptor, start, os.SEEK_SET)
            content = os.read(descriptor, min(len(room), 1 << 30))
            count = len(content)
            room[:count] = content
        if not count:
            return False
        room, start = room[count:], start + count
    return True


def _blocks_from_disk() -> int:
    """Return how many blocks this thread has read from the disk, not from the page cache."""
    import resource  # not on Windows

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_inblock

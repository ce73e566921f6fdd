"""NumPy arrays as sources: by path where a memory map is sure to be its file, else in place."""

from __future__ import annotations

import mmap
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.errors import StorageError
from dask_sampling.formats.fallback import HandleSource
from dask_sampling.formats.npy import FlatSource, row_chunks
from dask_sampling.formats.source import ArraySource
from dask_sampling.formats.stored import Address, StoredSource
from dask_sampling.plan.request import Box, Points
from dask_sampling.storage.local import LocalReader, wait_out_clock_tick
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Reader


def source_of_numpy(array: np.ndarray) -> ArraySource:
    """Return the source of an array, a memory map, or a view of either."""
    root = mapped_root(array)
    if root is None:
        return HandleSource(array, "the array is in memory")
    return _by_path(array) or MappedHandle(array, root)


def mapped_root(array: Any) -> np.memmap | None:
    """Return the ``np.memmap`` that an array is, or is a view of."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


@dataclass(frozen=True)
class MappedFile(FlatSource):
    """The bytes of a file that a read-only map showed when it was opened."""

    def token(self) -> str:
        # One file has many views.
        return repr((super().token(), self.offset, self.shape, self.dtype, self.fortran))

    def look_up(self, reader: Reader) -> StoredSource:
        reader.require("")
        # There is no header to tell where the array now is.
        raise StorageError(
            f"{self.address} has been changed, replaced or truncated since its memory map was "
            "opened as a dask array. Map it again."
        )


class MappedHandle(HandleSource):
    """A map that is read in place. Touching it past its file's end would kill the process."""

    def __init__(self, array: np.ndarray, root: np.memmap) -> None:
        super().__init__(array, "the memory map is writable, strided, or not known to be its file")
        self._root = root

    def read_points(self, points: Points) -> np.ndarray:
        self._require_whole_file()
        return super().read_points(points)

    def read_box(self, box: Box) -> np.ndarray:
        self._require_whole_file()
        # A view would be read after the check.
        return super().read_box(box).copy()

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the view's values travel, not all that is mapped.
        return HandleSource, (np.asarray(self.array), self.reason)

    def _require_whole_file(self) -> None:
        root, mapping = self._root, self._root.base
        if isinstance(mapping, mmap.mmap) and mapping.size() < root.offset + root.nbytes:
            raise StorageError(
                f"{root.filename or 'The file'} has been truncated since it was memory-mapped. "
                "Write it and map it again."
            )


def _by_path(array: np.ndarray) -> MappedFile | None:
    flags = array.flags
    if array.dtype.hasobject or not (array.size and (flags.c_contiguous or flags.f_contiguous)):
        return None
    with suppress(OSError):
        place = _read_only_place(array.ctypes.data)
        if place is None:
            return None
        wait_out_clock_tick(place.path)
        address = Address.seen_by(LocalReader(Location(place.path)))
        # The path may lead to another file by now.
        same = os.stat(place.path).st_ino == place.inode
        if same and place.offset + array.nbytes <= address.version.size:
            shape, fortran = array.shape, not flags.c_contiguous
            return MappedFile(
                address, shape, array.dtype, row_chunks(shape), None, place.offset, fortran
            )
    return None


@dataclass(frozen=True)
class _Place:
    path: str
    inode: int
    offset: int


def _read_only_place(address: int) -> _Place | None:
    """Ask Linux which file an address shows. A slice's ``.offset`` is still its parent's."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            start, stop = (int(edge, 16) for edge in line[: line.index(b" ")].split(b"-"))
            if start <= address < stop:
                _, mode, offset, _, inode, *path = line.rstrip(b"\n").split(maxsplit=5)
                # A writable map changes without a trace, and a private one differs from its file.
                if mode != b"r--s" or not path:
                    return None
                return _Place(os.fsdecode(path[0]), int(inode), int(offset, 16) + address - start)
    return None

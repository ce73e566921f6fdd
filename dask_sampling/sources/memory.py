"""Arrays that NumPy and SciPy give: in memory, mapped from a file, or counted out on demand.

A memory map is read by path where it is sure to be its file, and otherwise in place.
"""

from __future__ import annotations

import math
import mmap
import os
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.errors import ArgumentError, StorageError
from dask_sampling.plan.answers import Block, is_sparse, pick
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.request import Request, Shape
from dask_sampling.sources.flat import FlatArray, FlatSource
from dask_sampling.sources.source import Leaf, digest
from dask_sampling.sources.stored import Address
from dask_sampling.storage.local import LocalReader, wait_out_clock_tick
from dask_sampling.storage.location import Location

#: Dask lists every block's length, so a longer array gets longer and narrower blocks.
MOST_BLOCKS = 1 << 17


def source_of_numpy(array: np.ndarray) -> Leaf:
    """Return the source of an array, a memory map, or a view of either."""
    root = mapped_root(array)
    if root is None:
        return InMemory(array)
    return _by_path(array) or _MappedInPlace(array, root)


def mapped_root(array: Any) -> np.memmap | None:
    """Return the ``np.memmap`` that an array is, or is a view of."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


class InMemory(Leaf):
    """The caller's own array. A task that leaves the process takes its rows along."""

    reason = "the array is in memory"

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.grid, self.dtype = array, Grid.unchunked(array.shape), array.dtype
        self._token = uuid.uuid4().hex

    def token(self) -> str:
        return self._token

    def in_process(self) -> bool:
        return True

    def read(self, request: Request) -> np.ndarray:
        values: np.ndarray = request.pick(np.asarray(self.array))
        return values


class SparseInMemory(InMemory):
    """The caller's own SciPy matrix. Formats that have no lines are converted to CSR."""

    def __init__(self, matrix: Any) -> None:
        if matrix.ndim != 2:
            raise ArgumentError(f"A sparse array needs two axes, but has shape {matrix.shape}.")
        self.matrix = matrix if matrix.format == "csc" else matrix.tocsr()
        super().__init__(self.matrix)
        self.sparse = self.matrix.format
        self.grid = Grid(matrix.shape, (max(matrix.shape[0], 1), max(matrix.shape[1], 1)), (1, 1))

    def read(self, request: Request) -> Block:
        if self.sparse == "csr":
            return pick(request, self.matrix)
        values = pick(request.transposed((1, 0)), self.matrix.T)
        return values if is_sparse(values) else values.swapaxes(1, 2)

    def empty(self, shape: Shape) -> Block:
        return (type(self.matrix) if len(shape) == 2 else np.empty)(shape, dtype=self.dtype)

    def nbytes(self, shape: Shape) -> int:
        share = math.prod(shape) / max(1, math.prod(self.shape))
        return max(1, math.ceil(self.matrix.nnz * share)) * (self.dtype.itemsize + 4)

    def block_unit(self) -> Shape:
        return (1, self.chunks[1]) if self.sparse == "csr" else (self.chunks[0], 1)


class Range(Leaf):
    """A synthetic array whose every row holds its own position."""

    reason, dtype = None, np.dtype(np.int64)

    def __init__(self, shape: Shape) -> None:
        self.grid = Grid.unchunked(shape)

    def token(self) -> str:
        return f"range-{self.shape}"

    def revision(self) -> str | None:
        return "constant"

    def read(self, request: Request) -> np.ndarray:
        out = np.empty(request.shape, self.dtype)
        out.T[...] = np.add.outer(np.arange(request.size[0]), np.atleast_1d(request.starts[0]))
        return out

    def block_unit(self) -> Shape:
        return (max(1, -(-self.shape[0] // MOST_BLOCKS)), *(1 for _ in self.shape[1:]))


@dataclass(frozen=True, eq=False)
class _MappedFile(FlatSource):
    """The bytes of a file that a read-only map showed when it was opened."""

    def token(self) -> str:
        return digest(super().token(), self.array)  # one file has many views

    def look_up(self) -> Leaf:
        self.connect().require("")
        # There is no header to tell where the array now is.
        raise StorageError(
            f"{self.address} has been changed, replaced or truncated since its memory map was "
            "opened as a dask array. Map it again."
        )


class _MappedInPlace(InMemory):
    """A map that is read in place. Touching it past its file's end would kill the process."""

    reason = "the memory map is writable, strided, or not known to be its file"

    def __init__(self, array: np.ndarray, root: np.memmap) -> None:
        super().__init__(array)
        self._root = root

    def read(self, request: Request) -> np.ndarray:
        self._require_whole_file()
        values = super().read(request)
        # A view would be read after the check.
        return values if request.axes else values.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the view's values travel, not all that is mapped.
        return InMemory, (np.asarray(self.array),)

    def _require_whole_file(self) -> None:
        root, mapping = self._root, self._root.base
        if isinstance(mapping, mmap.mmap) and mapping.size() < root.offset + root.nbytes:
            raise StorageError(
                f"{root.filename or 'The file'} has been truncated since it was memory-mapped. "
                "Write it and map it again."
            )


def _by_path(array: np.ndarray) -> Leaf | None:
    flags = array.flags
    if array.dtype.hasobject or not (array.size and (flags.c_contiguous or flags.f_contiguous)):
        return None
    with suppress(OSError):
        place = _read_only_place(array.ctypes.data)
        if place is None:
            return None
        wait_out_clock_tick(place.path)
        location = Location(place.path)
        address = Address(location, "", "", LocalReader(location).require(""))
        # The path may lead to another file by now.
        same = os.stat(place.path).st_ino == place.inode
        if same and place.offset + array.nbytes <= address.version.size:
            flat = FlatArray("", place.offset, array.shape, array.dtype, not flags.c_contiguous)
            return _MappedFile.of(address, flat)
    return None


@dataclass(frozen=True)
class _MappedRange:
    path: str
    inode: int
    offset: int


def _read_only_place(address: int) -> _MappedRange | None:
    """Ask Linux which file an address shows. A slice's ``.offset`` is still its parent's."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            start, stop = (int(edge, 16) for edge in line[: line.index(b" ")].split(b"-"))
            if start <= address < stop:
                _, mode, offset, _, inode, *path = line.rstrip(b"\n").split(maxsplit=5)
                # A writable map changes without a trace, and a private one differs from its file.
                if mode != b"r--s" or not path:
                    return None
                return _MappedRange(
                    os.fsdecode(path[0]), int(inode), int(offset, 16) + address - start
                )
    return None

"""Reads ``.npz`` files: uncompressed members by byte range, and compressed ones as a stream."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import IO, Any

import numpy as np

from dask_sampling.errors import SamplingError, StorageError
from dask_sampling.formats.anndata import sparse_attributes
from dask_sampling.formats.node import Node
from dask_sampling.formats.npy import read_header
from dask_sampling.formats.registry import address_of
from dask_sampling.plan.boxes import fitted
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.request import Box, Request, Shape
from dask_sampling.sources.flat import FlatArray, FlatSource
from dask_sampling.sources.library import Slicer
from dask_sampling.sources.stored import Address, StoredSource
from dask_sampling.storage.archive import ArchiveReader
from dask_sampling.storage.reader import Bytes, Ranges, Reader, Version, metered
from dask_sampling.storage.stream import ReaderStream

_STEP_BYTES = 1 << 20
# What scipy.sparse.save_npz writes for a CSR or CSC matrix.
_SCIPY_MEMBERS = {"data.npy", "indices.npy", "indptr.npy", "format.npy", "shape.npy"}


def open_root(reader: Reader) -> AbstractContextManager[Node]:
    assert isinstance(reader, ArchiveReader)
    return nullcontext(NpzNode(reader))


class NpzNode(Node):
    """The file, or with a ``path`` one member. There are no groups, even if a name has slashes."""

    def __init__(self, archive: ArchiveReader, path: str = "") -> None:
        self._archive, self.location = archive, archive.location
        self.path, self.is_array = path, bool(path)

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        """Describe a matrix that SciPy saved as AnnData would."""
        if self.is_array or set(self._archive.members) - {"_is_array.npy"} != _SCIPY_MEMBERS:
            return {}
        kind, shape = (_open_member(self._archive, name) for name in ("format", "shape"))
        if kind.shape or kind.dtype.kind not in "SU" or shape.shape != (2,):
            return {}
        name = np.load(ReaderStream(self._archive, "format.npy")).astype(str)
        return sparse_attributes(str(name), shape.read_box((slice(0, 2),)))

    def source(self) -> StoredSource:
        return _open_member(self._archive, self.path)

    def child(self, path: str) -> Node | None:
        if self.is_array:
            return None
        for name in (path, path.strip("/"), path.removesuffix(".npy")):
            if f"{name}.npy" in self._archive.members:
                return NpzNode(self._archive, name)
        return self if path == "." else None

    def names(self, limit: int) -> list[str]:
        members = (name for name in self._archive.members if name.endswith(".npy"))
        return [] if self.is_array else sorted(name[:-4] for name in islice(members, limit))


def _open_member(archive: ArchiveReader, name: str) -> StoredSource:
    address = address_of(archive, name, f"{name}.npy")
    if archive.is_stored(address.key):
        array = read_header(ReaderStream(archive, address.key), archive, address)
        size = array.offset + math.prod(array.shape) * array.dtype.itemsize
        # A header that does not account for its whole member is most likely damaged.
        if size <= _STEP_BYTES or size != address.version.size:
            archive.verify(address.key)
        return FlatSource.of(address, array)
    with _inflating(archive, address) as inflated:
        array = read_header(inflated, archive, address)
    whole = tuple(max(length, 1) for length in array.shape)
    order = -1 if array.fortran else 1
    steps = fitted(array.shape[::order], _STEP_BYTES // max(array.dtype.itemsize, 1))[::order]
    return CompressedMember(address, Grid(array.shape, whole, steps), array.dtype, None, array)


@dataclass(frozen=True, eq=False)
class CompressedMember(StoredSource):
    """A compressed member. It counts as one chunk, so one task reads a sample in one pass."""

    array: FlatArray
    advice = "save it without compression, or convert it with to_zarr"

    def raw(self, reader: Reader, request: Request) -> np.ndarray:
        assert isinstance(reader, ArchiveReader)
        assert self.grid.blocks is not None
        # With its axes reversed, an array in Fortran order is in C order.
        step = -1 if self.array.fortran else 1
        axes, blocks = range(len(self.shape))[::step], self.grid.blocks[::step]
        array = FlatArray("", self.array.offset, self.shape[::step], self.dtype)
        with _inflating(reader, self.address) as stream, metered():
            member = _StreamReader(reader, stream)

            def getitem(box: Box) -> np.ndarray:
                return array.read(member, Request.of_box(box))[0, ...]

            slicer = Slicer(getitem, array.shape, self.dtype, blocks, str(self.address), 0)
            values = slicer.read(request.transposed(axes))
            # Deflate has no checksum of its own, and zipfile checks the member's only at its end.
            while stream.read(_STEP_BYTES):
                pass
        reader.meter.chunks_decoded += 1
        return values.transpose(0, *(axis + 1 for axis in axes))

    def block_unit(self) -> Shape:
        return (1,) * len(self.shape)


@contextmanager
def _inflating(archive: ArchiveReader, address: Address) -> Iterator[IO[bytes]]:
    outer = ReaderStream(archive.outer)
    try:
        with zipfile.ZipFile(outer) as file, file.open(address.key) as stream:
            yield stream
    except (SamplingError, MemoryError):
        raise
    except Exception as error:
        # zipfile and each of its codecs have errors of their own.
        raise outer.failure or StorageError(
            f"{address} is corrupt or unreadable: {error}. Copy or write it again."
        ) from error


class _StreamReader(Reader):
    """Reads ranges of a member while decompressing it. Seeking backwards starts over."""

    gap = 1 << 15
    batch_bytes = 2 << 20

    def __init__(self, archive: Reader, stream: IO[bytes]) -> None:
        super().__init__(archive.location)
        self._stream = stream

    def read_into(self, ranges: Ranges, out: Bytes) -> None:
        for piece in ranges.pieces(out):
            if piece.start < self._stream.tell():
                self._stream.seek(0)
            while (ahead := piece.start - self._stream.tell()) > 0:
                self._next(ahead)
            room = piece.room
            while room:
                content = self._next(len(room))
                room[: len(content)] = content
                room = room[len(content) :]

    def _next(self, wanted: int) -> bytes:
        content = self._stream.read(min(wanted, _STEP_BYTES))
        if not content:
            raise EOFError("it ends early")
        return content

    def versions(self, keys: Sequence[str]) -> list[Version | None]:
        raise AssertionError("a stream is read only in ranges")

    def read_whole(self, keys: Sequence[str]) -> list[bytes | None]:
        raise AssertionError("a stream is read only in ranges")

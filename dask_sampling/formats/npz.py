"""The members of an ``.npz`` file: stored ones by byte range, compressed ones as a stream."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import IO, Any

import numpy as np

from dask_sampling.errors import SamplingError, StorageError
from dask_sampling.formats.chunked import Access, ChunkedAccess, FlatAccess
from dask_sampling.formats.hierarchy import Node
from dask_sampling.formats.npy import NpyHeader, NpySource
from dask_sampling.formats.spans import Spans
from dask_sampling.formats.stored import Address, StoredSource
from dask_sampling.plan.layout import ChunkLayout
from dask_sampling.plan.request import Box, Points, Shape
from dask_sampling.storage.archive import ArchiveReader
from dask_sampling.storage.decoders import NotOnAllowList
from dask_sampling.storage.reader import Bytes, Ranges, Reader, Version
from dask_sampling.storage.stream import ReaderStream

_STEP_BYTES = 1 << 20
# What scipy.sparse.save_npz writes for a CSR or CSC matrix.
_SCIPY_MEMBERS = {"data.npy", "indices.npy", "indptr.npy", "format.npy", "shape.npy"}


def is_npz(archive: ArchiveReader) -> bool:
    if any(name.endswith(("zarr.json", ".zarray", ".zgroup")) for name in archive.members):
        return False
    return any(name.endswith(".npy") for name in archive.members)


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
        return {"encoding-type": f"{name}_matrix", "shape": shape.read_box((slice(0, 2),))}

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


def _open_member(archive: Reader, name: str) -> StoredSource:
    assert isinstance(archive, ArchiveReader)
    address = Address.seen_by(archive, name, f"{name}.npy")
    if archive.is_stored(address.key):
        return NpySource.open(archive, name, address.key)
    with _inflating(archive, address) as stream:
        header = NpyHeader.read(stream, str(address))
    if header.size + math.prod(header.shape) * header.dtype.itemsize > address.version.size:
        raise archive.truncated(address.key)
    whole = tuple(max(length, 1) for length in header.shape)
    return CompressedMember(address, header.shape, header.dtype, whole, None, header)


@dataclass(frozen=True)
class CompressedMember(StoredSource):
    """One storage chunk, so that one task reads all of a sample in one pass."""

    header: NpyHeader

    def raw(self, reader: Reader) -> Access:
        raise NotOnAllowList

    @contextmanager
    def library(self, reader: Reader) -> Iterator[Access]:
        assert isinstance(reader, ArchiveReader)
        with _inflating(reader, self.address) as stream:
            yield _OnePass(_StreamReader(reader, stream), self.header)
            # Deflate has no checksum of its own, and zipfile checks the member's only at its end.
            while stream.read(_STEP_BYTES):
                pass
        reader.meter.chunks_decoded += 1

    def look_up(self, reader: Reader) -> StoredSource:
        return _open_member(reader, self.address.dataset)

    def block_unit(self) -> Shape:
        return (1,) * len(self.shape)

    def layout_hint(self) -> str:
        return "save it without compression, or as Zarr in small chunks"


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
    """Ranges of a member as it is inflated. Going back would start again from its beginning."""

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


@dataclass(frozen=True)
class _OnePass:
    """Asks for a flat array's bytes in ascending order only."""

    reader: Reader
    header: NpyHeader

    def points(self, points: Points) -> np.ndarray:
        if not self.header.fortran:
            return self._as_stored(points, self.header.shape)
        last = len(self.header.shape) - 1
        mirrored = Points(tuple(last - axis for axis in points.axes[::-1]), points.coords[::-1])
        order = np.lexsort(points.coords)
        values = self._as_stored(mirrored[order], self.header.shape[::-1])[np.argsort(order)]
        return np.moveaxis(values.T, -1, 0)

    def box(self, box: Box) -> np.ndarray:
        header = self.header
        flat = FlatAccess(self.reader, "", header.size, header.shape, header.dtype, header.fortran)
        return flat.box(box)

    def spans(self, spans: Spans) -> np.ndarray:
        dtype = self.header.dtype
        return spans.read_by_boxes(self.box, max(1, _STEP_BYTES // dtype.itemsize), dtype)

    def _as_stored(self, points: Points, shape: Shape) -> np.ndarray:
        dtype = self.header.dtype
        flat = FlatAccess(self.reader, "", self.header.size, shape, dtype)
        rows = ChunkLayout((1, *shape[1:]), dtype.itemsize)
        return ChunkedAccess(shape, dtype, rows, flat, divisible=False).points(points)

"""Uncompressed arrays that fill a file after some header, such as ``.npy``."""

from __future__ import annotations

import io
import math
import tokenize
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from dask_sampling.errors import FormatError, SamplingError
from dask_sampling.formats.chunked import Access, FlatAccess
from dask_sampling.formats.stored import Address, StoredSource
from dask_sampling.plan.request import Shape
from dask_sampling.storage.reader import Reader
from dask_sampling.storage.stream import ReaderStream

# NumPy's default of 10,000 characters refuses tables of a few hundred columns.
_MAX_HEADER = 1 << 20


def row_chunks(shape: Shape) -> Shape:
    """Return the storage chunk of an unchunked array: one row."""
    return (1, *(max(length, 1) for length in shape[1:]))[: len(shape)]


@dataclass(frozen=True)
class FlatSource(StoredSource):
    """The array starts at ``offset`` in the object at its address."""

    offset: int
    fortran: bool

    def raw(self, reader: Reader) -> Access:
        return FlatAccess(
            reader, self.address.key, self.offset, self.shape, self.dtype, self.fortran
        )

    def library(self, reader: Reader) -> AbstractContextManager[Access]:
        raise AssertionError("raw reads cover every flat array")

    def is_uncompressed(self) -> bool:
        return True

    def reads_per_point(self, axes: tuple[int, ...]) -> int:
        # One for each step along the axes that are stored more slowly than a sampled one.
        slower = range(axes[0], len(self.shape)) if self.fortran else range(axes[-1])
        return math.prod(self.shape[axis] for axis in slower if axis not in axes)

    def block_unit(self) -> Shape:
        return (1,) * len(self.shape)


@dataclass(frozen=True)
class NpyHeader:
    shape: Shape
    dtype: np.dtype
    fortran: bool
    size: int

    @classmethod
    def read(cls, stream: IO[bytes] | io.RawIOBase, name: str) -> NpyHeader:
        """Parse the header at the start of a stream. ``name`` is for errors."""
        try:
            shape, fortran, dtype = _parse_header(stream)
        except SamplingError:
            raise
        except (ValueError, TypeError, SyntaxError, EOFError, tokenize.TokenError) as error:
            raise FormatError(f"{name} has a corrupt or truncated .npy header: {error}") from error
        if dtype.hasobject:
            raise FormatError(
                f"{name} holds Python objects, and reading it would need unpickling, which can run "
                "any code. If you trust it, load it with NumPy and save it as numbers or strings."
            )
        return cls(shape, dtype, fortran, stream.tell())


def _parse_header(stream: IO[bytes] | io.RawIOBase) -> tuple[Shape, bool, np.dtype]:
    version = npy_format.read_magic(stream)
    if version == (1, 0):
        return npy_format.read_array_header_1_0(stream, _MAX_HEADER)
    if version == (3, 0):
        # NumPy has no public reader for 3.0, which is 2.0 in UTF-8: escape it into 2.0.
        length = min(int.from_bytes(stream.read(4) or b"", "little"), _MAX_HEADER)
        text = (stream.read(length) or b"").decode().encode("ascii", "backslashreplace")
        stream = io.BytesIO(len(text).to_bytes(4, "little") + text)
    elif version != (2, 0):
        raise ValueError(f"unknown version {version}")
    return npy_format.read_array_header_2_0(stream, _MAX_HEADER)


@dataclass(frozen=True)
class NpySource(FlatSource):
    """A ``.npy`` file, or one that is stored without compression in a zip file."""

    @classmethod
    def open(cls, reader: Reader, dataset: str = "", key: str = "") -> NpySource:
        address = Address.seen_by(reader, dataset, key)
        header = NpyHeader.read(ReaderStream(reader, key), str(address))
        if header.size + math.prod(header.shape) * header.dtype.itemsize > address.version.size:
            raise reader.truncated(key)
        chunks = row_chunks(header.shape)
        return cls(address, header.shape, header.dtype, chunks, None, header.size, header.fortran)

    def look_up(self, reader: Reader) -> StoredSource:
        return self.open(reader, self.address.dataset, self.address.key)

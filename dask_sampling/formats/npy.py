"""NumPy's ``.npy`` files, and its arrays in memory. This is the smallest format: start here."""

from __future__ import annotations

import io
import math
import os
from contextlib import AbstractContextManager, nullcontext
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from dask_sampling.errors import FormatError, SamplingError
from dask_sampling.formats.node import LoneArray, Node
from dask_sampling.formats.registry import address_of
from dask_sampling.plan.limits import check_declared
from dask_sampling.plan.request import Shape
from dask_sampling.sources.flat import FlatArray, FlatSource
from dask_sampling.sources.memory import source_of_numpy
from dask_sampling.sources.source import ArraySource
from dask_sampling.sources.stored import Address
from dask_sampling.storage.reader import Reader
from dask_sampling.storage.stream import ReaderStream

# NumPy's default of 10,000 characters refuses tables of a few hundred columns.
_MAX_HEADER = 1 << 20


def open_root(reader: Reader) -> AbstractContextManager[Node]:
    address = address_of(reader)
    array = read_header(ReaderStream(reader), reader, address)
    return nullcontext(LoneArray(reader.location, FlatSource.of(address, array)))


def adopt(item: Any) -> ArraySource | None:
    # A subclass may give its values another meaning, as a masked array does.
    return source_of_numpy(item) if type(item) in (np.ndarray, np.memmap) else None


def write_example(path: os.PathLike[str], values: np.ndarray, chunks: Shape) -> None:
    with open(path, "wb") as file:
        np.save(file, np.ascontiguousarray(values))


def read_header(stream: IO[bytes] | io.RawIOBase, reader: Reader, address: Address) -> FlatArray:
    """Parse the ``.npy`` header at the start of a stream, which reads the object at ``address``."""
    try:
        shape, fortran, dtype = _parse_header(stream)
    except SamplingError:
        raise
    except Exception as error:
        # NumPy passes on whatever Python's parser and its own dtypes raise.
        raise FormatError(f"{address} has a corrupt or truncated .npy header: {error}") from error
    if dtype.hasobject:
        raise FormatError(
            f"{address} holds Python objects, and reading it would need unpickling, which can run "
            "any code. If you trust it, load it with NumPy and save it as numbers or strings."
        )
    check_declared(str(address), shape, (1,) * len(shape), dtype.itemsize)
    if stream.tell() + math.prod(shape) * dtype.itemsize > address.version.size:
        raise reader.truncated(address.key)
    return FlatArray(address.key, stream.tell(), shape, dtype, fortran)


def _parse_header(stream: IO[bytes] | io.RawIOBase) -> tuple[Shape, bool, np.dtype]:
    version = npy_format.read_magic(stream)
    if version == (1, 0):
        return npy_format.read_array_header_1_0(stream, _MAX_HEADER)
    if version not in ((2, 0), (3, 0)):
        raise ValueError(f"unknown version {version}")
    # NumPy would read as much as the header declares, and only then refuse it.
    length = int.from_bytes(stream.read(4) or b"", "little")
    text = stream.read(min(length, _MAX_HEADER)) or b""
    if len(text) != length:
        raise ValueError(f"it declares {length} bytes")
    if version == (3, 0):
        # NumPy has no public reader for 3.0, which is 2.0 in UTF-8: escape it into 2.0.
        text = text.decode().encode("ascii", "backslashreplace")
    header = io.BytesIO(len(text).to_bytes(4, "little") + text)
    return npy_format.read_array_header_2_0(header, _MAX_HEADER)

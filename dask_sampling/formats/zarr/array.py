"""A Zarr array as a source, and the store through which zarr itself reads the unusual ones."""

from __future__ import annotations

import asyncio
import json
import sys
import threading
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import zarr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.storage import StorePath

from dask_sampling.align.dimensions import Dimensions
from dask_sampling.align.georeference import Georeference
from dask_sampling.codecs.decoders import NotOnAllowList
from dask_sampling.errors import FormatError
from dask_sampling.formats.registry import address_of
from dask_sampling.formats.zarr.chunks import Encoding, Json, ZarrChunks, codec_names, encoding_of
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.limits import check_declared
from dask_sampling.plan.request import Request, Shape
from dask_sampling.sources.chunked import read_chunked
from dask_sampling.sources.library import Slicer, nominal_chunks
from dask_sampling.sources.stored import Address, StoredSource
from dask_sampling.storage.reader import Reader


@dataclass(frozen=True, eq=False)
class ZarrSource(StoredSource):
    #: The array's metadata, without its attributes.
    document: Json
    encoding: Encoding | None
    fill: bytes
    place: Georeference | None = field(default=None, kw_only=True)

    @property
    def dimensions(self) -> Dimensions | None:
        return self.place.dimensions(self.shape) if self.place else None

    @classmethod
    def of(cls, reader: Reader, path: str, key: str, document: Json) -> ZarrSource:
        """Describe the array at ``path``, whose metadata is the ``document`` read from ``key``."""
        address = address_of(reader, path, key)
        document = {name: value for name, value in document.items() if name != "attributes"}
        refuse_pickle(document, str(address))
        if _has_undeclared_folders(reader, path, document):
            document["dimension_separator"] = "/"
        array = _zarr_array(reader, address, document)
        shape, dtype, chunks = array.shape, np.dtype(array.dtype), chunks_of(array)
        for declared in [*_declared_chunks(array), *_stored_chunks(document)]:
            check_declared(str(address), shape, declared, dtype.itemsize)
        encoding = encoding_of(document, dtype) if shape else "zarr reads a scalar"
        if isinstance(encoding, str):
            return cls(address, Grid(shape, chunks), dtype, encoding, document, None, b"")
        fill = np.zeros((), encoding.stored_dtype)
        if array.fill_value is not None:
            fill[()] = array.fill_value
        location = address.location
        # A server or a zip file hands over whole chunks, and a checksum needs all of one.
        whole = encoding.compressor or encoding.checksum or location.remote or location.archive
        grid = Grid(shape, chunks, uncompressed=not whole)
        return cls(address, grid, dtype, None, document, encoding, fill.tobytes())

    def raw(self, reader: Reader, request: Request) -> np.ndarray:
        if (encoding := self.encoding) is None:
            raise NotOnAllowList
        chunks = ZarrChunks(reader, self.address.dataset, self.address.key, encoding, self.fill)
        return read_chunked(request, self.grid, encoding.layout, encoding.stored_dtype, chunks.read)

    def library(self, reader: Reader) -> AbstractContextManager[Slicer]:
        array: Any = _zarr_array(reader, self.address, self.document)
        name = str(self.address)
        return nullcontext(Slicer(array.__getitem__, self.shape, self.dtype, self.chunks, name))

    def revision(self) -> str | None:
        revision = super().revision()
        # In a folder, chunks are rewritten without a trace in the metadata.
        return revision if self.address.location.archive else None


def refuse_pickle(document: Json, name: str) -> None:
    if any("pickle" in codec.lower() for codec in codec_names(document)):
        raise FormatError(
            f"{name} is stored with the pickle codec, and unpickling can run any code. If you "
            "trust it, load it yourself and save it as numbers or strings."
        )


def chunks_of(array: zarr.Array[Any]) -> Shape:
    """Return the storage chunks: the inner ones of shards, and a stand-in for irregular ones."""
    try:
        return tuple(max(chunk, 1) for chunk in array.chunks)
    except NotImplementedError:
        return nominal_chunks(array.shape, np.dtype(array.dtype))


def _declared_chunks(array: zarr.Array[Any]) -> list[Shape]:
    try:
        return [array.chunks, array.shards or array.chunks]
    except NotImplementedError:
        return [chunks_of(array)]


def _stored_chunks(document: Json) -> list[Shape]:
    """Return the regular chunks as the metadata spells them, since newer zarr reads a 0 as 1."""
    match document:
        case {"chunks": [*sizes]} | {"chunk_grid": {"configuration": {"chunk_shape": [*sizes]}}}:
            return [tuple(sizes)] if all(isinstance(size, int) for size in sizes) else []
    return []


def _zarr_array(reader: Reader, address: Address, document: Json) -> zarr.Array[Any]:
    try:
        return zarr.Array.from_dict(StorePath(ReaderStore(reader), address.dataset), dict(document))
    except Exception as error:
        # zarr and its codecs raise errors of many kinds for metadata that they do not support.
        raise FormatError(
            f"{address} cannot be opened by zarr {zarr.__version__}: {error}"
        ) from error


def _has_undeclared_folders(reader: Reader, path: str, document: Json) -> bool:
    """Detect an old nested store, whose chunks zarr misses and reads as fill values."""
    if document.get("zarr_format") != 2 or document.get("dimension_separator"):
        return False
    shape = document.get("shape")
    flat_keys_have_dots = isinstance(shape, list | tuple) and len(shape) > 1
    return flat_keys_have_dots and any(name.isdigit() for name in reader.names(path, 8))


class ReaderStore(Store):
    """Gets objects and ranges, and lists one folder at a time. It does not write."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, reader: Reader) -> None:
        super().__init__(read_only=True)
        self._reader = reader
        self._one_at_a_time = threading.Lock()

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        content = await asyncio.to_thread(self._get, key, byte_range)
        if content is not None and key.endswith((".zarray", "zarr.json")):
            refuse_pickle(json.loads(content), self._reader.location.name(key))
        return None if content is None else prototype.buffer.from_bytes(content)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return (await asyncio.to_thread(self._reader.versions, [key]))[0] is not None

    def _get(self, key: str, byte_range: ByteRequest | None) -> bytes | None:
        with self._one_at_a_time:
            if byte_range is None:
                return self._reader.read_whole([key])[0]
            version = self._reader.pinned.get(key) or self._reader.versions([key])[0]
            if version is None:
                return None
            if isinstance(byte_range, RangeByteRequest):
                start, end = byte_range.start, byte_range.end
            elif isinstance(byte_range, OffsetByteRequest):
                start, end = byte_range.offset, version.size
            else:
                start, end = version.size - byte_range.suffix, version.size
            # zarr takes a range that comes back empty for a chunk that was never written.
            if start < 0 or end > version.size:
                raise self._reader.truncated(key)
            return self._reader.read(key, start, end - start)

    async def set(self, key: str, value: Buffer) -> None:
        raise NotImplementedError("supports_writes is false")

    async def delete(self, key: str) -> None:
        raise NotImplementedError("supports_deletes is false")

    def list(self) -> AsyncIterator[str]:
        raise NotImplementedError("only one folder is listed at a time")

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return self.list()

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread(self._reader.names, prefix.strip("/"), sys.maxsize):
            yield name

"""A Zarr array as a source."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.storage import StorePath

from dask_sampling.errors import FormatError, StorageError
from dask_sampling.plan.points import Shape
from dask_sampling.sources.library import LibraryAccess, nominal_chunks
from dask_sampling.sources.raw import Access, ChunkedAccess
from dask_sampling.sources.stored import Address, StoredSource
from dask_sampling.sources.zarr.chunks import ZarrChunks
from dask_sampling.sources.zarr.encoding import Encoding, Json, codec_names, encoding_of
from dask_sampling.sources.zarr.node import ZarrNode
from dask_sampling.sources.zarr.store import ReaderStore
from dask_sampling.storage.codecs.base import NotOnAllowList
from dask_sampling.storage.reader import Reader


@dataclass(frozen=True)
class ZarrSource(StoredSource):
    #: The array's metadata, without its attributes.
    document: Json
    encoding: Encoding | None
    fill: bytes

    @classmethod
    def of(cls, node: ZarrNode) -> ZarrSource:
        address = Address.seen_by(node.reader, node.path, node.key)
        document = {key: value for key, value in node.document.items() if key != "attributes"}
        refuse_pickle(document, str(address))
        if _has_undeclared_folders(node):
            document["dimension_separator"] = "/"
        array = _zarr_array(node.reader, address, document)
        shape, dtype, chunks = array.shape, np.dtype(array.dtype), chunks_of(array)
        encoding = encoding_of(document, dtype) if shape else "zarr reads a scalar"
        if isinstance(encoding, str):
            return cls(address, shape, dtype, chunks, encoding, document, None, b"")
        fill = np.zeros((), encoding.stored_dtype)
        if array.fill_value is not None:
            fill[()] = array.fill_value
        return cls(address, shape, dtype, chunks, None, document, encoding, fill.tobytes())

    def raw(self, reader: Reader) -> Access:
        if self.encoding is None:
            raise NotOnAllowList
        stored = ZarrChunks(reader, self.address.dataset, self.encoding, self.fill)
        return ChunkedAccess(self.shape, self.encoding.stored_dtype, self.encoding.layout, stored)

    def library(self, reader: Reader) -> AbstractContextManager[Access]:
        array: Any = _zarr_array(reader, self.address, self.document)
        name = str(self.address)
        return nullcontext(
            LibraryAccess(array.__getitem__, self.shape, self.dtype, self.chunks, name)
        )

    def look_up(self, reader: Reader) -> StoredSource:
        node = ZarrNode.at(reader, self.address.dataset)
        if node is None or not node.is_array:
            raise StorageError(
                f"{self.address} has been removed or replaced. Open the store again."
            )
        return self.of(node)

    def revision(self) -> str | None:
        revision = super().revision()
        # In a folder, chunks are rewritten without a trace in the metadata.
        return revision if self.address.location.archive else None

    def is_uncompressed(self) -> bool:
        encoding = self.encoding
        if encoding is None or self.address.location.remote or self.address.location.archive:
            return False
        return not (encoding.compressor or encoding.checksum)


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


def _zarr_array(reader: Reader, address: Address, document: Json) -> zarr.Array[Any]:
    try:
        return zarr.Array.from_dict(StorePath(ReaderStore(reader), address.dataset), dict(document))
    except Exception as error:
        # zarr and its codecs raise errors of many kinds for metadata that they do not support.
        raise FormatError(
            f"{address} cannot be opened by zarr {zarr.__version__}: {error}"
        ) from error


def _has_undeclared_folders(node: ZarrNode) -> bool:
    """Detect an old nested store, whose chunks zarr misses and reads as fill values."""
    document = node.document
    if document.get("zarr_format") != 2 or document.get("dimension_separator"):
        return False
    flat_keys_have_dots = len(document.get("shape") or ()) > 1
    return flat_keys_have_dots and any(name.isdigit() for name in node.reader.names(node.path, 8))

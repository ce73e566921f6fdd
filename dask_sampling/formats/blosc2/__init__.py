"""Blosc2 frames, by path or as open objects: an ``NDArray``, or a ``BatchArray``."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import blosc2
import numpy as np

from dask_sampling.codecs.blosc import Blosc, special_item
from dask_sampling.codecs.blosc_frame import RECIPES, FrameHeader
from dask_sampling.codecs.decoders import Decoder, NotOnAllowList, Repeated, Runs, read_by_kind
from dask_sampling.errors import ArgumentTypeError, FormatError, StorageError
from dask_sampling.formats.blosc2.batches import METALAYER, BatchSource
from dask_sampling.formats.node import LoneArray, Node
from dask_sampling.formats.registry import address_of
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.layout import ChunkLayout
from dask_sampling.plan.request import Ints, Request, Shape
from dask_sampling.sources.chunked import read_chunked
from dask_sampling.sources.library import HandleSource, Slicer
from dask_sampling.sources.source import ArraySource
from dask_sampling.sources.stored import Address, StoredSource
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.local import LocalReader, wait_out_clock_tick
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Bytes, Reader, counting_native_reads

_FOLDER_INDEX = "chunks.b2frame"


def open_root(reader: Reader) -> AbstractContextManager[Node]:
    key = "" if "" in reader.pinned else _FOLDER_INDEX
    return nullcontext(LoneArray(reader.location, open_frame(reader, key)))


def adopt(item: object) -> ArraySource | None:
    if isinstance(item, blosc2.NDArray):
        return source_of_ndarray(item)
    if isinstance(item, blosc2.LazyArray | blosc2.Proxy):
        raise ArgumentTypeError(
            f"A blosc2 {type(item).__name__} is a lazy expression or a proxy, and is never "
            "evaluated. Compute it first."
        )
    return source_of_batch_array(item) if isinstance(item, blosc2.BatchArray) else None


def open_frame(reader: Reader, key: str) -> StoredSource:
    """Open the frame at ``key``: a file, or the index of a frame that is a folder."""
    address, header = address_of(reader, key=key), FrameHeader.read(reader, key)
    header.refuse_recipe(str(address))
    if header.frame_size > address.version.size:
        raise reader.truncated(key)
    if METALAYER in header.metalayers:
        return BatchSource.of(reader, address, header)
    return Blosc2Source.of(address, header)


@dataclass(frozen=True, eq=False)
class Blosc2Source(StoredSource):
    header: FrameHeader
    layout: ChunkLayout | None

    @classmethod
    def of(cls, address: Address, header: FrameHeader) -> Blosc2Source:
        meta = header.nd_meta()
        if meta is None:
            raise FormatError(f"{address} is a Blosc2 frame, but holds no array.")
        chunks, dtype = tuple(max(chunk, 1) for chunk in meta.chunks), meta.dtype()
        if header.contiguous and dtype is not None and not (dtype.hasobject or dtype.shape):
            blocks = tuple(max(block, 1) for block in meta.blocks)
            layout = ChunkLayout(chunks, dtype.itemsize, blocks=blocks)
            if (header.typesize, header.chunksize) == (dtype.itemsize, layout.nbytes):
                return cls(address, Grid(meta.shape, chunks, blocks), dtype, None, header, layout)
        dtype = np.dtype(_open_with_blosc2(address).dtype)
        if dtype.hasobject:
            raise FormatError(f"{address} declares Python objects, which no file can hold.")
        reason = "blosc2 reads a frame that is a folder, or of an unusual type"
        return cls(address, Grid(meta.shape, chunks), dtype, reason, header, None)

    def raw(self, reader: Reader, request: Request) -> np.ndarray:
        if self.layout is None:
            raise NotOnAllowList
        chunks = _FrameChunks(reader, self.header, self.grid.counts)
        return read_chunked(request, self.grid, self.layout, self.dtype, chunks.read)

    @contextmanager
    def library(self, reader: Reader) -> Iterator[Slicer]:
        # blosc2 must open the same version of the file whose header passed the safety check.
        reader.confirm([self.address.key])
        with counting_native_reads():
            array, name = _open_with_blosc2(self.address), str(self.address)
            yield Slicer(array.__getitem__, self.shape, self.dtype, self.chunks, name)

    def revision(self) -> str | None:
        revision = super().revision()
        return revision if self.header.contiguous else None


@dataclass(frozen=True)
class _FrameChunks:
    reader: Reader
    header: FrameHeader
    grid: Shape

    def read(self, cells: Ints, runs: Runs) -> Bytes:
        header = self.header
        numbers = np.ravel_multi_index(tuple(cells.T), self.grid)
        offsets = header.chunk_offsets(self.reader, "", numbers, math.prod(self.grid))
        chunks = Extents.within(self.reader, "", len(header.raw) + offsets, header.cbytes - offsets)
        special = np.where(offsets < 0, offsets >> 56 & 7, -1)

        def decoder_of(first: int) -> Decoder:
            if special[first] < 0:
                return Blosc()
            return Repeated(special_item(special[first], header.typesize))

        return read_by_kind(special, decoder_of, chunks, header.chunksize, runs)


def _open_with_blosc2(address: Address) -> Any:
    if address.location.remote:
        raise FormatError(f"{address} needs blosc2 itself, which reads local files. Download it.")
    try:
        return blosc2.open(address.location.url, mode="r", dparams={"nthreads": 1})
    except Exception as error:
        # blosc2 raises errors of many kinds.
        raise FormatError(f"{address} cannot be opened by blosc2: {error}") from error


def source_of_ndarray(array: Any) -> ArraySource:
    """Return a source that reads the array's file by path, or else through the handle."""
    schunk = array.schunk
    if not RECIPES.isdisjoint(schunk.meta):
        raise FormatError(
            "The blosc2 array stands for a lazy expression or a proxy: compute it first."
        )
    # A postfilter changes what a handle reads, and blosc2 does not tell which handle has it.
    plain = type(array) is blosc2.NDArray and not blosc2.postfilter_funcs
    if plain and (file := file_of(schunk)) is not None:
        source = Blosc2Source.of(file.address, file.header)
        # The handle may be a view.
        if (source.shape, source.dtype, source.chunks) == (array.shape, array.dtype, array.chunks):
            return source
    return HandleSource(array, "blosc2 reads through a handle that no path reopens", array.chunks)


@dataclass(frozen=True)
class FrameFile:
    reader: LocalReader
    address: Address
    header: FrameHeader


def file_of(schunk: Any) -> FrameFile | None:
    """Return the frame that a handle reads, or ``None`` if only the handle is sure to be right."""
    if not schunk.urlpath or _may_be_mapped(os.fsdecode(schunk.urlpath)):
        return None
    location, key = Location.of(schunk.urlpath), "" if schunk.contiguous else _FOLDER_INDEX
    wait_out_clock_tick(location.url)
    reader = LocalReader(location)
    try:
        address, header = address_of(reader, key=key), FrameHeader.read(reader, key)
    except StorageError:
        return None
    # In a file that holds more than one frame, the handle may have been opened at an offset.
    alone = header.frame_size == address.version.size
    fits = (header.nbytes, header.cbytes) == (schunk.nbytes, schunk.cbytes)
    return FrameFile(reader, address, header) if alone and fits else None


def _may_be_mapped(path: str) -> bool:
    """Tell whether a file may be memory-mapped, which blosc2's handles do not report.

    A map may hold private edits, or still show a file that has since been replaced.
    """
    names = {os.fsencode(os.path.basename(each)) for each in (path, os.path.realpath(path))}
    try:
        with open("/proc/self/maps", "rb") as file:
            maps = file.read()
    except OSError:
        return True
    return any(b"/" + name + end in maps for name in names for end in (b"\n", b" (deleted)"))


def source_of_batch_array(array: Any) -> BatchSource:
    """Return a source that reads the array's file by path, or else a copy of its frame."""
    schunk = array.schunk
    if (file := file_of(schunk)) is not None:
        return BatchSource.of(file.reader, file.address, file.header)
    if schunk.urlpath and not os.path.exists(schunk.urlpath):
        raise StorageError(
            f"The BatchArray is not at {schunk.urlpath}. It has been moved, or was opened by a "
            "relative path in another working directory. Open it again."
        )
    return BatchSource.in_memory(array.to_cframe())

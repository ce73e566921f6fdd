"""The stored chunks of one HDF5 dataset: finds them, and decodes each by its own filter mask."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import h5py
import numpy as np

from dask_sampling.codecs.compressors import Inflate, Verified, Zstd, fletcher32_holds
from dask_sampling.codecs.decoders import (
    Decoder,
    NotOnAllowList,
    Plain,
    Repeated,
    Runs,
    Unshuffle,
    read_by_kind,
)
from dask_sampling.formats.hdf5.files import H5PY_FAILURES, open_file
from dask_sampling.formats.hdf5.index import PLACE, BTree, ChunkTable
from dask_sampling.plan.layout import ChunkLayout
from dask_sampling.plan.limits import MOST_DECODED_BYTES
from dask_sampling.plan.request import Ints, Shape
from dask_sampling.storage.cache import IndexCache
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.reader import Bytes, Reader

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
BLOSC, ZSTD, BLOSC2 = 32001, 32015, 32026
# Listing an index costs about 2 µs a chunk; above this, asking h5py for each chunk is cheaper.
_MOST_CHUNKS_LISTED = 20_000
_tables: IndexCache[ChunkTable] = IndexCache(16)


@dataclass(frozen=True)
class Pipeline:
    """A dataset's filters in the order of writing: shuffle, compressor, checksum, each optional."""

    numbers: tuple[int, ...]
    itemsize: int
    #: The header of one chunk's frame, under the Blosc2 filter.
    frame: bytes = b""

    @classmethod
    def of(cls, creation: h5py.h5p.PropDCID, itemsize: int) -> Pipeline | str:
        """Return a dataset's pipeline, or why it is not on the allow-list."""
        filters = [creation.get_filter(index) for index in range(creation.get_nfilters())]
        numbers = tuple(number for number, *_ in filters)
        middle = list(numbers)
        if middle[:1] == [SHUFFLE] and filters[0][2] == (itemsize,):
            del middle[0]
        if middle[-1:] == [FLETCHER32]:
            del middle[-1]
        if middle in ([], [DEFLATE], [ZSTD], [BLOSC]) or numbers == (BLOSC2,):
            return cls(numbers, itemsize)
        return f"h5py decodes the filters {', '.join(map(str, numbers))}"

    def decoder(self, skipped: int, ndim: int) -> Decoder:
        """Return the decoder of chunks that skipped the filters whose bits are set."""
        applied = [number for bit, number in enumerate(self.numbers) if not skipped >> bit & 1]
        decoder: Decoder = Plain()
        if DEFLATE in applied:
            decoder = Inflate()
        elif ZSTD in applied:
            decoder = Zstd()
        elif BLOSC in applied:
            from dask_sampling.codecs.blosc import Blosc

            decoder = Blosc()
        elif BLOSC2 in applied:
            from dask_sampling.codecs.blosc_frame import SingleChunkFrames

            decoder = SingleChunkFrames(self.frame, ndim)
        if FLETCHER32 in applied:
            decoder = Verified(decoder, fletcher32_holds)
        return Unshuffle(decoder, self.itemsize) if SHUFFLE in applied else decoder


@dataclass(frozen=True)
class ChunkStorage:
    """How a chunked dataset is stored. Without an ``index``, only h5py can find its chunks."""

    dataset: str
    grid: Shape
    layout: ChunkLayout
    pipeline: Pipeline
    #: The item of chunks never written, or ``None`` where only h5py knows it.
    fill: bytes | None
    index: BTree | ChunkTable | None
    #: Whether the addresses that h5py lists can be trusted.
    listable: bool

    def find(self, reader: Reader, cells: Ints) -> np.ndarray | None:
        """Return the chunks' offsets and sizes, or ``None`` if h5py should fetch each one."""
        if self.index is not None:
            return self.index.find(reader, cells)
        many = math.prod(self.grid) > _MOST_CHUNKS_LISTED and not reader.location.remote
        if many or not self.listable:
            return None

        def listed() -> ChunkTable:
            with open_file(reader) as file:
                table = ChunkTable.of_dataset(file[self.dataset])
            reader.confirm([""])
            return table

        key = (reader.location.digest(), reader.pinned[""], self.dataset)
        return _tables.get(key, listed).find(reader, cells)

    def knowing(self, cells: Ints, places: np.ndarray) -> ChunkStorage:
        """Return a copy that reads these chunks, and only these, without a look-up."""
        return replace(self, index=ChunkTable.of_cells(self.grid, cells, places))


@dataclass(frozen=True)
class Hdf5Chunks:
    reader: Reader
    storage: ChunkStorage

    def read(self, cells: Ints, runs: Runs) -> Bytes:
        # The axes of an array dtype lie inside each element.
        cells = cells[:, : len(self.storage.grid)]
        places = self.storage.find(self.reader, cells)
        if places is not None:
            chunks = Extents.within(self.reader, "", places["start"], places["size"])
            end = self.reader.pinned[""].size
            inside = (chunks.start >= 0) & (chunks.size >= 0) & (chunks.size <= end - chunks.start)
            chunks.require(inside, "it ends early")
            return self._decode(chunks, places, runs)
        out = runs.empty()
        sizes = np.full(len(cells), self.storage.layout.nbytes)
        for batch, place, own_runs in runs.by_batch(sizes, 2 * self.reader.batch_bytes):
            out[place] = self._decode(*self._fetch_through_h5py(cells[batch]), own_runs)
        return out

    def _decode(self, chunks: Extents, places: np.ndarray, runs: Runs) -> Bytes:
        storage = self.storage
        kinds = np.where(chunks.size > 0, places["skipped"], -1)

        def decoder_of(first: int) -> Decoder:
            if kinds[first] < 0 and storage.fill is not None:
                return Repeated(storage.fill)
            # A chunk that skipped Blosc2 is in C order, not in the layout's blocks.
            if kinds[first] < 0 or (kinds[first] and BLOSC2 in storage.pipeline.numbers):
                raise NotOnAllowList
            return storage.pipeline.decoder(int(kinds[first]), len(storage.layout.chunks))

        return read_by_kind(kinds, decoder_of, chunks, storage.layout.nbytes, runs)

    def _fetch_through_h5py(self, cells: Ints) -> tuple[Extents, np.ndarray]:
        layout = self.storage.layout
        places, contents = np.zeros(len(cells), PLACE), []
        if layout.nbytes > MOST_DECODED_BYTES:
            raise NotOnAllowList
        # Given a buffer, h5py cannot allocate the garbage size of a chunk that was never written.
        room = np.empty(layout.nbytes + layout.nbytes // 8 + 1024, np.uint8)
        with open_file(self.reader) as file:
            try:
                dataset = file[self.storage.dataset].id
                for index, offset in enumerate((cells * layout.chunks[: cells.shape[1]]).tolist()):
                    places["skipped"][index], content = dataset.read_direct_chunk(offset, out=room)
                    contents.append(bytes(content))
            except H5PY_FAILURES as error:
                raise NotOnAllowList from error
        if not self.reader.location.remote:
            self.reader.meter.bytes_read += sum(map(len, contents))
        return Extents.holding(self.reader, [""] * len(contents), contents), places

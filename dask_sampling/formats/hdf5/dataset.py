"""An HDF5 dataset as a source: whether its raw bytes can be trusted, and how they are stored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import h5py
import numpy as np

from dask_sampling.codecs.decoders import NotOnAllowList
from dask_sampling.errors import FormatError, Message, StorageError, message_of
from dask_sampling.formats.hdf5.chunks import BLOSC2, ChunkStorage, Hdf5Chunks, Pipeline
from dask_sampling.formats.hdf5.files import (
    H5PY_FAILURES,
    OtherFiles,
    is_open_for_writing,
    open_file,
    refuse_if_rewritten,
    refuse_stale_handle,
    require_filters,
)
from dask_sampling.formats.hdf5.flags import are_flags, read_flags
from dask_sampling.formats.hdf5.index import BTree, read_layout
from dask_sampling.formats.hdf5.missing import require_sources
from dask_sampling.formats.registry import address_of
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.layout import ChunkLayout
from dask_sampling.plan.request import Ints, Request, Shape, grid_shape
from dask_sampling.sources.chunked import read_chunked
from dask_sampling.sources.flat import FlatArray
from dask_sampling.sources.library import Slicer, nominal_chunks, slice_elements
from dask_sampling.sources.source import Leaf
from dask_sampling.sources.stored import StoredSource, changed
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import FileChanged, Reader, counting_native_reads


@dataclass(frozen=True, eq=False)
class Hdf5Source(StoredSource):
    #: Contiguous data, or how chunks are stored, or ``None`` where h5py reads.
    storage: FlatArray | ChunkStorage | None
    other_files: OtherFiles | None

    @classmethod
    def of(cls, reader: Reader, dataset: h5py.Dataset, file: h5py.File) -> Hdf5Source:
        """Describe a dataset of the file that ``reader`` reads and ``file`` has open."""
        address = address_of(reader, dataset.name.lstrip("/"))
        if not reader.location.remote and file.mode == "r":
            refuse_if_rewritten(file, reader.location.url)
        try:
            shape, dtype = _shape_and_dtype(dataset)
            if not shape:
                storage: int | ChunkStorage | str = "h5py reads a scalar"
            elif file.mode != "r":
                storage = "h5py reads a file that is open for writing"
            else:
                storage = raw_storage(reader, dataset, file)
        except StorageError:
            raise
        except H5PY_FAILURES as error:
            raise FormatError(
                Message(f"{address} cannot be read by h5py: ", message_of(error))
            ) from error
        if isinstance(storage, int):
            flat = FlatArray("", storage, shape, dtype)
            return cls(address, Grid.unchunked(shape), dtype, None, flat, None)
        if isinstance(storage, ChunkStorage):
            layout = storage.layout
            grid = Grid(shape, layout.chunks, layout.blocks, not storage.pipeline.numbers)
            return cls(address, grid, dtype, None, storage, None)
        require_filters(dataset, str(address))
        if reader.location.remote and (dataset.is_virtual or dataset.external):
            raise FormatError(f"{address} keeps its values in other files. Download them all.")
        others = OtherFiles.of(dataset, reader.location.url)
        grid = Grid(shape, _library_chunks(dataset), nominal=not dataset.chunks)
        return cls(address, grid, dtype, storage, None, others)

    def raw(self, reader: Reader, request: Request) -> np.ndarray:
        if self.storage is None:
            raise NotOnAllowList
        if isinstance(self.storage, FlatArray):
            return self.storage.read(reader, request)
        chunks = Hdf5Chunks(reader, self.storage)
        return read_chunked(request, self.grid, self.storage.layout, self.dtype, chunks.read)

    @contextmanager
    def library(self, reader: Reader) -> Iterator[Slicer]:
        counting = nullcontext() if reader.location.remote else counting_native_reads()
        watching = (
            self.other_files.unchanged(str(self.address)) if self.other_files else nullcontext()
        )
        with counting, watching, open_file(reader) as file:
            dataset = self._dataset(file)
            name, chunks = str(self.address), _library_chunks(dataset)
            getitem = partial(read_flags if are_flags(dataset.id) else slice_elements, dataset)
            slicer = Slicer(getitem, *_shape_and_dtype(dataset), chunks, name)
            if (
                dataset.ndim == 1
                and h5py.check_string_dtype(dataset.dtype)
                and not self.other_files
            ):
                # h5py converts each string separately, so reading the unwanted ones in between is
                # slow.
                slicer = replace(slicer, points=partial(_read_points, dataset))
            if dataset.is_virtual:
                slicer = replace(slicer, check=partial(require_sources, dataset, name))
            if (slicer.shape, slicer.dtype) != (self.shape, self.dtype):
                raise changed(name, self, slicer)
            require_filters(dataset, name)
            yield slicer

    def read(self, request: Request) -> np.ndarray:
        if not self.in_process():
            return super().read(request)
        if self.is_pinned:
            raise StorageError(
                f"{self.address} was opened for writing while it was being read, so its rows may "
                "be of two versions. Write to it afterwards, or write to another file."
            )
        # Only h5py has the unflushed data, and the version on disk changes as it flushes.
        with self.connect() as reader, self.library(reader) as slicer:
            return slicer.read(request).astype(self.dtype, copy=False)

    def pinned(self) -> Self:
        # A file that is being written has no version to hold on to.
        return self if self.is_pinned or self.in_process() else super().pinned()

    def look_up(self) -> Leaf:
        if not self.address.location.remote:
            refuse_stale_handle(self.address.location.url)
        return super().look_up()

    def locations(self) -> list[Location]:
        others = self.other_files.versions if self.other_files else ()
        return [*super().locations(), *map(Location, others)]

    def in_process(self) -> bool:
        location = self.address.location
        return not location.remote and is_open_for_writing(location.url)

    def revision(self) -> str | None:
        revision = super().revision()
        return None if self.other_files is not None or self.in_process() else revision

    def for_tasks(self, requests: Sequence[Request]) -> Sequence[Leaf]:
        """Look up a remote file's chunks once, and give each task the offsets that it needs."""
        storage = self.storage
        if not (requests and self.address.location.remote and isinstance(storage, ChunkStorage)):
            return super().for_tasks(requests)
        cells = [self.grid.touched(request)[:, : len(storage.grid)] for request in requests]
        try:
            with self.connect() as reader:
                reader.pin("", self.address.version)
                places = storage.find(reader, np.concatenate(cells))
                reader.confirm([""])
        except (NotOnAllowList, FileChanged):
            places = None
        if places is None:
            return super().for_tasks(requests)
        by_task = np.split(places, np.cumsum([len(own) for own in cells[:-1]], dtype=int))
        return [
            replace(self, storage=storage.knowing(own, found))
            for own, found in zip(cells, by_task, strict=True)
        ]

    def _dataset(self, file: h5py.File) -> h5py.Dataset:
        dataset = file.get(self.address.dataset)
        if not isinstance(dataset, h5py.Dataset) or dataset.file != file:
            raise StorageError(f"{self.address} has been removed or replaced. Open the file again.")
        return dataset


def _read_points(dataset: h5py.Dataset, positions: Ints) -> np.ndarray:
    # Indexing by a list joins one hyperslab after another, in quadratic time.
    space, values = dataset.id.get_space(), np.zeros(len(positions), dataset.dtype)
    space.select_elements(positions[:, None])
    dataset.id.read(h5py.h5s.create_simple(values.shape), space, values)
    return values


def _shape_and_dtype(dataset: h5py.Dataset) -> tuple[Shape, np.dtype]:
    # An element may itself be an array. Its axes come last in what is read.
    shape, dtype = dataset.shape, dataset.dtype
    return (*shape, *dtype.shape) if shape else (), dtype.base


def _library_chunks(dataset: h5py.Dataset) -> Shape:
    if dataset.chunks:
        return (*dataset.chunks, *dataset.dtype.shape)
    return nominal_chunks(*_shape_and_dtype(dataset))


def is_stored_as_numpy(dataset: h5py.Dataset) -> bool:
    dtype = dataset.dtype
    return not dtype.hasobject and bool(
        dataset.id.get_type().equal(h5py.h5t.py_create(dtype, logical=True))
    )


def raw_storage(reader: Reader, dataset: h5py.Dataset, file: h5py.File) -> int | ChunkStorage | str:
    """Return a contiguous dataset's offset, a chunked one's storage, or why h5py must read it."""
    dtype, creation = dataset.dtype, dataset.id.get_create_plist()
    layout = creation.get_layout()
    if layout == h5py.h5d.VIRTUAL or creation.get_external_count():
        return "h5py reads a virtual or external dataset"
    if not is_stored_as_numpy(dataset):
        return "h5py converts this type, whose stored bytes are not NumPy's"
    if layout == h5py.h5d.CHUNKED:
        return _chunk_storage(reader, dataset, creation, file.id.get_create_plist())
    offset = dataset.id.get_offset()
    # Behind a user block, a dataset that was never written still reports an offset.
    if offset is None or dataset.id.get_storage_size() != dataset.size * dtype.itemsize:
        return "h5py reads a compact or unwritten dataset"
    return int(offset)


def _chunk_storage(
    reader: Reader, dataset: h5py.Dataset, creation: h5py.h5p.PropDCID, file: h5py.h5p.PropFCID
) -> ChunkStorage | str:
    dtype, base = dataset.dtype, file.get_userblock()
    pipeline = Pipeline.of(creation, dtype.base.itemsize)
    if isinstance(pipeline, str):
        return pipeline
    message = read_layout(reader, dataset, base) if file.get_sizes() == (8, 8) else None
    if message is None or (message.edges_unfiltered and pipeline.numbers):
        return "h5py reads this unusual chunk layout"
    unlimited = [axis for axis, length in enumerate(dataset.maxshape) if length is None]
    storage = ChunkStorage(
        dataset=dataset.name,
        grid=grid_shape(dataset.shape, dataset.chunks),
        layout=ChunkLayout((*dataset.chunks, *dtype.shape), dtype.base.itemsize),
        pipeline=pipeline,
        fill=_fill(dataset, creation),
        index=BTree(message.root, base, dataset.chunks) if message.has_btree else None,
        # HDF5 lists wrong places when the one unlimited axis is not the first, and its releases
        # disagree on whether addresses include the user block.
        listable=not base and (len(unlimited) != 1 or unlimited == [0]),
    )
    if BLOSC2 in pipeline.numbers:
        return _with_blosc2_blocks(reader, storage) or "h5py decodes these Blosc2 frames"
    return storage


def _fill(dataset: h5py.Dataset, creation: h5py.h5p.PropDCID) -> bytes | None:
    defined = creation.fill_value_defined()
    if defined != h5py.h5d.FILL_VALUE_USER_DEFINED:
        return bytes(1)
    # With fill time "never", reads give zeros whatever the fill value says.
    if creation.get_fill_time() == h5py.h5d.FILL_TIME_NEVER or dataset.dtype.kind not in "biufc":
        return None
    return np.array(dataset.fillvalue, dataset.dtype).tobytes()


def _with_blosc2_blocks(reader: Reader, storage: ChunkStorage) -> ChunkStorage | None:
    """Learn the blocks from the first chunk's frame. Reads check that the others agree."""
    from dask_sampling.codecs.blosc_frame import FrameHeader

    try:
        places = storage.find(reader, np.zeros((1, len(storage.grid)), np.int64))
    except NotOnAllowList:
        return None
    if places is None or not places["size"][0] or places["skipped"][0]:
        return None
    header = FrameHeader.read(reader, "", int(places["start"][0]))
    layout, meta = storage.layout, header.nd_meta()
    if meta is not None and meta.shape == meta.chunks == layout.chunks:
        layout = replace(layout, blocks=meta.blocks)
    elif header.metalayers:
        return None
    return replace(storage, layout=layout, pipeline=replace(storage.pipeline, frame=header.raw))

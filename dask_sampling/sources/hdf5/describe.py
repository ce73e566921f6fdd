"""Decides from an open dataset whether its raw bytes can be trusted, and how they are stored."""

from __future__ import annotations

from dataclasses import replace

import h5py
import numpy as np

from dask_sampling.plan.layout import ChunkLayout
from dask_sampling.plan.points import grid_shape
from dask_sampling.sources.hdf5.chunks import ChunkStorage
from dask_sampling.sources.hdf5.filters import BLOSC2, Pipeline
from dask_sampling.sources.hdf5.header import read_layout
from dask_sampling.sources.hdf5.index import BTree
from dask_sampling.storage.codecs.base import NotOnAllowList
from dask_sampling.storage.reader import Reader


def raw_storage(reader: Reader, dataset: h5py.Dataset, file: h5py.File) -> int | ChunkStorage | str:
    """Return a contiguous dataset's offset, a chunked one's storage, or why h5py must read it."""
    dtype, creation = dataset.dtype, dataset.id.get_create_plist()
    layout = creation.get_layout()
    if layout == h5py.h5d.VIRTUAL or creation.get_external_count():
        return "h5py reads a virtual or external dataset"
    if dtype.hasobject or not dataset.id.get_type().equal(h5py.h5t.py_create(dtype, logical=True)):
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
    from dask_sampling.storage.codecs.frame import FrameHeader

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

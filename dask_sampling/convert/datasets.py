"""Describes an HDF5 dataset for copying, and reads its values in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import h5py
import numpy as np

from dask_sampling.codecs.decoders import NotOnAllowList
from dask_sampling.convert import elements, plan
from dask_sampling.convert.elements import Unconvertible
from dask_sampling.errors import FormatError, MissingExtraError, StorageError
from dask_sampling.formats.hdf5 import Hdf5Node
from dask_sampling.formats.hdf5.files import OtherFiles
from dask_sampling.formats.hdf5.index import ChunkTable
from dask_sampling.plan.answers import item_bytes
from dask_sampling.plan.boxes import bounded_reads, part_of, within
from dask_sampling.plan.request import Box, Ints, Request, Shape, box_shape, grid_shape
from dask_sampling.sources.source import ArraySource
from dask_sampling.sources.stored import StoredSource
from dask_sampling.write.zarr_metadata import Chunking

_READ_BYTES = 16 << 20
# A dataset of up to this size is read at once, which costs less than reopening it in a task.
_TINY_BYTES = 4 << 10
# What netCDF reads past the end of a variable that was written without fill values.
_NETCDF_FILLS = {
    "i1": -127,
    "i2": -32767,
    "i4": -2147483647,
    "i8": -9223372036854775806,
    "u1": 255,
    "u2": 65535,
    "u4": 4294967295,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


@dataclass(frozen=True)
class Gaps:
    """For a dataset whose unwritten chunks cannot be read: the written ones, and the fill value."""

    written: frozenset[Shape]
    fill: np.ndarray

    def is_unwritten(self, box: Box, chunks: Shape) -> bool:
        cell = tuple(part.start // chunk for part, chunk in zip(box, chunks, strict=True))
        return cell not in self.written


@dataclass(frozen=True)
class Padding:
    """The shape to which a dataset is extended, and the value of the added items."""

    shape: Shape
    fill: np.ndarray


@dataclass(frozen=True)
class DatasetValues:
    """The values of one array of the target. Those of a tiny dataset are already in memory."""

    source: ArraySource | np.ndarray
    #: The names that lead to a field of a compound type. A field that is an array adds its axes.
    fields: tuple[str, ...] = ()
    gaps: Gaps | None = None
    padding: Padding | None = None

    @property
    def dtype(self) -> np.dtype:
        return self._no_items().dtype

    @property
    def shape(self) -> Shape:
        return (*(self.padding or self.source).shape, *self._no_items().shape[1:])

    @property
    def block(self) -> Shape:
        """The shape of the block that must be decoded to read any one value in it."""
        source = self.source
        if isinstance(source, np.ndarray):
            return (1,) * len(self.shape)
        return (*source.block_unit(), *self.shape[len(source.shape) :])

    def field(self, name: str) -> DatasetValues:
        return replace(self, fields=(*self.fields, name))

    def pick(self, items: np.ndarray) -> np.ndarray:
        """Return this array's field from the dataset's records."""
        for name in self.fields:
            items = items[name]
        return items

    def for_boxes(self, boxes: Sequence[Box]) -> list[DatasetValues]:
        """Return a reader for each box. A remote chunk index is read here, and not in each task."""
        source = self.source
        if not (isinstance(source, StoredSource) and source.address.location.remote):
            return [self] * len(boxes)
        stored = [self._stored_part(box)[: len(source.shape)] for box in boxes]
        fitted = iter(source.for_tasks([Request.of_box(box) for box in stored if _has_items(box)]))
        return [replace(self, source=next(fitted)) if _has_items(box) else self for box in stored]

    def read(self, box: Box) -> np.ndarray:
        stored = self._stored_part(box)
        if self.padding is None or stored == box:
            return self._read_stored(box)
        out = np.empty(box_shape(box), self.dtype)
        out[...] = self.pick(self.padding.fill)
        if _has_items(stored):
            out[within(stored, box)] = self._read_stored(stored)
        return out

    def _stored_part(self, box: Box) -> Box:
        ends = self.source.shape
        cut = [slice(min(at.start, n), min(at.stop, n)) for at, n in zip(box, ends, strict=False)]
        return (*cut, *box[len(ends) :])

    def _read_stored(self, box: Box) -> np.ndarray:
        source = self.source
        if isinstance(source, np.ndarray):
            return part_of(self.pick(source), box)
        ndim = len(source.shape)
        outer, inner = box[:ndim], (slice(None),) * ndim + box[ndim:]
        # A source decodes all the chunks that a box touches, which can be far more than the box.
        room = 0 if self.gaps else _READ_BYTES // item_bytes(source.dtype)
        parts = list(bounded_reads(outer, source.block_unit(), room))
        if len(parts) == 1 and not self.gaps:
            return self.pick(source.read_box(outer))[inner]
        out = np.empty(box_shape(box), self.dtype)
        for part in parts:
            if self.gaps and self.gaps.is_unwritten(part, source.chunks):
                out[within(part, outer)] = self.gaps.fill
            else:
                out[within(part, outer)] = self.pick(source.read_box(part))[inner]
        return out

    def _no_items(self) -> np.ndarray:
        return self.pick(np.empty(0, self.source.dtype))


def _has_items(box: Box) -> bool:
    return 0 not in box_shape(box)


@dataclass(frozen=True)
class Contents:
    """A dataset, or one field of it."""

    values: DatasetValues
    #: ``None`` for a dataset that has no chunks.
    chunks: Shape | None
    #: What h5py reads where nothing was written.
    fill: np.ndarray
    #: The grid position of each written chunk, one in each row, or ``None`` to read everything.
    written: Ints | None

    def objects_written(self, chunking: Chunking) -> Ints | None:
        """Return the stored objects that hold written values, or ``None`` for all."""
        if self.written is None:
            return None
        return plan.objects_touched(chunking, self.chunks or chunking.shape, self.written)

    def field(self, name: str) -> Contents:
        values = self.values.field(name)
        added = values.shape[len(self.values.shape) :]
        fill, written = self.fill[name], self.written
        if written is not None:
            written = np.pad(written, ((0, 0), (0, len(added))))
        if added:
            # Zarr's fill value is one item, not an array of them.
            blank = elements.blank(values.dtype)
            if not elements.identical(fill, np.broadcast_to(blank, fill.shape)):
                written = None
            fill = blank
        chunks = None if self.chunks is None else (*self.chunks, *added)
        return replace(self, values=values, chunks=chunks, fill=fill, written=written)


def read_contents(node: Hdf5Node, shape: Shape) -> Contents:
    """Describe a dataset, padded to ``shape``. Any error but ``Unconvertible`` means damage."""
    dataset = node.item
    dtype = elements.numpy_dtype(dataset.id)
    if not dtype.base.names and (refusal := elements.refusal(dtype.base)):
        raise Unconvertible(refusal)
    if dtype.kind == "V" and getattr(dataset.id.get_type(), "get_tag", bytes)():
        raise Unconvertible("h5py cannot read an opaque type that has a tag")
    creation, blank = dataset.id.get_create_plist(), elements.blank(dtype.base)
    chunks = (*dataset.chunks, *dtype.shape) if dataset.chunks else None
    fill = _fill(dataset, creation, blank)
    # HDF5 cannot make a string's fill value in a file that is open only for reading.
    may_have_gaps = dtype.hasobject and fill is not blank
    if not (dataset.shape and dataset.size) or (_is_tiny(dataset, creation) and not may_have_gaps):
        values, written = DatasetValues(_read_whole(dataset)), None
    else:
        values = DatasetValues(_source(node, creation))
        written = None if fill is None else _written(dataset, len(values.shape))
        if may_have_gaps and fill is not None and written is not None:
            values = replace(values, gaps=Gaps(frozenset(map(tuple, written.tolist())), fill))
    fill = blank if fill is None else fill
    if dataset.shape and shape != dataset.shape:
        beyond = _padding_value(creation, fill)
        values = replace(values, padding=Padding((*shape, *dtype.shape), beyond))
        written = written if elements.identical(beyond, fill) else None
    return Contents(values, chunks, fill, written)


def _is_tiny(dataset: h5py.Dataset, creation: h5py.h5p.PropDCID) -> bool:
    is_small = dataset.size * item_bytes(dataset.dtype) <= _TINY_BYTES
    return is_small and _has_filters(creation) and not _is_in_other_files(creation)


def _read_whole(dataset: h5py.Dataset) -> np.ndarray:
    dtype = dataset.dtype
    shape = (0,) if dataset.shape is None else dataset.shape
    values = np.empty((*shape, *dtype.shape), dtype.base)
    if values.size:
        values[()] = dataset[()]
    return values


def _source(node: Hdf5Node, creation: h5py.h5p.PropDCID) -> ArraySource:
    if _is_in_other_files(creation):
        _require_other_files(node)
    try:
        return node.leaf()
    except (FormatError, MissingExtraError) as error:
        if _has_filters(creation):
            raise
        raise Unconvertible(str(error)) from error


def _is_in_other_files(creation: h5py.h5p.PropDCID) -> bool:
    return bool(creation.get_layout() == h5py.h5d.VIRTUAL or creation.get_external_count())


def _has_filters(creation: h5py.h5p.PropDCID) -> bool:
    """Tell whether HDF5 has every filter that a dataset uses."""
    numbers = (creation.get_filter(index)[0] for index in range(creation.get_nfilters()))
    return all(map(h5py.h5z.filter_avail, numbers))


def _padding_value(creation: h5py.h5p.PropDCID, fill: np.ndarray) -> np.ndarray:
    default = _NETCDF_FILLS.get(fill.dtype.str[1:])
    if default is None or creation.get_fill_time() != h5py.h5d.FILL_TIME_NEVER:
        return fill
    return np.array(default, fill.dtype)


def _fill(
    dataset: h5py.Dataset, creation: h5py.h5p.PropDCID, blank: np.ndarray
) -> np.ndarray | None:
    """Return the fill value, or ``None`` if h5py cannot report it."""
    if creation.fill_value_defined() != h5py.h5d.FILL_VALUE_USER_DEFINED:
        return blank
    # With fill time "never", reads give zeros whatever the fill value says.
    if creation.get_fill_time() == h5py.h5d.FILL_TIME_NEVER:
        return blank
    dtype = dataset.dtype
    if dtype.shape or (dtype.hasobject and not h5py.check_string_dtype(dtype)):
        return None
    fill = blank.copy()
    fill[()] = dataset.fillvalue
    return fill


def _written(dataset: h5py.Dataset, ndim: int) -> Ints | None:
    nothing = np.empty((0, ndim), np.int64)
    if dataset.chunks is None:
        elsewhere = dataset.is_virtual or dataset.external
        return None if elsewhere or dataset.id.get_storage_size() else nothing
    grid, count = grid_shape(dataset.shape, dataset.chunks), dataset.id.get_num_chunks()
    unlimited = [axis for axis, length in enumerate(dataset.maxshape) if length is None]
    # HDF5 reports wrong chunk positions when the one unlimited axis is not the first.
    if count >= math.prod(grid) or (len(unlimited) == 1 and unlimited != [0]):
        return None if count else nothing
    try:
        numbers = ChunkTable.of_dataset(dataset).numbers
    except NotOnAllowList:
        return None
    cells = np.column_stack(np.unravel_index(numbers, grid))
    return np.pad(cells, ((0, 0), (0, ndim - len(grid))))


def _require_other_files(node: Hdf5Node) -> None:
    dataset = node.item
    if node.location.remote:
        raise Unconvertible("its values are in other files, which a URL does not reach")
    if dataset.external:
        try:
            dataset[(0,) * dataset.ndim], dataset[(-1,) * dataset.ndim]
        except StorageError:
            raise
        except OSError as error:
            files = ", ".join(name for name, _, _ in dataset.external)
            raise Unconvertible(f"its values are in {files}, which cannot be read") from error
    # HDF5 would give fill values in place of a missing source.
    elif (others := OtherFiles.of(dataset, dataset.file.filename)) and others.missing:
        raise Unconvertible(f"some of its values are in {others.missing[0]}, which is missing")

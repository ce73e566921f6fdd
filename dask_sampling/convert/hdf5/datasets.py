"""Describes an HDF5 dataset for copying: its values, its fill value and its written chunks."""

from __future__ import annotations

import math
from dataclasses import replace

import h5py
import numpy as np

from dask_sampling.codecs.decoders import NotOnAllowList
from dask_sampling.convert import elements
from dask_sampling.convert.contents import Contents, DatasetValues, Gaps, Padding
from dask_sampling.convert.elements import Unconvertible
from dask_sampling.errors import FormatError, MissingExtraError, StorageError
from dask_sampling.formats.hdf5 import Hdf5Node
from dask_sampling.formats.hdf5.files import OtherFiles
from dask_sampling.formats.hdf5.flags import are_flags
from dask_sampling.formats.hdf5.index import ChunkTable
from dask_sampling.plan.answers import item_bytes
from dask_sampling.plan.request import Ints, Shape, grid_shape
from dask_sampling.sources.source import ArraySource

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
    is_plain = not (_is_in_other_files(creation) or are_flags(dataset.id))
    return is_small and is_plain and _has_filters(creation)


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

"""Turns whatever a caller names as an array into a source."""

from __future__ import annotations

import numbers
import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from dask_sampling.errors import ArgumentError, ArgumentTypeError, FormatError
from dask_sampling.formats.concat import Named, join_sources
from dask_sampling.formats.custom import MEMBERS, CustomSource
from dask_sampling.formats.hierarchy import Node, find_array, holds_array
from dask_sampling.formats.memmap import mapped_root, source_of_numpy
from dask_sampling.formats.patterns import expand
from dask_sampling.formats.registry import open_tree
from dask_sampling.formats.source import ArraySource
from dask_sampling.formats.sparse import SparseSource
from dask_sampling.formats.stored import StoredSource
from dask_sampling.storage.location import Location


def open_source(
    source: object, dataset: str | None = None, storage_options: Mapping[str, Any] | None = None
) -> ArraySource:
    """Return the source for anything that ``open_array`` accepts."""
    if dataset is not None and not isinstance(dataset, str):
        raise ArgumentTypeError(f"dataset must be a name, not {dataset!r}.")
    entries = _entries(source, storage_options)
    if len(entries) == 1:
        with _root_of(entries[0]) as root:
            return _open(entries[0], root, dataset).source
    arrays, named = [], False
    for number, entry in enumerate(entries, 1):
        with _root_of(entry) as root:
            is_group = root is not None and not holds_array(root)
            named |= is_group
            # Among files of mixed formats, a single array ignores the name if another may use it.
            ignore = not is_group and (named or number < len(entries))
            arrays.append(_open(entry, root, None if ignore else dataset))
    return join_sources(arrays)


def open_frames_source(source: object, storage_options: Mapping[str, Any] | None) -> ArraySource:
    """Return the source for anything that ``open_frames`` accepts."""
    from dask_sampling.formats.blosc2.batches import BatchSource
    from dask_sampling.formats.blosc2.frames import FramesSource

    found = []
    for entry in _entries(source, storage_options):
        with _root_of(entry) as root:
            items = _open(entry, root, None).source if root is None or root.is_array else None
        if not isinstance(items, BatchSource):
            raise FormatError(f"{_name(entry)} is no Blosc2 BatchArray. Open it with open_array.")
        found.append(items)
    stacks = []
    for items in [items for items in found if items.shape[0]] or found:
        with items.connect() as reader:
            stacks.append(Named(str(items.address), FramesSource.over(items, reader)))
    return join_sources(stacks)


def _entries(source: object, storage_options: Mapping[str, Any] | None) -> list[object]:
    """Return the locations and the open objects that make up a source, in order."""
    if isinstance(source, str | os.PathLike):
        return list(expand(source, storage_options))
    if not isinstance(source, list | tuple):
        return [source]
    if not source:
        raise ArgumentError("source is an empty list. Name at least one file.")
    for entry in source:
        # NumPy would stack these as rows, whereas a list is joined along axis 0.
        in_memory = isinstance(entry, np.ndarray) and mapped_root(entry) is None
        if in_memory or isinstance(entry, list | tuple | numbers.Number):
            raise ArgumentTypeError(
                f"A list must name files or open arrays, but holds a {type(entry).__name__}. "
                "Pass values in memory as one NumPy array."
            )
    return [found for entry in source for found in _entries(entry, storage_options)]


def _root_of(entry: object) -> AbstractContextManager[Node | None]:
    return open_tree(entry) if isinstance(entry, Location) else nullcontext(group_node(entry))


def _open(entry: object, root: Node | None, dataset: str | None) -> Named:
    if root is not None:
        node = find_array(root, dataset)
        return _with_rows(str(node), source_of_node(node))
    if dataset is not None:
        raise ArgumentError(f"dataset={dataset!r} needs a file or a group, but source is an array.")
    source = _object_source(entry)
    name = str(source.address) if isinstance(source, StoredSource) else _name(entry)
    return _with_rows(name, source)


def _name(entry: object) -> str:
    return entry.name() if isinstance(entry, Location) else f"The {type(entry).__name__}"


def source_of_node(node: Node) -> ArraySource:
    """Return the source of a node that ``holds_array``."""
    return node.source() if node.is_array else SparseSource.of(node)


def is_instance(value: object, module: str, name: str) -> bool:
    """Test for a library's class without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def group_node(group: Any) -> Node | None:
    """Return the node of an open h5py or zarr group, or ``None`` for anything else."""
    if is_instance(group, "h5py", "Group"):
        from dask_sampling.formats.hdf5 import Hdf5Node

        return Hdf5Node.of_handle(group)
    if is_instance(group, "zarr", "Group"):
        from dask_sampling.formats.zarr import ZarrHandleNode

        return ZarrHandleNode(group)
    return None


def _object_source(array: Any) -> ArraySource:
    if isinstance(array, ArraySource):
        return array
    if is_instance(array, "h5py", "Dataset"):
        from dask_sampling.formats.hdf5 import source_of_dataset

        return source_of_dataset(array)
    if is_instance(array, "zarr", "Array"):
        from dask_sampling.formats.zarr import source_of_array

        return source_of_array(array)
    if is_instance(array, "blosc2", "NDArray"):
        from dask_sampling.formats.blosc2 import source_of_ndarray

        return source_of_ndarray(array)
    if is_instance(array, "blosc2", "BatchArray"):
        from dask_sampling.formats.blosc2 import source_of_batch_array

        return source_of_batch_array(array)
    if type(array) in (np.ndarray, np.memmap):
        return source_of_numpy(array)
    if is_instance(array, "blosc2", "LazyArray") or is_instance(array, "blosc2", "Proxy"):
        raise ArgumentTypeError(
            f"A blosc2 {type(array).__name__} is a lazy expression or a proxy, and is never "
            "evaluated. Compute it first."
        )
    missing = [member for member in MEMBERS if not hasattr(array, member)]
    if not missing:
        return CustomSource(array)
    near = f", which this would be with {', '.join(missing)}" if hasattr(array, "read") else ""
    raise ArgumentTypeError(
        f"Cannot open a {type(array).__name__} as an array. Pass a path or URL, a NumPy, h5py, "
        f"zarr or blosc2 array, or a Source{near}."
    )


def _with_rows(name: str, source: ArraySource) -> Named:
    if not source.shape:
        raise ArgumentError(f"{name} is a scalar, so it has no rows to sample.")
    return Named(name, source)

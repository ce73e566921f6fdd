"""Turns whatever a caller names as an array into a source."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from dask_sampling.errors import ArgumentError, ArgumentTypeError
from dask_sampling.sources.base import ArraySource
from dask_sampling.sources.csr import SparseSource
from dask_sampling.sources.formats import open_tree
from dask_sampling.sources.handle import HandleSource
from dask_sampling.sources.tree import Node, find_array
from dask_sampling.storage.location import Location


def open_source(
    source: object, dataset: str | None = None, storage_options: Mapping[str, Any] | None = None
) -> ArraySource:
    """Return the source for anything that ``open_array`` accepts."""
    if dataset is not None and not isinstance(dataset, str):
        raise ArgumentTypeError(f"dataset must be a name, not {dataset!r}.")
    if isinstance(source, str | os.PathLike):
        with open_tree(Location.of(source, storage_options)) as root:
            node = find_array(root, dataset)
            return _with_rows(source_of_node(node), str(node))
    if (group := group_node(source)) is not None:
        node = find_array(group, dataset)
        return _with_rows(source_of_node(node), str(node))
    if dataset is not None:
        raise ArgumentError(f"dataset={dataset!r} needs a file or a group, but source is an array.")
    return _with_rows(_object_source(source), f"The {type(source).__name__}")


def source_of_node(node: Node) -> ArraySource:
    """Return the source of a node that ``holds_array``."""
    return node.source() if node.is_array else SparseSource.of(node)


def is_instance(value: object, module: str, name: str) -> bool:
    """Test for a library's class without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def group_node(group: Any) -> Node | None:
    """Return the node of an open h5py or zarr group, or ``None`` for anything else."""
    if is_instance(group, "h5py", "Group"):
        from dask_sampling.sources.hdf5.node import Hdf5Node

        return Hdf5Node.of_handle(group)
    if is_instance(group, "zarr", "Group"):
        from dask_sampling.sources.zarr.handles import ZarrHandleNode

        return ZarrHandleNode(group)
    return None


def _object_source(array: Any) -> ArraySource:
    if isinstance(array, ArraySource):
        return array
    if is_instance(array, "h5py", "Dataset"):
        from dask_sampling.sources.hdf5.node import source_of_dataset

        return source_of_dataset(array)
    if is_instance(array, "zarr", "Array"):
        from dask_sampling.sources.zarr.handles import source_of_array

        return source_of_array(array)
    if is_instance(array, "blosc2", "NDArray"):
        from dask_sampling.sources.blosc2.ndarray import source_of_ndarray

        return source_of_ndarray(array)
    if type(array) in (np.ndarray, np.memmap):
        return HandleSource(array, "the array is in memory")
    raise ArgumentTypeError(
        f"Cannot open a {type(array).__name__} as an array. Pass a path or URL, a NumPy, h5py, "
        "zarr or blosc2 array, or a Source."
    )


def _with_rows(source: ArraySource, name: str) -> ArraySource:
    if not source.shape:
        raise ArgumentError(f"{name} is a scalar, so it has no rows to sample.")
    return source

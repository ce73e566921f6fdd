"""Lists and opens the files and the objects that a caller names."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from dask_sampling.errors import ArgumentError, ArgumentTypeError, StorageError
from dask_sampling.formats.node import Node
from dask_sampling.formats.registry import adopt, open_tree
from dask_sampling.formats.sparse import SparseSource
from dask_sampling.libraries import is_frame, is_instance
from dask_sampling.plan.answers import is_sparse
from dask_sampling.sources.custom import MEMBERS, CustomSource
from dask_sampling.sources.memory import SparseInMemory
from dask_sampling.sources.source import ArraySource
from dask_sampling.sources.stored import StoredSource
from dask_sampling.storage.globs import files_named
from dask_sampling.storage.location import Location


def entries(source: object, storage_options: Mapping[str, Any] | None = None) -> list[object]:
    """Return the locations and the open objects that a path, a glob or a list names, in order."""
    if isinstance(source, str | os.PathLike):
        return list(files_named(source, storage_options))
    if not isinstance(source, list | tuple):
        return [source]
    if not source:
        raise ArgumentError("source is an empty list. Name at least one file.")
    return [found for entry in source for found in entries(entry, storage_options)]


def opened(entry: object, dataset: str | None = None) -> AbstractContextManager[Node | ArraySource]:
    """Open the root of a location, or adopt a caller's own group or array.

    ``dataset`` is a hint at what is opened next.
    """
    if isinstance(entry, Location):
        return open_tree(entry, dataset)
    return nullcontext(_adopted(entry))


def _adopted(item: Any) -> Node | ArraySource:
    if is_instance(item, "anndata", "AnnData"):
        item = item.X
    if any(is_instance(item, "anndata.abc", kind) for kind in ("CSRDataset", "CSCDataset")):
        item = item.group
    if isinstance(item, np.ndarray) and type(item).__module__.startswith("anndata."):
        item = np.asarray(item)  # A view's array has a class of its own.
    if is_sparse(item):
        return SparseInMemory(item)
    return item if isinstance(item, ArraySource) else adopt(item) or _custom(item)


def _custom(array: Any) -> ArraySource:
    missing = [member for member in MEMBERS if not hasattr(array, member)]
    if not missing:
        return CustomSource(array)
    if is_frame(array):
        raise ArgumentTypeError(
            f"A {type(array).__name__} is a table, and no array. Take its rows with subset."
        )
    near = f", which this would be with {', '.join(missing)}" if hasattr(array, "read") else ""
    raise ArgumentTypeError(
        f"Cannot open a {type(array).__name__} as an array. Pass a path or URL, a NumPy, SciPy, "
        f"h5py, zarr or blosc2 array, or a Source{near}."
    )


def name_of(entry: object) -> str:
    return entry.name() if isinstance(entry, Location) else f"The {type(entry).__name__}"


def source_of_node(node: Node) -> ArraySource:
    """Return the source of a node that ``holds_array``."""
    return node.source() if node.is_array else SparseSource.of(node)


@contextmanager
def node_behind(source: ArraySource) -> Iterator[tuple[Node, Node] | None]:
    """Give an array's node and the root of its file, if a path leads there."""
    stored, found = source.indptr if isinstance(source, SparseSource) else source, None
    with ExitStack() as stack:
        with suppress(StorageError):
            if isinstance(stored, StoredSource):
                path = stored.address.dataset
                root = stack.enter_context(open_tree(stored.address.location))
                path = posixpath.dirname(path) if source.sparse else path
                node = root.child(path) if path else root
                found = (node, root) if node else None
        yield found

"""Turns whatever a caller names as an array into a source: paths, globs, lists and objects."""

from __future__ import annotations

import glob
import numbers
import os
import posixpath
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dask_sampling.errors import (
    ArgumentError,
    ArgumentTypeError,
    FormatError,
    IndexShapeError,
    MissingFileError,
    StorageError,
)
from dask_sampling.formats.agreement import Agreement, Description, as_text, read_index
from dask_sampling.formats.anndata import ColumnArrays, cells_of, sparse_format
from dask_sampling.formats.custom import MEMBERS, CustomSource
from dask_sampling.formats.hierarchy import find_array
from dask_sampling.formats.joined import Joined
from dask_sampling.formats.memory import InMemory, SparseInMemory, mapped_root
from dask_sampling.formats.node import Node
from dask_sampling.formats.registry import adopt, open_tree
from dask_sampling.formats.source import ArraySource
from dask_sampling.formats.sparse import SparseSource
from dask_sampling.formats.steps import Mapped
from dask_sampling.formats.stored import StoredSource
from dask_sampling.plan.answers import is_sparse
from dask_sampling.plan.request import Ints
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location

_WILDCARD = re.compile(r"[*?[]")
# A wildcard in a URL's path, or in a chain. Brackets in the host are IPv6, and "?" begins a query.
_URL_PATTERN = re.compile(r"[\w+.-]+://[^/?]*/[^?]*[*[][^?]*|(?=.*\w::)[^?]*\*[^?]*")


@dataclass(frozen=True)
class _Described:
    source: ArraySource
    description: Description


def open_source(
    source: object,
    dataset: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    axis: int = 0,
) -> ArraySource:
    """Return the source for anything that ``open_array`` accepts. Files join along ``axis``."""
    if dataset is not None and not isinstance(dataset, str):
        raise ArgumentTypeError(f"dataset must be a name, not {dataset!r}.")
    _refuse_values_in_list(source)
    found = entries(source, storage_options)
    if len(found) == 1:
        with opened(found[0]) as item:
            return _array_in(found[0], item, dataset)[0]
    arrays, named = [], False
    for number, entry in enumerate(found, 1):
        with opened(entry) as item:
            is_group = isinstance(item, Node) and not (item.is_array or sparse_format(item))
            named |= is_group
            # Among files of mixed formats, a single array ignores the name if another may use it.
            ignore = not is_group and (named or number < len(found))
            array, node = _array_in(entry, item, None if ignore else dataset)
            if not -len(array.shape) <= axis < len(array.shape):
                raise IndexShapeError(f"{node or name_of(entry)} has no axis {axis}.")
            axis %= len(array.shape)
            if isinstance(entry, Location) and isinstance(item, Node) and node:
                arrays.append(_Described(array, Description.of(node, item, array.shape, axis)))
            else:
                arrays.append(_Described(array, _described_by_file(entry, array, axis)))
    return _joined(arrays, axis)


def open_frames_source(source: object, storage_options: Mapping[str, Any] | None) -> ArraySource:
    """Return the source for anything that ``open_frames`` accepts."""
    from dask_sampling.formats.blosc2.batches import BatchSource, FramesSource

    _refuse_values_in_list(source)
    found = []
    for entry in entries(source, storage_options):
        with opened(entry) as item:
            is_group = isinstance(item, Node) and not item.is_array
            items = None if is_group else _array_in(entry, item, None)[0]
        if not isinstance(items, BatchSource):
            raise FormatError(f"{name_of(entry)} is no Blosc2 BatchArray. Open it with open_array.")
        found.append(items)
    filled = [items for items in found if items.shape[0]] or found
    return _joined(
        [_Described(FramesSource.over(items), Description(str(items.address))) for items in filled]
    )


def entries(source: object, storage_options: Mapping[str, Any] | None = None) -> list[object]:
    """Return the locations and the open objects that a path, a glob or a list names, in order."""
    if isinstance(source, str | os.PathLike):
        return list(files_named(source, storage_options))
    if not isinstance(source, list | tuple):
        return [source]
    if not source:
        raise ArgumentError("source is an empty list. Name at least one file.")
    return [found for entry in source for found in entries(entry, storage_options)]


def opened(entry: object) -> AbstractContextManager[Node | ArraySource]:
    """Open the root of a location, or adopt a caller's own group or array."""
    if isinstance(entry, Location):
        return open_tree(entry)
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


def name_of(entry: object) -> str:
    return entry.name() if isinstance(entry, Location) else f"The {type(entry).__name__}"


def source_of_node(node: Node) -> ArraySource:
    """Return the source of a node that ``holds_array``."""
    return node.source() if node.is_array else SparseSource.of(node)


def is_instance(value: object, module: str, name: str) -> bool:
    """Test for a library's class without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _refuse_values_in_list(source: object) -> None:
    for entry in source if isinstance(source, list | tuple) else ():
        # NumPy would stack these as rows, whereas a list is joined along axis 0.
        in_memory = isinstance(entry, np.ndarray) and mapped_root(entry) is None
        if in_memory or isinstance(entry, list | tuple | numbers.Number):
            raise ArgumentTypeError(
                f"A list must name files or open arrays, but holds a {type(entry).__name__}. "
                "Pass values in memory as one NumPy array."
            )


def _custom(array: Any) -> ArraySource:
    missing = [member for member in MEMBERS if not hasattr(array, member)]
    if not missing:
        return CustomSource(array)
    near = f", which this would be with {', '.join(missing)}" if hasattr(array, "read") else ""
    raise ArgumentTypeError(
        f"Cannot open a {type(array).__name__} as an array. Pass a path or URL, a NumPy, SciPy, "
        f"h5py, zarr or blosc2 array, or a Source{near}."
    )


def _array_in(
    entry: object, item: Node | ArraySource, dataset: str | None
) -> tuple[ArraySource, Node | None]:
    node = None
    if isinstance(item, Node):
        node = find_array(item, dataset)
        item = source_of_node(node)
    elif dataset is not None:
        raise ArgumentError(f"dataset={dataset!r} needs a file or a group, but source is an array.")
    if not item.shape:
        raise ArgumentError(f"{node or name_of(entry)} is a scalar, so it has no rows to sample.")
    return item, node


def warn_of_disagreement(sources: Sequence[ArraySource]) -> None:
    """Warn if arrays that are joined elsewhere, as labels are, say other things of themselves."""
    if len(sources) > 1:
        first, *others = (_described_by_file(source, source, 0) for source in sources)
        agreement = Agreement(first)
        for other in others:
            agreement.check(other)


def _described_by_file(entry: Any, source: ArraySource, axis: int) -> Description:
    """Describe an array that is already open: an AnnData by itself, and any other by its file."""
    if is_instance(entry, "anndata", "AnnData") and axis == 0:
        genes = InMemory(np.asarray(entry.var_names, object))
        return Description(name_of(entry), genes={1: ColumnArrays("genes", genes)})
    with node_behind(source) as found:
        if found:
            return Description.of(*found, source.shape, axis)
    return Description(str(source.address) if isinstance(source, StoredSource) else name_of(entry))


def cell_names(source: ArraySource, rows: Ints) -> list[Any]:
    """Return what an AnnData file calls some ascending rows, as far as the first file has them."""
    while (isinstance(source, Joined) and source.axis == 0) or (
        isinstance(source, Mapped) and source.keeps_rows
    ):
        source = source.sources[0]
    with node_behind(source) as found:
        names = found and cells_of(*found)
        if not names or names.values.shape != source.shape[:1] or rows[0] >= source.shape[0]:
            return []
        return list(as_text(read_index(names, rows[rows < source.shape[0]])))


@contextmanager
def node_behind(source: ArraySource) -> Iterator[tuple[Node, Node] | None]:
    """Give an array's node and the root of its file, if a path leads there."""
    stored, found = source.indptr if isinstance(source, SparseSource) else source, None
    with ExitStack() as stack:
        with suppress(StorageError):
            if isinstance(stored, StoredSource):
                path = stored.address.dataset
                root = stack.enter_context(open_tree(stored.address.location))
                node = root.child(posixpath.dirname(path) if source.sparse else path)
                found = (node, root) if node else None
        yield found


def _joined(arrays: Sequence[_Described], axis: int = 0) -> ArraySource:
    """Return one source for all the arrays, which must agree in row shape and dtype."""
    first, sources = arrays[0], []
    agreement, rows = Agreement(first.description), _row_type(first.source, axis)
    for array in arrays:
        # What the files were found to agree in holds only for these versions.
        source = array.source.pinned() if array.description.says_anything else array.source
        if array is not first:
            agreement.check(array.description)
            index = [agreement.gene_order(array.description, at) for at in range(len(source.shape))]
            if not all(isinstance(part, slice) for part in index):
                source = Mapped.whole(source).indexed(index)
        if _row_type(source, axis) != rows:
            raise FormatError(
                f"{first.description.name} has {rows}, but {array.description.name} has "
                f"{_row_type(source, axis)}, so they cannot be joined. Leave one out or convert it."
            )
        sources.append(source)
    sources = [source for source in sources if source.shape[axis]] or [first.source]
    return sources[0] if len(sources) == 1 else Joined(sources, axis)


def _row_type(source: ArraySource, axis: int) -> str:
    sparse, shape = "sparse " if source.sparse else "", source.shape
    return f"{sparse}rows of shape {shape[:axis] + shape[axis + 1 :]} and dtype {source.dtype}"


def files_named(
    source: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
) -> list[Location]:
    """Return the file that a path or a URL names, or those of a glob in natural order."""
    location = Location.of(source, storage_options)
    if not _is_pattern(location):
        return [location]
    matches = _remote_matches(location) if location.remote else _local_matches(location.url)
    if not matches:
        raise MissingFileError(
            f"{location.name()} does not exist, and as a glob it matches no file. Check the path."
        )
    return [replace(location, url=url) for url in sorted(matches, key=natural_key)]


def natural_key(name: str) -> tuple[list[list[str | int]], str]:
    """Order names folder by folder, with numbers by value: ``part2`` before ``part10``."""
    folders = [re.split(r"([0-9]+)", folder) for folder in name.split("/")]
    return [
        [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
        for pieces in folders
    ], name


def _is_pattern(location: Location) -> bool:
    """Tell a glob from a name. What exists under that very name is never a glob."""
    if not location.remote:
        return _WILDCARD.search(_split_at_existing(location.url)[1]) is not None
    if not _URL_PATTERN.fullmatch(location.url):
        return False
    with suppress(StorageError), connect(location) as reader:
        return not (any(reader.versions(["", "zarr.json", ".zarray"])) or reader.names("", 1))
    return True


def _split_at_existing(path: str) -> tuple[str, str]:
    """Split a path after the part that exists, whose brackets are then only characters."""
    if os.path.lexists(path) or not _WILDCARD.search(path):
        return path, ""
    folder = next((parent for parent in Path(path).parents if os.path.isdir(parent)), Path())
    return str(folder), str(Path(path).relative_to(folder))


def _local_matches(path: str) -> list[str]:
    folder, pattern = _split_at_existing(path)
    # Two "**" can find one file twice.
    found = set(glob.glob(pattern, root_dir=folder, recursive=True))
    return [os.path.join(folder, name) for name in found]


def _remote_matches(location: Location) -> list[str]:
    from dask_sampling.storage.remote.filesystems import matching

    return matching(location)

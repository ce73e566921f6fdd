"""Turns whatever a caller names as an array into a source: paths, globs, lists and objects."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.align.rule import joined_dimensions
from dask_sampling.errors import (
    ArgumentError,
    ArgumentTypeError,
    FormatError,
    IndexShapeError,
)
from dask_sampling.formats.anndata import sparse_format
from dask_sampling.formats.node import Node
from dask_sampling.libraries import is_anndata
from dask_sampling.opening.inputs import entries, name_of, node_behind, opened, source_of_node
from dask_sampling.opening.joining import Agreement, Description
from dask_sampling.opening.search import find_array
from dask_sampling.opening.table_files import paths_in_folder
from dask_sampling.sources.joined import Joined
from dask_sampling.sources.memory import mapped_root
from dask_sampling.sources.source import ArraySource
from dask_sampling.sources.steps import Mapped
from dask_sampling.sources.stored import StoredSource
from dask_sampling.storage.location import Location
from dask_sampling.tables.column import Column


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
        with opened(found[0], dataset) as item:
            if not (parts := paths_in_folder(item) if isinstance(item, Node) else []):
                return _array_in(found[0], item, dataset)[0]
        found = [location for location, _ in parts]
    arrays, named = [], False
    for number, entry in enumerate(found, 1):
        with opened(entry, dataset) as item:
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


def _refuse_values_in_list(source: object) -> None:
    for entry in source if isinstance(source, list | tuple) else ():
        # NumPy would stack these as rows, whereas a list is joined along axis 0.
        in_memory = isinstance(entry, np.ndarray) and mapped_root(entry) is None
        if in_memory or isinstance(entry, list | tuple | numbers.Number):
            raise ArgumentTypeError(
                f"A list must name files or open arrays, but holds a {type(entry).__name__}. "
                "Pass values in memory as one NumPy array."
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


def _described_by_file(entry: Any, source: ArraySource, axis: int) -> Description:
    """Describe an array that is already open: an AnnData by itself, and any other by its file."""
    if is_anndata(entry) and axis == 0:
        genes = Column.held("genes", np.asarray(entry.var_names, object))
        return Description(name_of(entry), genes={1: genes})
    with node_behind(source) as found:
        if found:
            return Description.of(*found, source.shape, axis)
    return Description(str(source.address) if isinstance(source, StoredSource) else name_of(entry))


def _joined(arrays: Sequence[_Described], axis: int = 0) -> ArraySource:
    """Return one source for all the arrays, which must agree in row shape and dtype."""
    first, sources = arrays[0], []
    agreement, rows = Agreement(first.description), _row_type(first.source, axis)
    for array in arrays:
        # What the files were found to agree in holds only for these versions.
        source = array.source.pinned() if array.description.says_anything else array.source
        if array is not first:
            agreement.require(array.description)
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
    if len(sources) == 1:
        return sources[0]
    view, grids = Joined(sources, axis), [(a.description.name, a.source.dimensions) for a in arrays]
    view.dimensions = joined_dimensions(grids, axis)
    return view


def _row_type(source: ArraySource, axis: int) -> str:
    sparse, shape = "sparse " if source.sparse else "", source.shape
    return f"{sparse}rows of shape {shape[:axis] + shape[axis + 1 :]} and dtype {source.dtype}"

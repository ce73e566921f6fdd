"""Lists one array that is neither an HDF5 file nor a Zarr store: joined files, or a dask array."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dask
import dask.array as da
import numpy as np

from dask_sampling.align.georeference import Georeference
from dask_sampling.convert import elements
from dask_sampling.convert.contents import Contents, DatasetValues
from dask_sampling.convert.inventory import FILL, FoundArray, Inventory, SourceFile
from dask_sampling.convert.report import Note
from dask_sampling.convert.stores import version_of_store
from dask_sampling.errors import ArgumentError, FormatError
from dask_sampling.formats.anndata import SPARSE_MEMBERS, sparse_attributes
from dask_sampling.formats.zarr.array import ZarrSource
from dask_sampling.graph.dask_compat import is_dask_array
from dask_sampling.graph.general import computed_parts
from dask_sampling.graph.open import wrap_source
from dask_sampling.graph.origins import meaning_behind
from dask_sampling.opening.inputs import node_behind
from dask_sampling.plan.request import Shape
from dask_sampling.sources.joined import Joined
from dask_sampling.sources.memory import Range
from dask_sampling.sources.source import ArraySource, Leaf
from dask_sampling.sources.stored import StoredSource
from dask_sampling.storage.location import Location
from dask_sampling.write.inputs import are_inputs_known, paths_held_by
from dask_sampling.write.zarr_metadata import Json

# These describe one file's own axes, or are taken from the array as a whole.
_NOT_COPIED = ("DIMENSION_L", "_Netcdf4", "_ARRAY_DIMENSIONS", "transform", FILL)


def array_inventory(given: object, source: ArraySource, name: str) -> Inventory:
    """List an array as the root of the store. A sparse one is stored as anndata stores it."""
    if not source.shape:
        raise ArgumentError(f"{name} is a single value, with no rows to convert.")
    try:
        elements.require_storable(source.dtype)
    except elements.Unconvertible as error:
        raise FormatError(f"{name} cannot be converted: {error}.") from error
    leaves = list(source.versioned())
    is_stored = not computed_parts(source) and not any(leaf.in_process() for leaf in leaves)
    is_stored = is_stored and all(leaf.locations() for leaf in leaves)
    paths = set() if is_stored else paths_held_by(given)
    files = {at: _as_it_is(at, leaf) for leaf in leaves for at in leaf.locations()}
    found = Inventory(
        name, files=files, are_files_all=is_stored, stored_bytes=source.nbytes(source.shape)
    )
    found.held_paths = paths or set()
    found.are_files_known = paths is not None and are_inputs_known(source)
    darr = None
    if source.sparse or not is_stored:
        darr = given if is_dask_array(given) else wrap_source(source)
    if source.sparse:
        found.groups[""] = sparse_attributes("csr", source.shape)
        found.arrays += map(_computed, SPARSE_MEMBERS, _sparse_members(darr))
        return found
    attributes, names = _as_stored(source, found)
    attributes |= meaning_behind(source, 0, np.zeros(min(source.shape[0], 1), np.int64))
    if source.dimensions:
        place = getattr(source, "place", None) or Georeference.of_dimensions(source.dimensions)
        attributes, names = attributes | place.attrs, place.dims
        if not place.transform and any(axis.coords for axis in source.dimensions.axes):
            found.changed.append(Note("/", "its coordinates are no regular grid, and are left out"))
    array = _computed("", darr) if darr is not None else _array("", source)
    array = replace(array, attributes=_as_json(attributes), dimensions=names)
    found.arrays.append(replace(array, follows_cf=FILL in attributes, may_be_text=True))
    return found


def _as_stored(source: ArraySource, found: Inventory) -> tuple[Json, tuple[Any, ...] | None]:
    """Return the attributes and names of axes on which the files of an untouched array agree."""
    each: list[Json] = []
    for part in source.sources if isinstance(source, Joined) else [source]:
        with node_behind(part) as opened:
            if not opened:
                return {}, None
            node = opened[0]
            own = {key: node.attrs[key] for key in node.attrs if not key.startswith(_NOT_COPIED)}
            plain = {k: v for k, v in own.items() if np.asarray(v).dtype.kind in "biufSU"}
            names = [path and posixpath.basename(path) for path in node.dimensions()]
            each.append(dict.fromkeys(own) | _as_json(plain) | {"": names})
    keys = dict.fromkeys(key for own in each for key in own)
    agreed = {key: each[0].get(key) for key in keys if len({repr(o.get(key)) for o in each}) == 1}
    if left := [key for key in keys if key and agreed.get(key) is None]:
        reason = (
            f"these attributes differ between its files or are not plain, and are left out: {left}"
        )
        found.changed.append(Note("/", reason))
    names = agreed.pop("", None) or []
    kept = {key: value for key, value in agreed.items() if value is not None}
    return kept, tuple(names) if len(names) == len(source.shape) and all(names) else None


def _as_it_is(location: Location, leaf: Leaf) -> SourceFile | None:
    if isinstance(leaf, ZarrSource):
        return version_of_store(location, leaf.address.dataset)
    if isinstance(leaf, StoredSource) and leaf.address.key and not location.archive:
        return None  # A folder has no version of its own.
    return SourceFile.at(replace(location, archive=False))


def _array(path: str, source: ArraySource) -> FoundArray:
    chunks = source.chunks if source.decoded_unit() else None
    values = DatasetValues(
        source if 0 not in source.shape else np.empty(source.shape, source.dtype)
    )
    contents = Contents(values, chunks, elements.blank(source.dtype), None)
    return FoundArray(path, f"/{path}", contents, {}, None)


class _Outline(Range):
    """The shape and the dtype of an array whose blocks are handed to the tasks."""

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        super().__init__(shape)
        self.dtype = dtype

    def block_unit(self) -> Shape:
        return (1,) * len(self.shape)


def _computed(path: str, darr: Any) -> FoundArray:
    chunks = tuple(max(*own, 1) for own in darr.chunks)
    outline = _Outline(darr.shape, darr.dtype) if darr.size else np.empty(darr.shape, darr.dtype)
    contents = Contents(DatasetValues(outline), chunks, elements.blank(darr.dtype), None)
    return FoundArray(path, f"/{path}", contents, {}, None, computed=darr if darr.size else None)


def _sparse_members(darr: Any) -> list[Any]:
    """Return ``data``, ``indices`` and ``indptr``. Their lengths take a pass of their own."""
    blocks = darr.rechunk({1: -1}).to_delayed().ravel()
    lengths = dask.compute(*(dask.delayed(_row_lengths)(block) for block in blocks))
    indptr = np.append(0, np.cumsum(np.concatenate(lengths)))
    # SciPy would make both int64 if either needed it.
    index = np.dtype(np.int32 if max(indptr[-1], *darr.shape) < 2**31 else np.int64)

    def member(name: str, dtype: np.dtype) -> Any:
        parts = (dask.delayed(_member)(block, name, dtype) for block in blocks)
        sizes = [(int(own.sum()),) for own in lengths]
        return da.concatenate(
            [da.from_delayed(*pair, dtype) for pair in zip(parts, sizes, strict=True)]
        )

    return [
        member("data", darr.dtype),
        member("indices", index),
        da.from_array(indptr.astype(index)),
    ]


def _row_lengths(block: Any) -> np.ndarray:
    return np.diff(np.asarray(block.tocsr().indptr))


def _member(block: Any, name: str, dtype: np.dtype) -> np.ndarray:
    return np.asarray(getattr(block.tocsr(), name), dtype)


def _as_json(attributes: Mapping[str, Any]) -> Json:
    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return value.item() if value.size == 1 else value.tolist()

    loaded: Json = json.loads(json.dumps(dict(attributes), default=plain))
    return loaded

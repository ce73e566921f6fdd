"""Walks over a Zarr store, and lists the groups and arrays that its copy will have."""

from __future__ import annotations

import base64
import re
import struct
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from dask_sampling.convert import elements
from dask_sampling.convert.contents import Contents, DatasetValues
from dask_sampling.convert.hdf5.attributes import without_nan
from dask_sampling.convert.inventory import FILL, FoundArray, Inventory, SourceFile
from dask_sampling.convert.report import Note
from dask_sampling.errors import FormatError, StorageError
from dask_sampling.formats.zarr import ZarrNode
from dask_sampling.plan.request import Ints, Shape, grid_shape
from dask_sampling.sources.source import digest
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location, key_in
from dask_sampling.storage.reader import Reader, Version
from dask_sampling.write.zarr_metadata import DOCUMENTS, Json

_DIMENSIONS = "_ARRAY_DIMENSIONS"


def store_inventory(top: ZarrNode) -> Inventory:
    """List a group with all below it, or one array."""
    location, objects = top.location, _objects_below(top.reader, top.path)
    found = Inventory(str(top), stored_bytes=sum(each.size for each in objects.values()))
    if not (objects or top.is_array or top.names(1)):
        raise StorageError(
            f"{top} cannot be listed, so there is no telling what it holds. Call "
            "zarr.consolidate_metadata on it, or name one array as dataset."
        )
    found.files = {location: _as_listed(location, top.path, objects)}
    keys, waiting = np.array(sorted(objects), object), [(top, "")]
    while waiting:
        node, path = waiting.pop()
        if node.is_array:
            prefix = key_in(node.path, "")
            own = keys[keys.searchsorted(prefix) : keys.searchsorted(f"{prefix}\U0010ffff")]
            names = [key.removeprefix(prefix) for key in own] if objects else None
            _add_array(found, node, path, names)
            continue
        found.groups[path] = dict(node.attrs)
        for name in node.names(sys.maxsize):
            child = None if node.path_to(name) in objects else node.child(name)
            if isinstance(child, ZarrNode):
                waiting.append((child, key_in(path, name)))
            elif node.path_to(name) in objects and not name.startswith("."):
                found.skipped.append(Note(f"/{node.path_to(name)}", "it is no Zarr array or group"))
    found.arrays.sort(key=lambda array: array.path)
    summary = (top.document.get("consolidated_metadata") or {}).get("metadata", {})
    for array in found.arrays:
        # A converted netCDF file spells NaN as a number only in the root's copy of the metadata.
        for key, value in summary.get(array.path, {}).get("attributes", {}).items():
            if (
                repr(value) != repr(kept := array.attributes.get(key))
                and without_nan(value) == kept
            ):
                array.attributes[key], found.netcdf = value, True
    return found


def _objects_below(reader: Reader, folder: str) -> dict[str, Version]:
    """Return the version of each file. A store that cannot be listed gives none."""
    keys = [key_in(folder, name) for name in reader.names(folder, sys.maxsize)]
    found: dict[str, Version] = {}
    for key, version in sorted(zip(keys, reader.versions(keys), strict=True), key=lambda p: p[0]):
        found |= _objects_below(reader, key) if version is None else {key: version}
    return found


def version_of_store(location: Location, folder: str) -> SourceFile | None:
    return _as_listed(location, folder, _listing(location, folder))


def _as_listed(
    location: Location, folder: str, objects: Mapping[str, Version]
) -> SourceFile | None:
    """The metadata does not show a rewritten chunk, so the version is that of every object."""
    if not objects:
        return None
    return SourceFile(digest(objects), lambda: digest(_listing(location, folder)))


def _listing(location: Location, folder: str) -> dict[str, Version]:
    with connect(location) as reader:
        return _objects_below(reader, folder)


def _add_array(found: Inventory, node: ZarrNode, path: str, keys: list[str] | None) -> None:
    try:
        source, array = node.source(), node.library_object()
        elements.require_storable(source.dtype)
    except (FormatError, elements.Unconvertible) as error:
        if not path:
            raise FormatError(f"{node} cannot be converted: {error}") from error
        found.skipped.append(Note(f"/{node.path}", str(error).rstrip(".")))
        return
    fill, attributes = elements.blank(source.dtype), dict(node.attrs)
    if array.fill_value is not None:
        fill[()] = array.fill_value
    if source.shape and 0 not in source.shape:
        shards = getattr(array, "shards", None)
        written = _written(keys, grid_shape(source.shape, shards or source.chunks))
        is_regular = array.fill_value is not None and _is_regular(node.document)
        values = DatasetValues(source)
        contents = Contents(values, source.chunks, fill, written if is_regular else None, shards)
    else:
        held = np.empty(source.shape, source.dtype)
        held[...] = fill if source.shape else array[()]
        contents = Contents(DatasetValues(held), None, fill, None)
    names = attributes.pop(_DIMENSIONS, node.document.get("dimension_names"))
    follows_cf = names is not None or (not source.shape and FILL in attributes)
    if follows_cf:
        attributes = _with_plain_fill(attributes, node, fill, is_set=array.fill_value is not None)
    dimensions = tuple(names or ()) if follows_cf or not source.shape else None
    found.arrays.append(
        FoundArray(path, f"/{node.path}", contents, attributes, dimensions, follows_cf)
    )


def _is_regular(document: Mapping[str, Any]) -> bool:
    return bool(document.get("chunk_grid", {}).get("name", "regular") == "regular")


def _written(keys: list[str] | None, counts: Shape) -> Ints | None:
    """Return the places of the stored objects, unless that is all of them or is in doubt."""
    if keys is None:
        return None
    places = [re.split("[./]", key.lstrip("c./")) for key in keys if key not in DOCUMENTS]
    if len(places) >= np.prod(counts, dtype=object):
        return None
    with suppress(ValueError, OverflowError):
        cells = np.array(places, np.int64).reshape(len(places), len(counts))
        return cells if ((cells >= 0) & (cells < counts)).all() else None
    return None


def _with_plain_fill(attributes: Json, node: ZarrNode, fill: np.ndarray, *, is_set: bool) -> Json:
    """Spell what xarray takes for missing values as netCDF does, whichever the format is."""
    kind = fill.dtype.kind
    if node.document.get("zarr_format") == 2:
        if not is_set or kind not in "biufcT":
            return attributes
        mark = fill.item()
        return attributes | {FILL: [mark.real, mark.imag] if kind == "c" else mark}
    if kind in "fc" and FILL in attributes:
        with suppress(ValueError, TypeError, struct.error):
            texts = np.ravel(attributes[FILL]).tolist()
            parts = [struct.unpack("<d", base64.b64decode(text))[0] for text in texts]
            return attributes | {FILL: parts if kind == "c" else parts[0]}
    return attributes

"""Zarr formats 2 and 3: groups and arrays, from their JSON documents or as zarr's own objects."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import zarr
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, StorePath, ZipStore

from dask_sampling.align.georeference import Georeference
from dask_sampling.errors import FormatError, MissingFileError, StorageError
from dask_sampling.formats.node import Node
from dask_sampling.formats.registry import ZARR_DOCUMENTS
from dask_sampling.formats.zarr.array import ReaderStore, ZarrSource, chunks_of, refuse_pickle
from dask_sampling.formats.zarr.store import StoreReader, StoreSource, location_of_store
from dask_sampling.sources.library import HandleSource
from dask_sampling.sources.source import ArraySource
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location, key_in
from dask_sampling.storage.reader import FileChanged, Reader
from dask_sampling.storage.unfinished import refuse_unfinished

_NO_CHILDREN = {*ZARR_DOCUMENTS, ".zattrs", ".zmetadata"}


def open_root(reader: Reader) -> AbstractContextManager[Node]:
    return nullcontext(_node_at(reader, ""))


def adopt(item: object) -> Node | ArraySource | None:
    if isinstance(item, Store):
        return _node_in_store(item, "")
    if isinstance(item, StorePath):
        return _node_in_store(item.store, item.path)
    if isinstance(item, zarr.Group):
        return ZarrHandleNode(item)
    return source_of_array(item) if isinstance(item, zarr.Array) else None


def place_of(item: object) -> tuple[Location, str] | None:
    """Return the store of one of zarr's objects, and its path there."""
    if not isinstance(item, Store | StorePath | zarr.Group | zarr.Array):
        return None
    node = (
        _node_in_store(item, "")
        if isinstance(item, Store)
        else _node_in_store(item.store, item.path)
    )
    return node.location, node.path


def _node_at(reader: Reader, path: str) -> ZarrNode:
    node = ZarrNode.at(reader, path)
    if node is None or not node.key:
        refuse_unfinished(reader)
    if node is None:
        name = reader.location.name(path)
        raise MissingFileError(f"{name} does not exist, or is empty. Check the path.")
    return node


def _node_in_store(store: Store, path: str) -> ZarrNode:
    if _is_being_zipped(store):
        raise StorageError(f"{store} is open for writing. Close it first.")
    return _node_at(connect(_location_of(store) or location_of_store(store)), path)


class ZarrNode(Node):
    """``document`` is the JSON at ``key``. A folder without one counts as a group."""

    def __init__(self, reader: Reader, path: str, key: str, document: dict[str, Any]) -> None:
        self.reader, self.location, self.path = reader, reader.location, path
        self.key, self.document = key, document
        self.is_array = key.endswith(".zarray") or document.get("node_type") == "array"

    @classmethod
    def at(cls, reader: Reader, path: str) -> ZarrNode | None:
        refusal = None
        for name in ZARR_DOCUMENTS:
            try:
                document = _read_json(reader, key_in(path, name))
            except (FormatError, FileChanged):
                raise
            except StorageError as error:
                # Some servers answer 403 for what they do not have, so another name may work.
                refusal = refusal or error
                continue
            if document is not None:
                return cls(reader, path, key_in(path, name), document)
        if refusal is not None:
            raise refusal
        return cls(reader, path, "", {}) if reader.names(path, 1) else None

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        if self.key.endswith("zarr.json"):
            found = self.document.get("attributes")
            return found if isinstance(found, dict) else {}
        return _read_json(self.reader, key_in(self.path, ".zattrs")) or {}

    def library_object(self) -> Any:
        store, version = ReaderStore(self.reader), self.document.get("zarr_format")
        if self.is_array:
            return zarr.open_array(store, path=self.path, mode="r", zarr_format=version)
        return zarr.open_group(
            store, path=self.path, mode="r", zarr_format=version, use_consolidated=False
        )

    def source(self) -> ZarrSource:
        kind = StoreSource if isinstance(self.reader, StoreReader) else ZarrSource
        source = kind.of(self.reader, self.path, self.key, self.document)
        # A converted map is a lone array. In format 2 its attributes cost a request of their own.
        if self.path or (self.location.remote and not self.key.endswith("zarr.json")):
            return source
        dims = self.dimensions()
        place = Georeference.of_attrs(self.attrs, dims) if len(dims) == len(source.shape) else None
        return replace(source, place=place) if place else source

    def child(self, path: str) -> Node | None:
        if self.is_array or ".." in path.replace("\\", "/").split("/"):
            return None
        return self.at(self.reader, self.path_to(path))

    def names(self, limit: int) -> list[str]:
        if self.is_array:
            return []
        most = min(limit + len(_NO_CHILDREN), sys.maxsize)
        listed = self.reader.names(self.path, most) or self._consolidated()
        return [name for name in listed if name not in _NO_CHILDREN][:limit]

    def _consolidated(self) -> list[str]:
        """Return the names in the root's consolidated metadata, for a store with no listing."""
        root = _read_json(self.reader, "zarr.json") if self.key.endswith("zarr.json") else None
        summary = (
            root.get("consolidated_metadata") if root else _read_json(self.reader, ".zmetadata")
        )
        prefix = key_in(self.path, "")
        paths = (path for path in (summary or {}).get("metadata", ()) if path.startswith(prefix))
        return sorted({path.removeprefix(prefix).partition("/")[0] for path in paths})


def _read_json(reader: Reader, key: str) -> dict[str, Any] | None:
    (content,) = reader.read_whole([key])
    if content is None:
        return None
    try:
        document = json.loads(content)
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise FormatError(f"{reader.location.name(key)} is corrupt: it is not a JSON object.")
    return document


class ZarrHandleNode(Node):
    """A caller's own zarr group or array."""

    def __init__(self, item: zarr.Group | zarr.Array[Any]) -> None:
        self.item, self.path = item, item.path
        self.location = _location_of(item.store) or Location(type(item.store).__name__)
        self.is_array = isinstance(item, zarr.Array)

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.item.attrs

    def library_object(self) -> Any:
        return self.item

    def source(self) -> ArraySource:
        assert isinstance(self.item, zarr.Array)
        return source_of_array(self.item)

    def child(self, path: str) -> Node | None:
        if path == ".":
            return self
        item = self.item.get(path.strip("/")) if isinstance(self.item, zarr.Group) else None
        return None if item is None else ZarrHandleNode(item)

    def names(self, limit: int) -> list[str]:
        return sorted(islice(self.item.keys(), limit)) if isinstance(self.item, zarr.Group) else []


def source_of_array(array: zarr.Array[Any]) -> ArraySource:
    """Return a source that reopens the array's store by its address, or else uses the handle."""
    refuse_pickle(array.metadata.to_dict(), f"The zarr array {array.name!r}")
    location = _location_of(array.store) if type(array) is zarr.Array else None
    if location is not None and not _is_being_zipped(array.store):
        with connect(location) as reader:
            node = ZarrNode.at(reader, array.path)
            if node is None or not node.is_array:
                # zarr would read fill values from a relative path after a change of directory.
                raise MissingFileError(
                    f"The zarr array is not at {location.name(array.path)}. It has been moved, or "
                    "was opened by a relative path in another working directory. Open it again."
                )
            source = node.source()
        if node.document["zarr_format"] != array.metadata.zarr_format:
            return HandleSource(
                array, "zarr reads a folder that has both formats", chunks_of(array)
            )
        if source.shape != array.shape or source.dtype.newbyteorder(
            "="
        ) != array.dtype.newbyteorder("="):
            raise StorageError(f"{source.address} has changed since zarr opened it. Open it again.")
        # Format 3 reopens as native what was created as big-endian.
        if source.dtype == array.dtype:
            return source
        if source.encoding is not None:
            return replace(source, dtype=array.dtype)
    return HandleSource(array, "zarr reads through a store that no path reopens", chunks_of(array))


def _location_of(store: object) -> Location | None:
    if type(store) is LocalStore:
        return Location.of(store.root)
    if type(store) is ZipStore and store.path is not None:
        return replace(Location.of(store.path), archive=True)
    if type(store) is FsspecStore:
        filesystem = getattr(store.fs, "sync_fs", store.fs)
        # A file system that wraps another, such as a cache or a zip file, has no plain address.
        protocols = (
            {filesystem.protocol} if isinstance(filesystem.protocol, str) else filesystem.protocol
        )
        if "file" in protocols:
            return Location.of(store.path)
        if not filesystem.storage_args and {"http", "s3", "gs", "abfs"} & set(protocols):
            options = {k: v for k, v in filesystem.storage_options.items() if k != "asynchronous"}
            return Location.of(filesystem.unstrip_protocol(store.path), options)
    return None


def _is_being_zipped(store: object) -> bool:
    """Tell whether a zip file may still be open for writing, and so lack its directory."""
    # zarr has no public test for a closed store. In doubt the handle reads, which is always right.
    return isinstance(store, ZipStore) and not store.read_only and getattr(store, "_is_open", True)

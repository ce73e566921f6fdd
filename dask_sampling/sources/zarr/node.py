"""The groups and arrays of a Zarr store, read from their JSON documents alone."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from dask_sampling.errors import FormatError, StorageError
from dask_sampling.sources.base import ArraySource
from dask_sampling.sources.tree import Node
from dask_sampling.storage.reader import FileChanged, Reader

# In zarr's order: where a folder has both formats, format 3 counts.
_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")
_NO_CHILDREN = {*_DOCUMENTS, ".zattrs", ".zmetadata"}


def key_in(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


class ZarrNode(Node):
    """``document`` is the JSON at ``key``. A folder without one counts as a group."""

    def __init__(self, reader: Reader, path: str, key: str, document: dict[str, Any]) -> None:
        self.reader, self.location, self.path = reader, reader.location, path
        self.key, self.document = key, document
        self.is_array = key.endswith(".zarray") or document.get("node_type") == "array"

    @classmethod
    def at(cls, reader: Reader, path: str) -> ZarrNode | None:
        refusal = None
        for name in _DOCUMENTS:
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
            return self.document.get("attributes") or {}
        return _read_json(self.reader, key_in(self.path, ".zattrs")) or {}

    def source(self) -> ArraySource:
        from dask_sampling.sources.zarr.source import ZarrSource

        return ZarrSource.of(self)

    def child(self, path: str) -> Node | None:
        if self.is_array or ".." in path.replace("\\", "/").split("/"):
            return None
        return self.at(self.reader, self.path_to(path))

    def names(self, limit: int) -> list[str]:
        if self.is_array:
            return []
        listed = self.reader.names(self.path, limit + len(_NO_CHILDREN)) or self._consolidated()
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

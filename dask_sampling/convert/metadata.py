"""Writes the JSON documents of a Zarr store.

They are built here, not by zarr, so that a store is the same under every release of zarr: newer
ones describe compound types in a way that older ones cannot open.
"""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.convert import compression
from dask_sampling.convert.attributes import spell_float
from dask_sampling.convert.compression import Json
from dask_sampling.convert.elements import TEXT
from dask_sampling.convert.names import DOCUMENTS, ROOT_DOCUMENTS
from dask_sampling.convert.plan import Grid
from dask_sampling.plan.request import Shape
from dask_sampling.storage.location import key_in

#: The version of the rules by which HDF5 maps to Zarr. Raise it when one of them changes.
FORMAT_VERSION = 1
_STAMP = {"dask_sampling": {"format_version": FORMAT_VERSION, "must_understand": False}}
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_SIZED_TYPES = {"S": "null_terminated_bytes", "U": "fixed_length_utf32", "V": "raw_bytes"}


@dataclass(frozen=True)
class ArrayFormat:
    """All that decides an array's stored bytes."""

    zarr_format: int
    grid: Grid
    dtype: np.dtype
    #: The item of absent chunks. Format 2 may have none, and zarr then reads zeros.
    fill: np.ndarray | None
    compressors: tuple[Json, ...]

    @property
    def typesize(self) -> int:
        """The size of the items that a compressor sees."""
        return 1 if self.dtype.kind in "TO" else self.dtype.itemsize

    def key(self, cell: Shape) -> str:
        if self.zarr_format == 2:
            return ".".join(map(str, cell)) or "0"
        return "/".join(["c", *map(str, cell)])

    def document(self) -> Json:
        """Return the array's metadata, without attributes and dimension names."""
        return self._format_2() if self.zarr_format == 2 else self._format_3()

    def _format_2(self) -> Json:
        dtype, variable = self.dtype, self.dtype.kind in "TO"
        return {
            "zarr_format": 2,
            "shape": list(self.grid.shape),
            "chunks": list(self.grid.chunks),
            "dtype": "|O" if variable else [*map(list, dtype.descr)] if dtype.names else dtype.str,
            "fill_value": None if self.fill is None else _spell_fill(self.fill, dtype),
            "order": "C",
            "filters": [{"id": _variable_codec(dtype)}] if variable else None,
            "compressor": compression.format_2(self.compressors[0]) if self.compressors else None,
            "dimension_separator": ".",
        }

    def _format_3(self) -> Json:
        assert self.fill is not None
        grid = self.grid
        codecs: list[Json] = [_LITTLE_ENDIAN]
        if self.dtype.kind in "TO":
            codecs = [{"name": _variable_codec(self.dtype), "configuration": {}}]
        codecs += [compression.format_3(config, self.typesize) for config in self.compressors]
        if grid.shards is not None:
            sharding = {
                "chunk_shape": list(grid.chunks),
                "codecs": codecs,
                "index_codecs": [_LITTLE_ENDIAN, {"name": "crc32c"}],
                "index_location": "end",
            }
            codecs = [{"name": "sharding_indexed", "configuration": sharding}]
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(grid.shape),
            "data_type": _data_type(self.dtype),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(grid.unit)}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": _spell_fill(self.fill, self.dtype),
            "codecs": codecs,
        }


def array_documents(form: ArrayFormat, attributes: Json, dimensions: tuple[str, ...]) -> Json:
    """Return an array's documents by name."""
    if form.zarr_format == 2:
        named = attributes | {"_ARRAY_DIMENSIONS": list(dimensions)}
        return {".zattrs": named, ".zarray": form.document()}
    named = {"attributes": attributes, "dimension_names": list(dimensions)}
    return {"zarr.json": form.document() | named}


def group_documents(zarr_format: int, attributes: Json) -> Json:
    if zarr_format == 2:
        return {".zattrs": attributes, ".zgroup": {"zarr_format": 2}}
    return {"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": attributes}}


def store_documents(nodes: Mapping[str, Json]) -> dict[str, bytes]:
    """Return every document by key, given each node's documents by its path."""
    # zarr expects the members of one group to be listed together.
    paths = sorted(nodes, key=lambda path: (path.count("/"), path.split("/")))
    ordered = {path: nodes[path] for path in paths}
    return {
        key_in(path, name): json.dumps(document, allow_nan=False).encode()
        for path, documents in (ordered | {"": _summarised(ordered)}).items()
        for name, document in documents.items()
    }


def in_turns(keys: Iterable[str]) -> list[list[str]]:
    """Return a store's keys in batches to write one after another, or to delete in reverse.

    No node then opens without its chunks, its attributes and its members. The root comes last.
    """
    batches: dict[tuple[bool, int, bool], list[str]] = {}
    for key in keys:
        name = key.rpartition("/")[2]
        is_document = name in DOCUMENTS
        turn = is_document, -key.count("/") * is_document, name in ROOT_DOCUMENTS
        batches.setdefault(turn, []).append(key)
    return [batches[turn] for turn in sorted(batches)]


def xarray_fill(fill: np.ndarray) -> Any:
    """Return a numeric ``_FillValue`` attribute in the form that xarray demands of format 3."""

    def packed(number: float) -> str:
        return base64.standard_b64encode(struct.pack("<d", number)).decode()

    item = fill.item()
    if fill.dtype.kind == "c":
        return [packed(item.real), packed(item.imag)]
    return packed(item) if fill.dtype.kind == "f" else item


def _summarised(nodes: Mapping[str, Json]) -> Json:
    """Return the root's documents with consolidated metadata, which also bears our stamp."""
    root = nodes[""].get("zarr.json")
    if root is None:
        summary = {
            key_in(path, name): document
            for path, documents in nodes.items()
            for name, document in documents.items()
        }
        stamped = {"zarr_consolidated_format": 1, "metadata": summary} | _STAMP
        return nodes[""] | {".zmetadata": stamped}
    if root["node_type"] == "array":
        return {"zarr.json": root | _STAMP}
    inline = {"kind": "inline", "must_understand": False, "metadata": {}}
    members = {path: dict(documents["zarr.json"]) for path, documents in nodes.items() if path}
    for member in members.values():
        if member["node_type"] == "group":
            member["consolidated_metadata"] = inline
    return {"zarr.json": root | {"consolidated_metadata": inline | {"metadata": members} | _STAMP}}


def _variable_codec(dtype: np.dtype) -> str:
    return "vlen-utf8" if dtype == TEXT else "vlen-bytes"


def _data_type(dtype: np.dtype) -> str | Json:
    if dtype.names:
        fields = [[name, _data_type(dtype[name])] for name in dtype.names]
        return {"name": "structured", "configuration": {"fields": fields}}
    if dtype.kind in _SIZED_TYPES:
        return {"name": _SIZED_TYPES[dtype.kind], "configuration": {"length_bytes": dtype.itemsize}}
    if dtype.kind in "mM":
        unit, scale = np.datetime_data(dtype)
        settings = {"unit": unit, "scale_factor": scale}
        return {"name": f"numpy.{dtype.type.__name__}", "configuration": settings}
    return {"T": "string", "O": "variable_length_bytes"}.get(dtype.kind, dtype.name)


def _spell_fill(fill: np.ndarray, dtype: np.dtype) -> Any:
    if dtype.kind in "SVO":
        content = fill.tobytes() if dtype.kind == "V" else fill.item()
        return base64.standard_b64encode(content).decode()
    if dtype.kind in "mM":
        return fill.view("<i8").item()
    item = fill.item()
    if dtype.kind == "c":
        return [spell_float(item.real), spell_float(item.imag)]
    return spell_float(item) if dtype.kind == "f" else item

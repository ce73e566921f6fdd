"""Describes a Zarr store: how its arrays are stored, and the JSON documents that say so.

The documents are built here, not by zarr's metadata classes, so that a store is the same bytes
under every release of zarr: newer ones describe compound types in a way that older ones cannot
open.
"""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numcodecs
import numpy as np
from numcodecs.abc import Codec

from dask_sampling.plan.request import Box, Shape
from dask_sampling.storage.location import key_in

Json = dict[str, Any]

#: A group or an array opens once one of these is at its root.
ROOT_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")
DOCUMENTS = (*ROOT_DOCUMENTS, ".zattrs", ".zmetadata")
#: The stored dtype of text of any length. ``object`` is that of bytes. In memory both are objects.
TEXT = np.dtypes.StringDType()
_BLOSC = {"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1, "blocksize": 0}
#: The numcodecs configurations that each name stands for.
COMPRESSORS: dict[str, list[Json]] = {
    "auto": [_BLOSC],
    "blosc": [_BLOSC],
    "lz4": [_BLOSC | {"cname": "lz4", "clevel": 5}],
    "zstd": [{"id": "zstd", "level": 3}],
    "gzip": [{"id": "gzip", "level": 5}],
    "none": [],
}
#: Format 3's words for Blosc's shuffles, in the order of numcodecs' numbers.
SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_BLOSC_LONGEST_ITEM = 255
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_SIZED_TYPES = {"S": "null_terminated_bytes", "U": "fixed_length_utf32", "V": "raw_bytes"}


@dataclass(frozen=True)
class Chunking:
    """How an array is cut up. ``shards`` is a multiple of ``chunks``, or ``None``."""

    shape: Shape
    chunks: Shape
    shards: Shape | None = None

    @property
    def unit(self) -> Shape:
        """The shape of one stored object."""
        return self.shards or self.chunks

    def box_of(self, cell: Shape) -> Box:
        """Return the part of the array that an object holds."""
        return tuple(
            slice(index * size, min((index + 1) * size, length))
            for index, size, length in zip(cell, self.unit, self.shape, strict=True)
        )


@dataclass(frozen=True)
class ArrayFormat:
    """All that decides an array's stored bytes."""

    zarr_format: int
    chunking: Chunking
    dtype: np.dtype
    #: The item of absent chunks. Format 2 may have none, and zarr then reads zeros.
    fill: np.ndarray | None
    compressors: tuple[Json, ...]

    @property
    def typesize(self) -> int:
        """The size of the items that a compressor sees."""
        return 1 if self.dtype.kind in "TO" else self.dtype.itemsize

    def codecs(self) -> list[Codec]:
        return [numcodecs.get_codec(_for_items(each, self.typesize)) for each in self.compressors]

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
            "shape": list(self.chunking.shape),
            "chunks": list(self.chunking.chunks),
            "dtype": "|O" if variable else [*map(list, dtype.descr)] if dtype.names else dtype.str,
            "fill_value": None if self.fill is None else _spell_fill(self.fill, dtype),
            "order": "C",
            "filters": [{"id": _variable_codec(dtype)}] if variable else None,
            "compressor": _compressor_in_format_2(self.compressors[0])
            if self.compressors
            else None,
            "dimension_separator": ".",
        }

    def _format_3(self) -> Json:
        assert self.fill is not None
        chunking = self.chunking
        codecs: list[Json] = [_LITTLE_ENDIAN]
        if self.dtype.kind in "TO":
            codecs = [{"name": _variable_codec(self.dtype), "configuration": {}}]
        codecs += [_compressor_in_format_3(config, self.typesize) for config in self.compressors]
        if chunking.shards is not None:
            sharding = {
                "chunk_shape": list(chunking.chunks),
                "codecs": codecs,
                "index_codecs": [_LITTLE_ENDIAN, {"name": "crc32c"}],
                "index_location": "end",
            }
            codecs = [{"name": "sharding_indexed", "configuration": sharding}]
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(chunking.shape),
            "data_type": _data_type(self.dtype),
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": list(chunking.unit)},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": _spell_fill(self.fill, self.dtype),
            "codecs": codecs,
        }


def group_documents(zarr_format: int, attributes: Json) -> Json:
    if zarr_format == 2:
        return {".zattrs": attributes, ".zgroup": {"zarr_format": 2}}
    return {"zarr.json": {"zarr_format": 3, "node_type": "group", "attributes": attributes}}


def array_documents(
    form: ArrayFormat, attributes: Json, dimensions: Sequence[str] | None = None
) -> Json:
    """Return an array's documents by name."""
    if form.zarr_format == 2:
        names = {} if dimensions is None else {"_ARRAY_DIMENSIONS": list(dimensions)}
        return {".zattrs": attributes | names, ".zarray": form.document()}
    names = {} if dimensions is None else {"dimension_names": list(dimensions)}
    return {"zarr.json": form.document() | {"attributes": attributes} | names}


def store_documents(nodes: Mapping[str, Json], *, allow_nan: bool = False) -> dict[str, bytes]:
    """Return every document by key, given each node's documents by its path."""
    return {
        key_in(path, name): json.dumps(document, allow_nan=allow_nan).encode()
        for path, documents in nodes.items()
        for name, document in documents.items()
    }


def consolidated(nodes: Mapping[str, Json], stamp: Json) -> dict[str, Json]:
    """Return the nodes with all their metadata repeated at the root, and ``stamp`` beside that."""
    # zarr expects the members of one group to be listed together.
    paths = sorted(nodes, key=lambda path: (path.count("/"), path.split("/")))
    ordered = {path: nodes[path] for path in paths}
    return ordered | {"": _summarised(ordered, stamp)}


def _summarised(nodes: Mapping[str, Json], stamp: Json) -> Json:
    root = nodes[""].get("zarr.json")
    if root is None:
        summary = {
            key_in(path, name): document
            for path, documents in nodes.items()
            for name, document in documents.items()
        }
        stamped = {"zarr_consolidated_format": 1, "metadata": summary} | stamp
        return nodes[""] | {".zmetadata": stamped}
    if root["node_type"] == "array":
        return {"zarr.json": root | stamp}
    inline = {"kind": "inline", "must_understand": False, "metadata": {}}
    members = {path: dict(documents["zarr.json"]) for path, documents in nodes.items() if path}
    for member in members.values():
        if member["node_type"] == "group":
            member["consolidated_metadata"] = inline
    return {"zarr.json": root | {"consolidated_metadata": inline | {"metadata": members} | stamp}}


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


def spell_float(value: float) -> float | str:
    """Return a float as Zarr writes one in its metadata."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _compressor_in_format_2(config: Json) -> Json:
    # Readers that predate zstd's checksum option refuse the key.
    return {key: value for key, value in config.items() if (key, value) != ("checksum", False)}


def _compressor_in_format_3(config: Json, itemsize: int) -> Json:
    settings = _for_items(config, itemsize)
    name = settings.pop("id")
    if name == "crc32c":
        return {"name": name}
    if name == "blosc":
        settings["shuffle"] = SHUFFLES[settings["shuffle"]]
    standard = name in ("blosc", "zstd", "gzip")
    return {"name": name if standard else f"numcodecs.{name}", "configuration": settings}


def _for_items(config: Json, itemsize: int) -> Json:
    if config["id"] != "blosc":
        return dict(config)
    typesize = itemsize if itemsize <= _BLOSC_LONGEST_ITEM else 1
    # Format 3 has no word for numcodecs' automatic shuffle.
    automatic = 2 if typesize == 1 else 1
    shuffle = automatic if config["shuffle"] == -1 else config["shuffle"]
    return config | {"typesize": typesize, "shuffle": shuffle}

"""Describes a Zarr store: how its arrays are stored, and its JSON documents, which zarr writes.

The documents are returned, not stored, so that a conversion can store them after the chunks.
"""

from __future__ import annotations

import json
import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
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
#: Text of any length is stored as this dtype, and bytes as ``object``. In memory both are objects.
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
#: Format 3's names for Blosc's shuffles, in the order of numcodecs' numbers.
SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_BLOSC_LONGEST_ITEM = 255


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
    #: The value of absent chunks. Format 2 may have none, and zarr then reads zeros.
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

    @cached_property
    def document(self) -> Json:
        """The array's metadata, without its attributes and dimension names."""
        # zarr takes a millisecond for an array, and a file may have thousands that are alike.
        return _array_document(pickle.dumps(self))


@lru_cache(256)
def _array_document(pickled: bytes) -> Json:
    import zarr

    form: ArrayFormat = pickle.loads(pickled)
    compressors: list[Any] = list(form.compressors)
    if form.zarr_format == 3:
        compressors = [_compressor_in_format_3(config, form.typesize) for config in compressors]
    documents = _written_by(
        zarr.create_array,
        zarr_format=form.zarr_format,
        shape=form.chunking.shape,
        chunks=form.chunking.chunks,
        shards=form.chunking.shards,
        dtype=_zarr_dtype(form.dtype),
        fill_value=None if form.fill is None else form.fill[()],
        compressors=compressors or None,
        order="C",
    )
    document: Json = documents[".zarray" if form.zarr_format == 2 else "zarr.json"]
    if form.zarr_format == 3 and form.dtype.names:
        # zarr leaves out the byte order of records, and its newer releases then warn on reading.
        document["codecs"][0]["configuration"] = {"endian": "little"}
    return document


@cache
def _empty_group(zarr_format: int) -> Json:
    import zarr

    return _written_by(zarr.create_group, zarr_format=zarr_format)


def _written_by(create: Callable[..., object], **options: Any) -> Json:
    """Let zarr create a group or an array in memory, and return its documents by name."""
    from zarr.storage import MemoryStore

    stored: dict[str, Any] = {}
    # zarr warns of types and codecs that format 3 has not standardised.
    with warnings.catch_warnings(action="ignore"):
        create(store=MemoryStore(stored), **options)
    return {name: json.loads(content.to_bytes()) for name, content in stored.items()}


def _zarr_dtype(dtype: np.dtype) -> Any:
    from zarr.dtype import Structured, VariableLengthBytes, parse_dtype

    if dtype.names:
        # Newer releases of zarr would choose "struct", which 3.1 cannot open.
        return Structured(fields=tuple((name, _zarr_dtype(dtype[name])) for name in dtype.names))
    return VariableLengthBytes() if dtype.kind == "O" else parse_dtype(dtype, zarr_format=3)


def group_documents(zarr_format: int, attributes: Json) -> Json:
    """Return a group's documents by name."""
    empty = _empty_group(zarr_format)
    if zarr_format == 2:
        return {".zattrs": attributes, ".zgroup": empty[".zgroup"]}
    return {"zarr.json": empty["zarr.json"] | {"attributes": attributes}}


def array_documents(
    form: ArrayFormat, attributes: Json, dimensions: Sequence[str | None] | None = None
) -> Json:
    """Return an array's documents by name."""
    if form.zarr_format == 2:
        names = {} if dimensions is None else {"_ARRAY_DIMENSIONS": list(dimensions)}
        return {".zattrs": attributes | names, ".zarray": form.document}
    names = {} if dimensions is None else {"dimension_names": list(dimensions)}
    return {"zarr.json": form.document | {"attributes": attributes} | names}


def store_documents(nodes: Mapping[str, Json], *, allow_nan: bool = False) -> dict[str, bytes]:
    """Return every document by key, given each node's documents by its path."""
    return {
        key_in(path, name): json.dumps(document, allow_nan=allow_nan).encode()
        for path, documents in nodes.items()
        for name, document in documents.items()
    }


def consolidated(nodes: Mapping[str, Json], stamp: Json) -> dict[str, Json]:
    """Return the nodes with all their metadata repeated at the root, and ``stamp`` beside that.

    ``zarr.consolidate_metadata`` is not used, as its newer releases rewrite records as "struct".
    """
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

    In this order, no group or array opens before its chunks, attributes and members are there.
    """
    batches: dict[tuple[bool, int, bool], list[str]] = {}
    for key in keys:
        name = key.rpartition("/")[2]
        is_document = name in DOCUMENTS
        turn = is_document, -key.count("/") * is_document, name in ROOT_DOCUMENTS
        batches.setdefault(turn, []).append(key)
    return [batches[turn] for turn in sorted(batches)]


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
    # Format 3 has no name for numcodecs' automatic shuffle.
    automatic = 2 if typesize == 1 else 1
    shuffle = automatic if config["shuffle"] == -1 else config["shuffle"]
    return config | {"typesize": typesize, "shuffle": shuffle}

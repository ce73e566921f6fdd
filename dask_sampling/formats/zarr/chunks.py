"""Decides from the metadata whether a Zarr array can be read raw, and finds its chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from dask_sampling.codecs.compressors import CHECKSUM_BYTES, Inflate, Verified, Zstd, crc32c_holds
from dask_sampling.codecs.decoders import (
    Decoder,
    NotOnAllowList,
    Plain,
    Repeated,
    Runs,
    read_by_kind,
)
from dask_sampling.plan.layout import ChunkLayout
from dask_sampling.plan.request import Ints, Shape, run_bounds
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.location import key_in
from dask_sampling.storage.reader import Bytes, Reader, Version

Json = dict[str, Any]
_COMPRESSORS = ("zstd", "gzip", "zlib", "blosc")
# The index entry of an inner chunk that was never written: 2**64 - 1, read as int64.
_EMPTY = -1
_INDEX_BYTES_KEPT = 32 << 20
# Above this, reading part of a chunk is worth the further round trips.
_PARTIAL_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class Sharding:
    """How many inner chunks a shard has on each axis, and how its index is stored."""

    grid: Shape
    index_at_end: bool
    index_checksum: bool


@dataclass(frozen=True)
class Encoding:
    """How chunks are named, laid out and compressed."""

    key_prefix: str
    separator: str
    layout: ChunkLayout
    stored_dtype: np.dtype
    compressor: str | None
    checksum: bool = False
    sharding: Sharding | None = None

    def decoder(self) -> Decoder:
        decoder: Decoder = Plain()
        if self.compressor == "blosc":
            from dask_sampling.codecs.blosc import Blosc

            decoder = Blosc()
        elif self.compressor == "zstd":
            decoder = Zstd()
        elif self.compressor:
            decoder = Inflate(gzip=self.compressor == "gzip")
        return Verified(decoder, crc32c_holds) if self.checksum else decoder


def encoding_of(document: Json, dtype: np.dtype) -> Encoding | str:
    """Return the encoding of an array whose metadata zarr has accepted, or why zarr must decode."""
    try:
        return (_format_2 if document["zarr_format"] == 2 else _format_3)(document, dtype)
    except NotOnAllowList as refusal:
        return f"zarr decodes {refusal}"
    except (LookupError, TypeError, AttributeError, ZeroDivisionError):
        return "zarr decodes metadata of an unfamiliar form"


def codec_names(value: Any) -> Iterator[str]:
    """Yield the name of every codec in some metadata, those inside shards included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from codec_names(item)
    elif isinstance(value, dict):
        yield from (str(value[key]) for key in ("id", "name") if key in value)
        for key in ("filters", "compressor", "codecs", "index_codecs", "configuration"):
            yield from codec_names(value.get(key))


def _format_2(document: Json, dtype: np.dtype) -> Encoding:
    compressor = document["compressor"]["id"] if document.get("compressor") else None
    if document.get("filters") or compressor not in (None, *_COMPRESSORS):
        raise NotOnAllowList(f"the codecs {', '.join(codec_names(document))}")
    if dtype.kind not in "biufcmMSU" or not dtype.itemsize:
        raise NotOnAllowList(f"the dtype {dtype}")
    if dtype.kind in "mM" and document["fill_value"] is None:
        raise NotOnAllowList("times with no fill value")
    chunks = tuple(document["chunks"])
    order = tuple(reversed(range(len(chunks)))) if document["order"] == "F" else None
    layout = ChunkLayout(chunks, dtype.itemsize, order)
    return Encoding("", document.get("dimension_separator") or ".", layout, dtype, compressor)


def _format_3(document: Json, dtype: np.dtype) -> Encoding:
    grid, keys, codecs = document["chunk_grid"], document["chunk_key_encoding"], document["codecs"]
    plain_keys = keys["name"] in ("default", "v2") and not document.get("storage_transformers")
    if grid["name"] != "regular" or not plain_keys:
        raise NotOnAllowList("this chunk grid, or these chunk keys")
    # Structs are left out, as one release of zarr does not record their byte order.
    if dtype.kind not in "biufcmM":
        raise NotOnAllowList(f"the dtype {dtype}")
    chunks, sharding = tuple(grid["configuration"]["chunk_shape"]), None
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        inner = codecs[0]["configuration"]
        sharding = _sharding(inner, chunks)
        chunks, codecs = tuple(inner["chunk_shape"]), inner["codecs"]
    settings = {codec["name"]: codec.get("configuration") or {} for codec in codecs}
    compressor = next((name for name in _COMPRESSORS if name in settings), None)
    allowed = [name for name in ("transpose", "bytes", compressor, "crc32c") if name in settings]
    if [codec["name"] for codec in codecs] != allowed or "bytes" not in settings:
        raise NotOnAllowList(f"the codecs {', '.join(codec_names(document))}")
    order = tuple(settings["transpose"]["order"]) if "transpose" in settings else None
    separator = keys.get("configuration", {}).get("separator", ".")
    if keys["name"] == "default":
        separator = keys.get("configuration", {}).get("separator", "/")
    return Encoding(
        key_prefix=f"c{separator}" if keys["name"] == "default" else "",
        separator=separator,
        layout=ChunkLayout(chunks, dtype.itemsize, order),
        # The codec, not the array's dtype, has the stored byte order.
        stored_dtype=dtype.newbyteorder(">" if settings["bytes"].get("endian") == "big" else "<"),
        compressor=compressor,
        checksum="crc32c" in settings,
        sharding=sharding,
    )


def _sharding(settings: Json, shard_shape: Shape) -> Sharding:
    index_codecs = settings["index_codecs"]
    names = [codec["name"] for codec in index_codecs]
    little = index_codecs[0].get("configuration", {}).get("endian") == "little"
    steps = list(map(divmod, shard_shape, settings["chunk_shape"]))
    if (
        names not in (["bytes"], ["bytes", "crc32c"])
        or not little
        or any(rest for _, rest in steps)
    ):
        raise NotOnAllowList("this shard index")
    at_end = settings.get("index_location", "end") == "end"
    return Sharding(tuple(count for count, _ in steps), at_end, "crc32c" in names)


@dataclass(frozen=True)
class ZarrChunks:
    """Reads a Zarr array's chunks for one task, and caches a bounded number of shard indexes."""

    reader: Reader
    path: str
    metadata_key: str
    encoding: Encoding
    fill: bytes
    _indexes: dict[str, Ints | None] = field(default_factory=dict)

    def read(self, cells: Ints, runs: Runs) -> Bytes:
        encoding, nbytes = self.encoding, self.encoding.layout.nbytes
        if encoding.sharding is not None:
            inner = self._inner_chunks(cells, encoding.sharding)
            self.reader.will_confirm(self.metadata_key)
            return self._decode(inner, runs)
        keys = self._keys(cells)
        partial = encoding.compressor in (None, "blosc") and nbytes > _PARTIAL_READ_BYTES
        if partial or not self.reader.prefers_whole:
            return self._decode(self._objects(keys, self.reader.versions(keys)), runs)
        out = runs.empty()
        for batch, place, own in runs.by_batch(np.full(len(keys), nbytes), self.reader.batch_bytes):
            contents = self.reader.read_whole(keys[batch])
            chunks = Extents.holding(self.reader, keys[batch], [found or b"" for found in contents])
            chunks.size[[found is None for found in contents]] = _EMPTY
            out[place] = self._decode(chunks, own)
        return out

    def _decode(self, chunks: Extents, runs: Runs) -> Bytes:
        absent = chunks.size == _EMPTY
        chunks.require(chunks.size != 0, "it is empty")
        return read_by_kind(
            absent,
            lambda first: Repeated(self.fill) if absent[first] else self.encoding.decoder(),
            chunks,
            self.encoding.layout.nbytes,
            runs,
        )

    def _keys(self, cells: Ints) -> list[str]:
        prefix, join = key_in(self.path, self.encoding.key_prefix), self.encoding.separator.join
        return [prefix + join(map(str, cell)) for cell in cells.tolist()]

    def _objects(self, keys: list[str], versions: list[Version | None]) -> Extents:
        sizes = np.array([_EMPTY if found is None else found.size for found in versions], np.int64)
        return Extents(self.reader, keys, np.arange(len(keys)), np.zeros_like(sizes), sizes)

    def _inner_chunks(self, cells: Ints, sharding: Sharding) -> Extents:
        outer, inner = np.divmod(cells, sharding.grid)
        order = np.lexsort(outer.T[::-1])
        changes = np.concatenate([[0], (np.diff(outer[order], axis=0) != 0).any(axis=1).cumsum()])
        bounds = run_bounds(changes)
        keys = self._keys(outer[order[bounds[:-1]]])
        slots = np.ravel_multi_index(tuple(inner[order].T), sharding.grid)
        entries = np.full((len(cells), 2), _EMPTY)
        spans = list(pairwise(bounds.tolist()))
        at_once = max(1, _INDEX_BYTES_KEPT // (16 * math.prod(sharding.grid)))
        for first in range(0, len(keys), at_once):
            some = slice(first, first + at_once)
            self._load_indexes(keys[some], sharding, at_once)
            for key, (low, high) in zip(keys[some], spans[some], strict=True):
                if (index := self._indexes[key]) is not None:
                    entries[low:high] = index[slots[low:high]]
        ends = [self.reader.pinned[key].size if key in self.reader.pinned else 0 for key in keys]
        start, size = entries.T
        chunks = Extents(self.reader, keys, changes, start, size)
        inside = (start >= 0) & (size >= 0) & (size <= np.array(ends)[changes] - start)
        chunks.require(inside | ((start == _EMPTY) & (size == _EMPTY)), "it lies outside its shard")
        return chunks[np.argsort(order)]

    def _load_indexes(self, keys: list[str], sharding: Sharding, most: int) -> None:
        if len(self._indexes) > most:
            self._indexes.clear()
        entries = 16 * math.prod(sharding.grid)
        size = entries + CHECKSUM_BYTES * sharding.index_checksum
        keys = [key for key in keys if key not in self._indexes]
        wanted = range(-size, 0) if sharding.index_at_end else range(size)
        shards = self._objects(keys, self.reader.versions_before(keys, wanted))
        self._indexes.update(dict.fromkeys(keys))
        shards = shards[shards.size != _EMPTY]
        shards.require(shards.size >= size, "its shard is shorter than its index")
        stored = shards.part(shards.size - size if sharding.index_at_end else 0, size).payloads()
        for number, payload in enumerate(stored):
            if sharding.index_checksum and not crc32c_holds(payload):
                raise shards.corrupt(number, "the checksum of its shard's index does not match")
            index = np.frombuffer(payload[:entries], "<i8").reshape(-1, 2)
            self._indexes[shards.keys[shards.file[number]]] = index

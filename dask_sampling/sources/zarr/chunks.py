"""The stored chunks of one Zarr array: objects of their own, or ranges of shards."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from dask_sampling.plan.points import Ints, run_bounds
from dask_sampling.sources.zarr.encoding import Encoding, Sharding
from dask_sampling.sources.zarr.node import key_in
from dask_sampling.storage.codecs.base import Constant, Runs, read_by_kind
from dask_sampling.storage.codecs.checksums import CHECKSUM_BYTES, crc32c_holds
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.reader import Bytes, Reader

# The index entry of an inner chunk that was never written: 2**64 - 1, read as int64.
_EMPTY = -1
_INDEX_BYTES_KEPT = 32 << 20
# Above this, reading part of a chunk is worth the further round trips.
_PARTIAL_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class ZarrChunks:
    """One task's reads. It keeps the shard indexes that it has fetched, within a bound."""

    reader: Reader
    path: str
    encoding: Encoding
    fill: bytes
    _indexes: dict[str, Ints | None] = field(default_factory=dict)

    def read(self, cells: Ints, runs: Runs) -> Bytes:
        encoding, nbytes = self.encoding, self.encoding.layout.nbytes
        if encoding.sharding is not None:
            return self._decode(self._inner_chunks(cells, encoding.sharding), runs)
        keys = self._keys(cells)
        partial = encoding.compressor in (None, "blosc") and nbytes > _PARTIAL_READ_BYTES
        if partial or not self.reader.prefers_whole:
            return self._decode(self._objects(keys), runs)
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
            lambda first: Constant(self.fill) if absent[first] else self.encoding.decoder(),
            chunks,
            self.encoding.layout.nbytes,
            runs,
        )

    def _keys(self, cells: Ints) -> list[str]:
        prefix, join = key_in(self.path, self.encoding.key_prefix), self.encoding.separator.join
        return [prefix + join(map(str, cell)) for cell in cells.tolist()]

    def _objects(self, keys: list[str]) -> Extents:
        versions = self.reader.versions(keys)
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
        shards = self._objects([key for key in keys if key not in self._indexes])
        self._indexes.update(dict.fromkeys(shards.keys))
        shards = shards[shards.size != _EMPTY]
        entries = 16 * math.prod(sharding.grid)
        size = entries + CHECKSUM_BYTES * sharding.index_checksum
        shards.require(shards.size >= size, "its shard is shorter than its index")
        stored = shards.part(shards.size - size if sharding.index_at_end else 0, size).payloads()
        for number, payload in enumerate(stored):
            if sharding.index_checksum and not crc32c_holds(payload):
                raise shards.corrupt(number, "the checksum of its shard's index does not match")
            index = np.frombuffer(payload[:entries], "<i8").reshape(-1, 2)
            self._indexes[shards.keys[shards.file[number]]] = index

"""Reads Blosc and Blosc2 chunks, each in the cheapest way that its header allows.

Blocks are compressed independently. So the wanted ones, from any number of chunks that share a
header, are fetched behind a new header and offset table, and decoded in one call.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import blosc2
import numpy as np

from dask_sampling.codecs.compressors import StreamDecoder
from dask_sampling.codecs.decoders import (
    DECODE_BYTES,
    Decoder,
    NotOnAllowList,
    Plain,
    Repeated,
    Runs,
    Unshuffle,
    kinds_of,
    read_by_kind,
)
from dask_sampling.plan.request import Ints, concatenated_ranges, run_bounds
from dask_sampling.storage.extents import Extents, Fetched, batches, gather
from dask_sampling.storage.reader import Bytes

_CBYTES = slice(12, 16)
_KNOWN_CODECS = {0, 1, 3, 4}  # blosclz, lz4 and lz4hc, zlib, zstd
_BLOCKWISE_FILTERS = {0, 1, 2, 4, 35}  # none, shuffle, bitshuffle, truncation, bytedelta
_UNCOMPRESSED, _OLD_DELTA = 0x02, 0x08  # bits of byte 2
_DELTA, _DICTIONARY = 3, 0x01
_ZEROS, _NANS, _REPEATED = 1, 2, 3
# The first read of a chunk: its header, and an offset table of up to 1016 blocks.
_HEAD_BYTES = 4096
SHORT_HEADER, LONG_HEADER = 16, 32
_SIZES = struct.Struct("<3i")  # decoded bytes, block size and stored bytes, at byte 4
# Bits of byte 2. Both shuffle bits together announce the long header of Blosc2.
_SHUFFLE, LONG, _UNSPLIT = 0x01, 0x05, 0x10
FILTERS, _FILTER_SETTINGS = slice(16, 22), slice(24, 30)
# Unshuffling only the wanted runs is faster if a run is this many times smaller than a block, and
# if the runs together are this many times smaller than the chunks.
_SPARSE_RATIO = 64


@dataclass(frozen=True)
class Blosc:
    """Groups chunks by their headers, and picks a decoder for each group.

    The given range of a chunk may extend past its end, because a Blosc2 frame records a chunk's
    size only in that chunk's own header.
    """

    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        chunks.require(chunks.size >= SHORT_HEADER, "it is shorter than a Blosc header")
        # A small chunk is fetched whole, which is cheaper than one read for its header and another
        # for its blocks.
        if chunks.size.max() > 8 * chunks.reader.gap:
            return self._read(chunks, nbytes, runs)
        out = runs.empty()
        for batch, place, own_runs in runs.by_batch(chunks.size, chunks.reader.batch_bytes):
            out[place] = self._read(chunks[batch].loaded(), nbytes, own_runs)
        return out

    def _read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        heads = _read_heads(chunks)
        declared, _, cbytes = heads[:, 4:16].view("<i4").astype(np.int64).T
        chunks.require(declared == nbytes, f"its header declares other than its {nbytes} bytes")
        chunks.require((cbytes >= SHORT_HEADER) & (cbytes <= chunks.size), "it is cut short")
        headers = heads[:, :LONG_HEADER].copy()
        headers[:, _CBYTES] = 0
        headers[headers[:, 2] & LONG != LONG, SHORT_HEADER:] = 0
        kinds = kinds_of(headers.view(f"V{LONG_HEADER}").ravel().tolist())

        def decoder_of(first: int) -> Decoder:
            return _decoder(Header(headers[first].tobytes()), heads[kinds == kinds[first]])

        return read_by_kind(kinds, decoder_of, chunks.part(0, cbytes), nbytes, runs)


def _read_heads(chunks: Extents) -> Bytes:
    sizes = np.minimum(chunks.size, _HEAD_BYTES)
    width = max(int(sizes.max()), LONG_HEADER)
    fetched = chunks.part(0, sizes).fetch(gap=0)
    padded = np.concatenate([fetched.buffer, np.zeros(width, np.uint8)])
    return gather(padded, fetched.position, width)


def special_item(kind: int, typesize: int) -> bytes:
    """Return the item that fills a special chunk, which Blosc2 stores as a flag with no data."""
    if kind == _ZEROS:
        return bytes(1)
    if kind == _NANS and typesize in (4, 8):
        return np.array(np.nan, f"<f{typesize}").tobytes()
    raise NotOnAllowList


def _decoder(header: Header, heads: Bytes) -> Decoder:
    version, _, flags, typesize = header.raw[:4]
    filters, more_flags = set(header.raw[FILTERS]), header.raw[31]
    special = more_flags >> 4 & 7
    if version > 5 or header.raw[30] or more_flags & 0x8E:
        raise NotOnAllowList  # variable-length blocks, big-endian writers, lazy chunks
    if (version <= 2 and flags & LONG == LONG) or (
        header.size == SHORT_HEADER and flags & _OLD_DELTA
    ):
        # Blosc1 has no long header and no delta filter, so these flags are damage. Blosc2 would act
        # on them.
        raise NotOnAllowList
    if special == _REPEATED:
        return _SingleValueChunks()
    if special:
        return Repeated(special_item(special, typesize))
    if flags & _UNCOMPRESSED:
        return Plain(header.size)
    if flags >> 5 not in _KNOWN_CODECS or not filters <= _BLOCKWISE_FILTERS | {_DELTA}:
        raise NotOnAllowList
    # With the delta filter or a dictionary, a block cannot be decoded alone. With delta, trying
    # would give wrong values and no error.
    if _DELTA in filters or flags & _OLD_DELTA or more_flags & _DICTIONARY:
        return _WholeChunks()
    return ShuffledBlocks(header, heads) if header.only_shuffles else PlainBlocks(header, heads)


class _SingleValueChunks:
    """Chunks of one value, which follows the header."""

    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        chunks.require(chunks.size > LONG_HEADER, "its repeated value is missing")
        chunks.require(nbytes % (chunks.size - LONG_HEADER) == 0, "its value does not fill it")
        items = list(map(bytes, chunks.part(LONG_HEADER, chunks.size - LONG_HEADER).payloads()))
        kinds = kinds_of(items)
        return read_by_kind(kinds, lambda first: Repeated(items[first]), chunks, nbytes, runs)


class _WholeChunks(StreamDecoder):
    failures = (ValueError, RuntimeError)

    def decode(self, payload: memoryview, nbytes: int, needed: int) -> Any:
        with without_gil():
            return blosc2.decompress2(payload, nthreads=1)


@dataclass(frozen=True)
class Header:
    """The first 32 bytes of a chunk; for Blosc1 the second half is zeros."""

    raw: bytes

    @property
    def size(self) -> int:
        return LONG_HEADER if self.raw[2] & LONG == LONG else SHORT_HEADER

    @property
    def blocksize(self) -> int:
        return int(_SIZES.unpack_from(self.raw, 4)[1])

    @property
    def only_shuffles(self) -> bool:
        if self.size == SHORT_HEADER:
            return bool(self.raw[2] & _SHUFFLE)
        filters = self.raw[FILTERS].replace(b"\0", b"")
        return filters == bytes([_SHUFFLE]) and not any(self.raw[_FILTER_SETTINGS])

    def without_shuffle(self) -> Header:
        header = bytearray(self.raw)
        header[FILTERS] = bytes(len(header[FILTERS]))
        if self.size == SHORT_HEADER:
            header[2] &= ~_SHUFFLE
        return Header(bytes(header))

    @property
    def streams(self) -> int:
        """Into how many streams a block is split. A short last block never is."""
        typesize = max(self.raw[3], 1)
        # Old releases of Blosc1 never split large items or small blocks, and set no flag to say so.
        unflagged = self.size == SHORT_HEADER and (typesize > 16 or self.blocksize < 128 * typesize)
        return 1 if unflagged or self.raw[2] & _UNSPLIT else typesize

    def rebuilt(self, nbytes: int, cbytes: int) -> bytes:
        header = bytearray(self.raw[: self.size])
        if nbytes < self.blocksize or self.streams == 1:
            header[2] |= _UNSPLIT
        _SIZES.pack_into(header, 4, nbytes, min(nbytes, self.blocksize), cbytes)
        return bytes(header)


@dataclass(frozen=True)
class ShuffledBlocks:
    """Decodes byte-shuffled blocks. If little is wanted, it unshuffles only the wanted runs."""

    header: Header
    heads: Bytes

    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        typesize, blocksize = self.header.raw[3], self.header.blocksize
        is_sparse = _SPARSE_RATIO * runs.length <= min(blocksize, len(chunks) * nbytes // len(runs))
        whole_items = typesize and not any(n % typesize for n in (runs.length, blocksize, nbytes))
        if not (is_sparse and whole_items and runs.length >= 8 * typesize):
            return PlainBlocks(self.header, self.heads).read(chunks, nbytes, runs)
        straddles = (runs.offset % blocksize + runs.length > blocksize) | (
            runs.offset % typesize > 0
        )
        is_unaligned = np.bincount(runs.owner[straddles], minlength=len(chunks)) > 0

        def decoder_of(first: int) -> Decoder:
            heads = self.heads[is_unaligned == is_unaligned[first]]
            if is_unaligned[first]:
                return PlainBlocks(self.header, heads)
            return Unshuffle(PlainBlocks(self.header.without_shuffle(), heads), typesize, blocksize)

        return read_by_kind(is_unaligned, decoder_of, chunks, nbytes, runs)


@dataclass(frozen=True)
class PlainBlocks:
    header: Header
    heads: Bytes

    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        blocksize = self.header.blocksize
        if not 0 < blocksize <= nbytes:
            raise NotOnAllowList
        per_chunk = -(-nbytes // blocksize)
        first, within = np.divmod(runs.offset, blocksize)
        first += runs.owner * per_chunk
        last = first + (within + runs.length - 1) // blocksize
        order = None if (first[1:] >= first[:-1]).all() else np.argsort(first, kind="stable")
        if order is not None:
            first, last, within = first[order], last[order], within[order]
        wanted, continued = _covered(first, last)
        blocks = self._locate(chunks, per_chunk, wanted)
        slot = wanted.searchsorted(first)
        sizes = np.minimum(blocksize, nbytes - wanted % per_chunk * blocksize)
        position = (np.cumsum(sizes) - sizes)[slot] + within
        rows = runs.empty()
        with without_gil():
            for group, offset, decoded in self._decode(blocks, sizes, continued):
                place = slice(*slot.searchsorted((group.start, group.stop)))
                target = place if order is None else order[place]
                rows[target] = gather(decoded, position[place] - offset, runs.length)
        chunks.reader.meter.chunks_decoded += len(chunks)
        return rows

    def _locate(self, chunks: Extents, per_chunk: int, wanted: Ints) -> Extents:
        """Return the stored ranges of the wanted blocks."""
        table = slice(self.header.size, self.header.size + 4 * per_chunk)
        chunks.require(chunks.size > table.stop, "its table of blocks is cut short")
        if table.stop <= self.heads.shape[1]:
            stored = self.heads[:, table]
        else:
            stored = chunks.part(table.start, 4 * per_chunk).fetch_equal(4 * per_chunk)
        starts = stored.view("<i4")
        owner, block = np.divmod(wanted, per_chunk)
        start = starts[owner, block].astype(np.int64)
        blocks = chunks[owner]
        blocks.require((start >= table.stop) & (start < blocks.size), "a block lies outside it")
        # Blocks written by several threads are out of order: each ends at the next larger start.
        limit = chunks.size[:, None]
        ends = np.hstack([np.sort(starts, axis=1).clip(0, limit), limit])
        ends = (ends + (np.arange(len(chunks)) << 32)[:, None]).ravel()
        shifted = start + (owner << 32)
        size = ends[ends.searchsorted(shifted, side="right")] - shifted
        return blocks.part(start, size)

    def _decode(
        self, blocks: Extents, sizes: Ints, continued: np.ndarray
    ) -> Iterator[tuple[slice, int, Bytes]]:
        """Yield groups of blocks, their offset among all decoded bytes, and their bytes."""
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        scratch = np.empty(0, np.uint8)
        groups = _groups(sizes, continued)
        stored_sizes = np.add.reduceat(blocks.size, [group.start for group in groups])
        for batch in batches(stored_sizes, blocks.reader.batch_bytes):
            low, high = groups[batch.start].start, groups[batch.stop - 1].stop
            headroom = self.header.size + 4 * (high - low)
            fetched = blocks[low:high].fetch(headroom=headroom)
            self._require_whole(blocks[low:high], fetched, sizes[low:high])
            for group in groups[batch]:
                base = int(offsets[group.start])
                if len(scratch) < offsets[group.stop] - base:
                    scratch = np.empty(offsets[group.stop] - base, np.uint8)
                for start, stop in self._calls(sizes, group):
                    table = fetched.position[start - low : stop - low].astype("<i4").tobytes()
                    room = scratch[offsets[start] - base : offsets[stop] - base]
                    front = self.header.rebuilt(len(room), len(fetched.buffer)) + table
                    fetched.buffer.data[: len(front)] = front
                    try:
                        blosc2.decompress2(fetched.buffer, room, nthreads=1)
                    except (ValueError, RuntimeError) as error:
                        raise blocks.corrupt(start, error) from error
                yield group, base, scratch

    def _require_whole(self, blocks: Extents, fetched: Fetched, sizes: Ints) -> None:
        """Refuse a block whose streams claim to extend past its end.

        The decoder would read on into the next fetched bytes, which may belong to another chunk.
        """
        at, end = fetched.position.copy(), fetched.position + blocks.size
        lengths = np.ndarray(len(fetched.buffer) - 3, "<i4", fetched.buffer, strides=(1,))
        for stream in range(self.header.streams):
            length = lengths[np.minimum(at, len(lengths) - 1)].astype(np.int64)
            # A negative length stands for a run of one byte, and a flag follows it.
            step = 4 + np.where(length < 0, 1, length)
            at += step * (sizes == self.header.blocksize) if stream else step
        blocks.require(at <= end, "a block is cut short")

    def _calls(self, sizes: Ints, group: slice) -> Iterator[tuple[int, int]]:
        """Cut a group after each short block, as only the last block of a chunk may be short."""
        short = np.flatnonzero(sizes[group.start : group.stop - 1] < self.header.blocksize)
        return pairwise([group.start, *(short + group.start + 1).tolist(), group.stop])


def _covered(first: Ints, last: Ints) -> tuple[Ints, np.ndarray]:
    """Return the blocks that ascending spans cover, and which continue the previous block."""
    if (first == last).all():
        wanted = first[run_bounds(first)[:-1]]
        return wanted, np.zeros(len(wanted), bool)
    reach = np.maximum.accumulate(last)
    opens = np.flatnonzero(np.concatenate([[True], first[1:] > reach[:-1]]))
    counts = reach[np.append(opens[1:], len(first)) - 1] - first[opens] + 1
    wanted = concatenated_ranges(first[opens], counts)
    return wanted, wanted > np.repeat(first[opens], counts)


def _groups(sizes: Ints, continued: np.ndarray) -> list[slice]:
    """Group the blocks that are decoded together, so that no run is split between groups."""
    opens = np.flatnonzero(~continued)
    bounds = np.append(opens, len(sizes)).tolist()
    chains = batches(np.add.reduceat(sizes, opens), DECODE_BYTES)
    return [slice(bounds[chain.start], bounds[chain.stop]) for chain in chains]


class _GilSwitch:
    """Turns on Blosc2's process-wide ``releasegil`` while any thread decodes, then restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._before = False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._before = blosc2.set_releasegil(True)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    blosc2.set_releasegil(self._before)


without_gil = _GilSwitch()

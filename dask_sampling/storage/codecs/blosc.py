"""Reads Blosc and Blosc2 chunks, each in the cheapest way that its header allows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import blosc2
import numpy as np

from dask_sampling.storage.codecs.base import (
    Constant,
    Decoder,
    NotOnAllowList,
    Plain,
    Runs,
    kinds_of,
    read_by_kind,
)
from dask_sampling.storage.codecs.blosc_blocks import (
    FILTERS,
    LONG,
    LONG_HEADER,
    SHORT_HEADER,
    Blocks,
    Header,
    ShuffledBlocks,
    without_gil,
)
from dask_sampling.storage.codecs.compressed import StreamDecoder
from dask_sampling.storage.extents import Extents, gather
from dask_sampling.storage.reader import Bytes

_CBYTES = slice(12, 16)
_KNOWN_CODECS = {0, 1, 3, 4}  # blosclz, lz4 and lz4hc, zlib, zstd
_BLOCKWISE_FILTERS = {0, 1, 2, 4, 35}  # none, shuffle, bitshuffle, truncation, bytedelta
_UNCOMPRESSED, _OLD_DELTA = 0x02, 0x08  # bits of byte 2
_DELTA, _DICTIONARY = 3, 0x01
_ZEROS, _NANS, _REPEATED = 1, 2, 3
# The first read of a chunk: its header, and an offset table of up to 1016 blocks.
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class Blosc:
    """Sorts chunks by their headers, and gives each kind its own way of decoding.

    A chunk's range may run past its end, as the chunks of a frame record no size but their own.
    """

    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        chunks.require(chunks.size >= SHORT_HEADER, "it is shorter than a Blosc header")
        # Where the header is a good part of a chunk, one read is cheaper than two.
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
    """Return the item that fills a chunk which Blosc2 stores as a mere flag."""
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
    if special == _REPEATED:
        return _Repeated()
    if special:
        return Constant(special_item(special, typesize))
    if flags & _UNCOMPRESSED:
        return Plain(header.size)
    if flags >> 5 not in _KNOWN_CODECS or not filters <= _BLOCKWISE_FILTERS | {_DELTA}:
        raise NotOnAllowList
    # Under delta or a dictionary a block does not decode alone, and delta would not even fail.
    if _DELTA in filters or flags & _OLD_DELTA or more_flags & _DICTIONARY:
        return _WholeChunks()
    return ShuffledBlocks(header, heads) if header.only_shuffles else Blocks(header, heads)


class _Repeated:
    """Chunks of one value, which follows the header."""

    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        chunks.require(chunks.size > LONG_HEADER, "its repeated value is missing")
        items = list(map(bytes, chunks.part(LONG_HEADER, chunks.size - LONG_HEADER).payloads()))
        kinds = kinds_of(items)
        return read_by_kind(kinds, lambda first: Constant(items[first]), chunks, nbytes, runs)


class _WholeChunks(StreamDecoder):
    failures = (ValueError, RuntimeError)

    def decode(self, payload: memoryview, nbytes: int, needed: int) -> Any:
        with without_gil():
            return blosc2.decompress2(payload, nthreads=1)

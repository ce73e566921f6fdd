"""Decoders that need the whole of a stored chunk: zlib, gzip, Zstandard, and checksums."""

from __future__ import annotations

import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar

import deflate
import google_crc32c
import numpy as np
import zstandard

from dask_sampling.codecs.decoders import Decoder, NotOnAllowList, Runs
from dask_sampling.errors import FormatError
from dask_sampling.plan.limits import MOST_DECODED_BYTES
from dask_sampling.plan.request import Ints, run_bounds
from dask_sampling.storage.extents import Extents, Fetched, gather
from dask_sampling.storage.reader import Bytes

CHECKSUM_BYTES = 4
# Zstandard decodes a block of this size at a time, so smaller chunks cannot stop early.
_ZSTD_BLOCK = 1 << 17
# The Zstandard compressor ends blocks at multiples of this, but may split them further.
_ZSTD_SPLIT = 1 << 13
# Small chunks are decoded this many bytes at a time, into a buffer that fits the CPU cache.
_ZSTD_BATCH = 1 << 20
# Up to this many runs are quicker to copy one by one than through NumPy.
_FEW_RUNS = 6
_per_thread = threading.local()


class StreamDecoder(ABC):
    """Fetches whole chunks in batches, and decodes each as far as its last run."""

    #: What the library raises for damaged data.
    failures: ClassVar[tuple[type[Exception], ...]]
    #: The most bytes that one stored byte can decode to.
    best_ratio: ClassVar[int] = MOST_DECODED_BYTES

    @abstractmethod
    def decode(self, payload: memoryview, nbytes: int, needed: int) -> Any:
        """Return a buffer of at least the first ``needed`` of a chunk's ``nbytes``."""

    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        if nbytes > MOST_DECODED_BYTES:
            raise FormatError(
                f"{chunks.reader.location.name()} declares compressed chunks of {nbytes:,} bytes, "
                "and the limit is 64 GiB. Unless it is corrupt, write it again in smaller chunks."
            )
        chunks.require(chunks.size >= nbytes // self.best_ratio, f"it cannot hold {nbytes} bytes")
        out = runs.empty()
        for batch, place, own_runs in runs.by_batch(chunks.size, chunks.reader.batch_bytes):
            stored = chunks[batch]
            self.read_batch(stored, stored.fetch(), nbytes, replace(own_runs, room=out[place]))
        chunks.reader.meter.chunks_decoded += len(chunks)
        return out

    def read_batch(self, chunks: Extents, fetched: Fetched, nbytes: int, runs: Runs) -> None:
        """Decode fetched chunks, and copy their runs into ``runs.room``."""
        out, bounds, length = runs.empty(), run_bounds(runs.owner), runs.length
        needed = (np.maximum.reduceat(runs.offset, bounds[:-1]) + length).tolist()
        payloads, flat = fetched.views(chunks.size), out.reshape(-1).data
        for index, (low, high) in enumerate(pairwise(bounds.tolist())):
            try:
                decoded = memoryview(self.decode(payloads[index], nbytes, needed[index]))
            except self.failures as error:
                raise chunks.corrupt(index, error) from error
            if high - low > _FEW_RUNS:
                out[low:high] = gather(decoded, runs.offset[low:high], length)
                continue
            for run in range(low, high):
                start = runs.offset.item(run)
                flat[run * length : (run + 1) * length] = decoded[start : start + length]


def require_size(actual: int, expected: int) -> None:
    if actual != expected:
        raise ValueError(f"it declares or holds {actual} bytes where its shape has {expected}")


@dataclass(frozen=True)
class Inflate(StreamDecoder):
    """zlib or gzip, through libdeflate, which verifies the stream's checksum."""

    gzip: bool = False
    failures = (deflate.DeflateError, zlib.error, ValueError)
    best_ratio = 1032

    def decode(self, payload: memoryview, nbytes: int, needed: int) -> Any:
        decoded = (deflate.gzip_decompress if self.gzip else deflate.zlib_decompress)(
            payload, nbytes
        )
        if self.gzip and len(decoded) < nbytes:
            raise NotOnAllowList  # libdeflate stops after the first of several gzip members
        require_size(len(decoded), nbytes)
        return decoded


@dataclass(frozen=True)
class Zstd(StreamDecoder):
    """Zstandard: small chunks in batches, large ones only as far as needed."""

    failures = (zstandard.ZstdError, ValueError)
    best_ratio = _ZSTD_BLOCK // 4

    def decode(self, payload: memoryview, nbytes: int, needed: int) -> Any:
        frame = zstandard.get_frame_parameters(payload)
        declared = frame.content_size != zstandard.CONTENTSIZE_UNKNOWN
        if declared and frame.content_size < nbytes:
            raise NotOnAllowList  # perhaps the first of several frames
        if declared:
            require_size(frame.content_size, nbytes)
        # A checksum is verified only at the end, and so is a size that the frame does not declare.
        if declared and not frame.has_checksum and needed <= nbytes - _ZSTD_BLOCK:
            return _decode_start(payload, nbytes, needed)
        decoded = _decompressor().decompress(payload, max_output_size=nbytes)
        if len(decoded) < nbytes and not declared:
            raise NotOnAllowList
        require_size(len(decoded), nbytes)
        return decoded

    def read_batch(self, chunks: Extents, fetched: Fetched, nbytes: int, runs: Runs) -> None:
        is_whole = runs.length == nbytes and len(runs) == len(chunks)
        if is_whole or nbytes <= _ZSTD_BLOCK:
            # After a failure, decoding the chunks one by one finds the damaged one.
            with suppress(*self.failures):
                return _decode_together(fetched.end_to_end(chunks.size), chunks.size, nbytes, runs)
        return super().read_batch(chunks, fetched, nbytes, runs)


def _decode_start(frame: memoryview, nbytes: int, needed: int) -> Bytes:
    """Decode at least ``needed`` bytes, and go on until a block ends at a usual boundary.

    Damage that changes a block's length would shift all later rows. After such damage no block ends
    at a usual boundary, so decoding continues to the end of the frame, where Zstandard detects it.
    """
    blocks: Any = _ZstdBlocks(frame, likely_end=len(frame) * needed // nbytes)
    stream, out, size = _decompressor().stream_reader(blocks), np.empty(nbytes + 1, np.uint8), 0
    while size < needed or size % _ZSTD_SPLIT:
        if not (count := stream.readinto1(out[size:].data)):
            require_size(size, nbytes)
            break
        size += count
    return out


@dataclass
class _ZstdBlocks:
    """A frame as a file object. It gives all blocks up to ``likely_end``, then one per read."""

    frame: memoryview
    likely_end: int
    position: int = 0

    def read(self, size: int) -> memoryview:
        frame, start = self.frame, self.position
        end = start or zstandard.frame_header_size(frame)
        last = min(max(end, self.likely_end), len(frame) - 3)
        while end <= last:
            header = frame[end] | frame[end + 1] << 8 | frame[end + 2] << 16
            end += 4 if header & 6 == 2 else 3 + (header >> 3)  # a run stores one byte
        self.position = end
        return frame[start:end]


def _decode_together(frames: Bytes, sizes: Ints, nbytes: int, runs: Runs) -> None:
    """Decode frames that lie end to end as one stream, with no Python between them."""
    edges, out = np.append(0, np.cumsum(sizes)), runs.empty()
    # Each frame must declare its size, because Zstandard then checks it.
    require_size(zstandard.get_frame_parameters(frames.data).content_size, nbytes)
    headers = gather(frames, edges[:-1], zstandard.frame_header_size(frames.data))
    if (headers != headers[0]).any():
        raise ValueError("the frames differ")
    if runs.length == nbytes and len(runs) == len(sizes):
        _decode_exactly(frames, out)
        return
    scratch = np.empty((min(len(sizes), _ZSTD_BATCH // nbytes), nbytes), np.uint8)
    firsts = [*range(0, len(sizes), len(scratch)), len(sizes)]
    position = runs.owner % len(scratch) * nbytes + runs.offset
    places = pairwise(runs.owner.searchsorted(firsts).tolist())
    for (first, beyond), (low, high) in zip(pairwise(firsts), places, strict=True):
        _decode_exactly(frames[edges[first] : edges[beyond]], scratch[: beyond - first])
        out[low:high] = gather(scratch.reshape(-1), position[low:high], runs.length)


def _decode_exactly(frames: Bytes, out: Bytes) -> None:
    stream = _decompressor().stream_reader(frames.data, len(frames), read_across_frames=True)
    require_size(stream.readinto(out.data) + len(stream.read(1)), out.nbytes)


def _decompressor() -> zstandard.ZstdDecompressor:
    if not hasattr(_per_thread, "zstd"):
        _per_thread.zstd = zstandard.ZstdDecompressor()
    decompressor: zstandard.ZstdDecompressor = _per_thread.zstd
    return decompressor


def crc32c_holds(stored: memoryview) -> bool:
    expected = int.from_bytes(stored[-CHECKSUM_BYTES:], "little")
    return bool(google_crc32c.value(bytes(stored[:-CHECKSUM_BYTES])) == expected)


def fletcher32_holds(stored: memoryview) -> bool:
    from numcodecs import Fletcher32

    # Releases of HDF5 before 1.6.3 swapped the bytes of each half, and later ones accept both.
    computed = bytes(Fletcher32().encode(stored[:-CHECKSUM_BYTES])[-CHECKSUM_BYTES:])
    return bytes(stored[-CHECKSUM_BYTES:]) in (computed, computed[1::-1] + computed[:1:-1])


@dataclass(frozen=True)
class Verified:
    """Fetches whole chunks, verifies their checksums, and passes the data on to ``inner``."""

    inner: Decoder
    holds: Callable[[memoryview], bool]

    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        chunks.require(chunks.size > CHECKSUM_BYTES, "it is too short to hold its checksum")
        out = runs.empty()
        for batch, place, own_runs in runs.by_batch(chunks.size, chunks.reader.batch_bytes):
            stored = chunks[batch].loaded()
            intact = np.array([self.holds(payload) for payload in stored.payloads()])
            stored.require(intact, "its checksum does not match")
            out[place] = self.inner.read(
                stored.part(0, stored.size - CHECKSUM_BYTES), nbytes, own_runs
            )
        return out

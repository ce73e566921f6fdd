"""Decoders that need the whole of a stored chunk: zlib, gzip, Zstandard, and checksums."""

from __future__ import annotations

import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any, ClassVar

import deflate
import google_crc32c
import numpy as np
import zstandard

from dask_sampling.plan.request import run_bounds
from dask_sampling.storage.decoders import Decoder, NotOnAllowList, Runs
from dask_sampling.storage.extents import Extents, gather
from dask_sampling.storage.reader import Bytes

CHECKSUM_BYTES = 4
# Zstandard decodes a block of this size at a time, so smaller chunks cannot stop early.
_ZSTD_BLOCK = 1 << 17
# Each batch is newly allocated, and larger ones cost page faults.
_ZSTD_BATCH = 512 << 10
# Up to this many runs are quicker to copy one by one than through NumPy.
_FEW_RUNS = 6
_per_thread = threading.local()


class StreamDecoder(ABC):
    """Fetches whole chunks in batches, and decodes each as far as its last run."""

    #: What the library raises for damaged data.
    failures: ClassVar[tuple[type[Exception], ...]]

    @abstractmethod
    def decode(self, payload: memoryview, nbytes: int, needed: int) -> Any:
        """Return a buffer of at least the first ``needed`` of a chunk's ``nbytes``."""

    def decode_all(
        self, payloads: list[memoryview], nbytes: int, needed: list[int]
    ) -> Iterator[Any]:
        return map(self.decode, payloads, repeat(nbytes), needed)

    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        out = runs.empty()
        for batch, place, own_runs in runs.by_batch(chunks.size, chunks.reader.batch_bytes):
            self._read_batch(chunks[batch], nbytes, own_runs, out[place])
        chunks.reader.meter.chunks_decoded += len(chunks)
        return out

    def _read_batch(self, chunks: Extents, nbytes: int, runs: Runs, out: Bytes) -> None:
        bounds, length, flat = run_bounds(runs.owner), runs.length, out.reshape(-1).data
        needed = (np.maximum.reduceat(runs.offset, bounds[:-1]) + length).tolist()
        decoding = self.decode_all(chunks.payloads(), nbytes, needed)
        for index, (low, high) in enumerate(pairwise(bounds.tolist())):
            try:
                decoded = memoryview(next(decoding))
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

    def decode(self, payload: memoryview, nbytes: int, needed: int) -> Any:
        frame = zstandard.get_frame_parameters(payload)
        declared = frame.content_size != zstandard.CONTENTSIZE_UNKNOWN
        if declared and frame.content_size < nbytes:
            raise NotOnAllowList  # perhaps the first of several frames
        if declared:
            require_size(frame.content_size, nbytes)
        # A checksum is verified only at the end, and so is a size that the frame does not declare.
        if declared and not frame.has_checksum and needed <= nbytes - _ZSTD_BLOCK:
            decoded = _decompressor().stream_reader(payload, read_size=len(payload)).read(needed)
            require_size(len(decoded), needed)
        else:
            decoded = _decompressor().decompress(payload, max_output_size=nbytes)
            if len(decoded) < nbytes and not declared:
                raise NotOnAllowList
            require_size(len(decoded), nbytes)
        return decoded

    def decode_all(
        self, payloads: list[memoryview], nbytes: int, needed: list[int]
    ) -> Iterator[Any]:
        if nbytes > _ZSTD_BLOCK or "multi_decompress_to_buffer" not in zstandard.backend_features:
            yield from super().decode_all(payloads, nbytes, needed)
            return
        decode_together: Any = _decompressor().multi_decompress_to_buffer
        step = _ZSTD_BATCH // nbytes
        for low in range(0, len(payloads), step):
            some = payloads[low : low + step]
            try:
                decoded = decode_together(some, np.full(len(some), nbytes, np.uint64).tobytes())
            except self.failures:
                # One by one finds the chunk at fault.
                yield from super().decode_all(some, nbytes, needed[low : low + step])
            else:
                yield from map(decoded.__getitem__, range(len(some)))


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
    """Fetches whole chunks and checks them, then hands the bytes that were summed to ``inner``."""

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

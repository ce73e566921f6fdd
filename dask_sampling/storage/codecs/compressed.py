"""Decoders of chunks that are one compressed stream: zlib, gzip and Zstandard."""

from __future__ import annotations

import threading
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import deflate
import numpy as np
import zstandard

from dask_sampling.plan.points import run_bounds
from dask_sampling.storage.codecs.base import NotOnAllowList, Runs
from dask_sampling.storage.extents import Extents, gather
from dask_sampling.storage.reader import Bytes

# Zstandard decodes a block of this size at a time, so smaller chunks cannot stop early.
_ZSTD_BLOCK = 1 << 17
_per_thread = threading.local()


class StreamDecoder(ABC):
    """Fetches whole chunks in batches, and decodes each as far as its last run."""

    #: What the library raises for damaged data.
    failures: ClassVar[tuple[type[Exception], ...]]

    @abstractmethod
    def decode(self, payload: memoryview, nbytes: int, needed: int) -> Any:
        """Return a buffer of at least the first ``needed`` of a chunk's ``nbytes``."""

    def decode_together(self, payloads: list[memoryview], nbytes: int) -> Bytes | None:
        """Return whole chunks back to back, where that is quicker than one by one."""
        return None

    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        out = runs.empty()
        for batch, place, own_runs in runs.by_batch(chunks.size, chunks.reader.batch_bytes):
            stored, rows = chunks[batch], out[place]
            payloads = stored.payloads()
            for few, within, its_runs in own_runs.by_batch(
                np.full(len(stored), nbytes), _step(nbytes)
            ):
                self._decode_runs(stored[few], payloads[few], nbytes, its_runs, rows[within])
        chunks.reader.meter.chunks_decoded += len(chunks)
        return out

    def _decode_runs(
        self, chunks: Extents, payloads: list[memoryview], nbytes: int, runs: Runs, out: Bytes
    ) -> None:
        together = self.decode_together(payloads, nbytes)
        if together is not None:
            out[:] = gather(together, runs.owner * nbytes + runs.offset, runs.length)
            return
        bounds = run_bounds(runs.owner)
        ends = (np.maximum.reduceat(runs.offset, bounds[:-1]) + runs.length).tolist()
        for index, (low, high) in enumerate(
            zip(bounds.tolist(), bounds[1:].tolist(), strict=False)
        ):
            try:
                decoded = self.decode(payloads[index], nbytes, ends[index])
            except self.failures as error:
                raise chunks.corrupt(index, error) from error
            out[low:high] = gather(decoded, runs.offset[low:high], runs.length)


def _step(nbytes: int) -> int:
    """Return how much to decode in one step. Small chunks are joined, so keep them in cache."""
    return 1 << 20 if nbytes <= _ZSTD_BLOCK else 1 << 62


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
            require_size(len(decoded), nbytes)
        return decoded

    def decode_together(self, payloads: list[memoryview], nbytes: int) -> Bytes | None:
        if nbytes > _ZSTD_BLOCK or "multi_decompress_to_buffer" not in zstandard.backend_features:
            return None
        sizes = np.full(len(payloads), nbytes, np.uint64).tobytes()
        try:
            decoded: Any = _decompressor().multi_decompress_to_buffer(payloads, sizes)  # type: ignore[arg-type]
        except self.failures:
            return None  # one by one finds the chunk at fault
        return np.frombuffer(b"".join(decoded), np.uint8)


def _decompressor() -> zstandard.ZstdDecompressor:
    if not hasattr(_per_thread, "zstd"):
        _per_thread.zstd = zstandard.ZstdDecompressor()
    decompressor: zstandard.ZstdDecompressor = _per_thread.zstd
    return decompressor

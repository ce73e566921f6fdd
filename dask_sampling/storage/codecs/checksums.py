"""Verifies the four-byte checksum that ends a chunk or an index."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import google_crc32c
import numpy as np

from dask_sampling.storage.codecs.base import Decoder, Runs
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.reader import Bytes

CHECKSUM_BYTES = 4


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

"""Decoders, which extract runs (byte ranges) from stored chunks with as little work as they can.

Decoders nest: the decoder for a shuffle or a checksum wraps the decoder for the data inside.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import numpy.typing as npt

from dask_sampling.plan.request import Ints
from dask_sampling.storage.extents import Extents, batches, gather
from dask_sampling.storage.reader import Bytes

#: How much to decode at once: enough to spread the Python work, little enough to stay in cache.
DECODE_BYTES = 4 << 20


class NotOnAllowList(Exception):
    """The stored bytes use a feature that only the format's own library may decode."""


@dataclass(frozen=True)
class Runs:
    """Run ``i`` is ``length`` bytes at ``offset[i]`` of decoded chunk ``owner[i]``.

    ``owner`` is in ascending order, and every chunk has at least one run.
    """

    owner: Ints
    offset: Ints
    length: int
    #: An output buffer that a decoder may write the runs into. Runs derived from these do not
    #: inherit it.
    room: Bytes | None = None

    def __len__(self) -> int:
        return len(self.owner)

    def by_batch(self, sizes: Ints, limit: int) -> Iterator[tuple[slice, slice, Runs]]:
        """Yield each batch's chunks, the place of its runs, and those runs renumbered."""
        for chunks in batches(sizes, limit):
            place = slice(*self.owner.searchsorted((chunks.start, chunks.stop)))
            owner = self.owner[place] - chunks.start
            yield chunks, place, Runs(owner, self.offset[place], self.length)

    def of_chunks(self, chosen: np.ndarray) -> tuple[np.ndarray, Runs]:
        """For a mask of chunks, return the mask of their runs, and those runs renumbered."""
        place = chosen[self.owner]
        owner = (np.cumsum(chosen) - 1)[self.owner[place]]
        return place, Runs(owner, self.offset[place], self.length)

    def empty(self) -> Bytes:
        return np.empty((len(self), self.length), np.uint8) if self.room is None else self.room


class Decoder(Protocol):
    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        """Return an array with one row for each run. Every chunk decodes to ``nbytes``."""
        ...


def read_by_kind(
    kinds: npt.NDArray[np.integer | np.bool_],
    decoder_of: Callable[[int], Decoder],
    chunks: Extents,
    nbytes: int,
    runs: Runs,
) -> Bytes:
    """Read chunks of mixed kinds. ``decoder_of`` is given the first chunk of each kind."""
    if (kinds == kinds[0]).all():
        return decoder_of(0).read(chunks, nbytes, runs)
    out = runs.empty()
    for first in np.unique(kinds, return_index=True)[1].tolist():
        chosen = kinds == kinds[first]
        place, own_runs = runs.of_chunks(chosen)
        out[place] = decoder_of(first).read(chunks[chosen], nbytes, own_runs)
    return out


def kinds_of(values: Iterable[bytes]) -> Ints:
    """Give equal byte strings equal numbers. NumPy would ignore their trailing zeros."""
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int64)


@dataclass(frozen=True)
class Plain:
    """Uncompressed chunks, of which only the runs are fetched."""

    header: int = 0

    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        expected = self.header + nbytes
        chunks.require(chunks.size == expected, f"it does not hold the expected {expected} bytes")
        wanted = chunks[runs.owner].part(self.header + runs.offset, runs.length)
        return wanted.fetch_equal(runs.length, runs.room)


@dataclass(frozen=True)
class Repeated:
    """Chunks that repeat one item, such as those never written."""

    item: bytes

    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        repeated = np.frombuffer(self.item * (runs.length // len(self.item) + 2), np.uint8)
        return gather(repeated, runs.offset % len(self.item), runs.length)


@dataclass(frozen=True)
class Unshuffle:
    """Undoes a byte shuffle for the wanted runs alone, by reading them from each byte plane.

    With ``blocksize``, each block of a chunk was shuffled by itself, and no run leaves its block.
    """

    inner: Decoder
    itemsize: int
    blocksize: int | None = None

    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        width, items = self.itemsize, runs.length // self.itemsize
        blocksize = self.blocksize or nbytes
        within = runs.offset[:, None] % blocksize
        start = runs.offset[:, None] - within
        plane_size = np.minimum(blocksize, nbytes - start) // width
        offset = start + within // width + np.arange(width) * plane_size
        in_planes = Runs(np.repeat(runs.owner, width), offset.ravel(), items)
        planes = self.inner.read(chunks, nbytes, in_planes).reshape(len(runs), width, items)
        out = runs.empty()
        for plane in range(width):
            out[:, plane::width] = planes[:, plane]
        return out

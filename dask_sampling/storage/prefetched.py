"""A reader that has fetched some ranges together, for a parser that asks for them one by one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_sampling.storage.extents import Extents
from dask_sampling.storage.reader import Bytes, Ranges, Reader, Version


class Prefetched(Reader):
    """Answers from memory whatever lies within one of some ranges of a single object."""

    gap = 0

    def __init__(self, extents: Extents) -> None:
        self._reader = extents.reader
        super().__init__(self._reader.location)
        self.pinned, self.batch_bytes = self._reader.pinned, self._reader.batch_bytes
        held = extents[np.argsort(extents.start)]
        fetched = held.fetch()
        self._buffer, self._starts, self._ends = fetched.buffer, held.start, held.start + held.size
        self._shift = fetched.position - held.start
        # A read may run on through ranges that touch each other, in the file and in memory.
        is_apart = (self._starts[1:] != self._ends[:-1]) | (np.diff(self._shift) != 0)
        self._run = np.append(0, np.cumsum(is_apart))

    def versions(self, keys: Sequence[str]) -> list[Version | None]:
        return self._reader.versions(keys)

    def read_whole(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._reader.read_whole(keys)

    def read_into(self, ranges: Ranges, out: Bytes) -> None:
        first = self._starts.searchsorted(ranges.start, side="right") - 1
        last = self._ends.searchsorted(ranges.start + ranges.size)
        is_within = (first >= 0).all() and (last < len(self._ends)).all()
        if not (is_within and (self._run[first] == self._run[last]).all()):
            self._reader.read_into(ranges, out)
            return
        places = (ranges.start + self._shift[first]).tolist()
        for piece, at in zip(ranges.pieces(out), places, strict=True):
            piece.room[:] = self._buffer[at : at + len(piece.room)].data

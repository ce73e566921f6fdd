"""A reader of bytes that are already in memory."""

from __future__ import annotations

from collections.abc import Sequence

from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Bytes, Ranges, Reader, Version


class MemoryReader(Reader):
    """Every key addresses the same bytes. They never change, so they keep any pinned version."""

    gap = 0

    def __init__(self, location: Location, content: bytes | memoryview) -> None:
        super().__init__(location)
        self._content = memoryview(content)

    def versions(self, keys: Sequence[str]) -> list[Version | None]:
        return [self.pinned.setdefault(key, Version(len(self._content), None)) for key in keys]

    def read_whole(self, keys: Sequence[str]) -> list[bytes | None]:
        return [bytes(self._content) for _ in keys]

    def read_into(self, ranges: Ranges, out: Bytes) -> None:
        for piece in ranges.pieces(out):
            if piece.start < 0 or piece.end > len(self._content):
                raise self.truncated(piece.key)
            piece.room[:] = self._content[piece.start : piece.end]

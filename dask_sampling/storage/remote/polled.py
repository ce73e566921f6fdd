"""Reads from a store whose responses carry no version, by asking for it before and after."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence

from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Bytes, Piece, Ranges, Version
from dask_sampling.storage.remote.concurrent import ConcurrentReader, Link, pieces_of
from dask_sampling.storage.remote.failures import BadBody


class PolledReader(ConcurrentReader):
    def __init__(self, location: Location) -> None:
        super().__init__(location, Link())
        self._read_in_ranges: set[str] = set()

    @abstractmethod
    async def _version(self, key: str) -> Version | None:
        """Ask for an object's version, and pin it."""

    @abstractmethod
    async def _whole(self, key: str) -> bytes | None:
        """Fetch an object, and pin its version."""

    @abstractmethod
    async def _range(self, key: str, start: int, end: int) -> bytes | None:
        """Fetch a part of an object."""

    @abstractmethod
    async def _names(self, key: str) -> list[str]:
        """List the names directly below ``key``."""

    def versions(self, keys: Sequence[str]) -> list[Version | None]:
        return self.each(self._version, keys)

    def read_whole(self, keys: Sequence[str]) -> list[bytes | None]:
        return self.each(self._whole, keys)

    def read_into(self, ranges: Ranges, out: Bytes) -> None:
        keys = set(ranges.used_keys())
        self._require_all(keys - self.pinned.keys())
        self._read_in_ranges |= keys
        self.each(self._fetch, list(pieces_of(ranges, out)))

    def names(self, key: str, limit: int) -> list[str]:
        return self.listed(self._names, key)[:limit]

    def confirm(self, keys: Iterable[str]) -> None:
        self._require_all({*keys, *self._read_in_ranges})

    def _require_all(self, keys: set[str]) -> None:
        ordered = sorted(keys)
        for key, version in zip(ordered, self.versions(ordered), strict=True):
            if version is None:
                raise self.missing(key)

    async def _fetch(self, piece: Piece) -> None:
        key = piece.key
        fits = piece.end <= self.pinned[key].size
        content = await self._range(key, piece.start, piece.end) if fits else b""
        self.meter.bytes_read += len(content or b"")
        if content is not None and len(content) == len(piece.room):
            piece.room[:] = content
        elif await self._version(key) is None:
            raise self.missing(key)
        elif fits:
            raise BadBody(f"the store gave {len(content or b'')} bytes for {len(piece.room)}")
        else:
            raise self.truncated(key)

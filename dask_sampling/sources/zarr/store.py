"""A read-only zarr store over a reader, so that zarr shares its retries and its version checks."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Iterable

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store

from dask_sampling.storage.reader import Reader


class ReaderStore(Store):
    """Gets objects and ranges. It neither lists nor writes."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, reader: Reader) -> None:
        super().__init__(read_only=True)
        self._reader = reader
        self._one_at_a_time = threading.Lock()

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        content = await asyncio.to_thread(self._get, key, byte_range)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return (await asyncio.to_thread(self._reader.versions, [key]))[0] is not None

    def _get(self, key: str, byte_range: ByteRequest | None) -> bytes | None:
        with self._one_at_a_time:
            if byte_range is None:
                return self._reader.read_whole([key])[0]
            version = self._reader.pinned.get(key) or self._reader.versions([key])[0]
            if version is None:
                return None
            if isinstance(byte_range, RangeByteRequest):
                start, end = byte_range.start, byte_range.end
            elif isinstance(byte_range, OffsetByteRequest):
                start, end = byte_range.offset, version.size
            else:
                start, end = version.size - byte_range.suffix, version.size
            # zarr takes a range that comes back empty for a chunk that was never written.
            if start < 0 or end > version.size:
                raise self._reader.truncated(key)
            return self._reader.read(key, start, end - start)

    async def set(self, key: str, value: Buffer) -> None:
        raise NotImplementedError("supports_writes is false")

    async def delete(self, key: str) -> None:
        raise NotImplementedError("supports_deletes is false")

    def list(self) -> AsyncIterator[str]:
        raise NotImplementedError("supports_listing is false")

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return self.list()

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self.list()

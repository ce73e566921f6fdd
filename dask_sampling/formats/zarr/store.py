"""Reads a caller's own zarr ``Store`` that no URL reopens, such as Icechunk's or obstore's."""

from __future__ import annotations

import hashlib
import io
import pickle
import sys
import time
import uuid
from collections.abc import Coroutine
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar, cast

import zarr
from zarr.abc.store import ByteRequest, RangeByteRequest, Store
from zarr.buffer import default_buffer_prototype
from zarr.storage import MemoryStore, StorePath, ZipStore

from dask_sampling.formats.zarr.array import ZarrSource
from dask_sampling.formats.zarr.chunks import Json
from dask_sampling.sources.library import Slicer
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Reader, Version
from dask_sampling.storage.remote.failures import is_absent, retried
from dask_sampling.storage.remote.polled import PolledReader

Result = TypeVar("Result")

_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
# Every read task carries the store, so a larger one holds data and is better read where it is.
_LARGEST_PICKLE = 1 << 20


def location_of_store(store: Store) -> Location:
    # The random query makes each store's URL unique. Messages never show a query.
    return Location(f"store://{type(store).__name__}?{uuid.uuid4().hex}", opener=_Opener(store))


@dataclass(eq=False, repr=False)
class _Opener:
    store: Store

    def __call__(self, location: Location) -> StoreReader:
        return StoreReader(location, self.store)


class StoreReader(PolledReader):
    """Reads a zarr ``Store``, which has no versions.

    The hash of a metadata object, and the size of a chunk, stand in for the version.
    """

    def __init__(self, location: Location, store: Store) -> None:
        super().__init__(location)
        self.store = store
        retried(location, lambda: self._run(StorePath.open(store, "")), verb="opened")

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        # A store's connections may belong to zarr's event loop, which has no public name.
        sync = getattr(sys.modules.get("zarr.core.sync"), "sync", super()._run)
        return cast(Result, sync(work))

    async def _version(self, key: str) -> Version | None:
        if key.endswith(_METADATA):
            return None if await self._whole(key) is None else self.pinned[key]
        try:
            size = await self.store.getsize(key) if key else None
        except FileNotFoundError as error:
            if not is_absent(error):
                raise
            return None
        # Icechunk gives a missing chunk the size 0.
        if size is None or not (size or await self.store.exists(key)):
            return None
        return self.pin(key, Version(size, None))

    async def _whole(self, key: str) -> bytes | None:
        content = await self._get(key, None)
        if content is not None:
            self.meter.bytes_read += len(content)
            tag = hashlib.sha256(content).hexdigest() if key.endswith(_METADATA) else None
            self.pin(key, Version(len(content), tag))
        return content

    async def _range(self, key: str, start: int, end: int) -> bytes | None:
        return await self._get(key, RangeByteRequest(start, end))

    async def _names(self, key: str) -> list[str]:
        return sorted({name.strip("/") async for name in self.store.list_dir(key)} - {""})

    async def _get(self, key: str, wanted: ByteRequest | None) -> bytes | None:
        began = time.perf_counter()
        found = await self.store.get(key, default_buffer_prototype(), wanted)
        self.link.latencies.append(time.perf_counter() - began)
        return None if found is None else found.to_bytes()


class StoreSource(ZarrSource):
    """An array in a caller's store. It is sent to workers if a pickled copy reads the same."""

    @classmethod
    def of(cls, reader: Reader, path: str, key: str, document: Json) -> ZarrSource:
        assert isinstance(reader, StoreReader)
        source = super().of(reader, path, key, document)
        # The default getsize fetches a whole shard, whereas zarr can read one without its size.
        fetches_to_measure = type(reader.store).getsize is Store.getsize
        if source.encoding and source.encoding.sharding and fetches_to_measure:
            return replace(source, encoding=None, reason="zarr reads shards of unknown size")
        return source

    def library(self, reader: Reader) -> AbstractContextManager[Slicer]:
        # Bypass our reader, which would block the threads that the store may need.
        assert isinstance(reader, StoreReader)
        path = StorePath(reader.store, self.address.dataset)
        array: Any = zarr.Array.from_dict(path, dict(self.document))
        name = str(self.address)
        return nullcontext(Slicer(array.__getitem__, self.shape, self.dtype, self.chunks, name))

    def in_process(self) -> bool:
        return not self._survives_pickling

    @cached_property
    def _survives_pickling(self) -> bool:
        address, pickled = self.address, _BoundedBuffer()
        try:
            _StorePickler(pickled).dump(address.location.opener)
            # A store may pickle and leave its content behind, as Icechunk's in memory does.
            copy = pickle.loads(pickled.getvalue())(address.location)
            return bool(copy.require(address.key) == address.version)
        except Exception:
            return False  # each store refuses in a way of its own


class _StorePickler(pickle.Pickler):
    def persistent_id(self, item: object) -> None:
        # Unpickling a ZipStore that was made for writing empties its file.
        if isinstance(item, MemoryStore | ZipStore):
            raise pickle.PicklingError("the store belongs to this process")


class _BoundedBuffer(io.BytesIO):
    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > _LARGEST_PICKLE:
            raise pickle.PicklingError("the store holds data")
        return super().write(content)

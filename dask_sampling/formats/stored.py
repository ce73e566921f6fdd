"""What every source in a file shares: it is tied to the file's version, and falls back safely."""

from __future__ import annotations

import hashlib
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from dask_sampling.errors import StorageError
from dask_sampling.formats.chunked import Access
from dask_sampling.formats.source import ArraySource
from dask_sampling.formats.spans import Spans
from dask_sampling.plan.request import Box, Points, Shape, box_shape
from dask_sampling.plan.tasks import ReadCost
from dask_sampling.storage.connect import connect
from dask_sampling.storage.decoders import NotOnAllowList
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import FileChanged, Reader, Version

_ATTEMPTS = 3
# What one more read costs: a system call, or a request among many in flight.
_LOCAL_READ_SECONDS, _REMOTE_READ_SECONDS = 2e-6, 5e-4


@dataclass(frozen=True)
class Address:
    """Where an array is. The object ``key`` describes it, and was at ``version`` when read."""

    location: Location
    dataset: str
    key: str
    version: Version
    #: Whether a read may move on to a later version.
    follows: bool = True

    @classmethod
    def seen_by(cls, reader: Reader, dataset: str = "", key: str = "") -> Address:
        return cls(reader.location, dataset, key, reader.pinned.get(key) or reader.require(key))

    def __str__(self) -> str:
        return array_name(self.location, self.dataset)


def array_name(location: Location, dataset: str) -> str:
    """Name an array or a group in a message."""
    return f"{dataset!r} in {location.name()}" if dataset else location.name()


@dataclass(frozen=True)
class StoredSource(ArraySource):
    """An array in a file. A read that meets another version of the file looks it up again."""

    address: Address
    shape: Shape
    dtype: np.dtype
    chunks: Shape
    reason: str | None

    @abstractmethod
    def raw(self, reader: Reader) -> Access:
        """Return the raw way in. It, or any read through it, may raise ``NotOnAllowList``."""

    @abstractmethod
    def library(self, reader: Reader) -> AbstractContextManager[Access]:
        """Open the array with the format's own library."""

    @abstractmethod
    def look_up(self, reader: Reader) -> StoredSource:
        """Return the array at this address as it is now."""

    def is_uncompressed(self) -> bool:
        """Tell whether raw reads fetch just the wanted bytes."""
        return False

    def read_points(self, points: Points) -> np.ndarray:
        shape = (len(points), *points.others(self.shape))
        return self._read(shape, lambda access: access.points(points))

    def read_box(self, box: Box) -> np.ndarray:
        return self._read(box_shape(box), lambda access: access.box(box))

    def read_spans(self, spans: Spans) -> np.ndarray:
        if len(spans.starts) == 1:
            return self.read_box((slice(int(spans.starts[0]), int(spans.stops[0])),))
        return self._read((spans.size,), lambda access: access.spans(spans))

    def as_opened(self) -> ArraySource:
        return replace(self, address=replace(self.address, follows=False))

    def connect(self) -> Reader:
        return connect(self.address.location)

    def token(self) -> str:
        address = self.address
        facts = (address.location.digest(), address.dataset, address.version, self.dtype.str)
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    def revision(self) -> str | None:
        if self.address.location.remote:
            return None
        # A member has the version of its zip file, which need not be listed to tell that.
        location = self.address.location
        with connect(replace(location, archive=False)) as reader:
            return repr(reader.require("" if location.archive else self.address.key))

    def input_files(self, points: Points) -> tuple[str, ...]:
        return (self.address.location.name(),)

    def locations(self) -> list[Location]:
        return [self.address.location]

    def reads_per_point(self, axes: tuple[int, ...]) -> int:
        return self.chunks_per_group(axes)

    def cost(self, points: Points) -> ReadCost:
        per_read = _REMOTE_READ_SECONDS if self.address.location.remote else _LOCAL_READ_SECONDS
        per_read *= self.reads_per_point(points.axes)
        if self.is_uncompressed():
            return ReadCost(0, per_read + self.copy_seconds(points), divisible=True)
        decoding = super().cost(points)
        return ReadCost(per_read + decoding.per_group, decoding.per_point)

    def _read(self, shape: Shape, job: Callable[[Access], np.ndarray]) -> np.ndarray:
        if 0 in shape:
            return np.empty(shape, self.dtype)
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                with self.connect() as reader:
                    source = self if attempt == 1 else self._same_array(self.look_up(reader))
                    values = source.read_version(reader, job)
                return values.astype(self.dtype, copy=False)
            except FileChanged:
                if attempt == _ATTEMPTS or not self.address.follows:
                    raise
        raise AssertionError

    def read_version(self, reader: Reader, job: Callable[[Access], np.ndarray]) -> np.ndarray:
        key = self.address.key
        reader.pin(key, self.address.version)
        try:
            try:
                values = job(self.raw(reader))
            except NotOnAllowList:
                with self.library(reader) as access:
                    values = job(access)
        except FileChanged:
            raise
        except StorageError:
            # Bytes that make no sense are to be expected at the addresses of another version.
            reader.confirm([key])
            raise
        # This also tells a store that has gone from one whose chunks were never written.
        reader.confirm([key])
        reader.meter.versions[str(self.address)] = self.address.version
        return values

    def _same_array(self, current: StoredSource) -> StoredSource:
        self.require_unchanged(current.shape, current.dtype)
        return current

    def require_unchanged(self, shape: Shape, dtype: np.dtype) -> None:
        if (shape, dtype) != (self.shape, self.dtype):
            raise StorageError(
                f"{self.address} has changed since it was opened, from {self.shape} {self.dtype} "
                f"to {shape} {dtype}. Open it again."
            )

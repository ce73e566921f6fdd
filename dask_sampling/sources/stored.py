"""The base class of arrays in files. It checks versions, and falls back to the format's library."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from dask_sampling.codecs.decoders import NotOnAllowList
from dask_sampling.errors import FormatError, StorageError
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.request import Request
from dask_sampling.plan.tasks import ReadCost
from dask_sampling.sources.library import Slicer
from dask_sampling.sources.source import Leaf, array_name, digest
from dask_sampling.storage.connect import connect
from dask_sampling.storage.local import LocalReader
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import FileChanged, Reader, Version

# What one more read costs: a system call, or a request among many in flight.
_LOCAL_READ_SECONDS, _REMOTE_READ_SECONDS = 2e-6, 5e-4

Reopen = Callable[[Location, str], object]


@dataclass(frozen=True)
class Address:
    """Where an array is. The object ``key`` holds its metadata, and was opened at ``version``."""

    location: Location
    dataset: str
    key: str
    version: Version
    #: Opens the array again from its location and dataset path. It is ``None`` for a file with no
    #: header.
    reopen: Reopen | None = None
    #: When the array was pinned to this version, in nanoseconds. A later change is then an error.
    pinned_at: int | None = None

    def __str__(self) -> str:
        return array_name(self.location, self.dataset)


@dataclass(frozen=True, eq=False)
class StoredSource(Leaf):
    """An array in a file. A format implements ``raw``, and ``library`` for other layouts."""

    address: Address
    grid: Grid
    dtype: np.dtype
    reason: str | None

    @abstractmethod
    def raw(self, reader: Reader, request: Request) -> np.ndarray:
        """Decode the stored bytes directly, or raise ``NotOnAllowList`` to use the library."""

    def library(self, reader: Reader) -> AbstractContextManager[Slicer]:
        """Open the array with the format's own library."""
        raise FormatError(f"{self.address} is stored in a way that cannot be decoded here.")

    def connect(self) -> Reader:
        return connect(self.address.location)

    def read(self, request: Request) -> np.ndarray:
        with self.reading() as reader:
            try:
                values = self.raw(reader, request)
            except NotOnAllowList:
                with self.library(reader) as library:
                    values = library.read(request)
        return values.astype(self.dtype, copy=False)

    @contextmanager
    def reading(self) -> Iterator[Reader]:
        """Give a reader, and afterwards raise unless it read the version that was opened."""
        key = self.address.key
        with self.connect() as reader:
            reader.pin(key, self.address.version)
            try:
                yield reader
            except FileChanged:
                raise
            except StorageError:
                # If the file has changed, it looks corrupt at the old offsets. Report the change
                # instead.
                reader.confirm([key])
                raise
            # This also distinguishes a deleted store from one whose chunks were never written.
            reader.confirm([key])
            self._require_no_later_write(reader)
            reader.meter.versions[str(self.address)] = self.address.version

    def _require_no_later_write(self, reader: Reader) -> None:
        """Raise if a chunk file has changed since pinning, which the metadata would not show."""
        since = self.address.pinned_at
        if since is not None and self.address.key and isinstance(reader, LocalReader):
            for key in reader.written_since(since):
                raise reader.changed(key)

    def look_up(self) -> Leaf:
        address = self.address
        current = address.reopen and address.reopen(address.location, address.dataset)
        return require_same_kind(str(address), self, current)

    @property
    def is_pinned(self) -> bool:
        return self.address.pinned_at is not None

    def pinned(self) -> Self:
        if self.is_pinned:
            return self
        return replace(self, address=replace(self.address, pinned_at=time.time_ns()))

    def has_changed(self) -> bool:
        with self.connect() as reader:
            return reader.require(self.address.key) != self.address.version

    def token(self) -> str:
        return self._token

    @cached_property
    def _token(self) -> str:
        address = self.address
        return digest(address.location.digest(), address.dataset, address.version, self.dtype.str)

    def revision(self) -> str | None:
        location = self.address.location
        if location.remote:
            return None
        # A member has the version of its zip file, which need not be listed to tell that.
        file = LocalReader(location)
        return repr(file.require("" if location.archive else self.address.key))

    def locations(self) -> list[Location]:
        return [self.address.location]

    def reads_per_box(self, request: Request) -> int:
        return self.grid.chunks_per_group(request)

    def cost(self, request: Request) -> ReadCost:
        remote, cost = self.address.location.remote, super().cost(request)
        per_read = _REMOTE_READ_SECONDS if remote else _LOCAL_READ_SECONDS
        reading = per_read * self.reads_per_box(request)
        if cost.divisible:
            return replace(cost, per_box=cost.per_box + reading)
        return replace(cost, per_group=cost.per_group + reading)


def require_same_kind(name: str, opened: Leaf, current: object) -> Leaf:
    """Return a reopened array, or raise if its shape, dtype or sparse format has changed."""
    if not isinstance(current, Leaf):
        raise StorageError(f"{name} has been removed or replaced. Open the file again.")
    if (current.shape, current.dtype, current.sparse) != (
        opened.shape,
        opened.dtype,
        opened.sparse,
    ):
        raise changed(name, opened, current)
    return current


def changed(name: str, opened: Leaf, current: Leaf | Slicer) -> StorageError:
    before, after = (
        f"{each.shape} {each.dtype} {getattr(each, 'sparse', None) or ''}".strip()
        for each in (opened, current)
    )
    return StorageError(
        f"{name} has changed since it was opened, from {before} to {after}. Open it again."
    )

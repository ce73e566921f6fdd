"""The interface through which all stored bytes are read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import numpy.typing as npt

from dask_sampling.errors import MissingFileError, StorageError
from dask_sampling.plan.points import Ints, run_bounds
from dask_sampling.storage.location import Location
from dask_sampling.storage.meter import current_meter

Bytes = npt.NDArray[np.uint8]


class FileChanged(StorageError):
    """An object is no longer the version that earlier reads, or addresses, came from."""


@dataclass(frozen=True)
class Version:
    """One state of an object: its size, and its modification times or ETag."""

    size: int
    tag: object


@dataclass(frozen=True)
class Request:
    """Ascending byte ranges of one object."""

    key: str
    starts: list[int]
    sizes: list[int]


@dataclass(frozen=True)
class Ranges:
    """Range ``i`` is ``size[i]`` bytes at ``start[i]`` of the object ``keys[file[i]]``."""

    keys: Sequence[str]
    file: Ints
    start: Ints
    size: Ints

    @classmethod
    def of(cls, requests: Sequence[Request]) -> Ranges:
        file = np.repeat(np.arange(len(requests)), [len(each.starts) for each in requests])
        start = np.array([at for each in requests for at in each.starts], np.int64)
        size = np.array([at for each in requests for at in each.sizes], np.int64)
        return cls([each.key for each in requests], file, start, size)

    def requests(self) -> list[Request]:
        starts, sizes = self.start.tolist(), self.size.tolist()
        return [
            Request(self.keys[self.file[low]], starts[low:high], sizes[low:high])
            for low, high in pairwise(run_bounds(self.file).tolist())
        ]


class Reader(ABC):
    """One task's view of a location. It pins each object to the version that it first sees.

    Only an object that truly does not exist is ``None``; every other failure raises.
    """

    #: Ranges this near are cheaper to read as one.
    gap: int = 4096
    #: How much to ask for in one call: enough to hide latency, little enough to bound memory.
    batch_bytes: int = 2 << 20
    #: Whether fetching an object beats asking for its size and then for all of it.
    prefers_whole: bool = False

    def __init__(self, location: Location) -> None:
        self.location = location
        self.meter = current_meter()
        self.pinned: dict[str, Version] = {}

    @abstractmethod
    def versions(self, keys: Sequence[str]) -> list[Version | None]:
        """Ask for each object's current version, and ``pin`` it. A folder is no object."""

    @abstractmethod
    def read_whole(self, keys: Sequence[str]) -> list[bytes | None]:
        """Return all the bytes of each object."""

    @abstractmethod
    def read_into(self, requests: Sequence[Request], out: Bytes) -> None:
        """Fill ``out`` with the ranges, back to back. A short or missing object raises."""

    @abstractmethod
    def names(self, key: str, limit: int) -> list[str]:
        """Return at most ``limit`` names directly below ``key``; none if it cannot be listed."""

    def read_ranges(self, ranges: Ranges, out: Bytes) -> None:
        self.read_into(ranges.requests(), out)

    def confirm(self, keys: Iterable[str]) -> None:
        """Raise unless these pinned objects, and all that were read in ranges, are unchanged."""
        for key in keys:
            self.require(key)

    def close(self) -> None:  # noqa: B027
        """Release what the reader holds."""

    def pin(self, key: str, version: Version) -> Version:
        if self.pinned.setdefault(key, version) != version:
            raise FileChanged(
                f"{self.location.name(key)} changed while it was being read. "
                "Sample it again when nothing is writing to it."
            )
        return version

    def require(self, key: str) -> Version:
        """Return the current version of an object that must exist."""
        (version,) = self.versions([key])
        if version is None:
            raise self.missing(key)
        return version

    def read(self, key: str, start: int, size: int) -> bytes:
        """Return one range, cut short where the object ends."""
        end = (self.pinned.get(key) or self.require(key)).size
        out = np.empty(max(0, min(size, end - start)), np.uint8)
        if out.size:
            self.read_into([Request(key, [start], [out.size])], out)
        return out.tobytes()

    def missing(self, key: str) -> MissingFileError:
        return MissingFileError(
            f"{self.location.name(key)} does not exist. If it did when it was opened, it has been "
            "deleted or renamed, or this process cannot see it: every worker of a cluster needs "
            "the file at the same path, or a URL."
        )

    def truncated(self, key: str) -> StorageError:
        return StorageError(
            f"{self.location.name(key)} ends before the data that it should hold: it is truncated "
            "or corrupt. Copy or write it again."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

"""The GET request that HTTP servers and S3 have in common."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from dask_sampling.storage.location import Location
from dask_sampling.storage.remote.concurrent import Link

CONNECT_SECONDS, SILENCE_SECONDS = 10, 30
_CONTENT_RANGE = re.compile(r"bytes[ =]\s*(\d+)-\d+/(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Answer:
    """A response whose body has not been read."""

    status: int
    #: By lower-case name.
    headers: Mapping[str, str]
    #: Gives the next part of the body, and nothing at its end.
    read: Callable[[], Awaitable[bytes]]
    #: Whether the body is compressed on the way, so that the headers do not count its bytes.
    encoded: bool = False
    #: The server's own words for an error.
    detail: str = ""

    @property
    def tag(self) -> str | None:
        # A proxy may mark an ETag as weak on some responses only.
        etag = self.headers.get("etag", "").removeprefix("W/").strip('"')
        return etag or self.headers.get("last-modified")

    @property
    def start(self) -> int:
        """Where in the object the body begins."""
        return int(found[1]) if (found := self._range()) else 0

    @property
    def size(self) -> int | None:
        """The size of the whole object, if the headers tell."""
        if self.encoded:
            return None
        if self.status == 206:
            return int(found[2]) if (found := self._range()) else None
        length = self.headers.get("content-length", "")
        return int(length) if length.isdecimal() else None

    def _range(self) -> re.Match[str] | None:
        header = self.headers.get("content-range", "") if self.status == 206 else ""
        return _CONTENT_RANGE.match(header)


class Transport(ABC):
    """The connections to one server, shared by all the readers of a process."""

    def __init__(self, location: Location) -> None:
        self.link = Link()
        # The cache tells options apart by repr, which for some objects is just their address.
        self._options = location.options

    @abstractmethod
    def get(self, url: str, key: str, span: range | None) -> AbstractAsyncContextManager[Answer]:
        """Ask for some bytes, or all, of the object ``key`` below ``url``."""

    @abstractmethod
    async def names(self, url: str, key: str, limit: int) -> list[str]:
        """List the names directly below ``key``."""


def range_header(span: range) -> str:
    return f"bytes={span.start}-{span.stop - 1}"

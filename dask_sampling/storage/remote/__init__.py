"""Objects behind a URL. Picks the reader, and keeps each server's connections for the next task."""

from __future__ import annotations

import os
import weakref
from dataclasses import replace
from urllib.parse import urlsplit

from dask_sampling.storage.cache import IndexCache
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Reader
from dask_sampling.storage.remote.failures import retried
from dask_sampling.storage.remote.filesystems import FsspecReader
from dask_sampling.storage.remote.ranged import RangeReader
from dask_sampling.storage.remote.transports import HttpTransport, S3Transport, Transport

_TRANSPORTS: dict[str, type[HttpTransport | S3Transport]] = {
    "http": HttpTransport,
    "https": HttpTransport,
    "s3": S3Transport,
    "s3a": S3Transport,
}

_alive: weakref.WeakSet[Transport] = weakref.WeakSet()
_inherited: list[Transport] = []
if hasattr(os, "register_at_fork"):
    # A child that closed its parent's connections would take them out of the parent's event loop
    # too. This is registered first, so that it runs before the cache drops them.
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_alive))
_transports: IndexCache[Transport] = IndexCache(16)


def connect_remote(location: Location) -> Reader:
    """Return a new reader of a URL. It sends no request yet."""
    return retried(location, lambda: _reader(location), verb="opened")


def _reader(location: Location) -> Reader:
    protocols = location.protocols
    kind = _TRANSPORTS.get(protocols[0]) if len(protocols) == 1 else None
    if kind is None:
        return FsspecReader(location)

    def build() -> Transport:
        transport = kind(location)
        _alive.add(transport)
        return transport

    server = replace(location, url=f"{protocols[0]}://{urlsplit(location.url).netloc}")
    return RangeReader(location, _transports.get(server.digest(), build))

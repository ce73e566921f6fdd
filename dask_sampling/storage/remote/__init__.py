"""Picks the reader for a URL, and keeps each server's connections open for the next task."""

from __future__ import annotations

import os
import weakref
from dataclasses import replace
from urllib.parse import urlsplit

from dask_sampling.storage.archive import ArchiveReader
from dask_sampling.storage.cache import IndexCache
from dask_sampling.storage.local import LocalReader
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Reader
from dask_sampling.storage.remote.chains import MemberReader, split_chain
from dask_sampling.storage.remote.copies import CACHES, CopyReader
from dask_sampling.storage.remote.failures import retried
from dask_sampling.storage.remote.filesystems import FsspecReader, require_protocols
from dask_sampling.storage.remote.ranged import RangeReader
from dask_sampling.storage.remote.transports import S3Transport, Transport

# A compressed zip member up to this size is decompressed in memory. A larger one is left to fsspec,
# which decompresses it again for every range.
_LARGEST_UNPACKED = 256 << 20

_alive: weakref.WeakSet[Transport] = weakref.WeakSet()
_inherited: list[Transport] = []
if hasattr(os, "register_at_fork"):
    # A forked child keeps its parent's connections alive, because closing them would remove them
    # from the parent's event loop too. This hook is registered before the cache's own, so that it
    # runs before the cache drops them.
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_alive))
_transports: IndexCache[Transport] = IndexCache(16)


def connect_remote(location: Location) -> Reader:
    """Return a new reader of a URL."""
    return retried(location, lambda: _reader(location), verb="opened")


def _reader(location: Location) -> Reader:
    if not location.remote:
        return LocalReader(location)
    protocol = location.protocols[0]
    if protocol in (*CACHES, "zip") and location.unchained()[1]:
        return _chained(location)
    if protocol not in ("http", "https", "s3", "s3a") or len(location.protocols) > 1:
        return FsspecReader(location)
    server = replace(location, url=f"{protocol}://{urlsplit(location.url).netloc}")
    return RangeReader(location, _transports.get(server.digest(), lambda: _transport(location)))


def _chained(location: Location) -> Reader:
    """Read the first link of a chain, a cache or a zip file, through a reader of the rest."""
    link, rest = split_chain(location)
    if link.protocol in CACHES:
        return CopyReader(location, link, _reader(rest))
    archive = ArchiveReader(replace(rest, archive=True), _reader(rest))
    member = archive.members.get(link.path)
    if member and member.file_size > _LARGEST_UNPACKED and not archive.is_stored(link.path):
        return FsspecReader(location)
    return MemberReader(location, archive, link.path)


def _transport(location: Location) -> Transport:
    require_protocols(location)
    transport: Transport
    if location.protocols[0].startswith("s3"):
        transport = S3Transport(location)
    else:
        from dask_sampling.storage.remote.http import HttpTransport

        transport = HttpTransport(location)
    _alive.add(transport)
    return transport

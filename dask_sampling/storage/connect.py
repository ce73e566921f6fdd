"""Picks the reader for a location."""

from __future__ import annotations

from dataclasses import replace

from dask_sampling.storage.archive import ArchiveReader
from dask_sampling.storage.local import LocalReader
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Reader


def connect(location: Location) -> Reader:
    """Return a new reader, to be used by one task."""
    if location.opener is not None:
        reader: Reader = location.opener(location)
        return reader
    if location.archive:
        return ArchiveReader(location, connect(replace(location, archive=False)))
    if location.remote:
        from dask_sampling.storage.remote import connect_remote

        return connect_remote(location)
    return LocalReader(location)

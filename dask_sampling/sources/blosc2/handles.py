"""Tells whether an open blosc2 array shows just what the file at its path holds."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from dask_sampling.errors import StorageError
from dask_sampling.sources.stored import Address
from dask_sampling.storage.codecs.frame import FrameHeader
from dask_sampling.storage.local import LocalReader, wait_out_clock_tick
from dask_sampling.storage.location import Location


@dataclass(frozen=True)
class FrameFile:
    reader: LocalReader
    address: Address
    header: FrameHeader


def file_of(schunk: Any) -> FrameFile | None:
    """Return the frame that a handle reads, or ``None`` if only the handle is sure to be right."""
    if not schunk.urlpath or _may_be_mapped(os.fsdecode(schunk.urlpath)):
        return None
    location, key = Location.of(schunk.urlpath), "" if schunk.contiguous else "chunks.b2frame"
    wait_out_clock_tick(location.url)
    reader = LocalReader(location)
    try:
        address, header = Address.seen_by(reader, key=key), FrameHeader.read(reader, key)
    except StorageError:
        return None
    # In a file that holds more than one frame, the handle may have been opened at an offset.
    alone = header.frame_size == address.version.size
    fits = (header.nbytes, header.cbytes) == (schunk.nbytes, schunk.cbytes)
    return FrameFile(reader, address, header) if alone and fits else None


def _may_be_mapped(path: str) -> bool:
    """A map may hold private edits, or outlive its path. Handles do not tell if they have one."""
    names = {os.fsencode(os.path.basename(each)) for each in (path, os.path.realpath(path))}
    try:
        with open("/proc/self/maps", "rb") as file:
            maps = file.read()
    except OSError:
        return True
    return any(b"/" + name + end in maps for name in names for end in (b"\n", b" (deleted)"))

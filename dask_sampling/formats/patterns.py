"""Expands a path, a URL, a glob or a list of those into the files that it names, in order."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dask_sampling.errors import ArgumentError, ArgumentTypeError, MissingFileError, StorageError
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location

_WILDCARD = re.compile(r"[*?[]")
# A wildcard in the path of a URL. Brackets in the host are IPv6, and "?" begins a query.
_URL_PATTERN = re.compile(r"[\w+.-]+://[^/?]*/[^?]*[*[][^?]*")


def expand(source: object, storage_options: Mapping[str, Any] | None = None) -> list[Location]:
    """Return at least one location. A list keeps its order, and each glob is sorted naturally."""
    if isinstance(source, list | tuple):
        if not source:
            raise ArgumentError("source is an empty list. Name at least one file.")
        return [location for entry in source for location in expand(entry, storage_options)]
    if not isinstance(source, str | os.PathLike):
        raise ArgumentTypeError(f"Expected a path, a URL or a glob, not a {type(source).__name__}.")
    location = Location.of(source, storage_options)
    if not _is_pattern(location):
        return [location]
    matches = _remote_matches(location) if location.remote else _local_matches(location.url)
    if not matches:
        raise MissingFileError(
            f"{location.name()} does not exist, and as a glob it matches no file. Check the path."
        )
    return [replace(location, url=url) for url in sorted(matches, key=natural_key)]


def natural_key(name: str) -> tuple[list[list[str | int]], str]:
    """Order names folder by folder, with numbers by value: ``part2`` before ``part10``."""
    folders = [re.split(r"([0-9]+)", folder) for folder in name.split("/")]
    return [
        [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
        for pieces in folders
    ], name


def _is_pattern(location: Location) -> bool:
    """Tell a glob from a name. What exists under that very name is never a glob."""
    if not location.remote:
        return _WILDCARD.search(_split_at_existing(location.url)[1]) is not None
    if not _URL_PATTERN.fullmatch(location.url):
        return False
    with suppress(StorageError), connect(location) as reader:
        return not (any(reader.versions(["", "zarr.json", ".zarray"])) or reader.names("", 1))
    return True


def _split_at_existing(path: str) -> tuple[str, str]:
    """Split a path after the part that exists, whose brackets are then only characters."""
    if os.path.lexists(path) or not _WILDCARD.search(path):
        return path, ""
    folder = next((parent for parent in Path(path).parents if os.path.isdir(parent)), Path())
    return str(folder), str(Path(path).relative_to(folder))


def _local_matches(path: str) -> list[str]:
    folder, pattern = _split_at_existing(path)
    # Two "**" can find one file twice.
    found = set(glob.glob(pattern, root_dir=folder, recursive=True))
    return [os.path.join(folder, name) for name in found]


def _remote_matches(location: Location) -> list[str]:
    from dask_sampling.storage.remote.failures import retried
    from dask_sampling.storage.remote.filesystems import filesystem_of

    filesystem, pattern = filesystem_of(location)
    paths = retried(location, lambda: filesystem.glob(pattern), verb="listed")
    return list({filesystem.unstrip_protocol(path) for path in paths})

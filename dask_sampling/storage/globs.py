"""Finds the files that a path, a URL or a glob names."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dask_sampling.errors import MissingFileError, StorageError
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location

_WILDCARD = re.compile(r"[*?[]")


# A wildcard in a URL's path, or in a chain. Brackets in the host are IPv6, and "?" begins a query.
_URL_PATTERN = re.compile(r"[\w+.-]+://[^/?]*/[^?]*[*[][^?]*|(?=.*\w::)[^?]*\*[^?]*")


def files_named(
    source: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
) -> list[Location]:
    """Return the file that a path or a URL names, or those of a glob in natural order."""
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
    """Tell whether a location is a glob. A path that exists as written is never one."""
    if not location.remote:
        return _WILDCARD.search(_split_at_existing(location.url)[1]) is not None
    if not _URL_PATTERN.fullmatch(location.url):
        return False
    with suppress(StorageError), connect(location) as reader:
        return not (any(reader.versions(["", "zarr.json", ".zarray"])) or reader.names("", 1))
    return True


def _split_at_existing(path: str) -> tuple[str, str]:
    """Split a path into the part that exists, which is taken literally, and the pattern."""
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
    from dask_sampling.storage.remote.filesystems import matching

    return matching(location)

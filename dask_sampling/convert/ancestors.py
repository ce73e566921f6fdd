"""Keeps a new store out of a group whose consolidated metadata would then be out of date."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import replace

from dask_sampling.errors import ArgumentError, StorageError
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location


def refuse_consolidated_ancestor(target: Location) -> None:
    """zarr trusts that metadata, and would decode the new chunks as the old array's."""
    for parent in _parents(target):
        try:
            with connect(parent) as reader:
                listing, group = reader.versions([".zmetadata", ".zgroup"])
                (document,) = reader.read_whole(["zarr.json"])
        except StorageError:  # Credentials may reach no further than the target itself.
            return
        if listing is not None or _is_consolidated(document):
            raise ArgumentError(
                f"{target.name()} lies inside the Zarr store {parent.name()}, whose consolidated "
                "metadata would no longer match it. Choose a path outside that store. If you then "
                "move the result in, call zarr.consolidate_metadata on the store."
            )
        if group is None and document is None:
            return


def _parents(location: Location) -> Iterator[Location]:
    if not location.remote:
        path = location.url
        while path != (path := os.path.dirname(path)):
            yield Location(path)
        return
    address, mark, query = location.url.partition("?")
    while "/" in address.partition("://")[2].strip("/"):
        address = address.rpartition("/")[0]
        yield replace(location, url=address + mark + query)


def _is_consolidated(document: bytes | None) -> bool:
    try:
        return bool(json.loads(document or b"{}").get("consolidated_metadata"))
    except (ValueError, AttributeError):
        return False

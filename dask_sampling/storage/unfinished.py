"""Recognises an unfinished conversion by the marker file that it keeps in its store."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from dask_sampling.errors import FormatError, StorageError
from dask_sampling.storage.local import LocalReader
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Reader

#: The folder that an unfinished conversion keeps in its store, and the file that identifies the
#: conversion.
UNFINISHED = ".unfinished"
MARKER = f"{UNFINISHED}/conversion.json"


def refuse_unfinished(reader: Reader) -> None:
    """Raise if a folder that lacks metadata is an unfinished conversion, or a local part of one."""
    location = reader.location
    parents = () if location.remote else Path(location.url).parents
    for each in (reader, *(LocalReader(Location(str(parent))) for parent in parents)):
        if _is_marked(each):
            raise FormatError(
                f"{each.location.name()} is an unfinished conversion. Wait for it to end or, if it "
                "was interrupted, run it again: it resumes."
            )


def _is_marked(reader: Reader) -> bool:
    with suppress(StorageError):
        return reader.versions([MARKER])[0] is not None
    return False

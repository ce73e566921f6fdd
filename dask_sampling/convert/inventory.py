"""What a conversion copies: the groups and arrays of its source, and the version of their files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dask_sampling.convert.contents import Contents
from dask_sampling.convert.report import Note
from dask_sampling.errors import Message, StorageError
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Version
from dask_sampling.write.destination import OVERWRITE
from dask_sampling.write.zarr_metadata import Json

#: The attribute that marks missing values. xarray expects it in a special form in each format.
FILL = "_FillValue"


@dataclass(frozen=True)
class SourceFile:
    """A file or a store as it was when the conversion began, and how to look at it again."""

    version: object
    look: Callable[[], object]

    @classmethod
    def at(cls, location: Location, version: Version | None = None) -> SourceFile:
        return cls(version or _version(location), partial(_version, location))


def _version(location: Location) -> Version:
    with connect(location) as reader:
        return reader.require("")


@dataclass(frozen=True)
class FoundArray:
    """An array to copy. ``path`` is its path in the target, and ``origin`` in the source."""

    path: str
    origin: str
    contents: Contents
    attributes: Json
    dimensions: tuple[str | None, ...] | None
    #: Whether only its ``FILL`` attribute marks missing values, and its fill value marks none.
    follows_cf: bool = False
    #: Whether its bytes may be text, as HDF5's strings are.
    may_be_text: bool = False
    #: The dask array that gives the values, if the tasks cannot read them by themselves.
    computed: Any = None


@dataclass
class Inventory:
    name: str
    #: Whether attributes may hold NaN, which is no strict JSON.
    keeps_nan: bool = True
    netcdf: bool = False
    #: The attributes of each group, by its path in the target.
    groups: dict[str, Json] = field(default_factory=dict)
    arrays: list[FoundArray] = field(default_factory=list)
    skipped: list[Note] = field(default_factory=list)
    changed: list[Note] = field(default_factory=list)
    stored_bytes: int = 0
    #: The files that are read.
    files: Mapping[Location, SourceFile | None] = field(default_factory=dict)
    #: Whether the files hold all the values, so that their versions tell if anything has changed.
    are_files_all: bool = True
    #: Texts in the caller's object that may be the paths of more files.
    held_paths: set[str] = field(default_factory=set)
    #: Whether no other file is read.
    are_files_known: bool = True

    def version(self) -> str | None:
        """Name the state of the source, if that can be told."""
        if not (self.are_files_all and all(self.files.values())):
            return None
        seen = [(at.name(), repr(file.version)) for at, file in self.files.items() if file]
        return f"{self.name} {sorted(seen)}"

    def require_unchanged(self) -> None:
        """Refuse a file that has changed, as the tasks may have read two versions of it."""
        for location, file in self.files.items():
            if file and file.look() != file.version:
                raise StorageError(
                    Message(
                        f"{location.name()} changed while it was being converted. "
                        "Convert it again, with ",
                        OVERWRITE,
                        ", when nothing is writing to it.",
                    )
                )

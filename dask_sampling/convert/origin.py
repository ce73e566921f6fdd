"""The source of a conversion: one object of a file, and the versions of its files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import h5py

from dask_sampling.convert.datasets import DatasetValues
from dask_sampling.errors import (
    ArgumentError,
    ArgumentTypeError,
    FormatError,
    Message,
    StorageError,
    UnknownNameError,
    list_nearest,
)
from dask_sampling.formats.hdf5 import Hdf5Node
from dask_sampling.formats.hdf5.dataset import Hdf5Source
from dask_sampling.formats.hdf5.files import path_of
from dask_sampling.formats.hierarchy import survey
from dask_sampling.formats.registry import open_tree
from dask_sampling.formats.source import array_name
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Version
from dask_sampling.write.destination import OVERWRITE

_NAMES_LOOKED_AT = 2000


@dataclass(frozen=True)
class Origin:
    location: Location
    #: The group or dataset to copy; empty for the whole file.
    dataset: str

    @classmethod
    def of(cls, source: object, dataset: object) -> Origin:
        if not isinstance(dataset, str | None):
            raise ArgumentTypeError(f"dataset must be a name, not {dataset!r}.")
        name = (dataset or "").strip("/")
        if isinstance(source, str | os.PathLike):
            return cls(Location.of(source), name)
        if not isinstance(source, h5py.Group | h5py.Dataset):
            raise ArgumentTypeError(
                f"source must be a path, a URL or an h5py object, not a {type(source).__name__}."
            )
        path = path_of(source.file) if source.id.valid and source.name else None
        if path is None:
            raise ArgumentError(
                "source is closed, or no path leads to it. Pass the path or URL of its file."
            )
        return cls(Location(path), f"{source.name}/{name}".strip("/"))

    def __str__(self) -> str:
        return array_name(self.location, self.dataset)

    @contextmanager
    def open(self) -> Iterator[Hdf5Node]:
        with open_tree(self.location) as root:
            if not isinstance(root, Hdf5Node):
                raise FormatError(f"{root} is not an HDF5 file. open_array reads it as it is.")
            top = root.child(self.dataset) if self.dataset else root
            if not isinstance(top, Hdf5Node):
                known = {*root.names(_NAMES_LOOKED_AT), *(n.path for n in survey(root).arrays)}
                raise UnknownNameError(
                    f"{root} has no group or dataset {self.dataset!r}. "
                    f"It has {list_nearest(self.dataset, sorted(known)) or 'none'}."
                )
            yield top

    def files(self, arrays: Iterable[DatasetValues]) -> SourceFiles:
        """Return this file, and those that links and virtual datasets lead to."""
        versions: dict[Location, Version] = {}
        others = [self.location]
        for source in (values.source for values in arrays):
            if isinstance(source, Hdf5Source):
                location = source.address.location
                if location not in versions:
                    # Opening a file that this process is writing has made HDF5 flush it.
                    flushed = source.in_process()
                    versions[location] = _version(location) if flushed else source.address.version
                others += source.locations()
        for location in others:
            if location not in versions:
                versions[location] = _version(location)
        return SourceFiles(versions)


@dataclass(frozen=True)
class SourceFiles:
    """The files that hold the values, as they were when the conversion began."""

    versions: Mapping[Location, Version]

    def __str__(self) -> str:
        return str(sorted((place.name(), repr(seen)) for place, seen in self.versions.items()))

    def locations(self) -> list[Location]:
        return list(self.versions)

    def require_unchanged(self) -> None:
        """Tasks follow a file that changes, so their results could mix two versions of it."""
        for location, version in self.versions.items():
            if _version(location) != version:
                raise StorageError(
                    Message(
                        f"{location.name()} changed while it was being converted. "
                        "Convert it again, with ",
                        OVERWRITE,
                        ", when nothing is writing to it.",
                    )
                )


def _version(location: Location) -> Version:
    with connect(location) as reader:
        return reader.require("")

"""Watches the files that hold a virtual or external dataset's values.

HDF5 gives fill values, and no error, for whatever it does not find in them.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import h5py

from dask_sampling.errors import MissingFileError, StorageError
from dask_sampling.storage.local import LocalReader, wait_out_clock_tick
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Version


@dataclass(frozen=True)
class OtherFiles:
    """The files as they were at opening, and the working directory if any was found there."""

    versions: dict[str, Version]
    directory: str | None
    #: The names that led to no file.
    missing: tuple[str, ...]

    @classmethod
    def of(cls, dataset: h5py.Dataset, path: str) -> OtherFiles | None:
        """Return ``None`` for a dataset that keeps its values in its own file."""
        if dataset.is_virtual:
            creation = dataset.id.get_create_plist()
            names = {creation.get_virtual_filename(i) for i in range(creation.get_virtual_count())}
            # A dot is the file itself, and a percent sign starts a pattern.
            places = {
                name: _places_of_source(name, path)
                for name in sorted(names)
                if name != "." and "%" not in name
            }
        elif dataset.external:
            places = {os.fsdecode(name): [os.fsdecode(name)] for name, _, _ in dataset.external}
        else:
            return None
        found = {name: next(filter(os.path.isfile, each), "") for name, each in places.items()}
        paths, versions = list(filter(None, found.values())), {}
        for location in map(Location.of, paths):
            wait_out_clock_tick(location.url)
            versions[location.url] = LocalReader(location).require("")
        directory = None if all(map(os.path.isabs, paths)) else os.getcwd()
        return cls(versions, directory, tuple(name for name in found if not found[name]))

    @contextmanager
    def unchanged(self, name: str) -> Iterator[None]:
        """Raise after a read, or in place of its error, if the files are not what they were."""
        try:
            yield
        finally:
            self._require_unchanged(name)

    def _require_unchanged(self, name: str) -> None:
        if self.directory not in (None, os.getcwd()):
            raise StorageError(
                f"{name} keeps values in files that HDF5 looks for in the working directory. "
                f"Read it from {self.directory}, where it was opened."
            )
        for path, version in self.versions.items():
            (current,) = LocalReader(Location(path)).versions([""])
            if current is None:
                raise MissingFileError(f"{path}, which holds values of {name}, has gone.")
            if current != version:
                raise StorageError(
                    f"{path}, which holds values of {name}, has changed. Open it again."
                )


def _places_of_source(name: str, path: str) -> list[str]:
    """Return where HDF5 looks for a source of a virtual dataset in ``path``, in its order."""
    relative = os.path.basename(name) if os.path.isabs(name) else name
    beside = os.path.dirname(path)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", beside).split(os.pathsep)
    folders = (*filter(None, prefixes), beside, "", os.path.dirname(os.path.realpath(path)))
    return [name] * os.path.isabs(name) + [os.path.join(folder, relative) for folder in folders]

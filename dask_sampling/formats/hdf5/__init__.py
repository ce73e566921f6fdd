"""HDF5, and so netCDF-4, PyTables and MATLAB: groups and datasets, by path or as h5py objects."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import h5py

from dask_sampling.errors import ArgumentError, FormatError, Message, message_of
from dask_sampling.formats.hdf5.dataset import Hdf5Source
from dask_sampling.formats.hdf5.files import H5PY_FAILURES, open_file, path_of, require_filters
from dask_sampling.formats.hdf5.flags import Hdf5Attributes
from dask_sampling.formats.hdf5.missing import require_sources
from dask_sampling.formats.hdf5.virtual import as_view
from dask_sampling.formats.node import Node
from dask_sampling.sources.library import HandleSource
from dask_sampling.sources.source import ArraySource
from dask_sampling.storage.local import LocalReader, wait_out_clock_tick
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Reader

_MOST_SOFT_LINKS = 16


@contextmanager
def open_root(reader: Reader) -> Iterator[Node]:
    with open_file(reader) as file:
        yield Hdf5Node(file, "", reader.location, reader, file)


def adopt(item: object) -> Node | ArraySource | None:
    if isinstance(item, h5py.Group):
        _require_open(item)
        return Hdf5Node(item, item.name.strip("/"), Location(item.file.filename), None, item.file)
    return as_view(source_of_dataset(item), item) if isinstance(item, h5py.Dataset) else None


class Hdf5Node(Node):
    """``item`` is the h5py object. A caller's own handle comes with no reader."""

    def __init__(
        self, item: Any, path: str, location: Location, reader: Reader | None, file: h5py.File
    ) -> None:
        self.item, self.path, self.location = item, path, location
        self.is_array = isinstance(item, h5py.Dataset)
        self._reader, self._file = reader, file

    @property
    def attrs(self) -> Mapping[str, Any]:
        try:
            attrs = Hdf5Attributes(self.item.attrs)
        except H5PY_FAILURES as error:  # Only now does h5py open the root group of a file.
            raise FormatError(f"{self} is corrupt: {error}") from error
        return attrs

    @property
    def file_attrs(self) -> Mapping[str, Any]:
        attrs: Mapping[str, Any] = self.item.file.attrs
        return attrs

    def library_object(self) -> Any:
        return self.item

    def dimensions(self) -> list[str | None]:
        # HDF5's own functions for dimension scales can crash on a malformed list.
        with suppress(*H5PY_FAILURES):
            scales = self.attrs.get("DIMENSION_LIST", ())
            return [self.item.file[each[0]].name if len(each) else None for each in scales]
        return []

    def source(self) -> ArraySource:
        return as_view(self.leaf(), self.item)

    def leaf(self) -> ArraySource:
        return self._leaf

    @cached_property
    def _leaf(self) -> ArraySource:
        # Through an external link, the dataset lives in another file.
        if self._reader is None or self.item.id.fileno != self._file.id.fileno:
            return source_of_dataset(self.item)
        return Hdf5Source.of(self._reader, self.item, self._file)

    def child(self, path: str) -> Node | None:
        if self.is_array:
            return None
        try:
            if self.location.remote and self._reader is not None:
                self._refuse_external_links(self.item, path, _MOST_SOFT_LINKS)
            item = self.item.get(path)
        except FormatError:
            raise
        except H5PY_FAILURES as error:
            raise FormatError(
                Message(f"{path!r} in {self} cannot be opened: ", message_of(error))
            ) from error
        if not isinstance(item, h5py.Dataset | h5py.Group):
            return None
        return Hdf5Node(item, self.path_to(path), self.location, self._reader, self._file)

    def names(self, limit: int) -> list[str]:
        found: list[str] = []

        def collect(name: bytes) -> bool | None:
            found.append(name.decode(errors="surrogateescape"))
            return True if len(found) >= limit else None

        try:
            if not self.is_array:
                group = self.item["."]  # a file's own identifier has no links
                group.id.links.iterate(collect, order=h5py.h5.ITER_NATIVE)
        except H5PY_FAILURES as error:
            raise FormatError(
                Message(f"{self} cannot be listed, and may be corrupt: ", message_of(error))
            ) from error
        return sorted(found)

    def _refuse_external_links(self, group: h5py.Group, path: str, links_left: int) -> None:
        # Over a file object, HDF5 would look for the link's target in the same file.
        here = self._file if path.startswith("/") else group
        for part in (part for part in path.split("/") if part not in ("", ".")):
            if not isinstance(here, h5py.Group):
                return
            link = here.get(part, getlink=True)
            if isinstance(link, h5py.ExternalLink):
                raise FormatError(
                    f"{path!r} in {self} is a link to the file {link.filename!r}. Open that file."
                )
            if isinstance(link, h5py.SoftLink) and links_left:
                self._refuse_external_links(here, link.path, links_left - 1)
            here = here.get(part)


def source_of_dataset(dataset: h5py.Dataset) -> ArraySource:
    """Return a source that reads the dataset's file by path, or else through the handle."""
    _require_open(dataset)
    file = dataset.file
    path = path_of(file) if type(dataset) is h5py.Dataset else None
    # A dataset may be anonymous or deleted, and its old name may now be another's.
    if path is not None and isinstance(dataset.name, str) and file.get(dataset.name) == dataset:
        wait_out_clock_tick(path)
        return Hdf5Source.of(LocalReader(Location(path)), dataset, file)
    if not dataset.shape:
        raise ArgumentError(f"{dataset.name!r} is a scalar, so it has no rows to sample.")
    require_filters(dataset, repr(dataset.name))
    check = partial(require_sources, dataset, repr(dataset.name)) if dataset.is_virtual else None
    reason = "h5py reads through a handle that no path reopens"
    return HandleSource(dataset, reason, dataset.chunks, check)


def _require_open(item: h5py.HLObject) -> None:
    if not item.id.valid:
        raise ArgumentError(
            "The h5py file has been closed. Keep it open, or pass its path instead."
        )

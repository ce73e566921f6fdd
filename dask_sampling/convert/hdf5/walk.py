"""Walks over an HDF5 file, and lists the groups and arrays that its copy will have."""

from __future__ import annotations

import posixpath
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import h5py

from dask_sampling.convert import elements
from dask_sampling.convert.elements import Unconvertible
from dask_sampling.convert.hdf5.attributes import read_attributes
from dask_sampling.convert.hdf5.datasets import read_contents
from dask_sampling.convert.hdf5.dimensions import (
    DeclaredAxis,
    GroupDimensions,
    Scales,
    full_shape,
    identity,
    is_netcdf,
)
from dask_sampling.convert.hdf5.names import StoredNames, safe_names, was_escaped
from dask_sampling.convert.inventory import FoundArray, Inventory, SourceFile
from dask_sampling.convert.report import Note
from dask_sampling.errors import Argument, FormatError, Message, StorageError
from dask_sampling.formats.hdf5 import Hdf5Node
from dask_sampling.formats.hdf5.dataset import Hdf5Source
from dask_sampling.formats.hdf5.files import H5PY_FAILURES, path_of
from dask_sampling.formats.registry import open_tree
from dask_sampling.opening.search import no_such_member
from dask_sampling.sources.source import array_name
from dask_sampling.storage.location import Location, key_in
from dask_sampling.write.zarr_metadata import Json

# Links between groups can multiply the paths to an object without bound.
_MOST_COPIES_OF_GROUP = 100


def hdf5_inventory(at: Location, dataset: str, *, zarr_format: int, fold_case: bool) -> Inventory:
    """List a group, or one dataset. ``fold_case`` is for a target that ignores case."""
    with open_tree(at) as root:
        if not isinstance(root, Hdf5Node):
            raise FormatError(f"{root} is not an HDF5 file. Convert it with to_zarr.")
        top = root.child(dataset) if dataset else root
        if not isinstance(top, Hdf5Node):
            raise no_such_member(root, dataset)
        walk = _FileWalk(top, array_name(root.location, dataset), zarr_format, fold_case)
        if not top.is_array:
            walk.group(top)
        else:
            with walk.reading(f"/{top.path}"):
                walk.dataset(top, "", GroupDimensions(), None)
            if not walk.found.arrays:
                raise FormatError(f"{top} cannot be converted: {walk.found.skipped[-1].reason}.")
    # Closing a file that this process is writing makes HDF5 flush it, so its version comes after.
    return replace(walk.found, files=walk.files(root.location))


class _FileWalk:
    def __init__(self, top: Hdf5Node, name: str, zarr_format: int, fold_case: bool) -> None:
        netcdf = is_netcdf(top.item.file)
        self.found = Inventory(name, keeps_nan=netcdf, netcdf=netcdf)
        #: The path of each local file that holds a dataset, by HDF5's number for it.
        self._files: dict[Hashable, str | None] = {}
        self._top, self._zarr_format, self._fold_case = top, zarr_format, fold_case
        self._names = StoredNames(top, netcdf=self.found.netcdf, fold_case=fold_case)
        self._scales = Scales(self._path_of, netcdf=self.found.netcdf)
        self._paths: dict[Hashable, str] = {}
        self._copies: Counter[Hashable] = Counter()

    def group(self, top: Hdf5Node) -> None:
        """Add a group and all below it, shallow objects first."""
        waiting: deque[tuple[Hdf5Node, str, set[Hashable]]] = deque([(top, "", set())])
        while waiting:
            node, path, above = waiting.popleft()
            with self.reading(f"/{node.path}"):
                ancestors = above | {self._admit(node, above)}
                self.found.groups[path] = self._attributes(node, node)
                dimensions = GroupDimensions()
                for name, stored in self._names.members(node).items():
                    with self.reading(f"/{key_in(node.path, name)}"):
                        if (child := self._child(node, name, stored)) is None:
                            continue
                        if child.is_array:
                            self.dataset(child, key_in(path, stored), dimensions, node)
                        else:
                            waiting.append((child, key_in(path, stored), ancestors))

    def dataset(
        self, node: Hdf5Node, path: str, dimensions: GroupDimensions, parent: Hdf5Node | None
    ) -> None:
        origin, shape = f"/{node.path}", node.item.shape
        declared = self._scales.declared(node.item)
        contents = read_contents(node, full_shape(declared, shape or ()))
        if shape is None:
            self._change(origin, "it has no dataspace, and is stored with no elements")
        attributes, is_cf = self._attributes(node, parent), self.found.netcdf
        array = FoundArray(path, origin, contents, attributes, (), is_cf, may_be_text=True)
        self._array(array, declared, dimensions)
        self.found.stored_bytes += node.item.id.get_storage_size()
        if (number := node.item.id.fileno) not in self._files:
            self._files[number] = path_of(node.item.file)

    def files(self, own: Location) -> dict[Location, SourceFile]:
        """Return this file, and those that links and virtual datasets lead to."""
        files: dict[Location, SourceFile] = {}
        others = [own, *map(Location, filter(None, self._files.values()))]
        for source in (array.contents.values.source for array in self.found.arrays):
            if isinstance(source, Hdf5Source):
                if (location := source.address.location) not in files:
                    version = None if source.in_process() else source.address.version
                    files[location] = SourceFile.at(location, version)
                others += source.locations()
        return files | {at: SourceFile.at(at) for at in dict.fromkeys(others) if at not in files}

    @contextmanager
    def reading(self, origin: str) -> Iterator[None]:
        """Record an object that cannot be converted. Damage ends the conversion."""
        try:
            yield
        except Unconvertible as error:
            self.found.skipped.append(Note(origin, str(error).rstrip(".")))
        except H5PY_FAILURES as error:
            if isinstance(error, StorageError):
                raise
            raise _damaged(self._top, origin, error) from error

    def _array(
        self, array: FoundArray, declared: list[DeclaredAxis | None], dimensions: GroupDimensions
    ) -> None:
        values = array.contents.values
        dtype = values.dtype
        nesting = self._zarr_format == 3 and not dtype.hasobject
        if dtype.names and not elements.fits_one_array(dtype, nesting=nesting):
            self._split(array, declared)
            return
        if not dtype.names and (refusal := elements.refusal(dtype)):
            raise Unconvertible(refusal)
        names = dimensions.name(declared, values.shape)
        for given, name in zip(declared, names, strict=False):
            if given and given.name != name:
                self._change(array.origin, f"{given.name!r} has another length here: {name!r}")
        self.found.arrays.append(replace(array, dimensions=names))

    def _split(self, array: FoundArray, declared: list[DeclaredAxis | None]) -> None:
        self._change(array.origin, "Zarr has no such compound type, so each field is an array")
        self.found.groups[array.path] = array.attributes
        dimensions, fields = GroupDimensions(), array.contents.values.dtype.names or ()
        for name, safe in safe_names(fields, fold_case=self._fold_case).items():
            origin, path = f"{array.origin}[{name!r}]", key_in(array.path, safe)
            with self.reading(origin):
                field = array.contents.field(name)
                part = replace(array, path=path, origin=origin, contents=field, attributes={})
                self._array(part, declared, dimensions)

    def _child(self, group: Hdf5Node, name: str, stored: str) -> Hdf5Node | None:
        if name.encode(errors="replace").decode() != name:
            raise Unconvertible("its name is no UTF-8")
        try:
            child = group.child(name)
        except FormatError as error:
            if isinstance(group.item.get(name, getlink=True), h5py.HardLink):
                raise
            raise Unconvertible(str(error)) from error
        if not isinstance(child, Hdf5Node):
            _require_bare_type(group.item, name)
            self._change(f"/{key_in(group.path, name)}", "it only names a type, and is not kept")
            return None
        if was_escaped(name, stored):
            self._change(f"/{child.path}", f"its name is {stored!r} in the store")
        return child

    def _admit(self, group: Hdf5Node, ancestors: set[Hashable]) -> Hashable:
        """Return a group's identity, unless links lead to it in a cycle or too often."""
        key = identity(group.item)
        if key in ancestors:
            raise Unconvertible("it is a link to a group that contains it")
        self._copies[key] += 1
        if self._copies[key] > _MOST_COPIES_OF_GROUP:
            raise Unconvertible(f"it is a link to a group copied {_MOST_COPIES_OF_GROUP} times")
        return key

    def _attributes(self, node: Hdf5Node, group: Hdf5Node | None) -> Json:
        """Read an object's attributes. Names in them refer to the members of ``group``."""
        read = read_attributes(node.item, netcdf=self.found.netcdf, path_of=self._path_of)
        for name, reason in read.skipped.items():
            self.found.skipped.append(Note(f"/{node.path}@{name}", reason))
        for name, change in read.changed.items():
            self._change(f"/{node.path}@{name}", change)
        return read.values if group is None else self._names.with_stored_names(read.values, group)

    def _path_of(self, item: h5py.HLObject) -> str:
        """Return an object's path in the store, or in the file if it is not being copied."""
        key = identity(item)
        # Paths are cached, as HDF5 searches the whole file for the name of a referenced object.
        if key not in self._paths:
            name, top = item.name, posixpath.join("/", self._top.path, "")
            if not isinstance(name, str):
                raise Unconvertible("it refers to an object that has no usable name")
            inside = f"{name}/".startswith(top)
            self._paths[key] = f"/{self._names.path(name[len(top) :])}" if inside else name
        return self._paths[key]

    def _change(self, origin: str, change: str) -> None:
        self.found.changed.append(Note(origin, change))


def _require_bare_type(group: h5py.Group, name: str) -> None:
    """Refuse a member that is no group or dataset, unless it is a type without attributes."""
    link = group.get(name, getlink=True)
    if isinstance(link, h5py.HardLink) or _leads_to_object(group, name):
        # Unlike get, indexing raises for a damaged header.
        if group[name].attrs:
            raise Unconvertible("it is a named type, whose attributes have no place in Zarr")
    elif isinstance(link, h5py.ExternalLink):
        raise Unconvertible(
            f"it is a link to {link.path} in {link.filename}, which cannot be opened"
        )
    else:
        raise Unconvertible(
            f"it is a link to {getattr(link, 'path', 'something')}, which does not exist"
        )


def _leads_to_object(group: h5py.Group, name: str) -> bool:
    with suppress(RuntimeError):  # A group on the way is missing.
        return bool(h5py.h5o.exists_by_name(group.id, name.encode()))
    return False


def _damaged(top: Hdf5Node, origin: str, error: Exception) -> FormatError:
    cause = error.args[0] if isinstance(error, KeyError) else error
    return FormatError(
        Message(
            f"{origin!r} in {top.location.name()} cannot be read, and may be damaged: {cause}. "
            "Restore the file, or convert its sound parts one by one with ",
            Argument("dataset"),
            ".",
        )
    )

"""Opens the source of a conversion, and lists the groups and arrays that its copy will have."""

from __future__ import annotations

import hashlib
import os
import posixpath
import sys
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import h5py

from dask_sampling.convert import elements
from dask_sampling.convert.attributes import (
    NON_COORDINATE,
    DeclaredAxis,
    Dimensions,
    declared_names,
    is_bare_dimension,
    is_netcdf,
    read_attributes,
)
from dask_sampling.convert.datasets import Contents, DatasetValues, read_contents
from dask_sampling.convert.report import Note
from dask_sampling.errors import (
    ArgumentError,
    ArgumentTypeError,
    FormatError,
    Message,
    MissingExtraError,
    StorageError,
    UnknownNameError,
    list_nearest,
)
from dask_sampling.formats.hdf5 import Hdf5Node
from dask_sampling.formats.hdf5.dataset import Hdf5Source
from dask_sampling.formats.hdf5.files import H5PY_FAILURES, path_of
from dask_sampling.formats.hierarchy import survey
from dask_sampling.formats.registry import open_tree
from dask_sampling.formats.source import array_name
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location, key_in
from dask_sampling.storage.reader import Version
from dask_sampling.write.destination import OVERWRITE, UNFINISHED
from dask_sampling.write.zarr_metadata import DOCUMENTS, Json

_NAMES_LOOKED_AT = 2000
# Links between groups can multiply the paths to an object without bound.
_MOST_COPIES_OF_GROUP = 100
_RESERVED = {*DOCUMENTS, UNFINISHED}
_LONGEST_BYTES = 255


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


@dataclass(frozen=True)
class FoundArray:
    """An array to be. ``path`` is its place in the target, ``origin`` that in the source."""

    path: str
    origin: str
    contents: Contents
    attributes: Json
    dimensions: tuple[str, ...]


@dataclass
class Inventory:
    netcdf: bool
    #: The attributes of each group, by its path in the target.
    groups: dict[str, Json] = field(default_factory=dict)
    arrays: list[FoundArray] = field(default_factory=list)
    skipped: list[Note] = field(default_factory=list)
    changed: list[Note] = field(default_factory=list)
    stored_bytes: int = 0


def take_inventory(top: Hdf5Node, *, zarr_format: int, fold_case: bool) -> Inventory:
    """List a group, or one dataset. ``fold_case`` tells that the target ignores case in names."""
    walk = _Walk(top, zarr_format, fold_case)
    if not top.is_array:
        walk.group(top)
        return walk.found
    with walk.skipping(f"/{top.path}"):
        walk.dataset(top, "", Dimensions())
    if not walk.found.arrays:
        raise FormatError(f"{top} cannot be converted: {walk.found.skipped[-1].reason}.")
    return walk.found


class _Walk:
    def __init__(self, top: Hdf5Node, zarr_format: int, fold_case: bool) -> None:
        self.found = Inventory(is_netcdf(top.item.file))
        self._top, self._zarr_format, self._fold_case = top, zarr_format, fold_case
        self._paths: dict[Hashable, str] = {}
        self._copies: Counter[Hashable] = Counter()

    def group(self, top: Hdf5Node) -> None:
        """Add a group and all below it, shallow objects first."""
        waiting = deque([(top, "", {_identity(top.item)})])
        while waiting:
            node, path, ancestors = waiting.popleft()
            self.found.groups[path] = self._attributes(node)
            dimensions = Dimensions()
            for child, child_path in self._children(node, path):
                with self.skipping(f"/{child.path}"):
                    if child.is_array:
                        self.dataset(child, child_path, dimensions)
                    else:
                        identity = self._admit(child, ancestors)
                        waiting.append((child, child_path, ancestors | {identity}))

    def dataset(self, node: Hdf5Node, path: str, dimensions: Dimensions) -> None:
        contents, origin = read_contents(node), f"/{node.path}"
        if node.item.shape is None:
            self._change(origin, "it has no dataspace, and is stored with no elements")
        declared = declared_names(node.item, self._path_of)
        array = FoundArray(path, origin, contents, self._attributes(node), ())
        self._array(array, declared, dimensions)
        self.found.stored_bytes += node.item.id.get_storage_size()

    @contextmanager
    def skipping(self, origin: str) -> Iterator[None]:
        """Record an object that cannot be read. A failure of the storage ends the conversion."""
        try:
            yield
        except (*H5PY_FAILURES, MissingExtraError) as error:
            if isinstance(error, StorageError) and not isinstance(error, FormatError):
                raise
            self.found.skipped.append(Note(origin, str(error).rstrip(".")))

    def _array(
        self, array: FoundArray, declared: list[DeclaredAxis | None], dimensions: Dimensions
    ) -> None:
        values = array.contents.values
        dtype = values.dtype
        nesting = self._zarr_format == 3 and not dtype.hasobject
        if dtype.names and not elements.fits_one_array(dtype, nesting=nesting):
            self._split(array, declared)
            return
        if not dtype.names and (refusal := elements.refusal(dtype)):
            raise FormatError(refusal)
        names = dimensions.name(declared, values.shape)
        for given, name in zip(declared, names, strict=False):
            if given and given.name != name:
                self._change(array.origin, f"{given.name!r} has another length here: {name!r}")
        self.found.arrays.append(replace(array, dimensions=names))

    def _split(self, array: FoundArray, declared: list[DeclaredAxis | None]) -> None:
        self._change(array.origin, "Zarr has no such compound type, so each field is an array")
        self.found.groups[array.path] = array.attributes
        dimensions, fields = Dimensions(), array.contents.values.dtype.names or ()
        for name, safe in safe_names(fields, fold_case=self._fold_case).items():
            origin, path = f"{array.origin}[{name!r}]", key_in(array.path, safe)
            with self.skipping(origin):
                part = FoundArray(path, origin, array.contents.field(name), {}, ())
                self._array(part, declared, dimensions)

    def _children(self, node: Hdf5Node, path: str) -> Iterator[tuple[Hdf5Node, str]]:
        names: list[str] = []
        with self.skipping(f"/{node.path}"):
            names = node.names(sys.maxsize)
        wanted = {name: name for name in names}
        if self.found.netcdf:
            wanted = {name: self._netcdf_name(node.item, name) for name in names}
        safe = safe_names(filter(None, wanted.values()), fold_case=self._fold_case)
        for name in filter(wanted.get, names):
            origin, child = f"/{key_in(node.path, name)}", None
            with self.skipping(origin):
                if name.encode(errors="replace").decode() != name:
                    raise FormatError("its name is no UTF-8")
                child = node.child(name)
                if child is None:
                    raise FormatError(_why_no_child(node.item, name))
            if isinstance(child, Hdf5Node):
                if safe[wanted[name]] != wanted[name]:
                    self._change(origin, f"its name is {safe[wanted[name]]!r} in the store")
                yield child, key_in(path, safe[wanted[name]])

    def _netcdf_name(self, group: h5py.Group, name: str) -> str:
        """Return a member's name as netCDF shows it, which is empty for a mere placeholder."""

        def is_placeholder(name: str) -> bool:
            try:
                return is_bare_dimension(group[name])
            except H5PY_FAILURES:
                return False

        if is_placeholder(name):
            return ""
        short = name.removeprefix(NON_COORDINATE)
        return short if short != name and is_placeholder(short) else name

    def _admit(self, group: Hdf5Node, ancestors: set[Hashable]) -> Hashable:
        identity = _identity(group.item)
        if identity in ancestors:
            raise FormatError("it is a link to a group that contains it")
        self._copies[identity] += 1
        if self._copies[identity] > _MOST_COPIES_OF_GROUP:
            raise FormatError(f"it is a link to a group copied {_MOST_COPIES_OF_GROUP} times")
        return identity

    def _attributes(self, node: Hdf5Node) -> Json:
        with self.skipping(f"the attributes of /{node.path}"):
            read = read_attributes(node.item, netcdf=self.found.netcdf, path_of=self._path_of)
            for name, reason in read.skipped.items():
                self.found.skipped.append(Note(f"/{node.path}@{name}", reason))
            for name, change in read.changed.items():
                self._change(f"/{node.path}@{name}", change)
            return read.values
        return {}

    def _path_of(self, item: h5py.HLObject) -> str:
        """Return an object's path from the top of the copy. HDF5 searches the file for it."""
        identity = _identity(item)
        if identity not in self._paths:
            name = item.name
            if not isinstance(name, str):
                raise ValueError("it refers to an object that has no usable name")
            top = f"/{self._top.path}/"
            inside = f"{name}/".startswith(top)
            self._paths[identity] = posixpath.join("/", name[len(top) :]) if inside else name
        return self._paths[identity]

    def _change(self, origin: str, change: str) -> None:
        self.found.changed.append(Note(origin, change))


def _identity(item: h5py.HLObject) -> Hashable:
    status = h5py.h5g.get_objinfo(item.id)
    return status.fileno, status.objno


def _why_no_child(group: h5py.Group, name: str) -> str:
    link = group.get(name, getlink=True)
    if isinstance(group.get(name), h5py.Datatype):
        return "it is a named type, which holds no values"
    if isinstance(link, h5py.ExternalLink):
        return f"it is a link to {link.path} in {link.filename}, which cannot be opened"
    if isinstance(link, h5py.SoftLink):
        return f"it is a link to {link.path}, which does not exist"
    return "h5py cannot open it"


def safe_names(names: Iterable[str], *, fold_case: bool) -> dict[str, str]:
    """Map the names in one group to distinct safe ones. A name that is safe stays as it is."""
    spelled = {name: _escaped(name) for name in names}
    taken: set[str] = set()
    for name in sorted(spelled, key=lambda name: spelled[name] != name):
        while (folded := spelled[name].casefold() if fold_case else spelled[name]) in taken:
            spelled[name] += "_"
        taken.add(folded)
    return spelled


def _escaped(name: str) -> str:
    # Zarr reads a backslash as a slash. A byte that is no UTF-8 is an unprintable surrogate here.
    text = "".join(
        char if char.isprintable() and char not in "/\\" else _percent(char) for char in name
    )
    if text.casefold() in _RESERVED or not text.strip("."):
        text = text.replace(".", _percent("."))
    encoded = text.encode()
    if len(encoded) <= _LONGEST_BYTES:
        return text
    return f"{encoded[:200].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:16]}"


def _percent(char: str) -> str:
    return "".join(f"%{byte:02X}" for byte in char.encode(errors="surrogateescape"))

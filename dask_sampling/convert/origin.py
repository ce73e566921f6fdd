"""Tells the kinds of source apart, and hands each to the walk that knows it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import h5py

from dask_sampling.convert.arrays import array_inventory
from dask_sampling.convert.hdf5.walk import hdf5_inventory
from dask_sampling.convert.inventory import Inventory
from dask_sampling.convert.report import Note
from dask_sampling.convert.stores import store_inventory
from dask_sampling.errors import ArgumentError, ArgumentTypeError
from dask_sampling.formats.hdf5 import Hdf5Node
from dask_sampling.formats.hdf5.files import path_of
from dask_sampling.formats.registry import open_tree
from dask_sampling.formats.zarr import ZarrNode, place_of
from dask_sampling.graph.dask_compat import is_dask_array
from dask_sampling.graph.recognise import source_of
from dask_sampling.libraries import is_anndata, is_instance
from dask_sampling.opening.arrays import open_source
from dask_sampling.opening.inputs import entries
from dask_sampling.opening.search import inside_wrapper, no_such_member
from dask_sampling.opening.table_files import paths_in_folder
from dask_sampling.sources.source import array_name
from dask_sampling.storage.globs import natural_key
from dask_sampling.storage.location import Location


@dataclass(frozen=True)
class Origin:
    """The source of a conversion, before it is opened."""

    given: Any
    #: The group or array to copy; empty for all of a file.
    dataset: str
    #: The file, store or glob that was named, or the first of a list.
    location: Location | None
    is_hdf5_only: bool = False

    @classmethod
    def of(cls, source: Any, dataset: object) -> Origin:
        if not isinstance(dataset, str | None):
            raise ArgumentTypeError(f"dataset must be a name, not {dataset!r}.")
        name = (dataset or "").strip("/")
        if is_anndata(source) or is_instance(source, "xarray", "DataArray", "Dataset"):
            raise ArgumentTypeError(
                f"Only the values of a {type(source).__name__} would be copied. Pass the path of "
                "its file, or one of its arrays."
            )
        if isinstance(source, h5py.Group | h5py.Dataset):
            if (path := path_of(source.file) if source.id.valid and source.name else None) is None:
                raise ArgumentError(
                    "source is closed, or no path leads to it. Pass the path or URL of its file."
                )
            return cls(None, f"{source.name}/{name}".strip("/"), Location(path))
        if place := place_of(source):
            return cls(None, f"{place[1]}/{name}".strip("/"), place[0])
        first = source[0] if isinstance(source, list | tuple) and source else source
        return cls(
            source, name, Location.of(first) if isinstance(first, str | os.PathLike) else None
        )

    @classmethod
    def of_hdf5(cls, source: object, dataset: object) -> Origin:
        if not isinstance(source, str | os.PathLike | h5py.Group | h5py.Dataset):
            raise ArgumentTypeError(
                f"source must be a path, a URL or an h5py object, not a {type(source).__name__}."
            )
        return replace(cls.of(source, dataset), is_hdf5_only=True)

    def inventory(self, *, zarr_format: int, fold_case: bool) -> Inventory:
        location = self.location
        walk_hdf5 = partial(hdf5_inventory, zarr_format=zarr_format, fold_case=fold_case)
        if location and self.is_hdf5_only:
            return walk_hdf5(location, self.dataset)
        options = location.options if location else None
        others: Sequence[str] = ()
        members: Sequence[object] = (
            [location] if self.given is None else entries(self.given, options)
        )
        if location and members == [location] and not isinstance(self.given, list | tuple):
            with open_tree(location) as root:
                others = () if self.dataset else root.beside_main
                if isinstance(root, ZarrNode) and not paths_in_folder(root):
                    members = _files_in_plain_folder(root)
                    if not members:
                        return store_inventory(self._member_of(root))
            if isinstance(root, Hdf5Node):
                return walk_hdf5(location, self.dataset)
        if is_dask_array(self.given) and not self.dataset:
            source = source_of(self.given)
        else:
            source = open_source(members if location else self.given, self.dataset or None)
        name = array_name(location, self.dataset) if location else "the array"
        found = array_inventory(self.given, source, name)
        reason = "it is another image of the file, and only one is copied: name that as dataset"
        found.skipped += [Note(f"/{path}", reason) for path in others]
        return found

    def _member_of(self, root: ZarrNode) -> ZarrNode:
        top = (
            root.child(self.dataset) if self.dataset else root if root.key else inside_wrapper(root)
        )
        if not isinstance(top, ZarrNode):
            raise no_such_member(root, self.dataset)
        return top


def _files_in_plain_folder(root: ZarrNode) -> list[Location]:
    """Return the files of a folder that has only files in it, and so is no Zarr group."""
    if root.key or root.location.archive:
        return []
    names = sorted((n for n in root.names(sys.maxsize) if not n.startswith(".")), key=natural_key)
    names = [name for name in names if not name.endswith((".aux.xml", ".ovr"))]  # GDAL's own
    if not all(root.reader.versions(names)):
        return []
    return [replace(root.location, url=f"{root.location.url.rstrip('/')}/{name}") for name in names]

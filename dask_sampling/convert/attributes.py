"""Translates what an HDF5 file says about its objects.

Attributes become strict JSON, which every Zarr reader parses. Dimension scales and labels become
the names of axes, so that xarray opens each group.
"""

from __future__ import annotations

import base64
import math
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import h5py
import numpy as np

from dask_sampling.formats import anndata
from dask_sampling.formats.hdf5.files import H5PY_FAILURES
from dask_sampling.plan.request import Shape
from dask_sampling.write.zarr_metadata import spell_float

# These describe dimensions, which become dimension names.
_BOOKKEEPING = {
    "DIMENSION_LIST",
    "REFERENCE_LIST",
    "_Netcdf4Coordinates",
    "_Netcdf4Dimid",
    "_nc3_strict",
}
_OF_SCALES = {"CLASS", "NAME"}
#: How netCDF-4 stores a variable that shares a dimension's name without being its coordinate.
NON_COORDINATE = "_nc4_non_coord_"
_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_MEMBERS_LOOKED_AT = 50


@dataclass
class Attributes:
    """One object's attributes, and by name why some were skipped or how they were changed."""

    values: dict[str, Any] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    changed: dict[str, str] = field(default_factory=dict)


def read_attributes(
    item: h5py.HLObject, *, netcdf: bool, path_of: Callable[[h5py.HLObject], str]
) -> Attributes:
    """Read them all. ``path_of`` tells where the object behind a reference is."""
    found, attrs = Attributes(), item.attrs
    names = list(attrs)
    is_scale = "CLASS" in names and isinstance(item, h5py.Dataset) and item.is_scale
    hidden = _BOOKKEEPING | _OF_SCALES if is_scale else _BOOKKEEPING
    for stored_name in names:
        if stored_name in hidden:
            continue
        speller = _Speller(item, path_of)
        name = speller.text(stored_name)
        try:
            value = attrs[stored_name]
            found.values[name] = speller.spell(_as_netcdf(value) if netcdf else value)
        except H5PY_FAILURES as error:
            found.skipped[name] = str(error)
            continue
        if anndata.is_link_to_categories(name) and isinstance(value, h5py.Reference) and value:
            found.values[name] = posixpath.relpath(found.values[name], path_of(item.parent))
        if speller.changes:
            found.changed[name] = "; ".join(speller.changes)
    return found


def _as_netcdf(value: Any) -> Any:
    """Undo how netCDF stores a single number, and the empty string."""
    if isinstance(value, h5py.Empty):
        return "" if value.dtype.kind in "SO" else []
    return value[0] if isinstance(value, np.ndarray) and value.shape == (1,) else value


class _Speller:
    """Spells one attribute, and remembers what JSON could not take as it was."""

    def __init__(self, owner: h5py.HLObject, path_of: Callable[[h5py.HLObject], str]) -> None:
        self._owner, self._path_of = owner, path_of
        self.changes: dict[str, None] = {}

    def spell(self, value: Any) -> Any:
        if isinstance(value, str | bytes):
            return self.text(value)
        if isinstance(value, h5py.Empty):
            return None
        if isinstance(value, h5py.Reference):
            return self._reference(value)
        if isinstance(value, np.ndarray) and value.dtype.kind not in "biu":
            return [self.spell(item) for item in value]
        if value.dtype.names:
            return {name: self.spell(value[name]) for name in value.dtype.names}
        return self._scalar(value)

    def text(self, value: str | bytes) -> str:
        encoded = value if isinstance(value, bytes) else value.encode(errors="surrogateescape")
        try:
            return encoded.decode()
        except UnicodeDecodeError:
            self._note("bytes that are no UTF-8 are read as Latin-1")
            return encoded.decode("latin-1")

    def _scalar(self, value: Any) -> Any:
        kind = value.dtype.kind
        if kind in "biu":
            return value.tolist()
        if kind == "f":
            if math.isfinite(value) and float(value) == value:
                return float(value)
            if np.isfinite(value):
                self._note("a float of more than 64 bits is stored as text")
                return str(value)
            self._note("JSON has no NaN or infinity, so they are stored as text")
            return spell_float(float(value))
        if kind == "c":
            self._note("a complex number is stored as [real, imaginary]")
            return [self._scalar(value.real), self._scalar(value.imag)]
        if kind == "V":
            self._note("opaque bytes are stored in base64")
            return base64.standard_b64encode(value.tobytes()).decode()
        self._note("a date or a duration is stored as text")
        return str(value)

    def _reference(self, value: h5py.Reference) -> str | None:
        if isinstance(value, h5py.RegionReference):
            raise TypeError("JSON has no form for a reference to a region")
        self._note("a reference is stored as a path")
        return self._path_of(self._owner.file[value]) if value else None

    def _note(self, change: str) -> None:
        self.changes[change] = None


@dataclass(frozen=True)
class DeclaredAxis:
    """The name that a file gives to an axis, and the length of the coordinate of that name."""

    name: str
    length: int | None = None

    @classmethod
    def by(cls, scale: h5py.Dataset, path: str) -> DeclaredAxis:
        return cls(posixpath.basename(path), None if is_bare_dimension(scale) else len(scale))


def is_netcdf(file: h5py.File) -> bool:
    names: list[str] = []
    with suppress(*H5PY_FAILURES):  # Taking stock of the file reports any damage.
        if "_NCProperties" in file.attrs or "_nc3_strict" in file.attrs:
            return True
        names.extend(islice(file, _MEMBERS_LOOKED_AT))
    # SourceFiles from before 2016 bear no mark of their own.
    for name in names:
        with suppress(*H5PY_FAILURES):
            if isinstance(file.get(name, getlink=True), h5py.HardLink):
                member = file[name]
                if "_Netcdf4Dimid" in member.attrs or is_bare_dimension(member):
                    return True
    return False


def is_bare_dimension(item: h5py.HLObject) -> bool:
    """Tell whether this is netCDF's placeholder for a dimension that has no values."""
    name = item.attrs.get("NAME")
    return isinstance(name, bytes) and name.startswith(_BARE_DIMENSION)


def declared_names(
    dataset: h5py.Dataset, path_of: Callable[[h5py.HLObject], str]
) -> list[DeclaredAxis | None]:
    """Return the name that the file gives to each axis, if it gives one."""
    attrs = dataset.attrs
    names: list[DeclaredAxis | None] = [None] * len(dataset.shape or ())
    # Names are a courtesy: damaged bookkeeping must not cost the values.
    with suppress(*H5PY_FAILURES, IndexError):
        if "DIMENSION_LABELS" in attrs:
            names = [DeclaredAxis(axis.label) if axis.label else None for axis in dataset.dims]
        if "DIMENSION_LIST" in attrs:
            for axis, scales in enumerate(attrs["DIMENSION_LIST"]):
                if len(scales):
                    scale = dataset.file[scales[0]]
                    names[axis] = DeclaredAxis.by(scale, path_of(scale))
        elif "CLASS" in attrs and dataset.is_scale:
            names[0] = DeclaredAxis.by(dataset, dataset.name)
            # No scale can be attached to a scale, so netCDF lists its further axes by number.
            for axis, number in list(enumerate(attrs.get("_Netcdf4Coordinates", ())))[1:]:
                names[axis] = _numbered_dimension(dataset.parent, number)
    return names


def _numbered_dimension(group: h5py.Group, number: int) -> DeclaredAxis | None:
    for name, member in group.items():
        if member is not None and member.attrs.get("_Netcdf4Dimid") == number and member.is_scale:
            return DeclaredAxis.by(member, name)
    return None if group.name == "/" else _numbered_dimension(group.parent, number)


class Dimensions:
    """The dimensions of one group. xarray needs each name to have one length there."""

    def __init__(self) -> None:
        self._lengths: dict[str, int] = {}

    def name(self, declared: Sequence[DeclaredAxis | None], shape: Shape) -> tuple[str, ...]:
        names = []
        for axis, length in enumerate(shape):
            given = declared[axis] if axis < len(declared) else None
            name = given.name if given else f"dim{axis}_{length}"
            if given and given.length is not None:
                self._lengths.setdefault(name, given.length)
            while self._lengths.setdefault(name, length) != length:
                name = f"{name}_{length}"
            names.append(name)
        return tuple(names)

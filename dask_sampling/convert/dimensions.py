"""Names the axes of arrays, from dimension scales and labels, so that xarray opens each group."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import h5py

from dask_sampling.formats.hdf5.files import H5PY_FAILURES
from dask_sampling.plan.request import Shape

#: How netCDF-4 stores a variable that shares a dimension's name without being its coordinate.
NON_COORDINATE = "_nc4_non_coord_"
_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_MEMBERS_LOOKED_AT = 50


@dataclass(frozen=True)
class Declared:
    """The name that a file gives to an axis, and the length of the coordinate of that name."""

    name: str
    length: int | None = None

    @classmethod
    def by(cls, scale: h5py.Dataset, path: str) -> Declared:
        return cls(posixpath.basename(path), None if is_bare_dimension(scale) else len(scale))


def is_netcdf(file: h5py.File) -> bool:
    names: list[str] = []
    with suppress(*H5PY_FAILURES):  # Taking stock of the file reports any damage.
        if "_NCProperties" in file.attrs or "_nc3_strict" in file.attrs:
            return True
        names.extend(islice(file, _MEMBERS_LOOKED_AT))
    # Files from before 2016 bear no mark of their own.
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
) -> list[Declared | None]:
    """Return the name that the file gives to each axis, if it gives one."""
    attrs = dataset.attrs
    names: list[Declared | None] = [None] * len(dataset.shape or ())
    # Names are a courtesy: damaged bookkeeping must not cost the values.
    with suppress(*H5PY_FAILURES, IndexError):
        if "DIMENSION_LABELS" in attrs:
            names = [Declared(axis.label) if axis.label else None for axis in dataset.dims]
        if "DIMENSION_LIST" in attrs:
            for axis, scales in enumerate(attrs["DIMENSION_LIST"]):
                if len(scales):
                    scale = dataset.file[scales[0]]
                    names[axis] = Declared.by(scale, path_of(scale))
        elif "CLASS" in attrs and dataset.is_scale:
            names[0] = Declared.by(dataset, dataset.name)
            # No scale can be attached to a scale, so netCDF lists its further axes by number.
            for axis, number in list(enumerate(attrs.get("_Netcdf4Coordinates", ())))[1:]:
                names[axis] = _numbered_dimension(dataset.parent, number)
    return names


def _numbered_dimension(group: h5py.Group, number: int) -> Declared | None:
    for name, member in group.items():
        if member is not None and member.attrs.get("_Netcdf4Dimid") == number and member.is_scale:
            return Declared.by(member, name)
    return None if group.name == "/" else _numbered_dimension(group.parent, number)


class Dimensions:
    """The dimensions of one group. xarray needs each name to have one length there."""

    def __init__(self) -> None:
        self._lengths: dict[str, int] = {}

    def name(self, declared: Sequence[Declared | None], shape: Shape) -> tuple[str, ...]:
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

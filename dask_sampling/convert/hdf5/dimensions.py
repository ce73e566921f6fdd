"""Turns dimension scales and labels into the names and lengths of axes, as xarray needs them."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import h5py
import numpy as np

from dask_sampling.convert.elements import Unconvertible
from dask_sampling.formats.hdf5.files import H5PY_FAILURES
from dask_sampling.plan.request import Shape
from dask_sampling.tables.values import decoded

_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_MEMBERS_LOOKED_AT = 50
# No scale can be attached to a scale, so netCDF lists the further axes of one by number.
_NUMBER, _NUMBERS_OF_AXES = "_Netcdf4Dimid", "_Netcdf4Coordinates"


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
                if _NUMBER in member.attrs or is_bare_dimension(member):
                    return True
    return False


def is_bare_dimension(item: h5py.HLObject) -> bool:
    """Tell whether this is netCDF's placeholder for a dimension that has no values."""
    name = item.attrs.get("NAME")
    return isinstance(name, bytes) and name.startswith(_BARE_DIMENSION)


def identity(item: h5py.HLObject) -> Hashable:
    status = h5py.h5g.get_objinfo(item.id)
    return status.fileno, status.objno


@dataclass(frozen=True)
class DeclaredAxis:
    """The name that a file gives to an axis, and the length that goes with the name."""

    name: str
    length: int | None = None
    #: Whether it is an unlimited dimension of netCDF, on which a variable may be stored shorter.
    unlimited: bool = False


class Scales:
    """A file's dimension scales. ``path_of`` tells where an object is in the store."""

    def __init__(self, path_of: Callable[[h5py.HLObject], str], *, netcdf: bool) -> None:
        self._path_of, self._netcdf = path_of, netcdf
        self._axes: dict[Hashable, DeclaredAxis] = {}

    def declared(self, dataset: h5py.Dataset) -> list[DeclaredAxis | None]:
        """Return what the file says of each axis, if it says anything."""
        attrs = dataset.attrs
        axes: dict[int, DeclaredAxis | None] = {}
        if "DIMENSION_LABELS" in attrs:
            # Not through dims, in which HDF5 crashes on labels of a fixed length.
            with suppress(*H5PY_FAILURES):  # Copying the attribute reports any damage.
                labels = enumerate(decoded(np.ravel(attrs["DIMENSION_LABELS"])).tolist())
                axes = {at: DeclaredAxis(name) for at, name in labels if name and type(name) is str}
        if "DIMENSION_LIST" in attrs:
            for axis, references in enumerate(np.atleast_1d(attrs["DIMENSION_LIST"])):
                for scale in _datasets_at(dataset.file, np.ravel(references)[:1]):
                    with suppress(Unconvertible):
                        axes[axis] = self._axis_of(scale)
        elif "CLASS" in attrs and dataset.shape and dataset.is_scale:
            axes[0] = self._axis_of(dataset)
            for axis, number in list(enumerate(attrs.get(_NUMBERS_OF_AXES, ())))[1:]:
                axes[axis] = self._numbered(dataset.parent, number)
        return [axes.get(axis) for axis in range(len(dataset.shape or ()))]

    def _axis_of(self, scale: h5py.Dataset) -> DeclaredAxis:
        key = identity(scale)
        if key not in self._axes:
            name = posixpath.basename(self._path_of(scale)) or posixpath.basename(scale.name)
            if self._netcdf and scale.maxshape[0] is None:
                self._axes[key] = DeclaredAxis(name, _longest_on(scale), unlimited=True)
            else:
                length = None if is_bare_dimension(scale) else len(scale)
                self._axes[key] = DeclaredAxis(name, length)
        return self._axes[key]

    def _numbered(self, group: h5py.Group, number: int) -> DeclaredAxis | None:
        for scale in _scales_in(group):
            if scale.attrs.get(_NUMBER) == number:
                return self._axis_of(scale)
        return None if group.name == "/" else self._numbered(group.parent, number)


def _longest_on(scale: h5py.Dataset) -> int:
    """Return the length of an unlimited dimension: that of its longest variable, in any group."""
    lengths = [len(scale)]
    for reference, axis in scale.attrs.get("REFERENCE_LIST", ()):
        for variable in _datasets_at(scale.file, [reference]):
            lengths += variable.shape[axis : axis + 1]
    number = scale.attrs.get(_NUMBER)
    for other in _scales_in(scale.parent):
        axes = zip(other.attrs.get(_NUMBERS_OF_AXES, ()), other.shape, strict=False)
        lengths += [length for own, length in axes if own == number]
    return max(lengths)


def _scales_in(group: h5py.Group) -> Iterator[h5py.Dataset]:
    return (item for item in group.values() if isinstance(item, h5py.Dataset) and item.is_scale)


def _datasets_at(file: h5py.File, references: Iterable[object]) -> Iterator[h5py.Dataset]:
    """Copying or deleting a dataset leaves references that lead nowhere, in a sound file."""
    for reference in references:
        with suppress(KeyError, ValueError):
            item = file[reference] if isinstance(reference, h5py.Reference) else None
            if isinstance(item, h5py.Dataset) and item.shape:
                yield item


def full_shape(declared: Sequence[DeclaredAxis | None], shape: Shape) -> Shape:
    """Return a dataset's shape as netCDF shows it."""
    return tuple(
        max(length, axis.length or 0) if axis and axis.unlimited else length
        for axis, length in zip(declared, shape, strict=True)
    )


class GroupDimensions:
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

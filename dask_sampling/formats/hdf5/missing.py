"""Refuses the parts of a virtual dataset whose source is missing, which HDF5 would fill in."""

from __future__ import annotations

import os
from contextlib import suppress

import h5py
import numpy as np

from dask_sampling.errors import MissingFileError
from dask_sampling.formats.hdf5.files import H5PY_FAILURES, open_file, path_of_source
from dask_sampling.plan.request import Request
from dask_sampling.storage.local import LocalReader
from dask_sampling.storage.location import Location

_DEEPEST = 16


def require_sources(dataset: h5py.Dataset, name: str, request: Request, depth: int = 0) -> None:
    """Raise if a request touches a mapping whose source is missing or too short."""
    creation, home = dataset.id.get_create_plist(), os.path.abspath(dataset.file.filename)
    for number in range(creation.get_virtual_count()):
        if not _touches(request, creation.get_virtual_vspace(number)):
            continue
        file, path = creation.get_virtual_filename(number), creation.get_virtual_dsetname(number)
        # A name with "%b" is a pattern that matches whichever sources exist, so none is missing.
        if "%b" in (file + path).replace("%%", ""):
            continue
        file, path = file.replace("%%", "%"), path.replace("%%", "%")
        lacking = MissingFileError(
            f"These rows of {name} are in {path!r} of {file}, which is missing or too short. "
            "Put that file back, or leave its rows out."
        )
        space = creation.get_virtual_srcspace(number)
        if file == ".":
            _require_values(dataset.file.get(path), space, lacking, name, depth)
        elif (found := path_of_source(file, home)) is None:
            raise lacking
        else:
            with open_file(LocalReader(Location.of(found))) as source:
                _require_values(source.get(path), space, lacking, name, depth)


def _require_values(
    source: object, space: h5py.h5s.SpaceID, lacking: Exception, name: str, depth: int
) -> None:
    if not isinstance(source, h5py.Dataset):
        raise lacking
    box = tuple(slice(0, length) for length in source.shape)
    if space.get_select_type() != h5py.h5s.SEL_ALL and not _is_unlimited(space):
        box = tuple(
            slice(low, high + 1) for low, high in zip(*space.get_select_bounds(), strict=True)
        )
        if any(part.stop > length for part, length in zip(box, source.shape, strict=False)):
            raise lacking
    if source.is_virtual and depth < _DEEPEST:
        require_sources(source, name, Request.of_box(box), depth + 1)


def _touches(request: Request, space: h5py.h5s.SpaceID) -> bool:
    """Tell whether any box overlaps a selection, or the bounding box of an irregular one."""
    if space.get_select_type() == h5py.h5s.SEL_NONE:
        return False
    touched = np.True_
    for (first, stride, count, block), start, size in zip(
        _blocks(space), request.starts, request.size, strict=False
    ):
        # The first block that ends after the box begins must begin before the box ends.
        number = np.maximum((start - first - block) // stride + 1, 0)
        touched = touched & (number < count) & (first + number * stride < start + size)
    return bool(touched.any())


def _blocks(space: h5py.h5s.SpaceID) -> list[tuple[int, ...]]:
    """Return the start, stride, count and length of a selection's blocks along each axis."""
    with suppress(*H5PY_FAILURES):
        return [
            tuple(min(number, 2**61) for number in axis)
            for axis in zip(*space.get_regular_hyperslab(), strict=True)
        ]
    return [
        (low, 1, 1, high - low + 1) for low, high in zip(*space.get_select_bounds(), strict=True)
    ]


def _is_unlimited(space: h5py.h5s.SpaceID) -> bool:
    return any(2**61 in axis for axis in _blocks(space))

"""The mappings of an HDF5 virtual dataset, and the boxes that they take from their sources."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import h5py
import numpy as np

from dask_sampling.formats.hdf5.dataset import is_stored_as_numpy
from dask_sampling.plan.request import Box, Shape, box_shape
from dask_sampling.sources.source import ArraySource, Leaf, digest
from dask_sampling.sources.steps import Mapped


class NotPlain(ValueError):
    """The virtual dataset is not plain, so h5py must read it."""


@dataclass(frozen=True)
class SourceMapping:
    """``box`` of the virtual dataset holds ``taken`` of a source, or all of it for ``None``."""

    box: Box
    file: str
    dataset: str
    taken: Box | None


@dataclass(frozen=True)
class VirtualLayout:
    """What the virtual dataset itself declares: its shape, dtype, fill value and mappings."""

    shape: Shape
    dtype: np.dtype
    fill: bytes
    mappings: list[SourceMapping]

    @classmethod
    def of(cls, dataset: h5py.Dataset) -> VirtualLayout:
        dtype, creation = dataset.dtype, dataset.id.get_create_plist()
        undefined = creation.fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED
        if dtype.shape or undefined or not is_stored_as_numpy(dataset):
            raise NotPlain
        mappings = []
        for number in range(creation.get_virtual_count()):
            target = creation.get_virtual_vspace(number)
            if target.get_select_type() == h5py.h5s.SEL_NONE:
                continue
            file, name = (
                creation.get_virtual_filename(number),
                creation.get_virtual_dsetname(number),
            )
            if "%" in file + name:
                raise NotPlain
            source = creation.get_virtual_srcspace(number)
            taken = None if source.get_select_type() == h5py.h5s.SEL_ALL else _box_of(source)
            mappings.append(SourceMapping(_box_of(target), file, name, taken))
        return cls(dataset.shape, dtype, np.array(dataset.fillvalue, dtype).tobytes(), mappings)

    def fingerprint(self) -> str:
        return digest(self)


def _box_of(space: h5py.h5s.SpaceID) -> Box:
    """Return a selection as a box. Raise if it is strided, unlimited or a list of points."""
    count = space.get_select_npoints()
    box = tuple(slice(low, high + 1) for low, high in zip(*space.get_select_bounds(), strict=True))
    if count != math.prod(box_shape(box)) or space.get_select_type() == h5py.h5s.SEL_POINTS:
        raise NotPlain
    return box


def part_of(source: Leaf, mapping: SourceMapping, box: Box) -> ArraySource:
    """Return what a box within a mapping holds of the mapping's source."""
    taken = mapping.taken or all_of(source.shape)
    require_within(taken, source.shape)
    if box == mapping.box and box_shape(box) == box_shape(taken) == source.shape:
        return source
    # HDF5 pairs elements in C order, in which axes of length 1 count for nothing.
    axes, own_axes = (
        [axis for axis, length in enumerate(box_shape(each)) if length != 1]
        for each in (mapping.box, taken)
    )
    if [box_shape(mapping.box)[at] for at in axes] != [box_shape(taken)[at] for at in own_axes]:
        raise NotPlain
    index = list(taken)
    for axis, own in zip(axes, own_axes, strict=True):
        shift = taken[own].start - mapping.box[axis].start
        index[own] = slice(box[axis].start + shift, box[axis].stop + shift)
    if axes == own_axes and len(box) == len(taken):
        return Mapped.whole(source).indexed(tuple(index))
    dropped = tuple(part if own in own_axes else part.start for own, part in enumerate(index))
    added = tuple(slice(None) if axis in axes else None for axis in range(len(box)))
    return Mapped.whole(source).indexed(dropped).indexed(added)


def cut_between(box: Box, inner: Sequence[Box]) -> tuple[int, list[int]] | None:
    """Return an axis and the edges at which to cut a box, avoiding inner boxes if possible."""
    through = None
    for axis, span in enumerate(box):
        starts = np.sort([each[axis].start for each in inner])
        stops = np.sort([each[axis].stop for each in inner])
        edges = np.union1d(starts, stops)
        edges = edges[(span.start < edges) & (edges < span.stop)]
        between = edges[starts.searchsorted(edges) == stops.searchsorted(edges, side="right")]
        if len(between):
            return axis, [span.start, *between.tolist(), span.stop]
        if len(edges) and through is None:
            through = axis, [span.start, int(edges[len(edges) // 2]), span.stop]
    return through


def all_of(shape: Shape) -> Box:
    return tuple(slice(0, length) for length in shape)


def require_within(box: Box, shape: Shape) -> None:
    if len(box) != len(shape) or any(at.stop > n for at, n in zip(box, shape, strict=True)):
        raise NotPlain

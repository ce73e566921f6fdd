"""Reads a plain HDF5 virtual dataset as a view of its source datasets.

A virtual dataset is plain if each mapping puts one box of a source into one box of the same shape
and type, without overlap.
"""

from __future__ import annotations

import math
import os
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise

import h5py
import numpy as np

from dask_sampling.errors import SamplingError, StorageError
from dask_sampling.formats.hdf5.dataset import Hdf5Source, is_stored_as_numpy
from dask_sampling.formats.hdf5.files import (
    H5PY_FAILURES,
    OtherFiles,
    files_held_by_others,
    is_open_for_writing,
    open_file,
    refuse_stale_handle,
)
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.request import Box, Request, Shape, box_shape, replaced
from dask_sampling.sources.joined import Joined
from dask_sampling.sources.source import ArraySource, Ask, Leaf, Split, View, digest
from dask_sampling.sources.steps import Mapped
from dask_sampling.sources.stored import Address
from dask_sampling.storage.cache import IndexCache
from dask_sampling.storage.local import LocalReader
from dask_sampling.storage.location import Location

# Views nest once for each cut, and pickling recurses.
_DEEPEST_CUTS = 24
_views: IndexCache[ArraySource] = IndexCache(4)
_fingerprints: IndexCache[str] = IndexCache(16)


class _NotPlain(ValueError):
    """The virtual dataset is not plain, so h5py must read it."""


def as_view(whole: ArraySource, dataset: h5py.Dataset) -> ArraySource:
    """Return a view of a plain virtual dataset's sources, and for any other dataset ``whole``."""
    if not isinstance(whole, Hdf5Source) or (others := whole.other_files) is None:
        return whole
    if others.missing or not dataset.is_virtual or not dataset.size:
        return whole
    if whole.in_process() or not _finds_files_as_hdf5(dataset, whole.address.location.url):
        return whole

    def build() -> ArraySource:
        try:
            return _Builder(whole, others, dataset).view()
        except (SamplingError, *H5PY_FAILURES):
            return whole

    # The key includes the files that the caller has open, because HDF5 describes those from its
    # cache, which may differ from the disk.
    key = whole.token(), others.directory, *others.paths.values(), *others.versions.values()
    return _views.get((*key, files_held_by_others()), build)


def _finds_files_as_hdf5(dataset: h5py.Dataset, path: str) -> bool:
    variable, opened_as = os.environ.get("HDF5_VDS_PREFIX", ""), dataset.file.filename
    # HDF5 expands ${ORIGIN} only in the value that the variable had when the library was loaded.
    prefix = os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix())
    # HDF5 also looks for sources beside a symbolic link, but for a caller's handle we keep only the
    # link's target.
    by_other_link = opened_as != path and os.path.islink(opened_as)
    return "$" not in variable and prefix in ("", variable) and not by_other_link


class VirtualView(View):
    """``pieces`` joins the sources and the gaps. ``whole`` is the dataset as h5py reads it."""

    def __init__(self, whole: Hdf5Source, pieces: ArraySource, leaves: Sequence[Leaf]) -> None:
        self.whole, self.pieces, self.sources = whole, pieces, leaves
        self.shape, self.dtype, self.chunks = whole.shape, whole.dtype, pieces.chunks
        self._block_unit = pieces.block_unit()

    def facts(self) -> object:
        return self.whole.token()

    def split(self, request: Request) -> Split:
        # If the file has changed, its mappings may have too, so h5py reads it.
        source = self.pieces if _is_as_opened(self.whole.address) else self.whole
        return Split(_only, [Ask(source, request)])

    def locations(self) -> list[Location]:
        return self.whole.locations()

    def block_unit(self) -> Shape:
        return self._block_unit


def _only(answer: np.ndarray) -> np.ndarray:
    return answer


def _is_as_opened(address: Address) -> bool:
    (version,) = LocalReader(address.location).versions([""])
    return version == address.version and not is_open_for_writing(address.location.url)


@dataclass(frozen=True)
class _VirtualDataset:
    """The virtual dataset that a leaf serves, and the fingerprint of its mappings."""

    address: Address
    fingerprint: str

    def require_same_mappings(self) -> None:
        address = self.address
        if _is_as_opened(address):
            return
        reader = LocalReader(address.location)
        key = address.location.url, address.dataset, reader.require("")

        def current() -> str:
            with open_file(reader) as file:
                try:
                    found = _VirtualLayout.of(file[address.dataset]).fingerprint()
                except (AttributeError, *H5PY_FAILURES):
                    found = ""
            reader.confirm([""])
            return found

        refuse_stale_handle(address.location.url)
        is_written = is_open_for_writing(address.location.url)
        if (current() if is_written else _fingerprints.get(key, current)) != self.fingerprint:
            raise StorageError(f"{address} has changed since it was opened. Open it again.")


@dataclass(frozen=True, eq=False)
class _MappedDataset(Hdf5Source):
    """A source dataset. Its shape and type decided how it is mapped, so it must not change."""

    origin: _VirtualDataset

    def read(self, request: Request) -> np.ndarray:
        own = OtherFiles({self.address.location.url: self.address.version})
        with own.unchanged(str(self.origin.address)):
            values = super().read(request)
        self.origin.require_same_mappings()
        return values

    def look_up(self) -> Leaf:
        return self

    def revision(self) -> str | None:
        return None

    def locations(self) -> list[Location]:
        return [self.origin.address.location, self.address.location]


@dataclass(frozen=True, eq=False)
class _Gap(Leaf):
    """A region with no mapping. It is a leaf, so that reading it checks the file's version."""

    grid: Grid
    dtype: np.dtype
    fill: np.ndarray
    origin: _VirtualDataset
    reason = None

    def read(self, request: Request) -> np.ndarray:
        self.origin.require_same_mappings()
        return np.full(request.shape, self.fill, self.dtype)

    def token(self) -> str:
        return digest(self.origin.fingerprint, self.shape)

    def locations(self) -> list[Location]:
        return [self.origin.address.location]


@dataclass(frozen=True)
class _Mapping:
    """``box`` of the virtual dataset holds ``taken`` of a source, or all of it for ``None``."""

    box: Box
    file: str
    dataset: str
    taken: Box | None


@dataclass(frozen=True)
class _VirtualLayout:
    """What the virtual dataset itself declares: its shape, dtype, fill value and mappings."""

    shape: Shape
    dtype: np.dtype
    fill: bytes
    mappings: list[_Mapping]

    @classmethod
    def of(cls, dataset: h5py.Dataset) -> _VirtualLayout:
        dtype, creation = dataset.dtype, dataset.id.get_create_plist()
        undefined = creation.fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED
        if dtype.shape or undefined or not is_stored_as_numpy(dataset):
            raise _NotPlain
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
                raise _NotPlain
            source = creation.get_virtual_srcspace(number)
            taken = None if source.get_select_type() == h5py.h5s.SEL_ALL else _box_of(source)
            mappings.append(_Mapping(_box_of(target), file, name, taken))
        return cls(dataset.shape, dtype, np.array(dataset.fillvalue, dtype).tobytes(), mappings)

    def fingerprint(self) -> str:
        return digest(self)


def _box_of(space: h5py.h5s.SpaceID) -> Box:
    """Return a selection as a box. Raise if it is strided, unlimited or a list of points."""
    count = space.get_select_npoints()
    box = tuple(slice(low, high + 1) for low, high in zip(*space.get_select_bounds(), strict=True))
    if count != math.prod(box_shape(box)) or space.get_select_type() == h5py.h5s.SEL_POINTS:
        raise _NotPlain
    return box


class _Builder:
    """Opens the sources, and cuts the dataset until each box is one mapping's or a gap."""

    def __init__(self, whole: Hdf5Source, others: OtherFiles, dataset: h5py.Dataset) -> None:
        self.whole, self.others, self.dataset = whole, others, dataset
        self.layout = _VirtualLayout.of(dataset)
        self.origin = _VirtualDataset(whole.address, self.layout.fingerprint())
        self.sources: dict[tuple[str, str], _MappedDataset] = {}
        self.gaps: dict[Shape, _Gap] = {}
        self.fill: np.ndarray | None = None

    def view(self) -> VirtualView:
        mappings, names = self.layout.mappings, defaultdict[str, dict[str, None]](dict)
        for mapping in mappings:
            _require_within(mapping.box, self.whole.shape)
            names[mapping.file][mapping.dataset] = None
        for file, datasets in names.items():
            self._open(file, list(datasets))
        pieces = self._source_of(_all_of(self.whole.shape), mappings, _DEEPEST_CUTS)
        return VirtualView(self.whole, pieces, [*self.sources.values(), *self.gaps.values()])

    def _open(self, name: str, datasets: Sequence[str]) -> None:
        location, version = self.whole.address.location, self.whole.address.version
        if name != ".":
            location = Location(self.others.paths[name])
            version = self.others.versions[location.url]
        reader, kind = LocalReader(location), self.dataset.id.get_type()
        reader.pin("", version)
        with open_file(reader) as file:
            for path in datasets:
                found = file[path]
                # Through an external link, a dataset lives in a file that nothing watches.
                is_here = isinstance(found, h5py.Dataset) and found.id.fileno == file.id.fileno
                if not is_here or file.mode != "r" or not found.id.get_type().equal(kind):
                    raise _NotPlain
                leaf = Hdf5Source.of(reader, found, file)
                if leaf.other_files is not None or not leaf.shape:
                    raise _NotPlain
                known = {each.name: getattr(leaf, each.name) for each in fields(leaf)}
                self.sources[name, path] = _MappedDataset(**known, origin=self.origin)
        reader.confirm([""])

    def _source_of(self, box: Box, mappings: Sequence[_Mapping], cuts_left: int) -> ArraySource:
        """Return the source of a box, given the mappings that reach into it."""
        if not mappings:
            return self._gap(box)
        if len(mappings) == 1 and mappings[0].box == box:
            return self._piece(mappings[0], box)
        cut = _cut(box, [mapping.box for mapping in mappings])
        if cut is None and len(mappings) == 1:
            return self._piece(mappings[0], box)
        if cut is None or not cuts_left:
            # Mappings that no cut can separate must overlap.
            raise _NotPlain
        axis, edges = cut
        shares: list[list[_Mapping]] = [[] for _ in edges[1:]]
        for mapping in mappings:
            span = mapping.box[axis]
            first, beyond = bisect_right(edges, span.start) - 1, bisect_left(edges, span.stop)
            for share in shares[max(first, 0) : beyond]:
                share.append(mapping)
        parts = [
            self._source_of(replaced(box, axis, slice(*ends)), share, cuts_left - 1)
            for ends, share in zip(pairwise(edges), shares, strict=True)
        ]
        return Joined(parts, axis)

    def _piece(self, mapping: _Mapping, box: Box) -> ArraySource:
        """Return the source of a box within a mapping."""
        source = self.sources[mapping.file, mapping.dataset]
        taken = mapping.taken or _all_of(source.shape)
        _require_within(taken, source.shape)
        if box == mapping.box and box_shape(box) == box_shape(taken) == source.shape:
            return source
        # HDF5 pairs elements in C order, in which axes of length 1 count for nothing.
        axes, own_axes = (
            [axis for axis, length in enumerate(box_shape(each)) if length != 1]
            for each in (mapping.box, taken)
        )
        if [box_shape(mapping.box)[at] for at in axes] != [box_shape(taken)[at] for at in own_axes]:
            raise _NotPlain
        index = list(taken)
        for axis, own in zip(axes, own_axes, strict=True):
            shift = taken[own].start - mapping.box[axis].start
            index[own] = slice(box[axis].start + shift, box[axis].stop + shift)
        if axes == own_axes and len(box) == len(taken):
            return Mapped.whole(source).indexed(tuple(index))
        dropped = tuple(part if own in own_axes else part.start for own, part in enumerate(index))
        added = tuple(slice(None) if axis in axes else None for axis in range(len(box)))
        return Mapped.whole(source).indexed(dropped).indexed(added)

    def _gap(self, box: Box) -> _Gap:
        shape = box_shape(box)
        if self.fill is None:
            # Read one element with h5py, because the fill time and the type affect the fill value.
            corner = tuple(slice(part.start, part.start + 1) for part in box)
            self.fill = self.dataset[corner].reshape(())
        if shape not in self.gaps:
            self.gaps[shape] = _Gap(Grid.unchunked(shape), self.whole.dtype, self.fill, self.origin)
        return self.gaps[shape]


def _cut(box: Box, inner: Sequence[Box]) -> tuple[int, list[int]] | None:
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


def _all_of(shape: Shape) -> Box:
    return tuple(slice(0, length) for length in shape)


def _require_within(box: Box, shape: Shape) -> None:
    if len(box) != len(shape) or any(at.stop > n for at, n in zip(box, shape, strict=True)):
        raise _NotPlain

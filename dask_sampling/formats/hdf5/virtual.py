"""Reads a plain HDF5 virtual dataset as a view of its source datasets.

A virtual dataset is plain if each mapping puts one box of a source into one box of the same shape
and type, without overlap. A source is opened when a request first touches it.
"""

from __future__ import annotations

import os
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise

import h5py
import numpy as np

from dask_sampling.errors import SamplingError, StorageError
from dask_sampling.formats.hdf5.dataset import Hdf5Source
from dask_sampling.formats.hdf5.files import (
    H5PY_FAILURES,
    OtherFiles,
    files_held_by_others,
    is_open_for_writing,
    open_file,
    refuse_stale_handle,
)
from dask_sampling.formats.hdf5.mappings import (
    NotPlain,
    SourceMapping,
    VirtualLayout,
    all_of,
    cut_between,
    part_of,
    require_within,
)
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.request import Box, Request, Shape, box_shape, replaced
from dask_sampling.sources.joined import Joined
from dask_sampling.sources.source import ArraySource, Ask, Leaf, Split, View, digest
from dask_sampling.sources.stored import Address
from dask_sampling.storage.cache import IndexCache
from dask_sampling.storage.local import LocalReader
from dask_sampling.storage.location import Location

# Views nest once for each cut, and pickling recurses.
_DEEPEST_CUTS = 24
_views: IndexCache[ArraySource] = IndexCache(4)
_fingerprints: IndexCache[str] = IndexCache(16)


# After any of these h5py reads, and raises an error only for the rows that it concerns.
_LEFT_TO_H5PY = (SamplingError, *H5PY_FAILURES)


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
        except _LEFT_TO_H5PY:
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
    """``joined`` joins the pieces and the gaps. ``whole`` is the dataset as h5py reads it.

    ``whole`` knows the versions of all the files without opening any, so it is the view's source.
    """

    def __init__(
        self, whole: Hdf5Source, joined: ArraySource, opener: _Opener, first: ArraySource
    ) -> None:
        self.whole, self.joined, self.sources = whole, joined, [whole]
        self.shape, self.dtype, self.chunks = whole.shape, whole.dtype, joined.chunks
        self._opener = opener
        self._block_unit, self._decoded_unit = joined.block_unit(), first.decoded_unit()

    def facts(self) -> object:
        return None

    def split(self, request: Request) -> Split:
        # If the file has changed, its mappings may have too, so h5py reads it.
        if _is_as_opened(self.whole.address):
            split = _one_step(self.joined, request)
            with suppress(*_LEFT_TO_H5PY):
                self._opener.open(_pieces_asked(split))
                asks = [Ask(_opened(ask.source), ask.request) for ask in split.asks]
                return Split(split.combine, asks)
        return Split(_only, [Ask(self.whole, request)])

    def leaves(self) -> Iterator[Leaf]:
        return self.joined.leaves()

    def block_unit(self) -> Shape:
        return self._block_unit

    def decoded_unit(self) -> Shape | None:
        return self._decoded_unit


def _one_step(source: ArraySource, request: Request) -> Split:
    if isinstance(source, Joined):
        return source.split(request)
    return Split(_only, [Ask(source, request)])


def _pieces_asked(split: Split) -> Iterator[_Piece]:
    for ask in split.asks:
        if isinstance(ask.source, _Piece):
            yield ask.source
        elif isinstance(ask.source, Joined):
            yield from _pieces_asked(ask.source.split(ask.request))


def _opened(source: ArraySource) -> ArraySource:
    """Return a piece's own source, which saves a step for each file of a sample."""
    return (source.opened or source) if isinstance(source, _Piece) else source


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
                    found = VirtualLayout.of(file[address.dataset]).fingerprint()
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


@dataclass(frozen=True, eq=False)
class _Unopened(Leaf):
    """Describes a piece that no request has touched, for `explain`. It is never read."""

    grid: Grid
    dtype: np.dtype
    files: list[Location]
    reason = None

    def read(self, request: Request) -> np.ndarray:
        raise NotImplementedError("a piece is opened before it is read")

    def token(self) -> str:
        return digest(self.files, self.shape)

    def locations(self) -> list[Location]:
        return self.files


class _Piece(View):
    """A box within a mapping. Until it is opened, it is taken to be stored as ``like`` is."""

    sources = ()

    def __init__(
        self, mapping: SourceMapping, box: Box, like: ArraySource, opener: _Opener
    ) -> None:
        self.mapping, self.box, self._like, self._opener = mapping, box, like, opener
        self.shape, self.dtype = box_shape(box), like.dtype
        self.chunks = tuple(map(min, like.chunks, self.shape))
        self.opened: ArraySource | None = None

    def facts(self) -> object:
        return self.mapping, self.box

    def split(self, request: Request) -> Split:
        assert self.opened is not None
        return Split(_only, [Ask(self.opened, request)])

    def leaves(self) -> Iterator[Leaf]:
        if self.opened is not None:
            return self.opened.leaves()
        grid = Grid(self.shape, self.chunks, uncompressed=self._like.decoded_unit() is None)
        files = [self._opener.origin.address.location, self._opener.locate(self.mapping.file)]
        return _Unopened(grid, self.dtype, files).leaves()

    def block_unit(self) -> Shape:
        return tuple(map(min, self._like.block_unit(), self.shape))


class _Opener:
    """Opens source datasets, at the versions that they had when the virtual one was opened."""

    def __init__(self, origin: _VirtualDataset, layout: VirtualLayout, others: OtherFiles) -> None:
        self.origin, self._dtype, self._others = origin, layout.dtype, others
        # Every key is there from the start, as one thread may pickle this while another opens.
        self._sources: dict[tuple[str, str], _MappedDataset | None] = {
            (each.file, each.dataset): None for each in layout.mappings
        }

    def locate(self, name: str) -> Location:
        return self.origin.address.location if name == "." else Location(self._others.paths[name])

    def open(self, pieces: Iterable[_Piece]) -> None:
        """Open the sources of some pieces, each file once. Raise if one is not plain."""
        by_file = defaultdict[str, list[_Piece]](list)
        for piece in pieces:
            if piece.opened is None:
                by_file[piece.mapping.file].append(piece)
        for name, own in by_file.items():
            self._open_file(name, {piece.mapping.dataset for piece in own})
            for piece in own:
                piece.opened = self.source_of(piece.mapping, piece.box)

    def source_of(self, mapping: SourceMapping, box: Box) -> ArraySource:
        """Return the source of a box within a mapping."""
        self._open_file(mapping.file, [mapping.dataset])
        source = self._sources[mapping.file, mapping.dataset]
        assert source is not None
        return part_of(source, mapping, box)

    def _open_file(self, name: str, datasets: Iterable[str]) -> None:
        paths = [path for path in datasets if self._sources[name, path] is None]
        if not paths:
            return
        reader = LocalReader(self.locate(name))
        versions = self._others.versions
        reader.pin(
            "", self.origin.address.version if name == "." else versions[reader.location.url]
        )
        with open_file(reader) as file:
            found = {(name, path): self._described(reader, file, path) for path in paths}
        reader.confirm([""])
        self._sources.update(found)

    def _described(self, reader: LocalReader, file: h5py.File, path: str) -> _MappedDataset:
        found, kind = file[path], h5py.h5t.py_create(self._dtype, logical=True)
        # Through an external link, a dataset lives in a file that nothing watches.
        is_here = isinstance(found, h5py.Dataset) and found.id.fileno == file.id.fileno
        if not is_here or file.mode != "r" or not found.id.get_type().equal(kind):
            raise NotPlain
        leaf = Hdf5Source.of(reader, found, file)
        if leaf.other_files is not None or not leaf.shape:
            raise NotPlain
        known = {each.name: getattr(leaf, each.name) for each in fields(leaf)}
        return _MappedDataset(**known, origin=self.origin)


class _Builder:
    """Cuts the dataset until each box is one mapping's or a gap."""

    def __init__(self, whole: Hdf5Source, others: OtherFiles, dataset: h5py.Dataset) -> None:
        self.whole, self.dataset = whole, dataset
        self.layout = VirtualLayout.of(dataset)
        self.origin = _VirtualDataset(whole.address, self.layout.fingerprint())
        self.opener = _Opener(self.origin, self.layout, others)
        self.gaps: dict[Shape, _Gap] = {}
        self.fill: np.ndarray | None = None

    def view(self) -> VirtualView:
        for mapping in self.layout.mappings:
            require_within(mapping.box, self.whole.shape)
        joined = self._source_of(all_of(self.whole.shape), self.layout.mappings, _DEEPEST_CUTS)
        return VirtualView(self.whole, joined, self.opener, self._first)

    @cached_property
    def _first(self) -> ArraySource:
        """The source of the first mapping, whose chunks stand for those of all."""
        for mapping in self.layout.mappings:
            return self.opener.source_of(mapping, mapping.box)
        return self._gap(all_of(self.whole.shape))

    def _source_of(
        self, box: Box, mappings: Sequence[SourceMapping], cuts_left: int
    ) -> ArraySource:
        """Return the source of a box, given the mappings that reach into it."""
        if not mappings:
            return self._gap(box)
        if len(mappings) == 1 and mappings[0].box == box:
            return _Piece(mappings[0], box, self._first, self.opener)
        cut = cut_between(box, [mapping.box for mapping in mappings])
        if cut is None and len(mappings) == 1:
            return _Piece(mappings[0], box, self._first, self.opener)
        if cut is None or not cuts_left:
            # Mappings that no cut can separate must overlap.
            raise NotPlain
        axis, edges = cut
        shares: list[list[SourceMapping]] = [[] for _ in edges[1:]]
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

    def _gap(self, box: Box) -> _Gap:
        shape = box_shape(box)
        if self.fill is None:
            # Read one element with h5py, because the fill time and the type affect the fill value.
            corner = tuple(slice(part.start, part.start + 1) for part in box)
            self.fill = self.dataset[corner].reshape(())
        if shape not in self.gaps:
            self.gaps[shape] = _Gap(Grid.unchunked(shape), self.whole.dtype, self.fill, self.origin)
        return self.gaps[shape]

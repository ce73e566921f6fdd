"""A compressed sparse matrix, stored as a group of ``data``, ``indices`` and ``indptr``.

The code speaks of lines: the rows of a CSR matrix, and the columns of a CSC one.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.errors import FormatError, StorageError, import_extra
from dask_sampling.formats.hierarchy import Node, sparse_format
from dask_sampling.formats.registry import open_tree
from dask_sampling.formats.source import ArraySource, Block, join_rows
from dask_sampling.formats.spans import Spans
from dask_sampling.formats.stored import StoredSource
from dask_sampling.plan.request import Box, Ints, Points, Shape, box_shape
from dask_sampling.plan.tasks import ReadCost
from dask_sampling.storage.extents import batches
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import FileChanged

_ATTEMPTS = 3
# How many stored values, and how many lines, are held at once when most are then dropped.
_SCAN_VALUES, _SCAN_LINES = 1 << 21, 1 << 18


def _scipy() -> Any:
    return import_extra("scipy.sparse", extra="sparse", purpose="Reading a sparse matrix")


@dataclass(frozen=True)
class SparseSource(ArraySource):
    """Lines run along ``axis``. A storage chunk is the lines that, on average, fill one of data."""

    name: str
    axis: int
    shape: Shape
    dtype: np.dtype
    chunks: Shape
    reason: str | None
    data: ArraySource
    indices: ArraySource
    indptr: ArraySource

    @classmethod
    def of(cls, group: Node) -> SparseSource:
        _scipy()
        axis, shape = ("csr", "csc").index(sparse_format(group) or ""), _shape_of(group)
        data, indices, indptr = (_member(group, name) for name in ("data", "indices", "indptr"))
        if indptr.shape != (shape[axis] + 1,) or data.shape != indices.shape:
            raise FormatError(
                f"{group} is a corrupt sparse matrix: shape {shape} does not fit its {data.shape} "
                f"data, {indices.shape} indices and {indptr.shape} indptr. Write it again."
            )
        lines = max(data.chunks[0], indices.chunks[0]) * shape[axis] // max(data.shape[0], 1)
        chunks = [max(length, 1) for length in shape]
        chunks[axis] = max(1, min(lines, shape[axis]))
        # SciPy has neither half floats nor a foreign byte order.
        dtype = data.dtype.newbyteorder("=")
        dtype = np.dtype(np.float32) if dtype == np.float16 else dtype
        reason = data.reason or indices.reason or indptr.reason
        return cls(str(group), axis, shape, dtype, tuple(chunks), reason, data, indices, indptr)

    @property
    def members(self) -> tuple[ArraySource, ...]:
        return self.data, self.indices, self.indptr

    def read_points(self, points: Points) -> Block:
        if not len(points):
            return self.empty((0, *points.others(self.shape)))
        return self._from_one_version(lambda source: source._points(points))

    def read_box(self, box: Box) -> Block:
        if 0 in box_shape(box):
            return self.empty(box_shape(box))
        along, across = box[self.axis], box[1 - self.axis]
        values = self._from_one_version(lambda source: source._scan(along, across))
        return values.T if self.axis else values

    def token(self) -> str:
        facts = (self.axis, self.shape, [member.token() for member in self.members])
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    def revision(self) -> str | None:
        revisions = [member.revision() for member in self.members]
        return None if None in revisions else repr(revisions)

    def in_process(self) -> bool:
        return any(member.in_process() for member in self.members)

    def input_files(self, points: Points) -> tuple[str, ...]:
        return self.data.input_files(Points.along(0, []))

    def locations(self) -> list[Location]:
        return [location for each in self.members for location in each.locations()]

    def layout_hint(self) -> str:
        return (
            "store it in small chunks and in the right format: a sample of rows reads all of a "
            "CSC matrix (convert with .tocsr()), and one of columns all of a CSR matrix (.tocsc())"
        )

    def empty(self, shape: Shape) -> Block:
        if len(shape) != 2:
            return np.empty(shape, self.dtype)
        return (_scipy().csc_matrix if self.axis else _scipy().csr_matrix)(shape, dtype=self.dtype)

    def block_unit(self) -> Shape:
        # Lines and the chunks of data never line up, so there is nothing to align with.
        return (self.chunks[0], 1) if self.axis else (1, self.chunks[1])

    def nbytes(self, shape: Shape) -> int:
        stored = self.data.shape[0] * (self.dtype.itemsize + self.indices.dtype.itemsize)
        share = math.prod(shape) / max(1, math.prod(self.shape))
        return max(self.dtype.itemsize, math.ceil((stored + 4 * self.shape[self.axis]) * share))

    def cost(self, points: Points) -> ReadCost:
        costs = [member.cost(Points.along(0, [0])) for member in self.members]
        per_group = sum(cost.per_group for cost in costs[:2]) * self.chunks_per_group(points.axes)
        per_point = sum(cost.per_point for cost in costs) + self.copy_seconds(points)
        divisible = self.axis in points.axes and all(cost.divisible for cost in costs)
        return ReadCost(per_group, per_point, divisible)

    def _points(self, points: Points) -> Block:
        if points.axes == (self.axis,):
            return self._lines(*self._bounds(points.coords[0]))
        if len(points.axes) == 1:
            return self._scan(slice(0, self.shape[self.axis]), points.coords[0]).T.tocsr()
        lines, line_of = np.unique(points.coords[self.axis], return_inverse=True)
        out = np.empty(len(points), self.dtype)
        for batch, matrix in self._batches(lines):
            own = np.flatnonzero((line_of >= batch.start) & (line_of < batch.stop))
            picked = matrix[line_of[own] - batch.start, points.coords[1 - self.axis][own]]
            out[own] = np.asarray(picked).ravel()
        return out

    def _scan(self, along: slice, across: slice | Ints) -> Block:
        """Read a range of lines in bounded pieces, and keep only some positions of each."""
        whole = isinstance(across, slice) and across == slice(0, self.shape[1 - self.axis])
        if whole:
            return self._lines(*self._bounds(np.arange(along.start, along.stop)))
        pieces = [
            matrix[:, across]
            for start in range(along.start, along.stop, _SCAN_LINES)
            for _, matrix in self._batches(np.arange(start, min(start + _SCAN_LINES, along.stop)))
        ]
        if not pieces:
            assert not isinstance(across, slice)
            return _scipy().csr_matrix((0, len(across)), dtype=self.dtype)
        return join_rows(pieces)

    def _batches(self, lines: Ints) -> Iterator[tuple[slice, Block]]:
        starts, stops = self._bounds(lines)
        # A piece is no smaller than a chunk, which each piece would decode again.
        for batch in batches(stops - starts, max(_SCAN_VALUES, self.data.block_unit()[0])):
            yield batch, self._lines(starts[batch], stops[batch])

    def _bounds(self, lines: Ints) -> tuple[Ints, Ints]:
        """Return where ascending lines start and stop among the stored values."""
        places = np.column_stack([lines, lines + 1]).ravel()
        is_new = np.diff(places, prepend=-1) > 0
        wanted = places[is_new]
        # An int32 indptr would overflow as byte offsets.
        found = self.indptr.read_spans(Spans.joined(wanted, wanted + 1)).astype(np.int64)
        if found[0] < 0 or found[-1] > self.data.shape[0] or (found[1:] < found[:-1]).any():
            raise self._corrupt("its indptr does not ascend within the length of its data")
        starts, stops = found[np.cumsum(is_new) - 1].reshape(-1, 2).T
        return starts, stops

    def _lines(self, starts: Ints, stops: Ints) -> Block:
        spans, width = Spans.joined(starts, stops), self.shape[1 - self.axis]
        indices = self.indices.read_spans(spans)
        # SciPy does not check this, and would later write outside its arrays.
        if len(indices) and not 0 <= indices.min() <= indices.max() < width:
            raise self._corrupt(f"it has an index outside its shape {self.shape}")
        data = self.data.read_spans(spans).astype(self.dtype, copy=False)
        indptr = np.concatenate([[0], np.cumsum(stops - starts)])
        return _scipy().csr_matrix((data, indices, indptr), shape=(len(starts), width))

    def _corrupt(self, cause: str) -> StorageError:
        return StorageError(f"{self.name} is a corrupt sparse matrix: {cause}. Write it again.")

    def _from_one_version(self, job: Callable[[SparseSource], Block]) -> Block:
        """Run a read. If the file has changed, look all three members up again and start over."""
        source = self
        for _ in range(_ATTEMPTS - 1):
            try:
                return job(source)
            except FileChanged as change:
                source = self._look_up(change)
        return job(source)

    def _look_up(self, change: FileChanged) -> SparseSource:
        homes = [
            (member.address.location, member.address.dataset.rpartition("/")[0])
            for member in self.members
            if isinstance(member, StoredSource)
        ]
        if homes != homes[:1] * 3:
            raise change
        location, path = homes[0]
        with open_tree(location) as root:
            group = root.child(path) if path else root
            current = self.of(group) if group is not None and sparse_format(group) else None
        facts = (self.axis, self.shape, self.dtype)
        if current is None or (current.axis, current.shape, current.dtype) != facts:
            raise StorageError(
                f"{self.name} has changed its format, shape or dtype since it was opened. "
                "Open it again."
            )
        return current


def _shape_of(group: Node) -> Shape:
    declared = group.attrs.get("shape", group.attrs.get("h5sparse_shape"))
    shape = np.asarray(declared)
    if shape.shape != (2,) or shape.dtype.kind not in "iu" or (shape < 0).any():
        raise FormatError(
            f"{group} is a corrupt sparse matrix: its shape attribute is {declared!r}, not two "
            "lengths. Write it again."
        )
    return tuple(shape.tolist())


def _member(group: Node, name: str) -> ArraySource:
    node = group.child(name)
    source = node.source() if node is not None and node.is_array else None
    kinds, what = ("biufc", "numbers") if name == "data" else ("iu", "integers")
    if source is None or len(source.shape) != 1 or source.dtype.kind not in kinds:
        raise FormatError(
            f"{group} is a corrupt sparse matrix: it has no 1-D array of {what} called {name!r}. "
            "Write it again."
        )
    return source.as_opened()

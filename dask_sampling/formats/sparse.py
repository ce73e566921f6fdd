"""A compressed sparse matrix, stored as a group of ``data``, ``indices`` and ``indptr``.

The code speaks of lines: the rows of a CSR matrix, and the columns of a CSC one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dask_sampling.errors import FormatError, StorageError
from dask_sampling.formats.anndata import (
    SPARSE_MEMBERS,
    is_other_element,
    sparse_format,
    sparse_shape,
)
from dask_sampling.formats.node import Node
from dask_sampling.formats.registry import open_tree
from dask_sampling.plan.answers import Block, join
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.request import Ints, Request, Shape, concatenated_ranges
from dask_sampling.plan.tasks import ReadCost
from dask_sampling.sources.source import Leaf, array_name, digest, scipy_sparse
from dask_sampling.sources.stored import StoredSource, require_same_kind
from dask_sampling.storage.extents import batches
from dask_sampling.storage.location import Location

# The most stored values, and the most lines, that a scan holds in memory at once.
_SCAN_VALUES, _SCAN_LINES = 1 << 21, 1 << 18
_WIDEST_WINDOW = 4096


@dataclass(frozen=True, eq=False)
class SparseSource(Leaf):
    """A CSR or CSC matrix. Its chunk is as many lines as fill a chunk of ``data`` on average."""

    name: str
    grid: Grid
    dtype: np.dtype
    reason: str | None
    data: Leaf
    indices: Leaf
    indptr: Leaf
    sparse: str = "csr"
    advice = (
        "store it in small chunks and in the right format: a sample of rows reads all of a "
        "CSC matrix (convert with .tocsr()), and one of columns all of a CSR matrix (.tocsc())"
    )

    @classmethod
    def of(cls, group: Node) -> SparseSource:
        scipy_sparse()
        kind = sparse_format(group)
        data, indices, indptr = (_member(group, name) for name in SPARSE_MEMBERS)
        shape = sparse_shape(group) if kind else _shape_by_lines(group, indices, indptr)
        axis = int(kind == "csc")
        if indptr.shape != (shape[axis] + 1,) or data.shape != indices.shape:
            raise FormatError(
                f"{group} is a corrupt sparse matrix: shape {shape} does not fit its {data.shape} "
                f"data, {indices.shape} indices and {indptr.shape} indptr. Write it again."
            )
        lines = max(data.chunks[0], indices.chunks[0]) * shape[axis] // max(data.shape[0], 1)
        chunks = [max(length, 1) for length in shape]
        chunks[axis] = max(1, min(lines, shape[axis]))
        # SciPy supports neither float16 nor a non-native byte order.
        dtype = data.dtype.newbyteorder("=")
        dtype = np.dtype(np.float32) if dtype == np.float16 else dtype
        reason = data.reason or indices.reason or indptr.reason
        grid = Grid(shape, tuple(chunks), blocks=(1, 1))
        source = cls(str(group), grid, dtype, reason, data, indices, indptr, kind or "csr")
        source._require_whole_indptr()
        return source

    @property
    def axis(self) -> int:
        """The axis that counts the lines."""
        return int(self.sparse == "csc")

    @property
    def members(self) -> tuple[Leaf, ...]:
        return self.data, self.indices, self.indptr

    def read(self, request: Request) -> Block:
        along, across = request.starts[self.axis], request.starts[1 - self.axis]
        length, width = request.size[self.axis], request.size[1 - self.axis]
        if len(request.axes) == 2:
            return self._points(along, across).reshape(request.shape)
        if request.axes == (self.axis,):
            if width == self.shape[1 - self.axis]:
                return self._lines(*self._bounds(along))
            return join([lines[:, across : across + width] for _, lines in self._batches(along)])
        wanted = across if request.axes else slice(across, across + width)
        scanned = join(list(self._scan(range(along, along + length), wanted)))
        if request.axes:
            return scanned.T.tocsr()
        return (scanned.T if self.axis else scanned).toarray()[None]

    def look_up(self) -> Leaf:
        homes = [
            (member.address.location, member.address.dataset.rpartition("/")[0])
            for member in self.members
            if isinstance(member, StoredSource)
        ]
        if len(homes) < 3 or homes != homes[:1] * 3:
            return self  # Its members are links, and their group is not known.
        location, path = homes[0]
        with open_tree(location) as root:
            group = root.child(path) if path else root
            current = group and is_matrix(group) and self.of(group)
        return require_same_kind(array_name(location, path), self, current)

    @property
    def is_pinned(self) -> bool:
        return any(member.is_pinned for member in self.members)

    def pinned(self) -> Leaf:
        data, indices, indptr = (member.pinned() for member in self.members)
        if (data, indices, indptr) == self.members:
            return self
        return replace(self, data=data, indices=indices, indptr=indptr)

    def has_changed(self) -> bool:
        return any(member.has_changed() for member in self.members)

    def token(self) -> str:
        return digest(self.sparse, self.shape, [member.token() for member in self.members])

    def revision(self) -> str | None:
        revisions = [member.revision() for member in self.members]
        return None if None in revisions else repr(revisions)

    def in_process(self) -> bool:
        return any(member.in_process() for member in self.members)

    def locations(self) -> list[Location]:
        return [location for each in self.members for location in each.locations()]

    def block_unit(self) -> Shape:
        # Lines and the chunks of data never line up, so there is nothing to align with.
        return (self.chunks[0], 1) if self.axis else (1, self.chunks[1])

    def decoded_unit(self) -> Shape | None:
        return (
            None if self.data.grid.uncompressed and self.indices.grid.uncompressed else self.chunks
        )

    def nbytes(self, shape: Shape) -> int:
        stored = self.data.shape[0] * (self.dtype.itemsize + self.indices.dtype.itemsize)
        share = math.prod(shape) / max(1, math.prod(self.shape))
        return max(self.dtype.itemsize, math.ceil((stored + 4 * self.shape[self.axis]) * share))

    def cost(self, request: Request) -> ReadCost:
        one_value = Request((np.zeros(1, np.int64),), (1,))
        costs = [member.cost(one_value) for member in self.members]
        per_group = sum(cost.per_group for cost in costs[:2]) * self.grid.chunks_per_group(request)
        per_box = sum(cost.per_box for cost in costs) + super().cost(request).per_box
        divisible = self.axis in request.axes and all(cost.divisible for cost in costs)
        return ReadCost(per_group, per_box, divisible)

    def _require_whole_indptr(self) -> None:
        """Refuse an ``indptr`` that overflowed, so that its last entry is too low."""
        count = self.shape[self.axis]
        if self.indptr.read_box((slice(count, count + 1),))[0] != self.data.shape[0]:
            # A valid matrix may have unused values at the end, so check all of indptr.
            for low in range(0, count, _SCAN_LINES):
                self._bounds(np.arange(low, min(low + _SCAN_LINES, count)))

    def _scan(self, lines: range, wanted: slice | Ints) -> Iterator[Block]:
        """Read a range of lines in bounded pieces, and keep only some positions of each."""
        for low in lines[::_SCAN_LINES]:
            for _, matrix in self._batches(np.arange(low, min(low + _SCAN_LINES, lines.stop))):
                yield matrix[:, wanted]

    def _points(self, along: Ints, across: Ints) -> np.ndarray:
        lines, line_of = np.unique(along, return_inverse=True)
        out = np.empty(len(along), self.dtype)
        for batch, matrix in self._batches(lines):
            own = np.flatnonzero((line_of >= batch.start) & (line_of < batch.stop))
            out[own] = np.asarray(matrix[line_of[own] - batch.start, across[own]]).ravel()
        return out

    def _batches(self, lines: Ints) -> Iterator[tuple[slice, Block]]:
        starts, stops = self._bounds(lines)
        # A batch is at least one chunk long, or several batches would decode the same chunk.
        for batch in batches(stops - starts, max(_SCAN_VALUES, self.data.block_unit()[0])):
            yield batch, self._lines(starts[batch], stops[batch])

    def _bounds(self, lines: Ints) -> tuple[Ints, Ints]:
        """Return where ascending lines start and stop among the stored values."""
        places = np.column_stack([lines, lines + 1]).ravel()
        is_new = np.diff(places, prepend=-1) > 0
        wanted = places[is_new]
        # An int32 indptr would overflow as byte offsets.
        found = _read_spans(self.indptr, wanted, wanted + 1).astype(np.int64)
        if found[0] < 0 or found[-1] > self.data.shape[0] or (found[1:] < found[:-1]).any():
            raise self._corrupt("its indptr does not ascend within the length of its data")
        starts, stops = found[np.cumsum(is_new) - 1].reshape(-1, 2).T
        return starts, stops

    def _lines(self, starts: Ints, stops: Ints) -> Block:
        indices, width = _read_spans(self.indices, starts, stops), self.shape[1 - self.axis]
        # SciPy does not check this, and would later write outside its arrays.
        if len(indices) and not 0 <= indices.min() <= indices.max() < width:
            raise self._corrupt(f"it has an index outside its shape {self.shape}")
        data = _read_spans(self.data, starts, stops).astype(self.dtype, copy=False)
        indptr = np.concatenate([[0], np.cumsum(stops - starts)])
        return scipy_sparse().csr_matrix((data, indices, indptr), shape=(len(starts), width))

    def _corrupt(self, cause: str) -> StorageError:
        return StorageError(f"{self.name} is a corrupt sparse matrix: {cause}. Write it again.")


def is_matrix(node: Node) -> bool:
    """Tell whether a group is marked as sparse by AnnData, or has all three sparse arrays."""
    if node.is_array or is_other_element(node):
        return False
    members = map(node.child, reversed(SPARSE_MEMBERS))
    return bool(sparse_format(node)) or all(each and each.is_array for each in members)


def _shape_by_lines(group: Node, indices: Leaf, indptr: Leaf) -> Shape:
    """Return the shape as (lines, length of a line), in whichever order it was declared."""
    lines = max(indptr.shape[0] - 1, 0)
    declared = _declared_lengths(group)
    if declared is None:
        count, step = indices.shape[0], max(_SCAN_VALUES, indices.block_unit()[0])
        pieces = (slice(low, min(low + step, count)) for low in range(0, count, step))
        return lines, max((int(indices.read_box((each,)).max()) + 1 for each in pieces), default=0)
    return declared if declared[0] == lines else declared[::-1]


def _declared_lengths(group: Node) -> Shape | None:
    # h5Seurat has dims, Cell Ranger a dataset, and BIOM an attribute of the file.
    declared = group.attrs.get("shape", group.attrs.get("dims"))
    if declared is None and (node := group.child("shape")) and node.is_array:
        declared = node.leaf().read_box((slice(0, 2),)) if node.leaf().shape == (2,) else None
    if declared is None and group.path in ("sample/matrix", "observation/matrix"):
        declared = group.file_attrs.get("shape")
    lengths = np.asarray(declared)
    # R's numbers are floats unless it is told otherwise.
    if lengths.shape != (2,) or lengths.dtype.kind not in "iuf" or not (lengths >= 0).all():
        return None
    return tuple(map(int, lengths))


def _read_spans(member: Leaf, starts: Ints, stops: Ints) -> Block:
    """Return ascending, disjoint spans of a 1-D array end to end, by one request.

    The boxes of a request all have one size, but spans do not. So the spans are covered with
    windows of equal width, and the surplus is dropped afterwards.
    """
    starts, stops = starts[stops > starts], stops[stops > starts]
    if not len(starts):
        return np.empty(0, member.dtype)
    apart = np.flatnonzero(starts[1:] > stops[:-1])
    starts, stops = starts[np.append(0, apart + 1)], stops[np.append(apart, -1)]
    if len(starts) == 1:
        return member.read(Request((int(starts[0]),), (int(stops[0] - starts[0]),)))[0]
    grid = member.grid
    chunk = grid.shape[0] if grid.contiguous else grid.chunks[0]
    counts = (stops - 1) // chunk - starts // chunk + 1
    cells = concatenated_ranges(starts // chunk, counts) * chunk
    starts = np.maximum(cells, np.repeat(starts, counts))
    stops = np.minimum(cells + chunk, np.repeat(stops, counts))
    width = min(-(-int((stops - starts).sum()) // len(starts)), _WIDEST_WINDOW)
    counts = -((starts - stops) // width)
    cells, starts, stops = (np.repeat(each, counts) for each in (cells, starts, stops))
    wanted = starts + concatenated_ranges(np.zeros_like(counts), counts) * width
    # The last window of a span is shifted back to end with it, and no window leaves its chunk.
    first = np.minimum(np.minimum(wanted, np.maximum(stops - width, starts)), cells + chunk - width)
    low, high = wanted - first, np.minimum(wanted + width, stops) - first
    stretches = np.column_stack([low, high - low, width - high]).ravel()
    values = member.read(Request((first,), (width,))).ravel()
    return values[np.repeat(np.tile([False, True, False], len(low)), stretches)]


def _member(group: Node, name: str) -> Leaf:
    node = group.child(name)
    source = node.leaf() if node is not None and node.is_array else None
    kinds, what = ("biufc", "numbers") if name == "data" else ("iu", "integers")
    if not isinstance(source, Leaf) or len(source.shape) != 1 or source.dtype.kind not in kinds:
        raise FormatError(
            f"{group} is a corrupt sparse matrix: it has no 1-D array of {what} called {name!r}. "
            "Write it again."
        )
    return source

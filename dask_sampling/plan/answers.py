"""Combines the answers to requests: by concatenating them, or by stitching pieces of boxes.

An answer is an array of shape ``(boxes, *size)``, with one exception: the rows or columns of a
sparse array come as a CSR matrix with one row for each box.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np

from dask_sampling.errors import ArgumentError
from dask_sampling.plan.packed import Indices
from dask_sampling.plan.request import Ints, Request, Shape

#: Values in memory: a NumPy array or one like it, or a SciPy sparse matrix.
Block = Any

# The assumed size in memory of an item of an object array.
_OBJECT_BYTES = 100
# Pieces below this size are copied in groups. That copies twice, so larger ones go one by one.
_SMALL_PIECE_BYTES = 8 << 10
# Boxes that are repeated are copied this much at a time.
_REPEATED_BYTES = 8 << 20


def item_bytes(dtype: np.dtype) -> int:
    return dtype.itemsize + (_OBJECT_BYTES if dtype.hasobject else 0)


def is_sparse(values: Block) -> bool:
    """Tell whether this is one of SciPy's matrices. Other sparse arrays behave as NumPy's do."""
    return hasattr(values, "tocsr") and hasattr(values, "toarray")


def dense(values: Block, size: Shape) -> Block:
    """Return an answer as an array of ``(boxes, *size)``."""
    return values.toarray().reshape(values.shape[0], *size) if is_sparse(values) else values


def pick(request: Request, block: Block) -> Block:
    """Answer a request from a block in memory.

    For a sparse block, the request must be for rows, columns, points or a single box.
    """
    if not is_sparse(block):
        return request.pick(np.asarray(block) if isinstance(block, np.matrix) else block)
    if len(request.size) != 2:
        raise ArgumentError(
            f"The array is said to have {len(request.size)} axes, but its blocks are sparse "
            "matrices, which have two. Keep both, as with x[:, [2]] in place of x[:, 2]."
        )
    matrix = block.tocsr()
    if len(request.axes) == 2:
        return np.asarray(matrix[request.positions]).reshape(request.shape)
    rows, columns = (
        at if axis in request.axes else slice(at, at + size)
        for axis, (at, size) in enumerate(zip(request.starts, request.size, strict=True))
    )
    picked = matrix[rows][:, columns]
    if not request.axes:
        return picked.toarray()[None]
    return picked if request.axes == (0,) else picked.T.tocsr()


def join(parts: Sequence[Block], axis: int = 0) -> Block:
    """Join blocks along an axis. Unlike ``np.concatenate``, it keeps byte orders and masks."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if is_sparse(first):
        import scipy.sparse

        return (scipy.sparse.hstack if axis else scipy.sparse.vstack)(parts, format="csr")
    if any(isinstance(part, np.ma.MaskedArray) for part in parts):
        masked = np.ma.concatenate(parts, axis).astype(_common_dtype(parts), copy=False)
        if isinstance(first, np.ma.MaskedArray) and first.dtype == masked.dtype:
            masked.fill_value = first.fill_value
        return masked
    if any(type(part) is not np.ndarray for part in parts):
        return np.concatenate(parts, axis)
    shape = list(first.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return np.concatenate(parts, axis, out=np.empty(shape, _common_dtype(parts)))


def _common_dtype(parts: Sequence[Block]) -> np.dtype:
    """Return a dtype that holds every part. Blocks need not have the dtype that dask declares."""
    # Pickling can convert a part to the native byte order, so a non-native order is the original.
    first, *others = sorted({part.dtype for part in parts}, key=lambda dtype: dtype.isnative)
    is_same = all(np.can_cast(other, first, "equiv") for other in others)
    common: np.dtype = first if is_same else np.result_type(first, *others)
    return common


def gather(order: Indices | None, *parts: Block) -> Block:
    """Concatenate answers, and index their boxes by ``order``, which must use every box."""
    if order is None:
        return join(parts)
    places, first = order.array(), parts[0]
    is_plain = all(type(part) is np.ndarray and part.dtype == first.dtype for part in parts)
    if len(parts) == 1 or not is_plain or len(places) != sum(map(len, parts)):
        return join(parts)[places]
    # No box is repeated, so each can go straight to its place.
    out, targets = np.empty((len(places), *first.shape[1:]), first.dtype), inverted(places)
    for part in parts:
        out[targets[: len(part)]], targets = part, targets[len(part) :]
    return out


def inverted(order: Ints) -> Ints:
    """Return the permutation that undoes another."""
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return inverse


@dataclass(frozen=True)
class Span:
    """The useful part of each piece along one axis.

    Piece ``i`` gives ``length[i]`` values, starting at ``skip[i]``. They belong at ``offset[i]`` in
    its box.
    """

    axis: int
    skip: Ints
    offset: Ints
    length: Ints

    def __getitem__(self, which: slice | np.ndarray) -> Span:
        return Span(self.axis, self.skip[which], self.offset[which], self.length[which])

    def slices(self) -> Iterator[tuple[slice, slice]]:
        """Yield the slice of each piece to keep, and the slice of its box where that goes."""
        columns = self.skip.tolist(), self.offset.tolist(), self.length.tolist()
        for skip, offset, length in zip(*columns, strict=True):
            yield slice(skip, skip + length), slice(offset, offset + length)


@dataclass(frozen=True)
class Pieces:
    """Pieces of boxes: piece ``i`` of ``request`` belongs to box ``box[i]``.

    All the pieces in a request have one size, so a short piece is read with some surplus. ``spans``
    say which part of each piece to keep.
    """

    request: Request
    box: Ints
    spans: tuple[Span, ...] = ()

    @classmethod
    def whole(cls, request: Request) -> Pieces:
        return cls(request, np.arange(len(request)))

    def __getitem__(self, which: slice | np.ndarray) -> Pieces:
        return Pieces(self.request[which], self.box[which], tuple(at[which] for at in self.spans))

    def between(self, axis: int, low: Ints | int, high: Ints | int, width: int) -> Pieces:
        """Keep what lies from ``low`` to ``high`` on an axis, in pieces of ``width`` from there."""
        start, size = self.request.starts[axis], self.request.size[axis]
        begin, end = np.maximum(start, low), np.minimum(start + size, high)
        first = np.maximum(np.minimum(begin, high - width), low)
        span = Span(axis, begin - first, begin - start, end - begin)
        return Pieces(self.request.along(axis, first, width), self.box, (*self.spans, span))

    def place(self, values: Block, rows: Ints, out: np.ndarray) -> None:
        """Copy the pieces, which are these ``rows`` of ``values``, into their boxes' answer."""
        columns = [at for span in self.spans for at in (span.skip, span.offset, span.length)]
        order, bounds = np.arange(len(self.box)), np.arange(len(self.box) + 1)
        if math.prod(self.request.size) * out.itemsize < _SMALL_PIECE_BYTES:
            # Pieces that are cut alike are copied together.
            order = np.lexsort(columns) if columns else order
            opens = np.zeros(len(bounds), bool)
            opens[[0, -1]] = True
            for column in columns:
                opens[1:-1] |= np.diff(column[order]) != 0
            bounds = np.flatnonzero(opens)
        leaders = order[bounds[:-1]]
        cuts = [span[leaders].slices() for span in self.spans]
        taken: list[Any] = [slice(None)] * out.ndim
        given = taken.copy()
        for (low, high), *own in zip(pairwise(bounds.tolist()), *cuts, strict=True):
            some = order[low] if high - low == 1 else order[low:high]
            taken[0], given[0] = rows[some], self.box[some]
            for span, pair in zip(self.spans, own, strict=True):
                taken[span.axis + 1], given[span.axis + 1] = pair
            out[tuple(given)] = values[tuple(taken)]


class OutputBuffer:
    """An output array that is filled from partial reads, in any order or from several threads.

    The reads give either whole boxes or their ``pieces``. ``order`` says which of the boxes that
    are read goes to each place.
    """

    def __init__(self, out: np.ndarray, order: Ints | None, pieces: Pieces | None = None) -> None:
        self._out, self._pieces = out, pieces
        if order is None:
            self._places = self._sources = np.arange(len(pieces.box if pieces else out))
        else:
            self._places = np.argsort(order)
            self._sources = order[self._places]
        #: How many boxes the reads give in all.
        self.wanted = int(self._sources[-1]) + 1

    def put(self, values: Block, first: int) -> None:
        """Copy the boxes that were read, numbered from ``first``, to their places."""
        low, high = self._sources.searchsorted((first, first + len(values))).tolist()
        places, rows = self._places[low:high], self._sources[low:high] - first
        if self._pieces is not None:
            self._pieces[places].place(values, rows, self._out)
        elif len(rows) == len(values):
            self._out[places] = values
        else:
            step = 1 + _REPEATED_BYTES // max(1, values[:1].nbytes)
            for at in range(0, len(rows), step):
                self._out[places[at : at + step]] = values[rows[at : at + step]]


@dataclass(frozen=True, repr=False)
class Stitch:
    """Assembles an answer of ``shape`` from the answers to the pieces of its boxes."""

    shape: Shape
    pieces: Sequence[Pieces]
    #: If given, each answer arrives in several parts, which these orders sort as in `gather`.
    orders: Sequence[Indices | None] = ()

    def __call__(self, *answers: Block) -> Block:
        is_masked = any(isinstance(values, np.ma.MaskedArray) for values in answers)
        out = (np.ma.empty if is_masked else np.empty)(self.shape, _common_dtype(answers))
        parts = iter(answers)
        for pieces, order in zip_longest(self.pieces, self.orders):
            room, first = OutputBuffer(out, None if order is None else order.array(), pieces), 0
            while first < room.wanted:
                values = dense(next(parts), pieces.request.size)
                room.put(values, first)
                first += len(values)
        return out

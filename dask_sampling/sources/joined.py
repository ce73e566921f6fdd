"""A view that concatenates arrays of any formats along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise

import numpy as np

from dask_sampling.plan.answers import (
    Block,
    Pieces,
    Stitch,
    dense,
    gather,
    inverted,
    is_sparse,
    join,
)
from dask_sampling.plan.packed import Indices
from dask_sampling.plan.request import (
    Ints,
    Request,
    Shape,
    concatenated_ranges,
    replaced,
    run_bounds,
)
from dask_sampling.sources.source import ArraySource, Ask, Split, View


class Joined(View):
    """Concatenates sources of one dtype, whose shapes differ only on ``axis``."""

    def __init__(self, sources: Sequence[ArraySource], axis: int = 0) -> None:
        self.sources, self.axis, first = sources, axis, sources[0]
        self.edges = np.cumsum([0, *(source.shape[axis] for source in sources)])
        self.shape, self.dtype = replaced(first.shape, axis, int(self.edges[-1])), first.dtype
        self.sparse = first.sparse if all(source.sparse for source in sources) else None
        lengths = list(zip(*(source.chunks for source in sources), strict=True))
        # On the other axes, a common multiple of the chunk lengths splits no source's chunks.
        across = (
            min(math.lcm(*own), max(n, 1)) for own, n in zip(lengths, self.shape, strict=True)
        )
        self.chunks = replaced(tuple(across), axis, max(lengths[axis]))

    def facts(self) -> object:
        return self.axis

    def split(self, request: Request) -> Split:
        return split_at_edges(request, self.axis, self.edges, self.sources.__getitem__)

    def nbytes(self, shape: Shape) -> int:
        if self.sparse:
            return max(source.nbytes(shape) for source in self.sources)
        return self.sources[0].nbytes(shape)

    def block_unit(self) -> Shape:
        return tuple(map(max, zip(*(source.block_unit() for source in self.sources), strict=True)))

    def row_blocks(self, rows: int) -> tuple[int, ...]:
        if self.axis:
            return super().row_blocks(rows)
        units = [(source, source.block_unit()[0]) for source in self.sources]
        blocks = (source.row_blocks(max(1, rows // unit) * unit) for source, unit in units)
        return tuple(chain.from_iterable(blocks))


def split_at_edges(
    request: Request, axis: int, edges: Ints, part: Callable[[int], ArraySource]
) -> Split:
    """Split a request among the parts between ``edges``.

    ``part`` is called only for those that the request touches.
    """
    start, size = request.starts[axis], request.size[axis]
    first = edges.searchsorted(start, side="right") - 1
    last = edges.searchsorted(start + size - 1, side="right") - 1 if size > 1 else first
    if axis not in request.axes:
        asks = []
        for number, (low, high) in enumerate(pairwise(edges[first : last + 2].tolist()), first):
            begin, end = max(start, low), min(start + size, high)
            if begin < end:
                asks.append(Ask(part(number), request.along(axis, begin - low, end - begin)))
        return Split(partial(side_by_side, axis, [ask.request.size for ask in asks]), asks)
    if last is first or (first == last).all():
        return _split_whole_boxes(request.along(axis, start - edges[first]), first, part)
    owners = concatenated_ranges(first, last - first + 1)
    order = np.argsort(owners, kind="stable")
    boxes, owners = np.repeat(np.arange(len(first)), last - first + 1)[order], owners[order]
    whole, asks, pieces = Pieces.whole(request), [], []
    for begin, end in pairwise(run_bounds(owners).tolist()):
        low, high = edges[owners[begin] : owners[begin] + 2].tolist()
        if low < high:
            own = whole[boxes[begin:end]].between(axis, low, high, min(size, high - low))
            local = own.request.along(axis, own.request.starts[axis] - low)
            asks.append(Ask(part(int(owners[begin])), local))
            pieces.append(own)
    return Split(Stitch(request.shape, pieces), asks)


def _split_whole_boxes(local: Request, owners: Ints, part: Callable[[int], ArraySource]) -> Split:
    inverse = None
    if (owners[1:] < owners[:-1]).any():
        # NumPy sorts narrow integers by radix.
        order = np.argsort(owners.astype(np.min_scalar_type(owners.max())), kind="stable")
        local, owners, inverse = local[order], owners[order], inverted(order)
    runs = pairwise(run_bounds(owners).tolist())
    asks = [Ask(part(int(owners[low])), local[low:high]) for low, high in runs]
    return Split(partial(_end_to_end, local.size, Indices.of(inverse)), asks)


def _end_to_end(size: Shape, order: Indices | None, *answers: Block) -> Block:
    if all(map(is_sparse, answers)):
        return gather(order, *answers)
    return gather(order, *(dense(values, size) for values in answers))


def side_by_side(axis: int, sizes: Sequence[Shape], *answers: Block) -> Block:
    if all(map(is_sparse, answers)):
        return join(answers, 1)
    return join(list(map(dense, answers, sizes)), axis + 1)

"""Recognises a dask array as a view, by tracing only the blocks that a request touches."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, product
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.utils import key_split

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.align.names import Names
from dask_sampling.errors import SamplingError
from dask_sampling.graph.general import DaskBlocks, is_plain
from dask_sampling.graph.recognise.functions import SURPRISES, NotAView
from dask_sampling.graph.recognise.tasks import Tracer
from dask_sampling.graph.recognise.wrapped import IN_MEMORY
from dask_sampling.plan.answers import Block
from dask_sampling.plan.request import Ints, Request, Shape, concatenated_ranges, replaced
from dask_sampling.sources.elementwise import Elementwise
from dask_sampling.sources.joined import split_at_edges
from dask_sampling.sources.source import ArraySource, Ask, Leaf, Split
from dask_sampling.sources.steps import Mapped, Step


def source_of_graph(darr: Array, encoding: Mapping[str, Any]) -> ArraySource:
    """Return the array's source if no step was applied to it, and otherwise a traced view."""
    # Only the graph can be trusted: assignment keeps the array object, and persist keeps its name.
    tracer = Tracer(darr.dask, encoding)
    try:
        opened = tracer.opened(darr.name)
    except SamplingError:
        raise
    except SURPRISES as error:
        return DaskBlocks(darr, reason_of(error, darr.name))
    if opened is None or not opened.is_uniform:
        return Traced(darr, tracer)
    if (opened.source.shape, opened.source.dtype) != (darr.shape, darr.dtype):
        return DaskBlocks(darr, "the stored array's shape or dtype is not that of the dask array")
    return opened.annotated(None)


def reason_of(error: BaseException, name: str) -> str:
    if isinstance(error, NotAView | SamplingError):
        return str(error)
    return f"the graph behind the step {key_split(name)!r} is not that of a known view"


class Traced(DaskBlocks):
    """A dask array that is read as a view where possible.

    A request takes the general path if it touches a block that cannot be traced.
    """

    def __init__(self, darr: Array, tracer: Tracer) -> None:
        super().__init__(darr, None)
        self._tracer = tracer
        self._traced: dict[Shape, tuple[Step, Hashable]] = {}

    def leaves(self) -> Iterator[Leaf]:
        for source in self._tracer.sources():
            yield from source.leaves()

    def behind(self) -> Iterator[ArraySource]:
        yield self
        for source in self._tracer.sources():
            yield from source.behind()

    def steps(self) -> list[str]:
        return list(self._tracer.steps)

    def obstacle(self) -> str | None:
        self._first_view()
        return self.reason

    def decoded_unit(self) -> Shape | None:
        view = self._first_view()
        return super().decoded_unit() if view is None else view.decoded_unit()

    def nbytes(self, shape: Shape) -> int:
        view = self._first_view() if self.sparse else None
        return super().nbytes(shape) if view is None else view.nbytes(shape)

    @cached_property
    def dimensions(self) -> Dimensions | None:
        """The dimension names and coordinates of the source behind the array, if it has any.

        They are given only if the first and last blocks map to that source by the same rule.
        """
        if (first := self._first_view()) is None:
            return None
        found = _dimensions_of(first, self.shape)
        last = tuple(bisect_left(edges, edges[-1]) - 1 for edges in self.edges)
        if not found or 0 in self.shape or not self._trace([last]):
            return None
        is_one_rule = self._traced[last][1] == first.rule([0] * len(self.shape))
        return found if is_one_rule else None

    def _first_view(self) -> Step | None:
        """Return the view that the first block is, which stands for the others in estimates."""
        place = tuple(bisect_right(edges, 0, hi=len(edges) - 1) - 1 for edges in self.edges)
        return self._traced[place][0] if self._trace([place]) else None

    def view_along(self, axis: int, block: int) -> Step | None:
        """Return the view that a block on one axis is, at the start of all the other axes."""
        first = tuple(bisect_right(edges, 0, hi=len(edges) - 1) - 1 for edges in self.edges)
        place = replaced(first, axis, block)
        return self._traced[place][0] if self._trace([place]) else None

    def split(self, request: Request) -> Split:
        places = _touched(self.edges, request)
        if not self._trace(places):
            return super().split(request)
        rules = {place: self._traced[place][1] for place in places}
        if len(set(rules.values())) == 1:
            box = self.box(places[0])
            return Split(_as_it_is, [Ask(self._traced[places[0]][0], request.inside(box))])
        axis, firsts = _changes(rules)
        edges = np.array([*(self.edges[axis][at] for at in firsts), self.shape[axis]])
        whole, before = Mapped.whole(self), [slice(None)] * axis
        return split_at_edges(
            request, axis, edges, lambda at: whole.indexed((*before, slice(*edges[at : at + 2])))
        )

    def _trace(self, places: Sequence[Shape]) -> bool:
        """Tell whether all these blocks are views. If not, store the cause in ``self.reason``."""
        try:
            for place in places:
                if place not in self._traced:
                    self._traced[place] = self._view_and_rule(place)
                if not self._tracer.has_a_source:
                    raise NotAView(IN_MEMORY)
        except (*SURPRISES, RecursionError) as error:
            self.reason = reason_of(error, self.darr.name)
            return False
        return True

    def _view_and_rule(self, place: Shape) -> tuple[Step, Hashable]:
        view, box = self._tracer.block((self.darr.name, *place)), self.box(place)
        if view.shape != tuple([part.stop - part.start for part in box]):
            raise NotAView("the blocks are not of the shapes that the dask array declares")
        # Dask takes the quotient of a sparse and a dense array to be dense, which it is not.
        if not (is_plain(self.meta) or (self.sparse and view.sparse)):
            raise NotAView(f"the dask array's blocks are of type {type(self.meta).__name__}")
        return view, view.rule([part.start for part in box])


def _dimensions_of(view: Step, shape: Shape) -> Dimensions | None:
    """Return the dimensions of an array of ``shape``, extrapolated from its first block."""
    if isinstance(view, Elementwise):
        return next(filter(None, (_dimensions_of(each, shape) for each in view.sources)), None)
    inner: Dimensions | None = view.sources[0].dimensions
    if inner is None or not isinstance(view, Mapped):
        return None
    axes, whole = [], set()
    for number, ((source, at), length) in enumerate(zip(view.axes, shape, strict=True)):
        at = at.start + at.step * np.arange(length) if isinstance(at, range) else at
        if source is None:
            axes.append(Dimension(length, f"dim_{number}"))
        elif len(at) != length or not ((at >= 0) & (at < inner.shape[source])).all():
            return None
        elif np.array_equal(at, np.arange(inner.shape[source])):
            axes.append(inner.axes[source])
            whole.add(inner.dims[source])
        else:
            axis = inner.axes[source]
            axes.append(
                Dimension(length, axis.name, axis.coords and Names(axis.coords.values.take(at)))
            )
    grids = {name: each for name, each in inner.grids.items() if set(each.dims) <= whole}
    rotated = inner.rotated if {"x", "y"} <= whole else None
    return replace(inner, axes=tuple(axes), grids=grids, rotated=rotated)


def _as_it_is(values: Block) -> Block:
    return values


def _touched(edges: Sequence[Sequence[int]], request: Request) -> list[Shape]:
    """Return the places of the blocks that a request touches, without a pass over all blocks."""
    along = list(map(_touched_along, edges, request.starts, request.size))
    scattered = [axis for axis in request.axes if len(along[axis]) > 1]
    if len(scattered) < 2:
        return list(product(*along))
    boxes, cells = np.arange(len(request)), list[Ints]()
    for axis in scattered:
        lows, starts = [edges[axis][at] for at in along[axis]], request.starts[axis][boxes]
        first, last = np.searchsorted(lows, [starts, starts + request.size[axis] - 1], "right") - 1
        boxes, *cells = (np.repeat(each, last - first + 1) for each in (boxes, *cells))
        cells.append(concatenated_ranges(first, last - first + 1))
    places: list[Shape] = []
    counts = [len(along[axis]) for axis in scattered]
    for cell in zip(
        *np.unravel_index(np.unique(np.ravel_multi_index(cells, counts)), counts), strict=True
    ):
        own = {axis: [along[axis][at]] for axis, at in zip(scattered, cell, strict=True)}
        places += product(*(own.get(axis, each) for axis, each in enumerate(along)))
    return places


def _touched_along(edges: Sequence[int], start: int | Ints, size: int) -> list[int]:
    starts, done, touched = np.sort(start, axis=None), 0, set[int]()
    while done < len(starts):
        first = bisect_right(edges, int(starts[done])) - 1
        done = int(starts.searchsorted(edges[first + 1]))
        last = (
            bisect_right(edges, int(starts[done - 1]) + size - 1, first) if size > 1 else first + 1
        )
        touched.update(range(first, last))
    return sorted(at for at in touched if edges[at] < edges[at + 1])


def _changes(rules: Mapping[Shape, Hashable]) -> tuple[int, list[int]]:
    """Return the axis that separates blocks of different rules in the fewest cuts, and the cuts."""
    options = []
    for axis in range(len(next(iter(rules)))):
        slabs: dict[int, set[Hashable]] = defaultdict(set)
        for place, rule in rules.items():
            slabs[place[axis]].add(rule)
        order = sorted(slabs)
        if len(order) > 1:
            cuts = [after for before, after in pairwise(order) if slabs[before] != slabs[after]]
            options.append((not cuts, len(cuts), axis, [order[0], *(cuts or order[1:])]))
    return min(options)[2:]

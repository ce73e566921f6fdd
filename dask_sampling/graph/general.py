"""The general path: any dask array as a view of its own blocks, which dask computes whole."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Set
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.array.utils import meta_from_array
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef
from dask.utils import cached_cumsum

from dask_sampling.plan.answers import Block, is_sparse, pick
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.request import Box, Ints, Request, Shape
from dask_sampling.sources.joined import split_at_edges
from dask_sampling.sources.source import (
    ArraySource,
    Ask,
    Leaf,
    Recipe,
    Split,
    View,
    expand,
    follow,
    read,
)

Chunks = tuple[tuple[int, ...], ...]


class DaskBlocks(View):
    """A dask array whose values are not known to be stored ones. ``reason`` says why not."""

    sources = ()

    def __init__(self, darr: Any, reason: str | None) -> None:
        # A copy, as assigning to a dask array changes it in place.
        self.darr, self.reason, self.meta = darr.copy(), reason, meta_from_array(darr)
        self.shape, self.dtype = darr.shape, darr.dtype
        self.sparse = self.meta.format if is_sparse(self.meta) else None
        self.edges = [cached_cumsum(lengths, initial_zero=True) for lengths in darr.chunks]

    @cached_property
    def chunks(self) -> Shape:  # type: ignore[override]
        return tuple(self.darr.chunksize)

    @cached_property
    def edge_arrays(self) -> list[Ints]:
        return [np.array(edges, np.int64) for edges in self.edges]

    def box(self, place: Shape) -> Box:
        pairs = zip(self.edges, place, strict=True)
        return tuple([slice(edges[at], edges[at + 1]) for edges, at in pairs])

    def facts(self) -> object:
        return self.darr.name

    def obstacle(self) -> str | None:
        """Say why blocks are computed, as far as the requests so far have shown."""
        return self.reason

    def has_values(self) -> bool:
        return True

    def decoded_unit(self) -> Shape | None:
        return tuple(next(filter(None, lengths), 1) for lengths in self.darr.chunks)

    def split(self, request: Request) -> Split:
        return _BlockGroup(self, ()).split(request)

    def empty(self, shape: Shape) -> Block:
        if self.sparse:
            return (type(self.meta) if len(shape) == 2 else np.empty)(shape, dtype=self.dtype)
        if any(shape):
            return np.empty_like(self.meta, shape=shape)
        return meta_from_array(self.meta, len(shape))


def is_plain(meta: Block) -> bool:
    """Tell whether blocks like this one are NumPy's own arrays, with no mask or unit."""
    return type(meta) is np.ndarray


class _BlockGroup(View):
    """The blocks that share their place on the first axes."""

    sources = ()

    def __init__(self, whole: DaskBlocks, place: Shape) -> None:
        self.whole, self.place, self.dtype = whole, place, whole.dtype

    def facts(self) -> object:
        return self.whole.facts(), self.place

    def split(self, request: Request) -> Split:
        whole, axis = self.whole, len(self.place)
        part = DaskBlock if axis + 1 == len(whole.shape) else _BlockGroup
        return split_at_edges(
            request, axis, whole.edge_arrays[axis], lambda at: part(whole, (*self.place, at))
        )


class DaskBlock(Leaf):
    """One block. A task picks from it once dask has computed it."""

    def __init__(self, whole: DaskBlocks, place: Shape) -> None:
        self.whole, self.place, self.dtype, self.reason = whole, place, whole.dtype, whole.reason
        shape = tuple(lengths[at] for lengths, at in zip(whole.darr.chunks, place, strict=True))
        self.grid = Grid(shape, shape, (1, 1) if whole.sparse else None)

    @property
    def key(self) -> Any:
        return (self.whole.darr.name, *self.place)

    def token(self) -> str:
        return repr(self.key)

    def read(self, request: Request) -> Block:
        return pick(request, self.whole.darr.blocks[self.place].compute())


def computed_parts(source: ArraySource) -> list[DaskBlocks]:
    """Return the dask arrays whose blocks a source needs."""
    if isinstance(source, DaskBlocks):
        return [source]
    inner = source.sources if isinstance(source, View) else ()
    found = {part.darr.name: part for each in inner for part in computed_parts(each)}
    return list(found.values())


def wrap_view(view: ArraySource, name: str, chunks: Chunks) -> Array:
    """Return a view of other dask arrays as a dask array."""
    inputs = [part.darr for part in computed_parts(view)]
    graph = HighLevelGraph.from_collections(name, ViewLayer(view, name, chunks), inputs)
    return Array(graph, name, chunks, meta=view.empty((0,) * len(chunks)))


class ViewLayer(Layer):
    """The blocks of a view. There may be billions, so a task is made only when it is asked for."""

    has_legacy_tasks = False

    def __init__(self, source: ArraySource, name: str, chunks: Chunks) -> None:
        super().__init__()
        self.source, self.name, self.chunks = source, name, chunks
        self._edges = [np.cumsum((0, *lengths)) for lengths in chunks]

    def __getitem__(self, key: Any) -> Task:
        if key not in self:
            raise KeyError(key)
        pairs = zip(self._edges, key[1:], strict=True)
        box = tuple(slice(*edges[at : at + 2].tolist()) for edges, at in pairs)
        asks: list[Ask] = []
        recipe = expand(self.source, Request.of_box(box), asks)
        answers = [
            Task(None, partial(pick, ask.request), TaskRef(ask.source.key))
            if isinstance(ask.source, DaskBlock)
            else Task(None, partial(read, ask.source, ask.request))
            for ask in asks
        ]
        return Task(key, _only_box, recipe, *answers)

    def __contains__(self, key: Any) -> bool:
        fits = isinstance(key, tuple) and key[:1] == (self.name,) and len(key) > len(self.chunks)
        return fits and all(
            0 <= at < len(own) for at, own in zip(key[1:], self.chunks, strict=False)
        )

    def __iter__(self) -> Iterator[Any]:
        return product([self.name], *(range(len(lengths)) for lengths in self.chunks))

    def __len__(self) -> int:
        return math.prod(map(len, self.chunks))

    def is_materialized(self) -> bool:
        return False

    def get_output_keys(self) -> Set[Any]:
        return set(self)

    def cull(self, keys: set[Any], all_hlg_keys: Collection[Any]) -> tuple[Layer, Any]:
        tasks = {key: self[key] for key in keys if key in self}
        needs = {key: set(task.dependencies) for key, task in tasks.items()}
        return MaterializedLayer(tasks, annotations=self.annotations), needs


def _only_box(recipe: Recipe | int, *answers: Block) -> Block:
    return follow(recipe, answers)[0]

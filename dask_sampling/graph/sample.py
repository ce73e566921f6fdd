"""Plans a sample of any source, and builds its graph.

The boxes are split into batches of about one output block. Each batch is expanded into requests on
leaves. Read tasks answer those requests, and one task for each batch assembles the answers.

Usually the batches are the output blocks. For a shuffled sample of several blocks, the batches hold
the rows in ascending order, and a last stage distributes the rows to the output blocks.
"""

from __future__ import annotations

import hashlib
import math
import operator
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, product
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, GraphNode, Task, TaskRef

from dask_sampling.graph.dask_compat import (
    Annotated,
    SelfContained,
    block_bytes,
    default_parallelism,
)
from dask_sampling.graph.general import Chunks, DaskBlock, DaskBlocks
from dask_sampling.graph.in_place import InPlace, in_place_of_view
from dask_sampling.graph.reads import AskNumber, Reads
from dask_sampling.graph.regions import widen
from dask_sampling.graph.tasks import (
    Cut,
    Read,
    as_block,
    assemble,
    hand_on,
    pick_from_block,
    run_read,
    unless_changed,
)
from dask_sampling.plan.answers import Stitch, gather, is_sparse
from dask_sampling.plan.grid import even_blocks
from dask_sampling.plan.limits import check_sample
from dask_sampling.plan.packed import Indices, PackedRequest
from dask_sampling.plan.request import Ints, Request, Shape
from dask_sampling.plan.tasks import Route, Share, TaskLimits, block_rows, deal
from dask_sampling.sources.source import ArraySource, Ask, Leaf, Pins, Recipe, expand
from dask_sampling.sources.steps import Step


@dataclass(frozen=True)
class Batch:
    size: int
    recipe: Recipe | int
    asks: list[Ask]

    @classmethod
    def of(cls, source: ArraySource, request: Request, pins: Pins | None) -> Batch:
        asks: list[Ask] = []
        return cls(len(request), widen(expand(source, request, asks, pins=pins), asks), asks)

    def bytes_read(self) -> int:
        stored = (ask for ask in self.asks if not isinstance(ask.source, DaskBlock))
        return sum(len(ask.request) * ask.source.nbytes(ask.request.size) for ask in stored)


@dataclass(frozen=True)
class SamplePlan:
    """The plan that runs, and that `explain` shows."""

    source: ArraySource
    request: Request
    blocks: tuple[int, ...]
    #: The lengths into which a box is cut on each axis. Every tile has batches of its own.
    tiles: Chunks
    batches: list[Batch]
    #: For a shuffled sample of several blocks, the position of each box among the sorted ones.
    inverse: Ints | None
    reads: Reads
    #: The requests on blocks of dask arrays, which take the general path.
    picks: dict[AskNumber, Ask]
    #: The files behind those blocks. After the blocks are computed, these must be unchanged.
    watched: list[Leaf]

    @classmethod
    def of(
        cls,
        source: ArraySource,
        request: Request,
        parallelism: int | None,
        pins: Pins | None = None,
    ) -> SamplePlan:
        limits = TaskLimits(parallelism or default_parallelism(), block_bytes(), bool(parallelism))
        tiles = _tiles(source, request, limits.max_bytes)
        box_bytes = source.nbytes(tuple(map(max, tiles)))
        rows = block_rows(len(request), box_bytes, limits)
        batches, inverse = _batches(source, request, tiles, rows, pins)
        # A view may read far more than it gives, and a batch holds all that it reads.
        most = max(map(Batch.bytes_read, batches), default=0)
        if rows > 1 and most > max(limits.max_bytes // 4, 8 * rows * box_bytes):
            rows = block_rows(len(request), 4 * most // rows, limits)
            batches, inverse = _batches(source, request, tiles, rows, pins)
        stored, picks = dict[AskNumber, Ask](), dict[AskNumber, Ask]()
        for number, batch in enumerate(batches):
            for place, ask in enumerate(batch.asks):
                (picks if isinstance(ask.source, DaskBlock) else stored)[number, place] = ask
        blocks = even_blocks(len(request), rows) if batches else (len(request),)
        reads = Reads.plan(stored, limits)
        wholes = {id(ask.source.whole): ask.source.whole for ask in picks.values()}
        behind = (leaf for whole in wholes.values() for leaf in whole.versioned())
        watched = [leaf for leaf in map((pins or Pins()).of, behind) if leaf.is_pinned]
        return cls(source, request, blocks, tiles, batches, inverse, reads, picks, watched)

    def array(self, axis: int) -> Array:
        """Build the graph, with the boxes along ``axis`` of the result."""
        across, graph = self.request.others(self.tiles), _SampleGraph(self._token(axis))
        name, chunks = f"sample-rows-{graph.token}", (*across[:axis], self.blocks, *across[axis:])
        meta = self.source.empty((0,) * len(chunks))
        kind = type(meta) if is_sparse(meta) else None
        if kind and not isinstance(self.source, DaskBlocks | Step):
            # Of a stored matrix, rows are CSR and columns CSC. A dask array keeps its format.
            meta, kind = meta.asformat("csc" if axis else "csr"), None
        if self.batches:
            places = product(*(range(len(own)) for own in (*across, self.blocks)))
            for (*tile, row), block in zip(places, self._blocks(graph), strict=True):
                key = (name, *tile[:axis], row, *tile[axis:])
                shape = tuple(map(operator.getitem, across, tile))
                graph.tasks[key] = Task(key, partial(as_block, shape, axis, kind), block)
        else:
            key = (name, *[0] * len(chunks))
            empty = self.source.empty(tuple(map(sum, chunks)))
            graph.tasks[key] = DataNode(key, type(meta)(empty) if is_sparse(meta) else empty)
        inputs = {ask.source.key[0]: ask.source.whole.darr for ask in self.picks.values()}
        layers = graph.layers(name, list(inputs.values()))
        collection: type[Array] = Array if inputs else SelfContained
        if any(demand.annotations for demand in self.reads.demands):
            collection = Annotated
        sample = collection(layers, name, chunks, meta=meta)
        if isinstance(sample, SelfContained):
            sample.in_place = self._in_place(name, sample.shape, axis)
        return sample

    def _in_place(self, name: str, shape: Shape, axis: int) -> InPlace | None:
        """Plan to read straight into the result, if several tasks read one dense array."""
        reads = self.reads
        if len(reads.tasks) < 2 or len(reads.demands) > 1 or reads.demands[0].leaf.sparse:
            return None
        if all(isinstance(batch.recipe, int) for batch in self.batches):
            return InPlace(name, reads, self.inverse, shape, axis)
        first, *others = self.batches
        if others or len(first.asks) > 1 or self.inverse is not None or self.source.sparse:
            return None
        finish = partial(as_block, self.request.others(self.request.size), axis, None)
        return in_place_of_view(name, reads, first.asks[0].request, first.recipe, finish)

    def _blocks(self, graph: _SampleGraph) -> list[Task]:
        """Add the tasks that read; return one that gives each block's answer."""
        answers, routes = [], dict(self.reads.routes)
        is_alone = len(self.batches) == len(self.reads.tasks) == 1
        for number, asks in enumerate(self.reads.tasks):
            task, annotations = Task(None, run_read, Read.of(asks)), asks[0].annotations
            is_inline = is_alone and not annotations
            result = task if is_inline else graph.add("read-rows", number, task, annotations)
            answers += [_TaskAnswer(result, place, len(asks)) for place in range(len(asks))]
        for number, (asker, ask) in enumerate(self.picks.items()):
            block = TaskRef(ask.source.key)
            task = Task(None, pick_from_block, PackedRequest.of(ask.request), block)
            routes[asker] = Route([Share(len(answers), slice(None), is_whole=True)], None)
            answers.append(_TaskAnswer(graph.add("pick-rows", number, task)))
        batches = [
            graph.assembly(
                batch.recipe, [routes[at, ask] for ask in range(len(batch.asks))], answers
            )
            for at, batch in enumerate(self.batches)
        ]
        if self.watched:
            files = graph.add("watched-files", 0, Task(None, partial(list, self.watched)))
            batches = [Task(None, unless_changed, files, each) for each in batches]
        if self.inverse is None:
            return batches
        count = len(self.batches) // math.prod(map(len, self.tiles))
        held = [0, *accumulate(batch.size for batch in self.batches[:count])]
        for routes_of_round in deal(held, self.inverse, [0, *accumulate(self.blocks)]):
            answers = [
                _TaskAnswer(graph.add("sorted-rows", len(graph.tasks), each)) for each in batches
            ]
            batches = [
                graph.assembly(0, [each], tile)
                for tile in (answers[at : at + count] for at in range(0, len(answers), count))
                for each in routes_of_round
            ]
            count = len(routes_of_round)
        return batches

    def _token(self, axis: int) -> str:
        """Return a name that two samples share only if they hold the same values in the same tasks.

        A scheduler reuses the results of equal names, so content of unknown version gets a new one.
        """
        request, leaves = self.request, {id(each.asked): each.leaf for each in self.reads.demands}
        revisions = [leaf.revision() for leaf in leaves.values()]
        if None in revisions:
            return uuid.uuid4().hex
        shape = axis, request.axes, request.others(request.starts), request.size, self.blocks
        tasks = [[(len(ask.request), ask.annotations) for ask in own] for own in self.reads.tasks]
        # The caller may have chosen a dask array's name, so the files' tokens are included too.
        names = [each.token() for each in (self.source, *leaves.values())]
        facts = repr((names, revisions, shape, self.tiles, tasks)).encode()
        token = hashlib.sha1(facts, usedforsecurity=False)
        for positions in request.positions:
            token.update(np.ascontiguousarray(positions).data)
        return token.hexdigest()[:32]


def _tiles(source: ArraySource, request: Request, max_bytes: int) -> Chunks:
    """Return how to cut each row: along the dask array's blocks, if one row is too large."""
    if not (
        isinstance(source, DaskBlocks) and len(request) and source.nbytes(request.size) > max_bytes
    ):
        return tuple(zip(request.size))
    tiles = list(zip(request.size))
    for axis in request.others(range(len(tiles))):
        start = request.starts[axis]
        edges = np.unique(source.edge_arrays[axis].clip(start, start + request.size[axis]))
        tiles[axis] = tuple(np.diff(edges).tolist())
    return tuple(tiles)


def _batches(
    source: ArraySource, request: Request, tiles: Chunks, rows: int, pins: Pins | None
) -> tuple[list[Batch], Ints | None]:
    if len(request):
        blocks = -(-len(request) // rows) * math.prod(map(len, tiles))
        check_sample(source.nbytes(tuple(map(max, tiles))), blocks)
    if pins is None and (len(request) > rows or max(map(len, tiles)) > 1):
        # No task sees all the blocks, so none could compare their versions. Pin the versions now.
        pins = Pins()
    ordered, inverse, leading = request, None, request.positions[0]
    if len(request) > rows and (leading[1:] < leading[:-1]).any():
        ordered, inverse = request.distinct()
    starts = [
        accumulate(lengths[:-1], initial=start)
        for start, lengths in zip(ordered.starts, tiles, strict=True)
    ]
    return [
        Batch.of(source, Request(*tile)[first : first + rows], pins)
        for tile in zip(product(*starts), product(*tiles), strict=True)
        for first in range(0, 0 if 0 in request.size else len(ordered), rows)
    ], inverse


@dataclass(frozen=True)
class _TaskAnswer:
    """One of the answers in a task's result."""

    result: Task | TaskRef
    place: int = 0
    among: int = 1


class _SampleGraph:
    def __init__(self, token: str) -> None:
        self.token = token
        self.tasks: dict[Any, GraphNode] = {}
        self._annotated: dict[str, tuple[Any, dict[Any, GraphNode]]] = {}

    def add(self, job: str, number: int, task: Task, annotations: Any = None) -> TaskRef:
        key: Any = (f"{job}-{self.token}", number)
        tasks = self.tasks
        if annotations:
            _, tasks = self._annotated.setdefault(repr(annotations), (annotations, {}))
        tasks[key] = Task(key, task.func, *task.args)
        return TaskRef(key)

    def layers(self, name: str, inputs: Sequence[Any]) -> HighLevelGraph:
        """Return the graph. Dask annotates whole layers, so annotated reads have their own."""
        last = MaterializedLayer(self.tasks)
        graph = HighLevelGraph.from_collections(name, last, inputs)
        layers, needs = dict(graph.layers), dict(graph.dependencies)
        for number, (own, tasks) in enumerate(self._annotated.values()):
            layer = f"read-rows-{number}-{self.token}"
            layers[layer] = MaterializedLayer(
                tasks, annotations={**(last.annotations or {}), **own}
            )
            needs.update({layer: set(), name: {layer, *needs[name]}})
        return HighLevelGraph(layers, needs)

    def assembly(
        self, recipe: Recipe | int, routes: Sequence[Route], answers: Sequence[_TaskAnswer]
    ) -> Task:
        """Return the task that follows a recipe, whose input ``i`` arrives by ``routes[i]``."""
        by_task: dict[int, list[Share]] = defaultdict(list)
        for each in routes:
            for share in each.shares:
                by_task[id(answers[share.result].result)].append(share)
        inputs, places, count = [], {}, 0
        for shares in by_task.values():
            own = [answers[share.result] for share in shares]
            result = own[0].result
            whole = [at.place for at, share in zip(own, shares, strict=True) if share.is_whole]
            if len(whole) < len(own) or whole != list(range(own[0].among)):
                cuts = [Cut(at.place, _rows(share)) for at, share in zip(own, shares, strict=True)]
                result = self.add("route-rows", len(self.tasks), Task(None, hand_on, result, cuts))
            inputs.append(result)
            places.update({id(share): count + at for at, share in enumerate(shares)})
            count += len(shares)
        gathers = [
            _Gather(each.order, [places[id(share)] for share in each.shares]) for each in routes
        ]
        return Task(None, assemble, _substituted(recipe, gathers), *inputs)


def _rows(share: Share) -> slice | Indices:
    if isinstance(share.rows, slice):
        return share.rows
    return slice(None) if share.is_whole else Indices(share.rows)


@dataclass(frozen=True)
class _Gather:
    """An answer: these ``parts`` end to end, and then in ``order``."""

    order: Ints | None
    parts: list[int]


def _substituted(recipe: Recipe | int, answers: Sequence[_Gather]) -> Recipe:
    if isinstance(recipe, int):
        return Recipe(partial(gather, Indices.of(answers[recipe].order)), answers[recipe].parts)
    own = [answers[each] for each in recipe.inputs if isinstance(each, int)]
    if isinstance(recipe.combine, Stitch) and len(own) == len(recipe.inputs):
        stitch = replace(recipe.combine, orders=[Indices.of(each.order) for each in own])
        return Recipe(stitch, [part for each in own for part in each.parts])
    return Recipe(recipe.combine, [_substituted(each, answers) for each in recipe.inputs])

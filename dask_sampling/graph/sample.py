"""Plans a sample of any source, and builds its graph.

The boxes are taken in batches of about one output block. Each batch expands into what it asks of
leaves; read tasks answer, and one task a batch assembles the answers. The batches are the output
blocks, unless a sample of several blocks is shuffled: then they ascend, and are dealt out last.
"""

from __future__ import annotations

import hashlib
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, GraphNode, Task, TaskRef

from dask_sampling.formats.source import ArraySource, Ask, Recipe, expand
from dask_sampling.graph.dask_compat import SelfContained, block_bytes, default_parallelism
from dask_sampling.graph.general import DaskBlock, DaskBlocks
from dask_sampling.graph.reads import AskNumber, Reads
from dask_sampling.graph.tasks import (
    Cut,
    Read,
    as_block,
    assemble,
    hand_on,
    pick_from_block,
    run_read,
)
from dask_sampling.plan.answers import gather
from dask_sampling.plan.grid import even_blocks
from dask_sampling.plan.indices import Indices, PackedRequest
from dask_sampling.plan.request import Ints, Request
from dask_sampling.plan.tasks import Route, Share, TaskLimits, block_rows, route


@dataclass(frozen=True)
class Batch:
    size: int
    recipe: Recipe | int
    asks: list[Ask]


@dataclass(frozen=True)
class SamplePlan:
    """The plan that runs, and that `explain` shows."""

    source: ArraySource
    request: Request
    blocks: tuple[int, ...]
    batches: list[Batch]
    #: Where each box is among those of the batches, if these are not the blocks.
    inverse: Ints | None
    reads: Reads
    #: The asks that are put to blocks of dask arrays.
    picks: dict[AskNumber, Ask]

    @classmethod
    def of(cls, source: ArraySource, request: Request, parallelism: int | None) -> SamplePlan:
        limits = TaskLimits(parallelism or default_parallelism(), block_bytes(), bool(parallelism))
        rows = block_rows(len(request), source.nbytes(request.size), limits)
        ordered, inverse, leading = request, None, request.positions[0]
        if len(request) > rows and (leading[1:] < leading[:-1]).any():
            ordered, inverse = request.distinct()
        batches, stored, picks = [], dict[AskNumber, Ask](), dict[AskNumber, Ask]()
        for number, start in enumerate(range(0, 0 if 0 in request.size else len(ordered), rows)):
            some, asks = ordered[start : start + rows], list[Ask]()
            batches.append(Batch(len(some), expand(source, some, asks), asks))
            for place, ask in enumerate(asks):
                (picks if isinstance(ask.source, DaskBlock) else stored)[number, place] = ask
        blocks = even_blocks(len(request), rows) if batches else (len(request),)
        return cls(source, request, blocks, batches, inverse, Reads.plan(stored, limits), picks)

    def array(self, axis: int) -> Array:
        """Build the graph, with the boxes along ``axis`` of the result."""
        row_shape, graph = self.request.others(self.request.size), _Graph(self._token(axis))
        name, before, after = f"sample-rows-{graph.token}", row_shape[:axis], row_shape[axis:]
        keys = [(name, *[0] * axis, row, *[0] * len(after)) for row in range(len(self.blocks))]
        if self.batches:
            # The rows of a sparse dask array keep its format.
            sparse = self.source.sparse if isinstance(self.source, DaskBlocks) else None
            for key, block in zip(keys, self._blocks(graph), strict=True):
                graph.tasks[key] = Task(key, as_block, block, row_shape, axis, sparse)
        else:
            empty = self.source.empty((*before, len(self.request), *after))
            graph.tasks[keys[0]] = DataNode(keys[0], empty)
        chunks = (*zip(before), self.blocks, *zip(after))
        meta = self.source.empty((0,) * len(chunks))
        inputs = {ask.source.key[0]: ask.source.whole.darr for ask in self.picks.values()}
        layer = MaterializedLayer(graph.tasks)
        if inputs:
            layers = HighLevelGraph.from_collections(name, layer, list(inputs.values()))
            return Array(layers, name, chunks, meta=meta)
        return SelfContained.of(layer, name, chunks, meta)

    def _blocks(self, graph: _Graph) -> list[Task]:
        """Add the tasks that read; return one that gives each block's answer."""
        answers, routes = [], dict(self.reads.routes)
        is_alone = len(self.batches) == len(self.reads.tasks) == 1
        for number, asks in enumerate(self.reads.tasks):
            task = Task(None, run_read, Read.of(asks))
            result = task if is_alone else graph.add("read-rows", number, task)
            answers += [_Answer(result, place, len(asks)) for place in range(len(asks))]
        for number, (asker, ask) in enumerate(self.picks.items()):
            block = TaskRef(ask.source.key)
            task = Task(None, pick_from_block, PackedRequest.of(ask.request), block)
            routes[asker] = Route([Share(len(answers), slice(None), is_whole=True)], None)
            answers.append(_Answer(graph.add("pick-rows", number, task)))
        batches = [
            graph.assembly(
                batch.recipe, [routes[at, ask] for ask in range(len(batch.asks))], answers
            )
            for at, batch in enumerate(self.batches)
        ]
        if self.inverse is None:
            return batches
        answers = [_Answer(graph.add("sorted-rows", *each)) for each in enumerate(batches)]
        held = [0, *accumulate(batch.size for batch in self.batches)]
        dealt = route(held, self.inverse, [0, *accumulate(self.blocks)], 0)
        return [graph.assembly(0, [each], answers) for each in dealt]

    def _token(self, axis: int) -> str:
        """Return a name that two samples share only if they hold the same values in the same tasks.

        A scheduler reuses the results of equal names, so content of unknown version gets a new one.
        """
        request, leaves = self.request, {id(each.leaf): each.leaf for each in self.reads.demands}
        revisions = [leaf.revision() for leaf in leaves.values()]
        if None in revisions:
            return uuid.uuid4().hex
        shape = axis, request.axes, request.others(request.starts), request.size, self.blocks
        tasks = [[len(ask.request) for ask in asks] for asks in self.reads.tasks]
        facts = repr((self.source.token(), revisions, shape, tasks)).encode()
        token = hashlib.sha1(facts, usedforsecurity=False)
        for positions in request.positions:
            token.update(np.ascontiguousarray(positions).data)
        return token.hexdigest()[:32]


@dataclass(frozen=True)
class _Answer:
    """One of the answers in a task's result."""

    result: Task | TaskRef
    place: int = 0
    among: int = 1


class _Graph:
    def __init__(self, token: str) -> None:
        self.token = token
        self.tasks: dict[Any, GraphNode] = {}

    def add(self, job: str, number: int, task: Task) -> TaskRef:
        key: Any = (f"{job}-{self.token}", number)
        self.tasks[key] = Task(key, task.func, *task.args)
        return TaskRef(key)

    def assembly(
        self, recipe: Recipe | int, routes: Sequence[Route], answers: Sequence[_Answer]
    ) -> Task:
        """Return the task that follows a recipe, whose numbers stand for the ends of routes."""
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
    inputs: list[Recipe | int] = []
    for each in recipe.inputs:
        if recipe.takes_parts and isinstance(each, int) and answers[each].order is None:
            inputs += answers[each].parts
        else:
            inputs.append(_substituted(each, answers))
    return Recipe(recipe.combine, inputs)

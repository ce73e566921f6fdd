"""Runs a sample's read tasks on threads that write straight into the array that is returned.

Joining the tasks' answers afterwards would take twice the memory, and one core for every byte.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from dask.task_spec import Task

from dask_sampling.graph.reads import Reads, work_of
from dask_sampling.graph.tasks import Result, assemble, common_versions
from dask_sampling.plan.answers import Block, OutputBuffer, Pieces, Stitch
from dask_sampling.plan.request import Ints, Request, Shape
from dask_sampling.plan.tasks import TaskLimits, split_tasks
from dask_sampling.sources.source import Ask, Recipe, read_latest
from dask_sampling.storage.reader import metered

# Pieces are read this much at a time, so that their memory is used again.
_PASS = TaskLimits(parallelism=1, max_bytes=16 << 20)


@dataclass(frozen=True, repr=False)
class InPlace:
    """Reads one dense array's boxes into an output of ``shape``, with the boxes along ``axis``."""

    name: str
    reads: Reads
    #: Where each box is among those that the reads were asked for, if not in order.
    inverse: Ints | None
    shape: Shape
    axis: int = 0
    #: The pieces that are read, if the boxes were cut at chunk borders.
    pieces: Pieces | None = None
    #: For a sample of a view, turns the boxes that were read into the sample.
    finish: Callable[[np.ndarray], Block] = np.asarray

    def __call__(self, get: Callable[..., Any]) -> Block:
        (demand,), asks = self.reads.demands, [ask for (ask,) in self.reads.tasks]
        out, inverse = np.empty(self.shape, demand.leaf.dtype), demand.inverse
        if self.inverse is not None:
            inverse = self.inverse if inverse is None else inverse[self.inverse]
        rows = np.moveaxis(out, self.axis, 0)
        is_as_read = inverse is None and self.pieces is None
        room = None if is_as_read else OutputBuffer(rows, inverse, self.pieces)

        def fill(ask: Ask, first: int) -> Result:
            request, own = ask.request, rows[first : first + len(ask.request)]
            if room is None and own.flags.c_contiguous:
                request = replace(request, room=own.reshape(request.shape))
            with metered() as meter:
                values = read_latest(ask.source, request)
            if room is not None:
                room.put(values if self.pieces else values.reshape(-1, *rows.shape[1:]), first)
            elif values is not request.room:
                own[...] = values.reshape(own.shape)
            return Result((), meter.versions)

        def fill_in_passes(ask: Ask, first: int) -> Result:
            cuts = split_tasks([work_of(ask.source, ask.request)], _PASS).tolist()
            passes = [
                fill(Ask(ask.source, ask.request[low:high]), first + low)
                for low, high in pairwise(cuts)
            ]
            return Result((), common_versions(passes))

        firsts = accumulate((len(ask.request) for ask in asks), initial=0)
        tasks = [
            Task((self.name, first), fill_in_passes if self.pieces else fill, ask, first)
            for ask, first in zip(asks, firsts, strict=False)
        ]
        common_versions(get({task.key: task for task in tasks}, [task.key for task in tasks]))
        return self.finish(out)


def in_place_of_view(
    name: str,
    reads: Reads,
    request: Request,
    recipe: Recipe | int,
    as_sample: Callable[[Result], Block],
) -> InPlace:
    """Plan an in-place read for a view that needs one request on one leaf.

    The boxes are read and stitched in place, and the rest of the recipe is then applied to them.
    """
    shape, pieces = request.shape, None

    def above_stitch(recipe: Recipe | int) -> Recipe | int:
        nonlocal shape, pieces
        if isinstance(recipe, int):
            return recipe
        if isinstance(recipe.combine, Stitch) and list(recipe.inputs) == [0]:
            shape, (pieces,) = recipe.combine.shape, recipe.combine.pieces
            return 0
        return replace(recipe, inputs=list(map(above_stitch, recipe.inputs)))

    rest = above_stitch(recipe)

    def finish(boxes: np.ndarray) -> Block:
        return as_sample(assemble(rest, Result([boxes])))

    return InPlace(name, reads, None, shape, pieces=pieces, finish=finish)

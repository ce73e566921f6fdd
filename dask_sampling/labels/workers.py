"""Passes over labels in a dask array, on its workers. Only tallies and chosen rows come back."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from operator import call
from typing import Any

import dask
import numpy as np
from dask.core import flatten
from dask.delayed import Delayed
from dask.task_spec import DataNode, Task, TaskRef

from dask_sampling.choose.blocks import FAN_IN, Block, Result, merge_in_a_tree
from dask_sampling.labels.tiles import (
    Region,
    as_mask,
    chunk_regions,
    make_block,
    tile_shape,
    tiles,
    within,
)


@dataclass(frozen=True)
class _Graph:
    """A dask array's tasks, and the keys of its blocks in C order."""

    tasks: dict[Any, Any]
    keys: list[Any]

    @classmethod
    def of(cls, darr: Any) -> _Graph:
        # With dask's query planning on, an array has optimize() but no to_delayed() or blocks.
        ready = darr.optimize() if hasattr(darr, "optimize") else dask.optimize(darr)[0]
        return cls(dict(ready.__dask_graph__()), list(flatten(ready.__dask_keys__())))


def computed_blocks(darr: Any) -> Iterator[tuple[Region, Any]]:
    """Compute a dask array's blocks one at a time."""
    graph = _Graph.of(darr)
    for region, key in zip(chunk_regions(darr.chunks), graph.keys, strict=True):
        yield region, Delayed(key, graph.tasks).compute()


@dataclass(frozen=True)
class OnWorkers:
    """Dask labels, under a mask of any kind."""

    labels: Any
    where: Any
    shape: tuple[int, ...]

    def fold(
        self, work: Callable[[Block], Result], merge: Callable[[list[Result]], Result]
    ) -> Result:
        token, labels, masks = uuid.uuid4().hex, self._labels, self._masks
        # One node holds the job, so that its table of clusters is not sent with every task.
        job = f"label-pass-{token}"
        tasks = {**masks.tasks, **labels.tasks}
        tasks[job] = DataNode(job, partial(_scan, work, merge, self.shape))
        level = []
        for at, region in enumerate(chunk_regions(self.labels.chunks)):
            key: Any = (f"scan-labels-{token}", at)
            mask = TaskRef(masks.keys[at]) if masks.keys else None
            tasks[key] = Task(key, call, TaskRef(job), TaskRef(labels.keys[at]), mask, region)
            level.append(key)
        while len(level) > 1:
            below, level = level, []
            for at in range(0, len(below), FAN_IN):
                key = (f"merge-labels-{token}", len(below), at)
                tasks[key] = Task(key, _merge, merge, *map(TaskRef, below[at : at + FAN_IN]))
                level.append(key)
        result: Result = Delayed(level[0], tasks).compute()
        return result

    @cached_property
    def _labels(self) -> _Graph:
        return _Graph.of(self.labels)

    @cached_property
    def _masks(self) -> _Graph:
        if self.where is None:
            return _Graph({}, [])
        if dask.is_dask_collection(self.where):
            return _Graph.of(self.where.rechunk(self.labels.chunks))
        # An open file cannot go to a worker, so a mask that is here travels as one bit a row.
        name, tasks = f"label-mask-{uuid.uuid4().hex}", {}
        for at, region in enumerate(chunk_regions(self.labels.chunks)):
            mask = as_mask(self.where[region])
            tasks[name, at] = Task((name, at), _unpack, np.packbits(mask), mask.shape)
        return _Graph(tasks, list(tasks))


def _scan(
    work: Callable[[Block], Result],
    merge: Callable[[list[Result]], Result],
    shape: tuple[int, ...],
    labels: Any,
    where: Any,
    outer: Region,
) -> Result:
    def block(region: Region) -> Block:
        part = within(outer, region)
        return make_block(labels[part], None if where is None else where[part], region, shape)

    labels = np.asanyarray(labels)
    return merge_in_a_tree(map(work, map(block, tiles(outer, tile_shape(labels)))), merge)


def _merge(merge: Callable[[list[Result]], Result], *parts: Result) -> Result:
    return merge(list(parts))


def _unpack(bits: Any, shape: tuple[int, ...]) -> Any:
    return np.unpackbits(bits, count=math.prod(shape)).view(bool).reshape(shape)

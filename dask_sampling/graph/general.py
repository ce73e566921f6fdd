"""The general path: any dask array, indexed through ``vindex``."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any

import dask
import numpy as np
from dask.array.core import Array
from dask.array.utils import meta_from_array
from dask.base import get_scheduler
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, GraphNode, Task, TaskRef
from dask.tokenize import tokenize

from dask_sampling.formats.source import Block, item_bytes, join_rows
from dask_sampling.graph.open import block_bytes
from dask_sampling.graph.tasks import Indices
from dask_sampling.plan.report import ExecStats, PlannedTask, ReadPlan, Schema
from dask_sampling.plan.request import Ints, Points, run_bounds, sort_points
from dask_sampling.plan.routes import route_blocks
from dask_sampling.storage.meter import metered

# vindex indexes with Python lists, and puts 8 bytes or more for each point into the graph.
_MOST_FOR_VINDEX = 20_000


@dataclass(frozen=True)
class GeneralSample:
    """``points`` are distinct and sorted by block, and ``inverse`` undoes that."""

    darr: Array
    reason: str
    points: Points
    inverse: Ints | None

    @classmethod
    def of(cls, darr: Array, reason: str, wanted: Points) -> GeneralSample:
        return cls(darr, reason, *sort_points(wanted, lambda points: _block_groups(darr, points)))

    def array(self, axis: int) -> Array:
        """Build the graph, with the points along ``axis`` of the result."""
        is_sparse = hasattr(meta_from_array(self.darr), "tocsr")
        if is_sparse and len(self.points.axes) == 1:
            # vindex cannot handle sparse blocks.
            wanted = self.points if self.inverse is None else self.points[self.inverse]
            indexed: Array = self.darr[_index(wanted, self.darr.ndim)]
            return indexed if (axis,) == wanted.axes else indexed.transpose()
        if 0 < len(self.points) <= _MOST_FOR_VINDEX and not is_sparse:
            rows = self.darr.vindex[_index(self.points, self.darr.ndim)]
        else:
            rows = _picked_from_blocks(self.darr, self.points)
        if self.inverse is not None:
            rows = _reorder(rows, self.inverse)
        if axis:
            rows = rows.transpose(*range(1, axis + 1), 0, *range(axis + 1, rows.ndim))
        result: Array = rows
        return result

    def explain(self, *, analyze: bool) -> ReadPlan:
        darr, points = self.darr, self.points
        groups = _block_groups(darr, points)
        bounds = run_bounds(groups)
        schema = Schema(darr.dtype, points.others(darr.shape))
        row_bytes = math.prod(schema.row_shape) * item_bytes(darr.dtype)
        tasks = tuple(
            PlannedTask(
                high - low,
                (high - low) * row_bytes,
                schema,
                input_files=(),
                exec_stats=self._measure(points[low:high]) if analyze else None,
            )
            for low, high in pairwise(bounds.tolist())
        )
        touched = len(tasks) * math.prod(points.others(darr.numblocks))
        group_count = math.prod(darr.numblocks[axis] for axis in points.axes)
        hint = "whole blocks are computed. Sample the stored array first, and transform the sample."
        total = math.prod(darr.numblocks)
        return ReadPlan(
            "general", self.reason, touched, total, tasks, hint, groups[bounds[:-1]], group_count
        )

    def _measure(self, points: Points) -> ExecStats:
        """Compute one task's rows. Only the work done in this process is counted."""
        rows = replace(self, points=points, inverse=None).array(0)
        wall, cpu = time.perf_counter(), time.process_time()
        with metered() as meter:
            # Older thread pools of dask do not pass the meter on.
            dask.compute(rows, scheduler=get_scheduler() or "sync")
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        return ExecStats(wall, cpu, meter.bytes_read, meter.chunks_decoded)


def _index(points: Points, ndim: int) -> tuple[Any, ...]:
    coords = dict(zip(points.axes, points.coords, strict=True))
    return tuple(
        coords[axis].astype(np.intp) if axis in coords else slice(None) for axis in range(ndim)
    )


def _block_groups(darr: Array, points: Points) -> Ints:
    places = [
        np.cumsum(darr.chunks[axis]).searchsorted(at, side="right")
        for axis, at in zip(points.axes, points.coords, strict=True)
    ]
    counts = [darr.numblocks[axis] for axis in points.axes]
    return np.asarray(np.ravel_multi_index(places, counts), np.int64)


def _picked_from_blocks(darr: Any, points: Points) -> Array:
    """Return what ``vindex`` does, as one block for each block touched."""
    bounds = run_bounds(_block_groups(darr, points))
    edges = [np.cumsum((0, *darr.chunks[axis])) for axis in points.axes]
    name = f"pick-rows-{tokenize(darr.name, points.axes, *points.coords)}"
    graph: dict[Any, GraphNode] = {}
    for row, (low, high) in enumerate(pairwise(bounds.tolist())):
        places, inside = {}, []
        for axis, starts, at in zip(points.axes, edges, points[low:high].coords, strict=True):
            places[axis] = int(starts.searchsorted(at[0], side="right")) - 1
            inside.append(Indices(at - starts[places[axis]]))
        for tile in product(*map(range, points.others(darr.numblocks))):
            rest = iter(tile)
            block = [places[axis] if axis in places else next(rest) for axis in range(darr.ndim)]
            key = (name, row, *tile)
            graph[key] = Task(key, _pick_points, TaskRef((darr.name, *block)), points.axes, *inside)
    chunks = (tuple(np.diff(bounds).tolist()) or (0,), *points.others(darr.chunks))
    meta = meta_from_array(darr)
    meta = meta_from_array(np.ndarray if hasattr(meta, "tocsr") else meta, len(chunks), darr.dtype)
    if not len(points):
        for tile in product(*(range(len(sizes)) for sizes in chunks)):
            shape = tuple(sizes[place] for sizes, place in zip(chunks, tile, strict=True))
            graph[name, *tile] = DataNode((name, *tile), np.empty_like(meta, shape=shape))
    layers = HighLevelGraph.from_collections(name, graph, dependencies=[darr])
    return Array(layers, name, chunks, meta=meta)


def _pick_points(block: Block, axes: tuple[int, ...], *packed: Indices) -> Block:
    coords = tuple(at.array() for at in packed)
    if hasattr(block, "tocsr"):
        return np.asarray(block.tocsr()[coords]).ravel()
    return Points(axes, coords).pick(block)


def _reorder(rows: Any, inverse: Ints) -> Array:
    """Return ``rows[inverse]``. Dask's own indexing builds a larger graph, and alters dtypes."""
    row_bytes = math.prod(rows.chunksize[1:]) * item_bytes(rows.dtype)
    block_rows = max(1, block_bytes() // max(1, row_bytes))
    routes = route_blocks(np.cumsum((0, *rows.chunks[0])), inverse, block_rows)
    token = tokenize(rows.name, inverse, block_rows)
    name = f"sample-rows-{token}"
    graph: dict[Any, Task] = {}
    for block, route in enumerate(routes):
        order = None if route.order is None else Indices(route.order)
        for tile in product(*map(range, rows.numblocks[1:])):
            parts = []
            for share in route.shares:
                part = TaskRef((rows.name, share.task, *tile))
                if not share.is_whole and not isinstance(share.rows, slice):
                    key: Any = (f"route-rows-{token}", share.task, block, *tile)
                    graph[key] = Task(key, _pick, Indices(share.rows), part)
                    part = TaskRef(key)
                parts.append(part)
            graph[name, block, *tile] = Task((name, block, *tile), _pick, order, *parts)
    chunks = (tuple(route.size for route in routes), *rows.chunks[1:])
    layers = HighLevelGraph.from_collections(name, graph, dependencies=[rows])
    return Array(layers, name, chunks, meta=meta_from_array(rows))


def _pick(order: Indices, *parts: Block) -> Block:
    if any(isinstance(part, np.ma.MaskedArray) for part in parts):
        return np.ma.concatenate(parts).astype(parts[0].dtype)[order.array()]
    return join_rows(parts)[order.array()]

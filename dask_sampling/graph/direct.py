"""The direct path: a few read tasks, and nothing of the dask array's own graph."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import dask
from dask.array.core import Array
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, GraphNode, Task, TaskRef

from dask_sampling.display import format_bytes
from dask_sampling.formats.source import ArraySource
from dask_sampling.graph.dask_compat import default_parallelism
from dask_sampling.graph.open import block_bytes, content_name
from dask_sampling.graph.tasks import Indices, Read, assemble, hand_on, measure_read, run_read
from dask_sampling.plan.report import ExecStats, PlannedTask, ReadPlan, Schema
from dask_sampling.plan.request import Ints, Points, run_bounds, sort_points
from dask_sampling.plan.routes import Route, block_starts, route_blocks
from dask_sampling.plan.tasks import TaskLimits, block_rows, split_tasks

# A layout earns a hint when a sample decodes this much, and this many times what it returns.
_HINT_BYTES, _HINT_RATIO = 1 << 20, 200


@dataclass(frozen=True)
class DirectSample:
    """The plan that runs. ``points`` are distinct and sorted, and ``inverse`` undoes that."""

    source: ArraySource
    points: Points
    inverse: Ints | None
    task_bounds: Ints
    reads: list[Read]
    rows_per_block: int

    @classmethod
    def of(cls, source: ArraySource, wanted: Points, parallelism: int | None) -> DirectSample:
        points, inverse = sort_points(wanted, source.chunk_groups)
        max_rows = max(1, block_bytes() // max(1, source.nbytes(points.others(source.shape))))
        limits = TaskLimits(parallelism or default_parallelism(), max_rows, bool(parallelism))
        rows_per_block = block_rows(len(wanted), limits)
        breaks = block_starts(len(wanted), inverse, rows_per_block)
        bounds = split_tasks(source.chunk_groups(points), source.cost(points), limits, breaks)
        shares = [points[low:high] for low, high in pairwise(bounds.tolist())]
        reads = list(map(Read.of, source.for_tasks(shares), shares))
        return cls(source, points, inverse, bounds, reads, rows_per_block)

    def array(self, axis: int) -> Array:
        """Build the graph, with the points along ``axis`` of the result."""
        others = self.points.others(self.source.shape)
        details = (self.points.axes, axis, self.task_bounds, *self.points.coords, self.inverse)
        token = content_name(self.source, len(self.points), self.rows_per_block, *details)
        name = f"sample-rows-{token}"
        routes = route_blocks(self.task_bounds, self.inverse, self.rows_per_block)
        keys = [
            (name, *[0] * axis, row, *[0] * (len(others) - axis)) for row in range(len(routes) or 1)
        ]
        if routes:
            graph = self._graph(token, dict(zip(keys, routes, strict=True)), axis)
        else:
            empty = self.source.empty((*others[:axis], 0, *others[axis:]))
            graph = {keys[0]: DataNode(keys[0], empty)}
        chunks: list[tuple[int, ...]] = [(length,) for length in others]
        chunks.insert(axis, tuple(route.size for route in routes) or (0,))
        layers = HighLevelGraph({name: MaterializedLayer(graph)}, {name: set()})
        return Array(layers, name, tuple(chunks), meta=self.source.empty((0,) * len(chunks)))

    def _graph(self, token: str, routes: dict[Any, Route], axis: int) -> dict[Any, GraphNode]:
        graph: dict[Any, GraphNode] = {}

        def add(key: Any, *call: Any) -> TaskRef:
            graph[key] = Task(key, *call)
            return TaskRef(key)

        for block, (key, route) in enumerate(routes.items()):
            pieces: list[Task | TaskRef] = []
            for share in route.shares:
                read = self.reads[share.task]
                if len(routes) == len(route.shares) == 1:
                    pieces.append(Task(None, run_read, read))  # dask would fuse the two anyway
                    continue
                piece = add((f"read-rows-{token}", share.task), run_read, read)
                if not share.is_whole:
                    rows = share.rows if isinstance(share.rows, slice) else Indices(share.rows)
                    piece = add((f"route-rows-{token}", share.task, block), hand_on, piece, rows)
                pieces.append(piece)
            add(key, assemble, None if route.order is None else Indices(route.order), axis, *pieces)
        return graph

    def explain(self, *, analyze: bool) -> ReadPlan:
        source, axes = self.source, self.points.axes
        schema = Schema(source.dtype, self.points.others(source.shape))
        tasks = [
            PlannedTask(
                high - low,
                (high - low) * source.nbytes(schema.row_shape),
                schema,
                source.input_files(self.points[low:high]),
            )
            for low, high in pairwise(self.task_bounds.tolist())
        ]
        if analyze:
            measured = zip(tasks, self._measure(), strict=True)
            tasks = [replace(task, exec_stats=stats) for task, stats in measured]
        groups = source.chunk_groups(self.points)
        groups = groups[run_bounds(groups)[:-1]]
        touched, total = source.chunks_touched(self.points), source.chunks_total()
        group_count = source.group_count(axes)
        hint = self._hint(touched, sum(task.size_bytes for task in tasks))
        return ReadPlan(
            "direct", source.reason, touched, total, tuple(tasks), hint, groups, group_count
        )

    def _measure(self) -> tuple[ExecStats, ...]:
        name = f"measure-rows-{uuid.uuid4().hex}"
        tasks = [Task((name, row), measure_read, read) for row, read in enumerate(self.reads)]
        measured: tuple[ExecStats, ...] = dask.compute(
            *(Delayed(task.key, {task.key: task}) for task in tasks)
        )
        return measured

    def _hint(self, touched: int, returned: int) -> str | None:
        source = self.source
        covered = touched * source.nbytes(source.chunks)
        if source.cost(self.points).divisible or covered < max(_HINT_BYTES, _HINT_RATIO * returned):
            return None
        return (
            f"{format_bytes(returned)} of rows lie in {format_bytes(covered)} of chunks shaped "
            f"{source.chunks}. To sample it often, {source.layout_hint()}."
        )

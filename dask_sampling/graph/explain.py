"""Shows the plan that computing a sample runs."""

from __future__ import annotations

import math
import time
import uuid
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import dask
import numpy as np
from dask.base import get_scheduler
from dask.delayed import Delayed
from dask.task_spec import Task

from dask_sampling.choose.selection import Selection
from dask_sampling.display import format_bytes
from dask_sampling.errors import ArgumentError
from dask_sampling.graph.general import DaskBlocks, computed_parts
from dask_sampling.graph.reads import Demand
from dask_sampling.graph.sample import SamplePlan
from dask_sampling.graph.sharing import sharing_hint
from dask_sampling.graph.tasks import Read
from dask_sampling.plan.report import ExecStats, PlannedTask, ReadPlan, Schema
from dask_sampling.plan.request import Shape
from dask_sampling.sources.source import Ask
from dask_sampling.storage.reader import metered

Sample = TypeVar("Sample")

# Another layout is suggested if a sample decodes this much, and this many times what it returns.
_HINT_BYTES, _HINT_RATIO = 1 << 20, 200


@dataclass(frozen=True)
class _KnownSample:
    #: Assigning to a dask array changes its name, and the plan then no longer describes it.
    name: str
    plan: SamplePlan
    selection: Selection | None


# Keyed by id, as dask arrays have no hash. A plan inside the graph would be sent to the cluster.
_samples: dict[int, _KnownSample] = {}


def remember(sample: Sample, plan: SamplePlan, selection: Selection | None = None) -> Sample:
    """Keep the plan of a dask array or a table for as long as that lives."""
    _samples[id(sample)] = _KnownSample(getattr(sample, "name", ""), plan, selection)
    weakref.finalize(sample, _samples.pop, id(sample), None)
    return sample


def read_plan_of(sample: object, *, analyze: bool) -> ReadPlan:
    known = _samples.get(id(sample))
    if known is None or known.name != getattr(sample, "name", ""):
        raise ArgumentError(
            "explain needs a sample just as take, take_points or balanced_take returned it: "
            "not computed, persisted or changed. Of tables, it needs what subset read from files."
        )
    return report_of(known.plan, known.selection, analyze=analyze)


def report_of(plan: SamplePlan, selection: Selection | None, *, analyze: bool = False) -> ReadPlan:
    obstacles = [part for part in computed_parts(plan.source) if part.obstacle()]
    is_general = plan.picks or (obstacles and not plan.reads.tasks)
    found = _general(plan, obstacles, analyze) if is_general else _direct(plan, analyze)
    if selection is None:
        return found
    hints = sharing_hint(plan.source, plan.request, selection), found._hint
    return replace(found, _hint=" ".join(filter(None, hints)) or None)


def _direct(plan: SamplePlan, analyze: bool) -> ReadPlan:
    tasks = _planned(plan, plan.reads.tasks)
    if analyze:
        measured = zip(tasks, _measure_reads(plan.reads.tasks), strict=True)
        tasks = [replace(task, exec_stats=stats) for task, stats in measured]
    demands: dict[int, list[Demand]] = defaultdict(list)
    for demand in plan.reads.demands:
        demands[id(demand.asked)].append(demand)
    leaves = {id(leaf): leaf for leaf in plan.source.leaves()}
    leaves |= {number: own[0].leaf for number, own in demands.items() if number in leaves}
    axes = plan.reads.demands[0].request.axes if demands else ()
    groups, group_count = [np.empty(0, np.int64)], 0
    for number, leaf in leaves.items():
        own = [each.request for each in demands.get(number, ())]
        groups += [np.unique(leaf.grid.groups(each)) + group_count for each in own[:1]]
        along = own[0].axes if own else [at for at in axes[:1] if at < len(leaf.shape)]
        group_count += math.prod(leaf.grid.counts[at] for at in along)
    touched = {number: _chunks_touched(own) for number, own in demands.items()}
    first_demands = [own[0] for own in demands.values()]
    # A virtual dataset may leave this request to h5py, and others not.
    described = [*(each.leaf for each in first_demands), *leaves.values()]
    return ReadPlan(
        "direct",
        next((leaf.reason for leaf in described if leaf.reason), None),
        sum(touched.values()),
        sum(math.prod(leaf.grid.counts) for leaf in leaves.values()),
        tuple(tasks),
        _layout_hint(first_demands, touched, sum(task.size_bytes for task in tasks)),
        np.concatenate(groups),
        group_count,
        tuple(plan.source.steps()),
    )


def _planned(plan: SamplePlan, tasks: Sequence[Sequence[Ask]]) -> list[PlannedTask]:
    """Describe tasks. Where they read parts of rows, each counts for its share of the rows."""
    request = plan.request
    values = np.cumsum([0.0, *(sum(math.prod(ask.request.shape) for ask in own) for own in tasks)])
    rows = np.diff((values / max(values[-1], 1) * len(request.distinct()[0])).round())
    return [
        PlannedTask(
            int(count),
            sum(len(ask.request) * ask.source.nbytes(ask.request.size) for ask in asks),
            Schema(plan.source.dtype, request.others(request.size)),
            tuple(dict.fromkeys(file.name() for ask in asks for file in ask.source.locations())),
        )
        for asks, count in zip(tasks, rows, strict=True)
    ]


def _chunks_touched(demands: Sequence[Demand]) -> int:
    """Count the chunks that the demands on one leaf touch."""
    grid, requests = demands[0].leaf.grid, [demand.request for demand in demands]
    if len(requests) == 1 or grid.contiguous:
        return min(sum(map(grid.count_touched, requests)), math.prod(grid.counts))
    return len(np.unique(np.concatenate(list(map(grid.touched, requests))), axis=0))


def _layout_hint(demands: Sequence[Demand], touched: dict[int, int], returned: int) -> str | None:
    demands = [each for each in demands if not each.leaf.cost(each.request).divisible]
    sizes = [touched[id(each.asked)] * each.leaf.nbytes(each.leaf.chunks) for each in demands]
    if sum(sizes) < max(_HINT_BYTES, _HINT_RATIO * returned):
        return None
    worst = demands[sizes.index(max(sizes))].leaf
    return (
        f"{format_bytes(returned)} of rows lie in {format_bytes(sum(sizes))} of chunks shaped "
        f"{worst.chunks}. To sample it often, {worst.advice}."
    )


def _measure_reads(reads: Sequence[Sequence[Ask]]) -> tuple[ExecStats, ...]:
    name = f"measure-rows-{uuid.uuid4().hex}"
    tasks = [Task((name, at), _measure_read, Read.of(asks)) for at, asks in enumerate(reads)]
    measured: tuple[ExecStats, ...] = dask.compute(
        *(Delayed(task.key, {task.key: task}) for task in tasks)
    )
    return measured


def _measure_read(read: Read) -> ExecStats | None:
    return read().stats


def _general(plan: SamplePlan, obstacles: Sequence[DaskBlocks], analyze: bool) -> ReadPlan:
    """Describe the general path. Blocks that hold the same rows are shown as one task."""
    blocks = {ask.source.key: ask.source for ask in plan.picks.values()}
    whole = next((block.whole for block in blocks.values()), None) or obstacles[0]
    rows, axes = defaultdict[Shape, list[Ask]](list), tuple[int, ...]()
    for ask in plan.picks.values():
        axes = axes or ask.request.axes
        if ask.source.whole is whole:
            rows[tuple(ask.source.place[axis] for axis in axes)].append(ask)
    ordered = [rows[place] for place in sorted(rows)]
    tasks = _planned(plan, ordered)
    if analyze:
        measured = zip(tasks, map(_measure_blocks, ordered), strict=True)
        tasks = [replace(task, exec_stats=stats) for task, stats in measured]
    computed = sum(block.nbytes(block.shape) for block in blocks.values())
    counts = [whole.darr.numblocks[axis] for axis in axes]
    return ReadPlan(
        "general",
        f"{whole.reason}, so {format_bytes(computed)} of whole blocks will be computed",
        len(blocks),
        math.prod(whole.darr.numblocks),
        tuple(tasks),
        None,
        np.array([np.ravel_multi_index(place, counts) for place in rows], np.int64),
        math.prod(counts),
    )


def _measure_blocks(asks: Sequence[Ask]) -> ExecStats:
    """Compute some blocks. Only the work done in this process is counted."""
    blocks = {ask.source.key: ask.source for ask in asks}.values()
    shapes = [dask.delayed(np.shape)(block.whole.darr.blocks[block.place]) for block in blocks]
    wall, cpu = time.perf_counter(), time.process_time()
    with metered() as meter:
        # Older thread pools of dask do not pass the meter on.
        dask.compute(shapes, scheduler=get_scheduler() or "sync")
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return ExecStats(wall, cpu, meter.bytes_read, meter.chunks_decoded)

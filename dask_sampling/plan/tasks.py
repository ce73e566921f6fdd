"""Cuts sorted points into read tasks of equal cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_sampling.plan.request import Ints, run_bounds

# Seconds of work that make a task worth scheduling: while there are few, and beyond that.
_SHORT_TASK, _LONG_TASK = 0.004, 0.05
_FEW_TASKS = 48


@dataclass(frozen=True)
class ReadCost:
    """Rough seconds that a read spends on each group of chunks, and on each point.

    ``divisible`` data is uncompressed, so that a task may end at any point.
    """

    per_group: float
    per_point: float
    divisible: bool = False


@dataclass(frozen=True)
class TaskLimits:
    """How many tasks can run at once, and how many points one may return.

    Unless ``exact``, work too small to be worth sharing gets fewer tasks.
    """

    parallelism: int
    max_points: int
    exact: bool = False


def block_rows(count: int, limits: TaskLimits) -> int:
    """Return the rows of an output block. Blocks are even, and many come in whole rounds."""
    blocks = max(1, math.ceil(count / limits.max_points))
    if blocks > limits.parallelism:
        blocks = limits.parallelism * math.ceil(blocks / limits.parallelism)
    return max(1, math.ceil(count / blocks))


def split_tasks(
    groups: Ints, cost: ReadCost, limits: TaskLimits, breaks: Sequence[int] = ()
) -> Ints:
    """Return the bounds of read tasks over points with these ascending chunk groups.

    No group is split unless it is divisible, and a task passes ``max_points`` only with one group.
    ``breaks`` are the points at which output blocks begin. A group that two blocks share is a task
    of its own, so that no large result waits for a neighbouring block, and the sample can stream.
    """
    count = len(groups)
    is_little = count * (cost.per_group + cost.per_point) < 2 * _SHORT_TASK
    if is_little and 0 < count <= limits.max_points and not (limits.exact or breaks):
        return np.array([0, count])
    edges = np.arange(count + 1) if cost.divisible else run_bounds(groups)
    if not count:
        return edges
    cuts = {count, *edges[edges.searchsorted(breaks)].tolist()}
    cuts.update(edges[edges.searchsorted(breaks, side="right") - 1].tolist())
    if not breaks or len(breaks) + 1 < limits.parallelism:
        cuts.update(_equal_cuts(edges, cost, limits).tolist())
    bounds = [0]
    for stop in sorted(cuts):
        while bounds[-1] < stop:
            bounds.append(min(stop, _furthest_edge(edges, bounds[-1], limits.max_points)))
    return np.array(bounds)


def _equal_cuts(edges: Ints, cost: ReadCost, limits: TaskLimits) -> Ints:
    count = int(edges[-1])
    spent = np.arange(len(edges)) * cost.per_group + edges * cost.per_point
    tasks = limits.parallelism
    if not limits.exact:
        worthwhile = max(min(_FEW_TASKS, spent[-1] / _SHORT_TASK), spent[-1] / _LONG_TASK)
        tasks = max(1, min(tasks, int(worthwhile)))
    if count > tasks * limits.max_points:
        # Whole rounds of tasks, so that no core idles through the last one.
        tasks *= math.ceil(count / limits.max_points / tasks)
    tasks = min(tasks, len(edges) - 1)
    shares = spent[-1] * np.arange(1, tasks) / tasks
    cuts: Ints = edges[np.searchsorted((spent[1:] + spent[:-1]) / 2, shares)]
    return cuts


def _furthest_edge(edges: Ints, start: int, max_points: int) -> int:
    next_edge, beyond = edges.searchsorted((start, start + max_points), side="right")
    return int(edges[max(next_edge, beyond - 1)])

"""Cuts sorted points into read tasks of equal cost."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dask_sampling.plan.points import Ints, run_bounds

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


def split_tasks(groups: Ints, cost: ReadCost, limits: TaskLimits) -> Ints:
    """Return the bounds of read tasks over points with these ascending chunk groups.

    No group is split unless it is divisible, and a task passes ``max_points`` only with one group.
    """
    count = len(groups)
    is_little = count * (cost.per_group + cost.per_point) < 2 * _SHORT_TASK
    if is_little and 0 < count <= limits.max_points and not limits.exact:
        return np.array([0, count])
    edges = np.arange(count + 1) if cost.divisible else run_bounds(groups)
    if not count:
        return edges
    spent = np.arange(len(edges)) * cost.per_group + edges * cost.per_point
    tasks = limits.parallelism
    if not limits.exact:
        worthwhile = max(min(_FEW_TASKS, spent[-1] / _SHORT_TASK), spent[-1] / _LONG_TASK)
        tasks = max(1, min(tasks, int(worthwhile)))
    if count > tasks * limits.max_points:
        # Whole rounds of tasks, so that no core idles through the last one.
        tasks *= math.ceil(count / limits.max_points / tasks)
    tasks = min(tasks, len(edges) - 1)
    if len(edges) > count:
        # Equal costs: cut as blocks are cut, so that a task can be a block without a copy.
        cuts = np.arange(0, count, math.ceil(count / tasks))
    else:
        shares = spent[-1] * np.arange(1, tasks) / tasks
        cuts = edges[np.searchsorted((spent[1:] + spent[:-1]) / 2, shares)]
    bounds = [0]
    for stop in [*cuts.tolist(), count]:
        while bounds[-1] < stop:
            bounds.append(min(stop, _furthest_edge(edges, bounds[-1], limits.max_points)))
    return np.array(bounds)


def block_rows(count: int, max_rows: int, tasks: int) -> int:
    """Return the rows of an output block: as few even blocks as fit, or one for each task."""
    blocks = max(1, math.ceil(count / max_rows))
    if 1 < blocks <= tasks < 2 * blocks:
        blocks = tasks
    return max(1, math.ceil(count / blocks))


def _furthest_edge(edges: Ints, start: int, max_points: int) -> int:
    next_edge, beyond = edges.searchsorted((start, start + max_points), side="right")
    return int(edges[max(next_edge, beyond - 1)])

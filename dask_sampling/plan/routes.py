"""Routes the rows that read tasks return into the output blocks, in the caller's order."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dask_sampling.plan.request import Ints, run_bounds


@dataclass(frozen=True)
class Share:
    """The rows of one read task that an output block needs, distinct and ascending."""

    task: int
    rows: slice | Ints
    is_whole: bool


@dataclass(frozen=True)
class Route:
    """An output block is its shares end to end, indexed by ``order`` if there is one.

    Repeats are expanded by ``order``, so no row travels to a block twice.
    """

    size: int
    shares: list[Share]
    order: Ints | None


def block_starts(count: int, inverse: Ints | None, block_rows: int) -> list[int]:
    """Return the rows read at which later blocks begin, or none unless the output ascends."""
    if inverse is None:
        return list(range(block_rows, count, block_rows))
    ascends = count > block_rows and (inverse[1:] >= inverse[:-1]).all()
    return inverse[block_rows::block_rows].tolist() if ascends else []


def route_blocks(task_bounds: Ints, inverse: Ints | None, block_rows: int) -> list[Route]:
    """Return the route of each block. ``inverse`` places each output row among the rows read."""
    read = int(task_bounds[-1])
    total = read if inverse is None else len(inverse)
    if inverse is not None and total <= block_rows:
        return [Route(total, _span_shares(task_bounds, 0, read), inverse)]
    routes = []
    for start in range(0, total, block_rows):
        stop = min(start + block_rows, total)
        if inverse is None:
            routes.append(Route(stop - start, _span_shares(task_bounds, start, stop), None))
        else:
            needed, order = np.unique(inverse[start:stop], return_inverse=True)
            routes.append(Route(stop - start, _scattered_shares(task_bounds, needed), order))
    return routes


def _span_shares(task_bounds: Ints, start: int, stop: int) -> list[Share]:
    first, last = task_bounds.searchsorted((start, stop - 1), side="right") - 1
    shares = []
    for task in range(first, last + 1):
        low, high = task_bounds[task : task + 2].tolist()
        rows = slice(max(start, low) - low, min(stop, high) - low)
        shares.append(Share(task, rows, start <= low and high <= stop))
    return shares


def _scattered_shares(task_bounds: Ints, needed: Ints) -> list[Share]:
    tasks = task_bounds.searchsorted(needed, side="right") - 1
    bounds = run_bounds(tasks).tolist()
    shares = []
    for low, high in pairwise(bounds):
        task = int(tasks[low])
        is_whole = bool(high - low == task_bounds[task + 1] - task_bounds[task])
        shares.append(Share(task, needed[low:high] - task_bounds[task], is_whole))
    return shares

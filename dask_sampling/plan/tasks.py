"""Splits sorted boxes into read tasks of equal cost, and routes the results to output blocks."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dask_sampling.plan.request import Ints, run_bounds

# The least work, in seconds, that is worth a task: for the first _FEW_TASKS tasks, and for more.
_SHORT_TASK, _LONG_TASK = 0.004, 0.05
_FEW_TASKS = 48
_FEW_BLOCKS = 16


@dataclass(frozen=True)
class ReadCost:
    """Rough seconds that a read spends on each group of chunks, and on each box.

    ``divisible`` data is uncompressed, so that a task may end at any box.
    """

    per_group: float
    per_box: float
    divisible: bool = False


@dataclass(frozen=True)
class Work:
    """The work of reading one source: each box's chunk group, the cost, and a box's bytes."""

    groups: Ints
    cost: ReadCost
    box_bytes: int


@dataclass(frozen=True)
class TaskLimits:
    """How many tasks can run at once, and how much one may return.

    Unless ``exact``, work too small to be worth sharing gets fewer tasks.
    """

    parallelism: int
    max_bytes: int
    exact: bool = False


def block_rows(count: int, row_bytes: int, limits: TaskLimits) -> int:
    """Return how many rows an output block gets.

    Blocks are equally large. If there are more than can run at once, their number is a multiple of
    the parallelism.
    """
    blocks = max(1, math.ceil(count / max(1, limits.max_bytes // max(1, row_bytes))))
    if blocks > limits.parallelism:
        blocks = limits.parallelism * math.ceil(blocks / limits.parallelism)
    return max(1, math.ceil(count / blocks))


def split_tasks(
    works: Sequence[Work], limits: TaskLimits, breaks: Collection[int] = (), blocks: int = 1
) -> Ints:
    """Return the bounds of read tasks over the boxes of all the works, end to end.

    No group is split unless it is divisible, and a task passes ``max_bytes`` only with one group.
    ``breaks`` are the boxes at which one of the output ``blocks`` begins or ends. A group that two
    blocks share is a task of its own, so that no large result waits for a neighbouring block, and
    the sample can stream.
    """
    count = sum(len(work.groups) for work in works)
    if not count:
        return np.zeros(1, np.int64)
    seconds = sum(len(work.groups) * (work.cost.per_group + work.cost.per_box) for work in works)
    fits = sum(len(work.groups) * work.box_bytes for work in works) <= limits.max_bytes
    if seconds < 2 * _SHORT_TASK and fits and not (limits.exact or breaks):
        return np.array([0, count])
    places = _CutPoints.of(works)
    cuts = {len(places.boxes) - 1, *places.boxes.searchsorted(list(breaks)).tolist()}
    cuts.update((places.boxes.searchsorted(list(breaks), side="right") - 1).tolist())
    if blocks == 1 or blocks < limits.parallelism:
        cuts.update(places.equal_cuts(limits).tolist())
    bounds = [0]
    for stop in sorted(cuts):
        while bounds[-1] < stop:
            bounds.append(min(stop, places.furthest(bounds[-1], limits.max_bytes)))
    return places.boxes[bounds]


@dataclass(frozen=True)
class _CutPoints:
    """The points at which a task may end, with the total boxes, seconds and bytes before each."""

    boxes: Ints
    seconds: np.ndarray
    nbytes: Ints

    @classmethod
    def of(cls, works: Sequence[Work]) -> _CutPoints:
        boxes, seconds, nbytes = [np.zeros(1, np.int64)], [np.zeros(1)], [np.zeros(1, np.int64)]
        for work in works:
            cost, steps = work.cost, np.arange(1, len(work.groups) + 1)
            ends = steps if cost.divisible else run_bounds(work.groups)[1:]
            boxes.append(ends + boxes[-1][-1])
            spent = steps[: len(ends)] * cost.per_group + ends * cost.per_box
            seconds.append(spent + seconds[-1][-1])
            nbytes.append(ends * work.box_bytes + nbytes[-1][-1])
        return cls(np.concatenate(boxes), np.concatenate(seconds), np.concatenate(nbytes))

    def equal_cuts(self, limits: TaskLimits) -> Ints:
        spent, tasks = self.seconds, limits.parallelism
        if not limits.exact:
            worthwhile = max(min(_FEW_TASKS, spent[-1] / _SHORT_TASK), spent[-1] / _LONG_TASK)
            tasks = max(1, min(tasks, int(worthwhile)))
        # Use a multiple of the number of parallel tasks, so that no core is idle at the end.
        tasks *= max(1, math.ceil(self.nbytes[-1] / limits.max_bytes / tasks))
        tasks = min(tasks, len(spent) - 1)
        shares = spent[-1] * np.arange(1, tasks) / tasks
        cuts: Ints = np.searchsorted((spent[1:] + spent[:-1]) / 2, shares)
        return cuts

    def furthest(self, start: int, max_bytes: int) -> int:
        beyond = self.nbytes.searchsorted(self.nbytes[start] + max_bytes, side="right")
        return max(start + 1, int(beyond) - 1)


@dataclass(frozen=True)
class Share:
    """The rows, distinct and ascending, that are taken from the task result number ``result``."""

    result: int
    rows: slice | Ints
    is_whole: bool


@dataclass(frozen=True)
class Route:
    """How to collect the requested rows: concatenate ``shares``, then index by any ``order``.

    Repeats are expanded by ``order``, so no row travels to one place twice.
    """

    shares: list[Share]
    order: Ints | None


def route(
    held: Sequence[int], inverse: Ints | None, asked: Sequence[int], first: int
) -> list[Route]:
    """Return a route for each range of requested rows. ``asked`` holds the ranges' bounds.

    The task results are numbered from ``first``, and ``held`` gives the bounds of the distinct rows
    in each. ``inverse`` gives the position of each requested row among those distinct rows.
    """
    if inverse is None:
        return [Route(_span_shares(held, *span, first), None) for span in pairwise(asked)]
    if len(asked) == 2:
        return [Route(_span_shares(held, 0, held[-1], first), inverse)]
    routes = []
    for start, stop in pairwise(asked):
        needed, order = np.unique(inverse[start:stop], return_inverse=True)
        routes.append(Route(_scattered_shares(held, needed, first), order))
    return routes


def deal(held: Sequence[int], inverse: Ints, asked: Sequence[int]) -> list[list[Route]]:
    """Return the rounds of routes that take ascending rows to the blocks of a shuffled sample.

    In a single round, every result would send rows to every block, which takes quadratically many
    tasks. So if there are many blocks, they are grouped. A first round collects each group's rows,
    still ascending, and a second round hands them to the group's blocks.
    """
    blocks = len(asked) - 1
    if blocks <= _FEW_BLOCKS:
        return [route(held, inverse, asked, 0)]
    needed, places, between = [], [], [0]
    for start, stop in pairwise([*asked[: -1 : math.isqrt(blocks)], asked[-1]]):
        own, order = np.unique(inverse[start:stop], return_inverse=True)
        first, end = between[-1], between[-1] + len(own)
        needed.append(own)
        places.append(order + first)
        between += [*range(first + asked[1], end, asked[1]), end]
    return [
        route(held, np.concatenate(needed), between, 0),
        route(between, np.concatenate(places), asked, 0),
    ]


def _span_shares(held: Sequence[int], start: int, stop: int, first: int) -> list[Share]:
    shares = []
    for result in range(bisect_right(held, start) - 1, bisect_right(held, stop - 1)):
        low, high = held[result : result + 2]
        rows = slice(max(start, low) - low, min(stop, high) - low)
        shares.append(Share(first + result, rows, start <= low and high <= stop))
    return shares


def _scattered_shares(held: Sequence[int], needed: Ints, first: int) -> list[Share]:
    results = np.searchsorted(held, needed, side="right") - 1
    shares = []
    for low, high in pairwise(run_bounds(results).tolist()):
        result = int(results[low])
        is_whole = high - low == held[result + 1] - held[result]
        shares.append(Share(first + result, needed[low:high] - held[result], is_whole))
    return shares

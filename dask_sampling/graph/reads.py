"""Plans the read tasks of a sample, and the routes from their results to its output blocks.

All requests on one leaf are sorted together, so that each of its chunks is read by one task.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from dask_sampling.plan.request import Ints, Request
from dask_sampling.plan.tasks import Route, TaskLimits, Work, route, split_tasks
from dask_sampling.sources.source import Ask, Leaf

#: The number of an output block, and the number of one of that block's asks.
AskNumber = tuple[int, int]


@dataclass(frozen=True)
class Demand:
    """The distinct boxes of one size and region that are asked of a leaf, in reading order."""

    #: The leaf that was asked, and that leaf with the grid that this request needs.
    asked: Leaf
    leaf: Leaf
    request: Request
    #: The position in ``request`` of each box of the concatenated asks, or ``None`` if nothing
    #: moved.
    inverse: Ints | None
    askers: list[AskNumber]
    #: The index at which each ask's boxes begin, followed by the total number of boxes.
    bounds: list[int]
    annotations: Mapping[str, Any] | None

    @classmethod
    def of(cls, asks: Mapping[AskNumber, Ask]) -> Demand:
        first, requests = next(iter(asks.values())), [ask.request for ask in asks.values()]
        joined = Request.joined(requests)
        leaf = first.source.for_request(joined)
        request, inverse = leaf.grid.sort(joined)
        if not request.axes and len(requests) > 1:
            inverse = np.zeros(len(requests), np.int64)
        bounds = [0, *accumulate(map(len, requests))]
        return cls(first.source, leaf, request, inverse, list(asks), bounds, first.annotations)

    def spans(self) -> list[tuple[int, int]]:
        """Return for each ask where its boxes begin and end among the distinct ones."""
        if self.inverse is None:
            return list(pairwise(self.bounds))
        lows = np.minimum.reduceat(self.inverse, self.bounds[:-1])
        highs = np.maximum.reduceat(self.inverse, self.bounds[:-1]) + 1
        return list(zip(lows.tolist(), highs.tolist(), strict=True))


@dataclass(frozen=True)
class Reads:
    demands: list[Demand]
    #: What each read task asks.
    tasks: list[list[Ask]]
    #: The route to each ask's answer. Routes number the answers of all tasks consecutively.
    routes: dict[AskNumber, Route]

    @classmethod
    def plan(cls, asks: Mapping[AskNumber, Ask], limits: TaskLimits) -> Reads:
        alike: dict[Hashable, dict[AskNumber, Ask]] = defaultdict(dict)
        for number, ask in asks.items():
            request = ask.request
            key = id(ask.source), request.axes, request.others(request.starts), request.size
            alike[key, id(ask.annotations)][number] = ask
        demands = list(map(Demand.of, alike.values()))
        firsts = [0, *accumulate(len(demand.request) for demand in demands)]
        blocks = len({block for block, _ in asks})
        breaks = _breaks(demands, firsts) if blocks > 1 else set()
        # A task has one set of annotations.
        for (before, after), first in zip(pairwise(demands), firsts[1:], strict=False):
            if before.annotations != after.annotations:
                breaks.add(first)
        works = [work_of(demand.leaf, demand.request) for demand in demands]
        cuts = split_tasks(works, limits, breaks, blocks).tolist()
        tasks: list[list[Ask]] = [[] for _ in cuts[1:]]
        routes: dict[AskNumber, Route] = {}
        answers = 0
        for demand, (low, high) in zip(demands, pairwise(firsts), strict=True):
            first, beyond = bisect_right(cuts, low) - 1, bisect_left(cuts, high)
            held = [0, *(cut - low for cut in cuts[first + 1 : beyond]), high - low]
            requests = [demand.request[start:stop] for start, stop in pairwise(held)]
            leaves = demand.leaf.for_tasks(requests)
            for task, own in enumerate(zip(leaves, requests, strict=True), first):
                tasks[task].append(Ask(*own, demand.annotations))
            found = route(held, demand.inverse, demand.bounds, answers)
            routes.update(zip(demand.askers, found, strict=True))
            answers += len(requests)
        return cls(demands, tasks, routes)


def work_of(leaf: Leaf, request: Request) -> Work:
    return Work(leaf.grid.groups(request), leaf.cost(request), leaf.nbytes(request.size))


def _breaks(demands: Sequence[Demand], firsts: Sequence[int]) -> set[int]:
    """Return the boxes at which an output block's range begins or ends, across all demands."""
    begins, ends = set(), set()
    for demand, first in zip(demands, firsts, strict=False):
        for (block, _), (low, high) in zip(demand.askers, demand.spans(), strict=True):
            begins.add((block, first + low))
            ends.add((block, first + high))
    # A block whose boxes continue in the next leaf needs no break between the two.
    return {box for _, box in begins ^ ends}

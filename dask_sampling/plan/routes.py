"""Routes the rows that tasks return to those who asked for them, in the order of asking."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dask_sampling.plan.request import Ints, run_bounds


@dataclass(frozen=True)
class Share:
    """Distinct and ascending rows of one of the results that there are to draw on."""

    result: int
    rows: slice | Ints
    is_whole: bool


@dataclass(frozen=True)
class Route:
    """The rows that were asked for are these shares end to end, indexed by ``order`` if any.

    Repeats are expanded by ``order``, so no row travels to one place twice.
    """

    shares: list[Share]
    order: Ints | None


def route(
    held: Sequence[int], inverse: Ints | None, asked: Sequence[int], first: int
) -> list[Route]:
    """Return the route of each stretch of rows between the bounds ``asked``.

    Results, numbered from ``first``, hold the distinct rows between the bounds ``held``, and
    ``inverse`` places each row that is asked for among those.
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

"""Cutting every cluster into parts, in whole rows, so that the parts' totals come out right.

A table has a row for each part and a column for each cluster. All arithmetic on counts is exact.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.priority import priorities, uniforms

PartCounts = NDArray[np.int64]


def cut(sizes: NDArray[np.int64], fractions: Sequence[Fraction]) -> PartCounts:
    """Cut every size on its own at the running sums of ``fractions``, rounding half up.

    Where a size allows one for each positive fraction, each gets at least one.
    """
    counts = np.zeros((len(fractions), len(sizes)), np.int64)
    later = sum(fraction > 0 for fraction in fractions)
    least = (sizes >= later).astype(np.int64)
    exact, reached, taken = sizes.astype(object), Fraction(0), np.zeros_like(sizes)
    for at, fraction in enumerate(fractions):
        if fraction:
            later, reached = later - 1, reached + fraction
            edge = (2 * reached.numerator * exact + reached.denominator) // (
                2 * reached.denominator
            )
            counts[at] = np.clip(
                edge.astype(np.int64) - taken, least, sizes - taken - later * least
            )
            taken += counts[at]
    return counts


def cut_to_totals(
    sizes: NDArray[np.int64], fractions: Sequence[Fraction], key: NDArray[np.uint64]
) -> PartCounts:
    """Cut every size so that each part's total is its fraction of all rows, rounded.

    Many small clusters that are rounded alike would shift the totals. Then ``key`` decides which
    are rounded up, each with the chance that keeps its expected count at its share.
    """
    counts, total = cut(sizes, fractions), int(sizes.sum())
    if _are_rounded(counts.sum(axis=1).tolist(), fractions, total):
        return counts
    # The rows that no part takes are one more part, which needs no row of any cluster.
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    weights = np.array([int(each * scale) for each in [*fractions, 1 - sum(fractions)]], object)
    needs_one = np.append(weights[:-1] > 0, False)[:, None]
    least = needs_one & (sizes >= needs_one.sum())
    quotas = np.multiply.outer(weights, sizes.astype(object))
    counts = round_at_random(quotas, sizes, least, key)

    targets = _rounded_totals(fractions, total)
    tie_breaks = priorities(key, len(sizes) + np.arange(len(sizes)))
    floors, ceilings = (quotas // scale).astype(np.int64), (-(-quotas // scale)).astype(np.int64)
    _move_towards(targets, counts, np.maximum(floors, least), ceilings, tie_breaks)
    # If that is not enough, a share that is a whole number may be missed by one row.
    is_used = (weights > 0)[:, None]
    _move_towards(
        targets, counts, np.maximum(ceilings - 1, least), (floors + 1) * is_used, tie_breaks
    )
    return counts[:-1]


def round_at_random(
    weights: NDArray[Any], sizes: NDArray[np.int64], least: NDArray[Any], key: NDArray[np.uint64]
) -> PartCounts:
    """Share each size among the parts by its column of ``weights``, giving each part its ``least``.

    A count is rounded up with a chance equal to its fractional part.
    """
    weights, scale = weights.astype(object), np.maximum(weights.sum(axis=0), 1).astype(object)
    quotas = weights * sizes.astype(object)
    rest = (quotas % scale / scale).astype(np.float64)
    counts = (quotas // scale).astype(np.int64)
    rest[counts < least] = 0
    counts = np.maximum(counts, least)
    while (over := np.flatnonzero(counts.sum(axis=0) > sizes)).size:
        # If the minimum counts push a cluster over its size, take a row from the part that has
        # most.
        counts[(counts - least)[:, over].argmax(axis=0), over] -= 1
    # Systematic sampling: evenly spaced points, from a random start, fall on the fractional parts.
    edges = np.cumsum(rest, axis=0)
    edges = edges / edges[-1].clip(1e-300) * (sizes - counts.sum(axis=0))
    points = np.ceil(edges - uniforms(key, np.arange(len(sizes)))).astype(np.int64)
    return np.asarray(counts + np.diff(points, axis=0, prepend=0))


def _rounded_totals(fractions: Sequence[Fraction], total: int) -> NDArray[np.int64]:
    """Return each part's rows, and last the rows that no part takes."""
    exact = [fraction * total for fraction in fractions]
    totals = [math.floor(each + Fraction(1, 2)) for each in exact]
    while (over := sum(totals) - total) > 0 or (over and sum(fractions) == 1):
        step = -1 if over > 0 else 1
        totals[max(range(len(exact)), key=lambda at: (exact[at] - totals[at]) * step)] += step
    return np.array([*totals, total - sum(totals)])


def _are_rounded(totals: list[int], fractions: Sequence[Fraction], total: int) -> bool:
    def worst_miss(counts: list[int]) -> Fraction:
        return max(abs(n - each * total) for n, each in zip(counts, fractions, strict=True))

    can_all_be_nearest = 2 * worst_miss(_rounded_totals(fractions, total)[:-1].tolist()) <= 1
    return 2 * worst_miss(totals) <= 1 if can_all_be_nearest else worst_miss(totals) < 1


def _move_towards(
    targets: NDArray[np.int64],
    counts: PartCounts,
    low: PartCounts,
    high: PartCounts,
    tie_breaks: NDArray[np.uint64],
) -> None:
    """Move rows between parts until their totals are the ``targets``, or the bounds allow no more.

    A part that cannot give to another directly may do so by way of a third.
    """
    order = np.argsort(tie_breaks)
    while True:
        surplus = counts.sum(axis=1) - targets
        can_give, can_take = (counts > low)[:, order], (counts < high)[:, order]
        routes = (can_give.astype(float) @ can_take.T.astype(float)).astype(np.int64)
        path = _shortest_path(routes > 0, surplus)
        if not path:
            return
        steps = list(pairwise(path))
        amount = min(surplus[path[0]], -surplus[path[-1]], *(routes[step] for step in steps))
        for giver, taker in steps:
            clusters = order[can_give[giver] & can_take[taker]][:amount]
            counts[giver, clusters] -= 1
            counts[taker, clusters] += 1


def _shortest_path(is_open: NDArray[np.bool_], surplus: NDArray[np.int64]) -> list[int]:
    """Return the parts on a way from one with too many rows to one with too few, if any."""
    paths = deque([part] for part in np.flatnonzero(surplus > 0).tolist())
    reached = surplus > 0
    while paths:
        path = paths.popleft()
        if surplus[path[-1]] < 0:
            return path
        onward = is_open[path[-1]] & ~reached
        reached |= onward
        paths.extend([*path, part] for part in np.flatnonzero(onward).tolist())
    return []

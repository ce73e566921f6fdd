"""The "nested" strategy: rows are shared equally over each label column in turn."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.priority import order_within, priorities

Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    """Sorted clusters as the leaves of a tree that has a level for each label column."""

    #: For each level, the position of the first cluster under each of its nodes.
    levels: tuple[NDArray[np.intp], ...]
    #: The distinct values of the first column.
    first_values: NDArray[Any]

    @classmethod
    def of(cls, clusters: NDArray[Any]) -> Tree:
        paths = [label if isinstance(label, tuple) else (label,) for label in clusters.tolist()]
        levels = []
        for depth in range(1, max(map(len, paths)) + 1):
            is_new = [a[:depth] != b[:depth] for a, b in pairwise(paths)]
            levels.append(np.flatnonzero([True, *is_new]))
        return cls(tuple(levels), np.fromiter((paths[at][0] for at in levels[0]), object))

    def first_totals(self, sizes: Counts) -> Counts:
        """Add up the clusters that share a value of the first column."""
        return np.add.reduceat(sizes, self.levels[0])

    def leaf_weights(self) -> list[int]:
        """Return the clusters' shares when none is capped, as whole numbers."""
        divisors = np.ones(1, object)
        for depth in range(len(self.levels)):
            parent = self._parents(depth)
            divisors = (divisors * np.bincount(parent).astype(object))[parent]
        common = math.lcm(*set(divisors))
        return [common // divisor for divisor in divisors]

    def share_out(self, caps: Counts, wanted: int, key: NDArray[np.uint64]) -> Counts:
        """Share ``wanted`` rows among the clusters. ``key`` decides which get the remainder."""
        total = np.array([min(wanted, int(caps.sum()))])
        return self.spread(caps, self._descend(caps, total, 0, key), key)

    def spread(self, caps: Counts, counts: Counts, key: NDArray[np.uint64]) -> Counts:
        """Share a count for each value of the first column among that value's clusters."""
        for depth in range(1, len(self.levels)):
            counts = self._descend(caps, counts, depth, key)
        return counts

    def _descend(self, caps: Counts, counts: Counts, depth: int, key: NDArray[np.uint64]) -> Counts:
        nodes = self.levels[depth]
        tie_breaks = priorities(key, nodes + depth * len(caps))
        return _share_equally(
            np.add.reduceat(caps, nodes), self._parents(depth), counts, tie_breaks
        )

    def _parents(self, depth: int) -> NDArray[np.intp]:
        above = self.levels[depth - 1] if depth else np.zeros(1, np.intp)
        return above.searchsorted(self.levels[depth], side="right") - 1


def _share_equally(
    caps: Counts, parent: NDArray[np.intp], totals: Counts, tie_breaks: NDArray[np.uint64]
) -> Counts:
    """Share each parent's total equally among its children, up to their caps.

    The children of one parent are adjacent in the arrays.
    """
    children = np.bincount(parent)
    starts = np.cumsum(children) - children
    rank = np.arange(len(caps)) - starts[parent]
    # A child gets its whole cap if the total is enough to give every sibling as many rows, or all
    # the rows that the sibling has.
    order = np.lexsort((caps, parent))
    below = np.cumsum(caps[order]) - caps[order]
    needed = below - below[starts][parent] + caps[order] * (children[parent] - rank)
    is_full = np.empty(len(caps), bool)
    is_full[order] = needed <= totals[parent]

    left = totals - np.add.reduceat(caps * is_full, starts)
    each, odd = np.divmod(left, np.bincount(parent[~is_full], minlength=len(totals)).clip(1))
    counts: Counts = np.where(is_full, caps, each[parent])
    counts[order_within(2 * parent + is_full, tie_breaks)] += rank < odd[parent]
    return counts

"""Assigns whole groups to the parts of a split.

This is a kind of bin packing, solved by local search: assign the groups at random, then move them
while that lowers the cost. If the result falls short and there are few groups, try every
assignment.

The goals, most important first, are that every part has every cluster, that every requested count
is met, and that each part has its ideal number of rows of each cluster.

A seed must always give the same split. So all costs are integers, the effort is limited by steps
and not by time, and no constant here may change.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.priority import GROUPS, order_within, priorities, stream_key
from dask_sampling.choose.rounding import cut

_RESTARTS = 16
_ROUNDS = 64
_MOVES_PER_ROUND = 256
# A survey computes the cost of every possible move of every group. The search tries no more pairs
# of moves or restarts after this many surveys, or after it has rated this many (group, cluster)
# cells, whichever comes first.
_SURVEYS = 3000
_CELLS = 20_000_000
_MOST_ASSIGNMENTS = 1 << 20


@dataclass(frozen=True)
class Holdings:
    """How many rows of each cluster each group holds, as sparse cells sorted by group."""

    group: NDArray[np.int64]
    cluster: NDArray[np.int64]
    rows: NDArray[np.int64]
    starts: NDArray[np.intp]
    group_of_row: NDArray[np.intp]

    @classmethod
    def of(cls, group: NDArray[Any], cluster: NDArray[Any], n_clusters: int) -> Holdings:
        """Count rows, and number the groups that have any from 0."""
        renumbered = (np.cumsum(np.bincount(group) > 0) - 1)[group]
        cells, rows = np.unique(renumbered * n_clusters + cluster, return_counts=True)
        groups, clusters = np.divmod(cells, n_clusters)
        return cls(groups, clusters, rows, np.flatnonzero(np.diff(groups, prepend=-1)), renumbered)

    def cells(self, group: int) -> slice:
        last = group + 1 == len(self.starts)
        return slice(self.starts[group], None if last else self.starts[group + 1])


@dataclass(frozen=True)
class PartTargets:
    """What each part should get.

    ``ideal`` is the number of rows, and ``wanted`` says whether any are needed, by part and
    cluster. ``is_count`` marks the parts that must reach the sum of their ideal rows.
    """

    ideal: NDArray[np.int64]
    wanted: NDArray[np.bool_]
    is_count: NDArray[np.bool_]

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        return np.asarray(self.ideal.sum(axis=1) * self.is_count)

    def costs(self, held: NDArray[np.int64], part: int | slice) -> NDArray[np.int64]:
        """Return the three terms of the cost, for each row of ``held`` if ``part`` held it."""
        wanted = self.wanted[part]
        return np.array(
            [
                (wanted & (held == 0)).sum(axis=1),
                np.maximum(self.counts[part] - (held * wanted).sum(axis=1), 0),
                np.maximum(self.ideal[part] - held, 0).sum(axis=1),
            ]
        )


class _Cost(NamedTuple):
    absent_clusters: int
    short_of_counts: int
    short_of_ideal: int


def assign_groups(holdings: Holdings, demand: PartTargets, seed: int) -> NDArray[np.intp]:
    """Return the part of each group."""
    if not len(holdings.starts):
        return np.empty(0, np.intp)
    search = _Search(holdings, demand)
    found = []
    for deal in range(_RESTARTS):
        places = np.arange(len(holdings.starts)) + deal * len(holdings.starts)
        search.deal(priorities(stream_key(seed, GROUPS), places))
        search.descend()
        if search.falls_short() and _is_small(holdings, demand):
            return _best_of_all(holdings, demand, search.priority)
        while search.may_improve() and search.try_two_moves():
            search.descend()
        found.append((search.cost(), search.part.copy()))
        if not search.may_improve():
            break
    return min(found, key=lambda attempt: attempt[0])[1]


def _is_small(holdings: Holdings, demand: PartTargets) -> bool:
    (n_parts, n_clusters), n_groups = demand.ideal.shape, min(len(holdings.starts), 64)
    return bool(max(n_parts**n_groups, 2**n_groups * n_clusters // 4) <= _MOST_ASSIGNMENTS)


def _best_of_all(
    holdings: Holdings, demand: PartTargets, priority: NDArray[np.uint64]
) -> NDArray[np.intp]:
    """Rate every assignment. A set of groups is a bit mask, whose bits are in priority order."""
    (n_parts, n_clusters), order = demand.ideal.shape, np.argsort(priority)
    table = np.zeros((len(order), n_clusters), np.int64)
    table[holdings.group, holdings.cluster] = holdings.rows
    held = np.zeros((1, n_clusters), np.int64)
    for rows in table[order]:
        held = np.concatenate([held, held + rows])
    costs = np.zeros((3, n_parts ** len(order)), np.int64)
    for part in range(n_parts):
        sets = np.zeros(1, np.intp)
        for bit in range(len(order)):
            sets = np.concatenate([sets | ((to == part) << bit) for to in range(n_parts)])
        costs += demand.costs(held, part)[:, sets]
    best = np.arange(costs.shape[1])
    for term in costs:
        best = best[term[best] == term[best].min()]
    return np.asarray(best[0] // n_parts ** np.argsort(order) % n_parts)


class _Search:
    """One assignment of groups to parts, and the moves that improve it."""

    def __init__(self, holdings: Holdings, demand: PartTargets) -> None:
        self.holdings, self.demand = holdings, demand
        n_parts, n_clusters = demand.ideal.shape
        self.spread = np.bincount(holdings.cluster, minlength=n_clusters)
        self.unavoidable = (
            int(np.maximum(demand.wanted.sum(axis=0) - self.spread, 0).sum()),
            max(int(demand.counts.sum() - holdings.rows.sum()), 0),
        )
        self.surveys_left = min(_SURVEYS, _CELLS // (len(holdings.rows) * n_parts))
        # How many rows of each cell, and of each group, each part could use.
        self.usable = demand.wanted[:, holdings.cluster] * holdings.rows
        self.group_rows = np.add.reduceat(self.usable, holdings.starts, axis=1)

    def deal(self, priority: NDArray[np.uint64]) -> None:
        """Make a random first assignment.

        Groups with the same rarest cluster are divided among the parts in proportion to their
        shares.
        """
        holdings, n_clusters = self.holdings, len(self.spread)
        rarity = self.spread[holdings.cluster] * n_clusters + holdings.cluster
        rarest = np.minimum.reduceat(rarity, holdings.starts) % n_clusters
        shares = np.maximum(self.demand.ideal.sum(axis=1), self.demand.wanted.any(axis=1)).tolist()
        dealt = cut(np.bincount(rarest), [Fraction(share, sum(shares)) for share in shares]).T
        self.priority = priority
        self.part = np.empty(len(priority), np.intp)
        self.part[order_within(rarest, priority)] = np.repeat(
            np.tile(np.arange(len(shares)), len(dealt)), dealt.ravel()
        )
        self.held = np.zeros_like(self.demand.ideal)
        np.add.at(self.held, (self.part[holdings.group], holdings.cluster), holdings.rows)

    def cost(self) -> _Cost:
        return _Cost(*self.demand.costs(self.held, slice(None)).sum(axis=1).tolist())

    def falls_short(self) -> bool:
        """Tell whether a cluster or a count is lacking that another assignment might supply."""
        return self.cost()[:2] > self.unavoidable

    def may_improve(self) -> bool:
        return self.surveys_left > 0 and self.falls_short()

    def descend(self) -> None:
        """Make single moves until none helps."""
        cost = self.cost()
        for _ in range(_ROUNDS):
            before = cost
            for group, part in self._helpful_moves():
                origin = self._move(group, part)
                if (moved := self.cost()) < cost:
                    cost = moved
                else:
                    self._move(group, origin)
            if cost == before or (self.surveys_left <= 0 and not self.falls_short()):
                return

    def try_two_moves(self) -> bool:
        """Look for two moves, such as a swap, that supply what no single move can."""
        lacking = self.cost()[:2]
        for group in np.argsort(self.priority).tolist():
            for part in range(len(self.held)):
                if self.surveys_left <= 0:
                    return False
                if part == self.part[group]:
                    continue
                origin = self._move(group, part)
                if second := next(self._helpful_moves(), None):
                    second_origin = self._move(*second)
                    if self.cost()[:2] < lacking:
                        return True
                    self._move(second[0], second_origin)
                self._move(group, origin)
        return False

    def _move(self, group: int, part: int) -> int:
        cells, origin = self.holdings.cells(group), int(self.part[group])
        self.held[origin, self.holdings.cluster[cells]] -= self.holdings.rows[cells]
        self.held[part, self.holdings.cluster[cells]] += self.holdings.rows[cells]
        self.part[group] = part
        return origin

    def _helpful_moves(self) -> Iterator[tuple[int, int]]:
        """Yield the moves that would lower the cost as things stand, the best first."""
        self.surveys_left -= 1
        absent, short, off = changes = self._survey()
        helps = np.where(absent != 0, absent, np.where(short != 0, short, off)) < 0
        parts, groups = np.nonzero(helps)
        order = np.lexsort((self.priority[groups], *changes[::-1, parts, groups]))
        best = order[:_MOVES_PER_ROUND]
        return zip(groups[best].tolist(), parts[best].tolist(), strict=True)

    def _survey(self) -> NDArray[np.int64]:
        """Return the change in each term of the cost, by destination and group."""
        holdings, groups = self.holdings, np.arange(len(self.part))
        # A group leaves its own part and joins any other.
        sign = np.where(np.arange(len(self.held))[:, None] == self.part, -1, 1)
        held, ideal = self.held[:, holdings.cluster], self.demand.ideal[:, holdings.cluster]
        after = held + sign[:, holdings.group] * holdings.rows
        absent = (self.usable > 0) * ((after == 0).astype(np.int64) - (held == 0))
        off = np.maximum(ideal - after, 0) - np.maximum(ideal - held, 0)
        gap = (self.demand.counts - (self.held * self.demand.wanted).sum(axis=1))[:, None]
        changes = np.stack(
            [
                np.add.reduceat(absent, holdings.starts, axis=1),
                np.maximum(gap - sign * self.group_rows, 0) - np.maximum(gap, 0),
                np.add.reduceat(off, holdings.starts, axis=1),
            ]
        )
        changes += changes[:, self.part, groups][:, None, :]
        changes[:, self.part, groups] = 0
        return changes

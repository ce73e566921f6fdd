"""Decides which cluster supplies each position of the endless sequence behind batches.

Any position can be computed directly, without generating the earlier ones.

A cluster has its ``j``-th turn at the time ``(j + phase) / share``, with a phase in [0, 1), and
turns are taken in order of time. So no cluster is ever a whole turn from its share of the time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.draw import ranks
from dask_sampling.choose.priority import priorities, uniforms

#: The last position that is supported. Beyond it, float times could not tell positions apart.
FARTHEST = 10**14

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class _Tier:
    """Clusters of similar weight that take turns.

    If there are tiers of lower weight, one extra share at the end stands for all of them.
    """

    clusters: NDArray[np.intp]
    shares: NDArray[np.float64]
    phases: NDArray[np.float64]
    #: Which shares get a new phase at each turn, from their own key.
    is_random: NDArray[np.bool_] | None = None
    keys: NDArray[np.uint64] | None = None

    def between(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """Return whose turn it is at these places, and how many turns each had had before."""
        # By the time t, between t - k and t + k turns are due. Rounding may move each by one.
        margin = len(self.shares) + 1
        first, last = self._due_before(start - margin), self._due_before(stop + margin)
        whose = np.repeat(np.arange(len(first)), last - first)
        turn = first[whose] + ranks(last - first)
        order = np.argsort(self._times(whose, turn), kind="stable")
        order = order[start - first.sum() : stop - first.sum()]
        return whose[order], turn[order]

    def _due_before(self, time: int) -> Ints:
        every = np.arange(len(self.shares))
        taken = (time * self.shares - 1).astype(np.int64).clip(0)
        while (due := self._times(every, taken) < time).any():
            taken += due
        return taken

    def _times(self, whose: Ints, turn: Ints) -> NDArray[np.float64]:
        phases = self.phases[whose]
        if self.keys is not None and self.is_random is not None:
            phases = np.where(self.is_random[whose], uniforms(self.keys[whose], turn), phases)
        return np.asarray((turn + phases) / self.shares[whose])


@dataclass(frozen=True)
class Turns:
    """The order of the clusters in one rank's batches."""

    tiers: tuple[_Tier, ...]

    @classmethod
    def of(cls, weights: NDArray[Any], batch_size: int, key: NDArray[np.uint64]) -> Turns:
        """Take turns in a fixed order if each cluster is due a row per batch, else at random."""
        # A weight such as 1/3 has been rounded, and may fall short of its row by a hair.
        is_rare = weights * batch_size * (10**12 + 1) < weights.sum() * 10**12
        if is_rare.any():
            keys = priorities(key, np.arange(len(weights)))
            return cls(tuple(_random_tiers(weights, is_rare.astype(bool), keys)))
        every = np.arange(len(weights))
        return cls((_Tier(every, _shares(weights), (every + 0.5) / len(weights)),))

    def between(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """Return the cluster at each of these places, and how many turns it had had before."""
        clusters, turns = np.empty((2, stop - start), np.int64)
        places = np.arange(stop - start)
        for tier in self.tiers:
            whose, turn = tier.between(start, stop)
            clusters[places], turns[places] = tier.clusters.take(whose, mode="clip"), turn
            lighter = np.flatnonzero(whose == len(tier.clusters))
            if not len(lighter):
                break
            places, start, stop = places[lighter], int(turn[lighter[0]]), int(turn[lighter[-1]]) + 1
        return clusters, turns


def _random_tiers(
    weights: NDArray[Any], is_rare: NDArray[np.bool_], keys: NDArray[np.uint64]
) -> Iterator[_Tier]:
    """Yield tiers of clusters of similar weight, heaviest first.

    In a single tier, the random surpluses of many light clusters could add up, and push a heavy
    cluster far from its share. With tiers, a heavy cluster competes with all lighter ones as if
    they were one cluster, whose turns are evenly spaced.
    """
    left = np.arange(len(weights))
    while len(left):
        is_heavy = (3 * weights[left] > 2 * weights[left].max()).astype(bool)
        own, left = left[is_heavy], left[~is_heavy]
        count = len(own) + bool(len(left))
        yield _Tier(
            own,
            _shares(np.append(weights[own], np.array([weights[left].sum()], object))[:count]),
            np.append(uniforms(keys[own], np.zeros_like(own)), 0.5)[:count],
            np.append(is_rare[own], False)[:count],
            np.append(keys[own], np.uint64(0))[:count],
        )


def _shares(weights: NDArray[Any]) -> NDArray[np.float64]:
    # Shares are divided by, so one that would underflow to zero is clipped.
    return np.asarray(weights / weights.sum(), np.float64).clip(1e-290)

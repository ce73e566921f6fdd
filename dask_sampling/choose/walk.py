"""The endless sequence of rows behind batches, in which every cluster keeps its share.

Two things decide the sequence: which cluster's turn it is, and which row that cluster gives next.
Neither depends on how many rows are asked for at a time, and both can be computed for any position
without generating the earlier ones.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.draw import ClusterIndex, Rows, limits_of, ranks, sieve_rows
from dask_sampling.choose.priority import (
    FIRST_EPOCH,
    REPLACEMENT,
    TURNS,
    order_within,
    priorities,
    stream_key,
    uniforms,
)
from dask_sampling.choose.rounds import Rounds
from dask_sampling.choose.turns import Turns
from dask_sampling.choose.weighted import WithReplacement

# From this many rows, sorting a cluster by itself is quicker than sorting it among others.
_SORTED_ALONE = 512
# Such a cluster is sorted only in part: this many times more rows than are needed now, and at least
# 1 / _AHEAD of all its rows.
_AHEAD = 32
_TURNS_AT_ONCE = 1 << 18


class Walk:
    """The sequence of rows for one rank.

    Each cluster gives its rows in order of priority, with new priorities each time they are used
    up. Its ``j``-th turn takes position ``j × world_size + rank`` in that order.

    With ``per_cluster``, a turn is that many rows. With ``replacing``, each row is drawn anew.
    """

    def __init__(
        self,
        members: ClusterIndex,
        weights: NDArray[Any],
        seed: int,
        size: int,
        rank: int,
        world_size: int,
        per_cluster: int | None = None,
        replacing: WithReplacement | None = None,
    ) -> None:
        self._members, self._seed, self._size = members, seed, size
        self._rank, self._world_size, self._live = rank, world_size, np.flatnonzero(weights)
        self._per_turn, self._replacing = per_cluster or 1, replacing
        key, turns_in_batch = stream_key(seed, TURNS + rank), size // self._per_turn
        self._turns: Turns | Rounds = (
            Rounds(len(self._live), turns_in_batch, key)
            if per_cluster
            else Turns.of(weights[self._live], size, key)
        )
        # Each cluster's first `_known` rows in its latest epoch, laid out as in the index.
        self._order = np.empty_like(members.rows)
        self._epoch, self._known = np.full(len(weights), -1), members.sizes.copy()

    def batches(self, numbers: range) -> Rows:
        """Return these batches, end to end. The numbers ascend."""
        size, parts = self._size // self._per_turn, []
        together = max(_TURNS_AT_ONCE // (size * numbers.step), 1)
        for at in range(0, len(numbers), together):
            some = numbers[at : at + together]
            turns = self._turns.between(some[0] * size, (some[-1] + 1) * size)
            parts.append([each.reshape(-1, size)[:: some.step].ravel() for each in turns])
        return self._rows(*map(np.concatenate, zip(*parts, strict=True)))

    def _rows(self, live: NDArray[np.intp], turn: NDArray[np.int64]) -> Rows:
        cluster, count = self._live[live], self._per_turn
        step, sizes = turn * self._world_size + self._rank, self._members.sizes[cluster]
        if count > 1:
            step = np.add.outer(step * count, np.arange(count)).ravel()
            # The rows of a turn come from one shuffle, so they differ. Its last few go unused.
            sizes = np.repeat(np.where(sizes < count, sizes, sizes - sizes % count), count)
            cluster = np.repeat(cluster, count)
        if self._replacing is not None:
            keys = priorities(stream_key(self._seed, REPLACEMENT), cluster)
            return Rows(self._replacing.rows(cluster, uniforms(keys, step)), cluster)
        epoch, offset = np.divmod(step, sizes)
        rows = self._order[self._members.starts[cluster] + offset].astype(np.int64)
        fresh = np.flatnonzero((epoch != self._epoch[cluster]) | (offset >= self._known[cluster]))
        if len(fresh):
            rows[fresh] = self._shuffled(cluster[fresh], epoch[fresh], offset[fresh])
        return Rows(rows, cluster)

    def _shuffled(
        self, cluster: NDArray[Any], epoch: NDArray[Any], offset: NDArray[Any]
    ) -> NDArray[Any]:
        """Shuffle each cluster once for every epoch that it is in, and keep its last order."""
        earliest = np.full(len(self._epoch), epoch.max())
        np.minimum.at(earliest, cluster, epoch)
        since = epoch - earliest[cluster]
        _, first, lap = np.unique(
            cluster * (since.max() + 1) + since, return_index=True, return_inverse=True
        )
        clusters, epochs = cluster[first], epoch[first]
        starts, sizes = self._members.starts[clusters], self._members.sizes[clusters]
        keys = stream_key(self._seed, FIRST_EPOCH + epochs)
        is_last = np.append(clusters[1:] != clusters[:-1], True)
        self._epoch[clusters[is_last]] = epochs[is_last]

        begins, small = np.cumsum(sizes) - sizes, sizes < _SORTED_ALONE
        shuffled = np.empty(sizes.sum(), self._order.dtype)
        needed = np.zeros(len(sizes), np.int64)
        np.maximum.at(needed, lap, offset + 1)
        for at in np.flatnonzero(~small).tolist():
            own = slice(starts[at], starts[at] + sizes[at])
            rows = first_by_priority(self._members.rows[own], keys[at : at + 1], needed[at])
            self._order[own][: len(rows)] = shuffled[begins[at] : begins[at] + len(rows)] = rows
            self._known[clusters[at]] = len(rows)

        laps, within = np.repeat(np.flatnonzero(small), sizes[small]), ranks(sizes[small])
        rows = self._members.rows[starts[laps] + within]
        rows = rows[order_within(laps, priorities(keys[laps], rows))]
        shuffled[begins[laps] + within] = rows
        self._order[(starts[laps] + within)[is_last[laps]]] = rows[is_last[laps]]
        return np.asarray(shuffled[begins[lap] + offset])


def first_by_priority(rows: NDArray[Any], key: NDArray[np.uint64], count: int) -> NDArray[Any]:
    """Return at least the first ``count`` rows in order of priority."""
    share = max(_AHEAD * count / len(rows), 1 / _AHEAD)
    if share < 1 / 2:
        codes = np.zeros(len(rows), np.uint8)
        first = sieve_rows(rows, codes, key, limits_of(np.array([share]))).rows
        rows = first if len(first) >= count else rows
    return rows[ascending(priorities(key, rows))]


def ascending(words: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Return ``argsort(words)``, faster.

    NumPy sorts values far faster than it sorts indices, so each word's index is packed into its low
    bits.
    """
    low = np.uint64((1 << len(words).bit_length()) - 1)
    packed = words & ~low
    packed |= np.arange(len(words), dtype=np.uint64)
    packed.sort()
    tied = np.flatnonzero((packed[1:] ^ packed[:-1]) <= low)
    order, tied = (packed & low).view(np.int64), np.union1d(tied, tied + 1)
    order[tied] = order[tied][np.argsort(words[order[tied]])]
    return order

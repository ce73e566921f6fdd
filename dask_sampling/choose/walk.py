"""An endless sequence of rows in which the clusters hold their shares.

Two things decide it: whose turn it is, and which row that cluster gives next. Neither depends on
how many rows are asked for at a time.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.draw import Members, Rows, ranks
from dask_sampling.choose.priority import FIRST_EPOCH, order_within, priorities, stream_key

# From this many rows, sorting a cluster by itself is quicker than sorting it among others.
_SORTED_ALONE = 512


class Turns:
    """Whose turn it is. Of ``k`` clusters, the ``i``-th has its ``j``-th turn at the time
    ``(j + (i + 1/2) / k) / share``, so equal shares go round in order."""

    def __init__(self, weights: NDArray[Any]) -> None:
        # A share too small for a float still has to be divided by.
        self._shares = np.maximum((weights / weights.sum()).astype(np.float64), 1e-300)
        self._phases = (np.arange(len(weights)) + 0.5) / len(weights)
        self._taken = np.zeros(len(weights), np.int64)

    def take(self, count: int) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """Return the next turns' clusters, and how many turns each had had before."""
        k = len(self._shares)
        # By the time t, at least t - k turns are due.
        horizon = int(self._taken.sum()) + count + k
        offered = np.clip((horizon * self._shares).astype(np.int64) + 2 - self._taken, 0, count)
        cluster = np.repeat(np.arange(k), offered)
        turn = self._taken[cluster] + ranks(offered)
        times = (turn + self._phases[cluster]) / self._shares[cluster]
        first = np.argsort(times, kind="stable")[:count]
        self._taken += np.bincount(cluster[first], minlength=k)
        return cluster[first], turn[first]


class Walk:
    """The rows of one rank. Each cluster is walked in order of priority, on a new stream each
    time round, and its ``j``-th turn takes the step ``j × world_size + rank``."""

    def __init__(
        self, members: Members, weights: NDArray[Any], seed: int, *, rank: int, world_size: int
    ) -> None:
        self._members, self._seed, self._rank, self._world_size = members, seed, rank, world_size
        self._live = np.flatnonzero(weights)
        self._turns = Turns(weights[self._live])
        # Each cluster's rows in the order of its latest epoch, laid out as in the index.
        self._order = np.empty_like(members.rows)
        self._epoch = np.full(len(weights), -1)

    def take(self, count: int) -> Rows:
        """Return the next ``count`` rows."""
        live, turn = self._turns.take(count)
        cluster = self._live[live]
        step = turn * self._world_size + self._rank
        epoch, offset = np.divmod(step, self._members.sizes[cluster])
        rows = self._order[self._members.starts[cluster] + offset].astype(np.int64)
        fresh = np.flatnonzero(epoch != self._epoch[cluster])
        if len(fresh):
            rows[fresh] = self._from_new_epochs(cluster[fresh], epoch[fresh], offset[fresh])
        return Rows(rows, cluster)

    def _from_new_epochs(
        self, cluster: NDArray[Any], epoch: NDArray[Any], offset: NDArray[Any]
    ) -> NDArray[Any]:
        """Shuffle each cluster once for every epoch that it enters, and keep its last order."""
        since = epoch - self._epoch[cluster]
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
        for at in np.flatnonzero(~small).tolist():
            own = slice(starts[at], starts[at] + sizes[at])
            rows = self._members.rows[own]
            self._order[own] = rows[np.argsort(priorities(keys[at : at + 1], rows))]
            shuffled[begins[at] : begins[at] + sizes[at]] = self._order[own]

        laps, within = np.repeat(np.flatnonzero(small), sizes[small]), ranks(sizes[small])
        rows = self._members.rows[starts[laps] + within]
        rows = rows[order_within(laps, priorities(keys[laps], rows))]
        shuffled[begins[laps] + within] = rows
        self._order[(starts[laps] + within)[is_last[laps]]] = rows[is_last[laps]]
        return np.asarray(shuffled[begins[lap] + offset])

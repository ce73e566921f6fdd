"""Decides which clusters are in each batch, when a batch holds a fixed number of different ones.

The clusters come in rounds. Each round is a new random order of all of them, so none is ever more
than one batch ahead of another. Any batch can be computed without the earlier ones.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.priority import priorities

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Rounds:
    n_clusters: int
    in_batch: int
    key: NDArray[np.uint64]

    def between(self, first: int, end: int) -> tuple[Ints, Ints]:
        """Return the cluster at each place of some whole batches, and its turns before that."""
        count, size = self.n_clusters, self.in_batch
        if 2 * size <= count:
            return self._slots(first, end, size)[1], np.arange(first, end) // count
        start, stop = first // size, end // size
        # Where most clusters are in each batch, the rounds are of those that are left out.
        absent, is_in = count - size, np.ones((stop - start, count), bool)
        before, clusters = self._slots(start * absent, stop * absent, max(absent, 1))
        is_in[np.repeat(np.arange(stop - start), absent), clusters] = False
        turns = start - before + np.cumsum(is_in, axis=0) - 1
        return np.nonzero(is_in)[1], turns[is_in]

    def _slots(self, start: int, stop: int, size: int) -> tuple[Ints, Ints]:
        """Return how often each cluster came before ``start``, and those from there to ``stop``."""
        count = self.n_clusters
        rounds = np.arange(start // count, stop // count + 2)
        keys = np.repeat(priorities(self.key, rounds), count)
        drawn = priorities(keys, np.tile(np.arange(count), len(rounds))).reshape(-1, count)
        # Each line is one round, after the one before it.
        order = np.argsort(drawn, axis=1)
        place_before, order = np.argsort(order[:-1], axis=1), order[1:]
        # A batch that spans two rounds must not get a cluster from both. So a round begins with its
        # first clusters that the last one did not end with, which leaves its own end as it is.
        carried = (rounds[:-1] * count % size)[:, None]
        is_free = np.take_along_axis(place_before, order, axis=1) < count - carried
        comes_first = is_free & (np.cumsum(is_free, axis=1) <= size - carried)
        slots = np.take_along_axis(order, np.argsort(~comes_first, axis=1, kind="stable"), axis=1)
        passed, flat = start % count, slots.ravel()
        before = start // count + np.bincount(flat[:passed], minlength=count)
        return before, flat[passed : passed + stop - start]

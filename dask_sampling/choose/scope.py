"""From a design and a census to a ``Selection``: which clusters, how many rows, in what order."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.allocation import Strategy, share_out_fairly, weigh
from dask_sampling.choose.census import Census
from dask_sampling.choose.coding import are_combinations
from dask_sampling.choose.draw import Rows, Sieve, draw_lowest, ranks
from dask_sampling.choose.nested import Tree
from dask_sampling.choose.priority import SHUFFLE, TIES, priorities, stream_key, unused_seed
from dask_sampling.choose.selection import Selection, natural_dtype
from dask_sampling.choose.weighted import WeightedSieve, draw_weighted

Order = Literal["row", "cluster", "shuffle"]


@dataclass(frozen=True)
class Scope:
    """A design applied to a census. Its sizes and counts have an entry for each chosen cluster."""

    strategy: Strategy
    order: Order
    given_seed: int
    census: Census
    chosen: NDArray[np.intp]

    @property
    def clusters(self) -> NDArray[Any]:
        return self.census.clusters[self.chosen]

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.census.sizes[self.chosen]

    @property
    def seed(self) -> int:
        """The seed that the draw uses: the caller's, unless that chose the eligible rows."""
        return unused_seed(self.given_seed, self.census.seeds)

    @cached_property
    def tree(self) -> Tree | None:
        """The clusters by label column, if the draw is nested over several."""
        is_nested = self.strategy == "nested" and are_combinations(self.clusters)
        return Tree.of(self.clusters) if is_nested else None

    def ties(self, part: int = 0) -> NDArray[np.uint64]:
        """Return the key that breaks ties between clusters. Each part of a split has its own."""
        return stream_key(self.seed, TIES + part)

    def weights(self, sizes: NDArray[np.int64]) -> NDArray[Any]:
        return weigh(self.strategy, sizes, self.clusters)

    def share_out(
        self,
        sizes: NDArray[np.int64],
        wanted: int,
        *,
        caps: NDArray[np.int64] | None = None,
        part: int = 0,
    ) -> NDArray[np.int64]:
        """Share rows out among clusters of these sizes, which by default also cap the counts."""
        greedy = self.strategy == "greedy" and (caps is None or caps is sizes)
        caps = sizes if caps is None else np.where(sizes > 0, caps, 0)
        if self.tree is not None:
            return self.tree.share_out(caps, wanted, self.ties(part))
        weights = np.where(caps > 0, self.weights(sizes), 0)
        return share_out_fairly(caps, wanted, weights, self.ties(part), greedy=greedy)

    def draw(self, sieve: Sieve, counts: NDArray[np.int64]) -> Rows:
        """Draw each chosen cluster's count. A count above its size repeats rows."""
        distinct = np.minimum(counts, self.sizes)
        drawn = draw_lowest(sieve, self.census.sizes, self._of_all(distinct), self.seed)
        drawn = self._among_chosen(drawn)
        if (distinct == counts).all():
            return drawn
        rounds, rest = np.divmod(counts, self.sizes)
        copies = rounds[drawn.cluster] + (ranks(distinct) < rest[drawn.cluster])
        return Rows(np.repeat(drawn.rows, copies), np.repeat(drawn.cluster, copies))

    def draw_weighted(self, sieve: WeightedSieve, counts: NDArray[np.int64]) -> Selection:
        drawn, weights = draw_weighted(sieve, self.census.sizes, self._of_all(counts), self.seed)
        return self.selection(self._among_chosen(drawn), weights=weights)

    def _of_all(self, counts: NDArray[np.int64]) -> NDArray[np.int64]:
        every = np.zeros_like(self.census.sizes)
        every[self.chosen] = counts
        return every

    def _among_chosen(self, drawn: Rows) -> Rows:
        return Rows(drawn.rows, np.searchsorted(self.chosen, drawn.cluster))

    def selection(
        self,
        drawn: Rows,
        chunk_shape: tuple[int, ...] | None = None,
        weights: NDArray[np.float64] | None = None,
    ) -> Selection:
        """Put drawn rows in the order that was asked for."""
        if self.order == "shuffle":
            places = _told_apart(drawn.rows, math.prod(self.census.shape))
            order = np.argsort(priorities(stream_key(self.seed, SHUFFLE), places))
        elif self.order == "cluster":
            order = np.lexsort((drawn.rows, drawn.cluster))
        else:
            order = np.argsort(drawn.rows)
        return Selection(
            indices=drawn.rows[order],
            clusters=natural_dtype(self.clusters),
            sizes=self.sizes,
            seed=self.given_seed,
            shape=self.census.shape,
            _cluster=drawn.cluster[order],
            chunk_shape=chunk_shape,
            _weights=None if weights is None else weights[order],
            _seen=self.census.seen,
            _seeds=self.census.seeds | {self.seed},
            _dimensions=self.census.dimensions.remembered_at(drawn.rows),
        )


def _told_apart(rows: NDArray[np.int64], n_labels: int) -> NDArray[np.uint64]:
    """Return ``row + c × n_labels`` for copy ``c`` of each row, whose copies lie together."""
    firsts = np.flatnonzero(np.diff(rows, prepend=-1))
    copy = ranks(np.diff(firsts, append=len(rows)))
    return rows.astype(np.uint64) + copy.astype(np.uint64) * np.uint64(n_labels)

"""Which rows each batch of a rank holds: those of an endless walk, or of a Selection."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.align.indices import whole_number
from dask_sampling.choose.design import Design
from dask_sampling.choose.draw import NOTHING_ELIGIBLE, ClusterIndex, Rows
from dask_sampling.choose.selection import Selection, cluster_numbers, labels_seen, natural_dtype
from dask_sampling.choose.walk import Walk
from dask_sampling.choose.weighted import WithReplacement
from dask_sampling.errors import ArgumentError
from dask_sampling.labels.population import LabelIndex
from dask_sampling.plan.request import Ints, concatenated_ranges
from dask_sampling.sources.source import digest


@dataclass(frozen=True)
class Ranks:
    """This process's place among several."""

    rank: int
    world_size: int

    @classmethod
    def checked(cls, rank: int, world_size: int, *, is_seeded: bool) -> Ranks:
        rank, size = whole_number(rank, "rank"), whole_number(world_size, "world_size", least=1)
        if rank >= size:
            raise ArgumentError(f"rank must be less than world_size, {size}, but is {rank}.")
        if size > 1 and not is_seeded:
            raise ArgumentError(
                "world_size > 1 needs a seed: pass the same rng on every rank, or their rows "
                "overlap."
            )
        return cls(rank, size)


@dataclass(frozen=True)
class Run:
    """The batches that one iterator gives."""

    numbers: range
    batch_size: int
    #: From some of the numbers to the rows of those batches, end to end, and where each batch ends.
    rows_of: Callable[[range], tuple[Rows, Ints]]
    #: For each cluster, its rows, and about how many times the run comes round to each.
    sizes: NDArray[np.int64]
    laps: NDArray[np.float64]
    #: Whether the rows were drawn beforehand, perhaps so as to be read together.
    is_drawn: bool


@dataclass(frozen=True)
class Endless:
    """A walk in which each cluster holds its share."""

    clusters: NDArray[Any]
    members: ClusterIndex
    weights: NDArray[Any]
    seed: int
    seen: NDArray[Any]
    p: NDArray[np.float64] | None
    per_cluster: int | None

    @classmethod
    def of(cls, index: LabelIndex, design: Design, size: int) -> Endless:
        census = index.census
        scope, weights = design.scope(census), np.zeros(len(census.sizes), object)
        weights[scope.chosen] = scope.weights(scope.sizes)
        if not weights.any():
            raise ArgumentError(f"There are no batches: {NOTHING_ELIGIBLE}")
        clusters = natural_dtype(census.clusters)
        per_cluster, count = design.amount.per_cluster, np.count_nonzero(weights)
        assert per_cluster is None or isinstance(per_cluster, int)
        if per_cluster and size // per_cluster > count:
            raise ArgumentError(
                f"A batch of {size:,} rows with per_cluster={per_cluster} holds "
                f"{size // per_cluster:,} different clusters, but there are only {count:,}. Lower "
                "batch_size, or raise per_cluster."
            )
        return cls(clusters, index.members, weights, design.seed, census.seen, index.p, per_cluster)

    @property
    def is_drawn_from(self) -> NDArray[np.bool_]:
        return self.weights.astype(bool)

    @cached_property
    def _replacing(self) -> WithReplacement | None:
        return None if self.p is None else WithReplacement(self.members, self.p)

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.members.sizes

    @property
    def n_rows(self) -> int:
        return int(self.sizes[np.flatnonzero(self.weights)].sum())

    def fingerprint(self) -> str:
        """Name the eligible rows and the clusters' shares, to tell a state of other batches."""
        sums = np.add.reduceat(self.members.rows, self.members.starts, dtype=np.uint64)
        shares = (self.weights / self.weights.sum()).astype(np.float64)
        p = None if self.p is None else zlib.crc32(self.p.data)
        return digest(self.sizes.tobytes(), sums.tobytes(), shares.tobytes(), p, self.per_cluster)

    def run(self, numbers: range, size: int, ranks: Ranks) -> Run:
        walk = Walk(
            self.members,
            self.weights,
            self.seed,
            size,
            ranks.rank,
            ranks.world_size,
            self.per_cluster,
            self._replacing,
        )

        def rows_of(some: range) -> tuple[Rows, Ints]:
            return walk.batches(some), np.arange(1, len(some) + 1) * size

        steps = float(len(numbers) * numbers.step * size * ranks.world_size)
        shares = (self.weights / self.weights.sum()).astype(np.float64)
        laps = steps * shares / self.sizes
        return Run(numbers, size, rows_of, self.sizes, laps, is_drawn=False)


@dataclass(frozen=True)
class OnePass:
    """A Selection in its order. Ranks take its batches in turn, and all get equally many."""

    clusters: NDArray[Any]
    sizes: NDArray[np.int64]
    drawn: Rows
    seed: int
    seen: NDArray[Any]

    @classmethod
    def of(cls, selection: Selection) -> OnePass:
        drawn = Rows(selection.indices, cluster_numbers(selection))
        return cls(
            selection.clusters, selection.sizes, drawn, selection.seed, labels_seen(selection)
        )

    @property
    def n_rows(self) -> int:
        return len(self.drawn.rows)

    @property
    def is_drawn_from(self) -> NDArray[np.bool_]:
        return np.bincount(self.drawn.cluster, minlength=len(self.sizes)) > 0

    def fingerprint(self) -> str:
        return digest(self.drawn.rows.tobytes())

    def _edges(self, size: int, world_size: int) -> Ints:
        """Return where the batches of all ranks begin, and at last the number of rows."""
        count = -(-self.n_rows // size)
        needed = count + -count % world_size
        if needed > self.n_rows:
            raise ArgumentError(
                f"{world_size:,} ranks cannot share {self.n_rows:,} rows in equally many batches "
                f"of at most {size:,}, as one would be empty. Use a larger batch_size, fewer ranks "
                "or more rows."
            )
        if needed == count:
            return np.append(np.arange(count) * size, self.n_rows)
        # The last batch of every rank shares the last rows, or the last two do if those are few.
        full = needed - world_size
        full -= world_size * (self.n_rows - full * size < world_size)
        rest = np.arange(needed - full + 1) * (self.n_rows - full * size) // (needed - full)
        return np.append(np.arange(full) * size, full * size + rest)

    def run(self, numbers: range, size: int, ranks: Ranks) -> Run:
        edges = self._edges(size, ranks.world_size)

        def rows_of(some: range) -> tuple[Rows, Ints]:
            batches = np.array(some) * ranks.world_size + ranks.rank
            lengths = edges[batches + 1] - edges[batches]
            return self.drawn[concatenated_ranges(edges[batches], lengths)], np.cumsum(lengths)

        laps = np.bincount(self.drawn.cluster, minlength=len(self.sizes)) / self.sizes.clip(1)
        return Run(numbers, size, rows_of, self.sizes, laps, is_drawn=True)

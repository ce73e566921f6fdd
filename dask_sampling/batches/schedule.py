"""Which rows each batch of a rank holds: those of an endless walk, or of a Selection."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.allocation import whole_number
from dask_sampling.choose.draw import NOTHING_ELIGIBLE, DrawOptions, Members, Rows, natural_dtype
from dask_sampling.choose.selection import Selection
from dask_sampling.choose.walk import Walk
from dask_sampling.errors import ArgumentError
from dask_sampling.graph.draw import Strata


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
    """The batches that one iterator gives. Only the last of them may be short."""

    numbers: range
    batch_size: int
    #: From some of the numbers to the rows of those batches, end to end.
    rows_of: Callable[[range], Rows]
    #: For each cluster, its rows, and about how many times the run comes round to each.
    sizes: NDArray[np.int64]
    laps: NDArray[np.float64]
    #: Whether the rows were drawn beforehand, perhaps so as to be read together.
    is_drawn: bool


@dataclass(frozen=True)
class Endless:
    """A walk in which each cluster holds its share."""

    clusters: NDArray[Any]
    members: Members
    weights: NDArray[Any]
    seed: int
    seen: NDArray[Any]

    @classmethod
    def of(cls, strata: Strata, options: DrawOptions) -> Endless:
        census = strata._census
        scope, weights = options.scope(census), np.zeros(len(census.sizes), object)
        weights[scope.chosen] = scope.weights(scope.sizes)
        if not weights.any():
            raise ArgumentError(f"There are no batches: {NOTHING_ELIGIBLE}")
        clusters = natural_dtype(census.clusters)
        return cls(clusters, strata._members, weights, options.seed, census.seen)

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.members.sizes

    @property
    def n_rows(self) -> int:
        return int(self.sizes[np.flatnonzero(self.weights)].sum())

    def run(self, numbers: range, size: int, ranks: Ranks) -> Run:
        walk = Walk(
            self.members, self.weights, self.seed, rank=ranks.rank, world_size=ranks.world_size
        )
        steps = float(len(numbers) * numbers.step * size * ranks.world_size)
        shares = (self.weights / self.weights.sum()).astype(np.float64)
        rows_of, laps = partial(walk.batches, size=size), steps * shares / self.sizes
        return Run(numbers, size, rows_of, self.sizes, laps, is_drawn=False)


@dataclass(frozen=True)
class OnePass:
    """A Selection in its order. Ranks take its batches in turn, and start over after the last."""

    clusters: NDArray[Any]
    sizes: NDArray[np.int64]
    drawn: Rows
    seed: int
    seen: NDArray[Any]

    @classmethod
    def of(cls, selection: Selection) -> OnePass:
        drawn = Rows(selection.indices, selection._cluster)
        seen = selection.clusters if selection._seen is None else selection._seen
        return cls(selection.clusters, selection.sizes, drawn, selection.seed, seen)

    @property
    def n_rows(self) -> int:
        return len(self.drawn.rows)

    def run(self, numbers: range, size: int, ranks: Ranks) -> Run:
        def rows_of(some: range) -> Rows:
            batches = (np.array(some) * ranks.world_size + ranks.rank) % -(-self.n_rows // size)
            places = np.add.outer(batches * size, np.arange(size))
            return self.drawn[places[places < self.n_rows]]

        laps = np.bincount(self.drawn.cluster, minlength=len(self.sizes)) / self.sizes.clip(1)
        return Run(numbers, size, rows_of, self.sizes, laps, is_drawn=True)

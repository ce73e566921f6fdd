"""The checked options of a draw, and the steps from them and a census to a ``Selection``."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.allocation import (
    Strategy,
    check_strategy,
    share_out,
    warn_if_too_few,
    weigh,
    whole_number,
)
from dask_sampling.choose.census import Census
from dask_sampling.choose.draw import Rows, Sieve, draw_lowest
from dask_sampling.choose.priority import SHUFFLE, Seed, priorities, resolve_seed, stream_key
from dask_sampling.choose.selection import Selection
from dask_sampling.errors import Argument, ArgumentError, Message, warn

Order = Literal["row", "cluster", "shuffle"]

NOTHING_ELIGIBLE = (
    "no row is eligible. Check the labels, and any clusters, exclude, where or weights."
)


@dataclass(frozen=True)
class DrawOptions:
    """Which clusters to draw from, how to weigh them, and how to order the rows."""

    strategy: Strategy
    clusters: object
    order: Order
    seed: int

    @classmethod
    def checked(cls, strategy: Strategy, clusters: object, order: Order, rng: Seed) -> DrawOptions:
        if not isinstance(order, str) or order not in get_args(Order):
            raise ArgumentError(f'order must be "row", "cluster" or "shuffle", not {order!r}.')
        return cls(check_strategy(strategy), clusters, order, resolve_seed(rng))

    def scope(self, census: Census) -> Scope:
        """Look up the labels that the options name."""
        if isinstance(self.strategy, Mapping):
            for label in self.strategy:
                if census.names.find(label) is None and census.excluded.find(label) is None:
                    warn(
                        f"strategy has a weight for {label!r}, but no eligible row has that label."
                    )
                    break
        return Scope(self, census, census.chosen(self.clusters))


@dataclass(frozen=True)
class Scope:
    """Options applied to a census. Its sizes and counts have one entry a chosen cluster."""

    options: DrawOptions
    census: Census
    chosen: NDArray[np.intp]

    @property
    def clusters(self) -> NDArray[Any]:
        return self.census.clusters[self.chosen]

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.census.sizes[self.chosen]

    def weights(self, sizes: NDArray[np.int64]) -> NDArray[Any]:
        return weigh(self.options.strategy, sizes, self.clusters)

    def share_out(self, sizes: NDArray[np.int64], wanted: int) -> NDArray[np.int64]:
        greedy = self.options.strategy == "greedy"
        return share_out(sizes, wanted, self.weights(sizes), greedy=greedy)

    def draw(self, sieve: Sieve, counts: NDArray[np.int64]) -> Rows:
        """Draw through a sieve over all of the census's clusters."""
        every_count = np.zeros_like(self.census.sizes)
        every_count[self.chosen] = counts
        drawn = draw_lowest(sieve, self.census.sizes, every_count, self.options.seed)
        return Rows(drawn.rows, np.searchsorted(self.chosen, drawn.cluster))

    def selection(self, drawn: Rows) -> Selection:
        """Put drawn rows in the order that was asked for."""
        if self.options.order == "shuffle":
            order = np.argsort(priorities(stream_key(self.options.seed, SHUFFLE), drawn.rows))
        elif self.options.order == "cluster":
            order = np.lexsort((drawn.rows, drawn.cluster))
        else:
            order = np.argsort(drawn.rows)
        return Selection(
            indices=drawn.rows[order],
            clusters=natural_dtype(self.clusters),
            sizes=self.sizes,
            seed=self.options.seed,
            shape=self.census.shape,
            _cluster=drawn.cluster[order],
        )


@dataclass(frozen=True)
class Amount:
    """How many rows are wanted: in all, or from each cluster."""

    rows: int
    per_cluster: bool

    @classmethod
    def checked(cls, N: int | None, per_cluster: int | None, strategy: Strategy) -> Amount:
        if per_cluster is None:
            return cls(1000 if N is None else whole_number(N, "N"), per_cluster=False)
        if N is not None:
            raise ArgumentError("Give N, the total, or per_cluster, but not both.")
        if strategy not in ("blend", "equal"):
            raise ArgumentError(
                Message(
                    Argument("per_cluster"),
                    " sets every cluster's count, so strategy would have no effect. "
                    "Leave strategy out, or give ",
                    Argument("N"),
                    " instead.",
                )
            )
        return cls(whole_number(per_cluster, "per_cluster"), per_cluster=True)


def select(scope: Scope, amount: Amount, sieve: Sieve) -> Selection:
    """Allocate, draw and order one sample."""
    sizes = scope.sizes
    if amount.per_cluster:
        counts = np.minimum(sizes, min(amount.rows, int(sizes.sum())))
    else:
        weights = scope.weights(sizes)
        warn_if_too_few(amount.rows, weights)
        counts = share_out(sizes, amount.rows, weights, greedy=scope.options.strategy == "greedy")
    if amount.rows and not counts.any():
        warn(f"The sample is empty: {NOTHING_ELIGIBLE}")
    return scope.selection(scope.draw(sieve, counts))


def natural_dtype(clusters: NDArray[Any]) -> NDArray[Any]:
    """Return numbers that are held as objects in a numeric dtype, if that changes none."""
    values = clusters.tolist() if clusters.dtype == object else []
    if values and all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        numbers = np.array(values)
        if numbers.tolist() == values:
            return numbers
    return clusters

"""`Design`: the options of a draw, checked once at the public edge."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from dask_sampling.choose.allocation import Strategy, check_strategy
from dask_sampling.choose.amount import Amount, PerCluster
from dask_sampling.choose.census import Census
from dask_sampling.choose.priority import Seed, resolve_seed
from dask_sampling.choose.scope import Order, Scope
from dask_sampling.errors import ArgumentError, warn


@dataclass(frozen=True)
class Design:
    """Which rows are eligible, how many each cluster gets, and in what order they come.

    ``clusters``, ``exclude``, ``where``, ``p`` and ``share_chunks`` are as the caller gave them,
    since they mean something only beside the labels.
    """

    amount: Amount
    strategy: Strategy
    order: Order
    seed: int
    clusters: Any
    exclude: Any
    where: Any
    p: Any
    share_chunks: Any
    #: The options that the caller did not leave at their defaults.
    given: tuple[str, ...]

    @classmethod
    def of(
        cls,
        N: int | None = None,
        *,
        per_cluster: PerCluster | None = None,
        strategy: Strategy = "blend",
        clusters: Any = None,
        exclude: Any = None,
        where: Any = None,
        p: Any = None,
        order: Order = "row",
        rng: Seed = None,
        oversample: bool = False,
        share_chunks: Any = None,
        default_strategy: Strategy = "blend",
    ) -> Design:
        """Check the options that `balanced_indices` describes."""
        if not isinstance(order, str) or order not in get_args(Order):
            raise ArgumentError(f'order must be "row", "cluster" or "shuffle", not {order!r}.')
        strategy, seed = check_strategy(strategy), resolve_seed(rng)
        amount = Amount.checked(N, per_cluster, oversample, strategy)
        is_given = {
            "N": N is not None,
            "per_cluster": per_cluster is not None,
            "strategy": strategy != default_strategy,
            "clusters": clusters is not None,
            "exclude": exclude is not None,
            "where": where is not None,
            "p": p is not None,
            "order": order != "row",
            "rng": rng is not None,
            "oversample": amount.oversample,
            "share_chunks": share_chunks is not None and share_chunks is not False,
        }
        given = tuple(filter(is_given.get, is_given))
        return cls(amount, strategy, order, seed, clusters, exclude, where, p, share_chunks, given)

    def refuse_for_weights(self) -> None:
        for option in set(self.given) & {"share_chunks", "oversample"}:
            raise ArgumentError(
                f"Rows with weights p cannot be drawn with {option}, which treats the rows of a "
                "cluster alike. Leave one of the two out."
            )

    @property
    def shares_own_chunks(self) -> bool:
        """Whether ``share_chunks`` is True, which means the chunks of the data."""
        return self.share_chunks is True or self.share_chunks is np.True_

    def refuse_for_selection(self) -> None:
        if self.given:
            raise ArgumentError(
                f"labels is a Selection, which is already drawn, so {' and '.join(self.given)} "
                "cannot apply. Give the options of a draw to balanced_indices instead."
            )

    def scope(self, census: Census) -> Scope:
        """Look up the labels that the options name."""
        if isinstance(self.strategy, Mapping):
            for label in self.strategy:
                if census.names.find(label) is None and census.excluded.find(label) is None:
                    warn(
                        f"strategy has a weight for {label!r}, but no eligible row has that label."
                    )
                    break
        return Scope(self.strategy, self.order, self.seed, census, census.chosen(self.clusters))

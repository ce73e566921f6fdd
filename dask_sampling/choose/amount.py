"""How many rows a draw asks for, and the count that this gives each cluster."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dask_sampling.align.indices import whole_number
from dask_sampling.choose.allocation import Strategy, warn_if_too_few
from dask_sampling.choose.coding import positions_in
from dask_sampling.choose.draw import NOTHING_ELIGIBLE
from dask_sampling.choose.names import LabelLookup
from dask_sampling.choose.nested import Tree
from dask_sampling.choose.scope import Scope
from dask_sampling.errors import Argument, ArgumentError, ArgumentTypeError, Message, warn

PerCluster: TypeAlias = int | Mapping[Any, int] | Literal["min"]

# Without oversampling, the labels themselves bound a sample.
_MOST_OVERSAMPLED = 10**9


@dataclass(frozen=True)
class Amount:
    """A ``total`` for the strategy to share out, or else a count ``per_cluster``."""

    total: int
    per_cluster: PerCluster | None
    oversample: bool

    @classmethod
    def checked(
        cls, N: int | None, per_cluster: PerCluster | None, oversample: bool, strategy: Strategy
    ) -> Amount:
        _check_oversample(oversample, strategy)
        if per_cluster is None:
            amount = cls(1000 if N is None else whole_number(N, "N"), None, bool(oversample))
        elif N is not None:
            raise ArgumentError("Give N, the total, or per_cluster, but not both.")
        elif strategy not in ("blend", "equal", "nested"):
            raise ArgumentError(
                Message(
                    Argument("per_cluster"),
                    " sets every cluster's count, so strategy would have no effect. "
                    "Leave strategy out, or give ",
                    Argument("N"),
                    " instead.",
                )
            )
        else:
            amount = cls(0, _checked_per_cluster(per_cluster), bool(oversample))
        amount._refuse_too_many(amount._rows_asked(n_clusters=1))
        return amount

    def counts(self, scope: Scope) -> NDArray[np.int64]:
        """Return the count of each chosen cluster."""
        tree, sizes = scope.tree, scope.sizes
        self._refuse_too_many(self._rows_asked(len(sizes if tree is None else tree.first_values)))
        caps = np.full_like(sizes, _MOST_OVERSAMPLED) if self.oversample else sizes
        if self.per_cluster is None:
            weighted = scope.weights(sizes) if tree is None else tree.first_totals(sizes)
            warn_if_too_few(self.total, weighted)
            counts = scope.share_out(sizes, self.total, caps=caps)
        elif tree is None:
            counts = self._of_each(scope.clusters, scope.census.names, sizes, caps)
        else:
            known = LabelLookup(Tree.of(scope.census.clusters).first_values)
            sums = tree.first_totals(sizes), tree.first_totals(caps)
            counts = tree.spread(caps, self._of_each(tree.first_values, known, *sums), scope.ties())
        if (self.per_cluster == "min" or self._rows_asked(n_clusters=1)) and not counts.any():
            warn(f"The sample is empty: {NOTHING_ELIGIBLE}")
        return counts

    def _of_each(
        self,
        labels: NDArray[Any],
        known: LabelLookup,
        sizes: NDArray[np.int64],
        caps: NDArray[np.int64],
    ) -> NDArray[np.int64]:
        """Return what ``per_cluster`` gives some ``labels``. It may name any that are ``known``."""
        if isinstance(self.per_cluster, Mapping):
            listed = np.zeros(len(known.values), object)
            for label, count in self.per_cluster.items():
                listed[known.require(label)] = count
            return np.minimum(caps, listed[positions_in(known.values, labels)]).astype(np.int64)
        if isinstance(self.per_cluster, int):
            return np.minimum(caps, min(self.per_cluster, int(caps.sum())))
        return np.full_like(sizes, sizes.min() if len(sizes) else 0)

    def _rows_asked(self, n_clusters: int) -> int:
        """Return the rows that the numbers in the options ask for. ``"min"`` names no number."""
        if isinstance(self.per_cluster, Mapping):
            return sum(self.per_cluster.values())
        return self.per_cluster * n_clusters if isinstance(self.per_cluster, int) else self.total

    def _refuse_too_many(self, rows: int) -> None:
        if self.oversample and rows > _MOST_OVERSAMPLED:
            raise ArgumentError(
                Message(
                    Argument("oversample", "True"),
                    f" gives at most {_MOST_OVERSAMPLED:,} rows, not {rows:,}. Lower ",
                    Argument("N" if self.per_cluster is None else "per_cluster"),
                    ".",
                )
            )


def _check_oversample(oversample: object, strategy: Strategy) -> None:
    if not isinstance(oversample, bool | np.bool_):
        raise ArgumentTypeError(f"oversample must be True or False, not {oversample!r}.")
    if oversample and strategy == "greedy":
        raise ArgumentError(
            Message(
                'The "greedy" rule rests on the room left in each cluster, so it cannot go with ',
                Argument("oversample", "True"),
                '. "blend" has the same weights.',
            )
        )


def _checked_per_cluster(per_cluster: Any) -> PerCluster:
    if hasattr(per_cluster, "items"):  # A pandas Series maps labels to counts too.
        return {
            label: whole_number(count, f"per_cluster[{label!r}]")
            for label, count in per_cluster.items()
        }
    if not isinstance(per_cluster, str):
        return whole_number(per_cluster, "per_cluster")
    if per_cluster != "min":
        raise ArgumentTypeError(
            'per_cluster must be a whole number, a mapping from label to count or "min", '
            f"not {per_cluster!r}."
        )
    return "min"

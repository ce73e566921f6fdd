"""How many rows each cluster gets: strategies as exact weights, and weights as counts.

All arithmetic is on integers, so no rounding can vary.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dask_sampling.choose.coding import as_objects
from dask_sampling.choose.names import LabelLookup
from dask_sampling.choose.nested import Tree
from dask_sampling.choose.priority import priorities
from dask_sampling.errors import (
    Argument,
    ArgumentError,
    ArgumentTypeError,
    Message,
    UnknownNameError,
    list_nearest,
    warn,
)

Strategy: TypeAlias = str | Mapping[Any, float] | Callable[[NDArray[np.int64]], ArrayLike]
_NAMED = ("blend", "equal", "proportional", "nested", "greedy")


def warn_if_too_few(wanted: int, weights: NDArray[Any]) -> None:
    """Warn when a sample of ``wanted`` rows cannot hold every cluster."""
    clusters = np.count_nonzero(weights)
    if 0 < wanted < clusters:
        warn(
            Message(
                Argument("N", f"{wanted:,}"),
                f" is less than the number of clusters, {clusters:,}, so some clusters get no row. "
                "Raise ",
                Argument("N"),
                ", or ",
                Argument("clusters", wording="name the ones that matter with clusters="),
                ".",
            )
        )


def share_out(
    sizes: NDArray[np.int64], wanted: int, weights: NDArray[Any], *, greedy: bool = False
) -> NDArray[np.int64]:
    """Return counts that sum to ``wanted``, or to all rows of positive weight if that is less."""
    counts = np.zeros(len(sizes), np.int64)
    live = np.flatnonzero(weights)
    if wanted >= sizes[live].sum(dtype=object):
        counts[live] = sizes[live]
    elif wanted:
        # No product below passes wanted × the sum of weights. Past int64, use Python's ints.
        exact = np.int64 if wanted * weights.sum() < 2**62 else object
        rule = _greedy if greedy else _fill
        counts[live] = rule(sizes[live].astype(exact), wanted, weights[live].astype(exact))
    return counts


def share_out_fairly(
    sizes: NDArray[np.int64],
    wanted: int,
    weights: NDArray[Any],
    key: NDArray[np.uint64],
    *,
    greedy: bool = False,
) -> NDArray[np.int64]:
    """Share out as ``share_out`` does, but let ``key`` break a tie over who gets no row at all."""

    def taken_in(order: NDArray[np.intp]) -> NDArray[np.int64]:
        counts = np.empty_like(sizes)
        counts[order] = share_out(sizes[order], wanted, weights[order], greedy=greedy)
        return counts

    if greedy or wanted < np.count_nonzero(weights):
        # Among tied clusters the lightest is nearest to having no row, so try it first and last.
        light_first = np.argsort(weights, kind="stable")
        if ((taken_in(light_first) == 0) != (taken_in(light_first[::-1]) == 0)).any():
            return taken_in(np.argsort(priorities(key, np.arange(len(sizes)))))
    return share_out(sizes, wanted, weights, greedy=greedy)


def _fill(sizes: NDArray[Any], wanted: int, weights: NDArray[Any]) -> NDArray[Any]:
    """Solve ``sum(clip(t × weights, least, sizes)) == wanted``, then round by largest remainder.

    Each turn shares what is left among the free clusters. If more spills over the caps than is
    lacking under the floor, ``t`` can only rise, so the capped ones are settled; otherwise those
    under the floor are. Quotas are kept multiplied by ``scale``.
    """
    least = int(wanted >= len(sizes))
    caps = np.minimum(sizes, wanted)
    counts, free = np.zeros_like(sizes), np.arange(len(sizes))
    while free.size:
        scale = weights[free].sum()
        quotas = weights[free] * wanted
        over, under = quotas - caps[free] * scale, least * scale - quotas
        spilled, lacking = over[over > 0].sum(), under[under > 0].sum()
        if not (spilled or lacking):
            counts[free] = quotas // scale
            largest = np.argsort(-(quotas % scale), kind="stable")
            counts[free[largest[: wanted - counts[free].sum()]]] += 1
            break
        settled = over > 0 if spilled > lacking else under > 0
        counts[free[settled]] = caps[free[settled]] if spilled > lacking else least
        wanted -= int(counts[free[settled]].sum())
        free = free[~settled]
    return counts


def _greedy(sizes: NDArray[Any], wanted: int, weights: NDArray[Any]) -> NDArray[Any]:
    scale = weights.sum()
    floors, twice_rest = weights * wanted // scale, 2 * (weights * wanted % scale)
    rounds_up = (twice_rest > scale) | ((twice_rest == scale) & (floors % 2 == 1))
    counts: NDArray[Any] = np.minimum(floors + rounds_up, sizes)
    room = sizes - counts
    order = np.lexsort((room.astype(np.int64), room == 0))
    shortfall = wanted - int(counts.sum())
    can_move = np.minimum((room if shortfall > 0 else counts)[order], abs(shortfall))
    moved = np.diff(np.minimum(np.cumsum(can_move), abs(shortfall)), prepend=0)
    counts[order] += moved if shortfall > 0 else -moved
    return counts


def check_strategy(strategy: Any) -> Strategy:
    """Return the strategy as a name, a dict or a callable."""
    if isinstance(strategy, str):
        if strategy not in _NAMED:
            raise ArgumentError(
                f"There is no strategy {strategy!r}. Use {list_nearest(strategy, _NAMED)}, "
                "a mapping from label to weight, or a function from sizes to weights."
            )
        return strategy
    if hasattr(strategy, "items"):  # A pandas Series maps labels to weights too.
        return dict(strategy.items())
    if not callable(strategy):
        raise ArgumentTypeError(
            "strategy must be a name, a mapping from label to weight, or a function from sizes "
            f"to weights, not {type(strategy).__name__}."
        )
    function: Strategy = strategy
    return function


def weigh(strategy: Strategy, sizes: NDArray[np.int64], clusters: NDArray[Any]) -> NDArray[Any]:
    """Return Python ints in proportion to the clusters' weights; 0 for an empty cluster."""
    filled = sizes > 0
    exact = sizes[filled].astype(object)
    weights = np.zeros(len(sizes), object)
    if not filled.any():
        return weights
    if isinstance(strategy, Mapping):
        weights[filled] = _whole(_looked_up(strategy, clusters[filled]))
    elif callable(strategy):
        weights[filled] = _whole(_called(strategy, sizes)[filled].tolist())
    elif strategy == "nested":
        weights[filled] = Tree.of(clusters[filled]).leaf_weights()
    elif strategy == "equal":
        weights[filled] = 1
    elif strategy == "proportional":
        weights[filled] = exact
    else:  # (1/k + size/total) / 2, times 2 × k × total.
        weights[filled] = exact.sum() + len(exact) * exact
    return weights


def _looked_up(mapping: Mapping[Any, float], clusters: NDArray[Any]) -> list[Any]:
    names = LabelLookup(clusters)
    given = {names.find(label): weight for label, weight in mapping.items()}
    if absent := [at for at in range(len(clusters)) if at not in given]:
        label = as_objects(clusters[absent[:1]])[0]
        others = f" or {len(absent) - 1} more" if len(absent) > 1 else ""
        raise UnknownNameError(
            f"strategy has no weight for the cluster {label!r}{others}. It has weights for: "
            f"{list_nearest(label, list(mapping)[:1000]) or 'none'}. Give every cluster a "
            "weight; 0 leaves one out."
        )
    return [given[at] for at in range(len(clusters))]


def _called(
    function: Callable[[NDArray[np.int64]], ArrayLike], sizes: NDArray[np.int64]
) -> NDArray[Any]:
    with np.errstate(divide="ignore", invalid="ignore"):  # An empty cluster's weight is unused.
        weights = np.asarray(function(sizes.copy()))
    if weights.shape != sizes.shape:
        raise ArgumentError(
            f"strategy must return one weight for each of the {len(sizes)} clusters, "
            f"but returned shape {weights.shape}."
        )
    return weights


def _whole(weights: list[Any]) -> list[int]:
    for weight in weights:
        if not isinstance(weight, float | int | np.bool_ | numbers.Real | Decimal):
            raise ArgumentTypeError(f"strategy gives the weight {weight!r}, which is no number.")
    ratios = {weight: _ratio(weight) for weight in set(weights)}
    common = math.lcm(*{below for _, below in ratios.values()})
    scaled = {weight: above * (common // below) for weight, (above, below) in ratios.items()}
    return [scaled[weight] for weight in weights]


def _ratio(weight: Any) -> tuple[int, int]:
    if not 0 <= float(weight) < math.inf:
        raise ArgumentError(f"Weights must be finite and not negative; strategy gives {weight}.")
    if isinstance(weight, int | np.integer):
        return int(weight), 1
    if isinstance(weight, Fraction):
        return weight.as_integer_ratio()
    # Read as a decimal, 0.1 to 0.3 is exactly 1 to 3, and ties break as they do for those.
    return Decimal(f"{float(weight):.15g}").as_integer_ratio()

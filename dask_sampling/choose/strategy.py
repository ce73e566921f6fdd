"""What a strategy makes of each cluster: an exact, whole-number weight."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dask_sampling.choose.coding import as_objects
from dask_sampling.choose.names import Names
from dask_sampling.errors import ArgumentError, ArgumentTypeError, UnknownNameError, list_nearest

Strategy: TypeAlias = str | Mapping[Any, float] | Callable[[NDArray[np.int64]], ArrayLike]

_NAMED = ("blend", "equal", "proportional", "nested", "greedy")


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
        weights[filled] = _nested(clusters[filled].tolist())
    elif strategy == "equal":
        weights[filled] = 1
    elif strategy == "proportional":
        weights[filled] = exact
    else:  # (1/k + size/total) / 2, times 2 × k × total.
        weights[filled] = exact.sum() + len(exact) * exact
    return weights


def _looked_up(mapping: Mapping[Any, float], clusters: NDArray[Any]) -> list[Any]:
    names = Names(clusters)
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


def _nested(clusters: list[Any]) -> list[int]:
    paths = [label if isinstance(label, tuple) else (label,) for label in clusters]
    nodes = {path[:depth] for path in paths for depth in range(1, len(path) + 1)}
    children = Counter(node[:-1] for node in nodes)
    divisors = [math.prod(children[path[:depth]] for depth in range(len(path))) for path in paths]
    common = math.lcm(*set(divisors))
    return [common // divisor for divisor in divisors]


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

"""How many rows each cluster gets. All arithmetic is on integers, so no rounding can vary."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dask_sampling.choose.names import Names
from dask_sampling.choose.strategy import Strategy, check_strategy, weigh
from dask_sampling.errors import ArgumentError, ArgumentTypeError, warn


def allocate(sizes: ArrayLike, N: int = 1000, *, strategy: Strategy = "blend") -> NDArray[np.int64]:
    """Share ``N`` rows out among clusters of the given sizes.

    Parameters
    ----------
    sizes
        The number of rows in each cluster.
    N
        The total wanted. More than there is gives all rows.
    strategy
        ``"blend"`` (half equal, half proportional), ``"equal"``, ``"proportional"``,
        ``"greedy"``, a mapping from position to weight, or a function from sizes to weights.

    Returns
    -------
    numpy.ndarray
        One count for each cluster, never above its size. What a small cluster cannot take goes
        to the others by weight. Except with ``"greedy"``, every cluster that has rows and a
        positive weight gets at least one, or a warning says that ``N`` is too small for that.

    Examples
    --------
    >>> allocate([100, 1000, 10000])
    array([100, 230, 670])
    >>> allocate([100, 1000, 10000], 600, strategy="equal")
    array([100, 250, 250])
    """
    checked, wanted, strategy = _check_sizes(sizes), whole_number(N, "N"), check_strategy(strategy)
    positions = np.arange(len(checked))
    if strategy == "nested":
        raise ArgumentError(
            'strategy="nested" needs label columns, and allocate sees only sizes. '
            "Pass a DataFrame of labels to balanced_indices."
        )
    if isinstance(strategy, Mapping):
        names = Names(positions)
        for position in strategy:
            names.require(position)
    weights = weigh(strategy, checked, positions)
    warn_if_too_few(wanted, weights)
    return share_out(checked, wanted, weights, greedy=strategy == "greedy")


def whole_number(value: Any, argument: str, *, least: int = 0) -> int:
    """Return a count as an int. A float such as ``1e6`` will do."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{argument} must be a whole number, not {value!r}.")
    number: Any = value
    if not (least <= number < float("inf") and number == int(number)):
        raise ArgumentError(f"{argument} must be a whole number, {least} or more, not {value}.")
    return int(number)


def warn_if_too_few(wanted: int, weights: NDArray[Any]) -> None:
    """Warn when a sample of ``wanted`` rows cannot hold every cluster."""
    clusters = np.count_nonzero(weights)
    if 0 < wanted < clusters:
        warn(
            f"N={wanted:,} is less than the number of clusters, {clusters:,}, so some clusters "
            "get no row. Raise N, or name the ones that matter with clusters=."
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


def _check_sizes(sizes: ArrayLike) -> NDArray[np.int64]:
    advice = "sizes must be a 1-D sequence of whole numbers, 0 or more: one for each cluster"
    try:
        array = np.asarray(sizes)
    except ValueError as error:
        raise ArgumentError(f"{advice}.") from error
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise ArgumentTypeError(f"{advice}. Got shape {array.shape} of {array.dtype}.")
    valid = (array >= 0) & (array < 2**63) & (array == np.floor(array))
    if not valid.all():
        raise ArgumentError(f"{advice}. Got {array[~valid][0]}.")
    return array.astype(np.int64)

"""Shares rows out among clusters of known sizes, without drawing any."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dask_sampling.align.indices import whole_number
from dask_sampling.choose.allocation import (
    Strategy,
    check_strategy,
    share_out,
    warn_if_too_few,
    weigh,
)
from dask_sampling.choose.names import LabelLookup
from dask_sampling.errors import ArgumentError, ArgumentTypeError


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

    Notes
    -----
    A cluster's quota is ``clip(t × weight, 1, size)``, with the ``t`` that gives the total; the
    floor is 0 when ``N`` is less than the number of clusters. Quotas are rounded by largest
    remainder, with ties to the earlier cluster. The arithmetic is exact, and a float weight is
    read as a decimal of 15 digits, so 0.1 and 0.3 give what 1 and 3 give.

    ``"greedy"`` rounds ``N × blend weight`` half to even, and caps it at the size. It then adds
    the shortfall or removes the excess in order of the room left, least first and full ones last.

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
        names = LabelLookup(positions)
        for position in strategy:
            names.require(position)
    weights = weigh(strategy, checked, positions)
    warn_if_too_few(wanted, weights)
    return share_out(checked, wanted, weights, greedy=strategy == "greedy")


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

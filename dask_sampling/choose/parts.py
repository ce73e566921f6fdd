"""The parts of a split, and how many rows of each cluster each of them gets."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.allocation import whole_number
from dask_sampling.errors import ArgumentError, ArgumentTypeError


@dataclass(frozen=True)
class Part:
    """A part that wants a ``count`` of rows in all, or else a ``fraction`` of each cluster."""

    name: str
    count: int = 0
    fraction: Fraction = Fraction(0)


def check_parts(parts: Mapping[str, Any]) -> list[Part]:
    """Read an int as a count, and a float up to 1.0 as a fraction."""
    if not isinstance(parts, Mapping) or not parts:
        raise ArgumentTypeError(
            "parts must map each name to a count or a fraction, such as "
            f"{{'train': 0.8, 'test': 0.2}}, but is {parts!r}."
        )
    checked = [_check_part(name, amount) for name, amount in parts.items()]
    if (total := sum(part.fraction for part in checked)) > 1:
        raise ArgumentError(
            f"The fractions in parts sum to {float(total):g}, which is more than 1."
        )
    return checked


def _check_part(name: str, amount: Any) -> Part:
    fractional = isinstance(amount, numbers.Real) and not isinstance(amount, numbers.Integral)
    if fractional and 0 < amount <= 1:
        # The simplest fraction nearby, so that three of 1/3, or 0.7 + 0.2 + 0.1, make exactly 1.
        nearby = Fraction(float(str(amount)) if isinstance(amount, np.floating) else amount)
        return Part(name, fraction=nearby.limit_denominator(10**12))
    try:
        return Part(name, count=whole_number(amount, "A part"))
    except ArgumentError as error:
        raise type(error)(
            f"parts[{name!r}] must be a whole number of rows or a fraction between 0 and 1, "
            f"not {amount!r}."
        ) from None


def cut(sizes: NDArray[np.int64], fractions: Sequence[Fraction]) -> NDArray[np.int64]:
    """Cut every size at the running sums of ``fractions``, rounding half up.

    Where a size allows one for each positive fraction, each gets at least one. The result has
    one row for each fraction.
    """
    counts = np.zeros((len(fractions), len(sizes)), np.int64)
    later = sum(fraction > 0 for fraction in fractions)
    least = (sizes >= later).astype(np.int64)
    exact, reached, taken = sizes.astype(object), Fraction(0), np.zeros_like(sizes)
    for at, fraction in enumerate(fractions):
        if fraction:
            later, reached = later - 1, reached + fraction
            edge = (2 * reached.numerator * exact + reached.denominator) // (
                2 * reached.denominator
            )
            counts[at] = np.clip(
                edge.astype(np.int64) - taken, least, sizes - taken - later * least
            )
            taken += counts[at]
    return counts

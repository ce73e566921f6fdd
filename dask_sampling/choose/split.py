"""Disjoint samples: each part takes the rows of lowest priority that are left to it."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.allocation import cut, whole_number
from dask_sampling.choose.coding import as_objects
from dask_sampling.choose.draw import Members, Scope, Sieve, draw_lowest, ranks
from dask_sampling.choose.groups import Demand, Holdings, assign_groups
from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError, ArgumentTypeError, warn

# Whole groups never make a fraction exactly, so only a miss by more than this is reported.
_FRACTION_TOLERANCE = 0.2
_UNEVEN_GROUPS = "The groups are too few or too uneven to come closer."
_COUNTS_TOOK_THEM = (
    "Fractions are of all eligible rows, some of which the parts with a count have taken. "
    "Lower the fractions or the counts."
)


@dataclass(frozen=True)
class SplitPart:
    """A part that wants a ``count`` of rows in all, or else a ``fraction`` of each cluster."""

    name: str
    count: int = 0
    fraction: Fraction = Fraction(0)


def check_parts(parts: Mapping[str, Any]) -> list[SplitPart]:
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


def _check_part(name: str, amount: Any) -> SplitPart:
    fractional = isinstance(amount, numbers.Real) and not isinstance(amount, numbers.Integral)
    if fractional and 0 < amount <= 1:
        # The simplest fraction nearby, so that three of 1/3, or 0.7 + 0.2 + 0.1, make exactly 1.
        nearby = Fraction(float(str(amount)) if isinstance(amount, np.floating) else amount)
        return SplitPart(name, fraction=nearby.limit_denominator(10**12))
    try:
        return SplitPart(name, count=whole_number(amount, "A part"))
    except ArgumentError as error:
        raise type(error)(
            f"parts[{name!r}] must be a whole number of rows or a fraction between 0 and 1, "
            f"not {amount!r}."
        ) from None


def split_rows(scope: Scope, parts: Sequence[SplitPart], sieve: Sieve) -> dict[str, Selection]:
    """Draw all parts in one pass, and deal each cluster's rows out in order of priority."""
    left = scope.sizes.copy()
    counts = cut(left, [part.fraction for part in parts])
    for at, part in enumerate(parts):
        ideal = int(counts[at].sum())
        counts[at] = (
            scope.share_out(left, part.count) if part.count else np.minimum(counts[at], left)
        )
        if 0 < (rows := int(counts[at].sum())) < ideal and part.fraction < 1:
            _warn_of_fraction(part, rows, ideal, _COUNTS_TOOK_THEM)
        left -= counts[at]
        _warn_of_gaps(scope, part, counts[at], "Too few rows are left for it")
    totals = counts.sum(axis=0)
    drawn, rank = scope.draw(sieve, totals), ranks(totals)
    selections = {}
    for part, count, stop in zip(parts, counts, np.cumsum(counts, axis=0), strict=True):
        own = (rank >= (stop - count)[drawn.cluster]) & (rank < stop[drawn.cluster])
        selections[part.name] = scope.selection(drawn[own])
    return selections


def split_groups(
    scope: Scope, parts: Sequence[SplitPart], cluster: NDArray[Any], group: NDArray[Any]
) -> dict[str, Selection]:
    """Give every group to one part, then draw each part from its own groups' rows.

    ``cluster`` has each row's position among the scope's clusters, or their number for a row
    that is not eligible. ``group`` has the position of each row's group among the sorted ids.
    """
    n_clusters, seed = len(scope.chosen), scope.options.seed
    ideal = cut(scope.sizes, [part.fraction for part in parts])
    for at, part in enumerate(parts):
        if part.count:
            ideal[at] = scope.share_out(scope.sizes, part.count)
    is_count = np.array([part.count > 0 for part in parts])
    demand = Demand(ideal, np.array([_wanted(scope, part) for part in parts]), is_count)

    rows = np.flatnonzero(np.append(demand.wanted.any(axis=0), False)[cluster])
    holdings = Holdings.of(group[rows], cluster[rows], n_clusters)
    owner = np.full(len(cluster), len(parts), np.min_scalar_type(len(parts)))
    owner[rows] = assign_groups(holdings, demand, seed)[holdings.group_of_row]

    uses_every_row = sum(part.fraction for part in parts) == 1
    selections = {}
    for at, part in enumerate(parts):
        members = Members.of(np.where(owner == at, cluster, n_clusters), n_clusters)
        if part.count:
            counts = scope.share_out(members.sizes, part.count)
        else:
            most = np.maximum(ideal[at], demand.wanted[at])
            counts = members.sizes if uses_every_row else np.minimum(members.sizes, most)
            got, due = int(counts.sum()), int(ideal[at].sum())
            crowded = got < due and ideal.sum() > scope.sizes.sum()
            if part.fraction < 1 and (crowded or abs(got - due) > _FRACTION_TOLERANCE * due):
                _warn_of_fraction(part, got, due, _COUNTS_TOOK_THEM if crowded else _UNEVEN_GROUPS)
        _warn_of_gaps(scope, part, counts, "The groups could not be shared out to give it more")
        drawn = draw_lowest(members.sieve, members.sizes, counts, seed)
        selections[part.name] = scope.selection(drawn)
    return selections


def _wanted(scope: Scope, part: SplitPart) -> NDArray[np.bool_]:
    if part.count:
        return np.asarray(scope.weights(scope.sizes) > 0)
    return np.full(len(scope.chosen), part.fraction > 0)


def _warn_of_gaps(scope: Scope, part: SplitPart, counts: NDArray[np.int64], cause: str) -> None:
    gaps, wanted = [], _wanted(scope, part)
    if counts.sum() < part.count:
        gaps.append(f"{counts.sum():,} of the {part.count:,} rows asked for")
    elif 0 < part.count < wanted.sum():
        cause = f"Its count is less than the number of clusters, {wanted.sum():,}"
    absent = np.flatnonzero(wanted & (counts == 0))
    if len(absent):
        names = ", ".join(map(repr, as_objects(scope.clusters[absent[:5]])))
        more = f" and {len(absent) - 5:,} more" if len(absent) > 5 else ""
        gaps.append(f"no row of the cluster{'s' * (len(absent) > 1)} {names}{more}")
    if gaps:
        warn(f"The part {part.name!r} has {', and '.join(gaps)}. {cause}.")


def _warn_of_fraction(part: SplitPart, rows: int, ideal: int, cause: str) -> None:
    warn(
        f"The part {part.name!r} has {rows:,} rows where its fraction would give {ideal:,}. {cause}"
    )

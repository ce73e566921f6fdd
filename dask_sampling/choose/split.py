"""Disjoint samples: each part takes the rows of lowest priority that are left to it."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.align.indices import whole_number
from dask_sampling.choose.draw import ClusterIndex, Rows, Sieve, draw_lowest, ranks
from dask_sampling.choose.groups import Holdings, PartTargets, assign_groups
from dask_sampling.choose.names import name_clusters
from dask_sampling.choose.priority import ROUNDING, stream_key
from dask_sampling.choose.rounding import PartCounts, cut, cut_to_totals, round_at_random
from dask_sampling.choose.scope import Scope
from dask_sampling.choose.selection import FoldRows, Selection, cluster_numbers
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

    @property
    def takes_the_rest(self) -> bool:
        return self.fraction == 1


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
        return SplitPart(name, count=whole_number(amount, "A part", least=1))
    except ArgumentError as error:
        raise type(error)(
            f"parts[{name!r}] must be a whole number of rows, 1 or more, or a fraction between 0 "
            f"and 1, "
            f"not {amount!r}."
        ) from None


def split_rows(scope: Scope, parts: Sequence[SplitPart], sieve: Sieve) -> dict[str, Selection]:
    """Draw all parts in one pass, and deal each cluster's rows out in order of priority."""
    ideal = _ideal_fractions(scope, parts)
    counts = _in_turn(scope, parts, ideal)
    if counts is None:
        counts = _in_proportion(scope, parts, ideal)
    _refuse_empty(parts, counts, "Too few rows are eligible. Give it more, or leave it out")
    for part, count, due in zip(parts, counts, ideal.sum(axis=1).tolist(), strict=True):
        if count.sum() < due and not part.takes_the_rest:
            _warn_of_fraction(part, int(count.sum()), due, _COUNTS_TOOK_THEM)
        _warn_of_gaps(scope, part, count, "There are too few rows for all the parts")
    totals = counts.sum(axis=0)
    drawn, rank = scope.draw(sieve, totals), ranks(totals)
    selections = {}
    for part, count, stop in zip(parts, counts, np.cumsum(counts, axis=0), strict=True):
        own = (rank >= (stop - count)[drawn.cluster]) & (rank < stop[drawn.cluster])
        selections[part.name] = scope.selection(drawn[own])
    return selections


def _ideal_fractions(scope: Scope, parts: Sequence[SplitPart]) -> PartCounts:
    key = stream_key(scope.seed, ROUNDING)
    return cut_to_totals(scope.sizes, [part.fraction for part in parts], key)


def _in_turn(scope: Scope, parts: Sequence[SplitPart], ideal: PartCounts) -> PartCounts | None:
    """Serve each part from the rows that remain. Return None if that would cheat a later part."""
    counts, alone, left = np.zeros_like(ideal), ideal.copy(), scope.sizes.copy()
    is_short = False
    for at in sorted(range(len(parts)), key=lambda at: parts[at].takes_the_rest):
        if count := parts[at].count:
            alone[at] = scope.share_out(scope.sizes, count, part=at)
            counts[at] = scope.share_out(left, count, part=at)
            asked = scope.share_out(left, count, caps=_no_caps(scope), part=at)
            follows_a_count = any(part.count for part in parts[:at])
            is_short |= bool(((asked > left) & follows_a_count).any() or alone[at][left == 0].any())
        else:
            alone[at] = 1 if parts[at].takes_the_rest else ideal[at]
            counts[at] = np.minimum(ideal[at], left)
            is_short |= bool((alone[at] > left).any())
        left -= counts[at]
    return None if is_short and (alone.sum(axis=0) > scope.sizes).any() else counts


def _in_proportion(scope: Scope, parts: Sequence[SplitPart], ideal: PartCounts) -> PartCounts:
    """Share each cluster that is too small for all parts in proportion to what they ask of it.

    A part with a count makes up for that in other clusters, which may become too small in turn.
    A fraction cannot, so it is served first if that leaves enough rows for the counts.
    """
    sizes, key = scope.sizes, stream_key(scope.seed, ROUNDING + 1)
    is_rest = np.array([part.takes_the_rest for part in parts])
    caps, served = np.array([_no_caps(scope)] * len(parts)), _served_first(scope, parts, ideal)
    ideal, sizes = np.where(served.sum(axis=1)[:, None], 0, ideal), sizes - served.sum(axis=0)
    while True:
        counts = np.minimum(ideal, caps)
        for at, part in enumerate(parts):
            if part.count:
                counts[at] = scope.share_out(scope.sizes, part.count, caps=caps[at], part=at)
        # A part that takes the rest is content with any, unless that is none.
        is_small = np.where(is_rest[:, None], counts > 0, counts).sum(axis=0) > sizes
        if not is_small.any():
            break
        least = (counts > 0) & (sizes >= np.count_nonzero(counts, axis=0))
        caps[:, is_small] = round_at_random(counts, sizes, least, key)[:, is_small]
    counts[is_rest] = 0
    for at, part in enumerate(parts):
        # Rounding can leave one part short, and rows that were set aside for another unused.
        if (short := part.count - int(counts[at].sum())) > 0:
            left = (sizes - counts.sum(axis=0) - is_rest.any()).clip(0)
            counts[at] += scope.share_out(scope.sizes, short, caps=left, part=at)
    counts[is_rest] = sizes - counts.sum(axis=0)
    return np.asarray(counts + served)


def _served_first(scope: Scope, parts: Sequence[SplitPart], ideal: PartCounts) -> PartCounts:
    """Return the fractions' rows, less any that the other parts need to have one of a cluster."""
    served, n_counts = (
        ideal * [[0 < p.fraction < 1] for p in parts],
        sum(p.count > 0 for p in parts),
    )
    if served.sum() + sum(part.count for part in parts) > scope.sizes.sum():
        return np.zeros_like(ideal)
    most = np.where(scope.sizes >= len(parts), scope.sizes - n_counts, scope.sizes)
    while (over := np.flatnonzero(served.sum(axis=0) > most)).size:
        served[served[:, over].argmax(axis=0), over] -= 1
    return np.asarray(served)


def _no_caps(scope: Scope) -> NDArray[np.int64]:
    return np.full_like(scope.sizes, scope.sizes.sum())


def split_groups(
    scope: Scope, parts: Sequence[SplitPart], cluster: NDArray[Any], group: NDArray[Any]
) -> dict[str, Selection]:
    """Give every group to one part, then draw each part from its own groups' rows.

    ``cluster`` has each row's position among the scope's clusters, or their number for a row
    that is not eligible. ``group`` has the position of each row's group among the sorted ids.
    """
    n_clusters = len(scope.chosen)
    wanted = np.array([_wanted(scope, part) for part in parts])
    rows = np.flatnonzero(np.append(wanted.any(axis=0), False)[cluster])
    holdings = Holdings.of(group[rows], cluster[rows], n_clusters)
    is_count = np.array([part.count > 0 for part in parts])
    ideal = _ideal_fractions(scope, parts)
    aim = cut(scope.sizes, [part.fraction for part in parts])
    for at in np.flatnonzero(is_count).tolist():
        aim[at] = ideal[at] = scope.share_out(scope.sizes, parts[at].count, part=at)
    # Rounding each cluster on its own is close enough if it shifts no total by half a group.
    is_close = 2 * abs((aim - ideal).sum(axis=1)).max() * len(holdings.starts) < len(rows)
    dealt = [
        assign_groups(holdings, PartTargets(each, wanted, is_count), scope.seed)[
            holdings.group_of_row
        ]
        for each in ([aim] if is_close else [aim, ideal])
    ]

    def shortfall(owners: NDArray[np.intp]) -> int:
        return int((ideal.sum(axis=1) - np.bincount(owners, minlength=len(parts))).clip(0).sum())

    owner = np.full(len(cluster), len(parts), np.min_scalar_type(len(parts)))
    owner[rows] = min(dealt, key=shortfall)
    members = [
        ClusterIndex.of(np.where(owner == at, cluster, n_clusters), n_clusters)
        for at in range(len(parts))
    ]
    counts = np.array([own.sizes for own in members])
    for at, part in enumerate(parts):
        if part.count:
            counts[at] = scope.share_out(members[at].sizes, part.count, part=at)
        elif sum(part.fraction for part in parts) < 1:
            counts[at] = np.minimum(counts[at], np.maximum(ideal[at], wanted[at]))
    _refuse_empty(
        parts, counts, f"There are too few groups, {len(holdings.starts):,}, to share out"
    )

    selections = {}
    for part, own, count, due in zip(
        parts, members, counts, ideal.sum(axis=1).tolist(), strict=True
    ):
        got = int(count.sum())
        crowded = got < due and ideal.sum() > scope.sizes.sum()
        if 0 < part.fraction < 1 and (crowded or abs(got - due) > _FRACTION_TOLERANCE * due):
            _warn_of_fraction(part, got, due, _COUNTS_TOOK_THEM if crowded else _UNEVEN_GROUPS)
        _warn_of_gaps(scope, part, count, "The groups could not be shared out to give it more")
        drawn = draw_lowest(own.sieve, own.sizes, count, scope.seed)
        selections[part.name] = replace(scope.selection(drawn), _is_grouped=True)
    return selections


def with_complements(scope: Scope, tests: Sequence[Selection]) -> list[tuple[Selection, Selection]]:
    """Put before each part of a split the rows of all the other parts."""
    sizes = scope.census.sizes.copy()
    sizes[scope.chosen] = tests[0].sizes  # Rows without a group are not counted.
    scope = replace(scope, census=replace(scope.census, sizes=sizes))
    rows = np.concatenate([test.indices for test in tests])
    order = np.argsort(rows)
    every = Rows(rows, np.concatenate(list(map(cluster_numbers, tests))))[order]
    part = np.repeat(np.arange(len(tests)), list(map(len, tests)))[order]
    others = (scope.selection(every[part != at]) for at in range(len(tests)))
    return [
        (FoldRows.of(replace(train, _is_grouped=test._is_grouped)), FoldRows.of(test))
        for train, test in zip(others, tests, strict=True)
    ]


def _refuse_empty(parts: Sequence[SplitPart], counts: PartCounts, cause: str) -> None:
    for part, count in zip(parts, counts, strict=True):
        if not count.any():
            raise ArgumentError(f"The part {part.name!r} would be empty. {cause}.")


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
    if (absent := wanted & (counts == 0)).any():
        gaps.append(f"no row of {name_clusters(scope.clusters[absent])}")
    if gaps:
        warn(f"The part {part.name!r} has {', and '.join(gaps)}. {cause}.")


def _warn_of_fraction(part: SplitPart, rows: int, ideal: int, cause: str) -> None:
    warn(
        f"The part {part.name!r} has {rows:,} rows where its fraction would give {ideal:,}. {cause}"
    )

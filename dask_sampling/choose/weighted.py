"""Draws with a weight for each row: the rows of lowest key, and what each then stands for.

A key is an exponential time divided by the weight, so the lowest keys come as they would in
drawing one row after another, each with a chance in proportion to its weight.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.census import LabelBlock, LabelBlocks, merge_in_a_tree
from dask_sampling.choose.draw import LABELS_CHANGED, ClusterIndex, Rows, ranks
from dask_sampling.choose.priority import DRAW, priorities, stream_key, uniforms
from dask_sampling.errors import ArgumentError

Floats = NDArray[np.float64]
Counts = NDArray[np.int64]

_SLAB = 1 << 18
_MOST_ROUNDS = 6


@dataclass(frozen=True)
class Keyed:
    """Rows with their clusters, weights and keys."""

    rows: NDArray[np.int64]
    cluster: NDArray[Any]
    p: Floats
    keys: Floats

    @classmethod
    def of(cls, stream: NDArray[np.uint64], rows: Any, cluster: NDArray[Any], p: Floats) -> Keyed:
        rows = np.asarray(rows, np.int64)
        with np.errstate(over="ignore"):
            return cls(rows, cluster, p, -np.log1p(-uniforms(stream, rows)) / p)

    @classmethod
    def joined(cls, parts: Sequence[Keyed]) -> Keyed:
        fields = zip(*((each.rows, each.cluster, each.p, each.keys) for each in parts), strict=True)
        return cls(*map(np.concatenate, fields))

    def __getitem__(self, which: Any) -> Keyed:
        return Keyed(self.rows[which], self.cluster[which], self.p[which], self.keys[which])

    def lowest(self, stream: NDArray[np.uint64], counts: Counts) -> NDArray[np.intp]:
        """Return where each cluster's lowest keys are, by cluster and then in ascending order."""
        near = self._candidates(counts)
        own = self[near]
        order = np.lexsort((priorities(stream, own.rows), own.keys, own.cluster))
        held = np.bincount(own.cluster, minlength=len(counts))
        return np.asarray(near[order[ranks(held) < counts[own.cluster[order]]]])

    def _candidates(self, counts: Counts) -> NDArray[np.intp]:
        """Find a few more rows than are needed, without sorting the rest.

        About ``t × sum(p)`` keys lie below ``t``. A few heavy rows make that too hopeful, so the
        limit is raised again for the weight that is left.
        """
        found, left = [], np.arange(len(self.rows))
        limits, needed, rest = np.zeros(len(counts)), counts, self
        for _ in range(_MOST_ROUNDS if len(left) > 4 * counts.sum() else 0):
            with np.errstate(divide="ignore", over="ignore"):
                wanted = needed.clip(0) * 1.5 + 8
                limits += wanted / np.bincount(rest.cluster, rest.p, len(counts))
            is_low = rest.keys <= limits[rest.cluster]
            found.append(left[is_low])
            needed = needed - np.bincount(rest.cluster[is_low], minlength=len(counts))
            stays = np.flatnonzero((needed > 0)[rest.cluster] & ~is_low)
            left, rest = left[stays], rest[stays]
        return np.concatenate([*found, left])


#: From a seed and a count for each cluster, to that many of its lowest keys in order.
WeightedSieve = Callable[[int, Counts], Keyed]


def weighted_sieve_of_blocks(blocks: LabelBlocks, clusters: NDArray[Any]) -> WeightedSieve:
    def sieve(seed: int, counts: Counts) -> Keyed:
        stream = stream_key(seed, DRAW)
        work = partial(_of_block, clusters, stream, counts)
        found: Keyed = blocks.fold(work, partial(_merge, stream, counts))
        return found

    return sieve


def weighted_sieve_of_index(members: ClusterIndex, p: Floats) -> WeightedSieve:
    """``p`` has the weight of each of the index's rows."""

    def sieve(seed: int, counts: Counts) -> Keyed:
        wanted = np.flatnonzero(counts)
        weights = ClusterIndex(p, members.starts, members.sizes).gather(wanted)[0]
        return _in_slabs(stream_key(seed, DRAW), counts, *members.gather(wanted), weights)

    return sieve


def _of_block(
    clusters: NDArray[Any], stream: NDArray[np.uint64], counts: Counts, block: LabelBlock
) -> Keyed:
    assert block.p is not None
    table = block.cluster_of_code(clusters)
    table[np.append(counts, 0)[table] == 0] = len(clusters)
    cluster = table.astype(np.min_scalar_type(len(clusters)))[block.codes]
    return _in_slabs(stream, counts, block.rows(), cluster, block.p)


def _in_slabs(
    stream: NDArray[np.uint64], counts: Counts, rows: Any, cluster: NDArray[Any], p: NDArray[Any]
) -> Keyed:
    """Rows whose cluster is past the end of ``counts`` are left out."""

    def lowest(part: slice) -> Keyed:
        own, at = rows[part], np.flatnonzero(cluster[part] < len(counts))
        own = at + own.start if isinstance(own, range) else own[at]
        keyed = Keyed.of(stream, own, cluster[part][at].astype(np.intp), p[part][at].astype(float))
        return keyed[keyed.lowest(stream, counts)]

    slabs = (slice(start, start + _SLAB) for start in range(0, max(len(rows), 1), _SLAB))
    return merge_in_a_tree(map(lowest, slabs), partial(_merge, stream, counts))


def _merge(stream: NDArray[np.uint64], counts: Counts, parts: list[Keyed]) -> Keyed:
    joined = Keyed.joined(parts)
    return joined[joined.lowest(stream, counts)]


def draw_weighted(
    sieve: WeightedSieve, sizes: Counts, counts: Counts, seed: int
) -> tuple[Rows, Floats]:
    """Return each cluster's rows, and how many rows each stands for."""
    if not counts.any():
        return Rows(np.empty(0, np.int64), np.empty(0, np.intp)), np.empty(0)
    asked = np.minimum(counts + (counts > 0), sizes)
    found = sieve(seed, asked)
    if not np.array_equal(np.bincount(found.cluster, minlength=len(sizes)), asked):
        raise ArgumentError(LABELS_CHANGED)
    is_taken, first_left = ranks(asked) < counts[found.cluster], np.full(len(sizes), np.inf)
    first_left[found.cluster[~is_taken]] = found.keys[~is_taken]
    taken = found[is_taken]
    # Given the other keys, a row is taken exactly if its own lies below that of the first one left.
    with np.errstate(over="ignore"):
        inverse = 1 / -np.expm1(-taken.p * first_left[taken.cluster]).clip(max=-1e-300)
    totals = np.bincount(taken.cluster, inverse, len(sizes))
    return Rows(taken.rows, taken.cluster), inverse / totals[taken.cluster] * sizes[taken.cluster]


class WithReplacement:
    """Draws any number of independent rows from each cluster, in proportion to their weights."""

    def __init__(self, members: ClusterIndex, p: Floats) -> None:
        self._members = members
        shares = p / np.repeat(np.maximum.reduceat(p, members.starts), members.sizes)
        shares /= np.repeat(np.add.reduceat(shares, members.starts), members.sizes)
        self._edges = np.append(0, np.cumsum(shares))

    def rows(self, cluster: NDArray[Any], chance: Floats) -> NDArray[np.int64]:
        """Return the row of each cluster that a number in [0, 1) falls on."""
        first, sizes = self._members.starts[cluster], self._members.sizes[cluster]
        low, high = self._edges[first], self._edges[first + sizes]
        at = self._edges.searchsorted(low + chance * (high - low), side="right") - 1
        return np.asarray(self._members.rows[at.clip(first, first + sizes - 1)], np.int64)

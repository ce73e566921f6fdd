"""Finds the rows of lowest priority in each cluster, which are the rows that a draw takes.

Priorities are uniform, so a cluster's size and count tell how low the wanted ones must be. A sieve
over blocks of labels, or over an index, keeps only rows under that limit, a few more than are
needed, and nothing else is sorted.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose import compiled
from dask_sampling.choose.census import LabelBlock, LabelBlocks
from dask_sampling.choose.priority import (
    DRAW,
    G,
    mix,
    order_within,
    priorities,
    stream_key,
)
from dask_sampling.errors import ArgumentError

# A shorter slab makes threads wait for the GIL, and a longer one leaves the processor's cache.
_SLAB = 1 << 17
_STEPS = np.arange(_SLAB, dtype=np.uint64) * G
_NO_LIMIT = np.uint64(2**64 - 1)

LABELS_CHANGED = (
    "The labels changed between being counted and being drawn from. Stop whatever writes to "
    "them, or persist a dask array that differs on each compute."
)

NOTHING_ELIGIBLE = (
    "no row is eligible. Check the labels, and any clusters, exclude, where or weights."
)


@dataclass(frozen=True)
class Rows:
    """Row positions, and the position of each one's cluster."""

    rows: NDArray[np.int64]
    cluster: NDArray[np.intp]

    def __getitem__(self, which: NDArray[Any]) -> Rows:
        return Rows(self.rows[which], self.cluster[which])


# From a seed and a share of each cluster (0: none wanted), to about that share of its rows: those
# that come first in the draw, by cluster and then in the draw's order.
Sieve = Callable[[int, NDArray[np.float64]], Rows]


def draw_lowest(
    sieve: Sieve, sizes: NDArray[np.int64], counts: NDArray[np.int64], seed: int
) -> Rows:
    """Return each cluster's first ``counts`` rows, by cluster and then in the draw's order."""
    if not counts.any():
        return _join([])
    expected = np.where(counts > 0, _with_margin(counts), 0)
    while True:
        found = sieve(seed, expected / np.maximum(sizes, 1))
        held = np.bincount(found.cluster, minlength=len(sizes))
        short = held < counts
        if not short.any():
            return found[ranks(held) < counts[found.cluster]]
        if (expected[short] >= sizes[short]).any():
            raise ArgumentError(LABELS_CHANGED)
        expected[short] *= 4


def ranks(lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Return ``0, 1, ... length - 1`` for each length, end to end."""
    starts: NDArray[np.int64] = np.repeat(np.cumsum(lengths) - lengths, lengths)
    return np.arange(len(starts)) - starts


def sieve_blocks(blocks: LabelBlocks, clusters: NDArray[Any]) -> Sieve:
    """Return the sieve that makes one pass over ``blocks``."""

    def sieve(seed: int, shares: NDArray[np.float64]) -> Rows:
        key = stream_key(seed, DRAW)
        work = partial(_sieve_block, clusters, key, limits_of(shares))
        return _by_priority(blocks.fold(work, _join), key)

    return sieve


def _by_priority(found: Rows, key: NDArray[np.uint64]) -> Rows:
    return found[order_within(found.cluster, priorities(key, found.rows))]


def sieve_rows(
    rows: range | NDArray[Any],
    codes: NDArray[Any],
    key: NDArray[np.uint64],
    limits: NDArray[np.uint64],
) -> Rows:
    """Return the rows whose priority is within their code's limit, each with its code."""
    kept = []
    for start in range(0, len(rows), _SLAB):
        slab, slab_codes = rows[start : start + _SLAB], codes[start : start + _SLAB]
        if isinstance(slab, range):
            priority = mix(_STEPS[: len(slab)] + (_STEPS[1:2] * np.uint64(slab.start + 1) + key))
        else:
            priority = priorities(key, slab)
        # Codes are in range; "wrap" only spares take its slower bounds check.
        at = np.flatnonzero(priority <= limits.take(slab_codes, mode="wrap"))
        found = at + slab.start if isinstance(slab, range) else slab[at].astype(np.int64)
        kept.append(Rows(found, slab_codes[at].astype(np.intp)))
    joined = _join(kept)
    return joined[limits[joined.cluster] > 0]  # One row in 2**64 has the priority 0.


def _sieve_block(
    clusters: NDArray[Any], key: NDArray[np.uint64], limits: NDArray[np.uint64], block: LabelBlock
) -> Rows:
    cluster = block.cluster_of_code(clusters)
    found = sieve_codes(block, key, np.append(limits, np.uint64(0))[cluster])
    return Rows(found.rows, cluster[found.cluster])


def sieve_codes(block: LabelBlock, key: NDArray[np.uint64], limits: NDArray[np.uint64]) -> Rows:
    """Return the eligible rows whose priority is within their code's limit, with their codes."""
    if not compiled.loops:
        return sieve_rows(block.rows(), block.codes, key, limits)
    found = compiled.loops.sieve(block.for_loops(), block.line_starts(), int(key[0]), limits[:-1])
    return Rows(*np.frombuffer(found, np.int64).reshape(-1, 2).T)


def _with_margin(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return how many rows to aim for. Too few turn up about once in 30,000 times at worst."""
    return np.asarray(counts + 4 * np.sqrt(counts) + 12)


def limits_of(shares: NDArray[np.float64]) -> NDArray[np.uint64]:
    """Return the priorities under which these shares of all rows are expected."""
    whole = shares >= 1
    return np.where(whole, _NO_LIMIT, (np.where(whole, 0, shares) * 2.0**64).astype(np.uint64))


def _join(parts: list[Rows]) -> Rows:
    return Rows(
        np.concatenate([np.empty(0, np.int64), *(part.rows for part in parts)]),
        np.concatenate([np.empty(0, np.intp), *(part.cluster for part in parts)]),
    )


_Piece = tuple[tuple[slice, ...], NDArray[Any]]


@dataclass(frozen=True)
class ClusterIndex:
    """Cluster ``i`` has the ``sizes[i]`` ascending rows that begin at ``rows[starts[i]]``."""

    rows: NDArray[Any]
    starts: NDArray[np.int64]
    sizes: NDArray[np.int64]

    @classmethod
    def of(cls, cluster: NDArray[Any], n_clusters: int) -> ClusterIndex:
        """Index rows by their cluster's position. Those at ``n_clusters`` are left out."""
        sizes = np.bincount(cluster, minlength=n_clusters)[:n_clusters]
        rows = np.argsort(cluster, kind="stable")[: sizes.sum()]
        narrow = np.uint32 if len(cluster) < 2**32 else np.int64
        return cls(rows.astype(narrow), np.cumsum(sizes) - sizes, sizes)

    def __getitem__(self, clusters: slice) -> ClusterIndex:
        """Return the index of some consecutive clusters, without copying their rows."""
        sizes, first = self.sizes[clusters], self.sizes[: clusters.start or 0].sum()
        return ClusterIndex(
            self.rows[first : first + sizes.sum()], self.starts[clusters] - first, sizes
        )

    def gather(self, wanted: NDArray[np.intp]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the rows of some clusters end to end, and each row's cluster."""
        starts, sizes = self.starts[wanted], self.sizes[wanted]
        spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        rows = np.concatenate([self.rows[start:stop] for start, stop in spans])
        return rows, np.repeat(wanted.astype(np.min_scalar_type(len(self.sizes))), sizes)

    def sieve(self, seed: int, shares: NDArray[np.float64]) -> Rows:
        """Return about these shares of the clusters' rows, lowest priority first."""
        key, limits = stream_key(seed, DRAW), limits_of(shares)
        return _by_priority(sieve_rows(*self.gather(np.flatnonzero(limits)), key, limits), key)


def index_clusters(
    blocks: LabelBlocks, clusters: NDArray[Any]
) -> tuple[ClusterIndex, ClusterIndex]:
    """Index each cluster's eligible rows, and apart from them those that ``where`` leaves out."""
    k = len(clusters)
    both = ClusterIndex.of(_for_each_row(blocks, partial(_locate_masked, clusters), 2 * k), 2 * k)
    return both[:k], both[k:]


def weights_of_rows(blocks: LabelBlocks, members: ClusterIndex) -> NDArray[np.float64]:
    """Return the weight of each of an index's rows."""
    every = np.empty(blocks.shape)
    for region, p in blocks.fold(_weights, _chain):
        every[region] = p.reshape(every[region].shape)
    if not (p := every.ravel()[members.rows]).all():
        raise ArgumentError(LABELS_CHANGED)
    return np.asarray(p)


def _weights(block: LabelBlock) -> list[_Piece]:
    assert block.p is not None
    return [(block.region, block.p)]


def cluster_of_rows(blocks: LabelBlocks, clusters: NDArray[Any]) -> NDArray[Any]:
    """Return each row's position in ``clusters``, or ``len(clusters)`` where it has none."""
    return _for_each_row(blocks, partial(_locate, clusters), len(clusters))


def _for_each_row(
    blocks: LabelBlocks, work: Callable[[LabelBlock], list[_Piece]], largest: int
) -> NDArray[Any]:
    result = np.empty(blocks.shape, np.min_scalar_type(largest))
    for region, positions in blocks.fold(work, _chain):
        result[region] = positions.reshape(result[region].shape)
    return result.ravel()


def _locate(clusters: NDArray[Any], block: LabelBlock) -> list[_Piece]:
    table = block.cluster_of_code(clusters).astype(np.min_scalar_type(len(clusters)))
    return [(block.region, table.take(block.codes))]


def _locate_masked(clusters: NDArray[Any], block: LabelBlock) -> list[_Piece]:
    """Of ``k`` clusters, put a row that is not eligible ``k`` further on, and one of none at 2k."""
    k, table = len(clusters), block.cluster_of_code(clusters)
    table = np.where(table < k, table, 2 * k).astype(np.min_scalar_type(2 * k))
    positions = table.take(block.unmasked_codes)
    if block.where is not None:
        positions += (~block.where & (positions < k)) * table.dtype.type(k)
    return [(block.region, positions)]


def _chain(parts: list[list[_Piece]]) -> list[_Piece]:
    return list(itertools.chain.from_iterable(parts))

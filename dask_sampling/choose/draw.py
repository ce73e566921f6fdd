"""From a census and the options of a draw to a ``Selection``: each cluster's lowest priorities.

Priorities are uniform, so a cluster's size and count tell how low the wanted ones must be. A sieve
over blocks of labels, or over an index, keeps only rows under that limit, a few more than are
needed, and nothing else is sorted.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.allocation import Strategy, check_strategy, share_out_fairly, weigh
from dask_sampling.choose.census import Census, LabelBlock, LabelBlocks
from dask_sampling.choose.coding import are_combinations
from dask_sampling.choose.nested import Tree
from dask_sampling.choose.priority import (
    DRAW,
    SHUFFLE,
    TIES,
    G,
    Seed,
    mix,
    order_within,
    priorities,
    resolve_seed,
    stream_key,
    unused_seed,
)
from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError, warn

# Small enough for the arithmetic on a slab to stay in the processor's cache.
_SLAB = 1 << 15
_STEPS = np.arange(_SLAB, dtype=np.uint64) * G
_NO_LIMIT = np.uint64(2**64 - 1)

LABELS_CHANGED = (
    "The labels changed between being counted and being drawn from. Stop whatever writes to "
    "them, or persist a dask array that differs on each compute."
)

Order = Literal["row", "cluster", "shuffle"]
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
    found = sieve_rows(block.rows(), block.codes, key, np.append(limits, np.uint64(0))[cluster])
    return Rows(found.rows, cluster[found.cluster])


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
    if block.codes is not block.unmasked_codes:
        positions += ((block.codes > len(block.values)) & (positions < k)) * table.dtype.type(k)
    return [(block.region, positions)]


def _chain(parts: list[list[_Piece]]) -> list[_Piece]:
    return list(itertools.chain.from_iterable(parts))


@dataclass(frozen=True)
class DrawOptions:
    """Which clusters to draw from, how to weigh them, and how to order the rows."""

    strategy: Strategy
    clusters: object
    order: Order
    seed: int

    @classmethod
    def checked(cls, strategy: Strategy, clusters: object, order: Order, rng: Seed) -> DrawOptions:
        if not isinstance(order, str) or order not in get_args(Order):
            raise ArgumentError(f'order must be "row", "cluster" or "shuffle", not {order!r}.')
        return cls(check_strategy(strategy), clusters, order, resolve_seed(rng))

    def scope(self, census: Census) -> Scope:
        """Look up the labels that the options name."""
        if isinstance(self.strategy, Mapping):
            for label in self.strategy:
                if census.names.find(label) is None and census.excluded.find(label) is None:
                    warn(
                        f"strategy has a weight for {label!r}, but no eligible row has that label."
                    )
                    break
        return Scope(self, census, census.chosen(self.clusters))


@dataclass(frozen=True)
class Scope:
    """Options applied to a census. Its sizes and counts have one entry a chosen cluster."""

    options: DrawOptions
    census: Census
    chosen: NDArray[np.intp]

    @property
    def clusters(self) -> NDArray[Any]:
        return self.census.clusters[self.chosen]

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.census.sizes[self.chosen]

    @property
    def seed(self) -> int:
        """The seed that the draw uses: the caller's, unless that chose the eligible rows."""
        return unused_seed(self.options.seed, self.census.seeds)

    @cached_property
    def tree(self) -> Tree | None:
        """The clusters by label column, if the draw is nested over several."""
        is_nested = self.options.strategy == "nested" and are_combinations(self.clusters)
        return Tree.of(self.clusters) if is_nested else None

    def ties(self, part: int = 0) -> NDArray[np.uint64]:
        """Return the key that breaks ties between clusters. Each part of a split has its own."""
        return stream_key(self.seed, TIES + part)

    def weights(self, sizes: NDArray[np.int64]) -> NDArray[Any]:
        return weigh(self.options.strategy, sizes, self.clusters)

    def share_out(
        self,
        sizes: NDArray[np.int64],
        wanted: int,
        *,
        caps: NDArray[np.int64] | None = None,
        part: int = 0,
    ) -> NDArray[np.int64]:
        """Share rows out among clusters of these sizes, which by default also cap the counts."""
        greedy = self.options.strategy == "greedy" and (caps is None or caps is sizes)
        caps = sizes if caps is None else np.where(sizes > 0, caps, 0)
        if self.tree is not None:
            return self.tree.share_out(caps, wanted, self.ties(part))
        weights = np.where(caps > 0, self.weights(sizes), 0)
        return share_out_fairly(caps, wanted, weights, self.ties(part), greedy=greedy)

    def draw(self, sieve: Sieve, counts: NDArray[np.int64]) -> Rows:
        """Draw through a sieve over all of the census's clusters. Counts past a size go round."""
        distinct = np.minimum(counts, self.sizes)
        every_count = np.zeros_like(self.census.sizes)
        every_count[self.chosen] = distinct
        drawn = draw_lowest(sieve, self.census.sizes, every_count, self.seed)
        drawn = Rows(drawn.rows, np.searchsorted(self.chosen, drawn.cluster))
        if (distinct == counts).all():
            return drawn
        rounds, rest = np.divmod(counts, self.sizes)
        copies = rounds[drawn.cluster] + (ranks(distinct) < rest[drawn.cluster])
        return Rows(np.repeat(drawn.rows, copies), np.repeat(drawn.cluster, copies))

    def selection(self, drawn: Rows, chunk_shape: tuple[int, ...] | None = None) -> Selection:
        """Put drawn rows in the order that was asked for."""
        if self.options.order == "shuffle":
            places = _told_apart(drawn.rows, math.prod(self.census.shape))
            order = np.argsort(priorities(stream_key(self.seed, SHUFFLE), places))
        elif self.options.order == "cluster":
            order = np.lexsort((drawn.rows, drawn.cluster))
        else:
            order = np.argsort(drawn.rows)
        dimensions = self.census.dimensions
        return Selection(
            indices=drawn.rows[order],
            clusters=natural_dtype(self.clusters),
            sizes=self.sizes,
            seed=self.options.seed,
            shape=self.census.shape,
            _cluster=drawn.cluster[order],
            chunk_shape=chunk_shape,
            _seen=self.census.seen,
            _seeds=self.census.seeds | {self.seed},
            _dimensions=dimensions and dimensions.remembered_at(drawn.rows),
        )


def _told_apart(rows: NDArray[np.int64], n_labels: int) -> NDArray[np.uint64]:
    """Return ``row + c × n_labels`` for copy ``c`` of each row, whose copies lie together."""
    firsts = np.flatnonzero(np.diff(rows, prepend=-1))
    copy = ranks(np.diff(firsts, append=len(rows)))
    return rows.astype(np.uint64) + copy.astype(np.uint64) * np.uint64(n_labels)


def natural_dtype(clusters: NDArray[Any]) -> NDArray[Any]:
    """Return numbers that are held as objects in a numeric dtype, if that changes none."""
    values = clusters.tolist() if clusters.dtype == object else []
    if values and all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        numbers = np.array(values)
        if numbers.tolist() == values:
            return numbers
    return clusters

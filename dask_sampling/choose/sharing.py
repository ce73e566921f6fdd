"""The random order for ``share_chunks``, which makes clusters draw from the same chunks.

Every row gets a random arrival time, and each cluster takes its rows that arrive first.

A *cell* is the ``m`` rows, eligible or not, that one label has in one chunk. They arrive in order
of priority, after waits that depend on the chunk alone, so a chunk that is early for one cluster
is early for all. Users keep seeds for years, so nothing here may ever give another order. With
``s`` rows in a chunk, the priorities on stream ``1 - 2s``, and modulo 2**64::

    key        = mix(mix(seed + G) - 2 * s)
    chunk_key  = mix(key + (chunk + 1) * G)
    wait(i)    = -log(((mix(chunk_key + (i + 1) * G) >> 11) + 1) / 2**53)
    arrival(j) = sum of wait(i) / (m - i) for i = 0 ... j

Arrival times are exponentially distributed, so a cluster's size and count predict a *cut-off* time
by which enough of its rows have arrived. Few cells have a row before that time, and only the rows
of those cells are hashed or sorted.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose import compiled
from dask_sampling.choose.census import LabelBlock, LabelBlocks
from dask_sampling.choose.chunks import SharedChunks
from dask_sampling.choose.draw import ClusterIndex, Rows, Sieve, limits_of, ranks
from dask_sampling.choose.priority import order_within, priorities, stream_key

# Rows are pre-filtered in slabs that fit the CPU cache, and get their arrival times in larger
# batches.
_SLAB, _BATCH = 1 << 17, 1 << 18
# No wait is over 37, so every arrival lies between these.
_BEFORE_ALL, _AFTER_ALL = -1.0, 1e4
# The pre-filter multiplies where the exact formula divides, so it allows for rounding.
_SLACK = 1 + 1e-9


def sieve_shared_blocks(blocks: LabelBlocks, clusters: NDArray[Any], shared: SharedChunks) -> Sieve:
    """Return the sieve that makes one pass over ``blocks``, each of which is whole chunks."""

    def sieve(seed: int, shares: NDArray[np.float64]) -> Rows:
        waiting = _WaitingTimes.of(shared, seed, shares)
        found = blocks.fold(partial(_in_block, waiting, clusters), _Leaders.join)
        return waiting.in_order(found)

    return sieve


def sieve_shared_index(
    eligible: ClusterIndex, left_out: ClusterIndex, shared: SharedChunks
) -> Sieve:
    """Return the sieve that visits only the wanted clusters of an index, a few at a time."""

    def sieve(seed: int, shares: NDArray[np.float64]) -> Rows:
        waiting, wanted = _WaitingTimes.of(shared, seed, shares), np.flatnonzero(shares)
        reached = np.cumsum(eligible.sizes[wanted] + left_out.sizes[wanted])
        if shared.count < reached[-1]:
            waiting = replace(
                waiting, every_first_wait=waiting.first_waits(np.arange(shared.count))
            )
        batches = np.split(wanted, np.flatnonzero(np.diff(reached // _BATCH)) + 1)
        found = [_in_index(waiting, eligible, left_out, some) for some in batches]
        return waiting.in_order(_Leaders.join(found))

    return sieve


@dataclass(frozen=True)
class _Candidates:
    """Every row of some cells."""

    rows: NDArray[Any]
    cluster: NDArray[Any]
    chunk: NDArray[Any]
    eligible: NDArray[np.bool_]

    def __getitem__(self, at: NDArray[np.intp]) -> _Candidates:
        return _Candidates(*(getattr(self, field.name).take(at) for field in fields(self)))


@dataclass(frozen=True)
class _Leaders:
    """The first rows of some cells, by cell and then priority: at least all that arrive in time."""

    rows: NDArray[Any]
    cluster: NDArray[Any]
    chunk: NDArray[Any]
    eligible: NDArray[Any]
    cell_size: NDArray[Any]

    @classmethod
    def join(cls, parts: list[_Leaders]) -> _Leaders:
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        return cls(*(np.concatenate([np.empty(0, np.int64), *column]) for column in columns))


def _cell_edges(cluster: NDArray[Any], chunk: NDArray[Any]) -> NDArray[np.intp]:
    is_edge = np.ones(len(chunk) + 1, bool)
    is_edge[1:-1] = (chunk[1:] != chunk[:-1]) | (cluster[1:] != cluster[:-1])
    return np.flatnonzero(is_edge)


@dataclass(frozen=True)
class _WaitingTimes:
    """The random waits of one seed, and the cut-off times.

    ``cutoffs`` has an entry for each cluster, and a last one for rows that are in no cluster.
    """

    shared: SharedChunks
    chunk_key: NDArray[np.uint64]
    row_key: NDArray[np.uint64]
    cutoffs: NDArray[np.float64]
    #: The first wait of every chunk, if computing them all is less work than doing so on demand.
    every_first_wait: NDArray[np.float64] | None = None

    @classmethod
    def of(cls, shared: SharedChunks, seed: int, shares: NDArray[np.float64]) -> _WaitingTimes:
        stream = 2**64 - 2 * shared.size
        cutoffs = np.append(np.where(shares > 0, _AFTER_ALL, _BEFORE_ALL), _BEFORE_ALL)
        partly = np.flatnonzero((shares > 0) & (shares < 1))
        cutoffs[partly] = -np.log1p(-shares[partly])
        return cls(shared, stream_key(seed, stream), stream_key(seed, stream + 1), cutoffs)

    def waits(self, chunks: NDArray[Any], steps: NDArray[Any]) -> NDArray[np.float64]:
        """Return a row of waits for each chunk, with a column for each of ``steps``."""
        keys = priorities(self.chunk_key, chunks)[:, None]
        words = priorities(keys, np.broadcast_to(steps, (len(chunks), len(steps))))
        return -np.log(((words >> np.uint64(11)).view(np.int64) + 1) / 2.0**53)

    def first_waits(self, chunks: NDArray[Any]) -> NDArray[np.float64]:
        if self.every_first_wait is not None:
            return self.every_first_wait.take(chunks)
        return self.waits(chunks, np.arange(1))[:, 0]

    def leaders(self, found: _Candidates) -> _Leaders:
        """Keep those of the candidates that arrive in time. Their rows must be grouped by cell."""
        rows, cluster, chunk = found.rows, found.cluster, found.chunk
        edges = _cell_edges(cluster, chunk)
        starts, sizes = edges[:-1], np.diff(edges)
        cutoffs = self.cutoffs.take(cluster.take(starts))
        early = np.flatnonzero(self.first_waits(chunk.take(starts)) / sizes <= cutoffs)
        starts, sizes = starts[early], sizes[early]

        counts, _ = self._times(chunk[starts], sizes, cutoffs[early])
        at = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        first = found[at[_lowest(priorities(self.row_key, rows[at]), sizes, counts)]]
        return _Leaders(
            first.rows, first.cluster, first.chunk, first.eligible, sizes.repeat(counts)
        )

    def in_order(self, found: _Leaders) -> Rows:
        """Return the eligible rows that arrive by their cut-off, by cluster and then by time."""
        edges = _cell_edges(found.cluster, found.chunk)
        starts = edges[:-1]
        cutoffs = self.cutoffs[found.cluster[starts]]
        counts, times = self._times(found.chunk[starts], found.cell_size[starts], cutoffs)
        at = starts.repeat(counts) + ranks(counts)
        at, times = at[kept := found.eligible[at] != 0], times[kept]
        at = at[np.lexsort((found.chunk[at], times, found.cluster[at]))]
        return Rows(found.rows[at], found.cluster[at])

    def _times(
        self, chunks: NDArray[Any], sizes: NDArray[Any], cutoffs: NDArray[np.float64]
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """Return how many rows of each cell come by its cut-off, and their times, cell by cell."""
        cells, reached, steps = np.arange(len(chunks)), np.zeros(len(chunks)), np.arange(2)
        owners, times = [cells[:0]], [reached[:0]]
        while len(cells):
            to_come = sizes[cells, None] - steps
            gaps = self.waits(chunks[cells], steps) / np.maximum(to_come, 1)
            gaps[:, 0] += reached  # Summed from the left, so that no batching rounds differently.
            time = np.cumsum(gaps, axis=1)
            came = (time <= cutoffs[cells, None]) & (to_come > 0)
            owners.append(np.repeat(cells, came.sum(axis=1)))
            times.append(time[came])
            cells, reached = cells[came[:, -1]], time[came[:, -1], -1]
            steps = steps[-1] + 1 + np.arange(2 * len(steps))
        owner = np.concatenate(owners)
        by_cell = np.argsort(owner, kind="stable")
        return np.bincount(owner, minlength=len(chunks)), np.concatenate(times)[by_cell]


def _lowest(
    priority: NDArray[np.uint64], sizes: NDArray[Any], counts: NDArray[Any]
) -> NDArray[np.intp]:
    """Return where the ``counts`` lowest priorities of each cell are, by cell and then priority."""
    cell = np.repeat(np.arange(len(sizes)), sizes)
    is_low = priority <= np.repeat(limits_of((counts + 3 * np.sqrt(counts) + 3) / sizes), sizes)
    short = np.bincount(cell[is_low], minlength=len(sizes)) < counts
    at = np.flatnonzero(is_low | np.repeat(short, sizes))
    at = at[order_within(cell[at], priority[at])]
    return at[ranks(np.bincount(cell[at], minlength=len(sizes))) < counts[cell[at]]]


def _in_index(
    waiting: _WaitingTimes, eligible: ClusterIndex, left_out: ClusterIndex, wanted: NDArray[Any]
) -> _Leaders:
    rows, cluster = eligible.gather(wanted)
    n_eligible, has_others = len(rows), left_out.sizes[wanted].any()
    if has_others:
        other_rows, other_cluster = left_out.gather(wanted)
        rows, cluster = np.append(rows, other_rows), np.append(cluster, other_cluster)
    eligible_row = np.zeros(len(rows), bool)
    eligible_row[:n_eligible] = True
    found = _Candidates(rows, cluster, waiting.shared.chunk_of(rows), eligible_row)
    # Even a cell that fills its chunk needs a short first wait, which rules out most small chunks.
    if waiting.shared.size * waiting.cutoffs[wanted].min() < 0.5:
        longest = waiting.shared.size * _SLACK * waiting.cutoffs.take(cluster)
        found = found[np.flatnonzero(waiting.first_waits(found.chunk) <= longest)]
    if has_others or len(waiting.shared.shape) > 1:
        cell = found.cluster * np.int64(waiting.shared.count) + found.chunk
        found = found[np.argsort(cell, kind="stable")]
    return waiting.leaders(found)


def _in_block(waiting: _WaitingTimes, clusters: NDArray[Any], block: LabelBlock) -> _Leaders:
    tiles, cluster_of_code = (
        _ChunksOfBlock.of(block, waiting.shared),
        block.cluster_of_code(clusters),
    )
    chunks = waiting.shared.chunk_of(tiles.corners)
    if not compiled.loops:
        return waiting.leaders(_candidates(waiting, block, tiles, chunks, cluster_of_code))
    if np.bincount(cluster_of_code)[: len(clusters)].max(initial=0) > 1:
        # The loop makes a cell of each code, but a dictionary may list one label twice.
        block = replace(
            block, values=clusters, integers=cluster_of_code[block.unmasked_codes], low=0
        )
        cluster_of_code = block.cluster_of_code(clusters)
    where = block.where
    if len(block.shape) > 1:
        where = None if where is None else tiles.arrange(where).ravel()
        block = replace(block, integers=tiles.arrange(block.unmasked_codes).ravel(), low=0)
    keys, cutoffs = (
        (int(waiting.chunk_key[0]), int(waiting.row_key[0])),
        waiting.cutoffs[cluster_of_code[:-1]].clip(0),
    )
    labels = replace(block, where=None).for_loops()  # A cell holds all its rows, eligible or not.
    found = compiled.loops.sieve_shared(
        labels, chunks, tiles.corners, tiles.offsets, *keys, cutoffs
    )
    _, at, codes, sizes = np.frombuffer(found, np.int64).reshape(-1, 4).T
    tile, place = np.divmod(at, len(tiles.offsets))
    eligible = np.ones(len(at), bool) if where is None else where[at]
    rows = tiles.corners[tile] + tiles.offsets[place]
    return _Leaders(rows, cluster_of_code[codes], chunks[tile], eligible, sizes)


def _candidates(
    waiting: _WaitingTimes,
    block: LabelBlock,
    tiles: _ChunksOfBlock,
    chunks: NDArray[Any],
    cluster_of_code: NDArray[np.intp],
) -> _Candidates:
    codes = tiles.arrange(block.unmasked_codes)
    at = _screen(codes, cluster_of_code, waiting.cutoffs, waiting.first_waits(chunks))
    # Narrow integers sort by radix, and a stable sort leaves each cluster's rows chunk by chunk.
    cluster = cluster_of_code.astype(np.min_scalar_type(len(waiting.cutoffs))).take(codes.take(at))
    order = np.argsort(cluster, kind="stable")
    at, cluster = at[order], cluster[order]
    tile = at // codes.shape[1]
    rows = tiles.corners[tile] + tiles.offsets[at - tile * codes.shape[1]]
    eligible = (
        np.ones(len(at), bool) if block.where is None else tiles.arrange(block.where).take(at) != 0
    )
    return _Candidates(rows, cluster, chunks[tile], eligible)


def _screen(
    codes: NDArray[Any],
    cluster_of_code: NDArray[np.intp],
    cutoffs: NDArray[np.float64],
    first_waits: NDArray[np.float64],
) -> NDArray[np.intp]:
    """Return the flat positions of the rows of every cell that may arrive before its cut-off.

    ``codes`` has one row for each chunk. A cell can arrive in time only if its first wait is at
    most its size times its cut-off. Sizes are counted in buckets of several clusters, which keeps
    the table no larger than the slab and can only overstate a size.
    """
    length, wanted = codes.shape[1], np.flatnonzero(cutoffs > 0)
    width = min(len(wanted), length // 2 + 1) + 1
    bucket = np.zeros(len(cutoffs), np.intp)
    bucket[wanted] = 1 + np.arange(len(wanted)) % (width - 1)
    latest = np.full(width, _BEFORE_ALL)
    np.maximum.at(latest, bucket, cutoffs * _SLACK)
    bucket_of_code = bucket[cluster_of_code]

    early = np.flatnonzero(first_waits <= length * latest.max())
    kept, step = [early[:0]], max(_SLAB // length, 1)
    for start in range(0, len(early), step):
        slab = early[start : start + step]
        # Codes are in range; "wrap" only spares take its slower bounds check.
        slots = bucket_of_code.take(codes.take(slab, axis=0), mode="wrap")
        slots += np.arange(len(slab))[:, None] * width
        sizes = np.bincount(slots.ravel(), minlength=len(slab) * width).reshape(-1, width)
        at = np.flatnonzero((first_waits[slab, None] <= sizes * latest).take(slots, mode="wrap"))
        kept.append(at + ((slab - np.arange(len(slab))) * length)[at // length])
    return np.concatenate(kept)


@dataclass(frozen=True)
class _ChunksOfBlock:
    """A block's chunks. Place ``i`` of the ``t``-th is the row ``corners[t] + offsets[i]``."""

    lengths: tuple[int, ...]
    tile: tuple[int, ...]
    corners: NDArray[np.int64]
    offsets: NDArray[np.int64]
    #: The code that fills up a chunk at the edge of the labels.
    missing: int

    @classmethod
    def of(cls, block: LabelBlock, shared: SharedChunks) -> _ChunksOfBlock:
        def flat(positions: list[NDArray[np.int64]]) -> NDArray[np.int64]:
            moves = (at * math.prod(block.shape[axis + 1 :]) for axis, at in enumerate(positions))
            return np.ravel(reduce(np.add.outer, moves))

        lengths = tuple(part.stop - part.start for part in block.region)
        tile = tuple(map(min, shared.chunk, lengths))
        firsts = [np.arange(p.start, p.stop, n) for p, n in zip(block.region, tile, strict=True)]
        offsets = flat([np.arange(length) for length in tile])
        return cls(lengths, tile, flat(firsts), offsets, len(block.values))

    def arrange(self, codes: NDArray[Any]) -> NDArray[Any]:
        """Return a block's codes with a row for each chunk."""
        codes = codes.reshape(self.lengths)
        margins = [(0, -length % n) for length, n in zip(self.lengths, self.tile, strict=True)]
        if np.any(margins):
            wide = np.promote_types(codes.dtype, np.min_scalar_type(self.missing))
            codes = np.pad(codes.astype(wide, copy=False), margins, constant_values=self.missing)
        pairs = [(length // n, n) for length, n in zip(codes.shape, self.tile, strict=True)]
        chunks_first = [*range(0, 2 * codes.ndim, 2), *range(1, 2 * codes.ndim, 2)]
        tiled = codes.reshape(np.ravel(pairs)).transpose(chunks_first)
        return np.ascontiguousarray(tiled).reshape(len(self.corners), -1)

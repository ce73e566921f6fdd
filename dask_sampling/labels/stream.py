"""Passes over labels, a block at a time: in this process, or for a dask array on its workers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic

import dask.array as da
import numpy as np
from dask.delayed import delayed

from dask_sampling.choose.blocks import Block, Blocks, Result
from dask_sampling.labels.containers import aligned, sliceable
from dask_sampling.labels.tiles import (
    BLOCK_ROWS,
    Region,
    as_mask,
    chunk_regions,
    make_block,
    tile_shape,
    tiles,
    within,
)

# Up to this many labels are read and coded once, and kept for the second pass.
_MOST_KEPT = 8 * BLOCK_ROWS
_FAN_IN = 16


def open_blocks(labels: Any, where: Any = None) -> Blocks:
    """Check labels and their mask, and return them ready to be passed over."""
    array = sliceable(labels, "labels")
    shape = tuple(map(int, array.shape))
    return blocks_of(array, None if where is None else aligned(where, labels, shape, "where"))


def blocks_of(array: Any, where: Any = None) -> Blocks:
    """Return the blocks of a sliceable array, under a mask of the same shape."""
    shape = tuple(map(int, array.shape))
    return (_OnWorkers if isinstance(array, da.Array) else _Here)(array, where, shape)


@dataclass(frozen=True)
class _Here:
    labels: Any
    where: Any
    shape: tuple[int, ...]

    def fold(
        self, work: Callable[[Block], Result], merge: Callable[[list[Result]], Result]
    ) -> Result:
        blocks = self._kept if math.prod(self.shape) <= _MOST_KEPT else self._read()
        return _merge_as_they_come(map(work, blocks), merge)

    @cached_property
    def _kept(self) -> list[Block]:
        return list(self._read())

    def _read(self) -> Iterator[Block]:
        tile = tile_shape(self.labels)
        for outer, where in self._masks(tile):
            for region in tiles(outer, tile):
                mask = None if where is None else where[within(outer, region)]
                yield make_block(self.labels[region], mask, region, self.shape)

    def _masks(self, tile: tuple[int, ...]) -> Iterator[tuple[Region, Any]]:
        if not isinstance(self.where, da.Array):
            yield tuple(slice(0, length) for length in self.shape), self.where
            return
        # Compute each block of the mask once, and tiny ones several at a time.
        small = math.prod(self.where.chunksize) < math.prod(tile)
        where = self.where.rechunk(tile) if small else self.where
        for region, block in zip(chunk_regions(where.chunks), where.to_delayed().flat, strict=True):
            yield region, block.compute()


@dataclass(frozen=True)
class _OnWorkers:
    labels: da.Array
    where: Any
    shape: tuple[int, ...]

    def fold(
        self, work: Callable[[Block], Result], merge: Callable[[list[Result]], Result]
    ) -> Result:
        # One node holds the job, so that its table of clusters is sent once and not with each task.
        job = delayed(_Job(work, merge, self.shape), traverse=False)
        scan, combine = delayed(_scan_labels), delayed(_merge_labels)
        regions = chunk_regions(self.labels.chunks)
        parts = [
            scan(job, labels, where, region)
            for labels, where, region in zip(
                self.labels.to_delayed().flat, self._masks, regions, strict=True
            )
        ]
        while len(parts) > 1:
            parts = [
                combine(job, *parts[at : at + _FAN_IN]) for at in range(0, len(parts), _FAN_IN)
            ]
        result: Result = parts[0].compute()
        return result

    @cached_property
    def _masks(self) -> list[Any]:
        if self.where is None:
            return [None] * self.labels.npartitions
        if isinstance(self.where, da.Array):
            return list(self.where.rechunk(self.labels.chunks).to_delayed().flat)
        # An open file cannot go to a worker, so its mask travels as one bit a row.
        regions = chunk_regions(self.labels.chunks)
        return [np.packbits(as_mask(self.where[region])).tobytes() for region in regions]


@dataclass(frozen=True)
class _Job(Generic[Result]):
    work: Callable[[Block], Result]
    merge: Callable[[list[Result]], Result]
    shape: tuple[int, ...]


def _scan_labels(job: _Job[Result], labels: Any, where: Any, outer: Region) -> Result:
    labels = np.asanyarray(labels)
    if isinstance(where, bytes):
        bits = np.unpackbits(np.frombuffer(where, np.uint8), count=labels.size)
        where = bits.view(bool).reshape(labels.shape)

    def block(region: Region) -> Block:
        part = within(outer, region)
        return make_block(labels[part], None if where is None else where[part], region, job.shape)

    blocks = map(block, tiles(outer, tile_shape(labels)))
    return _merge_as_they_come(map(job.work, blocks), job.merge)


def _merge_labels(job: _Job[Result], *parts: Result) -> Result:
    return job.merge(list(parts))


def _merge_as_they_come(
    results: Iterable[Result], merge: Callable[[list[Result]], Result]
) -> Result:
    """Merge in a tree, so that few results are held and none is copied often."""
    levels: list[list[Result]] = [[]]
    for result in results:
        levels[0].append(result)
        for depth, level in enumerate(levels):
            if len(level) == _FAN_IN:
                if depth + 1 == len(levels):
                    levels.append([])
                levels[depth + 1].append(merge(level))
                levels[depth] = []
    return merge([result for level in levels for result in level])

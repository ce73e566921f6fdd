"""Passes over labels a block at a time, so that they need not fit in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dask.base import is_dask_collection

from dask_sampling.choose.blocks import Block, Blocks, Result, merge_in_a_tree
from dask_sampling.labels.containers import aligned, sliceable
from dask_sampling.labels.tiles import BLOCK_ROWS, Region, make_block, tile_shape, tiles, within
from dask_sampling.labels.workers import OnWorkers, computed_blocks

# Up to this many labels are read and coded once, and kept for the second pass.
_MOST_KEPT = 8 * BLOCK_ROWS


def open_blocks(labels: Any, where: Any = None) -> Blocks:
    """Check labels and their mask, and return them ready to be passed over."""
    array = sliceable(labels, "labels")
    shape = tuple(map(int, array.shape))
    return blocks_of(array, None if where is None else aligned(where, labels, shape, "where"))


def blocks_of(array: Any, where: Any = None) -> Blocks:
    """Return the blocks of a sliceable array, under a mask of the same shape."""
    shape = tuple(map(int, array.shape))
    return (OnWorkers if is_dask_collection(array) else _Here)(array, where, shape)


@dataclass(frozen=True)
class _Here:
    labels: Any
    where: Any
    shape: tuple[int, ...]

    def fold(
        self, work: Callable[[Block], Result], merge: Callable[[list[Result]], Result]
    ) -> Result:
        blocks = self._kept if math.prod(self.shape) <= _MOST_KEPT else self._read()
        return merge_in_a_tree(map(work, blocks), merge)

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
        if not is_dask_collection(self.where):
            yield tuple(slice(0, length) for length in self.shape), self.where
            return
        # Compute each block of the mask once, and tiny ones several at a time.
        small = math.prod(map(max, self.where.chunks)) < math.prod(tile)
        yield from computed_blocks(self.where.rechunk(tile) if small else self.where)

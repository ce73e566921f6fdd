"""Passes over labels a block at a time, here or on dask's workers, so that they need not fit.

From workers, only tallies and chosen rows come back.
"""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import call
from typing import Any

import dask
import dask.threaded
import numpy as np
from dask.base import get_scheduler, is_dask_collection
from dask.callbacks import Callback
from dask.core import flatten
from dask.delayed import Delayed
from dask.local import get_sync
from dask.task_spec import DataNode, Task, TaskRef

from dask_sampling.choose.census import (
    FAN_IN,
    LabelBlock,
    Result,
    Tally,
    count_labels,
    merge_in_a_tree,
)
from dask_sampling.choose.coding import Coded
from dask_sampling.graph.open import wrap_source
from dask_sampling.graph.threads import shared_among_threads, thread_count
from dask_sampling.labels.containers import fills_of, is_stored_array, sliceable, stored_source_of
from dask_sampling.labels.filters import (
    ALL_ELIGIBLE,
    NO_FILTERS,
    Eligible,
    Filters,
    MaskOfRows,
    both,
)
from dask_sampling.labels.text import coded_text
from dask_sampling.plan.boxes import clipped_to, pieces, times, whole, whole_chunks, within
from dask_sampling.plan.request import Box, Request, Shape, box_shape, grid_shape
from dask_sampling.sources.source import ArraySource, Pins, read

BLOCK_ROWS = 1 << 20
_BLOCK_BYTES = 1 << 25
# Up to this many labels are read and coded once, and kept for the second pass.
_MOST_KEPT = 8 * BLOCK_ROWS
# A block grows up to this many labels, rather than cut storage chunks again and again.
_MOST_GROWN = 32 * BLOCK_ROWS


def open_blocks(labels: Any, filters: Filters = NO_FILTERS) -> AnyBlocks:
    """Check labels and their masks, and return them ready to be passed over."""
    array = sliceable(labels, "labels")
    readable = partial(_readable_beside, array)
    return blocks_of(array, filters.eligible(tuple(map(int, array.shape)), readable))


def _readable_beside(labels: Any, weights: Any) -> Any:
    """Return stored weights so that they are read where the labels are, a block at a time."""
    if is_dask_collection(labels) and _source_to_read(labels, ALL_ELIGIBLE) is None:
        source = None if is_dask_collection(weights) else stored_source_of(weights)
        return weights if source is None else wrap_source(source, labels.chunks)
    source = _source_to_read(weights, ALL_ELIGIBLE)
    return weights if source is None else StoredLabels(Pins([source]), source)


def tally_of(labels: Any) -> Tally:
    """Count the rows of each label."""
    return count_labels(open_blocks(labels), "labels", fills_of(labels))


def blocks_of(array: Any, eligible: Eligible = ALL_ELIGIBLE) -> AnyBlocks:
    """Return the blocks of a sliceable array, under masks of the same shape."""
    shape = tuple(map(int, array.shape))
    if (source := _source_to_read(array, eligible)) is not None:
        array = StoredLabels(Pins([source]), source)
    return (OnWorkers if is_dask_collection(array) else InProcess)(array, eligible, shape)


def _source_to_read(array: Any, eligible: Eligible) -> ArraySource | None:
    """Return the source of a stored array, if this process should read it in small blocks."""
    if is_dask_collection(array):
        # A callback, such as a progress bar, expects the tasks of the caller's array.
        is_local = get_scheduler() in (None, dask.threaded.get, get_sync) and not Callback.active
        if not is_local or eligible.lazy is not None:
            return None
    return stored_source_of(array)


@dataclass(frozen=True)
class StoredLabels:
    """One version of stored labels. Unlike h5py, a source decodes on several threads at once."""

    pins: Pins
    source: ArraySource

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def chunks(self) -> Shape:
        return self.source.block_unit()

    def __getitem__(self, region: Box) -> Any:
        return read(self.source, Request.of_box(region), self.pins)[0, ...]


@dataclass(frozen=True)
class InProcess:
    labels: Any
    eligible: Eligible
    shape: tuple[int, ...]
    unit: Shape | None = None

    def keeping_whole(self, unit: Shape) -> InProcess:
        """Return the same labels in blocks that cut no chunk of shape ``unit``."""
        return replace(self, unit=unit)

    def fold(
        self, work: Callable[[LabelBlock], Result], merge: Callable[[list[Result]], Result]
    ) -> Result:
        tile, results = self._tile, []
        kept = self._kept if math.prod(self.shape) <= _MOST_KEPT else None

        def scan(outer: Box, computed: Any, regions: Iterator[Box]) -> Result:
            def block(region: Box) -> LabelBlock:
                corner = tuple(part.start for part in region)
                if kept is not None and corner in kept:
                    return kept[corner]
                part = None if computed is None else computed[within(region, outer)]
                mask = both(part, self.eligible.read(region))
                made = make_block(self.labels[region], mask, region, self.shape)
                return made if kept is None else kept.setdefault(corner, made)

            return merge_in_a_tree(map(work, map(block, regions)), merge)

        for outer, computed in self._computed_masks(tile):
            job, regions = partial(scan, outer, computed), pieces(outer, tile)
            results += (
                shared_among_threads(job, regions) if self._gains_from_threads else [job(regions)]
            )
        return merge_in_a_tree(results, merge)

    @cached_property
    def _tile(self) -> Shape:
        return tile_shape(self.labels, self.unit, thread_count() if self._gains_from_threads else 1)

    @cached_property
    def _kept(self) -> dict[Shape, LabelBlock]:
        return {}

    @property
    def _gains_from_threads(self) -> bool:
        """Python objects are coded under the GIL, and an unknown array may not be thread-safe."""
        arrays = [self.labels, *(term.mask for term in self.eligible.at_hand)]
        known = np.ndarray | Coded | StoredLabels | MaskOfRows
        is_safe = all(
            isinstance(each, known) or is_stored_array(each) or getattr(each, "is_thread_safe", 0)
            for each in arrays
        )
        return is_safe and getattr(self.labels, "dtype", np.dtype(int)).kind not in "OT"

    def _computed_masks(self, tile: tuple[int, ...]) -> Iterator[tuple[Box, Any]]:
        mask = self.eligible.lazy
        if mask is None:
            yield whole(self.shape), None
            return
        # Compute each block of the mask once, and tiny ones several at a time.
        mask = mask.rechunk(tile) if math.prod(map(max, mask.chunks)) < math.prod(tile) else mask
        yield from computed_blocks(mask if self.unit is None else _realigned(mask, self.unit))


def tile_shape(labels: Any, unit: Shape | None = None, threads: int = 1) -> tuple[int, ...]:
    """Return the shape of a block: whole storage chunks, grown from the last axis to the first.

    With a ``unit``, the block is whole units instead.
    """
    itemsize = labels.dtype.itemsize if hasattr(labels, "dtype") else 1
    rows = min(BLOCK_ROWS, _BLOCK_BYTES // max(itemsize, 1))
    size = math.prod(labels.shape)
    if threads > 1 and (count := round(size / rows / threads) * threads):
        rows = -(-size // count)  # Each thread gets equally many blocks.
    chunks = getattr(labels, "chunks", None) or (1,) * len(labels.shape)
    if unit is not None:
        chunks = _in_whole_units(labels.shape, chunks, unit)
    return whole_chunks(labels.shape, chunks, rows)


def _in_whole_units(shape: Shape, box: Shape, unit: Shape) -> Shape:
    """Round a box up to whole units. If the two lie across each other, that may be too large."""
    grown = clipped_to(shape, times(grid_shape(box, unit), unit))
    room = max(_MOST_GROWN, math.prod(box))
    return grown if math.prod(grown) <= 2 * room else whole_chunks(grown, unit, room)


def _realigned(darr: Any, unit: Shape) -> Any:
    """Return a dask array in blocks of about its own size that cut no chunk of shape ``unit``."""
    edges = zip(map(np.cumsum, darr.chunks), unit, darr.shape, strict=True)
    if 0 in darr.shape or all(((at % n == 0) | (at == end)).all() for at, n, end in edges):
        return darr
    return darr.rechunk(_in_whole_units(darr.shape, tuple(map(max, darr.chunks)), unit))


def chunk_regions(chunks: Sequence[Sequence[int]]) -> Iterator[Box]:
    """Return the region of each block of a dask array, in C order."""
    edges = [itertools.pairwise(itertools.accumulate(axis, initial=0)) for axis in chunks]
    return itertools.product(*([slice(*pair) for pair in axis] for axis in edges))


def make_block(labels: Any, where: Any, region: Box, shape: tuple[int, ...]) -> LabelBlock:
    """Code the labels that were read from ``region``, and mark the rows that are not eligible."""
    if not isinstance(labels, Coded):
        labels = np.asanyarray(labels)
        labels = coded_text(labels) or labels
    return LabelBlock.of(labels, where, region, shape)


@dataclass(frozen=True)
class BlockGraph:
    """A dask array's tasks, and the keys of its blocks in C order."""

    tasks: dict[Any, Any]
    keys: list[Any]

    @classmethod
    def of(cls, darr: Any) -> BlockGraph:
        # With dask's query planning on, an array has optimize() but no to_delayed() or blocks.
        ready = darr.optimize() if hasattr(darr, "optimize") else dask.optimize(darr)[0]
        return cls(dict(ready.__dask_graph__()), list(flatten(ready.__dask_keys__())))


def computed_blocks(darr: Any) -> Iterator[tuple[Box, Any]]:
    """Compute a dask array's blocks one at a time."""
    graph = BlockGraph.of(darr)
    for region, key in zip(chunk_regions(darr.chunks), graph.keys, strict=True):
        yield region, Delayed(key, graph.tasks).compute()


@dataclass(frozen=True)
class OnWorkers:
    """Dask labels, under a mask of any kind."""

    labels: Any
    eligible: Eligible
    shape: tuple[int, ...]
    unit: Shape | None = None

    def keeping_whole(self, unit: Shape) -> OnWorkers:
        """Return the same labels in blocks that cut no chunk of shape ``unit``."""
        return replace(self, labels=_realigned(self.labels, unit), unit=unit)

    def fold(
        self, work: Callable[[LabelBlock], Result], merge: Callable[[list[Result]], Result]
    ) -> Result:
        token, labels, masks = uuid.uuid4().hex, self._labels, self._masks
        # One node holds the job, so that its table of clusters is not sent with every task.
        job = f"label-pass-{token}"
        tasks = {**masks.tasks, **labels.tasks}
        tasks[job] = DataNode(job, partial(_scan, work, merge, self.shape, self.unit))
        level = []
        for at, region in enumerate(chunk_regions(self.labels.chunks)):
            key: Any = (f"scan-labels-{token}", at)
            mask = TaskRef(masks.keys[at]) if masks.keys else None
            tasks[key] = Task(key, call, TaskRef(job), TaskRef(labels.keys[at]), mask, region)
            level.append(key)
        result: Result = merged_in_graph(tasks, level, merge, f"merge-labels-{token}").compute()
        return result

    @cached_property
    def _labels(self) -> BlockGraph:
        return BlockGraph.of(self.labels)

    @cached_property
    def _masks(self) -> BlockGraph:
        lazy, computed = self.eligible.lazy, BlockGraph({}, [])
        if lazy is not None:
            computed = BlockGraph.of(lazy.rechunk(self.labels.chunks))
        if not self.eligible.at_hand:
            return computed
        # An open file cannot go to a worker, so a mask that is here travels as one bit a row.
        name, tasks = f"label-mask-{uuid.uuid4().hex}", {}
        for at, region in enumerate(chunk_regions(self.labels.chunks)):
            mask = self.eligible.read(region)
            bits = np.packbits(mask) if mask.dtype == bool else mask
            other = TaskRef(computed.keys[at]) if computed.keys else None
            tasks[name, at] = Task((name, at), _unpack, bits, box_shape(region), other)
        return BlockGraph(computed.tasks | tasks, list(tasks))


AnyBlocks = InProcess | OnWorkers


def _scan(
    work: Callable[[LabelBlock], Result],
    merge: Callable[[list[Result]], Result],
    shape: tuple[int, ...],
    unit: Shape | None,
    labels: Any,
    where: Any,
    outer: Box,
) -> Result:
    def block(region: Box) -> LabelBlock:
        part = within(region, outer)
        return make_block(labels[part], None if where is None else where[part], region, shape)

    labels = np.asanyarray(labels)
    tile = tile_shape(labels, unit)
    if unit is not None:  # Clipped to a block at the edge, a tile is no longer whole units.
        tile = times(grid_shape(tile, unit), unit)
    return merge_in_a_tree(map(work, map(block, pieces(outer, tile))), merge)


def merged_in_graph(
    tasks: dict[Any, Any],
    level: list[Any],
    merge: Callable[[list[Result]], Result],
    name: str,
    fan_in: int = FAN_IN,
) -> Delayed:
    """Add to ``tasks`` a tree that merges the results at the keys ``level``, in their order."""
    while len(level) > 1:
        below, level = level, []
        for at in range(0, len(below), fan_in):
            key = (name, len(below), at)
            tasks[key] = Task(key, _merge, merge, *map(TaskRef, below[at : at + fan_in]))
            level.append(key)
    return Delayed(level[0], tasks)


def _merge(merge: Callable[[list[Result]], Result], *parts: Result) -> Result:
    return merge(list(parts))


def _unpack(bits: Any, shape: tuple[int, ...], other: Any) -> Any:
    if bits.dtype == np.uint8:
        bits = np.unpackbits(bits, count=math.prod(shape)).view(bool).reshape(shape)
    return both(bits, other)

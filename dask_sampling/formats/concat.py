"""Several arrays, of any formats, joined along axis 0."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise

import numpy as np

from dask_sampling.errors import FormatError, StorageError
from dask_sampling.formats.source import ArraySource, Block, join_rows
from dask_sampling.formats.sparse import SparseSource
from dask_sampling.plan.request import (
    Box,
    Ints,
    Points,
    Shape,
    box_shape,
    chunk_groups,
    run_bounds,
    sort_points,
)
from dask_sampling.plan.tasks import ReadCost
from dask_sampling.storage.location import Location


@dataclass(frozen=True)
class Named:
    """A source, and what messages call it."""

    name: str
    source: ArraySource


def join_sources(arrays: Sequence[Named]) -> ArraySource:
    """Return one source for all the arrays, which must agree in row shape and dtype."""
    first = arrays[0]
    for other in arrays[1:]:
        if _row_type(other.source) != _row_type(first.source):
            raise FormatError(
                f"{first.name} has {_row_type(first.source)}, but {other.name} has "
                f"{_row_type(other.source)}, so they cannot be joined. Leave one out or convert it."
            )
    parts = tuple(array.source for array in arrays if array.source.shape[0]) or (first.source,)
    return parts[0] if len(parts) == 1 else ConcatSource.of(parts)


def _row_type(source: ArraySource) -> str:
    sparse = "sparse " if isinstance(source, SparseSource) else ""
    return f"{sparse}rows of shape {source.shape[1:]} and dtype {source.dtype}"


@dataclass(frozen=True)
class ConcatSource(ArraySource):
    """Part ``i`` begins at row ``starts[i]``. A task's copy holds only the parts that it reads."""

    parts: tuple[ArraySource, ...]
    starts: Ints
    shape: Shape
    dtype: np.dtype
    chunks: Shape
    reason: str | None
    digest: str

    @classmethod
    def of(cls, parts: tuple[ArraySource, ...]) -> ConcatSource:
        edges = np.cumsum([0, *(part.shape[0] for part in parts)])
        shape = (int(edges[-1]), *parts[0].shape[1:])
        rows, *others = zip(*(part.chunks for part in parts), strict=True)
        # Across the rows, a common multiple keeps every part's chunks whole.
        across = [
            min(math.lcm(*sizes), max(length, 1))
            for sizes, length in zip(others, shape[1:], strict=True)
        ]
        reason = next((part.reason for part in parts if part.reason), None)
        digest = hashlib.sha256(repr([part.token() for part in parts]).encode()).hexdigest()[:32]
        return cls(parts, edges[:-1], shape, parts[0].dtype, (max(rows), *across), reason, digest)

    def read_points(self, points: Points) -> Block:
        if not len(points):
            return self.empty((0, *points.others(self.shape)))
        if 0 in points.axes:
            return join_rows(
                [self.parts[number].read_points(own) for number, own in self._split(points)]
            )
        blocks = []
        for part in self.parts:
            own, inverse = sort_points(points, part.chunk_groups)
            values = part.read_points(own)
            blocks.append(_swap_axes(values if inverse is None else values[inverse]))
        joined = _swap_axes(join_rows(blocks))
        return joined if isinstance(joined, np.ndarray) else joined.tocsr()

    def read_box(self, box: Box) -> Block:
        if 0 in box_shape(box):
            return self.empty(box_shape(box))
        first, last = self._owners(np.array([box[0].start, box[0].stop - 1]))
        blocks = []
        for number in range(first, last + 1):
            part, start = self.parts[number], int(self.starts[number])
            rows = slice(max(box[0].start - start, 0), min(box[0].stop - start, part.shape[0]))
            blocks.append(part.read_box((rows, *box[1:])))
        return join_rows(blocks)

    def for_tasks(self, shares: Sequence[Points]) -> Sequence[ArraySource]:
        wanted: dict[int, dict[int, Points]] = defaultdict(dict)
        for task, share in enumerate(shares):
            for number, own in self._split(share):
                wanted[number][task] = own
        carried: list[dict[int, ArraySource]] = [{} for _ in shares]
        for number, by_task in sorted(wanted.items()):
            fitted = self.parts[number].for_tasks(list(by_task.values()))
            for task, part in zip(by_task, fitted, strict=True):
                carried[task][number] = part
        return [
            replace(self, parts=tuple(parts.values()), starts=self.starts[list(parts)])
            for parts in carried
        ]

    def token(self) -> str:
        return self.digest

    def revision(self) -> str | None:
        try:
            revisions = [part.revision() for part in self.parts]
        except StorageError:
            return None  # a file that has gone matters only to a sample that touches it
        return None if None in revisions else repr(revisions)

    def in_process(self) -> bool:
        return any(part.in_process() for part in self.parts)

    def input_files(self, points: Points) -> tuple[str, ...]:
        names = (self.parts[number].input_files(own) for number, own in self._split(points))
        return tuple(dict.fromkeys(chain.from_iterable(names)))

    def locations(self) -> list[Location]:
        return [location for each in self.parts for location in each.locations()]

    def layout_hint(self) -> str:
        return max(self.parts, key=lambda part: part.nbytes(part.chunks)).layout_hint()

    def empty(self, shape: Shape) -> Block:
        return self.parts[0].empty(shape)

    def block_unit(self) -> Shape:
        units = zip(*(part.block_unit() for part in self.parts), strict=True)
        return tuple(map(max, units))

    def row_blocks(self, rows: int) -> tuple[int, ...]:
        units = [part.block_unit()[0] for part in self.parts]
        blocks = (
            part.row_blocks(max(1, rows // unit) * unit)
            for part, unit in zip(self.parts, units, strict=True)
        )
        return tuple(chain.from_iterable(blocks))

    def nbytes(self, shape: Shape) -> int:
        if not isinstance(self.parts[0], SparseSource):
            return self.parts[0].nbytes(shape)
        return max(part.nbytes(shape) for part in self.parts)

    def chunk_groups(self, points: Points) -> Ints:
        if 0 not in points.axes:
            return chunk_groups(points, self.shape, self.chunks)
        before = np.cumsum([0, *(part.group_count(points.axes) for part in self.parts)])
        order = np.argsort(points.coords[0], kind="stable")
        groups, filled = np.empty(len(points), np.int64), 0
        for number, own in self._split(points[order]):
            places = order[filled : filled + len(own)]
            groups[places] = before[number] + self.parts[number].chunk_groups(own)
            filled += len(own)
        return groups

    def group_count(self, axes: tuple[int, ...]) -> int:
        if 0 not in axes:
            return super().group_count(axes)
        return sum(part.group_count(axes) for part in self.parts)

    def chunks_per_group(self, axes: tuple[int, ...]) -> int:
        return -(-self.chunks_total() // max(1, self.group_count(axes)))

    def chunks_touched(self, points: Points) -> int:
        return sum(self.parts[number].chunks_touched(own) for number, own in self._split(points))

    def chunks_total(self) -> int:
        return sum(part.chunks_total() for part in self.parts)

    def cost(self, points: Points) -> ReadCost:
        shares = list(self._split(points))
        costs = [self.parts[number].cost(own) for number, own in shares]
        # The mean over the points, or the sum where every point is read from every part.
        weights = [len(own) / len(points) for _, own in shares]
        return ReadCost(
            float(np.dot(weights, [cost.per_group for cost in costs])),
            float(np.dot(weights, [cost.per_point for cost in costs])),
            all(cost.divisible for cost in costs),
        )

    def _owners(self, rows: Ints) -> Ints:
        return self.starts.searchsorted(rows, side="right") - 1

    def _split(self, points: Points) -> Iterator[tuple[int, Points]]:
        """Yield the number of each part that sorted points touch, and its own sorted points."""
        if not len(points):
            return
        if 0 not in points.axes:
            for number, part in enumerate(self.parts):
                yield number, sort_points(points, part.chunk_groups)[0]
            return
        owners = self._owners(points.coords[0])
        local = Points(points.axes, (points.coords[0] - self.starts[owners], *points.coords[1:]))
        for low, high in pairwise(run_bounds(owners).tolist()):
            yield int(owners[low]), local[low:high]


def _swap_axes(block: Block) -> Block:
    return block.swapaxes(0, 1) if isinstance(block, np.ndarray) else block.T

"""Views that slice, transpose, broadcast or join other sources, or that supply constants.

Any chain of slices and transposes folds into one ``Mapped`` for each source. It is applied to the
operands of an elementwise function, and not to the function's result.
"""

from __future__ import annotations

import math
import uuid
from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dask_sampling.plan.answers import Block, dense, is_sparse
from dask_sampling.plan.request import Ints, Request, Shape, replaced
from dask_sampling.sources.joined import Joined, side_by_side
from dask_sampling.sources.source import ArraySource, Ask, Split, View

Positions = range | Ints
#: Where a block begins on each axis of its array. ``None`` leaves an axis out of a comparison.
Corner = Sequence[int | None]

# A gap between wanted columns is skipped if it holds a whole chunk, and this many bytes.
_GAP_BYTES = 4096
_MOST_RUNS = 32
_MOST_LISTED = 1 << 20


class Axis(NamedTuple):
    """Positions on the axis ``source`` of another array. If that is ``None``, it is broadcast."""

    source: int | None
    positions: Positions


class Step(View):
    """A view that can be sliced or transposed without being wrapped in another view."""

    #: The number of steps on the longest path to a source, and on all paths together.
    depth = weight = 1

    @abstractmethod
    def moved(self, axes: Sequence[Axis], dropped: Mapping[int, int]) -> Step:
        """Return the view with these axes. ``dropped`` fixes each other axis at a position."""

    @abstractmethod
    def rule(self, origin: Corner) -> Hashable:
        """Return a key for how this view, as the block at ``origin``, maps positions to values.

        Blocks with equal rules are parts of one view. So any one of them can answer for all, if it
        is given positions beyond its own bounds.
        """

    @abstractmethod
    def merged(self, parts: Sequence[Any], axis: int) -> Step | None:
        """Merge ``parts``, whose rules differ only along ``axis``. This view is the first part."""

    def indexed(self, index: Sequence[Any]) -> Step:
        """Index each axis by itself with an integer, a slice or integers. ``None`` adds an axis."""
        axes, dropped, axis = [], {}, 0
        for part in index:
            if part is None:
                axes.append(Axis(None, range(1)))
                continue
            whole = range(self.shape[axis])
            if isinstance(part, int | np.integer):
                dropped[axis] = whole[int(part)]
            else:
                own = whole[part] if isinstance(part, slice) else _listed(part, len(whole))
                axes.append(Axis(axis, own))
            axis += 1
        return self.moved([*axes, *_whole_axes(self.shape)[axis:]], dropped)

    def transposed(self, order: Sequence[int]) -> Step:
        whole = _whole_axes(self.shape)
        return self.moved([whole[axis] for axis in order], {})

    def broadcast(self, shape: Shape) -> Step:
        if shape == self.shape:
            return self
        if np.broadcast_shapes(shape, self.shape) != shape:
            raise ValueError(f"{self.shape} does not broadcast to {shape}")
        axes, dropped = [], {}
        for axis, length in enumerate(shape, len(self.shape) - len(shape)):
            is_kept = axis >= 0 and self.shape[axis] == length
            axes.append(Axis(axis if is_kept else None, range(length)))
            if axis >= 0 and not is_kept:
                dropped[axis] = 0
        return self.moved(axes, dropped)

    def nbytes(self, shape: Shape) -> int:
        if self.sparse:
            return max(source.nbytes(shape) for source in self.sources if source.sparse)
        return super().nbytes(shape)


class Mapped(Step):
    """A slice or transpose of one source. Source axes not in ``axes`` are ``fixed`` in place."""

    def __init__(
        self, source: ArraySource, axes: Sequence[Axis], fixed: tuple[tuple[int, int], ...] = ()
    ) -> None:
        self.sources, self.axes, self.fixed = [source], tuple(axes), fixed
        self.shape = tuple([len(axis.positions) for axis in axes])
        if isinstance(source, _JoinedSteps):
            self.depth, self.weight = source.depth, source.weight
        if source.sparse:
            order = [axis.source for axis in axes]
            if order not in ([0, 1], [1, 0]):
                raise ValueError("a sparse matrix keeps its two axes")
            self.sparse = source.sparse if order == [0, 1] else _TRANSPOSED[source.sparse]

    @classmethod
    def whole(cls, source: ArraySource) -> Mapped:
        return cls(source, _whole_axes(source.shape))

    @cached_property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.sources[0].dtype

    @cached_property
    def chunks(self) -> Shape:  # type: ignore[override]
        return self._scaled(self.sources[0].chunks)

    def block_unit(self) -> Shape:
        return self._scaled(self.sources[0].block_unit())

    def decoded_unit(self) -> Shape | None:
        unit = super().decoded_unit()
        return unit and self._scaled(unit)

    def _scaled(self, lengths: Shape) -> Shape:
        """Return how many of the view's positions fall into a part of the source."""
        return tuple(
            1 if axis is None else max(1, lengths[axis] // abs(getattr(positions, "step", 1)))
            for axis, positions in self.axes
        )

    def facts(self) -> object:
        return self.shape, self.rule([0] * len(self.shape))[1:]

    def moved(self, axes: Sequence[Axis], dropped: Mapping[int, int]) -> Step:
        own = self.axes
        folded = [
            new if new.source is None else _folded(own[new.source], new.positions) for new in axes
        ]
        fixed = [
            (axis, int(own[old].positions[at]))
            for old, at in dropped.items()
            if (axis := own[old].source) is not None
        ]
        return Mapped(self.sources[0], folded, (*self.fixed, *fixed))

    def rule(self, origin: Corner) -> tuple[Hashable, ...]:
        rules: list[Hashable] = [id(self.sources[0]), self.fixed]
        for (axis, positions), first in zip(self.axes, origin, strict=True):
            if axis is None or first is None:
                rules.append(axis)
            elif isinstance(positions, range):
                rules.append((axis, positions.start - positions.step * first, positions.step))
            else:
                rules.append((axis, positions.tobytes(), first))
        return tuple(rules)

    def merged(self, parts: Sequence[Mapped], axis: int) -> Step | None:
        source, own = self.axes[axis].source, [part.axes[axis].positions for part in parts]
        positions = range(sum(map(len, own))) if source is None else _chained(own)
        if positions is None:
            return None
        return Mapped(
            self.sources[0], replaced(self.axes, axis, Axis(source, positions)), self.fixed
        )

    def split(self, request: Request) -> Split:
        starts: dict[int, Any] = dict(self.fixed)
        sizes = dict.fromkeys(starts, 1)
        for axis, (source, positions) in enumerate(self.axes):
            if source is None:
                continue
            if request.size[axis] > 1 and getattr(positions, "step", None) != 1:
                return self._split_scattered(request, axis, source)
            starts[source], sizes[source] = (
                positions_at(positions, request.starts[axis]),
                request.size[axis],
            )
        inner = Request(*(tuple(each[at] for at in sorted(each)) for each in (starts, sizes)))
        kept = [
            n if own.source is not None else 1
            for own, n in zip(self.axes, request.size, strict=True)
        ]
        combine = partial(_arranged, list(starts), (len(inner), *kept), request.shape)
        return Split(combine, [Ask(self.sources[0], inner)])

    def _split_scattered(self, request: Request, axis: int, source: int) -> Split:
        """Split a request whose positions on an axis are not consecutive.

        It asks for a few ranges that cover the positions, or else for each position separately.
        """
        inner, size = self.sources[0], request.size[axis]
        whole = Axis(source, range(inner.shape[source]))
        plain = Mapped(inner, replaced(self.axes, axis, whole), self.fixed)
        wanted = positions_at(
            self.axes[axis].positions, np.add.outer(request.starts[axis], np.arange(size))
        )
        if axis not in request.axes:
            distinct, unit = np.unique(wanted), inner.block_unit()[source]
            stride = inner.dtype.itemsize * math.prod(inner.shape[source + 1 :])
            skips = (np.diff(distinct // unit) > 1) & (np.diff(distinct) > _GAP_BYTES / stride)
            if skips.sum() < _MOST_RUNS:
                lows, highs = distinct[np.append(True, skips)], distinct[np.append(skips, True)] + 1
                run = lows.searchsorted(wanted, side="right") - 1
                places = wanted - highs[run] + np.cumsum(highs - lows)[run]
                runs = zip(lows.tolist(), (highs - lows).tolist(), strict=True)
                asks = [Ask(plain, request.along(axis, *each)) for each in runs]
                sizes = [ask.request.size for ask in asks]
                return Split(partial(_picked, axis, sizes, places), asks)
        each = request[np.repeat(np.arange(len(request)), size)]
        each = each.along(axis, np.broadcast_to(wanted, (len(request), size)).flatten(), 1)
        return Split(partial(_restacked, axis, request.shape), [Ask(plain, each)])


_TRANSPOSED = {"csr": "csc", "csc": "csr"}


def _whole_axes(shape: Shape) -> list[Axis]:
    return [Axis(axis, range(length)) for axis, length in enumerate(shape)]


def positions_at(positions: Positions, places: Any) -> Any:
    if isinstance(positions, range):
        return positions.start + positions.step * places
    return positions[places] if isinstance(places, np.ndarray) else int(positions[places])


def _folded(axis: Axis, places: Positions) -> Axis:
    source, positions = axis
    if source is None:
        return Axis(None, range(len(places)))
    if isinstance(positions, range) and isinstance(places, range):
        start, step = positions_at(positions, places.start), positions.step * places.step
        return Axis(source, range(start, start + step * len(places), step))
    return Axis(source, positions_at(positions, np.asarray(places, np.int64)))


def _listed(given: Any, length: int) -> Positions:
    """Return integers as positions on an axis: a range, if they step evenly."""
    listed = np.asarray(given)
    if listed.ndim != 1 or listed.dtype.kind not in "iu":
        raise ValueError("an index is no list of integers")
    if not len(listed):
        return range(0)
    if not -length <= int(listed.min()) <= int(listed.max()) < length:
        raise IndexError("an index is out of range")
    listed = listed.astype(np.int64) % length
    first, step = int(listed[0]), int(listed[1] - listed[0]) if len(listed) > 1 else 1
    is_even = step and (np.diff(listed) == step).all()
    return range(first, first + step * len(listed), step) if is_even else listed


def _chained(parts: Sequence[Positions]) -> Positions | None:
    first, count = parts[0], sum(map(len, parts))
    if isinstance(first, range) and all(
        getattr(after, "step", None) == first.step and after[0] == before[-1] + first.step
        for before, after in pairwise(parts)
    ):
        return range(first.start, first.start + first.step * count, first.step)
    return np.concatenate(parts, dtype=np.int64) if count <= _MOST_LISTED else None


def _arranged(order: Sequence[int], kept: Shape, shape: Shape, values: Block) -> Block:
    if is_sparse(values):
        return values
    values = values.transpose(0, *(axis + 1 for axis in order)).reshape(kept)
    return values if kept == shape else np.broadcast_to(values, shape)


def _picked(axis: int, sizes: Sequence[Shape], places: Ints, *runs: Block) -> Block:
    values = side_by_side(axis, sizes, *runs)
    return values[:, places] if is_sparse(values) else values.take(places, axis + 1)


def _restacked(axis: int, shape: Shape, values: Block) -> Block:
    """Put boxes of length 1 on an axis back together along it."""
    count, *size = shape
    values, length = dense(values, replaced(tuple(size), axis, 1)), size.pop(axis)
    return np.moveaxis(values.reshape(count, length, *size), 1, axis + 1)


def joined(parts: Sequence[Step], axis: int) -> Step:
    """Join along an axis. Parts that were cut from one view become that view again."""
    first, *others = parts = [part for part in parts if part.shape[axis]] or parts[:1]
    if not others:
        return first
    if len({(replaced(part.shape, axis, 0), bool(part.sparse)) for part in parts}) > 1:
        raise ValueError("the parts of a join do not fit together")
    origin = replaced((0,) * len(first.shape), axis, None)
    is_one_view = len({part.rule(origin) for part in parts}) == 1
    return (first.merged(parts, axis) if is_one_view else None) or Mapped.whole(
        _JoinedSteps(parts, axis)
    )


class _JoinedSteps(Joined):
    """A join of steps, whose functions count towards the size of a formula."""

    def __init__(self, parts: Sequence[Step], axis: int) -> None:
        super().__init__(parts, axis)
        self.depth = 1 + max(part.depth for part in parts)
        self.weight = 1 + sum(part.weight - 1 for part in parts)


class Field(View):
    """A field of records that holds an array, whose axes come last."""

    def __init__(self, records: ArraySource, name: str) -> None:
        self.sources, self.name, own = [records], name, records.dtype[name]
        self.shape, self.dtype = (*records.shape, *own.shape), own.base
        self.chunks = (*records.chunks, *(max(length, 1) for length in own.shape))

    def facts(self) -> object:
        return self.name

    def decoded_unit(self) -> Shape | None:
        unit = super().decoded_unit()
        return unit and (*unit, *self.chunks[len(unit) :])

    def split(self, request: Request) -> Split:
        count = len(self.sources[0].shape)
        records = Request(request.starts[:count], request.size[:count])
        # Each box picks from its own record, or all from the one that they share.
        owners = np.arange(len(records)) if records.axes else 0
        within = Request((owners, *[0] * count, *request.starts[count:]), (1, *request.size))
        return Split(partial(_of_field, self.name, within), [Ask(self.sources[0], records)])


def _of_field(name: str, within: Request, records: np.ndarray) -> Block:
    return within.pick(records[name])[:, 0]


class Values(View):
    """An operand in memory. The requested values go into the graph, so no task reads them."""

    sources = ()

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.chunks = (1,) * array.ndim

    def facts(self) -> object:
        return uuid.uuid4()

    def split(self, request: Request) -> Split:
        # A copy each time, as the caller may change the result, and the graph may run again.
        return Split(partial(np.array, request.pick(self.array)), ())


class Constant(View):
    """One value everywhere."""

    sources = ()

    def __init__(self, shape: Shape, value: np.ndarray) -> None:
        self.shape, self.dtype, self.chunks = shape, value.dtype, (1,) * len(shape)
        self.value = value

    def facts(self) -> object:
        value = self.value
        return self.shape, value.dtype, uuid.uuid4() if value.dtype.hasobject else value.tobytes()

    def split(self, request: Request) -> Split:
        return Split(partial(np.full, request.shape, self.value, self.dtype), ())

"""The first pass over blocks of labels: which clusters there are, and how many rows each has."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from dask_sampling.align.dimensions import Dimensions
from dask_sampling.choose import compiled
from dask_sampling.choose.coding import (
    Coded,
    distances_from,
    encode,
    integer_range,
    is_missing,
    positions_in,
)
from dask_sampling.choose.names import LabelLookup, listed
from dask_sampling.errors import Argument, ArgumentError, ArgumentTypeError, Message, warn

Result = TypeVar("Result")

FAN_IN = 16
_SLAB = 1 << 18
_TOO_MANY_FRACTIONS = 1 << 19
_BIN_THEM = "Pass each row's cluster, or bin the values first (numpy.digitize, pandas.qcut)."


@dataclass(frozen=True)
class LabelBlock:
    """The labels in one ``region`` of an array of ``shape``, in C order.

    A label's code is its integer less ``low``: a position in ``values``, or ``len(values)`` for a
    missing label. ``where`` marks the eligible rows, unless all are.
    """

    values: NDArray[Any]
    integers: NDArray[Any]
    low: int
    where: NDArray[np.bool_] | None
    region: tuple[slice, ...]
    shape: tuple[int, ...]
    #: Each row's weight, in a draw that has such. It is 0 for a row that is not eligible.
    p: NDArray[Any] | None = None

    @classmethod
    def of(
        cls, labels: Any, where: Any, region: tuple[slice, ...], shape: tuple[int, ...]
    ) -> LabelBlock:
        """Code an array of labels, unless it is `Coded` or its integers can serve as they are.

        ``where`` is a mask, or floats that are the rows' weights.
        """
        where = None if where is None else where.ravel()
        if where is not None and where.dtype.kind == "f":
            return replace(cls.of(labels, where > 0, region, shape), p=where)._with_valid_weights()
        if (
            type(labels) in (np.ndarray, np.memmap)
            and (values := integer_range(labels)) is not None
        ):
            return cls(values, np.asarray(labels).ravel(), int(values[0]), where, region, shape)
        coded = labels if isinstance(labels, Coded) else encode(labels)
        return cls(coded.values, coded.codes.ravel(), 0, where, region, shape)

    def _with_valid_weights(self) -> LabelBlock:
        assert self.p is not None
        if self.p.size and not (self.p.min() >= 0 and self.p.max() < np.inf):
            at = int(((self.p >= 0) & (self.p < np.inf)).argmin())
            place = tuple(map(int, np.unravel_index(self.rows()[at], self.shape)))
            raise ArgumentError(
                f"p is {'missing' if np.isnan(self.p[at]) else self.p[at]} at row "
                f"{place if place[1:] else place[0]}, but a weight must be a finite number, 0 or "
                "more. Give it 0 to leave the row out."
            )
        return self

    @cached_property
    def unmasked_codes(self) -> NDArray[Any]:
        return distances_from(self.low, self.integers)

    @cached_property
    def codes(self) -> NDArray[Any]:
        """The codes, with ``len(values) + 1`` for each row that is not eligible."""
        if self.where is None:
            return self.unmasked_codes
        left_out = len(self.values) + 1
        codes = self.unmasked_codes.astype(np.min_scalar_type(left_out))
        np.putmask(codes, ~self.where, left_out)
        return codes

    def for_loops(self) -> tuple[Any, ...]:
        """Return the labels as the compiled loops take them."""
        integers = self.integers
        return integers, integers.itemsize, self.low % 2**64, len(self.values), self.where

    def line_starts(self) -> NDArray[np.int64]:
        """Cut the block into equal runs of consecutive rows, and return the first row of each."""
        first = int(np.ravel_multi_index([part.start for part in self.region], self.shape))
        last = int(np.ravel_multi_index([part.stop - 1 for part in self.region], self.shape))
        if last - first + 1 == self.integers.size:
            return np.array([first], np.int64)
        starts = np.array(self.region[-1].start, np.int64)
        for axis, part in enumerate(self.region[:-1]):
            stride = math.prod(self.shape[axis + 1 :])
            starts = np.add.outer(starts, np.arange(part.start, part.stop) * stride)
        return starts.ravel()

    def rows(self) -> range | NDArray[np.int64]:
        """Return the rows' flat positions in the whole array."""
        starts = self.line_starts()
        if len(starts) == 1:
            return range(starts[0], starts[0] + self.integers.size)
        return np.add.outer(starts, np.arange(self.integers.size // len(starts))).ravel()

    def cluster_of_code(self, clusters: NDArray[Any]) -> NDArray[np.intp]:
        """Return each code's position in ``clusters``, or ``len(clusters)`` where it has none."""
        return np.append(positions_in(clusters, self.values), [len(clusters)] * 2)


class LabelBlocks(Protocol):
    """Labels that can be passed over any number of times, here or on workers."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def fold(
        self, work: Callable[[LabelBlock], Result], merge: Callable[[list[Result]], Result]
    ) -> Result:
        """Apply ``work`` to every block and ``merge`` the results, in any order and grouping."""


def merge_in_a_tree(results: Iterable[Result], merge: Callable[[list[Result]], Result]) -> Result:
    """Merge results as they come, so that few are held and none is copied often."""
    levels: list[list[Result]] = [[]]
    for result in results:
        levels[0].append(result)
        for depth, level in enumerate(levels):
            if len(level) == FAN_IN:
                if depth + 1 == len(levels):
                    levels.append([])
                levels[depth + 1].append(merge(level))
                levels[depth] = []
    return merge([result for level in levels for result in level])


@dataclass(frozen=True)
class Tally:
    """Distinct labels with their numbers of rows, and the number of rows that have no label."""

    values: NDArray[Any]
    sizes: NDArray[np.int64]
    missing: int
    #: Distinct labels, in no order, among which are all that ``where`` leaves no row of.
    left_out: NDArray[Any]


@dataclass(frozen=True)
class Census:
    """The clusters that have eligible rows, in sorted order, in labels of ``shape``."""

    clusters: NDArray[Any]
    sizes: NDArray[np.int64]
    shape: tuple[int, ...]
    names: LabelLookup
    excluded: LabelLookup
    #: All the distinct labels, before ``where`` and ``exclude``, in no order.
    seen: NDArray[Any]
    #: What the labels, and whatever was paired with them, say of their axes.
    dimensions: Dimensions
    #: The seeds that chose the eligible rows, if ``where`` or ``exclude`` is a Selection.
    seeds: frozenset[int] = frozenset()

    def chosen(self, clusters: object) -> NDArray[np.intp]:
        """Return the ascending positions of the clusters that the caller names; None is all."""
        if clusters is None:
            return np.arange(len(self.clusters))
        wanted = listed(clusters, like=self.clusters)
        for label in wanted:
            if self.excluded.find(label) is not None:
                raise ArgumentError(f"{label!r} is in both clusters and exclude. Keep it in one.")
        return np.unique(np.array([self.names.require(label) for label in wanted], np.intp))


def take_census(
    blocks: LabelBlocks,
    exclude: object,
    dimensions: Dimensions,
    seeds: frozenset[int] = frozenset(),
    *,
    fills: tuple[Any, ...] = (),
    is_raster: bool = False,
) -> Census:
    """Count the labels, and report those that are missing or do not look like clusters.

    ``fills`` are the values that stand for a missing label. ``is_raster`` says that each axis of
    the labels is known to be one of the data's.
    """
    tally = count_labels(blocks, "labels", fills)
    if _are_one_hot_columns(tally) or (not is_raster and _is_one_hot_array(tally, blocks)):
        raise ArgumentError(
            "The labels are one-hot encoded, and each row needs a single label. Pass "
            "labels.argmax(axis=1), or labels.idxmax(axis=1) for a DataFrame. If they are a "
            "raster that only looks so, pass labels + 1."
        )
    unwanted = [] if exclude is None else listed(exclude, like=tally.values)
    asked = np.fromiter(unwanted, object)
    if tally.missing and not (is_missing(asked).any() or _are_fills(asked, fills).any()):
        rows = "1 row has" if tally.missing == 1 else f"{tally.missing:,} rows have"
        warn(
            Message(
                f"{rows} a missing label and cannot be drawn. Fill the labels in to make a cluster "
                "of them, or pass ",
                Argument("exclude", "[None]"),
                " to leave them out without this warning.",
            )
        )
    _warn_if_continuous(tally)
    kept = ~LabelLookup(tally.values).among(unwanted)
    clusters, excluded = tally.values[kept], LabelLookup(tally.values[~kept])
    sizes, seen = tally.sizes[kept], _distinct([tally.values, tally.left_out])
    names, known = LabelLookup(clusters), LabelLookup(seen)
    absent = [label for label in unwanted if known.find(label) is None]
    names.refuse_slips(absent)
    names.warn_of_misspelling(absent)
    return Census(clusters, sizes, blocks.shape, names, excluded, seen, dimensions, seeds)


def count_labels(blocks: LabelBlocks, argument: str, fills: tuple[Any, ...] = ()) -> Tally:
    """Return the tally of all blocks, sorted by label. ``fills`` count as missing labels."""
    tally = blocks.fold(_tally, _merge)
    try:
        order = np.argsort(tally.values, kind="stable")
    except TypeError as error:
        raise ArgumentTypeError(
            f"{argument} mixes values that cannot be put in order ({error}). "
            "Convert them to one type, such as str."
        ) from error
    is_fill = _are_fills(tally.values, fills)
    order, missing = order[~is_fill[order]], tally.missing + int(tally.sizes[is_fill].sum())
    left_out = tally.left_out[~_are_fills(tally.left_out, fills)]
    return Tally(tally.values[order], tally.sizes[order], missing, left_out)


def _are_fills(values: NDArray[Any], fills: tuple[Any, ...]) -> NDArray[np.bool_]:
    found = np.zeros(len(values), bool)
    for fill in () if values.dtype.names else fills:
        # As a Python number, a fill value is compared in the precision of the labels.
        found |= values == (
            fill.encode() if isinstance(fill, str) and values.dtype.kind == "S" else fill
        )
    return found


def _tally(block: LabelBlock) -> Tally:
    width = len(block.values)
    counts, is_left_out = count_codes(block)
    used = np.flatnonzero(counts[:width])
    values, sizes = block.values[used], counts[used]
    absent = is_missing(values)
    values = values[~absent]
    # Tallying the rest of a large array of measurements would use up the memory.
    if (
        values.dtype.kind == "f"
        and np.count_nonzero(values != values.round()) > _TOO_MANY_FRACTIONS
    ):
        raise ArgumentError(
            f"The labels look continuous: {len(values):,} distinct values among "
            f"{block.integers.size:,} rows. {_BIN_THEM}"
        )
    missing = int(counts[width] + sizes[absent].sum())
    left_out = block.values[is_left_out]
    return Tally(values, sizes[~absent], missing, left_out[~is_missing(left_out)])


def count_codes(block: LabelBlock) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Count each code's eligible rows, and mark the values that only other rows have."""
    width = len(block.values)
    if compiled.loops:
        counts, others = np.frombuffer(compiled.loops.count(block.for_loops()), np.int64).reshape(
            2, -1
        )
        return counts, (counts[:width] == 0) & (others[:width] > 0)
    codes, counts = block.codes, np.zeros(width + 2, np.int64)
    step = max(_SLAB, 8 * width)  # bincount widens its input, which is quickest within the cache.
    for start in range(0, codes.size, step):
        counts += np.bincount(codes[start : start + step], minlength=width + 2)
    uncounted, occurs = counts[:width] == 0, np.zeros(width + 1, bool)
    if counts[-1] and uncounted.any():
        occurs[block.unmasked_codes] = True
    return counts[:-1], uncounted & occurs[:width]


def _distinct(parts: list[NDArray[Any]]) -> NDArray[Any]:
    """Join arrays that each hold a label once."""
    filled = [part for part in parts if len(part)] or parts[:1]
    if len(filled) == 1:
        return filled[0]
    coded = encode(np.concatenate(filled))
    return np.asarray(coded.values[np.unique(coded.codes)])


def _merge(tallies: list[Tally]) -> Tally:
    if not tallies:
        return Tally(np.empty(0, np.int64), np.empty(0, np.int64), 0, np.empty(0, np.int64))
    filled = [tally for tally in tallies if len(tally.values)] or tallies[:1]
    coded = encode(np.concatenate([tally.values for tally in filled]))
    sizes = np.zeros(len(coded.values), np.int64)
    np.add.at(sizes, coded.codes, np.concatenate([tally.sizes for tally in filled]))
    used = sizes > 0
    missing, left_out = sum(each.missing for each in tallies), [each.left_out for each in tallies]
    return Tally(coded.values[used], sizes[used], missing, _distinct(left_out))


def _warn_if_continuous(tally: Tally) -> None:
    rows, distinct = int(tally.sizes.sum()), len(tally.values)
    # Rounded measurements repeat now and then, but classes are seldom fractions.
    values = tally.values
    fractions = np.count_nonzero(values != values.round()) if values.dtype.kind == "f" else 0
    if rows >= 50 and (distinct > 0.9 * rows or fractions > max(rows / 4, 25)):
        warn(
            f"The labels look continuous: {distinct:,} distinct values among {rows:,} rows, "
            f"so most clusters have only a row or a few. {_BIN_THEM}"
        )


def _is_one_hot_array(tally: Tally, blocks: LabelBlocks) -> bool:
    """Tell a 2-D array of zeros with a single 1 in nearly every row, or column, and no more."""
    shape = blocks.shape
    is_binary = len(tally.values) == 2 and tally.values.tolist() == [0, 1]
    if len(shape) != 2 or min(shape) < 2 or not is_binary or tally.sizes[1] > max(shape):
        return False
    ones = np.unravel_index(blocks.fold(_rows_of_ones, np.concatenate), shape)
    pairs = zip(ones, shape, strict=True)
    return any(len(np.unique(at)) == len(at) >= 0.9 * length for at, length in pairs)


def _rows_of_ones(block: LabelBlock) -> NDArray[np.int64]:
    is_one = np.append(LabelLookup(block.values).among([1]), [False, False])
    return np.asarray(np.asarray(block.rows())[is_one[block.codes]])


def _are_one_hot_columns(tally: Tally) -> bool:
    return len(tally.values) > 1 and all(
        isinstance(label, tuple) and label.count(1) == 1 and label.count(0) == len(label) - 1 > 0
        for label in chain(tally.values, tally.left_out)
    )

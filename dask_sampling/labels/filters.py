"""``where``, ``exclude`` and ``p``: which rows a draw may take, and which labels it leaves out.

Weights travel as one more mask, of floats, in which 0 is false.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set, ValuesView
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial, reduce
from numbers import Real
from typing import Any

import numpy as np
from dask.base import is_dask_collection
from numpy.typing import NDArray

from dask_sampling.choose.coding import Coded, encode, is_missing
from dask_sampling.choose.design import Design
from dask_sampling.choose.selection import Selection, are_drawn_indices, seeds_behind
from dask_sampling.errors import ArgumentTypeError
from dask_sampling.labels.containers import aligned, fills_of, sliceable
from dask_sampling.plan.request import Box, Shape, box_shape

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Filters:
    """Masks and selections as the caller gave them, apart from the labels that are left out."""

    #: One mask, or selections whose union is eligible. With none, every row is.
    where: tuple[Any, ...] = ()
    #: Masks and selections of rows that are not eligible.
    without: tuple[Any, ...] = ()
    exclude: Any = None
    #: Whether several axes of the labels are known to be axes of the data.
    is_raster: bool = False
    p: Any = None

    @classmethod
    def checked(cls, design: Design, labels_shape: Shape) -> Filters:
        if design.p is not None:
            design.refuse_for_weights()
        filters = cls._of_masks(design.where, design.exclude, labels_shape)
        return replace(filters, p=list(design.p) if isinstance(design.p, Iterator) else design.p)

    @classmethod
    def _of_masks(cls, where: Any, exclude: Any, labels_shape: Shape) -> Filters:
        where, exclude = _unpacked(where), _unpacked(exclude)
        pools = tuple(where) if _lists_selections(where) else () if where is None else (where,)
        if len(pools) > 1 and not all(isinstance(pool, Selection) for pool in pools):
            raise ArgumentTypeError(
                "A list in where must hold only Selections. Combine masks with | instead."
            )
        if _are_rows(exclude, labels_shape):
            return cls(pools, (exclude,))
        if not isinstance(exclude, list | tuple):
            return cls(pools, (), exclude)
        is_rows = [_are_rows(each, labels_shape) for each in exclude]
        if not any(is_rows):
            return cls(pools, (), exclude)
        pairs = list(zip(exclude, is_rows, strict=True))
        return cls(
            pools, tuple(x for x, rows in pairs if rows), [x for x, rows in pairs if not rows]
        )

    @property
    def are_given(self) -> bool:
        return bool(self.where or self.without) or self.exclude is not None or self.p is not None

    @property
    def seeds(self) -> frozenset[int]:
        """The seeds that chose the selections."""
        drawn = (each for each in (*self.where, *self.without) if isinstance(each, Selection))
        return frozenset().union(*map(seeds_behind, drawn))

    def map(self, change: Callable[[Any, str], Any]) -> Filters:
        """Apply a function to each mask or selection, with the name of its argument."""
        where = tuple(change(each, "where") for each in self.where)
        without = tuple(change(each, "exclude") for each in self.without)
        p = None if self.p is None else change(self.p, "p")
        return replace(self, where=where, without=without, p=p)

    def by_argument(self) -> list[tuple[str, Any]]:
        masks = [("where", each) for each in self.where] + [("exclude", x) for x in self.without]
        return masks if self.p is None else [*masks, ("p", self.p)]

    def eligible(self, shape: Shape, readable: Callable[[Any], Any]) -> Eligible:
        """Check the masks against the labels. ``readable`` decides where the weights are read."""
        terms = [_Term(_sliceable((each,), shape, "exclude"), _dropped) for each in self.without]
        if self.where:
            terms.append(_Term(_sliceable(self.where, shape, "where"), _kept))
        if self.p is not None:
            weights = partial(_as_weights, fills_of(self.p))
            terms.append(_Term(readable(aligned(self.p, shape, "p")), weights, float))
        lazy = [term.lazy() for term in terms if is_dask_collection(term.mask)]
        at_hand = tuple(term for term in terms if not is_dask_collection(term.mask))
        return Eligible(reduce(_both_lazily, lazy) if lazy else None, at_hand)


@dataclass(frozen=True)
class _Term:
    """An array, and what turns a part of it into a mask or into weights."""

    mask: Any
    passing: Callable[[Any], Any]
    dtype: type = bool

    def lazy(self) -> Any:
        return self.mask.map_blocks(self.passing, dtype=self.dtype, meta=np.empty(0, self.dtype))


def _both_lazily(mask: Any, other: Any) -> Any:
    return mask.rechunk(other.chunks).map_blocks(both, other, meta=np.empty(0, other.dtype))


@dataclass(frozen=True)
class Eligible:
    """The rows that are true in a dask array, if there is one, and pass the masks at hand."""

    lazy: Any = None
    at_hand: tuple[_Term, ...] = ()

    def read(self, region: Box) -> Any:
        """Return which rows of a region pass the masks at hand, or None if there are none."""
        return reduce(both, (term.passing(term.mask[region]) for term in self.at_hand), None)


NO_FILTERS, ALL_ELIGIBLE = Filters(), Eligible()


def both(one: Any, other: Any) -> Any:
    """Return the rows that pass two masks, of which None passes all."""
    if one is None or other is None:
        return other if one is None else one
    mask, rest = (one, other) if one.dtype == bool else (other, one)
    return mask & rest if rest.dtype == bool else np.where(mask, rest, 0)


def _kept(part: Any) -> Mask:
    return _as_mask(part, "where")


def _dropped(part: Any) -> Mask:
    return ~_as_mask(part, "exclude")


def _as_weights(fills: tuple[Any, ...], part: Any) -> NDArray[np.floating]:
    """Return a part of ``p`` as floats, with NaN for a missing one."""
    if isinstance(part, Coded):
        return np.asarray(np.append(_as_weights(fills, part.values), np.nan)[part.codes])
    array = np.asanyarray(part)
    if array.dtype == object:
        array = np.where(is_missing(array.ravel()).reshape(array.shape), np.nan, array)
        is_number = all(isinstance(each, Real | Decimal | np.bool_) for each in array.flat)
    if not (is_number if array.dtype == object else array.dtype.kind in "biuf"):
        raise ArgumentTypeError(f"p must be numbers, but its dtype is {array.dtype}.")
    weights = array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)
    weights = np.where(np.isin(array, fills), np.nan, weights) if fills else weights
    return np.asarray(np.ma.filled(weights, np.nan))


def _as_mask(part: Any, argument: str) -> Mask:
    """Return a part of a mask as booleans. A missing entry counts as false."""
    if not isinstance(part, Coded):
        array = np.asanyarray(part)
        if array.dtype == bool:
            return np.asarray(np.ma.filled(array, False))
        coded = encode(array)
        part = Coded(coded.values, coded.codes.reshape(array.shape))
    present = ~is_missing(part.values)
    truth = np.zeros(len(present) + 1, bool)
    # Many files keep a mask as 0 and 1; anything else is more likely a list of rows.
    if not _are_truth_values(part.values):
        raise ArgumentTypeError(
            f"{argument} must be a boolean mask, but holds other values. Compare them to make one, "
            f"as in {argument}=quality > 0."
        )
    truth[:-1][present] = part.values[present].astype(bool)
    return np.asarray(truth[part.codes])


def _unpacked(given: Any) -> Any:
    """Return the parts of a split, or whatever an iterator or a set holds, as a list."""
    if isinstance(given, Mapping) and _lists_selections(list(given.values())):
        return list(given.values())
    return list(given) if isinstance(given, Iterator | ValuesView | Set | deque) else given


def _lists_selections(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(
        issubclass(kind, Selection) for kind in set(map(type, given))
    )


def _are_rows(given: Any, labels_shape: Shape) -> bool:
    """Tell whether ``exclude``, or an entry of it, marks rows and does not list labels."""
    if are_drawn_indices(given):
        raise ArgumentTypeError(
            "exclude has the indices of a Selection, which would be read as labels. Pass the "
            "Selection itself, or a boolean mask."
        )
    if isinstance(given, Selection):
        return True
    if isinstance(given, tuple) and len(given) > 2 and len(given) == math.prod(labels_shape):
        given = list(given)  # A shorter one is a combination of label columns.
    if isinstance(given, list):
        if any(map(_has_axes, given)):
            return False
    elif not (hasattr(given, "to_pylist") or _has_axes(given)):
        return False
    array = sliceable(given, "exclude")
    size, values = math.prod(array.shape), array.values if isinstance(array, Coded) else array
    # No list of labels needs more than two truth values, or a 0 or a 1 for most rows.
    if values.dtype == bool:
        return size > 2 or size == math.prod(labels_shape)
    if size <= 2 or values.dtype.kind not in "iufO" or 2 * size < math.prod(labels_shape):
        return False
    return not isinstance(values, np.ndarray) or _are_truth_values(np.ma.compressed(values))


def _has_axes(given: Any) -> bool:
    return bool(getattr(given, "shape", ()))


def _are_truth_values(values: NDArray[Any]) -> bool:
    return set(values[~is_missing(values)].tolist()) <= {0, 1}


def _sliceable(masks: tuple[Any, ...], shape: Shape, argument: str) -> Any:
    """Return one mask, or the union of selections, as a sliceable mask of the labels' shape."""
    if not isinstance(masks[0], Selection):
        return aligned(masks[0], shape, argument)
    return MaskOfRows(np.sort(np.concatenate([each.indices for each in masks])), shape)


@dataclass(frozen=True)
class MaskOfRows:
    """A mask that is true at ascending flat ``rows``. Only the part that is sliced is made."""

    rows: NDArray[np.int64]
    shape: Shape

    def __getitem__(self, region: Box) -> Mask:
        mask = np.zeros(box_shape(region), bool)
        if mask.size:
            corners = np.array([(part.start, part.stop - 1) for part in region])
            first, last = np.ravel_multi_index(tuple(corners), self.shape)
            near = self.rows[slice(*self.rows.searchsorted([first, last + 1]))]
            at = np.array(np.unravel_index(near, self.shape))
            inside = ((at >= corners[:, :1]) & (at <= corners[:, 1:])).all(axis=0)
            mask[tuple(at[:, inside] - corners[:, :1])] = True
        return mask

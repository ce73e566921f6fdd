"""Puts labels that name their rows into the order of the data's rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.align.names import Names, places_of
from dask_sampling.align.rows import RowTable
from dask_sampling.choose.coding import Coded, encode
from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError
from dask_sampling.labels.containers import ReadInBlocks, fills_of, sliceable
from dask_sampling.labels.population import dimensions_of_labels
from dask_sampling.plan.request import Ints


def matched_by_name(labels: Any, data: Dimensions) -> Any:
    """Return labels or a mask in the order of the data, or else the very same object."""
    if isinstance(labels, Selection | ReadInBlocks) or len(getattr(labels, "shape", ())) < 1:
        return labels
    ours = dimensions_of_labels(labels)
    places = places_by_name(ours.axes[0], data.axes[0]) if len(ours.axes) == 1 else None
    if places is None:
        return labels
    values = sliceable(labels, "labels")
    if not isinstance(values, Coded):
        values = np.asanyarray(values)
        fills = fills_of(labels)
        values = encode(np.ma.masked_where(np.isin(values, fills), values) if fills else values)
    # A row that the labels do not name has none.
    codes = np.where(places < 0, len(values.values), values.codes[places].astype(np.int64))
    return ReadInBlocks.held(Coded(values.values, codes), data)


def places_by_name(labels: Dimension, data: Dimension) -> Ints | None:
    """Return where each of the data's rows is among the labels, or -1.

    It is ``None`` if their names cannot say, or need not. They are then paired by position, under
    the usual checks. Ids go with the data's column of the same title, if it has one.
    """
    ours, theirs = np.arange(labels.length), np.arange(data.length)
    token = data.table and data.table.token(theirs)
    if not (data.coords or data.table) or (
        token and labels.table and labels.table.token(ours) == token
    ):
        return None
    if (title := labels.id_title) and (wanted := data.titled(title, theirs)):
        found = labels.titled(title, ours)
        if _is_whole(wanted, data) and found and _is_whole(found, labels):
            return _places(wanted.values, found.values)
    found = _all_names(labels) if labels.tells_rows_apart or not labels.coords else None
    if found is None:
        return None
    if title is None and found.values.dtype.kind in "iu" and not data.tells_rows_apart:
        if data.coords:  # They are what is left of a frame's default index.
            return _by_number(found.values, data.length)
        if data.table and not data.table.has_index():
            return _only_reading(np.asarray(found.values), data, data.table)
    wanted = _all_names(data if data.tells_rows_apart else replace(data, coords=None))
    if wanted is None or np.array_equal(wanted.values, found.values):
        return None
    return _places(wanted.values, found.values)


def _places(wanted: Any, found: Any) -> Ints | None:
    names, own = np.asarray(wanted), np.asarray(found)
    if names.dtype != own.dtype or names.dtype == object:
        names, own = (np.array([*map(str, each.tolist())], object) for each in (names, own))
    places = places_of(names, own)
    is_ambiguous = len(set(own.tolist())) < len(own) or len(set(names.tolist())) < len(names)
    are_few = 2 * (places >= 0).sum() < min(len(names), len(own))
    return None if is_ambiguous or are_few else places


def _by_number(numbers: Any, length: int) -> Ints | None:
    are_rows = len(numbers) and 0 <= numbers.min() <= numbers.max() < length
    return _places(np.arange(length), numbers) if are_rows else None


def _only_reading(numbers: Ints, data: Dimension, table: RowTable) -> Ints | None:
    """Untitled integers may be row numbers or ids, or be left over from an earlier order."""
    rows, title = np.arange(data.length), table.id_title()
    ids = data.titled(title, rows) if title else None
    by_id = _places(ids.values, numbers) if ids and _is_whole(ids, data) else None
    by_number = _by_number(numbers, data.length)
    if by_id is not None and (by_id >= 0).sum() == min(len(numbers), len(rows)):
        others, problem = [by_number], f"row numbers, or values of {title!r}"
    elif by_number is not None:
        by_id, problem = by_number, "row numbers, or left over from an earlier order"
        others = [rows if len(numbers) == len(rows) else None]
    else:
        return by_id
    if any(other is not None and not np.array_equal(other, by_id) for other in others):
        raise ArgumentError(
            f"The labels' rows are named by integers that have no title, and may be {problem}. "
            "If they are ids, give them the title of the data's column, as with "
            "labels.rename_axis(title). If they are row numbers, put the labels in that order, as "
            "with labels.reindex(range(n)). To pair by position, drop them: labels.to_numpy()."
        )
    return by_id


def _is_whole(names: Names, axis: Dimension) -> bool:
    return bool(np.shape(names.values) == (axis.length,))


def _all_names(axis: Dimension) -> Names | None:
    names = axis.coords or (axis.table.names(np.arange(axis.length)) if axis.table else None)
    return names if names and _is_whole(names, axis) else None

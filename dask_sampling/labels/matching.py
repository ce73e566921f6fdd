"""Puts labels that name their rows into the order of the data's rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.align.names import Names, Numbering, places_of
from dask_sampling.choose.coding import Coded, encode
from dask_sampling.choose.selection import Selection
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

    It is ``None`` if they lie alike, or if their names cannot say how. They are then paired by
    position, under the usual checks.
    """
    ours, theirs = np.arange(labels.length), np.arange(data.length)
    if data.coords is None and not (token := data.table and data.table.token(theirs)):
        return None
    if data.coords is None and labels.table and labels.table.token(ours) == token:
        return None
    found = _all_names(labels, ours) if labels.tells_rows_apart or not labels.coords else None
    wanted = found and _all_names(data, theirs)
    if not (wanted and found) or np.array_equal(wanted.values, found.values):
        return None
    names, own = np.asarray(wanted.values), np.asarray(found.values)
    if wanted.numbering is Numbering.IN_ORDER and own.dtype.kind not in "iu":
        return None
    if names.dtype != own.dtype or names.dtype == object:
        names, own = (np.array([*map(str, each.tolist())], object) for each in (names, own))
    places = places_of(names, own)
    is_ambiguous = len(set(own.tolist())) < len(own) or len(set(names.tolist())) < len(names)
    are_few = 2 * (places >= 0).sum() < min(len(names), len(own))
    return None if is_ambiguous or are_few or np.array_equal(names, own) else places


def _all_names(axis: Dimension, rows: Ints) -> Names | None:
    names = axis.coords or (axis.table.names(rows) if axis.table else None)
    return names if names and len(names.values) == axis.length else None

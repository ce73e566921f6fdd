"""Lets the labels from `read_labels` remember their file's rows, until they are sliced or changed.

The result stays a plain array or ``DataFrame``, so what it remembers is kept here, by its identity.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.align.rows import RowTable
from dask_sampling.libraries import is_pandas

# This many evenly spaced labels are kept, to tell whether the result has been changed.
_MOST_COMPARED = 1 << 16
_REMEMBERED: dict[int, tuple[Any, Dimensions]] = {}


def remember_rows(labels: Any, tables: Sequence[RowTable], bare: str = "{}.copy()") -> None:
    """Keep a table for each of the first axes. ``bare`` says how to get labels without them."""
    shape = (len(labels),) if is_pandas(labels) else labels.shape
    axes = (Dimension(n, table=table) for n, table in itertools.zip_longest(shape, tables))
    remember_dimensions(labels, Dimensions(tuple(axes), bare=bare))


def remember_dimensions(labels: Any, dimensions: Dimensions) -> None:
    _REMEMBERED[id(labels)] = _spaced(labels).copy(), dimensions
    weakref.finalize(labels, _REMEMBERED.pop, id(labels), None)


def remembered_rows(labels: Any) -> Dimensions | None:
    if id(labels) not in _REMEMBERED:
        return None
    (then, dimensions), now = _REMEMBERED[id(labels)], _spaced(labels)
    if isinstance(labels, np.ndarray):
        return dimensions if (then.shape, then.tobytes()) == (now.shape, now.tobytes()) else None
    return dimensions if not is_pandas(labels) or then.equals(now) else None


def _spaced(labels: Any) -> Any:
    shape = (len(labels),) if is_pandas(labels) else labels.shape
    most = round(_MOST_COMPARED ** (1 / len(shape)))
    spaced = tuple(slice(None, None, length // most + 1) for length in shape)
    return labels.iloc[spaced] if is_pandas(labels) else labels[spaced]

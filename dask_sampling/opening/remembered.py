"""Lets the labels from `read_labels` remember their file's rows, until they are sliced or changed.

The result stays a plain array or ``DataFrame``, so what it remembers is kept here, by its identity.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.align.rows import RowTable
from dask_sampling.libraries import is_pandas

# This many evenly spaced labels are kept, to tell whether the result has been changed.
_MOST_COMPARED = 1 << 16
_REMEMBERED: dict[int, tuple[Any, Dimensions]] = {}


def remember_rows(labels: Any, table: RowTable, bare: str = "{}.copy()") -> None:
    """``bare`` tells a caller how to get labels that remember nothing."""
    dimensions = Dimensions((Dimension(len(labels), table=table),), bare=bare)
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
    step = len(labels) // _MOST_COMPARED + 1
    return labels.iloc[::step] if is_pandas(labels) else labels[::step]

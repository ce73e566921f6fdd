"""Codes long arrays of text faster than a ``dict`` does.

pandas' hash table is no use here, as it cuts text at a NUL and so would merge two labels.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.coding import Coded, encode
from dask_sampling.tables.frames import coded_arrow

# Fewer labels than this are coded sooner than pyarrow is imported.
_FEWEST = 1 << 18
_TRIED = 1 << 13


def coded_text(labels: NDArray[Any]) -> Coded | None:
    """Code objects or text of variable width, or return ``None`` to leave that to `encode`."""
    if type(labels) is not np.ndarray or labels.dtype.kind not in "OT" or labels.size < _FEWEST:
        return None
    flat = labels.ravel()
    if flat.dtype == object and 4 * len(set(map(id, flat[:_TRIED]))) < _TRIED:
        return _by_identity(flat)
    return _by_arrow(flat) if isinstance(flat[0], str) else None


def _by_identity(labels: NDArray[Any]) -> Coded:
    """Labels from a file or from categories are a few objects over and over, each coded once."""
    addresses = encode(np.frombuffer(labels.tobytes(), np.intp))
    example = np.zeros(len(addresses.values), np.intp)
    example[addresses.codes] = np.arange(len(labels))
    distinct = encode(labels[example])
    return Coded(distinct.values, distinct.codes.take(addresses.codes))


def _by_arrow(labels: NDArray[Any]) -> Coded | None:
    try:
        import pyarrow

        text = pyarrow.array(labels)
    except (ImportError, ValueError, TypeError, NotImplementedError, OverflowError):
        return None
    # Arrow would make bytes of any text that stands beside bytes.
    if not (pyarrow.types.is_string(text.type) or pyarrow.types.is_large_string(text.type)):
        return None
    coded = coded_arrow(text, "labels")
    return coded if isinstance(coded, Coded) else None

"""Stored values as the labels that people expect: text decoded, and gaps kept."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.coding import Coded, encode

Labels = NDArray[Any]


def labels_of(coded: Coded) -> Labels:
    """Return each row's label. A missing one is NaN, NaT or, in an object array, ``None``."""
    values = coded.values
    if coded.codes.size and coded.codes.max() >= len(values):
        if values.dtype.kind in "fcMm":
            gap = np.array(["NaT" if values.dtype.kind in "Mm" else "nan"]).astype(values.dtype)
            values = np.append(values, gap)
        else:
            values = np.append(values.astype(object), np.array([None]))
    return np.asarray(values.take(coded.codes, axis=0))


def decoded(values: Labels, encoding: str = "utf-8") -> Labels:
    """Return bytes as ``str`` objects. They stay as they are unless all of them decode."""
    if values.dtype.kind not in "SOT":
        return values
    try:
        return mapped(lambda x: x.decode(encoding) if isinstance(x, bytes) else x, values)
    except (UnicodeError, LookupError):
        return values


def mapped(function: Callable[[Any], object], values: Labels) -> Labels:
    """Apply a function to each label, calling it once for all that are equal."""
    coded = encode(values)
    results = np.fromiter(map(function, coded.values), object, len(coded.values))
    return results.take(coded.codes).reshape(values.shape)


def as_objects_if_text(values: Labels) -> Labels:
    """Return text of a fixed width as ``str`` objects, which is how all other text is held."""
    return values.astype(object) if values.dtype.kind == "U" else values


def in_native_order(values: Labels) -> Labels:
    """Return numbers in the machine's byte order, which is the only one that pandas takes."""
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))

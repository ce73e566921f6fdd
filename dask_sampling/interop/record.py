"""The arrays that describe a draw, in a saved sample and in ``uns``. ``docs/cli.md`` lists them.

Every later release must open them. Arrays may be added; to change or drop one, raise
``FORMAT_VERSION``.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.names import label_text
from dask_sampling.choose.selection import Selection

FORMAT_VERSION = 1
#: Its key in ``uns``.
RECORD = "dask_sampling"


def record_of(
    selection: Selection, origin: Mapping[str, Any] | None = None
) -> dict[str, NDArray[Any]]:
    """Return the arrays that describe a draw. All are arrays, as ``.npz`` has no attributes."""
    release = None
    with suppress(metadata.PackageNotFoundError):
        release = metadata.version("dask-sampling")
    record = {
        "format_version": np.array(FORMAT_VERSION, np.int64),
        "seed": np.array(selection.seed, np.uint64),
        "origin": np.array(json.dumps({**(origin or {}), "dask_sampling": release}), object),
        "indices": selection.indices,
        "labels": _plain(selection.labels),
        "weights": selection.weights,
        "clusters": _plain(selection.clusters),
        "sizes": selection.sizes,
        "counts": selection.counts.astype(np.int64),
    }
    if selection.chunk_shape is not None:
        record["chunk_shape"] = np.array(selection.chunk_shape, np.int64)
    return record


def _plain(labels: NDArray[Any]) -> NDArray[Any]:
    """Return numbers as they are, and other labels as text, in a column for each of their parts."""
    if labels.dtype.kind in "biuf":
        return labels
    if len(labels) and isinstance(labels[0], tuple):
        return np.array([[label_text(part) for part in label] for label in labels], object)
    return np.array([label_text(label) for label in labels], object)

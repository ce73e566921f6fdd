"""What a saved sample holds beside its rows. ``docs/cli.md`` describes it for readers.

Every later release must open these files. Arrays may be added; to change or drop one, raise
``FORMAT_VERSION``.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.names import label_text
from dask_sampling.choose.selection import Selection
from dask_sampling.cli.messages import Advance
from dask_sampling.cli.saving.dtypes import write_array
from dask_sampling.cli.saving.rows import Rows, write_rows
from dask_sampling.cli.saving.sinks import Sink

FORMAT_VERSION = 1


def record_of(selection: Selection, origin: str) -> dict[str, NDArray[Any]]:
    """Return the arrays that describe a draw. All are arrays, as ``.npz`` has no attributes."""
    return {
        "format_version": np.array(FORMAT_VERSION, np.int64),
        "seed": np.array(selection.seed, np.uint64),
        "origin": np.array(origin, object),
        "indices": selection.indices,
        "labels": _plain(selection.labels),
        "weights": selection.weights,
        "clusters": _plain(selection.clusters),
        "sizes": selection.sizes,
        "counts": selection.counts.astype(np.int64),
    }


def write_sample(
    sink: Sink, rows: Rows, selection: Selection, origin: str, advance: Advance
) -> None:
    write_rows(sink, "rows", rows, advance)
    write_array(sink, "shape", np.array(rows.shape, np.int64))
    for name, values in record_of(selection, origin).items():
        write_array(sink, name, values)


def _plain(labels: NDArray[Any]) -> NDArray[Any]:
    """Return numbers as they are, and other labels as text, in a column for each of their parts."""
    if labels.dtype.kind in "biuf":
        return labels
    if len(labels) and isinstance(labels[0], tuple):
        return np.array([[label_text(part) for part in label] for label in labels], object)
    return np.array([label_text(label) for label in labels], object)

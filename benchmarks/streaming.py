"""Jobs whose memory is measured. They have their own module, so that their process has no peer."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import dask.array as da
import h5py
import numpy as np

from dask_sampling import balanced_indices, find_clusters, open_array, subset


def draw_from_file(path: Path, container: str, period: int, seconds: Path) -> None:
    """The file repeats its labels, in another order, every ``period`` rows."""
    with h5py.File(path) as file:
        dataset, start = file["labels"], time.perf_counter()
        labels = da.from_array(dataset) if container == "dask array" else dataset
        selection = balanced_indices(labels, 1000, rng=0)
        seconds.write_text(str(time.perf_counter() - start))
        assert len(np.unique(selection.indices)) == 1000
        assert np.array_equal(dataset[selection.indices], selection.labels)
        assert np.array_equal(
            selection.sizes, np.bincount(dataset[:period]) * (len(dataset) // period)
        )


def sample_table(data: object, share: bool, seed: int) -> Any:
    return subset(data, balanced_indices("label", 1000, data=data, share_chunks=share, rng=seed))


def cluster_file(path: Path, seconds: Path) -> None:
    start = time.perf_counter()
    labels = find_clusters(open_array(path), rng=0)
    seconds.write_text(str(time.perf_counter() - start))
    assert labels.max() > 200


def draw_weighted(path: Path, seconds: Path) -> None:
    start = time.perf_counter()
    selection = balanced_indices(None, 1000, p=open_array(path), rng=0)
    seconds.write_text(str(time.perf_counter() - start))
    assert len(np.unique(selection.indices)) == 1000

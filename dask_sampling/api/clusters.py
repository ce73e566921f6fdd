"""Finds labels for an array that has none."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.align.indices import whole_number
from dask_sampling.choose.clustering import NO_LABEL
from dask_sampling.choose.priority import Seed, resolve_seed
from dask_sampling.display import progress
from dask_sampling.errors import Argument, ArgumentError, Message, import_extra
from dask_sampling.graph.origins import meaning_behind
from dask_sampling.graph.recognise import source_of
from dask_sampling.graph.threads import live_scheduler
from dask_sampling.labels.clustering import cluster_rows
from dask_sampling.libraries import is_data_array, is_pandas
from dask_sampling.sources.source import ArraySource
from dask_sampling.tables.meaning import fill_values, meaning_in

_MOST_CLUSTERS, _MOST_COLUMNS = 10_000, 100_000
_EMBEDDING = Argument("cluster_on", wording="its array")


def find_clusters(darr: Any, k: int = 300, *, rng: Seed = None) -> NDArray[Any]:
    """Label the rows of an array, such that rare kinds of row get clusters of their own.

    The clusters are meant for drawing a sample in which every kind shows up. They are not the
    kinds themselves, as a common kind is cut into many. It reads the array four times at most, a
    block at a time on dask's scheduler, and needs the ``cluster`` extra.

    Parameters
    ----------
    darr
        A dense 2-D array of numbers, such as an embedding, in any form that `take` accepts. Rows
        are compared by Euclidean distance, so the columns should be in like units.
    k
        The most clusters to make, up to 10,000. Take about three for each kind that you expect.
    rng
        As for `balanced_indices`, but a seed repeats only with the same libraries and machine.

    Returns
    -------
    numpy.ndarray
        An integer from 0 to ``k - 1`` for each row. If a row has a missing or an infinite value,
        its label is NaN, and all the labels are floats.

    Examples
    --------
    >>> from dask_sampling import balanced_take, find_clusters
    >>> rows = np.random.default_rng(0).normal(size=(20_000, 5))
    >>> rows[:10] += 30  # a rare kind, which a uniform sample of 50 would nearly always miss
    >>> sample = balanced_take(rows, find_clusters(rows, 10, rng=0), 50, rng=0).compute()
    >>> bool((sample > 20).any())
    True
    """
    k, seed = whole_number(k, "k", least=1), resolve_seed(rng)
    if k > _MOST_CLUSTERS:
        raise ArgumentError(f"At most {_MOST_CLUSTERS:,} clusters can be found, not {k:,}.")
    import_extra("sklearn.cluster", extra="cluster", purpose="find_clusters")
    pools = import_extra("threadpoolctl", extra="cluster", purpose="find_clusters")
    darr = darr.to_numpy() if is_pandas(darr) else darr
    source = _checked(source_of(darr))
    stored = meaning_behind(source, 0, np.zeros(1, np.int64))
    fills = fill_values(meaning_in(darr.attrs) if is_data_array(darr) else stored)
    # dask runs the threads, and with one thread of its own k-means repeats exactly.
    with progress("Finding clusters") as advance, pools.threadpool_limits(1), live_scheduler():
        labels = cluster_rows(darr, source, fills, k, seed, advance)
    if (is_missing := labels == NO_LABEL).all():
        raise ArgumentError("Every row has a missing or an infinite value. Leave such columns out.")
    return (
        np.where(is_missing, np.float32("nan"), labels.astype(np.float32))
        if is_missing.any()
        else labels
    )


def _checked(source: ArraySource) -> ArraySource:
    if source.sparse or (len(source.shape) == 2 and source.shape[1] > _MOST_COLUMNS):
        raise ArgumentError(
            Message(
                f"Clusters are found in a dense array of at most {_MOST_COLUMNS:,} columns. "
                "Compute an embedding, such as obsm/X_pca, and pass ",
                _EMBEDDING,
                ".",
            )
        )
    if len(source.shape) != 2 or 0 in source.shape or source.dtype.kind not in "biuf":
        raise ArgumentError(
            f"Clusters are found in a 2-D array of numbers, with some rows and columns, but this "
            f"has shape {source.shape} and dtype {source.dtype}."
        )
    return source

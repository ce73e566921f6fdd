"""The population's mean, and its standard error, from a stratified sample."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_sampling.errors import ArgumentError, ArgumentTypeError, warn

_FEWEST_CHUNKS = 20


class Estimate(NamedTuple):
    """An estimated mean and its standard error: two floats, or two arrays shaped like a row."""

    mean: Any
    standard_error: Any


def stratified_mean(
    numbers: NDArray[np.float64],
    cluster: NDArray[np.intp],
    sizes: NDArray[np.int64],
    chunk: NDArray[np.int64] | None = None,
) -> Estimate:
    """Estimate from each distinct sampled row's value, its cluster, and its chunk if shared."""
    seen, cluster, counts = np.unique(cluster, return_inverse=True, return_counts=True)
    if len(seen) < len(sizes):
        warn(
            f"{len(sizes) - len(seen):,} of {len(sizes):,} clusters have no sampled row, so the "
            f"estimate covers only the {sizes[seen].sum():,} rows of the others, out of "
            f"{sizes.sum():,}. Draw from every cluster to cover them all."
        )
    sizes = sizes[seen]
    order = np.argsort(cluster, kind="stable")
    table, cluster = numbers.reshape(len(cluster), -1)[order], cluster[order]
    starts = np.cumsum(counts) - counts
    means = np.add.reduceat(table, starts) / counts[:, None]
    residuals = table - means[cluster]
    shares = sizes / sizes.sum()
    factors = shares**2 * (1 - counts / sizes) / counts
    variance = factors @ _variances(np.add.reduceat(residuals**2, starts), counts, sizes)
    if chunk is not None:
        scaled = residuals * np.sqrt(factors / np.maximum(counts - 1, 1))[cluster, None]
        variance += _between_clusters(scaled, (sizes / counts)[cluster], cluster, chunk[order])
    row_shape = numbers.shape[1:]
    return Estimate(
        (shares @ means).reshape(row_shape)[()], np.sqrt(variance).reshape(row_shape)[()]
    )


def _between_clusters(
    scaled: NDArray[np.float64],
    weights: NDArray[np.float64],
    cluster: NDArray[np.intp],
    chunk: NDArray[np.int64],
) -> NDArray[np.float64]:
    """Sum the products of scaled residuals in one chunk and different clusters, if positive."""
    order = np.lexsort((cluster, chunk))
    new_chunk = np.diff(chunk[order], prepend=-1) != 0
    chunks = np.flatnonzero(new_chunk)
    cells = np.flatnonzero(new_chunk | (np.diff(cluster[order], prepend=-1) != 0))
    totals = np.add.reduceat(weights[order], chunks)
    effective = totals.sum() ** 2 / (totals**2).sum()
    if effective < _FEWEST_CHUNKS and len(cells) > len(chunks):
        warn(
            f"The clusters share chunks, and in effect {effective:.1f} chunks carry the sample, "
            f"so the standard error may be too small: it needs {_FEWEST_CHUNKS}. Draw more rows "
            "from each cluster, or draw without share_chunks."
        )
    of_chunks, of_cells = (np.add.reduceat(scaled[order], at) ** 2 for at in (chunks, cells))
    return np.asarray(np.maximum(of_chunks.sum(axis=0) - of_cells.sum(axis=0), 0))


def _variances(
    squares: NDArray[np.float64], counts: NDArray[Any], sizes: NDArray[np.int64]
) -> NDArray[np.float64]:
    freedom = counts - 1
    variances: NDArray[np.float64] = squares / np.maximum(freedom, 1)[:, None]
    lone = (counts == 1) & (sizes > 1)
    if lone.any():
        poolable = freedom.any()
        variances[lone] = squares.sum(axis=0) / freedom.sum() if poolable else np.nan
        outcome = "uses the other clusters' pooled variance for them" if poolable else "is NaN"
        warn(
            f"{lone.sum():,} of {len(lone):,} clusters have one sampled row, which shows no "
            f"spread, so the standard error {outcome}. Draw at least two rows from each."
        )
    return variances


def as_numbers(values: Any, n_rows: int) -> NDArray[np.float64]:
    """Return one value for each sampled row as floats, with NaN for a masked one."""
    shape = np.shape(values)
    if shape[:1] != (n_rows,):
        raise ArgumentError(
            f"values has shape {shape}, but the sample has {n_rows:,} rows. Pass the sampled "
            "rows' values in sample order, such as values[selection.indices]."
        )
    if not n_rows:
        raise ArgumentError("The sample is empty, so there is no mean to estimate.")
    if hasattr(values, "compute"):
        values = values.compute()
    array = np.asanyarray(values.toarray() if hasattr(values, "toarray") else values)
    try:
        if array.dtype.kind not in "biufO":
            raise TypeError(f"their dtype is {array.dtype}")
        return np.asarray(np.ma.filled(array.astype(np.float64), np.nan))
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"values must be real numbers: {error}.") from error

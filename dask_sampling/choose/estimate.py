"""The population's mean, and its standard error, from a stratified sample."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_sampling.errors import ArgumentError, ArgumentTypeError, warn


class Estimate(NamedTuple):
    """An estimated mean and its standard error: two floats, or two arrays shaped like a row."""

    mean: Any
    standard_error: Any


def stratified_mean(values: Any, cluster: NDArray[np.intp], sizes: NDArray[np.int64]) -> Estimate:
    """Estimate from one value for each sampled row, whose cluster's position is ``cluster``."""
    numbers = _as_numbers(values, len(cluster))
    seen, cluster, counts = np.unique(cluster, return_inverse=True, return_counts=True)
    if len(seen) < len(sizes):
        warn(
            f"{len(sizes) - len(seen):,} of {len(sizes):,} clusters have no sampled row, so the "
            f"estimate covers only the {sizes[seen].sum():,} rows of the others, out of "
            f"{sizes.sum():,}. Draw from every cluster to cover them all."
        )
    sizes = sizes[seen]
    table = numbers.reshape(len(cluster), -1)[np.argsort(cluster, kind="stable")]
    starts = np.cumsum(counts) - counts
    means = np.add.reduceat(table, starts) / counts[:, None]
    squares = np.add.reduceat((table - np.repeat(means, counts, axis=0)) ** 2, starts)
    shares = sizes / sizes.sum()
    variance = (shares**2 * (1 - counts / sizes) / counts) @ _variances(squares, counts, sizes)
    row_shape = numbers.shape[1:]
    return Estimate(
        (shares @ means).reshape(row_shape)[()], np.sqrt(variance).reshape(row_shape)[()]
    )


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


def _as_numbers(values: Any, n_rows: int) -> NDArray[np.float64]:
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

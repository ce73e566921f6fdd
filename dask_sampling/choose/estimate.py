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
    *,
    is_grouped: bool = False,
) -> Estimate:
    """Estimate from each distinct sampled row's value, its cluster, and its chunk if shared.

    Every cluster has a sampled row.
    """
    order, counts = np.argsort(cluster, kind="stable"), np.bincount(cluster)
    table, cluster = numbers.reshape(len(cluster), -1)[order], cluster[order]
    means = np.add.reduceat(table, np.cumsum(counts) - counts) / counts[:, None]
    shares, weights = sizes / sizes.sum(), (sizes / counts)[cluster]
    mean, residuals = shares @ means, table - means[cluster]
    if len(table) > 1:
        # A cluster's only row is measured against the weighted mean of all the other rows.
        lone = counts[cluster] == 1
        residuals[lone] = (table[lone] - mean) / (1 - shares[cluster[lone], None])
    factors = shares**2 * (1 - counts / sizes) / counts / np.maximum(counts - 1, 1)
    # Only the rows of clusters that were not taken whole add to the error.
    uncertain = np.flatnonzero(factors[cluster])
    scaled = (residuals * np.sqrt(factors)[cluster, None])[uncertain]
    variance, doubt = (scaled**2).sum(axis=0) + 0 * mean, None
    if len(uncertain) == len(table) == 1:
        doubt = "a single row shows no spread. Draw at least two"
    elif len(uncertain) and is_grouped:
        doubt = (
            "this part of a split is made of whole groups, whose rows are not independent. For an "
            "error bar, resample the groups"
        )
    elif len(uncertain) and chunk is not None:
        cells = _ChunkGroups.of(chunk[order][uncertain], cluster[uncertain])
        variance += cells.covariance(scaled)
        doubt = cells.doubt(weights[uncertain])
    if doubt:
        warn(f"The standard error is NaN, because {doubt}.")
        variance[:] = np.nan
    row_shape = numbers.shape[1:]
    return Estimate(mean.reshape(row_shape)[()], np.sqrt(variance).reshape(row_shape)[()])


def weighted_mean(numbers: NDArray[np.float64], weights: NDArray[np.float64]) -> Estimate:
    """Estimate from a draw with row weights."""
    warn(
        "The standard error is NaN, because the usual formula is too hopeful for rows that were "
        "drawn with p. For an error bar, draw without p."
    )
    mean = np.asarray(np.average(numbers, axis=0, weights=weights))
    return Estimate(mean[()], np.full_like(mean, np.nan)[()])


class _ChunkGroups(NamedTuple):
    """Rows in ``order`` of chunk and cluster, and where each chunk and each such pair starts."""

    order: NDArray[np.intp]
    chunks: NDArray[np.intp]
    cells: NDArray[np.intp]

    @classmethod
    def of(cls, chunk: NDArray[np.int64], cluster: NDArray[np.intp]) -> _ChunkGroups:
        order = np.lexsort((cluster, chunk))
        new_chunk = np.diff(chunk[order], prepend=-1) != 0
        new_cell = new_chunk | (np.diff(cluster[order], prepend=-1) != 0)
        return cls(order, np.flatnonzero(new_chunk), np.flatnonzero(new_cell))

    def covariance(self, scaled: NDArray[np.float64]) -> NDArray[np.float64]:
        """Sum the products of scaled residuals in one chunk and different clusters, if positive."""
        of_chunks, of_cells = (
            (np.add.reduceat(scaled[self.order], starts) ** 2).sum(axis=0)
            for starts in (self.chunks, self.cells)
        )
        return np.asarray(np.maximum(of_chunks - of_cells, 0))

    def doubt(self, weights: NDArray[np.float64]) -> str | None:
        """Return why the covariance estimate cannot be trusted, or None if it can."""
        totals = np.add.reduceat(weights[self.order], self.chunks)
        effective = totals.sum() ** 2 / (totals**2).sum()
        if effective >= _FEWEST_CHUNKS or len(self.cells) == len(self.chunks):
            return None
        return (
            f"the clusters share chunks, and in effect {effective:.1f} chunks carry the sample, "
            f"where {_FEWEST_CHUNKS} are needed. Draw more rows from each cluster, or draw without "
            "share_chunks"
        )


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

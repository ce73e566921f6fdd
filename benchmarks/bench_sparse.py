"""Rows of a sparse single-cell matrix, against anndata's own backed matrix."""

from __future__ import annotations

from pathlib import Path

import anndata
import h5py
import numpy as np
import scipy.sparse

from benchmarks.harness import OURS, Section, Settings, duration, race, ratio
from dask_sampling import open_array, take

WIDTH, PER_ROW = 2000, 100
PEER = "anndata.io.sparse_dataset"


def counts(length: int) -> scipy.sparse.csr_matrix:
    """Return a matrix with one small count in each stretch of 20 columns."""
    rng, stretch = np.random.default_rng(0), WIDTH // PER_ROW
    columns = rng.integers(0, stretch, (length, PER_ROW), "i4")
    columns += np.arange(0, WIDTH, stretch, dtype="i4")
    values = rng.geometric(0.2, columns.size).astype("f4")
    starts = np.arange(length + 1) * PER_ROW
    return scipy.sparse.csr_matrix((values, columns.ravel(), starts), (length, WIDTH))


def compare(settings: Settings, matrix: scipy.sparse.csr_matrix, codec: str | None) -> list[str]:
    def build(path: Path) -> None:
        anndata.AnnData(matrix).write_h5ad(path, compression=codec)

    def check(name: str, rows: np.ndarray, result: scipy.sparse.csr_matrix) -> None:
        assert result.dtype == matrix.dtype, name
        assert (result != matrix[rows]).nnz == 0, name

    path = settings.built(f"cells-{codec or 'plain'}.h5ad", build)
    rng, count = np.random.default_rng(1), settings.pick(1000, quick=50)
    darr = open_array(path, "X")
    # The default cache holds the chunk that the next row needs, and little from earlier rounds.
    with h5py.File(path) as file:
        backed = anndata.io.sparse_dataset(file["X"])
        seconds = race(
            {OURS: lambda rows: take(darr, rows).compute(), PEER: lambda rows: backed[rows]},
            fresh_input=lambda: np.sort(rng.choice(matrix.shape[0], count, replace=False)),
            check=check,
            rounds=settings.pick(9, quick=1),
        )
    times = [duration(seconds[name]) for name in (OURS, PEER)]
    return [codec or "uncompressed", *times, ratio(seconds[PEER] / seconds[OURS])]


def run(settings: Settings) -> list[Section]:
    matrix = counts(settings.pick(200_000, quick=2000))
    method = (
        f"{settings.pick(1000, quick=50):,} sorted random rows of a {matrix.shape[0]:,} × {WIDTH} "
        f"CSR matrix with {PER_ROW} values a row, in an `.h5ad` file as anndata writes it. Both "
        "readers are open already, anndata keeps `indptr` in memory, and the page cache is warm."
    )
    rows = [compare(settings, matrix, codec) for codec in (None, "gzip")]
    return [Section("Sparse matrices", method, ["file", OURS, f"`{PEER}`", "speed-up"], rows)]

"""A sample of cells from path to AnnData, against anndata's backed mode."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse

from benchmarks.arrays import warm
from benchmarks.harness import OURS, Section, Settings, duration, race, ratio
from dask_sampling import subset

FILES, PER_CELL = 10, 200
PEER = 'read_h5ad(backed="r")[rows].to_memory()'
MANY = "ten files"


def cells_of(settings: Settings, part: int) -> anndata.AnnData:
    """Return one tenth of the cells, as a pipeline leaves them after clustering."""
    count, width = settings.pick((100_000, 20_000), quick=(100, 400))
    rng, stretch = np.random.default_rng(part), width // PER_CELL
    columns = rng.integers(0, stretch, (count, PER_CELL), "i4")
    columns += np.arange(0, width, stretch, dtype="i4")
    values = rng.geometric(0.5, columns.size).astype("f4")
    starts = np.arange(count + 1, dtype="i4") * PER_CELL
    matrix = scipy.sparse.csr_matrix((values, columns.ravel(), starts), (count, width))
    barcodes = np.frombuffer(b"ACGT", "S1")[rng.integers(0, 4, (count, 20))].view("S20").ravel()
    kinds = [f"type {number}" for number in range(30)]
    obs = {
        "cell_type": pd.Categorical.from_codes(rng.geometric(0.2, count) % 30, kinds),
        "donor": pd.Categorical.from_codes(np.full(count, part), [f"d{n}" for n in range(FILES)]),
        "total_counts": values.reshape(count, -1).sum(axis=1),
        "pct_counts_mt": rng.random(count, "f4"),
    }
    names = [f"{barcode.decode()}-{part}" for barcode in barcodes]
    genes = pd.DataFrame(
        {"gene_ids": [f"ENSG{number:011}" for number in range(width)]},
        [f"GENE{number}" for number in range(width)],
    )
    embedding = rng.standard_normal((count, 2), "f4")
    return anndata.AnnData(matrix, pd.DataFrame(obs, names), genes, obsm={"X_umap": embedding})


def write_part(settings: Settings, part: int, codec: str | None, path: Path) -> None:
    cells_of(settings, part).write_h5ad(path, compression=codec)


def write_whole(settings: Settings, codec: str | None, path: Path) -> None:
    parts = [cells_of(settings, part) for part in range(FILES)]
    anndata.concat(parts, merge="same").write_h5ad(path, compression=codec)


def stored(settings: Settings, codec: str | None) -> tuple[Path, list[Path]]:
    """Return the file of all the cells, and the ten files of the same cells."""
    name = f"atlas-{codec or 'plain'}"
    parts = [
        settings.built(f"{name}-{part}.h5ad", partial(write_part, settings, part, codec))
        for part in range(FILES)
    ]
    return settings.built(f"{name}.h5ad", partial(write_whole, settings, codec)), parts


def with_anndata(path: Path, rows: np.ndarray) -> anndata.AnnData:
    backed = anndata.read_h5ad(path, backed="r")
    try:
        return backed[rows].to_memory()
    finally:
        backed.file.close()


def require_equal(name: str, found: anndata.AnnData, expected: anndata.AnnData) -> None:
    assert found.X.dtype == expected.X.dtype, name
    assert (found.X != expected.X).nnz == 0, name
    assert np.array_equal(found.obsm["X_umap"], expected.obsm["X_umap"]), name
    pd.testing.assert_frame_equal(found.obs, expected.obs, check_exact=True)
    pd.testing.assert_frame_equal(found.var, expected.var, check_exact=True)


def compare(settings: Settings, codec: str | None) -> list[str]:
    whole, parts = stored(settings, codec)
    for path in (whole, *parts):
        warm(path)
    with h5py.File(whole) as file:
        length = len(file["obs/_index"])
    rng, count, first = np.random.default_rng(1), settings.pick(2000, quick=50), {}

    def check(name: str, rows: np.ndarray, result: anndata.AnnData) -> None:
        require_equal(name, result, first.setdefault(rows.tobytes(), result))

    seconds = race(
        {
            OURS: partial(subset, whole),
            PEER: partial(with_anndata, whole),
            MANY: partial(subset, parts),
        },
        fresh_input=lambda: np.sort(rng.choice(length, count, replace=False)),
        check=check,
        rounds=settings.pick(5, quick=1),
    )
    ours, peer, many = (seconds[name] for name in (OURS, PEER, MANY))
    against_peer = [duration(ours), duration(peer), f"**{ratio(peer / ours)}**"]
    return [codec or "uncompressed", *against_peer, duration(many), ratio(many / ours)]


def run(settings: Settings) -> list[Section]:
    count, length, width = settings.pick((2000, 1_000_000, 20_000), quick=(50, 1000, 400))
    method = (
        f"`subset` of {count:,} sorted random cells of {length:,}, from the path to an AnnData. "
        f"The `.h5ad` has {width:,} genes, {PER_CELL} counts a cell, four `obs` columns, gene "
        f"identifiers and an embedding. The peer is `{PEER}`. The ten files hold the same cells. "
        "The page cache is warm."
    )
    header = ["file", OURS, "anndata", "speed-up", MANY, "ten files ÷ one"]
    return [Section("Cells", method, header, [compare(settings, each) for each in (None, "gzip")])]

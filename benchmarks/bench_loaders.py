"""Class-balanced batches of single cells, beside scDataset and annbatch.

A peer that is not installed is named as absent. annbatch needs Python 3.12, so the variable
DASK_SAMPLING_ANNBATCH_PYTHON may name another interpreter, which has ``annbatch[zarrs]`` and what
the benchmarks need. We are then measured beside it there.
"""

from __future__ import annotations

import functools
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import psutil
import scipy.sparse
import zarr

from benchmarks.arrays import warm
from benchmarks.bench_choosing import skewed_labels
from benchmarks.harness import OURS, Section, Settings, race, ratio
from dask_sampling import iter_batches, open_array

BATCH_SIZE, N_CLASSES, DISTINCT_ROWS = 256, 50, 2000
FILES = {"plain.h5ad": "`.h5ad`", "gzip.h5ad": "`.h5ad`, gzip", "shards.zarr": "Zarr"}
BALANCED, IN_BLOCKS, SHUFFLED = "balanced", "balanced, in blocks", "block shuffle"

Batches = Iterator[tuple[scipy.sparse.csr_matrix, np.ndarray]]
WIDTH, PER_ROW = 2000, 100


def counts(length: int) -> scipy.sparse.csr_matrix:
    """Return a matrix with one small count in each stretch of 20 columns."""
    rng, stretch = np.random.default_rng(0), WIDTH // PER_ROW
    columns = rng.integers(0, stretch, (length, PER_ROW), "i4")
    columns += np.arange(0, WIDTH, stretch, dtype="i4")
    values = rng.geometric(0.2, columns.size).astype("f4")
    starts = np.arange(length + 1) * PER_ROW
    return scipy.sparse.csr_matrix((values, columns.ravel(), starts), (length, WIDTH))


@dataclass(frozen=True)
class Job:
    path: str
    n_cells: int
    n_batches: int

    @property
    def labels(self) -> np.ndarray:
        return _labels(self.n_cells)


@dataclass(frozen=True)
class Entry:
    """A loader at one setting. Only the fastest of each ``kind`` is reported."""

    kind: str
    setting: str
    batches: Callable[[Job, int], Batches]


def run(settings: Settings) -> list[Section]:
    n_cells, n_batches = settings.pick((1_000_000, 1280), quick=(2000, 4))
    jobs = {
        title: Job(str(stored(settings, name, n_cells)), n_cells, n_batches)
        for name, title in FILES.items()
    }
    other = os.environ.get("DASK_SAMPLING_ANNBATCH_PYTHON")
    peers = [] if settings.quick else [each for each in PEERS if find_spec(each)]
    rows = [
        [title, *row]
        for title, job in jobs.items()
        for row in compare(job, peers, settings.quick) + _compare_in(other, job, settings.quick)
    ]
    absent = [name for name in PEERS if name not in peers and not (other and name == "annbatch")]
    method = (
        f"{n_batches:,} batches of {BATCH_SIZE} CSR rows from {n_cells:,} cells × {WIDTH} genes "
        f"with {PER_ROW} values a row, in {N_CLASSES} skewed classes, from opening the file. "
        "The Zarr store has the layout that annbatch writes; annbatch reads no `.h5ad`. Each peer "
        "is at the fastest of the settings tried, and memory is the growth at the peak, workers "
        "included. Only *balanced* draws each row by itself, as we do. *In blocks*, rows come with "
        "their neighbours in the file, and a *block shuffle* gives up the balance too."
    )
    if absent:
        method += f" Not measured, for want of the package: {', '.join(absent)}."
    header = ["file", "loader", "batches", "setting", "rows a second", "memory", "our speed-up"]
    return [Section("Loaders of single cells", method, header, rows)]


def _compare_in(python: str | None, job: Job, quick: bool) -> list[list[str]]:
    if quick or not python or find_spec("annbatch") or not annbatch_entries(job):
        return []
    command = [python, "-m", __name__, job.path, str(job.n_cells), str(job.n_batches)]
    rows: list[list[str]] = json.loads(
        subprocess.check_output(command, cwd=Path(__file__).parents[1])
    )
    return rows


def compare(job: Job, peers: list[str], quick: bool) -> list[list[str]]:
    """Race us and the peers that this interpreter has; return a line for each kind of batches."""
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    entries = {(OURS, "defaults"): Entry(BALANCED, f"defaults, {python}", ours)}
    for peer in peers:
        name = f"{peer} {version(peer)}"
        entries |= {(name, f"{each.kind}: {each.setting}"): each for each in PEERS[peer](job)}

    def is_fastest(key: Any, seconds: Mapping[Any, float]) -> bool:
        alike = [at for at in seconds if (at[0], entries[at].kind) == (key[0], entries[key].kind)]
        return key == min(alike, key=seconds.__getitem__)

    def check(key: Any, seed: int, batches: list[Any]) -> None:
        require_right(job, batches, is_balanced=entries[key].kind != SHUFFLED)

    warm(Path(job.path))
    seconds = race(
        {key: lambda seed, f=each.batches: list(f(job, seed)) for key, each in entries.items()},
        fresh_input=itertools.count().__next__,
        check=check,
        rounds=1,
        keeps=is_fastest,
    )
    return [
        [
            key[0],
            entry.kind,
            entry.setting,
            f"{job.n_batches * BATCH_SIZE / seconds[key]:,.0f}",
            "" if quick else f"{peak_growth(entry, job, peers) / 2**20:,.0f} MiB",
            "" if key[0] == OURS else ratio(seconds[key] / seconds[OURS, "defaults"]),
        ]
        for key, entry in entries.items()
        if is_fastest(key, seconds)
    ]


def require_right(job: Job, batches: list[Any], *, is_balanced: bool) -> None:
    assert [rows.shape for rows, _ in batches] == [(BATCH_SIZE, WIDTH)] * job.n_batches
    for rows, classes in batches:
        positions = rows.data[::PER_ROW].astype(np.int64)
        assert np.array_equal(job.labels[positions], classes)
        assert (rows != cells(positions)).nnz == 0
    if is_balanced:
        drawn = np.bincount(np.concatenate([classes for _, classes in batches]))
        assert drawn.max() < 2 * drawn.min()


def ours(job: Job, seed: int) -> Batches:
    darr = open_array(job.path, "X")
    return iter_batches(darr, job.labels, BATCH_SIZE, n_batches=job.n_batches, rng=seed)


def scdataset_entries(job: Job) -> list[Entry]:
    whole = job.n_batches
    settings = {
        BALANCED: [(1, whole // 2, 2), (1, whole, 0)],
        IN_BLOCKS: [(1024, 64, 0), (1024, 64, 2)],
        SHUFFLED: [(1024, 64, 0), (1024, 64, 2)],
    }
    return [
        Entry(
            kind,
            f"blocks of {block}, fetch factor {fetch}, {workers} workers",
            partial(with_scdataset, kind, block, fetch, workers),
        )
        for kind, tried in settings.items()
        for block, fetch, workers in tried
    ]


def with_scdataset(kind: str, block: int, fetch: int, workers: int, job: Job, seed: int) -> Batches:
    import scdataset
    from torch.utils.data import DataLoader

    if kind == SHUFFLED:
        # As many cells as the others read, since its workers share out a whole epoch.
        strategy = scdataset.BlockShuffling(block, np.arange(job.n_batches * BATCH_SIZE))
    else:
        total = job.n_batches * BATCH_SIZE
        strategy = scdataset.ClassBalancedSampling(job.labels, block, total_size=total)

    def fetched(labels: np.ndarray, rows: np.ndarray) -> Any:
        distinct, places = np.unique(rows, return_inverse=True)
        is_zarr = job.path.endswith(".zarr")
        with nullcontext(zarr.open_group(job.path)) if is_zarr else h5py.File(job.path) as file:
            return anndata.io.sparse_dataset(file["X"])[distinct], places, labels[rows]

    dataset = scdataset.scDataset(
        job.labels,
        strategy,
        BATCH_SIZE,
        fetch_factor=fetch,
        fetch_callback=fetched,
        batch_callback=lambda held, at: (held[0][held[1][at]], held[2][at]),
        seed=seed,
    )
    options = {"multiprocessing_context": "fork", "prefetch_factor": fetch + 1} if workers else {}
    return iter(DataLoader(dataset, None, num_workers=workers, collate_fn=tuple, **options))


def annbatch_entries(job: Job) -> list[Entry]:
    # Its class sampler needs runs of one class as long as a block, which mixed cells lack.
    settings = {BALANCED: [(1, 16_384)], SHUFFLED: [(64, 256), (512, 128)]}
    return [
        Entry(
            kind,
            f"blocks of {block}, {ahead:,} at once, zarrs",
            partial(with_annbatch, kind, block, ahead),
        )
        for kind, tried in settings.items()
        for block, ahead in tried
        if job.path.endswith(".zarr")
    ]


def with_annbatch(kind: str, block: int, ahead: int, job: Job, seed: int) -> Batches:
    import annbatch

    rng, sizes = np.random.default_rng(seed), (block, ahead, BATCH_SIZE)
    if kind == SHUFFLED:
        sampler = annbatch.samplers.RandomSampler(*sizes, rng=rng)
    else:
        classes, total = pd.Categorical(job.labels), job.n_batches * BATCH_SIZE
        sampler = annbatch.samplers.WeightedClassSampler(
            *sizes, classes=classes, num_samples=total, rng=rng
        )
    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        loader = annbatch.Loader(batch_sampler=sampler, return_index=True, preload_to_gpu=False)
        loader.add_dataset(anndata.io.sparse_dataset(zarr.open_group(job.path)["X"]))
        for batch in itertools.islice(loader, job.n_batches):
            yield batch["X"], job.labels[batch["index"]]


PEERS = {"scdataset": scdataset_entries, "annbatch": annbatch_entries}


def peak_growth(entry: Entry, job: Job, peers: list[str]) -> int:
    """Run a loader in a new process; return the bytes by which it and its workers grow."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        process = psutil.Process(pool.submit(_prepare, job, peers).result())
        before = most = process.memory_info().rss
        done = pool.submit(_drain, entry, job)
        while wait([done], 0.005).not_done:
            with suppress(psutil.NoSuchProcess):
                workers = sum(each.memory_full_info().uss for each in process.children())
                most = max(most, process.memory_info().rss + workers)
        done.result()
    return most - before


def _prepare(job: Job, peers: list[str]) -> int:
    for peer in peers:
        import_module(peer)
    _labels(job.n_cells)
    return os.getpid()


def _drain(entry: Entry, job: Job) -> None:
    for _ in entry.batches(job, 0):
        pass


@functools.cache
def _labels(n_cells: int) -> np.ndarray:
    return skewed_labels(n_cells, N_CLASSES)


_distinct = functools.cache(partial(counts, DISTINCT_ROWS))


def cells(positions: np.ndarray) -> scipy.sparse.csr_matrix:
    """Return these rows of the matrix. The first value of a row is its position."""
    rows = _distinct()[positions % DISTINCT_ROWS]
    rows.data[::PER_ROW] = positions
    return rows


def stored(settings: Settings, name: str, n_cells: int) -> Path:
    def build(path: Path) -> None:
        matrix = cells(np.arange(n_cells))
        if path.suffix == ".h5ad":
            compression = "gzip" if name.startswith("gzip") else None
            anndata.AnnData(matrix).write_h5ad(path, compression=compression)
            return
        layout = {
            "chunks": (64 * PER_ROW,),
            "shards": (64 * PER_ROW * -(-n_cells // 64),),
            "compressors": zarr.codecs.BloscCodec(cname="lz4", clevel=3, shuffle="shuffle"),
        }
        anndata.io.write_elem(zarr.open_group(path, mode="w"), "X", matrix, dataset_kwargs=layout)

    return settings.built(f"loader-{n_cells}-{name}", build)


if __name__ == "__main__":
    given = Job(sys.argv[1], *map(int, sys.argv[2:]))
    print(json.dumps(compare(given, ["annbatch"], quick=False)))

"""Samples of data with no labels, beside geosketch and a uniform draw; and row weights."""

from __future__ import annotations

import csv
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from geosketch import gs

from benchmarks.harness import Section, Settings, duration, peak_memory, ratio
from benchmarks.streaming import cluster_file, draw_weighted
from dask_sampling import balanced_indices, find_clusters, open_array, read_labels

KINDS, WIDTH, N = 100, 50, 1000


def mixture(length: int, shape: str = "round", seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return rows and their kinds, whose sizes fall off as 1 / rank²."""
    shares = 1 / np.arange(1, KINDS + 1) ** 2
    rng, of_kinds = np.random.default_rng([seed, 1]), np.random.default_rng(0)
    kinds = rng.choice(KINDS, length, p=shares / shares.sum())
    noise = rng.standard_normal((length, WIDTH), "f4")
    centres = of_kinds.normal(size=(KINDS, WIDTH)) * (1 if shape == "overlapping" else 3)
    if shape == "unequal":
        noise *= np.exp(of_kinds.uniform(-1.2, 1.2, (KINDS, 1)))[kinds].astype("f4")
    if shape != "round":
        axes = of_kinds.normal(size=(KINDS, WIDTH)).astype("f4") * (
            0.6 if shape == "overlapping" else 1
        )
        noise += axes[kinds] * rng.standard_normal((length, 1), "f4")
    return noise + centres.astype("f4")[kinds], kinds


def ours(rows: np.ndarray, count: int, seed: int, k: int = 300) -> np.ndarray:
    return balanced_indices(find_clusters(rows, k, rng=seed), count, rng=seed).indices


def sketch(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    return np.array(gs(rows, count, seed=seed, replace=False))


def uniform(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).choice(len(rows), count, replace=False)


def timed(work: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def run(settings: Settings) -> list[Section]:
    corpus = os.environ.get("DASK_SAMPLING_CORPUS")
    real = [_real_files(Path(corpus))] if corpus and not settings.quick else []
    return [_mixtures(settings), *real, _large(settings)]


def _mixtures(settings: Settings) -> Section:
    length, seeds = settings.pick(300_000, quick=2000), range(settings.pick(3, quick=1))
    titles = {
        "round": "round, and well apart",
        "unequal": "stretched, with spreads up to 11× apart",
        "overlapping": "stretched, and a third as far apart",
    }
    ours(mixture(2000)[0], 100, 0, 10)  # Pays for the imports.
    lines = []
    for shape, title in list(titles.items())[: settings.pick(3, quick=1)]:
        rows, kinds = mixture(length, shape)
        runs = [timed(partial(ours, rows, N, seed)) for seed in seeds]
        sketched, peer = timed(partial(sketch, rows, N, 0))
        found, seconds = (
            [len(set(kinds[each])) for each, _ in runs],
            np.median([s for _, s in runs]),
        )
        span = " to ".join(map(str, sorted({min(found), max(found)})))
        lines.append(
            [
                title,
                str(len(set(kinds[uniform(rows, N, 0)]))),
                f"{len(set(kinds[sketched]))} in {duration(peer)}",
                f"{span} in {duration(seconds)}",
                f"**{ratio(peer / seconds)}**",
            ]
        )
    method = (
        f"How many of {KINDS} kinds show up in {N} of {length:,} × {WIDTH} generated rows, whose "
        f"kinds have sizes of 1 / rank². Ours is `find_clusters` and a default draw, for "
        f"{len(seeds)} seeds. geosketch runs once, with its defaults."
    )
    header = ["kinds", "uniform", "geosketch", "dask-sampling", "speed-up"]
    return Section("Samples without labels", method, header, lines)


def _real_files(corpus: Path) -> Section:
    with open(corpus / "LABELLED.tsv", encoding="utf-8") as listing:
        entries = list(csv.DictReader(listing, delimiter="\t"))
    lines, seeds, count, seen = [], range(10), 60, set()
    for entry in entries:
        if entry["data_dataset"] == "-":  # A lone column, with nothing to cluster on.
            continue
        darr = open_array(corpus / entry["data_file"], entry["data_dataset"])
        facts = darr.shape, entry["classes"], entry["smallest_class"]
        if darr.ndim != 2 or len(darr) < 3 * count or facts in seen:
            continue
        seen.add(facts)
        rows = darr.compute()
        rows = rows.toarray() if hasattr(rows, "toarray") else rows
        labels = read_labels(corpus / entry["labels_file"], entry["labels_dataset"]).ravel()
        _, kinds, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        cells = []
        for method in (uniform, partial(ours, k=count // 3)):
            samples = [kinds[method(rows, count, seed)] for seed in seeds]
            found = np.mean([len(set(each)) for each in samples])
            cells.append(
                f"{found:.1f}, {np.mean([(s == sizes.argmin()).sum() for s in samples]):.1f}"
            )
        name = f"`{Path(entry['data_file']).name}`, `{entry['data_dataset']}`"
        lines.append([name, f"{len(rows):,} × {rows.shape[1]}", str(len(sizes)), *cells])
    method = (
        f"{count} rows of public files whose own labels are hidden, with `k={count // 3}`. Each "
        f"cell has the classes found and the rows of the rarest class, as means of {len(seeds)} "
        "seeds. The files are from scanpy, zellkonverter and ADBench, in `DASK_SAMPLING_CORPUS`."
    )
    header = ["file", "shape", "classes", "uniform", "dask-sampling"]
    return Section("Real files without their labels", method, header, lines)


def _large(settings: Settings) -> Section:
    part = settings.pick(1_000_000, quick=3000)

    def write_rows(parts: int, path: Path) -> None:
        with h5py.File(path, "w") as file:
            dataset = file.create_dataset("x", (parts * part, WIDTH), "f4")
            for at in range(parts):
                dataset[at * part : (at + 1) * part] = mixture(part, seed=at)[0]

    def write_weights(path: Path) -> None:
        weights = np.random.default_rng(0).lognormal(size=10 * part).astype("f4")
        with h5py.File(path, "w") as file:
            dataset = file.create_dataset("p", (100 * len(weights),), "f4")
            for at in range(0, len(dataset), len(weights)):
                dataset[at : at + len(weights)] = weights

    jobs = {
        f"`find_clusters` on {parts * part:,} × {WIDTH}": (
            cluster_file,
            settings.built(f"mixture-{parts}.h5", partial(write_rows, parts)),
        )
        for parts in settings.pick((1, 10), quick=(1,))
    }
    jobs[f"a draw with {1000 * part:,} weights"] = (
        draw_weighted,
        settings.built("weights.h5", write_weights),
    )
    lines, seconds = [], settings.folder / "seconds.txt"
    for title, (work, path) in jobs.items():
        peak = peak_memory(work, path, seconds)[1]
        lines.append([title, duration(float(seconds.read_text())), f"{peak / 1e6:.0f} MB"])
    method = "Each job reads float32 values from an HDF5 file, in a new process."
    return Section(
        "Clusters and weights bigger than memory", method, ["job", "time", "peak memory"], lines
    )

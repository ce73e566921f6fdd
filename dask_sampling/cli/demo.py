"""The ``demo`` command: a balanced sample of generated data, timed beside stock dask."""

from __future__ import annotations

import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import click
import dask.array as da
import h5py
import numpy as np

from dask_sampling.api.draw import balanced_indices
from dask_sampling.api.explain import explain
from dask_sampling.api.labels import read_labels
from dask_sampling.api.open import open_array
from dask_sampling.api.take import take
from dask_sampling.display import Advance, Summary, format_bytes, progress

_COLUMNS = 50
_SHARES = {"huge": 0.8, "large": 0.15, "medium": 0.045, "small": 0.0048, "rare": 0.0002}
_REPEATS = 5


def run_demo(rows: int) -> None:
    with tempfile.TemporaryDirectory(prefix="dask-sampling-demo-") as folder:
        path = Path(folder, "demo.h5")
        with progress("Generating") as advance:
            _generate(path, rows, advance)
        size = format_bytes(path.stat().st_size)
        click.echo(
            f"Generated {rows:,} rows of {_COLUMNS} float32 values in clusters of very different "
            f"sizes:\n{size} of contiguous HDF5, in a temporary folder."
        )
        selection = balanced_indices(read_labels(path, "labels"), 1000, rng=0)
        click.echo(f"\n{selection}")
        click.echo(f"\n{explain(take(open_array(path, 'features'), selection), analyze=True)}")
        click.echo(f"\n{_race(path, selection.indices).text()}")


def _generate(path: Path, rows: int, advance: Advance) -> None:
    rng = np.random.default_rng(0)
    names, step = np.array(list(_SHARES), "S"), 100_000
    with h5py.File(path, "w") as file:
        features = file.create_dataset("features", (rows, _COLUMNS), "float32")
        labels = file.create_dataset("labels", (rows,), names.dtype)
        for start in range(0, rows, step):
            count = min(step, rows - start)
            cluster = rng.choice(len(names), count, p=list(_SHARES.values()))
            noise = rng.random((count, _COLUMNS), np.float32)
            features[start : start + count] = noise + cluster[:, None].astype(np.float32)
            labels[start : start + count] = names[cluster]
            advance(count / rows)


def _race(path: Path, indices: np.ndarray) -> Summary:
    def ours() -> np.ndarray:
        return np.asarray(take(open_array(path, "features"), indices).compute())

    def stock() -> np.ndarray:
        with h5py.File(path, "r") as file:
            return np.asarray(da.from_array(file["features"])[indices].compute())

    if not np.array_equal(ours(), stock()):
        raise click.ClickException("The sample differs from stock dask's. Please report this bug.")
    fast, slow = _best_time(ours), _best_time(stock)
    times = [
        ["dask-sampling", f"{fast * 1000:.1f} ms", "1.0×"],
        ["stock dask", f"{slow * 1000:.1f} ms", f"{slow / fast:.1f}×"],
    ]
    title = f"Both read the same {len(indices):,} rows"
    note = f"Best of {_REPEATS}, opening included, from a file that was just written."
    return Summary(title, ["reader", "time", "ratio"], times, [note])


def _best_time(read: Callable[[], object]) -> float:
    return min(timeit.repeat(read, number=1, repeat=_REPEATS))

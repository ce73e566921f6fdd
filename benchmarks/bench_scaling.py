"""That cost follows the sample: not the file, the array's length, or the order of the rows."""

from __future__ import annotations

import tempfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import h5py
import numpy as np
import zarr

from benchmarks.arrays import expected_rows, length, stored, warm
from benchmarks.harness import Section, Settings, duration, peak_memory, race, ratio
from benchmarks.reading import fresh_rows, require_equal
from dask_sampling import open_array, take
from dask_sampling.display import format_bytes


def run(settings: Settings) -> list[Section]:
    header = ["what", "small", "large", "large ÷ small"]
    rows = [
        *_opening(settings),
        *_long_array(settings),
        *_many_chunks(settings),
        *_growth(settings),
    ]
    method = (
        "The long arrays are HDF5 with gzip in chunks of (1000, 100), where only the first "
        "10,000,000 rows, which hold the sample, are written. The index test uses chunks of one "
        "16-byte row, with gzip. Growth is measured on the Zarr zstd array, and memory as the rise "
        "of resident memory in a fresh process."
    )
    return [Section("Cost follows the sample", method, header, rows), _streaming(settings)]


def _compared(what: str, seconds: dict[str, float]) -> list[str]:
    small, large = seconds["small"], seconds["large"]
    return [what, duration(small), duration(large), ratio(large / small)]


def _opening(settings: Settings) -> list[list[str]]:
    def write(rows: int, others: int, path: Path) -> None:
        with h5py.File(path, "w") as file:
            file.create_dataset("x", (rows, 100), "f4", chunks=(1000, 100), compression="gzip")
            for number in range(others):
                file[f"other{number}"] = number

    shapes = {
        "small": (10_000, 0),
        "crowded": (10_000, settings.pick(30_000, quick=30)),
        "huge": (2_500_000_000, 0),
    }
    paths = {name: settings.built(f"open-{name}", partial(write, *shapes[name])) for name in shapes}
    seconds = race(
        {name: lambda _, path=path: open_array(path, "x") for name, path in paths.items()},
        fresh_input=lambda: None,
        check=lambda name, _, darr: np.testing.assert_equal(darr.shape, (shapes[name][0], 100)),
        rounds=settings.pick(51, quick=1),
    )
    return [
        _compared(
            "`open_array` beside 0 and 30,000 other objects",
            {**seconds, "large": seconds["crowded"]},
        ),
        _compared("`open_array` of 4 MB and of 1 TB", {**seconds, "large": seconds["huge"]}),
    ]


def _write_chunks(
    rows: int, written: int, chunk: tuple[int, int], options: dict[str, Any], path: Path
) -> None:
    """Write an array whose row ``i`` holds ``i``, in its first ``written`` rows."""
    with h5py.File(path, "w", **options) as file:
        dataset = file.create_dataset("x", (rows, chunk[1]), "i4", chunks=chunk, compression="gzip")
        for start in range(0, written, chunk[0]):
            values = np.arange(start, start + chunk[0], dtype="i4").repeat(chunk[1])
            dataset.id.write_direct_chunk((start, 0), zlib.compress(values, 1))


def _race_lengths(
    paths: dict[str, Path], rows_of: Callable[[], dict[str, np.ndarray]], rounds: int
) -> dict[str, float]:
    def check(name: str, rows: dict[str, np.ndarray], result: np.ndarray) -> None:
        require_equal(name, result, np.broadcast_to(rows[name].astype("i4")[:, None], result.shape))

    def sample(name: str, rows: dict[str, np.ndarray]) -> np.ndarray:
        return take(open_array(paths[name], "x"), rows[name]).compute()

    contestants = {name: partial(sample, name) for name in paths}
    return race(contestants, fresh_input=rows_of, check=check, rounds=rounds)


def _long_array(settings: Settings) -> list[list[str]]:
    written = settings.pick(10**7, quick=10**4)
    paths = {
        name: settings.built(f"long-{name}", partial(_write_chunks, rows, written, (1000, 100), {}))
        for name, rows in {"small": written, "large": 100 * written}.items()
    }
    seconds = _race_lengths(paths, lambda: dict.fromkeys(paths, fresh_rows(written, 1000)), 5)
    tasks = [
        len(take(open_array(paths[name], "x"), fresh_rows(rows, 1000)).dask)
        for name, rows in {"small": written, "large": 100 * written}.items()
    ]
    return [
        _compared("the same 1000 rows, of 10⁷ and of 10⁹", seconds),
        ["tasks for 1000 rows anywhere in them", *map(str, tasks), ratio(tasks[1] / tasks[0])],
    ]


def _many_chunks(settings: Settings) -> list[list[str]]:
    counts = {"small": settings.pick(10**4, quick=100), "large": settings.pick(10**6, quick=2000)}
    rows = []
    for libver in ("earliest", "latest"):
        paths = {
            name: settings.built(
                f"index-{libver}-{name}",
                partial(_write_chunks, count, count, (1, 4), {"libver": libver}),
            )
            for name, count in counts.items()
        }
        for path in paths.values():
            warm(path)
        seconds = _race_lengths(
            paths, lambda: {k: fresh_rows(n, 1000) for k, n in counts.items()}, 9
        )
        rows.append(_compared(f"1000 chunks among 10⁴ and 10⁶ written, `libver` {libver}", seconds))
    return rows


def _sample(path: Path, rows: np.ndarray) -> np.ndarray:
    return take(open_array(path), rows).compute()


def _growth(settings: Settings) -> list[list[str]]:
    path, fewer = stored(settings, "zarr-zstd"), settings.pick(100_000, quick=100)
    counts, rows = {"small": fewer, "large": 10 * fewer}, []
    warm(path)
    for order, arrange in (
        ("ascending", np.sort),
        ("shuffled", np.random.default_rng().permutation),
    ):

        def fresh(arrange: Any = arrange) -> dict[str, np.ndarray]:
            return {name: arrange(fresh_rows(length(settings), n)) for name, n in counts.items()}

        seconds = race(
            {name: lambda given, name=name: _sample(path, given[name]) for name in counts},
            fresh_input=fresh,
            check=lambda name, given, got: require_equal(
                name, got, expected_rows(settings, given[name])
            ),
            rounds=settings.pick(2, quick=1),
        )
        rows.append(_compared(f"time for 40 MB and 400 MB of rows, {order}", seconds))
        if not settings.quick:
            peaks = [peak_memory(_sample, path, given) for given in fresh().values()]
            small, large = (peak - before for before, peak in peaks)
            rows.append(
                [
                    "memory for the same",
                    format_bytes(small),
                    format_bytes(large),
                    ratio(large / small),
                ]
            )
    return rows


def _stream(path: Path, rows: np.ndarray, target: str) -> None:
    with dask.config.set({"array.chunk-size": "32MiB"}):
        da.to_zarr(take(open_array(path), rows), target)


def _streaming(settings: Settings) -> Section:
    path, table = stored(settings, "zarr-zstd"), []
    for share in settings.pick((10, 2), quick=(10,)):
        rows = fresh_rows(length(settings), length(settings) // share)
        with tempfile.TemporaryDirectory(dir=settings.folder) as folder:
            before, peak = peak_memory(_stream, path, rows, f"{folder}/sample.zarr")
            written = zarr.open_array(f"{folder}/sample.zarr", mode="r")[...]
        require_equal("to_zarr", written, expected_rows(settings, rows))
        table.append([format_bytes(written.nbytes), format_bytes(peak - before)])
    method = "An ascending sample of the Zarr zstd array goes to `to_zarr` in blocks of 32 MiB."
    return Section("Streaming a large sample", method, ["sample", "rise of peak memory"], table)

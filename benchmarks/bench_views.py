"""Rows of a view against rows of the untouched array, and what recognising a view costs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr

from benchmarks.arrays import MAIN, fifth, standard, stored, warm
from benchmarks.harness import Section, Settings, duration, race, ratio
from benchmarks.reading import fresh_rows, require_equal
from dask_sampling import explain, open_array, range_array, take

LAYOUTS = ("hdf5-contiguous", "zarr-blosc")
UNTOUCHED, SKIP = "untouched", 1000
MEAN, STD = np.linspace(-1, 1, 100, dtype="f4"), np.linspace(1, 2, 100, dtype="f4")

#: Steps that keep each row in its place, so that NumPy can apply them to the expected rows.
STEPS: dict[str, Callable[[Any], Any]] = {
    UNTOUCHED: lambda x: x,
    "`x[:, :10]`": lambda x: x[:, :10],
    "`x[:, ::2, None]`": lambda x: x[:, ::2, None],
    "`x[:, [7, 3, 50]]`": lambda x: x[:, [7, 3, 50]],
    "`x.T[5].squeeze()`": lambda x: x.T[5].squeeze(),
    '`x.astype("f8")`': lambda x: x.astype("f8"),
    "`(x - mean) / std`": lambda x: (x - MEAN) / STD,
    "`np.log1p(abs(x))`": lambda x: np.log1p(abs(x)),
    "`where(x > 0, x, 0).clip(0, 1)`": lambda x: np.where(x > 0, x, 0).clip(0, 1),
    "`x[:, :50] + x[:, 50:]`": lambda x: x[:, :50] + x[:, 50:],
    "`concatenate`, of columns": lambda x: np.concatenate([x[:, 60:], x[:, :5]], axis=1),
    "`stack`": lambda x: np.stack([x, -x], axis=1),
}
#: Steps that leave the values as they are.
MOVES: dict[str, Callable[[Any], Any]] = {
    "`rechunk`": lambda x: x.rechunk((len(x) // 23, 50)),
    "`concatenate`, of rows": lambda x: da.concatenate([x[: len(x) // 3], x[len(x) // 3 :]]),
}


def run(settings: Settings) -> list[Section]:
    columns = [{**_steps(settings, name), **_packed(settings, name)} for name in LAYOUTS]
    method = (
        "1000 ascending rows of a view of the standard array, counted from the open view, as a "
        "ratio to the untouched array's time. The packed variable is 1,000,000 rows of "
        "`int16` with `scale_factor` and `_FillValue`, against its stored integers. The median of "
        "21 rounds on the contiguous file, else of 9."
    )
    rows = [[step, *(column[step] for column in columns)] for step in columns[0]]
    header = ["view", *(MAIN[name].title for name in LAYOUTS)]
    return [Section("Views", method, header, rows), _recognising(settings)]


def _race(
    settings: Settings, name: str, views: dict[str, Any], expect: Callable[..., np.ndarray]
) -> dict[str, str]:
    def sample(view: Any, rows: np.ndarray) -> np.ndarray:
        return take(view, rows).compute()

    for title, view in views.items():
        if (plan := explain(take(view, [0]))).reason:
            raise AssertionError(f"{title} is not read directly: {plan.reason}")
    seconds = race(
        {title: partial(sample, view) for title, view in views.items()},
        fresh_input=partial(
            fresh_rows, min(map(len, views.values())), settings.pick(1000, quick=9)
        ),
        check=lambda title, rows, found: require_equal(title, found, expect(title, rows)),
        rounds=settings.pick(21 if name == "hdf5-contiguous" else 9, quick=1),
    )
    (baseline, first), *others = seconds.items()
    return {baseline: duration(first)} | {title: ratio(own / first) for title, own in others}


def _steps(settings: Settings, name: str) -> dict[str, str]:
    path, values = stored(settings, name), standard(settings)
    warm(path)
    darr = open_array(path, "x" if name.startswith("hdf5") else None)
    views = {title: step(darr) for title, step in (STEPS | MOVES).items()}
    views[f"`x[{SKIP}:]`"] = darr[SKIP:]

    def expect(title: str, rows: np.ndarray) -> np.ndarray:
        if title in STEPS:
            return STEPS[title](values[rows])
        return values[rows if title in MOVES else rows + SKIP]

    return _race(settings, name, views, expect)


def _write_packed(engine: str, values: np.ndarray, path: Path) -> None:
    encoding = {"dtype": "i2", "scale_factor": np.float32(1 / 64), "_FillValue": -32768}
    data = xr.Dataset({"x": (("row", "column"), values)})
    if engine == "zarr":
        blosc = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
        encoding |= {"chunks": (2000, 100), "compressors": [blosc]}
        data.to_zarr(path, encoding={"x": encoding}, consolidated=False)
    else:
        data.to_netcdf(path, engine=engine, encoding={"x": encoding})


def _packed(settings: Settings, name: str) -> dict[str, str]:
    engine, values = "zarr" if name == "zarr-blosc" else "h5netcdf", fifth(standard(settings))
    path = settings.built(f"packed-{engine}", partial(_write_packed, engine, values))
    warm(path)
    with warnings.catch_warnings(action="ignore"):  # of metadata that is not consolidated
        lazy, chunked = (xr.open_dataset(path, engine=engine, chunks=how) for how in (None, {}))
    views = {
        "packed, stored integers": open_array(path, "x"),
        "packed, xarray": lazy.x,
        "packed, xarray with `chunks={}`": chunked.x,
    }

    def expect(title: str, rows: np.ndarray) -> np.ndarray:
        if "xarray" in title:
            return values[rows].astype(lazy.x.dtype)
        return (values[rows] * 64).astype("i2")

    with lazy, chunked:
        return _race(settings, name, views, expect)


def _recognising(settings: Settings) -> Section:
    counts, table = settings.pick((10, 100, 1000), quick=(10,)), []
    for blocks in settings.pick((1000, 10_000, 100_000), quick=(100,)):
        view = (range_array(100 * blocks, row_shape=(8,), chunks=(100, 8))[5:, :4] + 1).astype("f8")
        seconds = race(
            {str(count): partial(_sample_of_first, view, count) for count in counts},
            fresh_input=partial(_one_row_a_block, blocks, max(counts)),
            check=lambda count, rows, found: require_equal(
                count, found.compute()[:, 0], rows[: int(count)] + 6.0
            ),
            rounds=settings.pick(9, quick=1),
        )
        table.append([f"{blocks:,}", *map(duration, seconds.values())])
    method = 'The time of `take`, without computing, on `(x[5:, :4] + 1).astype("f8")`.'
    header = ["blocks", *(f"{count} touched" for count in counts)]
    return Section("Recognising a view", method, header, table)


def _one_row_a_block(blocks: int, count: int) -> np.ndarray:
    return np.random.default_rng().choice(blocks, count, replace=False) * 100


def _sample_of_first(view: Any, count: int, rows: np.ndarray) -> Any:
    return take(view, rows[:count])

"""``subset`` of an xarray Dataset at the pixels of a draw, against xarray's pointwise ``isel``."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from benchmarks.arrays import warm
from benchmarks.harness import OURS, Section, Settings, duration, race, ratio, standard_values
from dask_sampling import Selection, Strata, subset

BANDS, TILE, CLASSES = 4, 256, 10
ENGINES = {"Zarr, zstd": "zarr", "netCDF-4, zlib": "h5netcdf"}
ISEL = "xarray `isel`"


def make_scene(side: int) -> xr.Dataset:
    values = standard_values(0, (BANDS + 2) * side, side).reshape(-1, side, side)
    variables = {
        "reflectance": (("band", "y", "x"), values[:BANDS]),
        "elevation": (("y", "x"), values[-2]),
        "quality": (("y", "x"), (values[-1] * 64).astype("i2")),
    }
    return xr.Dataset(variables, {"y": np.arange(side) * -30.0, "x": np.arange(side) * 30.0})


def _write(scene: xr.Dataset, engine: str, path: Path) -> None:
    tiles = {name: (*each.shape[:-2], TILE, TILE) for name, each in scene.items()}
    if engine == "zarr":
        encoding = {name: {"chunks": tile} for name, tile in tiles.items()}
        scene.to_zarr(path, encoding=encoding, consolidated=False)
    else:
        packing = {"zlib": True, "complevel": 1}
        encoding = {name: {"chunksizes": tile, **packing} for name, tile in tiles.items()}
        scene.to_netcdf(path, engine=engine, encoding=encoding)


def _isel(data: xr.Dataset, pixels: Selection) -> xr.Dataset:
    y, x = (xr.Variable("sample", at) for at in pixels.coords)
    return data.isel(y=y, x=x)


def _compare(
    settings: Settings, scene: xr.Dataset, draw: Any, engine: str, chunks: Any
) -> list[str]:
    path = settings.built(f"scene-{engine}", partial(_write, scene, engine))
    warm(path)
    # HDF5's own cache would carry decoded chunks from one round to the next.
    options = {"consolidated": False} if engine == "zarr" else {"driver_kwds": {"rdcc_nbytes": 0}}
    with xr.open_dataset(path, engine=engine, chunks=chunks, **options) as data:
        seconds = race(
            {
                OURS: lambda pixels: subset(data, pixels).compute(),
                ISEL: lambda pixels: _isel(data, pixels).compute(),
            },
            fresh_input=draw,
            check=lambda _, pixels, found: xr.testing.assert_identical(found, _isel(scene, pixels)),
            rounds=settings.pick(5, quick=1),
        )
    return [*map(duration, seconds.values()), ratio(seconds[ISEL] / seconds[OURS])]


def run(settings: Settings) -> list[Section]:
    side, count = settings.pick((4096, 10_000), quick=(2 * TILE, 100))
    scene, rng = make_scene(side), np.random.default_rng(0)
    cover = scene.quality.copy(data=rng.integers(CLASSES, size=(side, side), dtype="u1"))
    draw = partial(Strata(cover).draw, count, rng=rng)
    rows = [
        [title, f"`{chunks!r}`", *_compare(settings, scene, draw, engine, chunks)]
        for title, engine in ENGINES.items()
        for chunks in settings.pick(({}, "auto"), quick=({},))
    ]
    method = (
        f"{count:,} pixels of a {side} × {side} Dataset in tiles of {TILE} × {TILE}: {BANDS} "
        "float32 bands in one variable, a float32 and an int16. Both sides get the same open "
        "Dataset, and are timed until the result is in memory. So many pixels touch every tile. "
        "The median of 5 rounds, with a warm page cache."
    )
    header = ["file", "`chunks=`", "`subset`", ISEL, "speed-up"]
    return [Section("Pixels of a Dataset", method, header, rows)]

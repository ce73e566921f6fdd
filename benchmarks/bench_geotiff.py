"""Pixels and patches of a GeoTIFF, beside rasterio."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

from benchmarks.arrays import warm
from benchmarks.harness import OURS, Section, Settings, duration, race, ratio, standard_values
from benchmarks.reading import require_equal
from dask_sampling import open_array, take_points, window_view

BANDS, TILE, PATCH = 4, 256, 64
GRID = rasterio.Affine(30, 0, 500_000, 0, -30, 6_000_000)
#: The row and the column of each pixel, or of each patch's first pixel.
Places = np.ndarray
Reader = Callable[[Path, Places], np.ndarray]


def run(settings: Settings) -> list[Section]:
    side, pixels, patches = settings.pick((8192, 10_000, 1000), quick=(2 * TILE, 100, 10))
    values = np.stack(
        [
            (standard_values(band, band + side, side) * 64 + 2000).astype("u2")
            for band in range(BANDS)
        ]
    )
    warm(path := settings.built(f"scene-{side}.tif", partial(_write, values)))
    rng = np.random.default_rng(0)

    def line(title: str, count: int, ours: Reader, peers: dict[str, Reader]) -> list[str]:
        def check(name: str, places: Places, found: np.ndarray) -> None:
            size = PATCH if found.ndim > 2 else 1
            expected = np.stack([values[:, y : y + size, x : x + size] for y, x in places])
            require_equal(name, found.reshape(expected.shape), expected)

        seconds = race(
            {name: partial(read, path) for name, read in {OURS: ours, **peers}.items()},
            fresh_input=lambda: _by_tile(rng.integers(side - PATCH, size=(count, 2))),
            check=check,
            rounds=settings.pick(5, quick=1),
        )
        own, best = seconds.pop(OURS), min(seconds, key=seconds.__getitem__)
        peer = f"{duration(seconds[best])} ({best})"
        return [f"{count:,} {title}", duration(own), peer, f"**{ratio(seconds[best] / own)}**"]

    on_two = {"windows, two threads": partial(_on_two_threads, _windows)}
    rows = [
        line("pixels", pixels, _our_pixels, {"`sample`": _sampled}),
        line(
            "pixels",
            pixels,
            _our_pixels,
            {"`sample`, two threads": partial(_on_two_threads, _sampled)},
        ),
        line(f"patches of {PATCH} × {PATCH}", patches, _our_patches, on_two),
    ]
    method = (
        f"Random places of a {side} × {side} GeoTIFF with {BANDS} bands of uint16, in deflated "
        f"tiles of {TILE} × {TILE}. Both sides get them sorted by tile. Each of rasterio's threads "
        "opens the file for itself. The median of 5 rounds."
    )
    return [Section("GeoTIFF", method, ["work", OURS, "rasterio", "speed-up"], rows)]


def _write(values: np.ndarray, path: Path) -> None:
    options = {"tiled": True, "blockxsize": TILE, "blockysize": TILE, "compress": "deflate"}
    side = values.shape[1]
    with rasterio.open(
        path, "w", "GTiff", side, side, BANDS, "EPSG:32633", GRID, values.dtype, **options
    ) as file:
        file.write(values)


def _by_tile(places: Places) -> Places:
    return places[np.lexsort((places // TILE).T[::-1])]


def _our_pixels(path: Path, places: Places) -> np.ndarray:
    return take_points(open_array(path), *places.T).compute()


def _our_patches(path: Path, places: Places) -> np.ndarray:
    view = window_view(open_array(path), PATCH, axis=("y", "x"), before=0)
    return np.moveaxis(take_points(view, *places.T).compute(), -1, 1)


def _sampled(path: Path, places: Places) -> np.ndarray:
    points = zip(*GRID @ (places[:, 1] + 0.5, places[:, 0] + 0.5), strict=True)
    with rasterio.open(path) as file:
        return np.stack(list(file.sample(points)))


def _windows(path: Path, places: Places) -> np.ndarray:
    out = np.empty((len(places), BANDS, PATCH, PATCH), "u2")
    with rasterio.open(path) as file:
        for patch, (y, x) in zip(out, places.tolist(), strict=True):
            file.read(window=Window(x, y, PATCH, PATCH), out=patch)
    return out


def _on_two_threads(read: Reader, path: Path, places: Places) -> np.ndarray:
    with ThreadPoolExecutor(2) as pool:
        return np.concatenate(list(pool.map(partial(read, path), np.array_split(places, 2))))

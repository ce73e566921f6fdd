"""Pixels of a chunked ``(band, y, x)`` cube, against dask, zarr and TensorStore."""

from __future__ import annotations

import dask.array as da
import numpy as np
import tensorstore
import zarr

from benchmarks.arrays import BANDS, standard_cube, stored_cube
from benchmarks.harness import OURS, Section, Settings, duration, race, ratio
from dask_sampling import open_array, take_points

PEERS = ("dask `vindex`", "zarr `vindex`", "TensorStore")


def compare(settings: Settings, cube: np.ndarray, chunks: tuple[int, ...], count: int) -> list[str]:
    def check(name: str, pixels: np.ndarray, result: np.ndarray) -> None:
        assert result.dtype == cube.dtype, name
        assert np.array_equal(result, cube[:, *pixels].T), name

    path = stored_cube(settings, cube, chunks)
    ours, stock, array = open_array(path), da.from_zarr(path), zarr.open_array(path, mode="r")
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    store = tensorstore.open(spec, read=True).result()
    bands, rng = np.arange(BANDS), np.random.default_rng(0)
    seconds = race(
        {
            OURS: lambda at: take_points(ours, slice(None), *at).compute(),
            PEERS[0]: lambda at: stock.vindex[:, *at].compute(),
            PEERS[1]: lambda at: array.vindex[bands, *at[:, :, None]],
            PEERS[2]: lambda at: store.vindex[:, *at].read().result(),
        },
        fresh_input=lambda: rng.integers(0, cube.shape[1], (2, count)),
        check=check,
        rounds=settings.pick(3, quick=1),
    )
    peers = [
        f"{duration(seconds[peer])} ({ratio(seconds[peer] / seconds[OURS])})" for peer in PEERS
    ]
    return [" × ".join(map(str, chunks)), duration(seconds[OURS]), *peers]


def run(settings: Settings) -> list[Section]:
    cube, count = standard_cube(settings), settings.pick(10_000, quick=100)
    side = cube.shape[1]
    layouts = [(BANDS, 128, 128), (1, 512, 512)]
    rows = [
        compare(settings, cube, chunks, count) for chunks in layouts[: settings.pick(2, quick=1)]
    ]
    method = (
        f"All {BANDS} bands of {count:,} random pixels of a {side} × {side} float32 cube in Zarr "
        "with zstd, with the speed-up in brackets. So many pixels touch every chunk, so every "
        "reader has about the whole cube to decode. The page cache is warm."
    )
    return [Section("Pixels of a cube", method, ["chunks", OURS, *PEERS], rows)]

"""The arrays that the benchmarks read, built once outside the checkout."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import blosc2
import h5py
import hdf5plugin
import numcodecs
import numpy as np
import tensorstore
import zarr

from benchmarks.harness import Settings, standard_values

Writer = Callable[[Path, np.ndarray], None]
BANDS = 8
# A multiple of every chunk and shard length below.
_STEP = 1_280_000


def length(settings: Settings) -> int:
    return settings.pick(5_000_000, quick=20_000)


def standard(settings: Settings) -> np.ndarray:
    """Return the standard array, mapped from a ``.npy`` file. It is the oracle."""

    def build(path: Path) -> None:
        out = np.lib.format.open_memmap(path, "w+", "f4", (length(settings), 100))
        for start in range(0, len(out), 100_000):
            out[start : start + 100_000] = standard_values(start, min(start + 100_000, len(out)))
        out.flush()

    return np.asarray(np.load(settings.built("standard.npy", build), mmap_mode="r"))


def expected_rows(settings: Settings, rows: np.ndarray) -> np.ndarray:
    return standard(settings)[rows]


def hdf5(**options: Any) -> Writer:
    def write(path: Path, values: np.ndarray) -> None:
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=values, **options)

    return write


def zarr_array(**options: Any) -> Writer:
    def write(path: Path, values: np.ndarray) -> None:
        array = zarr.create_array(path, shape=values.shape, dtype=values.dtype, **options)
        if "shards" in options:
            # zarr spends a millisecond on each inner chunk.
            open_tensorstore(path, {}).write(values).result()
        else:
            for start in range(0, len(values), _STEP):
                array[start : start + _STEP] = values[start : start + _STEP]

    return write


def open_tensorstore(path: Path, extra: dict[str, Any]) -> Any:
    driver = "zarr3" if (path / "zarr.json").exists() else "zarr"
    spec = {"driver": driver, "kvstore": {"driver": "file", "path": str(path)}, **extra}
    return tensorstore.open(spec).result()


def blosc2_array(chunks: tuple[int, ...], blocks: tuple[int, ...]) -> Writer:
    return lambda path, values: blosc2.asarray(
        values, chunks=chunks, blocks=blocks, urlpath=str(path)
    )


def npy_fortran(path: Path, values: np.ndarray) -> None:
    with open(path, "wb") as file:
        np.save(file, np.asfortranarray(values))


def fifth(values: np.ndarray) -> np.ndarray:
    return values[: len(values) // 5]


def images(values: np.ndarray) -> np.ndarray:
    flat, size = values.reshape(-1), 224 * 224 * 3
    count = min(2000, len(flat) // size)
    return (flat[: count * size] * 32).astype("i1").view("u1").reshape(count, 224, 224, 3)


@dataclass(frozen=True)
class Layout:
    """How to store the standard array, or ``derive`` of it, and the axis to sample along."""

    title: str
    family: str
    write: Writer
    derive: Callable[[np.ndarray], np.ndarray] = lambda values: values
    axis: int = 0


GZIP = {"compression": "gzip", "shuffle": True}
LZ4 = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)
THOUSAND = (1000, 100)

MAIN = {
    "hdf5-contiguous": Layout("HDF5 contiguous", "hdf5", hdf5()),
    "hdf5-chunked": Layout("HDF5 uncompressed (2500)", "hdf5", hdf5(chunks=(2500, 100))),
    "hdf5-gzip": Layout("HDF5 gzip+shuffle (1000)", "hdf5", hdf5(chunks=THOUSAND, **GZIP)),
    "zarr-zstd": Layout("Zarr zstd (2000)", "zarr", zarr_array(chunks=(2000, 100))),
    "zarr-blosc": Layout(
        "Zarr 2 Blosc (16000)",
        "zarr",
        zarr_array(chunks=(16000, 100), zarr_format=2, compressors=LZ4),
    ),
    "zarr-shards": Layout(
        "Zarr zstd shards (64000/64)",
        "zarr",
        zarr_array(chunks=(64, 100), shards=(64000, 100)),
    ),
    "blosc2-large": Layout("Blosc2 (25600/800)", "blosc2", blosc2_array((25600, 100), (800, 100))),
    "blosc2-small": Layout("Blosc2 (16384/32)", "blosc2", blosc2_array((16384, 100), (32, 100))),
}


def flat(values: np.ndarray) -> np.ndarray:
    return fifth(values).reshape(-1)


def turned(values: np.ndarray) -> np.ndarray:
    return fifth(values).T


OTHERS = {
    "hdf5-auto": Layout("HDF5 gzip, h5py's own chunks", "hdf5", hdf5(compression="gzip"), fifth),
    "hdf5-auto-raw": Layout(
        "HDF5 uncompressed, h5py's own chunks", "hdf5", hdf5(chunks=True), fifth
    ),
    "images-hdf5": Layout("Images, HDF5 contiguous", "hdf5", hdf5(), images),
    "images-zarr": Layout(
        "Images, Zarr zstd, one a chunk", "zarr", zarr_array(chunks=(1, 224, 224, 3)), images
    ),
    "flat-hdf5": Layout("1-D, HDF5 contiguous", "hdf5", hdf5(), flat),
    "flat-hdf5-gzip": Layout(
        "1-D, HDF5 gzip, h5py's own chunks", "hdf5", hdf5(compression="gzip"), flat
    ),
    "flat-zarr": Layout("1-D, Zarr's own chunks", "zarr", zarr_array(), flat),
    "fortran-zarr": Layout(
        "Fortran order, Zarr 2 Blosc (2000)",
        "zarr",
        zarr_array(chunks=(2000, 100), zarr_format=2, compressors=LZ4, order="F"),
        fifth,
    ),
    "fortran-npy": Layout("Fortran order, .npy", "npy", npy_fortran, fifth),
    "last-hdf5": Layout("Last axis, HDF5 contiguous", "hdf5", hdf5(), turned, axis=1),
    "last-zarr": Layout(
        "Last axis, Zarr zstd (2000)", "zarr", zarr_array(chunks=(100, 2000)), turned, axis=1
    ),
    "hdf5-zstd": Layout(
        "HDF5 zstd (1000)", "hdf5", hdf5(chunks=THOUSAND, **hdf5plugin.Zstd()), fifth
    ),
    "hdf5-blosc": Layout(
        "HDF5 Blosc (4000)", "hdf5", hdf5(chunks=(4000, 100), **hdf5plugin.Blosc()), fifth
    ),
    "hdf5-blosc2": Layout(
        "HDF5 Blosc2 (4000)",
        "hdf5",
        hdf5(chunks=(4000, 100), **hdf5plugin.Blosc2("lz4")),
        fifth,
    ),
    "zarr-gzip": Layout(
        "Zarr gzip (1000)",
        "zarr",
        zarr_array(chunks=THOUSAND, compressors=zarr.codecs.GzipCodec(level=1)),
        fifth,
    ),
}
LAYOUTS = MAIN | OTHERS


def stored(settings: Settings, name: str) -> Path:
    """Return the path of a layout's file. In HDF5 the dataset is ``"x"``."""
    layout = LAYOUTS[name]
    return settings.built(name, lambda path: layout.write(path, layout.derive(standard(settings))))


def standard_cube(settings: Settings) -> np.ndarray:
    """Return standard values as ``(band, y, x)``."""
    side = settings.pick(4096, quick=256)
    return standard_values(0, BANDS * side, side).reshape(BANDS, side, side)


def stored_cube(settings: Settings, cube: np.ndarray, chunks: tuple[int, ...]) -> Path:
    name = f"cube-{'x'.join(map(str, chunks))}.zarr"
    return settings.built(name, lambda path: zarr.create_array(path, data=cube, chunks=chunks))


def files_of(path: Path) -> list[Path]:
    return [each for each in path.rglob("*") if each.is_file()] if path.is_dir() else [path]


def warm(path: Path) -> None:
    """Bring a file or a store into the page cache."""
    room = bytearray(1 << 24)
    for each in files_of(path):
        with open(each, "rb", buffering=0) as file:
            while file.readinto(room):
                pass

"""Converting HDF5 and Zarr: the time, the size, the memory, and how the result samples."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import h5py
import numpy as np
import zarr

from benchmarks.arrays import files_of, open_tensorstore, warm
from benchmarks.harness import (
    OURS,
    Section,
    Settings,
    duration,
    peak_memory,
    race,
    ratio,
    standard_values,
)
from dask_sampling import hdf5_to_zarr, open_array, take, to_zarr
from dask_sampling.display import format_bytes

_PERIOD = 1_000_000
_STEP = 100_000
_DASK = "`da.from_array(dset).to_zarr(...)`"
_UNVERIFIED, _VERIFIED = f"{OURS}, `verify=False`", f"{OURS}, `verify=True`"


def run(settings: Settings) -> list[Section]:
    rows = settings.pick(_PERIOD, quick=10_000)
    source = _source(settings, rows)
    warm(source)
    with h5py.File(source) as file:
        values = file["x"][:]
    with tempfile.TemporaryDirectory(dir=settings.folder) as name:
        scratch = Path(name)
        sections = [
            _converting(settings, source, values, scratch),
            _sampling(settings, source, values, scratch),
            _rechunking(settings, values, scratch),
        ]
        # Starting the processes that it needs would take most of a quick run.
        return sections if settings.quick else [*sections, _memory(settings, rows, scratch)]


def _source(settings: Settings, rows: int) -> Path:
    """Return a file of the standard values. After a million rows they repeat."""

    def build(path: Path) -> None:
        with h5py.File(path, "w") as file:
            array = file.create_dataset(
                "x", (rows, 100), "f4", chunks=(1000, 100), compression="gzip", shuffle=True
            )
            for start in range(0, min(rows, _PERIOD), _STEP):
                array[start : start + _STEP] = standard_values(start, min(start + _STEP, rows))
            for start in range(_PERIOD, rows, 1000):
                _, stored = array.id.read_direct_chunk((start % _PERIOD, 0))
                array.id.write_direct_chunk((start, 0), stored)

    return settings.built(f"convert-{rows}.h5", build)


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in files_of(path))


def _converting(settings: Settings, source: Path, values: np.ndarray, scratch: Path) -> Section:
    def with_dask(target: Path) -> None:
        with h5py.File(source) as file:
            da.from_array(file["x"]).to_zarr(str(target))

    def with_dask_tuned(target: Path) -> None:
        blosc = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
        array = zarr.create_array(
            target, shape=values.shape, dtype="f4", chunks=(20_000, 100), compressors=blosc
        )
        with h5py.File(source) as file:
            da.store(da.from_array(file["x"], chunks=array.chunks), array, lock=False)

    contestants: dict[str, Callable[[Path], object]] = {
        _DASK: with_dask,
        "`da.store`, our codec, chunks of 20,000 rows": with_dask_tuned,
        _UNVERIFIED: lambda target: hdf5_to_zarr(source, target, dataset="x", verify=False),
        _VERIFIED: lambda target: hdf5_to_zarr(source, target, dataset="x"),
    }
    sizes = {}

    def check(name: str, target: Path, result: object) -> None:
        assert np.array_equal(open_tensorstore(target, {}).read().result(), values), name
        sizes[name] = _size(target)
        shutil.rmtree(target)

    seconds = race(
        contestants,
        fresh_input=lambda: scratch / "out.zarr",
        check=check,
        rounds=settings.pick(2, quick=1),
    )
    return Section(
        "Converting HDF5 to Zarr",
        f"{len(values):,} × 100 float32, gzip + shuffle in chunks of (1000, 100), "
        f"{format_bytes(_size(source))} on disk. Threads, warm page cache, medians. TensorStore "
        "reads every result back, outside the timing.",
        ["converter", "time", "speed against the first", "size against the original"],
        [
            [name, duration(time), ratio(seconds[_DASK] / time), ratio(sizes[name] / _size(source))]
            for name, time in seconds.items()
        ],
    )


def _sampling(settings: Settings, source: Path, values: np.ndarray, scratch: Path) -> Section:
    def with_h5py(rows: np.ndarray) -> np.ndarray:
        with h5py.File(source) as file:
            return file["x"][rows]

    def with_h5py_loop(rows: np.ndarray) -> np.ndarray:
        with h5py.File(source) as file:
            array = file["x"]
            return np.stack([array[row] for row in rows.tolist()])

    def ours(path: Path) -> Callable[[np.ndarray], np.ndarray]:
        return lambda rows: take(open_array(path, "x"), rows).compute()

    def check(name: str, rows: np.ndarray, result: np.ndarray) -> None:
        assert result.dtype == values.dtype, name
        assert np.array_equal(result, values[rows]), name

    peers = {"h5py `dset[rows]`, original": with_h5py, "h5py row by row, original": with_h5py_loop}
    contestants = peers | {f"{OURS}, original": ours(source)}
    for zarr_format in (3, 2):
        target = scratch / f"format-{zarr_format}.zarr"
        hdf5_to_zarr(source, target, zarr_format=zarr_format, verify=False)
        contestants[f"{OURS}, converted to format {zarr_format}"] = ours(target)
    rng = np.random.default_rng(0)
    seconds = race(
        contestants,
        fresh_input=lambda: np.sort(rng.choice(len(values), 1000, replace=False)),
        check=check,
        rounds=settings.pick(5, quick=1),
    )
    best = min(seconds[name] for name in peers)
    return Section(
        "Sampling before and after converting",
        "1000 random rows of the same array, opening included. Warm page cache, medians.",
        ["reader", "time", "speed against h5py at its best"],
        [[name, duration(time), ratio(best / time)] for name, time in seconds.items()],
    )


def _in_columns(settings: Settings, rows: int) -> Path:
    """Return a store of the standard values, in which each chunk is one whole column."""

    def build(path: Path) -> None:
        with h5py.File(_source(settings, min(rows, _PERIOD))) as file:
            values = file["x"][:]
        array = zarr.create_array(path, shape=(rows, 100), dtype="f4", chunks=(rows, 1))
        for column in range(100):
            array[:, column] = np.resize(values[:, column], rows)

    return settings.built(f"columns-{rows}.zarr", build)


def _rechunking(settings: Settings, values: np.ndarray, scratch: Path) -> Section:
    source, target = _in_columns(settings, len(values)), scratch / "out.zarr"
    to_zarr(source, target, verify=False)
    ours = zarr.open_array(target)
    sharded = {"chunks": ours.chunks, "shards": ours.shards, "compressors": ours.compressors}
    plain = {"chunks": (20_000, 100), "compressors": ours.compressors[:1]}
    shutil.rmtree(target)

    def with_dask(layout: dict, target: Path) -> None:
        array = zarr.create_array(target, shape=values.shape, dtype="f4", **layout)
        # Few large blocks spare dask most of its splitting and joining.
        columns, rows = da.from_zarr(source, chunks=(-1, 25)), (array.shards or (80_000,))[0]
        with dask.config.set({"array.chunk-size": rows * values[0].nbytes}):
            columns.rechunk((rows, 100)).to_zarr(array)

    def check(name: str, target: Path, result: object) -> None:
        assert np.array_equal(open_tensorstore(target, {}).read().result(), values), name
        shutil.rmtree(target)

    contestants: dict[str, Callable[[Path], object]] = {
        "`rechunk().to_zarr()`, to our layout": partial(with_dask, sharded),
        "`rechunk().to_zarr()`, to chunks of 20,000 rows, which sample slowly": partial(
            with_dask, plain
        ),
        _UNVERIFIED: partial(to_zarr, source, verify=False),
        _VERIFIED: partial(to_zarr, source),
    }
    warm(source)
    seconds = race(
        contestants, fresh_input=lambda: target, check=check, rounds=settings.pick(2, quick=1)
    )
    first = next(iter(seconds.values()))
    return Section(
        "Converting Zarr in column chunks",
        "The same values in a store with zstd, each of whose chunks is one whole column.",
        ["converter", "time", "speed against the first"],
        [[name, duration(time), ratio(first / time)] for name, time in seconds.items()],
    )


def _convert(source: Path, target: Path) -> None:
    assert to_zarr(source, target).verified
    shutil.rmtree(target)


def _memory(settings: Settings, rows: int, scratch: Path) -> Section:
    table = []
    for title, source in {"HDF5": _source, "Zarr in column chunks": _in_columns}.items():
        peaks = [
            peak_memory(_convert, source(settings, count), scratch / "out.zarr")[1]
            for count in (rows, 10 * rows)
        ]
        table.append([title, *map(format_bytes, peaks)])
    return Section(
        "Memory while converting",
        "The peak resident memory of a new process that converts and verifies, on threads.",
        ["source", *(f"an array of {format_bytes(400 * count)}" for count in (rows, 10 * rows))],
        table,
    )

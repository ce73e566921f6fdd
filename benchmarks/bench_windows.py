"""Windows of rows against h5py, and patches of a cube against TensorStore."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import tensorstore

from benchmarks.arrays import (
    BANDS,
    MAIN,
    open_tensorstore,
    standard,
    standard_cube,
    stored,
    stored_cube,
    warm,
)
from benchmarks.harness import OURS, Section, Settings, duration, race, ratio
from benchmarks.reading import fresh_rows, require_equal
from dask_sampling import open_array, take, take_points, window_view

ROWS, SIDE = 82, 32


def run(settings: Settings) -> list[Section]:
    count = settings.pick(1000, quick=20)
    rows = [_windows(settings, name, count) for name in ("hdf5-contiguous", "hdf5-gzip")]
    method = (
        f"1000 windows of {ROWS} rows of the standard array, and 1000 patches of {SIDE} × {SIDE} × "
        f"{BANDS} from the cube, at ascending random places, from opening the file to one array in "
        "hand. h5py reads straight into that array, and TensorStore has all its reads issued "
        "together. The median of 21 rounds on the contiguous file, else of 11."
    )
    header = ["work", OURS, "fastest peer", "speed-up"]
    return [Section("Windows and patches", method, header, [*rows, _patches(settings, count)])]


def _line(title: str, seconds: dict[str, float]) -> list[str]:
    ours = seconds.pop(OURS)
    peer = min(seconds, key=seconds.__getitem__)
    best = f"{duration(seconds[peer])} ({peer})"
    return [title, duration(ours), best, f"**{ratio(seconds[peer] / ours)}**"]


def _windows(settings: Settings, name: str, count: int) -> list[str]:
    path, values = stored(settings, name), standard(settings)
    warm(path)
    seconds = race(
        {
            OURS: lambda at: take(window_view(open_array(path, "x"), ROWS, before=0), at).compute(),
            "h5py slices": partial(_with_h5py, path, _sliced),
            "h5py `read_direct`": partial(_with_h5py, path, _read_direct),
            "h5py's low-level reads": partial(_with_h5py, path, _low_level),
        },
        fresh_input=lambda: fresh_rows(len(values) - ROWS, count),
        check=lambda who, at, found: require_equal(who, found, values[at[:, None] + range(ROWS)]),
        rounds=settings.pick(21 if name == "hdf5-contiguous" else 11, quick=1),
    )
    return _line(f"windows, {MAIN[name].title}", seconds)


def _with_h5py(path: Path, fill: Callable[..., None], starts: np.ndarray) -> np.ndarray:
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)
    access.set_cache(0, 10007, 1 << 20, 0.75)  # the two chunks that a window may touch
    with h5py.File(h5py.h5f.open(bytes(path), h5py.h5f.ACC_RDONLY, access)) as file:
        dataset = file["x"]
        out = np.empty((len(starts), ROWS, dataset.shape[1]), dataset.dtype)
        fill(dataset, starts.tolist(), out)
    return out


def _sliced(dataset: h5py.Dataset, starts: list[int], out: np.ndarray) -> None:
    for place, start in enumerate(starts):
        out[place] = dataset[start : start + ROWS]


def _read_direct(dataset: h5py.Dataset, starts: list[int], out: np.ndarray) -> None:
    for place, start in enumerate(starts):
        dataset.read_direct(out[place], np.s_[start : start + ROWS])


def _low_level(dataset: h5py.Dataset, starts: list[int], out: np.ndarray) -> None:
    in_file, in_memory = dataset.id.get_space(), h5py.h5s.create_simple(out.shape[1:])
    kind = h5py.h5t.py_create(out.dtype)
    for place, start in enumerate(starts):
        in_file.select_hyperslab((start, 0), out.shape[1:])
        dataset.id.read(in_memory, in_file, out[place], kind)


def _patches(settings: Settings, count: int) -> list[str]:
    cube = standard_cube(settings)
    path, room = stored_cube(settings, cube, (BANDS, 128, 128)), cube.shape[1] - SIDE

    def ours(corners: np.ndarray) -> np.ndarray:
        patches = window_view(open_array(path), SIDE, axis=(1, 2), before=0)
        return take_points(patches, *corners.T).compute()

    def check(name: str, corners: np.ndarray, found: np.ndarray) -> None:
        require_equal(name, found, np.stack([cube[_patch(*at)] for at in corners.tolist()]))

    # Each open makes a new context, so no cache outlives a run.
    mapped = {"file_io_mode": {"mode": "memmap"}}
    cached = {"cache_pool": {"total_bytes_limit": 2 * cube.nbytes}}
    contexts = {"": {}, ", mmap": mapped, ", cache": cached, ", mmap and cache": mapped | cached}
    warm(path)
    seconds = race(
        {
            OURS: ours,
            **{
                f"TensorStore{name}{', one batch' * batched}": partial(
                    _with_tensorstore, path, context, batched
                )
                for name, context in contexts.items()
                for batched in (False, True)
            },
        },
        fresh_input=lambda: np.column_stack(np.divmod(fresh_rows(room * room, count), room)),
        check=check,
        rounds=settings.pick(11, quick=1),
    )
    return _line(f"patches, Zarr zstd ({BANDS}, 128, 128)", seconds)


def _patch(y: int, x: int) -> tuple[slice, ...]:
    return np.s_[:, y : y + SIDE, x : x + SIDE]


def _with_tensorstore(path: Path, context: dict, batched: bool, corners: np.ndarray) -> np.ndarray:
    store = open_tensorstore(path, {"context": context, "recheck_cached_data": False})
    batch = tensorstore.Batch() if batched else None
    reads = [store[_patch(*at)].read(batch=batch) for at in corners.tolist()]
    if batch is not None:
        batch.submit()
    out = np.empty((len(corners), BANDS, SIDE, SIDE), store.dtype.numpy_dtype)
    for place, read in enumerate(reads):
        out[place] = read.result()
    return out

"""Rows of an HDF5 virtual dataset over many files, against a loop over h5py."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from benchmarks.arrays import GZIP, THOUSAND, fifth, hdf5, standard, warm
from benchmarks.harness import OURS, Section, Settings, duration, race, ratio
from benchmarks.reading import fresh_rows, require_equal
from dask_sampling import take

STORAGE = {"contiguous": {}, "gzip": {"chunks": THOUSAND, **GZIP}}
FIRST = "first"
METHOD = (
    "1000 ascending random rows of a virtual dataset that joins a fifth of the standard array from "
    "many files, from opening the file to one array in hand. A sample opens the source files "
    "that it touches, unless an earlier one has, and checks that none has changed. The median of "
    "5 rounds."
)


def run(settings: Settings) -> list[Section]:
    counts = settings.pick((10, 100, 1000), quick=(4,))
    rows = [_line(settings, storage, files) for storage in STORAGE for files in counts]
    header = [
        "sources",
        "first sample",
        "later samples",
        "fastest peer",
        "speed-up, first",
        "later",
    ]
    return [Section("Virtual datasets", METHOD, header, rows)]


def _line(settings: Settings, storage: str, files: int) -> list[str]:
    values = fifth(standard(settings))
    folder = settings.built(f"virtual-{storage}-{files}", partial(_write, values, storage, files))
    path, other = folder / "virtual.h5", folder / "touched.h5"
    warm(folder)
    seconds = race(
        {
            OURS: lambda rows: take(path, rows).compute(),
            FIRST: lambda rows: take(other, rows).compute(),
            "h5py rows": partial(_with_h5py, path, _indexed),
            "h5py's low-level reads": partial(_with_h5py, path, _low_level),
        },
        fresh_input=lambda: fresh_rows(len(values), settings.pick(1000, quick=20)),
        check=lambda who, rows, found: require_equal(who, found, values[rows]),
        rounds=settings.pick(5, quick=1),
        # A new change time makes it a file that has not been seen before.
        before_each=lambda: os.utime(other, (0, 0)),
    )
    ours = seconds.pop(FIRST), seconds.pop(OURS)
    peer = min(seconds, key=seconds.__getitem__)
    return [
        f"{files} files, {storage}",
        *map(duration, ours),
        duration(seconds[peer]),
        *(f"**{ratio(seconds[peer] / each)}**" for each in ours),
    ]


def _write(values: np.ndarray, storage: str, files: int, folder: Path) -> None:
    folder.mkdir()
    layout, length = h5py.VirtualLayout(values.shape, values.dtype), len(values) // files
    for start in range(0, len(values), length):
        name, part = f"part{start}.h5", values[start : start + length]
        hdf5(**STORAGE[storage])(folder / name, part)
        layout[start : start + length] = h5py.VirtualSource(name, "x", part.shape)
    for name in ("virtual.h5", "touched.h5"):
        with h5py.File(folder / name, "w") as file:
            file.create_virtual_dataset("x", layout)


def _with_h5py(path: Path, fill: Callable[..., None], rows: np.ndarray) -> np.ndarray:
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)
    access.set_cache(0, 101, 1 << 19, 0.75)  # one chunk, and few slots, for each source
    with h5py.File(h5py.h5f.open(bytes(path), h5py.h5f.ACC_RDONLY, access)) as file:
        dataset = file["x"]
        out = np.empty((len(rows), dataset.shape[1]), dataset.dtype)
        fill(dataset, rows.tolist(), out)
    return out


def _indexed(dataset: h5py.Dataset, rows: list[int], out: np.ndarray) -> None:
    for place, row in enumerate(rows):
        out[place] = dataset[row]


def _low_level(dataset: h5py.Dataset, rows: list[int], out: np.ndarray) -> None:
    size = 1, out.shape[1]
    in_file, in_memory = dataset.id.get_space(), h5py.h5s.create_simple(size)
    kind = h5py.h5t.py_create(out.dtype)
    for place, row in enumerate(rows):
        in_file.select_hyperslab((row, 0), size)
        dataset.id.read(in_memory, in_file, out[place], kind)

"""Layouts that people get by default, other codecs, and a cold page cache."""

from __future__ import annotations

import os
from pathlib import Path

from benchmarks.arrays import LAYOUTS, OTHERS, files_of, stored
from benchmarks.harness import Section, Settings
from benchmarks.peers import STOCK_DASK
from benchmarks.reading import COLUMNS, time_layout

_FAST = ("flat-hdf5", "fortran-npy", "last-hdf5", "images-hdf5", "hdf5-auto-raw")


def run(settings: Settings) -> list[Section]:
    sections = [_defaults(settings)]
    if hasattr(os, "posix_fadvise"):
        sections.append(_cold(settings))
    return sections


def _defaults(settings: Settings) -> Section:
    count = settings.pick(1000, quick=5)
    rows = [
        [
            layout.title,
            *time_layout(settings, name, count, rounds=9 if name in _FAST else 3).cells(),
        ]
        for name, layout in OTHERS.items()
    ]
    method = (
        "1000 rows of 1,000,000 × 100 standard values, also flattened (1-D) and transposed (last "
        "axis), or 1000 of 2000 images of 224 × 224 × 3 bytes. The median of 3 rounds, or of 9 "
        "where nothing is compressed."
    )
    return Section("Other layouts", method, COLUMNS, rows)


def _cold(settings: Settings) -> Section:
    rows = []
    for name in ("hdf5-contiguous", "zarr-shards", "blosc2-small"):
        path = stored(settings, name)
        times = time_layout(
            settings,
            name,
            settings.pick(1000, quick=20),
            rounds=5,
            runs=lambda peer: peer != STOCK_DASK,
            before_each=lambda path=path: _evict(path),
        )
        rows.append([LAYOUTS[name].title, *times.cells()])
    method = (
        "1000 rows of the standard array. The benchmark's own file is evicted from the page cache "
        "before every run; a virtual machine's host may still cache it. The median of 5 rounds."
    )
    return Section("A cold page cache", method, COLUMNS, rows)


def _evict(path: Path) -> None:
    for each in files_of(path):
        with open(each, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

"""The other ways to read scattered rows, each from opening the file to rows in hand."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import blosc2
import dask.array as da
import h5py
import numpy as np
import tables
import zarr

from benchmarks.arrays import Layout, open_tensorstore
from dask_sampling import open_array, take

Contestant = Callable[[np.ndarray], np.ndarray]
STOCK_DASK = "stock dask"
# Holds a whole row of chunks, so that no chunk is decoded twice for ascending rows.
_CHUNK_CACHE = 256 << 20


def ours(path: Path, layout: Layout) -> Contestant:
    dataset = "x" if layout.family == "hdf5" else None
    return lambda rows: take(open_array(path, dataset), rows, axis=layout.axis).compute()


def peers(path: Path, layout: Layout) -> dict[str, Contestant]:
    """Return the peers that read a layout. After a comma, a name has any expert setting."""
    readers = {"hdf5": _hdf5_peers, "zarr": _zarr_peers, "blosc2": _blosc2_peers, "npy": _npy_peers}
    before = (slice(None),) * layout.axis
    return {
        name: partial(read, path, before) for name, read in readers[layout.family](path).items()
    }


def _row_loop(array: Any, before: tuple[slice, ...], rows: np.ndarray) -> np.ndarray:
    if before:
        return np.stack([array[(*before, row)] for row in rows.tolist()], axis=len(before))
    out = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for place, row in enumerate(rows.tolist()):
        out[place] = array[row]
    return out


def _indexed(array: Any, before: tuple[slice, ...], rows: np.ndarray) -> Any:
    # blosc2 has a fast path for a bare array, and none for a tuple of one.
    return array[(*before, rows) if before else rows]


def _stock_dask(array: Any, before: tuple[slice, ...], rows: np.ndarray) -> np.ndarray:
    return da.from_array(array)[(*before, rows)].compute()


def _hdf5_peers(path: Path) -> dict[str, Any]:
    def with_h5py(read: Any, cache: int, path: Path, before: Any, rows: np.ndarray) -> np.ndarray:
        with h5py.File(path, "r", rdcc_nbytes=cache, rdcc_nslots=10007) as file:
            return read(file["x"], before, rows)

    def with_pytables(cache: int, path: Path, before: Any, rows: np.ndarray) -> np.ndarray:
        with tables.open_file(path, chunk_cache_size=cache) as file:
            return _row_loop(file.root.x, before, rows)

    def without_sieve(read: Any, path: Path, before: Any, rows: np.ndarray) -> np.ndarray:
        access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
        access.set_sieve_buf_size(0)
        with h5py.File(h5py.h5f.open(bytes(path), h5py.h5f.ACC_RDONLY, access)) as file:
            return read(file["x"], before, rows)

    with h5py.File(path) as file:
        dataset = file["x"]
        filters = dataset.id.get_create_plist().get_nfilters()
        # Just enough cache: more makes HDF5 touch fresh memory for every chunk.
        band = dataset.nbytes // len(dataset) * dataset.chunks[0] if dataset.chunks else 0
        cache, chunked = min(2 * band, _CHUNK_CACHE), dataset.chunks is not None
        for_pytables = not filters or dataset.id.get_create_plist().get_filter(0)[0] != 32015
    found = {
        STOCK_DASK: partial(with_h5py, _stock_dask, cache),
        "h5py index": partial(with_h5py, _indexed, cache),
        "h5py loop": partial(with_h5py, _row_loop, cache),
    }
    if for_pytables:  # it has no zstd filter
        found["PyTables loop"] = partial(with_pytables, cache)
    if not chunked:
        # HDF5 reads 64 kB around each row, unless told otherwise through the low-level API.
        found["h5py index, no sieve"] = partial(without_sieve, _indexed)
        found["h5py loop, no sieve"] = partial(without_sieve, _row_loop)
    elif not filters:
        # Without a chunk cache, HDF5 reads just the wanted bytes of an uncompressed chunk.
        found["h5py index, no cache"] = partial(with_h5py, _indexed, 0)
        found["h5py loop, no cache"] = partial(with_h5py, _row_loop, 0)
        found["PyTables loop, no cache"] = partial(with_pytables, 0)
    return found


def _zarr_peers(path: Path) -> dict[str, Any]:
    def with_tensorstore(extra: Any, path: Path, before: Any, rows: np.ndarray) -> np.ndarray:
        return open_tensorstore(path, extra).oindex[(*before, rows)].read().result()

    # Each open makes a new context, so no cache outlives a run.
    mapped = {"context": {"file_io_mode": {"mode": "memmap"}}, "recheck_cached_data": False}
    return {
        STOCK_DASK: lambda path, *index: _stock_dask(zarr.open_array(path, mode="r"), *index),
        "zarr oindex": lambda path, *index: _indexed(
            zarr.open_array(path, mode="r").oindex, *index
        ),
        "TensorStore": partial(with_tensorstore, {}),
        "TensorStore, mmap": partial(with_tensorstore, mapped),
    }


def _blosc2_peers(path: Path) -> dict[str, Any]:
    def opened(read: Any, options: Any, path: Path, before: Any, rows: np.ndarray) -> np.ndarray:
        return read(blosc2.open(str(path), mode="r", **options), before, rows)

    def lazily(array: Any, before: Any, rows: np.ndarray) -> np.ndarray:
        return _stock_dask(_WithoutCopy(array), before, rows)

    return {
        STOCK_DASK: partial(opened, lazily, {}),
        "blosc2 index": partial(opened, _indexed, {}),
        "blosc2 index, mmap": partial(opened, _indexed, {"mmap_mode": "r"}),
    }


def _npy_peers(path: Path) -> dict[str, Any]:
    return {
        STOCK_DASK: lambda path, *index: _stock_dask(_WithoutCopy(np.load(path, "r")), *index),
        "NumPy mmap": lambda path, *index: _indexed(np.asarray(np.load(path, "r")), *index),
    }


class _WithoutCopy:
    """Hides the ``copy`` method, with which ``from_array`` would load the whole array."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim
        self.chunks = getattr(array, "chunks", None)

    def __dask_tokenize__(self) -> int:
        return id(self)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.array[index]

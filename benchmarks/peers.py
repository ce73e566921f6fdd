"""The other ways to read scattered rows, each from opening the file to rows in hand."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class Reader:
    """Opens an array afresh for each read, and also keeps the seconds of the reads alone."""

    open: Callable[[], AbstractContextManager[Any]]
    read: Callable[[Any, np.ndarray], np.ndarray]
    seconds_when_open: list[float] = field(default_factory=list)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        with self.open() as array:
            start = time.perf_counter()
            found = self.read(array, rows)
            self.seconds_when_open.append(time.perf_counter() - start)
        return found


def ours(path: Path, layout: Layout) -> Reader:
    def read(darr: Any, rows: np.ndarray) -> np.ndarray:
        return take(darr, rows, axis=layout.axis).compute()

    return Reader(_plain(open_array, path, "x" if layout.family == "hdf5" else None), read)


def peers(path: Path, layout: Layout) -> dict[str, Reader]:
    """Return the peers that read a layout. After a comma, a name has any expert setting."""
    readers = {"hdf5": _hdf5_peers, "zarr": _zarr_peers, "blosc2": _blosc2_peers, "npy": _npy_peers}
    before = (slice(None),) * layout.axis
    return {
        name: Reader(opener, partial(read, before))
        for name, (opener, read) in readers[layout.family](path).items()
    }


def _plain(opener: Callable[..., Any], *arguments: Any, **options: Any) -> Callable[[], Any]:
    """Return an opener of an array that needs no closing."""
    return lambda: nullcontext(opener(*arguments, **options))


def _row_loop(before: tuple[slice, ...], array: Any, rows: np.ndarray) -> np.ndarray:
    if before:
        return np.stack([array[(*before, row)] for row in rows.tolist()], axis=len(before))
    out = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for place, row in enumerate(rows.tolist()):
        out[place] = array[row]
    return out


def _indexed(before: tuple[slice, ...], array: Any, rows: np.ndarray) -> Any:
    # blosc2 has a fast path for a bare array, and none for a tuple of one.
    return array[(*before, rows) if before else rows]


def _stock_dask(before: tuple[slice, ...], array: Any, rows: np.ndarray) -> np.ndarray:
    return da.from_array(array)[(*before, rows)].compute()


def _hdf5_peers(path: Path) -> dict[str, Any]:
    @contextmanager
    def with_h5py(cache: int) -> Iterator[h5py.Dataset]:
        with h5py.File(path, "r", rdcc_nbytes=cache, rdcc_nslots=10007) as file:
            yield file["x"]

    @contextmanager
    def with_pytables(cache: int) -> Iterator[tables.Array]:
        with tables.open_file(path, chunk_cache_size=cache) as file:
            yield file.root.x

    @contextmanager
    def without_sieve() -> Iterator[h5py.Dataset]:
        access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
        access.set_sieve_buf_size(0)
        with h5py.File(h5py.h5f.open(bytes(path), h5py.h5f.ACC_RDONLY, access)) as file:
            yield file["x"]

    with h5py.File(path) as file:
        dataset = file["x"]
        filters = dataset.id.get_create_plist().get_nfilters()
        # Just enough cache: more makes HDF5 touch fresh memory for every chunk.
        band = dataset.nbytes // len(dataset) * dataset.chunks[0] if dataset.chunks else 0
        cache, chunked = min(2 * band, _CHUNK_CACHE), dataset.chunks is not None
        for_pytables = not filters or dataset.id.get_create_plist().get_filter(0)[0] != 32015
    found = {
        STOCK_DASK: (partial(with_h5py, cache), _stock_dask),
        "h5py index": (partial(with_h5py, cache), _indexed),
        "h5py loop": (partial(with_h5py, cache), _row_loop),
    }
    if for_pytables:  # it has no zstd filter
        found["PyTables loop"] = partial(with_pytables, cache), _row_loop
    if not chunked:
        # HDF5 reads 64 kB around each row, unless told otherwise through the low-level API.
        found["h5py index, no sieve"] = without_sieve, _indexed
        found["h5py loop, no sieve"] = without_sieve, _row_loop
    elif not filters:
        # Without a chunk cache, HDF5 reads just the wanted bytes of an uncompressed chunk.
        found["h5py index, no cache"] = partial(with_h5py, 0), _indexed
        found["h5py loop, no cache"] = partial(with_h5py, 0), _row_loop
        found["PyTables loop, no cache"] = partial(with_pytables, 0), _row_loop
    return found


def _zarr_peers(path: Path) -> dict[str, Any]:
    def with_tensorstore(before: Any, store: Any, rows: np.ndarray) -> np.ndarray:
        return store.oindex[(*before, rows)].read().result()

    # Each open makes a new context, so no cache outlives a run.
    mapped = {"context": {"file_io_mode": {"mode": "memmap"}}, "recheck_cached_data": False}
    return {
        STOCK_DASK: (_plain(zarr.open_array, path, mode="r"), _stock_dask),
        "zarr oindex": (_plain(lambda: zarr.open_array(path, mode="r").oindex), _indexed),
        "TensorStore": (_plain(open_tensorstore, path, {}), with_tensorstore),
        "TensorStore, mmap": (_plain(open_tensorstore, path, mapped), with_tensorstore),
    }


def _blosc2_peers(path: Path) -> dict[str, Any]:
    opened = partial(blosc2.open, str(path), mode="r")
    return {
        STOCK_DASK: (_plain(lambda: _WithoutCopy(opened())), _stock_dask),
        "blosc2 index": (_plain(opened), _indexed),
        "blosc2 index, mmap": (_plain(opened, mmap_mode="r"), _indexed),
    }


def _npy_peers(path: Path) -> dict[str, Any]:
    return {
        STOCK_DASK: (_plain(lambda: _WithoutCopy(np.load(path, "r"))), _stock_dask),
        "NumPy mmap": (_plain(lambda: np.asarray(np.load(path, "r"))), _indexed),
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

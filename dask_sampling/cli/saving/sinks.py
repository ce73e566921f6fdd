"""The containers of saved samples. Each stores named arrays, in dtypes that it can hold."""

from __future__ import annotations

import math
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from dask_sampling.display import format_bytes
from dask_sampling.errors import ArgumentError
from dask_sampling.plan.request import Shape
from dask_sampling.storage.boxes import fitted

_CHUNK_BYTES = 1 << 20
_SURELY_FITS_BYTES = 128 << 20
_GROWING_CHUNK = 1 << 16

#: Stores values in a slice of an array's rows, or with ``...`` in all of it.
Put = Callable[[Any, np.ndarray], None]


class Sink(ABC):
    """A file that is being written."""

    @abstractmethod
    def create(self, name: str, shape: Shape, dtype: np.dtype) -> Put:
        """Make an array, and return the function that fills it."""

    @abstractmethod
    def appender(self, name: str, dtype: np.dtype) -> Callable[[np.ndarray], None]:
        """Make an empty 1-D array, and return the function that adds values to its end."""

    @abstractmethod
    def holder(self, dtype: np.dtype, *, is_field: bool) -> np.dtype | None:
        """Return the dtype that stores ``dtype``, or ``None`` if it takes text of a fixed width."""

    def describe(self, name: str, attributes: Mapping[str, Any]) -> None:  # noqa: B027
        """Give attributes to an array or to a group, which is made if need be."""

    def finish(self) -> None:  # noqa: B027
        """Write what has been held back."""

    def close(self) -> None:  # noqa: B027
        """Release the file, finished or not."""


class NpzSink(Sink):
    """Holds the arrays in memory, as a zip file takes its members one after another."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._parts: dict[str, list[np.ndarray]] = {}

    def create(self, name: str, shape: Shape, dtype: np.dtype) -> Put:
        _require_memory(math.prod(shape) * dtype.itemsize)
        self._parts[name] = [np.zeros(shape, dtype)]
        return self._parts[name][0].__setitem__

    def appender(self, name: str, dtype: np.dtype) -> Callable[[np.ndarray], None]:
        parts = self._parts[name] = [np.empty(0, dtype)]

        def append(values: np.ndarray) -> None:
            parts.append(values.astype(dtype))
            _require_memory(sum(part.nbytes for part in parts))

        return append

    def holder(self, dtype: np.dtype, *, is_field: bool) -> np.dtype | None:
        return None if dtype.kind in "OT" else np.dtype(dtype.str)

    def finish(self) -> None:
        with zipfile.ZipFile(self._path, "w") as archive:
            for name, parts in self._parts.items():
                values = parts[0] if len(parts) == 1 else np.concatenate(parts)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, values, allow_pickle=False)


def _require_memory(nbytes: int) -> None:
    if nbytes < _SURELY_FITS_BYTES:
        return
    from distributed.system import memory_limit

    if 2 * nbytes > memory_limit():
        raise ArgumentError(
            f"The sample takes {format_bytes(nbytes)} or more, which is too much to hold in memory "
            "for a .npz file. Save it as .h5 or .zarr."
        )


class Hdf5Sink(Sink):
    def __init__(self, path: Path) -> None:
        import h5py

        # After a failed write, HDF5 may crash on closing its own driver, but not a file object.
        self._stream = path.open("w+b")
        self._h5py, self._file = h5py, h5py.File(self._stream, "w")

    def create(self, name: str, shape: Shape, dtype: np.dtype) -> Put:
        array = self._file.create_dataset(name, shape, dtype)
        # Assignment would mistake ragged rows that are equally long for one more axis.
        return lambda rows, values: array.write_direct(
            np.array(values, copy=None, order="C"), None, rows
        )

    def appender(self, name: str, dtype: np.dtype) -> Callable[[np.ndarray], None]:
        array = self._file.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(1 << 13,))

        def append(values: np.ndarray) -> None:
            start = len(array)
            array.resize((start + len(values),))
            array[start:] = values

        return append

    def holder(self, dtype: np.dtype, *, is_field: bool) -> np.dtype | None:
        h5py = self._h5py
        if dtype.kind in "Mm":
            dtype = h5py.opaque_dtype(dtype)
        elif dtype.kind in "OTU" and h5py.check_vlen_dtype(dtype) is None:
            dtype = h5py.string_dtype()
        return dtype

    def describe(self, name: str, attributes: Mapping[str, Any]) -> None:
        item = self._file[name] if name in self._file else self._file.create_group(name)
        item.attrs.update(attributes)

    def close(self) -> None:
        with self._stream:
            self._file.close()


class ZarrSink(Sink):
    """Writes format 2, in which structured and fixed-width dtypes have a settled description."""

    def __init__(self, path: Path) -> None:
        import zarr

        self._root = zarr.open_group(path, mode="w", zarr_format=2)
        # zarr goes on writing after Ctrl-C. This thread lets `close` wait for that.
        self._writer = ThreadPoolExecutor(1)

    def _run(self, write: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self._writer.submit(write, *arguments, **options).result()

    def close(self) -> None:
        self._writer.shutdown()

    def create(self, name: str, shape: Shape, dtype: np.dtype) -> Put:
        if any(dtype[field].shape or dtype[field].names for field in dtype.names or ()):
            raise ArgumentError(
                "Zarr cannot hold rows whose fields are arrays or records. Save them as .h5."
            )
        chunks = fitted(shape, _CHUNK_BYTES // max(dtype.itemsize, 1))
        array = self._array(name, shape, dtype, chunks)
        return lambda rows, values: self._run(array.__setitem__, rows, values)

    def appender(self, name: str, dtype: np.dtype) -> Callable[[np.ndarray], None]:
        array = self._array(name, (0,), dtype, (_GROWING_CHUNK,))
        return lambda values: self._run(array.append, values.astype(dtype))

    def _array(self, name: str, shape: Shape, dtype: np.dtype, chunks: Shape) -> Any:
        return self._run(
            self._root.create_array,
            name,
            shape=shape,
            dtype=str if dtype.kind == "O" else dtype,
            chunks=chunks,
            fill_value=None,
            # With no fill value, a chunk of zeros that was left out would be undefined.
            config={"write_empty_chunks": True},
        )

    def holder(self, dtype: np.dtype, *, is_field: bool) -> np.dtype | None:
        if dtype.char in "gG" and np.finfo(dtype).bits > 64:
            raise ArgumentError(f"Zarr cannot hold {dtype} values. Save them as .h5.")
        if dtype.kind in "OT":
            return None if is_field else np.dtype(object)
        return np.dtype(dtype.str)

    def describe(self, name: str, attributes: Mapping[str, Any]) -> None:
        item = self._root[name] if name in self._root else self._run(self._root.create_group, name)
        self._run(item.update_attributes, dict(attributes))


SINKS: dict[str, Callable[[Path], Sink]] = {
    ".npz": NpzSink,
    ".h5": Hdf5Sink,
    ".hdf5": Hdf5Sink,
    ".zarr": ZarrSink,
    ".h5ad": Hdf5Sink,
}

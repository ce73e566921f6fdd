"""Writes the named arrays of a saved sample to ``.npz``, HDF5 or Zarr.

Text is stored as text, and nothing is pickled.
"""

from __future__ import annotations

import asyncio
import json
import math
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from dask_sampling.display import format_bytes
from dask_sampling.errors import ArgumentError
from dask_sampling.libraries import is_instance
from dask_sampling.plan.boxes import fitted
from dask_sampling.plan.request import Shape
from dask_sampling.write.zarr_metadata import COMPRESSORS

_CHUNK_BYTES = 1 << 20
_SURELY_FITS_BYTES = 128 << 20
_GROWING_CHUNK = 1 << 16
# Text is refused if padding it to one width makes it this large, and this many times its own size.
_PADDED_BYTES, _PADDED_RATIO = 64 << 20, 32

#: Stores the next rows of an array, or the value of a scalar.
Append = Callable[[np.ndarray], None]


class Sink(ABC):
    """A file that is being written."""

    @abstractmethod
    def create(self, name: str, shape: Shape, dtype: np.dtype) -> Append:
        """Make an array, and return the function that fills it, from its first row on."""

    @abstractmethod
    def appender(self, name: str, dtype: np.dtype) -> Append:
        """Make an empty 1-D array, and return the function that adds values to its end."""

    @abstractmethod
    def holder(self, dtype: np.dtype, *, is_field: bool) -> np.dtype | None:
        """Return the dtype that stores ``dtype``, or ``None`` if that is fixed-width text."""

    def describe(self, name: str, attributes: Mapping[str, Any]) -> None:  # noqa: B027
        """Give attributes to an array or to a group, which is made if need be."""

    def finish(self) -> None:  # noqa: B027
        """Write whatever is still in memory."""

    def close(self) -> None:  # noqa: B027
        """Release the file, finished or not."""


def _in_order(put: Callable[[Any, np.ndarray], None]) -> Append:
    """Return a function that passes each block to ``put``, with the rows that it should fill."""
    start = 0

    def append(values: np.ndarray) -> None:
        nonlocal start
        if values.ndim:
            put(slice(start, start + len(values)), values)
            start += len(values)
        else:
            put(..., values)

    return append


class NpzSink(Sink):
    """Holds the arrays in memory, as a zip file takes its members one after another."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._parts: dict[str, list[np.ndarray]] = {}

    def create(self, name: str, shape: Shape, dtype: np.dtype) -> Append:
        _require_memory(math.prod(shape) * dtype.itemsize)
        self._parts[name] = [np.zeros(shape, dtype)]
        return _in_order(self._parts[name][0].__setitem__)

    def appender(self, name: str, dtype: np.dtype) -> Append:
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

        # After a failed write, HDF5 may crash on closing a file that it opened itself.
        self._stream = path.open("w+b")
        self._h5py, self.file = h5py, h5py.File(self._stream, "w")

    def create(self, name: str, shape: Shape, dtype: np.dtype) -> Append:
        array = self.file.create_dataset(name, shape, dtype)
        # Assignment would mistake ragged rows that are equally long for one more axis.
        return _in_order(
            lambda rows, values: array.write_direct(
                np.array(values, copy=None, order="C"), None, rows
            )
        )

    def appender(self, name: str, dtype: np.dtype) -> Append:
        array = self.file.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(1 << 13,))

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
        item = self.file[name] if name in self.file else self.file.create_group(name)
        item.attrs.update(attributes)

    def close(self) -> None:
        with self._stream:
            self.file.close()


class ZarrSink(Sink):
    """Writes Zarr format 2, as format 3 has no settled form for records and fixed-width text."""

    def __init__(self, path: Path) -> None:
        from zarr.api import asynchronous
        from zarr.storage import LocalStore

        self._zarr = asynchronous
        self._root = _run(asynchronous.create_group(store=LocalStore(path), zarr_format=2))
        self._nodes: dict[str, Any] = {"": self._root}
        self._attributes: dict[str, dict[str, Any]] = {}

    def create(self, name: str, shape: Shape, dtype: np.dtype) -> Append:
        if any(dtype[field].shape or dtype[field].names for field in dtype.names or ()):
            raise ArgumentError(
                "Zarr cannot hold rows whose fields are arrays or records. Save them as .h5."
            )
        chunks = fitted(shape, _CHUNK_BYTES // max(dtype.itemsize, 1))
        array = self._array(name, shape, chunks, dtype)
        return _in_order(lambda rows, values: _run(array.setitem(rows, values)))

    def appender(self, name: str, dtype: np.dtype) -> Append:
        array = self._array(name, (0,), (_GROWING_CHUNK,), dtype)
        return lambda values: _run(array.append(values.astype(dtype)))

    def _array(self, name: str, shape: Shape, chunks: Shape, dtype: np.dtype) -> Any:
        # zarr fails to compress records that have a field of times.
        has_times = any(dtype[field].kind in "mM" for field in dtype.names or ())
        self._nodes[name] = _run(
            self._root.create_array(
                name,
                shape=shape,
                chunks=chunks,
                dtype=str if dtype.kind == "O" else dtype,
                compressors=None if has_times else COMPRESSORS["lz4"],
                order="C",
                # Without a fill value, other readers cannot tell what an absent chunk holds.
                fill_value=None,
                config={"write_empty_chunks": True},
            )
        )
        return self._nodes[name]

    def holder(self, dtype: np.dtype, *, is_field: bool) -> np.dtype | None:
        if dtype.char in "gG" and np.finfo(dtype).bits > 64:
            raise ArgumentError(f"Zarr cannot hold {dtype} values. Save them as .h5.")
        if dtype.kind in "OT":
            return None if is_field else np.dtype(object)
        return np.dtype(dtype.str)

    def describe(self, name: str, attributes: Mapping[str, Any]) -> None:
        plain = json.loads(json.dumps(dict(attributes), default=_for_json))
        self._attributes.setdefault(name.strip("/"), {}).update(plain)

    def finish(self) -> None:
        for name, attributes in self._attributes.items():
            node = (
                self._nodes[name] if name in self._nodes else _run(self._root.require_group(name))
            )
            _run(node.update_attributes(attributes))
        _run(self._zarr.consolidate_metadata(self._root.store, zarr_format=2))


def _run(call: Coroutine[Any, Any, Any]) -> Any:
    """Run one of zarr's asynchronous calls, and leave none of its writes running.

    After an error or Ctrl-C, zarr's blocking calls go on writing in the background, which would
    bring back the draft that has just been deleted.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, call).result()


def _for_json(value: Any) -> Any:
    """Return a plainer form of an attribute's value that JSON cannot hold."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value.decode("latin-1")
    if isinstance(value, complex | np.complexfloating):
        return [value.real, value.imag]
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.ndarray | np.generic):
        return (value.astype(str) if value.dtype.kind in "mM" else value).tolist()
    raise ArgumentError(f"Zarr cannot hold the attribute value {value!r:.60}. Save this as .h5.")


SINKS: dict[str, Callable[[Path], Sink]] = {
    ".npz": NpzSink,
    ".h5": Hdf5Sink,
    ".hdf5": Hdf5Sink,
    ".zarr": ZarrSink,
    ".h5ad": Hdf5Sink,
}


def stored_dtype(
    sink: Sink,
    dtype: np.dtype,
    blocks: Callable[[], Iterable[np.ndarray]],
    *,
    is_field: bool = False,
) -> np.dtype:
    """Return the dtype to store. Text that needs a fixed width costs a pass over the values."""
    if dtype.names:

        def field(name: str) -> tuple[str, np.dtype, tuple[int, ...]]:
            held = stored_dtype(
                sink, dtype[name].base, lambda: (block[name] for block in blocks()), is_field=True
            )
            return name, held, dtype[name].shape

        return np.dtype(list(map(field, dtype.names)))
    held = sink.holder(dtype, is_field=is_field)
    return _fixed_width(blocks()) if held is None else held


def _fixed_width(blocks: Iterable[np.ndarray]) -> np.dtype:
    """Return a text dtype as wide as the longest value, unless it would hold little but padding."""
    count, characters, longest = 0, 0, 1
    for block in blocks:
        lengths = [len(_text(item)) or 1 for item in block.flat]
        count, characters = count + len(lengths), characters + sum(lengths)
        longest = max(longest, max(lengths, default=1))
    dtype = np.dtype(f"U{longest}")
    if count * dtype.itemsize > _PADDED_BYTES and count * longest > _PADDED_RATIO * characters:
        raise ArgumentError(
            f"This format pads each text to the longest one, which has {longest:,} characters, so "
            f"{count:,} labels or values would take {format_bytes(count * dtype.itemsize)}. "
            "Save the sample as .h5, which needs no padding."
        )
    return dtype


def as_stored(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return values in the dtype that `stored_dtype` chose for them."""
    if dtype.names:
        records = np.empty(values.shape, dtype)
        for name in dtype.names:
            records[name] = as_stored(values[name], dtype[name].base)
        return records
    if dtype.kind in "Mm":
        return values.view(dtype)  # h5py recognises times by the dtype's metadata.
    # Variable-length items that came from HDF5 are written unchanged, even if they are not text.
    item_type = dtype.metadata.get("vlen") if dtype.metadata else None
    if values.dtype.kind not in "OTU" or isinstance(item_type, np.dtype):
        return values if item_type is None else values.view(dtype)
    keep = () if item_type is None else bytes
    texts = [item if isinstance(item, keep) else _text(item) for item in values.flat]
    return np.array(texts, dtype).reshape(values.shape)


def _text(item: Any) -> str:
    if is_instance(item, "h5py", "Reference"):
        raise ArgumentError(
            "The rows hold HDF5 references, which mean nothing outside their own file, so no "
            "format can save them. Sample the dataset that they point to, or take them in Python."
        )
    try:
        text = item.decode() if isinstance(item, bytes) else item
    except UnicodeDecodeError:
        text = None
    if not isinstance(text, str) or "\0" in text:
        raise ArgumentError(
            f"The value {item!r:.60} is neither a number nor plain UTF-8 text, so this format "
            "cannot hold it. Rows of an HDF5 file can be saved as .h5; take others in Python."
        )
    return str(text)


def write_array(sink: Sink, name: str, values: Any) -> None:
    """Store an array that is in memory."""
    array = np.asarray(values)
    dtype = stored_dtype(sink, array.dtype, lambda: [array])
    append = sink.create(name, array.shape, dtype)
    if array.size:
        append(as_stored(array, dtype))

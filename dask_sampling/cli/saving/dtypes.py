"""Fitting values to a container's dtypes, so that text is stored as text and nothing is pickled."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dask_sampling.cli.saving.sinks import Sink
from dask_sampling.errors import ArgumentError
from dask_sampling.formats.opening import is_instance

#: Passes over an array's values, a block at a time.
Blocks = Callable[[], Iterable[np.ndarray]]


def stored_dtype(
    sink: Sink, dtype: np.dtype, blocks: Blocks, *, is_field: bool = False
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
    if held is None:
        widths = (len(_text(item)) for block in blocks() for item in block.flat)
        return np.dtype(f"U{max(widths, default=0) or 1}")
    return held


def converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return values in the dtype that `stored_dtype` chose for them."""
    if dtype.names:
        records = np.empty(values.shape, dtype)
        for name in dtype.names:
            records[name] = converted(values[name], dtype[name].base)
        return records
    if dtype.kind in "Mm":
        return values.view(dtype)  # h5py knows times by a mark on the dtype.
    # HDF5's own items of variable length, which need not be UTF-8 or text, go back as they came.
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
    put = sink.create(name, array.shape, dtype)
    if array.size:
        put(..., converted(array, dtype))

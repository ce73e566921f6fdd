"""Turns the serialised blocks of a ``BatchArray`` into plain values, and evaluates nothing."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgpack
import numpy as np
from numpy.lib.format import descr_to_dtype

from dask_sampling.errors import import_extra

# The msgpack extension types of blosc2.
CFRAME, _REFERENCE, _COMPLEX, _SET, _NUMPY = range(42, 47)

#: What a block that is not what it should be can raise.
DAMAGE = (ValueError, TypeError, LookupError, SyntaxError, struct.error, msgpack.UnpackException)

Extension = Callable[[int, bytes], Any]


class Refused(Exception):
    """An item that only code, or another file, could rebuild. The argument says what it is."""


def plain_extension(code: int, data: bytes) -> Any:
    """Rebuild the extension types that are nothing but values."""
    if code == _COMPLEX:
        return complex(*struct.unpack(">dd", data))
    if code == _SET:
        return set(_unpacker(data, plain_extension).unpack())
    if code == _NUMPY:
        return _numpy_array(_unpacker(data, plain_extension).unpack())
    if code == CFRAME:
        raise Refused(
            "holds a Blosc2 container, which is never rebuilt as an item. If the items are "
            "arrays, read them with open_frames"
        )
    kind = "lazy expression or remote reference" if code == _REFERENCE else f"extension {code}"
    raise Refused(
        f"holds a saved {kind}, not stored values, and is never evaluated. If you trust it, "
        "compute it with blosc2 and save the result"
    )


def count_items(payload: bytes, serializer: str) -> int:
    if serializer == "arrow":
        return len(_arrow_column(payload))
    return int(_unpacker(payload[:5], plain_extension).read_array_header())


def pick_items(
    payload: bytes, serializer: str, count: int, places: Sequence[int], extension: Extension
) -> Iterator[Any]:
    """Yield the items at ascending places of a block of ``count``. Others are never rebuilt."""
    if serializer == "arrow":
        column = _arrow_column(payload)
        _require_count(len(column), count)
        yield from (column[place].as_py() for place in places)
        return
    unpacker, passed = _unpacker(payload, extension), 0
    _require_count(unpacker.read_array_header(), count)
    skip = unpacker.skip
    for place in places:
        for _ in range(place - passed):
            skip()
        yield unpacker.unpack()
        passed = place + 1


def _require_count(found: int, count: int) -> None:
    if found != count:
        raise ValueError(f"its block has {found} items where the batch's length needs {count}")


def _unpacker(payload: bytes, extension: Extension) -> Any:
    size = max(len(payload), 1)
    unpacker = msgpack.Unpacker(
        ext_hook=extension,
        list_hook=_tuple_or_list,
        strict_map_key=False,
        read_size=size,
        max_buffer_size=size,
        max_array_len=2**31 - 1 if size <= 5 else size,
    )
    unpacker.feed(payload)
    return unpacker


def _tuple_or_list(values: list[Any]) -> Sequence[Any]:
    marked = values and isinstance(values[0], str) and values[0] == "__tuple__"
    return tuple(values[1:]) if marked else values


def _numpy_array(fields: dict[str, Any]) -> np.ndarray:
    if "values" in fields:
        return np.fromiter(fields["values"], object).reshape(fields["shape"])
    typing = fields["dtype"]
    dtype = np.dtype(typing["str"]) if "str" in typing else descr_to_dtype(typing["descr"])
    # NumPy refuses to make objects of a buffer.
    return np.frombuffer(bytearray(fields["data"]), dtype).reshape(fields["shape"])


def _arrow_column(payload: bytes) -> Any:
    ipc = import_extra("pyarrow.ipc", extra="arrow", purpose="A BatchArray of Arrow items")
    # Rebuilding an extension type runs whatever code is registered for it.
    if b"ARROW:extension:name" in payload:
        raise Refused("has an Arrow extension type, which is never rebuilt. Save its storage type")
    try:
        column = ipc.open_stream(payload).read_next_batch().column(0)
        column.validate(full=True)
    except (OSError, StopIteration) as error:
        raise ValueError(error) from error
    return column

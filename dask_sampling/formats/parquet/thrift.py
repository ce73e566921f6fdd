"""Thrift's compact protocol, in which Parquet writes its footer, indexes and page headers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.plan.request import Ints

Buffer = bytes | memoryview
#: A struct's fields by their numbers. Under `SPAN` is the slice of the bytes that it came from.
Struct = dict[int, Any]
SPAN = 0

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET = range(1, 11)
_STRUCT = 12
_DEEPEST = 16


def read_varint(data: Buffer, at: int) -> tuple[int, int]:
    """Return an unsigned number, and the position after it."""
    value = shift = 0
    while (byte := data[at]) > 127:
        value |= (byte & 127) << shift
        at, shift = at + 1, shift + 7
        if shift > 63:
            raise ValueError("a number is too long")
    return value | byte << shift, at + 1


def signed(varint: bytes) -> int:
    value = 0
    for byte in reversed(varint):
        value = value << 7 | byte & 127
    return (value >> 1) ^ -(value & 1)


def read_struct(data: Buffer, at: int = 0, *, until: int = -1, depth: int = 0) -> Struct:
    """Read a struct, or its fields up to the number ``until``.

    It raises ``IndexError`` if the bytes end first, and ``ValueError`` if they are no struct.
    """
    fields, number, start = Struct(), 0, at
    while number != until:
        byte, at = data[at], at + 1
        if not byte:
            break
        kind, number = byte & 15, number + (byte >> 4)
        if byte < 16:
            number, at = _read_value(data, at, _I16, depth)
        if _I16 <= kind <= _BINARY and kind != _DOUBLE:  # The usual cases are spared a call.
            value, at = (data[at], at + 1) if data[at] < 128 else read_varint(data, at)
            if kind == _BINARY:
                fields[number], at = data[at : at + value], at + value
            else:
                fields[number] = (value >> 1) ^ -(value & 1)
        elif kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        else:
            fields[number], at = _read_value(data, at, kind, depth)
    fields[SPAN] = slice(start, at)
    return fields


def _read_value(data: Buffer, at: int, kind: int, depth: int) -> tuple[Any, int]:
    if depth > _DEEPEST:
        raise ValueError("it is nested too deeply")
    if kind == _STRUCT:
        inner = read_struct(data, at, depth=depth + 1)
        return inner, inner[SPAN].stop
    if kind == _BINARY:
        size, at = read_varint(data, at)
        return data[at : at + size], at + size
    if _I16 <= kind <= _I64:
        value, at = read_varint(data, at)
        return (value >> 1) ^ -(value & 1), at
    if _TRUE <= kind <= _BYTE or kind == _DOUBLE:
        return data[at], at + (8 if kind == _DOUBLE else 1)
    if kind not in (_LIST, _SET):
        raise ValueError(f"it has a value of the unknown kind {kind}")
    count, kind, at = _read_list_head(data, at)
    items = []
    for _ in range(count):
        item, at = _read_value(data, at, kind, depth + 1)
        items.append(item)
    return items, at


def _read_list_head(data: Buffer, at: int) -> tuple[int, int, int]:
    count, kind, at = data[at] >> 4, data[at] & 15, at + 1
    if count == 15:
        count, at = read_varint(data, at)
    return count, kind, at


def read_page_locations(data: Buffer) -> Ints:
    """Return the offset, size and first row of each page that an offset index lists.

    There may be very many, so all are decoded at once. Each is seven items that end, as a varint
    does, in a byte below 128: three field headers, each before its number, and a stop.
    """
    count, kind, at = _read_list_head(data, 1)
    codes = np.frombuffer(data, np.uint8)[at:]
    ends = np.flatnonzero(codes < 128)[: 7 * count] + 1
    if (data[0], kind) != (16 | _LIST, _STRUCT) or not 0 < len(ends) == 7 * count:
        raise ValueError("it is no list of pages")
    lengths = np.diff(ends, prepend=0)
    starts, items = ends - lengths, np.zeros(len(ends), np.int64)
    if lengths.max() > 9:
        raise ValueError("a number is too long")
    for place in range(lengths.max()):
        longer = np.flatnonzero(lengths > place)
        items[longer] |= (codes[starts[longer] + place] & 127).astype(np.int64) << 7 * place
    table = items.reshape(count, 7)
    if (table[:, ::2] != [16 | _I64, 16 | _I32, 16 | _I64, 0]).any() or (table[:, 1::2] & 1).any():
        raise ValueError("it is no list of pages")
    return table[:, 1::2] >> 1


@dataclass(frozen=True)
class Encoded:
    """A value as it is written, with the number that Thrift has for its kind."""

    kind: int
    data: bytes


def i32(value: int) -> Encoded:
    return Encoded(_I32, _varint(2 * value))


def i64(value: int) -> Encoded:
    return Encoded(_I64, _varint(2 * value))


def binary(value: bytes) -> Encoded:
    return Encoded(_BINARY, _varint(len(value)) + value)


def written_struct(data: Buffer) -> Encoded:
    return Encoded(_STRUCT, bytes(data))


def listed(*items: Encoded) -> Encoded:
    head = bytes([0xF0 | items[0].kind]) + _varint(len(items))
    return Encoded(_LIST, head + b"".join(item.data for item in items))


def struct(fields: Mapping[int, Encoded]) -> Encoded:
    parts = (bytes([each.kind, 2 * number]) + each.data for number, each in fields.items())
    return Encoded(_STRUCT, b"".join(parts) + b"\0")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)

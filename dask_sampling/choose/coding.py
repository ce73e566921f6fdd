"""Factorises labels of any dtype into integer codes and distinct values, without sorting rows."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose import compiled
from dask_sampling.choose.priority import priorities, stream_key
from dask_sampling.errors import ArgumentTypeError


@dataclass(frozen=True)
class Coded:
    """Labels as positions in ``values``; the code ``len(values)`` marks a row with no label.

    ``values`` is in no order, and may hold entries that no row uses, or that are NaN or None.
    """

    values: NDArray[Any]
    codes: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __getitem__(self, region: tuple[slice, ...]) -> Coded:
        return Coded(self.values, self.codes[region])


def encode(labels: NDArray[Any]) -> Coded:
    """Code an array's labels in C order. Equal labels get equal codes."""
    if isinstance(labels, np.ma.MaskedArray) and not labels.dtype.names:
        present = ~np.ma.getmaskarray(labels).ravel()
        coded = encode(np.asarray(labels.data).ravel()[present])
        codes = np.full(labels.size, len(coded.values))
        codes[present] = coded.codes
        return Coded(coded.values, codes)
    if labels.dtype.names:
        return combine([encode(_field(labels, name)) for name in labels.dtype.names])
    flat = np.asarray(labels).ravel()
    if not flat.dtype.isnative:
        flat = flat.astype(flat.dtype.newbyteorder("="))
    return _encode_flat(flat)


def _field(labels: NDArray[Any], name: str) -> NDArray[Any]:
    if labels[name].size != labels.size:
        raise ArgumentTypeError(
            f"Each label must be one value, but the field {name!r} holds an array of shape "
            f"{labels.dtype[name].shape} in each row. Pass only the fields that name the clusters."
        )
    return labels[name]


def _encode_flat(labels: NDArray[Any]) -> Coded:
    kind = labels.dtype.kind
    if kind in "OT":
        return _encode_objects(labels.astype(object, copy=False))
    if labels.size == 0:
        return _sorted(labels)
    if kind == "b":
        return Coded(np.array([False, True]), labels.astype(np.uint8))
    if kind in "iu":
        return _encode_integers(labels)
    if kind == "f" and labels.itemsize <= 8:
        with np.errstate(invalid="ignore"):
            return _encode_bytes(labels + 0)  # Turns -0.0 into 0.0.
    return _encode_bytes(labels) if kind in "SUMm" and labels.itemsize else _sorted(labels)


def _sorted(labels: NDArray[Any]) -> Coded:
    return Coded(*np.unique(labels, return_inverse=True))


def _encode_integers(labels: NDArray[Any]) -> Coded:
    if (values := integer_range(labels)) is None:
        return _encode_bytes(labels)
    return Coded(values, distances_from(int(values[0]), labels))


def integer_range(labels: NDArray[Any]) -> NDArray[Any] | None:
    """Return consecutive integers among which are all the labels, unless those lie far apart."""
    if labels.dtype.kind not in "iu" or not (labels.size and labels.dtype.isnative):
        return None
    (low, high), most = _bounds(labels), labels.size + 256
    low = 0 if low >= 0 and high < min(most, 2 * (high - low) + 256) else low
    if high - low >= most:
        return None
    return np.asarray(np.arange(high - low + 1).astype(labels.dtype) + labels.dtype.type(low))


def _bounds(integers: NDArray[Any]) -> tuple[int, int]:
    if not (compiled.loops and integers.flags.c_contiguous):
        return int(integers.min()), int(integers.max())
    lowest = int(np.iinfo(integers.dtype).min)
    low, high = compiled.loops.bounds((integers, integers.itemsize, lowest % 2**64, 0, None))
    return lowest + low, lowest + high


def distances_from(low: int, integers: NDArray[Any]) -> NDArray[Any]:
    """Return ``integers - low``, none of which is negative, in a type that can index an array."""
    if low:  # The difference may wrap round, and is then right as an unsigned number.
        integers = (integers - integers.dtype.type(low)).view(f"u{integers.itemsize}")
    return integers.view(np.int64) if integers.itemsize == 8 else integers


def _encode_bytes(labels: NDArray[Any]) -> Coded:
    """Factorise fixed-width labels with a hash table, and sort only those that collide."""
    word = next(size for size in (8, 4, 2, 1) if labels.itemsize % size == 0)
    words = labels.view(f"u{word}").reshape(labels.size, -1)
    factors = priorities(stream_key(0, 0), np.arange(words.shape[1])) | np.uint64(1)
    bits = min(labels.size.bit_length() + 1, 20)
    hashes = np.einsum("ij,j->i", words, factors)
    slots = (hashes >> np.uint64(64 - bits)).view(np.int64)

    owner = np.full(1 << bits, -1)
    owner[slots] = np.arange(labels.size)
    used = np.flatnonzero(owner >= 0)
    values = labels[owner[used]]
    owner[used] = np.arange(len(used))
    codes = owner[slots]

    differs = values.take(codes).view(words.dtype) != words.ravel()
    collided = np.unique(np.flatnonzero(differs) // words.shape[1]) if differs.any() else used[:0]
    rest = _sorted(labels[collided])
    codes[collided] = rest.codes + len(values)
    return Coded(np.concatenate([values, rest.values]), codes)


def _encode_objects(labels: NDArray[Any]) -> Coded:
    table: defaultdict[object, int] = defaultdict(itertools.count().__next__)
    try:
        codes = np.fromiter(map(table.__getitem__, labels.tolist()), np.intp, labels.size)
    except TypeError as error:
        raise ArgumentTypeError(
            f"Each label must be one value, such as a number or a string ({error}). "
            "For several label columns, pass a DataFrame."
        ) from error
    return Coded(np.fromiter(table, object, len(table)), codes)


def combine(columns: Sequence[Coded]) -> Coded:
    """Code several columns as one, whose values are tuples. A missing entry becomes None."""
    codes = np.zeros(columns[0].codes.size, np.int64)
    for column in columns:
        joint = encode(codes * (len(column.values) + 1) + column.codes.astype(np.int64))
        codes = joint.codes.astype(np.int64)
    example = np.full(len(joint.values), -1)
    example[codes] = np.arange(codes.size)
    used = example >= 0
    fields = [
        np.fromiter([*as_objects(column.values), None], object)[column.codes[example[used]]]
        for column in columns
    ]
    return Coded(np.fromiter(zip(*fields, strict=True), object), (np.cumsum(used) - 1)[codes])


def are_combinations(labels: NDArray[Any]) -> bool:
    """Tell whether distinct labels come from several columns."""
    return len(labels) > 0 and isinstance(labels[0], tuple)


def as_objects(values: NDArray[Any]) -> list[Any]:
    """Return labels as Python objects; times stay NumPy's, as ``tolist`` may make them ints."""
    return list(values) if values.dtype.kind in "Mm" else list(values.tolist())


def positions_in(table: NDArray[Any], values: NDArray[Any]) -> NDArray[np.intp]:
    """Return each value's position among the distinct labels ``table``, or ``len(table)``."""
    coded = encode(np.concatenate([table, values]))
    position = np.full(len(coded.values), len(table), np.intp)
    position[coded.codes[: len(table)]] = np.arange(len(table))
    return position.take(coded.codes[len(table) :])


def is_missing(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Tell which values are NaN, NaT, None or pandas' NA, or are tuples that hold one."""
    if values.dtype.kind == "O":
        return np.fromiter(map(_is_missing, values.tolist()), bool, len(values))
    return np.asarray(values != values)


def _is_missing(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_missing, value))
    try:
        return value is None or bool(value != value)
    except TypeError:  # pandas.NA has no truth value.
        return True

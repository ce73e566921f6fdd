"""Maps element types to those that every supported release of zarr reads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import h5py
import numpy as np

from dask_sampling.errors import FormatError
from dask_sampling.plan.answers import item_bytes
from dask_sampling.write.zarr_chunks import as_words
from dask_sampling.write.zarr_metadata import TEXT

#: The sizes of the strings in each field. The key is ``None`` for an array that has no fields.
Measures = Mapping[str | None, "StringSizes"]


class Unconvertible(Exception):
    """An object is undamaged, but Zarr cannot hold it, or a file or filter for it is missing."""


@dataclass(frozen=True)
class StringSizes:
    """The facts about some byte strings that decide their stored type and their chunks."""

    count: int
    nbytes: int
    longest: int
    are_utf8: bool

    @classmethod
    def of(cls, values: np.ndarray) -> StringSizes:
        items = values.ravel().tolist()
        if not (kinds := set(map(type, items))) <= {bytes} and kinds != {str}:
            names = ", ".join(sorted(kind.__name__ for kind in kinds))
            raise FormatError(f"Of Python objects, Zarr holds only text or bytes, not {names}.")
        lengths = list(map(len, items))
        sizes = len(items), sum(lengths), max(lengths, default=0)
        if str in kinds:
            return cls(*sizes, are_utf8=True)
        try:
            b"\n".join(items).decode()
        except UnicodeDecodeError:
            return cls(*sizes, are_utf8=False)
        return cls(*sizes, are_utf8=True)

    def __or__(self, other: StringSizes) -> StringSizes:
        return StringSizes(
            self.count + other.count,
            self.nbytes + other.nbytes,
            max(self.longest, other.longest),
            self.are_utf8 and other.are_utf8,
        )


def numpy_dtype(stored: h5py.h5d.DatasetID | h5py.h5a.AttrID) -> np.dtype:
    try:
        dtype: np.dtype = stored.dtype
    except (TypeError, ValueError) as error:
        raise Unconvertible(f"NumPy has no such type: {error}") from error
    return dtype


def refusal(dtype: np.dtype) -> str | None:
    """Return why Zarr cannot hold a type that has no fields, or ``None`` if it can."""
    if dtype.hasobject and not h5py.check_string_dtype(dtype):
        if h5py.check_ref_dtype(dtype):
            return "Zarr has no type for references"
        return "Zarr has no type for sequences of varying length"
    if dtype.char in "gG" and np.finfo(dtype).bits > 64:
        return "Zarr has no type for floats of more than 64 bits"
    return None if dtype.itemsize else "Zarr has no type of size zero"


def require_storable(dtype: np.dtype) -> None:
    """Refuse a type that is not HDF5's, unless one array can hold it. Objects must be text."""
    if dtype.names and not fits_one_array(dtype, nesting=False):
        raise Unconvertible("Zarr has no records whose fields are arrays, records or objects")
    if not (dtype.names or dtype.hasobject) and (cause := refusal(dtype)):
        raise Unconvertible(cause)


def fits_one_array(dtype: np.dtype, *, nesting: bool) -> bool:
    """Tell whether a compound type can stay whole. Otherwise each field becomes an array."""
    for name in dtype.names or ():
        field = dtype[name]
        if field.shape or refusal(field):
            return False
        if field.names and not (nesting and fits_one_array(field, nesting=True)):
            return False
    return True


def string_fields(dtype: np.dtype) -> list[str | None]:
    """Return the fields that hold strings of any length."""
    if dtype.names:
        return [name for name in dtype.names if dtype[name].hasobject]
    return [None] if dtype.hasobject else []


def measure(values: np.ndarray, fields: Iterable[str | None]) -> Measures:
    return {name: StringSizes.of(values if name is None else values[name]) for name in fields}


def merged(one: Measures, other: Measures) -> Measures:
    return {name: one[name] | other[name] for name in one}


def bytes_in_memory(stored: np.dtype, measures: Measures) -> int:
    """Return about how much memory an item takes."""
    strings = measures.get(None)
    return item_bytes(in_memory(stored)) + (strings.nbytes // strings.count if strings else 0)


def stored_dtype(dtype: np.dtype, measures: Measures) -> np.dtype:
    """Return the type to store: little-endian, without padding, and with text decoded."""
    if None in measures:
        return TEXT if measures[None].are_utf8 else np.dtype(object)
    if dtype.names is None:
        return np.dtype(dtype.newbyteorder("<").str)
    return np.dtype([(name, _field_dtype(dtype[name], measures.get(name))) for name in dtype.names])


def _field_dtype(dtype: np.dtype, strings: StringSizes | None) -> np.dtype:
    if strings is None:
        return stored_dtype(dtype, {})
    return np.dtype(f"<{'U' if strings.are_utf8 else 'S'}{max(strings.longest, 1)}")


def in_memory(stored: np.dtype) -> np.dtype:
    return np.dtype(object) if stored == TEXT else stored


def converted(values: np.ndarray, stored: np.dtype) -> np.ndarray:
    """Convert values that were read to the stored type."""
    if stored.names and values.dtype.hasobject:
        out = np.empty(values.shape, stored)
        for name in stored.names:
            out[name] = converted(values[name], stored[name])
        return out
    if stored.kind in "TU" and values.dtype.kind in "OST":
        text, items = np.empty(values.size, object), values.ravel().tolist()
        text[:] = items if items and isinstance(items[0], str) else list(map(bytes.decode, items))
        return text.reshape(values.shape).astype(in_memory(stored), copy=False)
    return values.astype(stored, copy=False)


def blank(dtype: np.dtype) -> np.ndarray:
    """Return the item that is read where nothing was written and no fill value is set."""
    item = np.zeros((), dtype)
    for name in () if dtype.kind == "T" else string_fields(dtype):
        (item if name is None else item[name])[...] = b""
    return item


def identical(left: np.ndarray, right: np.ndarray) -> bool:
    """Compare bit for bit, so that NaN equals itself and 0.0 differs from -0.0."""
    if left.shape != right.shape or left.dtype != right.dtype:
        return False
    if left.dtype.hasobject:
        return bool((left == right).all())
    return np.array_equal(as_words(left), as_words(right))

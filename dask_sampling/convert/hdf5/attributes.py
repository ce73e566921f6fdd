"""Translates the attributes of a file's objects into what JSON can hold."""

from __future__ import annotations

import base64
import math
import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from dask_sampling.convert.elements import Unconvertible, numpy_dtype
from dask_sampling.convert.inventory import FILL
from dask_sampling.formats import anndata
from dask_sampling.formats.hdf5.files import H5PY_FAILURES
from dask_sampling.formats.hdf5.flags import Hdf5Attributes

# These attributes only describe dimensions, which the store records as dimension names.
_BOOKKEEPING = {
    "DIMENSION_LIST",
    "REFERENCE_LIST",
    "_Netcdf4Coordinates",
    "_Netcdf4Dimid",
    "_nc3_strict",
}
_OF_SCALES = {"CLASS", "NAME"}


@dataclass
class Attributes:
    """One object's attributes. ``skipped`` and ``changed`` give the reason for each such name."""

    values: dict[str, Any] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    changed: dict[str, str] = field(default_factory=dict)


def read_attributes(
    item: h5py.HLObject, *, netcdf: bool, path_of: Callable[[h5py.HLObject], str]
) -> Attributes:
    """Read an object's attributes. ``path_of`` gives the path of a referenced object."""
    found, attrs = Attributes(), item.attrs
    names = list(attrs)
    is_scale = "CLASS" in names and isinstance(item, h5py.Dataset) and item.is_scale
    hidden = _BOOKKEEPING | _OF_SCALES if is_scale else _BOOKKEEPING
    for stored_name in names:
        if stored_name in hidden:
            continue
        encoder = _JsonEncoder(item, path_of, keeps_nan=netcdf and stored_name != FILL)
        name = encoder.text(stored_name)
        try:
            value = _value(attrs, stored_name)
            found.values[name] = encoder.encode(_as_netcdf(value) if netcdf else value)
        except Unconvertible as error:
            found.skipped[name] = str(error)
            continue
        if anndata.is_link_to_categories(name) and isinstance(value, h5py.Reference) and value:
            found.values[name] = posixpath.relpath(found.values[name], path_of(item.parent))
        if encoder.changes:
            found.changed[name] = "; ".join(encoder.changes)
    return found


def _value(attrs: h5py.AttributeManager, name: str) -> Any:
    try:
        return Hdf5Attributes(attrs)[name]
    except H5PY_FAILURES as error:
        # h5py cannot read some types, such as tagged opaque ones. Any other failure means damage.
        if numpy_dtype(attrs.get_id(name)).base.kind == "V" or isinstance(error, TypeError):
            raise Unconvertible(f"h5py cannot read its type: {error}") from error
        raise


def _as_netcdf(value: Any) -> Any:
    """Undo how netCDF stores a single number, and the empty string."""
    if isinstance(value, h5py.Empty):
        return "" if value.dtype.kind in "SO" else []
    return value[0] if isinstance(value, np.ndarray) and value.shape == (1,) else value


class _JsonEncoder:
    """Turns one attribute's value into JSON, and records each change that this needs."""

    def __init__(
        self, owner: h5py.HLObject, path_of: Callable[[h5py.HLObject], str], *, keeps_nan: bool
    ) -> None:
        self._owner, self._path_of, self._keeps_nan = owner, path_of, keeps_nan
        self.changes: dict[str, None] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, str | bytes):
            return self.text(value)
        if isinstance(value, h5py.Empty):
            return None
        if isinstance(value, h5py.Reference):
            return self._reference(value)
        if isinstance(value, np.ndarray) and value.dtype.kind not in "biu":
            return [self.encode(item) for item in value]
        if value.dtype.names:
            return {name: self.encode(value[name]) for name in value.dtype.names}
        return self._scalar(value)

    def text(self, value: str | bytes) -> str:
        encoded = value if isinstance(value, bytes) else value.encode(errors="surrogateescape")
        try:
            return encoded.decode()
        except UnicodeDecodeError:
            self._note("bytes that are no UTF-8 are read as Latin-1")
            return encoded.decode("latin-1")

    def _scalar(self, value: Any) -> Any:
        kind = value.dtype.kind
        if kind in "biu":
            return value.tolist()
        if kind == "f":
            if math.isfinite(value) and float(value) == value:
                return float(value)
            if np.isfinite(value):
                self._note("a float of more than 64 bits is stored as text")
                return str(value)
            if self._keeps_nan:
                return float(value)
            self._note("JSON has no NaN or infinity, so they are stored as text")
            return float_as_json(float(value))
        if kind == "c":
            self._note("a complex number is stored as [real, imaginary]")
            return [self._scalar(value.real), self._scalar(value.imag)]
        if kind == "V":
            self._note("opaque bytes are stored in base64")
            return base64.standard_b64encode(value.tobytes()).decode()
        self._note("a date or a duration is stored as text")
        return str(value)

    def _reference(self, value: h5py.Reference) -> str | None:
        if isinstance(value, h5py.RegionReference):
            raise Unconvertible("JSON has no form for a reference to a region")
        self._note("a reference is stored as a path")
        try:
            return self._path_of(self._owner.file[value]) if value else None
        except (KeyError, ValueError) as error:
            raise Unconvertible("it refers to an object that has gone") from error

    def _note(self, change: str) -> None:
        self.changes[change] = None


def without_nan(value: Any) -> Any:
    """Return JSON with its NaN and infinities as text, for the readers that refuse them."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_nan, value))
    return float_as_json(value) if isinstance(value, float) else value


def float_as_json(value: float) -> float | str:
    """Return a float as Zarr writes one in its metadata."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"

"""Decides how each array of an inventory is stored: its type, fill value, chunks and attributes."""

from __future__ import annotations

import base64
import struct
import warnings
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from dask_sampling.convert import elements
from dask_sampling.convert.inventory import FoundArray
from dask_sampling.convert.options import ConversionOptions
from dask_sampling.convert.report import Note
from dask_sampling.formats import anndata
from dask_sampling.plan.request import Ints
from dask_sampling.write.zarr_metadata import ArrayFormat, Json, array_documents

_FILL = "_FillValue"


@dataclass(frozen=True)
class Design:
    array: FoundArray
    form: ArrayFormat
    #: About how much memory an item takes.
    itemsize: int
    documents: Json
    #: The objects to write, one a row, or ``None`` for all.
    objects: Ints | None
    changed: list[Note]


def strings_to_measure(array: FoundArray) -> list[str | None]:
    """Return the fields whose values decide the stored type."""
    dtype = array.contents.values.dtype
    if dtype.kind == "S" and anndata.is_marked_as_text(array.attributes):
        return [None]
    return elements.string_fields(dtype)


def design(
    array: FoundArray, measures: elements.Measures, options: ConversionOptions, *, netcdf: bool
) -> Design:
    contents, values = array.contents, array.contents.values
    dtype = elements.stored_dtype(values.dtype, measures)
    itemsize = elements.item_weight(dtype, measures)
    chunking = options.chunking(array.path, values.shape, dtype, itemsize, contents.chunks)
    unwritten = elements.converted(contents.fill, dtype)
    blank = elements.converted(elements.blank(values.dtype), dtype)
    mask = _mask(array.attributes.get(_FILL), dtype)
    fill: np.ndarray | None = _plain_nan(unwritten)
    # xarray reads format 2's fill value as "missing", so it is set only where that is meant.
    unmeant = netcdf or dtype.kind == "V" or elements.identical(unwritten, blank)
    if options.zarr_format == 2 and (unmeant or mask is not None):
        fill = mask
    absent = blank if fill is None and _reads_as_blank(dtype) else fill
    objects = None
    if absent is not None and elements.identical(absent, unwritten):
        objects = contents.objects_written(chunking)
    form = ArrayFormat(options.zarr_format, chunking, dtype, fill, options.compressors)
    attributes, changes = _attributes(array, form, mask)
    changes += _changes_of_type(measures)
    notes = [Note(array.origin, change) for change in changes]
    documents = array_documents(form, attributes, array.dimensions)
    return Design(array, form, itemsize, documents, objects, notes)


def _reads_as_blank(dtype: np.dtype) -> bool:
    """Tell whether zarr gives zeros for no fill value. It gives NaT, and "0" in a text field."""
    if dtype.names:
        return all(dtype[name].kind in "biufc" for name in dtype.names)
    return dtype.kind not in "mM"


def _mask(attribute: Any, dtype: np.dtype) -> np.ndarray | None:
    """Return the ``_FillValue`` attribute as an item of a numeric array, if it is one."""
    if dtype.kind not in "biufc" or attribute is None:
        return None
    try:
        numbers = [float(part) if isinstance(part, str) else part for part in np.ravel(attribute)]
        (number,) = [complex(*numbers)] if dtype.kind == "c" else numbers
        with warnings.catch_warnings(action="ignore"):
            mask = np.array(number).astype(dtype)
    except (TypeError, ValueError, OverflowError):
        return None
    return mask if dtype.kind in "fc" or mask == number else None


def _plain_nan(fill: np.ndarray) -> np.ndarray:
    """Return the item as it comes back from JSON, which has a word for only one NaN."""
    fill = fill.copy()
    if fill.dtype.kind in "fc":
        parts = fill.reshape(1).view(fill.real.dtype)
        parts[np.isnan(parts)] = np.nan
    return fill


def _attributes(
    array: FoundArray, form: ArrayFormat, mask: np.ndarray | None
) -> tuple[Json, list[str]]:
    attributes, changes = dict(array.attributes), []
    if _FILL in attributes and form.zarr_format == 3:
        if mask is None:
            attributes[f"hdf5{_FILL}"] = attributes.pop(_FILL)
            changes.append(f"xarray would refuse its {_FILL}, so that is named hdf5{_FILL}")
        else:
            attributes[_FILL] = _xarray_fill(mask)
    if members := _enum_members(array.contents.values.dtype):
        attributes.setdefault("hdf5_enum", members)
    return attributes, changes


def _enum_members(dtype: np.dtype) -> Json:
    if dtype.names:
        return {name: found for name in dtype.names if (found := _enum_members(dtype[name]))}
    members = h5py.check_enum_dtype(dtype) or {}
    return {str(name): int(number) for name, number in members.items()}


def _changes_of_type(measures: elements.Measures) -> list[str]:
    if None in measures:
        return [] if measures[None].are_utf8 else ["its strings are no UTF-8, so they stay bytes"]
    return ["the strings in its fields have a fixed length, that of the longest"] * bool(measures)


def _xarray_fill(fill: np.ndarray) -> Any:
    """Return a numeric ``_FillValue`` attribute in the form that xarray demands of format 3."""

    def packed(number: float) -> str:
        return base64.standard_b64encode(struct.pack("<d", number)).decode()

    item = fill.item()
    if fill.dtype.kind == "c":
        return [packed(item.real), packed(item.imag)]
    return packed(item) if fill.dtype.kind == "f" else item

"""What MATLAB, netCDF, loom, R and pandas mean by the arrays that they store.

None of their libraries is needed, and nothing is unpickled.
"""

from __future__ import annotations

import html
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dask_sampling.errors import FormatError
from dask_sampling.formats.node import Node
from dask_sampling.libraries import is_instance
from dask_sampling.plan.boxes import whole
from dask_sampling.tables.values import Labels, decoded, mapped

#: Turns stored values into labels. It may need their file to be open.
Decode = Callable[[Labels], Labels]

#: Where h5Seurat, loom and BIOM keep a column for each cell or sample.
COLUMN_GROUPS = ("meta.data", "col_attrs", "sample/metadata")
R_MISSING = -(2**31)

_NETCDF_MARKS = ("DIMENSION_LIST", "_Netcdf4Coordinates", "_Encoding")
_PANDAS_TIMES = re.compile(r"(datetime|timedelta)64(\[[mun]?s\])?")
_CHARACTER_REFERENCE = re.compile("&#[0-9]+;")


def decoder_of(array: Node, *, is_whole: bool) -> Decode | None:
    """Return what gives an array's labels, or one column's, if they are not the stored values."""
    attrs, source = array.attrs, array.leaf()
    _require_values(array)
    matlab, times = _attribute(array, "MATLAB_class"), _attribute(array, "value_type")
    item = getattr(array, "item", None)
    dataset = item if is_instance(item, "h5py", "Dataset") else None
    if matlab == "cell" and dataset is not None:
        return partial(_matlab_cells, str(array), dataset.file)
    if matlab == "char" and is_whole:
        return _matlab_rows
    is_netcdf = any(mark in attrs for mark in _NETCDF_MARKS)
    if is_netcdf and is_whole and source.dtype == "S1" and len(source.shape) > 1:
        return partial(_netcdf_characters, _attribute(array, "_Encoding"))
    if array.path.startswith(("col_attrs/", "row_attrs/")) and source.dtype.kind in "SO":
        return _loom_text
    if "transposed" in attrs and dataset is not None and _is_bit_field(dataset):
        return lambda values: values.astype(bool)
    if source.dtype == np.int64 and _PANDAS_TIMES.fullmatch(times):
        return lambda values: values.view(times if "[" in times else f"{times}[ns]")
    return None


def fill_values(array: Node) -> tuple[Any, ...]:
    """Return the values that an array's writer puts in place of a missing one."""
    if array.path.startswith("meta.data/") and array.leaf().dtype == np.int32:
        return (R_MISSING,)
    marks = (np.ravel(array.attrs.get(name, ())) for name in ("_FillValue", "missing_value"))
    fills = (decoded(mark).tolist() for mark in marks if mark.dtype.kind in "iufSU")
    return tuple(dict.fromkeys(fill for each in fills for fill in each if fill == fill))


def is_bare_dimension(array: Node) -> bool:
    return _attribute(array, "NAME").startswith("This is a netCDF dimension but not")


def _is_bit_field(dataset: Any) -> bool:
    """PyTables stores booleans so, and h5py reads them as bytes."""
    return type(dataset.id.get_type()).__name__ == "TypeBitfieldID"


def _require_values(array: Node) -> None:
    if is_bare_dimension(array):
        problem = "is a netCDF dimension, with no values. Name a variable."
    elif _attribute(array, "PSEUDOATOM") == "object":
        problem = (
            "is a pickle, as pandas stores text, and loading one could run code. If you trust the "
            "file, read it with pandas.read_hdf, and pass the column itself as labels."
        )
    elif "MATLAB_object_decode" in array.attrs:
        problem = (
            f"is a MATLAB {_attribute(array, 'MATLAB_class')} object, which only MATLAB can read. "
            "Save cellstr(labels) instead."
        )
    elif "MATLAB_empty" in array.attrs or ("transposed" in array.attrs and "shape" in array.attrs):
        problem = "stands for an empty array, so it holds no labels."
    else:
        return
    raise FormatError(f"{array} {problem}")


def _matlab_rows(units: Labels) -> Labels:
    """Each row of a ``char`` matrix is a label, padded with spaces. A vector has one a letter."""
    rows = units.reshape(len(units), -1).T
    rows = rows.T if len(rows) == 1 else rows
    width = 2 * rows.shape[1]
    stored = np.ascontiguousarray(rows, "<u2").view(f"S{width}").ravel()
    # NumPy drops the zeros at the end of bytes.
    return mapped(lambda text: _utf16(text.ljust(width, b"\0")).rstrip(" \0"), stored)


def _matlab_cells(name: str, file: Any, references: Labels) -> Labels:
    def label(reference: Any) -> object:
        item = file[reference]
        if "MATLAB_empty" in item.attrs:
            return None
        kind, shape = _text(item.attrs.get("MATLAB_class", "")), getattr(item, "shape", ())
        if kind == "char" and shape[1:] == (1,):
            return _utf16(item[()].astype("<u2").tobytes())
        if shape == (1, 1) and item.dtype.kind in "iuf":
            return item[0, 0].item()
        raise FormatError(
            f"Each cell of {name} must be a line of text or a number, but one is a {kind} of "
            f"size {shape[::-1]}. Save cellstr(labels) instead."
        )

    try:
        labels = np.fromiter(map(label, references.flat), object, references.size)
    except FormatError:
        raise
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise FormatError(f"{name} is corrupt: a cell cannot be read ({error}).") from error
    return labels if labels.size in references.shape else labels.reshape(references.shape)


def _netcdf_characters(encoding: str, characters: Labels) -> Labels:
    joined = np.ascontiguousarray(characters).view(f"S{characters.shape[-1]}")[..., 0]
    return decoded(joined, encoding or "utf-8")


def _loom_text(values: Labels) -> Labels:
    """loompy writes ASCII, with any other letter as in ``M&#252;ller``."""

    def unescaped(text: Any) -> Any:
        if not isinstance(text, str):
            return text
        return _CHARACTER_REFERENCE.sub(lambda found: html.unescape(found[0]), text)

    return mapped(unescaped, decoded(values))


@dataclass(frozen=True)
class PandasTable:
    """A DataFrame or a Series in the fixed format of ``pandas.HDFStore``."""

    node: Node
    #: Each column's name, the array that holds it, and its position there if it shares that.
    columns: list[tuple[str, str, int | None]]

    @classmethod
    def at(cls, group: Node) -> PandasTable | None:
        kind = "" if group.is_array else _attribute(group, "pandas_type")
        if kind == "series":
            return cls(group, [(_attribute(group, "name"), "values", None)])
        if kind != "frame" or not (names := _names_in(group, "axis0")):
            return None
        places = {
            name: (f"block{block}_values", position)
            for block in range(min(len(names), int(group.attrs.get("nblocks", 0))))
            for position, name in enumerate(_names_in(group, f"block{block}_items"))
        }
        if len(places) != len(names) or places.keys() != {*names}:
            return None
        return cls(group, [(name, *places[name]) for name in names])

    @property
    def names(self) -> list[str]:
        return [name for name, _, _ in self.columns]


def _names_in(group: Node, member: str) -> list[str]:
    array = group.child(member)
    if array is None or not array.is_array or "PSEUDOATOM" in array.attrs:
        return []
    source = array.source()
    names = source.read_box(whole(source.shape)).ravel()
    return list(map(str, decoded(names, _attribute(group, "encoding") or "utf-8").tolist()))


def _utf16(content: bytes) -> str:
    return content.decode("utf-16-le", "backslashreplace")


def _attribute(node: Node, name: str) -> str:
    return _text(node.attrs.get(name, ""))


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

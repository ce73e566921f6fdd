"""What MATLAB, netCDF, loom, R and pandas mean by the arrays that they store.

None of their libraries is needed, and nothing is unpickled.
"""

from __future__ import annotations

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from dask_sampling.errors import FormatError
from dask_sampling.formats.node import Node, attribute_text
from dask_sampling.libraries import is_instance
from dask_sampling.plan.boxes import whole
from dask_sampling.tables.anndata import column_at, table_along, table_at
from dask_sampling.tables.column import Column, Decode
from dask_sampling.tables.meaning import FILLS, fill_values, meaning_of, spelled
from dask_sampling.tables.table import ColumnKey, Table, part_of_array
from dask_sampling.tables.values import Labels, decoded, mapped

R_MISSING = -(2**31)
#: Where h5Seurat, loom and BIOM keep a column for each cell or sample, and the names of those.
_COLUMN_GROUPS = {
    "meta.data": "cell.names",
    "col_attrs": "col_attrs/CellID",
    "sample/metadata": "sample/ids",
}
_MOST_COLUMNS = 10_000
#: What AnnData and R call an array of codes, and the categories in the same group.
_CATEGORIES_BESIDE = {"codes": "categories", "values": "levels"}
#: Where other tools name the positions of a matrix: its path, the axis, and the names' path.
_NAMES = [
    (r"(.+)", 0, r"\1/barcodes"),  # Cell Ranger
    (r"(.+)", 1, r"\1/features/id"),  # Cell Ranger 3
    (r"(.+)", 1, r"\1/genes"),  # Cell Ranger 2
    (r"assays/[^/]+/(counts|data)", 0, "cell.names"),  # h5Seurat
    (r"(assays/[^/]+)/(counts|data)", 1, r"\1/features"),
    (r"sample/matrix", 0, "sample/ids"),  # BIOM
    (r"sample/matrix", 1, "observation/ids"),
    (r"observation/matrix", 0, "observation/ids"),
    (r"observation/matrix", 1, "sample/ids"),
]
_NAMES_OF_DENSE = [
    (r"matrix|layers/[^/]+", 0, "row_attrs/Accession"),  # loom
    (r"matrix|layers/[^/]+", 0, "row_attrs/Gene"),
    (r"matrix|layers/[^/]+", 1, "col_attrs/CellID"),
]

_NETCDF_MARKS = ("DIMENSION_LIST", "_Netcdf4Coordinates", "_Encoding")
_PANDAS_TIMES = re.compile(r"(datetime|timedelta)64(\[[mun]?s\])?")
_CHARACTER_REFERENCE = re.compile("&#[0-9]+;")


def column_in(node: Node, parent: Node, key: ColumnKey = None) -> Column | None:
    """Return the column that a node holds, or one of its array's, as its writer meant it."""
    found = column_at(node, parent) or _r_factor(node)
    if found is not None and key is not None:
        found = part_of_array(found.values, str(node), key)
    if found is None or not node.is_array:
        return found
    is_r_integer = node.path.startswith("meta.data/") and node.leaf().dtype == np.int32
    return replace(
        found,
        decode=_decoder_of(node, is_whole=found.part is None),
        fills=(R_MISSING,) if is_r_integer else fill_values(meaning_of(node)),
        # Fill values and categories are applied as each file is read, so those may differ.
        meaning={
            key: text
            for key, text in spelled_meaning(node, parent).items()
            if key not in FILLS and (key != "categories" or found.categories is None)
        },
    )


def spelled_meaning(node: Node, parent: Node) -> dict[str, str]:
    """Spell what an array's stored values mean. Codes mean their categories."""
    meaning = meaning_of(node)
    if node.is_array and node.leaf().dtype.kind in "iu" and node.leaf().shape:
        beside = _CATEGORIES_BESIDE.get(node.path.rpartition("/")[2])
        if beside and (stored := parent.child(beside)):
            categories = column_at(stored, parent)
        else:
            categories = (column := column_at(node, parent)) and column.categories
        if categories:
            meaning["categories"] = categories.read()
    return spelled(meaning)


def required_column(node: Node, parent: Node, key: ColumnKey = None) -> Column:
    """Return a column of a table or of an array, or the whole array."""
    table = any_table_at(node, parent)
    if table is not None and not (node.is_array and key is None):
        return table.column(key)
    if (found := column_in(node, parent, key)) is None:
        raise FormatError(f"{node} is not a dense array, so it holds no labels.")
    return found


def any_table_at(node: Node, parent: Node) -> Table | None:
    return table_at(node, parent) or PandasStore.at(node)


def _r_factor(group: Node) -> Column | None:
    levels, values = group.child("levels"), group.child("values")
    if not (levels and values and levels.is_array and values.is_array):
        return None
    names, codes = required_column(levels, group), required_column(values, group)
    if codes.values.dtype.kind not in "iu":
        return None
    return replace(codes, name=str(group), categories=names, decode=_from_zero)


def _from_zero(codes: Labels) -> Labels:
    # R counts from 1. Any other code below that becomes one that fits no category.
    wide = codes.astype(np.int64)
    return np.select([wide == R_MISSING, wide < 1], [-1, -R_MISSING], wide - 1)


def names_along(matrix: Node, root: Node, axis: int) -> Column | None:
    """Return the names of the cells or the genes along an axis of a matrix, if its file has any."""
    if table := table_along(matrix, root, axis):
        return table.row_names()
    for pattern, along, template in _NAMES_OF_DENSE if matrix.is_array else _NAMES:
        match = re.fullmatch(pattern, matrix.path) if along == axis else None
        if match and (names := root.child(match.expand(template))) and names.is_array:
            return column_in(names, root)
    return None


def coordinates_along(array: Node, root: Node, axis: int) -> Node | None:
    """Return the coordinate variable of an axis, in netCDF or in Zarr as xarray writes it."""
    path = dict(enumerate(array.dimensions())).get(axis)
    scale = root.child(path) if path else None
    return scale if scale and scale.is_array and not is_bare_dimension(scale) else None


class ColumnGroup(Table):
    """A group, or a compound array, in which another tool keeps a column for each cell."""

    def __init__(self, root: Node, group: Node, index: str) -> None:
        self._root, self._group, self._index, self.name = root, group, index, str(group)
        self._records = table_at(group, root) if group.is_array else None

    @classmethod
    def all_in(cls, root: Node) -> Iterator[ColumnGroup]:
        groups = ((root.child(path), index) for path, index in _COLUMN_GROUPS.items())
        return (cls(root, group, index) for group, index in groups if group is not None)

    @classmethod
    def at(cls, root: Node, path: str) -> ColumnGroup | None:
        group = root.child(path) if path in _COLUMN_GROUPS else None
        return cls(root, group, _COLUMN_GROUPS[path]) if group else None

    def titles(self) -> list[str]:
        return self._records.titles() if self._records else self._group.names(_MOST_COLUMNS)

    def column(self, key: ColumnKey) -> Column:
        if self._records:
            return self._records.column(key)
        title = self.titles()[self.position(key)]
        if (node := self._group.child(title)) is None:
            raise FormatError(f"The column {title!r} of {self.name} is missing.")
        return replace(required_column(node, self._group), title=title)

    def row_names(self) -> Column | None:
        names = self._root.child(self._index)
        return column_in(names, self._root) if names and names.is_array else None


def _decoder_of(array: Node, *, is_whole: bool) -> Decode | None:
    """Return what gives an array's labels, or one column's, if they are not the stored values."""
    attrs, source = array.attrs, array.leaf()
    _require_values(array)
    matlab, times = array.text("MATLAB_class"), array.text("value_type")
    item = array.library_object()
    dataset = item if is_instance(item, "h5py", "Dataset") else None
    if matlab == "cell" and dataset is not None:
        return partial(_matlab_cells, str(array), dataset.file)
    if matlab == "char" and is_whole:
        return _matlab_rows
    is_netcdf = any(mark in attrs for mark in _NETCDF_MARKS)
    if is_netcdf and is_whole and source.dtype == "S1" and len(source.shape) > 1:
        return partial(_netcdf_characters, array.text("_Encoding"))
    if array.path.startswith(("col_attrs/", "row_attrs/")) and source.dtype.kind in "SO":
        return _loom_text
    if "transposed" in attrs and dataset is not None and _is_bit_field(dataset):
        return methodcaller("astype", bool)
    if source.dtype == np.int64 and _PANDAS_TIMES.fullmatch(times):
        return methodcaller("view", times if "[" in times else f"{times}[ns]")
    return None


def is_bare_dimension(array: Node) -> bool:
    return array.text("NAME").startswith("This is a netCDF dimension but not")


def _is_bit_field(dataset: Any) -> bool:
    """PyTables stores booleans so, and h5py reads them as bytes."""
    return type(dataset.id.get_type()).__name__ == "TypeBitfieldID"


def _require_values(array: Node) -> None:
    if is_bare_dimension(array):
        problem = "is a netCDF dimension, with no values. Name a variable."
    elif array.text("PSEUDOATOM") == "object":
        problem = (
            "is a pickle, as pandas stores text, and loading one could run code. If you trust the "
            "file, read it with pandas.read_hdf, and pass the column itself as labels."
        )
    elif "MATLAB_object_decode" in array.attrs:
        problem = (
            f"is a MATLAB {array.text('MATLAB_class')} object, which only MATLAB can read. "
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
        kind, shape = attribute_text(item.attrs.get("MATLAB_class", "")), getattr(item, "shape", ())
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


@dataclass(eq=False)
class PandasStore(Table):
    """A DataFrame or a Series in the fixed format of ``pandas.HDFStore``."""

    name: str
    node: Node
    #: Each column's title, the array that holds it, and its position there if it shares that.
    places: list[tuple[str, str, int | None]]

    @classmethod
    def at(cls, group: Node) -> PandasStore | None:
        kind = "" if group.is_array else group.text("pandas_type")
        if kind == "series":
            return cls(str(group), group, [(group.text("name"), "values", None)])
        if kind != "frame" or not (titles := _names_in(group, "axis0")):
            return None
        places = {
            title: (f"block{block}_values", position)
            for block in range(min(len(titles), int(group.attrs.get("nblocks", 0))))
            for position, title in enumerate(_names_in(group, f"block{block}_items"))
        }
        if len(places) != len(titles) or places.keys() != {*titles}:
            return None
        return cls(str(group), group, [(title, *places[title]) for title in titles])

    def titles(self) -> list[str]:
        return [title for title, _, _ in self.places]

    def column(self, key: ColumnKey) -> Column:
        title, member, position = self.places[self.position(key)]
        if (block := self.node.child(member)) is None:
            raise FormatError(f"{self.node} is corrupt: its {member!r} is missing.")
        return replace(required_column(block, self.node, position), title=title)

    def row_names(self) -> Column | None:
        index = self.node.child("axis1") or self.node.child("index")
        is_plain = index is not None and index.text("kind") in ("string", "integer")
        return Column(str(index), index.source()) if index and is_plain else None


def _names_in(group: Node, member: str) -> list[str]:
    array = group.child(member)
    if array is None or not array.is_array or "PSEUDOATOM" in array.attrs:
        return []
    source = array.source()
    names = source.read_box(whole(source.shape)).ravel()
    return list(map(str, decoded(names, group.text("encoding") or "utf-8").tolist()))


def _utf16(content: bytes) -> str:
    return content.decode("utf-16-le", "backslashreplace")

"""Where AnnData keeps things, in each layout that it has had, and how it marks them.

Nothing here reads values, and anndata itself is never imported.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_sampling.errors import FormatError
from dask_sampling.formats.node import Node
from dask_sampling.plan.request import Shape
from dask_sampling.sources.source import ArraySource

MATRIX, OBS, VAR, UNS = "X", "obs", "var", "uns"
#: The group in which MuData keeps an AnnData for each modality.
MODALITIES = "mod"
RAW, RAW_VAR = "raw", "raw/var"
#: The tables that count the leading axes of a part. A slash stands for every member of a group.
_AXES = {
    MATRIX: (OBS, VAR),
    OBS: (OBS,),
    VAR: (VAR,),
    "layers/": (OBS, VAR),
    "obsm/": (OBS,),
    "obsp/": (OBS, OBS),
    "varm/": (VAR,),
    "varp/": (VAR, VAR),
    "raw/X": (OBS, RAW_VAR),
    RAW_VAR: (RAW_VAR,),
    "raw/varm/": (RAW_VAR,),
}
TABLE_OF_GENES = {MATRIX: VAR, "raw/X": RAW_VAR}
UNNAMED_INDEX = "_index"
#: The arrays of a sparse matrix's group.
SPARSE_MEMBERS = ("data", "indices", "indptr")

_ENCODING, _INDEX, _COLUMN_ORDER = "encoding-type", "_index", "column-order"
_MOST_MODALITIES = 100
# The encodings that anndata has had at version 0.2.0 since 0.8. All others are at 0.1.0.
_SECOND_VERSION = (
    "array",
    "string-array",
    "string",
    "numeric-scalar",
    "dataframe",
    "categorical",
    "rec-array",
)

Attributes = dict[str, Any]


def sparse_format(node: Node) -> str | None:
    """Return ``"csr"`` or ``"csc"`` for a group that is a sparse matrix, in either spelling."""
    if node.is_array:
        return None
    for key in (_ENCODING, "h5sparse_format"):
        if (text := _text(node.attrs.get(key, ""))) in ("csr", "csc", "csr_matrix", "csc_matrix"):
            return text[:3]
    return None


def is_other_element(group: Node) -> bool:
    """Tell whether a group is marked as something that is neither CSR, CSC nor a mere folder."""
    return encoding_of(group) not in ("", "dict", "csr", "csc", "csr_matrix", "csc_matrix")


def encoding_of(node: Node) -> str:
    return _text(node.attrs.get(_ENCODING, ""))


def sparse_shape(group: Node) -> Shape:
    """Return the shape that a sparse matrix's group declares, in either spelling."""
    declared = group.attrs.get("shape", group.attrs.get("h5sparse_shape"))
    shape = np.asarray(declared)
    if shape.shape != (2,) or shape.dtype.kind not in "iu" or (shape < 0).any():
        raise FormatError(
            f"{group} is a corrupt sparse matrix: its shape attribute is {declared!r}, not two "
            "lengths. Write it again."
        )
    return tuple(shape.tolist())


@dataclass(frozen=True)
class ColumnArrays:
    """The arrays that make up a column. ``name`` is for messages.

    With ``categories``, the values are positions in them, and -1 is missing. ``mask`` is true for
    missing values.
    """

    name: str
    values: ArraySource
    #: The field of ``values`` that is the column, if they are a compound array.
    field: str | None = None
    categories: ColumnArrays | None = None
    ordered: bool = False
    mask: ArraySource | None = None
    #: How pandas shows masked text: ``"NA"`` or ``"NaN"``, if the file says.
    na_value: str = ""
    #: What its table calls it.
    title: str = ""


def column_at(node: Node, parent: Node) -> ColumnArrays | None:
    """Return the column that a node holds, or ``None`` for any other group."""
    if node.is_array:
        column = ColumnArrays(str(node), _with_rows(node))
        target = _linked_categories(node, parent)
        return column if target is None else _categorical(column, target, ordered_by=target)
    if (codes := node.child("codes")) and (categories := node.child("categories")):
        return _categorical(ColumnArrays(str(node), _with_rows(codes)), categories, ordered_by=node)
    if (values := node.child("values")) and (mask := node.child("mask")):
        stored, missing = _with_rows(values), _with_rows(mask)
        if missing.shape == stored.shape:
            na_value = _text(node.attrs.get("na-value", ""))
            return ColumnArrays(str(node), stored, mask=missing, na_value=na_value)
    return None


def _with_rows(node: Node) -> ArraySource:
    if not node.is_array or not (source := node.source()).shape:
        raise FormatError(f"{node} has no rows, so it holds no labels.")
    return source


def _linked_categories(node: Node, parent: Node) -> Node | None:
    """Follow the link from an array of codes to its categories, as anndata 0.7 wrote it."""
    link: Any = node.attrs.get("categories")
    if link is None or _INDEX not in parent.attrs:
        return None
    # Zarr has a path from the table, and HDF5 an object reference.
    path = link if isinstance(link, str) else getattr(node, "item").file[link].name  # noqa: B009
    if (target := parent.child(path)) is None:
        raise FormatError(f"{node} is corrupt: its categories, {path!r}, are missing.")
    return target


def _categorical(codes: ColumnArrays, categories: Node, ordered_by: Node) -> ColumnArrays:
    names = column_at(categories, categories)
    if names is None:
        raise FormatError(f"{categories} is corrupt: it should be an array of categories.")
    return replace(codes, categories=names, ordered=bool(ordered_by.attrs.get("ordered", False)))


@dataclass(frozen=True)
class StoredTable:
    """A table: an AnnData dataframe group, or a compound array with ``uns`` beside it or not."""

    node: Node
    names: list[str]
    index: str | None
    uns: Node | None = None

    @classmethod
    def at(cls, node: Node, parent: Node) -> StoredTable | None:
        if node.is_array:
            fields = list(node.leaf().dtype.names or ())
            is_old_anndata = node.path.rpartition("/")[2] in (OBS, VAR)
            uns = parent.child(UNS) if is_old_anndata else None
            return cls(node, fields, None, uns) if fields else None
        if _INDEX not in node.attrs:
            return None
        names = np.array(node.attrs.get(_COLUMN_ORDER, ()), object).ravel()
        return cls(node, list(map(_text, names)), _text(node.attrs[_INDEX]))

    @property
    def index_and_names(self) -> list[str]:
        # Before anndata 0.7, the index is the first field.
        index = self.names[0] if self.index is None else self.index
        return list(dict.fromkeys([index, *self.names]))

    def index_column(self) -> ColumnArrays:
        return self.column(self.index_and_names[0])

    def column(self, name: str) -> ColumnArrays:
        return replace(self._column(name), title=name)

    def _column(self, name: str) -> ColumnArrays:
        if self.node.is_array:
            column = ColumnArrays(f"{name!r} of {self.node}", self.node.source(), name)
            # Before anndata 0.7, a field of codes has its categories in uns.
            categories = self.uns and self.uns.child(f"{name}_categories")
            if categories is None or column.values.dtype[name].kind not in "iu":
                return column
            return _categorical(column, categories, ordered_by=categories)
        node = self.node.child(name)
        if node is None or (found := column_at(node, self.node)) is None:
            raise FormatError(
                f"The column {name!r} of {self.node} is missing, or of an unknown encoding."
            )
        return found


def obs_of(root: Node) -> StoredTable | None:
    """Return the table of observations, if the root is that of an AnnData file."""
    obs = root.child(OBS)
    return None if obs is None else StoredTable.at(obs, root)


def var_of(root: Node) -> StoredTable | None:
    var = root.child(VAR)
    return None if var is None else StoredTable.at(var, root)


def anndata_in(group: Node) -> Node | None:
    """Return a group that is an AnnData, or the only modality of a MuData."""
    if not (modalities := modalities_of(group)):
        return group if obs_of(group) else None
    return group.child(modalities[0]) if len(modalities) == 1 else None


def modalities_of(group: Node) -> list[str]:
    """Return the paths of the AnnData in a MuData."""
    folder = group.child(MODALITIES) if encoding_of(group) == "MuData" else None
    return [f"{MODALITIES}/{name}" for name in folder.names(_MOST_MODALITIES)] if folder else []


def genes_of(matrix: Node, root: Node) -> ColumnArrays | None:
    """Return the names of the columns of ``X``, of a layer or of ``raw``."""
    match = re.fullmatch(r"(|.*/)(?:layers/[^/]+|(raw\.|)X)", matrix.path)
    var = match and root.child(f"{match[1]}{match[2] or ''}{VAR}")
    table = var and StoredTable.at(var, root)
    return table.index_column() if table else None


def cells_of(part: Node, root: Node) -> ColumnArrays | None:
    """Return the names of the rows of ``X``, or of another part that has a row for each cell."""
    group, path = split_path(part.path)
    obs = root.child(f"{group}/{OBS}".strip("/")) if part.path.endswith(path) else None
    table = obs and StoredTable.at(obs, root)
    return table.index_column() if table else None


def axes_of(path: str) -> tuple[str, ...]:
    """Return the tables that count a part's leading axes. Any other path has none."""
    *groups, _ = keys_of(path)
    return _AXES.get(path) or _AXES.get(f"{'/'.join(groups)}/", ())


def holds_aligned(path: str) -> bool:
    """Tell whether a group, such as ``obsm`` or ``raw``, has parts that `axes_of` knows."""
    return path == RAW or f"{path}/" in _AXES


def keys_of(path: str) -> list[str]:
    """Split a part's path into its groups and its name, which may hold slashes."""
    return path.split("/", 2 if path.startswith(f"{RAW}/") else 1)


def split_path(path: str) -> tuple[str, str]:
    """Split the path of a part for each cell after that of its AnnData. No part means ``X``."""
    part = r"X|raw/X|(?:layers|obsm|obs)/[^/]+"
    match = re.fullmatch(rf"(?:(.*?)/)??({part})", path.strip("/"))
    return (match[1] or "", match[2]) if match else (path.strip("/"), MATRIX)


def is_nothing(node: Node) -> bool:
    return encoding_of(node) == "null"


def is_old_graph(node: Node) -> bool:
    """Tell the matrices that ``uns`` held before there was ``obsp``."""
    if not node.path.endswith(("neighbors/distances", "neighbors/connectivities")):
        return False
    return len(node.leaf().shape) == 2 if node.is_array else sparse_format(node) is not None


def is_marked_as_text(attributes: Mapping[str, Any]) -> bool:
    """Tell whether an array's bytes are text. anndata decodes those in HDF5, but not in Zarr."""
    return attributes.get(_ENCODING) in ("string", "string-array")


def is_link_to_categories(attribute: str) -> bool:
    """Tell whether a reference under this name is, in Zarr, a path from its array's own group."""
    return attribute == "categories"


@dataclass(frozen=True)
class EncodedGroup:
    """A group to write: its attributes, and its arrays by name."""

    attributes: Attributes
    members: dict[str, np.ndarray]


def categorical_group(codes: np.ndarray, categories: np.ndarray, *, ordered: bool) -> EncodedGroup:
    attributes = _encoding("categorical") | {"ordered": ordered}
    return EncodedGroup(attributes, {"categories": categories, "codes": codes})


def nullable_group(values: np.ndarray, mask: np.ndarray, na_value: str) -> EncodedGroup:
    kind = {"b": "boolean", "i": "integer", "u": "integer"}.get(values.dtype.kind, "string-array")
    attributes = _encoding(f"nullable-{kind}") | ({"na-value": na_value} if na_value else {})
    return EncodedGroup(attributes, {"values": values, "mask": mask})


def group_attributes(path: str) -> Attributes:
    return _encoding({"/": "anndata", RAW: "raw"}.get(path, "dict"))


def null_attributes() -> Attributes:
    return _encoding("null")


def array_attributes(dtype: np.dtype, ndim: int) -> Attributes:
    is_text = dtype.kind in "OTU"
    if dtype.names:
        return _encoding("rec-array")
    if ndim:
        return _encoding("string-array" if is_text else "array")
    return _encoding("string" if is_text else "numeric-scalar")


def table_attributes(index: str, columns: np.ndarray) -> Attributes:
    return _encoding("dataframe") | {_INDEX: index, _COLUMN_ORDER: columns}


def sparse_attributes(format: str, shape: Iterable[int]) -> Attributes:
    """Return the attributes of a ``"csr"`` or ``"csc"`` matrix's group."""
    return _encoding(f"{format}_matrix") | {"shape": list(shape)}


def _encoding(kind: str) -> Attributes:
    return {_ENCODING: kind, "encoding-version": "0.2.0" if kind in _SECOND_VERSION else "0.1.0"}


def _text(value: object) -> str:
    # Other languages' writers store text as bytes, or as an array of one string.
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

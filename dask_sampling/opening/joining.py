"""What arrays say about themselves, and whether those that are to be joined say the same."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from dask_sampling.errors import Argument, FormatError, Message, warn
from dask_sampling.formats.anndata import ColumnArrays, genes_of
from dask_sampling.formats.node import Node
from dask_sampling.plan.boxes import whole
from dask_sampling.plan.request import Ints, Request, Shape
from dask_sampling.sources.source import Leaf

#: The attributes that say how values are stored. To lack one says something too.
_PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
_MEANING = (*_PACKING, "units", "calendar", "flag_values", "flag_meanings")
#: Where other tools name a matrix's features: its path, their axis, and their path.
_FEATURES = [
    (r"(.+)", 1, r"\1/features/id"),  # Cell Ranger 3
    (r"(.+)", 1, r"\1/genes"),  # Cell Ranger 2
    (r"(assays/[^/]+)/(counts|data)", 1, r"\1/features"),  # h5Seurat
    (r"sample/matrix", 1, "observation/ids"),  # BIOM
    (r"observation/matrix", 1, "sample/ids"),
    (r"matrix|layers/[^/]+", 0, "row_attrs/Accession"),  # loom
    (r"matrix|layers/[^/]+", 0, "row_attrs/Gene"),
]
# xarray gives every float the fill value NaN, in one of these spellings. That hides no value.
_NOTHING = ("None", "nan", "'NaN'", "'AAAAAAAA+H8='")
_USE_XARRAY = "To decode and align them, open the files with xarray.open_mfdataset."
_JOIN = Argument("join", "inner", wording='subset with join="inner"')


@dataclass(frozen=True)
class Description:
    """What the file of the array ``name`` says about it."""

    name: str
    #: Packing, units and the names of dimensions.
    facts: Mapping[str, str] = field(default_factory=dict)
    coordinates: Mapping[int, ColumnArrays] = field(default_factory=dict)
    #: The names of the genes, under the axis that counts them.
    genes: Mapping[int, ColumnArrays] = field(default_factory=dict)

    @property
    def says_anything(self) -> bool:
        return bool(self.facts or self.coordinates or self.genes)

    @classmethod
    def of(cls, node: Node, root: Node, shape: Shape, joined: int = 0) -> Description:
        """Describe all but the axis that is ``joined``. ``root`` is that of the whole file."""
        facts, coordinates = _meaning(node), {}
        for axis, path in enumerate(node.dimensions()):
            if axis == joined or not path:
                continue
            facts[f"dimension {axis}"] = title = repr(posixpath.basename(path))
            if (scale := root.child(path)) is not None and _holds_coordinates(scale):
                coordinates[axis] = ColumnArrays(title, scale.source())
                facts |= {f"{key} of {title}": text for key, text in _meaning(scale).items()}

        def fitting(found: Mapping[int, ColumnArrays]) -> dict[int, ColumnArrays]:
            others = {axis: (length,) for axis, length in enumerate(shape) if axis != joined}
            return {at: each for at, each in found.items() if each.values.shape == others.get(at)}

        return cls(str(node), facts, fitting(coordinates), fitting(_genes(node, root)))


def _meaning(node: Node) -> dict[str, str]:
    attrs = node.attrs
    found = {key: attrs[key] for key in attrs if key in _MEANING}
    if "_ARRAY_DIMENSIONS" in attrs:  # In Zarr 2, xarray keeps this as the array's own.
        found.setdefault("_FillValue", node.document.get("fill_value"))
    facts = {key: _spelled(value) for key, value in found.items()}
    if node.is_array and (marks := node.leaf().dtype.metadata) and "enum" in marks:
        facts["enumeration"] = repr(sorted(marks["enum"].items()))
    return {key: text for key, text in facts.items() if text not in _NOTHING}


def packing_of(attrs: Mapping[str, Any]) -> dict[str, str]:
    """Spell the attributes that give stored values their meaning, to compare them."""
    return {key: _spelled(attrs[key]) for key in attrs if key in _MEANING}


def _spelled(value: Any) -> str:
    items = as_text(np.asarray(value).ravel()).tolist()
    return ", ".join(f"{each:.15g}" if isinstance(each, float) else repr(each) for each in items)


def _holds_coordinates(scale: Node) -> bool:
    return scale.is_array and "netCDF dimension but not" not in str(scale.attrs.get("NAME"))


def _genes(node: Node, root: Node) -> dict[int, ColumnArrays]:
    if genes := genes_of(node, root):
        return {1: genes}
    for pattern, axis, template in _FEATURES:
        match = re.fullmatch(pattern, node.path) if node.is_array != bool(axis) else None
        if match and (names := root.child(match.expand(template))) and names.is_array:
            return {axis: ColumnArrays("features", names.source())}
    return {}


class Agreement:
    """Holds the arrays of a join against the first. Each kind of doubt is voiced once."""

    def __init__(self, first: Description) -> None:
        self._first, self._read_first = first, cache(read_index)
        self._voiced: set[object] = set()

    def check(self, other: Description) -> None:
        """Warn if an array's stored values mean something else than the first one's."""
        first = self._first
        for key in sorted({*first.facts, *other.facts}):
            ours, theirs = first.facts.get(key), other.facts.get(key)
            if ours != theirs and (key in _PACKING or None not in (ours, theirs)):
                self._doubt(
                    key,
                    f"{first.name} has {key} {ours or 'unset'}, but {other.name} has "
                    f"{theirs or 'it unset'}. Their stored values are joined as they are. "
                    f"{_USE_XARRAY}",
                )
        for axis in first.coordinates.keys() & other.coordinates.keys():
            scale = first.coordinates[axis]
            # Labels for these axes may lie as each file does, so nothing is moved.
            if not _same(self._read_first(scale), read_index(other.coordinates[axis])):
                self._doubt(
                    axis,
                    f"{first.name} and {other.name} differ in their coordinates of {scale.name}, "
                    f"and are joined by position all the same. {_USE_XARRAY}",
                )

    def gene_order(self, other: Description, axis: int) -> Ints | slice:
        """Return the index that puts an axis in the order of the first array's genes."""
        if axis not in self._first.genes or axis not in other.genes:
            return slice(None)
        ours, theirs = self._read_first(self._first.genes[axis]), read_index(other.genes[axis])
        if _same(ours, theirs):
            return slice(None)
        subject = f"{self._first.name} and {other.name} differ in their genes"
        refusal = Message(f"{subject}. Leave one out or, for AnnData, use ", _JOIN, ".")
        if (order := match_names(as_text(ours), as_text(theirs), refusal)) is not None:
            return order
        self._doubt("genes", f"{subject}, and are joined by position, as if renamed.")
        return slice(None)

    def _doubt(self, kind: object, message: str) -> None:
        if kind not in self._voiced:
            self._voiced.add(kind)
            warn(message)


def _same(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.dtype.kind == theirs.dtype.kind == "f":
        narrow = min(ours.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)
        return np.array_equal(ours.astype(narrow), theirs.astype(narrow), equal_nan=True)
    return np.array_equal(ours, theirs) or np.array_equal(as_text(ours), as_text(theirs))


def match_names(wanted: np.ndarray, found: np.ndarray, refusal: str) -> Ints | None:
    """Return where each wanted name is, if the names that are found are those in some order.

    ``None`` says that they may be the same things in the same order, with some or all renamed.
    """
    if len(wanted) == len(found):
        places = places_of(wanted, found)
        if len(np.unique(places[places >= 0])) == len(found):
            return places
        if ((places < 0) | (wanted == found)).all():
            return None
    raise FormatError(refusal)


def places_of(wanted: np.ndarray, found: np.ndarray) -> Ints:
    """Return the position of each wanted name among those found, or -1."""
    position = {name: at for at, name in enumerate(found.tolist())}
    return np.array([position.get(name, -1) for name in wanted.tolist()], np.int64)


def read_index(column: ColumnArrays, rows: Ints | None = None) -> np.ndarray:
    """Read a column that has no gaps: all of it, or some ascending rows."""
    source = column.values
    if rows is not None and isinstance(source, Leaf):
        values: np.ndarray = source.read(Request((rows,), (1,)))[:, 0]
    else:
        values = source.read_box(whole(source.shape))[... if rows is None else rows]
    values = values if column.field is None else values[column.field]
    return values if column.categories is None else read_index(column.categories)[values]


def as_text(values: np.ndarray) -> np.ndarray:
    """Return any kind of text as ``str`` objects. Bytes that are not UTF-8 stay as they are."""
    if values.dtype.kind not in "OSTU":
        return values
    items = values.ravel().tolist()
    try:
        texts = [item.decode() if type(item) is bytes else item for item in items]
    except UnicodeDecodeError:
        return values
    return np.fromiter(texts, object, len(texts)).reshape(values.shape)

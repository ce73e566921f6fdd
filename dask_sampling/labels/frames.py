"""Columns and tables inside array files, AnnData's in each of its three layouts among them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_sampling.choose.coding import Coded
from dask_sampling.errors import FormatError
from dask_sampling.formats.hierarchy import Node
from dask_sampling.formats.source import ArraySource, join_rows
from dask_sampling.labels.values import Labels, decoded, expand
from dask_sampling.storage.location import Location

_PIECE_BYTES = 32 << 20


@dataclass(frozen=True)
class StoredColumn:
    """An array, or one ``part`` of it: a field's name, or a position along its last axis.

    With ``categories``, the array holds positions in them. ``mask`` is true for missing values.
    """

    name: str
    source: ArraySource
    part: str | int | None = None
    categories: Labels | None = None
    ordered: bool = False
    mask: ArraySource | None = None
    #: How pandas shows masked text: ``"NA"`` or ``"NaN"``, if the file says.
    na_value: str = ""
    #: What its table calls it.
    title: str = ""
    #: The files that ``categories`` were read from.
    category_files: tuple[Location, ...] = ()

    @property
    def is_plain(self) -> bool:
        """Whether the stored values are the labels."""
        whole = self.part is None and self.categories is None and self.mask is None
        return whole and self.source.dtype.kind in "biuf"

    def locations(self) -> list[Location]:
        """Return every file that holds a part of the column, wherever links have led."""
        masks = [] if self.mask is None else self.mask.locations()
        return [*self.source.locations(), *masks, *self.category_files]

    def pick(self, rows: Labels) -> Labels:
        """Return this column's part of some rows of the source."""
        if self.part is None:
            return rows
        return np.array(rows[self.part] if isinstance(self.part, str) else rows[..., self.part])

    def stored(self) -> Labels:
        """Read the values as they are stored, holding little of any other field at a time."""
        source = self.source
        length, unit = source.shape[0], source.block_unit()[0]
        step = unit * max(1, _PIECE_BYTES // max(1, source.nbytes((unit, *source.shape[1:]))))
        others = tuple(slice(0, size) for size in source.shape[1:])
        starts = range(0, max(length, 1), step)
        boxes = [(slice(start, min(start + step, length)), *others) for start in starts]
        values: Labels = join_rows([self.pick(source.read_box(box)) for box in boxes])
        return values

    def labels(self) -> Labels:
        values = self.stored()
        if self.categories is not None:
            return expand(Coded(self.categories, self._positions(values, len(self.categories))))
        values = decoded(values)
        missing = None if self.mask is None else StoredColumn(self.name, self.mask).stored()
        if missing is not None and missing.any():
            values = values.astype(object)
            values[missing.astype(bool)] = None
        return values

    def _positions(self, codes: Labels, count: int) -> Labels:
        if codes.dtype.kind not in "iu" or (codes.size and codes.max() >= count):
            raise FormatError(
                f"{self.name} is corrupt: its codes do not fit its {count} categories. To sample "
                "by the codes themselves, read their array with open_array."
            )
        # A code of -1 means missing, and would otherwise select the last category.
        positions = codes.astype(np.min_scalar_type(-count - 1))
        positions[codes < 0] = count
        return positions


def text_attribute(node: Node, name: str) -> str:
    value = node.attrs.get(name, "")
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def column_at(node: Node, parent: Node) -> StoredColumn | None:
    """Return the column that a node holds, or ``None`` for any other group."""
    if node.is_array:
        column = StoredColumn(str(node), _with_rows(node))
        target = _linked_categories(node, parent)
        return column if target is None else _categorical(column, target, ordered_by=target)
    if (codes := node.child("codes")) and (categories := node.child("categories")):
        return _categorical(StoredColumn(str(node), _with_rows(codes)), categories, ordered_by=node)
    if (values := node.child("values")) and (mask := node.child("mask")):
        column = StoredColumn(str(node), _with_rows(values), mask=_with_rows(mask))
        if column.mask is not None and column.mask.shape == column.source.shape:
            return replace(column, na_value=text_attribute(node, "na-value"))
    return None


def _with_rows(node: Node) -> ArraySource:
    if not node.is_array or not (source := node.source()).shape:
        raise FormatError(f"{node} has no rows, so it holds no labels.")
    return source


def _linked_categories(node: Node, parent: Node) -> Node | None:
    """Follow the link from an array of codes to its categories, as anndata 0.7 wrote it."""
    link: Any = node.attrs.get("categories")
    if link is None or "_index" not in parent.attrs:
        return None
    # Zarr has a path from the table, and HDF5 an object reference.
    path = link if isinstance(link, str) else getattr(node, "item").file[link].name  # noqa: B009
    if (target := parent.child(path)) is None:
        raise FormatError(f"{node} is corrupt: its categories, {path!r}, are missing.")
    return target


def _categorical(codes: StoredColumn, categories: Node, ordered_by: Node) -> StoredColumn:
    names = column_at(categories, categories)
    if names is None:
        raise FormatError(f"{categories} is corrupt: it should be an array of categories.")
    values = names.labels()
    return replace(
        codes,
        categories=values.astype(object) if values.dtype.kind == "U" else values,
        ordered=bool(ordered_by.attrs.get("ordered", False)),
        category_files=tuple(names.locations()),
    )


@dataclass(frozen=True)
class Frame:
    """A table: an AnnData dataframe group, or a compound array with ``uns`` beside it or not."""

    node: Node
    names: list[str]
    index: str | None
    uns: Node | None = None

    @classmethod
    def at(cls, node: Node, parent: Node) -> Frame | None:
        if node.is_array:
            fields = list(node.source().dtype.names or ())
            is_old_anndata = node.path.rpartition("/")[2] in ("obs", "var")
            uns = parent.child("uns") if is_old_anndata else None
            return cls(node, fields, None, uns) if fields else None
        if "_index" not in node.attrs:
            return None
        names = decoded(np.array(node.attrs.get("column-order", ()), object).ravel())
        return cls(node, list(map(str, names)), text_attribute(node, "_index"))

    def column(self, name: str) -> StoredColumn:
        return replace(self._column(name), title=name)

    def _column(self, name: str) -> StoredColumn:
        if self.node.is_array:
            column = StoredColumn(f"{name!r} of {self.node}", self.node.source(), name)
            # Before anndata 0.7, a field of codes has its categories in uns.
            categories = self.uns and self.uns.child(f"{name}_categories")
            if categories is None or column.source.dtype[name].kind not in "iu":
                return column
            return _categorical(column, categories, ordered_by=categories)
        node = self.node.child(name)
        if node is None or (found := column_at(node, self.node)) is None:
            raise FormatError(
                f"The column {name!r} of {self.node} is missing, or of an unknown encoding."
            )
        return found


def inside_wrapper(root: Node) -> Node:
    """Return the store in a zip that holds nothing but its folder, and any other root as it is."""
    if root.location.archive and not root.is_array:
        names = [name for name in root.names(4) if name != "__MACOSX"]
        if len(names) == 1 and (child := root.child(names[0])) and not child.is_array:
            return child
    return root


def obs_of(root: Node) -> Frame | None:
    """Return the table of observations, if the root is that of an AnnData file."""
    obs = root.child("obs")
    return None if obs is None else Frame.at(obs, root)

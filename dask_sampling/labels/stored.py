"""Finding and reading the labels that a caller names inside an array file, or in an open array."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import numpy as np

from dask_sampling.choose.coding import Coded
from dask_sampling.errors import Argument, FormatError, Message, UnknownNameError
from dask_sampling.formats.anndata import ColumnArrays, StoredTable, column_at, obs_of
from dask_sampling.formats.hierarchy import find_array, inside_wrapper, survey
from dask_sampling.formats.node import Node
from dask_sampling.formats.source import ArraySource
from dask_sampling.labels.columns import Column, checked_position, matches, position_of
from dask_sampling.labels.values import Labels, decoded, expand
from dask_sampling.plan.answers import join
from dask_sampling.plan.boxes import whole
from dask_sampling.storage.location import Location

_PIECE_BYTES = 32 << 20
_BRACKETED = re.compile(r"""(.*?)\[['"]?(.+?)['"]?\]""", re.DOTALL)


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

    @classmethod
    def of(cls, arrays: ColumnArrays) -> StoredColumn:
        """Read a column's categories, so that it stays valid after its file has closed."""
        column = cls(
            arrays.name,
            arrays.values,
            arrays.field,
            ordered=arrays.ordered,
            mask=arrays.mask,
            na_value=arrays.na_value,
            title=arrays.title,
        )
        if arrays.categories is None:
            return column
        names = cls.of(arrays.categories)
        values = names.labels()
        categories = values.astype(object) if values.dtype.kind == "U" else values
        return replace(column, categories=categories, category_files=tuple(names.locations()))

    @property
    def is_plain(self) -> bool:
        """Whether the stored values are the labels."""
        is_whole = self.part is None and self.categories is None and self.mask is None
        return is_whole and self.source.dtype.kind in "biuf"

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
        others = whole(source.shape[1:])
        starts = range(0, max(length, 1), step)
        boxes = [(slice(start, min(start + step, length)), *others) for start in starts]
        values: Labels = join([self.pick(source.read_box(box)) for box in boxes])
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


def find_column(root: Node, column: Column) -> StoredColumn:
    """Return an ``obs`` column, a dataset, ``table[field]``, or a part of the only array."""
    if root.is_array:
        return _part_of(root, root, column)
    if root.location.archive and root.child("xl/worksheets"):
        raise FormatError(f"{root} is an Excel workbook. Save the sheet as CSV.")
    store = inside_wrapper(root)
    frame = StoredTable.at(store, store) or obs_of(store)
    if isinstance(column, str) and not (frame and column in frame.names):
        for group in (root, store):
            if found := _at_path(group, column):
                return found
    if frame is not None and (not isinstance(column, str) or _is_bare(column, frame)):
        return _in_table(frame, column)
    return _in_only_array(root, column)


def part_of_array(source: ArraySource, name: str, column: Column) -> StoredColumn:
    """Return an array, one of its fields, or one column of a matrix."""
    fields = source.dtype.names
    if column is None:
        return StoredColumn(name, source)
    if fields:
        field = fields[position_of(column, fields, name)]
        return StoredColumn(name, source, field, title=field)
    if isinstance(column, str) or len(source.shape) > 2:
        raise UnknownNameError(
            Message(
                f"{name} is one array, with no column {column!r}. Leave ",
                Argument("column"),
                " out.",
            )
        )
    if len(source.shape) == 1:
        checked_position(column, 1, name)
        return StoredColumn(name, source)
    position = checked_position(column, source.shape[1], name)
    return StoredColumn(name, source, position, title=str(position))


def _column_at(node: Node, parent: Node) -> StoredColumn | None:
    arrays = column_at(node, parent)
    return None if arrays is None else StoredColumn.of(arrays)


def _in_table(table: StoredTable, column: Column) -> StoredColumn:
    name = table.names[position_of(column, table.names, str(table.node))]
    return StoredColumn.of(table.column(name))


def _is_bare(column: str, frame: StoredTable) -> bool:
    return "/" not in column or bool(matches(column, frame.names))


def _at_path(group: Node, path: str) -> StoredColumn | None:
    above, _, last = path.rstrip("/").rpartition("/")
    parent = group.child(above) if above else group
    if (node := group.child(path)) is not None:
        if StoredTable.at(node, group) and not node.is_array:
            return _part_of(node, group, None)
        return _column_at(node, parent or group)
    if bracketed := _BRACKETED.fullmatch(path):
        above, last = bracketed.groups()
    table = group.child(above) if above else None
    if table is None or not (table.is_array or StoredTable.at(table, group)):
        return None
    is_position = bracketed and re.fullmatch(r"-?[0-9]+", last)
    beside = group.child(above.rpartition("/")[0] or ".") or group
    return _part_of(table, beside, int(last) if is_position else last)


def _part_of(node: Node, parent: Node, column: Column) -> StoredColumn:
    frame = StoredTable.at(node, parent)
    if frame is not None and not (node.is_array and column is None):
        return _in_table(frame, column)
    found = _column_at(node, parent)
    if found is None:
        raise FormatError(f"{node} is not a dense array, so it holds no labels.")
    return found if column is None else part_of_array(found.source, str(node), column)


def _in_only_array(root: Node, column: Column) -> StoredColumn:
    if column is None and (itself := _column_at(root, root)):
        return itself
    only = survey(root).only
    if only and (not isinstance(column, str) or StoredTable.at(only, root)):
        return _part_of(only, root, column)
    node = find_array(root, column if isinstance(column, str) else None, argument="column")
    return _part_of(node, root, None)

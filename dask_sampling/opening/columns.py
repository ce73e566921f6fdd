"""Finding and reading the labels that a caller names inside an array file, or in an open array."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_sampling.choose.coding import Coded
from dask_sampling.errors import Argument, FormatError, Message, UnknownNameError, warn
from dask_sampling.formats.anndata import ColumnArrays, StoredTable, column_at, obs_of
from dask_sampling.formats.node import Node
from dask_sampling.opening.search import find_array, inside_wrapper, survey
from dask_sampling.plan.answers import join
from dask_sampling.plan.boxes import whole
from dask_sampling.plan.limits import MOST_HELD_LABEL_BYTES
from dask_sampling.sources.source import ArraySource
from dask_sampling.storage.location import Location
from dask_sampling.tables.conventions import (
    COLUMN_GROUPS,
    R_MISSING,
    Decode,
    PandasTable,
    decoder_of,
    fill_values,
    is_bare_dimension,
)
from dask_sampling.tables.keys import ColumnKey, checked_position, matches, position_of
from dask_sampling.tables.values import Labels, decoded, expand

_PIECE_BYTES = 32 << 20
_MOST_COLUMNS = 10_000
Table = StoredTable | PandasTable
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
    decode: Decode | None = None
    #: Values that the file marks as missing. They stay labels, as seeds depend on that.
    fills: tuple[Any, ...] = ()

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
        return is_whole and self.decode is None and self.source.dtype.kind in "biuf"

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
        size = source.shape[0] if self.part is not None else source.nbytes(source.shape)
        if size > MOST_HELD_LABEL_BYTES:
            raise FormatError(
                f"{self.name} has shape {source.shape}, past the limit of 1 TiB of labels in "
                "memory. If that shape is right, stream them with open_array."
            )
        length, unit = source.shape[0], source.block_unit()[0]
        step = unit * max(1, _PIECE_BYTES // max(1, source.nbytes((unit, *source.shape[1:]))))
        others = whole(source.shape[1:])
        starts = range(0, max(length, 1), step)
        boxes = [(slice(start, min(start + step, length)), *others) for start in starts]
        values: Labels = join([self.pick(source.read_box(box)) for box in boxes])
        return values

    def labels(self) -> Labels:
        values = self.stored() if self.decode is None else self.decode(self.stored())
        if self.categories is not None:
            return expand(Coded(self.categories, self._positions(values, len(self.categories))))
        values = decoded(values)
        missing = None if self.mask is None else StoredColumn(self.name, self.mask).stored()
        if missing is not None and missing.any():
            values = values.astype(object)
            values[missing.astype(bool)] = None
        if not values.dtype.names:
            self.point_out([fill for fill in self.fills if np.any(values == fill)])
        return values

    def point_out(self, fills: Sequence[Any]) -> None:
        for fill in fills:
            warn(
                Message(
                    f"{self.name} marks a missing label as {fill!r}, which counts as a cluster. "
                    "To leave those rows out, draw with ",
                    Argument("exclude", repr(fill), wording=f"exclude=[{fill!r}]"),
                    ".",
                )
            )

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


def find_column(root: Node, column: ColumnKey) -> StoredColumn:
    """Return an ``obs`` column, a dataset, ``table[field]``, or a part of the only array."""
    if root.is_array:
        return _part_of(root, root, column)
    if root.location.archive and root.child("xl/worksheets"):
        raise FormatError(f"{root} is an Excel workbook. Save the sheet as CSV.")
    store = inside_wrapper(root)
    frame = _table_at(store, store) or obs_of(store) or _only_pandas_table(store)
    if isinstance(column, str) and not (frame and column in frame.names):
        for group in (root, store):
            if found := _at_path(group, column):
                return found
    if frame is not None and (not isinstance(column, str) or _is_bare(column, frame)):
        return _in_table(frame, column)
    for path in COLUMN_GROUPS:
        if isinstance(column, str) and (found := _in_column_group(store, path, column)):
            return found
    return _in_only_array(root, column)


def part_of_array(source: ArraySource, name: str, column: ColumnKey) -> StoredColumn:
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


def _column_at(node: Node, parent: Node, column: ColumnKey = None) -> StoredColumn | None:
    """Return the column that a node holds, or one ``column`` of its array."""
    arrays = column_at(node, parent)
    found = _r_factor(node) if arrays is None else StoredColumn.of(arrays)
    if found is not None and column is not None:
        found = part_of_array(found.source, str(node), column)
    if found is None or not node.is_array:
        return found
    decode = decoder_of(node, is_whole=found.part is None)
    return replace(found, decode=decode, fills=fill_values(node))


def _r_factor(group: Node) -> StoredColumn | None:
    levels, values = group.child("levels"), group.child("values")
    if not (levels and values and levels.is_array and values.is_array):
        return None
    names, codes = _part_of(levels, group, None), _part_of(values, group, None)
    if codes.source.dtype.kind not in "iu":
        return None

    def from_zero(stored: Labels) -> Labels:
        # R counts from 1. Any other code below that becomes one that fits no category.
        wide = stored.astype(np.int64)
        return np.select([wide == R_MISSING, wide < 1], [-1, -R_MISSING], wide - 1)

    return replace(
        codes,
        name=str(group),
        categories=names.labels(),
        category_files=tuple(names.locations()),
        decode=from_zero,
    )


def _table_at(node: Node, parent: Node) -> Table | None:
    return StoredTable.at(node, parent) or PandasTable.at(node)


def _only_pandas_table(root: Node) -> PandasTable | None:
    names = root.names(2) if "PYTABLES_FORMAT_VERSION" in root.attrs else []
    only = root.child(names[0]) if len(names) == 1 else None
    return None if only is None else PandasTable.at(only)


def _in_table(table: Table, column: ColumnKey) -> StoredColumn:
    at = position_of(column, table.names, str(table.node))
    if isinstance(table, StoredTable):
        return StoredColumn.of(table.column(table.names[at]))
    name, member, position = table.columns[at]
    if (block := table.node.child(member)) is None:
        raise FormatError(f"{table.node} is corrupt: its {member!r} is missing.")
    return replace(_part_of(block, table.node, position), title=name)


def _in_column_group(root: Node, path: str, column: str) -> StoredColumn | None:
    group = root.child(path)
    if group is None or "/" in column:
        return None
    table = StoredTable.at(group, root) if group.is_array else None
    names = table.names if table else group.names(_MOST_COLUMNS)
    if not matches(column, names):
        return None
    name = names[position_of(column, names, str(group))]
    found = _at_path(root, f"{path}/{name}")
    return found and replace(found, title=name)


def _is_bare(column: str, frame: Table) -> bool:
    return "/" not in column or bool(matches(column, frame.names))


def _at_path(group: Node, path: str) -> StoredColumn | None:
    above, _, last = path.rstrip("/").rpartition("/")
    parent = group.child(above) if above else group
    if (node := group.child(path)) is not None:
        if _table_at(node, group) and not node.is_array:
            return _part_of(node, group, None)
        return _column_at(node, parent or group)
    if bracketed := _BRACKETED.fullmatch(path):
        above, last = bracketed.groups()
    table = group.child(above) if above else None
    if table is None or not (table.is_array or _table_at(table, group)):
        return None
    is_position = bracketed and re.fullmatch(r"-?[0-9]+", last)
    beside = group.child(above.rpartition("/")[0] or ".") or group
    return _part_of(table, beside, int(last) if is_position else last)


def _part_of(node: Node, parent: Node, column: ColumnKey) -> StoredColumn:
    frame = _table_at(node, parent)
    if frame is not None and not (node.is_array and column is None):
        return _in_table(frame, column)
    found = _column_at(node, parent, column)
    if found is None:
        raise FormatError(f"{node} is not a dense array, so it holds no labels.")
    return found


def _in_only_array(root: Node, column: ColumnKey) -> StoredColumn:
    if column is None and (itself := _column_at(root, root)):
        return itself
    found = survey(root)
    only = replace(found, arrays=[*itertools.filterfalse(is_bare_dimension, found.arrays)]).only
    if only and (not isinstance(column, str) or StoredTable.at(only, root)):
        return _part_of(only, root, column)
    node = find_array(root, column if isinstance(column, str) else None, argument="column")
    return _part_of(node, root, None)

"""Finding the labels that a caller names inside an array file, or in an open array."""

from __future__ import annotations

import re

from dask_sampling.errors import FormatError, UnknownNameError
from dask_sampling.formats.hierarchy import Node, find_array, survey
from dask_sampling.formats.source import ArraySource
from dask_sampling.labels.columns import Column, checked_position, matches, position_of
from dask_sampling.labels.frames import Frame, StoredColumn, column_at, inside_wrapper, obs_of

_BRACKETED = re.compile(r"""(.*?)\[['"]?(.+?)['"]?\]""", re.DOTALL)


def find_column(root: Node, column: Column) -> StoredColumn:
    """Return an ``obs`` column, a dataset, ``table[field]``, or a part of the only array."""
    if root.is_array:
        return _part_of(root, root, column)
    if root.location.archive and root.child("xl/worksheets"):
        raise FormatError(f"{root} is an Excel workbook. Save the sheet as CSV.")
    store = inside_wrapper(root)
    frame = Frame.at(store, store) or obs_of(store)
    if isinstance(column, str) and not (frame and column in frame.names):
        for group in (root, store):
            if found := _at_path(group, column):
                return found
    if frame is not None and (not isinstance(column, str) or _is_bare(column, frame)):
        return frame.column(frame.names[position_of(column, frame.names, str(frame.node))])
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
        raise UnknownNameError(f"{name} is one array, with no column {column!r}. Leave column out.")
    if len(source.shape) == 1:
        checked_position(column, 1, name)
        return StoredColumn(name, source)
    position = checked_position(column, source.shape[1], name)
    return StoredColumn(name, source, position, title=str(position))


def _is_bare(column: str, frame: Frame) -> bool:
    return "/" not in column or bool(matches(column, frame.names))


def _at_path(group: Node, path: str) -> StoredColumn | None:
    above, _, last = path.rstrip("/").rpartition("/")
    parent = group.child(above) if above else group
    if (node := group.child(path)) is not None:
        if Frame.at(node, group) and not node.is_array:
            return _part_of(node, group, None)
        return column_at(node, parent or group)
    if bracketed := _BRACKETED.fullmatch(path):
        above, last = bracketed.groups()
    table = group.child(above) if above else None
    if table is None or not (table.is_array or Frame.at(table, group)):
        return None
    is_position = bracketed and re.fullmatch(r"-?[0-9]+", last)
    beside = group.child(above.rpartition("/")[0] or ".") or group
    return _part_of(table, beside, int(last) if is_position else last)


def _part_of(node: Node, parent: Node, column: Column) -> StoredColumn:
    frame = Frame.at(node, parent)
    if frame is not None and not (node.is_array and column is None):
        return frame.column(frame.names[position_of(column, frame.names, str(node))])
    whole = column_at(node, parent)
    if whole is None:
        raise FormatError(f"{node} is not a dense array, so it holds no labels.")
    return whole if column is None else part_of_array(whole.source, str(node), column)


def _in_only_array(root: Node, column: Column) -> StoredColumn:
    if column is None and (itself := column_at(root, root)):
        return itself
    found = survey(root)
    if found.complete and len(found.arrays) == 1:
        (only,) = found.arrays
        if not isinstance(column, str) or Frame.at(only, root):
            return _part_of(only, root, column)
    try:
        node = find_array(root, column if isinstance(column, str) else None)
    except UnknownNameError as error:
        raise UnknownNameError(str(error).replace(" as dataset", " as column")) from None
    return _part_of(node, root, None)

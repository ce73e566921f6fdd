"""Finds the labels that a caller names inside an array file."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, replace

from dask_sampling.errors import FormatError, UnknownNameError
from dask_sampling.formats.node import Node
from dask_sampling.formats.table_file import ColumnArray
from dask_sampling.opening.inputs import node_behind
from dask_sampling.opening.search import find_array, inside_wrapper, survey
from dask_sampling.sources.source import ArraySource
from dask_sampling.tables.anndata import node_at, obs_of, table_along, table_at
from dask_sampling.tables.column import Column
from dask_sampling.tables.conventions import (
    ColumnGroup,
    PandasStore,
    any_table_at,
    column_in,
    coordinates_along,
    is_bare_dimension,
    names_along,
    required_column,
)
from dask_sampling.tables.files import TableFile
from dask_sampling.tables.meaning import is_packed, meaning_of
from dask_sampling.tables.table import ColumnKey, Table, matches

_BRACKETED = re.compile(r"""(.*?)\[['"]?(.+?)['"]?\]""", re.DOTALL)


@dataclass(frozen=True)
class FoundColumn:
    """A column, and the table that may name its rows."""

    column: Column
    table: Table | None = None

    @classmethod
    def in_table(cls, table: Table, key: ColumnKey) -> FoundColumn:
        return cls(table.column(key), table)


def find_column(root: Node, key: ColumnKey) -> FoundColumn:
    """Return an ``obs`` column, a dataset, ``table[field]``, or a part of the only array."""
    if root.is_array:
        return FoundColumn(required_column(root, root, key))
    if root.location.archive and root.child("xl/worksheets"):
        raise FormatError(f"{root} is an Excel workbook. Save the sheet as CSV.")
    store = inside_wrapper(root)
    frame = any_table_at(store, store) or obs_of(store) or _only_pandas_table(store)
    if not isinstance(key, str):
        return FoundColumn.in_table(frame, key) if frame else _in_only_array(root, key)
    if not (frame and key in frame.titles()):
        for group in (root, store):
            if found := _at_path(group, key):
                return found
    if frame and ("/" not in key or matches(key, frame.titles())):
        return FoundColumn.in_table(frame, key)
    for table in ColumnGroup.all_in(store) if "/" not in key else ():
        if matches(key, table.titles()):
            return FoundColumn.in_table(table, key)
    return _in_only_array(root, key)


def _only_pandas_table(root: Node) -> PandasStore | None:
    names = root.names(2) if "PYTABLES_FORMAT_VERSION" in root.attrs else []
    only = root.child(names[0]) if len(names) == 1 else None
    return None if only is None else PandasStore.at(only)


def _at_path(group: Node, path: str) -> FoundColumn | None:
    above, _, last = path.rstrip("/").rpartition("/")
    if (node := node_at(group, path)) is not None:
        parent = _parent(group, path)
        if not node.is_array and (table := any_table_at(node, parent)):
            return FoundColumn.in_table(table, None)
        if (column := column_in(node, parent)) is None:
            return None
        beside = ColumnGroup.at(group, above) or table_at(parent, _parent(group, above))
        is_in_it = beside is not None and last in beside.titles()
        column = replace(column, title=last) if is_in_it else column
        return FoundColumn(column, beside if is_in_it else table_along(node, group, 0))
    if bracketed := _BRACKETED.fullmatch(path):
        above, last = bracketed.groups()
    if (holder := node_at(group, above) if above else None) is None:
        return None
    key = int(last) if bracketed and re.fullmatch(r"-?[0-9]+", last) else last
    if table := any_table_at(holder, _parent(group, above)):
        return FoundColumn.in_table(table, key)
    if not holder.is_array:
        return None
    return FoundColumn(
        required_column(holder, _parent(group, above), key), table_along(holder, group, 0)
    )


def _parent(group: Node, path: str) -> Node:
    above = path.rstrip("/").rpartition("/")[0]
    return (node_at(group, above) if above else None) or group


def _in_only_array(root: Node, key: ColumnKey) -> FoundColumn:
    if key is None and (itself := column_in(root, root)):
        return FoundColumn(itself)
    found = survey(root)
    only = replace(found, arrays=[*itertools.filterfalse(is_bare_dimension, found.arrays)]).only
    if only and (not isinstance(key, str) or table_at(only, root)):
        return FoundColumn(required_column(only, root, key))
    node = find_array(root, key if isinstance(key, str) else None, argument="column")
    return FoundColumn(required_column(node, root))


def table_behind(source: ArraySource, axis: int) -> Table:
    """Return the table that has a row for each position on an axis of a stored array."""
    if isinstance(source, ColumnArray) and source.file and not axis:
        return TableFile(source.file)
    return TableBehind(source, axis)


class TableBehind(Table):
    """The table that an array's file has for one of its axes. The file is opened when asked."""

    def __init__(self, source: ArraySource, axis: int) -> None:
        self._source, self._axis, self.name = source, axis, f"axis {axis} of {source.token()}"

    def titles(self) -> list[str]:
        with node_behind(self._source) as opened:
            table = opened and table_along(*opened, self._axis)
            return table.titles() if table else []

    def column(self, key: ColumnKey) -> Column:
        with node_behind(self._source) as opened:
            if not (table := opened and table_along(*opened, self._axis)):
                raise UnknownNameError(f"The array has no column {key!r}.")
            return table.column(key).pinned()

    def row_names(self) -> Column | None:
        with node_behind(self._source) as opened:
            if not opened:
                return None
            names, scale = names_along(*opened, self._axis), coordinates_along(*opened, self._axis)
            if names is None and scale and not is_packed(meaning_of(scale)):
                names = column_in(scale, scale)
            fits = names and names.values.shape == (self._source.shape[self._axis],)
            return names.pinned() if names and fits else None

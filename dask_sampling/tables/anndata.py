"""The tables and columns of AnnData, in each layout that it has had, and its named members."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dask_sampling.errors import FormatError
from dask_sampling.formats.anndata import (
    MODALITIES,
    OBS,
    UNNAMED_INDEX,
    UNS,
    VAR,
    axes_of,
    encoding_of,
    is_known,
    version_of,
)
from dask_sampling.formats.node import Node, attribute_text
from dask_sampling.sources.source import ArraySource
from dask_sampling.tables.column import Column
from dask_sampling.tables.table import ColumnKey, Table

_MOST_MEMBERS = 100_000


class UnknownEncoding(FormatError):
    """A column is stored in a way that only anndata itself may know."""


def members_of(group: Node) -> Iterator[tuple[str, Node]]:
    """Yield what a group holds, by the names that anndata gives them."""
    if _has_numbered_members(group):
        keys = {name: f"item_{at}" for at, name in enumerate(_listed(group, "dict:keys", "keys"))}
    else:
        keys = {name: name for name in group.names(_MOST_MEMBERS)}
    return ((name, node) for name, key in keys.items() if (node := group.child(key)))


def node_at(group: Node, path: str) -> Node | None:
    """Return the node at a path, whose parts may be the names of numbered members."""
    if (found := group.child(path)) is not None:
        return found
    above, _, name = path.strip("/").rpartition("/")
    parent = node_at(group, above) if above else group
    if parent is None or parent.is_array:
        return None
    if _has_numbered_members(parent):
        return dict(members_of(parent)).get(name)
    return parent.child(name) if above else None


def _has_numbered_members(group: Node) -> bool:
    return (encoding_of(group), version_of(group)) == ("dict", "0.2.0")


def _listed(group: Node, attribute: str, array: str) -> list[str]:
    """Return the names of a group's numbered members, which it keeps in one of two places."""
    if attribute in group.attrs:
        return list(map(attribute_text, group.attrs[attribute]))
    if (names := group.child(array)) is None:
        raise FormatError(f"{group} is corrupt: the names of its members are missing.")
    return list(map(str, Column(str(names), _with_rows(names)).read().tolist()))


def column_at(node: Node, parent: Node) -> Column | None:
    """Return the column that a node holds, or ``None`` for any other group."""
    if node.is_array:
        column = Column(str(node), _with_rows(node))
        target = _linked_categories(node, parent)
        return column if target is None else _categorical(column, target, ordered_by=target)
    if not is_known(node):
        return None
    if (codes := node.child("codes")) and (categories := node.child("categories")):
        return _categorical(Column(str(node), _with_rows(codes)), categories, ordered_by=node)
    if (values := node.child("values")) and (mask := node.child("mask")):
        stored, missing = _with_rows(values), _with_rows(mask)
        if missing.shape == stored.shape:
            return Column(str(node), stored, mask=missing, shows_nan=node.text("na-value") == "NaN")
    return None


def _with_rows(node: Node) -> ArraySource:
    if not node.is_array or not (source := node.source()).shape:
        raise FormatError(f"{node} has no rows, so it holds no labels.")
    return source


def _linked_categories(node: Node, parent: Node) -> Node | None:
    """Follow the link from an array of codes to its categories, as anndata 0.7 wrote it."""
    link: Any = node.attrs.get("categories")
    if link is None or UNNAMED_INDEX not in parent.attrs:
        return None
    # Zarr has a path from the table, and HDF5 an object reference.
    path = link if isinstance(link, str) else node.library_object().file[link].name
    if (target := parent.child(path)) is None:
        raise FormatError(f"{node} is corrupt: its categories, {path!r}, are missing.")
    return target


def _categorical(codes: Column, categories: Node, ordered_by: Node) -> Column:
    names = column_at(categories, categories)
    if names is None:
        raise FormatError(f"{categories} is corrupt: it should be an array of categories.")
    return replace(codes, categories=names, ordered=bool(ordered_by.attrs.get("ordered", False)))


class DataFrameGroup(Table):
    """A group with a member for each column. From version 0.3.0 on, the members are numbered."""

    def __init__(self, node: Node) -> None:
        self.node, self.name = node, str(node)
        #: The title and the member of the index, if there is one.
        self._index: tuple[str, str] | None
        if version_of(node) == "0.3.0":
            titles, at = _listed(node, "df:columns", "columns"), node.attrs.get("df:index")
            self._members = [(title, f"column_{number}") for number, title in enumerate(titles)]
            self._index = None if at is None else self._members.pop(int(at))
        else:
            order = np.array(node.attrs.get("column-order", ()), object).ravel()
            self._members = [(title, title) for title in map(attribute_text, order)]
            index = node.text(UNNAMED_INDEX)
            self._index = ("" if index == UNNAMED_INDEX else index, index)

    def titles(self) -> list[str]:
        return [title for title, _ in self._members]

    def member(self, title: str) -> Node | None:
        return self.node.child(dict(self._members)[title])

    def column(self, key: ColumnKey) -> Column:
        return self._column(*self._members[self.position(key)])

    def row_names(self) -> Column | None:
        return self._index and self._column(*self._index)

    def _column(self, title: str, member: str) -> Column:
        if (node := self.node.child(member)) is None:
            raise FormatError(f"The column {title or member!r} of {self.node} is missing.")
        if not is_known(node) or (found := column_at(node, self.node)) is None:
            raise UnknownEncoding(
                f"The column {title or member!r} of {self.node} is of an unknown encoding. Read it "
                "with anndata."
            )
        return replace(found, title=title)


@dataclass(eq=False)
class RecordArray(Table):
    """A compound array. Before anndata 0.7, ``obs`` was one, with its categories in ``uns``."""

    node: Node
    parent: Node

    def __post_init__(self) -> None:
        self.name = str(self.node)

    @cached_property
    def _uns(self) -> Node | None:
        return self.parent.child(UNS) if is_old_table(self.node) else None

    def titles(self) -> list[str]:
        return list(self.node.leaf().dtype.names or ())

    def column(self, key: ColumnKey) -> Column:
        title = self.titles()[self.position(key)]
        column = Column(f"{title!r} of {self.node}", self.node.source(), title, part=title)
        categories = self._uns and self._uns.child(f"{title}_categories")
        if categories is None or column.values.dtype[title].kind not in "iu":
            return column
        return _categorical(column, categories, ordered_by=categories)

    def row_names(self) -> Column | None:
        is_index = is_old_table(self.node) and self.node.leaf().dtype[0].kind in "OSTU"
        return self.column(0) if is_index else None


StoredTable = DataFrameGroup | RecordArray


def is_old_table(node: Node) -> bool:
    return node.is_array and node.path.rpartition("/")[2] in (OBS, VAR, "raw.var")


def table_at(node: Node, parent: Node) -> StoredTable | None:
    if node.is_array:
        return RecordArray(node, parent) if node.leaf().dtype.names else None
    is_table = UNNAMED_INDEX in node.attrs or encoding_of(node) == "dataframe"
    return DataFrameGroup(node) if is_table and is_known(node) else None


def obs_of(root: Node) -> StoredTable | None:
    """Return the table of observations, if the root is that of an AnnData file."""
    obs = root.child(OBS)
    return None if obs is None else table_at(obs, root)


def anndata_in(group: Node) -> Node | None:
    """Return a group that is an AnnData, or the only modality of a MuData."""
    if not (modalities := modalities_of(group)):
        return group if obs_of(group) or encoding_of(group) == "anndata" else None
    return node_at(group, modalities[0]) if len(modalities) == 1 else None


def modalities_of(group: Node) -> list[str]:
    """Return the paths of the AnnData in a MuData."""
    folder = group.child(MODALITIES) if encoding_of(group) == "MuData" else None
    return [f"{MODALITIES}/{name}" for name, _ in members_of(folder)] if folder else []


def table_along(part: Node, root: Node, axis: int) -> StoredTable | None:
    """Return the table that has a row for each position on an axis of ``X`` or another part."""
    pattern = (
        r"(?:(.*?)/)??(X|raw[/.]X|(?:layers|obs|obsm|obsp|varm|varp)/[^/]+)(?:/codes|/values)?"
    )
    if not (match := re.fullmatch(pattern, part.path)):
        return None
    path = OBS if match[2].startswith(f"{OBS}/") else match[2].replace("raw.", "raw/")
    tables = axes_of(path)[axis : axis + 1]
    group = root.child(match[1]) if match[1] else root
    if not tables or group is None:
        return None
    node = group.child(tables[0].replace("/", ".") if match[2] == "raw.X" else tables[0])
    return table_at(node, group) if node else None

"""The parts of one AnnData, of any age, as sources that are read when a sample needs them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dask_sampling.errors import FormatError, MissingExtraError, StorageError, warn
from dask_sampling.formats import anndata
from dask_sampling.formats.anndata import OBS, UNS, ColumnArrays, StoredTable
from dask_sampling.formats.node import Node
from dask_sampling.interop.tables import Column, Table, in_memory, is_plain, open_table, read_table
from dask_sampling.opening.inputs import source_of_node
from dask_sampling.plan.boxes import whole
from dask_sampling.sources.memory import InMemory
from dask_sampling.sources.source import ArraySource
from dask_sampling.sources.steps import Field
from dask_sampling.storage.location import Location

#: Something with an entry for each cell or each gene.
Part = ArraySource | Table[ColumnArrays]

_MOST_NAMES = 100_000
_DEEPEST = 64
_ESSENTIAL = (anndata.MATRIX, OBS, anndata.VAR, "obsm", "layers")
_UNDECODABLE = (FormatError, MissingExtraError)


@dataclass
class Parts:
    """``aligned`` goes by the paths of today's layout, which ``anndata.axes_of`` knows."""

    name: str
    aligned: dict[str, Part] = field(default_factory=dict)
    #: In memory: arrays, sparse matrices, columns, tables, ``None``, and dicts of those.
    uns: dict[str, Any] = field(default_factory=dict)
    #: The paths of what cannot be decoded.
    left_out: list[str] = field(default_factory=list)
    _uns_files: list[Location] = field(default_factory=list)

    @classmethod
    def of(cls, root: Node) -> Parts:
        parts = cls(str(root))
        if not (names := root.names(_MOST_NAMES)):
            warn(
                f"{root} cannot be listed, so only its X, obs and var are copied. For the rest, "
                "call zarr.consolidate_metadata on it."
            )
        for name in names or (anndata.MATRIX, OBS, anndata.VAR):
            if node := root.child(name):
                # Before anndata 0.7, raw is "raw.X" and so on.
                parts._add(name.replace("raw.", "raw/"), node, root)
        if UNS in names and (uns := root.child(UNS)):
            parts.uns = parts._unstructured(uns, root, 0) or {}
            # Then it also held the categories of obs and var.
            for table in filter(None, (anndata.obs_of(root), anndata.var_of(root))):
                for column in table.names if table.uns else ():
                    if table.column(column).categories is not None:
                        parts.uns.pop(f"{column}_categories", None)
        return parts.checked()

    def table(self, path: str) -> Table[ColumnArrays]:
        table = self.aligned[path]
        if not isinstance(table, Table):
            raise FormatError(f"{self.name} is corrupt: its {path!r} is not a table.")
        return table

    def length(self, table: str = OBS) -> int:
        return self.table(table).index.values.shape[0]

    def checked(self) -> Parts:
        """Number genes that have no names, and raise unless every part fits its tables."""
        if "raw/X" not in self.aligned:  # anndata cannot read the rest of raw without it.
            self.aligned = {at: p for at, p in self.aligned.items() if not at.startswith("raw/")}
        for matrix, table in anndata.TABLE_OF_GENES.items():
            source = self.aligned.get(matrix)
            if table not in self.aligned and (source or matrix == anndata.MATRIX):
                count = source.shape[-1] if isinstance(source, ArraySource) else 0
                names = ColumnArrays(table, InMemory(np.arange(count).astype(str)))
                self.aligned[table] = Table(names, anndata.UNNAMED_INDEX, {})
        for path, part in self.aligned.items():
            axes = anndata.axes_of(path)
            lengths = tuple(self.length(axis) if axis in self.aligned else -1 for axis in axes)
            arrays = [part] if isinstance(part, ArraySource) else _columns_sources(part)
            if any(each.shape[: len(axes)] != lengths for each in arrays):
                raise FormatError(
                    f"{self.name} is corrupt: its {path!r} does not fit the lengths of "
                    f"{' and '.join(axes)}, {lengths}."
                )
        return self

    def locations(self) -> list[Location]:
        """Return every file that holds a part, wherever links have led."""
        return [*self._uns_files, *(at for part in self.aligned.values() for at in _files(part))]

    def _add(self, path: str, node: Node, parent: Node) -> None:
        if path == UNS or anndata.is_nothing(node):
            return
        if anndata.axes_of(path):
            self._add_part(path, node, parent)
        elif not anndata.holds_aligned(path):
            self.left_out += [path] if node.is_array or node.names(1) else []
        elif node.is_array:  # Before anndata 0.7, obsm is one compound array.
            records = node.source()
            self.aligned |= {f"{path}/{at}": Field(records, at) for at in records.dtype.names or ()}
        else:
            for name, child in _children(node):
                self._add(f"{path}/{name}", child, node)

    def _add_part(self, path: str, node: Node, parent: Node) -> None:
        part = None
        # A dense X can be saved where SciPy is missing, without the graphs beside it.
        with suppress(*() if anndata.keys_of(path)[0] in _ESSENTIAL else _UNDECODABLE):
            part = _part_at(node, parent)
        if part is None:
            self.left_out.append(path)
        else:
            self.aligned[path] = part

    def _unstructured(self, node: Node, parent: Node, depth: int) -> Any:
        """Read a member of ``uns``. Raise ``FormatError`` for one that cannot be."""
        if anndata.is_nothing(node):
            return None
        if node.is_array or anndata.sparse_format(node):
            source = source_of_node(node)
            self._uns_files += source.locations()
            return _values_of(source, anndata.encoding_of(node))
        if (table := _part_at(node, parent)) and isinstance(table, Table):
            self._uns_files += _files(table)
            return read_table(table)
        if not anndata.is_other_element(node):
            return self._mapping(node, depth)
        if (column := anndata.column_at(node, parent)) is None:
            raise FormatError(f"{node} has an unknown encoding.")
        self._uns_files += [at for each in _sources(column) for at in each.locations()]
        return Column.read(column)

    def _mapping(self, group: Node, depth: int) -> dict[str, Any]:
        if depth > _DEEPEST:
            raise StorageError(f"{self.name} is corrupt: its uns holds itself.")
        found = {}
        for name, node in _children(group):
            # anndata moves these to obsp as it reads an old file.
            if depth == 1 and anndata.is_old_graph(node):
                self._add_part(f"obsp/{name}", node, group)
                continue
            try:
                found[name] = self._unstructured(node, group, depth + 1)
            except _UNDECODABLE:
                self.left_out.append(node.path)
        return found


def _children(group: Node) -> Iterator[tuple[str, Node]]:
    return ((name, node) for name in group.names(_MOST_NAMES) if (node := group.child(name)))


def _part_at(node: Node, parent: Node) -> Part | None:
    is_old_table = node.is_array and node.path.rpartition("/")[2] in (OBS, "var", "raw.var")
    if (node.is_array and not is_old_table) or anndata.sparse_format(node):
        return source_of_node(node)
    table = StoredTable.at(node, parent)
    return None if table is None else open_table(table)


def _values_of(source: ArraySource, encoding: str) -> Any:
    stored: Any = source.read_box(whole(source.shape))
    if source.sparse or (encoding == "array" and stored.dtype.kind == "S"):
        return stored
    values = in_memory(stored)
    if not is_plain(values):
        raise FormatError("It holds objects that are not text.")
    # Before anndata 0.7, a string is an array of one.
    is_string = not encoding and stored.dtype.kind == "S" and stored.shape == (1,)
    return values.reshape(()) if is_string else values


def _columns_sources(table: Table[ColumnArrays]) -> list[ArraySource]:
    return [column.values for column in (table.index, *table.columns.values())]


def _sources(column: ColumnArrays | None) -> list[ArraySource]:
    if column is None:
        return []
    return [column.values, *filter(None, [column.mask]), *_sources(column.categories)]


def _files(part: Part) -> list[Location]:
    if isinstance(part, ArraySource):
        return part.locations()
    columns = (part.index, *part.columns.values())
    return [at for column in columns for each in _sources(column) for at in each.locations()]

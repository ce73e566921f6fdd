"""The parts of one AnnData, in a file of any age or in memory.

What has a row for each cell may be large, and is read only at the sampled rows. anndata itself
reads all the rest.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dask_sampling.errors import ArgumentError, FormatError, StorageError, import_extra
from dask_sampling.formats import anndata as layout
from dask_sampling.formats.anndata import MATRIX, OBS, RAW, UNS, VAR
from dask_sampling.formats.node import Node
from dask_sampling.graph.recognise import source_of
from dask_sampling.libraries import is_pandas
from dask_sampling.opening.inputs import source_of_node
from dask_sampling.opening.search import holds_array
from dask_sampling.plan.boxes import whole
from dask_sampling.plan.request import Ints, Shape
from dask_sampling.sources.source import ArraySource
from dask_sampling.sources.steps import Field
from dask_sampling.storage.location import Location
from dask_sampling.tables.anndata import (
    DataFrameGroup,
    RecordArray,
    StoredTable,
    UnknownEncoding,
    is_old_table,
    members_of,
    obs_of,
    table_at,
)
from dask_sampling.tables.column import Column
from dask_sampling.tables.frames import FrameTable
from dask_sampling.tables.table import OpenedTable, Table

#: Gives some rows of a part that is no matrix, such as a table, as anndata would hold them.
TakeRows = Callable[[Ints], Any]

_DEEPEST = 64
_MAPPINGS = ("layers", "obsm", "obsp", "varm", "varp")


@dataclass
class Parts:
    """Each part goes by its path in today's layout, which ``layout.axes_of`` knows."""

    name: str
    obs: Table
    n_cells: int
    #: The names of the genes, under the path of their table.
    genes: dict[str, Column] = field(default_factory=dict)
    matrices: dict[str, ArraySource] = field(default_factory=dict)
    per_cell: dict[str, TakeRows] = field(default_factory=dict)
    #: ``var``, ``varm``, ``varp`` and those of ``raw``, in memory.
    per_gene: dict[str, Any] = field(default_factory=dict)
    uns: dict[str, Any] = field(default_factory=dict)
    #: What cannot be read, each with its cause.
    unsupported: list[str] = field(default_factory=list)
    #: The files that hold the parts which are no matrices, wherever links have led.
    files: list[Location] = field(default_factory=list)

    def locations(self) -> list[Location]:
        return [*self.files, *(at for each in self.matrices.values() for at in each.locations())]

    def paths(self) -> list[str]:
        return [*self.matrices, *self.per_cell, *self.per_gene]

    def checked(self) -> Parts:
        """Number genes that have no names, and raise unless every matrix fits its tables."""
        if "raw/X" not in self.matrices:  # anndata cannot read the rest of raw without it.
            self.genes.pop(layout.RAW_VAR, None)
            self.per_gene = {at: p for at, p in self.per_gene.items() if not at.startswith("raw/")}
        for matrix, table in layout.TABLE_OF_GENES.items():
            source = self.matrices.get(matrix)
            if table not in self.genes and (source or matrix == MATRIX):
                names = np.arange(source.shape[-1] if source else 0).astype(str).astype(object)
                self.genes[table] = Column.held(table, names)
        for path, part in (self.matrices | self.per_gene).items():
            self.require_fit(path, part.shape)
        return self

    def require_fit(self, path: str, shape: Shape) -> None:
        axes = layout.axes_of(path)
        lengths = tuple(
            self.n_cells if axis == OBS else len(self.genes.get(axis, ())) for axis in axes
        )
        if shape[: len(axes)] != lengths:
            raise FormatError(
                f"{self.name} is corrupt: its {path!r} does not fit the lengths of "
                f"{' and '.join(axes)}, {lengths}."
            )


def parts_of_object(adata: Any) -> Parts:
    """Return the parts of an open AnnData, in memory or backed."""
    if not is_pandas(adata.obs):
        raise ArgumentError("This AnnData is from read_lazy. Pass the path of its file instead.")
    # anndata does not say which rows of the file a backed view has.
    adata = adata.to_memory() if adata.isbacked and adata.is_view else adata
    members = {OBS: adata.obs, VAR: adata.var}
    members[MATRIX] = None if adata.isbacked and MATRIX not in adata.file else adata.X
    groups = {name: getattr(adata, name) for name in _MAPPINGS}
    if (raw := adata.raw) is not None:
        members |= {f"{RAW}/{MATRIX}": raw.X, layout.RAW_VAR: raw.var}
        groups[f"{RAW}/varm"] = raw.varm
    for at, group in groups.items():
        # From anndata 0.13 on, X is also the layer None.
        members |= {f"{at}/{key}": group[key] for key in group if key is not None}
    parts = Parts("The AnnData", FrameTable(adata.obs, OBS), adata.n_obs, uns=dict(adata.uns))
    for path, member in members.items():
        if member is None:
            continue
        if layout.axes_of(path)[0] != OBS:
            parts.per_gene[path] = member
        elif isinstance(getattr(member, "dtype", None), np.dtype):
            parts.matrices[path] = source_of(member)
        else:
            parts.per_cell[path] = partial(_rows_in_memory, member)
        if path in layout.TABLE_OF_GENES.values():
            parts.genes[path] = Column.held(path, np.asarray(member.index))
    return parts.checked()


def _rows_in_memory(member: Any, rows: Ints) -> Any:
    return member.iloc[rows] if is_pandas(member) else member[rows]


class GeneTables:
    """Reads the ``var`` of files that are joined. If they have the same, it is decoded once."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[list[Any], Any]] = {}

    def read(self, path: str, node: Node, decode: Callable[[Node], Any]) -> Any:
        stored, (known, table) = list(_as_stored(node)), self._last.get(path, ([], None))
        if len(stored) != len(known) or not all(map(np.array_equal, stored, known)):
            self._last[path] = stored, (table := decode(node))
        return table


def _as_stored(node: Node) -> Iterator[Any]:
    """Yield the attributes and the undecoded values of all that a table holds."""
    yield repr([(key, np.asarray(value).tolist()) for key, value in node.attrs.items()])
    if node.is_array:
        yield str(node.leaf().dtype)
        yield node.leaf().read_box(whole(node.leaf().shape))
    for name, member in () if node.is_array else members_of(node):
        yield name
        yield from _as_stored(member)


def parts_of_file(root: Node, gene_tables: GeneTables | None, *, only_matrices: bool) -> Parts:
    """Return the parts of a stored AnnData. With ``only_matrices``, anndata is not needed."""
    obs = obs_of(root)
    if obs is None or (names := obs.row_names()) is None:
        raise FormatError(f"{root} has no obs table with names for its cells that can be read.")
    if not (members := dict(members_of(root))):
        raise StorageError(
            f"{root} cannot be listed, so there is no telling which parts it has. Call "
            "zarr.consolidate_metadata on it, or read one array with open_array."
        )
    columns = {title: each.pinned() for title in obs.titles() if (each := _column(obs, title))}
    table = OpenedTable(obs.name, columns, names.pinned())
    reader = _Reader(Parts(str(root), table, len(names)), gene_tables, only_matrices)
    # Before anndata 0.7, raw is "raw.X" and so on, and uns holds the categories of obs and var.
    for name in sorted(members, key=lambda name: name == UNS):
        reader.add(name.replace("raw.", "raw/"), members[name], root)
    return reader.parts.checked()


def _column(table: Table, title: str) -> Column | None:
    with suppress(UnknownEncoding):
        return table.column(table.titles().index(title))
    return None


class _Reader:
    """Fills in the parts of a file while it is open."""

    def __init__(self, parts: Parts, gene_tables: GeneTables | None, only_matrices: bool) -> None:
        self.parts, self._gene_tables, self._only_matrices = parts, gene_tables, only_matrices
        self._old_categories: list[str] = []

    def add(self, path: str, node: Node, parent: Node) -> None:
        if layout.is_nothing(node):
            return
        if layout.axes_of(path):
            self._add_part(path, node, parent)
        elif path == UNS:
            if not self._only_matrices:
                self.parts.uns = self._mapping(node, depth=0)
        elif not layout.holds_aligned(path):
            if node.is_array or node.names(1):
                self.parts.unsupported.append(f"{node} is no part of an AnnData")
        elif node.is_array:  # Before anndata 0.7, obsm and varm are each one compound array.
            records = node.source().pinned()
            for name in records.dtype.names or ():
                self._add_array(f"{path}/{name}", Field(records, name))
        else:
            for name, member in members_of(node):
                self.add(f"{path}/{name}", member, node)

    def _add_part(self, path: str, node: Node, parent: Node) -> None:
        parts, is_per_cell = self.parts, layout.axes_of(path)[0] == OBS
        table = None if node.is_array and not is_old_table(node) else table_at(node, parent)
        names = table.row_names() if table else None
        if names and path in layout.TABLE_OF_GENES.values():
            parts.genes[path] = names.pinned()
        if is_per_cell and not table and layout.is_known(node) and holds_array(node):
            self._add_array(path, source_of_node(node).pinned())
        elif self._only_matrices:
            return
        elif table and is_per_cell:
            parts.per_cell[path] = self._table(path, table)
        elif table and names and layout.encoding_of(node) != "dataframe":  # An older layout.
            parts.per_gene[path] = self._table(path, table)(np.arange(len(names)))
        else:
            with self._unless_unsupported():
                self._add_whole(path, node)

    def _add_whole(self, path: str, node: Node) -> None:
        parts = self.parts
        if self._gene_tables and path in parts.genes:
            self._look_through(node, depth=0)
            value = self._gene_tables.read(path, node, self._read)
        else:
            value = self._read(node)
        if isinstance(value, Mapping):
            raise UnknownEncoding(f"{node} is a group, and no array or table")
        if layout.axes_of(path)[0] == OBS:
            parts.require_fit(path, (len(value),))
            parts.per_cell[path] = partial(_rows_in_memory, value)
            return
        parts.per_gene[path] = value
        if path in parts.genes:  # Its names need not be read again.
            parts.genes[path] = Column.held(path, np.asarray(value.index))

    def _add_array(self, path: str, source: ArraySource) -> None:
        parts = self.parts
        if layout.axes_of(path)[0] != OBS:
            parts.per_gene[path] = source.read_box(whole(source.shape))
        elif source.dtype.kind in "OSTU" and path.startswith("obsm/") and not self._only_matrices:
            # Each format stores text in its own way, so it is decoded before files are joined.
            parts.require_fit(path, source.shape)
            parts.per_cell[path] = Column(path, source).read
            parts.files += source.locations()
        else:
            parts.matrices[path] = source

    def _table(self, path: str, table: StoredTable) -> TakeRows:
        names, columns = table.row_names(), dict[str, TakeRows]()
        if names is None:
            raise FormatError(f"{table.name} is corrupt: it has no index.")
        is_old = isinstance(table, RecordArray)
        for title in table.titles()[is_old:]:
            column = self.parts.obs.find(title) if path == OBS else _column(table, title)
            if column is not None:
                if len(column) != len(names) or (
                    path.startswith(OBS) and len(column) != self.parts.n_cells
                ):
                    raise FormatError(
                        f"{column.name} is corrupt: it does not fit the length of its table."
                    )
                self.parts.files += column.locations()
                self._old_categories += (
                    [f"{title}_categories"] if is_old and column.categories else []
                )
                columns[title] = column.pinned().to_pandas
            elif isinstance(table, DataFrameGroup) and (member := table.member(title)):
                with self._unless_unsupported():
                    columns[title] = self._read(member).__getitem__
        self.parts.files += names.locations()
        return partial(_frame, names.pinned(), columns)

    def _mapping(self, group: Node, depth: int) -> dict[str, Any]:
        if depth > _DEEPEST:
            raise StorageError(f"{self.parts.name} is corrupt: its uns holds itself.")
        found: dict[str, Any] = {}
        for name, node in members_of(group):
            # anndata moves these to obsp as it reads an old file.
            if depth == 1 and layout.is_old_graph(node):
                self._add_part(f"obsp/{name}", node, group)
            elif layout.is_folder(node):
                found[name] = self._mapping(node, depth + 1)
            elif depth or name not in self._old_categories:
                with self._unless_unsupported():
                    found[name] = self._read(node)
        return found

    def _read(self, node: Node) -> Any:
        """Read a whole element with anndata."""
        anndata = import_anndata()
        self._look_through(node, depth=0)
        try:
            with warnings.catch_warnings(action="ignore"):  # It warns of each old layout.
                return anndata.io.read_elem(node.library_object())
        except (StorageError, MemoryError):
            raise
        except Exception as error:  # An encoding may need a package, and fail in any way.
            raise UnknownEncoding(f"{node}, which anndata cannot read ({error})") from error

    def _look_through(self, node: Node, depth: int) -> None:
        """Note the files of an element's arrays. Opening each refuses one that holds pickles."""
        if depth > _DEEPEST:
            raise StorageError(f"{node} is corrupt: it holds itself.")
        if node.is_array:
            self.parts.files += node.leaf().locations()
        for _, member in () if node.is_array else members_of(node):
            self._look_through(member, depth + 1)

    @contextmanager
    def _unless_unsupported(self) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            self.parts.unsupported.append(str(error).rstrip("."))


def _frame(names: Column, columns: Mapping[str, TakeRows], rows: Ints) -> Any:
    import pandas

    index = pandas.Index(np.asarray(names.to_pandas(rows)), name=names.title or None)
    return pandas.DataFrame({title: take(rows) for title, take in columns.items()} or None, index)


def import_anndata() -> Any:
    return import_extra("anndata", extra="anndata", purpose="A sample of a whole AnnData")

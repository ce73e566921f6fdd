"""The array and the labels that the command line names."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np

from dask_sampling.align.dimensions import Dimension
from dask_sampling.choose.coding import Coded
from dask_sampling.errors import ArgumentError
from dask_sampling.formats.anndata import split_path
from dask_sampling.formats.node import Node
from dask_sampling.formats.registry import UnknownFormat, open_tree
from dask_sampling.graph.open import wrap_source
from dask_sampling.interop.anndata import NotAnnData, open_parts
from dask_sampling.interop.named.arrays import NamedMembers
from dask_sampling.interop.named.rows import NamedRows
from dask_sampling.interop.tables import open_table
from dask_sampling.interop.tables.base import DataTable
from dask_sampling.labels.expression import Expression
from dask_sampling.labels.matching import places_by_name
from dask_sampling.opening.arrays import open_source
from dask_sampling.opening.labels import (
    FileLabels,
    columns_to_stream,
    has_name,
    label_locations,
    read_columns,
    require_one_each,
    require_same_rows,
)
from dask_sampling.opening.remembered import remember_rows
from dask_sampling.opening.search import inside_wrapper, matrix_of
from dask_sampling.opening.table_files import paths_in_folder
from dask_sampling.sources.source import ArraySource
from dask_sampling.storage.globs import files_named
from dask_sampling.storage.location import Location, key_in
from dask_sampling.tables.anndata import node_at, obs_of
from dask_sampling.tables.rows import LabelRows
from dask_sampling.tables.table import ColumnKey, matches
from dask_sampling.tables.values import Labels, labels_of


@dataclass(frozen=True)
class Inputs:
    """The command line's FILE, and the options that say how to find its array and the labels."""

    file: str
    dataset: str | None
    labels: str | None
    columns: tuple[str, ...]
    options: dict[str, Any]
    axis: int
    encoding: str | None
    join: str | None = None
    #: Each ``--columns`` as it was typed.
    kept: tuple[str, ...] = ()

    @property
    def has_labels(self) -> bool:
        return self.labels is not None or bool(self.columns)

    @cached_property
    def data_files(self) -> list[Location]:
        return files_named(self.file, self.options)

    @cached_property
    def label_files(self) -> list[Location]:
        return self.data_files if self.labels is None else files_named(self.labels, self.options)

    @contextmanager
    def root(self) -> Iterator[Node]:
        """Open the first data file, or the first of a folder of tables."""
        with open_tree(self.data_files[0]) as root:
            parts = paths_in_folder(root)
            with open_tree(parts[0][0]) if parts else nullcontext(root) as first:
                yield first

    @cached_property
    def array_path(self) -> str | None:
        """The dataset that was named, or else AnnData's ``X``."""
        if self.dataset is not None:
            return self.dataset
        with self.root() as root:
            matrix = matrix_of(inside_wrapper(root))
            return matrix.path if matrix else None

    @property
    def kept_columns(self) -> list[str] | None:
        """The names in ``--columns``. One that has a comma in it is quoted, as in CSV."""
        lines = csv.reader(self.kept, skipinitialspace=True)
        return [name.strip() for line in lines for name in line if name.strip()] or None

    @cached_property
    def table(self) -> DataTable | None:
        """FILE as a table, if it is one."""
        table = open_table(self.data_files)
        return table.chosen(None, self.join) if table and self.dataset is None else table

    def open_data(self) -> ArraySource:
        return open_source(self.data_files, self.array_path, axis=self.axis)

    @cached_property
    def _wanted(self) -> list[ColumnKey]:
        return [self._of_modality(self._column(text)) for text in self.columns] or [None]

    @cached_property
    def _cells_path(self) -> str:
        """Where the array's AnnData is, if it belongs to one."""
        return split_path(self.array_path or "")[0]

    def _of_modality(self, column: ColumnKey) -> ColumnKey:
        """Look for a bare name in the array's own ``obs`` first. A MuData has another too."""
        if self.labels is not None or not self._cells_path:
            return column
        with self.root() as root:
            obs = obs_of(group) if (group := node_at(root, self._cells_path)) else None
            return f"{obs.node.path}/{column}" if obs and column in obs.titles() else column

    def _column(self, text: str) -> ColumnKey:
        """Read a whole number as a position, unless it is quoted or the file has that name."""
        if quoted := re.fullmatch(r'"(-?[0-9]+)"', text):
            return quoted[1]
        is_position = re.fullmatch(r"-?[0-9]+", text) and not has_name(self.label_files[0], text)
        return int(text) if is_position else text

    def label_locations(self) -> list[Location]:
        return label_locations(self.label_files, self._wanted)

    def open_map(self) -> Any:
        """Return the labels as a lazy array, if they are an image that names its axes."""
        if self.labels is None or self.columns[1:]:
            return None
        with suppress(UnknownFormat), open_tree(self.label_files[0]) as root:
            if (root.is_array or root.main) and root.source().dimensions:
                return wrap_source(open_source(self.label_files, next(iter(self.columns), None)))
        return None

    def open_labels(self, data: Dimension) -> Any:
        """Return a label for each row of the data: in memory, or as a dask array if very many."""
        if self.labels is None and self.table:
            return NamedRows.of_table(self.table).labels([*map(self.table.title_of, self._wanted)])
        if found := columns_to_stream(self.label_files, self._wanted):
            columns, rows = found
            labels = da.concatenate([wrap_source(each.values) for each in columns])
            # Too many to hold are paired by position, and their names compared after the draw.
            require_one_each(labels.shape, data.length, self.label_files[0])
            return _remembering(labels, rows)
        read = read_columns(self.label_files, self._wanted, encoding=self.encoding)
        matched = [_matched_by_name(each, data) for each in read]
        for each in matched:
            require_one_each(each.shape, data.length, self.label_files[0])
        # Several columns are records, which need no pandas.
        labels = (
            matched[0]
            if len(read) == 1
            else np.asarray(np.rec.fromarrays([*map(np.ravel, matched)]))
        )
        unmatched = [
            each for each, values in zip(read, matched, strict=True) if values is each.values
        ]
        if not unmatched:
            return labels
        require_same_rows(unmatched)
        return _remembering(labels, unmatched[0].rows)

    def open_embedding(self, path: str | None, data: Dimension, sampled: ArraySource | None) -> Any:
        """Return the array that ``--cluster-on`` names, or else the sampled one."""
        if path is None and sampled is None:
            raise ArgumentError("Name the table's column of vectors as --cluster-on.")
        if sampled is not None and path is None:
            return wrap_source(sampled).T if self.axis % 2 else sampled
        assert path is not None
        with self.root() as root:
            names = [key_in(self._cells_path, each) for each in (path, f"obsm/{path}")]
            path = next((each for each in names if node_at(inside_wrapper(root), each)), path)
        source = open_source(self.data_files, path)
        if source.shape[0] != data.length:
            raise ArgumentError(
                f"{path!r} has {source.shape[0]:,} rows, but the data has {data.length:,}."
            )
        return source

    def open_mask(self, text: str, data: Dimension) -> Any:
        """Evaluate ``--where``. Its columns are those of FILE, or else of the label file."""
        expression = Expression.parse(text)
        names, own = list(expression.columns.values()), self._own_columns()
        if own and (self.labels is None or all(matches(name, own.titles()) for name in names)):
            return own.mask(expression)
        columns = {}
        for name in names:
            if own and matches(name, own.titles()):
                columns[name] = own.column(name).read()
            else:
                is_own = self.labels is None or (not own and has_name(self.data_files[0], name))
                inputs = replace(self, columns=(name,), labels=None if is_own else self.labels)
                columns[name] = inputs.open_labels(data)
        return NamedMembers(columns, None).mask(expression)

    def _own_columns(self) -> NamedRows | None:
        if self.table:
            return NamedRows.of_table(self.table)
        with suppress(NotAnnData):
            if not self.axis:
                files = open_parts(self.data_files, group=self._cells_path, only_matrices=True)
                return NamedRows.of_cells(files)
        return None


def _remembering(labels: Any, rows: LabelRows) -> Any:
    if labels.shape == (len(rows),):
        remember_rows(labels, [rows], bare="a label file without row names or this column")
    return labels


def _matched_by_name(labels: FileLabels, data: Dimension) -> Labels:
    """Put the labels in the order of the data's rows, if both name the same rows."""
    places = places_by_name(Dimension(len(labels.rows), table=labels.rows), data)
    if places is None:
        return labels.values
    # A row that the labels do not name has none.
    return labels_of(Coded(labels.values, np.where(places < 0, len(labels.rows), places)))

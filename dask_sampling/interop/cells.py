"""What a sample of one AnnData or several holds: `subset` builds it, `save_sample` writes it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.align.indices import checked_rows
from dask_sampling.align.rule import Clash, check_agreement, is_other_cell
from dask_sampling.choose.selection import Selection, drawn_from
from dask_sampling.errors import Argument, ArgumentError, Message, warn
from dask_sampling.formats.anndata import OBS, RAW_VAR, UNS, VAR, axes_of
from dask_sampling.interop.genes import Genes, pick_genes
from dask_sampling.interop.parts import Part, Parts
from dask_sampling.interop.record import RECORD
from dask_sampling.interop.tables import (
    Column,
    Table,
    common_index_name,
    in_memory,
    join_tables,
    read_table,
    rows_of,
    same,
    shared,
)
from dask_sampling.plan.answers import inverted
from dask_sampling.plan.boxes import whole
from dask_sampling.plan.request import Ints
from dask_sampling.sources.joined import Joined
from dask_sampling.sources.refitted import join_matrices
from dask_sampling.sources.source import ArraySource
from dask_sampling.storage.location import Location


@dataclass(frozen=True)
class Cells:
    """Files whose cells lie end to end. ``genes`` are those that are kept, by their table's path.

    Several files are joined as ``anndata.concat`` does with ``merge="same"``, ``uns_merge="same"``
    and ``pairwise=True``.
    """

    files: Sequence[Parts]
    genes: Mapping[str, Genes]
    join: str | None

    @classmethod
    def of(cls, files: Sequence[Parts], columns: Any, join: str | None) -> Cells:
        tables = [each for each in (VAR, RAW_VAR) if all(each in file.aligned for file in files)]
        genes = {table: Genes.joined(files, table, checked_join(join)) for table in tables}
        if columns is not None:
            genes[VAR] = replace(genes[VAR], kept=pick_genes(columns, genes[VAR].names))
        return cls(files, genes, join)

    @cached_property
    def lengths(self) -> list[int]:
        return [file.length() for file in self.files]

    def locations(self) -> list[Location]:
        return [location for file in self.files for location in file.locations()]

    def sample(self, rows: Ints, selection: Selection | None = None) -> dict[str, Any]:
        """Return every part by its path. A source has still to be taken at ``rows``.

        The others are in memory, as ``uns`` is. The ``selection`` is held against the cells' names.
        """
        found: dict[str, Any] = {OBS: self._table(OBS, rows)}
        if selection is not None:
            require_same_cells(selection, found[OBS].index.values)
        unjoined: list[str] = []
        for path in shared((file.aligned for file in self.files), outer=True):
            if path == OBS:
                continue
            axes = axes_of(path)
            part = self._per_cell(path, rows) if axes[0] == OBS else self._per_gene(path, axes)
            if part is not None:
                found[path] = part
            elif axes[0] == OBS:
                unjoined.append(path)
        self._name_what_is_left_out(unjoined, found[OBS])
        return {**found, UNS: without_record(_agreed([file.uns for file in self.files]))}

    def matrix(self, path: str, rows: Ints | None = None) -> ArraySource | None:
        """Return an array with a row for each cell, if the files' own can be joined.

        One with a column for each cell too has only those of ``rows``.
        """
        parts, axes = self._parts(path), axes_of(path)
        sources = [part if isinstance(part, ArraySource) else None for part in parts]
        present = [source for source in sources if source is not None]
        has_tables = len(present) < sum(part is not None for part in parts)
        if not present or has_tables or not set(axes) <= {OBS, *self.genes}:
            return None
        if axes == (OBS, OBS) and rows is not None:
            owners, starts = self._owners(rows), enumerate(self._starts)
            columns = [np.where(owners == file, rows - start, -1) for file, start in starts]
            return join_matrices(sources, self.lengths, columns, sparse=len(sources) > 1)
        if len(axes) == 2:
            genes = self.genes[axes[1]]
            return join_matrices(sources, self.lengths, genes.places, genes.kept)
        kinds = {source and (source.shape[1:], source.dtype, source.sparse) for source in sources}
        if len(kinds) == 1:
            return present[0] if len(present) == 1 else Joined(present)
        return self._embedding(sources, present)

    def _embedding(
        self, sources: Sequence[ArraySource | None], present: Sequence[ArraySource]
    ) -> ArraySource | None:
        """Cut matrices of different widths to the narrowest, or pad them, as the join says."""
        if any(len(each.shape) != 2 or each.dtype.kind not in "biufc" for each in present):
            return None
        widths = {source.shape[1] for source in present}
        if len(widths) > 1 and self.join is None:
            return None
        kept = np.arange((max if self.join == "outer" else min)(widths))
        columns = [np.where(kept < (each.shape[1] if each else 0), kept, -1) for each in sources]
        return join_matrices(sources, self.lengths, columns)

    def _parts(self, path: str) -> list[Part | None]:
        """Return each file's part, or none at all if the join leaves it out."""
        parts = [file.aligned.get(path) for file in self.files]
        return parts if self.join == "outer" or None not in parts else []

    @cached_property
    def _starts(self) -> Ints:
        return np.cumsum([0, *self.lengths[:-1]])

    def _owners(self, rows: Ints) -> Ints:
        return self._starts.searchsorted(rows, side="right") - 1

    def _per_cell(self, path: str, rows: Ints) -> ArraySource | Table[Column] | None:
        parts = self._parts(path)
        if parts and not any(isinstance(part, ArraySource) for part in parts):
            return self._table(path, rows)
        return self.matrix(path, rows)

    def _table(self, path: str, rows: Ints) -> Table[Column]:
        if len(self.files) == 1:
            return read_table(self.files[0].table(path), rows)
        owners = self._owners(rows)
        order = np.argsort(owners, kind="stable")
        own_rows = np.split(rows[order], owners[order].searchsorted(range(1, len(self.files))))
        tables = []
        for file, start, own in zip(self.files, self._starts, own_rows, strict=True):
            is_own = path in file.aligned
            table = file.table(path) if is_own else replace(file.table(OBS), columns={})
            tables.append(read_table(table, own - start))
        return rows_of(join_tables(tables, outer=self.join == "outer"), inverted(order))

    def _per_gene(self, path: str, axes: Sequence[str]) -> Any:
        """Return what all the files say alike of the genes."""
        if (genes := self.genes.get(axes[0])) is None:
            return None
        parts = [file.aligned.get(path) for file in self.files]
        tables = [part for part in parts if isinstance(part, Table)]
        is_whole = None not in parts and all((places >= 0).all() for places in genes.places)
        if len(tables) < len(parts):
            if tables or not is_whole:
                return None
            pairs = zip(parts, genes.places, strict=True)
            values = _if_alike(_picked(_loaded(part), at, len(axes)) for part, at in pairs)
            return None if values is None else _picked(values, genes.kept, len(axes))
        columns = {}
        for name in shared((table.columns for table in tables), outer=False) if is_whole else ():
            own = zip(tables, genes.places, strict=True)
            if column := _if_alike(Column.undecoded(each.columns[name])[at] for each, at in own):
                columns[name] = column.decoded()
        return rows_of(Table(Column(genes.names), common_index_name(tables), columns), genes.kept)

    def _name_what_is_left_out(self, unjoined: list[str], obs: Table[Column]) -> None:
        if unknown := shared((file.left_out for file in self.files), outer=True):
            warn(f"Not copied: {', '.join(unknown)}. They cannot be decoded.")
        columns = shared((file.table(OBS).columns for file in self.files), outer=True)
        unjoined = [*(f"{OBS}/{name}" for name in columns if name not in obs.columns), *unjoined]
        if unjoined and self.join != "inner":
            outer = Argument("join", "outer", wording='join="outer"')
            remedy = () if self.join else (" To fill in what some lack, pass ", outer, ".")
            names = ", ".join(sorted(unjoined))
            warn(Message(f"Not copied: {names}. The files do not all have them alike.", *remedy))


def _loaded(source: Any) -> Any:
    values = source.read_box(whole(source.shape))
    return values if source.sparse else in_memory(values)


def _picked(values: Any, genes: Ints | slice, ndim: int) -> Any:
    return values[genes][:, genes] if ndim == 2 else values[genes]


def _if_alike(values: Iterator[Any]) -> Any:
    first = next(values)
    return first if all(same(first, other) for other in values) else None


def _agreed(mappings: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return what the mappings all hold alike, at any depth."""
    if len(mappings) == 1:
        return mappings[0]
    agreed: dict[str, Any] = {}
    for key in shared(mappings, outer=False):
        first, *others = values = [mapping[key] for mapping in mappings]
        if all(isinstance(value, dict) for value in values):
            agreed |= {key: inner} if (inner := _agreed(values)) else {}
        elif all(same(first, other) for other in others):
            agreed[key] = first
    return agreed


def without_record(uns: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the record of an earlier draw, whose weights are not those of these rows."""
    return {key: value for key, value in uns.items() if key != RECORD}


def checked_join(join: Any) -> str | None:
    if join is None or (isinstance(join, str) and join in ("inner", "outer")):
        return join
    raise ArgumentError(f'join must be "inner", "outer" or None, not {join!r}.')


def require_first_axis(axis: Any) -> None:
    if not np.array_equal(np.ravel(axis), [0]):
        raise ArgumentError(
            Message("The cells of an AnnData are its rows, so leave ", Argument("axis"), " out.")
        )


def checked_cells(rows: Any, count: int) -> Ints:
    """Return the positions of some of ``count`` cells."""
    if isinstance(rows, Selection) and drawn_from(rows).squeezed().shape != (count,):
        raise ArgumentError(
            f"The Selection was drawn from labels of shape {rows.shape}, but there are {count:,} "
            "cells. Read the labels from the same files, in the same order."
        )
    return checked_rows(rows, 0, count)


def require_same_cells(selection: Selection, names: np.ndarray) -> None:
    """Raise if the labels of a selection had an index that calls the sampled cells otherwise."""
    (axis,) = drawn_from(selection).squeezed().axes
    if axis.coords is None:
        return
    if axis.name is None and axis.coords.dtype.kind in "iu":
        numbered = Dimension(axis.length, coords=sys.modules["pandas"].RangeIndex(axis.length))
        check_agreement(Dimensions((axis,)), "labels", Dimensions((numbered,)), "obs", Clash.ORDER)
    indexed = axis.taken(selection.indices).coords
    for row, drawn, name in zip(selection, indexed, names, strict=True):
        if is_other_cell(drawn, name):
            raise ArgumentError(
                f"Cell {row} is called {name!r}, but its label was that of {drawn!r}, so cells "
                "would be mislabelled. Line the labels up with reindex or, if only their names "
                "differ, draw from labels.to_numpy()."
            )

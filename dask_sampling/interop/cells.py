"""What a sample of one AnnData or several holds: `subset` builds it, `save_sample` writes it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.align.indices import checked_rows
from dask_sampling.choose.selection import Selection, drawn_from
from dask_sampling.errors import Argument, ArgumentError, FormatError, Message
from dask_sampling.formats.anndata import OBS, RAW_VAR, UNS, VAR, axes_of
from dask_sampling.interop.genes import Genes, pick_genes
from dask_sampling.interop.parts import Parts, import_anndata
from dask_sampling.interop.record import RECORD
from dask_sampling.labels.placement import require_fit
from dask_sampling.plan.request import Ints, rows_by_part
from dask_sampling.sources.joined import Joined
from dask_sampling.sources.refitted import join_matrices
from dask_sampling.sources.source import ArraySource
from dask_sampling.storage.location import Location
from dask_sampling.tables.column import Column
from dask_sampling.tables.rows import JoinedRows


@dataclass(frozen=True)
class CellSample:
    """Some cells: an AnnData without matrices, and the matrices, still to be taken at the rows."""

    small: Any
    #: An AnnData with only the ``var`` and ``varm`` of ``raw``, if there is one.
    raw: Any
    matrices: Mapping[str, ArraySource]
    #: What the sample cannot hold, each with its cause.
    unsupported: list[str]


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
        tables = [each for each in (VAR, RAW_VAR) if all(each in file.genes for file in files)]
        genes = {table: Genes.joined(files, table, checked_join(join)) for table in tables}
        if columns is not None:
            genes[VAR] = replace(genes[VAR], kept=pick_genes(columns, genes[VAR].names))
        return cls(files, genes, join)

    @cached_property
    def lengths(self) -> list[int]:
        return [file.n_cells for file in self.files]

    def locations(self) -> list[Location]:
        return [location for file in self.files for location in file.locations()]

    def dimensions(self) -> Dimensions:
        names = JoinedRows([file.obs for file in self.files], self.lengths)
        return Dimensions((Dimension(sum(self.lengths), table=names),))

    def sample(self, rows: Ints) -> CellSample:
        """Read all the small parts of some cells, and find the matrices that hold the rest."""
        pieces, order = self._small_parts(rows)
        small = self._joined(pieces, VAR, order)
        problems = [problem for file in self.files for problem in file.unsupported]
        paths = dict.fromkeys(path for file in self.files for path in file.matrices)
        matrices = {path: source for path in paths if (source := self.matrix(path, rows))}
        if unjoined := self._unjoined(pieces, small, matrices):
            if self.join is None:
                raise FormatError(
                    Message(
                        f"The files do not all have these alike: {', '.join(unjoined)}. Pass ",
                        Argument("join", "inner", wording='join="inner"'),
                        " to keep what they share, or ",
                        Argument("join", "outer", wording='join="outer"'),
                        " to fill in what some lack.",
                    )
                )
            if self.join == "outer":
                problems += [f"{path}, which the files do not all have alike" for path in unjoined]
        raw = self._raw_genes() if "raw/X" in matrices else None
        return CellSample(small, raw, matrices, problems)

    def _unjoined(
        self, pieces: Sequence[dict[str, Any]], small: Any, matrices: Mapping[str, ArraySource]
    ) -> list[str]:
        """Return the parts and the columns of ``obs`` that some file has, and the join has not."""
        kept = {
            OBS,
            *matrices,
            *(f"obsm/{key}" for key in small.obsm),
            *(f"obs/{title}" for title in small.obs),
        }
        lost = {path for file in self.files for path in (*file.matrices, *file.per_cell)} - kept
        lost |= {f"obs/{title}" for piece in pieces for title in piece[OBS]} - kept
        # Only what all files say alike of the genes is kept, whatever the join.
        per_gene = [
            {path for path in file.per_gene if not path.startswith("raw/")} for file in self.files
        ]
        return sorted(
            lost | (set() if self.join else set.union(*per_gene) - set.intersection(*per_gene))
        )

    def _small_parts(self, rows: Ints) -> tuple[list[dict[str, Any]], Ints]:
        """Return each file's parts but its matrices, and where each row is among their cells."""
        wanted = dict(rows_by_part(rows, self._edges))
        pieces: list[dict[str, Any]] = []
        order, first = np.empty(len(rows), np.int64), 0
        for number, file in enumerate(self.files):
            which = wanted.get(number, order[:0])
            own = rows[which] - self._edges[number]
            order[which] = first + np.arange(len(own))
            # The type of a joined column must not depend on which files have sampled cells.
            own = own if len(own) else np.arange(min(file.n_cells, 1))
            first += len(own)
            per_gene = {at: part for at, part in file.per_gene.items() if not at.startswith("raw/")}
            per_cell = {at: take(own) for at, take in file.per_cell.items()}
            pieces.append({**per_cell, **per_gene, UNS: without_record(file.uns)})
        return pieces, order

    def _raw_genes(self) -> Any:
        pieces = [
            {
                at.removeprefix("raw/"): part
                for at, part in file.per_gene.items()
                if at.startswith("raw/")
            }
            for file in self.files
        ]
        return self._joined(pieces, RAW_VAR, slice(None))

    def _joined(self, pieces: Sequence[dict[str, Any]], table: str, order: Ints | slice) -> Any:
        """Let anndata join each file's small parts, and pick the cells and the genes."""
        anndata, genes = import_anndata(), self.genes[table]
        # It warns of repeated names, and of parts that some files lack, which are reported here.
        with (
            warnings.catch_warnings(action="ignore"),
            anndata.settings.override(remove_unused_categories=False),
        ):
            each = [
                _built(piece, file.genes[table])
                for piece, file in zip(pieces, self.files, strict=True)
            ]
            if len(each) == 1:
                return each[0][order, genes.kept].copy()
            is_repeated = not each[0].var_names.is_unique  # Then all files have the same genes.
            for adata in each if is_repeated else ():
                adata.var_names_make_unique()
            joined = anndata.concat(
                each, join=self.join or "inner", merge="same", uns_merge="same", pairwise=True
            )
            if is_repeated:
                joined.var_names = _index(genes.names, joined.var_names.name)
            else:
                joined = joined[:, joined.var_names.get_indexer(genes.names)]
            return joined[order, genes.kept].copy()

    def matrix(self, path: str, rows: Ints | None = None) -> ArraySource | None:
        """Return an array with a row for each cell, if the files' own can be joined.

        One with a column for each cell too has only those of ``rows``.
        """
        sources, axes = [file.matrices.get(path) for file in self.files], axes_of(path)
        present = [source for source in sources if source is not None]
        if not present or (len(present) < len(sources) and self.join != "outer"):
            return None
        if any(path in file.per_cell for file in self.files) or not set(axes) <= {OBS, *self.genes}:
            return None
        if axes == (OBS, OBS) and rows is not None:
            spans = pairwise(self._edges.tolist())
            columns = [
                np.where((low <= rows) & (rows < high), rows - low, -1) for low, high in spans
            ]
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

    @cached_property
    def _edges(self) -> Ints:
        return np.cumsum([0, *self.lengths])


def _built(parts: Mapping[str, Any], genes: Column) -> Any:
    """Return the AnnData of some parts, which are given by their paths."""
    import pandas

    given: dict[str, Any] = {}
    for path, part in parts.items():
        group, _, name = path.partition("/")
        given[group] = {**given.get(group, {}), name: part} if name else part
    if VAR not in given:
        given[VAR] = pandas.DataFrame(index=genes.read())
    return import_anndata().AnnData(**given)


def _index(names: np.ndarray, title: Any) -> Any:
    import pandas

    return pandas.Index(names, name=title)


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


def checked_cells(rows: Any, cells: Dimensions) -> Ints:
    """Return the positions of some cells, once what chose them is found to be of these cells."""
    (count,) = cells.shape
    if isinstance(rows, Selection) and drawn_from(rows).squeezed().shape != (count,):
        raise ArgumentError(
            f"The Selection was drawn from labels of shape {rows.shape}, but there are {count:,} "
            "cells. Read the labels from the same files, in the same order."
        )
    positions = checked_rows(rows, 0, count)
    require_fit(rows, positions, cells, "the AnnData")
    return positions

"""Follows the rows of a view back to the stored arrays that they come from."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.align.rows import RowTable
from dask_sampling.graph.recognise.traced import Traced
from dask_sampling.libraries import is_anndata, is_data_array
from dask_sampling.opening.columns import table_behind
from dask_sampling.opening.inputs import node_behind
from dask_sampling.plan.request import Ints, rows_by_part
from dask_sampling.sources.elementwise import Elementwise
from dask_sampling.sources.joined import Joined
from dask_sampling.sources.memory import InMemory
from dask_sampling.sources.refitted import Refitted
from dask_sampling.sources.source import ArraySource, View
from dask_sampling.sources.steps import Field, Mapped, positions_at
from dask_sampling.sources.windows import Windows
from dask_sampling.tables.frames import FrameTable
from dask_sampling.tables.meaning import meaning_of, require_same_meaning, spelled
from dask_sampling.tables.rows import JoinedRows, StoredRows, TablePiece
from dask_sampling.tables.table import Table


@dataclass(frozen=True)
class Origin:
    """Some ``rows`` along an ``axis`` of an array. ``asked`` says which of the wanted rows."""

    source: ArraySource
    axis: int
    rows: Ints
    asked: Ints
    #: Whether a function has been applied to the stored values.
    is_computed: bool = False

    def within(self, source: ArraySource, which: Any, first: int) -> Origin:
        return replace(self, source=source, rows=self.rows[which] - first, asked=self.asked[which])


def origins(source: ArraySource, axis: int, rows: Ints) -> Iterator[Origin]:
    """Yield the leaves that hold these rows. Rows that cannot be followed are left out."""
    return _followed(Origin(source, axis, rows, np.arange(len(rows))))


def _followed(origin: Origin) -> Iterator[Origin]:
    if isinstance(origin.source, View):
        for inner in _one_step_back(origin):
            yield from _followed(inner)
    else:
        yield origin


def _one_step_back(origin: Origin) -> Iterator[Origin]:
    view, axis = origin.source, origin.axis
    if isinstance(view, Mapped) and (inner := view.axes[axis].source) is not None:
        rows = positions_at(view.axes[axis].positions, origin.rows)
        yield replace(origin, source=view.sources[0], axis=inner, rows=rows)
    elif isinstance(view, Joined) and view.axis == axis:
        for part, which in rows_by_part(origin.rows, view.edges):
            yield origin.within(view.sources[part], which, view.edges[part])
    elif isinstance(view, Traced):
        for block, which in rows_by_part(origin.rows, view.edge_arrays[axis]):
            if (step := view.view_along(axis, block)) is not None:
                yield origin.within(step, which, view.edges[axis][block])
    elif isinstance(view, Windows) and axis < view.n_position_axes:
        yield replace(origin, source=view.unpadded, axis=view.axes[axis])
    elif isinstance(view, Joined | Elementwise):
        is_computed = origin.is_computed or isinstance(view, Elementwise)
        yield from (replace(origin, source=each, is_computed=is_computed) for each in view.sources)
    elif isinstance(view, Refitted | Field) and axis == 0:
        yield from (replace(origin, source=each) for each in view.sources)


class RowsBehind(StoredRows):
    """What the files behind an array say of the rows along one of its axes."""

    def __init__(self, source: ArraySource, axis: int) -> None:
        self._source, self._axis = source, axis
        self._tables: dict[tuple[str, int], Table] = {}

    def pieces(self, rows: Ints) -> Iterator[TablePiece]:
        for each in origins(self._source, self._axis, rows):
            key = each.source.token(), each.axis
            if key not in self._tables:
                self._tables[key] = table_behind(each.source, each.axis)
            yield TablePiece(self._tables[key], each.rows, each.asked)


class LabelsBehind(RowsBehind):
    """The same for stored labels, which a ``Selection`` keeps."""

    def remembered_at(self, rows: Ints | None) -> RowTable:
        return self


def dimensions_of(darr: Any, source: ArraySource) -> Dimensions:
    """Return what an array says of its axes, or else what the files behind it say."""
    kept: Dimensions | None = None if is_data_array(darr) else source.dimensions
    if kept or is_data_array(darr) or is_anndata(darr):
        return kept or Dimensions.of(darr, source.shape)
    tables: list[RowTable | None] = [None] * len(source.shape)
    if isinstance(darr, list | tuple) and all(map(is_anndata, darr)):
        tables[0] = JoinedRows([FrameTable(each.obs, "obs") for each in darr], list(map(len, darr)))
    elif not isinstance(source, InMemory):
        tables = [RowsBehind(source, axis) for axis in range(len(source.shape))]
    return Dimensions(
        tuple(Dimension(n, table=t) for n, t in zip(source.shape, tables, strict=True))
    )


def meaning_behind(source: ArraySource, axis: int, rows: Ints) -> dict[str, Any]:
    """Return the packing, fill value and so on that files declare for rows that are as stored."""
    found: dict[str, dict[str, Any]] = {}
    leaves = {
        each.source.token(): each.source
        for each in origins(source, axis, rows)
        if not each.is_computed
    }
    for leaf in leaves.values():
        with node_behind(leaf) as opened:
            if opened:
                found[str(opened[0])] = meaning_of(opened[0])
    for (name, ours), (other, theirs) in pairwise(found.items()):
        require_same_meaning(name, spelled(ours), other, spelled(theirs))
    return next(iter(found.values()), {})

"""Writes a sample of cells in today's ``.h5ad`` encoding, without anndata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dask_sampling.display import Advance, no_progress
from dask_sampling.formats import anndata
from dask_sampling.interop.tables import Column, Table
from dask_sampling.plan.answers import is_sparse
from dask_sampling.plan.request import Ints
from dask_sampling.sources.memory import SparseInMemory
from dask_sampling.sources.source import ArraySource
from dask_sampling.write.rows import SampledRows, write_rows
from dask_sampling.write.sinks import Sink, write_array


def write_cells(sink: Sink, parts: Mapping[str, Any], rows: Ints, advance: Advance) -> None:
    """Write what ``Cells.sample`` gave for ``rows``. Its sources are streamed."""
    sink.describe("/", anndata.group_attributes("/"))
    groups = {path.rpartition("/")[0] for path in parts}
    for group in sorted({"obsm", "layers", *filter(anndata.holds_aligned, groups)}):
        sink.describe(group, anndata.group_attributes(group))
    sources = {path: part for path, part in parts.items() if isinstance(part, ArraySource)}
    for path, part in parts.items():
        if path not in sources:
            _write(sink, path, part)
    sizes = {path: max(1, each.nbytes(each.shape[1:])) for path, each in sources.items()}
    for path, source in sources.items():
        share = sizes[path] / sum(sizes.values())
        write_rows(sink, path, SampledRows(source, rows), _scaled(advance, share))
        if not source.sparse:
            sink.describe(path, anndata.array_attributes(source.dtype, len(source.shape)))


def _scaled(advance: Advance, share: float) -> Advance:
    return lambda step: advance(step * share)


def _write(sink: Sink, path: str, value: Any) -> None:
    members: Mapping[str, Any] = {}
    if isinstance(value, dict):
        attributes, members = anndata.group_attributes(path), value
    elif isinstance(value, Table):
        order = np.array(list(value.columns), sink.holder(np.dtype(str), is_field=False))
        attributes = anndata.table_attributes(value.index_name, order)
        # A column may have the index's name, and then its values too.
        members = {value.index_name: value.index, **value.columns}
    elif isinstance(value, Column):
        _write_column(sink, path, value)
        return
    elif is_sparse(value):
        every = SampledRows(SparseInMemory(value), np.arange(value.shape[0]))
        write_rows(sink, path, every, no_progress)
        return
    elif value is None:
        write_array(sink, path, False)
        attributes = anndata.null_attributes()
    else:
        write_array(sink, path, value)
        attributes = anndata.array_attributes(value.dtype, value.ndim)
    sink.describe(path, attributes)
    for name, member in members.items():
        _write(sink, f"{path}/{name}", member)


def _write_column(sink: Sink, path: str, column: Column) -> None:
    column = column.with_gaps_marked()
    if column.categories is not None:
        group = anndata.categorical_group(column.values, column.categories, ordered=column.ordered)
    elif column.mask is not None:
        group = anndata.nullable_group(column.values, column.mask, column.na_value)
    else:
        _write(sink, path, column.values)
        return
    sink.describe(path, group.attributes)
    for name, member in group.members.items():
        _write(sink, f"{path}/{name}", member)

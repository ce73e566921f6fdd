"""Opens what a caller names as AnnData, and builds samples of it in memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimensions
from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError, report_unsupported
from dask_sampling.formats.anndata import OBS, RAW, UNS, VAR
from dask_sampling.formats.node import Node
from dask_sampling.graph.take import sample_at
from dask_sampling.interop.cells import (
    Cells,
    CellSample,
    checked_cells,
    checked_join,
    without_record,
)
from dask_sampling.interop.genes import pick_genes
from dask_sampling.interop.parts import (
    GeneTables,
    Parts,
    import_anndata,
    parts_of_file,
    parts_of_object,
)
from dask_sampling.interop.record import RECORD, record_of
from dask_sampling.libraries import is_anndata, is_instance
from dask_sampling.opening.inputs import entries, name_of, opened
from dask_sampling.opening.search import inside_wrapper
from dask_sampling.plan.request import Ints
from dask_sampling.sources.source import ArraySource
from dask_sampling.tables.anndata import anndata_in, modalities_of, node_at, obs_of
from dask_sampling.tables.values import decoded, in_native_order


class NotAnnData(ArgumentError):
    """A file or an array was given where an AnnData is needed."""


def is_anndata_group(value: object) -> bool:
    """Tell an h5py or zarr group that is an AnnData or a MuData from one of plain arrays."""
    if not any(is_instance(value, library, "Group") for library in ("h5py", "zarr")):
        return False
    with opened(value) as node:
        return isinstance(node, Node) and bool(obs_of(node) or modalities_of(node))


def open_parts(
    data: object,
    storage_options: Mapping[str, Any] | None = None,
    group: str = "",
    *,
    only_matrices: bool = False,
) -> list[Parts]:
    """Open each AnnData that ``data`` names. ``group`` is its path inside a file."""
    found, named = [], entries(data, storage_options)
    gene_tables = GeneTables() if len(named) > 1 else None
    for entry in named:
        if is_anndata(entry):
            found.append(parts_of_object(entry))
            continue
        with opened(entry) as item:
            root = (
                (node_at(item, group) if group else inside_wrapper(item))
                if isinstance(item, Node)
                else None
            )
            if root is None or (cells := anndata_in(root)) is None:
                raise _not_anndata(entry, root)
            found.append(parts_of_file(cells, gene_tables, only_matrices=only_matrices))
    return found


def _not_anndata(entry: object, root: Node | None) -> ArgumentError:
    if root is None or not (modalities := modalities_of(root)):
        return NotAnnData(f"{root or name_of(entry)} is not an AnnData.")
    return ArgumentError(
        f"{root} is a MuData of {', '.join(modalities)}. Name one as --dataset, or in Python pass "
        f"its open group, such as h5py.File(path)[{modalities[0]!r}]."
    )


def subset_anndata(
    data: object,
    rows: Any,
    columns: Any,
    join: str | None,
    storage_options: Mapping[str, Any] | None,
    *,
    skip_unsupported: bool,
) -> Any:
    """Return an AnnData in memory."""
    adata: Any = data
    if is_anndata(adata) and not adata.isbacked:
        checked_join(join)
        small = _subset_in_memory(adata, rows, columns)
    else:
        cells = Cells.of(open_parts(data, storage_options), columns, join)
        positions = checked_cells(rows, cells.dimensions())
        sample = cells.sample(positions)
        report_unsupported("subset", sample.unsupported, skip=skip_unsupported)
        small = _with_matrices(
            sample, positions, cells.files[0].matrices if len(cells.files) == 1 else {}
        )
    if isinstance(rows, Selection):
        small.uns[RECORD] = {
            name: each.copy() if each.ndim else each[()] for name, each in record_of(rows).items()
        }
    return small


def _subset_in_memory(adata: Any, rows: Any, columns: Any) -> Any:
    """Leave it all to anndata's own indexing, whatever the types of the parts."""
    positions = checked_cells(rows, Dimensions.of(adata, ()).along([0]))
    genes = slice(None) if columns is None else pick_genes(columns, np.asarray(adata.var_names))
    small = adata[positions, genes].copy().to_memory()
    small.uns = without_record(small.uns)
    return small


def _with_matrices(sample: CellSample, rows: Ints, stored: Mapping[str, ArraySource]) -> Any:
    # A view drops unused categories and their colours, unless anndata's settings say otherwise.
    view = sample.small[:, :]
    given = {name: getattr(view, name).copy() for name in (OBS, VAR)} | {UNS: dict(view.uns)}
    given |= {name: dict(getattr(view, name).copy()) for name in ("obsm", "varm", "varp")}
    if sample.raw is not None:
        given[RAW] = {VAR: sample.raw.var, "varm": dict(sample.raw.varm)}
    for path, source in sample.matrices.items():
        group, _, name = path.partition("/")
        holder = given.setdefault(group, {}) if name else given
        holder[name or group] = _taken(source, rows, like=stored.get(path))
    return import_anndata().AnnData(**given)


def _taken(source: ArraySource, rows: Ints, like: ArraySource | None) -> Any:
    """Read rows. Sparse ones come as CSR, and anndata keeps the format of the stored matrix."""
    values = sample_at(source, (0,), rows).compute()
    if source.sparse:
        return values.asformat(getattr(like, "sparse", "csr"))
    return in_native_order(decoded(values))

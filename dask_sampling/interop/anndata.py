"""Samples of AnnData in memory, and the only code that handles anndata's and pandas' objects."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError, ArgumentTypeError, import_extra
from dask_sampling.formats import anndata as layout
from dask_sampling.formats.anndata import MATRIX, OBS, RAW, UNNAMED_INDEX, UNS, VAR, ColumnArrays
from dask_sampling.formats.node import Node
from dask_sampling.graph.recognise import source_of
from dask_sampling.graph.take import sample_at
from dask_sampling.interop.cells import (
    Cells,
    checked_cells,
    checked_join,
    require_same_cells,
    without_record,
)
from dask_sampling.interop.genes import pick_genes
from dask_sampling.interop.parts import Part, Parts
from dask_sampling.interop.record import RECORD, record_of
from dask_sampling.interop.tables import Column, Table, in_memory, is_plain, read_table
from dask_sampling.libraries import is_anndata, is_instance, is_pandas
from dask_sampling.opening.inputs import entries, name_of, opened
from dask_sampling.opening.search import inside_wrapper
from dask_sampling.plan.answers import is_sparse
from dask_sampling.plan.request import Ints
from dask_sampling.sources.memory import InMemory
from dask_sampling.sources.refitted import join_matrices
from dask_sampling.sources.source import ArraySource

_MAPPINGS = ("layers", "obsm", "obsp", "varm", "varp")
_WITH_TABLES = (OBS, VAR, "obsm", "varm")


class NotAnnData(ArgumentError):
    """A file or an array was given where an AnnData is needed."""


def is_anndata_group(value: object) -> bool:
    """Tell an h5py or zarr group that is an AnnData or a MuData from one of plain arrays."""
    if not any(is_instance(value, library, "Group") for library in ("h5py", "zarr")):
        return False
    with opened(value) as node:
        return isinstance(node, Node) and bool(layout.obs_of(node) or layout.modalities_of(node))


def open_parts(
    data: object, storage_options: Mapping[str, Any] | None = None, group: str = ""
) -> list[Parts]:
    """Open each AnnData that ``data`` names. ``group`` is its path inside a file."""
    found = []
    for entry in entries(data, storage_options):
        if is_anndata(entry):
            found.append(_parts_of(entry))
            continue
        with opened(entry) as item:
            root = (
                (item.child(group) if group else inside_wrapper(item))
                if isinstance(item, Node)
                else None
            )
            if root is None or (cells := layout.anndata_in(root)) is None:
                raise _not_anndata(entry, root)
            found.append(Parts.of(cells))
    return found


def _not_anndata(entry: object, root: Node | None) -> ArgumentError:
    if root is None or not (modalities := layout.modalities_of(root)):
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
) -> Any:
    """Return an AnnData in memory."""
    selection = rows if isinstance(rows, Selection) else None
    if is_anndata(data):
        checked_join(join)
        small = _subset_object(data, rows, columns)
        if selection is not None:
            require_same_cells(selection, np.asarray(small.obs_names))
    else:
        cells = Cells.of(open_parts(data, storage_options), columns, join)
        positions = checked_cells(rows, sum(cells.lengths))
        small = _build(cells, positions, selection)
    if selection is not None:
        small.uns[RECORD] = _as_object(record_of(selection))
    return small


def _subset_object(adata: Any, rows: Any, columns: Any) -> Any:
    """Leave all that is in memory to anndata's own indexing, whatever its type."""
    adata = _indexable(adata)
    positions = checked_cells(rows, adata.n_obs)
    genes = pick_genes(columns, np.asarray(adata.var_names))
    view = adata[positions, slice(None) if columns is None else genes]
    if not adata.isbacked:
        small = view.copy().to_memory()
        small.uns = without_record(small.uns)
        return small
    given = {name: getattr(view, name).copy() for name in (OBS, VAR, *_MAPPINGS)}
    if MATRIX in adata.file:
        stored = source_of(adata.X)
        picked = join_matrices([stored], [adata.n_obs], [genes])
        given[MATRIX] = _taken(picked, positions, like=stored)
    if (raw := adata.raw) is not None:
        matrix = _taken(stored := source_of(raw.X), positions, like=stored)
        given[RAW] = {MATRIX: matrix, VAR: raw.var.copy(), "varm": deepcopy(dict(raw.varm))}
    return type(adata)(**given, uns=deepcopy(without_record(view.uns)))


def _indexable(adata: Any) -> Any:
    # anndata makes no view of a backed view, and does not say which rows that one has.
    return adata.to_memory() if adata.isbacked and adata.is_view else adata


def _build(cells: Cells, rows: Ints, selection: Selection | None) -> Any:
    anndata = import_extra("anndata", extra="anndata", purpose="A subset of an AnnData file")
    given: dict[str, Any] = {"obsm": {}, "varm": {}}
    stored = cells.files[0].aligned if len(cells.files) == 1 else {}
    for path, part in cells.sample(rows, selection).items():
        holder, (*groups, name) = given, layout.keys_of(path)
        for group in groups:
            holder = holder.setdefault(group, {})
        is_lazy = isinstance(part, ArraySource)
        holder[name] = _taken(part, rows, like=stored.get(path)) if is_lazy else _as_object(part)
    # A view drops unused categories and their colours, unless anndata's settings say otherwise.
    view = anndata.AnnData(**{name: given[name] for name in (*_WITH_TABLES, UNS)})[:, :]
    pruned = {name: getattr(view, name).copy() for name in _WITH_TABLES}
    return anndata.AnnData(**given | pruned | {UNS: dict(view.uns)})


def _taken(source: ArraySource, rows: Ints, like: Part | None) -> Any:
    """Read rows. Sparse ones come as CSR, and anndata keeps the format of the stored matrix."""
    values = sample_at(source, (0,), rows).compute()
    return values.asformat(getattr(like, "sparse", "csr")) if source.sparse else in_memory(values)


def _as_object(value: Any) -> Any:
    """Return a part that is in memory as anndata would have read it."""
    import pandas

    if isinstance(value, dict):
        return {key: _as_object(each) for key, each in value.items()}
    if isinstance(value, Table):
        name = None if value.index_name == UNNAMED_INDEX else value.index_name
        index = pandas.Index(value.index.values, name=name)
        return pandas.DataFrame(_as_object(value.columns) or None, index)
    if isinstance(value, np.ndarray):
        return value.copy() if value.ndim else value[()]
    if not isinstance(value, Column):
        return value
    if value.categories is not None:
        return pandas.Categorical.from_codes(value.values, value.categories, value.ordered)
    if value.mask is None:
        return value.values
    if value.values.dtype.kind in "iub":
        kind = (
            pandas.arrays.BooleanArray if value.values.dtype == bool else pandas.arrays.IntegerArray
        )
        return kind(value.values, value.mask)
    text = pandas.StringDtype(na_value=np.nan) if value.na_value == "NaN" else "string"
    return pandas.array(value.labels(), text if value.values.dtype == object else None)


def _parts_of(adata: Any) -> Parts:
    if not is_pandas(adata.obs):
        raise ArgumentError("This AnnData is from read_lazy. Pass the path of its file instead.")
    adata = _indexable(adata)
    matrix = None if adata.isbacked and MATRIX not in adata.file else adata.X
    members = {MATRIX: matrix, OBS: adata.obs, VAR: adata.var}
    groups = {name: getattr(adata, name) for name in _MAPPINGS}
    if (raw := adata.raw) is not None:
        members |= {f"{RAW}/{MATRIX}": raw.X, f"{RAW}/{VAR}": raw.var}
        groups[f"{RAW}/varm"] = raw.varm
    members |= {f"{at}/{key}": each for at, group in groups.items() for key, each in group.items()}
    parts = Parts("The AnnData")
    for path, member in members.items():
        try:
            parts.aligned |= {} if member is None else {path: _as_part(member)}
        except ArgumentTypeError:
            parts.left_out.append(path)
    parts.uns = _as_unstructured(adata.uns, UNS, parts.left_out)
    return parts.checked()


def _as_part(member: Any) -> Part:
    return _as_table(member) if is_instance(member, "pandas", "DataFrame") else source_of(member)


def _as_table(member: Any) -> Table[ColumnArrays]:
    columns = {str(name): _as_column(column.array) for name, column in member.items()}
    index = ColumnArrays("index", InMemory(np.asarray(member.index)))
    return Table(index, str(member.index.name or UNNAMED_INDEX), columns)


def _as_column(array: Any) -> ColumnArrays:
    if hasattr(array, "categories"):
        categories = ColumnArrays("categories", InMemory(np.asarray(array.categories)))
        return ColumnArrays("codes", InMemory(array.codes), None, categories, bool(array.ordered))
    is_text = is_instance(array.dtype, "pandas", "StringDtype")
    if is_instance(array, "pandas.arrays", "NumpyExtensionArray") and not is_text:
        return ColumnArrays("values", InMemory(np.asarray(array)))
    if not (is_text or array.dtype.kind in "biu"):
        return ColumnArrays("values", InMemory(array.to_numpy()))
    dtype, gap = (object, "") if is_text else (array.dtype.numpy_dtype, 0)
    values, mask = array.to_numpy(dtype, na_value=gap), np.asarray(array.isna())
    na_value = "NaN" if isinstance(array.dtype.na_value, float) else ""
    return ColumnArrays("values", InMemory(values), mask=InMemory(mask), na_value=na_value)


def _as_unstructured(mapping: Mapping[Any, Any], path: str, left_out: list[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            found[key] = _as_unstructured(value, f"{path}/{key}", left_out)
        elif value is None or is_sparse(value):
            found[key] = value
        elif is_instance(value, "pandas", "DataFrame"):
            found[key] = read_table(_as_table(value))
        elif is_instance(value, "pandas.api.extensions", "ExtensionArray"):
            found[key] = Column.read(_as_column(value))
        elif (array := _as_plain_array(value)) is not None:
            found[key] = array
        else:
            left_out.append(f"{path}/{key}")
    return found


def _as_plain_array(value: Any) -> np.ndarray | None:
    try:
        values = in_memory(np.asarray(value))
    except ValueError:  # Lists of different lengths.
        return None
    return values if is_plain(values) else None

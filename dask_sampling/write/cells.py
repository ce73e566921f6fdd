"""The sampled cells of an AnnData file of any age, written in today's ``.h5ad`` encoding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from dask_sampling.display import Advance
from dask_sampling.errors import Argument, ArgumentError, FormatError, Message
from dask_sampling.formats import anndata
from dask_sampling.formats.hierarchy import inside_wrapper
from dask_sampling.formats.node import Node
from dask_sampling.formats.opening import source_of_node
from dask_sampling.formats.registry import open_tree
from dask_sampling.formats.source import ArraySource
from dask_sampling.labels.stored import StoredColumn
from dask_sampling.labels.values import decoded
from dask_sampling.plan.answers import join
from dask_sampling.plan.request import Ints
from dask_sampling.storage.location import Location
from dask_sampling.write.rows import SampledRows, write_rows
from dask_sampling.write.sinks import Sink, write_array

_RECORD = f"{anndata.UNS}/dask_sampling"


@dataclass(frozen=True)
class _OpenTable:
    """A dataframe's columns, after its index."""

    columns: list[StoredColumn]

    @classmethod
    def of(cls, table: anndata.StoredTable) -> _OpenTable:
        return cls([StoredColumn.of(table.column(name)) for name in table.index_and_names])


Element = ArraySource | _OpenTable | StoredColumn


@dataclass(frozen=True)
class AnnDataFile:
    """What is copied. ``per_cell`` has the elements with a row for each cell, by path."""

    per_cell: Mapping[str, Element]
    var: _OpenTable | None
    left_out: list[str]

    @classmethod
    def of(cls, files: Sequence[Location], dataset: str | None) -> AnnDataFile:
        with open_tree(files[0]) if len(files) == 1 else nullcontext() as outer:
            root = outer and inside_wrapper(outer)
            if root is None or (obs := anndata.obs_of(root)) is None:
                raise ArgumentError(
                    "Only a sample of one AnnData file can be saved as .h5ad. "
                    "Save this one as .npz, .h5 or .zarr."
                )
            if dataset is not None and dataset.strip("/") != root.path_to(anndata.MATRIX):
                raise ArgumentError(
                    Message(
                        "A .h5ad output holds X, obsm and layers together, so leave ",
                        Argument("dataset"),
                        " out.",
                    )
                )
            found = {anndata.OBS: obs, **anndata.per_cell_elements(root)}
            var, left_out = anndata.var_of(root), anndata.other_elements(root)
            left_out += [path for path, element in found.items() if element is None]
            per_cell = {path: _opened(each) for path, each in found.items() if each is not None}
            cells = cls(per_cell, _OpenTable.of(var) if var else None, left_out)
            cells._check_lengths(str(root))
        return cells

    @property
    def main(self) -> ArraySource:
        """``X``, or in a file without it the cells' names."""
        return _sources(self.per_cell.get(anndata.MATRIX) or self.per_cell[anndata.OBS])[0]

    def locations(self) -> list[Location]:
        """Return every file that is copied from."""
        elements = [*self.per_cell.values(), *([self.var] if self.var else [])]
        return [place for each in elements for part in _parts(each) for place in part.locations()]

    def _check_lengths(self, file: str) -> None:
        for path, element in self.per_cell.items():
            if any(source.shape[:1] != self.main.shape[:1] for source in _sources(element)):
                raise FormatError(f"{file} is corrupt: its {path!r} has no row for each cell.")

    def write(
        self, sink: Sink, indices: Ints, record: Mapping[str, np.ndarray], advance: Advance
    ) -> None:
        """Write the cells at ``indices``, with the ``record`` of their draw."""
        sink.describe("/", anndata.root_attributes())
        for group in (*anndata.PER_CELL_GROUPS, anndata.UNS, _RECORD):
            sink.describe(group, anndata.mapping_attributes())
        for name, values in record.items():
            _write_values(sink, f"{_RECORD}/{name}", values)
        if self.var is not None:
            _write_table(sink, anndata.VAR, self.var, None)
        sizes = {path: _row_bytes(element) for path, element in self.per_cell.items()}
        for path, element in self.per_cell.items():
            share = sizes[path] / sum(sizes.values())
            _write(sink, path, element, indices, _scaled(advance, share))


def _opened(found: Node | anndata.StoredTable | anndata.ColumnArrays) -> Element:
    if isinstance(found, Node):
        return source_of_node(found)
    if isinstance(found, anndata.StoredTable):
        return _OpenTable.of(found)
    return StoredColumn.of(found)


def _parts(element: Element) -> Sequence[ArraySource | StoredColumn]:
    return element.columns if isinstance(element, _OpenTable) else [element]


def _sources(element: Element) -> list[ArraySource]:
    return [part.source if isinstance(part, StoredColumn) else part for part in _parts(element)]


def _row_bytes(element: Element) -> int:
    return sum(source.nbytes(source.shape[1:]) for source in _sources(element))


def _scaled(advance: Advance, share: float) -> Advance:
    return lambda step: advance(step * share)


def _write(sink: Sink, path: str, element: Element, indices: Ints, advance: Advance) -> None:
    if isinstance(element, ArraySource):
        rows = SampledRows(element, indices)
        write_rows(sink, path, rows, advance)
        if not element.sparse:
            is_text = element.dtype.kind in "OTU"
            sink.describe(path, anndata.array_attributes(len(rows.shape), is_text=is_text))
        return
    if isinstance(element, _OpenTable):
        _write_table(sink, path, element, indices)
    else:
        _write_column(sink, path, element, indices)
    advance(1)


def _write_table(sink: Sink, path: str, table: _OpenTable, indices: Ints | None) -> None:
    index, *columns = table.columns
    order = np.array(
        [column.title for column in columns], sink.holder(np.dtype(str), is_field=False)
    )
    sink.describe(path, anndata.table_attributes(index.title, order))
    _write_column(sink, f"{path}/{index.title}", replace(index, mask=None), indices)
    for column in columns:
        _write_column(sink, f"{path}/{column.title}", column, indices)


def _write_column(sink: Sink, path: str, column: StoredColumn, indices: Ints | None) -> None:
    values = _read(column, indices)
    if column.categories is not None:
        group = anndata.categorical_group(values, column.categories, ordered=column.ordered)
    elif column.mask is not None:
        mask = _read(StoredColumn(path, column.mask), indices)
        group = anndata.nullable_group(values, mask, column.na_value)
    else:
        _write_values(sink, path, values)
        return
    sink.describe(path, group.attributes)
    for name, member in group.members.items():
        _write_values(sink, f"{path}/{name}", member)


def _write_values(sink: Sink, path: str, values: np.ndarray) -> None:
    is_text = values.dtype.kind in "OSTU"
    write_array(sink, path, decoded(values).astype(object) if is_text else values)
    sink.describe(path, anndata.array_attributes(values.ndim, is_text=is_text))


def _read(column: StoredColumn, indices: Ints | None) -> np.ndarray:
    if indices is None:
        return column.stored()
    values: np.ndarray = join([*map(column.pick, SampledRows(column.source, indices).blocks())])
    return values

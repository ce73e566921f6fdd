"""The sampled cells of an AnnData file of any age, written in today's ``.h5ad`` encoding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_sampling.choose.selection import Selection
from dask_sampling.cli.inputs import Inputs
from dask_sampling.cli.messages import Advance
from dask_sampling.cli.saving.dtypes import write_array
from dask_sampling.cli.saving.layout import record_of
from dask_sampling.cli.saving.rows import Rows, write_rows
from dask_sampling.cli.saving.sinks import Sink
from dask_sampling.errors import ArgumentError, FormatError
from dask_sampling.formats.hierarchy import Node, holds_array
from dask_sampling.formats.opening import source_of_node
from dask_sampling.formats.source import ArraySource, join_rows
from dask_sampling.labels.frames import Frame, StoredColumn, inside_wrapper, obs_of
from dask_sampling.labels.values import decoded
from dask_sampling.plan.request import Ints
from dask_sampling.storage.location import Location

_MOST_NAMES = 100_000
_COPIED = ("X", "obs", "var", "obsm", "layers")
# The versions that anndata has given each encoding since 0.8. Any other is at 0.2.0.
_FIRST_VERSION = (
    "anndata",
    "dict",
    "nullable-integer",
    "nullable-boolean",
    "nullable-string-array",
)


@dataclass(frozen=True)
class Table:
    """A dataframe's columns, after its index."""

    columns: list[StoredColumn]

    @classmethod
    def of(cls, frame: Frame) -> Table:
        # Before anndata 0.7, the index is the first field.
        index = frame.names[0] if frame.index is None else frame.index
        return cls([frame.column(name) for name in dict.fromkeys([index, *frame.names])])


Element = ArraySource | Table | StoredColumn


@dataclass(frozen=True)
class Cells:
    """``per_cell`` has, by their paths, the elements with a row for each cell."""

    per_cell: Mapping[str, Element]
    var: Table | None
    left_out: list[str]

    @classmethod
    def of(cls, inputs: Inputs) -> Cells:
        with inputs.root() as outer:
            root = inside_wrapper(outer)
            obs = obs_of(root)
            if obs is None or len(inputs.data_files) > 1:
                raise ArgumentError(
                    "Only a sample of one AnnData file can be saved as .h5ad. "
                    "Save this one as .npz, .h5 or .zarr."
                )
            if inputs.dataset is not None and inputs.dataset.strip("/") != root.path_to("X"):
                raise ArgumentError(
                    "A .h5ad output holds X, obsm and layers together, so leave --dataset out."
                )
            found = {"obs": Table.of(obs), **_elements(root)}
            var = root.child("var")
            frame = var and Frame.at(var, root)
            others = [name for name in root.names(_MOST_NAMES) if name not in _COPIED]
            left_out = [name for name in others if _has_content(root.child(name))]
            left_out += [path for path, element in found.items() if element is None]
            per_cell = {path: element for path, element in found.items() if element is not None}
            cells = cls(per_cell, Table.of(frame) if frame else None, left_out)
            cells._check_lengths(str(root))
        return cells

    @property
    def main(self) -> ArraySource:
        """``X``, or in a file without it the cells' names."""
        return _sources(self.per_cell.get("X") or self.per_cell["obs"])[0]

    def locations(self) -> list[Location]:
        """Return every file that is copied from."""
        elements = [*self.per_cell.values(), *([self.var] if self.var else [])]
        return [place for each in elements for part in _parts(each) for place in part.locations()]

    def _check_lengths(self, file: str) -> None:
        for path, element in self.per_cell.items():
            if any(source.shape[:1] != self.main.shape[:1] for source in _sources(element)):
                raise FormatError(f"{file} is corrupt: its {path!r} has no row for each cell.")

    def write(self, sink: Sink, selection: Selection, origin: str, advance: Advance) -> None:
        _mark(sink, "/", "anndata")
        for group in ("obsm", "layers", "uns", "uns/dask_sampling"):
            _mark(sink, group, "dict")
        for name, values in record_of(selection, origin).items():
            _write_values(sink, f"uns/dask_sampling/{name}", values)
        if self.var is not None:
            _write_table(sink, "var", self.var, None)
        sizes = {path: _row_bytes(element) for path, element in self.per_cell.items()}
        for path, element in self.per_cell.items():
            share = sizes[path] / sum(sizes.values())
            _write(sink, path, element, selection.indices, _scaled(advance, share))


def _elements(root: Node) -> dict[str, Element | None]:
    """Return ``X`` and the members of ``obsm`` and ``layers``; ``None`` for an unknown encoding."""
    found: dict[str, Element | None] = {}
    if matrix := root.child("X"):
        found["X"] = _element(matrix, root)
    for name in ("obsm", "layers"):
        if (group := root.child(name)) is None:
            continue
        # Before anndata 0.7, obsm is one compound array.
        if fields := group.is_array and Frame.at(group, root):
            found |= {f"{name}/{field}": fields.column(field) for field in fields.names}
        for member in group.names(_MOST_NAMES):
            if node := group.child(member):
                found[f"{name}/{member}"] = _element(node, group)
    return found


def _element(node: Node, parent: Node) -> Element | None:
    if holds_array(node):
        return source_of_node(node)
    frame = Frame.at(node, parent)
    return Table.of(frame) if frame else None


def _has_content(node: Node | None) -> bool:
    return node is not None and (
        bool(node.source().shape) if node.is_array else bool(node.names(1))
    )


def _parts(element: Element) -> Sequence[ArraySource | StoredColumn]:
    return element.columns if isinstance(element, Table) else [element]


def _sources(element: Element) -> list[ArraySource]:
    return [part.source if isinstance(part, StoredColumn) else part for part in _parts(element)]


def _row_bytes(element: Element) -> int:
    return sum(source.nbytes(source.shape[1:]) for source in _sources(element))


def _scaled(advance: Advance, share: float) -> Advance:
    return lambda step: advance(step * share)


def _write(sink: Sink, path: str, element: Element, indices: Ints, advance: Advance) -> None:
    if isinstance(element, ArraySource):
        rows = Rows(element, indices)
        write_rows(sink, path, rows, advance)
        if not rows.is_sparse:
            _mark(sink, path, "string-array" if element.dtype.kind in "OTU" else "array")
        return
    if isinstance(element, Table):
        _write_table(sink, path, element, indices)
    else:
        _write_column(sink, path, element, indices)
    advance(1)


def _write_table(sink: Sink, path: str, table: Table, indices: Ints | None) -> None:
    index, *columns = table.columns
    order = np.array(
        [column.title for column in columns], sink.holder(np.dtype(str), is_field=False)
    )
    _mark(sink, path, "dataframe", {"_index": index.title, "column-order": order})
    _write_column(sink, f"{path}/{index.title}", replace(index, mask=None), indices)
    for column in columns:
        _write_column(sink, f"{path}/{column.title}", column, indices)


def _write_column(sink: Sink, path: str, column: StoredColumn, indices: Ints | None) -> None:
    values = _read(column, indices)
    if column.categories is not None:
        _mark(sink, path, "categorical", {"ordered": column.ordered})
        _write_values(sink, f"{path}/categories", column.categories)
        _write_values(sink, f"{path}/codes", values)
    elif column.mask is not None:
        kinds = {"b": "boolean", "i": "integer", "u": "integer"}
        gap = {"na-value": column.na_value} if column.na_value else {}
        _mark(sink, path, f"nullable-{kinds.get(values.dtype.kind, 'string-array')}", gap)
        _write_values(sink, f"{path}/values", values)
        _write_values(sink, f"{path}/mask", _read(StoredColumn(path, column.mask), indices))
    else:
        _write_values(sink, path, values)


def _read(column: StoredColumn, indices: Ints | None) -> np.ndarray:
    if indices is None:
        return column.stored()
    values: np.ndarray = join_rows([*map(column.pick, Rows(column.source, indices).blocks())])
    return values


def _write_values(sink: Sink, path: str, values: np.ndarray) -> None:
    is_text = values.dtype.kind in "OSTU"
    write_array(sink, path, decoded(values).astype(object) if is_text else values)
    if values.ndim:
        _mark(sink, path, "string-array" if is_text else "array")
    else:
        _mark(sink, path, "string" if is_text else "numeric-scalar")


def _mark(sink: Sink, path: str, encoding: str, more: Mapping[str, Any] | None = None) -> None:
    version = "0.1.0" if encoding in _FIRST_VERSION else "0.2.0"
    sink.describe(path, {"encoding-type": encoding, "encoding-version": version, **(more or {})})

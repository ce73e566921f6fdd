"""What Parquet and Arrow files share: rows as Arrow tables, and each column as an array."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dask_sampling.errors import FormatError
from dask_sampling.formats.node import Node
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.request import Ints, Request, Shape
from dask_sampling.sources.arrow import array_type, as_numpy, table_of
from dask_sampling.sources.source import ArraySource, digest
from dask_sampling.sources.stored import Address, StoredSource
from dask_sampling.storage.reader import FileChanged, Reader

# A dask block of a column is a multiple of about this many bytes, however long a row group is.
_BLOCK_BYTES = 16 << 20


def grid_of_rows(edges: Ints) -> Grid:
    edges = np.unique(edges)
    return Grid((int(edges[-1]),), (int(np.diff(edges).max(initial=1)),), edges=edges)


@dataclass(frozen=True, eq=False)
class TableSource(StoredSource):
    """Some columns of a file. It answers a request for rows with a ``pyarrow.Table``."""

    schema: Any
    #: About how many bytes a row has in each column.
    sizes: Mapping[str, int]

    @classmethod
    def of(cls, address: Address, grid: Grid, schema: Any, sizes: Mapping[str, int]) -> Self:
        return cls(address, grid, np.dtype(object), None, schema, sizes).pinned()

    @abstractmethod
    def take(self, reader: Reader, rows: Ints) -> list[list[Any]]:
        """Return the pieces of each column at some rows, which are distinct and ascending."""

    @abstractmethod
    def list_width(self) -> int | None:
        """Return the length that the lists in the first column all seem to have."""

    @property
    def largest(self) -> str:
        return max(self.sizes, key=self.sizes.__getitem__)

    def select(self, titles: Sequence[str]) -> Self:
        import pyarrow

        for title in titles:
            if len(self.schema.get_all_field_indices(title)) > 1:
                raise FormatError(f"{self.address} has several columns called {title!r}.")
        schema = pyarrow.schema(map(self.schema.field, titles))
        return replace(self, schema=schema, sizes={title: self.sizes[title] for title in titles})

    def raw(self, reader: Reader, request: Request) -> Any:
        rows = request.starts[0]
        return table_of(self.take(reader, rows) if len(rows) else [], self.schema)

    def read(self, request: Request) -> Any:
        with self.reading() as reader:
            return self.raw(reader, request)

    def read_rows(self, rows: Ints) -> Any:
        return self.read(Request((rows,), (1,)))

    def nbytes(self, shape: Shape) -> int:
        return shape[0] * max(sum(self.sizes.values()), 1)

    def token(self) -> str:
        return digest(super().token(), self.schema.names)


@dataclass(frozen=True, eq=False)
class ColumnArray(StoredSource):
    """A column as an array. A vector in each row gives it a second axis."""

    #: All the columns of its file, and only its own.
    file: TableSource | None
    table: TableSource

    @classmethod
    def of(cls, file: TableSource, title: str) -> ColumnArray:
        table = file.select([title])
        dtype, row_shape = array_type(table.schema.types[0], table.list_width())
        address = replace(table.address, dataset=title, pinned_at=None)
        grid = _with_row_shape(table.grid, row_shape)
        return cls(address, grid, dtype, None, file, table)

    @property
    def advice(self) -> str:  # type: ignore[override]
        return self.table.advice

    def raw(self, reader: Reader, request: Request) -> np.ndarray:
        starts, length = request.starts[0], request.size[0]
        rows = np.add.outer(starts, np.arange(length)).ravel()
        rows = np.unique(rows) if request.axes else rows
        # A piece of a window may reach past the end.
        inside = rows[rows < self.shape[0]]
        column = self.table.raw(reader, Request((inside,), (1,))).column(0)
        values = as_numpy(column, self.dtype, self.shape[1:], str(self.address))
        if len(inside) < len(rows):
            values = np.resize(values, (len(rows), *self.shape[1:]))
        places = rows.searchsorted(starts) if 0 in request.axes else 0
        picked: np.ndarray = np.require(request.along(0, places).pick(values), None, "W")
        return picked

    def for_request(self, request: Request) -> ColumnArray:
        try:
            grid = self.table.for_request(request).grid
        except FileChanged:
            return self  # Reading looks the column up again.
        return replace(self, grid=_with_row_shape(grid, self.shape[1:]))

    def for_tasks(self, requests: Sequence[Request]) -> Sequence[ColumnArray]:
        return [replace(self, file=None)] * len(requests)

    def decoded_unit(self) -> Shape | None:
        unit = self.table.decoded_unit()
        return unit and (*unit, *self.chunks[1:])

    def block_unit(self) -> Shape:
        rows = max(_BLOCK_BYTES // max(self.nbytes(self.shape[1:]), 1), 1)
        return (min(self.chunks[0], rows), *self.chunks[1:])


def _with_row_shape(grid: Grid, row_shape: Shape) -> Grid:
    chunks = (*grid.chunks, *(max(length, 1) for length in row_shape))
    return replace(grid, shape=(*grid.shape, *row_shape), chunks=chunks)


class TableNode(Node):
    """The root of a file that is a table. Its children are the columns."""

    is_array = False
    path = ""

    def __init__(self, table: TableSource) -> None:
        self.location, self.table = table.address.location, table

    def source(self) -> ArraySource:
        return self.table

    def names(self, limit: int) -> list[str]:
        return list(self.table.schema.names[:limit])

    def child(self, path: str) -> Node | None:
        titles = (title for title in (path, path.strip("/")) if title in self.table.sizes)
        return next((_ColumnNode(self.table, title) for title in titles), None)


class _ColumnNode(Node):
    is_array = True

    def __init__(self, table: TableSource, title: str) -> None:
        self.location, self.path, self._table = table.address.location, title, table

    def source(self) -> ArraySource:
        return self._source

    @cached_property
    def _source(self) -> ColumnArray:
        return ColumnArray.of(self._table, self.path)

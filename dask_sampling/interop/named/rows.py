"""Names in a table, or in the ``obs`` of an AnnData. Its columns are read a block at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.errors import FormatError, UnknownNameError
from dask_sampling.graph.sharing import unit_along
from dask_sampling.interop.named.base import Named
from dask_sampling.interop.parts import Parts
from dask_sampling.interop.tables.base import DataTable
from dask_sampling.interop.tables.files import FileTable
from dask_sampling.labels.containers import ReadInBlocks
from dask_sampling.labels.expression import Expression
from dask_sampling.labels.matching import matched_by_name
from dask_sampling.opening.columns import table_behind
from dask_sampling.plan.request import Shape
from dask_sampling.sources.joined import Joined
from dask_sampling.sources.source import ArraySource
from dask_sampling.tables.column import Column
from dask_sampling.tables.files import TableFile
from dask_sampling.tables.frames import FrameTable, combined
from dask_sampling.tables.joining import joined_column
from dask_sampling.tables.rows import LabelRows
from dask_sampling.tables.table import Table


@dataclass(frozen=True)
class NamedRows(Named):
    """Tables end to end. ``describe`` gives their rows, for a draw from some columns."""

    tables: Sequence[Table]
    describe: Callable[[Sequence[str]], Dimensions]
    decoded_rows: Callable[[], int | None]
    block_rows: int = 1
    is_thread_safe: bool = False

    @classmethod
    def of_table(cls, table: DataTable) -> NamedRows:
        return cls(
            [table], table.dimensions, table.decoded_rows, table.block_rows, table.is_thread_safe
        )

    @classmethod
    def of_cells(cls, files: Sequence[Parts]) -> NamedRows:
        tables, lengths = [file.obs for file in files], [file.n_cells for file in files]
        matrices = [each for path, each in files[0].matrices.items() if "obsp/" not in path]
        largest = max(matrices, key=lambda each: each.nbytes(each.shape), default=None)
        named = cls._stored(tables, lengths, largest, [at for f in files for at in f.locations()])
        if len(tables) > 1 or not isinstance(tables[0], FrameTable):
            return named
        # A draw must not keep all of obs alive.
        rows = Dimensions.of(tables[0].frame, ())
        return replace(named, describe=lambda titles: rows)

    @classmethod
    def behind(cls, source: ArraySource) -> NamedRows:
        """Return what the files of an array, just as they store it, have for each of its rows."""
        arrays = source.sources if isinstance(source, Joined) and not source.axis else [source]
        tables = [table_behind(array, 0) for array in arrays]
        files = [table for table in tables if isinstance(table, TableFile)]
        if len(files) == len(tables):
            return cls.of_table(FileTable(files))
        return cls._stored(tables, [array.shape[0] for array in arrays], source, [])

    @classmethod
    def _stored(
        cls, tables: Sequence[Table], lengths: list[int], largest: ArraySource | None, files: Any
    ) -> NamedRows:
        def describe(titles: Sequence[str]) -> Dimensions:
            rows = LabelRows(tables, lengths, titles, files)
            return Dimensions((Dimension(sum(lengths), table=rows),))

        def decoded_rows() -> int | None:
            unit = largest and unit_along(largest, (0,))
            return unit[0] if unit else None

        return cls(tables, describe, decoded_rows)

    def titles(self) -> list[str]:
        return self.tables[0].titles()

    def column(self, name: str) -> Column:
        parts = [_column_or_index(table, name) for table in self.tables]
        column = joined_column(parts, [table.name for table in self.tables])
        if (len(column),) != self.describe(()).shape or column.values.shape[1:]:
            raise FormatError(f"{column.name} does not have one value for each row.")
        return column

    def labels(self, names: Sequence[str]) -> ReadInBlocks:
        columns = list(map(self.column, names))
        rows = self.describe([column.title for column in columns])
        return self._in_blocks(partial(_labels, columns), rows)

    def mask(self, expression: Expression) -> ReadInBlocks:
        read = partial(_mask, expression, list(map(self.column, expression.columns.values())))
        if expression.is_row_by_row:
            return self._in_blocks(read, self.describe(()))
        return ReadInBlocks.held(read(None), self.describe(()))

    def _in_blocks(self, read: Callable[[slice], Any], rows: Dimensions) -> ReadInBlocks:
        return ReadInBlocks(read, rows, (self.block_rows,), self.is_thread_safe)

    def unit(self, labels: Dimensions) -> Shape | None:
        rows = self.decoded_rows()
        return (rows,) if rows and rows > 1 else None

    def all_rows(self) -> Dimensions:
        return self.describe(())

    def matched(self, labels: Any) -> Any:
        return matched_by_name(labels, self.describe(()))

    def dimensions(self, labels: Dimensions) -> Dimensions:
        return self.describe(())


def _column_or_index(table: Table, name: str) -> Column:
    try:
        return table.column(name)
    except UnknownNameError:
        names = table.row_names()
        if names is None or name not in ("index", names.title):
            raise
        return replace(names, title="")


def _labels(columns: Sequence[Column], rows: slice) -> Any:
    return combined([column.as_labels(rows) for column in columns], "labels")


def _mask(expression: Expression, columns: Sequence[Column], rows: slice | None) -> Any:
    return expression.evaluate(*(column.to_pandas(rows) for column in columns))

"""A table in Parquet or Arrow files."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import dask
import numpy as np

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.choose.selection import Selection
from dask_sampling.graph.explain import remember
from dask_sampling.graph.sample import SamplePlan
from dask_sampling.graph.tables import answers_of, plan_rows
from dask_sampling.graph.threads import live_scheduler
from dask_sampling.interop.cells import checked_join
from dask_sampling.interop.tables.base import DataTable
from dask_sampling.plan.request import Ints
from dask_sampling.sources.arrow import taken
from dask_sampling.storage.location import Location
from dask_sampling.tables.column import Column
from dask_sampling.tables.files import UNNAMED_INDEX, JoinedFiles, TableFile
from dask_sampling.tables.frames import FetchedColumn
from dask_sampling.tables.rows import JoinedRows, LabelRows
from dask_sampling.tables.table import ColumnKey

# A longer row group is read in parts, to bound the memory.
_LONGEST_BLOCK = 1 << 21


class FileTable(DataTable):
    is_thread_safe = True

    def __init__(
        self,
        files: Sequence[TableFile],
        named: Sequence[Location] = (),
        titles: Sequence[str] | None = None,
        join: str | None = None,
    ) -> None:
        self.files, self._join = files, join
        self.name = files[0].name + (f" and {len(files) - 1:,} more" if files[1:] else "")
        self.locations = [*named, *(file.source.address.location for file in files)]
        self._titles = list(self._all_titles() if titles is None else titles)
        group = files[0].source.chunks[0]
        self.block_rows = group if group <= _LONGEST_BLOCK else 1

    def _all_titles(self) -> list[str]:
        # A writer may leave an empty part, whose columns it did not know.
        each = [file.titles() for file in self.files if len(file)] or [self.files[0].titles()]
        every = dict.fromkeys(title for titles in each for title in titles)
        shared = set(every).intersection(*each)
        if self._join is None:
            return [title for title in every if title in shared or not self._is_leftover(title)]
        return [title for title in every if title in shared or self._join == "outer"]

    def _is_leftover(self, title: str) -> bool:
        """pandas stores its row numbers only in those parts from which rows were dropped."""
        schemas = [file.source.schema for file in self.files if title in file.source.sizes]
        return title.startswith(UNNAMED_INDEX) and all(
            each.field(title).type == "int64" for each in schemas
        )

    def __len__(self) -> int:
        return sum(map(len, self.files))

    def titles(self) -> list[str]:
        return self._titles

    def title_of(self, key: ColumnKey) -> str:
        return (
            key if isinstance(key, str) and key in self.files[0].folders else super().title_of(key)
        )

    def select(self, titles: Sequence[str]) -> FileTable:
        return FileTable(self.files, self.locations or (), titles, self._join)

    def chosen(self, columns: Any, join: str | None = None) -> DataTable:
        if join is None:
            return super().chosen(columns)
        return FileTable(self.files, self.locations or (), None, checked_join(join)).chosen(columns)

    @cached_property
    def _joined(self) -> JoinedFiles:
        return JoinedFiles(self.files, self._titles, fills_gaps=self._join == "outer")

    def column(self, key: ColumnKey) -> Column:
        title = self.title_of(key)
        fetch = JoinedFiles(self.files, [title], fills_gaps=self._join == "outer").only_column
        return FetchedColumn.of(self.name, title, len(self), fetch)

    def row_names(self) -> Column | None:
        names = self.files[0].row_names()
        is_stored = names and names.title in self._titles and not self.files[0].guesses_row_names
        return self.column(names.title) if names and is_stored else None

    def unstored_ids(self, rows: Ints) -> dict[str, Any]:
        """Return a named ``RangeIndex`` at ascending rows, which no column holds."""
        axis, first = self.dimensions().axes[0], self.files[0]
        if (title := first.range_title) is None or not len(rows):
            return {}
        ids = axis.titled(title, distinct := np.unique(rows))
        is_whole = ids and len(ids.values) == len(distinct) and title not in self._titles
        return {title: ids.values[distinct.searchsorted(rows)]} if ids and is_whole else {}

    def dimensions(self, labels: Sequence[str] = ()) -> Dimensions:
        lengths = list(map(len, self.files))
        if not labels:
            return Dimensions((Dimension(len(self), table=JoinedRows(self.files, lengths)),))
        files = [TableFile(file.source, file.partition, labels) for file in self.files]
        rows = LabelRows(files, lengths, labels, self.locations or ())
        return Dimensions((Dimension(len(self), table=rows),))

    def decoded_rows(self) -> int | None:
        filled = (each for each in self._joined.sources if each.shape[0] and each.sizes)
        unit = next((source.decoded_unit() for source in filled), None)
        return unit[0] if unit else None

    def plan(self, rows: Ints) -> SamplePlan:
        return plan_rows(self._joined, np.unique(rows))

    def take(self, rows: Ints, selection: Selection | None = None) -> Any:
        plan = self.plan(rows)
        with live_scheduler():
            answers = answers_of(plan).compute()
        return remember(_in_order(self._joined, rows, answers), plan, selection)

    def lazy(self, rows: Ints) -> Any:
        assemble = partial(_in_order, self._joined, rows)
        return dask.delayed(assemble, pure=False)(answers_of(self.plan(rows)))


def _in_order(files: JoinedFiles, rows: Ints, answers: Sequence[Any]) -> Any:
    distinct, places = np.unique(rows, return_inverse=True)
    table = files.assembled(distinct, answers)
    return table if np.array_equal(distinct, rows) else taken(table, places)

"""The tables of pandas, polars, Arrow, Hugging Face and Lance, which take their own rows."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimensions
from dask_sampling.align.names import Names
from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError, ArgumentTypeError
from dask_sampling.interop.tables.base import DataTable
from dask_sampling.libraries import is_instance, is_pandas
from dask_sampling.plan.request import Ints
from dask_sampling.sources.arrow import import_arrow, taken
from dask_sampling.storage.location import Location
from dask_sampling.tables.column import Column
from dask_sampling.tables.files import pandas_index
from dask_sampling.tables.frames import FrameTable


def table_of_library(data: Any) -> DataTable | None:
    if is_pandas(data) or is_instance(data, "pandas", "Index"):
        return PandasTable(data)
    if is_instance(data, "polars", "DataFrame", "LazyFrame"):
        return PolarsTable(data)
    if is_instance(data, "pyarrow", "Table", "RecordBatch"):
        return ArrowTable(data)
    if is_instance(data, "pyarrow.dataset", "Dataset"):
        return ArrowDataset(data, data.schema.names)
    if is_instance(data, "datasets", "IterableDataset", "DatasetDict"):
        raise ArgumentTypeError(
            f"A {type(data).__name__} has no rows to take by position. Pass one split of a "
            "dataset that was loaded without streaming, or the URL of its Parquet files."
        )
    return HuggingFaceTable(data) if is_instance(data, "datasets", "Dataset") else None


class PandasTable(FrameTable, DataTable):
    """A ``DataFrame``, or in a mapping also a ``Series`` or an ``Index``."""

    is_in_memory, has_schema = True, False

    def __init__(self, given: Any, titles: Sequence[str] | None = None) -> None:
        super().__init__(given if given.ndim == 2 else given.to_frame(), DataTable.name)
        self._given, self._chosen, self.identity = given, titles, uuid.uuid4().hex

    def __len__(self) -> int:
        return len(self.frame)

    def select(self, titles: Sequence[str]) -> DataTable:
        return PandasTable(self._given, titles)

    def take(self, rows: Ints, selection: Selection | None = None) -> Any:
        small = self._given.take(rows)
        return small if self._chosen is None else small.iloc[:, self.positions(self._chosen)]

    def to_arrow(self, rows: Ints) -> Any:
        return arrow_of_pandas(self.take(rows), keeps_index=not Names(self.frame.index).only_count)

    def index(self) -> Column | None:
        is_default = self.frame.index.name is None and Names(self.frame.index).only_count
        return None if is_default else FrameTable.row_names(self)

    def row_names(self) -> Column | None:
        return self._names

    def dimensions(self, labels: Sequence[str] = ()) -> Dimensions:
        found = Dimensions.of(self._given, [len(self)])
        if self._given.ndim == 1:
            return found
        return replace(found, axes=(replace(found.axes[0], table=self._rows(labels)),))


def arrow_of_pandas(frame: Any, *, keeps_index: bool) -> Any:
    pa = import_arrow("Saving a table")
    try:
        return pa.Table.from_pandas(
            frame if frame.ndim == 2 else frame.to_frame(), None, keeps_index
        )
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        cause = "; ".join(map(str, error.args[::-1]))
        raise ArgumentError(f"Parquet cannot hold this table: {cause}.") from error


class PolarsTable(DataTable):
    def __init__(self, frame: Any) -> None:
        import polars

        self._frame, self.is_in_memory = frame, isinstance(frame, polars.DataFrame)
        self._length: int = frame.lazy().select(polars.len()).collect().item()
        self.locations = () if self.is_in_memory else None
        # A query may give its rows in another order each time that it runs.
        self.identity = uuid.uuid4().hex if self.is_in_memory else None

    def __len__(self) -> int:
        return self._length

    def titles(self) -> list[str]:
        return list(self._frame.collect_schema().names())

    def select(self, titles: Sequence[str]) -> DataTable:
        import polars

        # A name such as "^a$" would be taken for a pattern.
        return PolarsTable(self._frame.select(polars.nth(*self.positions(titles))))

    def take(self, rows: Ints, selection: Selection | None = None) -> Any:
        import polars

        if self.is_in_memory:
            return self._frame[rows]
        # A filter can be streamed, whereas gathering would load all the rows.
        distinct, places = np.unique(rows, return_inverse=True)
        number = "_" * max(map(len, self.titles())) + "row"
        is_wanted = polars.col(number).is_in(distinct.tolist())
        kept = self._frame.with_row_index(number).filter(is_wanted).drop(number)
        return kept.select(polars.all().gather(polars.Series(places)))

    def to_arrow(self, rows: Ints) -> Any:
        import_arrow()
        return self.take(rows).lazy().collect().to_arrow()

    def fetch(self, title: str, rows: Ints | slice) -> Any:
        if not isinstance(rows, slice):
            return super().fetch(title, rows)
        import polars

        import_arrow()
        column = self._frame.lazy().select(polars.nth(self.titles().index(title)))
        return column[rows.start : rows.stop].collect().to_arrow().column(0)


def _stored_index(table: DataTable, schema: Any) -> Column | None:
    titles = [title for title in pandas_index(schema) if title in table.titles()]
    return table.find(titles[0]) if len(titles) == 1 else None


class ArrowTable(DataTable):
    is_in_memory = is_thread_safe = True

    def __init__(self, table: Any) -> None:
        self._table, self.identity = table, uuid.uuid4().hex

    def __len__(self) -> int:
        return len(self._table)

    def titles(self) -> list[str]:
        return list(self._table.schema.names)

    def select(self, titles: Sequence[str]) -> DataTable:
        return ArrowTable(self._table.select(titles))

    def index(self) -> Column | None:
        return _stored_index(self, self._table.schema)

    def take(self, rows: Ints, selection: Selection | None = None) -> Any:
        return taken(self._table, rows)

    def to_arrow(self, rows: Ints) -> Any:
        small = self.take(rows)
        return small if hasattr(small, "to_batches") else import_arrow().Table.from_batches([small])

    def fetch(self, title: str, rows: Ints | slice) -> Any:
        column = self._table.column(title)
        return column[rows] if isinstance(rows, slice) else taken(column, rows)


class ArrowDataset(DataTable):
    """A Lance dataset, or one of ``pyarrow.dataset``."""

    def __init__(self, dataset: Any, titles: Sequence[str], length: int | None = None) -> None:
        self._dataset, self._titles, self.identity = dataset, list(titles), uuid.uuid4().hex
        self._length: int = dataset.count_rows() if length is None else length
        self._is_lance = is_instance(dataset, "lance", "LanceDataset")
        paths = [dataset.uri] if self._is_lance else getattr(dataset, "files", None)
        self.locations = paths and list(map(Location.of, paths))

    def __len__(self) -> int:
        return self._length

    def titles(self) -> list[str]:
        return self._titles

    def select(self, titles: Sequence[str]) -> DataTable:
        return ArrowDataset(self._dataset, titles, self._length)

    def index(self) -> Column | None:
        return _stored_index(self, self._dataset.schema)

    def take(self, rows: Ints, selection: Selection | None = None) -> Any:
        distinct, places = np.unique(rows, return_inverse=True)
        table = self._dataset.take(import_arrow().array(distinct), columns=self._titles)
        return table if np.array_equal(distinct, rows) else taken(table, places)

    def fetch(self, title: str, rows: Ints | slice) -> Any:
        if not (self._is_lance and isinstance(rows, slice)):
            return super().fetch(title, rows)
        span = {"offset": int(rows.start), "limit": int(rows.stop - rows.start)}
        return self._dataset.to_table([title], scan_in_order=True, **span).column(0)


class HuggingFaceTable(DataTable):
    def __init__(self, dataset: Any) -> None:
        self._dataset, self._as_arrow = dataset, dataset.with_format("arrow")
        self.locations = [Location.of(file["filename"]) for file in dataset.cache_files]
        self.identity, self.has_transform = uuid.uuid4().hex, dataset.format["type"] == "custom"

    def __len__(self) -> int:
        return len(self._dataset)

    def titles(self) -> list[str]:
        return list(self._dataset.column_names)

    def select(self, titles: Sequence[str]) -> DataTable:
        return HuggingFaceTable(self._dataset.select_columns(list(titles)))

    def take(self, rows: Ints, selection: Selection | None = None) -> Any:
        return self._dataset.select(rows.tolist(), keep_in_memory=True)

    def to_arrow(self, rows: Ints) -> Any:
        return self._as_arrow[rows.tolist()]

    def fetch(self, title: str, rows: Ints | slice) -> Any:
        wanted = (
            slice(int(rows.start), int(rows.stop)) if isinstance(rows, slice) else rows.tolist()
        )
        return self._as_arrow.select_columns([title])[wanted].column(0)

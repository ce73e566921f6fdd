"""Codes the columns of pandas, Arrow and polars, with their categories and missing values."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dask_sampling.choose.coding import Coded, combine, encode
from dask_sampling.errors import ArgumentError, ArgumentTypeError
from dask_sampling.libraries import is_pandas
from dask_sampling.plan.request import Ints
from dask_sampling.sources.memory import Range
from dask_sampling.tables.column import Column, Wanted
from dask_sampling.tables.table import ColumnKey, Table
from dask_sampling.tables.values import Labels, decoded, labels_of


def coded_pandas(labels: Any, argument: str) -> Any:
    if labels.ndim == 2:
        columns = [coded_pandas(column, argument) for _, column in labels.items()]
        return combined(columns, argument)
    if isinstance(labels.dtype, np.dtype):
        return labels.to_numpy()
    array = getattr(labels, "array", labels)
    codes, values = (
        (array.codes, array.categories) if hasattr(array, "categories") else array.factorize()
    )
    codes = codes.astype(np.min_scalar_type(-len(values) - 1))
    codes[codes < 0] = len(values)
    return Coded(np.asarray(values), codes)


def coded_arrow(labels: Any, argument: str) -> Any:
    if hasattr(labels, "columns"):
        return combined([coded_arrow(column, argument) for column in labels.columns], argument)
    if not hasattr(labels, "dictionary_encode"):
        raise ArgumentTypeError(f"{argument} must be a column, but is a {type(labels).__name__}.")
    if labels.null_count == len(labels):
        return np.full(len(labels), None)
    types = sys.modules["pyarrow"].types
    if not labels.null_count and (types.is_integer(labels.type) or types.is_floating(labels.type)):
        return labels.to_numpy()
    try:
        array = labels.dictionary_encode()
    except NotImplementedError:
        return np.fromiter(labels.to_pylist(), object, len(labels))
    if hasattr(array, "combine_chunks"):
        # The chunks' dictionaries together may be too many for a narrow index.
        pyarrow = sys.modules["pyarrow"]
        wide = pyarrow.dictionary(pyarrow.int32(), array.type.value_type)
        array = (array.cast(wide) if array.type.bit_width < 32 else array).combine_chunks()
    if array.dictionary.null_count:
        # to_numpy would make floats of integers that stand beside a null.
        return coded_arrow(array.dictionary_decode(), argument)
    values = array.dictionary.to_numpy(zero_copy_only=False)
    return Coded(values, array.indices.cast("int64").fill_null(len(values)).to_numpy())


def combined(columns: list[Any], argument: str) -> Any:
    """Return the labels that several columns make together."""
    if not columns:
        raise ArgumentError(f"{argument} is a table with no columns.")
    if len(columns) == 1:
        return columns[0]
    return combine([column if isinstance(column, Coded) else encode(column) for column in columns])


@dataclass(frozen=True, eq=False)
class FetchedColumn(Column):
    """A column that another library holds or reads. Its ``values`` are only the rows' numbers."""

    #: Gives some positions, or a range of them, as a pandas ``Series`` or an Arrow column.
    fetch: Callable[[Ints | slice], Any] = field(kw_only=True)
    is_integer: bool = field(default=False, kw_only=True)
    #: Tells it from every other column, if its table has a version.
    identity: str = field(default_factory=lambda: uuid.uuid4().hex, kw_only=True)

    @classmethod
    def of(
        cls, table: str, title: str, length: int, fetch: Callable[[Any], Any], **facts: Any
    ) -> FetchedColumn:
        return cls(f"{title!r} of {table}", Range((length,)), title, fetch=fetch, **facts)

    @property
    def is_plain(self) -> bool:
        return False

    @property
    def holds_integers(self) -> bool:
        return self.is_integer

    def token(self) -> str:
        return self.identity

    def as_labels(self, rows: Wanted = None) -> Labels | Coded:
        values = self._fetched(rows)
        if is_pandas(values):
            return coded_pandas(values, self.name)  # type: ignore[no-any-return]
        found: Labels | Coded = coded_arrow(values, self.name)
        return Coded(decoded(found.values), found.codes) if isinstance(found, Coded) else found

    def read(self, rows: Wanted = None) -> Labels:
        found = self.as_labels(rows)
        return labels_of(found) if isinstance(found, Coded) else np.require(found, None, "W")

    def to_pandas(self, rows: Wanted = None) -> Any:
        values = self._fetched(rows)
        if is_pandas(values):
            return values.array
        return values.to_pandas(types_mapper=_nullable if values.null_count else None).array

    def _fetched(self, rows: Wanted) -> Any:
        return self.fetch(slice(0, len(self)) if rows is None else rows)


def _nullable(kind: Any) -> Any:
    """Beside a null, integers would otherwise be rounded to floats, and booleans be objects."""
    import pandas

    if sys.modules["pyarrow"].types.is_integer(kind):
        return pandas.api.types.pandas_dtype(str(kind).replace("int", "Int").replace("uI", "UI"))
    return pandas.BooleanDtype() if kind == "bool" else None


class FrameTable(Table):
    """A pandas ``DataFrame``."""

    def __init__(self, frame: Any, name: str) -> None:
        self.frame, self.name = frame, name

    def titles(self) -> list[str]:
        return list(map(str, self.frame.columns))

    def column(self, key: ColumnKey) -> Column:
        index = self.frame.index
        if key is not None and key in index.names and key not in self.titles():
            title, values = str(key), index.get_level_values(key).to_series()
        else:
            at = self.position(key)
            title, values = self.titles()[at], self.frame.iloc[:, at]
        return FetchedColumn.of(self.name, title, len(index), partial(_rows_of_series, values))

    def row_names(self) -> Column | None:
        return Column.held(
            self.name, np.asarray(self.frame.index), str(self.frame.index.name or "")
        )


def _rows_of_series(series: Any, rows: Ints | slice) -> Any:
    return series.iloc[rows]

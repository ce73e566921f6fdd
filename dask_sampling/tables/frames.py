"""Codes the columns of pandas, Arrow and polars, with their categories and missing values."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from dask_sampling.choose.coding import Coded, combine, encode
from dask_sampling.errors import ArgumentError, ArgumentTypeError
from dask_sampling.tables.column import Column
from dask_sampling.tables.table import ColumnKey, Table


def coded_pandas(labels: Any, argument: str) -> Any:
    if labels.ndim == 2:
        columns = [coded_pandas(column, argument) for _, column in labels.items()]
        return _from_columns(columns, argument)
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
        return _from_columns([coded_arrow(column, argument) for column in labels.columns], argument)
    if not hasattr(labels, "dictionary_encode"):
        raise ArgumentTypeError(f"{argument} must be a column, but is a {type(labels).__name__}.")
    if labels.null_count == len(labels):
        return np.full(len(labels), None)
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


def _from_columns(columns: list[Any], argument: str) -> Any:
    if not columns:
        raise ArgumentError(f"{argument} is a table with no columns.")
    if len(columns) == 1:
        return columns[0]
    return combine([column if isinstance(column, Coded) else encode(column) for column in columns])


class FrameTable(Table):
    """A pandas ``DataFrame``."""

    def __init__(self, frame: Any, name: str) -> None:
        self.frame, self.name = frame, name

    def titles(self) -> list[str]:
        return list(map(str, self.frame.columns))

    def column(self, key: ColumnKey) -> Column:
        at = self.position(key)
        return Column.held(
            self.name, coded_pandas(self.frame.iloc[:, at], self.name), self.titles()[at]
        )

    def row_names(self) -> Column:
        return Column.held(
            self.name, np.asarray(self.frame.index), str(self.frame.index.name or "")
        )

"""Arrow's columns and tables in memory: taking rows, joining pieces, and turning them to NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from dask_sampling.errors import FormatError, import_extra
from dask_sampling.plan.request import Ints, Shape, run_bounds


def import_arrow(purpose: str = "A table") -> Any:
    return import_extra("pyarrow", extra="arrow", purpose=purpose)


def storage_type(kind: Any) -> Any:
    """Return the type that an extension type, such as a tensor, keeps its values in."""
    return getattr(kind, "storage_type", kind)


def is_list(kind: Any) -> bool:
    types = import_arrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def taken(values: Any, rows: Ints) -> Any:
    """Return some rows of an array, a chunked array or a table, in any order."""
    pa = import_arrow()
    if isinstance(values, pa.Table | pa.RecordBatch):
        columns = [taken(column, rows) for column in values.columns]
        return type(values).from_arrays(columns, schema=values.schema)
    # pyarrow would copy all the chunks into one. Only categories need that, to keep them all.
    if getattr(values, "num_chunks", 1) > 1 and not pa.types.is_dictionary(values.type):
        values, rows = _touched(values, rows)
    try:
        return values.take(rows)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid, pa.ArrowCapacityError):
        # It cannot take from views of text, or join chunks whose offsets or codes would overflow.
        runs = pairwise(run_bounds(rows - np.arange(len(rows))).tolist())
        parts = [values.slice(rows[low], high - low) for low, high in runs]
        joined = column_of(
            [c for part in parts for c in getattr(part, "chunks", [part])], values.type
        )
        return joined if hasattr(values, "chunks") else joined.combine_chunks()


def _touched(column: Any, rows: Ints) -> tuple[Any, Ints]:
    """Return the distinct wanted values of each chunk, and where each row is among them."""
    distinct, places = np.unique(rows, return_inverse=True)
    edges = np.cumsum([0, *map(len, column.chunks)])
    cuts = distinct.searchsorted(edges).tolist()
    pieces = [
        taken(column.chunk(at), distinct[low:high] - edges[at])
        for at, (low, high) in enumerate(pairwise(cuts))
        if low < high
    ]
    return column_of(pieces, column.type), places


def column_of(pieces: Sequence[Any], kind: Any) -> Any:
    """Return arrays end to end, in one chunk if they fit into one."""
    pa = import_arrow()
    # A worker that has not registered an extension type reads its storage.
    pieces = [piece if piece.type == kind else piece.cast(kind) for piece in pieces]
    if len(pieces) > 1:
        with suppress(pa.ArrowException):
            pieces = [pa.concat_arrays(pieces)]
    return pa.chunked_array(pieces, kind)


def table_of(columns: Sequence[Sequence[Any]], schema: Any) -> Any:
    """Return the table of each column's pieces. With none at all, it is empty."""
    pieces = zip(columns or [()] * len(schema), schema.types, strict=True)
    return import_arrow().Table.from_arrays([column_of(*pair) for pair in pieces], schema=schema)


def joined_tables(tables: Sequence[Any], schema: Any) -> Any:
    columns = [
        [c for table in tables for c in table.column(at).chunks] for at in range(len(schema))
    ]
    return table_of(columns, schema)


def array_type(kind: Any, list_width: int | None) -> tuple[np.dtype, Shape]:
    """Return the dtype of a column as an array, and the shape of a row."""
    types, shape, item = import_arrow().types, list[int](), storage_type(kind)
    while types.is_fixed_size_list(item) or (list_width and not shape):
        shape.append(getattr(item, "list_size", list_width or 0))
        item = item.value_type
    is_tensor = getattr(kind, "extension_name", "") == "arrow.fixed_shape_tensor"
    if is_tensor and list(order := kind.permutation or ()) == sorted(order):
        shape = kind.shape
    if types.is_timestamp(item) or types.is_duration(item):
        return np.dtype(f"{'M' if types.is_timestamp(item) else 'm'}8[{item.unit}]"), tuple(shape)
    if types.is_integer(item) or types.is_floating(item) or types.is_boolean(item):
        return np.dtype(item.to_pandas_dtype()), tuple(shape)
    return np.dtype(object), ()


def as_numpy(column: Any, dtype: np.dtype, row_shape: Shape, name: str) -> np.ndarray:
    """Return a column in the form that `array_type` gave. A missing float or time is NaN or NaT."""
    if dtype.hasobject:
        return np.fromiter(column.to_pylist(), object, len(column))
    parts = [_flat(chunk, dtype, math.prod(row_shape), name) for chunk in column.chunks]
    flat = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, dtype), *parts])
    return flat.reshape(len(column), *row_shape)


def as_records(table: Any) -> np.ndarray:
    """Return a table with a field for each column. Lists of one length are stacked."""
    arrays = list(map(_stacked, table.columns))
    fields = zip(table.schema.names, arrays, strict=True)
    records = np.empty(len(table), [(name, each.dtype, each.shape[1:]) for name, each in fields])
    for name, values in zip(records.dtype.names or (), arrays, strict=True):
        records[name] = values
    return records


def _stacked(column: Any) -> np.ndarray:
    if hasattr(column.type, "index_type"):
        column = column.cast(column.type.value_type)
    width = len(column[0]) if is_list(column.type) and len(column) and column[0].is_valid else None
    try:
        return as_numpy(column, *array_type(column.type, width), "")
    except FormatError:
        return as_numpy(column, np.dtype(object), (), "")


def _flat(array: Any, dtype: np.dtype, width: int, name: str) -> np.ndarray:
    array = getattr(array, "storage", array)
    if array.null_count and dtype.kind not in "fMm":
        raise FormatError(
            f"{name} has missing values, which an array of {dtype} cannot hold. Read it with "
            "subset, or as labels name it beside data=."
        )
    if not is_list(array.type):
        return np.asarray(array.to_numpy(zero_copy_only=False), dtype)
    present = array.drop_null() if array.null_count else array
    length = getattr(array.type, "list_size", width)
    if not hasattr(array.type, "list_size") and (present.value_lengths().to_numpy() != width).any():
        raise FormatError(f"{name} has lists of unequal lengths, so it is no array. Use subset.")
    values = _flat(present.flatten(), dtype, width // max(length, 1), name)
    if present is array:
        return values
    rows = np.full((len(array), width), "NaT" if dtype.kind in "Mm" else np.nan, dtype)
    rows[array.is_valid().to_numpy(zero_copy_only=False)] = values.reshape(len(present), width)
    return rows.ravel()

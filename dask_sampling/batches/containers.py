"""A batch of rows and labels in the form that the caller asked for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.coding import as_objects
from dask_sampling.errors import ArgumentError, import_extra
from dask_sampling.libraries import is_frame, is_instance, is_pandas
from dask_sampling.plan.answers import is_sparse
from dask_sampling.plan.request import Ints
from dask_sampling.sources.arrow import as_records

BatchFormat = Literal["numpy", "arrow", "pandas", "list", "torch"]


@dataclass(frozen=True)
class Converter:
    """Each function is given a batch's values, and the positions of its rows."""

    rows: Callable[[Any, Ints], Any]
    labels: Callable[[NDArray[Any], Ints], Any]


def converter(format: BatchFormat) -> Converter:
    """Return the converter for a format, or fail now if its library is absent."""
    if format == "numpy":
        return Converter(lambda rows, _: rows, lambda labels, _: labels)
    if format == "list":
        return Converter(lambda rows, _: _to_list(rows), lambda labels, _: as_objects(labels))
    if format == "pandas":
        pd = import_extra("pandas", extra="pandas", purpose='format="pandas"')
        return Converter(
            partial(_to_pandas, pd),
            lambda labels, at: pd.Series(labels, index=pd.Index(at, name="row"), name="label"),
        )
    if format == "arrow":
        pa = import_extra("pyarrow", extra="arrow", purpose='format="arrow"')
        return Converter(
            lambda rows, _: (
                _as_arrow(rows) if _is_columnar(rows) else _arrow_column(pa, _dense(rows))
            ),
            lambda labels, _: _arrow_labels(pa, labels),
        )
    if format == "torch":
        torch = import_extra("torch", extra="torch", purpose='format="torch"')
        return Converter(
            lambda rows, _: _to_torch(torch, _dense(rows)), lambda codes, _: torch.from_numpy(codes)
        )
    raise ArgumentError(
        f'format must be "numpy", "torch", "arrow", "pandas" or "list", not {format!r}.'
    )


def _is_columnar(rows: Any) -> bool:
    return is_frame(rows) and not is_pandas(rows)


def _as_arrow(table: Any) -> Any:
    return table.to_arrow() if is_instance(table, "polars", "DataFrame") else table


def _dense(rows: Any) -> NDArray[Any]:
    """Return a NumPy array in native byte order, which is all that the other libraries take."""
    if is_instance(rows, "pandas", "DataFrame"):
        # Beside a missing one, integers would be rounded to floats.
        gapped = [name for name, each in rows.items() if each.dtype.kind in "iub" and each.hasnans]
        if gapped:
            rows = rows.astype(dict.fromkeys(gapped, object))
            rows[gapped] = rows[gapped].where(rows[gapped].notna(), None)
        rows = _with_vectors(np.asarray(rows.to_records(index=False)))
    elif _is_columnar(rows):
        rows = as_records(_as_arrow(rows))
    elif is_sparse(rows):
        rows = rows.toarray()
    array: NDArray[Any] = np.asanyarray(rows)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _with_vectors(records: NDArray[Any]) -> NDArray[Any]:
    """Stack each column whose cells are vectors of numbers, all of one length."""
    columns = {name: records[name] for name in records.dtype.names or ()}
    for name, cells in columns.items():
        if cells.dtype == object and all(isinstance(each, np.ndarray | list) for each in cells):
            with suppress(ValueError):
                if (stacked := np.array(cells.tolist())).dtype.kind in "biufc":
                    columns[name] = stacked
    fields = [(name, each.dtype, each.shape[1:]) for name, each in columns.items()]
    return np.asarray(np.rec.fromarrays(list(columns.values()), fields)) if fields else records


def _as_objects(column: NDArray[Any]) -> list[Any]:
    """``tolist`` makes bare integers of times in nanoseconds."""
    if column.dtype.kind not in "Mm" or np.datetime_data(column.dtype)[0] != "ns":
        return list(column.tolist())
    coarse = column.astype(f"{column.dtype.kind}8[us]")
    return list(coarse.tolist() if np.array_equal(coarse, column, equal_nan=True) else column)


def _to_list(rows: Any) -> Any:
    if is_instance(rows, "pandas", "DataFrame"):
        records = _dense(rows)
        return list(zip(*(_as_objects(records[n]) for n in records.dtype.names or ()), strict=True))
    if _is_columnar(rows):
        return list(zip(*(each.to_pylist() for each in _as_arrow(rows).columns), strict=True))
    return _dense(rows).tolist()


def _to_torch(torch: Any, values: NDArray[Any]) -> Any:
    """Return a tensor, a dict of them for records, or a list of what is not numbers."""
    if values.dtype.names:
        return {name: _to_torch(torch, values[name].copy()) for name in values.dtype.names}
    if np.ma.is_masked(values):
        raise ArgumentError(
            "A tensor cannot hold masked values. Fill them first, as with dask.array.ma.filled."
        )
    if values.dtype.kind not in "biufc":
        return _as_objects(values)
    try:
        # The dtype is named anew, as PyTorch knows only one of C's two 64-bit unsigned types.
        return torch.from_numpy(np.require(np.asarray(values), None, "W").view(values.dtype.str))
    except TypeError as error:
        raise ArgumentError(f"PyTorch has no {values.dtype}. Cast the array first.") from error


def _to_pandas(pd: Any, rows: Any, positions: Ints) -> Any:
    if isinstance(rows, pd.DataFrame | pd.Series):
        return rows
    index = pd.Index(positions, name="row")
    if _is_columnar(rows):
        frame = _as_arrow(rows).to_pandas()
        return frame.set_axis(index) if isinstance(frame.index, pd.RangeIndex) else frame
    rows = _dense(rows)

    def column(values: NDArray[Any]) -> NDArray[Any]:
        plain = values.ndim == 1 and not values.dtype.names
        return values if plain else np.fromiter(values, object, len(values))

    if rows.dtype.names:
        return pd.DataFrame({name: column(rows[name]) for name in rows.dtype.names}, index=index)
    return pd.DataFrame(rows, index=index) if rows.ndim == 2 else pd.Series(column(rows), index)


def _arrow_labels(pa: Any, labels: NDArray[Any]) -> Any:
    if labels.dtype == object and isinstance(labels[0], tuple):
        columns = [pa.array(column) for column in zip(*labels, strict=True)]
        return pa.StructArray.from_arrays(columns, [str(at) for at in range(len(columns))])
    return _arrow_column(pa, labels)


def _arrow_column(pa: Any, values: NDArray[Any]) -> Any:
    if values.dtype.names:
        fields = [_arrow_column(pa, values[name]) for name in values.dtype.names]
        return pa.StructArray.from_arrays(fields, values.dtype.names)
    if values.ndim > 1:
        flat = _arrow_column(pa, values.ravel())
        if values.size:
            storage = pa.FixedSizeListArray.from_arrays(flat, values[0].size)
        else:  # from_arrays divides by the size of a row.
            storage = pa.array([[]] * len(values), pa.list_(flat.type, 0))
        tensor = pa.fixed_shape_tensor(flat.type, values.shape[1:])
        return pa.ExtensionArray.from_storage(tensor, storage)
    try:
        # Arrow would cut a fixed-width string at its first NUL.
        return pa.array(values.tolist() if values.dtype.kind in "SUT" else values)
    except (pa.ArrowException, TypeError) as error:
        raise ArgumentError(
            f'Arrow cannot hold these {values.dtype} values ({error}). Use format="numpy".'
        ) from error

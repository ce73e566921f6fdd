"""A batch of rows and labels in the form that the caller asked for."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.coding import as_objects
from dask_sampling.errors import ArgumentError, import_extra

Format = Literal["numpy", "arrow", "pandas", "list"]

# From a batch's rows, labels and row positions, to what is yielded.
Converter = Callable[[Any, NDArray[Any], NDArray[np.int64]], tuple[Any, Any]]


def converter(format: Format) -> Converter:
    """Return the converter for a format, or fail now if its library is absent."""
    if format == "numpy":
        return lambda rows, labels, _: (rows, labels)
    if format == "list":
        return lambda rows, labels, _: (_dense(rows).tolist(), as_objects(labels))
    if format == "pandas":
        return partial(
            _to_pandas, import_extra("pandas", extra="pandas", purpose='format="pandas"')
        )
    if format == "arrow":
        return partial(_to_arrow, import_extra("pyarrow", extra="arrow", purpose='format="arrow"'))
    raise ArgumentError(f'format must be "numpy", "arrow", "pandas" or "list", not {format!r}.')


def _dense(rows: Any) -> NDArray[Any]:
    """Return a NumPy array in native byte order, which is all that pandas and Arrow take."""
    array: NDArray[Any] = np.asanyarray(rows.toarray() if hasattr(rows, "toarray") else rows)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _to_pandas(
    pd: Any, rows: Any, labels: NDArray[Any], positions: NDArray[np.int64]
) -> tuple[Any, Any]:
    rows, index = _dense(rows), pd.Index(positions, name="row")

    def column(values: NDArray[Any]) -> NDArray[Any]:
        plain = values.ndim == 1 and not values.dtype.names
        return values if plain else np.fromiter(values, object, len(values))

    if rows.dtype.names:
        table = pd.DataFrame({name: column(rows[name]) for name in rows.dtype.names}, index=index)
    elif rows.ndim == 2:
        table = pd.DataFrame(rows, index=index)
    else:
        table = pd.Series(column(rows), index=index)
    return table, pd.Series(labels, index=index, name="label")


def _to_arrow(
    pa: Any, rows: Any, labels: NDArray[Any], positions: NDArray[np.int64]
) -> tuple[Any, Any]:
    if labels.dtype == object and isinstance(labels[0], tuple):
        columns = [pa.array(column) for column in zip(*labels, strict=True)]
        names = [str(at) for at in range(len(columns))]
        return _arrow_column(pa, _dense(rows)), pa.StructArray.from_arrays(columns, names)
    return _arrow_column(pa, _dense(rows)), _arrow_column(pa, labels)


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

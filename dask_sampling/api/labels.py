"""Reads labels from files into memory."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dask_sampling.errors import ArgumentError, ArgumentTypeError, import_extra
from dask_sampling.opening.labels import read_columns, require_same_rows
from dask_sampling.opening.remembered import remember_dimensions, remember_rows
from dask_sampling.tables.table import ColumnKey


def read_labels(
    source: object,
    column: str | int | Sequence[str | int] | None = None,
    *,
    encoding: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Read one label for each row into memory.

    For labels too big for memory, pass ``open_array(source, dataset)`` to the draw instead.

    Parameters
    ----------
    source : path, URL, list or glob of those, or an open h5py, zarr or blosc2 object
        An HDF5, Zarr, AnnData, Blosc2, TIFF, ``.npy``, ``.npz``, CSV, TSV, Parquet or Arrow file,
        told by its content, or a folder of Parquet files. Several files are joined in the order
        in which :func:`open_array` joins them.
    column : str, int or list of those, optional
        A column's name or position (``-1`` is the last), an AnnData ``obs`` column's bare name,
        a dataset's path, or ``"table[field]"``. It may be left out when there is only one.
    encoding : str, optional
        The encoding of a CSV or TSV file, such as ``"cp1251"``, and of stored bytes that are not
        UTF-8. A text file in Unicode or Windows-1252 needs none.
    storage_options : dict, optional
        Credentials and settings for a URL, as fsspec takes them.

    Returns
    -------
    numpy.ndarray or pandas.DataFrame
        Text and categories come as ``str`` objects. A missing label keeps its row, as NaN among
        floats, NaT among times, and ``None`` otherwise. A list of columns gives a DataFrame.
        Until it is sliced or changed, the result remembers the names of its rows, which are
        compared with those of the data that it is paired with.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from dask_sampling import read_labels
    >>> path = pathlib.Path(tempfile.mkdtemp(), "cells.csv")
    >>> _ = path.write_text("Cell;Type;Batch\\nc1;NA;1\\nc2;;1\\nc3;007;2\\n")
    >>> read_labels(path, "type")
    array(['NA', None, '007'], dtype=object)
    >>> read_labels(path, -1)
    array([1, 1, 2])
    """
    if column is None or isinstance(column, str) or not np.iterable(column):
        (found,) = read_columns(source, [_checked(column)], storage_options, encoding)
        if found.dimensions is not None:
            remember_dimensions(found.values, replace(found.dimensions, bare="{}.copy()"))
        elif len(found.values) == len(found.rows):
            remember_rows(found.values, [found.rows, *found.others])
        return found.values
    keys = list(map(_checked, column))
    if not keys or None in keys:
        raise ArgumentError(f"column must list one or more names or positions, not {column!r}.")
    pandas = import_extra("pandas", extra="pandas", purpose="Reading a list of columns")
    columns, series = read_columns(source, keys, storage_options, encoding), []
    for key, found in zip(keys, columns, strict=True):
        labels = found.values
        if labels.dtype.names or labels.size not in labels.shape[:2]:
            raise ArgumentError(f"{key!r} has several values in each row, so it is no column.")
        native = labels.ravel().astype(labels.dtype.newbyteorder("="), copy=False)
        series.append(pandas.Series(native, name=key if isinstance(key, str) else found.title))
    require_same_rows(columns)
    frame = pandas.concat(series, axis=1)
    if len(columns[0].rows) == len(frame):
        remember_rows(frame, [columns[0].rows])
    return frame


def _checked(column: Any) -> ColumnKey:
    if column is None or isinstance(column, str):
        return column
    if isinstance(column, bool) or not isinstance(column, int | np.integer):
        raise ArgumentTypeError(
            f"column must be a name, a position or a list of those, not {column!r}."
        )
    return operator.index(column)

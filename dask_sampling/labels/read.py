"""Columns of Parquet files, read through pyarrow."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from dask_sampling.choose.coding import Coded
from dask_sampling.errors import (
    Argument,
    ArgumentError,
    ArgumentTypeError,
    FormatError,
    Message,
    UnknownNameError,
    import_extra,
)
from dask_sampling.formats.node import Node
from dask_sampling.formats.opening import entries, name_of, open_source, opened
from dask_sampling.formats.registry import UnknownFormat, open_tree
from dask_sampling.formats.source import ArraySource
from dask_sampling.labels.columns import Column, position_of
from dask_sampling.labels.containers import sliceable
from dask_sampling.labels.delimited import read_delimited
from dask_sampling.labels.stored import find_column, part_of_array
from dask_sampling.labels.text import require_known
from dask_sampling.labels.values import Labels, TextColumn, decoded, expand, join
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location
from dask_sampling.storage.stream import ReaderStream

# More labels than this are streamed, if they are numbers in arrays.
_MOST_LABELS_HELD = 1 << 23
_PARQUET_MAGIC = b"PAR1"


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
        An HDF5, Zarr, AnnData, Blosc2, ``.npy``, ``.npz``, CSV, TSV or Parquet file, told by its
        content. Several files are joined in the order in which :func:`open_array` joins them.
    column : str, int or list of those, optional
        A column's name or position (``-1`` is the last), an AnnData ``obs`` column's bare name,
        a dataset's path, or ``"table[field]"``. It may be left out when there is only one.
    encoding : str, optional
        The encoding of a CSV or TSV file, such as ``"cp1251"``. Unicode and Windows-1252 are read
        without it.
    storage_options : dict, optional
        Credentials and settings for a URL, as fsspec takes them.

    Returns
    -------
    numpy.ndarray or pandas.DataFrame
        Text and categories come as ``str`` objects. A missing label keeps its row, as NaN among
        floats, NaT among times, and ``None`` otherwise. A list of columns gives a DataFrame.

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
        ((_, labels),) = read_columns(source, [_checked(column)], storage_options, encoding)
        return labels
    columns = list(map(_checked, column))
    if not columns or None in columns:
        raise ArgumentError(f"column must list one or more names or positions, not {column!r}.")
    pandas = import_extra("pandas", extra="pandas", purpose="Reading a list of columns")
    series = []
    for asked, (found, labels) in zip(
        columns, read_columns(source, columns, storage_options, encoding), strict=True
    ):
        if labels.dtype.names or labels.size != len(labels):
            raise ArgumentError(f"{asked!r} has several values in each row, so it is no column.")
        native = labels.ravel().astype(labels.dtype.newbyteorder("="), copy=False)
        series.append(pandas.Series(native, name=asked if isinstance(asked, str) else found))
    if len(lengths := {len(each) for each in series}) > 1:
        raise ArgumentError(f"The columns {columns} differ in length: {sorted(lengths)}.")
    return pandas.concat(series, axis=1)


def read_columns(
    source: object,
    columns: Sequence[Column],
    storage_options: Mapping[str, Any] | None = None,
    encoding: str | None = None,
) -> list[tuple[str, Labels]]:
    """Return each column's name in the first file, and its labels from all files."""
    require_known(encoding)
    members = entries(source, storage_options)
    files = [name_of(member) for member in members]
    tables = [_read_member(member, columns, encoding) for member in members]
    return [
        (parts[0][0], join([labels for _, labels in parts], files))
        for parts in zip(*tables, strict=True)
    ]


def has_name(location: Location, name: str) -> bool:
    """Tell whether a file has a dataset or column of exactly this name.

    A text file never has, as its first row may be data.
    """
    try:
        with open_tree(location) as root:
            return find_column(root, name).title in ("", name)
    except UnknownNameError:
        return False
    except UnknownFormat:
        with connect(location) as reader:
            is_parquet = reader.read("", 0, 4) == _PARQUET_MAGIC
            return is_parquet and name in names_in(ReaderStream(reader), location.name())


def label_locations(files: Sequence[Location], columns: Sequence[Column]) -> list[Location]:
    """Return the label files, and those that links in these columns lead to."""
    found = list(files)
    for location in files:
        with suppress(UnknownFormat), open_tree(location) as root:
            for column in columns:
                found += find_column(root, column).locations()
    return found


def read_combined(
    files: Sequence[Location], columns: Sequence[Column], encoding: str | None = None
) -> Labels:
    """Return one column as it is, and several as records, which needs no pandas."""
    arrays = [labels for _, labels in read_columns(files, columns, encoding=encoding)]
    if len(arrays) == 1:
        return arrays[0]
    if len(shapes := {labels.shape for labels in arrays}) > 1:
        raise ArgumentError(f"The columns {columns} differ in shape: {sorted(shapes)}.")
    return np.asarray(np.rec.fromarrays(arrays))


def sources_to_stream(files: Sequence[Location], columns: Sequence[Column]) -> list[ArraySource]:
    """Return each file's array of labels if they are too many to hold, and plain numbers alike."""
    if len(columns) != 1:
        return []
    sources = []
    for location in files:
        try:
            with open_tree(location) as root:
                stored = find_column(root, columns[0])
        except UnknownFormat:
            return []
        if not stored.is_plain:
            return []
        sources.append(stored.source)
    alike = len({(source.dtype, source.shape[1:]) for source in sources}) == 1
    many = sum(source.shape[0] for source in sources) > _MOST_LABELS_HELD
    return sources if alike and many else []


def require_one_each(shape: Sequence[int], rows: int, file: Location) -> None:
    """Refuse labels whose shape does not line up with an array's rows."""
    shape = tuple(shape)
    if shape not in ((rows,), (rows, 1), (1, rows)):
        found = f"are {shape[0]:,} labels" if len(shape) == 1 else f"are labels of shape {shape}"
        raise ArgumentError(
            Message(
                f"There {found} in {file.name()}, but the array has {rows:,} rows. "
                "Each row needs exactly one: check ",
                Argument("dataset"),
                " and ",
                Argument("column"),
                ".",
            )
        )


def _checked(column: Any) -> Column:
    if column is None or isinstance(column, str):
        return column
    if isinstance(column, bool) or not isinstance(column, int | np.integer):
        raise ArgumentTypeError(
            f"column must be a name, a position or a list of those, not {column!r}."
        )
    return operator.index(column)


def _read_member(
    member: object, columns: Sequence[Column], encoding: str | None
) -> Sequence[tuple[str, Labels | TextColumn]]:
    with ExitStack() as stack:
        item = None
        with suppress(UnknownFormat):
            item = stack.enter_context(opened(member))
        if item is None:
            assert isinstance(member, Location)
            return _read_table(member, columns, encoding)
        if isinstance(item, Node):
            stored = [find_column(item, column) for column in columns]
        else:
            stored = [part_of_array(open_source(item), name_of(member), at) for at in columns]
        return [(column.title, column.labels()) for column in stored]


def _read_table(
    location: Location, columns: Sequence[Column], encoding: str | None
) -> Sequence[tuple[str, Labels | TextColumn]]:
    with connect(location) as reader:
        is_parquet = reader.read("", 0, 4) == _PARQUET_MAGIC
        read = read_parquet if is_parquet else partial(read_delimited, encoding=encoding)
        found = read(ReaderStream(reader), location.name(), columns)
        reader.confirm([""])
    return found


def read_parquet(
    stream: ReaderStream, name: str, columns: Sequence[Column]
) -> list[tuple[str, Labels]]:
    """Return the name and the labels of each column, reading no other."""
    with _opened(stream, name) as file:
        wanted = [_column_name(column, file.schema_arrow, name) for column in columns]
        table = file.read(wanted, use_threads=False)
    return [(column, _labels(table[column])) for column in wanted]


def names_in(stream: ReaderStream, name: str) -> list[str]:
    with _opened(stream, name) as file:
        return list(file.schema_arrow.names)


@contextmanager
def _opened(stream: ReaderStream, name: str) -> Iterator[Any]:
    parquet = import_extra("pyarrow.parquet", extra="arrow", purpose=f"Reading {name}")
    import pyarrow

    try:
        yield parquet.ParquetFile(stream, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise stream.failure or FormatError(
            f"{name} cannot be read as Parquet, and may be truncated or corrupt: {error}"
        ) from error


def _column_name(column: Column, schema: Any, table: str) -> str:
    """pandas stores its index as the last columns, which only a name should reach."""
    names: list[str] = [name for name in schema.names if not name.startswith("__index_level_")]
    if not isinstance(column, str):
        with suppress(ValueError, TypeError, KeyError):  # Not pandas' metadata, or none.
            index = schema.pandas_metadata["index_columns"]
            names = [name for name in names if name not in index] or names
    return names[position_of(column, names, table)]


def _labels(column: Any) -> Labels:
    labels = sliceable(column, "column")
    if isinstance(labels, Coded):
        return expand(Coded(decoded(labels.values), labels.codes))
    plain: Labels = labels
    return plain

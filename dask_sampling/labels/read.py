"""``read_labels``: tells what each file is, reads its columns, and joins them."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.errors import (
    Argument,
    ArgumentError,
    ArgumentTypeError,
    Message,
    UnknownNameError,
    import_extra,
)
from dask_sampling.formats.node import Node
from dask_sampling.formats.opening import entries, is_instance, name_of, open_source, opened
from dask_sampling.formats.registry import UnknownFormat
from dask_sampling.formats.source import ArraySource
from dask_sampling.labels.columns import Column
from dask_sampling.labels.delimited import read_delimited
from dask_sampling.labels.parquet import ParquetFile, files_in_folder, is_parquet
from dask_sampling.labels.stored import find_column, part_of_array
from dask_sampling.labels.text import require_known
from dask_sampling.labels.values import Labels, TextColumn, decoded, join
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location
from dask_sampling.storage.stream import ReaderStream

# More labels than this are streamed, if they are numbers in arrays.
_MOST_LABELS_HELD = 1 << 23


@dataclass(frozen=True)
class _Part:
    """The name and the labels of each wanted column in one file."""

    file: str
    columns: Sequence[tuple[str, Labels | TextColumn]]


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
        content, or a folder of Parquet files. Several files are joined in the order in which
        :func:`open_array` joins them.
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
        if labels.dtype.names or labels.size not in labels.shape[:2]:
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
    parts = [part for member in members for part in _read_member(member, columns, encoding)]
    files = [part.file for part in parts]
    return [
        (pieces[0][0], join([labels for _, labels in pieces], files))
        for pieces in zip(*(part.columns for part in parts), strict=True)
    ]


def has_name(location: Location, name: str) -> bool:
    """Tell whether a file has a dataset or column of exactly this name.

    A text file never has, as its first row may be data.
    """
    with _contents(location) as item, suppress(UnknownNameError):
        if isinstance(item, Node):
            return find_column(item, name).title in ("", name)
        return isinstance(item, list) and name in item[0].names()
    return False


def label_locations(files: Sequence[Location], columns: Sequence[Column]) -> list[Location]:
    """Return the label files, and those that links in these columns lead to."""
    found = list(files)
    for location in files:
        with _contents(location) as item:
            if isinstance(item, Node):
                found += [at for each in columns for at in find_column(item, each).locations()]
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
    stored = []
    for location in files:
        with _contents(location) as item:
            if not (isinstance(item, Node) and (column := find_column(item, columns[0])).is_plain):
                return []
        stored.append(column)
    sources = [column.source for column in stored]
    alike = len({(source.dtype, source.shape[1:]) for source in sources}) == 1
    if not alike or sum(source.shape[0] for source in sources) <= _MOST_LABELS_HELD:
        return []
    stored[0].point_out(stored[0].fills)
    return sources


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


@contextmanager
def _contents(member: object) -> Iterator[Node | ArraySource | list[ParquetFile] | Location]:
    """Yield a file's root, an open array, Parquet files, or else the location of a text file."""
    with ExitStack() as stack:
        item = None
        with suppress(UnknownFormat):
            item = stack.enter_context(opened(member))
        if not isinstance(member, Location):
            assert item is not None
            yield _with_attributes(member, item)
        elif item is None:
            with connect(member) as reader:
                is_text = not is_parquet(reader)
            yield member if is_text else [ParquetFile(member)]
        else:
            # A folder with no metadata opens as a Zarr group.
            is_folder = isinstance(item, Node) and not getattr(item, "key", True)
            yield (is_folder and files_in_folder(member)) or item


def _with_attributes(member: Any, item: Node | ArraySource) -> Node | ArraySource:
    """Return an open h5py dataset as a node, whose attributes may say what it means."""
    if is_instance(member, "h5py", "Dataset") and member.attrs:
        from dask_sampling.formats.hdf5 import Hdf5Node

        path, file = (member.name or "").strip("/"), member.file
        return Hdf5Node(member, path, Location(file.filename), None, file)
    return item


def _read_member(member: object, columns: Sequence[Column], encoding: str | None) -> list[_Part]:
    with _contents(member) as item:
        if isinstance(item, list):
            first = item[0].read(columns)
            # Another file of the folder may have its columns in another order.
            names = [name for name, _ in first] if len(item) > 1 else columns
            tables = [first, *(file.read(names) for file in item[1:])]
            return [_Part(f.location.name(), t) for f, t in zip(item, tables, strict=True)]
        if isinstance(item, Location):
            with connect(item) as reader:
                cells = read_delimited(ReaderStream(reader), item.name(), columns, encoding)
                reader.confirm([""])
            return [_Part(item.name(), cells)]
        if is_instance(member, "anndata", "AnnData") and isinstance(columns[0], str):
            raise ArgumentError(f"This AnnData is open: use its obs[{columns[0]!r}] as the labels.")
        if isinstance(item, Node):
            stored = [find_column(item, column) for column in columns]
        else:
            stored = [part_of_array(open_source(item), name_of(member), at) for at in columns]
        found = [(column.title, column.labels()) for column in stored]
    if encoding:  # Only bytes that are not UTF-8 are left.
        found = [(title, decoded(labels, encoding)) for title, labels in found]
    return [_Part(name_of(member), found)]

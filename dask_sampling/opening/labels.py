"""Reads labels from files: tells what each file is, reads its columns, and joins them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.align.rule import Pairing, joined_dimensions
from dask_sampling.errors import (
    Argument,
    ArgumentError,
    Message,
    UnknownNameError,
)
from dask_sampling.formats.node import Node
from dask_sampling.formats.registry import UnknownFormat
from dask_sampling.libraries import is_anndata, is_instance
from dask_sampling.opening.arrays import open_source
from dask_sampling.opening.columns import FoundColumn, TableBehind, find_column
from dask_sampling.opening.inputs import entries, name_of, opened
from dask_sampling.opening.table_files import files_of
from dask_sampling.sources.source import ArraySource
from dask_sampling.storage.location import Location
from dask_sampling.tables.column import Column
from dask_sampling.tables.csv import CsvFile
from dask_sampling.tables.csv.text import require_known
from dask_sampling.tables.files import TableFile
from dask_sampling.tables.joining import read_joined
from dask_sampling.tables.meaning import refuse_masked_labels, require_same_meaning
from dask_sampling.tables.rows import LabelRows
from dask_sampling.tables.table import ColumnKey, OpenedTable, Table, part_of_array
from dask_sampling.tables.values import Labels, decoded

# More labels than this are streamed, if they are numbers in arrays.
_MOST_LABELS_HELD = 1 << 23


@dataclass(frozen=True)
class FileLabels:
    """One column of labels from one file or several, and the tables that they came from."""

    title: str
    values: Labels
    rows: LabelRows
    #: What the first file says of the other axes, if the labels are a raster.
    others: Sequence[LabelRows]
    #: The grid, if the labels are a map.
    dimensions: Dimensions | None = None


@dataclass(frozen=True)
class _FileColumn:
    """One file's part of a column, in memory."""

    file: str
    column: Column
    table: Table
    others: Sequence[Table] = ()
    locations: Sequence[Location] = ()
    dimensions: Dimensions | None = None


def read_columns(
    source: object,
    keys: Sequence[ColumnKey],
    storage_options: Mapping[str, Any] | None = None,
    encoding: str | None = None,
) -> list[FileLabels]:
    """Read each column from all the files. Its title is the one that it has in the first."""
    require_known(encoding)
    members = entries(source, storage_options)
    files = [file for member in members for file in _read_member(member, keys, encoding)]
    return [_joined(parts) for parts in zip(*files, strict=True)]


def _joined(parts: Sequence[_FileColumn]) -> FileLabels:
    columns, title = [part.column for part in parts], parts[0].column.title
    values = read_joined(columns, [part.file for part in parts])
    files = [location for part in parts for location in part.locations]
    rows = LabelRows([part.table for part in parts], list(map(len, columns)), [title], files)
    others = zip(parts[0].others, values.shape[1:], strict=False)
    tables = [LabelRows([table], [length], []) for table, length in others]
    grid = joined_dimensions([(part.file, part.dimensions) for part in parts], 0)
    return FileLabels(title, values, rows, tables, grid)


def require_same_rows(columns: Sequence[FileLabels]) -> None:
    """Refuse columns of one file that differ in length, or whose tables name other rows."""
    if len(lengths := {each.values.size for each in columns}) > 1:
        titles = [each.title for each in columns]
        raise ArgumentError(f"The columns {titles} differ in length: {sorted(lengths)}.")
    distinct = {each.rows.table_names: each for each in columns if len(each.rows) in lengths}
    if len(distinct) > 1:
        pairing = Pairing()
        for each in distinct.values():
            rows = Dimension(len(each.rows), table=each.rows)
            pairing = pairing.plus(f"the column {each.title!r}", Dimensions((rows,)))
        pairing.check_rows(np.arange(lengths.pop()))


def has_name(location: Location, name: str) -> bool:
    """Tell whether a file has a dataset or column of exactly this name.

    A text file never has, as its first row may be data.
    """
    with _contents(location) as item, suppress(UnknownNameError):
        if isinstance(item, Node):
            return find_column(item, name).column.title in ("", name)
        return isinstance(item, list) and name in item[0].titles()
    return False


def label_locations(files: Sequence[Location], columns: Sequence[ColumnKey]) -> list[Location]:
    """Return the label files, and those that links in these columns lead to."""
    found = list(files)
    for location in files:
        with _contents(location) as item:
            if isinstance(item, Node):
                found += [at for key in columns for at in find_column(item, key).column.locations()]
    return found


def columns_to_stream(
    files: Sequence[Location], keys: Sequence[ColumnKey]
) -> tuple[list[Column], LabelRows] | None:
    """Return each file's labels unread, if they are too many to hold, and plain numbers alike."""
    if len(keys) != 1:
        return None
    columns, tables = [], []
    for location in files:
        with _contents(location) as item:
            if not (
                isinstance(item, Node) and (found := find_column(item, keys[0])).column.is_plain
            ):
                return None
            columns.append(found.column)
            tables.append(_detached(found, location.name()))
    kinds = {(each.values.dtype, each.values.shape[1:], each.fills) for each in columns}
    if len(kinds) > 1 or sum(map(len, columns)) <= _MOST_LABELS_HELD:
        return None
    for other in columns[1:]:
        require_same_meaning(columns[0].name, columns[0].meaning, other.name, other.meaning)
    return columns, LabelRows(tables, list(map(len, columns)), [columns[0].title])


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


@contextmanager
def _contents(member: object) -> Iterator[Node | ArraySource | list[TableFile] | Location]:
    """Yield a file's root, an open array, table files, or else the location of a text file."""
    with ExitStack() as stack:
        item = None
        with suppress(UnknownFormat):
            item = stack.enter_context(opened(member))
        if not isinstance(member, Location):
            assert item is not None
            yield _with_attributes(member, item)
        else:
            yield (files_of(item) or item) if isinstance(item, Node) else member


def _with_attributes(member: Any, item: Node | ArraySource) -> Node | ArraySource:
    """Return an open h5py dataset as a node, whose attributes may say what it means."""
    if is_instance(member, "h5py", "Dataset") and member.attrs:
        from dask_sampling.formats.hdf5 import Hdf5Node

        path, file = (member.name or "").strip("/"), member.file
        return Hdf5Node(member, path, Location(file.filename), None, file)
    return item


def _read_member(
    member: object, keys: Sequence[ColumnKey], encoding: str | None
) -> list[list[_FileColumn]]:
    """Return the wanted columns of a file, or of each file in a folder."""
    with _contents(member) as item:
        if isinstance(item, list):
            first = _of_table(item[0], keys)
            # Another file of the folder may have its columns in another order.
            titles = [each.column.title for each in first]
            return [first, *(_of_table(file, titles) for file in item[1:])]
        if isinstance(item, Location):
            return [_of_table(CsvFile(item, encoding), keys)]
        if is_anndata(member) and isinstance(keys[0], str):
            raise ArgumentError(f"This AnnData is open: use its obs[{keys[0]!r}] as the labels.")
        name = name_of(member)
        if isinstance(item, Node):
            found = [find_column(item, key) for key in keys]
        else:
            found = [FoundColumn(part_of_array(open_source(item), name, key)) for key in keys]
        return [[_of_file(each, name, encoding) for each in found]]


def _of_table(table: Table, keys: Sequence[ColumnKey]) -> list[_FileColumn]:
    return [_FileColumn(table.name, column, table) for column in table.columns(keys)]


def _of_file(found: FoundColumn, file: str, encoding: str | None) -> _FileColumn:
    refuse_masked_labels(found.column.values)
    column, values = found.column, found.column.read()
    # Only bytes that are not UTF-8 are left to decode.
    held = Column.held(column.name, decoded(values, encoding) if encoding else values, column.title)
    others = [TableBehind(column.values, axis) for axis in range(1, values.ndim) if column.is_plain]
    return _FileColumn(
        file,
        replace(held, meaning=column.meaning),
        _detached(found, file),
        others,
        column.locations(),
        column.values.dimensions if column.is_plain else None,
    )


def _detached(found: FoundColumn, file: str) -> Table:
    """Return the column and its row names as a table that can be read after the file has closed."""
    column, names = found.column, found.table and found.table.row_names()
    # A decoder may need the open file, and a caller's own handle may be closed at any time.
    is_lasting = not any(leaf.in_process() for each in column.sources() for leaf in each.leaves())
    if found.table is None and column.is_plain and is_lasting:
        return TableBehind(column.values, 0)
    columns = {column.title: column.pinned()} if is_lasting and not column.decode else {}
    fits = is_lasting and names and len(names) == len(column)
    return OpenedTable(
        found.table.name if found.table else file,
        columns,
        names.pinned() if names and fits else None,
    )

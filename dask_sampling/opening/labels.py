"""``read_labels``: tells what each file is, reads its columns, and joins them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.errors import (
    Argument,
    ArgumentError,
    Message,
    UnknownNameError,
)
from dask_sampling.formats.node import Node
from dask_sampling.formats.registry import UnknownFormat
from dask_sampling.libraries import is_instance
from dask_sampling.opening.arrays import open_source
from dask_sampling.opening.columns import find_column, part_of_array
from dask_sampling.opening.inputs import entries, name_of, opened
from dask_sampling.sources.source import ArraySource
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location
from dask_sampling.storage.stream import ReaderStream
from dask_sampling.tables.csv import read_delimited
from dask_sampling.tables.csv.text import require_known
from dask_sampling.tables.keys import ColumnKey
from dask_sampling.tables.parquet import ParquetFile, files_in_folder, is_parquet
from dask_sampling.tables.values import Labels, TextColumn, decoded, join

# More labels than this are streamed, if they are numbers in arrays.
_MOST_LABELS_HELD = 1 << 23


@dataclass(frozen=True)
class _Part:
    """The name and the labels of each wanted column in one file."""

    file: str
    columns: Sequence[tuple[str, Labels | TextColumn]]


def read_columns(
    source: object,
    columns: Sequence[ColumnKey],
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


def label_locations(files: Sequence[Location], columns: Sequence[ColumnKey]) -> list[Location]:
    """Return the label files, and those that links in these columns lead to."""
    found = list(files)
    for location in files:
        with _contents(location) as item:
            if isinstance(item, Node):
                found += [at for each in columns for at in find_column(item, each).locations()]
    return found


def read_combined(
    files: Sequence[Location], columns: Sequence[ColumnKey], encoding: str | None = None
) -> Labels:
    """Return one column as it is, and several as records, which needs no pandas."""
    arrays = [labels for _, labels in read_columns(files, columns, encoding=encoding)]
    if len(arrays) == 1:
        return arrays[0]
    if len(shapes := {labels.shape for labels in arrays}) > 1:
        raise ArgumentError(f"The columns {columns} differ in shape: {sorted(shapes)}.")
    return np.asarray(np.rec.fromarrays(arrays))


def sources_to_stream(files: Sequence[Location], columns: Sequence[ColumnKey]) -> list[ArraySource]:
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


def _read_member(member: object, columns: Sequence[ColumnKey], encoding: str | None) -> list[_Part]:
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

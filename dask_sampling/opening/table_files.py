"""Finds the Parquet and Arrow files that a path, a glob, a folder or a list names."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from urllib.parse import quote

from dask.utils import natural_sort_key

from dask_sampling.errors import FormatError
from dask_sampling.formats.node import Node
from dask_sampling.formats.registry import ZARR_DOCUMENTS, UnknownFormat, open_tree
from dask_sampling.formats.table_file import TableNode
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location, key_in
from dask_sampling.storage.reader import Reader
from dask_sampling.tables.files import Partition, TableFile, partition_of

_SUFFIXES = (".parquet", ".parq", ".pq", ".arrow", ".feather", ".ipc")
_MAGIC = (b"PAR1", b"ARROW1")
_MOST_NAMES = 1 << 30
_OPENED_AT_ONCE = 16
# These keep the files of earlier versions beside the current ones, as Iceberg does.
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "_versions": "Lance"}


def table_files(members: Sequence[object]) -> list[TableFile]:
    """Return the files of a table, or none if the first member is something else."""
    first = members[0]
    files: list[TableFile] = []
    with suppress(UnknownFormat):
        if isinstance(first, Location):
            with open_tree(first) as root:
                files = files_of(root)
    if not files:
        return []
    if not all(isinstance(each, Location) for each in members):
        raise FormatError(f"{first} is a table, and can only be joined to other files.")
    files += _each_opened([each for each in members[1:] if isinstance(each, Location)])
    for file in files if len(members) > 1 else ():
        # A glob or a list names the files of a table without their folder.
        nearest = list(itertools.takewhile(lambda name: "=" in name, file.folder_names[::-1]))
        file.partition = partition_of(nearest[::-1]) | file.partition
    return files


def files_of(root: Node) -> list[TableFile]:
    """Return a file that is a table, or the tables in a folder, or else none."""
    if isinstance(root, TableNode):
        return [TableFile(root.table)]
    found = paths_in_folder(root)
    files = _each_opened([location for location, _ in found])
    return [replace(file, partition=own) for file, (_, own) in zip(files, found, strict=True)]


def _each_opened(locations: Sequence[Location]) -> list[TableFile]:
    if len(locations) < 2 or not locations[0].remote:
        return [file for location in locations for file in _opened(location)]
    with ThreadPoolExecutor(_OPENED_AT_ONCE) as pool:
        return [file for files in pool.map(_opened, locations) for file in files]


def _opened(location: Location) -> list[TableFile]:
    problem = f"{location.name()} cannot be read as Parquet or Arrow, so its table lacks rows."
    try:
        with open_tree(location) as root:
            files = files_of(root)
    except UnknownFormat as error:
        raise FormatError(f"{problem} {error}") from None
    if not files:
        raise FormatError(f"{problem} Leave it out.")
    return files


def paths_in_folder(root: Node) -> list[tuple[Location, Partition]]:
    """Return the tables at any depth below a folder, in the order of ``dask.dataframe``.

    A folder with no metadata opens as a Zarr group. If it has a store in it, it gives none.
    """
    location = root.location
    if getattr(root, "key", True) or location.archive:
        return []
    with connect(location) as reader:
        keys = sorted(_keys_below(reader, ""), key=natural_sort_key)
    if ZARR_DOCUMENTS[0] in keys:
        return []
    escaped = quote if location.url.startswith(("http://", "https://")) else str
    folder = location.url.rstrip("/")
    return [
        (replace(location, url=f"{folder}/{escaped(key)}"), partition_of(key.split("/")[:-1]))
        for key in keys
    ]


def _keys_below(reader: Reader, folder: str) -> Iterator[str]:
    names = reader.names(folder, _MOST_NAMES)
    log = next((library for name, library in _LOGS.items() if name in names), None)
    listed = reader.names(key_in(folder, "metadata"), _MOST_NAMES) if "metadata" in names else ()
    if log := "Iceberg" if any(name.endswith(".metadata.json") for name in listed) else log:
        raise FormatError(
            f"{reader.location.name(folder)} is a table with a history ({log}), so its files may "
            "hold deleted rows. Open it with its own library, and pass what that gives."
        )
    if any(name in ZARR_DOCUMENTS for name in names):
        yield from ZARR_DOCUMENTS
        return
    keys = [key_in(folder, name) for name in names if not name.startswith((".", "_"))]
    for key, version in zip(keys, reader.versions(keys), strict=True):
        if version is None:
            yield from _keys_below(reader, key)
        # A damaged part must raise, as leaving it out would shift every later label.
        elif key.endswith(_SUFFIXES) or reader.read(key, 0, 6).startswith(_MAGIC):
            yield key

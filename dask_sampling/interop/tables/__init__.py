"""Tables as data: each kind gives its columns to a draw, and takes rows in its own way."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from dask_sampling.interop.tables.base import DataTable
from dask_sampling.interop.tables.dask import DaskTable
from dask_sampling.interop.tables.files import FileTable
from dask_sampling.interop.tables.libraries import table_of_library
from dask_sampling.libraries import is_instance
from dask_sampling.opening.inputs import entries
from dask_sampling.opening.table_files import table_files
from dask_sampling.storage.location import Location


def open_table(data: Any, storage_options: Mapping[str, Any] | None = None) -> DataTable | None:
    """Return ``data`` as a table, or ``None`` if it is something else."""
    if isinstance(data, DataTable):
        return data
    if is_instance(data, "dask.dataframe", "DataFrame"):
        return DaskTable(data)
    first = data[0] if isinstance(data, list | tuple) and data else data
    if not isinstance(first, str | os.PathLike | Location):
        return table_of_library(data)
    named = entries(data, storage_options)
    files = table_files(named)
    return (
        FileTable(files, [each for each in named if isinstance(each, Location)]) if files else None
    )

"""Finds out whether the file that a save would replace is one that it reads."""

from __future__ import annotations

import gc
import os
import types
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from dask_sampling.errors import SamplingError
from dask_sampling.formats.registry import open_tree
from dask_sampling.formats.table_file import TableNode
from dask_sampling.graph.general import computed_parts
from dask_sampling.interop.record import RECORD
from dask_sampling.libraries import is_instance
from dask_sampling.sources.memory import InMemory, Range, mapped_root
from dask_sampling.sources.source import ArraySource
from dask_sampling.storage.location import Location
from dask_sampling.tables.anndata import node_at
from dask_sampling.write.destination import lies_in

# A search through this many objects gives up, and the inputs then count as unknown.
_MOST_OBJECTS = 2_000_000
_NOT_DATA = (type, types.ModuleType, types.CodeType, types.FrameType)


def paths_held_by(data: object) -> set[str] | None:
    """Return every text in an object that may be a path, or ``None`` if it is too large to search.

    Whatever reads a file lazily holds its path or its handle, be it a view of a backed AnnData, an
    xarray variable or a task in a dask graph.
    """
    paths, seen, waiting = set(), set(), [data]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, _NOT_DATA):
            continue
        seen.add(id(item))
        if len(seen) > _MOST_OBJECTS:
            return None
        if isinstance(item, str | PurePath):
            paths.add(str(item))
        elif (file := _file_of_handle(item)) is not None:
            paths.add(file)
        elif isinstance(item, types.FunctionType):  # Its globals would lead to everything.
            waiting += [item.__closure__, item.__defaults__]
        else:
            waiting += gc.get_referents(item)
    return paths


def _file_of_handle(item: Any) -> str | None:
    with suppress(ValueError, RuntimeError):  # A closed handle reads nothing.
        if is_instance(item, "h5py", "Dataset", "Group"):
            return str(item.file.filename)
        if is_instance(item, "netCDF4", "Dataset"):
            return str(item.filepath())
    root = mapped_root(item)
    return None if root is None else str(root.filename)


def inputs_at(target: Location, paths: Iterable[str]) -> list[Location]:
    """Return those of the paths that lead to the target, or into it."""
    existing = (path for path in paths if os.path.exists(path))
    return [Location(path) for path in existing if lies_in(Path(path).absolute(), Path(target.url))]


def are_inputs_known(source: ArraySource) -> bool:
    """Tell whether all the values are in memory or in files that are known."""
    if any(part.obstacle() for part in computed_parts(source)):
        return False
    return all(isinstance(leaf, InMemory | Range) or leaf.locations() for leaf in source.leaves())


def is_saved_sample(location: Location) -> bool:
    with suppress(SamplingError), open_tree(location) as root:
        if isinstance(root, TableNode):
            return RECORD.encode() in (root.table.schema.metadata or {})
        record = node_at(root, f"uns/{RECORD}") or root
        return all(record.child(name) for name in ("format_version", "seed", "indices", "origin"))
    return False

"""What differs between dask's set-ups: its schedulers, and its two kinds of array.

Graphs are always built on the classic kind of array, as that of query planning has no ``vindex``
and no constructor.
"""

from __future__ import annotations

from collections import UserDict
from functools import partial
from typing import Any

import dask
import dask.array as da
from dask.array.core import Array
from dask.array.utils import meta_from_array
from dask.base import get_scheduler
from dask.core import flatten
from dask.local import get_sync
from dask.system import CPU_COUNT
from dask.task_spec import Alias


def is_dask_array(value: object) -> bool:
    return isinstance(value, Array | da.Array)


def to_classic(darr: Any) -> Array:
    if isinstance(darr, Array):
        return darr
    lowered = darr.optimize()
    name = next(flatten(lowered.__dask_keys__()))[0]
    return Array(dict(lowered.__dask_graph__()), name, lowered.chunks, meta=meta_from_array(darr))


def from_classic(classic: Array) -> Array:
    """Return the array as the kind that ``dask.array`` makes in this process."""
    if not da.array_expr_enabled():
        return classic
    # The protocol for persisting is the public way to give a collection a finished graph.
    template = da.map_blocks(
        partial(str, classic.name),
        chunks=classic.chunks,
        dtype=classic.dtype,
        meta=meta_from_array(classic),
    )
    graph = _NamedGraph(classic.__dask_graph__())
    graph.name = classic.name
    keys = zip(flatten(template.__dask_keys__()), flatten(classic.__dask_keys__()), strict=True)
    graph.update((key, Alias(key, target)) for key, target in keys)
    rebuild, arguments = template.__dask_postpersist__()
    rebuilt: Array = rebuild(graph, *arguments)
    return rebuilt


class _NamedGraph(UserDict[Any, Any]):
    """A graph whose token is its name, so that dask need not pickle its tasks to make one."""

    name: str

    def __dask_tokenize__(self) -> str:
        return self.name


def default_parallelism() -> int:
    scheduler = get_scheduler()
    if scheduler is get_sync:
        return 1
    client = getattr(scheduler, "__self__", None)
    if client is not None and hasattr(client, "nthreads") and not client.asynchronous:
        # An adaptive cluster may have no worker until there is work.
        return sum(client.nthreads().values()) or CPU_COUNT
    return int(dask.config.get("num_workers", None) or CPU_COUNT)

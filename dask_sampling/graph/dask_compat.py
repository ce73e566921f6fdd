"""What differs between dask's set-ups: its schedulers, and its two kinds of array.

The two kinds are the classic array and the expression array of query planning. Graphs are always
built as classic arrays, because an expression array cannot be constructed from a graph.
"""

from __future__ import annotations

from collections import UserDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask import threaded
from dask.array.core import Array
from dask.array.utils import meta_from_array
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.local import get_async, get_sync, synchronous_executor
from dask.system import CPU_COUNT
from dask.task_spec import Alias
from dask.utils import parse_bytes

from dask_sampling.graph.in_place import InPlace
from dask_sampling.sources.source import ArraySource


class _EqualToArray(type):
    """Makes a subclass compare equal to ``Array``, as xarray refuses to mix array types."""

    def __eq__(cls, other: object) -> bool:
        return other is Array or isinstance(other, _EqualToArray)

    def __hash__(cls) -> int:
        return hash(Array)


class SelfContained(Array, metaclass=_EqualToArray):
    """A dask array whose graph needs no optimising, and whose blocks no other array shares."""

    #: Computes the same result on threads that write into one array, with no blocks to concatenate.
    in_place: InPlace | None = None

    def compute(self, **kwargs: Any) -> Any:
        """Compute as dask does. A local scheduler skips the optimisation and the final copy."""
        get = get_scheduler(scheduler=kwargs.get("scheduler"), collections=[self])
        is_local = getattr(get, "func", get) in (threaded.get, get_sync, get_async)
        # An assignment adds a layer, and a callback may keep the blocks, as dask's cache does.
        is_as_made = len(self.dask.layers) == 1 and not Callback.active
        if not (is_local and is_as_made and kwargs.keys() <= {"scheduler", "num_workers"}):
            return Array.compute(self, **kwargs)
        scheduler = kwargs.pop("scheduler", None)
        is_plain = get in (threaded.get, get_sync) and not dask.config.get("pool", None)
        shares_memory = is_plain or isinstance(scheduler, ThreadPoolExecutor)
        if shares_memory and self.in_place is not None and self.in_place.name == self.name:
            return _owned(self.in_place(partial(get, **kwargs)))
        tasks, keys = dict(self.dask.layers[self.name]), self.__dask_keys__()
        if is_plain and len(tasks) == 1:
            kwargs["pool"] = synchronous_executor  # waking a thread takes as long as 300 reads
        if self.npartitions > 1:
            finalize, arguments = Array.__dask_postcompute__(self)
            return finalize(get(tasks, keys, **kwargs), *arguments)
        return _owned(*get(tasks, list(flatten(keys)), **kwargs))


def _owned(block: Any) -> Any:
    return np.require(block, None, ["C", "W"]) if type(block) is np.ndarray else block.copy()


class Deferred(Array, metaclass=_EqualToArray):
    """A source's dask array, whose graph is built when it is first used. A sample never uses it."""

    _build: Callable[[], Array]
    _source: ArraySource

    @classmethod
    def of(
        cls, build: Callable[[], Array], source: ArraySource, name: str, chunks: Any, meta: Any
    ) -> Array:
        """Return a lazy stand-in for ``build()``.

        The array is built at once if it would depend on dask's current settings or annotations.
        """
        if (
            da.array_expr_enabled()
            or dask.get_annotations()
            or dask.config.get("array_plugins", ())
        ):
            return build()
        self = cls(HighLevelGraph({}, {}), name, chunks, meta=meta)
        self._build, self._source = build, source
        del self.dask
        return self

    def untouched(self) -> ArraySource | None:
        """Return the source, if nobody has seen or replaced the graph."""
        try:
            object.__getattribute__(self, "dask")
        except AttributeError:
            return self._source
        return None

    def __getattr__(self, name: str) -> Any:
        if name != "dask":
            raise AttributeError(f"'Array' object has no attribute {name!r}", name=name, obj=self)
        graph = self._build().dask
        for layer in graph.layers.values():
            # Any annotations come from the code that first used the graph, and not from opening the
            # array.
            layer.annotations = None
        self.dask = graph
        return graph


class Annotated(Array, metaclass=_EqualToArray):
    """A dask array that is not optimised, as fusing tasks drops the annotations of their layers."""

    @staticmethod
    def __dask_optimize__(graph: Any, keys: Any, **_: Any) -> Any:
        return graph.cull(set(flatten(keys))) if hasattr(graph, "cull") else graph


def block_bytes() -> int:
    """Return dask's ``array.chunk-size``."""
    return _parse_bytes(dask.config.get("array.chunk-size"))


@lru_cache(maxsize=8)
def _parse_bytes(size: str | int) -> int:
    return parse_bytes(size)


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
    graph = NamedGraph(classic.__dask_graph__())
    graph.name, graph.classic = classic.name, classic
    keys = zip(flatten(template.__dask_keys__()), flatten(classic.__dask_keys__()), strict=True)
    graph.update((key, Alias(key, target)) for key, target in keys)
    rebuild, arguments = template.__dask_postpersist__()
    rebuilt: Array = rebuild(graph, *arguments)
    return rebuilt


class NamedGraph(UserDict[Any, Any]):
    """A graph whose token is its name, so that dask need not pickle its tasks to make one."""

    name: str
    classic: Array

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

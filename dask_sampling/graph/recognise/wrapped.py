"""Finds the source for the object that was passed to ``dask.array.from_array``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dask_sampling.graph.open import SourceGetter
from dask_sampling.graph.recognise.functions import NotAView
from dask_sampling.graph.recognise.xarray import adapted_source_of
from dask_sampling.libraries import is_instance
from dask_sampling.opening.arrays import open_source
from dask_sampling.sources.source import ArraySource

IN_MEMORY = "the dask array's blocks are in memory"


def source_of_wrapped(wrapped: Any, lock: object, encoding: Mapping[str, Any]) -> ArraySource:
    if lock:
        raise NotAView("the dask array reads under a lock of its own")
    if isinstance(wrapped, SourceGetter):
        return wrapped.source
    if is_instance(wrapped, "h5py", "Dataset") or is_instance(wrapped, "zarr", "Array"):
        return open_source(wrapped)
    if (source := adapted_source_of(wrapped, encoding)) is not None:
        return source
    raise NotAView(f"the dask array wraps a {type(wrapped).__name__}")

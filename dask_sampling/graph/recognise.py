"""Finds the source behind whatever a caller samples.

This is the one module that reads the undocumented attributes of dask's layers. Anything unexpected
means the general path, which needs none of them.
"""

from __future__ import annotations

import math
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array, getter, getter_nofancy
from dask.blockwise import Blockwise
from dask.layers import ArraySliceDep
from dask.task_spec import DataNode, TaskRef

from dask_sampling.errors import ArgumentError
from dask_sampling.formats.opening import is_instance, open_source
from dask_sampling.formats.source import ArraySource
from dask_sampling.graph.dask_compat import NamedGraph, is_dask_array, to_classic
from dask_sampling.graph.general import DaskBlocks, ViewLayer
from dask_sampling.graph.open import SourceGetter
from dask_sampling.labels.dimensions import is_data_array

_NOT_STORED = "the dask array is not an untouched stored array, so its own blocks are computed"


def source_of(darr: Any) -> ArraySource:
    """Return a source with the array's values: stored ones where that is sure, else its blocks."""
    if is_data_array(darr):
        darr = _inner_array(darr)
    if isinstance(darr, np.ma.MaskedArray):
        darr = da.from_array(darr, chunks=-1, asarray=False)
    if not is_dask_array(darr):
        return open_source(darr)
    if any(math.isnan(length) for length in darr.shape):
        raise ArgumentError(
            "The dask array has chunks of unknown size. Call its compute_chunk_sizes() first."
        )
    found = _recognise(darr)
    return DaskBlocks(to_classic(darr), found) if isinstance(found, str) else found


def _inner_array(named: Any) -> Any:
    """Return the array inside a ``DataArray``, without loading one that xarray reads lazily."""
    # xarray has no public test for values that are in memory. In doubt, dask keeps them lazy.
    if named.chunks is not None or getattr(named.variable, "_in_memory", False):
        return named.data
    return named.chunk(named.encoding.get("preferred_chunks") or "auto").data


def _recognise(darr: Any) -> ArraySource | str:
    """Return the source whose values the dask array has, or why none can be relied on."""
    try:
        wrapped = (
            _wrapped_by_layer(darr) if isinstance(darr, Array) else _wrapped_by_expression(darr)
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        return _NOT_STORED
    if isinstance(wrapped, str):
        return wrapped
    if isinstance(wrapped, SourceGetter | ViewLayer):
        source = wrapped.source
    elif is_instance(wrapped, "h5py", "Dataset") or is_instance(wrapped, "zarr", "Array"):
        source = open_source(wrapped)
    else:
        return f"the dask array wraps a {type(wrapped).__name__}, so its own blocks are computed"
    if (source.shape, source.dtype) != (darr.shape, darr.dtype):
        return "the stored array's shape or dtype is not that of the dask array"
    return source


def _wrapped_by_layer(darr: Any) -> object:
    # Assigning keeps the object and persisting keeps the name, so only the layer can tell.
    layers = darr.dask.layers
    layer = layers[darr.name]
    if isinstance(layer, ViewLayer):
        return layer
    if type(layer) is not Blockwise or layer.task.func not in (getter, getter_nofancy):
        return _NOT_STORED
    if layer.task.kwargs.get("lock"):
        return "the dask array reads under a lock of its own"
    (array, array_axes), (slices, slice_axes) = layer.indices
    sliced = layer.io_deps[str(slices)]
    if array_axes is not None or slice_axes != layer.output_indices:
        return _NOT_STORED
    if type(sliced) is not ArraySliceDep or sliced.chunks != darr.chunks:
        return _NOT_STORED
    if isinstance(array, TaskRef | str):
        key = getattr(array, "key", array)
        if key != f"original-{darr.name}":
            return _NOT_STORED
        array = layers[key][key]
    return array.value if isinstance(array, DataNode) else array


def _wrapped_by_expression(darr: Any) -> object:
    if type(darr.expr).__name__ == "FromGraph" and isinstance(darr.expr.layer, NamedGraph):
        return _wrapped_by_layer(darr.expr.layer.classic)
    plain = type(darr.expr).__name__ == "FromArray" and darr.expr.operand("getitem") is None
    return darr.expr.array if plain and not darr.expr.lock else _NOT_STORED

"""Finds the stored array behind an untouched dask array.

This is the one module that reads the undocumented attributes of dask's layers. Anything unexpected
means the general path, which needs none of them.
"""

from __future__ import annotations

from typing import Any

from dask.array.core import Array, getter, getter_nofancy
from dask.blockwise import Blockwise
from dask.layers import ArraySliceDep
from dask.task_spec import DataNode, TaskRef

from dask_sampling.formats.opening import is_instance, open_source
from dask_sampling.formats.source import ArraySource
from dask_sampling.graph.open import SourceGetter

_NOT_STORED = "the dask array is not an untouched stored array, so its own blocks are computed"


def recognise(darr: Any) -> ArraySource | str:
    """Return the source whose values the dask array has, or why none can be relied on."""
    try:
        wrapped = (
            _wrapped_by_layer(darr) if isinstance(darr, Array) else _wrapped_by_expression(darr)
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        return _NOT_STORED
    if isinstance(wrapped, str):
        return wrapped
    if isinstance(wrapped, SourceGetter):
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
    plain = type(darr.expr).__name__ == "FromArray" and darr.expr.operand("getitem") is None
    return darr.expr.array if plain and not darr.expr.lock else _NOT_STORED

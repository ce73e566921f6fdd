"""The view that one of xarray's lazy arrays is: indexers and decoders around a stored array.

They are private classes. Where they are not as expected, xarray reads a storage chunk at a time.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from dask_sampling.graph.recognise.functions import SURPRISES, NotAView, is_named
from dask_sampling.graph.recognise.rioxarray import is_raster, tile_of_raster, view_of_raster
from dask_sampling.opening.arrays import open_source
from dask_sampling.opening.inputs import node_behind
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.request import Request
from dask_sampling.sources.elementwise import Call, Elementwise
from dask_sampling.sources.library import Slicer, nominal_chunks
from dask_sampling.sources.source import ArraySource, Leaf
from dask_sampling.sources.steps import Mapped, Step
from dask_sampling.storage.reader import FileChanged
from dask_sampling.tables.meaning import meaning_in, spelled

_ADAPTER = "ImplicitToExplicitIndexingAdapter"


def is_in_memory(variable: Any) -> bool:
    """Tell whether a variable holds its values, and neither a dask array nor a way to read them."""
    if variable.chunks is not None:
        return False
    # Arrays such as pint's answer NumPy's functions, as xarray's lazy ones do not.
    held = getattr(variable, "_data", None)
    is_foreign = hasattr(held, "__array_function__") or hasattr(held, "__array_namespace__")
    return is_foreign or bool(getattr(variable, "_in_memory", False))


def lazy_source_of(named: Any) -> ArraySource | None:
    """Return the source of a ``DataArray``, unless it holds a dask array or values in memory."""
    variable = named.variable
    if named.chunks is not None or is_in_memory(variable):
        return None
    preferred = named.encoding.get("preferred_chunks") or {}
    chunks = [preferred.get(name) for name in named.dims]
    # A copy, so that a later assignment to the DataArray does not change the sample.
    return _source(getattr(variable, "_data", None), variable.copy(deep=False), chunks)


def adapted_source_of(wrapped: Any, encoding: Mapping[str, Any]) -> ArraySource | None:
    """Return the source of what xarray gave ``from_array``, if this is such a thing."""
    if not _is(wrapped, _ADAPTER):
        return None
    return _source(wrapped, wrapped, encoding.get("chunksizes") or encoding.get("chunks"))


def _source(lazy: Any, indexable: Any, chunks: Any) -> ArraySource:
    try:
        view = Mapped.whole(_view(lazy))
        if (view.shape, view.dtype) == (indexable.shape, indexable.dtype):
            view.step = "xarray"
            return view
    except FileChanged:
        raise
    except (*SURPRISES, OSError):
        pass
    return _Indexed(indexable, tile_of_raster(lazy) or chunks)


class _Indexed(Leaf):
    reason = "xarray reads and decodes this variable"

    def __init__(self, indexable: Any, chunks: Any) -> None:
        self.indexable, self.dtype, shape = indexable, indexable.dtype, indexable.shape
        is_known = isinstance(chunks, tuple | list) and len(chunks) == len(shape) and all(chunks)
        chunks = tuple(chunks) if is_known else nominal_chunks(shape, self.dtype)
        self.grid = Grid(shape, chunks, nominal=not is_known)
        self._token = uuid.uuid4().hex

    def token(self) -> str:
        return self._token

    def read(self, request: Request) -> np.ndarray:
        getitem = self.indexable.__getitem__
        return Slicer(getitem, self.shape, self.dtype, self.chunks, "The DataArray").read(request)


def _is(value: object, *kinds: str) -> bool:
    return is_named(type(value), "xarray", *kinds)


def _view(lazy: Any) -> Step:
    # An array that was loaded or assigned to has put its values in place of the one inside.
    if _is(lazy, _ADAPTER, "MemoryCachedArray", "CopyOnWriteArray"):
        return _view(lazy.array)
    if _is(lazy, "LazilyIndexedArray"):
        return _view(lazy.array).indexed(lazy.key.tuple)
    if _is(lazy, "LazilyVectorizedIndexedArray"):
        return _outer(_view(lazy.array), lazy.key.tuple)
    if _is(lazy, "NativeEndiannessArray", "BoolTypeArray", "BooleanTypeArray"):
        return Elementwise(Call(partial(np.asarray, dtype=lazy.dtype), {}), [_view(lazy.array)])
    if _is(lazy, "_ElementwiseFunctionArray"):
        # Times are left out: how they decode depends on the range of the values at hand.
        decoder = lazy.func.func
        if decoder is np.asarray or is_named(
            decoder, "xarray", "_apply_mask", "_scale_offset_decoding"
        ):
            return Elementwise(Call(lazy.func, {}), [_view(lazy.array)])
    if is_raster(lazy):
        return view_of_raster(lazy, _held_path)
    stored = _stored(lazy)
    if (stored.shape, stored.dtype) != (lazy.shape, lazy.dtype) or stored.dtype.kind not in "biufc":
        raise NotAView
    # xarray's decoders are those of this version of the file.
    return Mapped.whole(stored.pinned())


def _outer(view: Step, keys: tuple[np.ndarray, ...]) -> Step:
    """Index with arrays that broadcast together, each of which varies along an axis of its own."""
    index: list[Any] = []
    targets = []
    for key in keys:
        for axis in range(key.ndim):
            first = key[(*[slice(None)] * axis, slice(1))]
            if key.shape[axis] > 1 and (not key.strides[axis] or (key == first).all()):
                key = first
        varying = [axis for axis, length in enumerate(key.shape) if length != 1]
        targets += varying
        index.append(key.ravel() if varying else int(key.item()))
    shape = np.broadcast_shapes(*(key.shape for key in keys))
    if len(set(targets)) != len(targets) or len(targets) != sum(map(np.ndim, index)):
        raise NotAView
    ordered = view.indexed(index).transposed(np.argsort(targets).tolist())
    kept = [slice(None) if axis in targets else None for axis in range(len(shape))]
    return ordered.indexed(kept).broadcast(shape)


def _stored(wrapper: Any) -> ArraySource:
    if _is(wrapper, "ZarrArrayWrapper"):
        return _source_of_zarr(wrapper.get_array())
    if not _is(wrapper, "H5NetCDFArrayWrapper", "NetCDF4ArrayWrapper"):
        raise NotAView
    store = wrapper.datastore
    with store.lock:
        variable = wrapper.get_array(needs_lock=False)
        if _is(wrapper, "H5NetCDFArrayWrapper"):
            source = open_source(variable._h5ds)
        else:
            source = _source_of_netcdf4(variable, store._mode)
    # xarray can take its reader to another process, which an open handle cannot go to.
    if any(leaf.in_process() for leaf in source.leaves()):
        raise NotAView
    return source


def _source_of_zarr(array: Any) -> ArraySource:
    source = open_source(array)
    with node_behind(source) as found:
        if found and spelled(meaning_in(found[0].attrs)) != spelled(meaning_in(array.attrs)):
            raise FileChanged(f"{found[0]} has changed since xarray opened it. Open it again.")
    return source


def _source_of_netcdf4(variable: Any, mode: str) -> ArraySource:
    group, name = variable.group(), variable.name
    # A variable that shares its name with a dimension may be stored under another.
    if mode != "r" or name in group.dimensions:
        raise NotAView
    return open_source(_held_path(group.filepath()), f"{group.path}/{name}".lstrip("/"))


def _held_path(given: str) -> str:
    """A library does not tell which file it holds, and its path may lead to another by now."""
    path = os.path.realpath(given)
    held = {os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")}
    if path not in held or f"{path} (deleted)" in held:
        raise NotAView
    return path

"""The view of a GeoTIFF that rioxarray's private wrapper is, where GDAL's values are tifffile's."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from dask_sampling.graph.recognise.functions import SURPRISES, NotAView, is_named
from dask_sampling.opening.arrays import open_source
from dask_sampling.plan.request import Shape
from dask_sampling.sources.elementwise import Call, Elementwise
from dask_sampling.sources.steps import Mapped, Step

# GDAL may decode any other compression differently, and converts other kinds of colour.
_LOSSLESS = (None, "DEFLATE", "LZW", "ZSTD", "PACKBITS", "LZMA")
_PLAIN_STRUCTURE = {"COMPRESSION", "INTERLEAVE", "PREDICTOR", "LAYOUT", "OVERVIEW_RESAMPLING"}


def is_raster(lazy: Any) -> bool:
    return is_named(type(lazy), "rioxarray", "RasterioArrayWrapper")


def tile_of_raster(lazy: Any) -> Shape | None:
    """Return the shape of a tile, if one of xarray's lazy arrays is a whole raster."""
    with suppress(*SURPRISES, OSError):
        wrapper = lazy
        while not is_raster(wrapper):
            wrapper = wrapper.array
        if wrapper.shape == lazy.shape:
            with wrapper.lock:
                return (1, *wrapper.manager.acquire(needs_lock=False).block_shapes[0])
    return None


def view_of_raster(wrapper: Any, held_path: Callable[[str], str]) -> Step:
    """``held_path`` returns the real path of a file that this process has open, or raises."""
    if (
        wrapper.vrt_params
        or wrapper._unsigned_dtype
        or not all(map(find_spec, ("tifffile", "imagecodecs")))
    ):
        raise NotAView
    with wrapper.lock:
        raster = wrapper.manager.acquire(needs_lock=False)
        structure = raster.tags(ns="IMAGE_STRUCTURE")
        is_plain = structure.get("COMPRESSION") in _LOSSLESS and set(structure) <= _PLAIN_STRUCTURE
        if raster.driver != "GTiff" or raster.mode != "r" or not is_plain or raster.options:
            raise NotAView
        is_url = raster.name.startswith(("http://", "https://"))
        view = _as_bands(raster.name if is_url else held_path(raster.name), raster)
        return Elementwise(Call(_decoder(wrapper, raster), {}), [view]) if wrapper.masked else view


def _as_bands(path: str, raster: Any) -> Step:
    source = open_source(path).pinned()
    view: Step = Mapped.whole(source)
    if len(source.shape) == 2:
        view = view.indexed([None, slice(None), slice(None)])
    elif len(source.shape) == 3 and raster.interleaving.name == "pixel":
        view = view.transposed([2, 0, 1])
    if (view.shape, view.dtype) != ((raster.count, *raster.shape), raster.dtypes[0]):
        raise NotAView
    return view


def _decoder(wrapper: Any, raster: Any) -> Callable[[np.ndarray], np.ndarray]:
    """Only a nodata value, and one packing for all bands, can be applied to each pixel alone."""
    masks = {flag.name for flags in raster.mask_flag_enums for flag in flags}
    packings = set(zip(raster.scales, raster.offsets, strict=True))
    is_alike = len(set(map(repr, raster.nodatavals))) == 1 and len(packings) == 1
    if masks not in ({"nodata"}, {"all_valid"}) or not is_alike or wrapper.dtype.kind != "f":
        raise NotAView
    nodata = raster.nodata if "nodata" in masks else None
    if (
        nodata is not None
        and nodata == nodata
        and np.array(nodata).astype(raster.dtypes[0]) != nodata
    ):
        raise NotAView
    packing = packings.pop() if wrapper.mask_and_scale else None
    return partial(_decoded, wrapper.dtype, nodata, packing)


def _decoded(
    dtype: np.dtype, nodata: float | None, packing: tuple[float, float] | None, stored: np.ndarray
) -> np.ndarray:
    values = stored.astype(dtype)
    if nodata is not None:
        is_missing = stored == nodata
        if stored.dtype.kind == "f":  # GDAL also masks floats that are within rounding of it.
            with np.errstate(over="ignore", invalid="ignore"):
                margin = np.finfo(np.float32).eps * abs(stored + nodata) * 2
                is_missing |= abs(stored - nodata) < margin
        values[is_missing] = np.nan
    return values if packing is None else values * packing[0] + packing[1]

"""Reads what a TIFF says of its axes: their names, and the grid and the CRS of a GeoTIFF."""

from __future__ import annotations

import importlib
import io
import json
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import tifffile

from dask_sampling.align.georeference import Georeference

_USER_DEFINED, _PIXEL_IS_POINT = 32767, 2
_KEY_TAGS = (34735, 34736, 34737)
#: xarray's usual names for tifffile's axes.
_NAMES = {"Y": "y", "X": "x", "S": "band", "Z": "z", "T": "t", "C": "c"}


def georeference_of(full: Any, image: Any) -> Georeference | None:
    """Describe one level of a series. Only the ``full`` level has the tags."""
    page, keys = full.keyframe, full.keyframe.geotiff_tags
    dims = tuple(_NAMES.get(letter, f"dim_{at}") for at, letter in enumerate(image.axes))
    if not keys:
        return Georeference(dims, None, None) if full.kind in ("ome", "imagej") else None
    if (matrix := _matrix(keys)) is None:
        return Georeference(dims, _crs(page, keys), None)
    if keys.get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT:
        matrix[:, 2] -= matrix[:, :2].sum(axis=1) / 2
    matrix[:, 0] *= page.imagewidth / image.keyframe.imagewidth
    matrix[:, 1] *= page.imagelength / image.keyframe.imagelength
    return Georeference(dims, _crs(page, keys), tuple(matrix.ravel().tolist()))


def _crs(page: Any, keys: dict[str, Any]) -> str | None:
    """Return the EPSG code. Any other system is spelled as rasterio does, or else by its keys."""
    code = int(keys.get("ProjectedCSTypeGeoKey", 0))
    if not code and keys.get("GTModelTypeGeoKey") == 2:
        code = int(keys.get("GeographicTypeGeoKey", 0))
    if code < _USER_DEFINED:
        return f"EPSG:{code}" if code else None
    tags = [(t.code, t.dtype, t.count, t.value, True) for t in page.tags if t.code in _KEY_TAGS]
    tifffile.imwrite(pixel := io.BytesIO(), np.zeros((1, 1), "u1"), extratags=tags)
    with suppress(ImportError), warnings.catch_warnings(action="ignore"):
        rasterio = importlib.import_module("rasterio")
        with rasterio.MemoryFile(pixel.getvalue()) as file, file.open(driver="GTiff") as raster:
            if raster.crs:
                return str(raster.crs.to_wkt())
    own = {k: v for k, v in keys.items() if k.startswith(("Geog", "Proj")) and "Citation" not in k}
    return json.dumps(own, sort_keys=True)


def _matrix(keys: dict[str, Any]) -> np.ndarray | None:
    if "ModelTransformation" in keys:
        return np.array(keys["ModelTransformation"], float).reshape(4, 4)[:2, [0, 1, 3]]
    if "ModelPixelScale" not in keys or np.size(keys.get("ModelTiepoint", ())) != 6:
        return None
    (width, height, *_), (column, row, _, x, y, _) = keys["ModelPixelScale"], keys["ModelTiepoint"]
    return np.array([[width, 0, x - column * width], [0, -height, y + row * height]], float)

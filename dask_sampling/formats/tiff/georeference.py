"""Where the pixels of a GeoTIFF lie, so that two maps on different grids are not paired."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.align.names import Names
from dask_sampling.plan.request import Shape

_USER_DEFINED, _PIXEL_IS_POINT = 32767, 2
#: rioxarray's names for tifffile's axes.
_NAMES = {"Y": "y", "X": "x", "S": "band"}


@dataclass(frozen=True)
class Georeference:
    #: tifffile's letter for each axis.
    axes: str
    #: Such as ``"EPSG:32633"``, or ``None`` for a system that has no code.
    crs: str | None
    #: From a pixel's column and row to x and y, as rasterio's ``Affine`` lists it.
    transform: tuple[float, ...] | None

    @classmethod
    def of(cls, full: Any, image: Any) -> Georeference | None:
        """Describe one level of a series. Only the ``full`` level has the tags."""
        page, keys = full.keyframe, full.keyframe.geotiff_tags
        if not keys:
            return None
        code = int(keys.get("ProjectedCSTypeGeoKey", 0))
        if not code and keys.get("GTModelTypeGeoKey") == 2:
            code = int(keys.get("GeographicTypeGeoKey", 0))
        crs = f"EPSG:{code}" if 0 < code < _USER_DEFINED else None
        if (matrix := _matrix(keys)) is None:
            return cls(image.axes, crs, None)
        if keys.get("GTRasterTypeGeoKey") == _PIXEL_IS_POINT:
            matrix[:, 2] -= matrix[:, :2].sum(axis=1) / 2
        matrix[:, 0] *= page.imagewidth / image.keyframe.imagewidth
        matrix[:, 1] *= page.imagelength / image.keyframe.imagelength
        return cls(image.axes, crs, tuple(matrix.ravel().tolist()))

    @property
    def attrs(self) -> dict[str, Any]:
        known = {"crs": self.crs, "transform": self.transform and list(self.transform)}
        return {name: value for name, value in known.items() if value}

    def dimensions(self, shape: Shape) -> Dimensions:
        """Name the axes, and unless the map is rotated give the centres of its pixels."""
        a, b, c, d, e, f = self.transform or (0, 1, 0, 1, 0, 0)
        steps = {} if b or d else {"X": (a, c), "Y": (e, f)}
        axes = []
        for at, (letter, length) in enumerate(zip(self.axes, shape, strict=True)):
            coords = None
            if letter in steps:
                coords = Names(steps[letter][0] * (np.arange(length) + 0.5) + steps[letter][1])
            axes.append(Dimension(length, _NAMES.get(letter, f"dim_{at}"), coords))
        return Dimensions(tuple(axes), crs=self.crs)


def _matrix(keys: dict[str, Any]) -> np.ndarray | None:
    if "ModelTransformation" in keys:
        return np.array(keys["ModelTransformation"], float).reshape(4, 4)[:2, [0, 1, 3]]
    if "ModelPixelScale" not in keys or np.size(keys.get("ModelTiepoint", ())) != 6:
        return None
    (width, height, *_), (column, row, _, x, y, _) = keys["ModelPixelScale"], keys["ModelTiepoint"]
    return np.array([[width, 0, x - column * width], [0, -height, y + row * height]], float)

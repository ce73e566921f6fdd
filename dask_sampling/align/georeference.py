"""Where the pixels of a map lie, so that two maps on different grids are not paired."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.align.names import Names
from dask_sampling.plan.request import Shape


@dataclass(frozen=True)
class Georeference:
    #: The name of each axis. Those of the map are ``"y"`` and ``"x"``.
    dims: tuple[Any, ...]
    crs: str | None
    #: From a pixel's column and row to x and y, as rasterio's ``Affine`` lists it.
    transform: tuple[float, ...] | None

    @classmethod
    def of_attrs(cls, attrs: Mapping[str, Any], dims: Sequence[Any]) -> Georeference | None:
        """Read what `attrs` gave."""
        crs, six = attrs.get("crs"), attrs.get("transform")
        is_grid = isinstance(six, list) and [type(each) for each in six] == [float] * 6
        if not ((is_grid or isinstance(crs, str)) and "y" in dims and "x" in dims):
            return None
        transform = tuple(attrs["transform"]) if is_grid else None
        return cls(tuple(dims), crs if isinstance(crs, str) else None, transform)

    @classmethod
    def of_dimensions(cls, found: Dimensions) -> Georeference:
        """Find the grid of some coordinates, if they are evenly spaced."""
        steps = {}
        for axis in found.axes:
            if axis.name in ("x", "y") and axis.coords and axis.length > 1:
                at = np.asarray(axis.coords.values, float)
                step = float(at[-1] - at[0]) / (len(at) - 1)
                if np.allclose(np.diff(at), step):
                    steps[axis.name] = step, float(at[0]) - step / 2
        if len(steps) < 2:
            return cls(found.dims, found.crs, found.rotated)
        (width, left), (height, top) = steps["x"], steps["y"]
        return cls(found.dims, found.crs, (width, 0.0, left, 0.0, height, top))

    @property
    def attrs(self) -> dict[str, Any]:
        known = {"crs": self.crs, "transform": self.transform and list(self.transform)}
        return {name: value for name, value in known.items() if value}

    def dimensions(self, shape: Shape) -> Dimensions:
        """Name the axes, and unless the map is rotated give the centres of its pixels."""
        a, b, c, d, e, f = self.transform or (0, 1, 0, 1, 0, 0)
        steps = {} if b or d else {"x": (a, c), "y": (e, f)}
        axes = []
        for name, length in zip(self.dims, shape, strict=True):
            coords = None
            if name in steps:
                coords = Names(steps[name][0] * (np.arange(length) + 0.5) + steps[name][1])
            axes.append(Dimension(length, name, coords))
        return Dimensions(tuple(axes), crs=self.crs, rotated=None if steps else self.transform)

"""What an array or a table says of its own axes: their lengths, names and coordinates."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.libraries import is_data_array, is_instance, is_pandas

#: The dimension that the pixels of a sample lie along.
SAMPLE = "sample"
# Of a longer axis, a sample remembers only its own rows' coordinates, and so stays small.
_MOST_REMEMBERED = 1 << 14
_LANDMARKS_A_SIDE = 3


@dataclass(frozen=True, eq=False)
class Dimension:
    """One axis. That of a pandas table has coordinates, its index, but no name."""

    length: int
    name: Hashable = None
    #: A pandas index, if the positions have coordinates.
    coords: Any = None
    #: The ascending positions that ``coords`` is of, unless it is of all.
    at: NDArray[np.intp] | None = None
    #: Reads the names of some first positions, where all of them would cost too much.
    look_up: Callable[[NDArray[np.intp]], Sequence[Any]] | None = None

    @property
    def is_named(self) -> bool:
        """Whether someone chose the name. xarray makes up ``dim_0`` where nobody did."""
        return self.name is not None and not re.fullmatch(r"dim_\d+", str(self.name))

    @property
    def only_counts(self) -> bool:
        """Whether this is pandas' default index, which numbers rows and names none."""
        index = self.coords
        if self.name is not None or index is None or index.dtype.kind not in "iu" or not len(index):
            return False
        return bool(index.is_monotonic_increasing and (index[0], index[-1]) == (0, self.length - 1))

    def taken(self, positions: NDArray[Any]) -> Dimension:
        """Return the axis of a sample. Its positions must be among those remembered."""
        places = positions if self.at is None else self.at.searchsorted(positions)
        coords = None if self.coords is None else self.coords.take(places)
        return Dimension(len(positions), self.name, coords)

    def remembered_at(self, positions: NDArray[Any]) -> Dimension:
        """Drop the coordinates of a long axis, but for these positions and the extremes."""
        if self.length <= _MOST_REMEMBERED or self.coords is None or hasattr(self.coords, "step"):
            return self
        largest = [self.coords.argmax()] if self.coords.dtype.kind in "iu" else []
        at = np.union1d(positions, [0, self.length - 1, *largest])
        coords = self.coords.take(at)
        for shed in ("remove_unused_levels", "remove_unused_categories"):
            coords = getattr(coords, shed)() if hasattr(coords, shed) else coords
        return replace(self, coords=coords, at=at)


@dataclass(frozen=True, eq=False)
class Dimensions:
    """The axes of an array or a table, without its values."""

    axes: tuple[Dimension, ...]
    #: xarray variables that place dimensions with no coordinates, such as a 2-D latitude.
    landmarks: Mapping[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, value: Any, shape: Iterable[int]) -> Dimensions:
        """Describe a ``DataArray``, a table or an AnnData. Of the rest, only ``shape`` is known."""
        if is_data_array(value):
            return cls.of_xarray(value, value.dims)
        if is_pandas(value):
            return cls((Dimension(len(value), coords=value.index),))
        axes = [Dimension(int(length)) for length in shape]
        if is_instance(value, "anndata", "AnnData"):
            axes[0] = replace(axes[0], coords=value.obs_names)
        return cls(tuple(axes))

    @classmethod
    def of_xarray(cls, data: Any, dims: Iterable[Hashable]) -> Dimensions:
        """Describe some dimensions of a ``DataArray`` or a ``Dataset``."""
        coords = data.coords.variables
        indexes = {name: each.to_index() for name, each in coords.items() if each.dims == (name,)}
        landmarks = {
            name: each
            for name, each in coords.items()
            if each.chunks is None and set(each.dims) - set(indexes)
        }
        axes = (Dimension(data.sizes[name], name, indexes.get(name)) for name in dims)
        return cls(tuple(axes), landmarks)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.length for axis in self.axes)

    @property
    def dims(self) -> tuple[Hashable, ...]:
        return tuple(axis.name for axis in self.axes)

    def along(self, axes: Iterable[int]) -> Dimensions:
        return replace(self, axes=tuple(self.axes[axis] for axis in axes))

    def squeezed(self) -> Dimensions:
        """Drop the axes of length 1, but the last. Flat positions stay as they are."""
        return self.along([at for at, n in enumerate(self.shape) if n != 1] or [-1])

    def detached(self) -> Dimensions:
        """Return the same, holding on to no file and to no array that may change."""
        landmarks = {name: thinned(each).compute().copy() for name, each in self.landmarks.items()}
        return replace(self, landmarks=landmarks)

    def remembered_at(self, rows: NDArray[np.int64]) -> Dimensions:
        """Return what a sample of these flat positions keeps."""
        if all(axis.coords is None for axis in self.axes) or 0 in self.shape:
            return self
        positions = np.unravel_index(rows, self.shape)
        return replace(self, axes=tuple(map(Dimension.remembered_at, self.axes, positions)))


def thinned(landmark: Any) -> Any:
    """Return evenly spaced entries of a variable, few enough to read at once."""
    most = _MOST_REMEMBERED if landmark.ndim == 1 else _LANDMARKS_A_SIDE
    return landmark[tuple(slice(None, None, -(-n // most) or 1) for n in landmark.shape)]


def is_labelled(value: Any) -> bool:
    """Tell what may say more of its axes than their lengths."""
    return is_pandas(value) or (is_data_array(value) and value.ndim > 0)

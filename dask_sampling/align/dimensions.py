"""What an array or a table says of its own axes: their lengths, names, coordinates and CRS."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dask_sampling.align.names import Names
from dask_sampling.align.rows import CoordinateRows, FrameRows, RowTable
from dask_sampling.errors import ArgumentError
from dask_sampling.libraries import is_anndata, is_data_array, is_pandas
from dask_sampling.plan.request import Ints

#: The dimension that the pixels of a sample lie along.
SAMPLE = "sample"
# Of a longer axis, a sample remembers only its own rows' coordinates, and so stays small.
_MOST_REMEMBERED = 1 << 14


@dataclass(frozen=True, eq=False)
class Dimension:
    """One axis. That of a pandas table has coordinates, its index, but no name."""

    length: int
    name: Hashable = None
    coords: Names | None = None
    table: RowTable | None = None

    @property
    def is_named(self) -> bool:
        """Whether someone chose the name. xarray makes up ``dim_0`` where nobody did."""
        return self.name is not None and not re.fullmatch(r"dim_\d+", str(self.name))

    @property
    def tells_rows_apart(self) -> bool:
        """Whether the coordinates say more than pandas' default index does."""
        return self.coords is not None and (self.name is not None or not self.coords.only_count)

    @property
    def id_title(self) -> str | None:
        """What its index, or else its column of ids, is called."""
        title = self.coords and getattr(self.coords.values, "name", None)
        if isinstance(title, str):
            return title
        return self.table.id_title() if self.table and not self.tells_rows_apart else None

    def titled(self, title: str, rows: Ints) -> Names | None:
        """Return the index or the column of this title, at some ascending rows."""
        if self.coords and getattr(self.coords.values, "name", None) == title:
            return self.coords.kept(rows)
        return self.table.column(title, rows) if self.table else None

    def described_at(self, positions: Ints) -> Iterator[tuple[str, Any]]:
        """Yield the title and the values of each kind of name or coordinate at some positions."""
        distinct, places = np.unique(positions, return_inverse=True)
        names = self.coords.kept(distinct) if self.coords and self.tells_rows_apart else None
        if names is None and self.table and len(distinct):
            names = self.table.names(distinct)
        if names and len(names.values) == len(distinct):
            index = names.values.take(places)
            for level in range(levels := getattr(index, "nlevels", 1)):
                values = index.get_level_values(level) if levels > 1 else index
                title = getattr(values, "name", None) or self.name or "name"
                yield str(title), getattr(values, "array", values)
        if isinstance(self.table, CoordinateRows):
            for title in self.table.variables:
                if found := self.table.column(title, distinct):
                    yield str(title), found.values.take(places)

    def remembered_at(self, positions: Ints | None) -> Dimension:
        coords = self.coords
        if coords and self.length > _MOST_REMEMBERED and not hasattr(coords.values, "step"):
            coords = coords.kept(positions)
        return replace(
            self, coords=coords, table=self.table and self.table.remembered_at(positions)
        )


@dataclass(frozen=True, eq=False)
class Dimensions:
    """The axes of an array or a table, without its values."""

    axes: tuple[Dimension, ...]
    #: xarray coordinates of several dimensions that have no index, such as a 2-D latitude.
    grids: Mapping[Hashable, Any] = field(default_factory=dict)
    crs: str | None = None
    #: How to make the thing say nothing, for messages. ``{}`` stands for its argument.
    bare: str = ""
    #: The affine transform of a rotated map, whose axes have no coordinates of their own.
    rotated: tuple[float, ...] | None = None

    @classmethod
    def of(cls, value: Any, shape: Iterable[int]) -> Dimensions:
        """Describe a ``DataArray``, a table or an AnnData. Of the rest, only ``shape`` is known."""
        if is_data_array(value):
            return cls.of_xarray(value, value.dims)
        if is_pandas(value):
            bare = "{}.to_numpy()" if value.ndim == 1 else "{}.reset_index(drop=True)"
            return cls(
                (Dimension(len(value), None, Names(value.index), FrameRows(value)),), bare=bare
            )
        if is_anndata(value):
            tables = FrameRows(value.obs, value.obs_names), FrameRows(value.var, value.var_names)
            return cls(tuple(Dimension(len(each.index), table=each) for each in tables))
        return cls(tuple(Dimension(int(length)) for length in shape))

    @classmethod
    def of_xarray(cls, data: Any, dims: Iterable[Hashable]) -> Dimensions:
        """Describe some dimensions of a ``DataArray`` or a ``Dataset``."""
        coords = data.coords.variables
        indexed = {name for name, each in coords.items() if each.dims == (name,)}

        def dimension(dim: Hashable) -> Dimension:
            if dim in indexed:
                return Dimension(data.sizes[dim], dim, Names(coords[dim].to_index()))
            along = {name: each for name, each in coords.items() if each.dims == (dim,)}
            return Dimension(data.sizes[dim], dim, table=CoordinateRows(along) if along else None)

        grids = {name: v for name, v in coords.items() if v.ndim > 1 and {*v.dims} - indexed}
        return cls(tuple(map(dimension, dims)), grids, _crs_of(data), "{}.to_numpy()")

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

    def remembered_at(self, rows: Ints | None = None) -> Dimensions:
        """Return what a sample of these flat positions keeps, or an index of all of them."""
        axes = []
        for at, axis in enumerate(self.axes):
            says_more = rows is not None and (axis.tells_rows_apart or axis.table)
            axes.append(axis.remembered_at(self.positions(rows, at) if says_more else None))
        grids = {name: corners(each) for name, each in self.grids.items()}
        return replace(self, axes=tuple(axes), grids=grids)

    def positions(self, rows: Any, axis: int) -> Ints:
        """Return the distinct positions on one axis of some flat positions."""
        stride = math.prod(self.shape[axis + 1 :])
        return np.unique(rows // max(stride, 1) % max(self.shape[axis], 1))


def corners(grid: Any) -> Any:
    """Read the ends and the middle of each side of a variable, which show a flip or a shift."""
    return grid[tuple([0, n // 2, n - 1] if n else [] for n in grid.shape)].compute()


def _crs_of(data: Any) -> str | None:
    """Return the coordinate reference system, as the CF conventions and rioxarray keep it."""
    scalars = [each.attrs for each in data.coords.variables.values() if not each.ndim]
    texts = [attrs.get(key) for attrs in scalars for key in ("crs_wkt", "spatial_ref")]
    return next((text for text in (*texts, data.attrs.get("crs")) if isinstance(text, str)), None)


def is_labelled(value: Any) -> bool:
    """Tell what may say more of its axes than their lengths."""
    return is_pandas(value) or (is_data_array(value) and value.ndim > 0)


def axes_by_name(
    ours: Dimensions, role: str, theirs: Dimensions, their_role: str
) -> tuple[int, ...]:
    """Return where each of our dimensions is among theirs, which must have it at our length."""
    for axis in ours.axes:
        if axis.name not in theirs.dims:
            raise ArgumentError(
                f"Dimension {axis.name!r} of {role} is not among the dimensions {theirs.dims} of "
                f"{their_role}. Rename or squeeze it."
            )
        if axis.length != (length := theirs.shape[theirs.dims.index(axis.name)]):
            raise ArgumentError(
                f"Dimension {axis.name!r} has length {axis.length} in {role}, but {length} in "
                f"{their_role}."
            )
    return tuple(map(theirs.dims.index, ours.dims))

"""Takes rows or pixels of an xarray ``DataArray`` or ``Dataset``, with their coordinates.

The package reads the variables that are large or stored, and xarray's ``isel`` does the rest.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import SAMPLE, Dimensions, axes_by_name
from dask_sampling.align.indices import checked_axes, checked_rows
from dask_sampling.align.rule import Pairing
from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError, UnknownNameError, list_nearest
from dask_sampling.graph.recognise import source_of
from dask_sampling.graph.recognise.xarray import is_in_memory
from dask_sampling.graph.take import classic_sample_of
from dask_sampling.labels.placement import dimensions_of_rows
from dask_sampling.libraries import is_data_array
from dask_sampling.plan.request import Ints, Request
from dask_sampling.sources.source import ArraySource
from dask_sampling.sources.windows import refuse_wrapping

DimensionNames = tuple[Hashable, ...]

_FEW_VARIABLES = 32


def subset_xarray(data: Any, rows: Any, axis: Any, dim: Any) -> Any:
    """Return what ``isel`` gives for ``rows``, with the data variables as lazy samples."""
    picks = _picks(data, rows, axis, dim)
    if not is_data_array(data):
        return picks.of_dataset(data)
    if not picks.reads(data.variable):
        return data.isel(picks.indexers())
    coords = picks.of_dataset(data.coords.to_dataset()).coords
    sample = type(data)(picks.sampled(data.variable), coords, name=data.name)
    sample.encoding = data.encoding
    return sample


def data_arrays(data: Any) -> Iterator[tuple[Hashable, Any]]:
    """Yield what ``Dataset.items`` does, which goes through all variables to make each array."""
    names = list(data.data_vars)
    if len(names) <= _FEW_VARIABLES:
        yield from data.items()
    else:
        yield from data_arrays(data[names[: len(names) // 2]])
        yield from data_arrays(data[names[len(names) // 2 :]])


def _data_variables(data: Any) -> dict[Hashable, Any]:
    """Return the bare variables, as making a ``DataArray`` of each would take quadratic time."""
    if is_data_array(data):
        return {data.name: data.variable}
    variables = data.variables
    return {name: variables[name] for name in data.data_vars}


def source_of_variable(variable: Any) -> ArraySource:
    import xarray as xr

    # DataArray(variable) may load the values. The name is new, or a dimension might share it.
    name = object()
    return source_of(xr.Dataset({name: variable})[name])


@dataclass(frozen=True)
class _Picks:
    """Positions along some dimensions, which become the one dimension ``along``."""

    positions: Mapping[Hashable, Ints]
    along: Hashable
    selection: Selection | None

    def indexers(self) -> dict[Hashable, Any]:
        import xarray as xr

        if len(self.positions) == 1:
            return dict(self.positions)
        return {name: xr.Variable([self.along], at) for name, at in self.positions.items()}

    def reads(self, variable: Any) -> bool:
        """Tell whether a variable is to be sampled here. Arrays with units, for one, are not."""
        picked = [name for name in variable.dims if name in self.positions]
        if not picked or len(set(picked)) < len(picked):
            return False
        return not is_in_memory(variable) or type(variable.data) is np.ndarray

    def of_dataset(self, data: Any) -> Any:
        indexed, indexers = data.xindexes, self.indexers()
        coords = {
            name: self.sampled(each)
            for name, each in data.coords.variables.items()
            if self.reads(each) and not is_in_memory(each) and name not in indexed
        }
        variables = {
            name: self.sampled(each)
            if self.reads(each)
            else each.isel(indexers, missing_dims="ignore")
            for name, each in _data_variables(data).items()
        }
        rest = data.drop_vars([*coords, *variables]).isel(indexers, missing_dims="ignore")
        return rest.assign_coords(coords).assign(variables)

    def sampled(self, variable: Any) -> Any:
        """Return a variable's sample. As in xarray, it lies where the first picked axis did."""
        import xarray as xr

        source, dims = source_of_variable(variable), variable.dims
        at = {
            axis: self.positions[name] for axis, name in enumerate(dims) if name in self.positions
        }
        selection = self.selection if len(at) == len(self.positions) else None
        values = classic_sample_of(source, Request.at(at, source.shape), min(at), selection)
        kept = [name for name in dims if name not in self.positions]
        kept.insert(min(at), self.along)
        return xr.Variable(kept, values, variable.attrs, variable.encoding)


def _picks(data: Any, rows: Any, axis: Any, dim: Any) -> _Picks:
    drawn, dims = dimensions_of_rows(rows), _given_dims(data, axis, dim)
    if drawn is not None and len(drawn.shape) > len(dims or ()) and not _fits(drawn, data, dims):
        drawn = drawn.squeezed()
    dims = dims or _default_dims(data, axis, drawn)
    if drawn is not None:
        dims = _checked(drawn, dims, data, rows)
    elif len(dims) > 1:
        raise ArgumentError(
            f"The dimensions {dims} need a Selection that was drawn from a raster. For pixels "
            "that you chose yourself, use take_points."
        )
    selection, shape = rows if isinstance(rows, Selection) else None, [data.sizes[d] for d in dims]
    if len(dims) == 1:
        (along,), at = dims, checked_rows(rows, dims[0], shape[0])
        for each in _data_variables(data).values() if np.asarray(rows).min(initial=0) < 0 else ():
            if each.chunks and along in each.dims:
                refuse_wrapping(rows, source_of_variable(each), each.dims.index(along))
        return _Picks({along: at}, along, selection)
    if SAMPLE in data.dims and SAMPLE not in dims:
        raise ArgumentError(
            f"Pixels go along a new dimension {SAMPLE!r}, which data has already. Rename that."
        )
    positions = (np.ascontiguousarray(at, np.int64) for at in np.unravel_index(rows.indices, shape))
    return _Picks(dict(zip(dims, positions, strict=True)), SAMPLE, selection)


def _fits(drawn: Dimensions, data: Any, dims: DimensionNames | None) -> bool:
    return dims is None and all(data.sizes.get(each.name) == each.length for each in drawn.axes)


def _given_dims(data: Any, axis: Any, dim: Any) -> DimensionNames | None:
    """Return the dimensions that the caller names, by ``dim`` or by an ``axis`` other than 0."""
    if np.array_equal(axis, 0) and dim is None:
        return None
    if dim is None:
        return _dims_at(data, axis)
    if not np.array_equal(axis, 0):
        raise ArgumentError(f"Give either dim or axis, but not dim={dim!r} and axis={axis!r}.")
    dims = tuple(dim) if isinstance(dim, list | tuple) else (dim,)
    for name in dims:
        if name not in tuple(data.dims):
            known = list_nearest(name, data.dims) or "none"
            raise UnknownNameError(f"data has no dimension {name!r}. It has {known}.")
    if not dims or len(set(dims)) < len(dims):
        raise ArgumentError(f"dim must name one or more different dimensions, not {dim!r}.")
    return dims


def _default_dims(data: Any, axis: Any, drawn: Dimensions | None) -> DimensionNames:
    """Return the dimensions of the labels, or the one that their pandas index is named for."""
    axes = () if drawn is None else drawn.axes
    names = tuple(each.name or (each.coords and each.coords.values.name) for each in axes)
    if names and set(names) <= set(data.dims):
        return names
    if any(each.is_named for each in axes):
        raise ArgumentError(
            f"The labels have the dimensions {names}, but data has {tuple(data.dims)}. "
            "Pass the matching ones as dim."
        )
    return _dims_at(data, axis)


def _dims_at(data: Any, axis: Any) -> DimensionNames:
    """Turn axes into names. A Dataset has no order, unless its largest variables agree on one."""
    arrays = (_data_variables(data) or data.coords.variables).values()
    ndim = max((array.ndim for array in arrays), default=0)
    axes = checked_axes(axis, ndim)
    found = {tuple(array.dims[at] for at in axes) for array in arrays if array.ndim == ndim}
    if len(found) > 1:
        raise ArgumentError(
            f"The variables have different dimensions at axis={axis}. Pass dim, from among "
            f"{tuple(data.dims)}."
        )
    return found.pop()


def _checked(drawn: Dimensions, dims: DimensionNames, data: Any, rows: Any) -> DimensionNames:
    """Return ``dims`` in the order of the labels' axes, once all that the two say agrees."""
    if len(dims) != len(drawn.shape):
        raise ArgumentError(
            f"The rows were drawn from labels of shape {drawn.shape}, which do not fit {dims}. "
            "Pass one dimension for each of theirs as dim, such as dim=('y', 'x')."
        )
    if set(dims) == set(drawn.dims) and all(each.is_named for each in drawn.axes):
        dims = drawn.dims
    theirs = Dimensions.of_xarray(data, dims)
    renamed = tuple(replace(each, name=name) for each, name in zip(drawn.axes, dims, strict=True))
    named = replace(drawn, axes=renamed)
    axes_by_name(named, "the labels", theirs, "data")
    # A pandas index stays unnamed, as it may only number the rows.
    pairing = Pairing.of("the labels", drawn if None in drawn.dims else named).plus("data", theirs)
    pairing.check_rows(rows.indices if isinstance(rows, Selection) else np.flatnonzero(rows))
    return dims

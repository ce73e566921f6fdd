"""Accepts ``xarray.DataArray``, and matches labels to data by the names of their dimensions."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_sampling.errors import ArgumentError
from dask_sampling.sources.opening import is_instance


def is_data_array(value: object) -> bool:
    return is_instance(value, "xarray", "DataArray")


def unwrap_data_array(value: Any) -> Any:
    """Return the array inside a ``DataArray``, without loading one that xarray reads lazily."""
    if not is_data_array(value):
        return value
    # xarray has no public test for values that are in memory. In doubt, dask keeps them lazy.
    if value.chunks is not None or getattr(value.variable, "_in_memory", False):
        return value.data
    return value.chunk(value.encoding.get("preferred_chunks") or "auto").data


def axes_by_name(data: Any, labels: Any) -> tuple[int, ...]:
    return tuple(data.dims.index(name) for name in labels.dims)


def in_order_of(data: Any, labels: Any, role: str, axes: tuple[int, ...] | None = None) -> Any:
    """Return labels or a mask with the dimensions in the data's order, or in that of ``axes``.

    Their lengths and coordinates must agree with the data's. ``role`` names them in errors.
    """
    for name in labels.dims:
        if name not in data.dims:
            raise ArgumentError(
                f"Dimension {name!r} of {role} is not in the data, which has {data.dims}. "
                "Rename or squeeze it."
            )
        if labels.sizes[name] != data.sizes[name]:
            raise ArgumentError(
                f"Dimension {name!r} has length {labels.sizes[name]} in {role}, but "
                f"{data.sizes[name]} in the data."
            )
        if name in data.coords and name in labels.coords:
            _require_same_coordinates(name, data[name].values, labels[name].values, role)
    order = [data.dims[axis] for axis in axes or range(data.ndim)]
    return labels.transpose(*(name for name in order if name in labels.dims), ...)


def _require_same_coordinates(name: str, ours: np.ndarray, theirs: np.ndarray, role: str) -> None:
    if _agree(ours, theirs):
        return
    how = "run in opposite directions" if _agree(ours, theirs[::-1]) else "differ"
    raise ArgumentError(
        f"The coordinates of dimension {name!r} {how} in the data and in {role}, so rows would "
        f"be mislabelled. Align them first, as with {role}.reindex_like(data)."
    )


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.dtype.kind == theirs.dtype.kind == "f" and len(ours) > 1:
        # Two writers of one grid may round differently, but never by a hundredth of a cell.
        tolerance = np.abs(np.diff(ours)).min() / 100
        return bool(
            np.allclose(ours, theirs, rtol=0, atol=np.nan_to_num(tolerance), equal_nan=True)
        )
    return bool(np.array_equal(ours, theirs))

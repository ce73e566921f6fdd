"""Tells the kinds of dataset apart, and hands each to the module that knows it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dask_sampling.datasets.mappings import subset_mapping
from dask_sampling.datasets.xarray import subset_xarray
from dask_sampling.errors import ArgumentError
from dask_sampling.formats.opening import is_instance


def subset(
    data: Any,
    rows: Any,
    *,
    axis: int | tuple[int, ...] = 0,
    dim: Any = None,
    columns: Any = None,
    join: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Return the same kind of thing as ``data``, with only ``rows``."""
    if any(is_instance(data, "xarray", kind) for kind in ("DataArray", "Dataset")):
        return subset_xarray(data, rows, axis, dim)
    if isinstance(data, Mapping):
        return subset_mapping(data, rows, axis, storage_options)
    raise ArgumentError(f"data must be an xarray object or a mapping, not {type(data).__name__}.")

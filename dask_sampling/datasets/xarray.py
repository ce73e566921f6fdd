"""Takes rows or pixels of an xarray ``DataArray`` or ``Dataset``, with their coordinates."""

from __future__ import annotations

from typing import Any

from dask_sampling.choose.selection import Selection


def subset_xarray(data: Any, rows: Any, axis: Any, dim: Any) -> Any:
    positions = rows.indices if isinstance(rows, Selection) else rows
    return data.isel({list(data.dims)[axis] if dim is None else dim: positions})

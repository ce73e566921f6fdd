"""Finds the stored arrays behind whatever a caller samples, from what its graph does.

Only this package reads the undocumented insides of dask and xarray. Anything unexpected there means
the general path, which needs none of them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array

from dask_sampling.errors import ArgumentError
from dask_sampling.graph.dask_compat import Deferred, is_dask_array
from dask_sampling.graph.recognise.expressions import source_of_expression
from dask_sampling.graph.recognise.traced import source_of_graph
from dask_sampling.graph.recognise.xarray import lazy_source_of
from dask_sampling.libraries import is_data_array
from dask_sampling.opening.arrays import open_source
from dask_sampling.sources.source import ArraySource


def source_of(darr: Any, storage_options: Mapping[str, Any] | None = None) -> ArraySource:
    """Return a source with the array's values: stored ones where that is sure, else its blocks."""
    encoding: Mapping[str, Any] = {}
    if is_data_array(darr):
        if (lazy := lazy_source_of(darr)) is not None:
            return lazy
        darr, encoding = darr.data, darr.encoding
    if isinstance(darr, Deferred) and (untouched := darr.untouched()) is not None:
        return untouched
    if isinstance(darr, np.ma.MaskedArray):
        darr = da.from_array(darr, chunks=-1, asarray=False)
    if not is_dask_array(darr):
        return open_source(darr, None, storage_options)
    if any(math.isnan(length) for length in darr.shape):
        raise ArgumentError(
            "The dask array has chunks of unknown size. Call its compute_chunk_sizes() first."
        )
    return (source_of_graph if isinstance(darr, Array) else source_of_expression)(darr, encoding)

"""Tells other libraries' objects apart, without importing those libraries."""

from __future__ import annotations

import sys

# A Lance dataset is one of pyarrow's.
_FRAMES = {
    "pandas": ["DataFrame"],
    "polars": ["DataFrame", "LazyFrame"],
    "pyarrow": ["Table", "RecordBatch"],
    "pyarrow.dataset": ["Dataset"],
    "dask.dataframe": ["DataFrame"],
    "datasets": ["Dataset"],
}


def is_instance(value: object, module: str, *names: str) -> bool:
    """Test for any of a library's classes. An object cannot be of one that was never imported."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def is_data_array(value: object) -> bool:
    return is_instance(value, "xarray", "DataArray")


def is_pandas(value: object) -> bool:
    """Tell a pandas ``DataFrame`` or ``Series``."""
    return is_instance(value, "pandas", "DataFrame", "Series")


def is_anndata(value: object) -> bool:
    return is_instance(value, "anndata", "AnnData")


def is_frame(value: object) -> bool:
    """Tell a table of any library that `subset` knows."""
    return any(is_instance(value, module, *names) for module, names in _FRAMES.items())

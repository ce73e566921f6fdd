"""Tells the kinds of dataset apart, and hands each to the module that knows it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError, ArgumentTypeError
from dask_sampling.interop.anndata import NotAnnData, is_anndata_group, subset_anndata
from dask_sampling.interop.cells import require_first_axis
from dask_sampling.interop.mappings import subset_mapping
from dask_sampling.interop.tables import open_table
from dask_sampling.interop.xarray import subset_xarray
from dask_sampling.libraries import is_anndata, is_instance

_OTHERWISE = "For one array, use take; for several, a dict of them."


def subset(
    data: Any,
    rows: Any,
    *,
    axis: int | tuple[int, ...] = 0,
    dim: Any = None,
    columns: Any = None,
    join: str | None = None,
    skip_unsupported: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Return the same kind of thing as ``data``, with only ``rows``.

    Parameters
    ----------
    data : table, AnnData, xarray.DataArray, xarray.Dataset or mapping
        A table is a path, URL, list, glob or folder of Parquet or Arrow files; a pandas, polars,
        Arrow or dask frame; or a Hugging Face or Lance dataset. An AnnData may be in memory or
        backed; a path, URL, list or glob of ``.h5ad`` or Zarr; or an open group, such as a
        modality of a MuData. A mapping holds tables, and whatever `take` accepts.
    rows : Selection, 1-D integers or boolean mask
        As for `take`. A `Selection` must have been drawn from labels that fit ``data``.
    axis : int or tuple of int
        For xarray and mappings, the axis for each dimension of the labels.
    dim : name or sequence of names, optional
        For xarray, the dimensions to sample. By default those of the labels that were drawn from.
    columns : names, integers, slice or boolean mask, optional
        The columns of a table to keep, or the genes of an AnnData. ``raw`` keeps all of its own.
    join : {"inner", "outer"}, optional
        For several files whose columns, genes or parts differ: keep what all have, or fill in
        what some lack. The same ones in another order need none.
    skip_unsupported : bool
        Leave out, with a warning, the parts of an AnnData that cannot be read. They are
        otherwise an error.
    storage_options : dict, optional
        Credentials and settings for URLs, as fsspec takes them.

    Returns
    -------
    table, anndata.AnnData, xarray.DataArray, xarray.Dataset or dict
        A table is of the kind that was given, and files and Lance give a ``pyarrow.Table``.
        An AnnData is in memory, equals ``adata[rows, columns].copy()``, and records a `Selection`
        in ``uns["dask_sampling"]``. An xarray object is lazy, and equals ``isel({dim: rows})``;
        pixels lie along a new dimension, ``"sample"``. A dict holds lazy arrays, and tables.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from dask_sampling import balanced_indices, subset
    >>> table = pd.DataFrame({"kind": ["common"] * 5 + ["rare"]})
    >>> rows = balanced_indices(table["kind"], clusters=["rare"])
    >>> small = subset({"x": np.arange(12).reshape(6, 2), "table": table}, rows)
    >>> small["x"].compute(), small["table"]["kind"].tolist()
    (array([[10, 11]]), ['rare'])
    """
    if any(is_instance(data, "xarray", kind) for kind in ("DataArray", "Dataset")):
        _refuse("xarray", columns=columns, join=join, storage_options=storage_options)
        return subset_xarray(data, rows, axis, dim)
    if (table := open_table(data, storage_options)) is not None:
        _refuse("a table", dim=dim, axis=None if np.array_equal(np.ravel(axis), [0]) else axis)
        selection = rows if isinstance(rows, Selection) else None
        return table.chosen(columns, join).take(table.checked_rows(rows), selection)
    is_named = isinstance(data, str | os.PathLike | list | tuple)
    if is_named or is_anndata(data) or is_anndata_group(data):
        _refuse("AnnData", dim=dim)
        require_first_axis(axis)
        try:
            return subset_anndata(
                data, rows, columns, join, storage_options, skip_unsupported=skip_unsupported
            )
        except NotAnnData as error:
            raise ArgumentError(f"{error} {_OTHERWISE}") from None
    if isinstance(data, Mapping):
        _refuse("a mapping", dim=dim, columns=columns, join=join)
        return subset_mapping(data, rows, axis, storage_options)
    raise ArgumentTypeError(
        "data must be a table, an AnnData, an xarray object or a mapping, not "
        f"{type(data).__name__}. {_OTHERWISE}"
    )


def _refuse(kind: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ArgumentError(f"{name} does not apply to {kind}. Leave it out.")

"""The public entry to saving a sample. It loads the writers only when it is called."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentTypeError


def save_sample(
    target: str | os.PathLike[str],
    data: Any,
    rows: Selection,
    *,
    axis: int | tuple[int, ...] = 0,
    columns: Any = None,
    join: str | None = None,
    skip_unsupported: bool = False,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Stream a sample to a file, with a record of its draw, as ``dask-sampling sample`` does.

    The rows are saved in ascending order, whatever the order of the selection.

    Parameters
    ----------
    target : path
        A local ``.npz``, ``.h5`` or ``.zarr``, which holds one array. A ``.h5ad`` holds all of an
        AnnData with all its categories, and needs the ``anndata`` extra. A ``.parquet`` holds a
        table, with the added columns ``_row`` and ``_weight``, and needs the ``arrow`` extra.
    data : whatever `take` accepts, or the AnnData or table that `subset` accepts
        Of an AnnData, the formats of one array hold ``X``.
    rows : Selection
        Drawn from one label for each row of ``data``.
    axis : int or tuple of int
        The axis of an array for each dimension of the labels. In the file, the sample comes first.
    columns, join
        For AnnData and tables, as for `subset`.
    skip_unsupported : bool
        Leave out, with a warning, the parts of an AnnData that cannot be saved. They are
        otherwise an error.
    overwrite : bool
        Whether to replace an existing output. An input is never replaced. Where the inputs cannot
        be told, as for a computed dask array, only an earlier saved sample is.
    storage_options : dict, optional
        Credentials and settings for a URL of ``data``, as fsspec takes them.

    Examples
    --------
    >>> import numpy as np, os, tempfile
    >>> from dask_sampling import balanced_indices, save_sample
    >>> path = os.path.join(tempfile.mkdtemp(), "sample.npz")
    >>> save_sample(path, np.array([10, 11, 12]), balanced_indices(list("abc"), 2, exclude="b"))
    >>> with np.load(path) as saved:
    ...     print(saved["rows"], saved["labels"])
    [10 12] ['a' 'c']
    """
    from dask_sampling.write.sample import SampleWriter, open_sampled

    if not isinstance(rows, Selection):
        raise ArgumentTypeError(
            f"rows must be a Selection, whose draw is saved too, not a {type(rows).__name__}. "
            "Draw one with balanced_indices, or write what take or subset returns."
        )
    writer = SampleWriter.of(target, overwrite=overwrite, skip_unsupported=skip_unsupported)
    sampled = open_sampled(
        data, target, axis=axis, columns=columns, join=join, storage_options=storage_options
    )
    writer.save(sampled, rows, {} if np.array_equal(axis, 0) else {"axis": np.ravel(axis).tolist()})

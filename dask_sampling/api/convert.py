"""The public entry to conversion. It loads h5py and zarr only when it is called."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from dask_sampling.convert.report import ConversionReport

_Size = int | Sequence[int]


def to_zarr(
    source: Any,
    target: str | os.PathLike[str],
    *,
    dataset: str | None = None,
    layout: Literal["sampling", "keep"] = "sampling",
    chunks: _Size | Mapping[str, _Size] | None = None,
    shards: _Size | Mapping[str, _Size] | None = None,
    compressors: Any = "auto",
    zarr_format: int = 3,
    overwrite: bool = False,
    verify: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    skip_unsupported: bool = False,
) -> ConversionReport:
    """Copy an HDF5 file, a Zarr store or any array to a Zarr store that samples fast.

    The copy runs on dask's current scheduler, in bounded memory. Nothing in the target opens until
    all of it is whole, and after an interruption the same call resumes. A source that has no
    version, such as a computed dask array, starts again.

    Parameters
    ----------
    source : path, URL, list, glob, or array
        An HDF5 file or a Zarr store, or an open group of either, keeps its groups and attributes.
        A dask array, or anything else that `open_array` accepts, becomes one array. The source is
        never written.
    target : path or URL
        The store to make.
    dataset : str, optional
        A group or an array to copy in place of the whole file. It becomes the root of the store.
    layout : {"sampling", "keep"}
        Small chunks in large shards, or the source's own chunks.
    chunks, shards : int, tuple or mapping, optional
        Override the layout: a number of whole rows; a shape, for the arrays with that many axes,
        in which -1 is a whole axis; or a mapping from an array's path in the store to either.
    compressors : str, codec, list of codecs or None
        ``"auto"`` is Blosc with zstd and a shuffle. Also ``"lz4"``, ``"zstd"``, ``"gzip"``,
        ``"none"``, and the lossless codecs of zarr and numcodecs.
    zarr_format : {3, 2}
        Format 2 has no shards, so it gets moderate chunks.
    overwrite : bool
        Replace a Zarr store at ``target``, once the new one is whole.
    verify : bool
        Read every value back, and compare it with the source's.
    storage_options : mapping, optional
        For fsspec, at whichever ends are URLs; between two protocols, at the target alone. To give
        each end its own, pass ``{"source": {...}, "target": {...}}``.
    skip_unsupported : bool
        Leave out what Zarr cannot hold, such as ragged datasets and references, and report it.
        By default such an object is an error, before anything is written.

    Returns
    -------
    ConversionReport
        What was copied, changed and skipped, with sizes and the time.

    Examples
    --------
    >>> import tempfile
    >>> import h5py
    >>> import numpy as np
    >>> from dask_sampling import open_array, take
    >>> folder = tempfile.TemporaryDirectory()
    >>> with h5py.File(f"{folder.name}/a.h5", "w") as file:
    ...     file["x"] = np.arange(200_000).reshape(-1, 2)
    >>> report = to_zarr(f"{folder.name}/a.h5", f"{folder.name}/a.zarr")
    >>> report.arrays[0].chunks
    (1024, 2)
    >>> take(open_array(f"{folder.name}/a.zarr", "x"), [7]).compute()
    array([[14, 15]])
    >>> folder.cleanup()
    """
    from dask_sampling.convert.conversion import convert
    from dask_sampling.convert.design import ConversionOptions, share_out
    from dask_sampling.convert.origin import Origin
    from dask_sampling.write.destination import Destination

    options = ConversionOptions.parse(layout, chunks, shards, compressors, zarr_format)
    origin = source if isinstance(source, Origin) else Origin.of(source, dataset)
    store = Destination.of(target, overwrite=overwrite, is_zarr=True, resumable=True)
    read, written = share_out(storage_options, origin.location, store.location)
    origin, store = replace(origin, location=read), replace(store, location=written)
    store.check([origin.location] if origin.location else [])
    return convert(
        origin, store, options, verify=bool(verify), skip_unsupported=bool(skip_unsupported)
    )


def hdf5_to_zarr(
    source: Any,
    target: str | os.PathLike[str],
    *,
    dataset: str | None = None,
    layout: Literal["sampling", "keep"] = "sampling",
    chunks: _Size | Mapping[str, _Size] | None = None,
    shards: _Size | Mapping[str, _Size] | None = None,
    compressors: Any = "auto",
    zarr_format: int = 3,
    overwrite: bool = False,
    verify: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    skip_unsupported: bool = False,
) -> ConversionReport:
    """Do what `to_zarr` does, for a path, a URL or an h5py object that must be HDF5.

    Examples
    --------
    >>> import tempfile
    >>> import h5py
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with h5py.File(f"{folder}/a.h5", "w") as file:
    ...         file["x"] = [1, 2, 3]
    ...     hdf5_to_zarr(f"{folder}/a.h5", f"{folder}/a.zarr").verified
    True
    """
    from dask_sampling.convert.origin import Origin

    return to_zarr(
        Origin.of_hdf5(source, dataset),
        target,
        layout=layout,
        chunks=chunks,
        shards=shards,
        compressors=compressors,
        zarr_format=zarr_format,
        overwrite=overwrite,
        verify=verify,
        storage_options=storage_options,
        skip_unsupported=skip_unsupported,
    )

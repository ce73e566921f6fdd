"""Reads written objects back, by code that shares nothing with their writer, and compares."""

from __future__ import annotations

import math

import numpy as np

from dask_sampling.convert import elements
from dask_sampling.convert.metadata import ArrayFormat
from dask_sampling.convert.workspace import MARKER
from dask_sampling.errors import StorageError
from dask_sampling.formats.source import item_bytes
from dask_sampling.formats.zarr.array import ZarrSource
from dask_sampling.plan.request import Box, grid_shape
from dask_sampling.storage.boxes import bounded_reads, part_of, within
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location

_READ_BYTES = 8 << 20
_CHUNKS_FOR_ZARR = 4


def verify_box(store: Location, path: str, form: ArrayFormat, box: Box, values: np.ndarray) -> None:
    """Raise ``StorageError`` unless the store gives these values for a box of an array."""
    with connect(store) as reader:
        # The array has no metadata in the store yet, so the marker stands in for it.
        stored = ZarrSource.of(reader, path, MARKER, form.document())

        def compare(part: Box, found: np.ndarray) -> None:
            if form.dtype.kind in "TO" or not found.ndim:
                # zarr gives a scalar's text in the shortest type that holds it.
                found = found.astype(values.dtype)
            if not elements.identical(found, part_of(values, within(part, box))):
                where = ", ".join(f"{span.start}:{span.stop}" for span in part)
                raise StorageError(
                    f"{store.name(path)} does not read back as it was written, in [{where}]. "
                    "Check the storage, then run the same call again."
                )

        chunks, by_zarr = form.grid.chunks, box
        count = math.prod(grid_shape(values.shape, chunks))
        # zarr is too slow for many small chunks. It still reads one, to show that it accepts them.
        if count > _CHUNKS_FOR_ZARR or values.nbytes > _READ_BYTES:
            by_zarr = tuple(slice(span.stop - 1, span.stop) for span in box)
            for part in bounded_reads(box, chunks, _READ_BYTES // item_bytes(values.dtype)):
                compare(part, stored.read_box(part))
        with stored.library(reader) as zarr_itself:
            compare(by_zarr, zarr_itself.box(by_zarr))

"""Streams the sampled rows of one array into a sink, a block at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.array.core import Array

from dask_sampling.display import Advance, no_progress
from dask_sampling.errors import ArgumentError
from dask_sampling.formats import anndata
from dask_sampling.graph.dask_compat import block_bytes, default_parallelism
from dask_sampling.graph.progress import computed_with_progress
from dask_sampling.graph.take import sample_at
from dask_sampling.plan.answers import Block
from dask_sampling.plan.request import Ints, Shape
from dask_sampling.sources.source import ArraySource, Pins
from dask_sampling.tables.meaning import fill_values, is_packed
from dask_sampling.write.sinks import NpzSink, Sink, as_stored, stored_dtype, write_array

# Enough tasks for a progress bar to move.
_FEWEST_TASKS = 16


@dataclass(frozen=True)
class SampledRows:
    """Rows of a source, at positions that count in C order over ``axes``."""

    source: ArraySource
    indices: Ints
    axes: tuple[int, ...] = (0,)
    pins: Pins | None = None

    @property
    def shape(self) -> Shape:
        others = (n for axis, n in enumerate(self.source.shape) if axis not in self.axes)
        return (len(self.indices), *others)

    def lazy(self, part: slice = slice(None)) -> Array:
        tasks = max(_FEWEST_TASKS, default_parallelism())
        return sample_at(
            self.source, self.axes, self.indices[part], tasks, first=True, pins=self.pins
        )

    def blocks(self, advance: Advance = no_progress) -> Iterator[Block]:
        """Yield the rows in order, about ``array.chunk-size`` at a time."""
        count = len(self.indices)
        step = max(1, block_bytes() // max(1, self.source.nbytes(self.shape[1:])))
        for start in range(0, count, step):
            share = min(step, count - start) / count
            yield computed_with_progress(self.lazy(slice(start, start + step)), share, advance)


def write_rows(
    sink: Sink,
    name: str,
    rows: SampledRows,
    advance: Advance,
    meaning: Mapping[str, Any] | None = None,
) -> None:
    """Store dense rows as an array, and sparse ones as a CSR group.

    ``meaning`` has the attributes, such as a scale or a fill value, that say what the values mean.
    """
    meaning, has_attributes = meaning or {}, not isinstance(sink, NpzSink)
    if not has_attributes and is_packed(meaning):
        raise _needs_attributes(f"The values are packed ({', '.join(sorted(meaning))})")
    if rows.source.sparse and len(rows.axes) == 1:
        _write_sparse(sink, name, rows, advance)
    else:
        _write_dense(sink, name, rows, advance, () if has_attributes else fill_values(meaning))
    if meaning:
        sink.describe(name, meaning)


def _write_dense(
    sink: Sink, name: str, rows: SampledRows, advance: Advance, unmarked_fills: tuple[Any, ...]
) -> None:
    dtype = stored_dtype(sink, rows.source.dtype, rows.blocks)
    append = sink.create(name, rows.shape, dtype)
    for block in rows.blocks(advance):
        for fill in () if dtype.names else unmarked_fills:
            if np.any(block == fill):
                raise _needs_attributes(
                    f"The sample has missing values, which are stored as {fill!r}"
                )
        if block.size:
            append(as_stored(without_mask(block), dtype))


def _needs_attributes(cause: str) -> ArgumentError:
    return ArgumentError(
        f"{cause}, and a .npz file cannot say so. Save it as .h5 or .zarr, or sample the values "
        "as xarray decodes them."
    )


def without_mask(block: Any) -> Any:
    """Return masked floats as NaN, and masked times as NaT. No other type can show a gap."""
    if not np.ma.isMaskedArray(block):
        return block
    if block.dtype.kind in "fcMm":
        gap = np.array("NaT" if block.dtype.kind in "Mm" else "nan").astype(block.dtype)
        return np.where(np.ma.getmaskarray(block), gap, block.data)
    if np.ascontiguousarray(np.ma.getmaskarray(block)).reshape(-1).view(bool).any():
        raise ArgumentError(
            f"There are masked values, which a stored array of {block.dtype} cannot mark. Cast "
            "the array to floats, whose masked values are saved as NaN, or fill them."
        )
    return block.data


def _write_sparse(sink: Sink, name: str, rows: SampledRows, advance: Advance) -> None:
    sink.describe(name, anndata.sparse_attributes("csr", rows.shape))
    data, indices, indptr = (f"{name}/{member}" for member in anndata.SPARSE_MEMBERS)
    add_data = sink.appender(data, rows.source.dtype)
    add_indices = sink.appender(indices, _index_dtype(rows.shape[1]))
    lengths = [np.zeros(1, np.int64)]
    for block in rows.blocks(advance):
        matrix = block.tocsr()
        add_data(matrix.data)
        add_indices(matrix.indices)
        lengths.append(np.diff(matrix.indptr))
    bounds = np.concatenate(lengths).cumsum()
    write_array(sink, indptr, bounds.astype(_index_dtype(bounds[-1])))


def _index_dtype(largest: int) -> np.dtype:
    return np.dtype(np.int32 if largest < 2**31 else np.int64)

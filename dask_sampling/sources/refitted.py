"""The rows of several matrices as those of one, though their columns and types differ."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from dask_sampling.plan.answers import Block, is_sparse
from dask_sampling.plan.request import Ints, Request, Shape
from dask_sampling.sources.joined import Joined
from dask_sampling.sources.source import ArraySource, Ask, Split, View, scipy_sparse


def join_matrices(
    sources: Sequence[ArraySource | None],
    lengths: Sequence[int],
    columns: Sequence[Ints],
    kept: Ints | slice = slice(None),
    *,
    sparse: bool = False,
) -> ArraySource:
    """Join these ``columns`` of each source. Of those, ``kept`` are given.

    What a source lacks is 0 if any is sparse, and else NaN.
    """
    present = [source for source in sources if source is not None]
    sparse = sparse or any(source.sparse for source in present)
    dtypes = [source.dtype for source in present]
    dtype = dtypes[0] if len(set(dtypes)) == 1 else np.result_type(*dtypes)
    has_gaps = len(present) < len(sources) or any((own < 0).any() for own in columns)
    if has_gaps and not sparse:
        dtype = np.result_type(dtype, np.nan)
    parts: list[ArraySource] = []
    for source, length, places in zip(sources, lengths, columns, strict=True):
        own = places[kept]
        fits = source and (source.dtype, bool(source.sparse)) == (dtype, sparse)
        if source is not None and fits and np.array_equal(own, np.arange(source.shape[1])):
            parts.append(source)
        else:
            parts.append(Refitted(source, length, own, dtype, sparse))
    return parts[0] if len(parts) == 1 else Joined(parts)


class Refitted(View):
    """Some columns of a matrix, of which -1 is one that it lacks. Only whole rows are asked for."""

    def __init__(
        self, source: ArraySource | None, length: int, columns: Ints, dtype: np.dtype, sparse: bool
    ) -> None:
        self.sources = [source] if source is not None and (columns >= 0).any() else []
        self.columns, self.shape, self.dtype = columns, (length, len(columns)), dtype
        self.chunks = (source.chunks[0] if source else 1, max(len(columns), 1))
        self.sparse = "csr" if sparse else None

    def facts(self) -> object:
        return self.shape, self.columns.tobytes(), self.dtype, self.sparse

    def nbytes(self, shape: Shape) -> int:
        if not self.sparse:
            return super().nbytes(shape)
        return max((each.nbytes((*shape[:-1], each.shape[1])) for each in self.sources), default=1)

    def split(self, request: Request) -> Split:
        assert (request.axes, request.size) == ((0,), (1, self.shape[1]))
        if not self.sources:
            nothing = np.empty((len(request), 1, 0), self.dtype)
            lacking = np.full(self.shape[1], -1)
            return Split(partial(_refit, lacking, self.dtype, bool(self.sparse), nothing), [])
        (source,) = self.sources
        wanted = self.columns[self.columns >= 0]
        # A sparse row costs the same whichever of its columns are wanted.
        low, high = (
            (0, source.shape[1]) if source.sparse == "csr" else (wanted.min(), wanted.max() + 1)
        )
        places = np.where(self.columns < 0, -1, self.columns - low)
        ask = Ask(source, request.along(1, int(low), int(high - low)))
        return Split(partial(_refit, places, self.dtype, bool(self.sparse)), [ask])


def _refit(places: Ints, dtype: np.dtype, sparse: bool, rows: Block) -> Block:
    if not sparse:
        out = np.empty((len(rows), 1, len(places)), dtype)
        out[..., places >= 0] = rows[..., places[places >= 0]]
        if (places < 0).any():
            out[..., places < 0] = np.nan
        return out
    csr = scipy_sparse().csr_matrix
    rows = (rows if is_sparse(rows) else csr(rows[:, 0].astype(dtype.newbyteorder("=")))).tocsr()
    # The position -1 is then a last column of zeros.
    wider = csr((rows.data, rows.indices, rows.indptr), (rows.shape[0], rows.shape[1] + 1))
    return wider[:, places].astype(dtype, copy=False).sorted_indices()

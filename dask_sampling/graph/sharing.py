"""Finds the chunks that the clusters of a draw can share, and what sharing them would save.

They are the unit in which an array is decoded.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.chunks import SharedChunks
from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError
from dask_sampling.graph.recognise import source_of
from dask_sampling.plan.request import Request, Shape
from dask_sampling.sources.source import ArraySource

# A saving is worth a word when it is this many bytes, and this many times fewer chunks.
_HINT_BYTES, _HINT_RATIO = 1 << 20, 2
# Rows that ``where`` leaves out weaken sharing, and a selection does not say why rows are out.
_LEAST_ELIGIBLE = 0.8
# A cluster's rows in one chunk are tabulated up to this mean.
_MOST_MEAN = 256


def unit_along(source: ArraySource, axes: tuple[int, ...]) -> Shape | None:
    """Return the decoded unit's lengths along some axes, or None if it has nothing to share."""
    unit = source.decoded_unit()
    lengths = () if unit is None else tuple(int(unit[axis]) for axis in axes)
    return lengths if math.prod(lengths) > 1 else None


def shared_chunks(share_chunks: Any, shape: Shape) -> SharedChunks | None:
    """Read the option ``share_chunks`` for labels of ``shape``. None is the ordinary draw."""
    if isinstance(share_chunks, bool | np.bool_):
        if share_chunks:
            raise ArgumentError(
                "share_chunks=True needs an array to look at, which only balanced_take has. "
                "Pass the array itself, or its chunk's shape."
            )
        return None
    if getattr(share_chunks, "shape", ()):
        share_chunks = _unit_of_rows(source_of(share_chunks), shape)
    return None if share_chunks is None else SharedChunks.checked(share_chunks, shape)


def reordered(share_chunks: Any, axes: tuple[int, ...]) -> Any:
    """Make a chunk's shape follow labels that were transposed to ``axes``."""
    is_shape = isinstance(share_chunks, tuple | list) and len(share_chunks) == len(axes)
    return tuple(share_chunks[axis] for axis in axes) if is_shape else share_chunks


def _unit_of_rows(source: ArraySource, shape: Shape) -> Shape | None:
    if [n for n in shape if n != 1] != [n for n in source.shape[:1] if n != 1]:
        raise ArgumentError(
            f"share_chunks is an array of shape {source.shape}, and needs one label for each of "
            f"its rows, but the labels have shape {shape}. Give the chunk's shape over the labels "
            "as a tuple, or use balanced_take with share_chunks=True."
        )
    return unit_along(source, (0,))


def saves_much(ordinary: int, shared: int, chunk_bytes: int) -> bool:
    """Tell whether touching ``shared`` chunks and not ``ordinary`` ones is worth a hint."""
    return ordinary >= _HINT_RATIO * shared and (ordinary - shared) * chunk_bytes >= _HINT_BYTES


def sharing_hint(source: ArraySource, request: Request, selection: Selection) -> str | None:
    """Say what sharing would save on the rows of an ordinary draw, if that is a lot."""
    if selection.chunk_shape is not None or not len(selection):
        return None
    unit = unit_along(source, request.axes)
    if unit is None:
        return None
    lengths = tuple(source.shape[axis] for axis in request.axes)
    grid = SharedChunks(lengths, tuple(map(min, unit, lengths)))
    flat = np.ravel_multi_index([request.starts[axis] for axis in request.axes], lengths)
    rows, first = np.unique(flat, return_index=True)
    chunk, cluster = grid.chunk_of(rows), selection._cluster[first]
    if selection.sizes.sum() < _LEAST_ELIGIBLE * math.prod(lengths) or _clumped(chunk, cluster):
        return None
    counts = np.bincount(cluster, minlength=len(selection.sizes))
    ordinary, shared = len(np.unique(chunk)), _expected_chunks(selection.sizes, counts, grid.count)
    if not saves_much(ordinary, shared, grid.size * source.nbytes(request.size)):
        return None
    # The largest savings come with a few rows a cluster, where the estimate runs high.
    times = "over 10" if ordinary > 20 * shared else f"about {ordinary / shared:.0f}"
    return f"If the clusters are evenly mixed, share_chunks would decode {times} times less."


def _clumped(chunk: NDArray[Any], cluster: NDArray[Any]) -> bool:
    """Tell whether a sample's neighbours are of one cluster far more often than by chance."""
    order = np.argsort(chunk, kind="stable")
    alike, together = np.diff(cluster[order]) == 0, np.diff(chunk[order]) == 0
    chance = np.sum((np.bincount(cluster) / len(cluster)) ** 2)
    # Short runs of one label show only within a chunk, where a small sample has few pairs.
    return any(
        len(pairs) and pairs.mean() > chance + (1 - chance) / 3
        for pairs in (alike, alike[together])
    )


def _expected_chunks(sizes: NDArray[Any], counts: NDArray[Any], chunks: int) -> int:
    """Estimate how many chunks a shared draw touches, if the labels are in random order.

    A chunk is spared if its first wait, which is exponential, is longer than every cluster's
    cut-off times that cluster's rows in the chunk, which are Poisson.
    """
    kinds, repeats = np.unique(np.stack([sizes, counts], 1)[counts > 0], axis=0, return_counts=True)
    edges = np.append(0, np.geomspace(1e-10, 30, 400))
    waits, steps = (edges[1:] + edges[:-1]) / 2, np.arange(2 * _MOST_MEAN)
    log_factorials, spared = np.cumsum(np.log(np.maximum(steps, 1))), np.ones(len(waits))
    for (size, count), repeat in zip(kinds.tolist(), repeats.tolist(), strict=True):
        cutoff = -math.log1p(-count / size) if count < size else math.inf
        # A longer cell is scaled down, which overstates its spread and so the chunks.
        mean = min(size / chunks, _MOST_MEAN)
        at_most = np.cumsum(np.exp(steps * math.log(mean) - mean - log_factorials))
        allowed = np.minimum(waits / cutoff * mean * chunks / size, steps[-1])
        spared *= at_most[allowed.astype(np.intp)] ** repeat
    return max(1, round(chunks * float(np.dot(1 - spared, -np.diff(np.exp(-edges))))))

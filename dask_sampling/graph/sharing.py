"""Reads the option ``share_chunks``, and tells when a draw might gain from it.

The chunks that clusters share are the units in which an array is decoded.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.chunks import SharedChunks
from dask_sampling.choose.selection import Selection, cluster_numbers
from dask_sampling.errors import ArgumentError
from dask_sampling.graph.recognise import source_of
from dask_sampling.plan.request import Request, Shape
from dask_sampling.sources.source import ArraySource

# A hint needs a saving of at least this many bytes, and of this many times fewer chunks.
_HINT_BYTES, _HINT_RATIO = 1 << 20, 2
# Sharing saves less where ``where`` leaves rows out, so a hint needs this share to be eligible.
_LEAST_ELIGIBLE = 0.8


def unit_along(source: ArraySource, axes: tuple[int, ...]) -> Shape | None:
    """Return the decoded unit's lengths along some axes, or None if it holds only one row."""
    unit = source.decoded_unit()
    lengths = () if unit is None else tuple(int(unit[axis]) for axis in axes)
    return lengths if math.prod(lengths) > 1 else None


def shared_chunks(share_chunks: Any, shape: Shape) -> SharedChunks | None:
    """Read the option ``share_chunks`` for labels of ``shape``. None is the ordinary draw."""
    if isinstance(share_chunks, bool | np.bool_):
        if share_chunks:
            raise ArgumentError(
                "share_chunks=True needs an array to look at, which only balanced_take or data= "
                "gives. Pass the array itself, or its chunk's shape."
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
    """Suggest ``share_chunks`` if a draw decodes far more chunks than its largest cluster."""
    if selection.chunk_shape is not None or not len(selection):
        return None
    unit = unit_along(source, request.axes)
    if unit is None:
        return None
    lengths = tuple(source.shape[axis] for axis in request.axes)
    grid = SharedChunks(lengths, tuple(map(min, unit, lengths)))
    flat = np.ravel_multi_index([request.starts[axis] for axis in request.axes], lengths)
    rows, first = np.unique(flat, return_index=True)
    chunk, cluster = grid.chunk_of(rows), cluster_numbers(selection)[first]
    if selection.sizes.sum() < _LEAST_ELIGIBLE * math.prod(lengths) or _clumped(chunk, cluster):
        return None
    # With sharing, each cluster's own rows are as spread out as before.
    touched = len(np.unique(chunk))
    needed = len(np.unique(chunk[cluster == np.bincount(cluster).argmax()]))
    if not saves_much(touched, needed, grid.size * source.nbytes(request.size)):
        return None
    return (
        f"The {len(rows):,} rows lie in {touched:,} different chunks. If the clusters are evenly "
        "mixed, a draw with share_chunks may decode fewer."
    )


def _clumped(chunk: NDArray[Any], cluster: NDArray[Any]) -> bool:
    """Tell whether neighbouring sampled rows have one label far more often than by chance."""
    order = np.argsort(chunk, kind="stable")
    alike, together = np.diff(cluster[order]) == 0, np.diff(chunk[order]) == 0
    chance = np.sum((np.bincount(cluster) / len(cluster)) ** 2)
    # Short runs of one label show only in pairs within a chunk, so those are also tested alone.
    return any(
        len(pairs) and pairs.mean() > chance + (1 - chance) / 3
        for pairs in (alike, alike[together])
    )

"""Finds the chunks that the clusters of a draw can share: the unit in which an array is decoded."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from dask_sampling.choose.chunks import SharedChunks
from dask_sampling.errors import ArgumentError
from dask_sampling.formats.source import ArraySource
from dask_sampling.graph.general import DaskBlocks
from dask_sampling.graph.recognise import source_of
from dask_sampling.plan.request import Shape


def decoded_unit(source: ArraySource) -> Shape | None:
    """Return the shape that is decoded as a whole, or None if the array splits at any row."""
    if isinstance(source, DaskBlocks):
        return tuple(next(filter(None, lengths), 1) for lengths in source.darr.chunks)
    leaf = next(source.leaves(), None)
    if leaf is None or len(leaf.shape) != len(source.shape):
        return source.chunks
    if leaf.grid.uncompressed:
        return None
    # A sparse matrix's blocks are single values, whatever is decoded to reach them.
    return leaf.chunks if leaf.sparse else leaf.grid.blocks or leaf.chunks


def unit_along(source: ArraySource, axes: tuple[int, ...]) -> Shape | None:
    """Return the decoded unit's lengths along some axes, or None if it has nothing to share."""
    unit = decoded_unit(source)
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

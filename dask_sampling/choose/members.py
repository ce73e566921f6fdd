"""An index of the rows of every cluster, so that a draw visits only the clusters that it needs."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.blocks import Block, Blocks
from dask_sampling.choose.sieve import Rows, sieve_rows

_Piece = tuple[tuple[slice, ...], NDArray[Any]]


@dataclass(frozen=True)
class Members:
    """Cluster ``i`` has the ``sizes[i]`` ascending rows that begin at ``rows[starts[i]]``."""

    rows: NDArray[Any]
    starts: NDArray[np.int64]
    sizes: NDArray[np.int64]

    @classmethod
    def of(cls, cluster: NDArray[Any], n_clusters: int) -> Members:
        """Index rows by their cluster's position. Those at ``n_clusters`` are left out."""
        sizes = np.bincount(cluster, minlength=n_clusters)[:n_clusters]
        rows = np.argsort(cluster, kind="stable")[: sizes.sum()]
        narrow = np.uint32 if len(cluster) < 2**32 else np.int64
        return cls(rows.astype(narrow), np.cumsum(sizes) - sizes, sizes)

    def sieve(self, key: NDArray[np.uint64], limits: NDArray[np.uint64]) -> Rows:
        """Return the rows whose priority is within their cluster's limit."""
        wanted = np.flatnonzero(limits)
        starts, sizes = self.starts[wanted], self.sizes[wanted]
        spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        rows = np.concatenate([self.rows[start:stop] for start, stop in spans])
        cluster = np.repeat(wanted.astype(np.min_scalar_type(len(limits))), sizes)
        return sieve_rows(rows, cluster, key, limits)


def cluster_of_rows(blocks: Blocks, clusters: NDArray[Any]) -> NDArray[Any]:
    """Return each row's position in ``clusters``, or ``len(clusters)`` where it has none."""
    result = np.empty(blocks.shape, np.min_scalar_type(len(clusters)))
    for region, positions in blocks.fold(partial(_locate, clusters), _chain):
        result[region] = positions.reshape(result[region].shape)
    return result.ravel()


def _locate(clusters: NDArray[Any], block: Block) -> list[_Piece]:
    table = block.cluster_of_code(clusters).astype(np.min_scalar_type(len(clusters)))
    return [(block.region, table.take(block.codes))]


def _chain(parts: list[list[_Piece]]) -> list[_Piece]:
    return list(itertools.chain.from_iterable(parts))

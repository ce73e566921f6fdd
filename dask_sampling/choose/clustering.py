"""Clusters for rows that have no labels, such that rare kinds of row get clusters of their own.

k-means on a uniform sample spends its centres on the common kinds. So it is fitted again on rows
that are drawn equally from its clusters, together with rows that lie far from their centres.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.priority import priorities
from dask_sampling.choose.weighted import Floats, Keyed
from dask_sampling.errors import import_extra

#: The label of a row that has a missing or an infinite value.
NO_LABEL = -1

_ROWS_PER_CLUSTER, _FAR_ROWS_PER_CLUSTER, _FEWEST_FAR_ROWS = 10, 7, 2000
# A row's weight is its squared distance from its centre, to this power.
_POWER = 8
# Rows are pulled in to this many typical distances from the middle, so that no power overflows.
_FARTHEST = 1e6
# A row is a stray if its nearest neighbour is this many times as far off as is usual, and is hardly
# nearer than the middle of the data; or in any case, if that neighbour is very far off.
_FAR_NEIGHBOUR, _VERY_FAR_NEIGHBOUR = 3, 50
_SLAB_VALUES = 1 << 18


def first_sample_size(k: int) -> int:
    return max(5000, (_ROWS_PER_CLUSTER + _FAR_ROWS_PER_CLUSTER) * k)


@dataclass(frozen=True)
class Centres:
    """Centres of rows from which ``middle`` is taken, and which are then divided by ``scale``."""

    middle: Floats
    scale: float
    centres: Floats
    #: Rows beyond this squared distance from their centre share the label after the last centre's.
    reach: float = np.inf

    @classmethod
    def fitted(cls, values: NDArray[Any], k: int, key: NDArray[np.uint64]) -> Centres:
        """Fit at most ``k`` clusters. A repeated row is one point, and strays are left out."""
        values = as_floats(values)
        values, copies = _distinct(values[np.isfinite(values).all(axis=1)])
        middle = np.median(values, axis=0) if len(values) else np.zeros(values.shape[1])
        spreads = abs(values - middle).max(axis=1, initial=0)
        scale = float(np.median(spreads)) if spreads.any() else float(abs(middle).max()) or 1.0
        frame = cls(middle, scale or float(spreads.max()), np.zeros((1, len(middle))))
        points = frame._scaled(values)
        if len(points) < 2 or k == 1:
            return frame
        is_stray = _are_strays(points) & (copies == 1)
        kept, weights = points[~is_stray], copies[~is_stray]
        cluster = import_extra("sklearn.cluster", extra="cluster", purpose="find_clusters")
        count, seed = min(k - is_stray.any(), len(kept)), int(key[0] >> np.uint64(32))
        model = cluster.KMeans(count, n_init=1, max_iter=20, random_state=seed)
        with warnings.catch_warnings(action="ignore"):  # Rows that differ may round to one point.
            model.fit(kept, sample_weight=weights)
        fitted = replace(frame, centres=model.cluster_centers_)
        if not is_stray.any():
            return fitted
        return replace(fitted, reach=4 * max(float(fitted._nearest(kept)[1].max()), 1e-6))

    def _scaled(self, values: Floats) -> Floats:
        with np.errstate(over="ignore"):
            points = (values - self.middle) / self.scale
        if points.size and max(points.max(), -points.min()) > _FARTHEST:
            points = points.clip(-1e300, 1e300)
            points /= (abs(points).max(axis=1, keepdims=True) / _FARTHEST).clip(1)
        return np.asarray(points)

    def _nearest(self, points: Floats) -> tuple[NDArray[np.intp], Floats]:
        closeness = points @ self.centres.T
        closeness -= (self.centres**2).sum(axis=1) / 2
        nearest = closeness.argmax(axis=1)
        apart = points - self.centres[nearest]
        return nearest, np.einsum("ij,ij->i", apart, apart)

    def assign(self, values: NDArray[Any]) -> tuple[NDArray[np.int32], Floats]:
        """Return each row's label, and its squared distance from the nearest centre."""
        labels, distances = np.full(len(values), NO_LABEL, np.int32), np.zeros(len(values))
        step = max(_SLAB_VALUES // max(self.centres.shape), 64)
        for start in range(0, len(values), step):
            slab = as_floats(values[start : start + step])
            at = np.flatnonzero(np.isfinite(slab).all(axis=1))
            labels[start + at], distances[start + at] = self._nearest(self._scaled(slab[at]))
        labels[distances > self.reach] = len(self.centres)
        return labels, distances


def as_floats(values: NDArray[Any]) -> Floats:
    return np.asarray(np.ma.filled(values.astype(np.float64), np.nan))


def _distinct(values: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """Return each row once, in the given order, and how often it came."""
    rows = np.ascontiguousarray(values + 0.0).view(f"V{8 * values.shape[1]}").ravel()
    _, first, copies = np.unique(rows, return_index=True, return_counts=True)
    order = np.argsort(first)
    return values[first[order]], copies[order]


def _are_strays(points: Floats) -> NDArray[np.bool_]:
    neighbors = import_extra("sklearn.neighbors", extra="cluster", purpose="find_clusters")
    gaps = neighbors.NearestNeighbors(n_neighbors=1, algorithm="brute").fit(points).kneighbors()[0]
    gaps, usual = gaps[:, 0], np.median(gaps)
    is_alone = (gaps > _FAR_NEIGHBOUR * usual) & (2 * gaps > np.linalg.norm(points, axis=1))
    # In few dimensions, neighbours are close in a dense part however large the data's spread is.
    return np.asarray((is_alone | (gaps > _VERY_FAR_NEIGHBOUR * usual)) & (gaps > 1))


@dataclass(frozen=True)
class _Kept:
    keyed: Keyed
    values: NDArray[Any]

    def __getitem__(self, which: NDArray[np.intp]) -> _Kept:
        return _Kept(self.keyed[which], self.values[which])

    @classmethod
    def joined(cls, parts: Sequence[_Kept]) -> _Kept:
        values = np.concatenate([part.values for part in parts])
        return cls(Keyed.joined([part.keyed for part in parts]), values)


@dataclass(frozen=True)
class Candidates:
    """The rows for the next fit, as far as some blocks of the data tell."""

    key: NDArray[np.uint64]
    k: int
    equally: _Kept
    far: _Kept

    @classmethod
    def of(
        cls, centres: Centres, k: int, key: NDArray[np.uint64], values: NDArray[Any], first: int
    ) -> Candidates:
        labels, distances = centres.assign(values)
        values, rows = np.asarray(values), np.arange(len(values)) + first
        at = np.flatnonzero(labels != NO_LABEL)
        equally = Keyed.of(key, rows[at], labels[at], np.ones(len(at)))
        weights = (distances[at] ** _POWER).clip(1e-300)
        far = Keyed.of(priorities(key, np.ones(1)), rows[at], np.zeros_like(at), weights)
        one, other = cls._lowest(key, k, equally, far)
        return cls(
            key, k, _Kept(equally[one], values[at[one]]), _Kept(far[other], values[at[other]])
        )

    @staticmethod
    def _lowest(
        key: NDArray[np.uint64], k: int, equally: Keyed, far: Keyed
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        # Copies of one row are equally far off, and must not crowd out the other rows.
        distinct = np.unique(far.p, return_index=True)[1]
        count = np.array([max(_FEWEST_FAR_ROWS, _FAR_ROWS_PER_CLUSTER * k)])
        each = np.full(k + 1, max(_ROWS_PER_CLUSTER, 3000 // k))
        return equally.lowest(key, each), distinct[far[distinct].lowest(key, count)]

    @classmethod
    def merged(cls, parts: Sequence[Candidates]) -> Candidates:
        key, k = parts[0].key, parts[0].k
        equally, far = (
            _Kept.joined([p.equally for p in parts]),
            _Kept.joined([p.far for p in parts]),
        )
        one, other = cls._lowest(key, k, equally.keyed, far.keyed)
        return cls(key, k, equally[one], far[other])

    def values(self) -> NDArray[Any]:
        both = _Kept.joined([self.equally, self.far])
        return both.values[np.unique(both.keyed.rows, return_index=True)[1]]

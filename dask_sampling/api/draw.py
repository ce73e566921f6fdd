"""Balanced draws from labels: once, many times from an index, or split into disjoint parts."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.align.indices import whole_number
from dask_sampling.choose.allocation import Strategy
from dask_sampling.choose.amount import PerCluster
from dask_sampling.choose.design import Design
from dask_sampling.choose.priority import Seed
from dask_sampling.choose.scope import Order
from dask_sampling.choose.selection import Selection, natural_dtype
from dask_sampling.choose.split import check_parts
from dask_sampling.errors import ArgumentError
from dask_sampling.interop.named import Arguments

_MOST_FOLDS = 1000


def balanced_indices(
    labels: Any,
    N: int | None = None,
    *,
    per_cluster: PerCluster | None = None,
    strategy: Strategy = "blend",
    clusters: Any = None,
    exclude: Any = None,
    where: Any = None,
    p: Any = None,
    order: Order = "row",
    rng: Seed = None,
    oversample: bool = False,
    share_chunks: Any = None,
    data: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Selection:
    """Draw rows so that every cluster shows up, uniformly within each and without replacement.

    The labels are read a block at a time, in two passes, so they need not fit in memory. Those
    in a dask array are counted and drawn on its workers.

    Parameters
    ----------
    labels
        One label for each row: a list, a pandas or Arrow column, or a NumPy, dask, xarray, h5py,
        zarr or blosc2 array of any shape. A DataFrame, or a list of Series, makes a cluster of
        each combination of its columns. Rows with a missing label are left out, with a warning.
        None makes one cluster of all the rows of ``p`` or ``data``.
    N
        The total wanted; 1000 unless ``per_cluster`` is given. More than there is gives all rows.
    per_cluster
        Up to this many rows from each cluster, instead of ``N``. A mapping gives each label its
        own count, and the unlisted ones none. ``"min"`` is the size of the smallest cluster. With
        ``"nested"``, the count is for each value of the first label column.
    strategy
        How clusters are weighted: ``"blend"`` (half equal, half proportional), ``"equal"``,
        ``"proportional"``, ``"nested"``, ``"greedy"``, a mapping from label to weight, or a
        function from sizes to weights.
    clusters
        Draw only from these labels. One that does not occur is an error.
    exclude
        Labels to leave out, such as ``-1`` for noise. Or rows to leave out: a `Selection`, a list
        of them, or a boolean mask shaped like ``labels``.
    where
        The eligible rows: a boolean mask shaped like ``labels``, a `Selection`, or a list of
        selections for their union. Indices still refer to the original rows.
    p
        A weight of zero or more for each row, in any container that labels may be in. Within a
        cluster, rows are then drawn as by ``Generator.choice(replace=False, p=...)``. A row of
        weight 0 is not eligible. The clusters' counts do not depend on the weights.
    order
        ``"row"`` for ascending indices, ``"cluster"`` or ``"shuffle"``.
    rng
        A seed in ``[0, 2**64)``, a NumPy ``Generator`` that supplies one, or None for a fresh
        one. A seed gives the same rows for any container, scheduler and release.
    oversample
        Let a count pass its cluster's size. The cluster's rows then repeat, as evenly as they can.
    share_chunks
        Make the clusters pick the same chunks of the data, so that fewer are read. Give the
        chunk's shape over the labels or, for 1-D labels, the array that will be read. Each cluster
        still gives a simple random sample, but a mean over all of them can be less precise. With
        ``data``, True stands for the chunks of its largest column or array.
    data
        Anything that `subset` accepts. ``labels`` and ``p`` may then name a column or a variable,
        and ``labels`` several. ``where`` may be an expression, as in ``DataFrame.query``. Only
        those columns are read. Labels that name their rows are matched to the data by name.
    storage_options
        Credentials and settings for a URL of ``data``, as fsspec takes them.

    Returns
    -------
    Selection

    Examples
    --------
    >>> labels = np.repeat(["common", "rare"], [9990, 10])
    >>> selection = balanced_indices(labels, 100, rng=0)
    >>> selection.clusters.tolist(), selection.counts.tolist()
    (['common', 'rare'], [90, 10])
    >>> balanced_indices(labels, per_cluster=50, oversample=True).counts
    array([50, 50])
    """
    design = Design.of(
        N,
        per_cluster=per_cluster,
        strategy=strategy,
        clusters=clusters,
        exclude=exclude,
        where=where,
        p=p,
        order=order,
        rng=rng,
        oversample=oversample,
        share_chunks=share_chunks,
    )
    given = Arguments.of(unwrapped(labels), design, data, storage_options)
    return given.labelled().draw(given.design)


class Strata:
    """Labels indexed once, for many quick draws.

    The index takes four bytes for each row of its clusters, or twelve with ``p``. It does not
    follow later changes to the labels. A draw costs what the clusters it draws from cost, and gives
    the rows that `balanced_indices` gives.

    Parameters
    ----------
    labels, exclude, where, p, data, storage_options
        As for `balanced_indices`.

    Examples
    --------
    >>> strata = Strata(np.arange(1000) % 10, exclude=[9])
    >>> strata
    Strata of 900 rows in 9 clusters
    >>> strata.draw(per_cluster=2, clusters=[3, 7], order="cluster", rng=0).labels
    array([3, 3, 7, 7])
    """

    def __init__(
        self,
        labels: Any,
        *,
        exclude: Any = None,
        where: Any = None,
        p: Any = None,
        data: Any = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        design = Design.of(exclude=exclude, where=where, p=p)
        given = Arguments.of(unwrapped(labels), design, data, storage_options)
        self._index = given.labelled().indexed()
        #: What ``share_chunks=True`` stands for. Without data, it stays True, which is an error.
        self._own_chunks: Any = True
        with suppress(ArgumentError):
            self._own_chunks = given.data is None or given.data.unit(self._index.census.dimensions)

    @property
    def clusters(self) -> NDArray[Any]:
        """The labels that have eligible rows, sorted."""
        return natural_dtype(self._index.census.clusters).copy()

    @property
    def sizes(self) -> NDArray[np.int64]:
        """The number of eligible rows in each cluster."""
        return self._index.census.sizes.copy()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the labels."""
        return self._index.census.shape

    def draw(
        self,
        N: int | None = None,
        *,
        per_cluster: PerCluster | None = None,
        strategy: Strategy = "blend",
        clusters: Any = None,
        order: Order = "row",
        rng: Seed = None,
        oversample: bool = False,
        share_chunks: Any = None,
    ) -> Selection:
        """Draw a sample. The arguments are those of `balanced_indices`.

        Examples
        --------
        >>> Strata([0] * 95 + [1] * 5).draw(10, strategy="equal", rng=0).counts
        array([5, 5])
        """
        design = Design.of(
            N,
            per_cluster=per_cluster,
            strategy=strategy,
            clusters=clusters,
            order=order,
            rng=rng,
            oversample=oversample,
            share_chunks=share_chunks,
        )
        if design.shares_own_chunks:
            design = replace(design, share_chunks=self._own_chunks)
        return self._index.draw(design)

    def __repr__(self) -> str:
        return f"Strata of {self.sizes.sum():,} rows in {len(self.sizes):,} clusters"


def unwrapped(labels: Any) -> Any:
    """Return the index that a `Strata` holds, and any other labels as they are."""
    return labels._index if isinstance(labels, Strata) else labels


def balanced_split(
    labels: Any,
    parts: Mapping[str, float],
    *,
    groups: Any = None,
    strategy: Strategy = "blend",
    clusters: Any = None,
    exclude: Any = None,
    where: Any = None,
    order: Order = "row",
    rng: Seed = None,
    data: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Selection]:
    """Draw several samples that share no row, and with ``groups`` no group.

    A warning names any part that falls short of its count or lacks a cluster. A part that would
    be empty is an error.

    Parameters
    ----------
    labels
        One label for each row, as for `balanced_indices`.
    parts
        Each part's name, and its count of rows (an int) or its fraction of each cluster (a float
        below 1.0). ``1.0`` takes all the rows that the other parts leave.
    groups
        One id for each row, such as a patient's. Each group goes whole to one part before any
        row is drawn, so fractions are met only as nearly as the groups allow. Unlike the labels
        alone, groups need memory for every row.
    strategy
        How a part with a count shares it out among the clusters.
    clusters, exclude, where, order, rng, data, storage_options
        As for `balanced_indices`. With ``data``, ``groups`` may be a name too.

    Returns
    -------
    dict of str to Selection
        Each part's ``sizes`` and ``weights`` refer to all eligible rows.

    Notes
    -----
    A fraction gives that share of all eligible rows, rounded, with each cluster within one row of
    its own share. Before all else, each part gets a row of every cluster that has enough. A
    cluster that is too small for all the parts is shared in proportion to what they ask of it.

    Groups are dealt at random, and then moved to get every cluster into every part, every count
    met, and each part's ideal share, in that order. Up to 20 groups in two parts, or 12 in three,
    are searched in full; beyond that a tight assignment can be missed. Rows with no id are left
    out.

    Examples
    --------
    >>> labels = np.repeat(["common", "rare"], [900, 100])
    >>> split = balanced_split(labels, {"train": 0.8, "test": 0.2}, rng=0)
    >>> split["train"].counts, split["test"].counts
    (array([720,  80]), array([180,  20]))
    """
    design = Design.of(
        strategy=strategy, clusters=clusters, exclude=exclude, where=where, order=order, rng=rng
    )
    checked = check_parts(parts)
    if design.strategy not in ("blend", "proportional") and not any(p.count for p in checked):
        raise ArgumentError(
            "Every part is a fraction of each cluster, so strategy would have no effect. "
            "Leave it out, or give the parts as counts of rows."
        )
    given = Arguments.of(labels, design, data, storage_options, groups)
    return given.labelled().split(given.design, checked, given.groups)


def balanced_folds(
    labels: Any,
    k: int = 5,
    *,
    groups: Any = None,
    clusters: Any = None,
    exclude: Any = None,
    where: Any = None,
    data: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    rng: Seed = None,
) -> list[tuple[Selection, Selection]]:
    """Cut the rows into folds for cross-validation, each with its share of every cluster.

    Parameters
    ----------
    labels
        One label for each row, as for `balanced_indices`.
    k
        The number of folds, from 2 to 1000.
    groups, clusters, exclude, where, data, storage_options, rng
        As for `balanced_split`.

    Returns
    -------
    list of (Selection, Selection)
        The rows to train on and to test on, for each fold. Every eligible row is in exactly one
        test. The list works as the ``cv`` of scikit-learn.

    Examples
    --------
    >>> labels = np.repeat(["common", "rare"], [90, 10])
    >>> train, test = balanced_folds(labels, 5, rng=0)[0]
    >>> train.counts, test.counts
    (array([72,  8]), array([18,  2]))
    """
    if (k := whole_number(k, "k", least=2)) > _MOST_FOLDS:
        raise ArgumentError(f"k must be at most {_MOST_FOLDS}, not {k:,}.")
    design = Design.of(clusters=clusters, exclude=exclude, where=where, rng=rng)
    given = Arguments.of(labels, design, data, storage_options, groups)
    return given.labelled().folds(given.design, k, given.groups)

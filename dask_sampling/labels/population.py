"""Balanced draws from labels: once, many times from an index, or split into disjoint parts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.align.dimensions import Dimensions, is_labelled
from dask_sampling.align.rule import Clash, check_agreement
from dask_sampling.choose.allocation import Strategy
from dask_sampling.choose.amount import Amount, PerCluster
from dask_sampling.choose.census import Census, LabelBlocks, count_labels, take_census
from dask_sampling.choose.chunks import SharedChunks
from dask_sampling.choose.draw import (
    LABELS_CHANGED,
    NOTHING_ELIGIBLE,
    DrawOptions,
    Order,
    Scope,
    Sieve,
    cluster_of_rows,
    index_clusters,
    natural_dtype,
    sieve_blocks,
)
from dask_sampling.choose.priority import Seed
from dask_sampling.choose.selection import Selection, drawn_from, transposed
from dask_sampling.choose.sharing import sieve_shared_blocks, sieve_shared_index
from dask_sampling.choose.split import SplitPart, check_parts, split_groups, split_rows
from dask_sampling.errors import ArgumentError, ArgumentTypeError, warn
from dask_sampling.graph.sharing import shared_chunks
from dask_sampling.labels.blocks import AnyBlocks, blocks_of, open_blocks
from dask_sampling.labels.containers import aligned, as_meant, shape_of
from dask_sampling.labels.filters import Filters
from dask_sampling.libraries import is_data_array


def balanced_indices(
    labels: Any,
    N: int | None = None,
    *,
    per_cluster: PerCluster | None = None,
    strategy: Strategy = "blend",
    clusters: Any = None,
    exclude: Any = None,
    where: Any = None,
    order: Order = "row",
    rng: Seed = None,
    oversample: bool = False,
    share_chunks: Any = None,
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
        still gives a simple random sample, but a mean over all of them can be less precise.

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
    options = DrawOptions.checked(strategy, clusters, order, rng)
    amount = Amount.checked(N, per_cluster, oversample, options.strategy)
    labels = as_meant(labels)
    return select(labels, filters_for(labels, where, exclude), options, amount, share_chunks)


def select(
    labels: Any, filters: Filters, options: DrawOptions, amount: Amount, share_chunks: Any
) -> Selection:
    """Draw from labels or a ``Strata``, with options that are checked."""
    if isinstance(labels, Strata):
        return as_strata(labels, filters)._select(options, amount, share_chunks)
    blocks = _opened(labels, filters)
    if shared := shared_chunks(share_chunks, blocks.shape):
        blocks = blocks.keeping_whole(shared.chunk)
    census = _census(blocks, labels, filters)
    if shared:
        sieve = sieve_shared_blocks(blocks, census.clusters, shared)
    else:
        sieve = sieve_blocks(blocks, census.clusters)
    return _select(options.scope(census), amount, sieve, shared)


def _select(scope: Scope, amount: Amount, sieve: Sieve, shared: SharedChunks | None) -> Selection:
    drawn = scope.draw(sieve, amount.counts(scope))
    return scope.selection(drawn, shared.chunk if shared else None)


class Strata:
    """Labels indexed once, for many quick draws.

    The index takes four bytes for each row of its clusters, and does not follow later changes to
    the labels. A draw costs what the clusters it draws from cost, and gives the rows that
    `balanced_indices` gives.

    Parameters
    ----------
    labels, exclude, where
        As for `balanced_indices`.

    Examples
    --------
    >>> strata = Strata(np.arange(1000) % 10, exclude=[9])
    >>> strata
    Strata of 900 rows in 9 clusters
    >>> strata.draw(per_cluster=2, clusters=[3, 7], order="cluster", rng=0).labels
    array([3, 3, 7, 7])
    """

    def __init__(self, labels: Any, *, exclude: Any = None, where: Any = None) -> None:
        labels = as_meant(labels)
        self._index(labels, filters_for(labels, where, exclude))

    def _index(self, labels: Any, filters: Filters) -> None:
        blocks = _opened(labels, filters)
        self._census = _census(blocks, labels, filters)
        self._members, self._left_out = index_clusters(blocks, self._census.clusters)
        if not np.array_equal(self._members.sizes, self._census.sizes):
            raise ArgumentError(LABELS_CHANGED)

    @property
    def clusters(self) -> NDArray[Any]:
        """The labels that have eligible rows, sorted."""
        return natural_dtype(self._census.clusters).copy()

    @property
    def sizes(self) -> NDArray[np.int64]:
        """The number of eligible rows in each cluster."""
        return self._census.sizes.copy()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the labels."""
        return self._census.shape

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
        options = DrawOptions.checked(strategy, clusters, order, rng)
        amount = Amount.checked(N, per_cluster, oversample, options.strategy)
        return self._select(options, amount, share_chunks)

    def _select(self, options: DrawOptions, amount: Amount, share_chunks: Any) -> Selection:
        sieve: Sieve = self._members.sieve
        if shared := shared_chunks(share_chunks, self.shape):
            sieve = sieve_shared_index(self._members, self._left_out, shared)
        return _select(options.scope(self._census), amount, sieve, shared)

    def __repr__(self) -> str:
        sizes = self._census.sizes
        return f"Strata of {sizes.sum():,} rows in {len(sizes):,} clusters"


def as_strata(labels: Any, filters: Filters) -> Strata:
    """Index the labels, unless they are an index already."""
    if not isinstance(labels, Strata):
        strata = Strata.__new__(Strata)
        strata._index(labels, filters)
        return strata
    if filters.are_given:
        raise ArgumentError(
            "A Strata has its eligible rows fixed. Give exclude and where to Strata(...) instead."
        )
    return labels


def not_drawn(labels: Any) -> Any:
    """Refuse a ``Selection``, whose indices would otherwise be taken for labels."""
    if isinstance(labels, Selection):
        raise ArgumentTypeError(
            "labels is a Selection, which is already drawn. Pass the labels it was drawn from."
        )
    return labels


def labels_dimensions(labels: Any) -> Dimensions:
    """Return what labels, a ``Strata`` or a ``Selection`` say of their axes, without reading."""
    if isinstance(labels, Selection):
        return drawn_from(labels)
    if isinstance(labels, Strata):
        return labels._census.dimensions or Dimensions.of(None, labels.shape)
    return Dimensions.of(
        labels, labels.shape if is_labelled(labels) else shape_of(labels, "labels")
    )


def filters_for(labels: Any, where: Any, exclude: Any) -> Filters:
    return Filters.checked(where, exclude, lambda: labels_dimensions(labels).shape)


def _opened(labels: Any, filters: Filters) -> AnyBlocks:
    return open_blocks(not_drawn(labels), filters.map(partial(_beside, labels=labels)))


def _census(blocks: LabelBlocks, labels: Any, filters: Filters) -> Census:
    dimensions = Dimensions.of(labels, blocks.shape)
    return take_census(
        blocks, filters.exclude, dimensions, filters.seeds, is_raster=filters.is_raster
    )


def _beside(other: Any, role: str, labels: Any) -> Any:
    """Line ``where`` or ``groups`` up with the labels. Two DataArrays are, as they are opened."""
    if is_labelled(labels) and not (is_data_array(labels) and is_data_array(other)):
        return lined_up(other, role, labels_dimensions(labels), "labels")
    return other


def lined_up(other: Any, role: str, reference: Dimensions, reference_role: str) -> Any:
    """Check what has an entry for each label, and turn a ``Selection`` to the reference's order."""
    if not (isinstance(other, Selection) or is_labelled(other)):
        return other
    ours, theirs = labels_dimensions(other), reference.squeezed()
    if isinstance(other, Selection) and None not in theirs.dims and {*theirs.dims} <= {*ours.dims}:
        moves = [*map(ours.dims.index, theirs.dims)]
        if moves != sorted(moves):
            other = transposed(other, (*moves, *({*range(len(ours.dims))} - {*moves})))
            ours = drawn_from(other)
    if ours.squeezed().shape == theirs.shape:
        check_agreement(ours.squeezed(), role, theirs, reference_role, Clash.COORDINATES)
    return other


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
    clusters, exclude, where, order, rng
        As for `balanced_indices`.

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
    options, checked = DrawOptions.checked(strategy, clusters, order, rng), check_parts(parts)
    if options.strategy not in ("blend", "proportional") and not any(p.count for p in checked):
        raise ArgumentError(
            "Every part is a fraction of each cluster, so strategy would have no effect. "
            "Leave it out, or give the parts as counts of rows."
        )
    labels, groups = as_meant(labels), as_meant(groups, "groups")
    filters = filters_for(labels, where, exclude)
    if is_labelled(groups) and not is_labelled(labels):
        named = labels_dimensions(groups)
        filters = filters.map(lambda mask, role: lined_up(mask, role, named, "groups"))
    blocks, groups = _opened(labels, filters), _beside(groups, "groups", labels)
    ids = None if groups is None else blocks_of(aligned(groups, labels, blocks.shape, "groups"))
    scope = options.scope(_census(blocks, labels, filters))
    if not len(scope.chosen):
        raise ArgumentError(f"Every part would be empty: {NOTHING_ELIGIBLE}")
    if ids is None:
        return split_rows(scope, checked, sieve_blocks(blocks, scope.census.clusters))
    return _split_by_group(scope, checked, blocks, ids)


def _split_by_group(
    scope: Scope, parts: list[SplitPart], labels: LabelBlocks, groups: LabelBlocks
) -> dict[str, Selection]:
    ids, n_clusters = count_labels(groups, "groups").values, len(scope.chosen)
    cluster, group = cluster_of_rows(labels, scope.clusters), cluster_of_rows(groups, ids)
    orphans = (group == len(ids)) & (cluster < n_clusters)
    if orphans.any():
        warn(
            f"{orphans.sum():,} of the eligible rows have a missing group and are left out, since "
            "they could belong to any. Give them ids to keep them."
        )
        sizes = scope.census.sizes.copy()
        sizes[scope.chosen] -= np.bincount(cluster[orphans], minlength=n_clusters)
        scope = replace(scope, census=replace(scope.census, sizes=sizes))
        cluster[orphans] = n_clusters
    return split_groups(scope, parts, cluster, group)

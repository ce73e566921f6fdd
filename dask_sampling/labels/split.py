"""Splitting labelled rows into disjoint balanced parts, such as training and test sets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dask_sampling.choose.blocks import Blocks
from dask_sampling.choose.census import count_labels, take_census
from dask_sampling.choose.members import cluster_of_rows
from dask_sampling.choose.parts import Part, check_parts
from dask_sampling.choose.priority import Seed
from dask_sampling.choose.request import NOTHING_ELIGIBLE, Order, Request, Scope
from dask_sampling.choose.selection import Selection
from dask_sampling.choose.sieve import sieve_blocks
from dask_sampling.choose.split import split_groups, split_rows
from dask_sampling.choose.strategy import Strategy
from dask_sampling.errors import ArgumentError, warn
from dask_sampling.labels.containers import aligned
from dask_sampling.labels.draw import not_drawn
from dask_sampling.labels.stream import blocks_of, open_blocks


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

    A warning names any part that falls short of its count or lacks a cluster.

    Parameters
    ----------
    labels
        One label for each row, as for `balanced_indices`.
    parts
        Each part's name, and its count of rows (an int) or its fraction of each cluster (a float
        up to 1.0). Parts are drawn in this order, each from the rows that remain.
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

    Examples
    --------
    >>> labels = np.repeat(["common", "rare"], [900, 100])
    >>> split = balanced_split(labels, {"train": 0.8, "test": 0.2}, rng=0)
    >>> split["train"].counts, split["test"].counts
    (array([720,  80]), array([180,  20]))
    """
    request, checked = Request.checked(strategy, clusters, order, rng), check_parts(parts)
    if request.strategy not in ("blend", "proportional") and not any(p.count for p in checked):
        raise ArgumentError(
            "Every part is a fraction of each cluster, so strategy would have no effect. "
            "Leave it out, or give the parts as counts of rows."
        )
    blocks = open_blocks(not_drawn(labels), where)
    ids = None if groups is None else blocks_of(aligned(groups, labels, blocks.shape, "groups"))
    scope = request.scope(take_census(blocks, exclude))
    if not len(scope.chosen):
        warn(f"Every part is empty: {NOTHING_ELIGIBLE}")
    if ids is None:
        return split_rows(scope, checked, sieve_blocks(blocks, scope.census.clusters))
    return _split_by_group(scope, checked, blocks, ids)


def _split_by_group(
    scope: Scope, parts: list[Part], labels: Blocks, groups: Blocks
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

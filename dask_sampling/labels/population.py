"""Labels with the masks that go with them, and the passes that draw from them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.align.dimensions import Dimension, Dimensions, axes_by_name, is_labelled
from dask_sampling.align.rule import Pairing
from dask_sampling.choose.census import Census, LabelBlocks, count_labels, take_census
from dask_sampling.choose.chunks import SharedChunks
from dask_sampling.choose.design import Design
from dask_sampling.choose.draw import (
    LABELS_CHANGED,
    NOTHING_ELIGIBLE,
    ClusterIndex,
    Sieve,
    cluster_of_rows,
    index_clusters,
    sieve_blocks,
    weights_of_rows,
)
from dask_sampling.choose.scope import Scope
from dask_sampling.choose.selection import Selection, drawn_from, transposed
from dask_sampling.choose.sharing import sieve_shared_blocks, sieve_shared_index
from dask_sampling.choose.split import SplitPart, split_groups, split_rows, with_complements
from dask_sampling.choose.weighted import (
    WeightedSieve,
    weighted_sieve_of_blocks,
    weighted_sieve_of_index,
)
from dask_sampling.errors import ArgumentError, ArgumentTypeError, warn
from dask_sampling.graph.dask_compat import is_dask_array
from dask_sampling.graph.origins import LabelsBehind
from dask_sampling.graph.recognise import source_of
from dask_sampling.graph.sharing import shared_chunks
from dask_sampling.labels.blocks import AnyBlocks, blocks_of, open_blocks
from dask_sampling.labels.containers import (
    ReadInBlocks,
    aligned,
    as_meant,
    fills_of,
    one_cluster,
    shape_of,
    stored_source_of,
)
from dask_sampling.labels.filters import Filters
from dask_sampling.libraries import is_data_array
from dask_sampling.opening.remembered import remembered_rows


@dataclass(frozen=True)
class Labelled:
    """Labels, a `LabelIndex` or a ``Selection``, with their masks and what they are paired with."""

    labels: Any
    filters: Filters
    pairing: Pairing

    @classmethod
    def of(cls, labels: Any, design: Design) -> Labelled:
        """Check the labels against the design's masks. No label is read."""
        labels = one_cluster(design.p, None) if labels is None else as_meant(labels)
        filters = Filters.checked(design, dimensions_of_labels(labels).shape)
        return cls.paired(labels, filters)

    @classmethod
    def paired(cls, labels: Any, filters: Filters) -> Labelled:
        dimensions = dimensions_of_labels(labels)
        if isinstance(labels, LabelIndex):
            if filters.are_given:
                raise ArgumentError(
                    "A Strata has its eligible rows fixed. Give exclude, where and p to "
                    "Strata(...) instead."
                )
            return cls(labels, filters, labels.pairing)
        pairing = Pairing.of(
            "the Selection" if isinstance(labels, Selection) else "labels", dimensions
        )
        filters = filters.map(lambda mask, role: turned(mask, role, dimensions, "labels"))
        for role, mask in filters.by_argument():
            pairing = pairing.plus(role, dimensions_of_labels(mask, role))
        return cls(labels, filters, pairing)

    def draw(self, design: Design) -> Selection:
        if isinstance(self.labels, LabelIndex):
            return replace(self.labels, pairing=self.pairing).draw(design)
        blocks = self._blocks()
        if shared := shared_chunks(design.share_chunks, blocks.shape):
            blocks = blocks.keeping_whole(shared.chunk)
        census = self._census(blocks)
        if self.filters.p is not None:
            weighted = weighted_sieve_of_blocks(blocks, census.clusters)
            return _drawn_with_weights(design, census, weighted, self.pairing)
        if shared:
            sieve = sieve_shared_blocks(blocks, census.clusters, shared)
        else:
            sieve = sieve_blocks(blocks, census.clusters)
        return _drawn(design, census, sieve, shared, self.pairing)

    def indexed(self) -> LabelIndex:
        if isinstance(self.labels, LabelIndex):
            return self.labels
        blocks = self._blocks()
        census = self._census(blocks)
        members, left_out = index_clusters(blocks, census.clusters)
        if not np.array_equal(members.sizes, census.sizes):
            raise ArgumentError(LABELS_CHANGED)
        census = replace(census, dimensions=census.dimensions.remembered_at())
        p = None if self.filters.p is None else weights_of_rows(blocks, members)
        return LabelIndex(census, members, left_out, self.pairing.remembered(), p)

    def split(self, design: Design, parts: list[SplitPart], groups: Any) -> dict[str, Selection]:
        return self._split(design, parts, groups)[1]

    def folds(self, design: Design, k: int, groups: Any) -> list[tuple[Selection, Selection]]:
        parts = [SplitPart(f"fold {at}", fraction=Fraction(1, k)) for at in range(k)]
        scope, tests = self._split(design, parts, groups)
        return with_complements(scope, list(tests.values()))

    def _split(
        self, design: Design, parts: list[SplitPart], groups: Any
    ) -> tuple[Scope, dict[str, Selection]]:
        blocks, pairing = self._blocks(), self.pairing
        if groups is not None:
            groups = turned(as_meant(groups, "groups"), "groups", pairing.merged(), "labels")
            pairing = pairing.plus("groups", dimensions_of_labels(groups, "groups"))
        scope = design.scope(replace(self, pairing=pairing)._census(blocks))
        if not len(scope.chosen):
            raise ArgumentError(f"Every part would be empty: {NOTHING_ELIGIBLE}")
        if groups is None:
            split = split_rows(scope, parts, sieve_blocks(blocks, scope.census.clusters))
        else:
            split = _split_by_group(scope, parts, blocks, groups)
        for part in split.values():
            pairing.check_rows(part.indices)
        return scope, split

    def _blocks(self) -> AnyBlocks:
        if isinstance(self.labels, Selection):  # Its indices would be taken for labels.
            raise ArgumentTypeError(
                "labels is a Selection, which is already drawn. Pass the labels it was drawn from."
            )
        return open_blocks(self.labels, self.filters)

    def _census(self, blocks: LabelBlocks) -> Census:
        filters, fills = self.filters, fills_of(self.labels)
        return take_census(
            blocks,
            filters.exclude,
            self.pairing.merged(),
            filters.seeds,
            fills=fills,
            is_raster=filters.is_raster,
        )


@dataclass(frozen=True)
class LabelIndex:
    """What a ``Strata`` holds: each cluster's eligible rows, and those outside ``where``."""

    census: Census
    members: ClusterIndex
    left_out: ClusterIndex
    pairing: Pairing
    #: The weight of each row of ``members``, if rows have weights.
    p: NDArray[np.float64] | None = None

    def draw(self, design: Design) -> Selection:
        if self.p is not None:
            design.refuse_for_weights()
            weighted = weighted_sieve_of_index(self.members, self.p)
            return _drawn_with_weights(design, self.census, weighted, self.pairing)
        sieve: Sieve = self.members.sieve
        if shared := shared_chunks(design.share_chunks, self.census.shape):
            sieve = sieve_shared_index(self.members, self.left_out, shared)
        return _drawn(design, self.census, sieve, shared, self.pairing)


def _drawn(
    design: Design, census: Census, sieve: Sieve, shared: SharedChunks | None, pairing: Pairing
) -> Selection:
    scope = design.scope(census)
    drawn = scope.draw(sieve, design.amount.counts(scope))
    pairing.check_rows(drawn.rows)
    return scope.selection(drawn, shared.chunk if shared else None)


def _drawn_with_weights(
    design: Design, census: Census, sieve: WeightedSieve, pairing: Pairing
) -> Selection:
    scope = design.scope(census)
    selection = scope.draw_weighted(sieve, design.amount.counts(scope))
    pairing.check_rows(selection.indices)
    return selection


def dimensions_of_labels(labels: Any, argument: str = "labels") -> Dimensions:
    """Return what labels, a mask, an index or a ``Selection`` say of their axes. None is read."""
    if isinstance(labels, Selection):
        return drawn_from(labels)
    if isinstance(labels, LabelIndex):
        return labels.census.dimensions
    if isinstance(labels, ReadInBlocks):
        return labels.dimensions
    if (remembered := remembered_rows(labels)) is not None:
        return remembered
    if (source := stored_source_of(labels)) is not None:
        if isinstance(own := source.dimensions, Dimensions):
            return replace(own, bare="np.asarray({})")
        axes = (Dimension(n, table=LabelsBehind(source, at)) for at, n in enumerate(source.shape))
        return Dimensions(tuple(axes), bare="np.asarray({})")
    if is_dask_array(labels) and len(shape_of(labels, argument)) > 1:
        own = source_of(labels).dimensions  # A function of each pixel keeps a map's grid.
        if isinstance(own, Dimensions):
            return replace(own, bare="np.asarray({})")
    return Dimensions.of(labels, () if is_labelled(labels) else shape_of(labels, argument))


def turned(other: Any, role: str, reference: Dimensions, reference_role: str) -> Any:
    """Lay a ``DataArray`` or a ``Selection`` along the reference's dimensions, if it names them."""
    if None in reference.dims:
        return other
    if is_data_array(other):
        other = other.squeeze(
            [n for n in other.dims if n not in reference.dims and other.sizes[n] == 1]
        )
        axes_by_name(Dimensions.of(other, ()), role, reference, reference_role)
        absent = {axis.name: axis.length for axis in reference.axes if axis.name not in other.dims}
        return (
            other.drop_vars(absent, errors="ignore").expand_dims(absent).transpose(*reference.dims)
        )
    if isinstance(other, Selection):
        ours, theirs = drawn_from(other).dims, reference.squeezed().dims
        if {*theirs} <= {*ours} and (moves := [*map(ours.index, theirs)]) != sorted(moves):
            return transposed(other, (*moves, *({*range(len(ours))} - {*moves})))
    return other


def _split_by_group(
    scope: Scope, parts: list[SplitPart], labels: LabelBlocks, groups: Any
) -> dict[str, Selection]:
    blocks = blocks_of(aligned(groups, labels.shape, "groups"))
    ids, n_clusters = count_labels(blocks, "groups", fills_of(groups)).values, len(scope.chosen)
    cluster, group = cluster_of_rows(labels, scope.clusters), cluster_of_rows(blocks, ids)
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

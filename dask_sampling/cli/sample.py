"""The ``sample`` command: draw rows, and save them or show their plan."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

import click

from dask_sampling.align.indices import checked_axis
from dask_sampling.api.clusters import find_clusters
from dask_sampling.api.draw import balanced_indices
from dask_sampling.choose.names import labels_typed_as
from dask_sampling.choose.priority import resolve_seed
from dask_sampling.choose.selection import Selection
from dask_sampling.cli.inputs import Inputs
from dask_sampling.cli.messages import say
from dask_sampling.display import progress
from dask_sampling.errors import ArgumentError
from dask_sampling.labels.blocks import tally_of
from dask_sampling.labels.placement import axes_of_labels
from dask_sampling.labels.population import dimensions_of_labels
from dask_sampling.storage.location import Location
from dask_sampling.write.sample import Sampled, SampleWriter, open_sampled
from dask_sampling.write.tables import SampledTable

#: The options that a sample's origin names only if they were given.
_RARE, _OPTIONAL = ("axis", "join", "encoding"), ("where", "find_clusters", "cluster_on")


@dataclass(frozen=True)
class SampleOptions:
    """The options that decide which rows are drawn."""

    n: int | None
    per_cluster: int | None
    strategy: str
    exclude: tuple[str, ...]
    where: str | None
    seed: int | None
    oversample: bool
    share_chunks: bool
    find_clusters: int | None
    cluster_on: str | None

    def select(self, labels: Any, where: Any, data: Sampled | SampledTable) -> Selection:
        strategy: Any = self.strategy
        exclude = None
        if self.exclude:
            exclude = labels_typed_as(self.exclude, tally_of(labels).values)
        selection = balanced_indices(
            labels,
            self.n,
            per_cluster=self.per_cluster,
            strategy=strategy,
            exclude=exclude,
            where=where,
            rng=self.seed,
            oversample=self.oversample,
            share_chunks=data.unit() if self.share_chunks else None,
        )
        if not len(selection):
            cause = "every label is missing or excluded"
            cause += ", or --where keeps no row" if self.where else ""
            raise ArgumentError(f"No row can be drawn, as {cause}.")
        return selection


def run_sample(
    inputs: Inputs,
    draw: SampleOptions,
    path: str | None,
    *,
    overwrite: bool,
    skip_unsupported: bool,
    dry_run: bool,
) -> None:
    writer = (
        None
        if path is None
        else SampleWriter.of(path, overwrite=overwrite, skip_unsupported=skip_unsupported)
    )
    data = open_sampled(
        inputs.data_files,
        path,
        dataset=inputs.array_path,
        axis=inputs.axis,
        joined_along=inputs.axis,
        columns=inputs.kept_columns,
        join=inputs.join,
    )
    if writer is not None:
        writer.check(data, inputs.label_locations() if inputs.has_labels else ())
    rows = data.dimensions.axes[checked_axis(inputs.axis, len(data.dimensions.axes))]
    if (found := inputs.open_map()) is not None and isinstance(data, Sampled):
        axes = axes_of_labels(dimensions_of_labels(found), data.dimensions, "the data", inputs.axis)
        data = replace(data, axis=axes)
    if k := draw.find_clusters:
        draw = replace(draw, seed=resolve_seed(draw.seed))  # One seed repeats both steps.
        embedding = inputs.open_embedding(draw.cluster_on, rows, getattr(data, "source", None))
        found = find_clusters(embedding, k, rng=draw.seed)
    with progress("Drawing", total=None):
        where = None if draw.where is None else inputs.open_mask(draw.where, rows)
        selection = draw.select(inputs.open_labels(rows) if found is None else found, where, data)
        data.require_fit(selection)
    if draw.share_chunks and selection.chunk_shape is None:
        say("The rows can be read one by one, so there are no chunks to share.")
    click.echo(selection)
    if dry_run or writer is None:
        click.echo(f"\n{data.plan(selection)}")
        return
    with progress("Saving") as advance:
        writer.save(data, selection, _origin(inputs, draw), advance)
    say(f"Saved {len(selection):,} rows to {path}.")


def _origin(inputs: Inputs, draw: SampleOptions) -> dict[str, Any]:
    """Say where a sample came from, without the credentials of any URL."""
    options = {name: value for name, value in asdict(draw).items() if value is not False}
    options = {name: value for name, value in options.items() if name not in _OPTIONAL or value}
    options |= {"kept_columns": inputs.kept_columns} if inputs.kept else {}
    options |= {name: value for name in _RARE if (value := getattr(inputs, name))}
    return {
        "file": _as_typed(inputs.file),
        "dataset": inputs.array_path,
        "labels": inputs.labels and _as_typed(inputs.labels),
        "columns": inputs.columns,
        **{name: value for name, value in options.items() if name != "seed"},
    }


def _as_typed(address: str) -> str:
    location = Location.of(address)
    return location.public_name() if location.remote else address

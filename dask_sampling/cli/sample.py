"""The ``sample`` command: draw rows, and save them or show their plan."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

import click

from dask_sampling.choose.census import count_labels
from dask_sampling.choose.names import Names, label_text
from dask_sampling.choose.selection import Selection
from dask_sampling.cli.inputs import Inputs, check_one_each
from dask_sampling.cli.messages import progress, say
from dask_sampling.cli.saving.cells import Cells
from dask_sampling.cli.saving.layout import write_sample
from dask_sampling.cli.saving.output import Output
from dask_sampling.cli.saving.rows import Rows
from dask_sampling.errors import ArgumentError, list_nearest, warn
from dask_sampling.graph.explain import explain
from dask_sampling.labels.balanced import balanced_indices
from dask_sampling.labels.blocks import open_blocks
from dask_sampling.storage.location import Location


@dataclass(frozen=True)
class Draw:
    """The options that decide which rows are drawn."""

    n: int | None
    per_cluster: int | None
    strategy: str
    exclude: tuple[str, ...]
    seed: int | None

    def select(self, labels: Any) -> Selection:
        strategy: Any = self.strategy
        selection = balanced_indices(
            labels,
            self.n,
            per_cluster=self.per_cluster,
            strategy=strategy,
            exclude=_labels_called(self.exclude, labels) if self.exclude else None,
            rng=self.seed,
        )
        if not len(selection):
            raise ArgumentError("No row can be drawn, as every label is missing or excluded.")
        return selection


def run_sample(
    inputs: Inputs, draw: Draw, path: str | None, *, overwrite: bool, dry_run: bool
) -> None:
    output = None if path is None else Output.of(path, overwrite=overwrite)
    cells = Cells.of(inputs) if output and output.suffix == ".h5ad" else None
    data = cells.main if cells else inputs.open_data()
    if output:
        output.check([*inputs.data_files, *(cells or data).locations(), *inputs.label_locations()])
    with progress("Drawing", measured=False):
        labels = inputs.open_labels()
        check_one_each(labels, data.shape[0], inputs)
        selection = draw.select(labels)
    click.echo(selection)
    rows = Rows(data, selection.indices)
    if dry_run or output is None:
        click.echo(f"\n{explain(rows.lazy())}")
        return
    origin = _origin(inputs, draw)
    with output.writing() as sink, progress("Saving") as advance:
        if cells:
            cells.write(sink, selection, origin, advance)
        else:
            write_sample(sink, rows, selection, origin, advance)
    if cells and cells.left_out:
        say(f"Not copied: {', '.join(cells.left_out)}.")
    say(f"Saved {len(selection):,} rows to {path}.")


def _labels_called(texts: tuple[str, ...], labels: Any) -> list[Any]:
    """Return the labels that were typed as these texts. An empty text is a missing label."""
    values = count_labels(open_blocks(labels), "labels").values
    names, shown = Names(values), {label_text(value): value for value in values}
    found: list[Any] = []
    for text in texts:
        position = None
        with suppress(ValueError):
            position = names.find(int(text) if text.lstrip("+-").isdigit() else float(text))
        if text in shown or position is not None:
            found.append(shown[text] if text in shown else values[position])
        elif text:
            known = list_nearest(text, list(shown)[:5000])
            warn(f"No row has the label {text!r} that --exclude names. The labels are {known}.")
    return [*found, None] if "" in texts else found


def _origin(inputs: Inputs, draw: Draw) -> str:
    """Say in JSON where a sample came from, without the credentials of any URL."""
    version = None
    with suppress(metadata.PackageNotFoundError):
        version = metadata.version("dask-sampling")
    facts = {
        "file": _as_typed(inputs.file),
        "dataset": inputs.array_path,
        "labels": inputs.labels and _as_typed(inputs.labels),
        "columns": inputs.columns,
        **{name: value for name, value in asdict(draw).items() if name != "seed"},
        "dask_sampling": version,
    }
    return json.dumps(facts)


def _as_typed(address: str) -> str:
    location = Location.of(address)
    return location.name() if location.remote else address

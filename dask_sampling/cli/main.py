"""The commands and their options. Each imports its work when it runs, so that help is quick."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import click

from dask_sampling.choose.compiled import loops
from dask_sampling.cli.messages import reporting, say

_TRUTH = {"true": True, "false": False}


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with reporting():
            return super().invoke(ctx)


def _settings(ctx: object, option: object, pairs: tuple[str, ...]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key and equals):
            raise click.BadParameter("write it as KEY=VALUE, such as anon=true.")
        try:
            settings[key] = json.loads(text) if text[:1] == "{" else _TRUTH.get(text.lower(), text)
        except ValueError:
            raise click.BadParameter(f"the value of {key} is not valid JSON.") from None
    return settings


def _lengths(ctx: object, option: object, text: str | None) -> int | tuple[int, ...] | None:
    if text is None:
        return None
    try:
        lengths = tuple(map(int, text.split(",")))
    except ValueError:
        raise click.BadParameter("give a number of rows, or a shape such as 100,-1.") from None
    return lengths[0] if len(lengths) == 1 else lengths


@contextmanager
def _scheduler_at(address: str | None) -> Iterator[None]:
    if address is None:
        yield
        return
    import dask
    from distributed import Client

    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise click.ClickException(
            f"No dask scheduler answers at {address!r}. Check that it runs, and that the address "
            "looks like tcp://host:8786."
        ) from error
    with client, dask.config.set(scheduler=client):
        yield


_dataset = click.option(
    "--dataset", "-d", metavar="PATH", help="The array inside FILE. For AnnData, X by default."
)
_labels = click.option(
    "--labels", "-l", metavar="FILE", help="The file of labels, if they are not in FILE."
)
_column = click.option(
    "--column",
    "-c",
    "columns",
    metavar="NAME",
    multiple=True,
    help="The labels' dataset, column name or position. Repeat it to combine columns. "
    "In a CSV file, a name that is a number needs quotes: '\"2020\"'.",
)
_axis = click.option(
    "--axis",
    type=int,
    default=0,
    show_default=True,
    help="The axis that has a label for each position: 1 for the cells of a loom file.",
)
_encoding = click.option(
    "--encoding", metavar="NAME", help="That of a text file of labels, such as cp1251."
)
_scheduler = click.option("--scheduler", metavar="ADDRESS", help="Read on this dask cluster.")
_overwrite = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
_skip = click.option(
    "--skip-unsupported", is_flag=True, help="Leave out what the output cannot hold, and say so."
)
_storage = click.option(
    "--storage-option",
    "options",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_settings,
    help="An fsspec setting for URLs, such as anon=true. May be repeated.",
)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(
    package_name="dask-sampling",
    prog_name="dask-sampling",
    message=f"%(prog)s, version %(version)s, {'with' if loops else 'without'} its compiled loops",
)
def cli() -> None:
    """Cluster-balanced samples from arrays too big for memory."""


@cli.command()
@click.option(
    "--rows",
    type=click.IntRange(10_000),
    default=1_000_000,
    show_default=True,
    help="The length of the data set, at 200 bytes a row.",
)
def demo(rows: int) -> None:
    """Sample a generated data set, and time it beside stock dask."""
    from dask_sampling.cli.demo import run_demo

    run_demo(rows)


@cli.command()
@click.argument("file")
@_dataset
@_labels
@_column
@click.option(
    "-n", type=click.IntRange(1), default=1000, show_default=True, help="The sample to cost."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@_storage
@_axis
@_encoding
def info(n: int, as_json: bool, **inputs: Any) -> None:
    """List a file's arrays, or show one and what a sample of it costs."""
    from dask_sampling.cli.info import show_info
    from dask_sampling.cli.inputs import Inputs

    show_info(Inputs(**inputs), n, as_json=as_json)


@cli.command()
@click.argument("file")
@_dataset
@_labels
@_column
@click.option("-n", "-N", type=click.IntRange(1), help="How many rows in all.  [default: 1000]")
@click.option(
    "--find-clusters",
    type=click.IntRange(1),
    metavar="K",
    help="With no labels, find up to K clusters, such that rare kinds of row get their own.",
)
@click.option(
    "--cluster-on",
    metavar="PATH",
    help="The array or column of FILE to find them in, such as obsm/X_pca.",
)
@click.option("--per-cluster", type=click.IntRange(1), help="How many from each, instead of -n.")
@click.option(
    "--strategy",
    type=click.Choice(["blend", "equal", "proportional", "nested", "greedy"]),
    default="blend",
    show_default=True,
    help="How the rows are shared among the clusters.",
)
@click.option(
    "--exclude", metavar="LABEL", multiple=True, help="A label to leave out. May be repeated."
)
@click.option(
    "--where",
    metavar="EXPRESSION",
    help="Draw only rows that pass a test of their columns, such as 'age > 30 and sex == \"F\"'.",
)
@click.option("--oversample", is_flag=True, help="Repeat the rows of clusters that are too small.")
@click.option("--share-chunks", is_flag=True, help="Let clusters share chunks, to read fewer.")
@click.option(
    "--seed", type=click.IntRange(0, 2**64 - 1), metavar="INTEGER", help="Repeat an earlier draw."
)
@click.option(
    "--output",
    "-o",
    metavar="OUT",
    help="A .npz, .h5 or .zarr. For AnnData also .h5ad, and for a table .parquet.",
)
@click.option(
    "--columns",
    "kept",
    metavar="NAMES",
    multiple=True,
    help="The columns of a table to save, or the genes of an AnnData, with commas between them.",
)
@_overwrite
@click.option("--dry-run", is_flag=True, help="Print the clusters and the plan; save nothing.")
@_scheduler
@_storage
@_axis
@click.option(
    "--join",
    type=click.Choice(["inner", "outer"]),
    help="For files whose columns, genes or parts differ: keep what all have, or everything.",
)
@click.option(
    "--skip-unsupported",
    is_flag=True,
    help="Leave out the parts of an AnnData that cannot be saved.",
)
@_encoding
def sample(
    output: str | None,
    overwrite: bool,
    skip_unsupported: bool,
    dry_run: bool,
    scheduler: str | None,
    **given: Any,
) -> None:
    """Draw a balanced sample of FILE's rows, and save it.

    FILE is a path, a URL or a quoted glob.

    \b
    dask-sampling sample cells.h5ad --column leiden -o small.h5ad
    dask-sampling sample big.h5 -d features -l labels.csv -c cluster -o sample.npz
    dask-sampling sample 'train-*.parquet' -c label --where 'score > 0.5' -o small.parquet
    """
    if output is None and not dry_run:
        raise click.UsageError("Give -o OUT to save the sample, or --dry-run to see its plan.")
    if given["n"] and given["per_cluster"]:
        raise click.UsageError("Give -n, the total, or --per-cluster, but not both.")
    has_labels = given["labels"] is not None or bool(given["columns"])
    if given["find_clusters"] and (has_labels or given["exclude"]):
        raise click.UsageError("--find-clusters makes the labels, so name none and exclude none.")
    if given["cluster_on"] and not given["find_clusters"]:
        raise click.UsageError("--cluster-on needs --find-clusters K.")
    if not (has_labels or given["find_clusters"]):
        raise click.UsageError(
            "Say where the labels are: --column for those in FILE, which `dask-sampling info FILE` "
            "lists, or --labels for another file. If there are none, pass --find-clusters K."
        )
    from dask_sampling.cli.inputs import Inputs
    from dask_sampling.cli.sample import SampleOptions, run_sample

    draw = SampleOptions(**{field.name: given.pop(field.name) for field in fields(SampleOptions)})
    with _scheduler_at(scheduler):
        run_sample(
            Inputs(**given),
            draw,
            output,
            overwrite=overwrite,
            skip_unsupported=skip_unsupported,
            dry_run=dry_run,
        )


@cli.command()
@click.argument("source")
@click.argument("target")
@click.option("--dataset", "-d", metavar="PATH", help="Copy only this group or dataset.")
@click.option(
    "--layout",
    type=click.Choice(["sampling", "keep"]),
    default="sampling",
    show_default=True,
    help="Small chunks in large shards, or the source's chunks.",
)
@click.option("--chunks", metavar="ROWS|SHAPE", callback=_lengths, help="Such as 50, or 50,-1.")
@click.option("--shards", metavar="ROWS|SHAPE", callback=_lengths, help="A multiple of the chunks.")
@click.option(
    "--compressors",
    type=click.Choice(["auto", "lz4", "zstd", "gzip", "none"]),
    default="auto",
    show_default=True,
    help="auto is Blosc with zstd.",
)
@click.option(
    "--zarr-format",
    type=click.Choice([2, 3]),
    default=3,
    show_default=True,
    help="2 has no shards.",
)
@click.option("--verify/--no-verify", default=True, show_default=True, help="Compare every value.")
@_overwrite
@_scheduler
@_storage
@_skip
def convert(
    source: str, target: str, scheduler: str | None, options: dict[str, Any], **settings: Any
) -> None:
    """Copy SOURCE to a Zarr store that samples fast.

    An HDF5 file or a Zarr store keeps its groups and attributes. Any other file, a quoted glob or a
    folder of files becomes one array.
    """
    from dask_sampling.api.convert import to_zarr

    try:
        with _scheduler_at(scheduler):
            report = to_zarr(source, target, storage_options=options, **settings)
    except KeyboardInterrupt:
        say("Run the same command again to resume.")
        raise
    click.echo(report)

"""The ``info`` command: a file's arrays, or one array with its layout and the cost of a sample."""

from __future__ import annotations

import json
import math
import warnings
from dataclasses import replace
from typing import Any

import click
import numpy as np

from dask_sampling.align.indices import checked_axis
from dask_sampling.api.draw import balanced_indices
from dask_sampling.api.explain import explain
from dask_sampling.api.take import take
from dask_sampling.choose.names import label_text
from dask_sampling.cli.inputs import Inputs
from dask_sampling.display import Summary, format_bytes, progress
from dask_sampling.errors import SamplingError, printable
from dask_sampling.formats.anndata import sparse_format
from dask_sampling.formats.node import Node
from dask_sampling.graph.origins import dimensions_of
from dask_sampling.graph.sharing import saves_much, unit_along
from dask_sampling.interop.tables.files import FileTable
from dask_sampling.labels.blocks import tally_of
from dask_sampling.opening.inputs import source_of_node
from dask_sampling.opening.search import inside_wrapper, survey
from dask_sampling.plan.request import Request, replaced
from dask_sampling.sources.source import ArraySource
from dask_sampling.tables.anndata import obs_of

Facts = dict[str, Any]

_MOST_OBJECTS = 1000
_MOST_CLUSTERS = 40
# Two trial draws pass over the labels four more times.
_MOST_DRAWN_FROM = 50_000_000


def show_info(inputs: Inputs, n: int, *, as_json: bool) -> None:
    with progress("Reading", total=None):
        listing = None if inputs.dataset is not None or inputs.has_labels else _listing(inputs)
        facts = listing or _details(inputs, n)
    if as_json:
        click.echo(json.dumps(facts, indent=2))
    else:
        click.echo(_listing_text(facts) if listing else _details_text(facts))


def _listing(inputs: Inputs) -> Facts | None:
    """List the arrays of a file, unless it has just one."""
    with inputs.root() as root:
        if root.is_array or sparse_format(root):
            return None
        found = survey(root, _MOST_OBJECTS)
        if found.only and len(found.arrays) == 1 and "error" not in _entry(found.only):
            return None
        obs = obs_of(inside_wrapper(root))
        return {
            "file": root.location.name(),
            "arrays": [_entry(node) for node in sorted(found.arrays, key=lambda node: node.path)],
            "complete": found.complete,
            "obs_columns": obs.titles() if obs else None,
        }


def _entry(node: Node) -> Facts:
    try:
        return {"dataset": node.path, **_size(source_of_node(node))}
    except SamplingError as error:
        return {"dataset": node.path, "error": str(error)}


def _size(source: ArraySource) -> Facts:
    return {
        "shape": list(map(int, source.shape)),
        "dtype": str(source.dtype),
        "sparse": bool(source.sparse),
        "nbytes": int(source.nbytes(source.shape)),
    }


def _details(inputs: Inputs, n: int) -> Facts:
    if isinstance(inputs.table, FileTable) and inputs.dataset is None:
        inputs = replace(inputs, dataset=inputs.table.files[0].source.largest)
    source = inputs.open_data()
    axis = checked_axis(inputs.axis, len(source.shape))
    length = source.shape[axis]
    facts = {
        "file": inputs.data_files[0].name(),
        "files": len(inputs.data_files),
        "dataset": inputs.array_path,
        **_size(source),
        **_cost(source, axis, min(n, length)),
    }
    labels = raster = inputs.open_map()
    if raster is None and inputs.has_labels:
        labels = inputs.open_labels(dimensions_of(None, source).axes[axis])
    if labels is not None:
        tally = tally_of(labels)
        facts["clusters"] = [
            {"label": _as_json(label), "size": int(size)}
            for label, size in zip(tally.values, tally.sizes, strict=True)
        ]
        facts["missing_labels"] = tally.missing
    facts["sharing"] = _sharing(source, axis, labels, min(n, length)) if raster is None else None
    return facts


def _sharing(source: ArraySource, axis: int, labels: Any, n: int) -> Facts | None:
    """Count the chunks of a draw with and without sharing, if that may save a lot."""
    unit, length = unit_along(source, (axis,)), source.shape[axis]
    if unit is None or not n:
        return None
    rows = min(unit[0], length)
    chunk_bytes = source.nbytes(replaced(source.shape, axis, rows))
    ordinary = len(np.unique(np.random.default_rng(0).choice(length, n, replace=False) // rows))
    if not saves_much(ordinary, -(-n // rows), chunk_bytes):
        return None
    if labels is None or length > _MOST_DRAWN_FROM:
        # Where random rows already meet in chunks, the saving is too uncertain to mention.
        facts = {"chunk_rows": rows, "ordinary_chunks": ordinary, "shared_chunks": None}
        return facts if 2 * ordinary > n else None
    try:
        # What a draw warns of is for the sample command to say.
        with warnings.catch_warnings(action="ignore"):
            draws = [balanced_indices(labels, n, rng=0, share_chunks=each) for each in (None, unit)]
    except SamplingError:
        return None
    ordinary, shared = (len(np.unique(draw.indices // rows)) for draw in draws)
    facts = {"chunk_rows": rows, "ordinary_chunks": ordinary, "shared_chunks": shared}
    return facts if saves_much(ordinary, shared, chunk_bytes) else None


def _cost(source: ArraySource, axis: int, n: int) -> Facts:
    """Plan a sample of rows that are spread at random."""
    rows = np.sort(np.random.default_rng(0).choice(source.shape[axis], n, replace=False))
    plan = explain(take(source, rows, axis=axis))
    returned = sum(task.size_bytes for task in plan.tasks)
    by_row = all(
        leaf.cost(Request.at({axis: rows}, leaf.shape)).divisible for leaf in source.leaves()
    )
    share = plan.chunks_touched / max(plan.chunks_total, 1)
    return {
        "layout": {
            "chunks": list(map(int, source.chunks)),
            "reads": "rows" if by_row else "chunks",
            "reason": plan.reason,
        },
        "sample": {
            "rows": n,
            "nbytes": int(returned),
            "chunks_touched": int(plan.chunks_touched),
            "chunks_total": int(plan.chunks_total),
            "nbytes_touched": int(returned if by_row else share * source.nbytes(source.shape)),
            "hint": plan._hint,
        },
    }


def _as_json(label: Any) -> Any:
    if isinstance(label, tuple):
        return list(map(_as_json, label))
    value = label.item() if isinstance(label, np.integer | np.floating | np.bool_) else label
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number else label_text(label)


def _listing_text(facts: Facts) -> str:
    rows, notes = [], []
    for entry in facts["arrays"]:
        if "error" in entry:
            notes.append(f"Cannot be read: {entry['error']}")
        else:
            dtype = "records" if entry["dtype"][0] in "[{" else _dtype_text(entry)
            size = format_bytes(entry["nbytes"])
            rows.append([entry["dataset"], tuple(entry["shape"]), dtype, size])
    if not facts["complete"]:
        notes.append("There may be more arrays: the list stops early in a large or damaged file.")
    if facts["obs_columns"]:
        notes.append(f"obs columns: {', '.join(facts['obs_columns'])}")
    notes.append("For one array's layout, add --dataset." if rows else "No array was found.")
    return Summary(facts["file"], ["dataset", "shape", "dtype", "size"], rows, notes).text()


def _dtype_text(facts: Facts) -> str:
    return f"sparse {facts['dtype']}" if facts["sparse"] else str(facts["dtype"])


def _details_text(facts: Facts) -> str:
    layout, sample = facts["layout"], facts["sample"]
    chunks = f"chunks of {tuple(layout['chunks'])}"
    cost = f"{sample['rows']:,} rows ({format_bytes(sample['nbytes'])})"
    if layout["reads"] == "rows":
        chunks, cost = "uncompressed", f"{cost} are read by themselves"
    else:
        touched = f"{sample['chunks_touched']:,} of {sample['chunks_total']:,} chunks"
        cost = f"{cost} touch {touched} ({format_bytes(sample['nbytes_touched'])})"
    lines = {
        "file": facts["file"] + (f" and {facts['files'] - 1:,} more" if facts["files"] > 1 else ""),
        "dataset": facts["dataset"],
        "shape": str(tuple(facts["shape"])),
        "dtype": _dtype_text(facts),
        "size": format_bytes(facts["nbytes"]),
        "layout": chunks,
        "note": layout["reason"],
        "sample": cost,
        "sharing": facts["sharing"] and _sharing_text(facts["sharing"], "clusters" in facts),
        "hint": sample["hint"],
    }
    text = "\n".join(f"{key:9}{printable(value)}" for key, value in lines.items() if value)
    return f"{text}\n\n{_clusters_text(facts)}" if "clusters" in facts else text


def _sharing_text(sharing: Facts, has_labels: bool) -> str:
    ordinary = f"{sharing['ordinary_chunks']:,} chunks of {sharing['chunk_rows']:,} rows"
    if sharing["shared_chunks"] is not None:
        shared = f"{sharing['shared_chunks']:,}"
        return f"a trial draw touched {ordinary}, and with --share-chunks {shared}"
    advice = "" if has_labels else "; name the labels to see how many"
    return f"if clusters are mixed, sample --share-chunks touches fewer than {ordinary}{advice}"


def _clusters_text(facts: Facts) -> str:
    clusters = sorted(facts["clusters"], key=lambda cluster: -cluster["size"])
    total = sum(cluster["size"] for cluster in clusters)
    rows = [
        [
            " / ".join(map(str, label)) if isinstance(label := each["label"], list) else label,
            f"{each['size']:,}",
            f"{each['size'] / total:.2%}",
        ]
        for each in clusters
    ]
    notes = [f"rows with no label: {facts['missing_labels']:,}"] if facts["missing_labels"] else []
    if len(rows) > _MOST_CLUSTERS:
        half = _MOST_CLUSTERS // 2
        rows[half:-half] = [[f"({len(rows) - 2 * half:,} more)", "", ""]]
        notes.append("For all of them, add --json.")
    title = f"{len(clusters):,} cluster{'' if len(clusters) == 1 else 's'}, largest first"
    return Summary(title, ["cluster", "size", "share"], rows, notes).text()

"""Runs a conversion: lists a file's contents, designs each array, copies it, writes metadata."""

from __future__ import annotations

import hashlib
import math
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.task_spec import Task

from dask_sampling.convert import elements, plan
from dask_sampling.convert.attributes import without_nan
from dask_sampling.convert.design import ArrayDesign, ConversionOptions, design, strings_to_measure
from dask_sampling.convert.inventory import FoundArray, Inventory, Origin, take_inventory
from dask_sampling.convert.report import ConversionReport, CopiedArray
from dask_sampling.convert.tasks import (
    AnyPart,
    CopiedPart,
    MeasuredPart,
    copy_parts,
    group_into_tasks,
    measure_parts,
)
from dask_sampling.convert.workspace import FORMAT_VERSION, begin, publish
from dask_sampling.display import no_progress, progress
from dask_sampling.errors import report_unsupported
from dask_sampling.graph.dask_compat import block_bytes, default_parallelism
from dask_sampling.plan.answers import item_bytes
from dask_sampling.plan.boxes import whole_chunks
from dask_sampling.write.destination import Destination
from dask_sampling.write.zarr_metadata import (
    Chunking,
    consolidated,
    group_documents,
    store_documents,
)

_STAMP = {"dask_sampling": {"format_version": FORMAT_VERSION, "must_understand": False}}
Result = TypeVar("Result")
Key = tuple[str, int]
# Tasks are submitted in graphs of this size, to bound the scheduler's memory.
_TASKS_IN_GRAPH = 4096
# A smaller job gets no progress bar, as it would end before anyone could read one.
_PROGRESS_FROM_BYTES = 64 << 20


def convert(
    origin: Origin,
    target: Destination,
    options: ConversionOptions,
    *,
    verify: bool,
    skip_unsupported: bool,
) -> ConversionReport:
    started = time.perf_counter()
    # The usual file systems of macOS and Windows ignore case in names.
    fold_case = not target.location.remote and sys.platform in ("darwin", "win32")
    with origin.open() as top:
        found = take_inventory(top, zarr_format=options.zarr_format, fold_case=fold_case)
    report_unsupported(
        f"converted from {origin}", list(map(str, found.skipped)), skip=skip_unsupported
    )
    files = origin.files(found)
    target.refuse_to_change(files.locations())
    designs = _design_arrays(found, options)
    documents = _documents(found, designs, options.zarr_format)

    workspace = begin(target, _fingerprint(f"{origin} {files}", documents))
    tasks = list(group_into_tasks(part for each in designs for part in _copied_parts(each)))
    written = run_tasks("hdf5-to-zarr", partial(copy_parts, workspace, verify), tasks)
    files.require_unchanged()
    publish(target, workspace, documents)

    stored: Counter[str] = Counter()
    for task in written:
        stored.update(task.stored_bytes)
    return ConversionReport(
        source=str(origin),
        target=target.location.name(),
        arrays=tuple(_described(each, stored[each.array.path]) for each in designs),
        groups=tuple(found.groups),
        skipped=tuple(found.skipped),
        changed=(*found.changed, *(note for each in designs for note in each.changed)),
        source_bytes=found.stored_bytes,
        target_bytes=stored.total(),
        seconds=time.perf_counter() - started,
        verified=verify,
        resumed_bytes=sum(task.stored_bytes.total() for task in written if task.resumed),
    )


def _design_arrays(found: Inventory, options: ConversionOptions) -> list[ArrayDesign]:
    shapes = {array.path: array.contents.values.shape for array in found.arrays}
    options.chunks.check_applies(shapes)
    options.shards.check_applies(shapes)
    measures = {
        array.path: elements.measure(array.contents.fill, strings_to_measure(array))
        for array in found.arrays
    }
    tasks = list(
        group_into_tasks(part for array in found.arrays for part in _measured_parts(array))
    )
    for task in run_tasks("measure-strings", measure_parts, tasks):
        for path, more in task:
            measures[path] = elements.merged(measures[path], more)
    return [
        design(array, measures[array.path], options, netcdf=found.netcdf) for array in found.arrays
    ]


def _documents(
    found: Inventory, designs: Sequence[ArrayDesign], zarr_format: int
) -> dict[str, bytes]:
    groups = {path: group_documents(zarr_format, own) for path, own in found.groups.items()}
    nodes = consolidated(groups | {each.array.path: each.documents for each in designs}, _STAMP)
    if found.netcdf and zarr_format == 3:
        # TensorStore refuses an array whose own document has a NaN. xarray reads the root's copy.
        nodes |= {each.array.path: without_nan(nodes[each.array.path]) for each in designs}
    return store_documents(nodes, allow_nan=found.netcdf)


def _measured_parts(array: FoundArray) -> Iterator[MeasuredPart]:
    if not (fields := strings_to_measure(array)):
        return
    contents, values = array.contents, array.contents.values
    itemsize = item_bytes(values.dtype)
    box = whole_chunks(values.shape, values.block, plan.TASK_BYTES // itemsize)
    chunking = Chunking(values.shape, box)
    for tile in plan.tiles(chunking, chunking.chunks, contents.objects_written(chunking)):
        yield MeasuredPart(array.path, values, tile.box, itemsize, fields)


def _copied_parts(each: ArrayDesign) -> Iterator[CopiedPart]:
    values, form = each.array.contents.values, each.form
    tile_shape = plan.tile_shape(form.chunking, each.itemsize, values.block, block_bytes())
    tiles = plan.tiles(form.chunking, tile_shape, each.objects)
    for tile, own in zip(tiles, values.for_boxes([tile.box for tile in tiles]), strict=True):
        yield CopiedPart(each.array.path, own, tile.box, each.itemsize, form, tile)


def _fingerprint(source: str, documents: Mapping[str, bytes]) -> str:
    """Return a hash of the source's version and the metadata. Resuming needs the same hash."""
    return hashlib.sha256(ascii((source, documents)).encode()).hexdigest()[:32]


def _described(each: ArrayDesign, stored_bytes: int) -> CopiedArray:
    chunking, dtype = each.form.chunking, each.form.dtype
    name = {"T": "string", "O": "bytes"}.get(dtype.kind, str(dtype))
    nbytes = math.prod(chunking.shape) * dtype.itemsize
    return CopiedArray(
        each.array.path,
        chunking.shape,
        name,
        chunking.chunks,
        chunking.shards,
        nbytes,
        stored_bytes,
    )


def run_tasks(
    name: str, work: Callable[[Sequence[AnyPart]], Result], tasks: Sequence[Sequence[AnyPart]]
) -> list[Result]:
    """Return ``work(parts)`` for each task. After an error or Ctrl-C, no further task starts."""
    # The keys must be new, as a cluster may still hold the results of an earlier call.
    label = f"{name}-{uuid.uuid4().hex}"
    weights = [sum(part.nbytes for part in parts) for parts in tasks]
    results: list[Result] = []
    total = sum(weights)
    is_long = total >= _PROGRESS_FROM_BYTES
    with progress(name, total, in_bytes=True) if is_long else nullcontext(no_progress) as advance:
        for first in range(0, len(tasks), _TASKS_IN_GRAPH):
            graph = {
                (label, number): Task((label, number), partial(work, parts))
                for number, parts in enumerate(tasks[first : first + _TASKS_IN_GRAPH], first)
            }
            results += _compute(graph, lambda key: advance(weights[key[1]]))
    return results


def _compute(graph: Mapping[Key, Task], finished: Callable[[Key], None]) -> list[Any]:
    get = get_scheduler() or dask.threaded.get
    client = getattr(get, "__self__", None)
    if hasattr(client, "scheduler_info"):
        return _on_cluster(client, graph, finished)

    def after_task(key: Any, *state: object) -> None:
        # dask also calls this for graphs that other threads compute.
        if key in graph:
            finished(key)

    with Callback(posttask=after_task):
        if get is not dask.threaded.get or dask.config.get("pool", None):
            return list(get(graph, list(graph)))
        # Leaving the pool waits for running tasks, so that none writes after this call has ended.
        with ThreadPoolExecutor(default_parallelism()) as pool:
            return list(get(graph, list(graph), pool=pool))


def _on_cluster(
    client: Any, graph: Mapping[Key, Task], finished: Callable[[Key], None]
) -> list[Any]:
    from distributed import as_completed

    futures = client.get(graph, list(graph), sync=False)
    try:
        for future in as_completed(futures, loop=client.loop):
            if future.status != "finished":
                future.result()
            finished(future.key)
        return list(client.gather(futures))
    except BaseException:
        client.cancel(futures)
        raise

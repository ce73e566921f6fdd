"""The steps of a conversion: take stock of a file, design its copy, run it and publish it."""

from __future__ import annotations

import hashlib
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from dask_sampling.convert import elements, plan
from dask_sampling.convert.design import Design, design, strings_to_measure
from dask_sampling.convert.inventory import Array, Inventory, take_inventory
from dask_sampling.convert.metadata import group_documents, store_documents
from dask_sampling.convert.options import Options
from dask_sampling.convert.origin import Origin
from dask_sampling.convert.report import ConversionReport, CopiedArray, Note
from dask_sampling.convert.running import run_tasks
from dask_sampling.convert.target import Target
from dask_sampling.convert.tasks import (
    CopiedPart,
    MeasuredPart,
    copy_parts,
    in_tasks,
    measure_parts,
)
from dask_sampling.display import printable
from dask_sampling.errors import warn
from dask_sampling.formats.source import item_bytes
from dask_sampling.graph.open import block_bytes
from dask_sampling.storage.boxes import whole_chunks

_SKIPPED_IN_WARNING = 5


def convert(origin: Origin, target: Target, options: Options, *, verify: bool) -> ConversionReport:
    started = time.perf_counter()
    # The usual file systems of these two take "X" and "x" for one name.
    fold_case = not target.location.remote and sys.platform in ("darwin", "win32")
    with origin.open() as top:
        # Damaged members are skipped, but an unlistable top must not become an empty store.
        top.names(sys.maxsize)
        found = take_inventory(top, zarr_format=options.zarr_format, fold_case=fold_case)
    files = origin.files(array.contents.values for array in found.arrays)
    target.refuse_to_hold(files.locations())
    designs = _design_arrays(found, options)
    nodes = {
        path: group_documents(options.zarr_format, attributes)
        for path, attributes in found.groups.items()
    }
    documents = store_documents(nodes | {each.array.path: each.documents for each in designs})

    workspace = target.begin(_fingerprint(f"{origin} {files}", documents))
    tasks = list(in_tasks(part for each in designs for part in _copied_parts(each)))
    written = run_tasks("hdf5-to-zarr", partial(copy_parts, workspace, verify), tasks)
    files.require_unchanged()
    target.publish(workspace, documents)

    stored: Counter[str] = Counter()
    for task in written:
        stored.update(task.stored_bytes)
    _warn_of(found.skipped, origin)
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


def _design_arrays(found: Inventory, options: Options) -> list[Design]:
    shapes = {array.path: array.contents.values.shape for array in found.arrays}
    options.chunks.check_applies(shapes)
    options.shards.check_applies(shapes)
    measures = {
        array.path: elements.measure(array.contents.fill, strings_to_measure(array))
        for array in found.arrays
    }
    tasks = list(in_tasks(part for array in found.arrays for part in _measured_parts(array)))
    for task in run_tasks("measure-strings", measure_parts, tasks):
        for path, more in task:
            measures[path] = elements.merged(measures[path], more)
    return [
        design(array, measures[array.path], options, netcdf=found.netcdf) for array in found.arrays
    ]


def _measured_parts(array: Array) -> Iterator[MeasuredPart]:
    if not (fields := strings_to_measure(array)):
        return
    contents, values = array.contents, array.contents.values
    itemsize = item_bytes(values.dtype)
    box = whole_chunks(values.shape, values.block, plan.TASK_BYTES // itemsize)
    grid = plan.Grid(values.shape, box)
    for tile in plan.tiles(grid, grid.chunks, contents.objects_written(grid)):
        yield MeasuredPart(array.path, values, tile.box, itemsize, fields)


def _copied_parts(each: Design) -> Iterator[CopiedPart]:
    values, form = each.array.contents.values, each.form
    tile_shape = plan.tile_shape(form.grid, each.itemsize, values.block, block_bytes())
    tiles = plan.tiles(form.grid, tile_shape, each.objects)
    for tile, own in zip(tiles, values.for_boxes([tile.box for tile in tiles]), strict=True):
        yield CopiedPart(each.array.path, own, tile.box, each.itemsize, form, tile)


def _fingerprint(source: str, documents: Mapping[str, bytes]) -> str:
    """Name a conversion by its source's version and by what it will store."""
    return hashlib.sha256(ascii((source, documents)).encode()).hexdigest()[:32]


def _described(each: Design, stored_bytes: int) -> CopiedArray:
    grid, dtype = each.form.grid, each.form.dtype
    name = {"T": "string", "O": "bytes"}.get(dtype.kind, str(dtype))
    nbytes = math.prod(grid.shape) * dtype.itemsize
    return CopiedArray(
        each.array.path, grid.shape, name, grid.chunks, grid.shards, nbytes, stored_bytes
    )


def _warn_of(skipped: Sequence[Note], origin: Origin) -> None:
    if skipped:
        listed = "; ".join(printable(note) for note in skipped[:_SKIPPED_IN_WARNING])
        more = "; the report lists the rest" if len(skipped) > _SKIPPED_IN_WARNING else ""
        warn(f"Skipped {len(skipped)} of the objects of {origin}: {listed}{more}.")

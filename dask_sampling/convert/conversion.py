"""Runs a conversion: lists the source, designs each array, copies it, writes metadata."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dask_sampling.convert import elements, plan
from dask_sampling.convert.contents import DatasetValues
from dask_sampling.convert.design import ArrayDesign, ConversionOptions, design, strings_to_measure
from dask_sampling.convert.hdf5.attributes import without_nan
from dask_sampling.convert.inventory import FoundArray, Inventory
from dask_sampling.convert.origin import Origin
from dask_sampling.convert.report import ConversionReport, CopiedArray
from dask_sampling.convert.running import run_tasks
from dask_sampling.convert.tasks import (
    CopiedPart,
    MeasuredPart,
    copy_parts,
    group_into_tasks,
    measure_parts,
)
from dask_sampling.convert.workspace import FORMAT_VERSION, Workspace, begin, publish
from dask_sampling.errors import Message, TargetExistsError, report_unsupported
from dask_sampling.formats.zarr.array import ZarrSource
from dask_sampling.graph.dask_compat import block_bytes
from dask_sampling.labels.blocks import BlockGraph
from dask_sampling.plan.answers import item_bytes
from dask_sampling.plan.boxes import times, whole_chunks
from dask_sampling.plan.request import Shape, grid_shape
from dask_sampling.storage.connect import connect
from dask_sampling.storage.unfinished import MARKER
from dask_sampling.write.destination import OVERWRITE, Destination, Occupant
from dask_sampling.write.inputs import inputs_at
from dask_sampling.write.zarr_metadata import (
    COMPRESSORS,
    ArrayFormat,
    Chunking,
    consolidated,
    group_documents,
    store_documents,
)

_STAMP = {"dask_sampling": {"format_version": FORMAT_VERSION, "must_understand": False}}
_STAGING_CODECS = (*COMPRESSORS["lz4"], {"id": "crc32c"})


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
    found = origin.inventory(zarr_format=options.zarr_format, fold_case=fold_case)
    problems = list(map(str, found.skipped))
    report_unsupported(f"converted from {found.name}", problems, skip=skip_unsupported)
    _refuse_inputs(target, found)
    designs = _design_arrays(found, options)
    documents, version = _documents(found, designs, options.zarr_format), found.version()

    fingerprint = _fingerprint(version or found.name, documents)
    workspace = begin(target, fingerprint, can_resume=version is not None)
    inputs: dict[Any, Any] = {}
    staged = [_staged(each, at, workspace, verify=verify) for at, each in enumerate(designs)]
    tasks = list(group_into_tasks(part for each in staged for part in _copied_parts(each, inputs)))
    written = run_tasks("to-zarr", partial(copy_parts, workspace, verify), tasks, inputs)
    found.require_unchanged()
    publish(target, workspace, documents)

    stored: Counter[str] = Counter()
    for task in written:
        stored.update(task.stored_bytes)
    return ConversionReport(
        source=found.name,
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


def _refuse_inputs(target: Destination, found: Inventory) -> None:
    target.refuse_to_change([*found.files, *inputs_at(target.location, found.held_paths)])
    if found.are_files_known or not Occupant.at(target.location).is_finished_store:
        return
    with connect(target.location) as reader:
        roots = reader.read_whole(["zarr.json", ".zmetadata"])
    if not any(json.dumps(_STAMP)[1:-1].encode() in root for root in roots if root):
        raise TargetExistsError(
            Message(
                f"There is no telling which files the array reads, and {target.location.name()} "
                "may be one, so ",
                OVERWRITE,
                " replaces only an earlier conversion. Choose another path, or remove the store.",
            )
        )


def _design_arrays(found: Inventory, options: ConversionOptions) -> list[ArrayDesign]:
    shapes = {array.path: array.contents.values.shape for array in found.arrays}
    options.chunks.check_applies(shapes)
    options.shards.check_applies(shapes)
    measures = {
        array.path: elements.measure(array.contents.fill, strings_to_measure(array))
        for array in found.arrays
    }
    inputs: dict[Any, Any] = {}
    parts = (part for array in found.arrays for part in _measured_parts(array, inputs))
    for task in run_tasks("measure-strings", measure_parts, list(group_into_tasks(parts)), inputs):
        for path, more in task:
            measures[path] = elements.merged(measures[path], more)
    return [design(array, measures[array.path], options) for array in found.arrays]


def _documents(
    found: Inventory, designs: Sequence[ArrayDesign], zarr_format: int
) -> dict[str, bytes]:
    groups = {path: group_documents(zarr_format, own) for path, own in found.groups.items()}
    nodes = consolidated(groups | {each.array.path: each.documents for each in designs}, _STAMP)
    if found.netcdf and zarr_format == 3:
        # TensorStore refuses an array whose own document has a NaN. xarray reads the root's copy.
        nodes |= {each.array.path: without_nan(nodes[each.array.path]) for each in designs}
    return store_documents(nodes, allow_nan=found.keeps_nan)


def _measured_parts(array: FoundArray, inputs: dict[Any, Any]) -> Iterator[MeasuredPart]:
    if not (fields := strings_to_measure(array)):
        return
    contents, values = array.contents, array.contents.values
    itemsize = item_bytes(values.dtype)
    box = whole_chunks(values.shape, values.block, plan.TASK_BYTES // itemsize)
    chunking = Chunking(values.shape, box)
    tiles = plan.tiles(chunking, chunking.chunks, contents.objects_written(chunking))
    for tile, block in zip(tiles, _blocks(array, box, inputs), strict=False):
        yield MeasuredPart(array.path, values, tile.box, itemsize, fields, block=block)


def _tile_shape(each: ArrayDesign) -> Shape:
    block = each.array.contents.values.block
    return plan.tile_shape(each.form.chunking, each.itemsize, block, block_bytes())


def _copied_parts(each: ArrayDesign, inputs: dict[Any, Any]) -> Iterator[CopiedPart]:
    array, shape = each.array, _tile_shape(each)
    tiles = plan.tiles(each.form.chunking, shape, each.objects)
    readers = array.contents.values.for_boxes([tile.box for tile in tiles])
    for tile, own, block in zip(tiles, readers, _blocks(array, shape, inputs), strict=False):
        yield CopiedPart(array.path, own, tile.box, each.itemsize, each.form, tile, block=block)


def _blocks(array: FoundArray, tile: Shape, inputs: dict[Any, Any]) -> Iterator[Any]:
    """Return the key of the dask block that each tile is, and add their tasks to ``inputs``."""
    if array.computed is None:
        return itertools.repeat(None)
    graph = BlockGraph.of(array.computed.rechunk(tile, method="tasks"))
    inputs.update(graph.tasks)
    return iter(graph.keys)


def _staged(each: ArrayDesign, number: int, workspace: Workspace, *, verify: bool) -> ArrayDesign:
    """Copy an array whose chunks lie across the tiles to the scratch folder, and read it there."""
    values, form = each.array.contents.values, each.form
    room = block_bytes() // each.itemsize
    staging = plan.staging(values.shape, _tile_shape(each), values.block, room)
    if staging is None or each.objects is not None or form.dtype.kind not in "biufc":
        return each
    chunking, path = Chunking(values.shape, staging[1]), f"{workspace.scratch}/array-{number}"
    first = ArrayFormat(3, chunking, form.dtype, np.zeros((), form.dtype), _STAGING_CODECS)
    tiles = plan.tiles(chunking, times(grid_shape(*staging), chunking.chunks))
    readers = values.for_boxes([tile.box for tile in tiles])
    tasks = [
        [CopiedPart(path, own, tile.box, each.itemsize, first, tile)]
        for tile, own in zip(tiles, readers, strict=True)
    ]
    run_tasks("rearrange", partial(copy_parts, workspace, verify), tasks, {})
    with connect(workspace.location) as reader:
        source = ZarrSource.of(reader, path, MARKER, first.document)
    contents = replace(each.array.contents, values=DatasetValues(source))
    return replace(each, array=replace(each.array, contents=contents))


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

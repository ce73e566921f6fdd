"""The work that runs on dask's workers: measuring strings, and copying and verifying tiles."""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, TypeVar

import numcodecs
import numpy as np

from dask_sampling.convert import elements, plan
from dask_sampling.convert.contents import DatasetValues
from dask_sampling.convert.workspace import ObjectSizes, Workspace
from dask_sampling.errors import ArgumentError, StorageError
from dask_sampling.formats.zarr.array import ZarrSource
from dask_sampling.plan.answers import item_bytes
from dask_sampling.plan.boxes import bounded_reads, part_of, within
from dask_sampling.plan.request import Box, Request, box_shape, grid_shape
from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location, key_in
from dask_sampling.storage.unfinished import MARKER
from dask_sampling.write.rows import without_mask
from dask_sampling.write.zarr_chunks import write_objects
from dask_sampling.write.zarr_metadata import TEXT, ArrayFormat

_MOST_PARTS_IN_TASK = 64
_STRINGS_AT_ONCE = 4096
_READ_BYTES = 8 << 20
# A box of up to this many chunks is verified by zarr alone.
_CHUNKS_FOR_ZARR = 4


@dataclass(frozen=True)
class ArrayPart:
    """A box of the array at ``path``."""

    path: str
    values: DatasetValues
    box: Box
    itemsize: int
    #: For a dask array: the key of the block that is this box, and in the task that block itself.
    block: Any = field(default=None, kw_only=True)

    def read(self, box: Box) -> np.ndarray:
        if self.block is None:
            return self.values.read(box)
        return part_of(self.block, within(box, self.box))

    @property
    def nbytes(self) -> int:
        return math.prod(box_shape(self.box)) * self.itemsize


@dataclass(frozen=True)
class MeasuredPart(ArrayPart):
    fields: Sequence[str | None]


@dataclass(frozen=True)
class CopiedPart(ArrayPart):
    form: ArrayFormat
    tile: plan.Tile


@dataclass(frozen=True)
class Written:
    """How many bytes a task stored for each array, and whether an earlier call had stored them."""

    stored_bytes: Counter[str]
    resumed: bool


AnyPart = TypeVar("AnyPart", bound=ArrayPart)
Result = TypeVar("Result")


def group_into_tasks(parts: Iterable[AnyPart]) -> Iterator[list[AnyPart]]:
    """Group parts into tasks. A large part is a task of its own, and small ones share a task."""
    task: list[AnyPart] = []
    nbytes = 0
    for part in parts:
        if task and (nbytes + part.nbytes > plan.TASK_BYTES or len(task) == _MOST_PARTS_IN_TASK):
            yield task
            task, nbytes = [], 0
        task.append(part)
        nbytes += part.nbytes
    if task:
        yield task


def with_blocks(
    work: Callable[[Sequence[AnyPart]], Result], parts: Sequence[AnyPart], *blocks: Any
) -> Result:
    """Hand the parts of dask arrays their computed blocks, and do the work."""
    left = iter(blocks)
    return work(
        [p if p.block is None else replace(p, block=_checked(next(left), p)) for p in parts]
    )


def _checked(block: Any, part: ArrayPart) -> np.ndarray:
    values, dtype = np.asarray(without_mask(block)), part.values.dtype
    is_kept = np.can_cast(values.dtype, dtype)
    if values.shape != box_shape(part.box) or not is_kept:
        raise ArgumentError(
            f"The dask array declares a block of shape {box_shape(part.box)} and dtype {dtype}, "
            f"but computed one of {values.shape} and {values.dtype}. Declare what it computes."
        )
    return values


def measure_parts(parts: Sequence[MeasuredPart]) -> list[tuple[str, elements.Measures]]:
    return [(part.path, reduce(elements.merged, _measures(part))) for part in parts]


def _measures(part: MeasuredPart) -> Iterator[elements.Measures]:
    # Read few strings at a time, as their lengths are not known yet.
    for box in bounded_reads(part.box, part.values.block, _STRINGS_AT_ONCE):
        yield elements.measure(part.read(box), part.fields)


def copy_parts(workspace: Workspace, verify: bool, parts: Sequence[CopiedPart]) -> Written:
    """Write the parts and a receipt for them, unless an earlier call has done so."""
    workspace.require_open()
    boxes = [(part.path, box_shape(part.box), [at.start for at in part.box]) for part in parts]
    receipt = hashlib.sha256(json.dumps(boxes).encode()).hexdigest()[:32]
    sizes = workspace.read_receipt(receipt)
    resumed = sizes is not None and (not verify or all(_is_intact(workspace, p) for p in parts))
    if sizes is None or not resumed:
        sizes = _copy(workspace, parts, verify)
        workspace.write_receipt(receipt, sizes)
    return Written(Counter({path: sum(own.values()) for path, own in sizes.items()}), resumed)


def _read(part: CopiedPart) -> np.ndarray:
    return elements.converted(part.read(part.box), part.form.dtype)


def _copy(workspace: Workspace, parts: Sequence[CopiedPart], verify: bool) -> ObjectSizes:
    """Write the parts. The objects of small arrays are written, and read back, all together."""
    sizes: ObjectSizes = {part.path: {} for part in parts}
    held: dict[str, bytes] = {}
    small: list[tuple[CopiedPart, np.ndarray]] = []
    for part in parts:
        values, form = _read(part), part.form
        is_small = (
            form.chunking.unit == form.chunking.shape == form.chunking.chunks
            and part.nbytes <= plan.FILE_CHUNK_BYTES
        )
        write, cells = (
            held.update if is_small else workspace.write,
            part.tile.objects(form.chunking),
        )
        sizes[part.path] |= write_objects(write, part.path, form, part.box, values, cells)
        if is_small:
            small.append((part, values))
        elif verify:
            verify_box(workspace.location, part.path, form, part.box, values)
    workspace.write(held)
    if verify:
        _verify_small(workspace.location, small)
    return sizes


def _is_intact(workspace: Workspace, part: CopiedPart) -> bool:
    values = _read(part)
    try:
        verify_box(workspace.location, part.path, part.form, part.box, values)
    except StorageError:
        return False
    return True


def _verify_small(store: Location, copies: Sequence[tuple[CopiedPart, np.ndarray]]) -> None:
    """Verify arrays of one chunk each.

    Opening an array with zarr takes far longer than decoding its chunk. So zarr reads only the
    first array of each kind, and any whose chunk does not decode to the expected values here.
    """
    with connect(store) as reader:
        keys = [key_in(part.path, part.form.key((0,) * values.ndim)) for part, values in copies]
        contents = reader.read_whole(keys)
    seen = set()
    for (part, values), content in zip(copies, contents, strict=True):
        kind = part.form.dtype, values.ndim, repr(part.form.fill)
        if kind not in seen or not _decodes_to(content, part.form, values):
            verify_box(store, part.path, part.form, part.box, values)
        seen.add(kind)


def _decodes_to(content: bytes | None, form: ArrayFormat, values: np.ndarray) -> bool:
    if content is None:
        fill = form.fill
        return fill is not None and elements.identical(np.broadcast_to(fill, values.shape), values)
    codecs = form.codecs()
    if values.dtype.hasobject:
        codecs.insert(0, numcodecs.VLenUTF8() if form.dtype == TEXT else numcodecs.VLenBytes())
    try:
        decoded = reduce(lambda data, codec: codec.decode(data), reversed(codecs), content)
        found = (
            np.asarray(decoded) if values.dtype.hasobject else np.frombuffer(decoded, form.dtype)
        )
    except Exception:  # Each codec has errors of its own.
        return False
    return elements.identical(found, values.reshape(-1))


def verify_box(store: Location, path: str, form: ArrayFormat, box: Box, values: np.ndarray) -> None:
    """Raise ``StorageError`` unless the store gives these values for a box of an array.

    The code that reads them shares nothing with the writer.
    """
    with connect(store) as reader:
        # The array's metadata is not stored yet, so the marker file gives the store's version.
        stored = ZarrSource.of(reader, path, MARKER, form.document)

        def compare(part: Box, found: np.ndarray) -> None:
            if form.dtype.kind in "TO" or not found.ndim:
                # zarr gives a scalar's text in the shortest type that holds it.
                found = found.astype(values.dtype)
            if not elements.identical(found, part_of(values, within(part, box))):
                where = ", ".join(f"{span.start}:{span.stop}" for span in part)
                raise StorageError(
                    f"{store.name(path)} does not read back as it was written, in [{where}]. "
                    "Check the storage, then run the same call again."
                )

        chunks, by_zarr = form.chunking.chunks, box
        count = math.prod(grid_shape(values.shape, chunks))
        # zarr is too slow for many small chunks, so our reader checks those, and zarr the last one.
        if count > _CHUNKS_FOR_ZARR or values.nbytes > _READ_BYTES:
            by_zarr = tuple(slice(span.stop - 1, span.stop) for span in box)
            for part in bounded_reads(box, chunks, _READ_BYTES // item_bytes(values.dtype)):
                compare(part, stored.read_box(part))
        with stored.library(reader) as zarr_itself:
            compare(by_zarr, zarr_itself.read(Request.of_box(by_zarr))[0, ...])

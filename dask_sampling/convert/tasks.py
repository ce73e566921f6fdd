"""The work that runs on dask's workers: copying tiles, and measuring strings."""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeVar

import numpy as np

from dask_sampling.convert import elements, plan
from dask_sampling.convert.encoding import encode_object
from dask_sampling.convert.metadata import ArrayFormat
from dask_sampling.convert.values import Values
from dask_sampling.convert.verify import verify_box
from dask_sampling.convert.workspace import Workspace
from dask_sampling.errors import StorageError
from dask_sampling.plan.request import Box, box_shape
from dask_sampling.storage.boxes import bounded_reads, part_of, within
from dask_sampling.storage.location import key_in

_MOST_PARTS_IN_TASK = 64
_HELD_BYTES = 8 << 20
_STRINGS_AT_ONCE = 4096


@dataclass(frozen=True)
class Part:
    """A box of the array at ``path``."""

    path: str
    values: Values
    box: Box
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(box_shape(self.box)) * self.itemsize


@dataclass(frozen=True)
class MeasuredPart(Part):
    fields: Sequence[str | None]


@dataclass(frozen=True)
class CopiedPart(Part):
    form: ArrayFormat
    tile: plan.Tile


@dataclass(frozen=True)
class Written:
    """The stored bytes of one task by array, and whether an earlier call had written them."""

    stored_bytes: Counter[str]
    resumed: bool


AnyPart = TypeVar("AnyPart", bound=Part)


def in_tasks(parts: Iterable[AnyPart]) -> Iterator[list[AnyPart]]:
    """Give a large part a task of its own, and let small ones share."""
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


def measure_parts(parts: Sequence[MeasuredPart]) -> list[tuple[str, elements.Measures]]:
    return [(part.path, reduce(elements.merged, _measures(part))) for part in parts]


def _measures(part: MeasuredPart) -> Iterator[elements.Measures]:
    # Few at a time, as nothing yet tells how long the strings are.
    for box in bounded_reads(part.box, part.values.block, _STRINGS_AT_ONCE):
        yield elements.measure(part.values.read(box), part.fields)


def copy_parts(workspace: Workspace, verify: bool, parts: Sequence[CopiedPart]) -> Written:
    """Write the parts' objects, unless a receipt shows that they are there, and leave a receipt."""
    workspace.require_open()
    boxes = [(part.path, box_shape(part.box), [at.start for at in part.box]) for part in parts]
    receipt = hashlib.sha256(json.dumps(boxes).encode()).hexdigest()[:32]
    sizes = workspace.redeem(receipt)
    resumed = sizes is not None and (not verify or all(_is_intact(workspace, p) for p in parts))
    if sizes is None or not resumed:
        sizes = {part.path: {} for part in parts}
        for part in parts:
            sizes[part.path] |= _copy(workspace, part, verify)
        workspace.leave_receipt(receipt, sizes)
    return Written(Counter({path: sum(own.values()) for path, own in sizes.items()}), resumed)


def _read(part: CopiedPart) -> np.ndarray:
    return elements.converted(part.values.read(part.box), part.form.dtype)


def _copy(workspace: Workspace, part: CopiedPart, verify: bool) -> dict[str, int]:
    """Return the size of each object written, by key."""
    values, form = _read(part), part.form
    sizes: dict[str, int] = {}
    held: dict[str, bytes] = {}
    held_bytes = 0
    for cell in part.tile.objects(form.grid):
        own = within(form.grid.box_of(cell), part.box)
        content = encode_object(part_of(values, own), form)
        if content is not None:
            key = key_in(part.path, form.key(cell))
            held[key], sizes[key] = content, len(content)
            held_bytes += len(content)
        # Small objects are written together, which hides the latency of an object store.
        if held_bytes > _HELD_BYTES:
            workspace.write(held)
            held, held_bytes = {}, 0
    workspace.write(held)
    if verify:
        verify_box(workspace.location, part.path, form, part.box, values)
    return sizes


def _is_intact(workspace: Workspace, part: CopiedPart) -> bool:
    values = _read(part)
    try:
        verify_box(workspace.location, part.path, part.form, part.box, values)
    except StorageError:
        return False
    return True

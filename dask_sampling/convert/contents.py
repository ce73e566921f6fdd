"""The values of an array that is being copied, read in bounded memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dask_sampling.convert import elements, plan
from dask_sampling.plan.answers import item_bytes
from dask_sampling.plan.boxes import bounded_reads, part_of, within
from dask_sampling.plan.request import Box, Ints, Request, Shape, box_shape
from dask_sampling.sources.source import ArraySource
from dask_sampling.sources.stored import StoredSource
from dask_sampling.write.zarr_metadata import Chunking

_READ_BYTES = 16 << 20


@dataclass(frozen=True)
class Gaps:
    """For a dataset whose unwritten chunks cannot be read: the written ones, and the fill value."""

    written: frozenset[Shape]
    fill: np.ndarray

    def is_unwritten(self, box: Box, chunks: Shape) -> bool:
        cell = tuple(part.start // chunk for part, chunk in zip(box, chunks, strict=True))
        return cell not in self.written


@dataclass(frozen=True)
class Padding:
    """The shape to which a dataset is extended, and the value of the added items."""

    shape: Shape
    fill: np.ndarray


@dataclass(frozen=True)
class DatasetValues:
    """The values of one array of the target. Those of a tiny dataset are already in memory."""

    source: ArraySource | np.ndarray
    #: The names that lead to a field of a compound type. A field that is an array adds its axes.
    fields: tuple[str, ...] = ()
    gaps: Gaps | None = None
    padding: Padding | None = None

    @property
    def dtype(self) -> np.dtype:
        return self._no_items().dtype

    @property
    def shape(self) -> Shape:
        return (*(self.padding or self.source).shape, *self._no_items().shape[1:])

    @property
    def block(self) -> Shape:
        """The shape of the block that must be decoded to read any one value in it."""
        source = self.source
        if isinstance(source, np.ndarray):
            return (1,) * len(self.shape)
        return (*source.block_unit(), *self.shape[len(source.shape) :])

    def field(self, name: str) -> DatasetValues:
        return replace(self, fields=(*self.fields, name))

    def pick(self, items: np.ndarray) -> np.ndarray:
        """Return this array's field from the dataset's records."""
        for name in self.fields:
            items = items[name]
        return items

    def for_boxes(self, boxes: Sequence[Box]) -> list[DatasetValues]:
        """Return a reader for each box. A remote chunk index is read here, and not in each task."""
        source = self.source
        if not (isinstance(source, StoredSource) and source.address.location.remote):
            return [self] * len(boxes)
        stored = [self._stored_part(box)[: len(source.shape)] for box in boxes]
        fitted = iter(source.for_tasks([Request.of_box(box) for box in stored if _has_items(box)]))
        return [replace(self, source=next(fitted)) if _has_items(box) else self for box in stored]

    def read(self, box: Box) -> np.ndarray:
        stored = self._stored_part(box)
        if self.padding is None or stored == box:
            return self._read_stored(box)
        out = np.empty(box_shape(box), self.dtype)
        out[...] = self.pick(self.padding.fill)
        if _has_items(stored):
            out[within(stored, box)] = self._read_stored(stored)
        return out

    def _stored_part(self, box: Box) -> Box:
        ends = self.source.shape
        cut = [slice(min(at.start, n), min(at.stop, n)) for at, n in zip(box, ends, strict=False)]
        return (*cut, *box[len(ends) :])

    def _read_stored(self, box: Box) -> np.ndarray:
        source = self.source
        if isinstance(source, np.ndarray):
            return part_of(self.pick(source), box)
        ndim = len(source.shape)
        outer, inner = box[:ndim], (slice(None),) * ndim + box[ndim:]
        # A source decodes all the chunks that a box touches, which can be far more than the box.
        room = 0 if self.gaps else _READ_BYTES // item_bytes(source.dtype)
        parts = list(bounded_reads(outer, source.block_unit(), room))
        if len(parts) == 1 and not self.gaps:
            return self.pick(source.read_box(outer))[inner]
        out = np.empty(box_shape(box), self.dtype)
        for part in parts:
            if self.gaps and self.gaps.is_unwritten(part, source.chunks):
                out[within(part, outer)] = self.gaps.fill
            else:
                out[within(part, outer)] = self.pick(source.read_box(part))[inner]
        return out

    def _no_items(self) -> np.ndarray:
        return self.pick(np.empty(0, self.source.dtype))


def _has_items(box: Box) -> bool:
    return 0 not in box_shape(box)


@dataclass(frozen=True)
class Contents:
    """A dataset, or one field of it."""

    values: DatasetValues
    #: ``None`` for a dataset that has no chunks.
    chunks: Shape | None
    #: What is read where nothing was written.
    fill: np.ndarray
    #: The grid position of each written chunk, one in each row, or ``None`` to read everything.
    written: Ints | None
    #: The shards of a Zarr array. ``written`` then counts those.
    shards: Shape | None = None

    def objects_written(self, chunking: Chunking) -> Ints | None:
        """Return the stored objects that hold written values, or ``None`` for all."""
        if self.written is None:
            return None
        return plan.objects_touched(
            chunking, self.shards or self.chunks or chunking.shape, self.written
        )

    def field(self, name: str) -> Contents:
        values = self.values.field(name)
        added = values.shape[len(self.values.shape) :]
        fill, written = self.fill[name], self.written
        if written is not None:
            written = np.pad(written, ((0, 0), (0, len(added))))
        if added:
            # Zarr's fill value is one item, not an array of them.
            blank = elements.blank(values.dtype)
            if not elements.identical(fill, np.broadcast_to(blank, fill.shape)):
                written = None
            fill = blank
        chunks = None if self.chunks is None else (*self.chunks, *added)
        return replace(self, values=values, chunks=chunks, fill=fill, written=written)

"""Reads boxes of a dataset, or of one field of it, in bounded memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dask_sampling.formats.source import ArraySource, item_bytes
from dask_sampling.formats.stored import StoredSource
from dask_sampling.plan.request import Box, Points, Shape, box_shape
from dask_sampling.storage.boxes import bounded_reads, part_of, within

_READ_BYTES = 16 << 20


@dataclass(frozen=True)
class Gaps:
    """Which chunks were written, and the item of the others, for a reader that must skip those."""

    written: frozenset[Shape]
    fill: np.ndarray

    def hold(self, box: Box, chunks: Shape) -> bool:
        cell = tuple(part.start // chunk for part, chunk in zip(box, chunks, strict=True))
        return cell not in self.written


@dataclass(frozen=True)
class Values:
    """The values of one array to be. A scalar's, or an empty dataset's, are at hand."""

    source: ArraySource | np.ndarray
    #: The way to a field of a compound type. A field that is an array adds its axes.
    fields: tuple[str, ...] = ()
    gaps: Gaps | None = None

    @property
    def dtype(self) -> np.dtype:
        return self._sample().dtype

    @property
    def shape(self) -> Shape:
        return (*self.source.shape, *self._sample().shape[1:])

    @property
    def block(self) -> Shape:
        """The box that is decoded for the sake of any one value in it."""
        source = self.source
        if isinstance(source, np.ndarray):
            return (1,) * len(self.shape)
        return (*source.block_unit(), *self.shape[len(source.shape) :])

    def field(self, name: str) -> Values:
        return replace(self, fields=(*self.fields, name))

    def pick(self, items: np.ndarray) -> np.ndarray:
        """Return this field of whole items."""
        for name in self.fields:
            items = items[name]
        return items

    def for_boxes(self, boxes: Sequence[Box]) -> list[Values]:
        """Return what the reader of each box carries: a remote index is looked up here, once."""
        source = self.source
        if not (isinstance(source, StoredSource) and source.address.location.remote):
            return [self] * len(boxes)
        step = source.chunks[0]
        shares = [
            Points.along(0, np.arange(box[0].start // step * step, box[0].stop, step))
            for box in boxes
        ]
        return [replace(self, source=fitted) for fitted in source.for_tasks(shares)]

    def read(self, box: Box) -> np.ndarray:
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
            if self.gaps and self.gaps.hold(part, source.chunks):
                out[within(part, outer)] = self.gaps.fill
            else:
                out[within(part, outer)] = self.pick(source.read_box(part))[inner]
        return out

    def _sample(self) -> np.ndarray:
        return self.pick(np.empty(0, self.source.dtype))

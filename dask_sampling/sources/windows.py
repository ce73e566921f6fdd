"""A view that gives, for every position of an array, the window or patch around it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.format import drop_metadata
from numpy.lib.stride_tricks import sliding_window_view

from dask_sampling.errors import RowIndexError
from dask_sampling.plan.answers import Block, dense
from dask_sampling.plan.request import Request, Shape, replaced
from dask_sampling.sources.joined import Joined
from dask_sampling.sources.memory import MOST_BLOCKS
from dask_sampling.sources.source import ArraySource, Ask, Split, View
from dask_sampling.sources.steps import Constant


class Windows(View):
    """The windows of a source, which is padded so that each window is a box inside it."""

    step = "windows"

    def __init__(
        self,
        source: ArraySource,
        axes: tuple[int, ...],
        sizes: Sequence[int],
        befores: Sequence[int],
        fill: np.ndarray,
    ) -> None:
        window, self.unpadded, self._shifts = source.shape, source, []
        for axis, size, before in zip(axes, sizes, befores, strict=True):
            window = replaced(window, axis, size)
            front, back = max(before, 0), max(size - before - 1, 0)
            margins = [Constant(replaced(source.shape, axis, n), fill) for n in (front, back)]
            source = Joined([margins[0], source, margins[1]], axis)
            self._shifts.append(front - before)
        self.sources, self.axes, self.dtype = [source], axes, source.dtype
        self.n_position_axes = len(axes)
        self.shape = (*(self.unpadded.shape[axis] for axis in axes), *window)
        self.chunks = (*(self.unpadded.chunks[axis] for axis in axes), *(max(n, 1) for n in window))

    def facts(self) -> object:
        return self.axes, self.shape, self._shifts

    def split(self, request: Request) -> Split:
        count = len(self.axes)
        boxes = Request(request.starts[count:], request.size[count:])
        for place, (axis, shift) in enumerate(zip(self.axes, self._shifts, strict=True)):
            start = boxes.starts[axis] + request.starts[place] + shift
            boxes = boxes.along(axis, start, boxes.size[axis] + request.size[place] - 1)
        combine = partial(_slide, self.axes, boxes.size, request.size[count:])
        return Split(combine, [Ask(self.sources[0], boxes)])

    def empty(self, shape: Shape) -> Block:
        return super().empty(shape) if self.unpadded.sparse else self.unpadded.empty(shape)

    def decoded_unit(self) -> Shape | None:
        unit = self.unpadded.decoded_unit()
        return unit and (
            *(unit[axis] for axis in self.axes),
            *map(min, unit, self.chunks[len(self.axes) :]),
        )

    def block_unit(self) -> Shape:
        count = len(self.axes)
        positions = (max(1, -(-length // MOST_BLOCKS)) for length in self.shape[:count])
        # The windows of a block share their memory, so cutting them would save nothing.
        window = (max(n, 1) if at in self.axes else 1 for at, n in enumerate(self.shape[count:]))
        return (*positions, *window)


def _slide(axes: tuple[int, ...], size: Shape, window: Shape, boxes: Block) -> Block:
    """Turn boxes into the windows at each of their positions."""
    values = dense(boxes, size)
    for place, axis in enumerate(axes, 1):
        at, length = place + axis, window[axis]
        if size[axis] == length:
            values = np.expand_dims(values, at)
        elif type(values) is np.ndarray and (values.dtype == object or not values.dtype.hasobject):
            # NumPy cannot stride over records whose fields carry h5py's metadata.
            slid = sliding_window_view(values.view(drop_metadata(values.dtype)), length, at)
            values = np.moveaxis(slid.view(values.dtype), -1, at + 1)
        else:  # Strides would lose a mask, and fail for NumPy's strings and records of objects.
            steps = np.add.outer(np.arange(size[axis] - length + 1), np.arange(length))
            values = values.take(steps, at)
        values = np.moveaxis(values, at, place)
    return values


def refuse_wrapping(indices: Any, source: ArraySource, axis: int) -> None:
    """Refuse a negative window position, which would wrap round to the end of the array."""
    given = np.asarray(indices)
    if given.dtype.kind != "i" or given.min(initial=0) >= 0:
        return
    for view in source.behind():
        # Later steps may have moved the axes. So an axis counts as lying inside the window only if
        # its length matches a window axis and no position axis.
        count = view.n_position_axes
        if count and source.shape[axis] not in {*view.shape[count:]} - {*view.shape[:count]}:
            raise RowIndexError(
                f"The position {given.min()} lies before the start of the array, and would give a "
                "window from its end. Drop the negative positions, or add the length to them."
            )

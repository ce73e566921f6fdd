"""Runs a sample's read tasks on threads that write straight into the array that is returned.

Joining the tasks' answers afterwards would take twice the memory, and one core for every byte.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from dask.task_spec import Task

from dask_sampling.formats.source import Ask, read_latest
from dask_sampling.graph.reads import Reads
from dask_sampling.graph.tasks import Result, common_versions
from dask_sampling.plan.request import Ints, Shape
from dask_sampling.storage.reader import metered

# Boxes that are repeated are copied this much at a time.
_COPY_BYTES = 8 << 20


@dataclass(frozen=True, repr=False)
class InPlace:
    """The reads of a sample that is one stored array's boxes, with nothing done to them."""

    name: str
    reads: Reads
    #: Where each box of the sample is among those that the reads were asked for, if not in order.
    inverse: Ints | None
    shape: Shape
    axis: int

    def __call__(self, get: Callable[..., Any]) -> np.ndarray:
        (demand,), asks = self.reads.demands, [ask for (ask,) in self.reads.tasks]
        out, inverse = np.empty(self.shape, demand.leaf.dtype), demand.inverse
        if self.inverse is not None:
            inverse = self.inverse if inverse is None else inverse[self.inverse]
        room = _Room.of(np.moveaxis(out, self.axis, 0), inverse)
        firsts = accumulate((len(ask.request) for ask in asks), initial=0)
        tasks = [
            Task((self.name, first), room.fill, ask, first)
            for ask, first in zip(asks, firsts, strict=False)
        ]
        common_versions(get({task.key: task for task in tasks}, [task.key for task in tasks]))
        return out


@dataclass(frozen=True, repr=False)
class _Room:
    """Row ``places[i]`` of ``rows`` is for box ``boxes[i]``. Without these, they are in order."""

    rows: np.ndarray
    places: Ints | None = None
    boxes: Ints | None = None

    @classmethod
    def of(cls, rows: np.ndarray, inverse: Ints | None) -> _Room:
        if inverse is None:
            return cls(rows)
        places = np.argsort(inverse)
        return cls(rows, places, inverse[places])

    def fill(self, ask: Ask, first: int) -> Result:
        """Read the boxes from ``first`` on."""
        request, own = ask.request, self.rows[first : first + len(ask.request)]
        if self.places is None and own.flags.c_contiguous:
            request = replace(request, room=own.reshape(request.shape))
        with metered() as meter:
            values = read_latest(ask.source, request)
        if values is not request.room:
            self._put(values.reshape(-1, *self.rows.shape[1:]), first)
        return Result((), meter.versions)

    def _put(self, values: np.ndarray, first: int) -> None:
        if self.places is None or self.boxes is None:
            self.rows[first : first + len(values)] = values
            return
        low, high = self.boxes.searchsorted((first, first + len(values))).tolist()
        if high - low == len(values):
            self.rows[self.places[low:high]] = values
            return
        step = 1 + _COPY_BYTES // max(1, values[:1].nbytes)
        for start in range(low, high, step):
            some = slice(start, min(start + step, high))
            self.rows[self.places[some]] = values[self.boxes[some] - first]

"""Reads many batches at a time: one such stretch ahead of the loop, unless the loop only waits."""

from __future__ import annotations

import math
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from dask_sampling.batches.background import Background, live_scheduler
from dask_sampling.batches.cache import HeldRows, RowCache, row_bytes
from dask_sampling.batches.schedule import Run
from dask_sampling.choose.draw import Rows
from dask_sampling.graph.dask_compat import block_bytes
from dask_sampling.graph.sharing import unit_along
from dask_sampling.interop.mappings import Member, Members
from dask_sampling.plan.request import Ints
from dask_sampling.sources.source import ArraySource

#: A batch's arrays and tables by name, and its rows.
Batch = tuple[dict[Any, Any], Rows]

# A short first stretch lets the loop start soon, and tells the size of a row.
_FIRST_BATCHES = 2
_GROWTH = 16
_MOST_ROWS = 1 << 18
# Kept rows and new ones are put together in this many pieces of a stretch.
_PIECES = 32


@dataclass(frozen=True)
class _Stretch:
    """The rows of consecutive batches, where each is in ``held``, and how many were read."""

    drawn: Rows
    #: Where each batch ends among the rows.
    ends: Ints
    held: HeldRows
    places: Ints
    n_read: int
    seconds: float


class _Pace:
    """Sizes the stretches. Two share the room, or one has it all and is read while the loop waits.

    The second is faster where a longer stretch decodes few more chunks, and the loop is quick.
    """

    def __init__(self, arrays: Members, run: Run, room: int) -> None:
        members, self._size, self._room = arrays.by_name.values(), run.batch_size, room // 2
        self._n_chunks = _n_chunks(max(members, key=_expected_bytes)) if members else math.inf
        #: How many new rows fit in half the room.
        self.fitting = max(self._room // max(sum(map(_expected_bytes, members)), 1), self._size)
        self._rows_a_read, self._most = 1.0, _MOST_ROWS
        if not run.is_drawn or any(each.content.dtype.hasobject for each in members):
            self._most = _FIRST_BATCHES * self._size
        self._chunk_seconds = self._row_seconds = 0.0

    def next(self, *, is_alone: bool) -> tuple[int, int]:
        """Return how many batches the next stretch aims for, and how many new rows it may have."""
        fitting = self.fitting * (2 if is_alone else 1)
        return self._batches_of(min(int(fitting * self._rows_a_read), self._most)), fitting

    def follow_reading(self, stretch: _Stretch) -> None:
        if stretch.n_read:
            self.fitting = max(self._room // row_bytes(stretch.held.parts[-1]), self._size)
            self._chunk_seconds = stretch.seconds / self._touched(stretch.n_read)
        # Rows that repeat or are kept take no room, so a stretch may be that much longer.
        self._rows_a_read = len(stretch.places) / max(stretch.n_read, 1)
        grown = len(stretch.places) * _GROWTH
        # With more rows than there are chunks, a short stretch would cost as much as a full one.
        self._most = _MOST_ROWS if grown > self._n_chunks else grown

    def follow_loop(self, stretch: _Stretch, seconds: float) -> None:
        self._row_seconds = seconds / len(stretch.places)

    @property
    def is_quicker_alone(self) -> bool:
        short, long = (min(n * self.fitting, self._most / self._rows_a_read) for n in (1, 2))
        saved = self._touched(short) - self._touched(long) * short / long
        looping = short * self._rows_a_read * self._row_seconds
        return saved > self._touched(short) / 8 and saved * self._chunk_seconds > looping

    def _touched(self, rows: float) -> float:
        chunks = self._n_chunks
        return rows if chunks == math.inf else -chunks * math.expm1(-rows / chunks)

    def _batches_of(self, rows: int) -> int:
        return max(min(rows, _MOST_ROWS) // self._size, 1)


def read_batches(members: Members, run: Run) -> Generator[Batch, None, None]:
    """Yield the batches of a run."""
    arrays, room, size = _arrays(members), block_bytes(), run.batch_size
    keep, pace, left = RowCache(run.sizes, run.laps, room), _Pace(arrays, run, room), run.numbers
    with closing(Background()) as background:

        def start(*, is_alone: bool = False) -> Future[_Stretch]:
            count, fitting = pace.next(is_alone=is_alone)
            return _start(background, arrays, keep, *run.rows_of(left[:count]), fitting)

        ahead = None
        while left:
            stretch = background.result(ahead or start(is_alone=pace.is_quicker_alone))
            left = left[len(stretch.ends) :]
            pace.follow_reading(stretch)
            ahead = start() if left and not pace.is_quicker_alone else None
            began = time.perf_counter()
            yield from _cut(members, stretch, max(pace.fitting // size // _PIECES, 1))
            pace.follow_loop(stretch, time.perf_counter() - began)
            del stretch  # before the next one takes its room


def _start(
    background: Background, arrays: Members, keep: RowCache, drawn: Rows, ends: Ints, fitting: int
) -> Future[_Stretch]:
    """Begin to read the longest run of batches that needs no more than ``fitting`` new rows."""
    began = time.perf_counter()
    distinct, first, inverse = np.unique(drawn.rows, return_index=True, return_inverse=True)
    places = keep.find(distinct)
    is_new = places < 0
    if is_new.sum() > fitting:
        ends = ends[ends <= np.partition(first[is_new], fitting)[fitting]]
        stop = ends[-1]
        drawn, inverse = _within(drawn, slice(stop)), inverse[:stop]
        is_new &= first < stop
    new = drawn[first[is_new]]
    places[is_new] = np.arange(len(new.rows)) + len(keep.held)
    with live_scheduler():
        lazy = arrays.take(new.rows, first=True) if len(new.rows) else {}

    def stretch(values: Sequence[Any]) -> _Stretch:
        read = dict(zip(lazy, values, strict=True))
        held = keep.held.plus(read, len(new.rows))
        keep.offer(new, read)
        return _Stretch(
            drawn, ends, held, places[inverse], len(new.rows), time.perf_counter() - began
        )

    return background.start(list(lazy.values()), stretch)


def _cut(members: Members, stretch: _Stretch, together: int) -> Iterator[Batch]:
    edges = [0, *stretch.ends.tolist()]
    for first in range(0, len(stretch.ends), together):
        own = edges[first : first + together + 1]
        blocks, places = stretch.held.together(stretch.places[own[0] : own[-1]])
        for start, stop in pairwise(own):
            drawn = _within(stretch.drawn, slice(start, stop))
            values = {
                name: each.content.take(drawn.rows)
                if each.is_table
                else blocks[name][places[start - own[0] : stop - own[0]]]
                for name, each in members.by_name.items()
            }
            yield values, drawn


def _within(drawn: Rows, part: slice) -> Rows:
    return Rows(drawn.rows[part], drawn.cluster[part])


def _arrays(members: Members) -> Members:
    arrays = {name: each for name, each in members.by_name.items() if not each.is_table}
    return replace(members, by_name=arrays)


def dense_row_bytes(members: Members) -> int:
    """Return the size of a row of the dense arrays. That of a sparse one is only a guess."""
    return sum(
        _expected_bytes(each)
        for each in _arrays(members).by_name.values()
        if isinstance(each.content.empty((0,) * len(each.content.shape)), np.ndarray)
    )


def _expected_bytes(member: Member) -> int:
    source: ArraySource = member.content
    return source.nbytes(tuple(1 if at in member.axes else n for at, n in enumerate(source.shape)))


def _n_chunks(member: Member) -> float:
    """Return how many chunks the rows lie in, if those are decoded whole."""
    unit = unit_along(member.content, member.axes)
    return math.prod(member.sampled.shape) / math.prod(unit) if unit else math.inf

"""Reads a stretch of many consecutive batches at once, and cuts it into those batches."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from dask_sampling.batches.background import Background
from dask_sampling.batches.cache import HeldRows, RowCache, row_bytes
from dask_sampling.batches.schedule import Run
from dask_sampling.batches.tables import TableRows, unwrapped
from dask_sampling.choose.draw import Rows
from dask_sampling.graph.dask_compat import block_bytes
from dask_sampling.graph.sharing import unit_along
from dask_sampling.graph.threads import live_scheduler
from dask_sampling.interop.mappings import Member, Members
from dask_sampling.plan.request import Ints
from dask_sampling.sources.source import ArraySource

#: A batch's arrays and tables by name, and its rows.
Batch = tuple[dict[Any, Any], Rows]

# A short first stretch lets the loop start soon, and shows how large a row is.
_FIRST_BATCHES = 2
# A stretch is at most this many times as long as the one before it.
_GROWTH = 16
_MOST_ROWS = 1 << 18
# Joining cached rows with new ones copies them, so it is done for 1/64 of the budget at a time.
_JOINED_FRACTION = 64
# What a row of a table is taken to weigh, until some have been read.
_TABLE_ROW_BYTES = 1 << 10


@dataclass(frozen=True)
class _Stretch:
    """The rows of consecutive batches, and their values."""

    drawn: Rows
    #: Where each batch ends among the rows.
    ends: Ints
    held: HeldRows
    #: Where each row is in ``held``.
    places: Ints
    #: How many distinct rows had to be read, as they were not in the cache.
    n_read: int


def read_batches(members: Members, run: Run) -> Generator[Batch, None, None]:
    """Yield the batches of a run.

    Two stretches share the memory budget, so that one is read while the loop uses the other. But
    where a stretch decodes most chunks whatever its length, one takes the whole budget, and is read
    while the loop waits.
    """
    arrays, budget, size = _arrays(members), block_bytes(), run.batch_size
    cache, n_chunks, left = RowCache(run.sizes, run.laps, budget), _n_chunks(arrays), run.numbers
    rows_in_budget = budget // max(sum(map(_expected_bytes, arrays.by_name.values())), 1)
    has_objects = any(
        each.is_table or each.content.dtype.hasobject for each in arrays.by_name.values()
    )
    with closing(Background()) as background:

        def start(n_rows: int, most_read: int) -> Future[_Stretch]:
            count = max(min(n_rows, _MOST_ROWS) // size, 1)
            rows = run.rows_of(left[:count])
            return _start(background, arrays, cache, *rows, max(most_read, size))

        most_read, reading = rows_in_budget // 2, None
        # The rows of a Selection may have been drawn to share chunks, so they are read together.
        starts_full = run.is_drawn and not has_objects
        n_rows = most_read if starts_full else min(most_read, _FIRST_BATCHES * size)
        while left:
            stretch = background.result(reading or start(n_rows, most_read))
            left = left[len(stretch.ends) :]
            if stretch.n_read:
                rows_in_budget = budget // row_bytes(stretch.held.parts[-1])
            reads_ahead = not n_chunks < rows_in_budget < 2 * _MOST_ROWS
            most_read = rows_in_budget // 2 if reads_ahead else rows_in_budget
            n_rows = _next_length(stretch, most_read, n_chunks)
            reading = start(n_rows, most_read) if left and reads_ahead else None
            yield from _cut(members, stretch, max(rows_in_budget // _JOINED_FRACTION // size, 1))
            del stretch  # Frees its memory before the next one is read.


def _next_length(last: _Stretch, most_read: int, n_chunks: float) -> int:
    """Return how many rows the stretch after ``last`` should have."""
    # Rows that repeat or are cached take no more memory, so a stretch may be that much longer.
    full = most_read * len(last.places) // max(last.n_read, 1)
    grown = len(last.places) * _GROWTH
    # With more rows than there are chunks, a short stretch would cost as much as a full one.
    return full if grown > n_chunks else min(full, grown)


def _start(
    background: Background,
    arrays: Members,
    cache: RowCache,
    drawn: Rows,
    ends: Ints,
    most_read: int,
) -> Future[_Stretch]:
    """Begin to read as many of these batches as need no more than ``most_read`` new rows."""
    distinct, first, inverse = np.unique(drawn.rows, return_index=True, return_inverse=True)
    places = cache.find(distinct)
    is_new = places < 0
    if is_new.sum() > most_read:
        ends = ends[ends <= np.partition(first[is_new], most_read)[most_read]]
        stop = ends[-1]
        drawn, inverse = _within(drawn, slice(stop)), inverse[:stop]
        is_new &= first < stop
    new = drawn[first[is_new]]
    places[is_new] = np.arange(len(new.rows)) + len(cache.held)
    with live_scheduler():
        lazy = arrays.lazy(new.rows) if len(new.rows) else {}

    def stretch(values: Sequence[Any]) -> _Stretch:
        read = {
            name: TableRows(each) if arrays.by_name[name].is_table else each
            for name, each in zip(lazy, values, strict=True)
        }
        held = cache.held.plus(read, len(new.rows))
        cache.offer(new, read)
        return _Stretch(drawn, ends, held, places[inverse], len(new.rows))

    return background.start(list(lazy.values()), stretch)


def _cut(members: Members, stretch: _Stretch, at_once: int) -> Iterator[Batch]:
    """Yield the batches of a stretch, gathering the rows of ``at_once`` of them at a time."""
    edges = [0, *stretch.ends.tolist()]
    for first in range(0, len(stretch.ends), at_once):
        own = edges[first : first + at_once + 1]
        blocks, places = stretch.held.gather(stretch.places[own[0] : own[-1]])
        for start, stop in pairwise(own):
            drawn = _within(stretch.drawn, slice(start, stop))
            values = {
                name: unwrapped(blocks[name][places[start - own[0] : stop - own[0]]])
                if name in blocks
                else each.content.take(drawn.rows)
                for name, each in members.by_name.items()
            }
            yield values, drawn


def _within(drawn: Rows, part: slice) -> Rows:
    return Rows(drawn.rows[part], drawn.cluster[part])


def _arrays(members: Members) -> Members:
    """Return the members that are read ahead, which are all but the tables in memory."""
    arrays = {
        name: each
        for name, each in members.by_name.items()
        if not (each.is_table and each.content.is_in_memory)
    }
    return replace(members, by_name=arrays)


def dense_row_bytes(members: Members) -> int:
    """Return the size of a row of the dense arrays. Sparse rows have no known size."""
    return sum(
        _expected_bytes(each)
        for each in _arrays(members).by_name.values()
        if not each.is_table
        and isinstance(each.content.empty((0,) * len(each.content.shape)), np.ndarray)
    )


def _expected_bytes(member: Member) -> int:
    if member.is_table:
        return _TABLE_ROW_BYTES
    source: ArraySource = member.content
    return source.nbytes(tuple(1 if at in member.axes else n for at, n in enumerate(source.shape)))


def _n_chunks(arrays: Members) -> float:
    """Count the chunks along the largest array's rows. Infinity means that rows are read singly."""
    if not arrays.by_name:
        return math.inf
    member = max(arrays.by_name.values(), key=_expected_bytes)
    if member.is_table:
        rows = member.content.decoded_rows()
        return len(member.content) / rows if rows else math.inf
    unit = unit_along(member.content, member.axes)
    return math.prod(member.sampled.shape) / math.prod(unit) if unit else math.inf

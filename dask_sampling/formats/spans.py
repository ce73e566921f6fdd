"""Stretches of a 1-D array that differ in length, such as the rows of a sparse matrix."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dask_sampling.plan.request import Box, Ints, concatenated_ranges, run_bounds

_WIDEST_WINDOW = 4096


@dataclass(frozen=True)
class Spans:
    """Ascending, disjoint and non-empty stretches. Reading gives their values end to end."""

    starts: Ints
    stops: Ints

    @classmethod
    def joined(cls, starts: Ints, stops: Ints) -> Spans:
        """Drop the empty ones of ascending stretches, and join those that touch."""
        starts, stops = starts[stops > starts], stops[stops > starts]
        apart = np.ones(len(starts) + 1, bool)
        apart[1:-1] = starts[1:] > stops[:-1]
        return cls(starts[apart[:-1]], stops[apart[1:]])

    @property
    def size(self) -> int:
        return int((self.stops - self.starts).sum())

    def cut(self, chunk: int) -> Spans:
        """Cut the spans wherever they pass from one chunk into the next."""
        first = self.starts // chunk
        counts = (self.stops - 1) // chunk - first + 1
        edges = concatenated_ranges(first, counts) * chunk
        return Spans(
            np.maximum(edges, np.repeat(self.starts, counts)),
            np.minimum(edges + chunk, np.repeat(self.stops, counts)),
        )

    def read_by_boxes(
        self, read_box: Callable[[Box], np.ndarray], chunk: int, dtype: np.dtype
    ) -> np.ndarray:
        """Read the spans with one call for each chunk that they touch, in ascending order."""
        out, filled, pieces = np.empty(self.size, dtype), 0, self.cut(chunk)
        for low, high in pairwise(run_bounds(pieces.starts // chunk).tolist()):
            starts, stops = pieces.starts[low:high], pieces.stops[low:high]
            values = read_box((slice(int(starts[0]), int(stops[-1])),))
            if len(starts) > 1:
                values = values[concatenated_ranges(starts - starts[0], stops - starts)]
            out[filled : filled + len(values)] = values
            filled += len(values)
        return out


@dataclass(frozen=True)
class Windows:
    """Equally wide windows that cover spans, as decoders read only runs of one length.

    Window ``i`` begins ``offset[i]`` items into chunk ``cell[i]``, and of its items those from
    ``low[i]`` to ``high[i]`` are wanted.
    """

    width: int
    cell: Ints
    offset: Ints
    low: Ints
    high: Ints

    @classmethod
    def covering(cls, spans: Spans, chunk: int) -> Windows:
        pieces = spans.cut(chunk)
        width = min(-(-spans.size // len(pieces.starts)), _WIDEST_WINDOW)
        counts = -((pieces.starts - pieces.stops) // width)
        begins, ends = np.repeat(pieces.starts, counts), np.repeat(pieces.stops, counts)
        wanted = begins + concatenated_ranges(np.zeros_like(counts), counts) * width
        cell = begins // chunk
        # A last window moves back into its own span, and none leaves its chunk.
        start = np.minimum(wanted, np.maximum(ends - width, begins))
        start = np.minimum(start, (cell + 1) * chunk - width)
        high = np.minimum(wanted + width, ends) - start
        return cls(width, cell, start - cell * chunk, wanted - start, high)

    def wanted(self, values: np.ndarray) -> np.ndarray:
        """Return the spans' values, given those of the windows, one window a row."""
        stretches = np.column_stack([self.low, self.high - self.low, self.width - self.high])
        is_wanted = np.repeat(np.tile([False, True, False], len(self.low)), stretches.ravel())
        picked: np.ndarray = values.ravel()[is_wanted]
        return picked

"""The data's chunks, as a regular grid over the labels."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.errors import Argument, ArgumentError, ArgumentTypeError, Message

# The most labels in one chunk, because they must all be in memory at once.
_MOST_LABELS = 1 << 27


@dataclass(frozen=True)
class SharedChunks:
    """Labels of ``shape`` in chunks of shape ``chunk``, which are numbered in C order."""

    shape: tuple[int, ...]
    chunk: tuple[int, ...]

    @classmethod
    def checked(cls, given: object, shape: tuple[int, ...]) -> SharedChunks:
        """Check ``share_chunks``. One length is enough if only one axis is longer than 1."""
        lengths = _checked_lengths(given)
        if len(lengths) == 1 and sum(length != 1 for length in shape) <= 1:
            long_axis = next((axis for axis, length in enumerate(shape) if length != 1), 0)
            lengths = tuple(lengths[0] if axis == long_axis else 1 for axis in range(len(shape)))
        if len(lengths) != len(shape):
            raise ArgumentError(
                f"share_chunks is {given!r}, but the labels have shape {shape}. "
                "Give the chunk's length along each of their axes."
            )
        if math.prod(map(min, lengths, shape)) > _MOST_LABELS or math.prod(lengths) >= 2**62:
            raise ArgumentError(
                Message(
                    f"Chunks of shape {lengths} are too large for ",
                    Argument("share_chunks"),
                    f", which holds a chunk's labels together, up to {_MOST_LABELS:,} of them. "
                    "Use smaller chunks, or draw without it.",
                )
            )
        return cls(shape, lengths)

    @property
    def size(self) -> int:
        """The number of rows in a whole chunk."""
        return math.prod(self.chunk)

    @property
    def count(self) -> int:
        """The number of chunks."""
        return math.prod(-(-n // step) for n, step in zip(self.shape, self.chunk, strict=True))

    def chunk_of(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Return the number of the chunk that holds each flat position."""
        number, later_chunks = None, 1
        for length, step in zip(self.shape[:0:-1], self.chunk[:0:-1], strict=True):
            above = rows // length
            place = (rows - above * length) // min(step, length) * later_chunks
            rows, number = above, place if number is None else number + place
            later_chunks *= -(-length // step)
        first = rows // min(self.chunk[0], self.shape[0])
        return np.asarray(first if number is None else first * later_chunks + number)


def _checked_lengths(given: Any) -> tuple[int, ...]:
    lengths = tuple(given) if isinstance(given, tuple | list) else (given,)
    if any(isinstance(each, bool) or not isinstance(each, numbers.Real) for each in lengths):
        raise ArgumentTypeError(
            "share_chunks must be a chunk's shape, such as 1000 or (256, 256), or the array that "
            f"will be read, not {given!r}."
        )
    if not all(1 <= each < math.inf and each == int(each) for each in lengths):
        raise ArgumentError(f"share_chunks must hold whole lengths of 1 or more, not {given!r}.")
    return tuple(map(int, lengths))

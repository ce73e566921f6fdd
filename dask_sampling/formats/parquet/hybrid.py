"""Parquet's hybrid of repeated and bit-packed runs, looked into without being decoded.

Runs have headers of their own, so they can only be found one after another. But writers cut
regular data into regular runs, and a comparison of bytes passes over any number of those.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dask_sampling.codecs.decoders import NotOnAllowList
from dask_sampling.formats.parquet.thrift import Buffer, read_varint
from dask_sampling.plan.request import Ints

# Where more than one value in this many needs a step in Python, pyarrow is quicker.
_VALUES_PER_STEP = 256
_LOOKAHEAD = 512


def levels_are(data: Buffer, count: int, level: int, width: int = 0, phase: int = 0) -> bool:
    """Tell whether ``count`` levels are all ``level``, but for a 0 at each multiple of ``width``.

    The first is at ``phase``. It may also say no for levels that are right but irregularly cut.
    """
    at = done = 0
    seen: dict[int, tuple[int, int]] = {}
    for _ in range(64 + 8 * min(width, 1024)):
        place = (phase + done) % width if width else 0
        if place in seen:  # Equal bytes from the same place in a row are equal levels.
            before, done_before = seen[place]
            laps = min(_repeats(data, before, at), (count - done) // (done - done_before))
            at, done = at + laps * (at - before), done + laps * (done - done_before)
            seen.clear()
        if done == count:
            return True
        seen[place] = at, done
        header, at = read_varint(data, at)
        to_zero = -place % width if width else count
        if header & 1:
            size, length = (header >> 1) * level.bit_length(), min(8 * (header >> 1), count - done)
            is_right = _packed_are(data[at : at + size], length, level, to_zero, width or count)
        else:
            size, length = 1, min(header >> 1, count - done)
            is_zero = data[at] == 0 == to_zero and 1 in (length, width)
            is_right = is_zero or (data[at] == level and length <= to_zero)
        if not (is_right and length):
            return False
        at, done = at + size, done + length
    return False


def _repeats(data: Buffer, start: int, stop: int) -> int:
    """Count how often the bytes from ``start`` to ``stop`` come again straight afterwards."""
    span = stop - start
    if data[start:stop] != data[stop : stop + span]:
        return 0
    codes = np.frombuffer(data, np.uint8)
    differs = codes[stop:] != codes[start:-span]
    first = int(differs.argmax())
    return (first if differs[first] else len(differs)) // span


def _packed_are(data: Buffer, count: int, level: int, first_zero: int, width: int) -> bool:
    bits = level.bit_length()
    found = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[: count * bits]
    expected = np.tile(np.array([level >> bit & 1 for bit in range(bits)], np.uint8), (count, 1))
    expected[first_zero::width] = 0
    return found.tobytes() == expected.tobytes()


class DictionaryCodes:
    """Picks single values out of the dictionary codes of some pages."""

    def __init__(self) -> None:
        self._pages: list[Buffer] = []
        # For each series of equal runs: its first value and that one's bit, the values and the bits
        # in a run, the bits from one value to the next, the bits in a value, and its page.
        self._series: list[tuple[int, int, int, int, int, int, int]] = []

    def add(self, data: Buffer, first: int, count: int) -> None:
        """Add a page whose values count from ``first``. Only its first ``count`` can be picked."""
        bits, at, done, page = data[0], 1, 0, len(self._pages)
        if bits > 32:
            raise NotOnAllowList
        for _ in range(32 + count // _VALUES_PER_STEP):
            header, start = read_varint(data, at)
            laps, length, step, stride = 1, header >> 1, 0, start - at + (bits + 7) // 8
            if header & 1:
                length, step, stride = 8 * length, bits, start - at + length * bits
                if start == at + 1:
                    headers = bytes(data[at : at + stride * _LOOKAHEAD : stride])
                    laps = len(headers) - len(headers.lstrip(headers[:1]))
            if not 0 < length < 2**31:
                break
            self._series.append((first + done, 8 * start, length, 8 * stride, step, bits, page))
            at, done = at + laps * stride, done + laps * length
            if done >= count:
                return self._pages.append(data)
        raise NotOnAllowList

    def pick(self, wanted: Ints) -> Ints:
        """Return the codes at ascending positions."""
        series = np.array(self._series, np.int64)
        counts = np.diff(wanted.searchsorted(series[:, 0]), append=len(wanted))
        first, bit, length, stride, step, bits, page = np.repeat(series.T, counts, axis=1)
        lap, within = np.divmod(wanted - first, length)
        bit = bit + lap * stride + within * step
        sizes = np.array(list(map(len, self._pages)))[page]
        if (bit + bits > 8 * sizes).any():
            raise NotOnAllowList
        byte = np.minimum(bit >> 3, np.maximum(sizes - 8, 0))
        words = _words_at(self._pages, page.searchsorted(range(len(self._pages) + 1)), byte)
        shifted = (words >> (bit - 8 * byte).view(np.uint64)).view(np.int64)
        return np.asarray(shifted & ((1 << bits) - 1))


def _words_at(pages: Sequence[Buffer], edges: Ints, offsets: Ints) -> NDArray[np.uint64]:
    words = np.empty(len(offsets), np.uint64)
    for data, low, high in zip(pages, edges.tolist(), edges[1:].tolist(), strict=False):
        padded = data if len(data) >= 8 else bytes(data).ljust(8, b"\0")
        every = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
        words[low:high] = every[offsets[low:high]]
    return words

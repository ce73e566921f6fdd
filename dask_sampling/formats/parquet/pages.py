"""Finds the pages of column chunks: from an offset index, or from one header to the next."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dask_sampling.formats.parquet.footer import Chunk, Field, Footer
from dask_sampling.formats.parquet.thrift import (
    SPAN,
    Buffer,
    Struct,
    read_page_locations,
    read_struct,
    read_varint,
    signed,
)
from dask_sampling.plan.request import Ints, run_bounds
from dask_sampling.sources.arrow import storage_type
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.reader import Reader

DATA_V1, DICTIONARY, DATA_V2 = 0, 2, 3
RLE = 3
#: What parsing raises for bytes that are not as expected.
UNEXPECTED = (LookupError, ValueError, TypeError, AttributeError)

# A smaller chunk is read sooner than its pages are found.
_SMALLEST_CHUNK = 16 << 10
_HEADER_BYTES, _LONGEST_HEADER = 256, 16 << 20
# Many small pages are not hopped over one by one, but read through in windows.
_MOST_HOPS, _SMALL_PAGE, _WINDOW = 256, 128 << 10, 1 << 20


# A data page's header as every writer begins it: its kind, two sizes, perhaps a checksum, and the
# fields that describe its content. Only statistics, which are of no use here, can follow.
_NUMBER = rb"[\x80-\xff]{0,4}[\0-\x7f]"
_USUAL_HEADER = re.compile(
    rb"\x15([\0\6])\x15(N)\x15(N)(?:[\x2c\x5c]|\x15(N)[\x1c\x4c])".replace(b"N", _NUMBER)
    + rb"((?:\x15N){4,6}[\x11\x12]?)(?=[\0\x1c\x2c])".replace(b"N", _NUMBER)
)


class Content(NamedTuple):
    """What a page holds."""

    kind: int
    n_values: int
    encoding: int
    #: In version 1, whether the repetition and the definition levels are in the usual encoding.
    has_rle_levels: tuple[bool, bool]
    #: In version 2: its rows, and the bytes of repetition and of definition levels.
    n_rows: int
    level_bytes: tuple[int, int]
    is_compressed: bool

    @classmethod
    def of(cls, kind: int, fields: Struct) -> Content:
        is_v2 = kind == DATA_V2
        n_rows, levels = (fields[3], (fields[6], fields[5])) if is_v2 else (0, (0, 0))
        if not all(0 <= count < 2**31 for count in (fields[1], n_rows, *levels)):
            raise ValueError("a page has an impossible size")
        has_rle = fields.get(4) == RLE, fields.get(3) == RLE
        is_compressed = not is_v2 or fields.get(7, True)
        return cls(
            kind, fields[1], fields[4 if is_v2 else 2], has_rle, n_rows, levels, is_compressed
        )


@lru_cache(256)
def _usual_content(kind: bytes, fields: bytes) -> Content:
    return Content.of(kind[0] // 2, read_struct(fields + b"\0"))


class Header(NamedTuple):
    """The header of a page, which is ``length`` bytes long and is followed by ``stored_size``."""

    content: Content
    length: int
    stored_size: int
    size: int
    crc: int | None

    @classmethod
    def at(cls, data: Buffer, start: int = 0) -> Header:
        fields = read_struct(data, start)
        content = Content.of(fields[1], fields[{DATA_V1: 5, DICTIONARY: 7, DATA_V2: 8}[fields[1]]])
        if not (0 <= fields[2] < 2**31 and 0 <= fields[3] < 2**31):
            raise ValueError("a page has an impossible size")
        return cls(content, fields[SPAN].stop - start, fields[3], fields[2], fields.get(4))

    @classmethod
    def of_page(cls, page: Buffer) -> Header:
        """Parse the header of a whole page. A sample may have many thousands of these."""
        if usual := _USUAL_HEADER.match(page):
            kind, size, stored, crc, fields = usual.groups()
            stored_size, checksum = signed(stored), None if crc is None else signed(crc)
            length = len(page) - stored_size
            if usual.end() + 2 <= length <= len(page) and not (
                page[length - 1] or page[length - 2]
            ):
                return cls(
                    _usual_content(kind, fields), length, stored_size, signed(size), checksum
                )
        return cls.at(page)


@dataclass(frozen=True, eq=False)
class Pages:
    """The data pages of a chunk. What lies before the first is its dictionary.

    A *stretch* is the fewest consecutive pages that are known to hold whole rows: one page, unless
    a list may run on from one into the next.
    """

    chunk: Chunk
    #: Where each page begins in the file, followed by the end of the last.
    bounds: Ints
    #: The first row of each page's stretch.
    first_row: Ints
    #: How many values lie before each page, and in all. An index does not say.
    value_edges: Ints | None

    @cached_property
    def stretches(self) -> Ints:
        """The first page of each stretch, followed by the number of pages."""
        return run_bounds(self.first_row)

    @cached_property
    def row_edges(self) -> Ints:
        """The first row of each stretch, followed by the number of rows."""
        return np.append(self.first_row[self.stretches[:-1]], self.chunk.rows)

    def extents(self, reader: Reader, pages: Ints) -> Extents:
        starts = self.bounds[pages]
        return Extents.within(reader, "", starts, self.bounds[pages + 1] - starts)

    @property
    def dictionary_bytes(self) -> int:
        return int(self.bounds[0]) - self.chunk.start


def find_pages(
    reader: Reader, footer: Footer, chunks: Sequence[tuple[Field, Chunk]]
) -> list[Pages | None]:
    """Return the pages of each chunk, or ``None`` for one that is to be read whole."""
    new = [(field, chunk) for field, chunk in chunks if chunk not in footer.pages]
    found: dict[Chunk, Pages | None] = {chunk: None for _, chunk in new}
    new = [(f, chunk) for f, chunk in new if len(f.leaves) == 1 and chunk.size >= _SMALLEST_CHUNK]
    indexes = {chunk: span for _, chunk in new if (span := footer.index_of(chunk))}
    if indexes:
        contents = Extents.within(reader, "", *zip(*indexes.values(), strict=True)).payloads()
        for chunk, content in zip(indexes, contents, strict=True):
            with suppress(*UNEXPECTED):
                found[chunk] = _from_index(chunk, content)
    walks = [_Walk(footer, field, chunk) for field, chunk in new if found[chunk] is None]
    _take_in_step(reader, walks)
    found |= {walk.chunk: walk.pages() for walk in walks}
    if new:
        reader.confirm([""])  # Pages of another version must not be kept.
    footer.pages.update(found)
    return [footer.pages[chunk] for _, chunk in chunks]


def _from_index(chunk: Chunk, content: Buffer) -> Pages | None:
    starts, sizes, first_row = read_page_locations(content).T
    bounds = np.append(starts, chunk.start + chunk.size)
    fills_chunk = starts[0] >= chunk.start and (np.diff(bounds) == sizes).all() and sizes.all()
    ascends = first_row[0] == 0 and (np.diff(first_row, append=chunk.rows) > 0).all()
    return Pages(chunk, bounds, first_row.copy(), None) if fills_chunk and ascends else None


def _take_in_step(reader: Reader, walks: Sequence[_Walk]) -> None:
    """Read the next header of all chunks together, so that they share each round trip."""
    for walk in () if reader.location.remote else walks:
        while walk.ahead:
            walk.advance(reader.read("", walk.at, walk.ahead))
    most = max(reader.batch_bytes // _WINDOW, 1)
    while walks := [walk for walk in walks if walk.ahead]:
        wide = [walk for walk in walks if walk.ahead >= _WINDOW][:most]
        now = [walk for walk in walks if walk.ahead < _WINDOW] + wide
        starts, sizes = [walk.at for walk in now], [walk.ahead for walk in now]
        for walk, data in zip(
            now, Extents.within(reader, "", starts, sizes).payloads(), strict=True
        ):
            walk.advance(data)


class _Walk:
    """Goes from header to header. It wants ``ahead`` bytes from ``at`` next, or has ended."""

    def __init__(self, footer: Footer, field: Field, chunk: Chunk) -> None:
        self.chunk, self.at, self.ahead = chunk, chunk.start, _HEADER_BYTES
        self._end = chunk.start + chunk.size
        self._repetition = footer.metadata.schema.column(chunk.leaf).max_repetition_level
        self._width = getattr(storage_type(field.arrow.type), "list_size", 0)
        if self._width and pa.types.is_nested(storage_type(field.arrow.type).value_type):
            self._width = 0
        #: For each data page: its offset, values, rows, and whether it is known to begin a row.
        self._found: list[tuple[int, int, int, bool]] = []

    def advance(self, data: Buffer) -> None:
        first, size = self.at, 0
        try:
            while self.at < min(first + len(data), self._end):
                size = self._pass_page(data, self.at - first)
        except IndexError:  # The header goes on past these bytes.
            if self.at == first:
                is_all = first + len(data) == self._end or len(data) >= _LONGEST_HEADER
                self.ahead = 0 if is_all else min(16 * len(data), self._end - first)
                return
        except UNEXPECTED:
            self.ahead = 0
            return
        left = max(self._end - self.at, 0)
        are_many = self._found and size < _SMALL_PAGE and left > _MOST_HOPS * size
        self.ahead = min(_WINDOW if are_many else _HEADER_BYTES, left)

    def _pass_page(self, data: Buffer, start: int) -> int:
        header = Header.at(data, start)
        kind, n_values = header.content.kind, header.content.n_values
        if kind == DICTIONARY:
            if self.at != self.chunk.start:
                raise ValueError("a dictionary follows another page")
        elif not self._repetition:
            self._found.append((self.at, n_values, n_values, True))
        elif kind == DATA_V2 and n_values:
            # Version 2 should begin each page with a row, but older pyarrow did not.
            _, at = read_varint(data, start + header.length)
            begins_row = not data[at] & (1 << self._repetition.bit_length()) - 1
            self._found.append((self.at, n_values, header.content.n_rows, begins_row))
        else:
            self._found.append((self.at, n_values, 0, False))
        self.at += header.length + header.stored_size
        return header.length + header.stored_size

    def pages(self) -> Pages | None:
        if self.at != self._end or not self._found:
            return None
        chunk, (starts, values, rows, begins_row) = self.chunk, np.array(self._found, np.int64).T
        value_edges, first_row = np.cumsum([0, *values]), np.cumsum(rows) - rows
        if value_edges[-1] != chunk.n_values or not (self._repetition or rows.sum() == chunk.rows):
            return None
        if self._width and chunk.n_values == chunk.rows * self._width:
            first_row, rest = np.divmod(value_edges[:-1], self._width)
            begins_row = rest == 0
        elif rows.sum() != chunk.rows:
            begins_row[:] = 0
        first_row = np.maximum.accumulate(first_row * (begins_row & (first_row < chunk.rows)))
        return Pages(chunk, np.append(starts, self._end), first_row, value_edges)

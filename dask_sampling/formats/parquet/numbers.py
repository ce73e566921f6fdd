"""Picks numbers, and vectors of one length, straight out of decompressed pages.

pyarrow would decode every value of each page, which for lists takes many times longer than
decompressing it. Nulls, and anything else that is not plainly regular, are left to pyarrow.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import zstandard
from numcodecs import lz4

from dask_sampling.codecs.compressors import Zstd
from dask_sampling.codecs.decoders import NotOnAllowList
from dask_sampling.formats.parquet.footer import Chunk, Field, Footer
from dask_sampling.formats.parquet.hybrid import DictionaryCodes, levels_are
from dask_sampling.formats.parquet.pages import DATA_V1, DICTIONARY, UNEXPECTED, Header
from dask_sampling.formats.parquet.thrift import Buffer, read_varint
from dask_sampling.plan.request import Ints
from dask_sampling.sources.arrow import is_list, storage_type

_PLAIN, _BY_DICTIONARY, _BYTE_PLANES = 0, (2, 8), 9
_STORED_AS = {"INT32": "<i4", "INT64": "<i8", "FLOAT": "<f4", "DOUBLE": "<f8"}
_CODECS = ("UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP", "LZ4")
_FAILURES = (*UNEXPECTED, OSError, RuntimeError, zlib.error, zstandard.ZstdError)
_SNAPPY, _ZSTD = pa.Codec("snappy"), Zstd()
# Small pages are many, and nearly all of them have the same levels.
_short_levels_are, _SHORT_LEVELS = lru_cache(64)(levels_are), 4096


@dataclass(frozen=True)
class StoredPage:
    """A page's bytes, and the numbers of the values that it should hold."""

    content: Buffer
    values: range


@dataclass(frozen=True)
class Numbers:
    """A chunk of numbers in which, as far as its footer tells, each row has ``width`` of them."""

    chunk: Chunk
    type: Any
    stored: np.dtype
    width: int
    #: The definition level of a number that is there.
    present: int

    @classmethod
    def of(cls, footer: Footer, field: Field, chunk: Chunk) -> Numbers | None:
        kind, leaf = storage_type(field.arrow.type), footer.metadata.schema.column(chunk.leaf)
        item = kind.value_type if is_list(kind) else kind
        width, rest = divmod(chunk.n_values, max(chunk.rows, 1))
        is_half = item == pa.float16() and leaf.length == 2
        stored = "<f2" if is_half else _STORED_AS.get(leaf.physical_type)
        is_number = pa.types.is_integer(item) or pa.types.is_floating(item)
        is_even = not rest and 0 < width == getattr(
            kind, "list_size", width if is_list(kind) else 1
        )
        is_known = chunk.codec in _CODECS and leaf.max_repetition_level == is_list(kind)
        if not (stored and is_number and is_even and is_known):
            return None
        return cls(chunk, field.arrow.type, np.dtype(stored), width, leaf.max_definition_level)

    @cached_property
    def are_vectors(self) -> bool:
        return is_list(storage_type(self.type))

    @property
    def is_width_declared(self) -> bool:
        """Whether the schema fixes the width. Otherwise only the levels of each page prove it."""
        return not self.are_vectors or hasattr(storage_type(self.type), "list_size")

    def dictionary(self, content: Buffer) -> np.ndarray:
        try:
            header, body = self._checked(content)
            kind, count, encoding, *_ = header.content
            if kind != DICTIONARY or encoding not in (_PLAIN, *_BY_DICTIONARY):
                raise NotOnAllowList
            values = self._decompressed(body, header.size, header.size)
            return np.frombuffer(values, self.stored, count)
        except _FAILURES:
            raise NotOnAllowList from None

    def pick(self, pages: Iterable[StoredPage], wanted: Ints, dictionary: np.ndarray) -> np.ndarray:
        """Return the values at ascending positions. Every page is checked, wanted or not."""
        try:
            return self._pick(list(pages), wanted, dictionary)
        except _FAILURES:
            raise NotOnAllowList from None

    def _pick(self, pages: list[StoredPage], wanted: Ints, dictionary: np.ndarray) -> np.ndarray:
        out, is_coded = np.empty(len(wanted), self.stored), np.zeros(len(wanted), bool)
        codes, edges = DictionaryCodes(), wanted.searchsorted([each.values.stop for each in pages])
        ends, lasts = edges.tolist(), np.append(0, wanted)[edges].tolist()
        for page, low, high, last in zip(pages, [0, *ends], ends, lasts, strict=False):
            first = page.values.start
            needed = last - first + 1 if high > low else 0
            encoding, data = self._values_of(page, needed)
            if not needed:
                continue
            if encoding in _BY_DICTIONARY:
                codes.add(data, first, needed)
                is_coded[low:high] = True
            elif len(data) != len(page.values) * self.stored.itemsize:
                raise NotOnAllowList
            elif encoding == _PLAIN:
                out[low:high] = np.frombuffer(data, self.stored)[wanted[low:high] - first]
            elif encoding == _BYTE_PLANES:
                planes = np.frombuffer(data, np.uint8).reshape(self.stored.itemsize, -1)
                out[low:high] = planes.T[wanted[low:high] - first].ravel().view(self.stored)
            else:
                raise NotOnAllowList
        if is_coded.any():
            out[is_coded] = dictionary[codes.pick(wanted[is_coded])]
        return out

    def _values_of(self, page: StoredPage, needed: int) -> tuple[int, Buffer]:
        """Check a page's levels; return its encoding and values, of which ``needed`` are valid."""
        (header, body), count = self._checked(page.content), len(page.values)
        content = header.content
        if content.kind == DICTIONARY or content.n_values != count:
            raise NotOnAllowList
        # Plain values lie at the end, so decompressing can stop after the last one that is needed.
        unneeded = (count - needed) * self.stored.itemsize if content.encoding == _PLAIN else 0
        if content.kind == DATA_V1:
            data, levels = self._decompressed(body, header.size, header.size - unneeded), []
            has_levels = self.are_vectors, self.present
            for is_there, is_rle in zip(has_levels, content.has_rle_levels, strict=True):
                end = 4 + int.from_bytes(data[:4], "little") if is_there else 0
                levels.append(data[4:end])
                data = data[end:]
                if is_there and not (is_rle and len(data) >= unneeded):
                    raise NotOnAllowList
        else:
            split, end = content.level_bytes[0], sum(content.level_bytes)
            levels, data, size = [body[:split], body[split:end]], body[end:], header.size - end
            if needed and content.is_compressed:
                data = self._decompressed(data, size, size - unneeded)
            elif needed and len(data) != size:
                raise NotOnAllowList
        phase = page.values.start % self.width
        if self.are_vectors and not _are(levels[0], count, 1, self.width, phase):
            raise NotOnAllowList
        if self.present and not _are(levels[1], count, self.present, 0, 0):
            raise NotOnAllowList
        return content.encoding, data

    def _checked(self, content: Buffer) -> tuple[Header, Buffer]:
        header = Header.of_page(content)
        body = content[header.length :]
        is_intact = header.crc is None or header.crc % 2**32 == zlib.crc32(body)
        if (
            len(body) != header.stored_size
            or header.size > self.chunk.decoded_size
            or not is_intact
        ):
            raise NotOnAllowList
        return header, body

    def _decompressed(self, body: Buffer, size: int, needed: int) -> Buffer:
        codec, data = self.chunk.codec, body
        if size < 0 or (codec == "SNAPPY" and read_varint(body, 0)[0] != size):
            raise NotOnAllowList
        if codec == "SNAPPY":
            data = _SNAPPY.decompress(body, size)
        elif codec == "ZSTD":
            data = memoryview(_ZSTD.decode(memoryview(body), size, max(needed, 1)))[:size]
        elif codec == "GZIP":
            stream = zlib.decompressobj(wbits=31)
            data = stream.decompress(body, size + 1)
            if not stream.eof:
                raise NotOnAllowList
        elif codec == "LZ4":
            data = lz4.decompress(size.to_bytes(4, "little") + body)
        if len(data) != size:
            raise NotOnAllowList
        return memoryview(data).cast("B")

    def to_arrow(self, values: np.ndarray) -> Any:
        kind = storage_type(self.type)
        item = kind.value_type if self.are_vectors else kind
        array = pa.array(values.astype(item.to_pandas_dtype(), copy=False), item)
        if hasattr(kind, "list_size"):
            array = pa.FixedSizeListArray.from_arrays(array, type=kind)
        elif self.are_vectors:
            lists = pa.LargeListArray if pa.types.is_large_list(kind) else pa.ListArray
            array = lists.from_arrays(np.arange(0, len(values) + 1, self.width), array, type=kind)
        return array if kind is self.type else self.type.wrap_array(array)


def _are(levels: Buffer, count: int, level: int, width: int, phase: int) -> bool:
    if len(levels) <= _SHORT_LEVELS:
        return _short_levels_are(bytes(levels), count, level, width, phase)
    return levels_are(levels, count, level, width, phase)

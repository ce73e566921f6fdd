"""Reads some rows of some columns, each chunk in the cheapest way that is sure to be right."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from dask_sampling.codecs.decoders import NotOnAllowList
from dask_sampling.formats.parquet.footer import Chunk, Field, Footer
from dask_sampling.formats.parquet.library import from_pages, from_row_group
from dask_sampling.formats.parquet.numbers import Numbers, StoredPage
from dask_sampling.formats.parquet.pages import Pages, find_pages
from dask_sampling.plan.request import Ints, concatenated_ranges, run_bounds
from dask_sampling.storage.extents import Extents, batches
from dask_sampling.storage.prefetched import Prefetched
from dask_sampling.storage.reader import Reader

# About how many bytes of pages are decompressed at once.
_BATCH_BYTES = 8 << 20
# pyarrow is quicker than picking from a dictionary if over one row in eight is wanted.
_FEW_ROWS_IN, _FEW_VALUES = 8, 1 << 14
# It is also quicker on many short pages of single numbers, as each page costs a step in Python.
_FEW_PAGES, _SHORT_PAGE = 32, 1 << 13


@dataclass(frozen=True)
class _Part:
    """The wanted ``rows`` of a column in one row group. Without ``pages``, it is read whole."""

    field: Field
    chunks: list[Chunk]
    rows: Ints
    pages: Pages | None

    @cached_property
    def stretch_of_row(self) -> Ints:
        assert self.pages is not None
        return self.pages.row_edges.searchsorted(self.rows, side="right") - 1

    @cached_property
    def spans(self) -> Ints:
        """The start and the size of each range of the file that it needs."""
        if self.pages is None:
            return np.array([(chunk.start, chunk.size) for chunk in self.chunks])
        pages, wanted = self.pages, np.unique(self.stretch_of_row)
        starts, ends = (pages.bounds[pages.stretches[wanted + step]] for step in (0, 1))
        dictionary = pages.chunk.start, pages.dictionary_bytes
        return np.array([dictionary, *zip(starts, ends - starts, strict=True)])


def read_rows(reader: Reader, footer: Footer, titles: Sequence[str], rows: Ints) -> list[list[Any]]:
    """Return the pieces of each column at rows that are distinct and ascending."""
    pieces: dict[str, list[Any]] = defaultdict(list)
    for source, parts in _fetched(reader, _parts(reader, footer, titles, rows)):
        for group, grouped in groupby(parts, key=lambda part: part.chunks[0].group):
            whole = []
            for part in grouped:
                try:
                    pieces[part.field.arrow.name] += _ByPage(source, footer, part).read()
                except NotOnAllowList:
                    whole.append(part)
            fields = [part.field for part in whole]
            read = from_row_group(source, footer, group, fields, whole[0].rows) if whole else ()
            for field, own in zip(fields, read, strict=True):
                pieces[field.arrow.name] += own
    return [pieces[title] for title in titles]


def _parts(reader: Reader, footer: Footer, titles: Sequence[str], rows: Ints) -> list[_Part]:
    edges, fields, wanted = footer.edges.tolist(), [footer.fields[each] for each in titles], []
    for group, (low, high) in enumerate(pairwise(rows.searchsorted(edges).tolist())):
        if low < high:
            own = rows[low:high] - edges[group]
            wanted += [(field, footer.chunks(group, field), own) for field in fields]
    # Where most rows are wanted, so are all the pages.
    sparse = [(field, chunks[0]) for field, chunks, own in wanted if 2 * len(own) < chunks[0].rows]
    pages = {each.chunk: each for each in find_pages(reader, footer, sparse) if each}
    return [_Part(field, chunks, own, pages.get(chunks[0])) for field, chunks, own in wanted]


def _fetched(reader: Reader, parts: list[_Part]) -> Iterator[tuple[Reader, list[_Part]]]:
    """From a server, fetch many small parts together. A large one is fetched as it is read."""
    if not (reader.location.remote and parts):
        yield reader, parts
        return
    sizes = np.array([part.spans[:, 1].sum() for part in parts])
    sizes[sizes > reader.batch_bytes] = 0
    for batch in batches(sizes, reader.batch_bytes):
        small = [part.spans for part, size in zip(parts[batch], sizes[batch], strict=True) if size]
        spans = np.concatenate([np.empty((0, 2), np.int64), *small])
        yield Prefetched(Extents.within(reader, "", *spans[spans[:, 1] > 0].T)), parts[batch]


class _ByPage:
    """Reads only the pages that hold a part's rows, or raises ``NotOnAllowList``."""

    def __init__(self, reader: Reader, footer: Footer, part: _Part) -> None:
        if part.pages is None:
            raise NotOnAllowList
        self._reader, self._footer, self._part, self._pages = reader, footer, part, part.pages
        chunk = self._chunk = part.pages.chunk
        self._numbers = Numbers.of(footer, part.field, chunk)
        self._limit = max(_BATCH_BYTES * chunk.size // max(chunk.decoded_size, chunk.size), 1)

    def read(self) -> list[Any]:
        pages, part = self._pages, self._part
        firsts = run_bounds(part.stretch_of_row)
        wanted = part.stretch_of_row[firsts[:-1]]
        sizes = np.diff(pages.bounds[pages.stretches])[wanted]
        return [
            piece
            for batch in batches(sizes, self._limit)
            for piece in self._read(
                wanted[batch], part.rows[firsts[batch.start] : firsts[batch.stop]]
            )
        ]

    def _read(self, stretches: Ints, rows: Ints) -> list[Any]:
        pages, numbers = self._pages, self._numbers
        first, counts = pages.stretches[stretches], np.diff(pages.stretches)[stretches]
        chosen, lengths = concatenated_ranges(first, counts), np.diff(pages.row_edges)[stretches]
        # A stretch of many pages may be too large to hold.
        is_held = counts.max() == 1 or np.diff(pages.bounds)[chosen].sum() <= 2 * self._limit
        contents = self._fetch(chosen) if is_held else None
        if numbers and self._is_worth_picking(numbers, len(rows), lengths.sum(), len(chosen)):
            with suppress(NotOnAllowList):
                return [self._picked(numbers, chosen, contents, rows)]
        if contents is None:
            raise NotOnAllowList
        starts = pages.row_edges[stretches]
        shift = (starts - np.cumsum(lengths) + lengths)[starts.searchsorted(rows, "right") - 1]
        contents = [self._dictionary_page, *contents] if pages.dictionary_bytes else contents
        field, length = self._part.field, int(lengths.sum())
        return from_pages(self._footer, field, self._chunk, contents, length, rows - shift)

    def _is_worth_picking(self, numbers: Numbers, wanted: int, held: int, pages: int) -> bool:
        if not numbers.are_vectors and pages > _FEW_PAGES and held < pages * _SHORT_PAGE:
            return False
        are_few = _FEW_ROWS_IN * wanted <= held or wanted * numbers.width <= _FEW_VALUES
        return are_few or not self._pages.dictionary_bytes

    def _picked(
        self, numbers: Numbers, chosen: Ints, contents: list[Any] | None, rows: Ints
    ) -> Any:
        pages, width = self._pages, numbers.width
        edges = pages.row_edges * width if pages.value_edges is None else pages.value_edges
        if (edges[pages.stretches] != pages.row_edges * width).any():
            raise NotOnAllowList
        wanted = np.add.outer(rows * width, np.arange(width)).ravel()
        if contents is None and numbers.is_width_declared:
            chosen = chosen[np.diff(wanted.searchsorted(edges))[chosen] > 0]
        picked, sizes = [], np.diff(pages.bounds)[chosen]
        for batch in [slice(None)] if contents else batches(sizes, self._limit):
            own = chosen[batch]
            spans = list(map(range, edges[own].tolist(), edges[own + 1].tolist()))
            some = wanted[slice(*wanted.searchsorted([spans[0].start, spans[-1].stop]))]
            stored = map(StoredPage, contents or self._fetch(own), spans)
            picked.append(numbers.pick(stored, some, self._dictionary))
        return numbers.to_arrow(np.concatenate(picked))

    def _fetch(self, chosen: Ints) -> list[Any]:
        self._reader.meter.chunks_decoded += len(chosen)
        return self._pages.extents(self._reader, chosen).payloads()

    @cached_property
    def _dictionary_page(self) -> bytes:
        return self._reader.read("", self._chunk.start, self._pages.dictionary_bytes)

    @cached_property
    def _dictionary(self) -> np.ndarray:
        assert self._numbers is not None
        if not self._pages.dictionary_bytes:
            return np.empty(0, self._numbers.stored)
        return self._numbers.dictionary(self._dictionary_page)

"""Parquet files, read by the page."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from dask_sampling.formats.node import Node
from dask_sampling.formats.parquet.footer import Footer, blaming_file
from dask_sampling.formats.parquet.pages import find_pages
from dask_sampling.formats.parquet.rows import read_rows
from dask_sampling.formats.registry import address_of
from dask_sampling.formats.table_file import TableNode, TableSource, grid_of_rows
from dask_sampling.plan.request import Ints, Request, Shape
from dask_sampling.sources.arrow import is_list
from dask_sampling.storage.reader import Reader

# Pages of unequal lengths fit no grid. A unit this many times shorter mostly lies within one.
_UNITS_IN_PAGE = 8


def open_root(reader: Reader) -> AbstractContextManager[Node]:
    address, footer = address_of(reader), Footer.of(reader)
    with blaming_file(reader):
        fullest = int(np.diff(footer.edges).argmax()) if footer.edges[-1] else None
        sizes = {title: _row_bytes(footer, fullest, title) for title in footer.fields}
    grid = grid_of_rows(footer.edges)
    return nullcontext(TableNode(ParquetRows.of(address, grid, footer.schema, sizes)))


def _row_bytes(footer: Footer, group: int | None, title: str) -> int:
    chunks = [] if group is None else footer.chunks(group, footer.fields[title])
    return sum(max(each.decoded_size, 4 * each.n_values) // each.rows for each in chunks)


@dataclass(frozen=True, eq=False)
class ParquetRows(TableSource):
    """Its grid is the row groups, until `for_request` finds the pages of its largest column."""

    advice = "write the table with a small data_page_size, and write_page_index=True"

    def take(self, reader: Reader, rows: Ints) -> list[list[Any]]:
        with blaming_file(reader):
            return read_rows(reader, Footer.of(reader), self.schema.names, rows)

    def list_width(self) -> int | None:
        with self.reading() as reader, blaming_file(reader):
            footer = Footer.of(reader)
            field = footer.fields[self.schema.names[0]]
            kind, groups = field.arrow.type, np.flatnonzero(np.diff(footer.edges)).tolist()
            if not is_list(kind) or pa.types.is_nested(kind.value_type):
                return None
            chunks = [footer.chunk(group, field.leaves[0]) for group in groups]
        widths = {divmod(chunk.n_values, chunk.rows) for chunk in chunks}
        width, rest = widths.pop() if len(widths) == 1 else (0, 0)
        return width if width > 1 and not rest else None

    def for_request(self, request: Request) -> ParquetRows:
        assert self.grid.edges is not None
        known = self._pages_at(np.atleast_1d(request.starts[0]))
        usual = max(int(np.diff(edges).max()) for edges in known.values())
        # The pages of the row groups that are not touched are only guessed, for `explain`.
        starts = [
            known[low][:-1] if low in known else np.arange(low, high, usual)
            for low, high in pairwise(self.grid.edges.tolist())
        ]
        return replace(self, grid=grid_of_rows(np.append(np.concatenate(starts), self.shape[0])))

    def decoded_unit(self) -> Shape | None:
        if not self.shape[0]:
            return None
        ((_, edges),) = self._pages_at(np.zeros(1, np.int64)).items()
        first, *others = np.diff(edges).tolist()
        assert self.grid.edges is not None
        if set(others[:-1]) <= {first} and not (self.grid.edges[:-1] % first).any():
            return (first,)
        return (max(int(np.median([first, *others])) // _UNITS_IN_PAGE, min(first, 16)),)

    def _pages_at(self, rows: Ints) -> dict[int, Ints]:
        """Return the edges of the largest column's pages, by the first row of their row group."""
        with self.connect() as reader, blaming_file(reader):
            reader.pin("", self.address.version)
            footer = Footer.of(reader)
            field = footer.fields[self.largest]
            groups = np.unique(footer.edges.searchsorted(rows, side="right") - 1).tolist()
            chunks = [footer.chunk(group, field.leaves[0]) for group in groups]
            found = find_pages(reader, footer, [(field, chunk) for chunk in chunks])
        firsts = footer.edges[groups].tolist()
        return {
            first: first + (pages.row_edges if pages else np.array([0, chunk.rows]))
            for first, chunk, pages in zip(firsts, chunks, found, strict=True)
        }

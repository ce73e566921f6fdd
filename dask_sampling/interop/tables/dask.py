"""A dask frame. Its rows are counted once, and then only touched partitions are computed."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize

from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError
from dask_sampling.interop.tables.base import DataTable
from dask_sampling.interop.tables.libraries import arrow_of_pandas
from dask_sampling.plan.answers import inverted
from dask_sampling.plan.request import Ints, rows_by_part
from dask_sampling.tables.column import Column
from dask_sampling.tables.frames import FetchedColumn
from dask_sampling.tables.table import ColumnKey

# The lengths of each frame's partitions, by its identity and its token, for as long as it lives.
_LENGTHS: dict[tuple[int, str], Sequence[int]] = {}


class DaskTable(DataTable):
    locations, has_schema = None, False

    def __init__(self, frame: Any) -> None:
        self._frame = frame

    @cached_property
    def _parts(self) -> list[Any]:
        """dask merges partitions as it optimises, so only these fixed ones can be numbered."""
        return list(self._frame.to_delayed())

    @cached_property
    def _edges(self) -> Ints:
        key = id(self._frame), tokenize(self._frame)
        if key not in _LENGTHS:
            _LENGTHS[key] = self._lengths()
            weakref.finalize(self._frame, _LENGTHS.pop, key, None)
        return np.cumsum([0, *_LENGTHS[key]])

    def _lengths(self) -> Sequence[int]:
        if len(self._parts) == self._frame.npartitions and not da.array_expr_enabled():
            # For Parquet files, dask finds these in the footers.
            with suppress(TypeError, ValueError, NotImplementedError):
                known: Sequence[int] = self._frame.to_dask_array(lengths=True).chunks[0]
                if len(known) == len(self._parts):
                    return known
        return list(dask.compute(*map(dask.delayed(len), self._parts)))

    @property
    def block_rows(self) -> int:  # type: ignore[override]
        return max(int(np.diff(self._edges).max()), 1)

    def __len__(self) -> int:
        return int(self._edges[-1])

    def titles(self) -> list[str]:
        return list(map(str, self._frame.columns))

    def select(self, titles: Sequence[str]) -> DaskTable:
        return DaskTable(self._frame[list(self._frame.columns[self.positions(titles)])])

    def decoded_rows(self) -> int | None:
        return self.block_rows

    def _pieces(self, rows: Ints) -> tuple[list[Any], Ints]:
        """Return the rows of each touched partition, and which of the wanted rows they are."""
        pieces, order = [], [rows[:0]]
        for at, which in rows_by_part(rows, self._edges):
            start, stop = self._edges[at : at + 2]
            pieces.append(
                dask.delayed(_rows_of)(self._parts[at], rows[which] - start, stop - start)
            )
            order.append(which)
        return pieces, np.concatenate(order)

    def take(self, rows: Ints, selection: Selection | None = None) -> Any:
        import dask.dataframe as dd

        pieces, order = self._pieces(rows)
        pieces = pieces if len(rows) and (np.diff(order) == 1).all() else [self.lazy(rows)]
        with dask.config.set({"dataframe.convert-string": False}):
            return dd.from_delayed(pieces, dd.utils.make_meta(self._frame), verify_meta=False)

    def lazy(self, rows: Ints) -> Any:
        import dask.dataframe as dd

        pieces, order = self._pieces(rows)
        return dask.delayed(_joined)(pieces or [dd.utils.make_meta(self._frame)], inverted(order))

    def to_arrow(self, rows: Ints) -> Any:
        frame = self.lazy(rows).compute()
        return arrow_of_pandas(frame, keeps_index=not _is_counter(frame.index))

    def index(self) -> Column | None:
        if _is_counter(index := self._frame.index):
            return None
        names = DaskTable(self._frame.iloc[:, :1])._only_index
        return FetchedColumn.of(self.name, str(index.name or ""), len(self), names)

    def _only_index(self, rows: Ints | slice) -> Any:
        return self.only_column(rows).index.to_series()

    def column(self, key: ColumnKey) -> Column:
        narrow = self.select([title := self.title_of(key)])
        return FetchedColumn.of(self.name, title, len(self), narrow.only_column)

    def only_column(self, rows: Ints | slice) -> Any:
        positions = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        return self.lazy(positions).compute().iloc[:, 0]


def _is_counter(index: Any) -> bool:
    """Unnamed integers only count the rows, often anew in each partition."""
    return bool(index.name is None and index.dtype.kind == "i")


def _rows_of(part: Any, rows: Ints, length: int) -> Any:
    if len(part) != length:
        raise ArgumentError(
            f"A partition of the dask frame had {length:,} rows, and now has {len(part):,}. "
            "Persist a frame that differs on each compute."
        )
    return part.take(rows)


def _joined(pieces: Sequence[Any], order: Ints) -> Any:
    from dask.dataframe.dispatch import concat

    # Unlike pandas, dask joins the categories of partitions.
    return concat(list(pieces)).take(order)

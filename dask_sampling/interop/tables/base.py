"""`DataTable`: a table whose rows can be taken."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import takewhile
from typing import Any, cast

import dask
import numpy as np

from dask_sampling.align.dimensions import Dimension, Dimensions
from dask_sampling.align.indices import checked_rows
from dask_sampling.choose.selection import Selection, drawn_from
from dask_sampling.errors import Argument, ArgumentError, ArgumentTypeError, Message
from dask_sampling.labels.placement import require_fit
from dask_sampling.plan.request import Ints
from dask_sampling.storage.location import Location
from dask_sampling.tables.column import Column
from dask_sampling.tables.files import UNNAMED_INDEX
from dask_sampling.tables.frames import FetchedColumn
from dask_sampling.tables.rows import JoinedRows, OwnLabelRows
from dask_sampling.tables.table import ROWS_TO_GUESS_FROM, ColumnKey, Table, guess_names


class DataTable(Table):
    """Its methods are given positions that are in range, in any order, and perhaps repeated."""

    name = "the table"
    #: Whether rows are taken at once, so that batches need not read them ahead.
    is_in_memory = False
    #: Whether its columns may be read from several threads.
    is_thread_safe = False
    #: Whether its Arrow types are known, and are not inferred from the rows that are taken.
    has_schema = True
    #: Whether its owner changes each row as it is read, which `to_arrow` does not.
    has_transform = False
    #: The number of rows that are best read together, if there is such.
    block_rows = 1
    #: The files that it reads, or ``None`` if they cannot be told.
    locations: Sequence[Location] | None = ()

    @abstractmethod
    def __len__(self) -> int: ...

    def __bool__(self) -> bool:
        return True

    @abstractmethod
    def select(self, titles: Sequence[str]) -> DataTable:
        """Return the table with only these columns."""

    @abstractmethod
    def take(self, rows: Ints, selection: Selection | None = None) -> Any:
        """Return some rows as the kind of table that `subset` gives."""

    def to_arrow(self, rows: Ints) -> Any:
        return self.take(rows)

    def fetch(self, title: str, rows: Ints | slice) -> Any:
        """Return some of one column, as a pandas ``Series`` or an Arrow column."""
        positions = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        return self.select([title]).to_arrow(positions).column(0)

    def lazy(self, rows: Ints) -> Any:
        """Return a dask collection that computes to the rows as an Arrow or a pandas table."""
        return dask.delayed(self.to_arrow, pure=False)(rows)

    def column(self, key: ColumnKey) -> Column:
        title = self.title_of(key)
        return FetchedColumn.of(self.name, title, len(self), partial(self.fetch, title))

    def title_of(self, key: ColumnKey) -> str:
        return self.titles()[self.position(key)]

    def index(self) -> Column | None:
        """Return the names that the table declares for its rows."""
        return None

    def row_names(self) -> Column | None:
        return self._names

    @cached_property
    def _names(self) -> Column | None:
        index = self.index()
        self.guesses_row_names = index is None
        if index or not len(self):
            return index
        head, titles = slice(0, min(len(self), ROWS_TO_GUESS_FROM)), self.titles()[:2]
        columns = cache(self.find)
        firsts = cache(lambda title: cast(Column, columns(title)).read(head))
        place = guess_names(map(firsts, takewhile(columns, titles)))
        if place is None:
            return None
        found = cast(FetchedColumn, columns(titles[place]))
        return replace(found, is_integer=firsts(titles[place]).dtype.kind in "iu")

    def id_title(self) -> str | None:
        title = names.title if (names := self.row_names()) else ""
        return title if title and not title.startswith(UNNAMED_INDEX) else None

    def dimensions(self, labels: Sequence[str] = ()) -> Dimensions:
        """Describe the rows. With ``labels``, do so for a draw from those columns."""
        return Dimensions((Dimension(len(self), table=self._rows(labels)),))

    def _rows(self, labels: Sequence[str]) -> JoinedRows:
        if titles := list(filter(None, labels)):
            return OwnLabelRows(self, len(self), titles)
        return JoinedRows([self], [len(self)])

    def decoded_rows(self) -> int | None:
        """Return how many rows are decoded together, for ``share_chunks``."""
        return None

    def chosen(self, columns: Any, join: str | None = None) -> DataTable:
        """Apply the options ``columns`` and ``join`` of `subset`."""
        if join is not None:
            raise ArgumentError(Message("There is one table, so leave ", Argument("join"), " out."))
        if columns is None:
            return self
        if isinstance(columns, slice) or np.asarray(columns).dtype == bool:
            columns = np.arange(len(self.titles()))[columns]
        keys = list(columns) if np.iterable(columns) and not isinstance(columns, str) else [columns]
        if not all(isinstance(key, str | int | np.integer) for key in keys):
            raise ArgumentTypeError(f"columns must be names or positions, not {columns!r}.")
        exact = self.exact_places()
        plain = (key if isinstance(key, str) else int(key) for key in keys)
        titles = [str(key) if key in exact else self.title_of(key) for key in plain]
        if not 0 < len(titles) == len(set(titles)):
            raise ArgumentError(f"columns must name some columns, each once, not {columns!r}.")
        return self.select(titles)

    def checked_rows(self, rows: Any) -> Ints:
        """Return the positions of some rows, once what chose them is found to be of this table."""
        if isinstance(rows, Selection) and drawn_from(rows).squeezed().shape != (len(self),):
            raise ArgumentError(
                f"The Selection was drawn from labels of shape {rows.shape}, but the table has "
                f"{len(self):,} rows. Draw from its own column, with data=."
            )
        positions = checked_rows(rows, 0, len(self))
        require_fit(rows, positions, self.dimensions(), "the table")
        return positions

"""The table that goes with an axis, of which only the sampled rows are ever read."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from dask_sampling.align.names import Names, Numbering
from dask_sampling.libraries import is_instance
from dask_sampling.plan.request import Ints


class RowTable:
    """The names and the columns of some rows. Each method is given ascending rows."""

    #: The columns that must agree with the other side's, where the two cannot compare names.
    checked_columns: tuple[Hashable, ...] = ()

    def names(self, rows: Ints) -> Names | None:
        return None

    def id_title(self) -> str | None:
        """Return the title of the column that seems to identify the rows, even by counting them."""
        return None

    def has_index(self) -> bool:
        """Tell whether `names` are declared as such, and are not a guess."""
        return True

    def column(self, title: Hashable, rows: Ints) -> Names | None:
        return None

    def token(self, rows: Ints) -> str | None:
        """Say where the names are, if there are any. Tables with one token have the same."""
        return None

    def identity(self, rows: Ints) -> str | None:
        """Say which rows of which files these are, if that needs no reading."""
        return None

    def is_guessed_wrong(self, other: Names) -> bool:
        """Tell whether `names` were only a guess, and are of other things than these names."""
        return False

    def remembered_at(self, rows: Ints | None) -> RowTable | None:
        """Return what a draw from labels with this table keeps of it."""
        return None


@dataclass(eq=False)
class FrameRows(RowTable):
    """A pandas ``DataFrame`` or ``Series``, or the ``obs`` or ``var`` of an AnnData."""

    frame: Any
    index: Any = None

    def token(self, rows: Ints) -> str | None:
        return None if self.index is None else f"index {id(self.index)}"

    def names(self, rows: Ints) -> Names | None:
        return None if self.index is None else Names(self.index.take(rows), rows, Numbering.NONE)

    def column(self, title: Hashable, rows: Ints) -> Names | None:
        # A Series keeps its name through any computation, so that says nothing of its values.
        if not is_instance(self.frame, "pandas", "DataFrame") or title not in self.frame:
            return None
        return Names(self.frame[title].iloc[rows].to_numpy(), rows)


@dataclass(eq=False)
class DrawnRows(RowTable):
    """The values that some columns had at the rows of a sample."""

    columns: Mapping[Hashable, Names | None]

    def __post_init__(self) -> None:
        self.checked_columns = tuple(self.columns)

    def column(self, title: Hashable, rows: Ints) -> Names | None:
        found = self.columns.get(title)
        return found and found.kept(rows)

    def remembered_at(self, rows: Ints | None) -> RowTable:
        return self


@dataclass(eq=False)
class CoordinateRows(RowTable):
    """The xarray coordinates along a dimension that has no index, such as stations' ids."""

    variables: Mapping[Hashable, Any]
    #: The ascending rows that the variables hold, unless they hold all.
    at: Ints | None = None

    def __post_init__(self) -> None:
        self.checked_columns = tuple(self.variables)

    def column(self, title: Hashable, rows: Ints) -> Names | None:
        if (variable := self.variables.get(title)) is None:
            return None
        if self.at is not None:
            return Names(variable.values, self.at, Numbering.NONE).kept(rows)
        return Names(variable[rows].values, rows)

    def remembered_at(self, rows: Ints | None) -> RowTable:
        if rows is None or self.at is not None:
            return self
        return CoordinateRows({name: v[rows].compute() for name, v in self.variables.items()}, rows)

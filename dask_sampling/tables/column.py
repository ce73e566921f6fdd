"""`Column`: stored values with what gives them their meaning, read at any rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.align.names import Numbering
from dask_sampling.choose.coding import Coded
from dask_sampling.errors import FormatError
from dask_sampling.plan.answers import join
from dask_sampling.plan.boxes import whole
from dask_sampling.plan.limits import MOST_HELD_LABEL_BYTES
from dask_sampling.plan.request import Ints, Request
from dask_sampling.sources.memory import InMemory
from dask_sampling.sources.source import ArraySource, digest, read
from dask_sampling.storage.location import Location
from dask_sampling.tables.values import (
    Labels,
    as_objects_if_text,
    decoded,
    in_native_order,
    labels_of,
)

#: Turns stored values into labels or codes. It may need their file to be open.
Decode = Callable[[Labels], Labels]

#: Some positions, a range of them, or ``None`` for all.
Wanted = Ints | slice | None

_PIECE_BYTES = 32 << 20


@dataclass(frozen=True, eq=False)
class Column:
    """An array of ``values``, or one ``part`` of it. ``name`` is for messages."""

    name: str
    values: ArraySource
    #: What its table calls it.
    title: str = ""
    #: A field's name, or a position along the last axis.
    part: str | int | None = None
    #: What the values are positions in. A negative position is a missing value.
    categories: Column | None = None
    ordered: bool = False
    #: An array that is true for missing values.
    mask: ArraySource | None = None
    #: The stored values that stand for a missing one.
    fills: tuple[Any, ...] = ()
    decode: Decode | None = None
    #: Whether pandas shows missing text as NaN, and not as its own NA.
    shows_nan: bool = False
    #: Whether these are the cells of a text file, which may yet turn out to be numbers.
    is_untyped: bool = False
    #: The packing, units and so on, in which columns that are joined must agree.
    meaning: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def held(cls, name: str, values: Labels | Coded, title: str = "") -> Column:
        """Return the column of values that are in memory."""
        if not isinstance(values, Coded):
            return cls(name, InMemory(values), title)
        codes = values.codes
        if codes.size and codes.max() >= len(values.values):
            codes = np.where(codes < len(values.values), codes.astype(np.int64), -1)
        return cls(name, InMemory(codes), title, categories=cls.held(name, values.values))

    def __len__(self) -> int:
        return self.values.shape[0]

    def __bool__(self) -> bool:
        return True

    @property
    def is_plain(self) -> bool:
        """Whether the stored values are numbers, and are the labels."""
        is_whole = self.part is None and self.categories is None and self.mask is None
        return is_whole and self.decode is None and self.values.dtype.kind in "biuf"

    @cached_property
    def numbering(self) -> Numbering:
        """Whether the values count the rows, from 0 as pandas does or from 1 as R does."""
        return Numbering.of(self.read()) if self.holds_integers else Numbering.NONE

    @property
    def holds_integers(self) -> bool:
        return self.is_plain and self.values.dtype.kind in "iu"

    def sources(self) -> Iterator[ArraySource]:
        yield from filter(None, (self.values, self.mask))
        if self.categories is not None:
            yield from self.categories.sources()

    def locations(self) -> list[Location]:
        """Return every file that holds a part of the column, wherever links have led."""
        return [location for source in self.sources() for location in source.locations()]

    def token(self) -> str:
        return digest(
            self.name if self.decode else None,
            self.part,
            [source.token() for source in self.sources()],
        )

    def pinned(self) -> Column:
        """Return the column so that it reads the version that was opened, or fails."""
        return replace(
            self,
            values=self.values.pinned(),
            mask=self.mask and self.mask.pinned(),
            categories=self.categories and self.categories.pinned(),
        )

    def read(self, rows: Wanted = None) -> Labels:
        """Return the values of some rows, or of all. A missing one is NaN, NaT or ``None``."""
        if self.categories is not None:
            return labels_of(self.coded(rows))
        values = self._decoded(rows)
        missing = self._missing(values, rows)
        if missing is None or not missing.any():
            return values
        values = values.astype(values.dtype if values.dtype.kind == "f" else object)
        values[missing] = None
        return values

    def as_labels(self, rows: Wanted = None) -> Labels | Coded:
        """Return what `read` does, but as codes where the column has those at hand."""
        return self.read(rows) if self.categories is None else self.coded(rows)

    def coded(self, rows: Wanted = None) -> Coded:
        """Return the categories of a column that has them, and the rows' positions in those."""
        assert self.categories is not None
        categories, codes = as_objects_if_text(self.categories.read()), self._decoded(rows)
        count = len(categories)
        if codes.dtype.kind not in "iu" or (codes.size and codes.max() >= count):
            raise FormatError(
                f"{self.name} is corrupt: its codes do not fit its {count} categories. To sample "
                "by the codes themselves, read their array with open_array."
            )
        # A code of -1 means missing, and would otherwise select the last category.
        positions = codes.astype(np.min_scalar_type(-count - 1))
        positions[codes < 0] = count
        return Coded(categories, positions)

    def to_pandas(self, rows: Wanted = None) -> Any:
        """Return some rows as the array that pandas would hold, with all the categories."""
        import pandas

        if self.categories is not None:
            coded = self.coded(rows)
            codes = np.where(coded.codes < len(coded.values), coded.codes, -1)
            return pandas.Categorical.from_codes(codes, in_native_order(coded.values), self.ordered)
        values = in_native_order(as_objects_if_text(self._decoded(rows)))
        missing = None if self.mask is None else self._missing(values, rows)
        if missing is None:
            return values
        if values.dtype.kind in "iub":
            arrays = pandas.arrays
            return (arrays.BooleanArray if values.dtype == bool else arrays.IntegerArray)(
                values, missing
            )
        text = pandas.StringDtype(na_value=np.nan) if self.shows_nan else "string"
        held = values.astype(object)
        held[missing] = None
        return pandas.array(held, text if values.dtype == object else None)

    def stored(self, rows: Wanted = None) -> Labels:
        """Read values as they are stored, holding little of any other field at a time."""
        source = self.values
        if isinstance(rows, slice):
            return self._part_of(source.read_box((rows, *whole(source.shape[1:]))))
        if rows is not None:
            return self._part_of(
                np.asarray(read(source, Request.at({0: rows}, source.shape)))[:, 0]
            )
        size = len(self) if self.part is not None else source.nbytes(source.shape)
        if size > MOST_HELD_LABEL_BYTES:
            raise FormatError(
                f"{self.name} has shape {source.shape}, past the limit of 1 TiB of labels in "
                "memory. If that shape is right, stream them with open_array."
            )
        if isinstance(source, InMemory):
            return self._part_of(source.array)
        length, unit = len(self), source.block_unit()[0]
        step = unit * max(1, _PIECE_BYTES // max(1, source.nbytes((unit, *source.shape[1:]))))
        others = whole(source.shape[1:])
        starts = range(0, max(length, 1), step)
        boxes = [(slice(start, min(start + step, length)), *others) for start in starts]
        values: Labels = join([self._part_of(source.read_box(box)) for box in boxes])
        return values

    def _part_of(self, rows: Labels) -> Labels:
        if self.part is None:
            return rows
        return np.array(rows[self.part] if isinstance(self.part, str) else rows[..., self.part])

    def _decoded(self, rows: Wanted) -> Labels:
        values = self.stored(rows)
        values = values if self.decode is None else self.decode(values)
        # What is in memory has been decoded, or is as its owner wants it.
        return values if isinstance(self.values, InMemory) else decoded(values)

    def _missing(self, values: Labels, rows: Wanted) -> NDArray[np.bool_] | None:
        if self.mask is not None:
            return np.asarray(Column(self.name, self.mask).stored(rows) != 0)
        if not self.fills or values.dtype.names:
            return None
        return np.asarray(np.logical_or.reduce([values == fill for fill in self.fills]))


def untyped_column(table: str, title: str, texts: list[str | None], codes: Labels) -> Column:
    """Return cells that are positions in ``texts``, of which ``None`` is a missing value."""
    name = f"{title!r} of {table}"
    cells = Column.held(name, np.array(texts, object))
    return Column(name, InMemory(codes), title, categories=cells, is_untyped=True)

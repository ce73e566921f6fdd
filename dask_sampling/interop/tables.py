"""AnnData's tables without pandas: some rows of each, joined as ``anndata.concat`` does."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from dask_sampling.choose.coding import is_missing
from dask_sampling.errors import FormatError
from dask_sampling.formats.anndata import UNNAMED_INDEX, ColumnArrays, StoredTable
from dask_sampling.opening.joining import as_text, places_of
from dask_sampling.plan.boxes import whole
from dask_sampling.plan.request import Ints, Request
from dask_sampling.sources.source import ArraySource, read


@dataclass(frozen=True)
class Column:
    """Values in memory, with the members of `ColumnArrays`. Text is ``str`` objects."""

    values: np.ndarray
    categories: np.ndarray | None = None
    ordered: bool = False
    mask: np.ndarray | None = None
    na_value: str = ""

    @classmethod
    def read(cls, stored: ColumnArrays, rows: Ints | None = None) -> Column:
        """Read some rows, or all."""
        return cls.undecoded(stored, rows).decoded()

    def decoded(self) -> Column:
        return replace(self, values=in_memory(self.values))

    @classmethod
    def undecoded(cls, stored: ColumnArrays, rows: Ints | None = None) -> Column:
        """Read values as they are stored, which is enough to compare them."""
        values = _read(stored.values, rows)
        values = values if stored.field is None else values[stored.field]
        if stored.mask is not None:
            return cls(values, mask=_read(stored.mask, rows) != 0, na_value=stored.na_value)
        if stored.categories is None:
            return cls(values)
        categories = cls.read(stored.categories).labels()
        if values.dtype.kind not in "iu" or (values >= len(categories)).any():
            raise FormatError(
                f"{stored.name} is corrupt: its codes do not fit its {len(categories)} categories."
            )
        return cls(values, categories, stored.ordered)

    def __getitem__(self, rows: Ints | slice) -> Column:
        mask = None if self.mask is None else self.mask[rows]
        return replace(self, values=self.values[rows], mask=mask)

    def labels(self) -> np.ndarray:
        """Return what the values stand for. Where any is missing, it is NaN among objects."""
        if self.categories is not None:
            if (self.values >= 0).all():
                return self.categories.take(self.values)
            return np.append(self.categories.astype(object), np.nan).take(self.values.clip(-1))
        if self.mask is None or not self.mask.any():
            return self.values
        return np.where(self.mask, np.nan, self.values.astype(object))

    def with_gaps_marked(self) -> Column:
        """Make objects categorical if some are missing, as anndata does to write them."""
        if self.values.dtype != object or is_plain(self.values):
            return self
        present = self.values[~is_missing(self.values)].tolist()
        if not all(map(np.isscalar, present)):
            return self  # The writer refuses it.
        names = sorted(set(present), key=_natural)
        is_text = any(isinstance(name, str) for name in names)
        categories = np.array(names, object if is_text or not names else None)
        return Column(places_of(self.values, categories), categories)


Held = TypeVar("Held", Column, ColumnArrays)


@dataclass(frozen=True)
class Table(Generic[Held]):
    """A dataframe, of stored columns or of those in memory."""

    index: Held
    index_name: str
    columns: dict[str, Held]


def open_table(table: StoredTable) -> Table[ColumnArrays]:
    """Return a table that stays valid after its file has closed."""
    index, *_ = table.index_and_names
    names = table.names[1:] if table.index is None else table.names
    return Table(table.column(index), index, {name: table.column(name) for name in names})


def read_table(table: Table[ColumnArrays], rows: Ints | None = None) -> Table[Column]:
    columns = {name: Column.read(column, rows) for name, column in table.columns.items()}
    return Table(Column(Column.read(table.index, rows).labels()), table.index_name, columns)


def rows_of(table: Table[Column], rows: Ints | slice) -> Table[Column]:
    columns = {name: column[rows] for name, column in table.columns.items()}
    return Table(table.index[rows], table.index_name, columns)


def _read(source: ArraySource, rows: Ints | None) -> np.ndarray:
    if rows is None:
        return np.asarray(source.read_box(whole(source.shape)))
    return np.asarray(read(source, Request.at({0: rows}, source.shape))[:, 0])


def in_memory(values: np.ndarray) -> np.ndarray:
    """Return stored values as pandas wants them: text decoded, and numbers in the native order."""
    if values.dtype.names:
        fields = {name: in_memory(values[name]) for name in values.dtype.names}
        types = [(name, each.dtype, each.shape[values.ndim :]) for name, each in fields.items()]
        records = np.empty(values.shape, types)
        for name, each in fields.items():
            records[name] = each
        return records
    if values.dtype.kind in "OSTU":
        return as_text(values)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def is_plain(values: np.ndarray) -> bool:
    """Tell whether any objects in an array are text, as a file can hold no others."""
    if values.dtype.names:
        return all(is_plain(values[name]) for name in values.dtype.names)
    return values.dtype != object or all(isinstance(each, str | bytes) for each in values.flat)


def shared(groups: Iterable[Iterable[str]], *, outer: bool) -> list[str]:
    """Return the names that every group has, or with ``outer`` any, in their order."""
    first, *others = map(dict.fromkeys, groups)
    if outer:
        return list({name: None for group in (first, *others) for name in group})
    return [name for name in first if all(name in group for group in others)]


def common_index_name(tables: Sequence[Table[Any]]) -> str:
    names = {table.index_name for table in tables}
    return names.pop() if len(names) == 1 else UNNAMED_INDEX


def join_tables(tables: Sequence[Table[Column]], *, outer: bool) -> Table[Column]:
    """Put tables end to end. A column's type does not depend on which rows each one holds."""
    lengths = [len(table.index.values) for table in tables]
    columns = {
        name: _join_columns([table.columns.get(name) for table in tables], lengths)
        for name in shared((table.columns for table in tables), outer=outer)
    }
    index = Column(np.concatenate([table.index.values for table in tables]))
    return Table(index, common_index_name(tables), columns)


def _join_columns(columns: Sequence[Column | None], lengths: Sequence[int]) -> Column:
    present = [column for column in columns if column is not None]
    has_gaps, kinds = len(present) < len(columns), {each.values.dtype.kind for each in present}
    are_masked = [each.mask is not None for each in present]

    def joined(parts: Iterable[np.ndarray], gap: Any, dtype: Any) -> np.ndarray:
        given = iter(parts)
        pairs = zip(columns, lengths, strict=True)
        filled = [np.full(n, gap, dtype) if each is None else next(given) for each, n in pairs]
        return np.concatenate(filled, dtype=dtype)

    if (categories := _joined_categories(present)) is not None:
        codes = (_recoded(each, categories) for each in present)
        dtype = np.min_scalar_type(-len(categories) - 1)
        return Column(joined(codes, -1, dtype), categories, any(each.ordered for each in present))
    are_numbers = kinds == {"b"} or kinds <= set("iufc")
    if any(each.categories is not None for each in present) or not (are_numbers or all(are_masked)):
        return Column(joined((each.labels() for each in present), np.nan, object))
    dtype = np.result_type(*(each.values for each in present))
    values = [each.values for each in present]
    if any(are_masked) or (has_gaps and kinds == {"b"}):
        masks = (np.zeros(len(c.values), bool) if c.mask is None else c.mask for c in present)
        held, mask = joined(values, 0 if are_numbers else "", dtype), joined(masks, True, bool)
        if dtype.kind in "fc":
            return Column(np.where(mask, np.nan, held))
        return Column(held, mask=mask, na_value=present[0].na_value)
    return Column(joined(values, np.nan, float if has_gaps and dtype.kind in "iu" else dtype))


def _joined_categories(columns: Sequence[Column]) -> np.ndarray | None:
    """Return the categories of the join, unless it cannot be categorical."""
    lists = [each.categories for each in columns if each.categories is not None]
    if len(lists) < len(columns):
        return None
    filled = [each for each in lists if len(each)] or lists
    if any(each.ordered for each in columns):
        are_alike = all(np.array_equal(each, filled[0]) for each in filled)
        return filled[0] if are_alike and all(each.ordered for each in columns) else None
    names = {name for each in filled for name in each.tolist()}
    if len(lists[0]) == len(names):
        return lists[0]
    if all(each.dtype != object for each in filled):
        return np.unique(np.concatenate(filled))
    return np.array(sorted(names, key=_natural), object)


def _natural(name: object) -> tuple[list[int | str], str]:
    pieces = re.split(r"(\d+)", unicodedata.normalize("NFD", str(name)))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], str(name)


def _recoded(column: Column, categories: np.ndarray) -> np.ndarray:
    assert column.categories is not None
    return np.append(places_of(column.categories, categories), -1).take(column.values.clip(-1))


def same(one: Any, other: Any) -> bool:
    """Tell whether two things in memory hold the same values. NaN equals NaN."""
    if type(one) is not type(other):
        return False
    if isinstance(one, Table):
        return same(one.index, other.index) and same(one.columns, other.columns)
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, Column):
        pair = one.labels(), other.labels()
        # One file may hold as bytes what another has as text.
        return same(*pair) or same(*map(in_memory, pair))
    if one is None or one.shape != other.shape:
        return one is None
    if not isinstance(one, np.ndarray):
        return bool((one != other).nnz == 0)
    if one.dtype.names or other.dtype.names:
        names = one.dtype.names or ()
        return names == other.dtype.names and all(same(one[at], other[at]) for at in names)
    differs = one != other
    one, other = one[differs], other[differs]
    return bool(((one != one) & (other != other)).all())

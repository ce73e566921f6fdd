"""Puts the columns of several files end to end, and tells whether their text is numbers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dask_sampling.choose.coding import Coded, encode, is_missing
from dask_sampling.errors import FormatError
from dask_sampling.sources.memory import Range
from dask_sampling.tables.column import Column, Wanted
from dask_sampling.tables.meaning import require_same_meaning
from dask_sampling.tables.values import Labels, labels_of

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,38}")
# An exponent needs its sign, as programs write it: 2E3 is more likely a well of a plate.
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[+-][0-9]{2})?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
# How R and NumPy write a missing number.
_NO_NUMBER = ("NA", "nan", "NaN")


def read_joined(columns: Sequence[Column], files: Sequence[str]) -> Labels:
    """Read one column of each file, and return their values end to end."""
    for other in columns[1:]:
        require_same_meaning(columns[0].name, columns[0].meaning, other.name, other.meaning)
    cells = {at: column.coded() for at, column in enumerate(columns) if column.is_untyped}
    # One file's 7 must stay text if another has 007, so text files are typed together.
    texts = list({text for each in cells.values() for text in each.values.tolist()} - {None})
    numbers = [text for text in texts if text not in _NO_NUMBER]
    if (numbers or not texts) and (values := _as_numbers(numbers)) is not None:
        texts = numbers
    else:
        values = np.array(texts, object)
    position = {text: at for at, text in enumerate(texts)}

    def with_type(coded: Coded) -> Labels:
        codes = np.array(
            [position.get(text, len(texts)) for text in coded.values.tolist()], np.intp
        )
        return labels_of(Coded(values, codes)).take(coded.codes)

    arrays = [
        with_type(cells[at]) if at in cells else each.read() for at, each in enumerate(columns)
    ]
    return arrays[0] if len(arrays) == 1 else _concatenate(arrays, files)


def typed(column: Column) -> Column:
    """Return a text file's cells as numbers if they are such, and any other column as it is."""
    if not column.is_untyped:
        return column
    return Column.held(column.name, read_joined([column], [column.name]), column.title)


def _as_numbers(texts: list[str]) -> Labels | None:
    """Return numbers if each text is one, plainly written."""
    if all(map(_INTEGER.fullmatch, texts)):
        integers = list(map(int, texts))
        return np.array(integers, np.int64 if all(abs(n) < 2**63 for n in integers) else object)
    pointed = [text for text in texts if not _INTEGER.fullmatch(text)]
    grouped = len(pointed) < len(texts) and all(map(_THOUSANDS.fullmatch, pointed))
    if not grouped and all(map(_DECIMAL.fullmatch, pointed)):
        numbers = np.array(texts, np.float64)
        # 1 and 1.0 are one class, but 1.1 and 1.10 are two.
        fractions = numbers[numbers != numbers.round()]
        if len(np.unique(fractions)) == len(fractions) and abs(numbers).max() < 2**53:
            return numbers
    return None


def _concatenate(arrays: list[Labels], files: Sequence[str]) -> Labels:
    if any(array.ndim == 1 for array in arrays):
        arrays = [array[:, 0] if array.shape[1:] == (1,) else array for array in arrays]
    kinds = {_kind(array): file for array, file in zip(arrays, files, strict=True)}
    kinds.pop("", None)
    if len(kinds) > 1:
        (one, first), (other, second) = list(kinds.items())[:2]
        raise FormatError(
            f"The labels of {first} are {one}, but those of {second} are {other}. "
            "Read the files one by one, and convert their labels before joining them."
        )
    filled = [array for array in arrays if len(array)] or arrays[:1]
    dtypes = {array.dtype.kind for array in filled}
    # NumPy would round large integers to floats, and spell a NaN among texts.
    if len(dtypes) > 1 and np.result_type(*filled).kind not in "iu":
        filled = [array.astype(object) for array in filled]
    return np.concatenate(filled)


def _kind(array: Labels) -> str:
    """Say what labels are, in words that differ if they cannot be joined; nothing if none is."""
    present = (value for value in array.flat if not is_missing(np.fromiter([value], object))[0])
    example = next(present, None)
    if example is None:
        return ""
    if array.dtype.names:
        kind = f"records of {array.dtype}"
    elif isinstance(example, int | float | np.number | np.bool_):
        kind = "numbers"
    else:
        kind = "text" if isinstance(example, str) else type(example).__name__
    return f"{kind} in rows of shape {array.shape[1:]}" if array.ndim > 1 else kind


def joined_column(columns: Sequence[Column], files: Sequence[str]) -> Column:
    """Return the columns of several files as one, of which any range of rows can be read."""
    if len(columns) == 1:
        return typed(columns[0])
    for other in columns[1:]:
        require_same_meaning(columns[0].name, columns[0].meaning, other.name, other.meaning)
    first, length = columns[0], sum(map(len, columns))
    parts = list(map(typed, columns))
    return _JoinedColumn(first.name, Range((length,)), first.title, parts=parts, files=files)


@dataclass(frozen=True, eq=False)
class _JoinedColumn(Column):
    parts: Sequence[Column] = field(kw_only=True)
    files: Sequence[str] = field(kw_only=True)

    def _touched(self, rows: Wanted) -> Iterator[tuple[Column, str, slice]]:
        assert not isinstance(rows, np.ndarray)
        start, stop, _ = (rows or slice(None)).indices(len(self))
        for part, file in zip(self.parts, self.files, strict=True):
            if max(start, 0) < min(stop, len(part)):
                yield part, file, slice(max(start, 0), min(stop, len(part)))
            start, stop = start - len(part), stop - len(part)

    def as_labels(self, rows: Wanted = None) -> Labels | Coded:
        found = [(part.as_labels(own), file) for part, file, own in self._touched(rows)]
        coded = [each if isinstance(each, Coded) else encode(each) for each, _ in found]
        if len(coded) < 2:
            return coded[0] if coded else np.empty(0, object)
        every = encode(_concatenate([each.values for each in coded], [file for _, file in found]))
        own_codes = np.split(every.codes, np.cumsum([len(each.values) for each in coded[:-1]]))
        codes = [
            np.append(own, len(every.values))[each.codes]
            for own, each in zip(own_codes, coded, strict=True)
        ]
        return Coded(every.values, np.concatenate(codes))

    def read(self, rows: Wanted = None) -> Labels:
        found = self.as_labels(rows)
        return labels_of(found) if isinstance(found, Coded) else found

    def to_pandas(self, rows: Wanted = None) -> Any:
        import pandas

        parts = [pandas.Series(part.to_pandas(own)) for part, _, own in self._touched(rows)]
        return pandas.concat(parts).array if parts else np.empty(0, object)

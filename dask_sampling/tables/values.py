"""Stored values as the labels that people expect: text decoded, numbers typed, gaps kept."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.coding import Coded, encode, is_missing
from dask_sampling.errors import FormatError

Labels = NDArray[Any]

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,38}")
# An exponent needs its sign, as programs write it: 2E3 is more likely a well of a plate.
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[+-][0-9]{2})?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")


@dataclass(frozen=True)
class TextColumn:
    """A column of a text file, not yet typed: each row's position in ``texts``."""

    texts: list[str]
    codes: NDArray[np.int32]


def expand(coded: Coded) -> Labels:
    """Return each row's label. A missing one is NaN, NaT or, in an object array, ``None``."""
    values = coded.values
    if coded.codes.size and coded.codes.max() >= len(values):
        if values.dtype.kind in "fcMm":
            gap = np.array(["NaT" if values.dtype.kind in "Mm" else "nan"]).astype(values.dtype)
            values = np.append(values, gap)
        else:
            values = np.append(values.astype(object), np.array([None]))
    return np.asarray(values.take(coded.codes, axis=0))


def decoded(values: Labels, encoding: str = "utf-8") -> Labels:
    """Return bytes as ``str`` objects. They stay as they are unless all of them decode."""
    if values.dtype.kind not in "SOT":
        return values
    try:
        return mapped(lambda x: x.decode(encoding) if isinstance(x, bytes) else x, values)
    except (UnicodeError, LookupError):
        return values


def mapped(function: Callable[[Any], object], values: Labels) -> Labels:
    """Apply a function to each label, calling it once for all that are equal."""
    coded = encode(values)
    results = np.fromiter(map(function, coded.values), object, len(coded.values))
    return results.take(coded.codes).reshape(values.shape)


def join(parts: Sequence[Labels | TextColumn], files: Sequence[str]) -> Labels:
    """Put the labels of several files end to end."""
    # One file's 7 must stay text if another has 007, so text files are typed together.
    texts = {text for part in parts if isinstance(part, TextColumn) for text in part.texts} - {""}
    position = {text: at for at, text in enumerate(texts)} | {"": len(texts)}
    values = _typed(list(texts))

    def typed(cells: TextColumn) -> Labels:
        codes = np.array([position[text] for text in cells.texts], np.int32)
        return expand(Coded(values, codes[cells.codes]))

    arrays = [typed(part) if isinstance(part, TextColumn) else part for part in parts]
    return arrays[0] if len(arrays) == 1 else _concatenate(arrays, files)


def _typed(texts: list[str]) -> Labels:
    """Return numbers if each text is one, plainly written, and otherwise the texts."""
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
    return np.array(texts, object)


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

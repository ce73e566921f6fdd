"""Finding the clusters that a caller names, however the labels happen to be stored."""

from __future__ import annotations

import difflib
import re
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal, InvalidOperation
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.coding import are_combinations, as_objects
from dask_sampling.errors import (
    Argument,
    ArgumentTypeError,
    Message,
    UnknownNameError,
    list_nearest,
    warn,
)

_MOST_COMPARED = 5000
_MOST_SPELLINGS_CHECKED = 20


@dataclass(frozen=True)
class LabelLookup:
    """Distinct labels, looked up by value. Text finds bytes, and 0.1 finds a float32's 0.1."""

    values: NDArray[Any]

    @cached_property
    def _positions(self) -> dict[Hashable, int]:
        return {_plain(value): at for at, value in enumerate(self.values.tolist())}

    @cached_property
    def _loose_positions(self) -> dict[Hashable, int]:
        return {_loose(value): at for value, at in self._positions.items()}

    def find(self, label: Any) -> int | None:
        """Return the label's position, or None."""
        kind = self.values.dtype.kind
        if kind in "Mm" or (kind == "f" and isinstance(label, float | np.floating)):
            try:
                with np.errstate(over="ignore"):
                    label = np.array(label, self.values.dtype).item()
            except (TypeError, ValueError):
                return None
        try:
            position = self._positions.get(_plain(label))
            if position is None and kind == "O":
                return self._loose_positions.get(_loose(_plain(label)))
            return position
        except TypeError as error:
            raise ArgumentTypeError(f"{label!r} is not a label ({error}).") from error

    def require(self, label: object) -> int:
        """Return the label's position, or raise an error that lists the nearest real ones."""
        position = self.find(label)
        if position is None:
            raise UnknownNameError(
                f"No eligible row has the label {_plain(label)!r}. "
                f"The clusters are: {self._nearest(_plain(label)) or 'none'}."
            )
        return position

    def among(self, labels: list[Any]) -> NDArray[np.bool_]:
        """Mark the values that are listed. Other labels may be listed too."""
        marked = np.zeros(len(self.values), bool)
        marked[[at for at in map(self.find, labels) if at is not None]] = True
        return marked

    def refuse_slips(self, absent: list[Any]) -> None:
        """Raise if a label in ``exclude`` differs from a real one only in case, spaces or type."""
        slips = {_spelling(label): label for label in map(_plain, absent) if label is not None}
        for value in map(_loose_float, map(_plain, as_objects(self.values) if slips else [])):
            for part in (value, *value) if isinstance(value, tuple) else (value,):
                slip = slips.get(_spelling(part))
                if slip is None or not _differ_only_in_form(slip, part):
                    continue
                remedy = (
                    f"Write it as {value!r}."
                    if part is value
                    else "Each label is a combination of columns: list those, or pass a mask."
                )
                raise UnknownNameError(
                    Message(
                        Argument("exclude"),
                        f" has {slip!r}, which is no label, so {value!r} would stay in. {remedy}",
                    )
                )

    def warn_of_misspelling(self, absent: list[Any]) -> None:
        """Warn if an absent label in ``exclude`` looks like a misspelling of a real one."""
        texts = [label for label in map(_plain, absent) if isinstance(label, str | tuple)]
        for label in texts[:_MOST_SPELLINGS_CHECKED]:
            if (meant := _spelled_like(label, self._positions)) is not None:
                warn(
                    f"exclude has {label!r}, which no row has, so {meant!r} stays in. "
                    "If you meant that, spell it so."
                )

    def _nearest(self, label: Any) -> str:
        known: list[Any] = [_plain(value) for value in as_objects(self.values)]
        if self.values.dtype.kind in "iuf" and isinstance(label, int | float):
            known.sort(key=lambda value: abs(value - label))
            more = f" and {len(known) - 10} more" if len(known) > 10 else ""
            return ", ".join(map(repr, known[:10])) + more
        if len(known) <= _MOST_COMPARED:
            return list_nearest(label, known)
        # Comparing spellings is slow, so look only at those that sort near the label.
        known.sort(key=str)
        at = sum(str(value) < str(label) for value in known)
        near = list_nearest(label, known[max(at - 5, 0) : at + 5])
        return f"{near} and others, {len(known):,} in all"


def listed(labels: Any, *, like: NDArray[Any]) -> list[Any]:
    """Return one label, or a collection of them, as a list."""
    is_one = isinstance(labels, tuple) and labels and not isinstance(labels[0], tuple)
    if is_one and are_combinations(like):
        return [labels]
    if isinstance(labels, np.ndarray):
        return as_objects(labels.ravel())
    if hasattr(labels, "to_pylist"):
        return list(labels.to_pylist())
    if isinstance(labels, str | bytes) or not isinstance(labels, Iterable):
        return [labels]
    return list(labels)


def label_text(label: object) -> str:
    """Return a label as it is shown to people."""
    if isinstance(label, tuple):
        return " / ".join(map(label_text, label))
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


def name_clusters(labels: NDArray[Any]) -> str:
    """Name the first few of some clusters in a message."""
    names = ", ".join(map(repr, as_objects(labels[:5])))
    more = f" and {len(labels) - 5:,} more" if len(labels) > 5 else ""
    return f"the cluster{'s' * (len(labels) > 1)} {names}{more}"


def _plain(label: Any) -> Any:
    if isinstance(label, np.generic) and label.dtype.kind not in "Mm":
        label = label.item()
    if isinstance(label, tuple):
        return tuple(map(_plain, label))
    return label.decode(errors="surrogateescape") if isinstance(label, bytes) else label


def _loose_float(label: Any) -> Any:
    """Return a narrow float as it is written: a float32's 0.1 as 0.1."""
    if not isinstance(label, float):
        return label
    with np.errstate(over="ignore"):
        exact = [kind(label) for kind in (np.float16, np.float32) if float(kind(label)) == label]
    return float(str(exact[0])) if exact else label


def _loose(label: Any) -> Any:
    """Normalise a float or a time, for labels in an object array, which has no common dtype."""
    if isinstance(label, tuple):
        return tuple(map(_loose, label))
    if isinstance(label, np.datetime64 | np.timedelta64):
        with suppress(TypeError, OverflowError):  # A span of months has no length.
            if (micro := label.astype(f"{label.dtype.kind}8[us]")) == label:
                return micro.item()
    return datetime.combine(label, time()) if type(label) is date else _loose_float(label)


def _spelled_like(label: Hashable, values: Iterable[Hashable]) -> Hashable:
    """Return the value that a label is probably a misspelling of, or None."""

    def words(value: Hashable) -> str:
        return " ".join(label_text(value).casefold().replace("_", " ").split())

    # Numbers, signs and initials distinguish labels: "CD4+ T" is not a typo for "CD8+ T" or "CD4-
    # B".
    marks = re.compile(r"-?\d+|\b\w\w?\b|[+-](?!\w)").findall
    wanted = words(label)
    spellings = {words(value): value for value in islice(values, _MOST_COMPARED)}
    close = difflib.get_close_matches(wanted, spellings, cutoff=0.8)
    bare = re.compile(r" |(?<=\w)-(?=\w)")
    for text in close:
        if marks(text) == marks(wanted) or bare.sub("", text) == bare.sub("", wanted):
            return spellings[text]
    return None


def _spelling(label: Any) -> Hashable:
    """Return what is left of a label without its case, spaces and type."""
    if isinstance(label, tuple):
        return tuple(map(_spelling, label))
    text = _squeezed(label)
    with suppress(InvalidOperation):
        if (number := Decimal(text)).is_finite():
            return number
    return text


def _squeezed(label: Any) -> str:
    return "".join(label_text(label).casefold().split())


def _differ_only_in_form(one: Any, other: Any) -> bool:
    """Tell whether two labels with equal ``_spelling`` are the same. "7" and "07" are not."""
    if isinstance(one, tuple):
        return all(map(_differ_only_in_form, one, other))
    are_texts = isinstance(one, str) and isinstance(other, str)
    return not are_texts or _squeezed(one) == _squeezed(other)


def labels_typed_as(texts: Sequence[str], values: NDArray[Any]) -> list[Any]:
    """Return the labels that command-line texts stand for. An empty text means missing."""
    names, shown = LabelLookup(values), {label_text(value): value for value in values}
    found: list[Any] = []
    for text in texts:
        position = None
        with suppress(ValueError):
            position = names.find(int(text) if text.lstrip("+-").isdigit() else float(text))
        if text in shown or position is not None:
            found.append(shown[text] if text in shown else values[position])
        elif text:
            names.refuse_slips([text])
            known = list_nearest(text, list(shown)[:5000])
            warn(
                Message(
                    f"No row has the label {text!r} that ",
                    Argument("exclude"),
                    f" names. The labels are {known}.",
                )
            )
    return [*found, None] if "" in texts else found

"""Matches the genes of several AnnData by name, and finds those that a caller asks for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dask_sampling.align.indices import checked_rows, checked_slice
from dask_sampling.align.names import places_of
from dask_sampling.errors import (
    Argument,
    ArgumentError,
    FormatError,
    Message,
    SamplingError,
    UnknownNameError,
    list_nearest,
    message_of,
)
from dask_sampling.interop.parts import Parts
from dask_sampling.libraries import is_pandas
from dask_sampling.plan.request import Ints
from dask_sampling.tables.values import as_objects_if_text


@dataclass(frozen=True)
class Genes:
    """The names of a join's genes, and each one's position in every file, or -1."""

    names: np.ndarray
    places: Sequence[Ints]
    #: Those that the caller wants.
    kept: Ints | slice = field(default_factory=lambda: slice(None))

    @classmethod
    def joined(cls, files: Sequence[Parts], table: str, join: str | None) -> Genes:
        """Order the genes as ``anndata.concat`` does. Without ``join``, they must be the same."""
        first = files[0].genes[table]
        stored, lists = first.stored(), [as_objects_if_text(first.read())]
        for file in files[1:]:
            own = file.genes[table]
            # Names that are stored alike need not be decoded.
            is_same = not (first.categories or own.categories) and np.array_equal(
                own.stored(), stored
            )
            names = lists[0] if is_same else as_objects_if_text(own.read())
            lists.append(lists[0] if is_same or np.array_equal(names, lists[0]) else names)
        if all(names is lists[0] for names in lists):
            return cls(lists[0], [np.arange(len(first))] * len(files))
        sets = [set(names.tolist()) for names in lists]
        for file, names, distinct in zip(files, lists, sets, strict=True):
            if len(distinct) < len(names):
                raise FormatError(
                    f"{file.name} repeats a name in its {table}, so its genes cannot be matched "
                    "with those of the other files. Rewrite it after var_names_make_unique()."
                )
            if join is None and distinct != sets[0]:
                raise _other_genes(files[0], file, table, distinct ^ sets[0])
        if join == "outer":
            names = np.array(sorted(set.union(*sets)), object)
        else:
            common = set.intersection(*sets)
            names = np.array([name for name in lists[0] if name in common], object)
        if not len(names):
            raise FormatError(f"The files have no gene in common in their {table}. Rename them.")
        return cls(names, [places_of(names, each) for each in lists])


def _other_genes(first: Parts, other: Parts, table: str, odd: set[str]) -> FormatError:
    return FormatError(
        Message(
            f"{first.name} and {other.name} differ in the genes of their {table}: {len(odd):,} "
            f"are in only one, such as {min(odd)!r}. Pass ",
            Argument("join", "inner", wording='join="inner"'),
            " for those that all files have, or ",
            Argument("join", "outer", wording='join="outer"'),
            " for every one.",
        )
    )


def pick_genes(columns: Any, names: np.ndarray) -> Ints:
    """Return the positions of genes that are given by name, position, slice or mask."""
    if columns is None or isinstance(columns, slice):
        return np.arange(len(names))[checked_slice(columns or slice(None))]
    given = np.atleast_1d(np.asarray(columns))
    if is_pandas(columns) and given.dtype == bool and columns.index.dtype.kind not in "iu":
        index = np.asarray(columns.index)
        if not np.array_equal(index, names):
            given = given[_positions(names, index, "The index of columns")]
    if given.dtype.kind in "OTU" and all(isinstance(name, str) for name in given.flat):
        return _positions(given, names, "The data")
    try:
        return checked_rows(given, 1, len(names))
    except SamplingError as error:
        raise type(error)(Message(Argument("columns"), ": ", message_of(error))) from None


def _positions(wanted: np.ndarray, names: np.ndarray, holder: str) -> Ints:
    positions = places_of(wanted, names)
    if len(unknown := wanted[positions < 0].tolist()):
        more = f", nor {len(unknown) - 1:,} more that are wanted" if unknown[1:] else ""
        nearest = list_nearest(unknown[0], names.tolist(), limit=3)
        raise UnknownNameError(f"{holder} has no gene {unknown[0]!r}{more}. It has {nearest}.")
    if len(repeated := wanted[positions != len(names) - 1 - places_of(wanted, names[::-1])]):
        raise ArgumentError(
            f"{holder} has several genes called {str(repeated[0])!r}. Give columns as positions."
        )
    return positions

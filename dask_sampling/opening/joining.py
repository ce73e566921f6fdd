"""What stored arrays say of themselves, and whether those that are to be joined say the same."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from dask_sampling.align.names import Names, difference, places_of
from dask_sampling.errors import Argument, FormatError, Message
from dask_sampling.formats.node import Node
from dask_sampling.plan.request import Ints, Shape
from dask_sampling.tables.column import Column
from dask_sampling.tables.conventions import coordinates_along, names_along, spelled_meaning
from dask_sampling.tables.meaning import meaning_of, require_same_meaning, spelled

_USE_XARRAY = "Open each with xarray.open_dataset, line them up, and join them with xarray.concat."
_JOIN = Argument("join", "inner", wording='subset with join="inner"')


@dataclass(frozen=True)
class Description:
    """What the file of the array ``name`` says of it, apart from the axis that is joined."""

    name: str
    #: Packing, units, categories and the names of dimensions.
    meaning: Mapping[str, str] = field(default_factory=dict)
    #: The coordinates and the names of genes, each under its axis.
    coordinates: Mapping[int, Column] = field(default_factory=dict)
    genes: Mapping[int, Column] = field(default_factory=dict)

    @property
    def says_anything(self) -> bool:
        return bool(self.meaning or self.coordinates or self.genes)

    @classmethod
    def of(cls, node: Node, root: Node, shape: Shape, joined: int = 0) -> Description:
        """Describe an array. ``root`` is that of the whole file."""
        above = posixpath.dirname(node.path)
        meaning = spelled_meaning(node, (root.child(above) if above else None) or root)
        coordinates, genes, dimensions = {}, {}, dict(enumerate(node.dimensions()))
        for axis in set(range(len(shape))) - {joined}:
            if path := dimensions.get(axis):
                meaning[f"dimension {axis}"] = title = repr(posixpath.basename(path))
                scale = coordinates_along(node, root, axis)
                if scale and scale.leaf().shape == (shape[axis],):
                    coordinates[axis] = Column(title, scale.source())
                    meaning |= {f"{k} of {title}": v for k, v in spelled(meaning_of(scale)).items()}
            elif (names := names_along(node, root, axis)) and names.values.shape == (shape[axis],):
                genes[axis] = names
        return cls(str(node), meaning, coordinates, genes)


class Agreement:
    """Compares the arrays of a join with the first, whose names are read once."""

    def __init__(self, first: Description) -> None:
        self._first, self._stored = first, cache(Column.stored)

    def require(self, other: Description) -> None:
        """Refuse an array whose stored values, or positions, mean something else."""
        first = self._first
        require_same_meaning(first.name, first.meaning, other.name, other.meaning)
        for axis in first.coordinates.keys() & other.coordinates.keys():
            ours, theirs = first.coordinates[axis], other.coordinates[axis]
            if not self._is_stored_alike(ours, theirs) and difference(
                Names(ours.read()), Names(theirs.read())
            ):
                raise FormatError(
                    f"{first.name} and {other.name} differ in their coordinates of {ours.name}, so "
                    f"they cannot be joined by position. {_USE_XARRAY}"
                )

    def gene_order(self, other: Description, axis: int) -> Ints | slice:
        """Return the index that puts an axis in the order of the first array's genes."""
        ours, theirs = self._first.genes.get(axis), other.genes.get(axis)
        if ours is None or theirs is None or self._is_stored_alike(ours, theirs):
            return slice(None)
        wanted, found = ours.read(), theirs.read()
        if np.array_equal(wanted, found):
            return slice(None)
        places = places_of(wanted, found)
        if len(wanted) == len(found) == len(np.unique(places[places >= 0])):
            return places
        raise FormatError(
            Message(
                f"{self._first.name} and {other.name} differ in their genes. Leave one out or, for "
                "AnnData, use ",
                _JOIN,
                ".",
            )
        )

    def _is_stored_alike(self, ours: Column, theirs: Column) -> bool:
        """Compare names without decoding them, which is enough where they are the same."""
        are_values = ours.categories is None and theirs.categories is None
        return are_values and np.array_equal(self._stored(ours), theirs.stored())

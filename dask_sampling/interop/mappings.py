"""Takes the same rows of every array and table of a mapping."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from dask_sampling.align.dimensions import Dimensions
from dask_sampling.align.indices import checked_axes, checked_rows
from dask_sampling.align.rule import Pairing
from dask_sampling.choose.design import Design
from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError, Message, SamplingError, message_of
from dask_sampling.graph.origins import dimensions_of
from dask_sampling.graph.recognise import source_of
from dask_sampling.graph.take import sample_at
from dask_sampling.interop.tables import open_table
from dask_sampling.labels.placement import (
    axes_of_labels,
    pairing_of_rows,
    place_labels,
)
from dask_sampling.labels.population import Labelled
from dask_sampling.libraries import is_data_array
from dask_sampling.opening.remembered import remembered_rows
from dask_sampling.plan.request import Ints, Shape
from dask_sampling.sources.source import ArraySource, Pins
from dask_sampling.sources.windows import refuse_wrapping


def subset_mapping(
    data: Mapping[Any, Any], rows: Any, axis: Any, storage_options: Mapping[str, Any] | None
) -> dict[Any, Any]:
    """Return lazy arrays and tables of ``rows``, under the names that ``data`` has."""
    if not data:
        return {}
    members, pairing = Members.opened(data, storage_options).along(axis, pairing_of_rows(rows))
    if isinstance(rows, Selection):
        pairing.check_rows(rows.indices)
        return members.take(rows.indices, selection=rows)
    first = next(iter(members.by_name.values()))
    if len(first.axes) > 1:
        raise ArgumentError(
            f"axis={axis} needs a Selection that was drawn from a raster. For pixels that you "
            "chose yourself, use take_points."
        )
    for member in members.by_name.values():
        if not member.is_table:
            refuse_wrapping(rows, member.content, member.axes[0])
    positions = checked_rows(rows, first.axes[0], first.sampled.shape[0])
    pairing.check_rows(positions)
    return members.take(positions)


@dataclass(frozen=True)
class Member:
    """An opened array or table, and the axes that it is sampled along."""

    role: str
    content: Any
    dimensions: Dimensions
    axes: tuple[int, ...] = (0,)

    @classmethod
    def opened(cls, role: str, value: Any, storage_options: Mapping[str, Any] | None) -> Member:
        with _blamed_on(role):
            if (table := open_table(value, storage_options)) is not None:
                return cls(role, table, table.dimensions())
            source = source_of(value, storage_options)
            return cls(role, source, remembered_rows(value) or dimensions_of(value, source))

    @property
    def is_table(self) -> bool:
        return not isinstance(self.content, ArraySource)

    @property
    def sampled(self) -> Dimensions:
        return self.dimensions.along(self.axes)

    def axes_for(self, axis: Any, lead: Member | None = None) -> tuple[int, ...]:
        """Follow the lead's dimensions by name, or else ``axis``, in the order of the lead's."""
        own = self.dimensions.dims
        if lead and all(each.is_named and each.name in own for each in lead.sampled.axes):
            return tuple(map(own.index, lead.sampled.dims))
        if self.is_table:
            return (0,)
        with _blamed_on(self.role):
            is_all_sampled = lead is not None and len(own) == len(lead.axes)
            axes = tuple(range(len(own))) if is_all_sampled else checked_axes(axis, len(own))
        if lead is None or len(axes) != len(lead.axes):
            return axes
        return tuple(sorted(axes)[sorted(lead.axes).index(each)] for each in lead.axes)


@dataclass(frozen=True)
class Members:
    """The members of a mapping, opened and checked once for any number of samples.

    >>> import numpy as np
    >>> members = Members.opened({"x": np.arange(10, 20), "y": np.eye(10)})
    >>> members, _ = members.labelled(np.arange(10) % 2, 0, Design.of())
    >>> members.take(np.array([7, 2]))["x"].compute()
    array([17, 12])
    """

    by_name: Mapping[Any, Member]
    pins: Pins | None = None

    @classmethod
    def opened(
        cls, data: Mapping[Any, Any], storage_options: Mapping[str, Any] | None = None
    ) -> Members:
        if not data:
            raise ArgumentError("The mapping is empty. Give it at least one array or table.")
        return cls({name: Member.opened(repr(name), data[name], storage_options) for name in data})

    def pinned(self) -> Members:
        """Return the members so that all their samples are of one version of each file."""
        arrays = (each.content for each in self.by_name.values() if not each.is_table)
        return replace(self, pins=Pins(arrays))

    def labelled(self, labels: Any, axis: Any, design: Design) -> tuple[Members, Labelled]:
        """Lay the members along labels, an index or a ``Selection``, as `balanced_take` does.

        Draw from the labels that come back, which may have been transposed.
        """
        lead = self._named_first()[0]
        labelled = place_labels(
            lead.dimensions, labels, lead.axes_for(axis), design, lead.role
        ).labelled
        if is_data_array(labels) and labels.dims != labelled.labels.dims:
            self._refuse_unnamed(lead, labels.shape)
        members, pairing = self.along(axis, labelled.pairing)
        return members, replace(labelled, pairing=pairing)

    def along(self, axis: Any, pairing: Pairing) -> tuple[Members, Pairing]:
        """Give each member its axes, and add it to a pairing that may begin with the labels."""
        labels = pairing.sides[0].dimensions if pairing.sides else None
        paired, placed = {side.role for side in pairing.sides}, dict[str, Member]()
        for member in self._named_first():
            axes = member.axes_for(axis, next(iter(placed.values()), None))
            if member.is_table and labels is not None and len(labels.squeezed().shape) > 1:
                raise ArgumentError(
                    f"{member.role} is a table, which has no pixels, but the labels have shape "
                    f"{labels.shape}. Pass its columns as arrays of that shape."
                )
            if labels is not None:
                axes = axes_of_labels(labels, member.dimensions, member.role, axes)
            member = placed[member.role] = replace(member, axes=axes)
            if member.role not in paired:
                pairing = pairing.plus(member.role, member.sampled)
        lead = next(iter(placed.values()))
        if labels is not None and None not in labels.dims and list(lead.axes) != sorted(lead.axes):
            self._refuse_unnamed(lead, labels.shape)
        return Members({name: placed[each.role] for name, each in self.by_name.items()}), pairing

    def _refuse_unnamed(self, lead: Member, shape: Shape) -> None:
        """The labels' axes are in another order than the first array's.

        A member without names could lie as either does, unless unequal lengths tell.
        """
        lengths = [length for length in shape if length > 1]
        unnamed = [each.role for each in self.by_name.values() if None in each.dimensions.dims]
        if unnamed and None not in lead.dimensions.dims and len(set(lengths)) < len(lengths):
            raise ArgumentError(
                f"The labels and {lead.role} have their dimensions in different orders, and "
                f"{unnamed[0]} names none, so it could lie as either does. Pass it as a DataArray, "
                "or transpose the labels."
            )

    def _named_first(self) -> list[Member]:
        def rank(member: Member) -> tuple[bool, int]:
            return None in member.dimensions.dims, -len(member.dimensions.dims)

        return sorted(self.by_name.values(), key=rank)

    def take(self, rows: Ints, selection: Selection | None = None) -> dict[Any, Any]:
        """Return lazy arrays, and tables, at flat positions."""
        return {
            name: each.content.take(rows, selection)
            if each.is_table
            else sample_at(each.content, each.axes, rows, selection=selection, pins=self.pins)
            for name, each in self.by_name.items()
        }

    def lazy(self, rows: Ints) -> dict[Any, Any]:
        """Return a dask collection for each member, with the rows along its first axis."""
        return {
            name: each.content.lazy(rows)
            if each.is_table
            else sample_at(each.content, each.axes, rows, first=True, pins=self.pins)
            for name, each in self.by_name.items()
        }


@contextmanager
def _blamed_on(role: str) -> Iterator[None]:
    try:
        yield
    except SamplingError as error:
        raise type(error)(Message(f"Member {role}: ", message_of(error))) from error

"""Matches one ``xarray.DataArray`` to another by the names of their dimensions."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from dask_sampling.align.dimensions import Dimensions
from dask_sampling.align.rule import Clash, check_agreement
from dask_sampling.errors import ArgumentError
from dask_sampling.libraries import is_data_array


def require_aligned(array: Any, role: str, reference: Any, reference_role: str) -> None:
    """Raise unless each dimension of ``array`` is the reference's, in length and coordinates."""
    if is_data_array(reference):
        reference = Dimensions.of(reference, reference.shape)
    ours = Dimensions.of(array, array.shape)
    theirs = reference.along(axes_by_name(ours, role, reference, reference_role))
    check_agreement(ours, role, theirs, reference_role, Clash.COORDINATES)


def axes_by_name(
    ours: Dimensions, role: str, theirs: Dimensions, their_role: str
) -> tuple[int, ...]:
    """Return where each of our dimensions is among theirs, which must have it at our length."""
    for axis in ours.axes:
        if axis.name not in theirs.dims:
            raise ArgumentError(
                f"Dimension {axis.name!r} of {role} is not among the dimensions {theirs.dims} of "
                f"{their_role}. Rename or squeeze it."
            )
        if axis.length != (length := theirs.shape[theirs.dims.index(axis.name)]):
            raise ArgumentError(
                f"Dimension {axis.name!r} has length {axis.length} in {role}, but {length} in "
                f"{their_role}."
            )
    return tuple(map(theirs.dims.index, ours.dims))


def in_order(array: Any, dims: Sequence[Hashable]) -> Any:
    """Return the array with its dimensions in the order in which ``dims`` has them."""
    return array.transpose(*(name for name in dims if name in array.dims), ...)

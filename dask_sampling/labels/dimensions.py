"""Matches one ``xarray.DataArray`` to another by the names of their dimensions."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.errors import ArgumentError
from dask_sampling.formats.opening import is_instance
from dask_sampling.formats.source import ArraySource


@dataclass(frozen=True)
class Dimensions:
    """What a ``DataArray`` says of its axes, without its values."""

    sizes: Mapping[Hashable, int]
    coords: Mapping[Hashable, np.ndarray]

    @property
    def dims(self) -> tuple[Hashable, ...]:
        return tuple(self.sizes)


def dimensions_of(darr: Any, source: ArraySource) -> Dimensions | None:
    """Return the dimensions of a ``DataArray``, or those that a view of one has kept."""
    if not is_data_array(darr):
        kept: Dimensions | None = source.dimensions
        return kept
    coords = {name: darr[name].values for name in darr.dims if name in darr.coords}
    return Dimensions(dict(darr.sizes), coords)


def is_data_array(value: object) -> bool:
    return is_instance(value, "xarray", "DataArray")


def require_aligned(array: Any, role: str, reference: Any, reference_role: str) -> None:
    """Raise unless each dimension of ``array`` is the reference's, in length and coordinates."""
    for name in array.dims:
        if name not in reference.dims:
            raise ArgumentError(
                f"Dimension {name!r} of {role} is not among the dimensions {reference.dims} of "
                f"{reference_role}. Rename or squeeze it."
            )
        if array.sizes[name] != reference.sizes[name]:
            raise ArgumentError(
                f"Dimension {name!r} has length {array.sizes[name]} in {role}, but "
                f"{reference.sizes[name]} in {reference_role}."
            )
        if name in array.coords and name in reference.coords:
            ours, theirs = array[name].values, np.asarray(reference.coords[name])
            if not _agree(ours, theirs):
                how = "opposite" if _agree(ours, theirs[::-1]) else "different"
                raise ArgumentError(
                    f"{role} and {reference_role} have {how} {name!r} coordinates, so rows would "
                    f"be mislabelled. Line them up first: {role}.reindex_like({reference_role})."
                )


def in_order(array: Any, dims: list[Any]) -> Any:
    """Return the array with its dimensions in the order in which ``dims`` has them."""
    return array.transpose(*(name for name in dims if name in array.dims), ...)


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.dtype.kind == theirs.dtype.kind == "f" and len(ours) > 1:
        # Two writers of one grid may round differently, but never by a hundredth of a cell.
        tolerance = np.nan_to_num(np.abs(np.diff(ours)).min() / 100)
        return bool(np.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True))
    return bool(np.array_equal(ours, theirs))

"""Turns a request on a source into a lazy sample that `explain` can describe."""

from __future__ import annotations

import math

import numpy as np
from dask.array.core import Array

from dask_sampling.align.indices import (
    checked_positions,
    whole_number,
)
from dask_sampling.choose.selection import Selection
from dask_sampling.graph.dask_compat import from_classic
from dask_sampling.graph.explain import remember
from dask_sampling.graph.sample import SamplePlan
from dask_sampling.plan.request import Ints, Request
from dask_sampling.sources.source import ArraySource, Pins


def sample_of(
    source: ArraySource,
    request: Request,
    axis: int,
    parallelism: int | None,
    selection: Selection | None = None,
    pins: Pins | None = None,
) -> Array:
    """Return the answer to a request as a lazy array, with its boxes along ``axis``."""
    plan = plan_of(source, request, parallelism, pins)
    return remember(from_classic(plan.array(axis)), plan, selection)


def classic_sample_of(
    source: ArraySource, request: Request, axis: int, selection: Selection | None
) -> Array:
    """Return a sample as a classic dask array. xarray mistakes the other kind for a list."""
    plan = plan_of(source, request, None)
    return remember(plan.array(axis), plan, selection)


def sample_at(
    source: ArraySource,
    axes: tuple[int, ...],
    flat: Ints,
    parallelism: int | None = None,
    *,
    first: bool = False,
    selection: Selection | None = None,
    pins: Pins | None = None,
) -> Array:
    """Return the rows or pixels at positions that count in C order over ``axes``.

    As in NumPy, the sample's axis replaces ``axes`` if they are adjacent. Otherwise, or with
    ``first``, it comes first.
    """
    lengths = [source.shape[axis] for axis in axes]
    flat = checked_positions(flat, axes[0], math.prod(lengths))
    coords = np.unravel_index(flat, lengths) if len(axes) > 1 else [flat]
    positions = {
        axis: np.ascontiguousarray(at, np.int64) for axis, at in zip(axes, coords, strict=True)
    }
    place = min(axes) if max(axes) - min(axes) < len(axes) and not first else 0
    return sample_of(
        source, Request.at(positions, source.shape), place, parallelism, selection, pins
    )


def plan_of(
    source: ArraySource, request: Request, parallelism: int | None, pins: Pins | None = None
) -> SamplePlan:
    if parallelism is not None:
        parallelism = whole_number(parallelism, "parallelism", least=1)
    return SamplePlan.of(source, request, parallelism, pins)

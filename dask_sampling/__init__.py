"""Cluster-balanced samples from arrays too big for memory."""

from dask_sampling.batches import iter_batches
from dask_sampling.choose.allocation import allocate
from dask_sampling.choose.selection import Selection
from dask_sampling.convert.api import hdf5_to_zarr
from dask_sampling.errors import SamplingError
from dask_sampling.graph.balanced import balanced_take
from dask_sampling.graph.explain import explain
from dask_sampling.graph.open import open_array
from dask_sampling.graph.special import open_frames, range_array
from dask_sampling.graph.take import take, take_points
from dask_sampling.labels.draw import Strata, balanced_indices
from dask_sampling.labels.files.read import read_labels
from dask_sampling.labels.split import balanced_split
from dask_sampling.plan.report import ReadPlan
from dask_sampling.sources.base import Source

__all__ = [
    "ReadPlan",
    "SamplingError",
    "Selection",
    "Source",
    "Strata",
    "allocate",
    "balanced_indices",
    "balanced_split",
    "balanced_take",
    "explain",
    "hdf5_to_zarr",
    "iter_batches",
    "open_array",
    "open_frames",
    "range_array",
    "read_labels",
    "take",
    "take_points",
]

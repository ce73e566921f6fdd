"""Cluster-balanced samples from arrays too big for memory."""

from dask_sampling.batches import iter_batches
from dask_sampling.choose.allocation import allocate
from dask_sampling.choose.selection import Selection
from dask_sampling.convert.api import hdf5_to_zarr
from dask_sampling.datasets.subset import subset
from dask_sampling.errors import SamplingError
from dask_sampling.formats.custom import Source
from dask_sampling.graph.draw import Strata, balanced_indices, balanced_split
from dask_sampling.graph.explain import explain
from dask_sampling.graph.open import open_array, open_frames, range_array
from dask_sampling.graph.take import balanced_take, take, take_points
from dask_sampling.graph.windows import window_view
from dask_sampling.labels.read import read_labels
from dask_sampling.plan.report import ReadPlan
from dask_sampling.write.api import save_sample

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
    "save_sample",
    "subset",
    "take",
    "take_points",
    "window_view",
]

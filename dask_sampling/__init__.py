"""Cluster-balanced samples from arrays too big for memory."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dask_sampling.api.allocate import allocate
    from dask_sampling.api.batches import iter_batches
    from dask_sampling.api.clusters import find_clusters
    from dask_sampling.api.convert import hdf5_to_zarr, to_zarr
    from dask_sampling.api.draw import Strata, balanced_folds, balanced_indices, balanced_split
    from dask_sampling.api.explain import explain
    from dask_sampling.api.labels import read_labels
    from dask_sampling.api.open import open_array, open_frames, range_array
    from dask_sampling.api.save import save_sample
    from dask_sampling.api.subset import subset
    from dask_sampling.api.take import balanced_take, take, take_points
    from dask_sampling.api.windows import window_view
    from dask_sampling.choose.selection import Selection
    from dask_sampling.errors import SamplingError
    from dask_sampling.plan.report import ReadPlan
    from dask_sampling.sources.custom import Source

__all__ = [
    "ReadPlan",
    "SamplingError",
    "Selection",
    "Source",
    "Strata",
    "allocate",
    "balanced_folds",
    "balanced_indices",
    "balanced_split",
    "balanced_take",
    "explain",
    "find_clusters",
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
    "to_zarr",
    "window_view",
]

# Imported at first use: the command line must be running, to catch Ctrl-C, before dask loads.
_MODULES = {
    "ReadPlan": "plan.report",
    "SamplingError": "errors",
    "Selection": "choose.selection",
    "Source": "sources.custom",
    "Strata": "api.draw",
    "allocate": "api.allocate",
    "balanced_folds": "api.draw",
    "balanced_indices": "api.draw",
    "balanced_split": "api.draw",
    "balanced_take": "api.take",
    "explain": "api.explain",
    "find_clusters": "api.clusters",
    "hdf5_to_zarr": "api.convert",
    "iter_batches": "api.batches",
    "open_array": "api.open",
    "open_frames": "api.open",
    "range_array": "api.open",
    "read_labels": "api.labels",
    "save_sample": "api.save",
    "subset": "api.subset",
    "take": "api.take",
    "take_points": "api.take",
    "to_zarr": "api.convert",
    "window_view": "api.windows",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})

"""Cluster-balanced samples from arrays too big for memory."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dask_sampling.batches.iterate import iter_batches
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

# Imported at first use: the command line must be running, to catch Ctrl-C, before dask loads.
_MODULES = {
    "ReadPlan": "plan.report",
    "SamplingError": "errors",
    "Selection": "choose.selection",
    "Source": "formats.custom",
    "Strata": "graph.draw",
    "allocate": "choose.allocation",
    "balanced_indices": "graph.draw",
    "balanced_split": "graph.draw",
    "balanced_take": "graph.take",
    "explain": "graph.explain",
    "hdf5_to_zarr": "convert.api",
    "iter_batches": "batches",
    "open_array": "graph.open",
    "open_frames": "graph.open",
    "range_array": "graph.open",
    "read_labels": "labels.read",
    "save_sample": "write.api",
    "subset": "datasets.subset",
    "take": "graph.take",
    "take_points": "graph.take",
    "window_view": "graph.windows",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})

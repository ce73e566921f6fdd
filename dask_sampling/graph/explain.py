"""Shows the plan of a sample: the very one that computing it runs."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from dask.array.core import Array

from dask_sampling.errors import ArgumentError
from dask_sampling.graph.direct import DirectSample
from dask_sampling.graph.general import GeneralSample
from dask_sampling.plan.report import ReadPlan


@dataclass(frozen=True)
class _Made:
    """Assigning to a dask array renames it, after which the plan no longer describes it."""

    name: str
    plan: DirectSample | GeneralSample


# By id, as dask arrays have no hash. Plans stay out of the graph, which a cluster would be sent.
_samples: dict[int, _Made] = {}


def remember(sample: Array, plan: DirectSample | GeneralSample) -> Array:
    """Keep a sample's plan for as long as the sample lives."""
    _samples[id(sample)] = _Made(sample.name, plan)
    weakref.finalize(sample, _samples.pop, id(sample), None)
    return sample


def explain(sample: Array, *, analyze: bool = False) -> ReadPlan:
    """Return how a sample is read: its path, the chunks that it touches, and its tasks.

    Parameters
    ----------
    sample : dask.array.Array
        As `take`, `take_points` or `balanced_take` returned it.
    analyze : bool
        Also run the read tasks, on the scheduler in use, and record what each one cost.

    Returns
    -------
    ReadPlan

    Examples
    --------
    >>> import numpy as np, os, tempfile
    >>> from dask_sampling import explain, take
    >>> path = os.path.join(tempfile.mkdtemp(), "features.npy")
    >>> np.save(path, np.zeros((10_000, 100), "float32"))
    >>> plan = explain(take(path, [7, 9000]), analyze=True)
    >>> plan.path, plan.tasks[0].exec_stats.bytes_read
    ('direct', 800)
    """
    made = _samples.get(id(sample))
    if made is None or made.name != sample.name:
        raise ArgumentError(
            "explain needs a sample just as take, take_points or balanced_take returned it: "
            "not computed, persisted or changed."
        )
    return made.plan.explain(analyze=analyze)

"""Shows how a sample is read."""

from __future__ import annotations

from typing import Any

from dask_sampling.graph.explain import read_plan_of
from dask_sampling.plan.report import ReadPlan


def explain(sample: Any, *, analyze: bool = False) -> ReadPlan:
    """Return how a sample is read: its path, the chunks that it touches, and its tasks.

    Parameters
    ----------
    sample : dask.array.Array or pyarrow.Table
        As `take`, `take_points` or `balanced_take` returned it, or as `subset` read it from files.
        A table's chunks are the pages of its largest column.
    analyze : bool
        Also run the read tasks, on the scheduler in use, and record what each one cost.

    Returns
    -------
    ReadPlan

    Notes
    -----
    For a sample of a `Selection`, a hint suggests ``share_chunks`` if the sample touches twice as
    many chunks as its largest cluster alone, and 1 MiB more. It is left out if each cluster's rows
    lie together, or if over a fifth of the rows are not eligible. Where a format's own library
    reads a local file, ``bytes_read`` is the kernel's count, which only Linux gives.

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
    return read_plan_of(sample, analyze=analyze)

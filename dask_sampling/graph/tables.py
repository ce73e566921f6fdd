"""Builds the graph that reads rows of Parquet and Arrow files. The plan is that of any sample."""

from __future__ import annotations

import uuid
from typing import Any

import numpy as np
from dask.delayed import Delayed
from dask.task_spec import Task

from dask_sampling.graph.sample import SamplePlan
from dask_sampling.graph.tasks import Read, Result, run_read
from dask_sampling.plan.request import Ints, Request, rows_by_part
from dask_sampling.sources.joined import Joined
from dask_sampling.tables.files import JoinedFiles


def plan_rows(files: JoinedFiles, rows: Ints) -> SamplePlan:
    """Plan the reads of distinct, ascending rows. A file that has no wanted column is not read."""
    source = Joined(files.sources)
    for number, which in list(rows_by_part(rows, files.edges))[::-1]:
        if not files.sources[number].sizes:
            rows = np.delete(rows, which)
    return SamplePlan.of(source, Request.at({0: rows}, source.shape), None)


def answers_of(plan: SamplePlan) -> Delayed:
    """Return the tables that the plan's reads give, in the order of their rows."""
    name = f"table-rows-{uuid.uuid4().hex}"
    tasks: list[Any] = [
        Task((f"read-{name}", at), run_read, Read.of(asks))
        for at, asks in enumerate(plan.reads.tasks)
    ]
    tasks.append(Task(name, _in_order, *(task.ref() for task in tasks)))
    return Delayed(name, {task.key: task for task in tasks})


def _in_order(*results: Result) -> list[Any]:
    return [answer for result in results for answer in result.answers]

"""Runs a conversion's tasks on dask's scheduler, and stops them on an error."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.optimization import cull
from dask.task_spec import Task, TaskRef

from dask_sampling.convert.tasks import AnyPart, Result, with_blocks
from dask_sampling.display import no_progress, progress
from dask_sampling.graph.dask_compat import default_parallelism

Key = tuple[str, int]
# Tasks are submitted in graphs of this size, to bound the scheduler's memory.
_TASKS_IN_GRAPH = 4096
# A smaller job gets no progress bar, as it would end before anyone could read one.
_PROGRESS_FROM_BYTES = 64 << 20


def run_tasks(
    name: str,
    work: Callable[[Sequence[AnyPart]], Result],
    tasks: Sequence[Sequence[AnyPart]],
    inputs: Mapping[Any, Any],
) -> list[Result]:
    """Return ``work(parts)`` for each task. After an error or Ctrl-C, no further task starts.

    ``inputs`` is the graph that computes the blocks of any dask arrays.
    """
    # The keys must be new, as a cluster may still hold the results of an earlier call.
    label = f"{name}-{uuid.uuid4().hex}"
    weights = [sum(part.nbytes for part in parts) for parts in tasks]
    results: list[Result] = []
    total = sum(weights)
    is_long = total >= _PROGRESS_FROM_BYTES
    with progress(name, total, in_bytes=True) if is_long else nullcontext(no_progress) as advance:
        for first in range(0, len(tasks), _TASKS_IN_GRAPH):
            graph = {
                (label, number): Task(
                    (label, number),
                    partial(with_blocks, work, parts),
                    *(TaskRef(part.block) for part in parts if part.block is not None),
                )
                for number, parts in enumerate(tasks[first : first + _TASKS_IN_GRAPH], first)
            }
            needed = cull({**inputs, **graph}, list(graph))[0] if inputs else graph
            results += _compute(needed, list(graph), lambda key: advance(weights[key[1]]))
    return results


def _compute(
    graph: Mapping[Any, Any], keys: list[Key], finished: Callable[[Key], None]
) -> list[Any]:
    wanted = set(keys)
    get = get_scheduler() or dask.threaded.get
    client = getattr(get, "__self__", None)
    if hasattr(client, "scheduler_info"):
        return _on_cluster(client, graph, keys, finished)

    def after_task(key: Any, *state: object) -> None:
        # dask also calls this for graphs that other threads compute.
        if key in wanted:
            finished(key)

    with Callback(posttask=after_task):
        if get is not dask.threaded.get or dask.config.get("pool", None):
            return list(get(graph, keys))
        # Leaving the pool waits for running tasks, so that none writes after this call has ended.
        with ThreadPoolExecutor(default_parallelism()) as pool:
            return list(get(graph, keys, pool=pool))


def _on_cluster(
    client: Any, graph: Mapping[Any, Any], keys: list[Key], finished: Callable[[Key], None]
) -> list[Any]:
    from distributed import as_completed

    futures = client.get(graph, keys, sync=False)
    try:
        for future in as_completed(futures, loop=client.loop):
            if future.status != "finished":
                future.result()
            finished(future.key)
        return list(client.gather(futures))
    except BaseException:
        client.cancel(futures)
        raise

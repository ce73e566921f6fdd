"""Runs tasks as a dask graph on the scheduler in use, with a progress bar on a terminal."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.callbacks import Callback
from dask.task_spec import Task

from dask_sampling.convert.tasks import AnyPart
from dask_sampling.graph.dask_compat import default_parallelism

Result = TypeVar("Result")
Key = tuple[str, int]

# A scheduler gets the tasks in graphs of this size, so that its memory is bounded too.
_TASKS_IN_GRAPH = 4096
# Less work than this is over before a bar could be read.
_SHOWN_FROM_BYTES = 64 << 20


def run_tasks(
    name: str, work: Callable[[Sequence[AnyPart]], Result], tasks: Sequence[Sequence[AnyPart]]
) -> list[Result]:
    """Return ``work(parts)`` for each task. After an error or Ctrl-C, no further task starts."""
    # Never the keys of an earlier call, whose results a cluster may still hold.
    label = f"{name}-{uuid.uuid4().hex}"
    weights = [sum(part.nbytes for part in parts) for parts in tasks]
    results: list[Result] = []
    with _progress(name, sum(weights)) as advance:
        for first in range(0, len(tasks), _TASKS_IN_GRAPH):
            graph = {
                (label, number): Task((label, number), partial(work, parts))
                for number, parts in enumerate(tasks[first : first + _TASKS_IN_GRAPH], first)
            }
            results += _compute(graph, lambda key: advance(weights[key[1]]))
    return results


def _compute(graph: Mapping[Key, Task], finished: Callable[[Key], None]) -> list[Any]:
    get = get_scheduler() or dask.threaded.get
    client = getattr(get, "__self__", None)
    if hasattr(client, "scheduler_info"):
        return _on_cluster(client, graph, finished)

    def after_task(key: Any, *state: object) -> None:
        # Callbacks also hear of what other threads compute.
        if key in graph:
            finished(key)

    with Callback(posttask=after_task):
        if get is not dask.threaded.get or dask.config.get("pool", None):
            return list(get(graph, list(graph)))
        # Leaving the pool waits for running tasks, so that none writes after this call has ended.
        with ThreadPoolExecutor(default_parallelism()) as pool:
            return list(get(graph, list(graph), pool=pool))


def _on_cluster(
    client: Any, graph: Mapping[Key, Task], finished: Callable[[Key], None]
) -> list[Any]:
    from distributed import as_completed

    futures = client.get(graph, list(graph), sync=False)
    try:
        for future in as_completed(futures, loop=client.loop):
            if future.status != "finished":
                future.result()
            finished(future.key)
        return list(client.gather(futures))
    except BaseException:
        client.cancel(futures)
        raise


@contextmanager
def _progress(name: str, total: int) -> Iterator[Callable[[int], None]]:
    if total < _SHOWN_FROM_BYTES or sys.stderr is None or not sys.stderr.isatty():
        yield lambda nbytes: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn(name),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        yield partial(bar.advance, bar.add_task(name, total=total))

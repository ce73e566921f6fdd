"""Computes arrays while the caller's loop runs. It can be stopped, and works after a fork."""

from __future__ import annotations

import contextvars
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, TypeVar

import dask
import dask.array as da
import dask.threaded
from dask.base import get_scheduler

from dask_sampling.errors import ArgumentError
from dask_sampling.graph.threads import live_scheduler, new_pool

Result = TypeVar("Result")


class Background:
    """A thread that computes on the dask scheduler that was current when it was made."""

    def __init__(self) -> None:
        with live_scheduler():
            self._scheduler: Any = get_scheduler() or dask.threaded.get
        self._context, self._process = contextvars.copy_context(), os.getpid()
        self._thread = ThreadPoolExecutor(1, "dask-sampling-batches")
        # Unlike dask's shared pool, our own can be shut down in the middle of a graph.
        self._pool = new_pool()
        self._closed = threading.Event()

    def start(
        self, arrays: Sequence[da.Array], then: Callable[[Sequence[Any]], Result]
    ) -> Future[Result]:
        """Compute arrays in one graph. The future holds what ``then`` makes of their values."""
        return self._thread.submit(self._context.run, lambda: then(self._compute(arrays)))

    def result(self, future: Future[Result]) -> Result:
        if os.getpid() != self._process:
            raise ArgumentError(
                "These batches were begun before this process was forked, and their reading stayed "
                "behind. Call iter_batches in the process that loops over them."
            )
        return future.result()

    def close(self) -> None:
        """Start no further task, and wait for those that are running in this process."""
        self._closed.set()
        self._pool.shutdown(cancel_futures=True)
        self._thread.shutdown(cancel_futures=True)

    def _compute(self, arrays: Sequence[da.Array]) -> Sequence[Any]:
        if not arrays:
            return []
        client = getattr(self._scheduler, "__self__", None)
        if hasattr(client, "cancel"):
            return self._on_cluster(client, arrays)
        scheduler = self._pool if self._scheduler is dask.threaded.get else self._scheduler
        if len(arrays) == 1:  # A sample's own compute() avoids one copy of the rows.
            return [arrays[0].compute(scheduler=scheduler)]
        return list(dask.compute(*arrays, scheduler=scheduler))

    def _on_cluster(self, client: Any, arrays: Sequence[da.Array]) -> Sequence[Any]:
        futures = client.compute(list(arrays))
        for future in futures:
            done = threading.Event()
            future.add_done_callback(lambda _, done=done: done.set())
            while not done.wait(0.05):
                if self._closed.is_set():
                    client.cancel(futures)
                    raise CancelledError
        return [future.result() for future in futures]

"""Computing one dask array at a time in the background, in a way that can be stopped."""

from __future__ import annotations

import contextvars
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import dask
import dask.array as da
import dask.threaded
from dask.base import get_scheduler
from dask.system import CPU_COUNT


class Background:
    """Runs on whichever scheduler is current when it is made."""

    def __init__(self, darr: da.Array) -> None:
        self._scheduler: Any = get_scheduler(collections=[darr])
        self._context = contextvars.copy_context()
        self._thread = ThreadPoolExecutor(1, "dask-sampling-batches")
        # A pool of its own can be shut down in mid-graph, and unlike dask's shared pool it has
        # live threads in a forked data-loader process.
        n_threads = dask.config.get("num_workers", None) or CPU_COUNT
        self._pool = ThreadPoolExecutor(n_threads, "dask-sampling-batches")
        self._closed = threading.Event()

    def start(self, rows: da.Array) -> Future[Any]:
        return self._thread.submit(self._context.run, self._compute, rows)

    def close(self) -> None:
        """Start no further task, and wait for those that are running in this process."""
        self._closed.set()
        self._pool.shutdown(cancel_futures=True)
        self._thread.shutdown(cancel_futures=True)

    def _compute(self, rows: da.Array) -> Any:
        if self._scheduler is dask.threaded.get:
            return rows.compute(scheduler=self._pool)
        client = getattr(self._scheduler, "__self__", None)
        if client is None or not hasattr(client, "cancel"):
            return rows.compute(scheduler=self._scheduler)
        future, done = client.compute(rows), threading.Event()
        future.add_done_callback(lambda _: done.set())
        while not done.wait(0.05):
            if self._closed.is_set():
                return future.cancel()
        return future.result()

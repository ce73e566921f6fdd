"""dask's threads in this process, also where that is a forked one."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import TypeVar

import dask
import dask.threaded
from dask.base import get_scheduler
from dask.local import get_sync
from dask.system import CPU_COUNT
from dask.task_spec import Task

Item = TypeVar("Item")
Result = TypeVar("Result")

_IMPORTED_IN = os.getpid()


def thread_count() -> int:
    # get_scheduler would import distributed, which takes longer than most draws.
    if dask.config.get("scheduler", None) in ("sync", "synchronous", "single-threaded", get_sync):
        return 1
    return int(dask.config.get("num_workers", None) or CPU_COUNT)


def new_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(dask.config.get("num_workers", None) or CPU_COUNT, "dask-sampling")


def _is_forked() -> bool:
    is_child = multiprocessing.parent_process() is not None
    return os.getpid() != _IMPORTED_IN or (
        is_child and multiprocessing.get_start_method() == "fork"
    )


@contextmanager
def live_scheduler() -> Iterator[None]:
    """Compute on new threads in a forked process, whose inherited pools and clients would hang."""
    if not _is_forked() or get_scheduler() is get_sync:
        yield
        return
    with new_pool() as pool, dask.config.set(scheduler="threads", pool=pool):
        yield


def shared_among_threads(
    work: Callable[[Iterator[Item]], Result], items: Iterator[Item]
) -> list[Result]:
    """Run ``work`` on each of dask's threads. Each takes its next item whenever it is free."""
    firsts = list(itertools.islice(items, thread_count()))
    if len(firsts) < 2:
        return [work(chain(firsts, items))]
    lock, stopped = threading.Lock(), threading.Event()

    def next_item() -> Item | None:
        with lock:
            return None if stopped.is_set() else next(items, None)

    own = (partial(work, chain([first], iter(next_item, None))) for first in firsts)
    tasks = {("thread", at): Task(("thread", at), job) for at, job in enumerate(own)}
    # An inherited pool has no threads, and one that the caller configured may be of processes.
    is_default = not (_is_forked() or dask.config.get("pool", None))
    with nullcontext() if is_default else new_pool() as pool:
        try:
            return list(dask.threaded.get(tasks, list(tasks), pool=pool, callbacks=()))
        finally:
            stopped.set()  # After an error or Ctrl-C, the other threads stop too.

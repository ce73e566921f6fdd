"""How many tasks the scheduler in use can run at once."""

from __future__ import annotations

import dask
from dask.base import get_scheduler
from dask.local import get_sync
from dask.system import CPU_COUNT


def default_parallelism() -> int:
    scheduler = get_scheduler()
    if scheduler is get_sync:
        return 1
    client = getattr(scheduler, "__self__", None)
    if client is not None and hasattr(client, "nthreads") and not client.asynchronous:
        # An adaptive cluster may have no worker until there is work.
        return sum(client.nthreads().values()) or CPU_COUNT
    return int(dask.config.get("num_workers", None) or CPU_COUNT)

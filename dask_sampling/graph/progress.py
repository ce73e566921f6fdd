"""Moves a progress bar while a dask collection is computed."""

from __future__ import annotations

from typing import Any

from dask.callbacks import Callback

from dask_sampling.display import Advance


def computed_with_progress(lazy: Any, share: float, advance: Advance) -> Any:
    """Compute, and advance by ``share``: task by task here, at once on a cluster."""
    done = 0.0

    def after_task(key: object, result: object, graph: object, state: Any, worker: object) -> None:
        nonlocal done
        left = sum(len(state[stage]) for stage in ("ready", "waiting", "running"))
        step = (share - done) / (left + 1)
        done += step
        advance(step)

    with Callback(posttask=after_task):
        result = lazy.compute()
    advance(share - done)
    return result

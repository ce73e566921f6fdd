"""Balanced batches for a training loop."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from dask_sampling.align.indices import whole_number
from dask_sampling.api.draw import unwrapped
from dask_sampling.batches.containers import BatchFormat
from dask_sampling.batches.schedule import OnePass, Ranks
from dask_sampling.batches.stream import Batches
from dask_sampling.choose.allocation import Strategy
from dask_sampling.choose.design import Design
from dask_sampling.choose.priority import Seed
from dask_sampling.choose.selection import Selection
from dask_sampling.choose.turns import FARTHEST
from dask_sampling.errors import ArgumentError


def iter_batches(
    darr: Any,
    labels: Any,
    batch_size: int,
    *,
    n_batches: int | None = None,
    strategy: Strategy = "equal",
    clusters: Any = None,
    exclude: Any = None,
    where: Any = None,
    p: Any = None,
    per_cluster: int | None = None,
    classes: Any = None,
    format: BatchFormat = "numpy",
    rank: int = 0,
    world_size: int = 1,
    rng: Seed = None,
    axis: int | tuple[int, ...] = 0,
    start_batch: int = 0,
) -> Generator[tuple[Any, Any], None, None]:
    """Iterate over ``(rows, labels)`` batches in which the clusters hold their shares.

    Each cluster is walked without replacement and reshuffled when it runs out, so a rare
    cluster's rows come round often. Many batches are read together, ahead of the loop and within
    about dask's ``array.chunk-size`` of memory, and as much again keeps rare rows. Leaving the
    loop, or ``close()``, stops the reading.

    Parameters
    ----------
    darr
        Whatever `take` accepts, a table as for `subset`, or a mapping of such arrays and tables.
        Of a mapping, ``rows`` is a dict.
    labels
        One label for each position along ``axis`` or a name, as for `balanced_take`, or a
        `Strata`. A
        `Selection` gives one pass over its rows, in its order, with a short last batch.
    batch_size
        The number of rows in a batch: at most 100,000,000, and at most 64 GiB.
    n_batches
        The batch at which each rank stops, counting those passed over; None for no end.
    strategy
        With ``"equal"`` every batch holds the clusters equally, to within one row. Any other
        strategy of `balanced_indices` holds its shares over time, whatever the clusters' sizes.
        If a batch is too small to hold every cluster, those that meet in one are random.
    clusters, exclude, where
        As for `balanced_indices`.
    p
        A weight for each row, as for `balanced_indices`. Within a cluster, rows are then drawn
        with replacement, as by PyTorch's ``WeightedRandomSampler``.
    per_cluster
        Put ``batch_size / per_cluster`` different clusters in each batch, with this many rows of
        each side by side, as metric learning needs.
    classes
        The labels that the codes of ``"torch"`` count, in order. By default they are all the
        sorted labels, before ``where``, ``exclude`` or ``clusters``.
    format
        ``"numpy"``, ``"torch"``, ``"arrow"``, ``"pandas"`` or ``"list"``. With ``"torch"``, a label
        is its position in ``classes``.
    rank, world_size
        This process's place among several. With the same ``rng``, ranks get different rows of a
        cluster until it runs out. They give each row of a `Selection` once, in equally many
        batches.
    rng
        As for `balanced_indices`, but required when ``world_size > 1``.
    axis
        As for `balanced_take`, but a batch always has its rows along its first axis.
    start_batch
        How many batches to pass over, unread. The rest are as if the loop had never stopped.

    Examples
    --------
    >>> import numpy as np
    >>> features, labels = np.arange(2000).reshape(1000, 2), np.repeat([0, 1], [990, 10])
    >>> for rows, classes in iter_batches(features, labels, 4, n_batches=2, rng=0):
    ...     print(rows.shape, classes)
    (4, 2) [0 1 0 1]
    (4, 2) [0 1 0 1]
    """
    start = whole_number(start_batch, "start_batch")
    stop = FARTHEST if n_batches is None else min(whole_number(n_batches, "n_batches"), FARTHEST)
    if n_batches is not None and start > n_batches:
        raise ArgumentError(
            f"start_batch={start} lies past n_batches={n_batches}, which counts the batches that "
            f"are passed over too. For {n_batches} more, pass n_batches={start + n_batches}."
        )
    is_seeded = rng is not None or isinstance(labels, Selection)
    ranks = Ranks.checked(rank, world_size, is_seeded=is_seeded)
    design = Design.of(
        strategy=strategy,
        clusters=clusters,
        exclude=exclude,
        where=where,
        p=p,
        per_cluster=per_cluster,
        rng=rng,
        default_strategy="equal",
    )
    batches = Batches.checked(darr, unwrapped(labels), design, batch_size, axis, format, classes)
    if isinstance(batches.schedule, OnePass):
        stop = min(stop, batches.count(ranks))
    return batches.run(range(start, stop), ranks)

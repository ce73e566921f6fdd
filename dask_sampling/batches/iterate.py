"""Plans many balanced batches at a time, and reads one such stretch ahead in the background."""

from __future__ import annotations

import contextvars
import math
import sys
import threading
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import dask.threaded
import numpy as np
from dask.base import get_scheduler
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from numpy.typing import NDArray

from dask_sampling.batches.containers import Converter, Format, converter
from dask_sampling.choose.allocation import Strategy, whole_number
from dask_sampling.choose.draw import NOTHING_ELIGIBLE, DrawOptions, Rows, natural_dtype
from dask_sampling.choose.priority import Seed
from dask_sampling.choose.walk import Walk
from dask_sampling.errors import ArgumentError
from dask_sampling.graph.dask_compat import is_dask_array
from dask_sampling.graph.draw import as_strata, labels_shape
from dask_sampling.graph.open import wrap_source
from dask_sampling.graph.recognise import source_of
from dask_sampling.graph.take import take
from dask_sampling.labels.containers import reusable
from dask_sampling.labels.dimensions import (
    Dimensions,
    dimensions_of,
    is_data_array,
    require_aligned,
)

# The first stretch is short, so that the loop starts soon and the size of a row is learnt.
_FIRST_BATCHES = 2
_GROWTH = 16
_MOST_ROWS = 1 << 18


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
    format: Format = "numpy",
    rank: int = 0,
    world_size: int = 1,
    rng: Seed = None,
) -> Generator[tuple[Any, Any], None, None]:
    """Iterate over ``(rows, labels)`` batches in which the clusters hold their shares.

    Each cluster is walked without replacement and reshuffled when it runs out, so a rare
    cluster's rows come round often. Many batches are read together, ahead of the loop and within
    about dask's ``array.chunk-size`` of memory. Leaving the loop, or ``close()``, stops that.

    Parameters
    ----------
    darr
        A dask or NumPy array, or whatever `open_array` accepts.
    labels
        One label for each row of ``darr``, as for `balanced_indices`, or a `Strata`.
    batch_size
        The number of rows in every batch.
    n_batches
        How many batches each rank gets; None for no end.
    strategy
        With ``"equal"`` every batch holds the clusters equally, to within one row. Any other
        strategy of `balanced_indices` holds its shares over time, whatever the clusters' sizes.
    clusters, exclude, where
        As for `balanced_indices`.
    format
        ``"numpy"``, ``"arrow"``, ``"pandas"`` or ``"list"``.
    rank, world_size
        This process's place among several. With the same ``rng``, ranks get different rows of a
        cluster until it runs out.
    rng
        As for `balanced_indices`, but required when ``world_size > 1``.

    Examples
    --------
    >>> features, labels = np.arange(2000).reshape(1000, 2), np.repeat([0, 1], [990, 10])
    >>> for rows, classes in iter_batches(features, labels, 4, n_batches=2, rng=0):
    ...     print(rows.shape, classes)
    (4, 2) [0 1 0 1]
    (4, 2) [0 1 0 1]
    """
    batch_size = whole_number(batch_size, "batch_size", least=1)
    total = math.inf if n_batches is None else whole_number(n_batches, "n_batches")
    rank, world_size = _check_ranks(rank, world_size, rng)
    options, convert = DrawOptions.checked(strategy, clusters, "row", rng), converter(format)
    source, labels = source_of(darr), reusable(labels)
    array = darr if is_dask_array(darr) else wrap_source(source)
    _check_lengths(array, labels_shape(labels))
    _check_coordinates(dimensions_of(darr, source), labels=labels, where=where)

    strata = as_strata(labels, exclude, where)
    scope = options.scope(strata._census)
    weights = np.zeros(len(scope.census.sizes), object)
    weights[scope.chosen] = scope.weights(scope.sizes)
    if not weights.any():
        raise ArgumentError(f"There are no batches: {NOTHING_ELIGIBLE}")
    walk = Walk(strata._members, weights, options.seed, rank=rank, world_size=world_size)
    batches = _Batches(array, walk, natural_dtype(scope.census.clusters), batch_size, convert)
    return batches.run(total)


@dataclass(frozen=True)
class _Stretch:
    """Consecutive batches whose distinct rows are being read, in ascending order."""

    drawn: Rows
    place_in_data: NDArray[np.intp]
    data: Future[Any]


@dataclass(frozen=True)
class _Batches:
    darr: da.Array
    walk: Walk
    clusters: NDArray[Any]
    batch_size: int
    convert: Converter

    def run(self, left: float) -> Generator[tuple[Any, Any], None, None]:
        # Two stretches are held at once: the one in use, and the one being read.
        budget = parse_bytes(dask.config.get("array.chunk-size")) // 2
        with closing(Background(self.darr)) as reader:
            count = int(min(_FIRST_BATCHES, left))
            ahead = self._start(reader, count)
            while ahead is not None:
                current, left = ahead, left - count
                data = current.data.result()
                fitting = min(budget // _row_bytes(data), _MOST_ROWS) // self.batch_size
                count = int(min(count * _GROWTH, max(fitting, 1), left))
                ahead = self._start(reader, count)
                for start in range(0, len(current.place_in_data), self.batch_size):
                    batch = slice(start, start + self.batch_size)
                    yield self.convert(
                        data[current.place_in_data[batch]],
                        self.clusters[current.drawn.cluster[batch]],
                        current.drawn.rows[batch],
                    )

    def _start(self, reader: Background, n_batches: int) -> _Stretch | None:
        if not n_batches:
            return None
        drawn = self.walk.take(n_batches * self.batch_size)
        distinct, places = np.unique(drawn.rows, return_inverse=True)
        return _Stretch(drawn, places, reader.start(take(self.darr, distinct)))


def _row_bytes(data: Any) -> int:
    """Return the mean size of a row, which for sparse rows and objects only reading can tell."""
    if hasattr(data, "indptr"):
        size = data.data.nbytes + data.indices.nbytes + data.indptr.nbytes
        return max(int(size // data.shape[0]), 1)
    some = data[:: max(len(data) // 16, 1)]
    size = some.nbytes + (sum(map(_object_bytes, some.flat)) if data.dtype == object else 0)
    return max(int(size // len(some)), 1)


def _object_bytes(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    inside = sum(map(_object_bytes, value)) if isinstance(value, list | tuple) else 0
    return inside + int(getattr(value, "nbytes", 0) or sys.getsizeof(value))


def _check_ranks(rank: int, world_size: int, rng: Seed) -> tuple[int, int]:
    rank, world_size = whole_number(rank, "rank"), whole_number(world_size, "world_size", least=1)
    if rank >= world_size:
        raise ArgumentError(f"rank must be less than world_size, {world_size}, but is {rank}.")
    if world_size > 1 and rng is None:
        raise ArgumentError(
            "world_size > 1 needs a seed: pass the same rng on every rank, or their rows overlap."
        )
    return rank, world_size


def _check_coordinates(named: Dimensions | None, **arrays: Any) -> None:
    for role, array in arrays.items():
        if named is not None and is_data_array(array):
            require_aligned(array, role, named, "darr")
            if named.dims[0] not in array.dims:
                raise ArgumentError(
                    f"Batches are drawn along {named.dims[0]!r}, the first dimension of darr, "
                    f"but {role} lies along {array.dims}. Transpose darr."
                )


def _check_lengths(darr: da.Array, shape: tuple[int, ...]) -> None:
    if any(length != length for length in darr.shape):
        raise ArgumentError("darr has unknown chunk sizes. Call darr.compute_chunk_sizes() first.")
    if max(shape) != math.prod(shape) > 0:
        raise ArgumentError(
            f"labels has shape {shape}, but batches need one label for each row. If the columns "
            "are one-hot classes, pass labels.argmax(axis=1)."
        )
    if darr.shape[:1] != (math.prod(shape),):
        raise ArgumentError(
            f"There are {math.prod(shape)} labels, but darr has shape {darr.shape}. "
            "Each row needs exactly one label."
        )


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

"""The four passes that give an array labels: a sample, two rounds of refitting, and the labels."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from dask.delayed import Delayed
from dask.task_spec import Task, TaskRef

from dask_sampling.choose.clustering import Candidates, Centres, first_sample_size
from dask_sampling.choose.priority import CLUSTERING, stream_key
from dask_sampling.display import Advance
from dask_sampling.errors import StorageError
from dask_sampling.graph.dask_compat import is_dask_array
from dask_sampling.graph.general import computed_parts
from dask_sampling.graph.open import wrap_source
from dask_sampling.graph.progress import computed_with_progress
from dask_sampling.graph.take import sample_at
from dask_sampling.labels.blocks import BlockGraph, merged_in_graph
from dask_sampling.sources.source import ArraySource, Pins

_REFITS = 2
_BLOCK_BYTES = 16 << 20
_FAN_IN = 4


def cluster_rows(
    darr: Any, source: ArraySource, fills: tuple[Any, ...], k: int, seed: int, advance: Advance
) -> np.ndarray:
    """Return a label for each row, or ``NO_LABEL``."""
    keys, length = (
        stream_key(seed, CLUSTERING + np.arange(_REFITS + 1, dtype=np.uint64)),
        source.shape[0],
    )
    pins, share = Pins([source]), 1 / (_REFITS + 2)
    passes = _Passes(_in_blocks(darr, source), fills)
    count = min(length, first_sample_size(k))
    rows = np.sort(np.random.default_rng(keys[:1]).choice(length, count, replace=False))
    sample = sample_at(source, (0,), rows, pins=pins)
    values = _without_fills(fills, computed_with_progress(sample, share, advance))
    centres = Centres.fitted(values, k, keys[:1])
    for key in keys[1:, None]:
        found = passes.over_blocks(partial(Candidates.of, centres, k, key), Candidates.merged)
        centres = Centres.fitted(computed_with_progress(found, share, advance).values(), k, key)
    labels = passes.over_blocks(partial(_labels, centres), _chained)
    parts = computed_with_progress(labels, share, advance)
    for leaf in map(pins.of, source.versioned()):
        if leaf.is_pinned and leaf.has_changed():
            raise StorageError(
                f"{leaf.locations()[0].name()} was replaced while its clusters were being found."
            )
    return np.concatenate(parts)


def _in_blocks(darr: Any, source: ArraySource) -> Any:
    """A stored array is read in small blocks. A computed one keeps its own."""
    if computed_parts(source):
        return (darr if is_dask_array(darr) else wrap_source(source)).rechunk({1: -1})
    unit = source.block_unit()[0]
    rows = unit * max(_BLOCK_BYTES // source.nbytes((unit, source.shape[1])), 1)
    return wrap_source(source, (source.row_blocks(rows), -1))


class _Passes:
    """Passes over an array in blocks of whole rows."""

    def __init__(self, darr: Any, fills: tuple[Any, ...]) -> None:
        graph, self._fills = BlockGraph.of(darr), fills
        self._tasks, self._keys = graph.tasks, graph.keys
        self._firsts = list(accumulate(darr.chunks[0], initial=0))

    def over_blocks(self, work: Callable[[Any, int], Any], merge: Callable[..., Any]) -> Delayed:
        """Apply ``work`` to each block and its first row's number, and ``merge`` them in order."""
        name = f"cluster-rows-{uuid.uuid4().hex}"
        scans: dict[Any, Any] = {
            (name, at): Task((name, at), partial(_on_block, work, self._fills, first), TaskRef(key))
            for at, (key, first) in enumerate(zip(self._keys, self._firsts, strict=False))
        }
        return merged_in_graph(self._tasks | scans, list(scans), merge, f"merge-{name}", _FAN_IN)


def _on_block(
    work: Callable[[Any, int], Any], fills: tuple[Any, ...], first: int, block: Any
) -> Any:
    return work(_without_fills(fills, block), first)


def _without_fills(fills: tuple[Any, ...], block: Any) -> Any:
    return np.ma.masked_where(np.isin(block, fills), block) if fills else block


def _labels(centres: Centres, block: Any, first: int) -> list[np.ndarray]:
    return [centres.assign(block)[0]]


def _chained(parts: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [labels for part in parts for labels in part]

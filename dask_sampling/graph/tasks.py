"""The functions that a sample's tasks run: reading, forwarding rows, and assembling blocks."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dask_sampling.errors import MissingFileError, StorageError
from dask_sampling.plan.answers import Block, is_sparse, pick
from dask_sampling.plan.packed import Indices, PackedRequest
from dask_sampling.plan.report import ExecStats
from dask_sampling.plan.request import Shape
from dask_sampling.sources.source import Ask, Leaf, Recipe, follow, read_latest
from dask_sampling.storage.reader import metered


@dataclass(frozen=True, repr=False)
class Result:
    """The answers that a task gives, the versions of the files behind them, and what they cost."""

    answers: Sequence[Block]
    versions: Mapping[str, object] = field(default_factory=dict)
    stats: ExecStats | None = None

    def __sizeof__(self) -> int:
        # Workers decide by this what to spill and what to move.
        return sum(
            2 * each.data.nbytes if is_sparse(each) else each.nbytes for each in self.answers
        )


@dataclass(frozen=True, repr=False)
class Read:
    """One read task: a request to each of some leaves."""

    leaves: Sequence[Leaf]
    requests: Sequence[PackedRequest]

    @classmethod
    def of(cls, asks: Sequence[Ask]) -> Read:
        return cls([ask.source for ask in asks], [PackedRequest.of(ask.request) for ask in asks])

    def __call__(self) -> Result:
        wall, cpu = time.perf_counter(), time.thread_time()
        with metered() as meter:
            answers = [
                read_latest(leaf, request.unpack())
                for leaf, request in zip(self.leaves, self.requests, strict=True)
            ]
        wall, cpu = time.perf_counter() - wall, time.thread_time() - cpu
        stats = ExecStats(wall, cpu, meter.bytes_read, meter.chunks_decoded)
        return Result(answers, meter.versions, stats)

    def __reduce__(self) -> tuple[Any, ...]:
        if any(leaf.in_process() for leaf in self.leaves):
            return _AlreadyRead, (self(),)
        return Read, (self.leaves, self.requests)


@dataclass(frozen=True, repr=False)
class _AlreadyRead:
    """A read that was done while it was pickled, because only this process could do it."""

    result: Result

    def __call__(self) -> Result:
        return self.result


@dataclass(frozen=True)
class Cut:
    """Some rows of one of a result's answers."""

    answer: int
    rows: slice | Indices


def run_read(read: Read) -> Result:
    return read()


def pick_from_block(request: PackedRequest, block: Block) -> Result:
    return Result([pick(request.unpack(), block)])


def hand_on(result: Result, cuts: Sequence[Cut]) -> Result:
    """Cut one block's share from a result, so that the rest need not travel with it."""
    answers = [
        result.answers[cut.answer][cut.rows if isinstance(cut.rows, slice) else cut.rows.array()]
        for cut in cuts
    ]
    return Result(answers, result.versions)


def assemble(recipe: Recipe | int, *results: Result) -> Result:
    """Follow a recipe, whose input numbers index the concatenated answers of all the results."""
    answers = [answer for result in results for answer in result.answers]
    versions = common_versions(results)
    return Result([follow(recipe, answers)], versions)


def unless_changed(leaves: Sequence[Leaf], result: Result) -> Result:
    """Return a result of the general path, or raise if one of its files has changed.

    Each dask block reads whichever version it finds, so the files are checked afterwards.
    """
    for leaf in leaves:
        # This worker may not see the file. Only the workers that read it have to.
        with suppress(MissingFileError):
            if leaf.has_changed():
                raise StorageError(
                    f"{leaf.locations()[0].name()} was replaced in the middle of the sample. "
                    "Take the sample again."
                )
    return result


def common_versions(results: Sequence[Result]) -> dict[str, object]:
    """Return the versions of the files behind results, which must agree."""
    versions: dict[str, object] = {}
    for result in results:
        for name, version in result.versions.items():
            if versions.setdefault(name, version) != version:
                raise StorageError(f"{name} was replaced in the middle of the sample. Try again.")
    return versions


def as_block(row_shape: Shape, axis: int, sparse: type | None, result: Result) -> Block:
    """Turn an answer into a dask block: drop the sampled axes, and put the boxes on ``axis``."""
    (values,) = result.answers
    if not is_sparse(values):
        values = values.reshape((values.shape[0], *row_shape))
    if axis:
        values = values.T if is_sparse(values) else np.moveaxis(values, 0, axis)
    return sparse(values) if sparse else values

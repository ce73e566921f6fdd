"""What the tasks of a direct sample do: read rows, hand shares on, and assemble blocks."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.errors import StorageError
from dask_sampling.graph.packing import Indices
from dask_sampling.plan.points import Points
from dask_sampling.plan.report import ExecStats
from dask_sampling.sources.base import ArraySource, Block, join_rows
from dask_sampling.storage.meter import metered

Rows = slice | Indices


@dataclass(frozen=True, repr=False)
class Piece:
    """Rows that a task has read, the versions of the files they came from, and what they cost."""

    values: Block
    versions: Mapping[str, object]
    stats: ExecStats

    def __sizeof__(self) -> int:
        # Workers decide by this what to spill and what to move.
        dense = self.values if isinstance(self.values, np.ndarray) else self.values.data
        return int(dense.nbytes) * (1 if dense is self.values else 2)


@dataclass(frozen=True, repr=False)
class Read:
    """One read task."""

    source: ArraySource
    axes: tuple[int, ...]
    coords: tuple[Indices, ...]

    @classmethod
    def of(cls, source: ArraySource, points: Points) -> Read:
        return cls(source, points.axes, tuple(map(Indices, points.coords)))

    def __call__(self) -> Piece:
        wall, cpu = time.perf_counter(), time.thread_time()
        points = Points(self.axes, tuple(indices.array() for indices in self.coords))
        with metered() as meter:
            values = self.source.read_points(points)
        wall, cpu = time.perf_counter() - wall, time.thread_time() - cpu
        stats = ExecStats(wall, cpu, meter.bytes_read, meter.chunks_decoded)
        return Piece(values, meter.versions, stats)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.source.in_process():
            return _AlreadyRead, (self(),)
        return Read, (self.source, self.axes, self.coords)


@dataclass(frozen=True, repr=False)
class _AlreadyRead:
    """What a read becomes on its way to a process that could not do it."""

    piece: Piece

    def __call__(self) -> Piece:
        return self.piece


def run_read(read: Read) -> Piece:
    return read()


def measure_read(read: Read) -> ExecStats:
    return read().stats


def hand_on(piece: Piece, rows: Rows) -> Piece:
    """Cut one block's share from a piece, so that the rest need not travel with it."""
    values = piece.values[rows if isinstance(rows, slice) else rows.array()]
    return Piece(values, piece.versions, piece.stats)


def assemble(order: Indices | None, axis: int, *pieces: Piece) -> Block:
    """Join pieces, put their rows in the caller's order, and move them to ``axis``."""
    versions: dict[str, object] = {}
    for piece in pieces:
        for name, version in piece.versions.items():
            if versions.setdefault(name, version) != version:
                raise StorageError(f"{name} was replaced in the middle of the sample. Try again.")
    return arrange(join_rows([piece.values for piece in pieces]), order, axis)


def arrange(values: Block, order: Indices | None, axis: int) -> Block:
    if order is not None:
        values = values[order.array()]
    if not axis:
        return values
    return np.moveaxis(values, 0, axis) if isinstance(values, np.ndarray) else values.T

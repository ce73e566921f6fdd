"""What the tasks of a sample do: read rows, hand shares on, and assemble blocks."""

from __future__ import annotations

import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.errors import StorageError
from dask_sampling.formats.source import ArraySource, Block, join_rows
from dask_sampling.plan.report import ExecStats
from dask_sampling.plan.request import Ints, Points
from dask_sampling.storage.meter import metered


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


def hand_on(piece: Piece, rows: slice | Indices) -> Piece:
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


_WORTH_PACKING = 1000


@dataclass(frozen=True, repr=False)
class Indices:
    """Non-negative integers: an array here, and packed on the far side of a pickle."""

    content: Ints | _Packed

    def array(self) -> Ints:
        return self.content.unpack() if isinstance(self.content, _Packed) else self.content

    def __reduce__(self) -> tuple[Any, ...]:
        # The scheduler unpickles and pickles each task again, and need never unpack it.
        if isinstance(self.content, _Packed) or len(self.content) < _WORTH_PACKING:
            return Indices, (self.content,)
        return Indices, (_Packed.of(self.content),)


@dataclass(frozen=True)
class _Packed:
    """The byte planes of the values, or of their steps if those are smaller, entropy coded."""

    planes: tuple[bytes, ...]
    stepwise: bool

    @classmethod
    def of(cls, values: Ints) -> _Packed:
        steps = np.diff(values, prepend=0)
        # Ascending rows take small steps, and so do rows by cluster, but for one jump back each.
        stepwise = bool(np.abs(steps).mean() * 8 < values.max())
        # The sign goes to the lowest bit, so that small steps back have no high bytes either.
        stored = np.ascontiguousarray((steps << 1) ^ (steps >> 63) if stepwise else values, "<i8")
        width = max(1, -(-int(stored.view("<u8").max()).bit_length() // 8))
        planes = []
        for plane in stored.view(np.uint8).reshape(-1, 8).T[:width]:
            coder = zlib.compressobj(strategy=zlib.Z_RLE)
            planes.append(coder.compress(plane.tobytes()) + coder.flush())
        return cls(tuple(planes), stepwise)

    def unpack(self) -> Ints:
        planes = [np.frombuffer(zlib.decompress(plane), np.uint8) for plane in self.planes]
        stored = np.zeros((len(planes[0]), 8), np.uint8)
        for number, plane in enumerate(planes):
            stored[:, number] = plane
        numbers = stored.view("<u8").ravel()
        if not self.stepwise:
            return numbers.astype(np.int64)
        return np.cumsum((numbers >> 1).astype(np.int64) ^ -(numbers & 1).astype(np.int64))

"""Index arrays that shrink when a graph is sent to a cluster, and cost nothing when it is not."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.plan.request import Ints, Request, Shape

_WORTH_PACKING = 1000


@dataclass(frozen=True, repr=False)
class Indices:
    """Non-negative integers: an array here, and packed on the far side of a pickle."""

    content: Ints | _Packed

    @classmethod
    def of(cls, values: Ints | None) -> Indices | None:
        return None if values is None else cls(values)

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


@dataclass(frozen=True, repr=False)
class PackedRequest:
    """A request as a graph holds it."""

    starts: tuple[int | Indices, ...]
    size: Shape

    @classmethod
    def of(cls, request: Request) -> PackedRequest:
        starts = (Indices(at) if isinstance(at, np.ndarray) else at for at in request.starts)
        return cls(tuple(starts), request.size)

    def unpack(self) -> Request:
        starts = (at.array() if isinstance(at, Indices) else at for at in self.starts)
        return Request(tuple(starts), self.size)

"""Index arrays that are compressed when a graph is pickled for a cluster, and only then."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.plan.request import Ints, Request, Shape

_WORTH_PACKING = 1000


@dataclass(frozen=True, repr=False)
class Indices:
    """Non-negative integers, which are held as an array and compressed when pickled."""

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
    """The compressed byte planes of the values, or of their differences if those are smaller."""

    planes: tuple[bytes, ...]
    stepwise: bool

    @classmethod
    def of(cls, values: Ints) -> _Packed:
        steps = np.diff(values, prepend=0)
        # Sorted rows have small differences. So do rows sorted by cluster, apart from one jump back
        # for each cluster.
        stepwise = bool(np.abs(steps).mean() * 8 < values.max())
        # Zigzag encoding: the sign goes to the lowest bit, so small negative differences have no
        # high bytes either.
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
    """A request whose positions are compressed when the graph is pickled."""

    starts: tuple[int | Indices, ...]
    size: Shape

    @classmethod
    def of(cls, request: Request) -> PackedRequest:
        starts = (Indices(at) if isinstance(at, np.ndarray) else at for at in request.starts)
        return cls(tuple(starts), request.size)

    def unpack(self) -> Request:
        starts = (at.array() if isinstance(at, Indices) else at for at in self.starts)
        return Request(tuple(starts), self.size)

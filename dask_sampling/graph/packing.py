"""Index arrays that shrink when a graph is sent to a cluster, and cost nothing when it is not."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.plan.points import Ints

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
    """The byte planes of the values, or of their steps if they ascend, entropy coded."""

    planes: tuple[bytes, ...]
    ascending: bool

    @classmethod
    def of(cls, values: Ints) -> _Packed:
        steps = np.diff(values, prepend=0)
        ascending = bool(steps.min() >= 0)
        stored = np.ascontiguousarray(steps if ascending else values, "<i8")
        width = max(1, -(-int(stored.max()).bit_length() // 8))
        planes = []
        for plane in stored.view(np.uint8).reshape(-1, 8).T[:width]:
            coder = zlib.compressobj(strategy=zlib.Z_RLE)
            planes.append(coder.compress(plane.tobytes()) + coder.flush())
        return cls(tuple(planes), ascending)

    def unpack(self) -> Ints:
        planes = [np.frombuffer(zlib.decompress(plane), np.uint8) for plane in self.planes]
        stored = np.zeros((len(planes[0]), 8), np.uint8)
        for number, plane in enumerate(planes):
            stored[:, number] = plane
        values = stored.view("<i8").ravel().astype(np.int64, copy=False)
        return np.cumsum(values) if self.ascending else values

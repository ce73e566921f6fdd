"""Blocks of coded labels, and the protocol through which they are fed to the choosing code."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.coding import positions_in

Result = TypeVar("Result")

FAN_IN = 16


@dataclass(frozen=True)
class Block:
    """The labels in one ``region`` of an array of ``shape``, as flat codes into ``values``.

    Two codes lie past the values: ``len(values)`` for a missing label, and the next for a row
    that ``where`` leaves out.
    """

    values: NDArray[Any]
    codes: NDArray[Any]
    region: tuple[slice, ...]
    shape: tuple[int, ...]

    def rows(self) -> range | NDArray[np.int64]:
        """Return the rows' flat positions in the whole array."""
        first = int(np.ravel_multi_index([part.start for part in self.region], self.shape))
        last = int(np.ravel_multi_index([part.stop - 1 for part in self.region], self.shape))
        if last - first + 1 == self.codes.size:
            return range(first, last + 1)
        rows = np.zeros((), np.int64)
        for axis, part in enumerate(self.region):
            stride = math.prod(self.shape[axis + 1 :])
            rows = np.add.outer(rows, np.arange(part.start, part.stop) * stride)
        return rows.ravel()

    def cluster_of_code(self, clusters: NDArray[Any]) -> NDArray[np.intp]:
        """Return each code's position in ``clusters``, or ``len(clusters)`` where it has none."""
        return np.append(positions_in(clusters, self.values), [len(clusters)] * 2)


class Blocks(Protocol):
    """Labels that can be passed over any number of times, here or on workers."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def fold(
        self, work: Callable[[Block], Result], merge: Callable[[list[Result]], Result]
    ) -> Result:
        """Apply ``work`` to every block and ``merge`` the results, in any order and grouping."""


def merge_in_a_tree(results: Iterable[Result], merge: Callable[[list[Result]], Result]) -> Result:
    """Merge results as they come, so that few are held and none is copied often."""
    levels: list[list[Result]] = [[]]
    for result in results:
        levels[0].append(result)
        for depth, level in enumerate(levels):
            if len(level) == FAN_IN:
                if depth + 1 == len(levels):
                    levels.append([])
                levels[depth + 1].append(merge(level))
                levels[depth] = []
    return merge([result for level in levels for result in level])

"""The public ``Source`` protocol, and the fuller interface of the built-in sources."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from dask_sampling.formats.spans import Spans
from dask_sampling.plan.request import (
    Box,
    Ints,
    Points,
    Shape,
    chunk_groups,
    grid_shape,
    run_bounds,
)
from dask_sampling.plan.tasks import ReadCost
from dask_sampling.storage.location import Location

#: Rows in memory: a NumPy array, or a SciPy sparse matrix.
Block = Any

_DECODED_BYTES_PER_SECOND = 1e9
_COPIED_BYTES_PER_SECOND = 4e9
# What an item of an object array is taken to weigh.
_OBJECT_BYTES = 100


@runtime_checkable
class Source(Protocol):
    """What `open_array` needs of a format: any object with these five members.

    It should be a small picklable address that holds no open file and no data, as every read task
    carries a copy, and several threads may call ``read`` at once.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_sampling import open_array, take
    >>> class Squares:
    ...     shape, dtype, chunks = (1000,), np.dtype("int64"), (100,)
    ...
    ...     def token(self):
    ...         return "squares-1"
    ...
    ...     def read(self, rows):
    ...         return rows**2
    >>> take(open_array(Squares()), [12, 3]).compute()
    array([144,   9])
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of what ``read`` returns."""

    @property
    def chunks(self) -> tuple[int, ...]:
        """The shape of a storage chunk. The rows of one chunk go to one call of ``read``."""

    def token(self) -> str:
        """Return a name for the data that changes whenever the data does."""

    def read(self, rows: Ints) -> Any:
        """Return ``(len(rows), *shape[1:])`` for sorted, distinct int64 positions on axis 0."""


class ArraySource(ABC):
    """A ``Source`` that also reads along any axes and in boxes, and tells the planner its costs."""

    shape: Shape
    dtype: np.dtype
    chunks: Shape
    #: Why the format's own library decodes, or ``None`` where raw bytes are read.
    reason: str | None

    @abstractmethod
    def token(self) -> str:
        """Return a name for the array as it was opened."""

    @abstractmethod
    def read_points(self, points: Points) -> Block:
        """Return ``(len(points), *other axes)``, decoding each touched chunk once."""

    @abstractmethod
    def read_box(self, box: Box) -> Block:
        """Return a box that lies within the array."""

    def read(self, rows: Ints) -> Block:
        return self.read_points(Points.along(0, rows))

    def read_spans(self, spans: Spans) -> np.ndarray:
        """Return spans of a 1-D array, end to end."""
        return spans.read_by_boxes(self.read_box, self.chunks[0], self.dtype)

    def as_opened(self) -> ArraySource:
        """Return a source that raises ``FileChanged`` rather than read a later version."""
        return self

    def revision(self) -> str | None:
        """Return a name for the content as it is now, or ``None`` if that is costly to tell."""
        return None

    def in_process(self) -> bool:
        """Tell whether only this process can read the right values."""
        return False

    def for_tasks(self, shares: Sequence[Points]) -> Sequence[ArraySource]:
        """Return what each read task carries: this, or a copy fitted to the task's points."""
        return [self] * len(shares)

    def input_files(self, points: Points) -> tuple[str, ...]:
        return ()

    def locations(self) -> list[Location]:
        """Return every file that holds values, those behind links and virtual datasets too."""
        return []

    def layout_hint(self) -> str:
        """Say how to get a layout that samples well."""
        return "rewrite the array in small chunks of whole rows"

    def empty(self, shape: Shape) -> Block:
        """Return a block with no elements, of the type that reads return."""
        return np.empty(shape, self.dtype)

    def block_unit(self) -> Shape:
        """Return the shape that the blocks of a dask array should be multiples of."""
        return self.chunks

    def row_blocks(self, rows: int) -> tuple[int, ...]:
        """Cut axis 0 into dask blocks of about ``rows``, a multiple of the block unit."""
        return even_blocks(self.shape[0], rows)

    def nbytes(self, shape: Shape) -> int:
        """Return about how much memory a block of this shape takes."""
        return math.prod(shape) * item_bytes(self.dtype)

    def chunk_groups(self, points: Points) -> Ints:
        """Number the points from 0, so that those which touch the same chunks share a number."""
        return chunk_groups(points, self.shape, self.chunks)

    def group_count(self, axes: tuple[int, ...]) -> int:
        """Return how many groups of chunks points on these axes can touch."""
        grid = grid_shape(self.shape, self.chunks)
        return math.prod(grid[axis] for axis in axes)

    def chunks_per_group(self, axes: tuple[int, ...]) -> int:
        grid = grid_shape(self.shape, self.chunks)
        return math.prod(count for axis, count in enumerate(grid) if axis not in axes)

    def chunks_touched(self, points: Points) -> int:
        """Return how many storage chunks sorted points touch."""
        groups = len(run_bounds(self.chunk_groups(points))) - 1
        return groups * self.chunks_per_group(points.axes)

    def chunks_total(self) -> int:
        return self.group_count((0,)) * self.chunks_per_group((0,))

    def cost(self, points: Points) -> ReadCost:
        per_chunk = 2e-5 + self.nbytes(self.chunks) / _DECODED_BYTES_PER_SECOND
        return ReadCost(per_chunk * self.chunks_per_group(points.axes), self.copy_seconds(points))

    def copy_seconds(self, points: Points) -> float:
        """Return about how long it takes to copy one point's values."""
        return 5e-8 + self.nbytes(points.others(self.shape)) / _COPIED_BYTES_PER_SECOND


def item_bytes(dtype: np.dtype) -> int:
    return dtype.itemsize + (_OBJECT_BYTES if dtype.hasobject else 0)


def even_blocks(length: int, block: int) -> tuple[int, ...]:
    whole, rest = divmod(length, block)
    return (block,) * whole + ((rest,) if rest or not whole else ())


def join_rows(parts: Sequence[Block]) -> Block:
    """Put blocks end to end along axis 0."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], np.ndarray):
        # Without a dtype, concatenate would change the byte order and repack structs.
        out = np.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
        return np.concatenate(parts, out=out)
    import scipy.sparse

    return scipy.sparse.vstack(parts, format="csr")

"""The public ``Source`` protocol, and the adapter that answers requests from its whole rows."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Protocol, runtime_checkable

import numpy as np

from dask_sampling.errors import ArgumentError, ArgumentTypeError
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.limits import check_declared
from dask_sampling.plan.request import Ints, Request, Shape, run_bounds
from dask_sampling.sources.source import Leaf
from dask_sampling.storage.extents import batches
from dask_sampling.storage.reader import current_meter

MEMBERS = ("shape", "dtype", "chunks", "token", "read")
# One call of read gets whole storage chunks, until their wanted rows add up to about this.
_CALL_BYTES = 8 << 20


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


class CustomSource(Leaf):
    """Checks what the user's object declares and returns, and calls it in bounded pieces."""

    advice = "store it in smaller chunks"

    def __init__(self, source: Source) -> None:
        self.source, self._class = source, type(source).__qualname__
        shape = self._lengths("shape", least=0)
        chunks = self._lengths("chunks", least=0 if 0 in shape else 1)
        if len(chunks) != len(shape):
            raise ArgumentError(
                f"{self._class}.chunks is {chunks}, but needs one length for each axis of its "
                f"shape {shape}."
            )
        chunks = tuple(max(length, 1) for length in (*chunks[:1], *shape[1:]))
        self.grid = Grid(shape, chunks, blocks=(1, *chunks[1:]))
        self.dtype = self._dtype()
        check_declared(self._class, shape, chunks, itemsize=1)
        self.reason = f"{self._class}.read decodes"
        for method in ("token", "read"):
            if not callable(getattr(source, method)):
                raise ArgumentTypeError(f"{self._class}.{method} must be a method.")
        # Include the class in the name, because two classes may return the same token.
        self._token = repr(
            (type(source).__module__, self._class, self.shape, self.dtype, self.revision())
        )

    def token(self) -> str:
        return self._token

    def revision(self) -> str | None:
        token: object = self.source.token()
        if token is None:
            raise ArgumentTypeError(
                f"{self._class}.token() returned None. Return a string that changes with the data."
            )
        return repr(token)

    def decoded_unit(self) -> Shape | None:
        return self.chunks

    def read(self, request: Request) -> np.ndarray:
        out, start = np.empty(request.shape, self.dtype), request.starts[0]
        if 0 not in request.axes:
            for rows, values in self._range(slice(start, start + request.size[0])):
                out[:, rows] = request.along(0, 0, len(values)).pick(values)
            return out
        wanted, place = np.unique(start, return_inverse=True)
        for rows, values in self._pieces(wanted):
            # Sorted by chunk and then by position, the boxes' rows ascend.
            own = slice(*place.searchsorted((rows.start, rows.stop)))
            out[own] = request[own].along(0, place[own] - rows.start).pick(values)
        return out

    def _range(self, rows: slice) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the pieces of a range of rows, and their places in it."""
        step = self.chunks[0] * max(1, _CALL_BYTES // max(1, self.nbytes(self.chunks)))
        cuts = range(rows.start // step * step + step, rows.stop, step)
        for low, high in pairwise([rows.start, *cuts, rows.stop]):
            yield slice(low - rows.start, high - rows.start), self._read(np.arange(low, high))

    def _pieces(self, rows: Ints) -> Iterator[tuple[slice, np.ndarray]]:
        bounds = run_bounds(rows // self.chunks[0])
        for batch in batches(np.diff(bounds) * self.nbytes(self.shape[1:]), _CALL_BYTES):
            piece = slice(bounds[batch.start], bounds[batch.stop])
            yield piece, self._read(rows[piece])

    def _read(self, rows: Ints) -> np.ndarray:
        current_meter().chunks_decoded += len(run_bounds(rows // self.chunks[0])) - 1
        returned = self.source.read(rows)
        if isinstance(returned, np.ma.MaskedArray):
            raise ArgumentTypeError(
                f"{self._class}.read returned a masked array, whose mask would be lost. "
                "Return its .filled() values."
            )
        expected = (len(rows), *self.shape[1:])
        try:
            values = np.asarray(returned)
        except ValueError:
            values = np.empty(())  # rows of unequal length
        if values.shape != expected:
            got = f"shape {values.shape}" if values.ndim else f"a {type(returned).__name__}"
            raise ArgumentError(
                f"{self._class}.read returned {got} for {len(rows)} rows, but must return a dense "
                f"array of shape {expected}."
            )
        if values.dtype != self.dtype:
            raise ArgumentError(
                f"{self._class}.read returned dtype {values.dtype}, but {self._class}.dtype is "
                f"{self.dtype}. Cast the rows, or declare the dtype that they have."
            )
        return values

    def _lengths(self, member: str, *, least: int) -> Shape:
        declared: Any = getattr(self.source, member)
        try:
            lengths = tuple(map(operator.index, declared))
        except TypeError:
            lengths = (-1,)
        if min(lengths, default=least) < least:
            raise ArgumentError(
                f"{self._class}.{member} must be a tuple of integers of at least {least}, "
                f"not {declared!r}."
            )
        return lengths

    def _dtype(self) -> np.dtype:
        declared: Any = self.source.dtype
        try:
            # NumPy would take None for float64.
            dtype: np.dtype = np.dtype("" if declared is None else declared)
        except (TypeError, ValueError):
            raise ArgumentTypeError(
                f"{self._class}.dtype must be a NumPy dtype, not {declared!r}."
            ) from None
        return dtype

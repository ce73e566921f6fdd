"""What can be asked for a ``Request``: a leaf, which reads, or a view, which asks other sources."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from dask_sampling.errors import StorageError, import_extra
from dask_sampling.plan.answers import Block, Stitch, item_bytes
from dask_sampling.plan.grid import Grid, even_blocks
from dask_sampling.plan.request import Box, Request, Shape, box_shape
from dask_sampling.plan.tasks import ReadCost
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import FileChanged

_ATTEMPTS = 3
_DECODED_BYTES_PER_SECOND = 1e9
_COPIED_BYTES_PER_SECOND = 4e9


class ArraySource(ABC):
    """An array whose values are not at hand."""

    shape: Shape
    dtype: np.dtype
    #: The shape of a storage chunk, or one that stands for several.
    chunks: Shape
    #: ``"csr"`` or ``"csc"`` for a sparse matrix.
    sparse: str | None = None
    #: How many of the first axes count the positions of windows.
    n_position_axes = 0
    #: The names and coordinates of the axes, if this is a view of an array that has such.
    dimensions: Any = None
    #: The dask annotations that tasks which read it must carry.
    annotations: Mapping[str, Any] | None = None

    @abstractmethod
    def token(self) -> str:
        """Return a name for the array as it was opened."""

    @abstractmethod
    def leaves(self) -> Iterator[Leaf]:
        """Yield the sources that hold the values, or descriptions of those not opened yet."""

    def versioned(self) -> Iterator[Leaf]:
        """Yield the leaves that know the files behind the values, and their versions."""
        return (each for each in self.behind() if isinstance(each, Leaf))

    def pinned(self) -> ArraySource:
        """Return the source so that it reads the version that was opened, or fails.

        Otherwise a leaf follows its file. A view is returned as it is: pin what it is built on.
        """
        return self

    def locations(self) -> list[Location]:
        """Return every file that holds values, those behind links and virtual datasets too."""
        return [location for leaf in self.versioned() for location in leaf.locations()]

    def behind(self) -> Iterator[ArraySource]:
        """Yield this source, and all that it is a view of."""
        yield self

    def has_values(self) -> bool:
        """Tell whether there is anything to read or compute, as there is not for a constant."""
        return True

    def steps(self) -> list[str]:
        """Name the steps between the leaves and this array."""
        return []

    def nbytes(self, shape: Shape) -> int:
        """Return about how much memory a block of this shape takes."""
        return math.prod(shape) * item_bytes(self.dtype)

    def block_unit(self) -> Shape:
        """Return the shape that the blocks of a dask array should be multiples of."""
        return self.chunks

    @abstractmethod
    def decoded_unit(self) -> Shape | None:
        """Return the shape that the first leaf decodes as a whole, unless it splits anywhere."""

    def row_blocks(self, rows: int) -> tuple[int, ...]:
        """Cut axis 0 into dask blocks of about ``rows``, a multiple of the block unit."""
        return even_blocks(self.shape[0], rows)

    def empty(self, shape: Shape) -> Block:
        """Return a block with no elements, of the type that this array's blocks have."""
        if self.sparse and len(shape) == 2:
            return getattr(scipy_sparse(), f"{self.sparse}_matrix")(shape, dtype=self.dtype)
        return np.empty(shape, self.dtype)

    def read_box(self, box: Box) -> Block:
        """Return a box that lies within the array, as a block of its type."""
        if 0 in box_shape(box):
            return self.empty(box_shape(box))
        request = Request.of_box(box)
        if not self.sparse:
            return read(self, request)[0, ...]
        axis = ("csr", "csc").index(self.sparse)
        lines = read(self, request.along(axis, np.arange(box[axis].start, box[axis].stop), 1))
        return lines.T if axis else lines


class Leaf(ArraySource):
    """A source that reads. It is a small picklable address, as every read task carries a copy."""

    grid: Grid
    #: Why the format's own library decodes, or ``None`` where raw bytes are read.
    reason: str | None
    #: Whether its file marks missing values in another array, so that no value stands for them.
    has_mask = False
    #: How to get a layout that samples well.
    advice = "convert it once with to_zarr, which writes small chunks of whole rows"

    @property
    def is_pinned(self) -> bool:
        return False

    @cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.grid.shape

    @cached_property
    def chunks(self) -> Shape:  # type: ignore[override]
        return self.grid.chunks

    @abstractmethod
    def read(self, request: Request) -> Block:
        """Answer a request, and decode each chunk that it touches once.

        The boxes are not empty, and are as ``grid.cut`` and ``grid.sort`` leave them. If a file is
        no longer the version that was opened, raise ``FileChanged``.
        """

    def look_up(self) -> Leaf:
        """Return the same array as its file now has it."""
        return self

    def pinned(self) -> Leaf:
        return self

    def has_changed(self) -> bool:
        """Tell whether the array's file is no longer the version that was opened."""
        return False

    def revision(self) -> str | None:
        """Return a name for the content as it is now, or ``None`` if that is costly to tell."""
        return None

    def in_process(self) -> bool:
        """Tell whether only this process can read the right values."""
        return False

    def for_request(self, request: Request) -> Leaf:
        """Return this, or a copy with a finer grid if that is found only where it is needed."""
        return self

    def for_tasks(self, requests: Sequence[Request]) -> Sequence[Leaf]:
        """Return what each read task carries: this, or a copy fitted to the task's request."""
        return [self] * len(requests)

    def cost(self, request: Request) -> ReadCost:
        copying = 5e-8 + self.nbytes(request.size) / _COPIED_BYTES_PER_SECOND
        if self.grid.uncompressed:
            return ReadCost(0, copying, divisible=True)
        per_chunk = 2e-5 + self.nbytes(self.chunks) / _DECODED_BYTES_PER_SECOND
        return ReadCost(per_chunk * self.grid.chunks_per_group(request), copying)

    def leaves(self) -> Iterator[Leaf]:
        yield self

    def locations(self) -> list[Location]:
        return []

    def block_unit(self) -> Shape:
        return (1,) * len(self.shape) if self.grid.contiguous else self.chunks

    def decoded_unit(self) -> Shape | None:
        grid = self.grid
        return None if grid.uncompressed or grid.nominal else grid.blocks or grid.chunks


@dataclass(frozen=True)
class Ask:
    """A request, and the source that it is put to."""

    source: Any
    request: Request
    annotations: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Split:
    """A view's answer is ``combine`` of the answers to these. It travels in graphs, and pickles."""

    combine: Callable[..., Block]
    asks: Sequence[Ask]


class View(ArraySource):
    """A source whose every value is a known value of other sources. It reads nothing itself."""

    sources: Sequence[ArraySource]
    #: What `explain` calls this step, if it is worth naming.
    step: str | None = None

    @abstractmethod
    def split(self, request: Request) -> Split:
        """Turn a request whose boxes are not empty, in any order, into requests on the sources."""

    @abstractmethod
    def facts(self) -> object:
        """Return what, beside its sources, tells this view from others of its class."""

    def token(self) -> str:
        return self._token

    @cached_property
    def _token(self) -> str:
        return digest(type(self).__name__, self.facts(), [each.token() for each in self.sources])

    def leaves(self) -> Iterator[Leaf]:
        for source in self.sources:
            yield from source.leaves()

    def behind(self) -> Iterator[ArraySource]:
        yield self
        for source in self.sources:
            yield from source.behind()

    def decoded_unit(self) -> Shape | None:
        return next((each.decoded_unit() for each in self.sources if each.has_values()), None)

    def has_values(self) -> bool:
        return any(source.has_values() for source in self.sources)

    def steps(self) -> list[str]:
        inner = (step for source in self.sources for step in source.steps())
        return list(dict.fromkeys([*inner, *filter(None, [self.step])]))


@dataclass(frozen=True)
class Recipe:
    """``combine`` of other recipes' results, and of the leaves' answers, which go by number."""

    combine: Callable[..., Block]
    inputs: Sequence[Recipe | int]


class Pins:
    """Holds each file to one version, for a job that reads it in several steps."""

    def __init__(self, sources: Iterable[ArraySource] = ()) -> None:
        self._by_token: dict[str, Leaf] = {}
        for source in sources:
            for leaf in source.versioned():
                self.of(leaf)

    def of(self, leaf: Leaf) -> Leaf:
        """Return the leaf, pinned to the version that its file had when it was first asked for."""
        if leaf.token() not in self._by_token:
            if leaf.is_pinned or leaf.pinned() is leaf:
                return leaf
            self._by_token[leaf.token()] = (leaf.look_up() if leaf.has_changed() else leaf).pinned()
        return leaf if leaf.is_pinned else self._by_token[leaf.token()]


def expand(
    source: ArraySource,
    request: Request,
    asks: list[Ask],
    annotations: Any = None,
    pins: Pins | None = None,
) -> Recipe | int:
    """Add to ``asks`` what leaves must read for a request; return how that makes its answer."""
    if 0 in request.shape:
        return Recipe(partial(np.empty, request.shape, source.dtype), ())
    annotations = source.annotations or annotations
    if isinstance(source, View):
        split = source.split(request)
        inputs = [expand(ask.source, ask.request, asks, annotations, pins) for ask in split.asks]
        return Recipe(split.combine, inputs)
    assert isinstance(source, Leaf)
    source = source if pins is None else pins.of(source)
    first, pieces = len(asks), source.grid.cut(request)
    if pieces is None:
        asks.append(Ask(source, request, annotations))
        return first
    asks += [Ask(source, some.request, annotations) for some in pieces]
    return Recipe(Stitch(request.shape, pieces), range(first, len(asks)))


def follow(recipe: Recipe | int, answers: Sequence[Block]) -> Block:
    """Make an answer from those of the leaves."""
    if isinstance(recipe, int):
        return answers[recipe]
    return recipe.combine(*(follow(each, answers) for each in recipe.inputs))


def read(source: ArraySource, request: Request, pins: Pins | None = None) -> Block:
    """Answer any request on any source, here and now. A sample spreads these steps over tasks."""
    asks: list[Ask] = []
    recipe = expand(source, request, asks, pins=pins)
    return follow(recipe, [_read_sorted(ask.source, ask.request, _ATTEMPTS) for ask in asks])


def _read_sorted(leaf: Leaf, request: Request, attempts: int) -> Block:
    ordered, inverse = leaf.grid.sort(request)
    values = read_latest(leaf, ordered, attempts)
    return values if inverse is None else values[inverse]


def read_latest(leaf: Leaf, request: Request, attempts: int = _ATTEMPTS) -> Block:
    """Read from one version of a leaf's files. If they have changed, look the array up again."""
    try:
        return leaf.read(request)
    except FileChanged:
        if attempts == 1 or leaf.is_pinned:
            raise
    latest = leaf.look_up()
    # Windows were cut at the borders of the old chunks.
    is_recut = (latest.chunks, latest.grid.blocks) != (leaf.chunks, leaf.grid.blocks)
    if is_recut and any(request.size[axis] > 1 for axis in request.axes):
        raise StorageError(
            f"{leaf.locations()[0].name()} has been rewritten in other chunks. Open it again."
        )
    return _read_sorted(latest, request, attempts - 1)


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def array_name(location: Location, dataset: str) -> str:
    """Name an array or a group in a message."""
    return f"{dataset!r} in {location.name()}" if dataset else location.name()


def scipy_sparse() -> Any:
    return import_extra("scipy.sparse", extra="sparse", purpose="Reading a sparse matrix")

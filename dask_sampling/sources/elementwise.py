"""A view that applies an elementwise function to other views, dense or sparse."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from dask_sampling.plan.answers import Block, dense, is_sparse
from dask_sampling.plan.request import Request, Shape
from dask_sampling.sources.source import Ask, Split, scipy_sparse
from dask_sampling.sources.steps import Axis, Corner, Step


@dataclass(frozen=True, eq=False)
class Call:
    """An elementwise function. The operands fill the argument positions not in ``literals``."""

    function: Callable[..., Any]
    literals: Mapping[int, Any]

    def __call__(self, *operands: Block) -> Block:
        arguments = list(operands)
        for place, literal in self.literals.items():
            arguments.insert(place, literal)
        return self.function(*arguments)

    def on_sparse(self, size: Shape, which: Sequence[bool], *answers: Block) -> Block:
        """Apply the function as SciPy does, whose results are not always those of NumPy."""
        pairs = zip(answers, which, strict=True)
        result = self(*(_matrix(each) if is_meant else _compact(each) for each, is_meant in pairs))
        return result.tocsr() if any(map(is_sparse, answers)) else dense(result, size)


def _matrix(values: Block) -> Block:
    return values if is_sparse(values) else scipy_sparse().csr_matrix(_one_row_per_box(values))


def _compact(values: np.ndarray) -> np.ndarray:
    """Return an answer with one row for each box, and without the repeats from broadcasting."""
    if not any(values.strides[1:]):
        values = values[:, *[slice(1)] * (values.ndim - 1)]
    return _one_row_per_box(values if values.strides[0] else values[:1])


def _one_row_per_box(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), math.prod(values.shape[1:]))


class Elementwise(Step):
    """The result of an elementwise call on operands that all have the same shape."""

    sources: Sequence[Step]

    def __init__(self, call: Call, operands: Sequence[Step]) -> None:
        self.call, self.sources, self.shape = call, operands, operands[0].shape
        self.depth, self.weight = 1, 1
        for operand in operands:
            self.depth, self.weight = (
                max(self.depth, operand.depth + 1),
                self.weight + operand.weight,
            )
            self.sparse = self.sparse or operand.sparse

    @classmethod
    def of(cls, call: Call, operands: Sequence[Step]) -> Elementwise:
        shapes = {operand.shape for operand in operands}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        return cls(call, [operand.broadcast(shape) for operand in operands])

    @cached_property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        nothing = (np.empty((0, 1), operand.dtype) for operand in self.sources)
        found: np.dtype = self._combine((1,))(*nothing).dtype
        return found

    @cached_property
    def chunks(self) -> Shape:  # type: ignore[override]
        return tuple(map(max, zip(*(operand.chunks for operand in self.sources), strict=True)))

    def block_unit(self) -> Shape:
        return tuple(map(max, zip(*(each.block_unit() for each in self.sources), strict=True)))

    def facts(self) -> object:
        # No name reliably tells one function from another, so each view gets a unique token.
        return uuid.uuid4()

    def moved(self, axes: Sequence[Axis], dropped: Mapping[int, int]) -> Step:
        return Elementwise(self.call, [operand.moved(axes, dropped) for operand in self.sources])

    def rule(self, origin: Corner) -> Hashable:
        return self.call, *[operand.rule(origin) for operand in self.sources]

    def merged(self, parts: Sequence[Elementwise], axis: int) -> Step | None:
        columns = zip(*(part.sources for part in parts), strict=True)
        operands = [step for own in columns if (step := own[0].merged(own, axis)) is not None]
        return Elementwise(self.call, operands) if len(operands) == len(self.sources) else None

    def split(self, request: Request) -> Split:
        return Split(self._combine(request.size), [Ask(each, request) for each in self.sources])

    def _combine(self, size: Shape) -> Callable[..., Block]:
        if not self.sparse:
            return self.call
        return partial(self.call.on_sparse, size, [bool(each.sparse) for each in self.sources])

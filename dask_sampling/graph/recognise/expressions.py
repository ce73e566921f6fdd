"""Recognises a dask array as a view under query planning, where it is an expression tree."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from dask.utils import funcname

from dask_sampling.errors import SamplingError
from dask_sampling.graph.dask_compat import NamedGraph, to_classic
from dask_sampling.graph.general import DaskBlocks, is_plain
from dask_sampling.graph.recognise.functions import SURPRISES, Function, NotAView, is_named
from dask_sampling.graph.recognise.traced import reason_of, source_of_graph
from dask_sampling.graph.recognise.wrapped import IN_MEMORY, source_of_wrapped
from dask_sampling.sources.source import ArraySource
from dask_sampling.sources.steps import Mapped, Step, Values, joined


def source_of_expression(darr: Any, encoding: Mapping[str, Any]) -> ArraySource:
    reader = _ExpressionTracer(encoding)
    try:
        found = reader.opened(darr.expr) or reader.whole_view(darr.expr)
        if (found.shape, found.dtype) != (darr.shape, darr.dtype):
            raise NotAView("the stored array's shape or dtype is not that of the dask array")
    except (*SURPRISES, RecursionError) as error:
        if isinstance(error, SamplingError) and _is(darr.expr, "FromArray"):
            raise
        return DaskBlocks(to_classic(darr), reason_of(error, darr.name))
    return found


class _ExpressionTracer:
    def __init__(self, encoding: Mapping[str, Any]) -> None:
        self._encoding, self._has_met_a_source = encoding, False
        self._views: dict[int, Step] = {}
        self._steps: dict[str, None] = {}

    def opened(self, expr: Any) -> ArraySource | None:
        if _is(expr, "FromGraph") and isinstance(expr.layer, NamedGraph):
            return source_of_graph(expr.layer.classic, self._encoding)
        if not _is(expr, "FromArray") or type(expr.array) is np.ndarray:
            return None
        if expr.operand("getitem") is not None:
            raise NotAView.at(funcname(expr.operand("getitem")))
        return source_of_wrapped(expr.array, expr.lock, self._encoding)

    def whole_view(self, expr: Any) -> Step:
        view = Mapped.whole(self._view(expr))
        if not self._has_met_a_source:
            raise NotAView(IN_MEMORY)
        view.step = ", ".join(self._steps)
        return view

    def _view(self, expr: Any) -> Step:
        if id(expr) not in self._views:
            view = self._views[id(expr)] = self._read(expr)
            if view.shape != expr.shape:
                raise NotAView("the blocks are not of the shapes that the dask array declares")
        return self._views[id(expr)]

    def _read(self, expr: Any) -> Step:
        if (source := self.opened(expr)) is not None:
            if not (source.sparse or is_plain(source.empty((0,) * len(source.shape)))):
                raise NotAView("the dask array's blocks are not NumPy's")
            self._has_met_a_source = True
            return Mapped.whole(source)
        if _is(expr, "FromArray"):
            return Mapped.whole(Values(expr.array))
        view, name = self._step(expr)
        self._steps[name] = None
        return view

    def _step(self, expr: Any) -> tuple[Step, str]:
        name = type(expr).__name__.lower()
        if _is(expr, "Rechunk", "TasksRechunk"):
            view = self._view(expr.array)
        elif _is(expr, "SliceSlicesIntegers", "SlicesWrapNone"):
            view, name = self._view(expr.array).indexed(expr.index), "slice"
            for axis in expr.where_none if _is(expr, "SlicesWrapNone") else ():
                view = _with_new_axis(view, axis)
        elif _is(expr, "Concatenate"):
            view = joined(list(map(self._view, expr.args)), expr.axis)
        elif _is(expr, "Stack"):
            parts = [_with_new_axis(self._view(each), expr.axis) for each in expr.args]
            view = joined(parts, expr.axis)
        elif _is(expr, "Transpose"):
            view = self._view(expr.array).transposed(expr.axes)
        elif _is(expr, "Elemwise", "Blockwise"):
            view, name = self._blockwise(expr)
        else:
            raise NotAView.at(name)
        return view, name

    def _blockwise(self, expr: Any) -> tuple[Step, str]:
        literals, operands, out = {}, [], tuple(expr.out_ind)
        for at, (each, axes) in enumerate(zip(expr.args[::2], expr.args[1::2], strict=True)):
            if axes is None:
                literals[at] = each
            elif not axes and _is(each, "FromArray") and type(each.array) is np.ndarray:
                literals[at] = each.array
            elif tuple(axes) == out[len(out) - len(axes) :]:
                operands.append(self._view(each))
            else:
                raise NotAView.at(funcname(expr.func))
        function = Function(expr.func, literals, expr.kwargs or {})
        # The function of whole arrays equals the function of their blocks only if dask has aligned
        # the operands' blocks.
        if function.function in (np.transpose, np.swapaxes) or not operands:
            raise NotAView.at(function.name)
        if len(operands) > 1 and not expr.align_arrays:
            raise NotAView.at(function.name)
        return function(operands), function.name


def _is(expr: Any, *kinds: str) -> bool:
    return is_named(type(expr), "dask", *kinds)


def _with_new_axis(view: Step, axis: int) -> Step:
    return view.indexed((*[slice(None)] * axis, None))

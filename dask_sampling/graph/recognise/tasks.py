"""Traces a block of a dask array: runs its tasks on views, instead of on values."""

from __future__ import annotations

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from dask.array import chunk
from dask.array.core import getter, getter_nofancy
from dask.blockwise import Blockwise, blockwise_token
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.layers import ArraySliceDep
from dask.task_spec import Alias, DataNode, List, Task, TaskRef
from dask.utils import M, cached_cumsum, funcname, key_split

from dask_sampling.graph.general import Chunks, ViewLayer
from dask_sampling.graph.recognise.functions import SURPRISES, Function, NotAView, is_named
from dask_sampling.graph.recognise.wrapped import source_of_wrapped
from dask_sampling.sources.elementwise import Call, Elementwise
from dask_sampling.sources.source import ArraySource
from dask_sampling.sources.steps import Axis, Mapped, Step, Values, joined

_GETITEMS = (chunk.getitem, operator.getitem)


class Opened:
    """A layer whose blocks are boxes of a source."""

    def __init__(self, source: ArraySource, chunks: Chunks, annotations: Any) -> None:
        self.source, self.annotations = source, dict(annotations or {})
        self.edges = [cached_cumsum(lengths, initial_zero=True) for lengths in chunks]
        if source.shape != tuple(edges[-1] for edges in self.edges):
            raise NotAView("the stored array's shape is not that of the dask array")
        self._annotated: dict[str, ArraySource] = {}

    @property
    def is_uniform(self) -> bool:
        """Whether all blocks have the same annotations. One may be a function of the key."""
        return not any(map(callable, self.annotations.values()))

    def annotated(self, key: Any) -> ArraySource:
        if not self.annotations:
            return self.source
        own = {name: at(key) if callable(at) else at for name, at in self.annotations.items()}
        if repr(own) not in self._annotated:
            view = self._annotated[repr(own)] = Mapped.whole(self.source)
            view.annotations, view.dimensions = own, self.source.dimensions
        return self._annotated[repr(own)]

    def block(self, key: Any) -> Step:
        places = enumerate(zip(self.edges, key[1:], strict=True))
        axes = [Axis(axis, range(edges[at], edges[at + 1])) for axis, (edges, at) in places]
        return Mapped(self.annotated(key), axes)


class Tracer:
    """Turns blocks of a dask graph into views. It visits only the tasks that they depend on."""

    def __init__(self, graph: HighLevelGraph, encoding: Mapping[str, Any]) -> None:
        self.layers: Mapping[str, Any] = graph.layers
        self.encoding = encoding
        #: The names of the steps that were recognised, in order from the sources.
        self.steps: dict[str, None] = {}
        self._opened: dict[str, Opened | None] = {}
        self._functions: dict[str, Function] = {}
        self._blocks: dict[Any, Step] = {}

    @cached_property
    def has_a_source(self) -> bool:
        return any(self._opened.values()) or any(self.sources())

    def sources(self) -> Iterator[ArraySource]:
        """Yield every source in the graph, whether or not a view leads to it."""
        for name in self.layers:
            with suppress(*SURPRISES):
                if (opened := self.opened(name)) is not None:
                    yield opened.source

    def opened(self, name: str) -> Opened | None:
        if name not in self._opened:
            self._opened[name] = self._open(name, self.layers[name])
        return self._opened[name]

    def _open(self, name: str, layer: Any) -> Opened | None:
        if isinstance(layer, ViewLayer):
            return Opened(layer.source, layer.chunks, None)
        if type(layer) is not Blockwise or layer.task.func not in (getter, getter_nofancy):
            return None
        (array, array_axes), (slices, slice_axes) = layer.indices
        sliced = layer.io_deps[str(slices)]
        is_plain = array_axes is None and slice_axes == layer.output_indices
        if not (is_plain and type(sliced) is ArraySliceDep and _passes_in_order(layer)):
            return None
        if isinstance(array, TaskRef | str):
            key: Any = getattr(array, "key", array)
            array = self.layers[key][key]
        wrapped = array.value if isinstance(array, DataNode) else array
        source = source_of_wrapped(wrapped, layer.task.kwargs.get("lock"), self.encoding)
        return Opened(source, sliced.chunks, layer.annotations)

    def block(self, key: Any, home: str | None = None) -> Step:
        """Return the view that a key computes. A layer's helper keys are looked up in ``home``."""
        if key not in self._blocks:
            name = key[0] if key[0] in self.layers or home is None else home
            layer = self.layers[name]
            if (opened := self.opened(name)) is not None:
                found = opened.block(key)
                self.steps.update(dict.fromkeys(opened.source.steps()) if home else {})
            elif type(layer) is Blockwise:
                found = self._blockwise(name, layer, key)
            elif type(layer) is MaterializedLayer:
                found = self._run(layer[key], name)
            elif is_named(type(layer), "distributed", "P2PRechunkLayer"):
                found = self._rechunked(name, layer, key)
            else:
                raise NotAView.at(key_split(name))
            self._blocks[key] = found
        return self._blocks[key]

    def _blockwise(self, name: str, layer: Any, key: Any) -> Step:
        if name not in self._functions:
            literals = {at: each for at, (each, axes) in enumerate(layer.indices) if axes is None}
            has_keys = any(
                isinstance(each, str) and each in self.layers for each in literals.values()
            )
            kept = all(set(axes or ()) <= set(layer.output_indices) for _, axes in layer.indices)
            is_plain = kept and not (has_keys or layer.io_deps) and _passes_in_order(layer)
            if not is_plain or len(literals) == len(layer.indices):
                raise NotAView.at(key_split(name))
            self._functions[name] = Function(layer.task.func, literals, layer.task.kwargs)
        place, operands = dict(zip(layer.output_indices, key[1:], strict=True)), []
        for array, axes in layer.indices:
            if axes is not None:
                counts = zip(axes, layer.numblocks[array], strict=True)
                own = [place[axis] if count > 1 else 0 for axis, count in counts]
                operands.append(self.block((array, *own), name))
        function = self._functions[name]
        found = function(operands)
        self.steps[function.name] = None
        return found

    def _rechunked(self, name: str, layer: Any, key: Any) -> Step:
        """Follow a rechunk that a cluster would do by sending parts between its workers."""
        along = []
        for old, new, at in zip(layer.chunks_input, layer.chunks, key[1:], strict=True):
            low, high = cached_cumsum(new, initial_zero=True)[at : at + 2]
            edges = cached_cumsum(old, initial_zero=True)
            blocks = range(bisect_right(edges, low) - 1, bisect_left(edges, high))
            along.append([(at, slice(max(low - edges[at], 0), high - edges[at])) for at in blocks])
        parts = []
        for pairs in product(*along):
            place, index = zip(*pairs, strict=True)
            parts.append(self.block((layer.name_input, *place), name).indexed(index))
        self.steps["rechunk"] = None
        return _tiled(parts, list(map(len, along)))

    def _run(self, node: Any, home: str) -> Step:
        if isinstance(node, DataNode):
            node = node.value
        if type(node) is np.ndarray or isinstance(node, np.generic):
            return Mapped.whole(Values(np.asarray(node)))
        if type(node) is Task and not node.kwargs:
            found = self._call(node.func, node.args, home)
        elif type(node) is tuple and callable(node[0]):
            found = self._call(node[0], node[1:], home)
        elif isinstance(node, TaskRef):
            return self.block(node.key, home)
        elif isinstance(node, Alias) or type(node) is tuple:
            found = self.block(getattr(node, "target", node), home)
        elif type(node) is Task:
            raise NotAView.at(funcname(node.func))
        else:
            raise NotAView(f"the dask array's blocks are of type {type(node).__name__}")
        # The layer's name is used only as a label for explain. It plays no part in recognising the
        # task.
        self.steps[_LABELS.get(label := home.partition("-")[0], label)] = None
        return found

    def _call(self, function: Any, arguments: Sequence[Any], home: str) -> Step:
        if function in _GETITEMS:
            block, index = arguments
            return _indexed(self._run(block, home), index)
        if is_named(function, "dask", "_getitem"):
            block, index = arguments
            return _indexed(self._run(block, home), self.layers[home][index.key].value[1])
        if is_named(function, "dask", "concatenate_arrays"):
            blocks, sorter, axis = arguments
            order = np.argsort(self.layers[home][sorter.key].value[1])
            whole = joined([self._run(each, home) for each in blocks.args], axis)
            whole = whole if whole.dtype.isnative else Elementwise(_AS_CONCATENATED, [whole])
            return whole.indexed((*[slice(None)] * axis, order))
        if is_named(function, "dask", "concatenate_shaped"):
            blocks, counts = (each.args if isinstance(each, List) else each for each in arguments)
            return _tiled([self._run(each, home) for each in blocks], counts)
        if function is np.broadcast_to:
            block, shape = arguments
            return self._run(block, home).broadcast(shape)
        if function == M.reshape:
            block, shape = arguments
            return _with_unit_axes(self._run(block, home), shape)
        raise NotAView.at(key_split(home))


_LABELS = {"getitem": "slice"}


def _in_native_order(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values])


_AS_CONCATENATED = Call(_in_native_order, {})


def _tiled(parts: list[Step], counts: Sequence[int]) -> Step:
    """Join a grid of parts that are listed in C order."""
    for axis, count in reversed(list(enumerate(counts))):
        parts = [joined(parts[at : at + count], axis) for at in range(0, len(parts), count)]
    return parts[0]


def _passes_in_order(layer: Any) -> bool:
    keys = [getattr(argument, "key", None) for argument in layer.task.args]
    return keys == [blockwise_token(at) for at in range(len(layer.indices))]


def _indexed(block: Step, index: Any) -> Step:
    index = index if isinstance(index, tuple) else (index,)
    others = [part for part in index if not (part is None or isinstance(part, slice))]
    are_integers = all(isinstance(at, int | np.integer) and type(at) is not bool for at in others)
    # NumPy would pair a list up with other lists, and with integers.
    if not (are_integers or (len(others) == 1 and np.ndim(others[0]) == 1)):
        raise NotAView.at("getitem")
    return block.indexed(index)


def _with_unit_axes(block: Step, shape: Sequence[int]) -> Step:
    """Reshape, where that only adds and removes axes of length 1."""
    squeezed = block.indexed([0 if length == 1 else slice(None) for length in block.shape])
    if list(squeezed.shape) != [length for length in shape if length != 1]:
        raise NotAView.at("reshape")
    return squeezed.indexed([None if length == 1 else slice(None) for length in shape])

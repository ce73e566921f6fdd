"""Lets parts of a view that lie in the same chunks, such as two of its columns, share a read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from dask_sampling.plan.answers import Block, is_sparse
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.request import Box, Request, Shape, box_shape
from dask_sampling.sources.source import Ask, Recipe

# For uncompressed data, merging two reads helps only if the merged read is at most this long.
_PAGE_BYTES = 4096


def widen(recipe: Recipe | int, asks: list[Ask]) -> Recipe | int:
    """Widen asks for different parts of the same chunks to one region, which is decoded once."""
    alike: dict[Hashable, dict[int, Request]] = defaultdict(dict)
    for number, ask in enumerate(asks if len(asks) > 1 else ()):
        request = ask.request
        sizes = [request.size[axis] for axis in request.axes]
        alike[id(ask.source), request.axes, *sizes][number] = request
    trims: dict[int, Recipe] = {}
    for requests in alike.values():
        if len({(each.others(each.starts), each.size) for each in requests.values()}) == 1:
            continue
        leaf = asks[next(iter(requests))].source
        for hull, numbers in _overlapping(leaf.grid, requests):
            if leaf.grid.uncompressed and leaf.nbytes(box_shape(hull)) > _PAGE_BYTES:
                continue
            for number in numbers:
                own = wide = requests[number]
                kept = [slice(None)] * len(hull)
                for axis in own.others(range(len(hull))):
                    low, skip = hull[axis].start, own.starts[axis] - hull[axis].start
                    wide = wide.along(axis, low, hull[axis].stop - low)
                    kept[axis] = slice(skip, skip + own.size[axis])
                if wide.size != own.size:
                    asks[number] = replace(asks[number], request=wide)
                    trims[number] = Recipe(partial(_trimmed, kept), (number,))
    return _with_trims(trims, recipe) if trims else recipe


def _overlapping(grid: Grid, requests: Mapping[int, Request]) -> list[tuple[Box, list[int]]]:
    """Group requests whose regions touch the same chunks, and give each group's bounding box."""
    groups: list[tuple[Box, list[int]]] = []
    for number, request in requests.items():
        # Every box has a position of its own on some axes, and only its size counts there.
        starts = (0 if axis in request.axes else at for axis, at in enumerate(request.starts))
        hull, numbers = Request(tuple(starts), request.size).hull(), [number]
        for group in [each for each in groups if _share_chunks(grid, request.axes, each[0], hull)]:
            groups.remove(group)
            pairs = zip(hull, group[0], strict=True)
            hull = tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)
            numbers += group[1]
        groups.append((hull, numbers))
    return groups


def _share_chunks(grid: Grid, scattered: Shape, one: Box, other: Box) -> bool:
    return all(
        axis in scattered
        or grid.cell(axis, max(a.start, b.start)) <= grid.cell(axis, min(a.stop, b.stop) - 1)
        for axis, (a, b) in enumerate(zip(one, other, strict=True))
    )


def _trimmed(kept: Sequence[slice], values: Block) -> Block:
    if is_sparse(values):
        return values[:, next(part for part in kept if part.stop)]
    return values[:, *kept]


def _with_trims(trims: Mapping[int, Recipe], recipe: Recipe | int) -> Recipe | int:
    if isinstance(recipe, int):
        return trims.get(recipe, recipe)
    return replace(recipe, inputs=[_with_trims(trims, each) for each in recipe.inputs])

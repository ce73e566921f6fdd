"""Finds arrays among the groups of an open file, by name or by a bounded look."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from dask_sampling.errors import (
    Argument,
    FormatError,
    Message,
    SamplingError,
    UnknownNameError,
    list_nearest,
)
from dask_sampling.formats.anndata import MATRIX, SPARSE_MEMBERS, sparse_format
from dask_sampling.formats.node import Node
from dask_sampling.formats.sparse import is_matrix
from dask_sampling.tables.anndata import anndata_in, node_at

# How many objects a look for suggestions opens, and how many names of one group it reads.
_OBJECTS_LOOKED_AT = 200
_NAMES_LOOKED_AT = 2000


def inside_wrapper(root: Node) -> Node:
    """Return the store in a zip that holds nothing but its folder, and any other root as it is."""
    if root.location.archive and not root.is_array:
        names = [name for name in root.names(4) if name != "__MACOSX"]
        if len(names) == 1 and (child := root.child(names[0])) and not child.is_array:
            return child
    return root


def holds_array(node: Node) -> bool:
    """Tell whether a node opens as one array."""
    return node.is_array or is_matrix(node)


@dataclass(frozen=True)
class Survey:
    """The arrays that a bounded look found, and whether it saw everything."""

    arrays: list[Node]
    complete: bool

    @property
    def only(self) -> Node | None:
        """The one array, if there is surely no other but in a matrix's own group."""
        if not (self.complete and self.arrays):
            return None
        first, *others = self.arrays
        is_alone = all(not first.is_array and n.path.startswith(f"{first.path}/") for n in others)
        return first if is_alone else None


def survey(group: Node, limit: int = _OBJECTS_LOOKED_AT) -> Survey:
    """Look for arrays below a group, shallow ones first, opening at most ``limit`` objects."""
    arrays: list[Node] = []
    waiting, complete = deque([(group, False)]), True
    while waiting:
        parent, is_listed = waiting.popleft()
        for name in parent.names(limit + 1):
            if is_listed and name in SPARSE_MEMBERS:
                continue
            if not limit:
                return Survey(arrays, complete=False)
            limit -= 1
            try:
                node = parent.child(name)
            except SamplingError:
                complete = False
                continue
            if node is None:
                continue
            if is_found := holds_array(node):
                arrays.append(node)
            # Cell Ranger keeps the names of cells and genes in the matrix's group.
            if not (node.is_array or sparse_format(node)):
                waiting.append((node, is_found))
    return Survey(arrays, complete)


def find_array(root: Node, dataset: str | None, *, argument: str = "dataset") -> Node:
    """Return the array called ``dataset``, or else the only one. An AnnData stands for its ``X``.

    ``argument`` is what the caller's own caller knows that name as.
    """
    if dataset is None or not dataset.strip("/"):
        if holds_array(root):
            return root
        main = root.child(root.main) if root.main else matrix_of(inside_wrapper(root))
        return main or _only_array(root, argument)
    if root.is_array:
        raise UnknownNameError(
            Message(
                f"{root} is a single array, with no {dataset!r}. Leave ",
                Argument(argument),
                " out.",
            )
        )
    node = node_at(root, dataset)
    if node is None:
        raise UnknownNameError(f"{root} has no dataset {dataset!r}. {_suggest(root, dataset)}")
    if (found := node if holds_array(node) else matrix_of(node)) is None:
        raise UnknownNameError(f"{node} is a group, not an array. {_suggest(node, dataset)}")
    return found


def matrix_of(group: Node) -> Node | None:
    """Return ``X``, if the group is an AnnData that has one."""
    cells = anndata_in(group)
    matrix = cells and cells.child(MATRIX)
    return matrix if matrix and holds_array(matrix) else None


def _only_array(root: Node, argument: str) -> Node:
    found = survey(root)
    if found.only:
        return found.only
    if found.complete and not found.arrays:
        raise FormatError(f"{root} holds no array that can be found. If it has one, pass its name.")
    paths = [node.path for node in found.arrays] or root.names(_OBJECTS_LOOKED_AT)
    raise UnknownNameError(
        Message(
            f"{root} holds more than one array, so name one as ",
            Argument(argument),
            f", such as {list_nearest('', paths)}.",
        )
    )


def _suggest(group: Node, dataset: str) -> str:
    found = survey(group)
    paths = dict.fromkeys(node.path for node in found.arrays)
    parent = group.child(dataset.strip("/").rpartition("/")[0] or ".")
    if not found.complete and parent is not None:
        paths |= dict.fromkeys(map(parent.path_to, parent.names(_NAMES_LOOKED_AT)))
    return f"It has {list_nearest(dataset, paths)}." if paths else "No array was found in it."


def no_such_member(root: Node, dataset: str) -> UnknownNameError:
    known = {*root.names(_NAMES_LOOKED_AT), *(node.path for node in survey(root).arrays)}
    return UnknownNameError(
        f"{root} has no group or dataset {dataset!r}. "
        f"It has {list_nearest(dataset, sorted(known)) or 'none'}."
    )

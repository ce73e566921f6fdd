"""The groups and arrays of an open file, and how a dataset's name is found among them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.errors import FormatError, SamplingError, UnknownNameError, list_nearest
from dask_sampling.formats.source import ArraySource
from dask_sampling.formats.stored import array_name
from dask_sampling.storage.location import Location

# How many objects a look for suggestions opens, and how many names of one group it reads.
_OBJECTS_LOOKED_AT = 200
_NAMES_LOOKED_AT = 2000


class Node(ABC):
    """A group or an array. It is valid while its file is open; its source stays valid after."""

    location: Location
    #: The path from the file's root, with no slash at either end.
    path: str
    is_array: bool

    @abstractmethod
    def source(self) -> ArraySource:
        """Return the source of an array."""

    @property
    def attrs(self) -> Mapping[str, Any]:
        return {}

    def child(self, path: str) -> Node | None:
        """Return the node at a relative path, without listing any group."""
        return None

    def names(self, limit: int) -> list[str]:
        """Return at most ``limit`` names in a group. A few may turn out to be no node."""
        return []

    def path_to(self, child: str) -> str:
        return "/".join(part for part in f"{self.path}/{child}".split("/") if part not in ("", "."))

    def __str__(self) -> str:
        return array_name(self.location, self.path)


class LoneArray(Node):
    """The root of a file that is one array."""

    is_array = True
    path = ""

    def __init__(self, location: Location, source: ArraySource) -> None:
        self.location, self._source = location, source

    def source(self) -> ArraySource:
        return self._source


def holds_array(node: Node) -> bool:
    """Tell whether a node opens as one array."""
    return node.is_array or sparse_format(node) is not None


def sparse_format(node: Node) -> str | None:
    """Return ``"csr"`` or ``"csc"`` for a group that is a sparse matrix, in either spelling."""
    if node.is_array:
        return None
    for key in ("encoding-type", "h5sparse_format"):
        value = node.attrs.get(key)
        # Other languages' writers store text as bytes, or as an array of one string.
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        if isinstance(text, str) and text in ("csr", "csc", "csr_matrix", "csc_matrix"):
            return text[:3]
    return None


@dataclass(frozen=True)
class Survey:
    """The arrays that a bounded look found, and whether it saw everything."""

    arrays: list[Node]
    complete: bool


def survey(group: Node, limit: int = _OBJECTS_LOOKED_AT) -> Survey:
    """Look for arrays below a group, shallow ones first, opening at most ``limit`` objects."""
    arrays: list[Node] = []
    waiting, complete = deque([group]), True
    while waiting:
        parent = waiting.popleft()
        for name in parent.names(limit + 1):
            if not limit:
                return Survey(arrays, complete=False)
            limit -= 1
            try:
                node = parent.child(name)
            except SamplingError:
                complete = False
                continue
            if node is not None:
                (arrays if holds_array(node) else waiting).append(node)
    return Survey(arrays, complete)


def find_array(root: Node, dataset: str | None) -> Node:
    """Return the array called ``dataset``, or the only array when no name is given."""
    if dataset is None or not dataset.strip("/"):
        return root if holds_array(root) else _only_array(root)
    if root.is_array:
        raise UnknownNameError(f"{root} is a single array, with no {dataset!r}. Leave dataset out.")
    node = root.child(dataset)
    if node is None:
        raise UnknownNameError(f"{root} has no dataset {dataset!r}. {_suggest(root, dataset)}")
    if not holds_array(node):
        raise UnknownNameError(f"{node} is a group, not an array. {_suggest(node, dataset)}")
    return node


def _only_array(root: Node) -> Node:
    found = survey(root)
    if found.complete and len(found.arrays) == 1:
        return found.arrays[0]
    if found.complete and not found.arrays:
        raise FormatError(f"{root} holds no array that can be found. If it has one, pass its name.")
    paths = [node.path for node in found.arrays] or root.names(_OBJECTS_LOOKED_AT)
    raise UnknownNameError(
        f"{root} holds more than one array, so name one as dataset, such as "
        f"{list_nearest('', paths)}."
    )


def _suggest(group: Node, dataset: str) -> str:
    found = survey(group)
    paths = dict.fromkeys(node.path for node in found.arrays)
    parent = group.child(dataset.strip("/").rpartition("/")[0] or ".")
    if not found.complete and parent is not None:
        paths |= dict.fromkeys(map(parent.path_to, parent.names(_NAMES_LOOKED_AT)))
    return f"It has {list_nearest(dataset, paths)}." if paths else "No array was found in it."

"""What every format shows of an open file: groups and arrays, with attributes."""

from __future__ import annotations

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dask_sampling.sources.source import ArraySource, array_name
from dask_sampling.storage.location import Location


def attribute_text(value: object) -> str:
    # Other languages' writers store text as bytes, or as an array of one string.
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


class Node(ABC):
    """A group or an array. It is valid while its file is open; its source stays valid after."""

    location: Location
    #: The path from the file's root, with no slash at either end.
    path: str
    is_array: bool
    #: The path of the array that a group stands for when none is named.
    main: str | None = None
    #: The other arrays of such a file, apart from smaller copies of that one.
    beside_main: Sequence[str] = ()
    #: The metadata of a Zarr node, beside its attributes.
    document: dict[str, Any] = {}  # noqa: RUF012

    @abstractmethod
    def source(self) -> ArraySource:
        """Return the source of an array."""

    def leaf(self) -> ArraySource:
        """Return the array as one source that reads, even where ``source`` gives a view."""
        return self.source()

    @property
    def attrs(self) -> Mapping[str, Any]:
        return {}

    @property
    def file_attrs(self) -> Mapping[str, Any]:
        """The attributes of the file's root, in a format whose writers use them for its arrays."""
        return {}

    def text(self, attribute: str) -> str:
        """Return an attribute as text, or "" if there is none."""
        if attribute not in self._texts:
            self._texts[attribute] = attribute_text(self.attrs.get(attribute, ""))
        return self._texts[attribute]

    @cached_property
    def _texts(self) -> dict[str, str]:
        return {}

    def library_object(self) -> Any:
        """Return the node as an object of its format's own library, if that has such."""
        return None

    def dimensions(self) -> list[str | None]:
        """Return where each axis's coordinates would be, if the axes are named as xarray does."""
        names = self.attrs.get("_ARRAY_DIMENSIONS") or self.document.get("dimension_names")
        folder, names = posixpath.dirname(self.path), names if isinstance(names, list) else ()
        return [posixpath.join(folder, name) if isinstance(name, str) else None for name in names]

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

"""Gives a file's objects their names in the store, and updates attributes that list names."""

from __future__ import annotations

import hashlib
import re
import sys
import unicodedata
from collections.abc import Iterable
from typing import Any

import h5py

from dask_sampling.convert.hdf5.dimensions import is_bare_dimension
from dask_sampling.formats.hdf5 import Hdf5Node
from dask_sampling.formats.hdf5.files import H5PY_FAILURES
from dask_sampling.storage.unfinished import UNFINISHED
from dask_sampling.write.zarr_metadata import DOCUMENTS, Json

_RESERVED = {*DOCUMENTS, UNFINISHED}
_LONGEST_BYTES = 255
# How netCDF-4 stores a variable that shares a dimension's name without being its coordinate.
_NON_COORDINATE = "_nc4_non_coord_"
# The attributes in which a group of AnnData or MuData lists its members.
_LISTS_OF_MEMBERS = ("_index", "column-order", "mod-order")
# The attributes of the CF conventions in which some words name variables.
_LISTS_OF_VARIABLES = (
    "ancillary_variables",
    "bounds",
    "cell_measures",
    "climatology",
    "coordinates",
    "formula_terms",
    "grid_mapping",
)


class StoredNames:
    """Paths are relative to the copied group. ``fold_case`` is for a target that ignores case."""

    def __init__(self, top: Hdf5Node, *, netcdf: bool, fold_case: bool) -> None:
        self._top, self._netcdf, self._fold_case = top, netcdf, fold_case
        self._members: dict[str, dict[str, str]] = {}

    def members(self, group: Hdf5Node) -> dict[str, str]:
        """Return the stored name of each member, apart from netCDF's placeholders."""
        if group.path not in self._members:
            shown = {name: name for name in group.names(sys.maxsize)}
            if self._netcdf:
                shown = _as_netcdf_shows(group.item, list(shown))
            safe = safe_names(shown.values(), fold_case=self._fold_case)
            self._members[group.path] = {name: safe[shown[name]] for name in shown}
        return self._members[group.path]

    def path(self, path: str, group: Hdf5Node | None = None) -> str:
        """Translate a path below a group to the store. A path that does not exist is unchanged."""
        group = group or self._top
        name, slash, rest = path.partition("/")
        members = self.members(group)
        if (stored := members.get(name) or members.get(_NON_COORDINATE + name)) is None:
            return path
        child = group.child(name) if rest else None
        return f"{stored}{slash}{self.path(rest, child) if isinstance(child, Hdf5Node) else rest}"

    def with_stored_names(self, attributes: Json, group: Hdf5Node) -> Json:
        """Return attributes in which the names of the group's members are the stored ones."""

        def member(name: Any) -> Any:
            if isinstance(name, list):
                return list(map(member, name))
            return self.path(name, group) if isinstance(name, str) else name

        def variables(text: str) -> str:
            return re.sub(r"[^ :/]+", lambda word: self.path(word[0], group), text)

        renamed = {key: member(attributes[key]) for key in _LISTS_OF_MEMBERS if key in attributes}
        for key in _LISTS_OF_VARIABLES:
            if isinstance(attributes.get(key), str):
                renamed[key] = variables(attributes[key])
        return attributes | renamed


def was_escaped(name: str, stored: str) -> bool:
    return stored not in (name, name.removeprefix(_NON_COORDINATE))


def _as_netcdf_shows(group: h5py.Group, names: list[str]) -> dict[str, str]:
    placeholders = {name for name in names if _is_placeholder(group, name)}
    hidden_by = {_NON_COORDINATE + name: name for name in placeholders}
    return {name: hidden_by.get(name, name) for name in names if name not in placeholders}


def _is_placeholder(group: h5py.Group, name: str) -> bool:
    try:
        return is_bare_dimension(group[name])
    except H5PY_FAILURES:  # The failure is reported when the member is copied.
        return False


def safe_names(names: Iterable[str], *, fold_case: bool) -> dict[str, str]:
    """Map the names in one group to distinct safe ones. A name that is safe stays as it is."""
    spelled = {name: _escaped(name) for name in names}
    taken: set[str] = set()
    for name in sorted(spelled, key=lambda name: spelled[name] != name):
        while (folded := spelled[name].casefold() if fold_case else spelled[name]) in taken:
            spelled[name] += "_"
        taken.add(folded)
    return spelled


def _escaped(name: str) -> str:
    # Format 3 reserves a leading "__", but zarr accepts it, and xarray and anndata use such names.
    text = "".join(_percent(char) if _is_unsafe(char) else char for char in name)
    if text.casefold() in _RESERVED or not text.strip("."):
        text = text.replace(".", _percent("."))
    encoded = text.encode()
    if len(encoded) <= _LONGEST_BYTES:
        return text
    return f"{encoded[:200].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:16]}"


def _is_unsafe(char: str) -> bool:
    # Zarr reads a backslash as a slash. A byte that is not valid UTF-8 is a surrogate here.
    return char in "/\\" or unicodedata.category(char) in ("Cc", "Cs")


def _percent(char: str) -> str:
    return "".join(f"%{byte:02X}" for byte in char.encode(errors="surrogateescape"))

"""Gives each HDF5 name a spelling that is safe as one step of a Zarr key."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

#: The folder that an unfinished conversion keeps in its store.
UNFINISHED = ".unfinished"
#: A group or an array opens once one of these is at its root.
ROOT_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")
DOCUMENTS = (*ROOT_DOCUMENTS, ".zattrs", ".zmetadata")
_RESERVED = {*DOCUMENTS, UNFINISHED}
_LONGEST_BYTES = 255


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
    # Zarr reads a backslash as a slash. A byte that is no UTF-8 is an unprintable surrogate here.
    text = "".join(
        char if char.isprintable() and char not in "/\\" else _percent(char) for char in name
    )
    if text.casefold() in _RESERVED or not text.strip("."):
        text = text.replace(".", _percent("."))
    encoded = text.encode()
    if len(encoded) <= _LONGEST_BYTES:
        return text
    return f"{encoded[:200].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:16]}"


def _percent(char: str) -> str:
    return "".join(f"%{byte:02X}" for byte in char.encode(errors="surrogateescape"))

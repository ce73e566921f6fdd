"""The attributes that give stored values their meaning: packing, fill values, units and so on."""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from dask_sampling.errors import FormatError
from dask_sampling.formats.node import Node
from dask_sampling.sources.source import ArraySource
from dask_sampling.tables.values import decoded

#: The attributes that name a value which stands for a missing one.
FILLS = ("_FillValue", "missing_value", "nodata")
#: Those without which the stored numbers are not the values.
PACKING = ("scale_factor", "add_offset", "_Unsigned")
_MEANING = (*FILLS, *PACKING, "units", "calendar", "flag_values", "flag_meanings")
# xarray gives every float the fill value NaN, in one of these spellings. That hides no value.
_NO_FILL = ("None", "nan", "'NaN'", "'AAAAAAAA+H8='")


def meaning_in(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of an array's attributes that say what its values mean."""
    found = {key: attrs[key] for key in attrs if key in _MEANING}
    return {key: value for key, value in found.items() if _spelled(value) not in _NO_FILL}


def meaning_of(node: Node) -> dict[str, Any]:
    """Return what a file says that an array's values mean."""
    attrs = node.attrs
    found = meaning_in(attrs)
    if "_ARRAY_DIMENSIONS" in attrs:  # In Zarr 2, xarray keeps this as the array's own.
        found = meaning_in({"_FillValue": node.document.get("fill_value")}) | found
    elif node.document and isinstance(fill := found.get("_FillValue"), str):
        # In Zarr 3, xarray writes a float's fill value as its bytes in base 64.
        with suppress(ValueError, struct.error):
            if node.leaf().dtype.kind == "f":
                (found["_FillValue"],) = struct.unpack("<d", base64.b64decode(fill, validate=True))
    if node.is_array and (marks := node.leaf().dtype.metadata) and "enum" in marks:
        found["enumeration"] = json.dumps(
            {name: int(code) for name, code in sorted(marks["enum"].items())}
        )
    return found


def fill_values(meaning: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return the values that stand for a missing one."""
    marks = (np.ravel(meaning.get(name, ())) for name in FILLS)
    fills = (decoded(mark).tolist() for mark in marks if mark.dtype.kind in "iufSU")
    return tuple(dict.fromkeys(fill for each in fills for fill in each if fill == fill))


def is_packed(meaning: Mapping[str, Any]) -> bool:
    """Tell whether stored numbers have to be scaled, or counted from a date, to be the values."""
    plain = {"scale_factor": "1", "add_offset": "0", "_Unsigned": "'false'"}
    texts = spelled(meaning)
    return any(
        texts.get(key, plain[key]) != plain[key] for key in PACKING
    ) or " since " in texts.get("units", "")


def spelled(meaning: Mapping[str, Any]) -> dict[str, str]:
    """Spell attributes so that they can be compared and shown, however each file stores them."""
    return {key: _spelled(value) for key, value in meaning.items()}


def _spelled(value: Any) -> str:
    items = decoded(np.asarray(value).ravel()).tolist()
    return ", ".join(f"{each:.15g}" if isinstance(each, float) else repr(each) for each in items)


def require_same_meaning(
    name: str, ours: Mapping[str, str], other: str, theirs: Mapping[str, str]
) -> None:
    """Refuse to join arrays whose stored values mean different things."""
    for key in sorted({*ours, *theirs}):
        mine, its = ours.get(key), theirs.get(key)
        # To lack a packing says that there is none, whereas to lack units says nothing.
        if mine != its and (key in (*FILLS, *PACKING) or None not in (mine, its)):
            raise FormatError(
                f"{name} has {key} {mine or 'unset':.200}, but {other} has "
                f"{its or 'it unset':.200}, so their stored values cannot be joined. Decode each "
                "file by itself, as with xarray.open_dataset or read_labels, and join the results."
            )


def refuse_masked_labels(source: ArraySource) -> None:
    if any(leaf.has_mask for leaf in source.versioned()):
        raise FormatError(
            "The labels' file marks missing pixels with a mask band, so they would count as a "
            "class. Open it with rioxarray.open_rasterio(path, masked=True), or give it a nodata "
            "value."
        )

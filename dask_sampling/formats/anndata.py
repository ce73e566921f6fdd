"""Where AnnData keeps things, in each layout that it has had, and how it marks them.

Nothing here reads values, and anndata itself is never imported.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dask_sampling.errors import FormatError
from dask_sampling.formats.node import Node
from dask_sampling.plan.request import Shape

MATRIX, OBS, VAR, UNS = "X", "obs", "var", "uns"
#: The group in which MuData keeps an AnnData for each modality.
MODALITIES = "mod"
RAW, RAW_VAR = "raw", "raw/var"
#: The tables that count the leading axes of a part. A slash stands for every member of a group.
_AXES = {
    MATRIX: (OBS, VAR),
    OBS: (OBS,),
    VAR: (VAR,),
    "layers/": (OBS, VAR),
    "obsm/": (OBS,),
    "obsp/": (OBS, OBS),
    "varm/": (VAR,),
    "varp/": (VAR, VAR),
    "raw/X": (OBS, RAW_VAR),
    RAW_VAR: (RAW_VAR,),
    "raw/varm/": (RAW_VAR,),
}
TABLE_OF_GENES = {MATRIX: VAR, "raw/X": RAW_VAR}
UNNAMED_INDEX = "_index"
#: The arrays of a sparse matrix's group.
SPARSE_MEMBERS = ("data", "indices", "indptr")

_ENCODING, _VERSION = "encoding-type", "encoding-version"
#: The versions of each encoding whose rows are read here. anndata itself reads all the others.
_KNOWN = {
    "array": ("0.2.0",),
    "string-array": ("0.2.0",),
    "rec-array": ("0.2.0",),
    "csr_matrix": ("0.1.0",),
    "csc_matrix": ("0.1.0",),
    "categorical": ("0.2.0",),
    "nullable-integer": ("0.1.0",),
    "nullable-boolean": ("0.1.0",),
    "nullable-string-array": ("0.1.0",),
    "dataframe": ("0.1.0", "0.2.0", "0.3.0"),
    "dict": ("0.1.0", "0.2.0"),
}


def encoding_of(node: Node) -> str:
    return node.text(_ENCODING)


def version_of(node: Node) -> str:
    return node.text(_VERSION)


def is_known(node: Node) -> bool:
    """Tell whether a node is unmarked, or in a version of an encoding that is understood here."""
    kind = encoding_of(node)
    return not kind or (kind in _KNOWN and version_of(node) in ("", *_KNOWN[kind]))


def is_folder(node: Node) -> bool:
    """Tell a group that only holds other things by name."""
    is_plain = not node.is_array and encoding_of(node) in ("", "dict", RAW)
    return is_plain and not sparse_format(node) and UNNAMED_INDEX not in node.attrs


def sparse_format(node: Node) -> str | None:
    """Return ``"csr"`` or ``"csc"`` for a group that is a sparse matrix, in either spelling."""
    if node.is_array:
        return None
    for key in (_ENCODING, "h5sparse_format"):
        if (text := node.text(key)) in ("csr", "csc", "csr_matrix", "csc_matrix"):
            return text[:3]
    return None


def is_other_element(group: Node) -> bool:
    """Tell whether a group is marked as something that is neither CSR, CSC nor a mere folder."""
    return encoding_of(group) not in ("", "dict", "csr", "csc", "csr_matrix", "csc_matrix")


def sparse_attributes(format: str, shape: Iterable[int]) -> dict[str, Any]:
    """Return the attributes of a ``"csr"`` or ``"csc"`` matrix's group."""
    return {_ENCODING: f"{format}_matrix", _VERSION: "0.1.0", "shape": list(shape)}


def sparse_shape(group: Node) -> Shape:
    """Return the shape that a sparse matrix's group declares, in either spelling."""
    declared = group.attrs.get("shape", group.attrs.get("h5sparse_shape"))
    shape = np.asarray(declared)
    if shape.shape != (2,) or shape.dtype.kind not in "iu" or (shape < 0).any():
        raise FormatError(
            f"{group} is a corrupt sparse matrix: its shape attribute is {declared!r}, not two "
            "lengths. Write it again."
        )
    return tuple(shape.tolist())


def axes_of(path: str) -> tuple[str, ...]:
    """Return the tables that count a part's leading axes. Any other path has none."""
    *groups, _ = keys_of(path)
    return _AXES.get(path) or _AXES.get(f"{'/'.join(groups)}/", ())


def holds_aligned(path: str) -> bool:
    """Tell whether a group, such as ``obsm`` or ``raw``, has parts that `axes_of` knows."""
    return path == RAW or f"{path}/" in _AXES


def keys_of(path: str) -> list[str]:
    """Split a part's path into its groups and its name, which may hold slashes."""
    return path.split("/", 2 if path.startswith(f"{RAW}/") else 1)


def split_path(path: str) -> tuple[str, str]:
    """Split the path of a part for each cell after that of its AnnData. No part means ``X``."""
    part = r"X|raw/X|(?:layers|obsm|obs)/[^/]+"
    match = re.fullmatch(rf"(?:(.*?)/)??({part})", path.strip("/"))
    return (match[1] or "", match[2]) if match else (path.strip("/"), MATRIX)


def is_nothing(node: Node) -> bool:
    return encoding_of(node) == "null"


def is_old_graph(node: Node) -> bool:
    """Tell the matrices that ``uns`` held before there was ``obsp``."""
    if not node.path.endswith(("neighbors/distances", "neighbors/connectivities")):
        return False
    return len(node.leaf().shape) == 2 if node.is_array else sparse_format(node) is not None


def is_marked_as_text(attributes: Mapping[str, Any]) -> bool:
    """Tell whether an array's bytes are text. anndata decodes those in HDF5, but not in Zarr."""
    return attributes.get(_ENCODING) in ("string", "string-array")


def is_link_to_categories(attribute: str) -> bool:
    """Tell whether a reference under this name is, in Zarr, a path from its array's own group."""
    return attribute == "categories"

"""Takes the same rows of every array and table of a mapping."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dask_sampling.graph.take import take


def subset_mapping(
    data: Mapping[Any, Any], rows: Any, axis: Any, storage_options: Mapping[str, Any] | None
) -> dict[Any, Any]:
    return {name: take(member, rows, axis=axis) for name, member in data.items()}

"""The public entry to saving a sample. It loads the writers only when it is called."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from dask_sampling.choose.selection import Selection


def save_sample(
    target: str | os.PathLike[str],
    data: Any,
    rows: Selection,
    *,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Stream the rows of a selection to a file, with a record of their draw."""
    from dask_sampling.write.sample import SampleWriter

    SampleWriter.of(target, data, overwrite=overwrite, storage_options=storage_options).save(rows)

"""Saves the rows of a selection, with a record of their draw. ``docs/cli.md`` describes the files.

Every later release must open them. Arrays may be added; to change or drop one, raise
``FORMAT_VERSION``.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.names import label_text
from dask_sampling.choose.selection import Selection
from dask_sampling.display import Advance, no_progress
from dask_sampling.errors import ArgumentError
from dask_sampling.formats.opening import entries, open_source
from dask_sampling.formats.source import ArraySource
from dask_sampling.storage.location import Location
from dask_sampling.write.cells import AnnDataFile
from dask_sampling.write.destination import Destination
from dask_sampling.write.rows import SampledRows, write_rows
from dask_sampling.write.sinks import SINKS, write_array

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SampleWriter:
    """Data that has been opened, and the place where a sample of it will go.

    >>> import tempfile
    >>> from dask_sampling import balanced_indices, open_array
    >>> folder = tempfile.TemporaryDirectory()
    >>> writer = SampleWriter.of(f"{folder.name}/sample.zarr", np.array([10, 11, 12]))
    >>> writer.save(balanced_indices(["a", "b", "c"], 2, exclude="b"))
    >>> open_array(f"{folder.name}/sample.zarr", "rows").compute()
    array([10, 12])
    >>> folder.cleanup()
    """

    destination: Destination
    #: That of the name that was given, which a link may not share.
    suffix: str
    #: The array whose rows are chosen. For a ``.h5ad`` output, the rest is in ``cells``.
    source: ArraySource
    cells: AnnDataFile | None
    files: Sequence[Location]

    @classmethod
    def of(
        cls,
        target: str | os.PathLike[str],
        data: object,
        dataset: str | None = None,
        *,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> SampleWriter:
        """``data`` and ``dataset`` are as for ``open_array``. The target's suffix is its format."""
        suffix = Path(target).suffix.lower() if isinstance(target, str | os.PathLike) else ""
        destination = Destination.of(
            target, overwrite=overwrite, is_zarr=suffix == ".zarr", resumable=False
        )
        if suffix not in SINKS:
            raise ArgumentError(
                f"The output {os.fspath(target)!r} must end in one of {', '.join(SINKS)}."
            )
        files = [entry for entry in entries(data, storage_options) if isinstance(entry, Location)]
        if suffix == ".h5ad":
            cells = AnnDataFile.of(files, dataset)
            return cls(destination, suffix, cells.main, cells, files)
        return cls(destination, suffix, open_source(data, dataset, storage_options), None, files)

    @property
    def left_out(self) -> list[str]:
        """The parts of an AnnData file that are not copied."""
        return self.cells.left_out if self.cells else []

    def check(self, other_inputs: Iterable[Location] = ()) -> None:
        """Refuse a target that may not be written, such as one of the data's files or of these."""
        behind_links = (self.cells or self.source).locations()
        self.destination.check([*self.files, *behind_links, *other_inputs])

    def save(
        self,
        selection: Selection,
        origin: Mapping[str, Any] | None = None,
        advance: Advance = no_progress,
    ) -> None:
        """Write the sample. ``origin`` tells people where it came from, and is stored as JSON."""
        self.check()
        record = _record_of(selection, origin or {})
        with self.destination.draft() as path, closing(SINKS[self.suffix](path)) as sink:
            if self.cells:
                self.cells.write(sink, selection.indices, record, advance)
            else:
                rows = SampledRows(self.source, selection.indices)
                write_rows(sink, "rows", rows, advance)
                for name, values in {"shape": np.array(rows.shape, np.int64), **record}.items():
                    write_array(sink, name, values)
            sink.finish()


def _record_of(selection: Selection, origin: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """Return the arrays that describe a draw. All are arrays, as ``.npz`` has no attributes."""
    release = None
    with suppress(metadata.PackageNotFoundError):
        release = metadata.version("dask-sampling")
    record = {
        "format_version": np.array(FORMAT_VERSION, np.int64),
        "seed": np.array(selection.seed, np.uint64),
        "origin": np.array(json.dumps({**origin, "dask_sampling": release}), object),
        "indices": selection.indices,
        "labels": _plain(selection.labels),
        "weights": selection.weights,
        "clusters": _plain(selection.clusters),
        "sizes": selection.sizes,
        "counts": selection.counts.astype(np.int64),
    }
    if selection.chunk_shape is not None:
        record["chunk_shape"] = np.array(selection.chunk_shape, np.int64)
    return record


def _plain(labels: NDArray[Any]) -> NDArray[Any]:
    """Return numbers as they are, and other labels as text, in a column for each of their parts."""
    if labels.dtype.kind in "biuf":
        return labels
    if len(labels) and isinstance(labels[0], tuple):
        return np.array([[label_text(part) for part in label] for label in labels], object)
    return np.array([label_text(label) for label in labels], object)

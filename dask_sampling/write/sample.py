"""Saves the rows of a selection, with a record of their draw, as ``docs/cli.md`` describes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimensions
from dask_sampling.choose.selection import Selection
from dask_sampling.display import Advance, no_progress
from dask_sampling.errors import (
    Argument,
    ArgumentError,
    ArgumentTypeError,
    Message,
    UnknownNameError,
)
from dask_sampling.formats.anndata import MATRIX, UNS, split_path
from dask_sampling.graph.recognise import source_of
from dask_sampling.interop.anndata import NotAnnData, open_parts
from dask_sampling.interop.cells import Cells, require_first_axis
from dask_sampling.interop.record import RECORD, record_of
from dask_sampling.labels.placement import dimensions_of, match_labels
from dask_sampling.libraries import is_anndata
from dask_sampling.opening.arrays import open_source
from dask_sampling.opening.inputs import entries
from dask_sampling.sources.memory import Range
from dask_sampling.sources.source import ArraySource
from dask_sampling.storage.location import Location
from dask_sampling.write.cells import write_cells
from dask_sampling.write.destination import Destination
from dask_sampling.write.rows import SampledRows, write_rows
from dask_sampling.write.sinks import SINKS, write_array


@dataclass(frozen=True)
class Sampled:
    """What a sample is saved from: an array, or for a ``.h5ad`` output all of ``cells``."""

    #: The array whose rows are chosen: ``X``, or for cells without one their numbers.
    source: ArraySource
    dimensions: Dimensions
    axis: Any
    cells: Cells | None
    files: Sequence[Location]

    @classmethod
    def of(
        cls,
        data: object,
        target: str | os.PathLike[str] | None,
        *,
        dataset: str | None = None,
        axis: Any = 0,
        joined_along: int = 0,
        columns: Any = None,
        join: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Sampled:
        """Open what `save_sample` is given. The command line also names a ``dataset``."""
        found = entries(data, storage_options)
        files = [entry for entry in found if isinstance(entry, Location)]
        is_whole = _suffix(target) == ".h5ad"
        if is_whole or columns is not None or join is not None or any(map(is_anndata, found)):
            group, path = split_path(dataset or "")
            cells = _open_cells(found, group, columns, join, is_whole=is_whole)
            require_first_axis(axis)
            source = _main(cells, path, is_whole=is_whole)
            files += cells.locations()
            # A whole AnnData has the names of all its sampled cells checked.
            dimensions = (
                Dimensions.of(None, source.shape) if is_whole else dimensions_of(data, source)
            )
            return cls(source, dimensions, axis, cells if is_whole else None, files)
        source = open_source(found, dataset, axis=joined_along) if files else source_of(data)
        return cls(source, dimensions_of(data, source), axis, None, [*files, *source.locations()])

    def rows(self, selection: Selection) -> SampledRows:
        """Return the rows of the array, once it has been found to fit the selection."""
        axes = match_labels(self.dimensions, selection, self.axis, role="data").axes
        return SampledRows(self.source, selection.indices, axes)


def _suffix(target: object) -> str:
    return Path(target).suffix.lower() if isinstance(target, str | os.PathLike) else ""


def _open_cells(
    data: object, group: str, columns: Any, join: str | None, *, is_whole: bool
) -> Cells:
    try:
        return Cells.of(open_parts(data, group=group), columns, join)
    except (NotAnnData, ArgumentTypeError) as error:
        if is_whole:
            remedy = Message("Only AnnData can be saved as .h5ad. Save this as .npz, .h5 or .zarr.")
        else:
            remedy = Message("Leave ", Argument("columns" if join is None else "join"), " out.")
        raise ArgumentError(Message(f"{error} ", remedy)) from None


def _main(cells: Cells, path: str, *, is_whole: bool) -> ArraySource:
    if is_whole and path != MATRIX:
        raise ArgumentError(
            Message(
                "A .h5ad output holds X, obsm and layers together, so leave ",
                Argument("dataset"),
                " out, or name only the AnnData.",
            )
        )
    if (matrix := cells.matrix(path)) is not None:
        return matrix
    if is_whole:
        return Range((sum(cells.lengths),))
    raise UnknownNameError(f"The AnnData has no array {path!r} that all its files share.")


@dataclass(frozen=True)
class SampleWriter:
    """The place where a sample will go."""

    destination: Destination
    #: That of the name that was given, which a link may not share.
    suffix: str

    @classmethod
    def of(cls, target: str | os.PathLike[str], *, overwrite: bool = False) -> SampleWriter:
        suffix = _suffix(target)
        destination = Destination.of(
            target, overwrite=overwrite, is_zarr=suffix == ".zarr", resumable=False
        )
        if suffix not in SINKS:
            raise ArgumentError(
                f"The output {os.fspath(target)!r} must end in one of {', '.join(SINKS)}."
            )
        return cls(destination, suffix)

    def check(self, data: Sampled, other_inputs: Iterable[Location] = ()) -> None:
        """Refuse a target that may not be written, such as one of the data's files or of these."""
        distinct = {each.digest(): each for each in (*data.files, *other_inputs)}
        self.destination.check(distinct.values())

    def save(
        self,
        data: Sampled,
        selection: Selection,
        origin: Mapping[str, Any] | None = None,
        advance: Advance = no_progress,
    ) -> None:
        """Write the sample. ``origin`` tells people where it came from, and is stored as JSON."""
        self.check(data)
        selection = _ascending(selection)
        rows, record = data.rows(selection), record_of(selection, origin)
        with self.destination.draft() as path, closing(SINKS[self.suffix](path)) as sink:
            if data.cells:
                parts = data.cells.sample(rows.indices, selection)
                parts[UNS][RECORD] = record
                write_cells(sink, parts, rows.indices, advance)
            else:
                write_rows(sink, "rows", rows, advance)
                for name, values in {"shape": np.array(rows.shape, np.int64), **record}.items():
                    write_array(sink, name, values)
            sink.finish()


def _ascending(selection: Selection) -> Selection:
    order = np.argsort(selection.indices, kind="stable")
    return replace(selection, indices=selection.indices[order], _cluster=selection._cluster[order])

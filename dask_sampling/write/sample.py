"""Saves the rows of a selection, with a record of their draw, as ``docs/cli.md`` describes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimensions
from dask_sampling.choose.selection import Selection, drawn_from, in_row_order
from dask_sampling.display import Advance, no_progress
from dask_sampling.errors import (
    Argument,
    ArgumentError,
    ArgumentTypeError,
    Message,
    TargetExistsError,
    UnknownNameError,
)
from dask_sampling.formats.anndata import MATRIX, split_path
from dask_sampling.graph.origins import dimensions_of, meaning_behind
from dask_sampling.graph.recognise import source_of
from dask_sampling.interop.anndata import NotAnnData, open_parts
from dask_sampling.interop.cells import Cells, require_first_axis
from dask_sampling.interop.record import RECORD, record_of
from dask_sampling.labels.containers import is_stored_array
from dask_sampling.labels.placement import place_selection
from dask_sampling.libraries import is_anndata, is_data_array
from dask_sampling.opening.arrays import open_source
from dask_sampling.opening.inputs import entries
from dask_sampling.sources.memory import Range
from dask_sampling.sources.source import ArraySource, Pins
from dask_sampling.storage.location import Location
from dask_sampling.tables.meaning import meaning_in
from dask_sampling.write.cells import write_cells
from dask_sampling.write.destination import OVERWRITE, Destination
from dask_sampling.write.inputs import are_inputs_known, inputs_at, is_saved_sample, paths_held_by
from dask_sampling.write.rows import SampledRows, write_rows
from dask_sampling.write.sinks import SINKS, Hdf5Sink, write_array


@dataclass(frozen=True)
class Sampled:
    """What a sample is saved from: an array, or for a ``.h5ad`` output all of ``cells``."""

    #: The array whose rows are chosen: ``X``, or for cells without one their numbers.
    source: ArraySource
    dimensions: Dimensions
    axis: Any
    cells: Cells | None
    files: Sequence[Location]
    #: What the caller gave.
    given: object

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
            dimensions = Dimensions(
                (*cells.dimensions().axes, *Dimensions.of(None, source.shape[1:]).axes)
            )
            return cls(source, dimensions, axis, cells if is_whole else None, files, data)
        source = open_source(found, dataset, axis=joined_along) if files else source_of(data)
        return cls(
            source, dimensions_of(data, source), axis, None, [*files, *source.locations()], data
        )

    def rows(self, selection: Selection) -> SampledRows:
        """Return the rows of the array, once it has been found to fit the selection."""
        axes = place_selection(self.dimensions, selection, self.axis, "data")
        return SampledRows(self.source, selection.indices, axes, Pins([self.source]))

    def meaning(self, rows: SampledRows) -> dict[str, Any]:
        """Return the packing, the fill value and so on that the sampled values have."""
        if is_data_array(self.given):
            return meaning_in(getattr(self.given, "attrs", {}))
        along = np.unravel_index(rows.indices, [self.source.shape[axis] for axis in rows.axes])
        own = meaning_in(getattr(self.given, "attrs", {})) if is_stored_array(self.given) else {}
        return meaning_behind(self.source, rows.axes[0], along[0]) or own


def _suffix(target: object) -> str:
    return Path(target).suffix.lower() if isinstance(target, str | os.PathLike) else ""


def _open_cells(
    data: object, group: str, columns: Any, join: str | None, *, is_whole: bool
) -> Cells:
    try:
        return Cells.of(open_parts(data, group=group, only_matrices=not is_whole), columns, join)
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
    skip_unsupported: bool

    @classmethod
    def of(
        cls, target: str | os.PathLike[str], *, overwrite: bool, skip_unsupported: bool
    ) -> SampleWriter:
        suffix = _suffix(target)
        destination = Destination.of(
            target, overwrite=overwrite, is_zarr=suffix == ".zarr", resumable=False
        )
        if suffix not in SINKS:
            raise ArgumentError(
                f"The output {os.fspath(target)!r} must end in one of {', '.join(SINKS)}."
            )
        return cls(destination, suffix, skip_unsupported)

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
        selection = in_row_order(selection)
        rows, record = data.rows(selection), record_of(selection, origin)
        if os.path.exists(self.destination.location.url):
            self._refuse_hidden_input(data, selection, rows)
        with self.destination.draft() as path, closing(SINKS[self.suffix](path)) as sink:
            if data.cells:
                assert isinstance(sink, Hdf5Sink)
                sample = data.cells.sample(rows.indices)
                sample.small.uns[RECORD] = {
                    name: each if each.ndim else each[()] for name, each in record.items()
                }
                write_cells(
                    sink, sample, rows.indices, advance, skip_unsupported=self.skip_unsupported
                )
            else:
                write_rows(sink, "rows", rows, advance, data.meaning(rows))
                for name, values in {"shape": np.array(rows.shape, np.int64), **record}.items():
                    write_array(sink, name, values)
            sink.finish()

    def _refuse_hidden_input(self, data: Sampled, selection: Selection, rows: SampledRows) -> None:
        """Refuse to replace a file of the data or the labels, or one that the data may read."""
        target, paths = (
            self.destination.location,
            paths_held_by([data.given, drawn_from(selection)]),
        )
        self.destination.refuse_to_change(inputs_at(target, paths or ()))
        rows.lazy()  # Planning the sample shows which blocks of a dask array are computed.
        matrices = (
            [each for file in data.cells.files for each in file.matrices.values()]
            if data.cells
            else []
        )
        are_known = paths is not None and all(map(are_inputs_known, [data.source, *matrices]))
        if not (are_known or is_saved_sample(target)):
            raise TargetExistsError(
                Message(
                    f"There is no telling which files the data reads, and {target.name()} may "
                    "be one, so ",
                    OVERWRITE,
                    " replaces only an earlier saved sample. Choose another path, or remove "
                    "the file.",
                )
            )

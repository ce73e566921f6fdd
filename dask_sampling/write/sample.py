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
from dask_sampling.align.indices import checked_axes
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
from dask_sampling.graph.explain import read_plan_of
from dask_sampling.graph.origins import dimensions_of, meaning_behind
from dask_sampling.graph.recognise import source_of
from dask_sampling.graph.sharing import unit_along
from dask_sampling.interop.anndata import NotAnnData, open_parts
from dask_sampling.interop.cells import Cells, require_first_axis
from dask_sampling.interop.record import RECORD, record_of
from dask_sampling.interop.tables import open_table
from dask_sampling.labels.containers import is_stored_array
from dask_sampling.labels.placement import place_selection
from dask_sampling.libraries import is_anndata, is_data_array
from dask_sampling.opening.arrays import open_source
from dask_sampling.opening.inputs import entries
from dask_sampling.plan.report import ReadPlan
from dask_sampling.plan.request import Shape
from dask_sampling.sources.memory import Range
from dask_sampling.sources.source import ArraySource, Pins
from dask_sampling.storage.location import Location
from dask_sampling.tables.meaning import meaning_in
from dask_sampling.write.cells import write_cells
from dask_sampling.write.destination import OVERWRITE, Destination
from dask_sampling.write.inputs import are_inputs_known, inputs_at, is_saved_sample, paths_held_by
from dask_sampling.write.rows import SampledRows, write_rows
from dask_sampling.write.sinks import SINKS, Hdf5Sink, Sink, write_array
from dask_sampling.write.tables import SampledTable

_PARQUET = ".parquet"


def open_sampled(
    data: object,
    target: str | os.PathLike[str] | None,
    *,
    dataset: str | None = None,
    axis: Any = 0,
    joined_along: int = 0,
    columns: Any = None,
    join: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Sampled | SampledTable:
    """Open what `save_sample` is given. The command line also names a ``dataset``."""
    table = None if dataset is not None else open_table(data, storage_options)
    is_parquet = _suffix(target) == _PARQUET
    if table is None and is_parquet:
        raise ArgumentError(
            f"Only a whole table can be saved as {_PARQUET}. Save an array as .npz, .h5 or .zarr, "
            "and an AnnData as .h5ad."
        )
    if table is None:
        return Sampled.of(data, target, dataset, axis, joined_along, columns, join, storage_options)
    if target is not None and not is_parquet:
        raise ArgumentError(
            Message(
                f"A table is saved as {_PARQUET}. To save one column as an array, name it as ",
                Argument("dataset", wording="the dataset of open_array"),
                ".",
            )
        )
    if not np.array_equal(np.ravel(axis), [0]):
        raise ArgumentError(Message("A table has only rows, so leave ", Argument("axis"), " out."))
    return SampledTable(table.chosen(columns, join), data)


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
        dataset: str | None,
        axis: Any,
        joined_along: int,
        columns: Any,
        join: str | None,
        storage_options: Mapping[str, Any] | None,
    ) -> Sampled:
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

    def require_fit(self, selection: Selection) -> None:
        self.rows(selection)

    def unit(self) -> Shape | None:
        return unit_along(self.source, checked_axes(self.axis, len(self.source.shape)))

    def plan(self, selection: Selection) -> ReadPlan:
        return read_plan_of(self.rows(selection).lazy(), analyze=False)

    def are_inputs_known(self, selection: Selection) -> bool:
        self.rows(selection).lazy()  # Planning shows which blocks of a dask array are computed.
        files = self.cells.files if self.cells else ()
        matrices = [each for file in files for each in file.matrices.values()]
        return all(map(are_inputs_known, [self.source, *matrices]))

    def write(
        self,
        sink: Sink,
        selection: Selection,
        origin: Mapping[str, Any] | None,
        advance: Advance,
        *,
        skip_unsupported: bool,
    ) -> None:
        rows, record = self.rows(selection), record_of(selection, origin)
        if self.cells:
            assert isinstance(sink, Hdf5Sink)
            sample = self.cells.sample(rows.indices)
            sample.small.uns[RECORD] = {
                name: each if each.ndim else each[()] for name, each in record.items()
            }
            write_cells(sink, sample, rows.indices, advance, skip_unsupported=skip_unsupported)
        else:
            write_rows(sink, "rows", rows, advance, self.meaning(rows))
            for name, values in {"shape": np.array(rows.shape, np.int64), **record}.items():
                write_array(sink, name, values)
        sink.finish()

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
        if suffix not in (known := [*SINKS, _PARQUET]):
            raise ArgumentError(
                f"The output {os.fspath(target)!r} must end in one of {', '.join(known)}."
            )
        return cls(destination, suffix, skip_unsupported)

    def check(self, data: Sampled | SampledTable, other_inputs: Iterable[Location] = ()) -> None:
        """Refuse a target that may not be written, such as one of the data's files or of these."""
        distinct = {each.digest(): each for each in (*data.files, *other_inputs)}
        self.destination.check(distinct.values())

    def save(
        self,
        data: Sampled | SampledTable,
        selection: Selection,
        origin: Mapping[str, Any] | None = None,
        advance: Advance = no_progress,
    ) -> None:
        """Write the sample. ``origin`` tells people where it came from, and is stored as JSON."""
        self.check(data)
        selection = in_row_order(selection)
        if os.path.exists(self.destination.location.url):
            self._refuse_hidden_input(data, selection)
        with self.destination.draft() as path:
            if isinstance(data, SampledTable):
                data.write(path, selection, origin, advance)
                return
            with closing(SINKS[self.suffix](path)) as sink:
                data.write(sink, selection, origin, advance, skip_unsupported=self.skip_unsupported)

    def _refuse_hidden_input(self, data: Sampled | SampledTable, selection: Selection) -> None:
        """Refuse to replace a file of the data or the labels, or one that the data may read."""
        target = self.destination.location
        paths = paths_held_by([data.given, drawn_from(selection)])
        self.destination.refuse_to_change(inputs_at(target, paths or ()))
        are_known = paths is not None and data.are_inputs_known(selection)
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

"""The batches that `iter_batches` and the PyTorch dataset both give."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Set
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.align.indices import whole_number
from dask_sampling.align.rule import Pairing
from dask_sampling.batches.containers import BatchFormat, converter
from dask_sampling.batches.schedule import Endless, OnePass, Ranks, Run
from dask_sampling.batches.stretches import dense_row_bytes, read_batches
from dask_sampling.choose.coding import as_objects, encode, positions_in
from dask_sampling.choose.design import Design
from dask_sampling.choose.draw import Rows
from dask_sampling.choose.names import LabelLookup, name_clusters
from dask_sampling.choose.selection import Selection
from dask_sampling.choose.turns import FARTHEST
from dask_sampling.errors import ArgumentError, ArgumentTypeError
from dask_sampling.graph.origins import dimensions_of
from dask_sampling.graph.recognise import source_of
from dask_sampling.graph.threads import live_scheduler
from dask_sampling.interop.mappings import Member, Members
from dask_sampling.interop.named import Arguments
from dask_sampling.interop.tables import open_table
from dask_sampling.interop.xarray import data_arrays
from dask_sampling.labels.placement import place_labels
from dask_sampling.labels.population import Labelled
from dask_sampling.libraries import is_instance
from dask_sampling.plan.limits import MOST_BATCH_BYTES, MOST_BATCH_ROWS
from dask_sampling.plan.request import Ints

# Names are compared at this many rows at once, so that most mistakes show before the loop.
_FIRST_CHECKED = 64


@dataclass(frozen=True)
class Batches:
    """All the batches that some arguments stand for. It holds no rows and no thread."""

    members: Members
    schedule: Endless | OnePass
    size: int
    format: BatchFormat
    is_mapping: bool
    pairing: Pairing
    #: The labels that the codes count, if the caller gave them.
    given_classes: NDArray[Any] | None

    @classmethod
    def checked(
        cls,
        darr: Any,
        labels: Any,
        design: Design,
        size: int,
        axis: Any,
        format: BatchFormat,
        classes: Any,
    ) -> Batches:
        size = whole_number(size, "batch_size", least=1)
        if isinstance(labels, Selection):
            design.refuse_for_selection()
            size = min(size, max(len(labels), 1))
        _check_per_cluster(design, size)
        converter(format)
        with live_scheduler():
            members, labelled = _opened(darr, labels, design, axis)
            _refuse_transforms(members)
            if size > MOST_BATCH_ROWS or size * dense_row_bytes(members) > MOST_BATCH_BYTES:
                raise ArgumentError(
                    f"batch_size={size:,} is too large: a batch holds at most "
                    f"{MOST_BATCH_ROWS:,} rows and 64 GiB. Choose a smaller one."
                )
            schedule: Endless | OnePass
            if isinstance(labels, Selection):
                schedule, rows = OnePass.of(labels), labels.indices
            else:
                schedule = Endless.of(labelled.indexed(), design, size)
                rows = schedule.members.rows
            labelled.pairing.check_rows(rows[:: len(rows) // _FIRST_CHECKED + 1].astype(np.int64))
            return cls(
                members.pinned(),
                schedule,
                size,
                format,
                _is_mapping(darr),
                labelled.pairing,
                None if classes is None else _checked_classes(classes, schedule),
            )

    def count(self, ranks: Ranks) -> int:
        """Return how many batches of each rank hold every eligible or selected row once."""
        return -(-self.schedule.n_rows // (self.size * ranks.world_size))

    def classes(self) -> NDArray[Any]:
        """Return the labels that the caller gave, or else all that the draw saw, sorted."""
        if self.given_classes is not None:
            return self.given_classes.copy()
        try:
            return np.sort(self.schedule.seen)
        except TypeError as error:
            raise ArgumentTypeError(
                f"The labels cannot be numbered, as those that where leaves out cannot be put in "
                f"order with the rest ({error}). Convert them to one type, such as str."
            ) from error

    def run(self, numbers: range, ranks: Ranks) -> Generator[tuple[Any, Any], None, None]:
        """Return an iterator over some of a rank's batches."""
        last = FARTHEST // (self.size * ranks.world_size)
        if numbers.start > last:
            raise ArgumentError(
                f"Batch {numbers.start:,} lies past the last that can be sought, {last:,}. "
                "Lower start_batch or the epoch."
            )
        labels = self.schedule.clusters
        if self.format == "torch":
            labels = _codes(self.classes(), labels, are_given=self.given_classes is not None)
        run = self.schedule.run(numbers, self.size, ranks)

        def checked_rows_of(some: range) -> tuple[Rows, Ints]:
            drawn, ends = run.rows_of(some)
            self.pairing.check_rows(drawn.rows)
            return drawn, ends

        return self._converted(replace(run, rows_of=checked_rows_of), labels)

    def _converted(self, run: Run, labels: NDArray[Any]) -> Generator[tuple[Any, Any], None, None]:
        convert = converter(self.format)
        with closing(read_batches(self.members, run)) as batches:
            for values, drawn in batches:
                rows = {name: convert.rows(each, drawn.rows) for name, each in values.items()}
                yield (
                    rows if self.is_mapping else rows[None],
                    convert.labels(labels[drawn.cluster], drawn.rows),
                )


def _check_per_cluster(design: Design, size: int) -> None:
    if (count := design.amount.per_cluster) is None:
        return
    if not isinstance(count, int) or not count or size % count:
        raise ArgumentError(
            f"per_cluster must be a whole number that divides batch_size, {size}, not {count!r}."
        )
    if "strategy" in design.given:
        raise ArgumentError(
            "With per_cluster, all clusters come equally often. Leave strategy out."
        )


def _checked_classes(classes: Any, schedule: Endless | OnePass) -> NDArray[Any]:
    if isinstance(classes, Set | Mapping | str) or not np.iterable(classes):
        raise ArgumentTypeError(
            f"classes must list the labels in the order of their codes, but is a "
            f"{type(classes).__name__}."
        )
    given = np.fromiter(as_objects(classes) if isinstance(classes, np.ndarray) else classes, object)
    if len(encode(given).values) < len(given):
        raise ArgumentError("classes has a label twice, so that label would have two codes.")
    codes = _codes(given, schedule.clusters, are_given=True)
    if (unlisted := schedule.is_drawn_from & (codes == len(given))).any():
        raise ArgumentError(
            f"The batches hold {name_clusters(schedule.clusters[unlisted])}, which classes does "
            "not list. Add it there, or leave it out of the draw."
        )
    return given


def _codes(classes: NDArray[Any], clusters: NDArray[Any], *, are_given: bool) -> Ints:
    """Return each cluster's position among the classes, or their number if it has none."""
    if not are_given:
        return positions_in(classes, clusters).astype(np.int64)
    codes, lookup = np.full(len(clusters), len(classes)), LabelLookup(clusters)
    for code, label in enumerate(classes):
        if (at := lookup.find(label)) is not None:
            codes[at] = code
    return codes


def _is_mapping(darr: Any) -> bool:
    # An HDF5 file or group stands for the one array in it, as it does for open_array.
    return isinstance(darr, Mapping) and not is_instance(darr, "h5py", "Group")


def _opened(darr: Any, labels: Any, design: Design, axis: Any) -> tuple[Members, Labelled]:
    """Open the arrays and lay them along the labels. A lone one is the member None."""
    table = open_table(darr)
    given = Arguments.in_first(table or darr, labels, design)
    labels, design = given.labels, given.design
    if is_instance(darr, "xarray", "Dataset"):  # A scalar, such as a projection, has no rows.
        darr = {name: each for name, each in data_arrays(darr) if each.ndim}
    if _is_mapping(darr):
        return Members.opened(darr).labelled(labels, axis, design)
    content = table or source_of(darr)
    dimensions = table.dimensions() if table else dimensions_of(darr, source_of(content))
    placed = place_labels(dimensions, labels, axis, design)
    return Members({None: Member("darr", content, dimensions, placed.axes)}), placed.labelled


def _refuse_transforms(members: Members) -> None:
    for member in members.by_name.values():
        if member.is_table and member.content.has_transform:
            raise ArgumentError(
                f"{member.role} is a dataset with a transform, which batches would not apply. Pass "
                "dataset.with_format(None) and transform each batch, or store the result with map."
            )

"""``iter_batches``, and the checked arguments that it shares with the PyTorch dataset."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.align.indices import whole_number
from dask_sampling.batches.background import live_scheduler
from dask_sampling.batches.containers import BatchFormat, converter
from dask_sampling.batches.schedule import Endless, OnePass, Ranks, Run
from dask_sampling.batches.stretches import dense_row_bytes, read_batches
from dask_sampling.choose.allocation import Strategy
from dask_sampling.choose.coding import positions_in
from dask_sampling.choose.draw import DrawOptions
from dask_sampling.choose.priority import Seed
from dask_sampling.choose.selection import Selection
from dask_sampling.choose.turns import FARTHEST
from dask_sampling.errors import ArgumentError, ArgumentTypeError
from dask_sampling.graph.recognise import source_of
from dask_sampling.interop.mappings import Member, Members
from dask_sampling.labels.placement import Matched, dimensions_of, match_labels
from dask_sampling.labels.population import as_strata
from dask_sampling.libraries import is_instance
from dask_sampling.plan.limits import MOST_BATCH_BYTES, MOST_BATCH_ROWS


@dataclass(frozen=True)
class Choice:
    """The arguments that choose rows, as the caller gave them."""

    labels: Any
    strategy: Strategy
    clusters: Any
    exclude: Any
    where: Any
    rng: Seed

    def schedule(self, matched: Matched) -> Endless | OnePass:
        if not isinstance(matched.labels, Selection):
            options = DrawOptions.checked(self.strategy, self.clusters, "row", self.rng)
            return Endless.of(as_strata(matched.labels, matched.filters), options)
        given = (self.clusters, self.exclude, self.where, self.rng)
        is_default = isinstance(self.strategy, str) and self.strategy == "equal"
        if not is_default or any(each is not None for each in given):
            raise ArgumentError(
                "labels is a Selection, which is already drawn, so strategy, clusters, exclude, "
                "where and rng cannot apply. Give them to balanced_indices instead."
            )
        return OnePass.of(matched.labels)


@dataclass(frozen=True)
class Batches:
    """All the batches that some arguments stand for. It holds no rows and no thread."""

    members: Members
    schedule: Endless | OnePass
    size: int
    format: BatchFormat
    is_mapping: bool

    @classmethod
    def checked(
        cls, darr: Any, choice: Choice, size: int, axis: Any, format: BatchFormat
    ) -> Batches:
        size = whole_number(size, "batch_size", least=1)
        if isinstance(choice.labels, Selection):
            size = min(size, max(len(choice.labels), 1))
        converter(format)
        with live_scheduler():
            members, matched = _opened(darr, choice, axis)
            if size > MOST_BATCH_ROWS or size * dense_row_bytes(members) > MOST_BATCH_BYTES:
                raise ArgumentError(
                    f"batch_size={size:,} is too large: a batch holds at most "
                    f"{MOST_BATCH_ROWS:,} rows and 64 GiB. Choose a smaller one."
                )
            return cls(members.pinned(), choice.schedule(matched), size, format, _is_mapping(darr))

    def count(self, ranks: Ranks) -> int:
        """Return how many batches of each rank hold every eligible or selected row once."""
        return -(-self.schedule.n_rows // (self.size * ranks.world_size))

    def classes(self) -> NDArray[Any]:
        """Return all the labels that the draw saw, sorted."""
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
            labels = positions_in(self.classes(), labels).astype(np.int64)
        return self._converted(self.schedule.run(numbers, self.size, ranks), labels)

    def _converted(self, run: Run, labels: NDArray[Any]) -> Generator[tuple[Any, Any], None, None]:
        convert = converter(self.format)
        with closing(read_batches(self.members, run)) as batches:
            for values, drawn in batches:
                rows = {name: convert.rows(each, drawn.rows) for name, each in values.items()}
                yield (
                    rows if self.is_mapping else rows[None],
                    convert.labels(labels[drawn.cluster], drawn.rows),
                )


def _is_mapping(darr: Any) -> bool:
    # An HDF5 file or group stands for the one array in it, as it does for open_array.
    return isinstance(darr, Mapping) and not is_instance(darr, "h5py", "Group")


def _opened(darr: Any, choice: Choice, axis: Any) -> tuple[Members, Matched]:
    """Open the arrays and lay them along the labels. A lone array is the member None."""
    if is_instance(darr, "xarray", "Dataset"):  # A scalar, such as a projection, has no rows.
        darr = {name: each for name, each in darr.items() if each.ndim}
    if _is_mapping(darr):
        return Members.opened(darr).matched(choice.labels, axis, choice.where, choice.exclude)
    source = source_of(darr)
    dimensions = dimensions_of(darr, source)
    matched = match_labels(dimensions, choice.labels, axis, choice.where, choice.exclude)
    return Members({None: Member("darr", source, dimensions, matched.axes)}), matched

"""The array and the labels that the command line names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np

from dask_sampling.errors import ArgumentError
from dask_sampling.formats.anndata import matrix_path
from dask_sampling.formats.hierarchy import inside_wrapper
from dask_sampling.formats.node import Node
from dask_sampling.formats.opening import open_source
from dask_sampling.formats.patterns import expand
from dask_sampling.formats.registry import UnknownFormat, open_tree
from dask_sampling.formats.source import ArraySource
from dask_sampling.graph.open import wrap_source
from dask_sampling.labels.columns import Column
from dask_sampling.labels.read import has_name, read_columns
from dask_sampling.labels.stored import find_column
from dask_sampling.storage.location import Location

# More labels than this are streamed, if they are numbers in arrays.
_MOST_LABELS_HELD = 1 << 23


@dataclass(frozen=True)
class Inputs:
    """The command line's FILE, ``--dataset``, ``--labels``, ``--column`` and storage options."""

    file: str
    dataset: str | None
    labels: str | None
    columns: tuple[str, ...]
    options: dict[str, Any]

    @property
    def has_labels(self) -> bool:
        return self.labels is not None or bool(self.columns)

    @cached_property
    def data_files(self) -> list[Location]:
        return expand(self.file, self.options)

    @cached_property
    def label_files(self) -> list[Location]:
        return self.data_files if self.labels is None else expand(self.labels, self.options)

    @contextmanager
    def root(self) -> Iterator[Node]:
        """Open the first data file."""
        with open_tree(self.data_files[0]) as root:
            yield root

    @cached_property
    def array_path(self) -> str | None:
        """The dataset that was named, or else AnnData's ``X``."""
        if self.dataset is not None:
            return self.dataset
        with self.root() as root:
            return matrix_path(inside_wrapper(root))

    def open_data(self) -> ArraySource:
        return open_source(self.data_files, self.array_path)

    @cached_property
    def _wanted(self) -> list[Column]:
        return [self._column(text) for text in self.columns] or [None]

    def _column(self, text: str) -> Column:
        """Read a whole number as a position, unless it is quoted or the file has that name."""
        if quoted := re.fullmatch(r'"(-?[0-9]+)"', text):
            return quoted[1]
        is_position = re.fullmatch(r"-?[0-9]+", text) and not has_name(self.label_files[0], text)
        return int(text) if is_position else text

    def label_locations(self) -> list[Location]:
        """Return the label files, and those that links in them lead to."""
        found = list(self.label_files)
        for location in self.label_files:
            with suppress(UnknownFormat), open_tree(location) as root:
                for column in self._wanted:
                    found += find_column(root, column).locations()
        return found

    def open_labels(self) -> Any:
        """Return the labels in memory, or as a dask array if there are very many."""
        columns = self._wanted
        if len(columns) == 1 and (streamed := self._streamed(columns[0])) is not None:
            return streamed
        arrays = [labels for _, labels in read_columns(self.label_files, columns)]
        if len(arrays) == 1:
            return arrays[0]
        if len(shapes := {labels.shape for labels in arrays}) > 1:
            raise ArgumentError(f"The columns {columns} differ in shape: {sorted(shapes)}.")
        return np.asarray(np.rec.fromarrays(arrays))

    def _streamed(self, column: Column) -> Any:
        sources = []
        for location in self.label_files:
            try:
                with open_tree(location) as root:
                    stored = find_column(root, column)
            except UnknownFormat:
                return None
            if not stored.is_plain:
                return None
            sources.append(stored.source)
        alike = len({(source.dtype, source.shape[1:]) for source in sources}) == 1
        if not alike or sum(source.shape[0] for source in sources) <= _MOST_LABELS_HELD:
            return None
        return da.concatenate([wrap_source(source) for source in sources])


def check_one_each(labels: Any, rows: int, inputs: Inputs) -> None:
    """Refuse labels that do not line up with the array's rows."""
    shape = tuple(labels.shape)
    if shape not in ((rows,), (rows, 1), (1, rows)):
        found = f"are {shape[0]:,} labels" if len(shape) == 1 else f"are labels of shape {shape}"
        raise ArgumentError(
            f"There {found} in {inputs.label_files[0].name()}, but the array has {rows:,} rows. "
            "Each row needs exactly one: check --dataset and --column."
        )

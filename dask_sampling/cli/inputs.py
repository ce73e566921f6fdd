"""The array and the labels that the command line names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.array as da

from dask_sampling.formats.hierarchy import inside_wrapper, matrix_of
from dask_sampling.formats.node import Node
from dask_sampling.formats.opening import files_named, open_source
from dask_sampling.formats.registry import open_tree
from dask_sampling.formats.source import ArraySource
from dask_sampling.graph.open import wrap_source
from dask_sampling.labels.columns import Column
from dask_sampling.labels.read import (
    has_name,
    label_locations,
    read_combined,
    require_one_each,
    sources_to_stream,
)
from dask_sampling.storage.location import Location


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
        return files_named(self.file, self.options)

    @cached_property
    def label_files(self) -> list[Location]:
        return self.data_files if self.labels is None else files_named(self.labels, self.options)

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
            matrix = matrix_of(inside_wrapper(root))
            return matrix.path if matrix else None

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
        return label_locations(self.label_files, self._wanted)

    def open_labels(self, rows: int) -> Any:
        """Return a label for each of ``rows``: in memory, or as a dask array if very many."""
        labels: Any
        if sources := sources_to_stream(self.label_files, self._wanted):
            labels = da.concatenate([wrap_source(source) for source in sources])
        else:
            labels = read_combined(self.label_files, self._wanted)
        require_one_each(labels.shape, rows, self.label_files[0])
        return labels

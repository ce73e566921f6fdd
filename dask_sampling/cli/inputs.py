"""The array and the labels that the command line names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np

from dask_sampling.errors import FormatError, warn
from dask_sampling.formats.anndata import obs_of, split_path
from dask_sampling.formats.node import Node
from dask_sampling.formats.registry import UnknownFormat, open_tree
from dask_sampling.graph.open import wrap_source
from dask_sampling.opening.arrays import open_source, warn_of_disagreement
from dask_sampling.opening.joining import as_text, match_names, read_index
from dask_sampling.opening.labels import (
    has_name,
    label_locations,
    read_combined,
    require_one_each,
    sources_to_stream,
)
from dask_sampling.opening.search import inside_wrapper, matrix_of
from dask_sampling.plan.request import Ints
from dask_sampling.sources.source import ArraySource
from dask_sampling.storage.globs import files_named
from dask_sampling.storage.location import Location
from dask_sampling.tables.keys import ColumnKey


@dataclass(frozen=True)
class Inputs:
    """The command line's FILE, and the options that say how to find its array and the labels."""

    file: str
    dataset: str | None
    labels: str | None
    columns: tuple[str, ...]
    options: dict[str, Any]
    axis: int
    encoding: str | None
    join: str | None = None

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
        return open_source(self.data_files, self.array_path, axis=self.axis)

    @cached_property
    def _wanted(self) -> list[ColumnKey]:
        return [self._of_modality(self._column(text)) for text in self.columns] or [None]

    @cached_property
    def _cells_path(self) -> str:
        """Where the array's AnnData is, if it belongs to one."""
        return split_path(self.array_path or "")[0]

    def _of_modality(self, column: ColumnKey) -> ColumnKey:
        """Look for a bare name in the array's own ``obs`` first. A MuData has another too."""
        if self.labels is not None or not self._cells_path:
            return column
        with self.root() as root:
            obs = obs_of(group) if (group := root.child(self._cells_path)) else None
            return f"{obs.node.path}/{column}" if obs and column in obs.names else column

    def _column(self, text: str) -> ColumnKey:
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
            warn_of_disagreement(sources)
            labels = da.concatenate([wrap_source(source) for source in sources])
        else:
            labels = read_combined(self.label_files, self._wanted, self.encoding)
        require_one_each(labels.shape, rows, self.label_files[0])
        order = self._order_of_cells()
        return labels if order is None else labels[order]

    def _order_of_cells(self) -> Ints | None:
        """Match the labels to the cells by name, if they come from another ``obs``."""
        tables = {split_path(each)[0] if "/" in each else "" for each in map(str, self._wanted)}
        if self.axis or (self.labels is None and tables == {self._cells_path}):
            return None
        lists = [_cell_names(self.label_files, path) for path in tables]
        if all(names is None for names in lists):
            return None
        cells = _cell_names(self.data_files, self._cells_path)
        others = [n for n in lists if not (n is None or cells is None or np.array_equal(n, cells))]
        if cells is None or not others:
            return None
        subject = "The labels come from a table that names other cells than the array's own obs"
        refusal = f"{subject}, or has them in another order. Line them up in Python."
        if (order := match_names(cells, others[0], refusal)) is None:
            warn(f"{subject}. They are paired by position, as if renamed.")
        elif len(tables) > 1:
            raise FormatError(refusal)
        return order


def _cell_names(files: Sequence[Location], path: str) -> np.ndarray | None:
    """Return the index of the ``obs`` in a group of each file, if all have one."""
    names = []
    for location in files:
        with suppress(UnknownFormat), open_tree(location) as root:
            group = root.child(path) if path else inside_wrapper(root)
            if obs := group and obs_of(group):
                names.append(as_text(read_index(obs.index_column())))
    return np.concatenate(names) if len(names) == len(files) else None

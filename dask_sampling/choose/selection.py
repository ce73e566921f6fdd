"""The rows that were drawn, with what is needed to weigh, show and repeat the draw."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dask_sampling.choose.estimate import Estimate, stratified_mean
from dask_sampling.choose.summary import plot_clusters, tabulate_clusters

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Array = TypeVar("_Array", bound=np.ndarray[Any, Any])


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """A drawn sample of rows. ``numpy.asarray(selection)`` is ``indices``.

    Selections come from `balanced_indices`, `Strata.draw` and `balanced_split`. Their arrays are
    read-only, since sorting one in place would part rows from their labels.

    Attributes
    ----------
    indices
        The rows' positions, in sample order. For N-d labels they are flat, in C order.
    clusters
        The labels of the clusters drawn from, sorted. Several label columns give tuples.
    sizes
        The number of eligible rows in each cluster.
    seed
        The ``rng`` that draws the same rows again.
    shape
        The shape of the labels that the rows were drawn from.

    Examples
    --------
    >>> from dask_sampling import balanced_indices
    >>> selection = balanced_indices(["common"] * 98 + ["rare"] * 2, 8, rng=0)
    >>> selection
    Selection of 8 rows from 100, in 2 clusters
    cluster  size  share  count  share of sample
    common     98  98.0%      6            75.0%
    rare        2   2.0%      2            25.0%
    seed: 0
    >>> selection.indices[-2:], selection.weights[-2:]
    (array([98, 99]), array([1., 1.]))
    """

    indices: NDArray[np.int64]
    clusters: NDArray[Any]
    sizes: NDArray[np.int64]
    seed: int
    shape: tuple[int, ...]
    _cluster: NDArray[np.intp]

    def __post_init__(self) -> None:
        for array in (self.indices, self.clusters, self.sizes):
            _read_only(array)

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """The number of rows drawn from each cluster."""
        return _read_only(np.bincount(self._cluster, minlength=len(self.clusters)))

    @cached_property
    def labels(self) -> NDArray[Any]:
        """Each sampled row's label."""
        return _read_only(self.clusters[self._cluster])

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        """How many eligible rows each sampled row stands for: its cluster's size ÷ count."""
        return _read_only(self.sizes[self._cluster] / self.counts[self._cluster])

    @property
    def coords(self) -> tuple[NDArray[np.intp], ...]:
        """The rows' positions along each axis of the labels."""
        return np.unravel_index(self.indices, self.shape)

    def estimate_mean(self, values: ArrayLike) -> Estimate:
        """Estimate the mean over all eligible rows from the sampled rows' values.

        The plain mean of a balanced sample leans towards the rare clusters. This one weighs
        each cluster by its size, and its error has the finite-population correction.

        A cluster with one sampled row, out of several, shows no spread, so it borrows the pooled
        variance of the others; if no cluster has two, the error is NaN. A cluster with no
        sampled row is left out of the population. Both give a warning.

        Parameters
        ----------
        values
            One number, or one array of numbers, for each sampled row, in sample order.

        Returns
        -------
        mean, standard_error
            A named tuple. Each has the shape of one row's value.

        Examples
        --------
        >>> from dask_sampling import balanced_indices
        >>> labels = np.repeat([0, 1], [900, 100])
        >>> values = np.where(labels == 0, 10.0, 110.0)
        >>> selection = balanced_indices(labels, per_cluster=20, rng=0)
        >>> float(values[selection].mean()), float(selection.estimate_mean(values[selection]).mean)
        (60.0, 20.0)
        """
        return stratified_mean(values, self._cluster, self.sizes)

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Draw each cluster's size beside its count, on a log scale. Needs the ``plot`` extra.

        Parameters
        ----------
        ax
            The matplotlib axes to draw on; by default those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> from matplotlib.figure import Figure
        >>> from dask_sampling import balanced_indices
        >>> selection = balanced_indices(["common"] * 98 + ["rare"] * 2, 8, rng=0)
        >>> selection.plot(ax=Figure().subplots()).get_title()
        '8 rows from 100, in 2 clusters'
        """
        return plot_clusters(self.clusters, self.sizes, self.counts, ax)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.indices, dtype=dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        return map(int, self.indices)

    def __repr__(self) -> str:
        return tabulate_clusters(self.clusters, self.sizes, self.counts, self.seed).text()

    def _repr_html_(self) -> str:
        return tabulate_clusters(self.clusters, self.sizes, self.counts, self.seed).html()


def _read_only(array: _Array) -> _Array:
    array.flags.writeable = False
    return array

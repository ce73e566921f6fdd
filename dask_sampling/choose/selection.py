"""The rows that were drawn, with what is needed to weigh, show and repeat the draw."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dask_sampling.align.dimensions import SAMPLE, Dimensions
from dask_sampling.align.rule import require_sampled_names
from dask_sampling.choose.chunks import SharedChunks
from dask_sampling.choose.estimate import Estimate, as_numbers, stratified_mean, weighted_mean
from dask_sampling.choose.names import LabelLookup, label_text, listed, name_clusters
from dask_sampling.display import Summary
from dask_sampling.errors import ArgumentError, import_extra, printable
from dask_sampling.libraries import is_data_array, is_pandas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Array = TypeVar("_Array", bound=np.ndarray[Any, Any])
_MOST_LISTED = 40
_LONGEST_LABEL = 60
_INDICES: WeakValueDictionary[int, NDArray[np.int64]] = WeakValueDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """A drawn sample of rows. ``numpy.asarray(selection)`` is ``indices``.

    Selections come from `balanced_indices`, `Strata.draw` and `balanced_split`. Their arrays are
    read-only, since sorting one in place would part rows from their labels. They remember
    the labels' dimensions and coordinates, which are checked against the data that is read.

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
    chunk_shape
        The ``share_chunks`` that draws the same rows again, or None for an ordinary draw.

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
    chunk_shape: tuple[int, ...] | None = None
    _dimensions: Dimensions | None = None
    #: All the labels that the draw saw, in no order. Their sorted positions number the classes.
    _seen: NDArray[Any] | None = None
    #: The seeds that chose these rows, and those that chose the pool that they came from.
    _seeds: frozenset[int] = frozenset()
    #: Whether whole groups of rows were chosen together, as in a split with ``groups``.
    _is_grouped: bool = False
    #: The weights of a draw with ``p``.
    _weights: NDArray[np.float64] | None = None

    def __post_init__(self) -> None:
        for array in (self.indices, self.clusters, self.sizes):
            _read_only(array)
        _INDICES[id(self.indices)] = self.indices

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
        """How many eligible rows each sampled row stands for: its cluster's size ÷ count.

        In a draw with ``p``, a row that was less likely to be taken stands for more.
        """
        if self._weights is not None:
            return _read_only(self._weights)
        return _read_only(self.sizes[self._cluster] / self.counts[self._cluster])

    @property
    def coords(self) -> tuple[NDArray[np.intp], ...]:
        """The rows' positions along each axis of the labels."""
        return np.unravel_index(self.indices, self.shape)

    def estimate_mean(self, values: ArrayLike, *, clusters: Any = None) -> Estimate:
        """Estimate the mean over all eligible rows from the sampled rows' values.

        The plain mean of a balanced sample leans towards the rare clusters. This one weighs
        each cluster by its size, and its error has the finite-population correction.

        Every cluster needs a sampled row. One with a single row shows no spread, so that row's
        squared distance from the weighted mean of the other rows stands for its variance, which
        errs on the large side. A row that was drawn several times counts once.

        With ``share_chunks``, the error allows for clusters that lie in the same chunks. Where it
        cannot be trusted, it is NaN and a warning says why: too few chunks carry the sample, or
        the sample is a part of a split with ``groups``, or it was drawn with ``p``.

        Parameters
        ----------
        values
            One number, or one array of numbers, for each sampled row, in sample order. A
            ``DataArray`` may have the sampled dimension anywhere. Its coordinates, or a pandas
            index, are checked against those of the labels.
        clusters
            Estimate the mean of only these clusters' rows. ``values`` still covers the sample.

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
        numbers = as_numbers(_rows_first(self, values), len(self))
        covered = self._population(clusters)
        used = np.flatnonzero(covered[self._cluster])
        if self._weights is not None:
            return weighted_mean(numbers[used], self._weights[used])
        if (self.counts > self.sizes).any():
            used = used[np.unique(self.indices[used], return_index=True)[1]]
        cluster, chunk = (np.cumsum(covered) - 1)[self._cluster[used]], None
        if self.chunk_shape is not None:
            chunk = SharedChunks(self.shape, self.chunk_shape).chunk_of(self.indices[used])
        return stratified_mean(
            numbers[used], cluster, self.sizes[covered], chunk, is_grouped=self._is_grouped
        )

    def _population(self, clusters: Any) -> NDArray[np.bool_]:
        """Mark the clusters that an estimate is about, and refuse any that has no sampled row."""
        covered = self.sizes > 0
        if clusters is not None:
            named = map(LabelLookup(self.clusters).require, listed(clusters, like=self.clusters))
            covered &= np.isin(np.arange(len(covered)), list(named))
        if not covered.any():
            raise ArgumentError("clusters is empty, so there is no mean to estimate.")
        if (absent := covered & (self.counts == 0)).any():
            raise ArgumentError(
                f"The sample has no row of {name_clusters(self.clusters[absent])}, so it says "
                f"nothing of {self.sizes[absent].sum():,} of the {self.sizes[covered].sum():,} "
                "rows. Draw from every cluster, or narrow the population with clusters=."
            )
        return covered

    def to_frame(self) -> Any:
        """Return a pandas table with a line for each sampled row. Needs the ``pandas`` extra.

        Its columns are ``row``, ``label`` and ``weight``, and then the rows' names or coordinates
        if the labels had them.

        Examples
        --------
        >>> import pandas as pd
        >>> from dask_sampling import balanced_indices
        >>> kinds = pd.Series(["T", "T", "B"], pd.Index(["c1", "c2", "c3"], name="cell"))
        >>> balanced_indices(kinds, clusters=["B"]).to_frame()
           row label  weight cell
        0    2     B     1.0   c3
        """
        pandas = import_extra("pandas", extra="pandas", purpose="Selection.to_frame()")
        columns = {"row": self.indices, "label": self.labels, "weight": self.weights}
        for axis, positions in zip(drawn_from(self).axes, self.coords, strict=True):
            for title, values in axis.described_at(positions):
                while title in columns:
                    title += "_"
                columns[title] = values
        return pandas.DataFrame(columns, copy=True)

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
        return tabulate_clusters(self).text()

    def _repr_html_(self) -> str:
        return tabulate_clusters(self).html()


class FoldRows(Selection):
    """A `Selection` that scikit-learn takes for indices, which it tells by their ``dtype``."""

    dtype = np.dtype(np.int64)

    @classmethod
    def of(cls, selection: Selection) -> FoldRows:
        return cls(**{each.name: getattr(selection, each.name) for each in fields(selection)})


def are_drawn_indices(value: object) -> bool:
    """Tell the ``indices`` of a Selection, which look like any other integers."""
    return id(value) in _INDICES


def seeds_behind(selection: Selection) -> frozenset[int]:
    return selection._seeds


def drawn_from(selection: Selection) -> Dimensions:
    """Return what a selection remembers of its labels' axes."""
    labels = selection._dimensions or Dimensions.of(None, selection.shape)
    return replace(labels, bare=labels.bare and f"a draw from {labels.bare.format('labels')}")


def cluster_numbers(selection: Selection) -> NDArray[np.intp]:
    """Return the position in ``clusters`` of each sampled row's cluster."""
    return selection._cluster


def labels_seen(selection: Selection) -> NDArray[Any]:
    """Return all the labels that the draw saw, eligible or not, in no order."""
    return selection.clusters if selection._seen is None else selection._seen


def in_row_order(selection: Selection) -> Selection:
    order = np.argsort(selection.indices, kind="stable")
    weights = None if selection._weights is None else selection._weights[order]
    return replace(
        selection,
        indices=selection.indices[order],
        _cluster=selection._cluster[order],
        _weights=weights,
    )


def transposed(selection: Selection, axes: tuple[int, ...]) -> Selection:
    """Return the same rows, as positions in labels that were transposed to ``axes``."""
    coords, moved = selection.coords, drawn_from(selection).along(axes)
    indices = np.ravel_multi_index([coords[axis] for axis in axes], moved.shape)
    return replace(
        selection, indices=indices, shape=moved.shape, chunk_shape=None, _dimensions=moved
    )


def _rows_first(selection: Selection, values: Any) -> Any:
    """Check values that name their rows, and put the sampled dimension first."""
    labels, indexes = drawn_from(selection).squeezed(), dict[Hashable, Any]()
    if is_pandas(values):
        indexes = {None: values.index}
    elif is_data_array(values) and values.ndim:
        names = [name for name in values.dims if name in (*labels.dims, SAMPLE)]
        along = [name for name in names if values.sizes[name] == len(selection)] or values.dims
        values = values.transpose(along[0], ...)
        indexes = {
            name: each.to_index()
            for name, each in values.coords.variables.items()
            if name in labels.dims and each.dims == (along[0],)
        } or {None: values.indexes.get(along[0])}
    if indexes and len(values) == len(selection) > 0:
        require_sampled_names(labels, selection.indices, indexes, "values")
    return values


def _read_only(array: _Array) -> _Array:
    array.flags.writeable = False
    return array


def tabulate_clusters(selection: Selection) -> Summary:
    """Return a table of the clusters; of very many, the first and the last."""
    clusters, sizes, counts = selection.clusters, selection.sizes, selection.counts
    population, sample = int(sizes.sum()), int(counts.sum())

    def line(name: str, size: int, count: int) -> list[str]:
        return [
            name,
            f"{size:,}",
            _percent(size, population),
            f"{count:,}",
            _percent(count, sample),
        ]

    def lines(part: slice) -> list[list[str]]:
        return list(map(line, map(_name, clusters[part]), sizes[part], counts[part]))

    if len(clusters) <= _MOST_LISTED:
        rows = lines(slice(None))
    else:
        middle = slice(10, -10)
        rest = line(f"({len(clusters) - 20:,} more)", sizes[middle].sum(), counts[middle].sum())
        rows = [*lines(slice(10)), rest, *lines(slice(-10, None))]
    header = ["cluster", "size", "share", "count", "share of sample"]
    notes = [f"seed: {selection.seed}"]
    if selection.chunk_shape is not None:
        notes.append(f"shared chunks: {selection.chunk_shape}")
    return Summary(f"Selection of {_headline(sizes, counts)}", header, rows, notes)


def plot_clusters(
    clusters: NDArray[Any], sizes: NDArray[np.int64], counts: NDArray[np.int64], ax: Axes | None
) -> Axes:
    """Draw a pair of bars for each cluster; for very many, two curves in order of size."""
    few = len(clusters) <= _MOST_LISTED
    if ax is None:
        pyplot = import_extra("matplotlib.pyplot", extra="plot", purpose="Selection.plot()")
        height = 1.6 + 0.3 * len(clusters) if few else 4
        ax = pyplot.subplots(figsize=(7, height), layout="constrained")[1]
    places = np.arange(len(clusters))
    limits = (0.5, 2.0 * sizes.max(initial=1))
    if few:
        ax.barh(places - 0.2, sizes, height=0.4, label="size")
        ax.barh(places + 0.2, counts, height=0.4, label="count")
        ax.set_yticks(places, list(map(_name, clusters)), parse_math=False, usetex=False)
        ax.set(xlim=limits, xscale="log", xlabel="rows", ylim=(max(len(clusters), 1) - 0.4, -0.6))
    else:
        largest_first = np.argsort(-sizes, kind="stable")
        ax.step(places + 1, sizes[largest_first], where="mid", label="size")
        ax.step(places + 1, counts[largest_first], where="mid", label="count")
        ax.set(ylim=limits, yscale="log", ylabel="rows", xlabel="clusters, largest first")
    ax.set_title(_headline(sizes, counts))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def _headline(sizes: NDArray[np.int64], counts: NDArray[np.int64]) -> str:
    rows = "1 row" if counts.sum() == 1 else f"{counts.sum():,} rows"
    clusters = "1 cluster" if len(sizes) == 1 else f"{len(sizes):,} clusters"
    return f"{rows} from {sizes.sum():,}, in {clusters}"


def _name(label: object) -> str:
    text = printable(label_text(label))
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "..."


def _percent(part: int, whole: int) -> str:
    share = part / whole if whole else 0
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def natural_dtype(clusters: NDArray[Any]) -> NDArray[Any]:
    """Return numbers that are held as objects in a numeric dtype, if that changes none."""
    values = clusters.tolist() if clusters.dtype == object else []
    if values and all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        numbers = np.array(values)
        if numbers.tolist() == values:
            return numbers
    return clusters

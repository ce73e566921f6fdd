"""Each cluster's size beside its count, as a table or as a chart."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dask_sampling.choose.names import label_text
from dask_sampling.display import Table, printable
from dask_sampling.errors import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LISTED = 40
_LONGEST_LABEL = 60


def tabulate_clusters(
    clusters: NDArray[Any], sizes: NDArray[np.int64], counts: NDArray[np.int64], seed: int
) -> Table:
    """Return a table of the clusters; of very many, the first and the last."""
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
    return Table(f"Selection of {_headline(sizes, counts)}", header, rows, [f"seed: {seed}"])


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

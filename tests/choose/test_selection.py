import io
import pickle
import sys

import dask.array as da
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import sparse

from dask_sampling import SamplingError, balanced_indices, balanced_split

LABELS = np.array(["b", "a", "b", "c"] * 25)
VALUES = np.arange(100.0) ** 2


@pytest.fixture
def selection():
    return balanced_indices(LABELS, 20, strategy={"a": 1, "b": 2, "c": 2}, order="shuffle", rng=5)


def test_row_attributes_follow_the_sample_and_cluster_ones_the_sorted_labels(selection):
    assert selection.clusters.tolist() == ["a", "b", "c"]
    assert selection.sizes.tolist() == [25, 50, 25]
    assert selection.counts.tolist() == [4, 8, 8]
    np.testing.assert_array_equal(selection.labels, LABELS[selection.indices], strict=True)
    weight = {"a": 25 / 4, "b": 50 / 8, "c": 25 / 8}
    assert selection.weights.tolist() == [weight[label] for label in selection.labels]
    assert (selection.seed, selection.shape, len(selection)) == (5, (100,), 20)


def test_a_selection_stands_for_its_indices(selection):
    assert np.asarray(selection).dtype == np.int64
    assert np.arange(100)[selection].tolist() == list(selection) == selection.indices.tolist()
    assert np.array_equal(pickle.loads(pickle.dumps(selection)).labels, selection.labels)


def test_sorting_in_place_cannot_part_rows_from_labels(selection):
    with pytest.raises(ValueError, match="read-only"):
        selection.indices.sort()
    np.array(selection).sort()
    assert np.array_equal(LABELS[selection], selection.labels)


def test_the_estimate_is_the_textbook_one(selection):
    mean = variance = 0
    for label, size in zip("abc", [25, 50, 25], strict=True):
        own = VALUES[selection][selection.labels == label]
        mean += size / 100 * own.mean()
        variance += (size / 100) ** 2 * (1 - len(own) / size) * own.var(ddof=1) / len(own)
    assert selection.estimate_mean(VALUES[selection]) == pytest.approx((mean, variance**0.5))


@pytest.mark.parametrize("hold", [np.asarray, np.ndarray.tolist, da.from_array, sparse.csr_array])
def test_each_column_gets_its_own_estimate(selection, hold):
    table = np.stack([VALUES, -2 * VALUES], axis=1)[selection]
    mean, error = selection.estimate_mean(table[:, 0])
    np.testing.assert_allclose(
        selection.estimate_mean(hold(table)), [[mean, -2 * mean], [error, 2 * error]]
    )


@pytest.mark.filterwarnings("error")
def test_a_sample_of_everything_has_no_error():
    assert balanced_indices([0, 0, 1]).estimate_mean(np.uint8([200, 250, 150])) == (200, 0)


@pytest.mark.filterwarnings("error")
def test_a_clusters_only_row_is_measured_against_the_mean_of_the_others():
    selection = balanced_indices([0] * 3 + [1] * 5, 4, strategy={0: 3, 1: 1}, rng=0)
    estimate = selection.estimate_mean([0, 2, 4, 10])
    assert estimate == pytest.approx((7, ((5 / 8) ** 2 * (1 - 1 / 5) * (10 - 2) ** 2) ** 0.5))


def test_one_row_in_all_gives_no_error_bar():
    with pytest.warns(UserWarning, match="is NaN, because a single row"):
        mean, error = balanced_indices([0, 0], 1).estimate_mean([3])
    assert mean == 3
    assert np.isnan(error)


def test_a_part_made_of_groups_gives_no_error_bar():
    part = balanced_split(LABELS, {"a": 0.5, "b": 0.5}, groups=np.arange(100) % 10, rng=0)["a"]
    with pytest.warns(UserWarning, match="is NaN, because .* whole groups"):
        assert np.isnan(part.estimate_mean(VALUES[part]).standard_error)


def test_an_estimate_needs_every_cluster_of_its_population():
    selection = balanced_indices([0, 0, 1, 1, 1, 2], strategy={0: 1, 1: 0, 2: 1})
    for clusters in (None, [0, 1]):
        with pytest.raises(SamplingError, match=r"no row of the cluster 1, .* clusters="):
            selection.estimate_mean([1, 3, 8], clusters=clusters)
    assert selection.estimate_mean([1, 3, 8], clusters=[0, 2]) == pytest.approx((4, 0))
    assert selection.estimate_mean([1, 3, 8], clusters=0) == (2, 0)


@pytest.mark.parametrize(
    ("values", "message"),
    [(VALUES, r"\(100,\), but the sample has 20"), (3, "shape"), (["1"] * 20, "real numbers")],
)
def test_values_must_be_the_sampled_rows_numbers(selection, values, message):
    with pytest.raises(SamplingError, match=message):
        selection.estimate_mean(values)


def test_it_prints_sizes_counts_shares_and_the_seed(selection):
    assert repr(selection).splitlines() == [
        "Selection of 20 rows from 100, in 3 clusters",
        "cluster  size  share  count  share of sample",
        "a          25  25.0%      4            20.0%",
        "b          50  50.0%      8            40.0%",
        "c          25  25.0%      8            40.0%",
        "seed: 5",
    ]


def test_many_clusters_print_briefly():
    text = repr(balanced_indices(np.arange(3000) % 1000, rng=0))
    assert len(text.splitlines()) == 24
    assert "(980 more)  2,940" in text


def test_labels_stay_text_in_html_and_in_a_terminal():
    selection = balanced_indices(["<script>x</script>", "\x1b[2J\n"])
    assert "&lt;script&gt;" in selection._repr_html_()
    assert "<script>" not in selection._repr_html_()
    assert r"\x1b[2J\n" in repr(selection)


def test_the_plot_has_each_size_and_count_and_typesets_no_label():
    labels = [r"$\broken{$"] * 30 + ["_b"] * 2
    ax = balanced_indices(labels, 10, rng=0).plot(ax=Figure().subplots())
    assert [bar.get_width() for bar in ax.patches] == [30, 2, 8, 2]
    assert [tick.get_text() for tick in ax.get_yticklabels()] == [r"$\broken{$", "_b"]
    ax.figure.savefig(io.BytesIO(), format="png", dpi=30)


def test_many_clusters_are_plotted_as_curves_on_a_new_figure():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    ax = balanced_indices(np.repeat(np.arange(50), np.arange(1, 51)), per_cluster=3).plot()
    pyplot.close(ax.figure)
    sizes, counts = (line.get_ydata().tolist() for line in ax.lines)
    assert sizes == list(range(50, 0, -1))
    assert counts == [3] * 48 + [2, 1]


def test_plotting_without_matplotlib_names_the_extra(selection, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"dask-sampling\[plot\]"):
        selection.plot()

"""The draw that shares chunks: its formula, its statistics and its estimates."""

import itertools
import warnings
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dask_sampling import SamplingError, Strata, balanced_indices
from dask_sampling.choose import draw, sharing
from tests.choose import reference

pytestmark = pytest.mark.filterwarnings("ignore:The (labels|sample)")

LABELS = np.random.default_rng(0).geometric(0.3, 6000)


def skewed(n_rows, n_clusters):
    shares = 1 / np.arange(1, n_clusters + 1)
    return np.random.default_rng(0).choice(n_clusters, n_rows, p=shares / shares.sum())


def expected_rows(labels, where, selection):
    order = reference.by_arrival(
        labels.ravel().tolist(), labels.shape, selection.chunk_shape, selection.seed
    )
    return sorted(
        row
        for label, count in zip(selection.clusters, selection.counts, strict=True)
        for row in [row for row in order[label] if where is None or where.flat[row]][:count]
    )


@given(
    st.lists(st.tuples(st.integers(1, 14), st.integers(1, 16)), min_size=1, max_size=3),
    st.integers(1, 40),
    st.booleans(),
    st.integers(0, 2**64 - 1),
)
def test_rows_follow_the_formula_for_any_shape(axes, count, masked, seed):
    shape, chunk = zip(*axes, strict=True)
    labels = LABELS[: np.prod(shape)].reshape(shape)
    where = LABELS[-labels.size :].reshape(shape) < 4 if masked else None
    options = {"per_cluster": count, "share_chunks": chunk, "rng": seed}
    selection = balanced_indices(labels, where=where, exclude=2, **options)
    assert selection.chunk_shape == chunk
    assert np.array_equal(selection.counts, np.minimum(selection.sizes, count))
    assert selection.indices.tolist() == expected_rows(labels, where, selection)
    assert np.array_equal(Strata(labels, where=where, exclude=2).draw(**options), selection)


@pytest.mark.parametrize("length", [1, 3, 64, 700, 10**6])
@pytest.mark.parametrize("masked", [False, True])
def test_rows_follow_the_formula_across_slabs_batches_and_retries(monkeypatch, length, masked):
    monkeypatch.setattr(sharing, "_SLAB", 100)
    monkeypatch.setattr(sharing, "_BATCH", 500)
    monkeypatch.setattr(draw, "_with_margin", lambda counts: counts / 2)
    where = LABELS[::-1] > 1 if masked else None
    selection = balanced_indices(LABELS, 200, where=where, share_chunks=length, rng=5)
    assert selection.indices.tolist() == expected_rows(LABELS, where, selection)
    assert np.array_equal(
        Strata(LABELS, where=where).draw(200, share_chunks=length, rng=5), selection
    )


def test_a_seed_gives_these_rows_for_ever():
    labels = np.arange(1000) % 3
    flat = balanced_indices(labels, per_cluster=3, share_chunks=50, rng=42)
    assert flat.indices.tolist() == [307, 342, 344, 868, 885, 887, 908, 925, 942]
    tiled = balanced_indices(labels.reshape(25, 40), per_cluster=3, share_chunks=(8, 16), rng=42)
    assert tiled.indices.tolist() == [406, 424, 429, 536, 572, 603, 698, 709, 780]


@pytest.mark.parametrize(
    "options",
    [
        *({"strategy": name} for name in ("blend", "equal", "proportional", "nested", "greedy")),
        {"strategy": np.sqrt},
        {"clusters": [1, 9]},
    ],
)
def test_counts_and_weights_are_those_of_the_ordinary_draw(options):
    ordinary = balanced_indices(LABELS, 300, order="cluster", rng=1, **options)
    shared = balanced_indices(LABELS, 300, order="cluster", rng=1, share_chunks=40, **options)
    assert ordinary.chunk_shape is None
    assert np.array_equal(shared.weights, ordinary.weights)
    assert np.array_equal(LABELS[shared], ordinary.labels)
    assert sorted(shared) == expected_rows(LABELS, None, shared)
    assert repr(shared) == f"{ordinary!r}\nshared chunks: (40,)"


def test_far_fewer_chunks_are_touched():
    labels = skewed(500_000, 300)
    ordinary, shared = (
        len(np.unique(balanced_indices(labels, 1000, share_chunks=each, rng=0).indices // 500))
        for each in (None, 500)
    )
    assert shared < ordinary / 4


def test_rows_and_pairs_of_a_cluster_are_equally_likely():
    # The first cluster has 4, 1, 0 and 2 of its rows in the four chunks.
    labels = np.array([0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 0, 1, 0])
    strata, rows = Strata(labels), np.flatnonzero(labels == 0).tolist()
    pairs = dict.fromkeys(itertools.combinations(rows, 2), 0)
    for seed in range(1000):
        pairs[tuple(strata.draw(per_cluster={0: 2}, share_chunks=4, rng=seed))] += 1
    singles = [sum(hits for pair, hits in pairs.items() if row in pair) for row in rows]
    assert stats.chisquare(list(pairs.values())).pvalue > 0.001
    assert stats.chisquare(singles).pvalue > 0.001


@pytest.mark.parametrize("inside", [True, False])
def test_a_second_draw_with_the_same_seed_is_unbiased(inside):
    labels, hits = np.zeros(9, int), np.zeros(9)
    for seed in range(400):
        options = {"share_chunks": 7, "rng": seed}
        first = balanced_indices(labels, 4, **options)
        where = first if inside else ~np.isin(np.arange(9), first)
        hits[balanced_indices(labels, 2, where=where, **options)] += 1
    assert stats.chisquare(hits).pvalue > 0.001


def test_the_error_adds_the_products_of_rows_that_share_a_chunk():
    selection = balanced_indices(LABELS % 4, 200, order="shuffle", share_chunks=20, rng=0)
    chunk, labels = selection.indices // 20, selection.labels
    values = np.random.default_rng(0).normal(size=300)[chunk]
    n, size = selection.counts[labels], selection.sizes[labels]
    residual = values - (np.bincount(labels, values) / selection.counts)[labels]
    z = size / len(LABELS) * np.sqrt((1 - n / size) / n / (n - 1)) * residual
    together = (chunk[:, None] == chunk) & (labels[:, None] != labels)
    opposed = values * (-1) ** labels
    errors = selection.estimate_mean(np.c_[values, opposed]).standard_error
    assert errors[0] ** 2 == pytest.approx(z @ z + z @ together @ z)
    ordinary = replace(selection, chunk_shape=None)
    assert errors[1] == pytest.approx(ordinary.estimate_mean(opposed).standard_error)


def intervals(n_clusters, n_draws, **amount):
    """Return whether each interval covers, without and with chunk effects, and if it warned."""
    labels, rng = skewed(200_000, n_clusters), np.random.default_rng(1)
    noise = labels % 7 + rng.normal(size=len(labels))
    values = np.c_[noise, noise + rng.normal(size=2000).repeat(100)]
    strata, truth, covers, warned = Strata(labels), values.mean(axis=0), [], []
    for seed in range(n_draws):
        selection = strata.draw(**amount, share_chunks=100, rng=seed)
        with warnings.catch_warnings(record=True, action="always") as caught:
            mean, error = selection.estimate_mean(values[selection])
        covers.append(abs(mean - truth) <= 1.96 * error)
        warned.append(any("share chunks" in str(each.message) for each in caught))
    return np.array(covers), np.array(warned)


def test_intervals_cover_the_mean_of_20_clusters():
    covers, warned = intervals(20, 300, N=1000)
    assert (covers.mean(axis=0) >= 0.9).all()
    assert not warned.any()


def test_intervals_over_300_clusters_of_two_or_three_rows_cover_or_warn():
    covers, warned = intervals(300, 50, N=750, strategy="equal")
    assert ((covers | warned[:, None]).mean(axis=0) >= 0.9).all()


def test_few_chunks_get_a_warning_only_if_clusters_share_them():
    mixed = balanced_indices(np.arange(400) % 4, 40, share_chunks=100, rng=0)
    with pytest.warns(UserWarning, match="clusters share chunks, and in effect"):
        mixed.estimate_mean(mixed.indices)
    apart = balanced_indices(np.arange(400) // 100, 40, share_chunks=100, rng=0)
    with warnings.catch_warnings(action="error"):
        found = apart.estimate_mean(apart.indices)
    assert found == replace(apart, chunk_shape=None).estimate_mean(apart.indices)


@pytest.mark.parametrize(
    ("shape", "given", "message"),
    [
        ((12,), 0, "lengths of 1 or more"),
        ((12,), 2.5, "lengths of 1 or more"),
        ((3, 4), (2, -1), "lengths of 1 or more"),
        ((12,), "auto", "must be a chunk's shape"),
        ((3, 4), (2, None), "must be a chunk's shape"),
        ((12,), (), "along each of their axes"),
        ((12,), (4, 2), "along each of their axes"),
        ((3, 4), 2, "along each of their axes"),
        ((12,), True, "only balanced_take"),
        ((12,), 2**63, "too large"),
        ((10**11,), 10**10, "too large"),
        ((12,), np.zeros((11, 2)), "one label for each of its rows"),
        ((3, 4), np.zeros((3, 4)), "one label for each of its rows"),
    ],
)
def test_a_bad_shape_is_refused_before_the_labels_are_read(shape, given, message):
    with pytest.raises(SamplingError, match=message):
        balanced_indices(np.broadcast_to(0, shape), share_chunks=given)

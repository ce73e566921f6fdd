"""Each statistical check runs on the real draw, and on a spoilt one that it must catch."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from dask_sampling import Strata, balanced_indices

LABELS = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [300, 80, 30]))
VALUES = 50 + 30 * LABELS + np.random.default_rng(1).normal(size=410) * (3 + 4 * LABELS)


@pytest.fixture(scope="module")
def draws():
    strata = Strata(LABELS)
    return [strata.draw(120, rng=seed) for seed in range(1000)]


def favouring(selection, preference):
    """Redraw the same counts, taking rows of high ``preference`` more often."""
    rng, indices = np.random.default_rng(selection.seed), selection.indices.copy()
    for label, count in zip(selection.clusters, selection.counts, strict=True):
        rows = np.flatnonzero(label == LABELS)
        chances = preference[rows] / preference[rows].sum()
        indices[selection.labels == label] = rng.choice(rows, count, replace=False, p=chances)
    return replace(selection, indices=indices)


def uniformity(draws):
    """Return each cluster's p-value for "every row is drawn equally often"."""
    hits = np.bincount(np.concatenate(draws), minlength=len(LABELS))
    p_values = []
    for label, size, count in zip(draws[0].clusters, draws[0].sizes, draws[0].counts, strict=True):
        chance = count / size
        variance = len(draws) * chance * (1 - chance) * size / (size - 1)
        score = ((hits[label == LABELS] - len(draws) * chance) ** 2).sum() / variance
        p_values.append(stats.chi2.sf(score, size - 1))
    return np.array(p_values)


def test_rows_are_uniform_within_a_cluster(draws):
    assert ((uniformity(draws) > 0.001) & (uniformity(draws) < 0.999)).all()
    early_rows = np.linspace(1.3, 1, len(LABELS))
    assert uniformity([favouring(draw, early_rows) for draw in draws]).min() < 0.001


def test_neighbouring_rows_are_drawn_independently(draws):
    def neighbours(samples):
        place = np.cumsum(LABELS == 0)
        return np.mean([(np.diff(place[rows[LABELS[rows] == 0]]) == 1).sum() for rows in samples])

    count = draws[0].counts[0]
    expected = pytest.approx(count * (count - 1) / 300, rel=0.03)
    assert neighbours([draw.indices for draw in draws]) == expected
    assert neighbours([np.flatnonzero(LABELS == 0)[start::5] for start in range(5)]) != expected


def test_intervals_cover_the_true_mean_95_times_in_100(draws):
    def coverage(draws):
        estimates = np.array([draw.estimate_mean(VALUES[draw]) for draw in draws])
        return np.mean(abs(estimates[:, 0] - VALUES.mean()) <= 1.96 * estimates[:, 1])

    assert 0.93 <= coverage(draws) <= 0.97
    assert coverage([favouring(draw, VALUES**2) for draw in draws[:300]]) < 0.93
    without_correction = [replace(draw, sizes=draw.sizes * 10**6) for draw in draws]
    assert coverage(without_correction) > 0.97


def test_weights_add_up_to_the_eligible_rows_of_each_cluster():
    where = np.arange(len(LABELS)) % 3 > 0

    def adds_up(selection):
        totals = np.bincount(LABELS[selection], selection.weights, minlength=3)
        return np.allclose(totals, np.bincount(LABELS[where]), rtol=1e-12)

    selection = balanced_indices(LABELS, 40, where=where, rng=0)
    assert adds_up(selection)
    assert not adds_up(replace(selection, indices=np.flatnonzero(where)[:40]))


def test_merging_two_clusters_leaves_anothers_rows_nested():
    def nested(draw, seed):
        before, after = draw(LABELS, seed), draw(np.minimum(LABELS, 1), seed)
        before, after = ({row for row in rows if LABELS[row] == 0} for rows in (before, after))
        assert len(before) != len(after)
        return before < after or after < before

    def ours(labels, seed):
        return balanced_indices(labels, 60, rng=seed)

    def from_one_generator(labels, seed):
        rng, selection = np.random.default_rng(seed), ours(labels, seed)
        pairs = reversed(list(zip(selection.clusters, selection.counts, strict=True)))
        return np.concatenate([rng.permutation(np.flatnonzero(labels == c))[:n] for c, n in pairs])

    assert all(nested(ours, seed) for seed in range(20))
    assert not all(nested(from_one_generator, seed) for seed in range(20))

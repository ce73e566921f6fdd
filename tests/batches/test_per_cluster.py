"""Batches for metric learning, and codes that the caller chooses."""

import itertools
from collections import Counter

import numpy as np
import pytest

from dask_sampling import SamplingError, balanced_indices, iter_batches
from tests.arrays import assert_same


def rows_of(labels, size, count, **options):
    batches = iter_batches(np.arange(len(labels)), labels, size, n_batches=count, rng=0, **options)
    return np.array([rows for rows, _ in batches])


@pytest.mark.parametrize(
    ("k", "in_batch"), [(1, 1), (7, 1), (7, 3), (8, 4), (7, 4), (7, 7), (50, 16)]
)
def test_each_batch_has_different_clusters_with_different_rows_of_each(k, in_batch):
    labels = np.repeat(np.arange(k), 5 + np.arange(k))
    rows = rows_of(labels, 4 * in_batch, 300, per_cluster=4)
    groups = rows.reshape(300, in_batch, 4)
    assert (labels[groups] == labels[groups[..., :1]]).all()
    assert all(len(set(batch)) == 4 * in_batch for batch in rows)
    assert all(len(set(batch)) == in_batch for batch in labels[rows])
    so_far = np.cumsum([np.bincount(each, minlength=k) for each in labels[groups[..., 0]]], axis=0)
    assert np.ptp(so_far, axis=1).max() <= 1
    assert_same(rows_of(labels, 4 * in_batch, 300, per_cluster=4, start_batch=211), rows[211:])


@pytest.mark.parametrize("in_batch", [3, 7])
def test_any_two_clusters_meet_and_any_row_comes_equally_often(in_batch):
    labels = np.arange(70) // 7
    rows = rows_of(labels, 2 * in_batch, 6000, per_cluster=2)
    met = Counter(
        p for each in labels[rows[:, ::2]] for p in itertools.combinations(sorted(each), 2)
    )
    counts, expected = np.array(list(met.values())), 6000 * in_batch * (in_batch - 1) / 90
    assert len(met) == 45
    assert abs(counts - expected).max() < 4 * np.sqrt(expected)
    assert np.ptp(uses := np.bincount(rows.ravel())) < 0.15 * uses.mean()


def test_a_small_cluster_repeats_its_rows_and_ranks_get_other_rows():
    labels = np.repeat([0, 1], [2, 80])
    ranks = [rows_of(labels, 8, 10, per_cluster=4, rank=rank, world_size=2) for rank in (0, 1)]
    assert np.bincount(ranks[0][0])[:2].tolist() == [2, 2]
    assert sorted(row for each in ranks for row in each.ravel() if row > 1) == list(range(2, 82))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_cluster": 5}, "divides batch_size"),
        ({"per_cluster": 0}, "divides batch_size"),
        ({"per_cluster": "min"}, "divides batch_size"),
        ({"per_cluster": 2}, "there are only 3"),
        ({"per_cluster": 4, "strategy": "blend"}, "Leave strategy out"),
        ({"classes": ["a", "b"]}, "'c', which classes does not list"),
        ({"classes": ["a", "b", "c", "a"]}, "twice"),
        ({"classes": {"a", "b", "c"}}, "in the order"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(SamplingError, match=message):
        iter_batches(np.arange(30), list("abc") * 10, 12, **options)


def test_codes_count_the_given_classes():
    torch = pytest.importorskip("torch")
    from dask_sampling.torch import BalancedBatches

    labels, classes = np.array(list("abcd") * 10), ["z", "c", "a", "b"]
    drawn = balanced_indices(labels, per_cluster={"a": 3, "c": 2})
    for given, options in ((labels, {"exclude": "d", "per_cluster": 2}), (drawn, {})):
        dataset = BalancedBatches(np.arange(40), given, 4, classes=classes, **options)
        assert dataset.classes.tolist() == classes
        for rows, codes in torch.utils.data.DataLoader(dataset, batch_size=None):
            assert dataset.classes[codes.numpy()].tolist() == labels[rows.numpy()].tolist()


def test_a_state_of_other_weights_or_groups_is_refused():
    pytest.importorskip("torch")
    from dask_sampling.torch import BalancedBatches

    def dataset(**options):
        return BalancedBatches(np.arange(40), np.arange(40) % 4, 4, rng=0, **options)

    for options in ({"p": np.arange(1, 41)}, {"per_cluster": 2}):
        with pytest.raises(SamplingError, match="cannot resume"):
            dataset(**options).load_state_dict(dataset().state_dict())

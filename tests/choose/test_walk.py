from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_sampling.choose.draw import ClusterIndex
from dask_sampling.choose.priority import stream_key
from dask_sampling.choose.turns import FARTHEST, Turns
from dask_sampling.choose.walk import Walk, ascending
from tests.choose import reference


@given(
    st.lists(st.sampled_from([1, 2, 5, 30, 600]), min_size=1, max_size=4),
    st.lists(st.sampled_from([1, 7, 100, 900]), min_size=1, max_size=5),
    st.integers(1, 3),
)
def test_each_cluster_is_walked_by_priority_on_one_stream_an_epoch(sizes, stretches, world_size):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    weights, rank = np.ones(len(sizes), object), world_size - 1
    walk = Walk(ClusterIndex.of(labels, len(sizes)), weights, 9, 1, rank, world_size)
    edges = pairwise(accumulate(stretches, initial=0))
    rows = np.concatenate([walk.batches(range(*pair)).rows for pair in edges])
    for label, size in enumerate(sizes):
        own, members = rows[labels[rows] == label].tolist(), reference.rows_of(labels, label)
        epochs = range(len(own) * world_size // size + 1)
        steps = [row for epoch in epochs for row in reference.by_priority(members, 9, 3 + epoch)]
        assert own == steps[rank::world_size][: len(own)]


WEIGHTS = st.lists(st.sampled_from([1, 2, 3, 7, 1000, 10**30]), min_size=1, max_size=30)


@given(
    WEIGHTS,
    st.sampled_from([1, 32, 10**40]),
    st.sampled_from([0, 5000, 2**32, FARTHEST]),
    st.integers(1, 400),
)
def test_turns_are_the_same_wherever_the_asking_starts(weights, size, start, first):
    turns = Turns.of(np.array(weights, object), size, stream_key(0, 0))
    pieces = turns.between(start, start + first), turns.between(start + first, start + 500)
    assert np.array_equal(np.hstack(pieces), turns.between(start, start + 500))


@given(WEIGHTS | st.lists(st.integers(50, 200), min_size=2, max_size=12), st.sampled_from([1, 32]))
def test_no_cluster_is_ever_two_turns_from_its_share(weights, size):
    weights = np.array(weights, object)
    cluster, turn = Turns.of(weights, size, stream_key(0, 0)).between(0, 5000)
    taken = np.cumsum(cluster[:, None] == np.arange(len(weights)), axis=0)
    assert np.array_equal(taken[np.arange(5000), cluster], turn + 1)
    assert abs(taken - np.outer(np.arange(1, 5001), weights / weights.sum())).max() < 2


@given(st.integers(0, 40), st.integers(1, 5), st.sampled_from([1, 7, 3000]))
def test_any_batches_are_those_of_one_walk(start, step, size):
    labels = np.repeat([0, 1, 2], [700, 30, 1])
    members, weights = ClusterIndex.of(labels, 3), np.array([5, 2, 1], object)
    walk, numbers = Walk(members, weights, 9, size, 1, 2), range(start, 100, step)
    every = walk.batches(range(100)).rows.reshape(100, size)
    found = walk.batches(numbers)
    assert np.array_equal(found.rows, every[numbers].ravel())
    assert np.array_equal(found.cluster, labels[found.rows])


@given(st.lists(st.integers(0, 300) | st.integers(2**64 - 300, 2**64 - 1), unique=True))
def test_words_that_differ_only_in_their_low_bits_are_put_in_order(words):
    words = np.array(words, np.uint64)
    assert np.array_equal(ascending(words), np.argsort(words))


@pytest.mark.parametrize("stretches", [[10, 300, 20, 2000, 30_000], [1, 640, 1, 19_357, 2]])
def test_a_large_cluster_keeps_its_order_as_more_of_it_is_asked_for(stretches):
    labels = np.zeros(20_000, int)
    walk = Walk(ClusterIndex.of(labels, 1), np.ones(1, object), 9, 1, 0, 1)
    edges = pairwise(accumulate(stretches, initial=0))
    rows = np.concatenate([walk.batches(range(*pair)).rows for pair in edges]).tolist()
    steps = [row for stream in (3, 4) for row in reference.by_priority(range(20_000), 9, stream)]
    assert rows == steps[: len(rows)]

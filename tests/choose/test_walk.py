from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_sampling.choose.draw import Members
from dask_sampling.choose.walk import FARTHEST, Turns, Walk, ascending
from tests.choose import reference


@given(
    st.lists(st.sampled_from([1, 2, 5, 30, 600]), min_size=1, max_size=4),
    st.lists(st.sampled_from([1, 7, 100, 900]), min_size=1, max_size=5),
    st.integers(1, 3),
)
def test_each_cluster_is_walked_by_priority_on_one_stream_an_epoch(sizes, stretches, world_size):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    weights, rank = np.ones(len(sizes), object), world_size - 1
    walk = Walk(Members.of(labels, len(sizes)), weights, 9, rank=rank, world_size=world_size)
    edges = pairwise(accumulate(stretches, initial=0))
    rows = np.concatenate([walk.batches(range(*pair), 1).rows for pair in edges])
    for label, size in enumerate(sizes):
        own, members = rows[label :: len(sizes)].tolist(), reference.rows_of(labels, label)
        epochs = range(len(own) * world_size // size + 1)
        steps = [row for epoch in epochs for row in reference.by_priority(members, 9, 3 + epoch)]
        assert own == steps[rank::world_size][: len(own)]


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=30), st.integers(1, 499))
def test_turns_do_not_depend_on_how_many_are_taken_at_a_time(weights, first):
    turns = Turns(np.array(weights, object))
    pieces = np.concatenate([turns.take(first)[0], turns.take(500 - first)[0]])
    assert np.array_equal(pieces, Turns(np.array(weights, object)).take(500)[0])


def test_many_small_clusters_are_spread_between_a_large_ones_turns():
    cluster, _ = Turns(np.array([1000] + [1] * 1000, object)).take(4000)
    assert (cluster.reshape(-1, 20) == 0).sum(axis=1) == pytest.approx(10, abs=1)


WEIGHTS = st.lists(st.sampled_from([1, 2, 3, 7, 1000, 10**30]), min_size=1, max_size=30)


@given(WEIGHTS, st.sampled_from([0, 5000, 2**32, FARTHEST]), st.integers(0, 400))
def test_seeking_leads_to_where_taking_does(weights, start, further):
    walked, sought = Turns(np.array(weights, object)), Turns(np.array(weights, object))
    walked.seek(start)
    walked.take(further)
    sought.take(3)
    sought.seek(start + further)
    assert np.array_equal(sought.take(100), walked.take(100))


@given(st.integers(0, 40), st.integers(1, 5), st.sampled_from([1, 7, 3000]))
def test_any_batches_are_those_of_one_walk(start, step, size):
    labels = np.repeat([0, 1, 2], [700, 30, 1])
    members, weights = Members.of(labels, 3), np.array([5, 2, 1], object)
    walk, numbers = Walk(members, weights, 9, rank=1, world_size=2), range(start, 100, step)
    every = walk.batches(range(100), size).rows.reshape(100, size)
    found = walk.batches(numbers, size)
    assert np.array_equal(found.rows, every[numbers].ravel())
    assert np.array_equal(found.cluster, labels[found.rows])


@given(st.lists(st.integers(0, 300) | st.integers(2**64 - 300, 2**64 - 1), unique=True))
def test_words_that_differ_only_in_their_low_bits_are_put_in_order(words):
    words = np.array(words, np.uint64)
    assert np.array_equal(ascending(words), np.argsort(words))


@pytest.mark.parametrize("stretches", [[10, 300, 20, 2000, 30_000], [1, 640, 1, 19_357, 2]])
def test_a_large_cluster_keeps_its_order_as_more_of_it_is_asked_for(stretches):
    labels = np.zeros(20_000, int)
    walk = Walk(Members.of(labels, 1), np.ones(1, object), 9, rank=0, world_size=1)
    edges = pairwise(accumulate(stretches, initial=0))
    rows = np.concatenate([walk.batches(range(*pair), 1).rows for pair in edges]).tolist()
    steps = [row for stream in (3, 4) for row in reference.by_priority(range(20_000), 9, stream)]
    assert rows == steps[: len(rows)]

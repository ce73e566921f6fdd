import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_sampling.choose.draw import Members
from dask_sampling.choose.walk import Turns, Walk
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
    rows = np.concatenate([walk.take(count).rows for count in stretches])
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

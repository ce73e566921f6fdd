"""What a seed promises. A literal here may never be changed: users' saved seeds depend on it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_sampling import SamplingError, Strata, balanced_indices, balanced_split
from dask_sampling.choose import draw
from dask_sampling.choose.priority import priorities, stream_key
from tests.choose import reference

LABELS = np.arange(1000) ** 2 % 7 % 3


def test_the_reference_is_splitmix64():
    assert reference.mix(reference.G) == 0xE220A8397B1DCDAF


@pytest.mark.parametrize(
    ("seed", "rows"),
    [
        (0, [201, 392, 436, 542, 697, 700, 826, 869, 956]),
        (42, [4, 105, 172, 245, 315, 380, 384, 725, 813]),
        (2**64 - 1, [182, 291, 477, 627, 644, 664, 681, 886, 959]),
    ],
)
def test_a_seed_draws_these_rows_for_ever(seed, rows):
    assert balanced_indices(LABELS, per_cluster=3, rng=seed).indices.tolist() == rows


def test_a_seed_gives_these_orders_for_ever():
    def drawn(order):
        return balanced_indices(LABELS, per_cluster=3, order=order, rng=42).indices.tolist()

    assert drawn("cluster") == [105, 245, 315, 380, 384, 813, 4, 172, 725]
    assert drawn("shuffle") == [384, 4, 245, 105, 813, 315, 172, 380, 725]


def test_a_seed_gives_this_split_for_ever():
    split = balanced_split(LABELS, {"a": 3, "b": 3}, rng=42)
    assert split["a"].indices.tolist() == [315, 384, 725]
    assert split["b"].indices.tolist() == [172, 245, 380]


def test_a_seed_gives_these_groups_for_ever():
    groups = np.sqrt(np.arange(1000) / 5).astype(int)
    split = balanced_split(LABELS, {"a": 0.6, "b": 0.2, "c": 0.2}, groups=groups, rng=42)
    found = [np.unique(groups[part]).tolist() for part in split.values()]
    assert found == [[0, 1, 3, 4, 5, 7, 8, 11, 13, 14], [2, 6, 10], [9, 12]]
    counted = balanced_split(LABELS, {"a": 6, "b": 3}, groups=groups, rng=42)
    assert counted["a"].indices.tolist() == [4, 172, 315, 380, 384, 663]
    assert counted["b"].indices.tolist() == [413, 725, 813]


def test_a_generator_supplies_its_next_word_as_the_seed():
    rng, words = np.random.default_rng(7), np.random.PCG64(7).random_raw(2).tolist()
    assert [balanced_indices(LABELS, rng=rng).seed for _ in words] == words
    assert words[0] == 11530976094092348043


@pytest.mark.parametrize("rng", [None, np.random.default_rng(0), np.uint8(3)])
def test_the_reported_seed_draws_the_sample_again(rng):
    first = balanced_indices(LABELS, 30, order="shuffle", rng=rng)
    again = balanced_indices(LABELS, 30, order="shuffle", rng=first.seed)
    assert type(first.seed) is int
    assert np.array_equal(first, again)


def test_no_seed_gives_a_fresh_one():
    assert balanced_indices(LABELS).seed != balanced_indices(LABELS).seed


@pytest.mark.parametrize("rng", [-1, 2**64, 1.0, "1", True, np.random.RandomState(0)])
def test_other_seeds_are_refused(rng):
    with pytest.raises(SamplingError, match="rng must"):
        balanced_indices(LABELS, rng=rng)


@pytest.mark.filterwarnings("ignore:N=", "ignore:The sample is empty")
@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=5),
    st.integers(0, 80),
    st.integers(0, 2**64 - 1),
)
def test_each_cluster_takes_its_eligible_rows_of_lowest_priority(sizes, N, seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    where = rng.random(len(labels)) < 0.8
    selection = balanced_indices(labels, N, where=where, order="shuffle", rng=seed)
    eligible = np.where(where, labels, -1)
    rows = [
        row
        for label, count in zip(selection.clusters, selection.counts, strict=True)
        for row in reference.by_priority(reference.rows_of(eligible, label), seed)[:count]
    ]
    assert len(rows) == min(N, where.sum())
    assert selection.indices.tolist() == reference.by_priority(rows, seed, stream=1)
    assert np.array_equal(Strata(labels, where=where).draw(N, order="shuffle", rng=seed), selection)


@pytest.mark.parametrize("start", [0, 2**31 - 5, 2**32 - 5, 2**53 + 1])
def test_priorities_hold_across_slabs_and_at_huge_positions(start):
    rows, key = range(start, start + 40_000), stream_key(5, 0)
    limit = np.array([2**64 // 1000], np.uint64)
    found = draw.sieve_rows(rows, np.zeros(len(rows), np.uint8), key, limit).rows
    found = found[np.argsort(priorities(key, found))].tolist()
    assert len(found) > 10
    assert found == reference.by_priority(rows, 5)[: len(found)]


def test_a_limit_that_lets_too_few_rows_through_is_raised(monkeypatch):
    expected = balanced_indices(LABELS, 60, rng=1)
    monkeypatch.setattr(draw, "_with_margin", lambda counts: counts / 20)
    assert np.array_equal(balanced_indices(LABELS, 60, rng=1), expected)

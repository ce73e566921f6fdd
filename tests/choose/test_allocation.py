from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_sampling import SamplingError, allocate
from tests.choose import reference

any_size = st.integers(0, 12) | st.integers(0, 5000) | st.integers(0, 2**62)
any_sizes = st.lists(any_size, max_size=9)
any_total = st.integers(0, 60) | st.integers(0, 10**4) | st.integers(0, 2**62)
quiet = pytest.mark.filterwarnings("ignore:N=")


@pytest.mark.parametrize(
    ("sizes", "blend", "greedy"),
    [
        ([10, 10, 10], [10, 10, 10], None),
        ([10, 20, 30], [10, 20, 30], None),
        ([100, 100, 100], [100, 100, 100], None),
        ([10, 100, 10000], [10, 100, 890], None),
        ([1, 1, 1000], [1, 1, 998], None),
        ([100, 1000, 10000], [100, 230, 670], [100, 283, 617]),
        ([100, 100000, 100000], [100, 450, 450], [100, 483, 417]),
        ([10000, 100000, 100000], [190, 405, 405], None),
        ([100000] * 3, [334, 333, 333], None),
        ([1000000] * 3, [334, 333, 333], None),
        ([*range(10, 80, 10), 100000], [*range(10, 80, 10), 720], None),
        ([*range(100, 800, 100), 10**7], [62] * 3 + [63] * 4 + [562], [60] + [63] * 6 + [562]),
    ],
)
def test_known_allocations(sizes, blend, greedy):
    assert allocate(sizes).tolist() == blend
    assert allocate(sizes, strategy="greedy").tolist() == (greedy or blend)
    assert allocate(sizes).dtype == np.int64


@quiet
@settings(max_examples=150)
@given(any_sizes, any_total)
def test_named_strategies_equal_exact_arithmetic(sizes, N):
    weights = {"blend": reference.blend(sizes), "equal": [1] * len(sizes), "proportional": sizes}
    for name, weight in weights.items():
        assert allocate(sizes, N, strategy=name).tolist() == reference.water_fill(sizes, N, weight)
    assert allocate(sizes, N, strategy="greedy").tolist() == reference.greedy(sizes, N)


@quiet
@settings(max_examples=150)
@given(st.lists(st.tuples(any_size, st.integers(0, 5) | st.integers(0, 10**30))), any_total)
def test_any_weights_keep_the_total_the_caps_and_the_floor(clusters, N):
    sizes, weights = [size for size, _ in clusters], [weight for _, weight in clusters]
    counts = allocate(sizes, N, strategy=dict(enumerate(weights))).tolist()
    assert counts == reference.water_fill(sizes, N, weights)
    live = [size * (weight > 0) for size, weight in clusters]
    assert sum(counts) == min(N, sum(live))
    least = np.count_nonzero(live) <= N
    assert all(min(least, cap) <= count <= cap for count, cap in zip(counts, live, strict=True))


@pytest.mark.parametrize("pair", [(3, 1), (0.3, 0.1), (0.1 + 0.2, 0.1), (1, Fraction(1, 3))])
def test_float_error_does_not_break_a_tie(pair):
    assert allocate([50, 50], 6, strategy=dict(enumerate(pair))).tolist() == [5, 1]


def test_a_function_gets_the_sizes_and_cannot_change_them():
    def square_root(sizes):
        weights = np.sqrt(sizes)
        sizes[:] = 0
        return weights

    assert allocate([100, 400, 2500], 80, strategy=square_root).tolist() == [10, 20, 50]


@pytest.mark.filterwarnings("error")
def test_an_empty_clusters_weight_is_ignored():
    assert allocate([100, 0, 300], 40, strategy=lambda sizes: 1 / sizes).tolist() == [30, 0, 10]


def test_too_few_rows_for_the_clusters_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="N=2 is less than the number of clusters, 3") as caught:
        assert allocate([5, 5, 0, 5], 2).tolist() == [1, 1, 0, 0]
    assert caught[0].filename == __file__


def test_a_hundred_thousand_clusters_all_get_rows():
    sizes = 10**9 // np.arange(1, 100_001) ** 2 + 1
    counts = allocate(sizes, 1e6)
    assert counts.sum() == 10**6
    assert ((counts >= 1) & (counts <= sizes)).all()


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([5], {"N": -1}, "N must be a whole number"),
        ([5], {"N": 0.5}, "N must be a whole number"),
        ([5], {"N": float("nan")}, "N must be a whole number"),
        ([5], {"N": float("inf")}, "N must be a whole number"),
        ([5], {"N": "3"}, "N must be a whole number"),
        ([5], {"N": True}, "N must be a whole number"),
        ([5, -1], {}, "Got -1"),
        ([5, 1.5], {}, "Got 1.5"),
        ([[5]], {}, "1-D"),
        ([[5], [1, 2]], {}, "1-D"),
        ([5], {"strategy": "equl"}, "Use 'equal'"),
        ([5], {"strategy": "nested"}, "DataFrame"),
        ([5], {"strategy": [1]}, "not list"),
        ([5], {"strategy": {0: -1}}, "not negative"),
        ([5], {"strategy": {0: np.nan}}, "finite"),
        ([5], {"strategy": {0: "1"}}, "no number"),
        ([5], {"strategy": {0: 1, 1: 1}}, "label 1"),
        ([5, 5], {"strategy": {0: 1}}, "no weight for the cluster 1"),
        ([5, 5], {"strategy": np.sum}, "one weight for each"),
    ],
)
def test_bad_arguments_are_named(sizes, options, message):
    with pytest.raises(SamplingError, match=message) as caught:
        allocate(sizes, **options)
    assert isinstance(caught.value, ValueError)

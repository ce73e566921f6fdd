"""Index arrays on their way to a cluster."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_sampling.plan.packed import Indices
from tests.arrays import assert_same

COUNT = 200_000


def arranged(rows, order, rng):
    if order == "cluster":
        return rows[np.argsort(rng.integers(0, 4, len(rows)), kind="stable")]
    return {"row": rows, "reversed": rows[::-1], "shuffle": rng.permutation(rows)}[order]


@given(
    most=st.sampled_from([0, 1, 255, 256, 2**32, 2**63 - 1]),
    count=st.sampled_from([0, 999, 1000, 3001]),
    order=st.sampled_from(["row", "reversed", "cluster", "shuffle"]),
)
def test_any_indices_survive_the_scheduler_and_the_worker(most, count, order):
    rng = np.random.default_rng(count)
    rows = arranged(np.sort(rng.integers(0, most, count, endpoint=True)), order, rng)
    at_scheduler = pickle.loads(pickle.dumps(Indices(rows)))
    assert_same(pickle.loads(pickle.dumps(at_scheduler)).array(), rows)


@pytest.mark.parametrize(
    ("order", "most_bits"), [("row", 5), ("reversed", 5), ("cluster", 7.5), ("shuffle", 22)]
)
def test_a_tenth_of_the_rows_takes_about_the_bits_that_it_must(order, most_bits):
    # Ascending, such a draw holds 4.7 bits a row, and in any order 21.
    rng = np.random.default_rng(0)
    rows = arranged(rng.geometric(0.1, COUNT).cumsum(), order, rng)
    assert len(pickle.dumps(Indices(rows))) * 8 / COUNT < most_bits

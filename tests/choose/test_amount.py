"""Oversampling, and the forms of ``per_cluster``."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from dask_sampling import SamplingError, Strata, balanced_indices
from tests.choose import reference

LABELS = np.random.default_rng(0).permutation(np.repeat(["a", "b", "c"], [200, 7, 30]))


@pytest.mark.parametrize("order", ["row", "cluster", "shuffle"])
@pytest.mark.parametrize("chunk", [None, (16,)])
@pytest.mark.parametrize(
    ("amount", "counts"),
    [
        ({"per_cluster": 60, "oversample": True}, [60, 60, 60]),
        ({"N": 300, "strategy": "equal", "oversample": True}, [100, 100, 100]),
        ({"per_cluster": {"b": 16, "c": 2}, "oversample": True}, [0, 16, 2]),
        ({"per_cluster": {"b": 10**30, "c": 2}}, [0, 7, 2]),
        ({"per_cluster": "min"}, [7, 7, 7]),
    ],
)
def test_a_cluster_goes_round_its_rows_in_the_order_of_the_draw(amount, counts, chunk, order):
    copies = []
    for label, count in zip("abc", counts, strict=True):
        rows = reference.by_priority(reference.rows_of(LABELS, label), 3)
        if chunk:
            rows = reference.by_arrival(LABELS, LABELS.shape, chunk, 3)[label]
        copies += [rows[at % len(rows)] + at // len(rows) * len(LABELS) for at in range(count)]
    expected = {
        "row": sorted(copies, key=lambda copy: copy % len(LABELS)),
        "cluster": sorted(copies, key=lambda at: (LABELS[at % len(LABELS)], at % len(LABELS))),
        "shuffle": reference.by_priority(copies, 3, stream=1),
    }[order]
    for draw in (Strata(LABELS).draw, lambda **options: balanced_indices(LABELS, **options)):
        selection = draw(**amount, order=order, share_chunks=chunk, rng=3)
        assert selection.indices.tolist() == [copy % len(LABELS) for copy in expected]
        assert selection.counts.tolist() == counts
        assert np.array_equal(selection.labels, LABELS[selection])


def test_oversampled_weights_still_add_up_to_each_size():
    selection = balanced_indices(LABELS, 1000, oversample=True, rng=0)
    assert selection.counts.tolist() == [589, 181, 230]
    assert selection.weights[selection.labels == "b"].sum() == pytest.approx(7)


@pytest.mark.parametrize("chunk", [None, 2])
def test_an_estimate_counts_a_repeated_row_once(chunk):
    values, options = np.arange(len(LABELS)) ** 2, {"per_cluster": 45, "share_chunks": chunk}
    repeated = balanced_indices(LABELS, **options, oversample=True, order="shuffle", rng=0)
    once = balanced_indices(LABELS, **options, rng=0)
    assert max(Counter(repeated).values()) == 7
    assert repeated.estimate_mean(values[repeated]) == pytest.approx(
        once.estimate_mean(values[once])
    )


def test_min_and_a_mapping_look_only_at_the_chosen_clusters():
    assert balanced_indices(LABELS, per_cluster="min", exclude="b").counts.tolist() == [30, 30]
    assert balanced_indices(LABELS, per_cluster="min", clusters="a").counts.tolist() == [200]
    wanted = pd.Series({"a": 1, "b": 2, "c": 3})
    assert balanced_indices(LABELS, per_cluster=wanted, clusters=["c"]).counts.tolist() == [3]


@pytest.mark.parametrize("amount", [{"per_cluster": "min"}, {"per_cluster": 5}, {"N": 5}])
def test_nothing_to_repeat_gives_an_empty_sample(amount):
    with pytest.warns(UserWarning, match="sample is empty"):
        selection = balanced_indices([1], exclude=1, oversample=True, share_chunks=4, **amount)
    assert not len(selection)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_cluster": {"d": 1}}, "No eligible row has the label 'd'"),
        ({"per_cluster": {"a": -1}}, r"per_cluster\['a'\] must be a whole number"),
        ({"per_cluster": "max"}, 'or "min"'),
        ({"oversample": 3}, "True or False"),
        ({"oversample": True, "strategy": "greedy"}, "cannot go with oversample=True"),
        ({"oversample": True, "N": 10**11}, "at most 1,000,000,000 rows"),
        ({"oversample": True, "per_cluster": {"a": 10**11}}, "Lower per_cluster"),
        ({"oversample": True, "per_cluster": 10**9}, "not 3,000,000,000"),
    ],
)
def test_a_bad_amount_is_refused(options, message):
    with pytest.raises(SamplingError, match=message):
        balanced_indices(LABELS, **options)

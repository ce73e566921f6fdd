import itertools
import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest

from dask_sampling import SamplingError, balanced_indices, balanced_split
from tests.choose import reference

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LABELS = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [900, 90, 30]))
PATIENTS = np.random.default_rng(1).integers(40, size=len(LABELS))


def counts(split):
    return {name: part.counts.tolist() for name, part in split.items()}


def assert_apart(split, ids):
    for one, other in itertools.combinations(split.values(), 2):
        assert not set(ids[one.indices]) & set(ids[other.indices])


def test_parts_take_each_clusters_rows_in_order_of_priority():
    split = balanced_split(LABELS, {"test": 30, "train": 60}, strategy="equal", rng=4)
    assert list(split) == ["test", "train"]
    assert np.array_equal(split["test"], balanced_indices(LABELS, 30, strategy="equal", rng=4))
    ranked = [reference.by_priority(reference.rows_of(LABELS, label), 4) for label in range(3)]
    assert list(split["train"]) == sorted(row for rows in ranked for row in rows[10:30])
    assert split["train"].weights.sum() == pytest.approx(len(LABELS))


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"a": 0.7, "b": 0.2, "c": 0.1}, [[630, 63, 21], [180, 18, 6], [90, 9, 3]]),
        ({"a": 1 / 3, "b": 1 / 3, "c": 1 / 3}, [[300, 30, 10]] * 3),
        ({"a": np.float32(0.8), "b": 1 - 0.8}, [[720, 72, 24], [180, 18, 6]]),
        ({"a": 0.999, "b": 0.001}, [[899, 89, 29], [1, 1, 1]]),
        ({"a": 0.1, "c": 0.1}, [[90, 9, 3], [90, 9, 3]]),
        ({"b": 1.0, "a": 3}, [[899, 89, 29], [1, 1, 1]]),
        ({"a": 3, "b": 1.0}, [[1, 1, 1], [899, 89, 29]]),
    ],
)
def test_fractions_are_of_each_cluster_and_lose_no_row_to_rounding(parts, expected):
    split = balanced_split(LABELS, parts, rng=0)
    assert list(counts(split).values()) == expected
    assert_apart(split, np.arange(len(LABELS)))


def test_the_options_of_a_draw_apply_to_every_part():
    where = np.arange(len(LABELS)) % 2 == 0
    options = {"clusters": [1, 2], "exclude": 0, "where": where, "order": "cluster", "rng": 0}
    for groups in (None, PATIENTS):
        for part in balanced_split(LABELS, {"a": 12, "b": 8}, groups=groups, **options).values():
            assert where[part].all()
            assert LABELS[part].tolist() == np.repeat([1, 2], part.counts).tolist()


def test_parts_that_ask_for_more_than_there_is_fall_short_alike_with_a_warning():
    with pytest.warns(UserWarning, match="of the [56]00 rows asked for"):
        split = balanced_split(LABELS, {"a": 600, "b": 500}, rng=0)
    assert len(split["a"]) + len(split["b"]) == len(LABELS)
    assert len(split["a"]) == pytest.approx(1020 * 6 / 11, abs=3)


@pytest.mark.parametrize("strategy", ["blend", "proportional", "greedy"])
def test_counts_are_met_on_a_long_tail_of_single_rows(strategy):
    labels = np.repeat(np.arange(300), (20_000 / np.arange(1, 301) ** 1.8).astype(int).clip(1))
    with pytest.warns(UserWarning, match="no row of the clusters"):
        split = balanced_split(labels, {"train": 1000, "test": 300}, strategy=strategy, rng=0)
    assert [len(part) for part in split.values()] == [1000, 300]


@pytest.mark.parametrize("step", [1, -1])
def test_a_fraction_beside_a_count_keeps_its_share_of_a_small_cluster(step):
    parts = dict([("test", 0.2), ("train", 300)][::step])
    split = balanced_split(LABELS, parts, strategy="equal", rng=0)
    assert counts(split) == {"test": [180, 18, 6], "train": [204, 72, 24]}


def test_groups_that_meet_the_fractions_are_not_dealt_again():
    rng = np.random.default_rng(25)
    labels, groups = rng.integers(10, size=100), rng.integers(50, size=100)
    assert len(balanced_split(labels, {"a": 0.5, "b": 0.5}, groups=groups, rng=0)["a"]) == 50


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("parts", "rare"),
    [
        ({"train": 400, "test": 100}, {"train": 16, "test": 4}),
        ({"train": 200, "val": 100, "test": 100}, {"train": 10, "val": 5, "test": 5}),
        ({"train": 900, "test": 4}, {"train": 19, "test": 1}),
        ({"train": 1.0, "test": 160}, {"train": 4, "test": 16}),
    ],
)
def test_a_small_cluster_is_shared_as_the_parts_ask_in_whatever_order(parts, rare, step):
    labels, parts = np.repeat([0, 1], [1000, 20]), dict(list(parts.items())[::step])
    split = balanced_split(labels, parts, strategy="equal", rng=0)
    assert {name: part.counts[1] for name, part in split.items()} == rare
    assert all(len(split[name]) == count for name, count in parts.items() if count > 1)
    assert_apart(split, np.arange(len(labels)))


@pytest.mark.parametrize("seed", range(5))
def test_no_group_lies_in_two_parts_and_counts_are_met(seed):
    split = balanced_split(LABELS, {"a": 500, "b": 100, "c": 100}, groups=PATIENTS, rng=seed)
    assert_apart(split, PATIENTS)
    assert [len(part) for part in split.values()] == [500, 100, 100]
    assert all(part.counts.all() for part in split.values())


def test_fractions_that_sum_to_one_use_every_group_and_vary_with_the_seed():
    tested = set()
    for seed in range(10):
        split = balanced_split(LABELS, {"train": 0.8, "test": 0.2}, groups=PATIENTS, rng=seed)
        assert_apart(split, PATIENTS)
        assert len(split["train"]) + len(split["test"]) == len(LABELS)
        assert abs(len(split["test"]) - 204) < 20
        tested.add(frozenset(PATIENTS[split["test"]]))
    assert len(tested) == 10


def test_fractions_that_leave_rows_over_are_met_exactly():
    split = balanced_split(LABELS, {"a": 0.5, "b": 0.1}, groups=PATIENTS, rng=0)
    assert counts(split) == {"a": [450, 45, 15], "b": [90, 9, 3]}


def test_groups_that_each_have_one_label_are_shared_out_label_by_label():
    groups = np.arange(3000) // 5
    labels = groups // 10
    split = balanced_split(labels, {"a": 0.8, "b": 0.1, "c": 0.1}, groups=groups, rng=0)
    assert counts(split) == {"a": [40] * 60, "b": [5] * 60, "c": [5] * 60}


def is_possible(table, wanted):
    """Try every way of giving the groups, the table's rows, to the parts."""
    ways = np.array(list(itertools.product(range(len(wanted)), repeat=len(table))))
    held = np.stack([(ways == part) @ table for part in range(len(wanted))], axis=1)
    return ((held > 0).all(axis=(1, 2)) & (held.sum(axis=2) >= wanted).all(axis=1)).any()


@pytest.mark.parametrize("search_only", [False, True])
def test_counts_and_clusters_are_met_whenever_some_assignment_meets_them(monkeypatch, search_only):
    if search_only:
        monkeypatch.setattr("dask_sampling.choose.groups._MOST_ASSIGNMENTS", 0)
    rng, outcomes = np.random.default_rng(0), []
    for seed in range(10 if search_only else 60):
        table = rng.integers(1, 30, (7, 3)) * (rng.random((7, 3)) < 0.7)
        wanted = (np.array([0.5, 0.25, 0.15]) * table.sum()).astype(int)
        groups, labels = np.divmod(np.repeat(np.arange(21), table.ravel()), 3)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            parts = dict(zip("abc", wanted, strict=True))
            split = balanced_split(labels, parts, groups=groups, rng=seed)
        assert_apart(split, groups)
        met = all(len(split[name]) == parts[name] and split[name].counts.all() for name in parts)
        assert met == is_possible(table, wanted) == (not caught)
        outcomes.append(met)
    assert set(outcomes) == {True, False}


def test_a_cluster_within_one_group_gets_a_warning():
    groups = np.where(LABELS == 2, 0, PATIENTS)
    with pytest.warns(UserWarning, match="'test' has no row of the cluster 2. The groups"):
        split = balanced_split(LABELS, {"train": 0.8, "test": 0.2}, groups=groups, rng=0)
    assert_apart(split, groups)


def test_groups_too_few_for_the_fractions_get_a_warning():
    with pytest.warns(UserWarning, match="too few or too uneven"):
        balanced_split(LABELS, {"train": 0.9, "test": 0.1}, groups=PATIENTS % 2, rng=0)


@pytest.mark.parametrize(
    "groups",
    [
        [f"p{patient:02}" for patient in PATIENTS],
        pd.Series(PATIENTS * 1000 - 7, dtype="category"),
        pd.DataFrame({"site": PATIENTS // 10, "bed": PATIENTS % 10}),
        da.from_array(PATIENTS[:, None], chunks=400),
    ],
    ids=lambda groups: type(groups).__name__,
)
def test_groups_in_any_container_give_the_same_split(groups):
    expected = balanced_split(LABELS, {"a": 0.5, "b": 0.5}, groups=PATIENTS, rng=0)
    split = balanced_split(LABELS, {"a": 0.5, "b": 0.5}, groups=groups, rng=0)
    assert np.array_equal(split["b"], expected["b"])


def test_rows_with_no_group_are_left_out():
    groups = np.where(PATIENTS == 0, np.nan, PATIENTS)
    with pytest.warns(UserWarning, match=f"{(PATIENTS == 0).sum()} of .* have a missing group"):
        split = balanced_split(LABELS, {"a": 0.5, "b": 0.5}, groups=groups, rng=0)
    assert sorted([*split["a"], *split["b"]]) == np.flatnonzero(PATIENTS).tolist()
    assert split["a"].sizes.sum() == np.count_nonzero(PATIENTS)


@pytest.mark.parametrize("groups", [None, PATIENTS])
def test_a_split_of_no_eligible_rows_is_refused(groups):
    with pytest.raises(SamplingError, match="no row is eligible"):
        balanced_split(LABELS, {"a": 0.5, "b": 0.5}, groups=groups, where=LABELS > 9)


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ({}, {}, "parts must map"),
        ([0.8, 0.2], {}, "parts must map"),
        ({"a": 0.8, "b": 0.3}, {}, "sum to 1.1"),
        ({"a": 1.5}, {}, r"parts\['a'\]"),
        ({"a": -1}, {}, r"parts\['a'\]"),
        ({"a": 5, "b": 0}, {}, r"parts\['b'\]"),
        ({"a": 0.9, "b": 0.1}, {"where": np.arange(1020) == 0}, "'b' would be empty"),
        ({"a": 0.8, "b": 0.2}, {"groups": np.zeros(1020)}, "'b' would be empty.*too few groups"),
        ({"a": "all"}, {}, r"parts\['a'\]"),
        ({"a": 0.5}, {"strategy": "equal"}, "no effect"),
        ({"a": 5}, {"groups": [1, 2]}, r"groups has shape \(2,\)"),
        ({"a": 5}, {"groups": "patient"}, "groups must have one entry"),
    ],
)
def test_bad_parts_and_groups_are_named(parts, options, message):
    with pytest.raises(SamplingError, match=message):
        balanced_split(LABELS, parts, **options)


@pytest.mark.parametrize("groups", [None, np.arange(2000) % 100])
def test_a_fraction_that_a_count_cuts_short_is_reported(groups):
    labels, parts = np.repeat([0, 1], 1000), {"test": 300, "train": 0.8, "val": 0.2}
    with pytest.warns(UserWarning, match="where its fraction would give .* with a count|asked for"):
        split = balanced_split(labels, parts, groups=groups, rng=1)
    assert len(split["val"]) == pytest.approx(400 * 2000 / 2300 if groups is None else 340, abs=2)

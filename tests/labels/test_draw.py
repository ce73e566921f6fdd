from datetime import date

import numpy as np
import pandas as pd
import pytest

from dask_sampling import SamplingError, Strata, balanced_indices

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES = np.repeat(["B cell", "T cell", "monocyte", "noise"], [100, 1500, 20, 380])
LABELS = np.random.default_rng(0).permutation(NAMES)
TABLE = pd.DataFrame({"site": ["x"] * 300 + ["y"] * 100, "kind": [1, 2, 3] * 100 + [1] * 100})


def counts(selection):
    return dict(zip(selection.clusters.tolist(), selection.counts.tolist(), strict=True))


def test_the_default_is_a_thousand_ascending_rows():
    indices = balanced_indices(LABELS).indices
    assert len(indices) == 1000
    assert (np.diff(indices) > 0).all()


@pytest.mark.parametrize("amount", [{"N": 10**30}, {"per_cluster": 10**30}])
def test_more_than_there_is_gives_all_rows(amount):
    assert np.array_equal(balanced_indices(LABELS, **amount), np.arange(2000))


@pytest.mark.parametrize("amount", [{"N": 0}, {"per_cluster": 0}])
def test_no_rows_may_be_asked_for(amount):
    assert balanced_indices(LABELS, **amount).counts.tolist() == [0, 0, 0, 0]


def test_per_cluster_takes_up_to_that_many():
    assert balanced_indices(LABELS, per_cluster=50).counts.tolist() == [50, 50, 20, 50]


def test_fewer_rows_than_clusters_warns():
    with pytest.warns(UserWarning, match="N=2 is less than the number of clusters, 4"):
        assert len(balanced_indices(LABELS, 2)) == 2


def test_clusters_and_exclude_narrow_the_draw_and_keep_original_positions():
    named = balanced_indices(LABELS, 60, clusters=["monocyte", "B cell", "B cell"], rng=0)
    others = balanced_indices(LABELS, 60, exclude={"T cell", "noise", "absent"}, rng=0)
    assert counts(named) == counts(others) == {"B cell": 40, "monocyte": 20}
    assert np.array_equal(named, others)
    assert np.array_equal(LABELS[named], named.labels)


def test_minus_one_is_a_label_unless_excluded():
    assert counts(balanced_indices([-1, -1, 0])) == {-1: 2, 0: 1}
    assert counts(balanced_indices([-1, -1, 0], exclude=-1)) == {0: 1}
    assert counts(balanced_indices([-1, -1, 0], exclude=0)) == {-1: 2}


@pytest.mark.parametrize(
    ("labels", "name"),
    [
        (np.array([b"a", "é".encode()]), "é"),
        (np.array(["a", "bc"]), b"bc"),
        (np.float32([0, -9999.9]), -9999.9),
        (np.float32([0, 2]), 2),
        (np.uint8([0, 2]), 2.0),
        (np.array(["2020", "2021"], "M8[ns]"), "2021-01-01"),
        (pd.DataFrame({"a": [b"x", b"x"], "b": [1, 2]}), ("x", 2)),
    ],
)
def test_a_label_is_named_as_people_write_it(labels, name):
    assert balanced_indices(labels, clusters=name).indices.tolist() == [1]
    assert balanced_indices(labels, exclude=[name]).indices.tolist() == [0]


@pytest.mark.parametrize(
    ("labels", "name"),
    [
        ([-1, 0], "-1"),
        (["-1", "0"], -1),
        ([-1.0, 0.5], "-1"),
        (["-1.0", "a"], -1),
        ([True], "true"),
        (np.float32([0.1, 1]), "0.1"),
    ],
)
def test_excluding_a_label_in_another_type_is_refused(labels, name):
    with pytest.raises(SamplingError, match="would stay in"):
        balanced_indices(labels, exclude=name)


@pytest.mark.parametrize(
    ("labels", "name", "listed"),
    [
        (LABELS, "Monocytes", "are: 'monocyte', "),
        (np.arange(200) // 2 * 10, 501, r"are: 500, 510, 490, .* and 90 more"),
        ([f"id{n // 2}" for n in range(12_000)], "id4000x", r"are: 'id4000', .* 6,000 in all"),
    ],
)
def test_an_unknown_cluster_lists_the_real_ones_nearest_first(labels, name, listed):
    with pytest.raises(KeyError, match=listed):
        balanced_indices(labels, clusters=[name])


def test_a_mapping_weighs_by_label():
    weights = {"noise": 0, "T cell": 3, "B cell": 1, "monocyte": 1}
    assert balanced_indices(LABELS, 50, strategy=weights).counts.tolist() == [10, 30, 10, 0]
    narrowed = balanced_indices(LABELS, 40, strategy=pd.Series(weights), exclude="monocyte")
    assert counts(narrowed) == {"B cell": 10, "T cell": 30, "noise": 0}


def test_a_weight_for_no_cluster_warns():
    with pytest.warns(UserWarning, match="weight for 'z'"):
        balanced_indices(["a"], strategy={"a": 1, "z": 1})


def test_a_function_weighs_the_sizes_of_the_chosen_clusters():
    selection = balanced_indices(
        LABELS, 12, strategy=lambda sizes: 1 / sizes, clusters=["monocyte", "B cell"]
    )
    assert counts(selection) == {"B cell": 2, "monocyte": 10}


def test_nested_is_equal_over_each_column_in_turn():
    nested = balanced_indices(TABLE, 60, strategy="nested")
    assert counts(nested) == {("x", 1): 10, ("x", 2): 10, ("x", 3): 10, ("y", 1): 30}
    assert nested.labels.tolist() == list(TABLE.iloc[nested.indices].itertuples(index=False))
    assert balanced_indices(TABLE, 60, strategy="equal").counts.tolist() == [15] * 4
    assert balanced_indices(TABLE["site"], 60, strategy="nested").counts.tolist() == [30, 30]
    assert "x / 1" in repr(nested)


def test_strata_give_the_same_rows_as_a_single_draw():
    eligible = {"exclude": "noise", "where": np.arange(2000) % 5 > 0}
    options = {"clusters": ["T cell", "monocyte"], "strategy": "greedy", "order": "shuffle"}
    strata = Strata(LABELS, **eligible)
    expected = balanced_indices(LABELS, 90, **eligible, **options, rng=1)
    assert np.array_equal(strata.draw(90, **options, rng=1), expected)
    assert np.array_equal(balanced_indices(strata, 90, **options, rng=1), expected)
    assert not np.array_equal(strata.draw(90, **options, rng=2), expected)
    assert strata.clusters.tolist() == ["B cell", "T cell", "monocyte"]
    assert strata.sizes[1:].tolist() == expected.sizes.tolist()
    with pytest.raises(SamplingError, match=r"to Strata\("):
        balanced_indices(strata, exclude="B cell")


def test_the_callers_arrays_are_neither_changed_nor_kept():
    labels, where = np.uint8([0, 0, 1, 1]), np.array([True, False, True, True])
    strata = Strata(labels, where=where)
    assert labels.tolist() == [0, 0, 1, 1]
    labels[:], where[:] = 5, False
    assert strata.draw().labels.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"N": 5, "per_cluster": 5}, "not both"),
        ({"N": 0.1}, "N must be a whole number"),
        ({"per_cluster": -1}, "per_cluster must be a whole number"),
        ({"per_cluster": 5, "strategy": "proportional"}, "no effect"),
        ({"order": "random"}, "order must be"),
        ({"clusters": "noise", "exclude": "noise"}, "both clusters and exclude"),
        ({"clusters": [["noise"]]}, "not a label"),
        ({"strategy": {"B cell": 1, "noise": 1}}, "no weight for the cluster 'T cell' or 1 more"),
        ({"where": [True]}, r"where has shape \(1,\), but labels has shape \(2000,\)"),
        ({"where": np.arange(2000)}, "boolean mask"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(SamplingError, match=message):
        balanced_indices(LABELS, **options)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_float_in_a_tuple_finds_its_label_at_any_width(dtype):
    labels = np.array([(0.1, "a"), (1.0, "a")], [("dose", dtype), ("site", "U1")])
    assert balanced_indices(labels, exclude=[(0.1, "a"), (1.0001, "a")]).indices.tolist() == [1]


@pytest.mark.parametrize(
    "day",
    [
        date(2020, 1, 1),
        pd.Timestamp("2020"),
        *(np.datetime64("2020", unit) for unit in ("D", "ns")),
    ],
    ids=repr,
)
def test_a_time_finds_its_label_in_any_spelling(day):
    days = [date(2020, 1, 1), date(2020, 1, 2)]
    table = pd.DataFrame({"day": np.array(days, "M8[ns]"), "site": "a"})
    assert balanced_indices(days, exclude=[day]).indices.tolist() == [1]
    assert balanced_indices(table, exclude=[(day, "a")]).indices.tolist() == [1]


def test_a_field_that_holds_arrays_is_refused_by_name():
    with pytest.raises(SamplingError, match="field 'xy' holds an array"):
        balanced_indices(np.zeros(4, [("kind", "i4"), ("xy", "i4", 2)]))


def test_measurements_that_sometimes_repeat_look_continuous():
    with pytest.warns(UserWarning, match="continuous: 626 distinct values among 700 rows"):
        balanced_indices(np.arange(700) % 626 / 7)

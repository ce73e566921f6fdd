import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score

from dask_sampling import SamplingError, balanced_folds, balanced_indices, read_labels
from tests.arrays import assert_same

RNG = np.random.default_rng(0)
LABELS = RNG.permutation(np.repeat([0, 1, 2], [403, 88, 12]))
GROUPS = RNG.integers(40, size=503)
X = RNG.normal(np.eye(3)[LABELS] * 2)


@pytest.mark.parametrize("k", [2, 5, 7])
def test_the_tests_cover_each_eligible_row_once_with_their_shares(k):
    where = np.arange(503) > 20
    folds = balanced_folds(LABELS, k, where=where, rng=0)
    assert_same(np.sort(np.concatenate([test for _, test in folds])), np.flatnonzero(where))
    assert np.ptp([len(test) for _, test in folds]) <= 1
    for train, test in folds:
        assert_same(train.indices, np.setdiff1d(np.flatnonzero(where), test))
        assert_same(train.labels, LABELS[train])
        assert (abs(test.counts - test.sizes / k) < 1).all()
        assert train.weights.sum() == pytest.approx(where.sum())


def test_a_row_is_as_likely_to_be_in_any_fold():
    labels, first = np.arange(21) // 7, np.zeros(21)
    for seed in range(600):
        first[balanced_folds(labels, 3, rng=seed)[0][1]] += 1
    assert (abs(first - 200) < 4 * np.sqrt(600 * 2 / 9)).all()


def test_a_group_is_in_one_test_and_in_none_of_its_training_rows():
    frame = pd.DataFrame({"y": LABELS, "patient": GROUPS})
    folds = balanced_folds("y", 4, groups="patient", data=frame, rng=0)
    assert_same(np.sort(np.concatenate([test for _, test in folds])), np.arange(503))
    for train, test in folds:
        assert not set(GROUPS[train]) & set(GROUPS[test])
        assert len(train) + len(test) == 503
        assert test.counts.all()


def test_a_draw_from_a_fold_does_not_reuse_its_priorities():
    train = balanced_folds(LABELS, 2, rng=0)[0][0]
    by_mask = balanced_indices(LABELS, 30, where=np.isin(np.arange(503), train), rng=0)
    assert set(balanced_indices(LABELS, 30, where=[train], rng=0)) != set(by_mask)


@pytest.mark.parametrize("hold", [np.asarray, pd.DataFrame, scipy.sparse.csr_matrix])
def test_the_folds_work_in_scikit_learn(hold):
    folds = balanced_folds(LABELS, 3, groups=GROUPS, rng=0)
    plain = [(train.indices, test.indices) for train, test in folds]
    model, weights = LogisticRegression(), RNG.random(503)
    ours, theirs = (
        GridSearchCV(model, {"C": [0.01, 1]}, cv=cv).fit(hold(X), LABELS, sample_weight=weights)
        for cv in (folds, plain)
    )
    assert_same(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    for validate in (cross_val_score, cross_val_predict):
        assert_same(*(validate(model, hold(X), pd.Series(LABELS), cv=cv) for cv in (folds, plain)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 1}, "k must"),
        ({"k": 2000}, "at most 1000"),
        ({"groups": GROUPS % 3}, "too few groups"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(SamplingError, match=message):
        balanced_folds(LABELS, **options)


def test_a_selection_as_a_table():
    drawn = balanced_indices(LABELS, 30, order="shuffle", rng=0)
    expected = pd.DataFrame({"row": drawn.indices, "label": drawn.labels, "weight": drawn.weights})
    pd.testing.assert_frame_equal(drawn.to_frame(), expected)
    assert list(balanced_indices(pd.Series(LABELS), 3).to_frame()) == list(expected)


@pytest.mark.parametrize("count", [503, 20_000])
def test_the_table_has_the_names_of_the_rows(count, tmp_path):
    names = pd.Index([f"cell{row}" for row in range(count)], name="label")
    frame = pd.DataFrame({"y": np.resize(LABELS, count)}, names)
    options = {"per_cluster": 20, "oversample": True, "order": "shuffle"}
    table = balanced_indices(frame["y"], **options).to_frame()
    assert table["label_"].tolist() == names[table["row"]].tolist()
    frame.to_parquet(path := tmp_path / "t.parquet")
    for drawn in (balanced_indices("y", data=path), balanced_indices(read_labels(path, "y"))):
        assert drawn.to_frame()["name"].tolist() == names[drawn.indices].tolist()


def test_the_table_has_the_coordinates_of_pixels():
    coords = {"y": np.arange(20) * -30.0, "x": np.arange(25) * 30.0 + 5}
    cover = xr.DataArray(LABELS[:500].reshape(20, 25), coords)
    table = balanced_indices(cover, 40, order="shuffle").to_frame()
    assert list(table) == ["row", "label", "weight", "y", "x"]
    points = cover.sel(y=xr.DataArray(table["y"]), x=xr.DataArray(table["x"]))
    assert points.values.tolist() == table["label"].tolist()

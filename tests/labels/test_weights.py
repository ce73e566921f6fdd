"""Draws and batches with a weight for each row."""

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

from dask_sampling import (
    SamplingError,
    Strata,
    balanced_indices,
    balanced_take,
    iter_batches,
    open_array,
    save_sample,
)
from tests.arrays import assert_same
from tests.choose import reference

RNG = np.random.default_rng(0)
LABELS = RNG.choice(3, 3000, p=[0.9, 0.09, 0.01])
P = np.where(RNG.random(3000) < 0.1, 0, RNG.lognormal(0, 2, 3000)).astype("f4")
KEPT = RNG.random(3000) < 0.8


def by_formula(labels, p, counts, seed):
    """Return the rows and the weights that the manual gives."""
    priority = np.array([reference.priority(seed, 0, row) for row in range(len(p))], np.uint64)
    weights = {}
    for label, count in enumerate(counts):
        rows = np.flatnonzero((labels == label) & (p > 0))
        own = p[rows].astype(float)
        keys = -np.log1p(-((priority[rows] >> np.uint64(11)) / 2**53)) / own
        order = np.lexsort((priority[rows], keys))
        inverse = 1 / -np.expm1(-own[order[:count]] * np.append(keys[order], np.inf)[count])
        weights |= dict(zip(rows[order], inverse / inverse.sum() * len(rows), strict=False))
    return np.array(sorted(weights)), np.array([weights[row] for row in sorted(weights)])


@pytest.mark.parametrize("p", [P, P.astype(float) ** 20, P > 1, np.ceil(P).astype(int)])
@pytest.mark.parametrize("N", [3, 90, 2000])
def test_the_rows_and_weights_are_those_of_the_formula(p, N):
    found = balanced_indices(LABELS, N, p=p, rng=5)
    assert_same(found.counts, balanced_indices(LABELS, N, where=p > 0, rng=5).counts)
    rows, weights = by_formula(LABELS, p, found.counts, 5)
    assert_same(found.indices, rows)
    np.testing.assert_allclose(found.weights, weights, rtol=1e-12)


def test_equal_weights_give_the_ordinary_draw():
    found, ordinary = (balanced_indices(LABELS, 90, p=p, rng=0) for p in (np.full(3000, 0.3), None))
    assert_same(found.indices, ordinary.indices)
    np.testing.assert_allclose(found.weights, ordinary.weights)


def stored(path, values):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, chunks=(700,), compression="gzip")
    return path


HOLDERS = {
    "numpy": lambda path, values: values,
    "list": lambda path, values: values.tolist(),
    "nullable": lambda path, values: pd.Series(values).convert_dtypes(),
    "arrow": lambda path, values: pa.array(values),
    "h5py": lambda path, values: h5py.File(stored(path, values))["x"],
    "opened": lambda path, values: open_array(stored(path, values), chunks=900),
    "computed": lambda path, values: da.from_array(values, 1100) + 0,
    "xarray": lambda path, values: xr.DataArray(values, dims="row").chunk(1300),
}


@pytest.mark.parametrize("weights", HOLDERS)
@pytest.mark.parametrize("labels", ["numpy", "opened", "computed"])
@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
def test_every_container_gives_the_same_rows(labels, weights, scheduler, tmp_path, request):
    if scheduler == "cluster":
        request.getfixturevalue("cluster")
    expected = balanced_indices(LABELS, 90, p=P * KEPT, rng=0)
    given = HOLDERS[labels](tmp_path / "labels", LABELS)
    p = HOLDERS[weights](tmp_path / "p", P)
    where = da.from_array(KEPT, 800) if scheduler == "threads" else KEPT
    strata = Strata(given, p=p, where=where)
    for found in (balanced_indices(given, 90, p=p, where=where, rng=0), strata.draw(90, rng=0)):
        assert_same(found.indices, expected.indices)
        assert_same(found.weights, expected.weights)


def test_blocks_of_a_long_array_give_the_rows_of_the_whole():
    p = np.random.default_rng(1).random(2_500_000) ** 30
    keys = [balanced_indices(None, 500, p=each, rng=0) for each in (p, da.from_array(p, 300_000))]
    assert_same(keys[0].indices, keys[1].indices)
    assert_same(Strata(None, p=p).draw(500, rng=0).weights, keys[0].weights)
    assert (keys[0].clusters.tolist(), keys[0].sizes.tolist()) == ([0], [np.count_nonzero(p)])


def test_rows_are_included_as_often_as_by_numpy():
    p, trials = np.array([30, 9, 9, 4, 2, 1, 1, 0.3, 0]), 3000
    strata, rng = Strata(np.repeat([0, 1], 9), p=np.tile(p, 2)), np.random.default_rng(0)
    drawn = [strata.draw(per_cluster=3, rng=seed).indices for seed in range(trials)]
    ours = np.bincount(np.ravel(drawn), minlength=18) / trials
    theirs = [rng.choice(9, 3, replace=False, p=p / p.sum()) for _ in range(10 * trials)]
    chance = np.tile(np.bincount(np.ravel(theirs), minlength=9) / (10 * trials), 2)
    assert (abs(ours - chance) <= 4 * np.sqrt(1.1 * chance * (1 - chance) / trials)).all()


@pytest.mark.filterwarnings("ignore:The standard error is NaN")
def test_weighted_means_are_right_where_plain_ones_are_not():
    p = RNG.uniform(1, 5, 3000)
    values, strata = p + 10 * LABELS, Strata(LABELS, p=p)
    draws = [strata.draw(300, order="shuffle", rng=seed) for seed in range(300)]
    means = [each.estimate_mean(values[each]).mean for each in draws]
    assert abs(np.mean(means) - values.mean()) < 4 * np.std(means) / np.sqrt(300)
    unweighted = np.mean([values[each][each.labels == 0].mean() for each in draws])
    assert unweighted > values[LABELS == 0].mean() + 0.3


def test_an_estimate_has_no_error_bar_and_says_so():
    drawn = balanced_indices(LABELS, 90, p=P, rng=0)
    with pytest.warns(UserWarning, match="drawn with p"):
        mean, error = drawn.estimate_mean(np.c_[drawn.labels, drawn.labels], clusters=[1])
    assert mean == pytest.approx([1, 1])
    assert np.isnan(error).all()


def test_weights_stay_beside_their_rows_in_a_saved_sample(tmp_path):
    drawn = balanced_indices(LABELS, 90, p=P, order="shuffle", rng=0)
    save_sample(tmp_path / "s.npz", P, drawn)
    with np.load(tmp_path / "s.npz") as saved:
        assert_same(saved["weights"], balanced_indices(LABELS, 90, p=P, rng=0).weights)


@pytest.mark.parametrize("bad", [-1, np.inf, np.nan, None])
@pytest.mark.parametrize("holder", ["list", "arrow", "computed"])
def test_a_bad_weight_names_its_row(bad, holder):
    p = np.where(np.arange(3000) == 2345, bad, P.astype(float))
    given = HOLDERS[holder](None, p.astype(float) if holder == "computed" else p)
    with pytest.raises(SamplingError, match="at row 2345"):
        balanced_indices(LABELS, p=given)
    assert len(balanced_indices(LABELS, 9, p=given, where=np.arange(3000) < 2345)) == 9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: balanced_indices(LABELS, p=P, share_chunks=10), "share_chunks"),
        (lambda: balanced_indices(LABELS, p=P, oversample=True), "oversample"),
        (lambda: Strata(LABELS, p=P).draw(oversample=True), "oversample"),
        (lambda: balanced_indices(Strata(LABELS), p=P), "to Strata"),
        (lambda: balanced_indices(LABELS, p=P[1:]), r"p has shape \(2999"),
        (lambda: balanced_indices(LABELS, p=P.astype(str)), "p must be numbers"),
        (lambda: balanced_indices(None), "p or data"),
        (
            lambda: balanced_indices(
                pd.Series(LABELS).rename(str), p=pd.Series(P).rename(str)[::-1]
            ),
            "row names",
        ),
        (
            lambda: balanced_indices(None, p=xr.DataArray([[1, 9]], attrs={"nodata": 9})),
            r"missing at row \(0, 1\)",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(SamplingError, match=message):
        call()


def test_weights_by_name_and_without_labels(tmp_path):
    pq.write_table(pa.table({"y": LABELS, "w": P, "n": np.arange(3000)}), path := tmp_path / "t")
    expected = balanced_indices(LABELS, 90, p=P, rng=0).indices
    assert_same(balanced_indices("y", 90, p="w", data=path, rng=0).indices, expected)
    assert_same(balanced_take(open_array(path, "n"), "y", 90, p="w", rng=0).compute(), expected)
    alone = balanced_indices(np.zeros(3000), 90, p=P, rng=0).indices
    assert_same(balanced_indices(None, 90, p="w", data=path, rng=0).indices, alone)
    assert_same(balanced_take(np.arange(3000), None, 90, p=P, rng=0).compute(), alone)
    uniform = balanced_indices(np.zeros(3000), 90, rng=0).indices
    assert_same(balanced_indices(None, 90, data=path, rng=0).indices, uniform)


def test_a_raster_of_weights_follows_its_dimensions():
    cover = xr.DataArray(LABELS.reshape(50, 60), dims=("y", "x"))
    p = xr.DataArray(P.reshape(50, 60), dims=("y", "x")).T
    expected = balanced_indices(LABELS, 90, p=P, rng=0).indices
    assert_same(balanced_indices(cover, 90, p=p, rng=0).indices, expected)


def test_batches_draw_with_replacement_in_proportion_and_resume():
    p, labels = np.array([5, 1, 0, 2, 1e300, 3e300]), [0, 0, 0, 0, 1, 1]

    def rows(**options):
        batches = iter_batches(np.arange(6), labels, 40, n_batches=500, p=p, rng=0, **options)
        return np.array([rows for rows, _ in batches])

    whole, shares = rows(), np.array([5 / 8, 1 / 8, 0, 2 / 8, 1 / 4, 3 / 4])
    assert (abs(np.bincount(whole.ravel()) / 10_000 - shares) <= 4 * np.sqrt(shares / 10_000)).all()
    first = whole[whole < 4]
    assert abs(np.mean(first[1:] == first[:-1]) - (shares[:4] ** 2).sum()) < 0.025
    assert_same(rows(start_batch=333), whole[333:])
    assert not np.array_equal(*(rows(rank=rank, world_size=2) for rank in (0, 1)))

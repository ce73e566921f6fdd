"""What `explain` says that sharing chunks would save."""

import re

import h5py
import numpy as np
import pytest

from dask_sampling import balanced_indices, balanced_take, explain, open_array, take
from dask_sampling.graph import explain as explain_module

ROWS = 400_000


def skewed(clusters):
    shares = 1 / np.arange(1, clusters + 1)
    return np.random.default_rng(0).choice(clusters, ROWS, p=shares / shares.sum())


LABELS = skewed(100)


@pytest.fixture
def stored(tmp_path):
    def stored(chunks, shape=(ROWS, 100)):
        path = tmp_path / f"{chunks}{shape}.h5"
        with h5py.File(path, "w") as file:
            file.create_dataset("x", shape, "f4", chunks=chunks, compression=chunks and "gzip")
            file["x"][0] = 1
        return open_array(path)

    return stored


def saving(sample):
    found = re.search(r"share_chunks would decode \w+ (\d+) times less", repr(explain(sample)))
    return found and int(found[1])


def true_saving(darr, labels, **options):
    touched = [
        explain(balanced_take(darr, labels, rng=seed, share_chunks=share, **options)).chunks_touched
        for share in (False, True)
        for seed in range(5)
    ]
    return sum(touched[:5]) / sum(touched[5:])


@pytest.mark.parametrize(
    ("clusters", "rows", "options"),
    [
        (100, 200, {}),
        (100, 20, {}),
        (10, 200, {"N": 300}),
        (10, 2000, {"N": 100, "strategy": "equal"}),
        (100, 200, {"order": "shuffle", "exclude": 5}),
    ],
)
def test_the_estimate_is_near_what_sharing_saves(stored, clusters, rows, options):
    darr, labels = stored((rows, 100)), skewed(clusters)
    said = saving(balanced_take(darr, labels, rng=0, **options))
    assert said == pytest.approx(true_saving(darr, labels, **options), rel=0.3)


def test_a_very_large_saving_is_given_as_a_bound(stored):
    darr, labels = stored((500, 100)), np.random.default_rng(0).integers(250, size=ROWS)
    sample = balanced_take(darr, labels, 500, rng=0)
    assert "over 10 times less" in repr(explain(sample))
    assert true_saving(darr, labels, N=500) > 10


def test_a_raster_gets_an_estimate_for_its_tiles(stored):
    darr, labels = stored((50, 10, 20), (50, 500, 800)), LABELS.reshape(500, 800).T
    said = saving(balanced_take(darr, labels, axis=(2, 1), rng=0))
    assert said == pytest.approx(true_saving(darr, labels, axis=(2, 1)), rel=0.3)


def test_a_selection_gets_the_hint_and_bare_indices_do_not(stored, no_compute):
    darr, selection = stored((200, 100)), balanced_indices(LABELS, rng=0)
    with no_compute():
        assert saving(take(darr, selection)) == saving(balanced_take(darr, selection)) > 2
        assert saving(take(darr.T, selection, axis=1)) == saving(take(darr, selection))
        assert saving(take(darr.rechunk(200).map_blocks(np.cumsum, 0, dtype="f4"), selection))
        assert not saving(take(darr, selection.indices))


def test_the_advice_to_convert_stays(stored):
    plan = repr(explain(balanced_take(stored((1000, 100)), LABELS, 300, rng=0)))
    assert "share_chunks" in plan
    assert "To sample it often" in plan


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        pytest.param(LABELS, {"share_chunks": True}, id="shared"),
        pytest.param(LABELS, {"share_chunks": 2}, id="shared in another shape"),
        pytest.param(np.sort(LABELS), {}, id="sorted"),
        pytest.param(np.repeat(LABELS[:2000], 200), {}, id="a cluster a chunk"),
        pytest.param(np.zeros(ROWS, int), {}, id="one cluster"),
        pytest.param(LABELS, {"N": 100_000}, id="most chunks anyway"),
        pytest.param(LABELS, {"N": 0}, id="no rows"),
        pytest.param(LABELS, {"where": np.arange(ROWS) % 50 == 0}, id="few eligible"),
    ],
)
def test_nothing_is_said_where_sharing_is_not_known_to_save(stored, labels, options):
    assert not saving(balanced_take(stored((200, 100)), labels, rng=0, **options))


def test_nothing_is_said_of_an_array_that_splits_at_any_row_or_is_cheap(stored):
    for darr in (stored(None), np.zeros(ROWS), stored((1, 100)), stored((200,), (ROWS,))):
        assert not saving(balanced_take(darr, LABELS, rng=0))


def test_only_explain_works_out_the_saving(stored, monkeypatch):
    monkeypatch.setattr(explain_module, "sharing_hint", lambda *_: pytest.fail("estimated"))
    balanced_take(stored((200, 100)), LABELS, 100, rng=0).compute()

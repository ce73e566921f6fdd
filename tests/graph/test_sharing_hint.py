"""When `explain` suggests sharing chunks."""

import re

import h5py
import numpy as np
import pytest

from dask_sampling import balanced_indices, balanced_take, explain, open_array, take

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


def hint(sample):
    """Return the rows and the chunks that the hint counts, or None if there is no hint."""
    found = re.search(
        r"The (\S+) rows lie in (\S+) different .*share_chunks", repr(explain(sample))
    )
    return found and tuple(int(number.replace(",", "")) for number in found.groups())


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
def test_the_hint_counts_the_plans_chunks_and_sharing_does_save(stored, clusters, rows, options):
    darr, labels = stored((rows, 100)), skewed(clusters)
    sample = balanced_take(darr, labels, rng=0, **options)
    assert hint(sample) == (len(sample), explain(sample).chunks_touched)
    assert true_saving(darr, labels, **options) > 1.5


def test_a_raster_gets_the_hint_for_its_tiles(stored):
    darr, labels = stored((50, 10, 20), (50, 500, 800)), LABELS.reshape(500, 800).T
    sample = balanced_take(darr, labels, axis=(2, 1), rng=0)
    assert hint(sample) == (1000, explain(sample).chunks_touched)


def test_a_selection_gets_the_hint_and_bare_indices_do_not(stored, no_compute):
    darr, selection = stored((200, 100)), balanced_indices(LABELS, rng=0)
    with no_compute():
        assert hint(take(darr, selection)) == hint(balanced_take(darr, selection)) is not None
        assert hint(take(darr.T, selection, axis=1)) == hint(take(darr, selection))
        assert hint(take(darr.rechunk(200).map_blocks(np.cumsum, 0, dtype="f4"), selection))
        assert not hint(take(darr, selection.indices))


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
    assert not hint(balanced_take(stored((200, 100)), labels, rng=0, **options))


def test_nothing_is_said_of_an_array_that_splits_at_any_row_or_is_cheap(stored):
    for darr in (stored(None), np.zeros(ROWS), stored((1, 100)), stored((200,), (ROWS,))):
        assert not hint(balanced_take(darr, LABELS, rng=0))

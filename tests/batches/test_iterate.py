import itertools
import sys
import threading
import time

import dask
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

from dask_sampling import SamplingError, Strata, iter_batches
from dask_sampling.batches import iterate

LABELS = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [500, 88, 12]))
ROWS = np.arange(600)
DATA = ROWS[:, None] * 10 + np.arange(4)


def positions(labels=LABELS, batch_size=10, n_batches=30, rng=0, **options):
    batches = iter_batches(ROWS, labels, batch_size, n_batches=n_batches, rng=rng, **options)
    return np.array([rows for rows, _ in batches])


@pytest.fixture
def stretches(monkeypatch):
    """The number of distinct rows in each read that is planned."""
    sizes, take = [], iterate.take
    monkeypatch.setattr(iterate, "take", lambda x, rows: sizes.append(len(rows)) or take(x, rows))
    return sizes


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("x", data=DATA, chunks=(50, 4), compression="gzip")
    return tmp_path / "data.h5"


def test_a_seed_gives_these_batches_for_ever():
    labels = np.array([0, 1, 0, 0, 1, 0, 0])
    batches = iter_batches(np.arange(7), labels, 4, n_batches=3, rng=42)
    assert [rows.tolist() for rows, _ in batches] == [[2, 4, 6, 1], [5, 1, 0, 4], [3, 4, 2, 1]]
    weighted = iter_batches(np.arange(7), labels, 8, strategy={0: 3, 1: 1}, rng=42)
    assert next(weighted)[1].tolist() == [0, 0, 0, 1, 0, 0, 0, 1]


def test_rows_come_with_their_labels_from_a_file(path):
    names = np.array(["a", "b", "c"])[LABELS]
    batches = list(iter_batches(path, names, 10, n_batches=50, rng=0))
    for (rows, labels), expected in zip(batches, positions(n_batches=50), strict=True):
        np.testing.assert_array_equal(rows, DATA[expected], strict=True)
        np.testing.assert_array_equal(labels, names[expected], strict=True)


def test_a_cluster_gives_the_same_batches(path, cluster):
    rows = [rows for rows, _ in iter_batches(path, LABELS, 10, n_batches=5, rng=0)]
    assert np.array_equal(rows, DATA[positions(n_batches=5)])


def test_every_batch_holds_the_clusters_equally():
    counts = np.array([np.bincount(LABELS[batch]) for batch in positions()])
    assert (np.ptp(counts, axis=1) == 1).all()
    assert counts.sum(axis=0).tolist() == [100, 100, 100]


def test_more_clusters_than_rows_take_turns_on_every_rank():
    for rank in range(2):
        seen = positions(ROWS % 20, n_batches=2, rank=rank, world_size=2) % 20
        assert sorted(seen.ravel()) == list(range(20))


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("proportional", [500, 88, 12]),
        ("blend", [350, 144, 106]),
        ({0: 1, 1: 0, 2: 5}, [100, 0, 500]),
    ],
)
def test_other_strategies_hold_their_shares_over_time(strategy, expected):
    counts = np.bincount(LABELS[positions(n_batches=60, strategy=strategy).ravel()])
    assert counts == pytest.approx(expected, abs=1)


def test_a_cluster_is_used_up_before_it_is_reshuffled():
    epochs = positions(batch_size=12, n_batches=5, clusters=[2])
    assert (np.sort(epochs) == np.flatnonzero(LABELS == 2)).all()
    assert len(np.unique(epochs, axis=0)) == 5


def test_ranks_get_disjoint_rows_and_as_many_batches():
    ranks = [positions(batch_size=6, n_batches=2, rank=rank, world_size=3) for rank in range(3)]
    assert np.shape(ranks) == (3, 2, 6)
    assert len(np.unique(ranks)) == 36


def test_only_eligible_rows_are_used_and_strata_give_the_same():
    eligible = {"exclude": 1, "where": ROWS % 2 == 0}
    found = positions(**eligible)
    assert set(LABELS[found].ravel()) == {0, 2}
    assert (found % 2 == 0).all()
    assert np.array_equal(positions(Strata(LABELS, **eligible)), found)


def test_without_a_count_it_goes_on_past_the_data():
    with dask.config.set({"array.chunk-size": "8KiB"}):
        endless = itertools.islice(iter_batches(ROWS, LABELS[:, None], 10, rng=0), 100)
        found = [rows for rows, _ in endless]
    assert np.array_equal(found, positions(n_batches=100))
    assert positions(n_batches=0).size == 0


def test_many_batches_share_one_read(stretches):
    positions(n_batches=300)
    assert len(stretches) == 3


@pytest.mark.parametrize("kind", ["numbers", "objects", "sparse"])
def test_reading_ahead_stays_within_the_chunk_size(stretches, kind):
    data = da.ones((600, 1000), chunks=(300, 1000))
    if kind == "objects":
        data = da.from_array(np.fromiter(([bytes(8000)] for _ in ROWS), object), chunks=300)
    elif kind == "sparse":
        data = data.map_blocks(sparse.csr_matrix)
    with dask.config.set({"array.chunk-size": 800_000}):
        assert len(list(iter_batches(data, ROWS % 2, 10, n_batches=20))) == 20
    assert 20 < max(stretches) <= 50


def test_leaving_the_loop_stops_the_reading():
    reads, first_is_in = [], threading.Event()

    def counted(block):
        reads.append(block[0])
        if len(reads) > 2:
            first_is_in.set()
            time.sleep(0.05)
        return block

    data = da.from_array(ROWS, chunks=1).map_blocks(counted, meta=ROWS[:0])
    with dask.config.set(num_workers=1):
        for _ in iter_batches(data, ROWS * 0, 1, rng=0):
            assert first_is_in.wait(10), "nothing was read ahead"
            break
    assert len(reads) < 2 + 32
    assert not [thread for thread in threading.enumerate() if "sampling-batches" in thread.name]


def test_a_read_error_reaches_the_loop(path):
    batches = iter_batches(path, LABELS, 10)
    path.unlink()
    with pytest.raises(SamplingError, match=r"data\.h5"):
        next(batches)


RECORDS = np.rec.fromarrays([ROWS, DATA], dtype=[("id", ">i4"), ("xy", "f4", 4)]).view(np.ndarray)
KINDS = {
    "vectors": DATA.astype(">f4"),
    "scalars": ROWS,
    "images": (DATA % 3 == 0).reshape(600, 2, 2),
    "objects": ROWS.astype(str).astype(object),
    "bytes": np.char.add(b"\0", ROWS.astype("S3")),
    "records": RECORDS,
}


def first_batch(data, format, labels=LABELS):
    return next(iter_batches(data, labels, 10, n_batches=1, format=format, rng=0))


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_holds_the_same_values(kind):
    data, rows = KINDS[kind], positions(n_batches=1)[0]
    expected, labels = data[rows], LABELS[rows].tolist()
    np.testing.assert_array_equal(first_batch(data, "numpy")[0], expected)
    np.testing.assert_equal(first_batch(data, "list"), (expected.tolist(), labels))

    table, column = first_batch(data, "pandas")
    assert table.index.tolist() == column.index.tolist() == rows.tolist()
    assert isinstance(table, pd.DataFrame) == (kind in ("vectors", "records"))
    np.testing.assert_equal(table.to_numpy().tolist(), expected.tolist())
    assert column.tolist() == labels

    array, column = first_batch(data, "arrow")
    assert column.to_pylist() == labels
    if kind == "records":
        assert array.field("id").to_pylist() == rows.tolist()
        array, expected = array.field("xy"), expected["xy"]
    if expected.ndim > 1:
        assert array.type.shape == list(expected.shape[1:])
        expected = expected.reshape(10, -1)
    assert array.to_pylist() == expected.tolist()


def test_sparse_rows_stay_sparse_in_numpy_and_are_dense_elsewhere():
    data = da.from_array(DATA, chunks=(200, 4)).map_blocks(sparse.csr_matrix)
    expected = DATA[positions(n_batches=1)[0]]
    assert np.array_equal(first_batch(data, "numpy")[0].toarray(), expected)
    assert np.array_equal(first_batch(data, "arrow")[0].to_numpy_ndarray(), expected)


def test_several_label_columns_become_an_arrow_struct():
    labels = first_batch(DATA, "arrow", pd.DataFrame({"a": LABELS, "b": "x"}))[1]
    assert labels.type == pa.struct({"0": pa.int64(), "1": pa.string()})
    assert labels.field(0).to_pylist()[:4] == [0, 1, 2, 0]


def test_a_format_whose_library_is_absent_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"dask-sampling\[arrow\]"):
        iter_batches(DATA, LABELS, 10, format="arrow")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"n_batches": -1}, "n_batches must be"),
        ({"world_size": 2}, "needs a seed"),
        ({"rank": 2, "world_size": 2, "rng": 0}, "rank must be less"),
        ({"format": "torch"}, "format must be"),
        ({"labels": LABELS[1:]}, r"599 labels, but darr has shape \(600, 4\)"),
        ({"labels": np.eye(3)[LABELS]}, "one-hot"),
        ({"exclude": [0, 1, 2]}, "no row is eligible"),
        ({"clusters": [7]}, "label 7"),
        ({"darr": da.arange(600)[da.arange(600) >= 0]}, "compute_chunk_sizes"),
    ],
)
def test_bad_arguments_raise_before_the_loop(options, message, no_compute):
    with no_compute(), pytest.raises(SamplingError, match=message):
        iter_batches(**{"darr": DATA, "labels": LABELS, "batch_size": 10, **options})


def test_labels_may_be_an_iterator():
    ((rows, _),) = iter_batches(DATA, map(int, LABELS), 6, n_batches=1, rng=0)
    ((expected, _),) = iter_batches(DATA, LABELS, 6, n_batches=1, rng=0)
    assert rows.tolist() == expected.tolist()


def test_arrow_holds_rows_of_no_values():
    ((rows, _),) = iter_batches(DATA[:, :0], LABELS, 3, n_batches=1, format="arrow")
    assert rows.storage.to_pylist() == [[], [], []]
    assert rows.type.shape == [0]

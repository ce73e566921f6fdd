import itertools
import multiprocessing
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
import xarray as xr
from dask.callbacks import Callback
from scipy import sparse

from dask_sampling import (
    SamplingError,
    Source,
    Strata,
    balanced_indices,
    iter_batches,
    open_array,
    range_array,
    window_view,
)
from dask_sampling.interop.mappings import Members
from tests.arrays import assert_same, positional, windows_of

LABELS = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [500, 88, 12]))
ROWS = np.arange(600)
DATA = ROWS[:, None] * 10 + np.arange(4)


def positions(labels=LABELS, batch_size=10, n_batches=30, rng=0, **options):
    batches = iter_batches(ROWS, labels, batch_size, n_batches=n_batches, rng=rng, **options)
    return np.array([rows for rows, _ in batches])


@pytest.fixture
def stretches(monkeypatch):
    """The number of distinct rows in each read that is planned."""
    sizes, take = [], Members.lazy

    def counted(members, rows, **options):
        sizes.append(len(rows))
        return take(members, rows, **options)

    monkeypatch.setattr(Members, "lazy", counted)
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


def test_a_stretch_that_would_decode_every_chunk_anyway_is_a_full_one(path, stretches):
    list(iter_batches(path, LABELS, 10, n_batches=300))
    assert len(stretches) == 2


@pytest.mark.parametrize("kind", ["numbers", "objects", "sparse"])
def test_reading_ahead_stays_within_the_chunk_size(stretches, kind):
    data = da.ones((600, 1000), chunks=(300, 1000))
    if kind == "objects":
        data = da.from_array(np.fromiter(([bytes(8000)] for _ in ROWS), object), chunks=300)
    elif kind == "sparse":
        data = data.map_blocks(sparse.csr_matrix)
    with dask.config.set({"array.chunk-size": 800_000}):
        assert len(list(iter_batches(data, ROWS % 2, 10, n_batches=20))) == 20
    assert 20 < max(stretches) <= 100


@pytest.mark.parametrize(("chunk_rows", "longest"), [(300, 100), (2, 50)])
def test_a_stretch_has_the_whole_budget_only_if_it_decodes_most_chunks(
    stretches, chunk_rows, longest
):
    values = positional((600, 1000), "f8")
    data = da.from_array(values, chunks=(chunk_rows, 1000)).map_blocks(lambda x: x, meta=values[:0])
    with dask.config.set({"array.chunk-size": 800_000}):
        found = [rows for rows, _ in iter_batches(data, ROWS % 2, 10, n_batches=40, rng=0)]
    assert max(stretches) == longest
    assert_same(np.array(found), values[positions(ROWS % 2, n_batches=40)])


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
        ({"format": "jax"}, "format must be"),
        ({"batch_size": 10**11}, "at most 100,000,000 rows"),
        ({"darr": range_array(600, row_shape=(10**6,)), "batch_size": 10**4}, "64 GiB"),
        ({"start_batch": -1}, "start_batch must be"),
        ({"start_batch": 10**20}, "past the last"),
        ({"start_batch": 30, "n_batches": 5}, "pass n_batches=35"),
        ({"labels": balanced_indices(LABELS), "rng": 0}, "already drawn"),
        ({"labels": balanced_indices(LABELS[1:])}, "599 labels"),
        ({"darr": {}}, "empty"),
        ({"darr": {"x": DATA, "y": ROWS[1:]}}, "'y' has length 599"),
        ({"axis": 1}, "would fit axis=0"),
        ({"labels": LABELS[1:]}, "599 labels, but axis 0 of the array has length 600"),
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


@pytest.mark.parametrize("strategy", ["equal", "blend", {0: 1, 1: 1e-9, 2: 7}])
@pytest.mark.parametrize("start", [1, 37, 100])
def test_a_resumed_loop_gives_the_rest(strategy, start):
    options = {"n_batches": 100, "strategy": strategy, "rank": 1, "world_size": 3}
    rest = positions(start_batch=start, **options)
    assert rest.tolist() == positions(**options)[start:].tolist()


def test_batches_that_are_passed_over_are_neither_read_nor_walked(stretches):
    far = 10**12
    found = positions(start_batch=far, n_batches=far + 1)
    assert stretches == [10]
    assert np.array_equal(found, positions(start_batch=far - 7, n_batches=far + 1)[7:])


@pytest.mark.parametrize("size", [7, 20, 10**11])
def test_a_selection_is_one_pass_in_its_order(path, size):
    drawn = balanced_indices(LABELS, per_cluster=20, oversample=True, order="shuffle", rng=0)
    rows, labels = zip(*iter_batches(path, drawn, size), strict=True)
    assert [len(each) for each in rows] == [len(range(60)[at:][:size]) for at in range(0, 60, size)]
    assert_same(np.concatenate(rows), DATA[drawn])
    assert_same(np.concatenate(labels), drawn.labels)


def test_ranks_take_the_batches_of_a_selection_in_turn():
    def batches(drawn, **options):
        return [rows.tolist() for rows, _ in iter_batches(ROWS, drawn, 10, **options)]

    drawn = balanced_indices(LABELS, 85, rng=0)
    every = batches(drawn)
    for rank in range(3):
        assert batches(drawn, rank=rank, world_size=3) == every[rank::3]
        assert batches(drawn, rank=rank, world_size=3, start_batch=2) == every[rank::3][2:]
    assert batches(drawn, n_batches=2) == every[:2]
    assert batches(drawn, n_batches=99) == every
    assert batches(balanced_indices(LABELS, 0)) == []


@pytest.mark.parametrize(("size", "world_size"), [(1, 2), (2, 3), (4, 2), (5, 4)])
def test_ranks_give_each_row_of_a_selection_once_in_equally_many_batches(size, world_size):
    def of_rank(drawn, rank):
        batches = iter_batches(ROWS, drawn, size, rank=rank, world_size=world_size)
        return [rows.tolist() for rows, _ in batches]

    for count in range(3, 2 * size * world_size + 3):
        drawn = balanced_indices(LABELS, count, order="shuffle", rng=0)
        steps = -(-count // (size * world_size))
        if steps * world_size > count:
            with pytest.raises(SamplingError, match="one would be empty"):
                of_rank(drawn, 0)
            continue
        ranks = [of_rank(drawn, rank) for rank in range(world_size)]
        in_turn = [batch for step in zip(*ranks, strict=True) for batch in step]
        assert [row for batch in in_turn for row in batch] == list(drawn)
        assert len(in_turn) == steps * world_size
        assert all(0 < len(batch) <= size for batch in in_turn)


def test_a_selection_that_fits_is_read_at_once(stretches):
    list(iter_batches(DATA, balanced_indices(LABELS, 300, rng=0), 10))
    assert stretches == [300]


def test_arrays_and_tables_of_a_mapping_ride_along(path):
    table = pd.DataFrame({"id": ROWS, "kind": pd.Categorical(LABELS)}, index=ROWS.astype(str))
    data = {"x": path, "row": range_array(600), "half": da.arange(600, chunks=70) / 2, "obs": table}
    batches = iter_batches(data, LABELS, 10, n_batches=60, rng=0)
    for (rows, labels), at in zip(batches, positions(n_batches=60), strict=True):
        assert list(rows) == list(data)
        assert_same(rows["x"], DATA[at])
        assert_same(rows["row"], at)
        assert_same(rows["half"], at / 2)
        assert_same(labels, LABELS[at])
        pd.testing.assert_frame_equal(rows["obs"], table.iloc[at])


def test_a_mapping_may_hold_only_tables():
    batches = iter_batches({"id": pd.Series(ROWS)}, LABELS, 10, n_batches=60, rng=0)
    assert np.array_equal([rows["id"] for rows, _ in batches], positions(n_batches=60))


def test_a_mapping_is_given_in_any_format():
    data, at = {"x": DATA, "obs": pd.DataFrame({"id": ROWS, "n": "a"})}, positions(n_batches=1)[0]
    records = [(row, "a") for row in at.tolist()]
    assert first_batch(data, "list")[0] == {"x": DATA[at].tolist(), "obs": records}
    assert first_batch(data, "arrow")[0]["obs"].field("id").to_pylist() == at.tolist()
    assert [each.index.tolist() for each in first_batch(data, "pandas")[0].values()] == [[*at]] * 2
    assert first_batch({"id": data["obs"]["id"]}, "list")[0] == {"id": at.tolist()}


def test_the_arrays_of_a_mapping_are_read_in_one_graph(path, stretches):
    graphs = []
    with Callback(start=graphs.append):
        list(iter_batches({"x": path, "y": open_array(path) + 1}, LABELS, 10, n_batches=30))
    assert len(graphs) == len(stretches) == 2


def test_a_cluster_reads_a_mapping(path, cluster):
    rows, _ = next(iter_batches({"x": path, "row": range_array(600)}, LABELS, 10))
    assert_same(rows["x"], DATA[rows["row"]])


def test_an_open_file_stands_for_its_one_array(path):
    with h5py.File(path) as file:
        assert_same(first_batch(file, "numpy")[0], DATA[positions(n_batches=1)[0]])


CUBE, COVER = positional((3, 20, 30)), LABELS.reshape(20, 30)


def test_pixels_and_patches_come_along_the_first_axis():
    at = positions(n_batches=40)
    options = {"n_batches": 40, "rng": 0}
    pixels, labels = zip(*iter_batches(CUBE, COVER, 10, axis=(1, 2), **options), strict=True)
    assert_same(np.array(pixels), CUBE.reshape(3, -1).T[at])
    assert_same(np.array(labels), LABELS[at])
    batches = iter_batches(window_view(CUBE, 4, axis=(1, 2)), COVER, 10, axis=(0, 1), **options)
    expected = windows_of(CUBE, (4, 4), (1, 2), (2, 2)).reshape(600, 3, 4, 4)
    assert_same(np.array([rows for rows, _ in batches]), expected[at])
    assert_same(next(iter_batches(DATA.T, LABELS, 10, axis=1, rng=0))[0], DATA[at[0]])


@pytest.mark.parametrize("draw", [lambda cover: cover, Strata, balanced_indices])
def test_the_dimensions_of_a_raster_match_by_name(draw):
    cover = xr.DataArray(COVER, dims=("y", "x"))
    data = xr.Dataset({"bands": (("band", "y", "x"), CUBE), "cover": cover.T})
    rows, labels = next(iter_batches(data, draw(cover.T), 50))
    assert_same(rows["cover"], labels)
    assert_same(LABELS[CUBE[0].ravel().searchsorted(rows["bands"][:, 0])], labels)


class Counted(Source):
    shape, dtype, chunks = (600, 100), np.dtype("i8"), (1, 100)

    def __init__(self):
        self.reads = np.zeros(600, int)

    def token(self):
        return "counted"

    def read(self, rows):
        self.reads[rows] += 1
        return np.repeat(ROWS[rows, None], 100, axis=1)


@pytest.mark.parametrize(("room", "kept"), [(11, []), (99, [2]), (105, [1, 2]), (650, [0, 1, 2])])
def test_the_rarest_clusters_that_fit_are_read_once(room, kept):
    source = Counted()
    with dask.config.set({"array.chunk-size": room * 816}):
        batches = [rows for rows, _ in iter_batches(source, LABELS, 50, n_batches=50, rng=0)]
    assert np.array_equal(np.array(batches)[..., 7], positions(batch_size=50, n_batches=50))
    assert [label for label in range(3) if source.reads[label == LABELS].max() == 1] == kept


def test_kept_rows_make_room_for_longer_stretches(stretches):
    with dask.config.set({"array.chunk-size": 110 * 816}):
        list(iter_batches(Counted(), LABELS, 6, n_batches=300, rng=0))
    assert max(stretches) <= 56
    assert len(stretches) < 1800 / 56 / 2


def test_a_stretch_is_cut_short_where_rows_stop_repeating(stretches):
    counts = {0: 2000, 1: 500}
    drawn = balanced_indices(np.minimum(ROWS, 1), per_cluster=counts, oversample=True, rng=0)
    with dask.config.set({"array.chunk-size": 100 * 800}):
        batches = [rows[:, 0] for rows, _ in iter_batches(Counted(), drawn, 7)]
    assert_same(np.concatenate(batches), drawn.indices)
    assert max(stretches) <= 50


@pytest.mark.parametrize(
    "wrap",
    [
        sparse.csr_matrix,
        sparse.csc_array,
        lambda block: np.ma.masked_equal(block % 7, 0),
        lambda block: block.astype(">f4"),
        lambda block: block.astype(str).astype(object),
    ],
)
def test_kept_rows_come_back_as_they_were_read(wrap):
    data, whole = da.from_array(DATA, chunks=(300, 4)).map_blocks(wrap, meta=wrap(DATA)), wrap(DATA)
    batches = iter_batches(data, LABELS, 10, n_batches=60, rng=0)
    for (rows, _), at in zip(batches, positions(n_batches=60), strict=True):
        assert (type(rows), rows.dtype) == (type(whole), whole.dtype)
        found, expected = (x.toarray() if sparse.issparse(x) else x for x in (rows, whole[at]))
        assert found.tolist() == expected.tolist()


def test_changing_a_batch_in_place_does_not_reach_kept_rows(tmp_path):
    with h5py.File(tmp_path / "ragged.h5", "w") as file:
        ragged = file.create_dataset("x", (2,), h5py.vlen_dtype("i8"))
        ragged[0], ragged[1] = [0] * 20, [1] * 21
    for data in (np.array([[0], [1]]), tmp_path / "ragged.h5"):
        with dask.config.set({"array.chunk-size": 600}):
            for rows, labels in iter_batches(data, [0, 1], 2, n_batches=9):
                assert [row[0] for row in rows] == labels.tolist()
                rows[0] += 5


def in_a_fork(work):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(work()), daemon=True)
    child.start()
    try:
        assert ours.poll(30), "the child hangs"
        return ours.recv()
    finally:
        child.kill()


forks = pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")


@forks
@pytest.mark.parametrize("has_client", [False, True])
def test_a_child_that_is_forked_after_a_compute_gets_batches(path, has_client, request):
    if has_client:
        request.getfixturevalue("cluster")
    labels, data = da.from_array(LABELS, chunks=100), {"x": path, "y": da.arange(600).cumsum(0)}
    labels.sum().compute()
    found = in_a_fork(lambda: list(iter_batches(data, labels, 10, n_batches=30, rng=0)))
    assert_same(np.array([rows["x"] for rows, _ in found]), DATA[positions()])


@forks
def test_batches_that_were_begun_before_a_fork_say_so():
    batches = iter_batches(DATA, LABELS, 10)
    next(batches)

    def message():
        with pytest.raises(SamplingError) as caught:
            list(itertools.islice(batches, 5))
        return str(caught.value)

    assert "before this process was forked" in in_a_fork(message)
    batches.close()

import os
import subprocess
import sys
from pathlib import Path

import anndata
import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr
from distributed import Client, LocalCluster

from dask_sampling import (
    balanced_take,
    explain,
    iter_batches,
    open_array,
    range_array,
    take,
    take_points,
    window_view,
)
from tests import chains
from tests.arrays import assert_same, positional, windows_of

VALUES = positional((24, 10, 3), "i4")
WIDE = positional((40, 6000), "f4")
SEEDS = int(os.environ.get("CHAIN_SEEDS", "12"))
ROWS = [17, 0, 5, 5, 11]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("views") / "data.h5"
    with h5py.File(path, "w") as file:
        file["flat"], file["wide-flat"] = VALUES, WIDE
        file.create_dataset("gzip", data=VALUES, chunks=(5, 4, 3), compression="gzip")
        file.create_dataset("wide", data=WIDE, chunks=(10, 50), compression="gzip")
        file["records"] = positional((24,), np.dtype([("energy", "f4"), ("wave", "i2", (5, 2))]))
    zarr.create_array(path.with_suffix(".zarr"), data=VALUES, chunks=(7, 6, 2))
    return path


def opened(path, rng):
    kind = rng.choice(["flat", "gzip", "zarr", "files"])
    if kind == "zarr":
        return da.from_zarr(path.with_suffix(".zarr"))
    chunks = [(9, 4, 3), "auto"][rng.integers(2)]
    if kind == "files":
        return open_array([path, path], "gzip", chunks=chunks)
    return open_array(path, str(kind), chunks=chunks)


def samples_of(darr, values, rng):
    """Yield samples of each kind, and what they should hold."""
    axis = int(rng.integers(darr.ndim))
    rows = rng.integers(darr.shape[axis], size=rng.integers(1, 12))
    yield take(darr, rows, axis=axis, parallelism=int(rng.integers(1, 4))), values.take(rows, axis)
    points = [rng.integers(length, size=6) for length in darr.shape[:2]]
    yield take_points(darr, *points), values[tuple(points)]
    windows = windows_of(values, (3,), (axis,), (1,))
    yield take(window_view(darr, 3, axis=axis), rows), windows[rows]


def check_view(view, values, names, rng, path=None):
    with dask.config.set({"array.chunk-size": rng.choice(["1MB", "200B"])}):
        samples = list(samples_of(view, values, rng))
    for sample, expected in samples:
        assert path in (None, explain(sample).path), (names, explain(sample).reason)
        assert_same(sample.compute(scheduler="sync"), expected)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_chains_of_known_steps_go_direct_and_any_chain_is_right(path, seed):
    rng = np.random.default_rng(seed)
    for steps, way in [(chains.KNOWN, "direct")] * 6 + [(chains.KNOWN + chains.OTHERS, None)] * 3:
        view, names = chains.chain(opened(path, rng), steps, rng)
        check_view(view, view.compute(scheduler="sync"), names, rng, way)


QUERY_PLANNING = """
import sys
import dask.array as da, numpy as np
from dask_sampling import explain, open_array, take
from tests import chains
from tests.graph.test_views import check_view
assert da.array_expr_enabled()
darr, rng = open_array(sys.argv[1], "gzip", chunks=(9, 4, 3)), np.random.default_rng(0)
seen = set()
for _ in range(int(sys.argv[2])):
    try:
        view, names = chains.chain(darr, chains.PLANNED, rng)
        values = view.compute(scheduler="sync")
    except Exception:
        continue  # dask itself cannot yet build many combinations
    if values.shape == view.shape:
        check_view(view, values, names, rng, "direct")
        seen.update(names)
assert len(seen) == len(chains.PLANNED), seen
assert "astype, slice" in repr(explain(take(darr.astype("f4")[3:], [0])))
assert "'roll'" in explain(take(darr.map_blocks(np.roll, 1, dtype="i4"), [0])).reason
"""


def test_chains_under_query_planning(path):
    subprocess.run(
        [sys.executable, "-c", QUERY_PLANNING, path, str(8 * SEEDS)],
        env={**os.environ, "DASK_ARRAY__QUERY_PLANNING": "True"},
        cwd=Path(__file__).parents[2],
        check=True,
    )


def test_views_are_read_by_the_workers_of_a_cluster(path, cluster):
    rng = np.random.default_rng(0)
    for step in chains.KNOWN:
        view = step(open_array(path, "gzip", chunks=9), rng)
        sample = take(view, [-1, 0], parallelism=2)
        assert explain(sample).path == "direct"
        assert np.array_equal(sample.compute(), view.compute(scheduler="sync")[[-1, 0]])


@pytest.mark.parametrize("chunks", [5, "auto"])
def test_fields(path, chunks):
    records = open_array(path, "records", chunks=chunks)
    wave = records[2:]["wave"]
    for view in (records["energy"] * 2, records[["energy"]], wave, wave[:, ::2, 1].T):
        axis = view.shape.index(max(view.shape))
        sample = take(view, ROWS, axis=axis)
        assert explain(sample).path == "direct"
        assert_same(sample.compute(), view.compute().take(ROWS, axis))
    assert_same(take(wave, [4, 1], axis=1).compute(), wave.compute()[:, [4, 1]])


def decodes(sample):
    return sum(task.exec_stats.chunks_decoded for task in explain(sample, analyze=True).tasks)


@pytest.mark.parametrize(
    ("view", "chunks"),
    [
        (lambda x: x[:, 60:140], 2),
        (lambda x: x[:, [5999, 3, 7]], 2),
        (lambda x: x[:, ::1500], 4),
        (lambda x: x.astype("f8").rechunk((3, 70))[:, :50], 1),
        (lambda x: x[:, :10] + x[:, 45:55], 2),
        (lambda x: da.concatenate([x[:, :2], x[:, 5:9], x[:, 5000:5001]], axis=1), 2),
        (lambda x: da.where(x > 9, x, -x)[:, :50], 1),
    ],
)
def test_only_the_chunks_of_the_wanted_columns_are_decoded_and_each_once(path, view, chunks):
    darr = view(open_array(path, "wide", chunks=(20, 3000)))
    sample = take(darr, ROWS, parallelism=2)
    assert explain(sample).chunks_touched == decodes(sample) == 2 * chunks
    assert_same(sample.compute(), darr.compute()[ROWS])


def test_far_columns_of_a_contiguous_array_cost_their_own_bytes(path):
    plan = explain(take(open_array(path, "wide-flat")[:, [0, 1, 5000]], [3, 30]), analyze=True)
    assert sum(task.exec_stats.bytes_read for task in plan.tasks) == 2 * 3 * 4


def test_a_column_of_few_rows_from_very_many():
    view = range_array(10**12, row_shape=(3,))[:: 10**9]
    assert_same(take(view, [1], axis=1).compute(), np.arange(0, 10**12, 10**9)[:, None])


def test_a_view_that_reads_far_more_than_it_gives_gets_smaller_blocks(path):
    view = open_array(path, "wide-flat")[:, ::500]
    with dask.config.set({"array.chunk-size": 3 * WIDE[0].nbytes}):
        sample = take(view, np.arange(40), parallelism=1)
    assert sample.chunksize[0] == 1
    assert_same(sample.compute(), WIDE[:, ::500])


class Counting(dict):
    looked_up = 0

    def __getitem__(self, key):
        self.looked_up += 1
        return super().__getitem__(key)


def test_recognising_looks_only_at_the_touched_blocks():
    view = range_array(50_000, chunks=10)[5:]
    layer = view.dask.layers[view.name]
    layer.mapping = Counting(layer.mapping)
    doubled = view * 2
    assert take(doubled, [7, 40_000]).compute().tolist() == [24, 80_010]
    assert layer.mapping.looked_up == 2
    assert not doubled.dask.layers[doubled.name].is_materialized()


def test_explain_lists_the_steps_or_names_the_one_that_stopped_it(path):
    darr = open_array(path, "gzip", chunks=9)
    view = np.log1p(darr[2:].astype("f8")).T
    assert "Steps: slice, astype, log1p, transpose" in repr(explain(take(view, [0])))
    assert "mean" in explain(take(darr - darr.mean(axis=0), [0])).reason
    assert "cumsum" in explain(take(darr.cumsum(0)[1:], [])).reason


def test_what_only_looks_elementwise_is_computed_by_dask(path):
    darr = open_array(path, "gzip", chunks=9)
    calls = iter(range(10**6))
    for other in (
        darr.astype(object).astype(str),
        darr.map_blocks(np.add, dask.delayed(1), dtype="i4"),
        darr.map_blocks(np.frompyfunc(lambda value: value + 0 * next(calls), 1, 1), dtype=object),
        da.ma.masked_less(darr, 50) + 1,
        darr + np.ma.masked_less(VALUES, 50),
        darr[:, :3, :].map_blocks(np.matmul, darr[:, :3, :], dtype="i4"),
    ):
        sample = take(other, ROWS)
        assert explain(sample).path == "general"
        assert sample.compute().tolist() == other.compute()[ROWS].tolist()


def test_a_formula_that_doubles_at_each_step_is_left_to_dask(path):
    darr = open_array(path, "flat").astype("i8")
    for _ in range(30):
        darr = darr + darr
    assert_same(take(darr, ROWS).compute(), VALUES[ROWS].astype("i8") << 30)


def test_a_formula_that_doubles_through_joins_is_left_to_dask(path):
    darr = open_array(path, "flat")[:, :4, 0]
    for _ in range(20):
        halves = [darr[:, :2] + darr[:, 2:], darr[:, :2] - darr[:, 2:]]
        darr = da.concatenate(halves, axis=1).rechunk(-1)
    assert_same(take(darr, ROWS).compute(), darr.compute()[ROWS])


def test_listed_columns_of_foreign_byte_order_come_out_as_dask_has_them(path):
    view = open_array(path, "gzip", chunks=(9, 4, 3)).astype(">f8")[:, [3, 0, 5]]
    assert_same(take(view, ROWS).compute(), view.compute()[ROWS])


def test_a_rechunk_between_workers_is_seen_through(path, cluster):
    darr = open_array(path, "gzip", chunks=(2, 10, 3))
    view = da.angle(darr.rechunk((17, 3, 2), method="p2p") - 99)
    sample = take(view, ROWS)
    assert explain(sample).path == "direct"
    assert_same(sample.compute(), np.angle(VALUES[ROWS] - 99))


def test_a_later_assignment_does_not_reach_a_view(path):
    darr = open_array(path, "flat") + 1
    windows = window_view(darr, 1)
    darr[5] = 0
    assert_same(take(windows, [5]).compute()[0], VALUES[5:6] + 1)


def test_draws_and_batches_of_a_view(path):
    view, labels = open_array(path, "gzip", chunks=9)[4:, 0, 0] * 2, np.arange(20) % 4
    assert explain(balanced_take(view, labels, 8)).path == "direct"
    for rows, drawn in iter_batches(view, labels, 8, n_batches=3, rng=0):
        assert_same(labels[(VALUES[4:, 0, 0] * 2).searchsorted(rows)], drawn)


SPARSE_VIEWS = [
    lambda x: x[3:, 2:30],
    lambda x: x[::2, ::3],
    lambda x: x[:, [30, 7, 8]],
    lambda x: x.T,
    lambda x: x.rechunk((7, 20)),
    lambda x: da.concatenate([x, x[5:]]),
    lambda x: da.concatenate([x[:, 9:], x], axis=1),
    lambda x: np.log1p(x.astype("f8")),
    lambda x: -x * 2 / 3,
    lambda x: x + x[::-1],
    lambda x: x > 0.5,
    lambda x: x / np.arange(1.0, 31)[:, None],
]


@pytest.mark.parametrize("kind", ["csr", "csc"])
@pytest.mark.parametrize("view", SPARSE_VIEWS)
def test_views_of_sparse_matrices(tmp_path, kind, view):
    matrix = scipy.sparse.random(30, 40, 0.3, kind, "f4", random_state=0)
    anndata.AnnData(matrix).write_h5ad(tmp_path / "a.h5ad", compression="gzip")
    darr = view(open_array(tmp_path / "a.h5ad", "X", chunks=(11, 25)))
    values = view(matrix) if view is SPARSE_VIEWS[-1] else darr.compute()
    values = values.toarray()
    for axis in (0, 1):
        sample = take(darr, [2, 0, 2], axis=axis)
        assert explain(sample).path == "direct"
        assert_same(sample.compute().toarray(), values.take([2, 0, 2], axis))
    assert_same(take_points(darr, [14, 1], [2, 0]).compute(), values[[14, 1], [2, 0]])
    windows = take(window_view(darr, 4, before=0), [9]).compute()
    assert_same(windows[0], values[9:13])


def test_a_product_of_sparse_matrices_is_not_elementwise(tmp_path):
    matrix = scipy.sparse.random(20, 20, 0.3, "csr", random_state=0)
    anndata.AnnData(matrix).write_h5ad(tmp_path / "a.h5ad")
    darr = open_array(tmp_path / "a.h5ad", "X")
    for product in (darr * darr, darr**2):
        assert_same(take(product, [3]).compute().toarray(), (matrix @ matrix)[[3]].toarray())


def annotations_by_job(sample):
    return [
        (key[0].partition("-")[0], layer.annotations)
        for layer in sample.dask.layers.values()
        for key in layer
    ]


def test_annotations_go_to_the_read_tasks_of_their_own_source(path):
    with dask.annotate(retries=3, priority=lambda key: key[1]):
        marked = open_array(path, "gzip", chunks=(12, 10, 3))
    sample = take(marked + open_array(path, "flat"), [0, 23])
    reads = [own for job, own in annotations_by_job(sample) if job == "read"]
    assert sorted(map(str, reads)) == sorted(
        map(str, [None, {"retries": 3, "priority": 0}, {"retries": 3, "priority": 1}])
    )
    assert not any(own for job, own in annotations_by_job(sample) if job != "read")
    assert_same(sample.compute(), VALUES[[0, 23]] * 2)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, 1:] * 2])
def test_a_cluster_honours_a_sources_annotations(path, view):
    options = {
        "processes": False,
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(n_workers=2, **options) as workers, Client(workers) as client:
        for name in (0, 1):
            with dask.annotate(workers=[name], retries=2):
                darr = open_array(path, "gzip", chunks=9 + name)
            sample = take(view(darr), ROWS, parallelism=3)
            assert_same(sample.compute(), view(VALUES)[ROWS])
            ran_on = {
                number
                for number, worker in workers.workers.items()
                for event in worker.state.log
                if event[1] == "compute-task" and "read" in str(event[0])
                if sample.name[-32:] in str(event[0])
            }
            assert ran_on == {name}
        assert client.status == "running"

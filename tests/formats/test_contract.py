"""What every source must do, over every layout of the catalogue."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path

import dask
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_sampling import (
    explain,
    open_array,
    range_array,
    read_labels,
    take,
    take_points,
    window_view,
)
from tests.arrays import assert_same, positional, windows_of
from tests.catalogue import COMPOSED, FORMAT_NAMES, LAYOUTS, Layout, write_batches
from tests.internals import run_command
from tests.matrices import sparse_values, write_sparse

CATALOGUE = LAYOUTS | COMPOSED
SHAPE, CHUNKS = (150, 9, 31), (40, 5, 20)
ROWS = [149, 0, 41, 41, -3, 40, 7]
DTYPES = ["?", "u1", ">i2", "i4", "<u8", "f2", "f4", ">f8", "c8"]


@dataclass
class Stored:
    layout: Layout
    path: Path
    values: np.ndarray

    def open(self, **options):
        return self.layout.open(self.path, **options)


@pytest.fixture(scope="module", params=CATALOGUE)
def stored(request, tmp_path_factory):
    layout, path = CATALOGUE[request.param], tmp_path_factory.mktemp("contract") / "array"
    return Stored(layout, path, layout.write(path, positional(SHAPE), CHUNKS))


def test_rows_along_every_axis_are_the_librarys(stored):
    darr = stored.open()
    for axis, rows in enumerate([ROWS, [8, 0, 5, 5], [30, -12, 3]]):
        assert_same(take(darr, rows, axis=axis).compute(), stored.values.take(rows, axis))


def test_points_are_the_librarys(stored):
    darr, i, j, k = stored.open(), [149, 3, 3, 80], [8, 0, 0, 4], [0, 30, 30, 19]
    assert_same(take_points(darr, i, j, k).compute(), stored.values[i, j, k])
    assert_same(take_points(darr, i, slice(None), k).compute(), stored.values[i, :, k])
    assert_same(take_points(darr, slice(None), j, k).compute(), stored.values[:, j, k].T)


def test_ranges_of_columns_are_the_librarys(stored):
    darr = stored.open()
    for columns in [np.s_[1:4, 22:25], np.s_[3:8, 5:], np.s_[8:1:-3, 19:21]]:
        assert_same(take_points(darr, ROWS, *columns).compute(), stored.values[ROWS][:, *columns])


@pytest.mark.parametrize(
    ("size", "axes"), [((45,), (0,)), ((4, 23), (1, 2)), ((7, 3), (2, 0))], ids=str
)
def test_windows_are_the_librarys_and_decode_each_chunk_once(stored, size, axes):
    before = tuple(length // 3 for length in size)
    expected = windows_of(stored.values, size, axes, before, fill=-1)
    view = window_view(stored.open(), size, axis=axes, before=before, fill=-1)
    rng = np.random.default_rng(0)
    coords = [np.append(rng.integers(SHAPE[axis], size=30), [0, SHAPE[axis] - 1]) for axis in axes]
    sample = take_points(view, *coords, parallelism=3)
    assert_same(sample.compute(), expected[tuple(coords)])
    plan = explain(sample, analyze=True)
    stored.layout.assert_decodes_once(plan)


@pytest.mark.parametrize("stored", LAYOUTS, indirect=True)
def test_labels_and_info_work(stored):
    labels = read_labels(stored.path, stored.layout.dataset)
    # A table has one label in each row, which here is a list.
    assert_same(np.array(labels.tolist(), "i4") if labels.ndim == 1 else labels, stored.values)
    dataset = ["--dataset", stored.layout.dataset] if stored.layout.dataset else []
    shown = run_command(["info", str(stored.path), "--json", *dataset])
    assert json.loads(shown.stdout)["shape"] == list(SHAPE)


def test_it_is_an_ordinary_dask_array(stored):
    assert_same(stored.open().compute(), stored.values)
    assert_same(stored.open(chunks=(70, 4, 25)).compute(), stored.values)
    assert_same(stored.open()[140:3:-7, 2][1:].compute(), stored.values[140:3:-7, 2][1:])


def test_it_goes_direct_and_decodes_each_touched_chunk_once(stored, no_compute):
    with no_compute():
        sample = take(stored.open(), ROWS, parallelism=3)
    plan = explain(sample, analyze=True)
    assert plan.path == "direct"
    assert (plan.reason is None) == stored.layout.raw
    assert sum(task.num_rows for task in plan.tasks) == 6
    stored.layout.assert_decodes_once(plan)


def test_a_graph_holds_a_small_address_and_no_values(stored):
    pickled = pickle.dumps(take(stored.open(), ROWS, parallelism=1))
    assert len(pickled) < 2000 + 2000 * len(list(stored.path.parent.iterdir()))
    assert_same(pickle.loads(pickled).compute(), stored.values[ROWS])
    assert_same(pickle.loads(pickle.dumps(stored.open())).compute(), stored.values)


def test_a_cluster_gives_the_rows_that_threads_give(stored, cluster):
    assert_same(take(stored.open(), ROWS, parallelism=2).compute(), stored.values[ROWS])


def test_every_registered_format_is_in_the_catalogue():
    for each in FORMAT_NAMES:
        assert any(name.startswith(each) for name in LAYOUTS), (
            f"Give formats/{each}.py a write_example, or tests/catalogue.py a layout."
        )


@st.composite
def cases(draw, kinds):
    shape = (draw(st.integers(2, 60)), *draw(st.lists(st.integers(1, 7), max_size=2)))
    chunks = tuple(draw(st.integers(max(1, length // 4), length + 2)) for length in shape)
    dtype = draw(st.sampled_from([each for each in DTYPES if np.dtype(each).kind in kinds]))
    axis = draw(st.integers(0, len(shape) - 1))
    rows = draw(st.lists(st.integers(-shape[axis], shape[axis] - 1), max_size=20))
    return positional(shape, dtype), chunks, axis, rows


@pytest.mark.parametrize("name", CATALOGUE)
@settings(max_examples=8)
@given(data=st.data())
def test_any_shape_chunks_dtype_and_indices(name, data, tmp_path_factory):
    layout, path = CATALOGUE[name], tmp_path_factory.mktemp("property") / "array"
    values, chunks, axis, rows = data.draw(cases(layout.kinds))
    expected = layout.write(path, values, chunks).take(np.array(rows, int), axis)
    with dask.config.set({"array.chunk-size": data.draw(st.sampled_from([64, "1MiB"]))}):
        sample = take(layout.open(path), rows, axis=axis, parallelism=2)
    assert (sample.shape, sample.dtype) == (expected.shape, expected.dtype)
    assert_same(sample.compute(scheduler="sync"), expected)


def sparse_case(path, kind):
    matrix = sparse_values((150, 31)).asformat(kind)
    write_sparse(path, matrix, compression="gzip", chunks=(50,))
    return open_array(path), matrix.toarray()


def joined_sparse_case(path):
    matrix = sparse_values((150, 31))
    paths = [path.with_name("first"), path.with_name("second")]
    write_sparse(paths[0], matrix[:41])
    write_sparse(paths[1], matrix[41:].tocsc())
    return open_array(paths), matrix.toarray()


def items_case(path):
    items = [{"row": row} for row in range(150)]
    write_batches(path, items, [1, 60], 8)
    return open_array(path), np.array(items)


def range_case(path):
    return range_array(150, row_shape=(9, 4)), np.indices((150, 9, 4), np.int64)[0]


# Sources that cannot hold the values of the catalogue.
OWN_VALUES = {
    "csr": lambda path: sparse_case(path, "csr"),
    "csc": lambda path: sparse_case(path, "csc"),
    "joined-sparse": joined_sparse_case,
    "items": items_case,
    "range": range_case,
}


@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
@pytest.mark.parametrize("name", OWN_VALUES)
def test_sparse_item_and_synthetic_sources_keep_the_contract(name, scheduler, tmp_path, request):
    def check(sample, expected):
        computed = sample.compute()
        assert (sample.shape, sample.dtype) == (expected.shape, expected.dtype)
        assert_same(computed.toarray() if scipy.sparse.issparse(computed) else computed, expected)

    if scheduler == "cluster":
        request.getfixturevalue("cluster")
    darr, values = OWN_VALUES[name](tmp_path / "array")
    check(darr, values)
    check(darr[140:3:-7], values[140:3:-7])
    coords = [np.array(ROWS) % length for length in values.shape]
    check(take_points(darr, *coords, parallelism=2), values[tuple(coords)])
    for axis, rows in enumerate(coords):
        windows = windows_of(values, (3,), (axis,), (1,))
        check(take(window_view(darr, 3, axis=axis), rows, parallelism=2), windows[rows])
        check(window_view(darr, 3, axis=axis), windows)
        sample = take(darr, rows, axis=axis, parallelism=2)
        check(sample, values.take(rows, axis))
        check(take(darr, [], axis=axis), values.take([], axis))
        plan = explain(sample, analyze=True)
        assert (plan.path, plan.reason) == ("direct", None)
        assert 0 < plan.chunks_touched <= plan.chunks_total
        assert sum(task.num_rows for task in plan.tasks) == len(set(rows))

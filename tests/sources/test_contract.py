"""What every source must do, over every layout of the catalogue."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import dask
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_sampling import Source, explain, open_array, take, take_points
from dask_sampling.sources.opening import open_source
from tests.arrays import assert_same, positional
from tests.formats import LAYOUTS, Layout

SHAPE, CHUNKS = (150, 9, 31), (40, 5, 20)
ROWS = [149, 0, 41, 41, -3, 40, 7]
DTYPES = ["?", "u1", ">i2", "i4", "<u8", "f2", "f4", ">f8", "c8"]


@dataclass
class Stored:
    layout: Layout
    path: Path
    values: np.ndarray

    def open(self, **options):
        return open_array(self.path, self.layout.dataset, **options)


@pytest.fixture(scope="module", params=LAYOUTS)
def stored(request, tmp_path_factory):
    layout, path = LAYOUTS[request.param], tmp_path_factory.mktemp("contract") / "array"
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
    decoded = sum(task.exec_stats.chunks_decoded for task in plan.tasks)
    assert decoded == (plan.chunks_touched if stored.layout.compressed else 0)


def test_the_source_is_a_small_address(stored):
    source = open_source(stored.path, stored.layout.dataset)
    pickled = pickle.dumps(source)
    assert isinstance(source, Source)
    assert len(pickled) < 3000
    assert pickle.loads(pickled).token() == open_source(stored.path, stored.layout.dataset).token()
    assert_same(pickle.loads(pickled).read(np.array([0, 41])), stored.values[[0, 41]])


def test_a_cluster_gives_the_rows_that_threads_give(stored, cluster):
    assert_same(take(stored.open(), ROWS, parallelism=2).compute(), stored.values[ROWS])


@st.composite
def cases(draw, kinds):
    shape = (draw(st.integers(2, 60)), *draw(st.lists(st.integers(1, 7), max_size=2)))
    chunks = tuple(draw(st.integers(max(1, length // 4), length + 2)) for length in shape)
    dtype = draw(st.sampled_from([each for each in DTYPES if np.dtype(each).kind in kinds]))
    axis = draw(st.integers(0, len(shape) - 1))
    rows = draw(st.lists(st.integers(-shape[axis], shape[axis] - 1), max_size=20))
    return positional(shape, dtype), chunks, axis, rows


@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=8)
@given(data=st.data())
def test_any_shape_chunks_dtype_and_indices(name, data, tmp_path_factory):
    layout, path = LAYOUTS[name], tmp_path_factory.mktemp("property") / "array"
    values, chunks, axis, rows = data.draw(cases(layout.kinds))
    expected = layout.write(path, values, chunks).take(np.array(rows, int), axis)
    with dask.config.set({"array.chunk-size": data.draw(st.sampled_from([64, "1MiB"]))}):
        sample = take(open_array(path, layout.dataset), rows, axis=axis, parallelism=2)
    assert (sample.shape, sample.dtype) == (expected.shape, expected.dtype)
    assert_same(sample.compute(scheduler="sync"), expected)

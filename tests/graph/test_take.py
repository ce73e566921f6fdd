import os
import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr
from hypothesis import given
from hypothesis import strategies as st

from dask_sampling import SamplingError, explain, open_array, range_array, take, take_points
from tests.arrays import assert_same, computed, positional

VALUES = positional((60, 7, 5), ">i4")
ROWS = [59, 0, 37, 37, -2]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("take") / "data.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(8, 3, 5), compression="gzip")
    with h5py.File(path) as file:
        yield file["x"]


@pytest.fixture(scope="module", params=["direct", "general", "memory"])
def array(request, dataset):
    if request.param == "general":
        return da.from_array(VALUES, chunks=((10, 0, 23, 27), 4, 3))
    return open_array(dataset) if request.param == "direct" else VALUES


@given(data=st.data())
def test_take_gives_what_numpy_gives(array, data):
    axis = data.draw(st.integers(-3, 2))
    length = VALUES.shape[axis]
    rows = data.draw(st.lists(st.integers(-length, length - 1), max_size=40))
    rows = data.draw(st.sampled_from([rows, sorted(rows), sorted(set(rows))]))
    with dask.config.set({"array.chunk-size": data.draw(st.sampled_from([100, 2000, "1MB"]))}):
        sample = take(array, rows, axis=axis, parallelism=data.draw(st.sampled_from([None, 3])))
    expected = VALUES.take(np.array(rows, int), axis)
    assert (sample.shape, sample.dtype) == (expected.shape, expected.dtype)
    assert_same(computed(sample), expected)


@given(data=st.data())
def test_take_points_gives_what_vindex_gives(array, data):
    count = data.draw(st.integers(0, 12))
    chosen = data.draw(st.sets(st.integers(0, 2), min_size=1))
    coords = [
        np.array(data.draw(st.lists(st.integers(-n, n - 1), min_size=count, max_size=count)), int)
        if axis in chosen
        else data.draw(st.sampled_from([slice(None), slice(1, 4)]))
        for axis, n in enumerate(VALUES.shape)
    ]
    # vindex puts the points first, as NumPy does when a leading axis is indexed too.
    expected = VALUES[None][(np.zeros(count, int), *coords)]
    with dask.config.set({"array.chunk-size": data.draw(st.sampled_from([40, "1MB"]))}):
        assert_same(computed(take_points(array, *coords)), expected)


def test_coordinates_broadcast_and_may_leave_axes_out(array):
    reference = da.from_array(VALUES, chunks=9)
    for coords in [([[3], [50]], [0, 6, 2]), ([4, 5], 2), (..., [4, 0]), ([1], [2], [3])]:
        assert_same(take_points(array, *coords).compute(), reference.vindex[coords].compute())


def test_masks_and_every_integer_type_select_without_being_changed(array):
    mask = np.arange(60) % 7 == 0
    assert_same(take(array, mask).compute(), VALUES[mask])
    for rows in (
        np.array([59, 3], "u8"),
        np.array([-1, 3], ">i1"),
        np.array([59, 9, 3])[::2],
        (-1, 3),
    ):
        before = list(rows)
        assert_same(take(array, rows).compute(), VALUES[[59, 3]])
        assert list(rows) == before


def test_changing_the_indices_afterwards_changes_nothing(array):
    rows = np.array([1, 2])
    sample = take(array, rows)
    rows[:] = 9
    assert_same(sample.compute(), VALUES[[1, 2]])


@pytest.mark.parametrize(
    ("rows", "options", "builtin", "message"),
    [
        ([3, 60], {}, IndexError, "Index 60 is out of range for axis 0, which has length 60"),
        ([-8], {"axis": 1}, IndexError, "Index -8 "),
        (np.array([2**64 - 1], "u8"), {}, IndexError, "18446744073709551615"),
        ([10**30], {}, IndexError, "out of range"),
        ([1.0], {}, TypeError, "integers"),
        ([[1, 2]], {}, ValueError, "one-dimensional"),
        ([True], {}, IndexError, "1 entries, but axis 0 has 60"),
        (da.arange(3), {}, TypeError, "compute"),
        (np.ma.array([1, 2], mask=[0, 1]), {}, ValueError, "masked"),
        ([1], {"axis": 3}, ValueError, "axis 3"),
        ([1], {"parallelism": 0}, ValueError, "parallelism"),
    ],
)
def test_bad_indices_raise_before_compute(array, rows, options, builtin, message):
    with pytest.raises(builtin, match=message) as raised:
        take(array, rows, **options)
    assert isinstance(raised.value, SamplingError)


@pytest.mark.parametrize(
    "coords", [(), ([1, 2], [1, 2, 3]), ([0],) * 4, ([0], [7]), ([True],), ([0], slice(0, 2, 0))]
)
def test_bad_points_raise_before_compute(array, coords):
    with pytest.raises(SamplingError):
        take_points(array, *coords)


def test_unknown_chunk_sizes_name_the_remedy():
    darr = da.arange(10, chunks=3)
    with pytest.raises(ValueError, match=r"compute_chunk_sizes\(\)"):
        take(darr[darr > 2], [0])


@pytest.mark.parametrize("inline_array", [False, True])
def test_untouched_dask_wrappers_go_direct_on_a_cluster(dataset, tmp_path, inline_array, cluster):
    zarr.create_array(tmp_path / "z", data=VALUES, chunks=(8, 7, 5), zarr_format=2)
    for darr in (
        da.from_array(dataset, chunks=7, inline_array=inline_array),
        da.from_zarr(tmp_path / "z", inline_array=inline_array),
    ):
        sample = take(darr, ROWS)
        assert explain(sample).path == "direct"
        assert darr.name not in sample.dask.layers
        assert_same(sample.compute(), VALUES[ROWS])


def assigned(darr):
    darr[37] = 0
    return darr


@pytest.mark.parametrize("wrap", [da.from_array, open_array])
@pytest.mark.parametrize(
    "change",
    [assigned, lambda x: x.cumsum(0), lambda x: x - x.max(axis=0), lambda x: x.persist()],
)
def test_any_other_dask_array_gives_its_own_values(dataset, wrap, change, no_compute):
    darr = change(wrap(dataset, chunks=9))
    with no_compute():
        sample = take(darr, [4, 0, 37 % len(darr)])
    assert explain(sample).path == "general"
    assert_same(sample.compute(), darr.compute()[[4, 0, 37 % len(darr)]])


@pytest.mark.parametrize(
    "options", [{"getitem": lambda array, index: -array[index]}, {"lock": True}]
)
def test_a_getitem_or_lock_of_its_own_is_honoured(dataset, options):
    darr = da.from_array(dataset, chunks=9, **options)
    sample = take(darr, ROWS)
    assert explain(sample).path == "general"
    np.testing.assert_array_equal(sample.compute(), darr.compute()[ROWS])


def test_an_unfamiliar_layer_takes_the_general_path(dataset):
    class OtherSlices(dask.layers.ArraySliceDep):
        pass

    darr = da.from_array(dataset, chunks=9)
    assert explain(take(darr, ROWS)).path == "direct"
    slices = darr.dask.layers[darr.name].io_deps
    slices.update({name: OtherSlices(darr.chunks) for name in slices})
    assert explain(take(darr, ROWS)).path == "general"


def test_the_general_path_computes_each_needed_block_once():
    computed = []

    def noted(block, block_id=None):
        computed.append(block_id[0])
        return block

    darr = da.from_array(VALUES, chunks=(10, 7, 5)).map_blocks(noted, meta=VALUES[:0])
    with dask.config.set({"array.chunk-size": 300}):
        take(darr, [55, 1, 31, 2, 55, 39]).compute()
    assert sorted(computed) == [0, 3, 5]


def test_masked_and_sparse_blocks_keep_their_kind():
    masked = np.ma.masked_less(positional((20, 3)), 9)
    for array in (masked, da.from_array(masked, chunks=4, asarray=False)):
        assert (
            take(array, [19, 2, 0, 7, 9, 11]).compute().tolist()
            == masked[[19, 2, 0, 7, 9, 11]].tolist()
        )
    sparse = da.from_array(masked.data, chunks=(4, 3)).map_blocks(scipy.sparse.csr_matrix)
    assert_same(take(sparse, [19, 2, 2]).compute().toarray(), masked.data[[19, 2, 2]])
    assert_same(
        take_points(sparse, [19, 2, 19], [0, 2, 0]).compute(), masked.data[[19, 2, 19], [0, 2, 0]]
    )
    assert_same(take_points(sparse, slice(None), [2, 0]).compute().toarray(), masked.data.T[[2, 0]])


def test_a_row_too_large_for_a_block_keeps_the_blocks_across_it():
    darr = da.from_array(VALUES, chunks=(9, 3, 2)).cumsum(0)
    with dask.config.set({"array.chunk-size": 8 * 12}):
        samples = [take(darr, ROWS), take(darr, [6, 0, 6], axis=1)]
    assert samples[0].chunks[1:] == darr.chunks[1:]
    assert samples[1].chunks[::2] == darr.chunks[::2]
    assert_same(samples[0].compute(), darr.compute()[ROWS])
    assert_same(samples[1].compute(), darr.compute()[:, [6, 0, 6]])


def test_matrix_blocks_and_fill_values():
    matrices = da.from_array(VALUES[:, 0], chunks=3).map_blocks(np.asmatrix)
    assert_same(take_points(matrices, slice(1, 3), [3, 0]).compute(), VALUES[1:3, 0, [3, 0]].T)
    masked = da.from_array(np.ma.masked_equal(VALUES[:, 0], 2), chunks=3, asarray=False)
    assert take(masked, [1]).compute().fill_value == 2


def test_no_rows_of_a_dask_array_with_none():
    assert take(da.zeros((0, 3)) * 2, []).compute().shape == (0, 3)


def test_the_graph_follows_the_sample_and_not_the_array(tmp_path):
    with h5py.File(tmp_path / "long.h5", "w") as file:
        file.create_dataset("x", (10**9, 100), "f4", chunks=(1000, 100), compression="gzip")
    rows = np.random.default_rng(0).integers(0, 10**9, 1000)
    with dask.config.set(num_workers=256):
        assert len(take(open_array(tmp_path / "long.h5"), rows).dask) <= 64


def test_blocks_are_even_and_an_ascending_graph_is_linear(dataset):
    with dask.config.set({"array.chunk-size": 10 * VALUES[0].nbytes}):
        sample = take(dataset, np.arange(3, 58), parallelism=1)
    assert sample.chunks == ((10, 10, 10, 10, 10, 5), (7,), (5,))
    assert len(sample.dask) <= 5 * sample.numblocks[0]
    assert max(task.num_rows for task in explain(sample).tasks) <= 10


@pytest.mark.parametrize("repeats", [False, True])
def test_a_shuffled_graph_grows_as_its_blocks_to_the_power_one_and_a_half(repeats):
    tasks = {}
    for blocks in (50, 200):
        rows = np.random.default_rng(0).choice(10**6, 2000 * blocks, replace=repeats)
        with dask.config.set({"array.chunk-size": 2000 * 8}):
            sample = take(range_array(10**6), rows, parallelism=2)
        assert sample.npartitions == blocks
        assert_same(computed(sample), rows)
        tasks[blocks] = len(sample.dask)
    assert tasks[200] <= min(10_000, 4**1.5 * tasks[50])


def test_samples_that_differ_only_in_their_blocks_share_no_keys(dataset):
    rows = np.arange(8)[::-1]
    with dask.config.set({"array.chunk-size": 3 * VALUES[0].nbytes}):
        one, two = (take(dataset, rows, parallelism=count) for count in (1, 2))
    assert one.chunks != two.chunks
    assert one.name != two.name
    for sample in dask.compute(one, two):
        assert_same(sample, VALUES[rows])


def test_default_parallelism_follows_the_scheduler(tmp_path):
    with h5py.File(tmp_path / "wide.h5", "w") as file:
        file.create_dataset("x", (10**6, 1000), "f4", chunks=(1000, 1000), compression="gzip")
    for settings, tasks in [({"scheduler": "sync"}, 1), ({"num_workers": 5}, 5)]:
        with dask.config.set(settings):
            assert len(explain(take(tmp_path / "wide.h5", np.arange(0, 10**6, 999))).tasks) == tasks


QUERY_PLANNING = """
import sys
import dask.array as da, numpy as np
from dask_sampling import balanced_take, explain, open_array, take, take_points, window_view
assert da.array_expr_enabled()
darr = open_array(sys.argv[1], "x", chunks=9)
values, rows = darr.compute(), [6, 0, 3, 3]
for array, path in [(darr, "direct"), (darr + 0, "direct"), ((darr + 0).persist(), "general")]:
    for axis in (0, 1):
        sample = take(array, rows, axis=axis)
        assert isinstance(sample, da.Array) and explain(sample).path == path
        assert np.array_equal((sample + 1).compute(), values.take(rows, axis) + 1)
    points = ([[9], [2]], [1, 2])
    assert np.array_equal(take_points(array, *points).compute(), values[points])
    assert take(array, []).compute().shape == (0, 7, 5)
    view = window_view(array, 3)
    assert isinstance(view, da.Array) and explain(take(view, [9])).path == path
    assert np.array_equal(take(view, [9]).compute()[0], values[8:11])
    assert np.array_equal((view + 1).compute()[9], values[8:11] + 1)
    assert len(balanced_take(array, da.from_array(np.arange(60) % 3, chunks=20), 9).compute()) == 9
import dask.dataframe as dd, pandas as pd
column = dd.from_pandas(pd.Series(np.arange(60) % 3), 3)
ours, plain = (balanced_take(darr, each, 9, rng=0).compute() for each in (column, column.compute()))
assert np.array_equal(ours, plain)
"""


def test_it_works_with_query_planning(dataset):
    subprocess.run(
        [sys.executable, "-c", QUERY_PLANNING, dataset.file.filename],
        env={**os.environ, "DASK_ARRAY__QUERY_PLANNING": "True"},
        cwd=Path(__file__).parents[2],
        check=True,
    )

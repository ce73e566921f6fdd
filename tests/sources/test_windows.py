"""``window_view`` gives what padding and slicing give, and reads only what its windows hold."""

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_sampling import (
    SamplingError,
    balanced_indices,
    balanced_take,
    explain,
    iter_batches,
    open_array,
    range_array,
    subset,
    take,
    take_points,
    window_view,
)
from tests.arrays import assert_same, positional, windows_of
from tests.catalogue import COMPOSED, LAYOUTS

VALUES = positional((23, 4, 9), ">i4")
STORED = ["npy", "hdf5-chunked", "hdf5-gzip", "hdf5-lzf", "blosc2", "npz-compressed-fortran"]


@pytest.fixture(scope="module", params=[*STORED, "parts-compressed", "frames", "memory", "dask"])
def array(request, tmp_path_factory):
    """An array, and the values that it has."""
    if request.param == "memory":
        return VALUES, VALUES
    if request.param == "dask":
        return da.from_array(VALUES, chunks=((5, 0, 1, 17), 3, 4)).map_blocks(np.copy), VALUES
    layout, path = (LAYOUTS | COMPOSED)[request.param], tmp_path_factory.mktemp("windows") / "x"
    values = layout.write(path, VALUES, (6, 3, 5))
    return layout.open(path), values


@settings(max_examples=25)
@given(data=st.data())
def test_any_windows_are_slices_of_the_padded_array(array, data):
    darr, values = array
    axes = tuple(data.draw(st.permutations(range(3)))[: data.draw(st.integers(1, 2))])
    size = tuple(data.draw(st.integers(1, 12)) for _ in axes)
    before = tuple(data.draw(st.integers(-3, length + 2)) for length in size)
    expected = windows_of(values, size, axes, before, fill=-7)
    with dask.config.set({"array.chunk-size": data.draw(st.sampled_from(["20kB", "1MB"]))}):
        view = window_view(darr, size, axis=axes, before=before, fill=-7)
    assert (view.shape, view.dtype) == (expected.shape, expected.dtype)
    assert_same(view.compute(scheduler="sync"), expected)
    axis = data.draw(st.integers(0, view.ndim - 1))
    rows = data.draw(st.lists(st.integers(0, view.shape[axis] - 1), max_size=12))
    rows = np.array(data.draw(st.sampled_from([rows, sorted(rows)])), int)
    with dask.config.set({"array.chunk-size": data.draw(st.sampled_from([2000, "1MB"]))}):
        sample = take(view, rows, axis=axis, parallelism=2)
    assert_same(sample.compute(scheduler="sync"), expected.take(rows, axis))


def test_windows_on_a_cluster_and_windows_of_windows(array, cluster):
    darr, values = array
    once = windows_of(values, (5,), (0,), (2,))
    view = window_view(darr, 5)
    assert_same(take(view, [22, 0, 7], parallelism=2).compute(), once[[22, 0, 7]])
    assert_same(view.sum(axis=1).compute(), once.sum(axis=1))
    twice = take(window_view(view, 2, axis=-1), [8, 0])
    assert_same(twice.compute(), windows_of(once, (2,), (3,), (1,))[[8, 0]])


def test_patches_are_sampled_by_their_pixels_labels():
    cube, classes = positional((3, 20, 30)), positional((20, 30)) % 5
    patches = window_view(cube, 4, axis=(1, 2))
    chosen = balanced_indices(classes, 40, rng=0)
    expected = windows_of(cube, (4, 4), (1, 2), (2, 2))[chosen.coords]
    assert_same(balanced_take(patches, classes, 40, axis=(0, 1), rng=0).compute(), expected)


def test_batches_may_be_windows():
    view = window_view(range_array(100), 3, fill=-1)
    ((rows, labels),) = iter_batches(view, np.arange(100) // 50, 8, n_batches=1, rng=0)
    assert_same(rows[:, 1] // 50, labels)
    assert_same(rows[:, 0], rows[:, 1] - 1)


@pytest.mark.parametrize("budget", ["1MB", "4kB"])
def test_overlapping_windows_decode_each_chunk_once_however_many_tasks(tmp_path, budget):
    values = LAYOUTS["hdf5-gzip"].write(tmp_path / "x", positional((1000, 4)), (50, 4))
    with dask.config.set({"array.chunk-size": budget}):
        sample = take(window_view(tmp_path / "x", 82), np.arange(0, 1000, 7), parallelism=6)
    plan = explain(sample, analyze=True)
    assert len(plan.tasks) >= 6
    assert sum(task.exec_stats.chunks_decoded for task in plan.tasks) == plan.chunks_touched == 20
    assert_same(sample.compute(), windows_of(values, (82,), (0,), (41,))[::7])


@pytest.mark.parametrize("name", ["npy", "hdf5-contiguous", "zarr2-raw-nested"])
def test_a_window_reads_only_its_own_bytes(tmp_path, name):
    layout = LAYOUTS[name]
    layout.write(tmp_path / "x", positional((20_000, 16)), (1000, 16))
    view = window_view(layout.open(tmp_path / "x"), 82)
    plan = explain(take(view, [500, 3000, 7020, 19_000]), analyze=True)
    assert sum(task.exec_stats.bytes_read for task in plan.tasks) == 4 * 82 * 16 * 4


def test_windows_of_any_dask_array_compute_only_the_blocks_that_they_touch(no_compute):
    computed = []

    def noted(block, block_id=None):
        computed.append(block_id[0])
        return block

    with no_compute():
        darr = da.arange(1000, chunks=100).map_blocks(noted, meta=np.empty(0, int))
        sample = take(window_view(darr, 10), [750, 299, 255, 301])
    assert sample.compute()[:, 5].tolist() == [750, 299, 255, 301]
    assert sorted(computed) == [2, 3, 7]
    assert (explain(sample).path, explain(sample).chunks_touched) == ("general", 3)


def test_the_view_of_a_trillion_rows_has_a_small_graph(tmp_path):
    with h5py.File(tmp_path / "long.h5", "w") as file:
        recording = file.create_dataset("x", (10**12, 384), "i2", chunks=(1000, 384))
        recording[-10:] = positional((10, 384), "i2")
    view = window_view(tmp_path / "long.h5", 82, before=20)
    assert view.shape == (10**12, 82, 384)
    assert sum(map(len, view.chunks)) < 2**18
    assert_same(take(view, [10**12 - 1]).compute()[0, 11:21], positional((10, 384), "i2"))
    doubled = window_view(range_array(10**12).map_blocks(np.negative), 3)
    assert not doubled.dask.layers[doubled.name].is_materialized()
    assert take(doubled, [10**12 - 2]).compute().tolist() == [[3 - 10**12, 2 - 10**12, 1 - 10**12]]


def test_a_raw_recording_gives_waveforms_through_a_memory_map(tmp_path):
    values = positional((500, 4), "<i2")
    (tmp_path / "raw.dat").write_bytes(b"header" + values.tobytes())
    recording = np.memmap(tmp_path / "raw.dat", "<i2", "r", offset=6).reshape(-1, 4)
    sample = take(window_view(recording, 82, before=20), [100, 3])
    assert explain(sample).reason is None
    assert_same(sample.compute(), windows_of(values, (82,), (0,), (20,))[[100, 3]])


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(
    "field", ["S3", h5py.string_dtype(), h5py.enum_dtype({"low": 0, "high": 1}, "i1")]
)
def test_records_whose_fields_h5py_marks_have_windows(tmp_path, field, aligned):
    records = np.zeros(20, np.dtype([("mark", field), ("id", "i4")], align=aligned))
    records["id"] = np.arange(20)
    records["mark"] = (records["id"] % 2).astype("S1")
    with h5py.File(tmp_path / "records.h5", "w") as file:
        stored = file.create_dataset("x", data=records)[:]
    view = window_view(open_array(tmp_path / "records.h5", "x"), 3)
    expected = windows_of(stored, (3,), (0,), (1,), np.zeros((), stored.dtype))
    assert_same(view.compute(), expected)
    assert_same(take(view, [2], axis=1).compute(), expected[:, [2]])


def test_a_masked_array_keeps_its_mask_and_a_sparse_one_is_made_dense():
    masked = np.ma.masked_less(positional((20, 3)), 9)
    expected = [[[0] * 3, *masked[:2].tolist()], masked[1:4].tolist(), masked[3:6].tolist()]
    for darr in (masked, da.from_array(masked, chunks=4, asarray=False)):
        assert take(window_view(darr, 3), [0, 2, 4]).compute().tolist() == expected
        assert window_view(darr, 3).compute()[[0, 2, 4]].tolist() == expected
    sparse = da.from_array(masked.data, chunks=(4, 2)).map_blocks(scipy.sparse.csr_matrix)
    patches = windows_of(masked.data, (3, 2), (0, 1), (1, 1))
    view = window_view(sparse, (3, 2), axis=(0, 1))
    assert_same(view.compute(), patches)
    assert_same(take(view, [19, 3]).compute(), patches[[19, 3]])
    assert_same(take_points(view, [19, 3], [0, 2]).compute(), patches[[19, 3], [0, 2]])


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        ("f4", np.nan),
        ("f4", 0.1),
        ("i2", -3.0),
        ("u8", 2**64 - 1),
        ("?", True),
        ("U2", "ab"),
        ("T", "long text"),
        ("O", None),
        ("M8[s]", np.datetime64("NaT")),
        ("M8[s]", "2020-01-01"),
        ("i2,f4", (1, 0.5)),
    ],
)
def test_a_fill_that_the_dtype_holds_pads_the_edges(dtype, fill):
    values = positional((4,)).astype(dtype)
    expected = np.empty(6, dtype)
    expected[0], expected[1:5], expected[5] = fill, values, fill
    view = window_view(values, 3, fill=fill)
    assert_same(take(view, [3, 0]).compute(), np.stack([expected[3:], expected[:3]]))
    assert_same(view.compute()[[3, 0]], np.stack([expected[3:], expected[:3]]))


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *[("i2", fill) for fill in (np.nan, 0.5, 40_000, np.int32(70_000), "1", None, [1, 2])],
        *[("f2", 1e6), ("f4", 1j), ("f4", "1"), ("f4", None), ("u1", -1), ("?", 2), ("U2", "abc")],
        ("M8[D]", "2020-01-01T12"),
        ("i2,f4", (0.5, 1)),
    ],
)
def test_a_fill_that_the_dtype_cannot_hold_is_an_error(dtype, fill):
    with pytest.raises(ValueError, match="is no value of the array's dtype") as raised:
        window_view(np.zeros(4, dtype), 3, fill=fill)
    assert isinstance(raised.value, SamplingError)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (0, {}, "size must be"),
        (2.5, {}, "size must be"),
        (10**11, {}, "more than 64 GiB"),
        ((3, 3), {}, r"one entry for each of the axes \(0,\)"),
        (3, {"axis": (1, -2)}, "different axes"),
        (3, {"axis": 3}, "axis 3"),
        (3, {"before": 0.5}, "before must be an integer"),
        (3, {"before": (1, 1)}, "before="),
    ],
)
def test_bad_arguments_are_named(size, options, message):
    with pytest.raises(SamplingError, match=message):
        window_view(VALUES, size, **options)


@pytest.mark.parametrize("chunked", [False, True])
def test_the_view_of_a_data_array_is_checked_against_its_labels_coordinates(chunked):
    grid = {"y": np.arange(20.0), "x": np.arange(20)}
    cube = xr.DataArray(positional((3, 20, 20)), grid, ("band", "y", "x"))
    classes = xr.DataArray(positional((20, 20)) % 7, grid, ("y", "x"))
    view = window_view(cube.chunk(7) if chunked else cube, 3, axis=(1, 2))
    chosen = balanced_indices(classes, 30, rng=0)
    sample = balanced_take(view, classes.T, 30, axis=(0, 1), rng=0).compute()
    assert_same(sample[:, :, 1, 1], cube.values[:, *chosen.coords].T)
    with pytest.raises(SamplingError, match="opposite 'y' coordinates"):
        balanced_take(view, classes[::-1], 30, axis=(0, 1))
    with pytest.raises(SamplingError, match="different 'x' coordinates"):
        balanced_take(view, classes, axis=(0, 1), where=classes.assign_coords(x=grid["x"] + 1) > 0)


def test_views_that_differ_share_no_name(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    darr = open_array(tmp_path / "x.npy")
    options = [{}, {"fill": 1}, {"before": 0}, {"before": -1}, {"before": -2}, {"axis": 1}]
    views = [window_view(darr, 3, **each) for each in options]
    assert len({take(view, [0]).name for view in views}) == len(options)
    assert len({view.name for view in views}) == len(options)
    assert window_view(darr, 3).name == views[0].name


@pytest.mark.parametrize("before", [None, (20, 4)])
def test_windows_of_a_file_that_was_rewritten_in_other_chunks_are_refused(tmp_path, before):
    values = positional((20, 4))
    for chunks in (before, (5, 2)):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file.create_dataset("x", data=values, chunks=chunks)
        if chunks == before:
            darr = open_array(tmp_path / "a.h5")
    with pytest.raises(SamplingError, match="other chunks"):
        take(window_view(darr, 3, before=0), [4]).compute()
    assert_same(take_points(darr, [9, 0, 1], [0, 3, 0]).compute(), values[[9, 0, 1], [0, 3, 0]])


def test_blocks_of_different_dtypes_are_not_truncated():
    numbers = da.from_array(np.array([1, 2, 300, 400]), chunks=2)
    texts = numbers.map_blocks(lambda block: np.array(list(map(str, block))), dtype="U3")
    assert take(window_view(texts, 2, before=0), [1]).compute().tolist() == [["2", "300"]]
    masked = numbers[None].map_blocks(
        lambda block: np.ma.masked_array(block + 0.5 if block.max() > 2 else block, fill_value=-9),
        dtype=float,
    )
    assert take(masked, [0]).compute().tolist() == [[1, 2, 300.5, 400.5]]


def test_a_time_that_the_dtype_cannot_reach_is_no_fill():
    with pytest.raises(SamplingError, match="no value of"):
        window_view(np.zeros(3, "M8[ns]"), 2, fill=np.datetime64("3000-01-01"))
    assert window_view(np.zeros(3), 2, fill=2**70).compute()[0, 0] == 2**70


def test_fills_that_print_alike_stay_apart():
    darr, fills = da.from_array(np.array([1, 2], object), chunks=2), [0.1, 0.1 + 1e-12]
    views = [window_view(darr, 2, fill=np.array([fill, 0])) for fill in fills]
    assert [view[0, 0][0] for view in dask.compute(*views)] == fills


@pytest.mark.parametrize(
    "step", [lambda x: x, lambda x: x.astype("f4")[1:], lambda x: x.map_blocks(np.flip, 1)]
)
def test_a_negative_position_does_not_give_a_window_from_the_end(step):
    windows = step(window_view(np.arange(100), 9))
    for call in (
        lambda: take(windows, [5, -10]),
        lambda: take_points(windows, [-10], [0]),
        lambda: subset({"x": windows}, [-10]),
        lambda: subset(xr.DataArray(windows), [-10]),
    ):
        with pytest.raises(IndexError, match="-10 lies before the start"):
            call()
    assert_same(take(windows, [-1], axis=1).compute(), windows.compute()[:, -1:])

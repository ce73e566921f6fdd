"""A sample's own ``compute``, which runs the reads of its graph with less around them."""

from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from dask.callbacks import Callback

from dask_sampling import SamplingError, open_array, take, take_points, window_view
from tests.arrays import assert_same, positional
from tests.memory import allocating_under

VALUES = positional((400, 20_000))


@pytest.fixture(scope="module", params=["npy", "zarr"])
def darr(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compute")
    if request.param == "npy":
        np.save(folder / "x.npy", VALUES)
        return open_array(folder / "x.npy")
    return open_array(zarr.create_array(folder / "x", data=VALUES, chunks=(1, 20_000)))


def test_an_ascending_sample_of_many_blocks_is_never_held_twice(darr):
    with dask.config.set({"array.chunk-size": "2MB"}):
        sample = take(darr, np.arange(400), parallelism=2)
    with allocating_under(1.4 * VALUES.nbytes):
        values = sample.compute()
    assert_same(values, VALUES)


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    values = positional((8, 256, 256))
    path = tmp_path_factory.mktemp("cube") / "x"
    return values, open_array(zarr.create_array(path, data=values, chunks=(8, 64, 64)))


def patches_of(cube, corners):
    """Return the sample of patches of 32 × 32, and its values."""
    values, darr = cube
    padded = np.pad(values, [(0, 0), (0, 32), (0, 32)])
    expected = np.stack([padded[:, y : y + 32, x : x + 32] for y, x in corners])
    view = window_view(darr, (32, 32), axis=(1, 2), before=(0, 0))
    return take_points(view, *corners.T, parallelism=2), expected


@pytest.mark.parametrize("reach", [224, 256], ids=["inside", "past the edge"])
def test_patches_that_overlap_and_repeat_are_the_same_however_they_are_computed(cube, reach):
    corners = np.random.default_rng(0).integers(0, reach, (200, 2))
    sample, expected = patches_of(cube, np.concatenate([corners, corners[:30]]))
    assert_same(sample.compute(), expected)
    assert_same(dask.compute(sample)[0], expected)
    with ThreadPoolExecutor(2) as pool:
        assert_same(sample.compute(scheduler=pool), expected)


def test_patches_are_stitched_as_their_pieces_are_read(cube):
    sample, expected = patches_of(cube, np.random.default_rng(0).integers(0, 224, (2500, 2)))
    with allocating_under(1.7 * expected.nbytes):
        values = sample.compute(scheduler="sync")
    assert_same(values, expected)


def test_the_steps_of_a_view_follow_the_reads_of_several_tasks(darr):
    sample = take((darr[5:, ::-3] / 2).astype("f8"), [0, 3, 3, 394], parallelism=2)
    assert_same(sample.compute(), (VALUES[5:, ::-3] / 2).astype("f8")[[0, 3, 3, 394]])


def test_each_compute_gives_an_array_of_its_own(darr):
    sample = take(darr, [3, 3, 399, 0], parallelism=2)
    sample.compute()[:] = 0
    assert_same(sample.compute(), VALUES[[3, 3, 399, 0]])


def test_a_sample_that_was_assigned_to_gives_the_new_values(darr):
    sample = take(darr, [1, 300], parallelism=2)
    sample[:] = 7
    assert (sample.compute() == 7).all()


@pytest.mark.parametrize("parallelism", [1, 2])
def test_callbacks_and_a_configured_pool_see_the_tasks(darr, parallelism):
    sample, seen = take(darr, [1, 300], parallelism=parallelism), []
    with Callback(pretask=lambda key, *_: seen.append(key)):
        assert_same(sample.compute(), VALUES[[1, 300]])
    assert seen
    with ThreadPoolExecutor(1, initializer=seen.clear) as pool, dask.config.set(pool=pool):
        assert_same(sample.compute(), VALUES[[1, 300]])
    assert not seen


def test_tasks_that_saw_different_versions_of_a_file_are_refused(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, VALUES[:4])
    sample = take(path, [0, 3], parallelism=2)

    class ReplacingAfterEachTask(ThreadPoolExecutor):
        def submit(self, *arguments):
            task = super().submit(*arguments)
            task.result()
            np.save(path, -VALUES[:4])
            return task

    with (
        ReplacingAfterEachTask(1) as pool,
        pytest.raises(SamplingError, match="replaced in the middle"),
    ):
        sample.compute(scheduler=pool)


@pytest.mark.parametrize("rows", [[12, 15], [12], [3, 15], [3]])
@pytest.mark.parametrize("step", [lambda x: x, lambda x: x.T.T[:, :1], lambda x: window_view(x, 3)])
def test_changing_a_result_does_not_change_the_next(tmp_path, step, rows):
    np.save(tmp_path / "x.npy", np.zeros((10, 2)))
    sample = take(step(da.concatenate([open_array(tmp_path / "x.npy"), np.ones((10, 2))])), rows)
    expected = sample.compute().copy()
    for result in (sample.compute(), np.asarray(sample), dask.compute(sample)[0]):
        result[...] = 100
    assert_same(sample.compute(), expected)

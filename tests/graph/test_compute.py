"""A sample's own ``compute``, which runs the reads of its graph with less around them."""

from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import zarr
from dask.callbacks import Callback

from dask_sampling import SamplingError, open_array, take
from tests.arrays import assert_same, positional
from tests.memory import allocating_under

VALUES = positional((400, 20_000))


@pytest.fixture(params=["npy", "zarr"])
def darr(request, tmp_path):
    if request.param == "npy":
        np.save(tmp_path / "x.npy", VALUES)
        return open_array(tmp_path / "x.npy")
    return open_array(zarr.create_array(tmp_path / "x", data=VALUES, chunks=(1, 20_000)))


def test_an_ascending_sample_of_many_blocks_is_never_held_twice(darr):
    with dask.config.set({"array.chunk-size": "2MB"}):
        sample = take(darr, np.arange(400), parallelism=2)
    with allocating_under(1.4 * VALUES.nbytes):
        values = sample.compute()
    assert_same(values, VALUES)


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


def test_tasks_that_saw_different_versions_of_a_file_are_refused(tmp_path, monkeypatch):
    from dask_sampling.graph import in_place

    path, read = tmp_path / "x.npy", in_place.read_latest
    np.save(path, VALUES[:4])
    sample = take(path, [0, 3], parallelism=2)

    def read_and_replace(*arguments):
        values = read(*arguments)
        np.save(path, -VALUES[:4])
        return values

    monkeypatch.setattr(in_place, "read_latest", read_and_replace)
    with pytest.raises(SamplingError, match="replaced in the middle"):
        sample.compute(scheduler="sync")

import shutil

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

from dask_sampling import (
    SamplingError,
    balanced_take,
    explain,
    iter_batches,
    range_array,
    take,
    window_view,
)
from tests.arrays import assert_same, positional

pytestmark = [
    pytest.mark.filterwarnings("ignore:Consolidated metadata"),
    pytest.mark.filterwarnings("ignore:The specified chunks separate"),
    pytest.mark.filterwarnings("ignore:numpy.ndarray size changed"),
]
DIMS, SHAPE, CHUNKS, ROWS = ("time", "y", "x"), (30, 6, 4), (5, 6, 4), [3, 0, 2, 2]
ENGINES = ["h5netcdf", "netcdf4", "zarr"]


def write(path, engine, offset=0):
    values = positional(SHAPE, "f4") / 4 + offset
    holed = np.where(values % 5 == 0, np.nan, values)
    times = np.datetime64("2020", "ns") + positional(SHAPE, "i8") * np.timedelta64(1, "h")
    variables = {"plain": values, "packed": holed, "flag": values > 50, "times": times}
    data = xr.Dataset({name: (DIMS, own) for name, own in variables.items()})
    data = data.assign_coords(time=np.arange(30) + offset)
    layout = {"chunks": CHUNKS} if engine == "zarr" else {"chunksizes": CHUNKS, "zlib": True}
    encoding = {name: dict(layout) for name in variables}
    encoding["packed"].update(dtype="i2", scale_factor=0.25, add_offset=3.0, _FillValue=-999)
    if engine == "zarr":
        data.to_zarr(path, encoding=encoding, zarr_format=2)
    else:
        data.to_netcdf(path, engine=engine, encoding=encoding)
    return path


@pytest.fixture(scope="module", params=ENGINES)
def stored(request, tmp_path_factory):
    engine = request.param
    return write(tmp_path_factory.mktemp("xarray") / "data", engine), engine


@pytest.fixture(params=[None, {}, {"time": 20}], ids=["lazy", "stored chunks", "blocks"])
def dataset(request, stored):
    with xr.open_dataset(stored[0], engine=stored[1], chunks=request.param) as dataset:
        yield dataset


def assert_direct(sample):
    plan = explain(sample)
    assert (plan.path, plan.reason) == ("direct", None)


VIEWS = [
    lambda a: a,
    lambda a: a.isel(time=slice(4, None, 2), x=1),
    lambda a: a.isel(time=[29, 3, 8, 8], y=[4, 0, 1]),
    lambda a: a.transpose("x", "time", "y"),
    lambda a: a.transpose("y", "x", "time").isel(time=slice(20, 2, -1), x=[2]),
    lambda a: a.isel(y=slice(1)).squeeze("y").T,
]


@pytest.mark.parametrize("name", ["plain", "packed", "flag"])
def test_a_variable_and_its_views_are_read_from_the_file(dataset, name):
    for view in VIEWS:
        array = view(dataset[name])
        sample = take(array, ROWS)
        assert_direct(sample)
        assert_same(sample.compute(), array.compute().values[ROWS])


def test_arithmetic_and_windows_on_chunked_variables(stored):
    with xr.open_dataset(stored[0], engine=stored[1], chunks={}) as data:
        scale = xr.DataArray(np.arange(1.0, 5), dims="x")
        array = ((data.packed.fillna(0) - data.plain) / scale).where(data.flag).astype("f4")
        assert_direct(take(array, ROWS))
        assert_same(take(array, ROWS).compute(), array.values[ROWS])
        sample = take(window_view(data.packed, 3, before=0), [9])
        assert_direct(sample)
        assert_same(sample.compute()[0], data.packed.values[9:12])


@pytest.mark.parametrize("engine", ENGINES)
def test_many_files_on_a_cluster(tmp_path, engine, cluster):
    paths = [write(tmp_path / f"part{number}", engine, 30 * number) for number in range(3)]
    with xr.open_mfdataset(paths, engine=engine, data_vars="all") as data:
        labels = xr.DataArray(np.arange(90) // 30, coords={"time": data.time})
        sample = balanced_take(data.packed, labels, 90)
        assert_direct(sample)
        assert_same(sample.compute(), data.packed.compute(scheduler="sync").values)


def test_batches_of_a_variable_are_checked_against_its_coordinates(dataset):
    labels = xr.DataArray(np.arange(30), coords={"time": dataset.time})
    ((rows, drawn),) = iter_batches(dataset.packed, labels, 7, n_batches=1, rng=0)
    assert_same(rows, dataset.packed.values[drawn])
    with pytest.raises(SamplingError, match="opposite"):
        iter_batches(dataset.packed, labels[::-1], 7)


def test_what_xarray_must_decode_is_read_a_storage_chunk_at_a_time(dataset):
    sample = take(dataset.times, [1, 3, 27])
    plan = explain(sample, analyze=True)
    assert "xarray reads" in plan.reason
    assert sum(task.exec_stats.chunks_decoded for task in plan.tasks) == plan.chunks_touched == 2
    assert_same(sample.compute(), dataset.times.values[[1, 3, 27]])


def test_unfamiliar_private_classes_fall_back_to_xarray(dataset, monkeypatch, cluster):
    with monkeypatch.context() as patch:
        patch.setattr(xr.core.indexing.LazilyIndexedArray, "__module__", "elsewhere")
        sample = take(dataset.packed, [1, 3, 27])
    assert "xarray reads" in explain(sample).reason
    assert explain(sample).chunks_touched == 2
    with dask.config.set(scheduler="sync"):
        expected = dataset.packed.values[[1, 3, 27]]
    assert_same(sample.compute(), expected)


def assign(array):
    array[2] = -1


def add_in_place(array):
    array += 1


def replace_values(array):
    array.values = array.values * 2


def write_to_loaded(array):
    array.load().values[3] = -1


def change_the_encoding(array):
    array.encoding["scale_factor"] = 100


@pytest.mark.parametrize(
    "change", [assign, add_in_place, replace_values, write_to_loaded, change_the_encoding]
)
def test_a_variable_that_was_changed_after_opening(dataset, change):
    array = dataset.packed
    change(array)
    assert_same(take(array, ROWS).compute(), array.values[ROWS])


@pytest.mark.parametrize("engine", ["h5netcdf", "netcdf4"])
def test_a_file_that_was_replaced_under_xarray_gives_what_xarray_gives(tmp_path, engine):
    with xr.open_dataset(write(tmp_path / "a.nc", engine), engine=engine) as data:
        shutil.move(write(tmp_path / "b.nc", engine, 1000), tmp_path / "a.nc")
        assert_same(take(data.plain, ROWS).compute(), data.plain.values[ROWS])


@pytest.mark.parametrize("engine", ["h5netcdf", "netcdf4"])
def test_groups_short_variables_and_netcdf3(tmp_path, engine):
    import netCDF4

    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        group = file.createGroup("g")
        group.createDimension("t", None)
        group.createVariable("long", ">i2", "t", endian="big")[:] = np.arange(6)
        group.createVariable("short", "f4", "t", fill_value=-1)[:2] = 7
    with xr.open_dataset(tmp_path / "a.nc", engine=engine, group="g") as data:
        assert_direct(take(data.long, ROWS))
        for array in data.values():
            assert_same(take(array, ROWS).compute(), array.values[ROWS])
    xr.Dataset({"v": ("t", np.arange(6.0))}).to_netcdf(tmp_path / "3.nc", format="NETCDF3_CLASSIC")
    with xr.open_dataset(tmp_path / "3.nc") as data:
        assert_same(take(data.v, ROWS).compute(), np.arange(6.0)[ROWS])


def test_samples_and_opened_arrays_compute_in_a_dataset_beside_other_dask_arrays():
    arrays = {"sample": take(range_array(9), [4, 2]), "opened": range_array(2), "own": da.ones(2)}
    dataset = xr.Dataset({name: ("row", darr) for name, darr in arrays.items()})
    assert dataset.compute().to_array().values.tolist() == [[4, 2], [0, 1], [1, 1]]


def test_a_where_of_fewer_dimensions_may_keep_the_others_as_scalar_coordinates():
    land = xr.DataArray(np.arange(12).reshape(4, 3) % 2, {"y": range(4), "x": range(3)})
    sample = balanced_take(land.x + 10 * land.y, land, 12, where=land[0] == 1, rng=0)
    assert sample.compute().tolist() == [1, 11, 21, 31]

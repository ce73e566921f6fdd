"""Stores that earlier releases converted. They are never regenerated."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

from dask_sampling import hdf5_to_zarr, open_array, read_labels, take
from tests.arrays import assert_same
from tests.convert.stores import read, snapshot

VALUES = np.arange(60, dtype="f4").reshape(20, 3)
CUBE = np.arange(2 * 80 * 80, dtype="f4").reshape(2, 80, 80) // 80


@pytest.mark.parametrize("name", ["v1-format2.zarr", "v1-format3.zarr"])
def test_a_store_of_version_1_opens_whole(name):
    store = Path(__file__).with_name("saved") / name
    assert_same(open_array(store, "x").compute(), VALUES)
    assert_same(take(open_array(store, "x"), [19, 2]).compute(), VALUES[[19, 2]])
    assert read_labels(store, "meta/labels").tolist() == ["a", "é", "a", "b"] * 5
    group = zarr.open_group(store, mode="r")
    assert_same(group["x"][...], VALUES)
    assert (group.attrs["count"], group["x"].attrs["units"]) == (20, "mV")


def test_a_conversion_that_release_0_1_left_unfinished_starts_again(target, tmp_path):
    shutil.copytree(Path(__file__).with_name("saved") / "v1-unfinished-cube.zarr", target)
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        file["x"] = file["y"] = CUBE
    before = snapshot(target)
    with pytest.raises(FileExistsError, match=r"layout have changed.*overwrite"):
        hdf5_to_zarr(source, target, verify=False)
    assert snapshot(target) == before
    assert not hdf5_to_zarr(source, target, verify=False, overwrite=True).resumed_bytes
    hdf5_to_zarr(source, tmp_path / "fresh.zarr")
    assert snapshot(target) == snapshot(tmp_path / "fresh.zarr")
    assert_same(read(target), CUBE)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_a_netcdf_store_of_a_release_opens_whole(release, zarr_format):
    store = Path(__file__).with_name("saved") / f"{release}-format{zarr_format}.zarr"
    assert_same(open_array(store, "cube").compute(), CUBE)
    assert read_labels(store, "in%5Cout").tolist() == ["é", "b"]
    found = xr.load_dataset(store, engine="zarr")
    assert_same(found["cube"].values, CUBE)
    assert (found["cube"].dims, found["cube"].attrs["valid_max"]) == (("t", "y", "x"), np.inf)
    np.testing.assert_array_equal(found["short"], [7, np.nan])


@pytest.mark.filterwarnings("error")
def test_records_are_described_as_in_version_1_under_every_release_of_zarr(tmp_path, target):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["x"] = np.ones(3, [("a", [("b", "i2")])])
    hdf5_to_zarr(tmp_path / "in.h5", target)
    own = json.loads((target / "x" / "zarr.json").read_text())
    root = json.loads((target / "zarr.json").read_text())
    inner = {"name": "structured", "configuration": {"fields": [["b", "int16"]]}}
    assert own["data_type"] == {"name": "structured", "configuration": {"fields": [["a", inner]]}}
    assert own["codecs"][0] == {"name": "bytes", "configuration": {"endian": "little"}}
    assert root["consolidated_metadata"]["metadata"]["x"] == own

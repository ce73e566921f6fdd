"""Stores that earlier releases converted. They are never regenerated."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

from dask_sampling import hdf5_to_zarr, open_array, read_labels, take
from dask_sampling.convert import conversion
from tests.arrays import assert_same
from tests.convert.stores import read, snapshot

VALUES = np.arange(60, dtype="f4").reshape(20, 3)
# Release 0.1.0 was stopped after the first of two copies of each. It kept a cube's planes whole.
UNFINISHED = {"rows": VALUES, "cube": np.arange(2 * 80 * 80, dtype="f4").reshape(2, 80, 80) // 80}


@pytest.mark.parametrize("name", ["v1-format2.zarr", "v1-format3.zarr"])
def test_a_store_of_version_1_opens_whole(name):
    store = Path(__file__).with_name("saved") / name
    assert_same(open_array(store, "x").compute(), VALUES)
    assert_same(take(open_array(store, "x"), [19, 2]).compute(), VALUES[[19, 2]])
    assert read_labels(store, "meta/labels").tolist() == ["a", "é", "a", "b"] * 5
    group = zarr.open_group(store, mode="r")
    assert_same(group["x"][...], VALUES)
    assert (group.attrs["count"], group["x"].attrs["units"]) == (20, "mV")


@pytest.fixture
def unfinished(tmp_path, target, monkeypatch):
    """Put a saved unfinished store at the target, and return its source."""
    # The store was written with these two changes too, as a source's path and times never recur.
    real = conversion._fingerprint
    monkeypatch.setattr(conversion, "_fingerprint", lambda _, documents: real("source", documents))
    monkeypatch.setattr("dask_sampling.convert.tasks._MOST_PARTS_IN_TASK", 1)

    def restore(kind):
        shutil.copytree(Path(__file__).with_name("saved") / f"v1-unfinished-{kind}.zarr", target)
        with h5py.File(tmp_path / "in.h5", "w") as file:
            file["x"] = file["y"] = UNFINISHED[kind]
        return tmp_path / "in.h5"

    return restore


def test_an_unfinished_store_of_the_same_layout_resumes(unfinished, target):
    report = hdf5_to_zarr(unfinished("rows"), target)
    assert 0 < report.resumed_bytes < report.target_bytes
    for name in "xy":
        assert_same(read(target, name), VALUES)


def test_an_unfinished_store_of_another_layout_starts_again(unfinished, target, tmp_path):
    source = unfinished("cube")
    before = snapshot(target)
    with pytest.raises(FileExistsError, match=r"layout have changed.*overwrite"):
        hdf5_to_zarr(source, target, verify=False)
    assert snapshot(target) == before
    assert not hdf5_to_zarr(source, target, verify=False, overwrite=True).resumed_bytes
    hdf5_to_zarr(source, tmp_path / "fresh.zarr")
    assert snapshot(target) == snapshot(tmp_path / "fresh.zarr")
    assert_same(read(target), UNFINISHED["cube"])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_netcdf_store_of_release_0_2_opens_whole(zarr_format):
    store = Path(__file__).with_name("saved") / f"0.2.0-format{zarr_format}.zarr"
    assert_same(open_array(store, "cube").compute(), UNFINISHED["cube"])
    assert read_labels(store, "in%5Cout").tolist() == ["é", "b"]
    found = xr.load_dataset(store, engine="zarr")
    assert_same(found["cube"].values, UNFINISHED["cube"])
    assert (found["cube"].dims, found["cube"].attrs["valid_max"]) == (("t", "y", "x"), np.inf)
    np.testing.assert_array_equal(found["short"], [7, np.nan])

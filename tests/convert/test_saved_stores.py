"""Stores that earlier releases converted. They are never regenerated."""

from pathlib import Path

import numpy as np
import pytest
import zarr

from dask_sampling import open_array, read_labels, take
from tests.arrays import assert_same

VALUES = np.arange(60, dtype="f4").reshape(20, 3)


@pytest.mark.parametrize("name", ["v1-format2.zarr", "v1-format3.zarr"])
def test_a_store_of_version_1_opens_whole(name):
    store = Path(__file__).with_name("saved") / name
    assert_same(open_array(store, "x").compute(), VALUES)
    assert_same(take(open_array(store, "x"), [19, 2]).compute(), VALUES[[19, 2]])
    assert read_labels(store, "meta/labels").tolist() == ["a", "é", "a", "b"] * 5
    group = zarr.open_group(store, mode="r")
    assert_same(group["x"][...], VALUES)
    assert (group.attrs["count"], group["x"].attrs["units"]) == (20, "mV")

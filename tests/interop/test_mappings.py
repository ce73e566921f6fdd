import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from dask_sampling import SamplingError, balanced_indices, explain, open_array, range_array, subset
from tests.arrays import assert_same, positional

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VALUES = positional((60, 4))
TABLE = pd.DataFrame({"kind": list("aab") * 20, "n": np.arange(60)}, [f"c{n}" for n in range(60)])
CELLS = xr.DataArray(VALUES, {"cell": TABLE.index}, ("cell", "gene"))
CHOSEN = balanced_indices(TABLE.kind, 12, order="shuffle", rng=0)
GRID = {"y": np.arange(8.0), "x": np.arange(8) + 20}
CUBE = xr.DataArray(positional((3, 8, 8)), GRID, ("band", "y", "x"))
COVER = CUBE[0].drop_attrs() % 3


@pytest.mark.parametrize("rows", [CHOSEN, [59, -60, 3, 3], [], TABLE.n > 50, VALUES[:, 0] < 30])
def test_every_member_gives_the_same_rows(tmp_path, no_compute, rows):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(7, 4), compression="gzip")
    arrays = {"path": tmp_path / "x.h5", 2: open_array(VALUES) + 0, "numpy": VALUES, "named": CELLS}
    tables = {"table": TABLE, "column": TABLE.n, "counted": TABLE.reset_index()}
    data = {**tables, **arrays, "names": TABLE.index, "row": range_array(60)}
    with no_compute():
        found = subset(data, rows)
    at = np.arange(60)[np.asarray(rows) if len(rows) else []]
    assert list(found) == list(data)
    assert explain(found["path"]).path == "direct"
    assert found["names"].equals(TABLE.index[at])
    assert_same(found["row"].compute(), at)
    for name in arrays:
        assert_same(found[name].compute(), VALUES[at])
    for name, table in tables.items():
        assert found[name].equals(table.iloc[at])


def test_a_table_has_its_rows_whichever_axis_the_arrays_have():
    found = subset({"cells": TABLE, "matrix": VALUES.T}, CHOSEN, axis=1)
    assert_same(found["matrix"].compute(), VALUES[CHOSEN].T)
    assert found["cells"].equals(TABLE.iloc[CHOSEN.indices])


@pytest.mark.parametrize("labels", [COVER, COVER.values])
def test_a_raster_gives_pixels_and_named_members_may_be_transposed(labels):
    chosen = balanced_indices(labels, 9, rng=0)
    data = {"plain": COVER.values, "cube": CUBE, "turned": CUBE.transpose("band", "x", "y")}
    found = subset(data, chosen, axis=(-2, -1))
    assert_same(found["plain"].compute(), chosen.labels)
    for name in ("cube", "turned"):
        assert_same(found[name].compute(), CUBE.values[:, *chosen.coords])


def test_named_members_need_no_axis():
    chosen = balanced_indices(COVER.T, 9, rng=0)
    found = subset({"cube": CUBE, "cover": COVER}, chosen)
    assert_same(found["cover"].compute(), chosen.labels)
    assert_same(found["cube"].compute(), CUBE.values[:, *chosen.coords[::-1]])


@pytest.mark.parametrize(
    ("data", "rows", "options", "message"),
    [
        (
            {"a": VALUES, "b": VALUES[1:]},
            [0],
            {},
            r"'b' has shape \(59,\), but 'a' has shape \(60,\)",
        ),
        ({"a": VALUES, "b": TABLE[1:]}, CHOSEN, {}, "60 labels, but axis 0 of 'b' has length 59"),
        ({"a": VALUES[1:]}, CHOSEN, {}, "60 labels, but axis 0 of 'a' has length 59"),
        ({"a": VALUES, "b": TABLE[::-1]}, CHOSEN, {}, "Selection and 'b' have opposite row names"),
        ({"a": TABLE, "b": TABLE.n.sample(frac=1, random_state=0)}, [0], {}, "row names"),
        ({"a": TABLE, "b": TABLE.rename(str.upper)}, [0], {}, "different row names"),
        ({"a": CELLS, "b": TABLE.rename(str.upper)}, [0], {}, "different row names"),
        ({"a": CELLS, "b": CELLS[::-1]}, [0], {}, "opposite 'cell' coordinates"),
        ({"a": CELLS.drop_vars("cell"), "b": CELLS, "c": CELLS[::-1]}, [0], {}, "'b' and 'c'"),
        ({"a": TABLE}, (TABLE.n > 5)[::-1], {}, "row names"),
        ({"a": VALUES}, [60], {}, "out of range"),
        ({"a": VALUES[..., None], "b": VALUES}, [0], {"axis": 2}, "Member 'b': axis 2"),
        ({"a": VALUES, "b": "absent.h5"}, [0], {}, "Member 'b': .*absent.h5"),
        ({"a": VALUES, "b": 3}, [0], {}, "Member 'b'"),
        ({"a": VALUES}, [0], {"axis": (0, 1)}, "needs a Selection"),
        ({"a": COVER.values}, balanced_indices(COVER), {}, "an axis for each dimension"),
        ({"a": CUBE, "b": COVER.to_series()}, balanced_indices(COVER), {}, "'b' is a table"),
        ({"a": CUBE, "b": CUBE[:, ::-1]}, balanced_indices(COVER), {}, "opposite 'y'"),
    ],
)
def test_members_that_disagree_are_named(data, rows, options, message):
    with pytest.raises(SamplingError, match=message):
        subset(data, rows, **options)


def test_a_default_index_beside_its_own_numbers_in_another_order_is_refused():
    table = TABLE.reset_index()
    subset({"a": table[::2], "b": table[:30]}, [0])
    with pytest.raises(SamplingError, match="row names"):
        subset({"a": table, "b": table.sort_values("kind")}, [0])


def test_storage_options_reach_the_members_that_are_urls(tmp_path, http_server):
    np.save(tmp_path / "x.npy", VALUES)
    http_server.fault = lambda request: None if request.headers.get("X-Key") == "open" else 401
    data = {"far": http_server.url("x.npy"), "near": VALUES}
    found = subset(data, CHOSEN, storage_options={"headers": {"X-Key": "open"}})
    assert_same(found["far"].compute(), VALUES[CHOSEN])

import os
import subprocess
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from dask_sampling import SamplingError, balanced_indices, explain, iter_batches, subset
from tests.arrays import assert_same, positional

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")


def make_scene():
    y, x = np.linspace(50, 49, 12), np.arange(12) * 30
    variables = {
        "cube": (("band", "y", "x"), positional((3, 12, 12), "f4"), {"units": "K"}),
        "apart": (("x", "band", "y"), positional((12, 3, 12))),
        "cover": (("y", "x"), positional((12, 12), "u1") % 5),
        "seen": (("y", "x"), np.datetime64("2020-01-01", "ns") + positional((12, 12), "m8[D]")),
        "of_y": (("band", "y"), positional((3, 12)) % 2 == 0),
        "name": ("x", np.array([f"n{n}" for n in range(12)], object)),
        "gain": ("band", [0.5, 1.5, 2.5]),
        "crs": ((), 4326),
    }
    coords = {
        "y": ("y", y, {"axis": "Y"}),
        "x": x,
        "band": ["r", "g", "b"],
        "lat": (("y", "x"), np.add.outer(y, x / 1000), {"units": "degrees"}),
        "track": ("x", x + 7),
        "year": 2020,
    }
    scene = xr.Dataset(variables, coords, {"title": "synthetic"})
    scene["cube"][1, 2:9] = np.nan
    return scene


SCENE = make_scene()
PIXELS = balanced_indices(SCENE.cover, 20, order="shuffle", rng=0)
Y, X = (xr.Variable("sample", at) for at in PIXELS.coords)


@pytest.fixture(scope="module", params=["memory", "dask", "netcdf", "netcdf chunks", "zarr chunks"])
def scene(request, tmp_path_factory):
    if request.param in ("memory", "dask"):
        yield SCENE if request.param == "memory" else SCENE.chunk(5)
        return
    path = tmp_path_factory.mktemp("scene") / "scene"
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    if "zarr" in request.param:
        SCENE.to_zarr(path, zarr_format=2, encoding={"cube": {**packing, "chunks": (2, 5, 5)}})
    else:
        packing |= {"chunksizes": (2, 5, 5), "zlib": True}
        SCENE.to_netcdf(path, engine="h5netcdf", encoding={"cube": packing})
    engine = "zarr" if "zarr" in request.param else "h5netcdf"
    with xr.open_dataset(path, engine=engine, chunks={} if " " in request.param else None) as data:
        yield data


def assert_as_isel(found, expected):
    assert type(found) is type(expected)
    assert found.encoding == expected.encoding
    assert set(found.xindexes) == set(expected.xindexes)
    xr.testing.assert_identical(found.compute(), expected.compute())
    if isinstance(found, xr.Dataset):
        assert list(found.data_vars) == list(expected.data_vars)
    for name in [*found.coords, *getattr(found, "data_vars", ())]:
        assert found[name].encoding.keys() == expected[name].encoding.keys()
        assert found[name].values.dtype == expected[name].values.dtype


def test_pixels_are_those_of_pointwise_isel(scene, no_compute):
    with no_compute():
        found, cube = subset(scene, PIXELS), subset(scene.cube, PIXELS)
    assert isinstance(found.cube.data, da.Array)
    assert isinstance(cube.data, da.Array)
    assert_as_isel(found, scene.isel(y=Y, x=X))
    assert_as_isel(cube, scene.cube.isel(y=Y, x=X))
    assert_same(found.cover.values, PIXELS.labels)
    if "source" in scene.encoding:
        assert explain(found.cube.data).path == explain(cube.data).path == "direct"
        assert explain(found.lat.data).path == "direct"


@pytest.mark.parametrize("rows", [[11, -12, 3, 3], [], np.arange(12) % 5 == 0])
def test_rows_are_those_of_isel(scene, rows):
    expected = scene.compute().isel(x=np.arange(12)[rows])
    expected.encoding = scene.encoding
    assert_as_isel(subset(scene, rows, dim="x"), expected)
    assert_as_isel(subset(scene.cube, rows, axis=-1), expected.cube)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (SCENE.cover, {"dim": ("x", "y")}),
        (SCENE.cover, {"axis": (1, 2)}),
        (SCENE.cover.values, {"dim": ["y", "x"]}),
        (SCENE.cover.values, {"axis": (1, 2)}),
        (xr.DataArray(SCENE.cover.values), {"axis": (1, 2)}),
        (SCENE.cover.rename(y="row", x="column"), {"dim": ("y", "x")}),
        (SCENE.cover.expand_dims(band=[1]), {}),
        (SCENE.cover.expand_dims("time"), {"dim": ("y", "x")}),
        (SCENE.cover.assign_coords(y=SCENE.y.astype("f4")), {}),
    ],
)
def test_the_dimensions_come_from_the_labels_or_the_caller(labels, options):
    chosen = balanced_indices(labels, 20, order="shuffle", rng=0)
    assert_as_isel(subset(SCENE.cube, chosen, **options), SCENE.cube.isel(y=Y, x=X))


def test_labels_may_be_transposed_or_lie_along_one_dimension():
    chosen = balanced_indices(SCENE.cover.T, 20, rng=0)
    assert_same(subset(SCENE, chosen).cover.values, chosen.labels)
    for labels in (SCENE.cover[0].reset_coords(drop=True), SCENE.cover[0].to_series()):
        chosen = balanced_indices(labels, 7, rng=0)
        assert_as_isel(subset(SCENE, chosen), SCENE.isel(x=chosen.indices))
    assert_as_isel(subset(SCENE, SCENE.x > 200), SCENE.isel(x=SCENE.x > 200))
    assert_as_isel(subset(SCENE[["cover", "gain"]], [4]), SCENE[["cover", "gain"]].isel(y=[4]))


def test_stacked_categorical_and_bare_dimensions_are_as_in_isel():
    stacked = SCENE[["cube", "cover"]].stack(pixel=("y", "x"))
    chosen = balanced_indices(stacked.cover, 20, rng=0)
    assert_as_isel(subset(stacked, chosen), stacked.isel(pixel=chosen.indices))
    assert_as_isel(subset(stacked.cube, chosen), stacked.cube.isel(pixel=chosen.indices))
    kinds = SCENE.assign(kind=("x", pd.Categorical(list("abc") * 4)))
    assert_as_isel(subset(kinds, PIXELS), kinds.isel(y=Y, x=X))
    assert_as_isel(subset(kinds.kind, [5, 1]), kinds.kind[[5, 1]])
    bare = SCENE.drop_vars(["y", "x", "lat", "track"])
    assert_as_isel(subset(bare, PIXELS), bare.isel(y=Y, x=X))


QUERY_PLANNING = """
import dask.array as da, numpy as np, xarray as xr
from dask_sampling import subset
assert da.array_expr_enabled()
data = xr.DataArray(np.arange(12).reshape(3, 4))
xr.testing.assert_identical(subset(data, [2, 0]).compute(), data[[2, 0]])
"""


def test_it_works_with_query_planning():
    subprocess.run(
        [sys.executable, "-c", QUERY_PLANNING],
        env={**os.environ, "DASK_ARRAY__QUERY_PLANNING": "True"},
        cwd=Path(__file__).parents[2],
        check=True,
    )


def test_a_sample_can_be_saved_and_read_on_a_cluster(scene, tmp_path, cluster):
    found = subset(scene[["cube", "cover"]], PIXELS).compute()
    found.to_netcdf(tmp_path / "sample.nc", engine="h5netcdf")
    saved = xr.load_dataset(tmp_path / "sample.nc", engine="h5netcdf")
    xr.testing.assert_equal(saved, SCENE[["cube", "cover"]].isel(y=Y, x=X))


@pytest.mark.parametrize(
    ("data", "rows", "options", "message"),
    [
        (SCENE.sortby("y"), PIXELS, {}, "opposite 'y' coordinates"),
        (SCENE.roll(x=1, roll_coords=True), PIXELS, {}, "different 'x' coordinates"),
        (SCENE.assign_coords(x=SCENE.x + 30), PIXELS, {}, "different 'x' coordinates"),
        (SCENE.sortby("y").rename(y="n"), PIXELS, {"dim": ("n", "x")}, "opposite 'n'"),
        (SCENE.isel(y=slice(1, None)), PIXELS, {}, "'y' has length 12 in the labels, but 11"),
        (SCENE.rename(y="n"), PIXELS, {}, "Pass the matching ones as dim"),
        (SCENE, PIXELS, {"dim": "y"}, "one dimension for each"),
        (SCENE.cube, balanced_indices(SCENE.cover.values), {}, "one dimension for each"),
        (SCENE.cube, balanced_indices(np.arange(12) % 2), {}, "'band' has length 12"),
        (SCENE.rename(band="sample"), PIXELS, {}, "'sample', which data has already"),
        (SCENE, balanced_indices(SCENE.cover[0].to_series()[::-1]), {}, "row names"),
        (SCENE, (SCENE.x > 200)[::-1], {}, "opposite 'x'"),
        (SCENE, [0], {}, "Pass dim"),
        (SCENE, [0], {"dim": "X"}, "no dimension 'X'. It has 'x'"),
        (SCENE, [0], {"dim": ("y", "y")}, "different dimensions"),
        (SCENE, [0], {"dim": ("y", "x")}, "need a Selection"),
        (SCENE, [0], {"dim": "y", "axis": 1}, "either dim or axis"),
        (SCENE, [12], {"dim": "y"}, "out of range for axis 'y'"),
        (SCENE.crs, [0], {}, "0 dimensions"),
    ],
)
def test_mistakes_are_named(data, rows, options, message):
    with pytest.raises(SamplingError, match=message):
        subset(data, rows, **options)


@pytest.mark.parametrize("chunks", [None, {}])
def test_real_netcdf_files_are_as_in_isel(corpus, chunks):
    paths = sorted(corpus.glob("*/*.nc"))
    assert paths
    for path in paths:
        with xr.open_dataset(path, chunks=chunks) as data:
            for dim, length in data.sizes.items():
                rows = [length - 1, 0, length // 2, 0]
                assert_as_isel(subset(data, rows, dim=dim), data.isel({dim: rows}))
            largest = max(data.data_vars.values(), key=lambda each: each.size)
            if largest.ndim > 1:
                layer = largest[(0,) * (largest.ndim - 2)]
                chosen = balanced_indices(layer > layer.mean(), 50, rng=0)
                at = dict(zip(layer.dims, chosen.coords, strict=True))
                expected = data.isel({dim: ("sample", each) for dim, each in at.items()})
                assert_as_isel(subset(data, chosen), expected)


@pytest.mark.parametrize(
    "use",
    [
        lambda data: subset(data, [1, -1]),
        lambda data: next(iter_batches(data, [0, 1] * 3, 2, n_batches=1))[0],
        lambda data: next(iter_batches({k: v.data for k, v in data.variables.items()}, [0] * 6, 2))[
            0
        ],
    ],
    ids=["subset", "batches", "batches of a mapping"],
)
def test_the_work_for_each_variable_does_not_grow_with_their_number(use):
    class Name(str):
        """Counts how often any name is looked up."""

        looked_up = 0

        def __hash__(self):
            Name.looked_up += 1
            return super().__hash__()

    def look_ups_each(count):
        data = xr.Dataset({Name(f"v{at}"): ("row", np.arange(6) + 6 * at) for at in range(count)})
        Name.looked_up = 0
        found = use(data)
        assert list(found) == list(data)
        assert_same(np.asarray(found[f"v{count - 1}"]) // 6, np.full(2, count - 1))
        return Name.looked_up / count

    assert look_ups_each(256) < 2 * look_ups_each(32)

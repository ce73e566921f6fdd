import numpy as np
import pytest
import xarray as xr

from dask_sampling import (
    SamplingError,
    Strata,
    balanced_indices,
    balanced_take,
    explain,
    open_array,
)
from tests.arrays import assert_same, positional

VALUES = positional((500, 4))
LABELS = np.repeat([2, 0, 1], [470, 25, 5])
CUBE = positional((3, 20, 30))
RASTER = (np.arange(600).reshape(20, 30) ** 2 // 70_000).astype("u1")


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "values.npy", VALUES)
    return tmp_path / "values.npy"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"N": 40, "order": "shuffle", "strategy": "equal"},
        {"per_cluster": 7, "order": "cluster", "exclude": [0]},
        {"N": 9, "clusters": [1, 2], "where": np.arange(500) % 2 == 0},
        {"N": 0},
    ],
)
def test_it_takes_the_rows_of_balanced_indices(path, options, no_compute):
    with no_compute():
        sample = balanced_take(open_array(path), LABELS, rng=5, **options)
    assert_same(sample.compute(), VALUES[balanced_indices(LABELS, rng=5, **options).indices])
    assert explain(sample).path == "direct"


def test_labels_may_be_a_strata_a_selection_or_a_column(path):
    selection = balanced_indices(LABELS, 30, rng=1)
    assert_same(balanced_take(path, selection).compute(), VALUES[selection.indices])
    for labels in (Strata(LABELS), LABELS[:, None], LABELS[None]):
        sample = balanced_take(VALUES.T, labels, 30, axis=-1, rng=1)
        assert_same(sample.compute(), VALUES[selection.indices].T)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (LABELS[1:], {}, "499 labels, but axis 0 of the array has length 500"),
        (balanced_indices(LABELS[1:], 5), {}, "499 labels"),
        (LABELS[:4], {}, "would fit axis=1"),
        (np.eye(3)[LABELS], {}, "one-hot"),
        (LABELS, {"N": -1}, "N must"),
        (LABELS, {"N": 2.5}, "N must"),
        (LABELS, {"axis": (0, 0)}, "different axes"),
        (balanced_indices(LABELS, 5), {"N": 3}, "already drawn"),
        (balanced_indices(LABELS, 5), {"order": "shuffle"}, "already drawn"),
    ],
)
def test_mistakes_raise_before_compute(path, labels, options, message):
    with pytest.raises(SamplingError, match=message):
        balanced_take(path, labels, **options)


def test_a_raster_samples_pixels_as_numpy_indexes_them():
    y, x = balanced_indices(RASTER, 40, rng=2).coords
    for cube, axis, expected in [
        (CUBE, (1, 2), CUBE[:, y, x]),
        (CUBE.transpose(0, 2, 1), (2, 1), CUBE[:, y, x]),
        (CUBE.transpose(1, 2, 0), (0, 1), CUBE[:, y, x].T),
        (CUBE.transpose(1, 0, 2), (0, 2), CUBE[:, y, x].T),
    ]:
        assert_same(balanced_take(cube, RASTER, 40, axis=axis, rng=2).compute(), expected)


@pytest.fixture
def scene():
    coords = {"y": np.linspace(50, 49, 20), "x": np.linspace(7, 8, 30)}
    return xr.Dataset({"cube": (("band", "y", "x"), CUBE), "cover": (("y", "x"), RASTER)}, coords)


def test_data_arrays_match_by_name_in_memory_chunked_and_on_file(scene, tmp_path):
    eligible = scene.cover > 0
    y, x = balanced_indices(RASTER, 40, where=eligible.values, rng=2).coords
    scene.to_netcdf(tmp_path / "scene.nc", engine="h5netcdf")
    rounded = scene.cover.assign_coords(x=scene.x.astype("f4")).T
    with xr.open_dataset(tmp_path / "scene.nc", engine="h5netcdf") as on_file:
        for cube in (scene.cube, scene.cube.chunk(7), on_file.cube):
            sample = balanced_take(cube, rounded, 40, where=eligible.T, rng=2)
            assert_same(sample.compute(), CUBE[:, y, x])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda cover: cover[::-1], "opposite 'y' coordinates"),
        (lambda cover: cover.assign_coords(x=cover.x + 0.01), "different 'x' coordinates"),
        (lambda cover: cover.rename(x="lon"), "'lon'"),
        (lambda cover: cover[1:], "'y' has length 19"),
    ],
)
def test_dimensions_that_disagree_are_named(scene, change, message):
    with pytest.raises(ValueError, match=message):
        balanced_take(scene.cube, change(scene.cover))
    with pytest.raises(ValueError, match=message):
        balanced_take(scene.cube, RASTER, axis=(1, 2), where=change(scene.cover) > 0)


def test_labels_may_be_an_iterator():
    sample = balanced_take(VALUES, map(int, LABELS), 20, rng=0)
    assert_same(sample.compute(), VALUES[balanced_indices(LABELS, 20, rng=0).indices])

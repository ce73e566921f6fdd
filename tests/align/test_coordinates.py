"""Two things that are paired by position must agree in all that they say of themselves."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from dask_sampling import (
    SamplingError,
    Strata,
    balanced_indices,
    balanced_split,
    balanced_take,
    open_array,
    subset,
    take,
    take_points,
    window_view,
)
from tests.arrays import assert_same, positional

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GRID = {"y": np.linspace(50, 49, 10), "x": np.arange(10) * 30}
CUBE = xr.DataArray(positional((10, 10, 10)), GRID, ("band", "y", "x"))
COVER = CUBE[0] % 3
TABLE = pd.DataFrame({"kind": list("aab") * 20, "n": np.arange(60)}, [f"c{n}" for n in range(60)])
CELLS = xr.DataArray(positional((60, 60)), {"cell": TABLE.index}, ("cell", "gene"))
KINDS = xr.DataArray(TABLE.kind.rename_axis("cell"))

DRAWS = {
    "one draw": lambda labels: balanced_indices(labels, 30, rng=0),
    "strata": lambda labels: Strata(labels).draw(30, rng=0),
    "split": lambda labels: balanced_split(labels, {"a": 30, "b": 9}, rng=0)["a"],
    "groups": lambda labels: balanced_split(labels, {"a": 30}, groups=CUBE[1], rng=0)["a"],
    "pickled": lambda labels: pickle.loads(pickle.dumps(balanced_indices(labels, 30, rng=0))),
    "pickled strata": lambda labels: pickle.loads(pickle.dumps(Strata(labels))).draw(30, rng=0),
    "dask": lambda labels: balanced_indices(labels.chunk(4), 30, share_chunks=(2, 2), rng=0),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_selection_remembers_its_labels_dimensions(draw):
    chosen = draw(COVER.T)
    x, y = chosen.coords
    for options in ({}, {"axis": (1, 2)}, {"axis": (2, 1)}):
        assert_same(balanced_take(CUBE, chosen, **options).compute(), CUBE.values[:, y, x])
    patches = balanced_take(window_view(CUBE, 3, axis=(1, 2)), chosen, axis=(0, 1))
    assert_same(patches.compute()[:, :, 1, 1], CUBE.values[:, y, x].T)
    for data in (CUBE[:, ::-1], window_view(CUBE[:, ::-1], 3, axis=(1, 2))):
        with pytest.raises(SamplingError, match="opposite 'y' coordinates"):
            balanced_take(data, chosen)
    with pytest.raises(SamplingError, match="different 'x' coordinates"):
        balanced_take(CUBE.assign_coords(x=CUBE.x + 30), chosen)


def test_strata_are_matched_as_their_labels_are():
    x, y = balanced_indices(COVER.T, 30, rng=0).coords
    assert_same(balanced_take(CUBE, Strata(COVER.T), 30, rng=0).compute(), CUBE.values[:, y, x])
    with pytest.raises(SamplingError, match="opposite 'y'"):
        balanced_take(CUBE[:, ::-1], Strata(COVER))


def test_names_that_xarray_made_up_say_nothing():
    chosen = balanced_indices(xr.DataArray(COVER.values), 30, rng=0)
    for data in (CUBE, xr.DataArray(CUBE.values)):
        sample = balanced_take(data, chosen, axis=(1, 2))
        assert_same(sample.compute(), CUBE.values[:, *chosen.coords])


def test_dimensions_of_other_names_are_refused():
    chosen = balanced_indices(COVER, 30, rng=0)
    for data, axis in ((CUBE.rename(y="lat"), (1, 2)), (CUBE.drop_vars(GRID), (0, 1))):
        with pytest.raises(SamplingError, match=r"dimensions \('y', 'x'\) and"):
            balanced_take(data, chosen, axis=axis)


def in_crs(array, crs):
    return array.assign_coords(spatial_ref=((), 0, {"crs_wkt": crs}))


def test_rasters_must_be_in_one_crs_however_it_is_spelled():
    utm = (
        'PROJCS["WGS 84 / UTM zone 33N",GEOGCS[AUTHORITY["EPSG","4326"]],AUTHORITY["EPSG","32633"]]'
    )
    labels = in_crs(COVER, utm)
    for rows in (labels, balanced_indices(labels, 9)):
        for data in (
            CUBE,
            in_crs(CUBE, 'PROJCRS["UTM",ID["EPSG",32633]]'),
            CUBE.assign_attrs(crs="epsg:32633"),
        ):
            assert balanced_take(data, rows).shape[0] == 10
        for data in (in_crs(CUBE, utm.replace("33", "34")), CUBE.assign_attrs(crs="EPSG:4326")):
            with pytest.raises(SamplingError, match="CRS"):
                balanced_take(data, rows)


@pytest.mark.parametrize(
    ("data", "labels", "message"),
    [
        (np.arange(500), TABLE.kind, r"shape \(60,\), but axis 0 of the array has length 500"),
        (np.zeros((100, 10))[:99], COVER[:2], r"shape \(2, 10\).*flat"),
        (CELLS.T, KINDS, r"dimensions \('cell',\) and \('gene',\)"),
        (CELLS.assign_coords(cell=TABLE.index + "-1"), KINDS, "different 'cell' coordinates"),
        (CELLS[::-1], TABLE.kind, "opposite row names: row 0 is 'c0' in the Selection and 'c59'"),
        (CUBE[0].stack(pixel=("x", "y")), COVER, "'[xy]' coordinates"),
    ],
)
def test_take_refuses_a_selection_that_does_not_fit_but_not_its_indices(data, labels, message):
    chosen = balanced_indices(labels, 6, rng=0)
    for read in (take, take_points):
        with pytest.raises(SamplingError, match=message):
            read(data, chosen)
        assert_same(read(data, chosen.indices).compute(), np.asarray(data)[chosen.indices])


@pytest.mark.parametrize("rows", [balanced_indices(KINDS, 6, rng=0), KINDS == "b"])
def test_take_refuses_the_same_coordinates_in_another_order(rows):
    assert_same(take(CELLS.T, rows, axis=1).compute(), CELLS.values[np.asarray(rows)].T)
    for data in (CELLS.sortby("cell"), window_view(CELLS[::-1], 3)):
        with pytest.raises(SamplingError, match=r"(different|opposite) 'cell' coordinates"):
            take(data, rows)


def test_take_accepts_a_flattened_raster_and_a_column():
    chosen = balanced_indices(COVER, 30, rng=0)
    for data in (COVER.values.ravel(), COVER.stack(pixel=("y", "x"))):
        assert_same(take(data, chosen).compute(), chosen.labels)
    assert len(take(CELLS, balanced_indices(TABLE.kind.to_numpy()[:, None], 6))) == 6
    assert_same(take(CELLS, np.array([[7], [2]], "u8")).compute(), CELLS.values[[7, 2]])


def test_the_coordinates_of_points_are_checked_against_each_other():
    rows = TABLE.n[:9]
    assert_same(take_points(CELLS, rows, rows + 1).compute(), CELLS.values[rows, rows + 1])
    with pytest.raises(SamplingError, match="row names"):
        take_points(CELLS, rows, rows[::-1])
    with pytest.raises(SamplingError, match="dimensions"):
        take_points(CELLS, COVER, COVER.T)


def test_a_selection_as_where_is_matched_by_name():
    first = balanced_indices(COVER.T, 30, rng=0)
    mask = np.zeros((10, 10), bool)
    mask[first.coords[::-1]] = True
    assert_same(balanced_indices(COVER, where=first).indices, np.flatnonzero(mask))
    for labels in (COVER, COVER.values):
        sample = balanced_take(CUBE, labels, axis=(1, 2), where=first)
        assert_same(sample.compute(), CUBE.values[:, mask])
    assert_same(balanced_take(CUBE, COVER.T, where=first).compute(), CUBE.values[:, mask])
    with pytest.raises(SamplingError, match="opposite 'y'"):
        Strata(COVER[::-1], where=first)
    with pytest.raises(SamplingError, match="opposite 'y'"):
        balanced_take(CUBE[:, ::-1], COVER.values, axis=(1, 2), where=first)


def test_a_bare_mask_follows_transposed_labels_where_its_shape_tells():
    cube, mask = CUBE[:, :7], (COVER[:7] > 0).values
    for where in (mask, mask.T):
        assert_same(balanced_take(cube, COVER[:7].T, where=where).compute(), cube.values[:, mask])
    with pytest.raises(SamplingError, match="could lie as either does"):
        balanced_take(CUBE, COVER.T, where=(COVER > 0).values)


@pytest.mark.parametrize(
    "table", [TABLE, TABLE.reset_index(), TABLE.set_index(["kind", "n"], drop=False)]
)
def test_pandas_indexes_in_different_orders_are_refused(table):
    other = table.sample(frac=1, random_state=0).n
    with pytest.raises(SamplingError, match=r"labels and where .* names.* where.to_numpy\(\)"):
        balanced_indices(table.kind, 9, where=other > 20, rng=0)
    assert (other.to_numpy()[balanced_indices(table.kind, where=other.to_numpy() > 20)] > 20).all()
    with pytest.raises(SamplingError, match="labels and groups"):
        balanced_split(table[["kind"]], {"a": 0.5, "b": 0.5}, groups=other, rng=0)
    for option in ("where", "exclude"):
        with pytest.raises(SamplingError, match=f"labels and {option}"):
            balanced_indices(other % 2, **{option: balanced_indices(table.kind, 9, rng=0)})


def test_bare_labels_leave_the_others_to_be_checked_against_each_other():
    with pytest.raises(SamplingError, match="where and groups"):
        balanced_split(TABLE.kind.values, {"a": 9}, groups=TABLE.n, where=TABLE.n[::-1] > 5)
    with pytest.raises(SamplingError, match="Dimension 'x' of where"):
        balanced_take(COVER, COVER.values[:, 0], where=COVER.x > 50)


def test_a_selection_from_bare_labels_remembers_the_names_of_its_mask():
    chosen = balanced_indices(TABLE.kind.values, 9, where=TABLE.n > 5, rng=0)
    assert (subset({"t": TABLE}, chosen)["t"].n > 5).all()
    with pytest.raises(SamplingError, match="opposite row names"):
        subset({"t": TABLE[::-1]}, chosen)


def test_indexes_that_cannot_be_compared_are_different():
    indexes = [
        pd.period_range("2020", periods=60, freq="M"),
        pd.date_range("2020", periods=60),
        TABLE.index.astype("string[pyarrow]"),
        xr.date_range("2020", periods=60, calendar="noleap"),
        xr.date_range("2020", periods=60, calendar="360_day"),
    ]
    for ours, theirs in itertools.permutations(indexes, 2):
        with pytest.raises(SamplingError, match="different row names"):
            balanced_indices(TABLE.kind.set_axis(theirs), where=TABLE.n.set_axis(ours) > 5)


def test_a_pandas_index_is_checked_against_coordinates_of_its_kind():
    with pytest.raises(SamplingError, match="labels and darr have different row names"):
        balanced_take(CELLS, TABLE.kind.sort_values())
    with pytest.raises(SamplingError, match="labels and where have different row names"):
        balanced_indices(KINDS, where=TABLE.rename(str.upper).n > 5)
    assert len(balanced_take(CELLS, TABLE.kind.set_axis(np.arange(60) * 2))) == 60


@pytest.mark.parametrize("length", [60, 60_000])
def test_a_default_index_fits_any_other(length):
    labels = pd.Series(np.arange(length) % 3)
    for index in (labels.index * 2, labels.index // 2, labels.index.astype(str)):
        assert len(balanced_indices(labels.set_axis(index), 9, where=labels > 0)) == 9
        chosen = balanced_indices(labels.set_axis(index), 9)
        assert_same(subset({"a": labels}, chosen)["a"].to_numpy(), chosen.labels)


@pytest.mark.parametrize("index", [pd.Index, pd.CategoricalIndex])
def test_a_selection_from_a_long_axis_stays_small_and_is_still_checked(index):
    names = index([f"cell-{n}" for n in range(50_000)], name="cell")
    labels = pd.Series(np.arange(50_000) % 3, names)
    saved = pickle.dumps(balanced_indices(labels, 30, rng=0))
    assert len(saved) < 5000
    chosen = pickle.loads(saved)
    assert_same(subset({"a": labels}, chosen)["a"].to_numpy(), chosen.labels)
    assert chosen.estimate_mean(labels.iloc[chosen.indices]).mean == pytest.approx(labels.mean())
    with pytest.raises(SamplingError, match="row names"):
        subset({"a": labels.sort_values()}, chosen)


def test_a_lagged_series_is_not_taken_for_a_reordered_one():
    series = xr.DataArray(np.arange(50_000) % 3, {"t": np.arange(50_000.0)})
    with pytest.raises(SamplingError, match="different 't' coordinates"):
        take(series[1:], balanced_indices(series[:-1], 9))


def test_other_coordinates_stand_in_for_dimensions_that_have_none(tmp_path):
    latitude = np.add.outer(GRID["y"], GRID["x"] / 1000)
    cube = CUBE.drop_vars(GRID).assign_coords(lat=(("y", "x"), latitude))
    cube.to_netcdf(tmp_path / "cube.nc", engine="h5netcdf")
    with xr.open_dataarray(tmp_path / "cube.nc", engine="h5netcdf") as stored:
        chosen = balanced_indices((stored[0] % 3).T, 30, rng=0)
        assert_same(subset(stored, chosen).values[0] % 3, chosen.labels)
    with pytest.raises(SamplingError, match="different 'lat' coordinates"):
        subset(cube[:, ::-1], chosen)
    for wrap in (lambda each: each, lambda each: each.chunk(4)):
        with pytest.raises(SamplingError, match="different 'lat' coordinates"):
            balanced_take(wrap(cube[:, ::-1]), wrap(cube[0] % 3))


@pytest.mark.parametrize("chunks", [None, 9000])
def test_a_coordinate_that_is_no_index_is_compared_at_every_sampled_row(chunks):
    stations = xr.DataArray(np.zeros(50_000, int), {"id": ("s", np.arange(50_000) * 7)}, "s")
    stations[[20_001, 20_002]] = [1, 2]
    stations = stations.chunk(chunks) if chunks else stations
    swapped = stations[np.r_[:20_001, 20_002, 20_001, 20_003:50_000]]
    chosen = balanced_indices(stations, clusters=[1])
    assert subset(stations, chosen).values.tolist() == [1]
    for call in (
        lambda: subset(swapped, chosen),
        lambda: balanced_take(swapped, stations, clusters=[1]),
    ):
        with pytest.raises(SamplingError, match="different values of 'id': row 20001"):
            call()


def test_labels_are_compared_with_the_coordinates_in_a_file(tmp_path):
    for name, cube in (("same.nc", CUBE), ("flipped.nc", CUBE[:, ::-1])):
        cube.to_netcdf(tmp_path / name, engine="h5netcdf")
    name = "__xarray_dataarray_variable__"
    assert balanced_take(open_array(tmp_path / "same.nc", name), COVER, 9, axis=(1, 2)).shape == (
        10,
        9,
    )
    with pytest.raises(SamplingError, match="mislabelled"):
        balanced_take(open_array(tmp_path / "flipped.nc", name), COVER, 9, axis=(1, 2))


def test_estimate_mean_finds_the_sampled_dimension_and_checks_its_order():
    pixels = balanced_indices(COVER, 10, order="shuffle", rng=0)
    cells = balanced_indices(KINDS, 60, order="shuffle", rng=0)
    for chosen, values in ((pixels, subset(CUBE, pixels)), (cells, subset(CELLS.T, cells))):
        assert_same(chosen.estimate_mean(values).mean, chosen.estimate_mean(values.values.T).mean)
        with pytest.raises(SamplingError, match="opposite"):
            chosen.estimate_mean(values[:, ::-1])
    chosen = balanced_indices(TABLE.kind, 12, order="shuffle", rng=0)
    values = TABLE.n.iloc[chosen.indices]
    assert chosen.estimate_mean(values) == chosen.estimate_mean(values.reset_index(drop=True))
    with pytest.raises(SamplingError, match="values have different row names"):
        chosen.estimate_mean(values.sort_values())
    bare = balanced_indices(TABLE.kind.to_numpy(), 12, order="shuffle", rng=0)
    values = pd.Series(np.arange(60)).iloc[bare.indices]
    assert bare.estimate_mean(values) == bare.estimate_mean(values.to_numpy())
    with pytest.raises(SamplingError, match="row names"):
        bare.estimate_mean(values.sort_values())


LABELS = ["noise", "good", "T cell", "CD4+", "class_11", "doublet"] * 2


@pytest.mark.parametrize("slip", ["Noise", " noise", b"NOISE", "Tcell", "t  cell"])
def test_an_excluded_label_in_another_case_or_spacing_is_refused(slip):
    with pytest.raises(SamplingError, match=r"'(noise|T cell)' would stay in"):
        balanced_indices(LABELS, exclude=[slip])


@pytest.mark.parametrize("slip", [("a", "Noise"), "noise"])
def test_a_combination_is_excluded_only_as_it_is_written(slip):
    with pytest.raises(SamplingError, match=r"\('a', 'noise'\) would stay in"):
        Strata([("a", "noise"), ("a", "good")], exclude=slip)


@pytest.mark.parametrize("slip", ["nosie", "T-cell", "doublets"])
def test_an_absent_label_that_is_spelled_like_another_warns(slip):
    with pytest.warns(UserWarning, match="'(noise|T cell|doublet)' stays in"):
        assert len(balanced_indices(LABELS, exclude=[slip])) == 12


def test_exclude_may_name_labels_that_do_not_occur():
    absent = ["unknown", "B cell", "CD4-", "CD8+", "class_1", "class_12", "Noise"]
    assert len(balanced_indices(LABELS, exclude=[*absent, "noise"])) == 10
    assert len(balanced_indices([254, 25], exclude=[255, "noise"])) == 2
    assert len(balanced_indices(["007", "a"], exclude=["7", -1])) == 2

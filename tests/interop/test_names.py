"""Names and expressions draw what the columns that they stand for draw."""

import anndata
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xarray as xr

from dask_sampling import (
    SamplingError,
    Strata,
    balanced_indices,
    balanced_split,
    balanced_take,
    iter_batches,
    open_array,
    read_labels,
    subset,
)
from tests.arrays import assert_same, positional

N, RNG = 600, np.random.default_rng(0)
OBS = pd.DataFrame(
    {
        "cell type": pd.Categorical(RNG.choice(["T", "B", "rare"], N, p=[0.8, 0.17, 0.03])),
        "donor": pd.Categorical([f"d{row // 50}" for row in range(N)]),
        "stage": pd.Categorical.from_codes(RNG.integers(3, size=N), ["small", "mid", "big"], True),
        "age": pd.array([None if row % 9 == 0 else row % 70 for row in range(N)], "Int64"),
        "genes": RNG.integers(5000, size=N),
        "is_good": RNG.random(N) > 0.2,
    },
    [f"cell{row}" for row in range(N)],
)
X = positional((N, 4), "f4")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, cells = tmp_path_factory.mktemp("names"), anndata.AnnData(X, OBS.copy())
    cells.write_h5ad(folder / "all.h5ad", compression="gzip")
    for part in range(3):  # Each has only its own donors as categories.
        cells[200 * part : 200 * part + 200].copy().write_h5ad(folder / f"part{part}.h5ad")
    OBS.to_parquet(folder / "obs.parquet", row_group_size=170)
    return folder


DATA = {
    "frame": lambda folder: OBS,
    "parquet": lambda folder: folder / "obs.parquet",
    "anndata": lambda folder: anndata.AnnData(X, OBS.copy()),
    "backed": lambda folder: anndata.read_h5ad(folder / "all.h5ad", backed="r"),
    "h5ad": lambda folder: folder / "all.h5ad",
    "glob": lambda folder: f"{folder}/part*.h5ad",
    "mapping": lambda folder: {"x": X, "obs": OBS},
}


@pytest.fixture(params=DATA)
def data(request, folder):
    return DATA[request.param](folder)


def assert_same_draw(found, expected):
    assert_same(found.indices, expected.indices)
    assert found.labels.tolist() == expected.labels.tolist()
    assert_same(found.sizes, expected.sizes)


@pytest.mark.parametrize(
    "where",
    [
        None,
        "is_good",
        "age > 30 and donor != 'd3'",
        "`cell type` in ['T', 'rare'] & ~is_good",
        "stage >= 'mid'",
        "donor.str.endswith('1') or age.isna()",
        "genes > genes.mean()",
        "index > 'cell4'",
        "100 < genes <= @limit and donor not in @dropped",
        "donor == '@limit `x`' or abs(genes - 2000) < 900",
    ],
)
def test_names_and_an_expression(data, where):
    limit, dropped = 4000, ["d1", "d2"]  # noqa: F841
    mask = where and OBS.eval(where, engine="python").fillna(False)
    expected = balanced_indices(OBS["cell type"], 60, where=mask, rng=0)
    assert_same_draw(balanced_indices("cell type", 60, data=data, where=where, rng=0), expected)


def test_several_names_strata_and_splits(data):
    names, options = ["cell type", "donor"], {"per_cluster": 24, "strategy": "nested", "rng": 0}
    expected = balanced_indices(OBS[names], **options)
    assert_same_draw(balanced_indices(names, data=data, **options), expected)
    assert_same_draw(Strata(names, data=data).draw(**options), expected)
    parts = {"train": 0.7, "test": 0.3}
    found = balanced_split("stage", parts, groups="donor", data=data, where="is_good", rng=0)
    wanted = balanced_split(OBS["stage"], parts, groups=OBS["donor"], where=OBS["is_good"], rng=0)
    assert_same_draw(found["test"], wanted["test"])
    assert subset(data, found["test"]) is not None


@pytest.mark.parametrize("kept", [600, 450, 30])
def test_labels_that_name_their_rows_are_matched_in_any_order(data, kept, tmp_path):
    table = OBS[["cell type", "is_good"]].sample(kept, random_state=0)
    in_order = table.reindex(OBS.index)
    options = {"N": 20, "exclude": [None], "rng": 0}
    expected = balanced_indices(
        in_order["cell type"], where=in_order["is_good"].eq(True), **options
    )
    found = balanced_indices(table["cell type"], where=table["is_good"], data=data, **options)
    assert_same_draw(found, expected)
    table.to_csv(tmp_path / "labels.csv")
    found = balanced_indices(
        read_labels(tmp_path / "labels.csv", "cell type"), data=data, **options
    )
    assert_same_draw(found, balanced_indices(in_order["cell type"], **options))
    assert subset(data, found) is not None
    with pytest.raises(SamplingError, match="could be in the order of either"):
        balanced_indices(table["cell type"], where=table["is_good"].to_numpy(), data=data)


def test_a_frame_with_numbered_rows_is_matched_too():
    frame = OBS.reset_index(drop=True)
    found = balanced_indices(frame["donor"].sort_values(ascending=False), 30, data=frame, rng=0)
    assert_same_draw(found, balanced_indices(frame["donor"], 30, rng=0))


@pytest.mark.parametrize("kind", ["frame", "parquet", "anndata", "glob"])
def test_labels_that_do_not_fit_the_data_are_refused(folder, kind):
    with pytest.raises(SamplingError, match="shape"):
        balanced_indices(np.zeros(N - 1), data=DATA[kind](folder))
    with pytest.raises(SamplingError, match="different row names"):
        balanced_indices(
            OBS["donor"].set_axis([f"c{n}" for n in range(N)]), data=DATA[kind](folder)
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": "doner"}, "no column 'doner'. It has 'donor'"),
        ({"labels": ["donor", "stag"]}, "no column 'stag'"),
        ({"where": "donor == d1"}, "no column 'd1'"),
        ({"where": "age = 3"}, "Compare with =="),
        ({"where": "1 < 2"}, "names no column"),
        ({"where": "genes + 1"}, "other values than true and false"),
        ({"where": "genes > @nothing"}, "no such variable"),
        ({"where": "genes > 'x'"}, "cannot be evaluated"),
        ({"where": "genes.max() > 3"}, "one value for each row"),
        ({"data": None}, "pass the table as data="),
        ({"data": X}, "data must be a table"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(SamplingError, match=message):
        balanced_indices(**{"labels": "donor", "data": OBS, **options})


def test_a_test_of_all_rows_is_not_made_block_by_block(tmp_path):
    count = 2_300_000
    frame = pd.DataFrame({"kind": np.zeros(count, "i1"), "n": np.arange(count, dtype="i4")})
    frame.to_parquet(tmp_path / "t")
    for where, size in {
        "n > n.median()": count // 2,
        "n < 2_200_000": 2_200_000,
        "n in kind": 1,
    }.items():
        assert balanced_indices("kind", data=tmp_path / "t", where=where).sizes.tolist() == [size]


def test_only_the_named_columns_are_read(tmp_path):
    OBS.to_parquet(tmp_path / "t")
    chunk = pq.read_metadata(tmp_path / "t").row_group(0).column(OBS.columns.get_loc("genes"))
    with open(tmp_path / "t", "r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(bytes(chunk.total_compressed_size))
    assert len(balanced_indices("stage", 9, data=tmp_path / "t", where="is_good")) == 9
    with pytest.raises(SamplingError, match="corrupt"):
        balanced_indices("stage", data=tmp_path / "t", where="genes > 0")


@pytest.mark.parametrize("kind", ["anndata", "backed", "h5ad", "glob", "array"])
def test_the_first_argument_has_the_names(folder, kind):
    darr = open_array(f"{folder}/part*.h5ad") if kind == "array" else DATA[kind](folder)
    options = {"where": OBS["is_good"].to_numpy(), "rng": 0}
    expected = balanced_take(X, OBS["stage"].to_numpy(), 30, **options).compute()
    assert_same(balanced_take(darr, "stage", 30, where="is_good", rng=0).compute(), expected)
    rows, labels = next(iter_batches(darr, ["stage"], 6, where="is_good", rng=0))
    wanted = next(iter_batches(X, OBS["stage"].to_numpy(), 6, **options))
    assert (rows.tolist(), labels.tolist()) == (wanted[0].tolist(), wanted[1].tolist())


def test_a_short_list_of_labels_is_no_list_of_names():
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]})
    assert balanced_indices(["a", "b", "a"], data=frame).sizes.tolist() == [2, 1]
    assert balanced_take(np.arange(2), ["a", "b"]).compute().tolist() == [0, 1]


def test_true_shares_the_chunks_of_the_largest_array(folder):
    with h5py.File(folder / "all.h5ad") as file:
        unit = file["X"].chunks[:1]
    path = folder / "all.h5ad"
    assert balanced_indices("stage", data=path, share_chunks=True).chunk_shape == unit
    assert Strata("stage", data=path).draw(share_chunks=True).chunk_shape == unit
    members = {"y": OBS["genes"].to_numpy() % 2, "x": open_array(path)}
    assert balanced_indices("y", data=members, share_chunks=True).chunk_shape == unit
    assert balanced_indices("stage", data=OBS, share_chunks=True).chunk_shape is None


COVER = RNG.integers(1, 4, (20, 30)).astype("u1")
MAP = xr.Dataset(
    {
        "bands": (("band", "y", "x"), positional((3, 20, 30), "f4")),
        "cover": (("y", "x"), COVER),
        "cloud": (("x", "y"), RNG.random((30, 20))),
        "zone": (("y", "x"), RNG.integers(3, size=(20, 30)), {"nodata": 0}),
    },
    {"y": np.arange(20) * 10.0, "x": np.arange(30) * 10.0},
)


@pytest.fixture(params=["memory", "lazy", "dask"])
def raster(request, tmp_path):
    MAP.to_netcdf(tmp_path / "map.nc", encoding={"bands": {"zlib": True, "chunksizes": (3, 5, 6)}})
    if request.param == "memory":
        yield MAP
        return
    with xr.open_dataset(
        tmp_path / "map.nc", chunks={"y": 7} if request.param == "dask" else None
    ) as opened:
        yield opened


def test_variables_and_coordinates_of_a_raster(raster):
    mask = (MAP.cloud < 0.7) & (MAP.y > 25) & (MAP.zone == 1)
    found = balanced_indices(
        "cover", 30, data=raster, where="cloud < 0.7 and y > 25 and zone < 2", rng=0
    )
    assert_same_draw(found, balanced_indices(MAP.cover, 30, where=mask, rng=0))
    assert subset(raster, found)["cover"].values.tolist() == found.labels.tolist()
    both = balanced_indices(["cover", "zone"], per_cluster=2, data=raster, exclude=[None])
    small = subset(raster, both).compute()
    assert both.labels.tolist() == list(zip(small.cover.values, small.zone.values, strict=True))
    assert len(both.clusters) == 6
    shared = balanced_indices("cover", data=raster, share_chunks=True)
    assert shared.chunk_shape == (None if raster is MAP else (5, 6))


def test_a_flipped_or_cropped_raster_of_labels_is_matched(raster):
    expected = balanced_indices(MAP.cover, 30, rng=0)
    assert_same_draw(balanced_indices(MAP.cover[::-1], 30, data=raster, rng=0), expected)
    found = balanced_indices(MAP.cover[15:2:-1], 30, data=raster, exclude=[None], rng=0)
    assert_same_draw(
        found, balanced_indices(MAP.cover, 30, where=(MAP.y > 25) & (MAP.y < 155), rng=0)
    )
    with pytest.raises(SamplingError, match="different 'x' coordinates"):
        balanced_indices(MAP.cover.assign_coords(x=MAP.x + 5), data=raster)


def test_a_data_array_has_its_coordinates_as_names():
    bands = MAP.set_coords(["cover", "cloud"]).bands
    expected = balanced_take(MAP.bands, MAP.cover, 30, where=MAP.cloud < 0.5, rng=0).compute()
    assert_same(balanced_take(bands, "cover", 30, where="cloud < 0.5", rng=0).compute(), expected)


def test_members_of_a_mapping(cluster):
    members = {
        "y": da.from_array(OBS["genes"].to_numpy() % 3, 70),
        "good": OBS["is_good"],
        "t": OBS[["donor"]],
    }
    found = balanced_indices(["y", "donor"], 90, data=members, where="good and y > 0", rng=0)
    columns = pd.DataFrame({"y": OBS["genes"] % 3, "donor": OBS["donor"]})
    assert_same_draw(
        found, balanced_indices(columns, 90, where=OBS["is_good"] & (columns["y"] > 0), rng=0)
    )
    with pytest.raises(SamplingError, match="row names"):
        balanced_indices(
            "donor", data={"good": OBS["is_good"][::-1], "t": OBS[["donor"]]}, where="good"
        )

"""Cells, genes and coordinates are checked in every form in which the data can be given."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

from dask_sampling import (
    SamplingError,
    Strata,
    balanced_indices,
    balanced_take,
    iter_batches,
    open_array,
    read_labels,
    save_sample,
    subset,
    take,
    window_view,
)
from tests.arrays import assert_same, positional

COVER = xr.DataArray(
    np.random.default_rng(0).integers(4, size=(12, 12)),
    {"y": -30.0 * np.arange(12), "x": 30.0 * np.arange(12)},
    ("y", "x"),
)
IMAGE = COVER.expand_dims(band=3)


def cells_of(count, wrap=np.asarray):
    obs = pd.DataFrame({"kind": np.arange(count) % 3}, [f"c{row}" for row in range(count)])
    return anndata.AnnData(wrap(positional((count, 3))), obs, pd.DataFrame(index=list("abc")))


def test_open_anndata_are_joined_by_their_genes(tmp_path):
    cells = cells_of(9)
    cells.write_h5ad(tmp_path / "a.h5ad")
    for first in (cells, tmp_path / "a.h5ad"):
        assert_same(take([first, cells[:, ["c", "b", "a"]].copy()], [10]).compute(), cells.X[[1]])


CALLS = {
    "in memory": lambda cells, path, labels: balanced_take(cells, labels, clusters=[7]),
    "opened": lambda cells, path, labels: balanced_take(open_array(path), labels, clusters=[7]),
    "a view": lambda cells, path, labels: balanced_take(
        open_array(path)[:, :2] * 2, labels, clusters=[7]
    ),
    "strata": lambda cells, path, labels: balanced_take(path, Strata(labels), clusters=[7]),
    "take": lambda cells, path, labels: take(path, balanced_indices(labels, clusters=[7])),
    "subset": lambda cells, path, labels: subset(path, balanced_indices(labels, clusters=[7])),
    "mapping": lambda cells, path, labels: subset(
        {"x": path}, balanced_indices(labels, clusters=[7])
    ),
    "table": lambda cells, path, labels: subset(
        {"t": cells.obs}, balanced_indices(labels, clusters=[7])
    ),
    "batches": lambda cells, path, labels: next(iter_batches(path, labels, 9, clusters=[7])),
    "where": lambda cells, path, labels: balanced_indices(
        labels, clusters=[7], where=cells.obs["kind"] >= 0
    ),
    "save": lambda cells, path, labels: save_sample(
        path.with_name("out.npz"), path, balanced_indices(labels, clusters=[7]), overwrite=True
    ),
}


@pytest.fixture(scope="module")
def rare_cell(tmp_path_factory):
    """Cells of which one is rare, and a table in which that one has changed places."""
    cells, folder = cells_of(20_000, scipy.sparse.csr_matrix), tmp_path_factory.mktemp("cells")
    cells.obs.loc["c15001", "kind"] = 7
    cells.write_h5ad(folder / "a.h5ad")
    return cells, folder, cells.obs.iloc[np.r_[:15_001, 15_002, 15_001, 15_003:20_000]]


# A mask has no column that labels without names could be compared with.
CASES = [
    (call, held)
    for call in CALLS
    for held in ("series", "csv", "parquet", "h5ad", "unnamed csv", "columns")
    if (call, held) != ("where", "unnamed csv")
    and (held in ("series", "unnamed csv") or call in ("opened", "subset", "table"))
]


@pytest.mark.parametrize(("call", "held"), CASES)
def test_the_name_of_every_sampled_cell_is_checked(rare_cell, call, held, tmp_path):
    cells, folder, swapped = rare_cell

    def labels_of(table, name):
        if held == "series":
            return table["kind"]
        if held == "h5ad":
            anndata.AnnData(obs=table).write_h5ad(tmp_path / name)
        elif held == "parquet":
            table.to_parquet(tmp_path / name)
        else:
            table.to_csv(tmp_path / name, index=held != "unnamed csv")
        return read_labels(tmp_path / name, ["kind"] if held == "columns" else "kind")

    CALLS[call](cells, folder / "a.h5ad", labels_of(cells.obs, "right"))
    wrong = labels_of(swapped, "wrong")
    with pytest.raises(SamplingError, match=r"row 1500[12] is .* mislabelled"):
        CALLS[call](cells, folder / "a.h5ad", wrong)
    if call != "where":
        CALLS[call](cells, folder / "a.h5ad", np.array(wrong).ravel())


def test_labels_from_a_file_forget_their_rows_once_they_are_changed(tmp_path):
    cells = cells_of(9)
    cells.obs[::-1].to_csv(tmp_path / "obs.csv")
    labels = read_labels(tmp_path / "obs.csv", "kind")
    with pytest.raises(SamplingError, match=r"labels.copy\(\)"):
        balanced_take(cells, labels)
    assert_same(balanced_take(cells, labels[::-1], clusters=[0]).compute(), cells.X[::3])
    labels[:] = labels[::-1]
    assert_same(balanced_take(cells, labels, clusters=[0]).compute(), cells.X[::3])


def test_a_label_file_that_has_changed_cannot_vouch_for_its_rows(tmp_path):
    cells = cells_of(9)
    cells.obs[::-1].to_csv(tmp_path / "obs.csv")
    labels = read_labels(tmp_path / "obs.csv", "kind")
    cells.obs.assign(more=1).to_csv(tmp_path / "obs.csv")
    with pytest.raises(SamplingError, match="Read the labels again"):
        balanced_take(cells, labels)


def test_a_first_column_of_other_ids_is_not_taken_for_the_names(tmp_path):
    cells = cells_of(9)
    cells.obs.rename(str.upper).rename_axis("well").to_csv(tmp_path / "wells.csv")
    cells.obs[::-1].rename_axis("barcode").rename(columns={"kind": "new"}).to_csv(
        tmp_path / "a.csv"
    )
    assert len(balanced_take(cells, read_labels(tmp_path / "wells.csv", "kind"))) == 9
    with pytest.raises(SamplingError, match="row names"):
        balanced_take(cells, read_labels(tmp_path / "a.csv", "new"))


def test_joined_and_sliced_files_are_checked_by_the_names_that_they_have_there(tmp_path):
    cells = cells_of(30)
    cells[:10].copy().write_h5ad(tmp_path / "1.h5ad")
    cells[10:].copy().write_h5ad(tmp_path / "2.h5ad")
    joined, kinds = open_array(tmp_path / "?.h5ad"), cells.obs["kind"]
    assert_same(balanced_take(joined[25:4:-1], kinds[25:4:-1]).compute(), cells.X[25:4:-1])
    assert len(balanced_take(joined, kinds.rename("{}-1".format))) == 30
    for data in (joined, [cells[:10], cells[10:]]):
        with pytest.raises(SamplingError, match="row 28 is 'c29'"):
            balanced_take(data, kinds.iloc[np.r_[:28, 29, 28]])
    with pytest.raises(SamplingError, match="row names"):
        balanced_take(joined[1:], kinds[:-1])


def test_a_default_index_that_was_sorted_is_refused():
    cells = cells_of(90)
    labels = cells.obs["kind"].reset_index(drop=True)
    subset(cells, balanced_indices(labels, 9))
    with pytest.raises(SamplingError, match="row names"):
        subset(cells, balanced_indices(labels.sort_values(), 9))


def test_an_open_anndata_that_cannot_serve_says_what_can(tmp_path):
    cells = cells_of(9)
    with pytest.raises(SamplingError, match=r"obs\['kind'\]"):
        read_labels(cells, "kind")
    with pytest.raises(SamplingError, match="is a slice"):
        subset(cells, slice(5))
    cells.write_zarr(tmp_path / "a.zarr")
    lazy = anndata.experimental.read_lazy(tmp_path / "a.zarr")
    with pytest.raises(SamplingError, match="path of its file"):
        save_sample(tmp_path / "out.h5ad", lazy, balanced_indices(cells.obs["kind"], 3))


@pytest.mark.parametrize("chunks", [None, 5])
@pytest.mark.parametrize(
    ("step", "part"),
    [
        (lambda x: x.astype("f4"), np.s_[:]),
        (lambda x: (x + np.zeros((3, 1, 1))) / 1, np.s_[:]),
        (lambda x: x[:, :, :2], np.s_[:]),
        (lambda x: x[2::2].rechunk(2), np.s_[2::2]),
    ],
)
def test_a_view_of_windows_keeps_their_coordinates(step, part, chunks):
    image = IMAGE.chunk(chunks) if chunks else IMAGE
    patches = step(window_view(image, 3, axis=(1, 2)))
    rows, labels = next(iter_batches(patches, COVER[part].T, 40, rng=0))
    assert rows[:, 0, 1, 1].tolist() == labels.tolist()
    with pytest.raises(SamplingError, match="'y' coordinates"):
        balanced_take(step(window_view(image.sortby("y"), 3, axis=(1, 2))), COVER[part], 9)


def test_a_member_without_names_lies_as_the_named_one_for_labels_and_selections_alike():
    data = xr.Dataset({"image": IMAGE, "crs": 0})
    assert set(next(iter_batches(data, COVER, 4))[0]) == {"image"}
    data = {"image": IMAGE, "plain": COVER.values}
    for labels in (COVER, balanced_indices(COVER, 40)):
        rows, found = next(iter_batches(data, labels, 40))
        assert rows["plain"].tolist() == found.tolist()
    for labels in (COVER.T, balanced_indices(COVER.T, 40)):
        with pytest.raises(SamplingError, match="'plain' names none"):
            iter_batches(data, labels, 40)


def test_integers_beside_a_missing_one_are_not_rounded():
    table = pd.DataFrame({"id": pd.array([None, 2**60 + 1], "Int64")})
    rows, _ = next(iter_batches({"table": table}, [0, 1], 2, format="list"))
    assert rows["table"] == [(None,), (2**60 + 1,)]


KINDS = np.array(list("aab") * 20)
IDS = np.arange(60) * 7 + 100
BARCODES = pd.Index([f"ACGT{row:03}" for row in range(60)])
#: The names of the cells, and how a table of labels with that index is saved.
TABLES = {
    "ids in a csv": (IDS, lambda table, path: table.to_csv(path)),
    "ids in a named column": (IDS, lambda table, path: table.rename_axis("id").to_csv(path)),
    "ids in parquet": (IDS, lambda table, path: table.to_parquet(path)),
    "row numbers in parquet": (np.arange(60), lambda table, path: table.to_parquet(path)),
    "a tibble of r": (
        BARCODES,
        lambda table, path: table.reset_index().set_axis(range(1, 61)).to_csv(path),
    ),
    "a column of parquet": (BARCODES, lambda table, path: table.reset_index().to_parquet(path)),
    "a suffix": (
        BARCODES,
        lambda table, path: table.rename("{}-1".format).rename_axis("id").to_csv(path),
    ),
    "a prefix": (
        BARCODES,
        lambda table, path: table.rename("s1_{}".format).rename_axis("id").to_csv(path),
    ),
}


@pytest.mark.filterwarnings("ignore:Transforming to str")
@pytest.mark.parametrize(("names", "save"), TABLES.values(), ids=TABLES)
def test_a_table_that_was_sorted_is_noticed_however_it_names_its_rows(tmp_path, names, save):
    cells = anndata.AnnData(positional((60, 2)), pd.DataFrame(index=names.astype(str)))
    table = pd.DataFrame({"kind": KINDS}, names)
    save(table, tmp_path / "right")
    rare = balanced_take(cells, read_labels(tmp_path / "right", "kind"), clusters=["b"])
    assert_same(rare.compute(), cells.X[KINDS == "b"])
    for wrong in (table.sort_values("kind"), table[::-1]):
        save(wrong, tmp_path / "wrong")
        for labels in (read_labels(tmp_path / "wrong", "kind"), wrong["kind"]):
            with pytest.raises(SamplingError, match="row names"):
                balanced_take(cells, labels, clusters=["b"])


INDEXES = {
    "dates": pd.date_range("2020", periods=60),
    "times in a zone": pd.date_range("2020", periods=60, freq="h", tz="Europe/Berlin"),
    "periods": pd.period_range("2020", periods=60, freq="M"),
    "intervals": pd.interval_range(0, 60),
    "floats": pd.Index(np.arange(60) / 2),
    "levels": pd.MultiIndex.from_product([range(30), list("xy")]),
    "a gap": pd.Index([None, *BARCODES[1:]], dtype="string"),
}


@pytest.mark.parametrize("write", [pd.DataFrame.to_csv, pd.DataFrame.to_parquet])
@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_an_index_agrees_with_its_own_saved_copy(tmp_path, index, write):
    table = pd.DataFrame({"kind": KINDS}, index)
    write(table, tmp_path / "table")
    chosen = balanced_indices(read_labels(tmp_path / "table", "kind"))
    pd.testing.assert_frame_equal(subset({"t": table}, chosen)["t"], table, check_freq=False)
    with pytest.raises(SamplingError, match="mislabelled"):
        subset({"t": table[::-1]}, chosen)


@pytest.mark.parametrize("index", [pd.Index(range(60), "Int64"), pd.Index(IDS)])
def test_row_numbers_fit_cells_of_any_names(index):
    for cells in (cells_of(60), anndata.AnnData(positional((60, 2)))):
        assert len(balanced_take(cells, pd.Series(KINDS, index))) == 60


def test_an_estimate_accepts_names_that_were_made_unique():
    cells = cells_of(60)
    chosen = balanced_indices(cells.obs["kind"], 30, rng=0)
    values = cells.obs["kind"].iloc[chosen.indices].rename("{}:1".format)
    assert chosen.estimate_mean(values).mean == pytest.approx(1)


def test_stored_labels_are_compared_by_what_their_files_say(tmp_path):
    cells = cells_of(60)
    cells.obs["kind"] = pd.Categorical(KINDS)
    cells.write_h5ad(tmp_path / "a.h5ad")
    cells[::-1].copy().write_h5ad(tmp_path / "b.h5ad")
    assert (
        len(balanced_take(tmp_path / "a.h5ad", open_array(tmp_path / "a.h5ad", "obs/kind/codes")))
        == 60
    )
    with pytest.raises(SamplingError, match="row names"):
        balanced_take(tmp_path / "a.h5ad", open_array(tmp_path / "b.h5ad", "obs/kind/codes"))
    COVER.to_dataset(name="cover").to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    for read in (read_labels, open_array):
        labels = read(tmp_path / "a.nc", "cover")
        assert balanced_take(IMAGE, labels, 9, axis=(1, 2)).shape == (3, 9)
        for flipped in (IMAGE[:, ::-1], IMAGE[:, :, ::-1]):
            with pytest.raises(SamplingError, match="mislabelled"):
                balanced_take(flipped, labels, 9, axis=(1, 2))

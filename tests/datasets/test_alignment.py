"""Cells, genes and coordinates are checked in every form in which the data can be given."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

from dask_sampling import (
    SamplingError,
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

pytestmark = pytest.mark.filterwarnings("error:.*(paired by position|different orders)")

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


@pytest.mark.parametrize(("count", "wrap"), [(90, np.asarray), (20_000, scipy.sparse.csr_matrix)])
def test_labels_in_another_order_than_the_cells_warn(tmp_path, count, wrap):
    cells, path = cells_of(count, wrap), tmp_path / "a.h5ad"
    cells.write_h5ad(path)
    calls = [
        lambda labels: balanced_take(cells, labels, 9),
        lambda labels: balanced_take(open_array(path), labels, 9),
        lambda labels: take(path, balanced_indices(labels, 9, rng=0)),
        lambda labels: iter_batches(path, labels, 9),
        lambda labels: save_sample(
            tmp_path / "out.npz", path, balanced_indices(labels, 9, rng=0), overwrite=True
        ),
    ]
    for call in calls:
        call(cells.obs["kind"])
        call(cells.obs["kind"].reset_index(drop=True))
        with pytest.warns(UserWarning, match="paired by position"):
            call(cells.obs["kind"].sort_values())


def test_subset_warns_of_a_default_index_that_was_sorted():
    cells = cells_of(90)
    labels = cells.obs["kind"].reset_index(drop=True)
    subset(cells, balanced_indices(labels, 9))
    with pytest.warns(UserWarning, match="different orders"):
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
        with pytest.warns(UserWarning, match="'plain' names none"):
            rows, found = next(iter_batches(data, labels, 40))
        assert rows["plain"].tolist() == found.tolist()


def test_integers_beside_a_missing_one_are_not_rounded():
    table = pd.DataFrame({"id": pd.array([None, 2**60 + 1], "Int64")})
    rows, _ = next(iter_batches({"table": table}, [0, 1], 2, format="list"))
    assert rows["table"] == [(None,), (2**60 + 1,)]

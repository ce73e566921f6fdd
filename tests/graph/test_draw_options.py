"""``share_chunks`` and ``where=Selection``, over every way to hold labels and data."""

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_sampling import (
    SamplingError,
    Strata,
    balanced_indices,
    balanced_split,
    balanced_take,
    explain,
    iter_batches,
    open_array,
)
from tests.arrays import assert_same, positional
from tests.internals import shrink_label_blocks
from tests.memory import allocating_under

LABELS = np.random.default_rng(0).geometric(0.4, 3000)
OPTIONS = {"per_cluster": 5, "rng": 1}


@pytest.mark.filterwarnings("ignore:The ")
@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(1, 11), st.integers(2, 7), st.integers(1, 8)), min_size=1, max_size=3
    ),
    st.sampled_from([10, 10**6]),
)
def test_blocks_need_not_line_up_with_the_shared_chunks(tmp_path, axes, most_grown):
    shape, blocks, chunk = zip(*((n, min(own, n), step) for n, own, step in axes), strict=True)
    labels = LABELS[: np.prod(shape)].reshape(shape)
    drawn = balanced_indices(labels, per_cluster=max(labels.size // 5, 1), order="shuffle", rng=0)
    where = np.isin(np.arange(labels.size), drawn).reshape(shape)
    expected = balanced_indices(labels, where=where, share_chunks=chunk, **OPTIONS)
    with h5py.File(tmp_path / "labels.h5", "w") as file, pytest.MonkeyPatch.context() as patch:
        shrink_label_blocks(patch, rows=20, most_grown=most_grown)
        stored = file.create_dataset("labels", data=labels, chunks=blocks)
        for held, mask in [
            (np.asfortranarray(labels), drawn),
            (stored, da.from_array(where, chunks=5)),
            (da.from_array(labels, chunks=blocks), drawn),
            (da.from_array(labels, chunks=7), da.from_array(where, chunks=6)),
        ]:
            found = balanced_indices(held, where=mask, share_chunks=chunk, **OPTIONS)
            assert np.array_equal(found, expected)
        found = Strata(stored, where=drawn).draw(share_chunks=chunk, **OPTIONS)
        assert np.array_equal(found, expected)


@pytest.mark.parametrize(
    "hold",
    [
        lambda labels: labels.astype(str).tolist(),
        lambda labels: (256 - labels).astype(np.uint8),
        lambda labels: labels * 10**12,
        lambda labels: labels[:, None],
        lambda labels: labels[None],
        lambda labels: pd.DataFrame({"a": labels // 3, "b": labels % 3}),
        lambda labels: zarr.create_array({}, data=labels, chunks=(700,)),
        lambda labels: pa.DictionaryArray.from_arrays(
            labels + np.arange(len(labels)) % 2 * 50, [*range(50), *range(50)]
        ),
        pd.Categorical,
    ],
)
def test_every_container_gives_the_same_shared_rows(hold):
    options = {"where": LABELS[::-1] > 1, "share_chunks": 70, **OPTIONS}
    assert np.array_equal(
        balanced_indices(hold(LABELS), **options), balanced_indices(LABELS, **options)
    )


def test_missing_labels_belong_to_no_cell():
    gaps = np.where(LABELS == 2, np.nan, LABELS)
    expected = balanced_indices(LABELS, exclude=2, share_chunks=70, **OPTIONS)
    assert np.array_equal(
        balanced_indices(gaps, exclude=[None], share_chunks=70, **OPTIONS), expected
    )


def test_workers_draw_the_same_shared_rows(cluster):
    options = {"where": balanced_indices(LABELS, 900, rng=0), "share_chunks": 64, **OPTIONS}
    found = balanced_indices(da.from_array(LABELS, chunks=470), **options)
    assert np.array_equal(found, balanced_indices(LABELS, **options))


def test_memory_holds_neither_the_labels_nor_a_table_of_chunks_by_clusters():
    labels = np.broadcast_to(np.arange(2000, dtype=np.int32), (10_000, 2000))
    first = balanced_indices(labels, 10**4, rng=0)
    with allocating_under(25_000_000):
        selection = balanced_indices(labels, per_cluster=2, share_chunks=(2, 20), rng=0)
        again = balanced_indices(labels, per_cluster=2, where=first, rng=0)
    assert len(selection) == len(again) == 4000


@pytest.fixture
def stored(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        values = positional((3000, 4), "f4")
        file.create_dataset("packed", data=values, chunks=(50, 2), compression="gzip")
        file.create_dataset("plain", data=values)
        cube = positional((2, 50, 60), "f4")
        file.create_dataset("cube", data=cube, chunks=(1, 8, 16), compression="gzip")
    return lambda name: open_array(tmp_path / "x.h5", name)


def test_an_array_gives_its_own_chunks(stored):
    darr, expected = stored("packed"), balanced_indices(LABELS, share_chunks=50, **OPTIONS)
    for labels in (LABELS, Strata(LABELS)):
        found = balanced_indices(labels, share_chunks=darr, **OPTIONS)
        assert (found.chunk_shape, list(found)) == ((50,), list(expected))
        sample = balanced_take(darr, labels, share_chunks=True, **OPTIONS)
        assert_same(sample.compute(), darr.compute()[expected])
    ordinary = balanced_take(darr, LABELS, **OPTIONS)
    assert explain(sample).chunks_touched < explain(ordinary).chunks_touched


def test_an_array_that_splits_at_any_row_gets_the_ordinary_draw(stored):
    for darr in (stored("plain"), np.zeros(3000)):
        found = balanced_indices(LABELS, share_chunks=darr, **OPTIONS)
        assert (found.chunk_shape, list(found)) == (None, list(balanced_indices(LABELS, **OPTIONS)))


def test_a_computed_array_gives_its_first_block_and_a_sparse_one_its_mean_rows(tmp_path):
    darr = da.zeros(3000, chunks=((400, 2600),)).map_blocks(np.cumsum)
    assert balanced_indices(LABELS, share_chunks=darr).chunk_shape == (400,)
    matrix = scipy.sparse.csr_matrix(np.ones((3000, 4)))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
        for name in ("data", "indices", "indptr"):
            group.create_dataset(name, data=getattr(matrix, name), chunks=400, compression="gzip")
    found = balanced_indices(LABELS, share_chunks=open_array(tmp_path / "x.h5", "X"))
    assert found.chunk_shape == (100,)


def test_a_raster_shares_the_tiles_along_its_axes(stored):
    cube, raster = stored("cube"), LABELS.reshape(60, 50)
    xs, ys = balanced_indices(raster, share_chunks=(16, 8), oversample=True, **OPTIONS).coords
    sample = balanced_take(cube, raster, axis=(2, 1), share_chunks=True, oversample=True, **OPTIONS)
    assert_same(sample.compute(), cube.compute()[:, ys, xs])


def test_a_shape_and_a_selection_follow_labels_that_are_matched_by_name():
    image = xr.DataArray(np.arange(2500).reshape(50, 50), dims=("y", "x"))
    labels = xr.DataArray(LABELS[:2500].reshape(50, 50), dims=("x", "y"))
    first, mask = balanced_indices(labels, 500, rng=0), np.zeros((50, 50), bool)
    mask[first.coords] = True
    expected = balanced_indices(labels.T, where=mask.T, share_chunks=(4, 9), **OPTIONS)
    sample = balanced_take(image, labels, where=first, share_chunks=(9, 4), **OPTIONS)
    assert_same(sample.compute(), expected.indices)


@pytest.mark.parametrize("option", [{"share_chunks": True}, {"oversample": True}])
def test_a_drawn_selection_takes_no_option(option):
    with pytest.raises(SamplingError, match="already drawn"):
        balanced_take(LABELS, balanced_indices(LABELS), **option)


def test_a_selection_is_the_mask_of_its_rows_wherever_one_is_accepted():
    first = balanced_indices(LABELS % 3, per_cluster=700, oversample=True, order="shuffle", rng=0)
    rows, labels = np.arange(3000), LABELS % 2
    for draw in (
        lambda where: balanced_indices(labels, 50, where=where, rng=1),
        lambda where: Strata(labels, where=where).draw(50, rng=1),
        lambda where: balanced_take(rows, labels, 50, where=where, rng=1).compute(),
        lambda where: balanced_split(labels, {"a": 0.5, "b": 0.5}, where=where, rng=1)["b"],
        lambda where: [
            x for x, _ in iter_batches(rows, labels, 9, n_batches=3, where=where, rng=1)
        ],
    ):
        assert np.array_equal(draw(first), draw(np.isin(rows, first)))


def test_a_selection_from_other_rows_is_refused():
    with pytest.raises(SamplingError, match=r"where has shape \(2999,\)"):
        balanced_indices(LABELS, where=balanced_indices(LABELS[1:]))

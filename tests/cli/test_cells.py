import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from dask_sampling import balanced_indices
from tests.arrays import assert_same
from tests.labels.cells import CELLS, GENES, KINDS, LAYOUTS, X, write_cells

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_same_element(found, expected):
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(found, expected, check_exact=True, check_index_type=False)
    elif scipy.sparse.issparse(expected):
        assert_same(found.toarray(), expected.toarray())
    else:
        assert_same(found, expected)


def assert_rows_of(small, whole):
    rows = small.uns["dask_sampling"]["indices"]
    assert_same_element(small.obs, whole.obs.iloc[rows])
    assert_same_element(small.var, whole.var)
    if whole.X is not None:
        assert_same_element(small.X, whole.X[rows])
    for found, expected in ((small.obsm, whole.obsm), (small.layers, whole.layers)):
        assert set(found) == set(expected)
        for name, element in expected.items():
            assert_same_element(found[name], getattr(element, "iloc", element)[rows])


@pytest.mark.parametrize("suffix", [".h5ad", ".zarr"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_anndata_opens_the_sampled_cells_of_every_layout(run, tmp_path, layout, suffix):
    path = write_cells(tmp_path / f"cells{suffix}", layout)
    run("sample -c kind -n 7 --seed 0 -o small.h5ad", path)
    small, selection = anndata.read_h5ad("small.h5ad"), balanced_indices(KINDS, 7, rng=0)
    assert list(small.obs_names) == [CELLS[row] for row in selection]
    assert list(small.obs["kind"]) == list(selection.labels)
    assert list(small.var_names) == GENES
    assert_same(scipy.sparse.csr_matrix(small.X).toarray(), X[selection.indices])
    record = small.uns["dask_sampling"]
    assert (record["seed"], record["format_version"]) == (0, 1)
    assert_same(record["weights"], selection.weights)
    if layout != "compound":  # anndata reads that one only in HDF5, and only if it is ASCII.
        assert_rows_of(small, (anndata.read_h5ad if suffix == ".h5ad" else anndata.read_zarr)(path))


def test_the_dataset_defaults_to_x(run, tmp_path):
    run("sample -c kind -o out.npz", write_cells(tmp_path / "cells.h5ad", "linked"))
    with np.load("out.npz") as saved:
        assert_same(saved["rows"], X[saved["indices"]])


def test_a_file_without_x_is_sampled_and_what_is_left_out_is_named(run, tmp_path):
    path = write_cells(tmp_path / "cells.h5ad", "current")
    with h5py.File(path, "r+") as file:
        file.move("X", "obsp/moved")
        file.create_group("obsm/odd")
    assert "Not copied: obsp, obsm/odd." in run("sample -c kind -o small.h5ad", path).stderr
    small = anndata.read_h5ad("small.h5ad")
    assert small.X is None
    assert_same(small.layers["dense"], 2 * X[small.uns["dask_sampling"]["indices"]])


def test_a_wrong_column_lists_the_real_ones(run, tmp_path):
    path = write_cells(tmp_path / "cells.h5ad", "current")
    assert "It has 'kind', " in run("sample -c kinds -o small.h5ad", path, status=1).stderr


def test_samples_of_real_files_equal_what_anndata_selects(run, corpus):
    for path in sorted(corpus.rglob("*.h5ad")):
        whole = anndata.read_h5ad(path)
        np.save("y.npy", np.arange(whole.n_obs) % 3)
        run("sample -l y.npy -n 6 -o small.h5ad --overwrite", path)
        assert_rows_of(anndata.read_h5ad("small.h5ad"), whole)


@pytest.mark.parametrize("suffix", [".h5ad", ".zarr"])
def test_anndata_opens_repeated_cells_drawn_from_shared_chunks(run, tmp_path, suffix):
    path = write_cells(tmp_path / f"cells{suffix}", "current")
    run("sample -c kind --per-cluster 9 --oversample --share-chunks -o small.h5ad", path)
    small = anndata.read_h5ad("small.h5ad")
    record = small.uns["dask_sampling"]
    chunk = tuple(record["chunk_shape"]) if "chunk_shape" in record else None
    assert chunk or suffix == ".h5ad"
    again = balanced_indices(
        KINDS, per_cluster=9, oversample=True, share_chunks=chunk, rng=record["seed"]
    )
    assert_same(record["indices"], again.indices)
    assert_rows_of(small, (anndata.read_h5ad if suffix == ".h5ad" else anndata.read_zarr)(path))

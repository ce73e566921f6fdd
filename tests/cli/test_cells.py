import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse

from dask_sampling import balanced_indices
from tests.arrays import assert_same
from tests.cells import assert_same_cells, full_cells
from tests.labels.cells import CELLS, GENES, KINDS, LAYOUTS, X, write_cells

pytestmark = pytest.mark.filterwarnings("ignore", "default:Skipped|.* a missing label")


def assert_rows_of(small, whole):
    with anndata.settings.override(remove_unused_categories=False):
        expected = whole[small.uns["dask_sampling"]["indices"]].copy()
    assert_same_cells(small, expected, formats=False)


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
        file.move("X", "moved")
        file.create_group("obsm/odd")
    assert "--skip-unsupported" in run("sample -c kind -o small.h5ad", path, status=1).stderr
    said = run("sample -c kind --skip-unsupported -o small.h5ad", path).stderr
    assert "'moved'" in said
    assert "'obsm/odd'" in said
    small = anndata.read_h5ad("small.h5ad")
    assert small.X is None
    assert_same(small.layers["dense"], 2 * X[small.uns["dask_sampling"]["indices"]])


def test_a_wrong_column_lists_the_real_ones(run, tmp_path):
    path = write_cells(tmp_path / "cells.h5ad", "current")
    assert "It has 'kind', " in run("sample -c kinds -o small.h5ad", path, status=1).stderr


def test_files_of_other_genes_need_a_join(run):
    parts = [full_cells(genes="abc"), full_cells(genes="dcb", prefix="d")]
    for number, part in enumerate(parts):
        part.write_h5ad(f"p{number}.h5ad")
    for output in ("out.h5ad", "out.npz"):
        assert "--join inner" in run("sample p?.h5ad -c stage -o", output, status=1).stderr
    run("sample p?.h5ad -c stage -n 24 --join outer -o out.h5ad")
    expected = anndata.concat(parts, join="outer")
    assert_same(anndata.read_h5ad("out.h5ad").X.toarray(), expected.X.toarray())
    run("sample p?.h5ad -d layers/dense -c stage -n 24 --join inner -o out.npz")
    assert_same(np.load("out.npz")["rows"], anndata.concat(parts).layers["dense"])


def test_a_column_may_have_the_name_of_the_index(run):
    whole = full_cells()
    whole.obs["barcode"] = whole.obs_names
    whole.write_h5ad("in.h5ad")
    run("sample in.h5ad -c stage -n 5 -o out.h5ad")
    assert_rows_of(anndata.read_h5ad("out.h5ad"), whole)


@pytest.mark.parametrize("column", ["stage", "mod/rna/obs/stage", "global", "mod/adt/obs/stage"])
def test_a_modality_gets_its_own_cells_labels_from_any_table_of_a_mudata(run, column):
    whole = full_cells()
    with h5py.File("in.h5mu", "w") as file:
        file.attrs["encoding-type"] = "MuData"
        anndata.io.write_elem(file.create_group("mod"), "rna", whole)
        anndata.io.write_elem(file["mod"], "adt", whole[np.roll(range(12), 3)].copy())
        anndata.io.write_elem(file, "obs", whole.obs[::-1].rename(columns={"stage": "global"}))
    run("sample in.h5mu -d mod/rna -n 8 -o out.h5ad -c", column)
    small = anndata.read_h5ad("out.h5ad")
    assert_rows_of(small, whole)
    assert list(small.obs["stage"]) == list(small.uns["dask_sampling"]["labels"])
    assert "mod/adt, mod/rna" in run("sample in.h5mu -o no.h5ad -c", column, status=1).stderr


def test_labels_of_other_cells_are_refused(run):
    full_cells().write_h5ad("in.h5ad")
    full_cells(prefix="d").write_h5ad("renamed.h5ad")
    said = run("sample in.h5ad -l renamed.h5ad -c stage --dry-run", status=1).stderr
    assert "row 0 is 'd0' in the Selection and 'c0'" in said


@pytest.mark.parametrize("kind", ["unnamed.csv", "named.csv", "r.csv", "t.parquet", "t.h5ad"])
def test_a_label_file_is_matched_to_the_cells_by_name(run, kind):
    whole = full_cells()
    whole.write_h5ad("in.h5ad")
    # Sorted by label, with a cell that the data lacks, and without two that it has.
    table = full_cells(13).obs[["stage"]].rename(columns={"stage": "new"})[2:].sort_values("new")
    if kind == "t.h5ad":
        anndata.AnnData(obs=table).write_h5ad(kind)
    elif kind == "t.parquet":
        table.to_parquet(kind)
    else:
        table = table if kind == "named.csv" else table.rename_axis(None)
        table.to_csv(kind, quoting=1 if kind == "r.csv" else 0)
    assert (
        "2 rows have a missing label" in run(f"sample in.h5ad -l {kind} -c new -o out.h5ad").stderr
    )
    small = anndata.read_h5ad("out.h5ad")
    assert list(small.obs_names) == list(whole.obs_names[2:])
    assert list(small.obs["stage"]) == list(small.uns["dask_sampling"]["labels"])


def test_the_cells_of_loom_files_are_columns_and_join_by_gene(run):
    for name, order, cells in (("1", [0, 1, 2], slice(5)), ("2", [2, 0, 1], slice(5, None))):
        with h5py.File(f"{name}.loom", "w") as file:
            file["matrix"], file["row_attrs/Gene"] = X[cells, order].T, np.array(GENES, "S")[order]
            file["col_attrs/kind"] = (np.arange(12) % 2)[cells]
    inputs = "?.loom -d matrix -c col_attrs/kind"
    run(f"sample {inputs} --axis 1 -n 8 --seed 0 -o out.npz")
    assert_same(np.load("out.npz")["rows"], X[balanced_indices(np.arange(12) % 2, 8, rng=0)])
    assert "12 rows" in run(f"info {inputs} --axis 1").stdout
    assert "no axis 2" in run(f"sample {inputs} --axis 2 --dry-run", status=1).stderr


def test_the_encoding_of_labels_is_named(run, tmp_path):
    np.save("x.npy", np.arange(3))
    (tmp_path / "y.csv").write_bytes("\n".join(["kind", "дуб", "ель", "дуб"]).encode("cp1251"))
    run("sample x.npy -l y.csv -c kind --encoding cp1251 -o out.npz")
    assert np.load("out.npz")["labels"].tolist() == ["дуб", "ель", "дуб"]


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

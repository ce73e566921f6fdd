"""``subset`` and ``save_sample`` of AnnData, with anndata's indexing and ``concat`` as oracles."""

import inspect
import subprocess
import sys

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

from dask_sampling import (
    SamplingError,
    balanced_indices,
    open_array,
    read_labels,
    save_sample,
    subset,
    take,
)
from tests.arrays import assert_same
from tests.cells import CONCAT, assert_same_cells, full_cells
from tests.labels.cells import write_cells
from tests.memory import allocating_under

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = [9, 2, -1, 2, 4]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(cells, path, **options):
    """Return the cells as anndata reads them back."""
    if path.endswith(".zarr"):
        cells.write_zarr(path)
        return anndata.read_zarr(path)
    cells.write_h5ad(path, **options)
    return anndata.read_h5ad(path)


def draw(count, n=7, **options):
    return balanced_indices(np.arange(count) % 3, n, rng=0, **options)


def assert_saves(data, whole, columns=slice(None), **options):
    selection = draw(whole.n_obs, order="shuffle")
    save_sample("out.h5ad", data, selection, columns=columns, overwrite=True, **options)
    with anndata.settings.override(remove_unused_categories=False):
        expected = whole[np.sort(selection.indices), columns].copy()
    found = anndata.read_h5ad("out.h5ad")
    # Text with gaps can be written only as categories.
    for name in expected.obs.columns[expected.obs.dtypes == np.dtype(object)]:
        found.obs[name] = found.obs[name].astype(object)
    assert_same_cells(found, expected, formats=False)


@pytest.mark.parametrize(
    ("layout", "path"),
    [("csr", "a.h5ad"), ("csc", "a.h5ad"), ("dense", "a.h5ad"), ("csr", "a.zarr")],
)
def test_a_file_gives_what_anndata_selects(layout, path):
    whole = written(full_cells(layout=layout), path, compression="gzip")
    assert_same_cells(subset(path, ROWS), whole[ROWS].copy())
    assert_same_cells(subset(path, ROWS, columns=["d", "b"]), whole[ROWS, ["d", "b"]].copy())
    assert_same_cells(subset(path, []), whole[:0].copy())
    assert_saves(path, whole)
    assert_saves(path, whole, [3, 1])


@pytest.mark.parametrize("layout", ["csr", "dense"])
@pytest.mark.parametrize("kind", ["memory", "view", "backed", "backed view", "group"])
def test_an_open_anndata_gives_the_same(kind, layout):
    whole = written(full_cells(layout=layout), "a.h5ad")
    data = anndata.read_h5ad("a.h5ad", backed="r" if "backed" in kind else None)
    if kind == "group":
        data = h5py.File("a.h5ad")
    else:
        data.obs["new"] = whole.obs["new"] = pd.array(np.arange(12) > 3, "boolean")
    if "view" in kind:
        data, whole = data[1:], whole[1:].copy()
    found = subset(data, ROWS, columns=[4, 0])
    assert_same_cells(found, whole[ROWS, [4, 0]].copy())
    assert (found.is_view, found.isbacked) == (False, False)
    assert_saves(data, whole, [4, 0])


def written_as_zarr(cells, zarr_format):
    """Write a store with no consolidated metadata, and return what anndata reads back."""
    anndata.io.write_elem(zarr.open_group("a.zarr", mode="w", zarr_format=zarr_format), "/", cells)
    return anndata.read_zarr("a.zarr")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_store_of_either_zarr_format_gives_the_same(zarr_format):
    cells = full_cells()
    del cells.uns["ranks"]  # Zarr 3 has no settled form for records.
    whole = written_as_zarr(cells, zarr_format)
    assert_same_cells(subset("a.zarr", ROWS), whole[ROWS].copy())


def test_text_with_gaps_and_a_slash_in_a_title_are_saved():
    cells = full_cells()
    cells.obs["CD4/CD8"] = np.arange(12.0)
    cells.obs["maybe"] = pd.array(["a", None] * 6, "string")
    cells.obs["gaps"] = np.array(["a", None] * 6, object)
    save_sample("out.h5ad", cells, draw(12, 12))
    found = anndata.read_h5ad("out.h5ad").obs
    assert found["CD4/CD8"].tolist() == list(range(12))
    for title in ("maybe", "gaps"):
        assert found[title].isna().tolist() == [False, True] * 6
        assert set(found[title].dropna()) == {"a"}


def test_a_url_is_read(http_server):
    whole = written(full_cells(), "a.h5ad")
    assert_same_cells(subset(http_server.url("a.h5ad"), ROWS), whole[ROWS].copy())


def test_a_store_that_cannot_be_listed_is_refused(http_server):
    written_as_zarr(full_cells(), 2)
    with pytest.raises(SamplingError, match=r"cannot be listed.*consolidate_metadata"):
        subset(http_server.url("a.zarr"), ROWS)


def test_a_part_that_cannot_be_read_is_refused_or_skipped_on_request(tmp_path):
    whole = written(full_cells(), "a.h5ad")
    with h5py.File("a.h5ad", "r+") as file:
        for path in ("obsm/odd", "uns/params/odd"):
            file.create_group(path).attrs.update({"encoding-type": "new", "encoding-version": "1"})
        file["stray"] = [1]
    for call in (
        lambda: subset("a.h5ad", ROWS),
        lambda: save_sample("out.h5ad", "a.h5ad", draw(12)),
    ):
        with pytest.raises(
            SamplingError, match=r"obsm/odd.*stray.*uns/params/odd.*skip_unsupported=True"
        ):
            call()
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5ad"]
    with pytest.warns(UserWarning, match=r"Skipped .*obsm/odd"):
        assert_same_cells(subset("a.h5ad", ROWS, skip_unsupported=True), whole[ROWS].copy())
    assert_saves("a.h5ad", whole, skip_unsupported=True)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda cells: cells.obs.insert(0, "odd", [{}] * 12), "column 'odd' of obs"),
        (lambda cells: cells.obs.insert(0, "barcode", "other"), "column 'barcode' of obs"),
        (lambda cells: cells.obs.insert(0, "_index", "other"), "column '_index' of obs"),
        (lambda cells: cells.var.insert(0, "_index", "other"), "column '_index' of var"),
        (lambda cells: cells.uns.update(model=object()), "uns/model"),
        (lambda cells: cells.uns.update({"a/b": 1}), "uns/a/b"),
        (lambda cells: cells.layers.update({"a/b": cells.X}), "layers/a/b"),
    ],
)
def test_what_cannot_be_saved_is_named(spoil, words):
    cells = full_cells()
    spoil(cells)
    with pytest.raises(SamplingError, match=words):
        save_sample("out.h5ad", cells, draw(12))
    assert_saves(cells, written(full_cells(), "a.h5ad"), skip_unsupported=True)


def test_the_newest_encoding_is_read():
    if "compat" not in inspect.signature(anndata.AnnData.write_h5ad).parameters:
        pytest.skip("This anndata cannot write the encodings of 0.14.")
    whole = written(full_cells(), "a.h5ad", compat="0.14")
    assert_same_cells(subset("a.h5ad", ROWS), whole[ROWS].copy())
    assert_saves("a.h5ad", whole)
    assert read_labels("a.h5ad", "stage").tolist() == whole.obs["stage"].tolist()
    assert_same(
        take(open_array("a.h5ad", "layers/dense"), ROWS).compute(), whole.layers["dense"][ROWS]
    )


def test_files_with_the_same_repeated_genes_are_joined():
    parts = [
        anndata.AnnData(np.eye(3) * n, var=pd.DataFrame({"n": [1, 2, 3]}, list("aab")))
        for n in (1, 2)
    ]
    found = subset(parts, [4, 0])
    assert (list(found.var_names), list(found.var["n"])) == (list("aab"), [1, 2, 3])
    assert_same(found.X, np.array([[0.0, 2, 0], [1, 0, 0]]))


def test_cells_are_read_on_a_cluster(cluster):
    parts = [
        written(full_cells(genes=each, prefix=each[0]), f"{each}.h5ad") for each in ("ab", "bc")
    ]
    expected = anndata.concat(parts, join="outer", **CONCAT)[ROWS].copy()
    assert_same_cells(subset("*.h5ad", ROWS, join="outer"), expected)


def test_real_files_give_what_anndata_selects(corpus):
    # The other stores are beyond anndata itself, or zarr 3.1.
    stores = [*corpus.glob("scverse*/v*/adata.zarr.zip"), *corpus.glob("scverse*/*subset.zarr")]
    for path in sorted([*corpus.rglob("*.h5ad"), *stores]):
        if path.suffix == ".h5ad":
            whole = anndata.read_h5ad(path)
        else:
            store = zarr.storage.ZipStore(path, mode="r") if path.is_file() else path
            whole = anndata.read_zarr(zarr.open_group(store, mode="r"))
        assert_same_cells(subset(path, ROWS), whole[ROWS].copy())
        assert_saves(path, whole)


def test_the_layout_of_anndata_0_7_is_read(tmp_path):
    path = write_cells(tmp_path / "old.h5ad", "linked")
    assert_same_cells(subset(path, ROWS), anndata.read_h5ad(path)[ROWS].copy())


def test_the_record_follows_the_cells_and_an_old_one_is_dropped():
    whole = written(full_cells(), "a.h5ad")
    selection = balanced_indices(whole.obs["stage"], 6, order="shuffle", rng=1)
    assert (np.diff(selection.indices) < 0).any()
    save_sample("out.h5ad", "a.h5ad", selection)
    saved = anndata.read_h5ad("out.h5ad")
    assert_same(saved.uns["dask_sampling"]["indices"], np.sort(selection.indices))
    for small in (subset("a.h5ad", selection), subset(whole, selection), saved):
        record = small.uns["dask_sampling"]
        assert set(record) == set(saved.uns["dask_sampling"])
        assert (record["seed"], record["format_version"]) == (1, 1)
        assert list(small.obs_names) == list(whole.obs_names[record["indices"]])
        assert list(small.obs["stage"]) == list(record["labels"])
        assert record["weights"].sum() == pytest.approx(12)
        small.write_h5ad("again.h5ad")
        assert "dask_sampling" not in subset(small, [0]).uns | subset("again.h5ad", [0]).uns
    assert "dask_sampling" not in whole.uns


def test_genes_are_picked_by_name_position_or_mask():
    whole = written(full_cells(), "a.h5ad")
    mask = whole.var["rank"] % 2 == 1
    for columns in (["b", "d"], [1, -2], mask, mask[::-1], mask.to_numpy(), slice(1, None, 2)):
        assert list(subset("a.h5ad", [0], columns=columns).var["id"]) == ["ENSb", "ENSd"]
    assert list(subset(whole, [0], columns="c").var_names) == ["c"]


@pytest.mark.parametrize(
    ("genes", "join", "layouts"),
    [
        ("cadeb", "inner", ("csr", "csr")),
        ("cadeb", "outer", ("dense", "csc")),
        ("fdba", "inner", ("dense", "dense")),
        ("fdba", "outer", ("dense", "dense")),
        ("fdba", "outer", ("csr", "csr")),
    ],
)
def test_several_files_give_what_concat_does(genes, join, layouts):
    one = full_cells(genes="edcba", layout=layouts[0])
    two = full_cells(9, genes, "d", layouts[1], kinds=("T9", "NK", "B"))
    one.obs["size"], one.obs["flag"], one.obs["text"] = np.arange(12), True, list("abcdefghijkl")
    one.obs["site"], two.obs["site"] = "same", list("abcdefghi")
    two.obs["batch"], two.obs["age"], two.obsm["umap"] = "two", np.arange(9), np.ones((9, 2), "i2")
    two.X = two.X.astype("f8")
    parts = [written(one, "1.h5ad"), written(two, "2.h5ad")]
    whole = anndata.concat(parts, join=join, **CONCAT)
    rows = [20, 3, 12, 3, 11]
    assert_same_cells(subset("?.h5ad", rows, join=join), whole[rows].copy(), formats=False)
    found = subset(["1.h5ad", parts[1]], [1, 2], columns=["d", "a"], join=join)
    assert_same_cells(found, whole[[1, 2], ["d", "a"]].copy(), formats=False)
    assert_saves("?.h5ad", whole, join=join)


def test_what_only_some_files_have_needs_a_join():
    one, two = full_cells(), full_cells(genes="edcba", prefix="d")
    assert_same_cells(
        subset([one, two], [0, 13]),
        anndata.concat([one, two], **CONCAT)[[0, 13]].copy(),
        formats=False,
    )
    one.obs["extra"], two.obsm["pca"] = 1, np.ones((12, 2))
    del two.raw, two.layers["dense"]
    with pytest.raises(
        SamplingError, match=r'layers/dense, obs/extra, obsm/pca, raw/X.*join="outer"'
    ):
        subset([one, two], [0, 13])
    assert subset([one, two], [0, 13], join="inner").raw is None
    with pytest.raises(SamplingError, match=r"raw/X.*skip_unsupported"):
        subset([one, two], [0, 13], join="outer")


def test_one_array_of_a_join_is_saved():
    parts = [full_cells(genes="abc"), full_cells(genes="dcb", prefix="d")]
    selection = draw(24)
    save_sample("out.h5", parts, selection, join="inner", columns=["c"])
    with h5py.File("out.h5") as file:
        found = anndata.io.read_elem(file["rows"])
    assert_same(found.toarray(), anndata.concat(parts)[selection.indices, "c"].X.toarray())


@pytest.mark.parametrize(
    ("data", "rows", "options", "words"),
    [
        ("?.h5ad", [0], {}, "differ in the genes.*'c'.*join="),
        ("?.h5ad", [0], {"join": "left"}, "join must be"),
        (["1.h5ad", "twice.h5ad"], [0], {"join": "inner"}, "repeats a name"),
        ("twice.h5ad", [0], {"columns": ["a"]}, "several genes called 'a'"),
        ("1.h5ad", [0], {"columns": ["A"]}, "no gene 'A'. It has 'a'"),
        ("1.h5ad", [0], {"columns": [3]}, "columns: Index 3 is out of range"),
        ("1.h5ad", [12], {}, "out of range"),
        ("1.h5ad", draw(11), {}, r"shape \(11,\), but there are 12 cells"),
        ("1.h5ad", [0], {"axis": 1}, "leave axis out"),
        ("1.h5ad", [0], {"dim": "cell"}, "dim does not apply"),
        ("x.npy", [0], {}, "not an AnnData. For one array, use take"),
        (np.arange(3), [0], {}, "use take"),
        ({"x": np.arange(3)}, [0], {"columns": [0]}, "columns does not apply"),
    ],
)
def test_a_mistake_is_named(data, rows, options, words):
    for name, genes in (("1", "abc"), ("2", "ab"), ("twice", "aab")):
        anndata.AnnData(np.ones((12, len(genes))), var=pd.DataFrame(index=list(genes))).write_h5ad(
            f"{name}.h5ad"
        )
    np.save("x.npy", np.arange(3))
    with pytest.raises(SamplingError, match=words):
        subset(data, rows, **options)


def test_labels_of_cells_in_another_order_are_refused(tmp_path):
    whole = written(full_cells(), "a.h5ad")
    selection = balanced_indices(whole.obs["stage"][::-1], 4, rng=0)
    for call in (
        lambda: subset("a.h5ad", selection),
        lambda: subset(whole, selection),
        lambda: save_sample("out.h5ad", "a.h5ad", selection),
    ):
        with pytest.raises(SamplingError, match="would be mislabelled"):
            call()
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5ad"]


def test_only_the_names_of_sampled_cells_are_read():
    names = [f"{row:04000}" for row in range(5000)]
    anndata.AnnData(obs=pd.DataFrame(index=names)).write_h5ad("a.h5ad")
    subset("a.h5ad", [0])
    with allocating_under(4_000_000):  # One stretch of names takes 10 MB.
        found = subset("a.h5ad", np.arange(0, 5000, 200))
    assert list(found.obs_names) == names[::200]


def test_only_whole_cells_need_anndata():
    parts = [
        written(full_cells(genes=each, prefix=each[0]), f"{each}.h5ad") for each in ("ab", "ba")
    ]
    program = (
        "import sys; sys.modules.update(anndata=None, pandas=None, natsort=None)\n"
        "from dask_sampling.__main__ import main; main()"
    )
    command = [sys.executable, "-c", program, "sample", "*.h5ad", "-c", "stage", "--join", "inner"]
    subprocess.run([*command, "-o", "out.h5"], check=True, capture_output=True)
    assert_same(open_array("out.h5", "rows").compute().toarray(), anndata.concat(parts).X.toarray())
    refused = subprocess.run([*command, "-o", "out.h5ad"], capture_output=True, text=True)
    assert "dask-sampling[anndata]" in refused.stderr


def test_scanpy_ranks_the_genes_of_a_sample_as_those_of_a_copy():
    import scanpy

    whole = written(full_cells(60, layout="dense"), "a.h5ad")
    selection = balanced_indices(whole.obs["stage"], 30, rng=0)
    save_sample("out.h5ad", "a.h5ad", selection)

    def ranked(cells):
        scanpy.pp.log1p(cells)
        cells.raw = anndata.AnnData(np.log1p(cells.raw.X.toarray() % 50), var=cells.raw.var)
        scanpy.tl.rank_genes_groups(cells, "stage", use_raw=True)
        return scanpy.get.rank_genes_groups_df(cells, None)

    expected = ranked(whole[selection.indices].copy())
    assert set(expected["names"]) == set("abcdez")
    for small in (subset("a.h5ad", selection), anndata.read_h5ad("out.h5ad")):
        pd.testing.assert_frame_equal(ranked(small), expected, check_exact=True)


def test_arrays_of_text_are_joined_across_formats():
    cells = anndata.AnnData(np.eye(3), obsm={"words": np.array([["a", "é"]] * 3, object)})
    whole = anndata.concat([written(cells, "a.h5ad"), written(cells, "a.zarr")])
    assert subset(["a.h5ad", "a.zarr"], [4, 0]).obsm["words"].tolist() == [["a", "é"]] * 2
    assert_saves(["a.h5ad", "a.zarr"], whole)


def test_files_keep_only_the_facts_about_genes_that_they_all_state_alike():
    parts = [full_cells(prefix=prefix) for prefix in "cde"]
    parts[2].var.loc["e", "id"] = "other"
    whole = anndata.concat([written(each, f"{at}.h5ad") for at, each in enumerate(parts)], **CONCAT)
    assert list(whole.var) == ["rank"]
    assert_same_cells(subset("?.h5ad", ROWS), whole[ROWS].copy(), formats=False)

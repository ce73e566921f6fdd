import json

import anndata
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from dask_sampling import balanced_indices
from tests.arrays import assert_same

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "n": np.arange(600),
        "label": RNG.choice(["a", "b", "c"], 600, p=[0.9, 0.08, 0.02]),
        "donor": RNG.choice(["x", "y", "z"], 600),
        "disease": RNG.choice(["normal", "flu"], 600),
        "vector, raw": list(np.arange(1200, dtype="f4").reshape(600, 2)),
    }
)
NORMAL = ("--where", 'disease == "normal"')


@pytest.fixture
def parts(tmp_path):
    for part in range(3):
        FRAME[200 * part : 200 * part + 200].to_parquet(
            tmp_path / f"train-{part}.parquet", index=False
        )


def test_a_glob_of_parquet_is_sampled_to_parquet(run, parts):
    run(
        "sample train-*.parquet -c label -n 30 --seed 0 -o small.parquet",
        *NORMAL,
        "--columns",
        'n, "vector, raw"',
        "--columns",
        "label",
    )
    saved = pq.read_table("small.parquet")
    expected = balanced_indices(FRAME["label"], 30, where=FRAME["disease"] == "normal", rng=0)
    assert saved.column_names == ["n", "vector, raw", "label", "_row", "_weight"]
    assert_same(saved["n"].to_numpy(), expected.indices)
    origin = json.loads(saved.schema.metadata[b"dask_sampling"])["origin"]
    assert (origin["file"], origin["where"]) == ("train-*.parquet", NORMAL[1])


def test_a_plan_a_listing_and_one_column_as_an_array(run, parts):
    assert "3 of 3 chunks" in run("sample train-*.parquet -c 1 --dry-run --share-chunks").stdout
    assert "(200, 2)" in run("info train-0.parquet").stdout
    assert "3 clusters" in run("info train-*.parquet -c label").stdout
    run("sample train-*.parquet -c label -n 9 -o s.npz --exclude a -d", "vector, raw", *NORMAL)
    with np.load("s.npz") as saved:
        assert_same(saved["rows"][:, 0], 2 * saved["indices"].astype("f4"))
        assert set(FRAME["disease"][saved["indices"]]) == {"normal"}


def test_labels_in_another_file_are_matched_to_a_table_by_name(run):
    named = FRAME.assign(n=[f"row{n}" for n in FRAME["n"]])
    named[["n", "donor"]].to_parquet("t.parquet")
    named[["n", "label", "disease"]].sample(frac=1, random_state=0).to_csv(
        "labels.csv", index=False
    )
    run(
        "sample t.parquet -l labels.csv -c label -n 30 --seed 0 -o s.parquet --where",
        "disease == 'flu' and donor < 'z'",
    )
    where = FRAME.eval("disease == 'flu' and donor < 'z'")
    expected = balanced_indices(FRAME["label"], 30, where=where, rng=0)
    assert_same(pq.read_table("s.parquet")["_row"].to_numpy(), expected.indices)


def test_cells_of_an_atlas_are_filtered_nested_and_cut_to_genes(run):
    obs = FRAME[["label", "donor", "disease"]].set_axis([f"c{n}" for n in FRAME["n"]])
    cells = anndata.AnnData(
        np.arange(1800, dtype="f4").reshape(600, 3), obs, pd.DataFrame(index=list("pqr"))
    )
    for part in range(2):
        cells[300 * part : 300 * part + 300].copy().write_h5ad(f"atlas{part}.h5ad")
    run(
        "sample atlas*.h5ad -c label -c donor --strategy nested --per-cluster 9 --seed 0 "
        "--columns r,p -o small.h5ad",
        *NORMAL,
    )
    options = {
        "per_cluster": 9,
        "strategy": "nested",
        "where": obs["disease"] == "normal",
        "rng": 0,
    }
    rows = balanced_indices(obs[["label", "donor"]], **options).indices
    assert_same(anndata.read_h5ad("small.h5ad").X, cells.X[rows][:, [2, 0]])


def test_where_names_datasets_of_a_plain_file(run, data, labels):
    run("sample big.h5 -d x -c y -n 30 --seed 0 -o s.npz --where", "y > 0")
    with np.load("s.npz") as saved:
        assert_same(saved["indices"], balanced_indices(labels, 30, where=labels > 0, rng=0).indices)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-o s.npz", "name it as --dataset"),
        ("-o s.parquet --where n<0", "--where keeps no row"),
        ("-o s.parquet --where m<0", "no column 'm'"),
        ("-o s.parquet --where n=0", "--where is 'n=0'"),
        ("-o s.parquet --columns m", "no column 'm'"),
        ("-o train-1.parquet --overwrite", "would change the input"),
    ],
)
def test_mistakes_are_named(run, parts, words, message):
    assert message in " ".join(
        run(f"sample train-*.parquet -c label {words}", status=1).stderr.split()
    )

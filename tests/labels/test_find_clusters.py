import anndata
import dask
import dask.array as da
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from click.testing import CliRunner

from dask_sampling import SamplingError, balanced_indices, find_clusters
from dask_sampling.cli.main import cli
from tests.arrays import assert_same

RNG, K = np.random.default_rng(0), 40
KINDS = RNG.permutation(np.repeat(np.arange(14), [30_000, 6000, 900, 200] + [12] * 10))
ROWS = (RNG.normal(size=(14, 10))[KINDS] * 6 + RNG.normal(size=(len(KINDS), 10))).astype("f4")


def kinds_found(labels):
    rows = balanced_indices(labels, 120, exclude=[None], rng=0).indices
    return len(set(KINDS[rows[rows < len(KINDS)]]))


@pytest.fixture(scope="module")
def labels():
    return find_clusters(ROWS, K, rng=0)


def test_rare_kinds_show_up_where_a_uniform_draw_misses_them(labels):
    assert (labels.dtype, labels.shape) == (np.int32, KINDS.shape)
    assert set(labels) <= set(range(K))
    assert kinds_found(labels) == 14
    assert kinds_found(np.zeros_like(KINDS)) < 7


@pytest.mark.parametrize(
    ("scale", "offset"), [(1e-200, 0), (1e200, 0), (3.7, 1e9), (1, np.arange(10) * 1e6)]
)
def test_scale_and_offset_change_nothing(labels, scale, offset):
    assert np.mean(find_clusters(ROWS.astype("f8") * scale + offset, K, rng=0) == labels) > 0.99


@pytest.mark.parametrize(
    "extra",
    [
        RNG.normal(size=(200, 10)) * 1e30,
        RNG.normal(size=(200, 10)) * 10.0 ** RNG.uniform(2, 5, (200, 1)),
        np.zeros((200_000, 10)),
        np.full((3000, 10), -9999),
        np.repeat(RNG.normal(size=(3, 10)) * 1e4, [1, 3, 5000], axis=0),
    ],
    ids=["wild", "far", "zeros", "sentinels", "both"],
)
def test_outliers_and_repeated_rows_take_few_clusters(extra):
    labels = find_clusters(np.concatenate([ROWS, extra.astype("f4")]), K, rng=0)
    assert len(set(labels[: len(KINDS)])) >= K - 4
    assert kinds_found(labels) == 14


def test_a_row_with_a_gap_has_no_label():
    rows = np.ma.array(ROWS[:900], copy=True)
    rows[3, 0], rows[4, 9], rows[5, 2] = np.nan, np.inf, np.ma.masked
    assert np.flatnonzero(np.isnan(find_clusters(rows, 5, rng=0))).tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("rows", "count"),
    [(np.ones((50, 2)), 1), (np.eye(3, dtype=bool), 3), (np.ones((1, 1), "u1"), 1)],
)
def test_few_distinct_rows_give_few_clusters(rows, count):
    assert len(set(find_clusters(rows, rng=0))) == count


def test_it_computes_each_block_four_times_at_most(labels):
    made = []

    def counted(block, block_id=None):
        made.append(block_id)
        return block

    darr = da.from_array(ROWS, (5000, 6)).map_blocks(counted, meta=ROWS[:0])
    assert_same(find_clusters(darr, K, rng=0), labels)
    assert max(map(made.count, made)) == 4


def test_a_file_on_a_cluster_gives_the_same_labels(labels, tmp_path, cluster):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=ROWS, chunks=(1000, 10), compression="gzip")
    with dask.config.set({"array.chunk-size": "200kB"}):
        assert_same(find_clusters(tmp_path / "x.h5", K, rng=0), labels)


@pytest.mark.parametrize(
    ("rows", "k", "message"),
    [
        (scipy.sparse.eye(9, format="csr"), 3, "dense array"),
        (np.arange(9), 3, "2-D array"),
        (np.full((9, 2), "a"), 3, "of numbers"),
        (np.full((9, 2), np.nan), 3, "Every row has a missing"),
        (ROWS, 0, "k must"),
        (ROWS, 10**5, "At most 10,000"),
    ],
)
def test_mistakes_are_named(rows, k, message):
    with pytest.raises(SamplingError, match=message):
        find_clusters(rows, k)


def test_the_command_line_finds_clusters(labels, tmp_path, monkeypatch):
    def run(words):
        return CliRunner().invoke(
            cli, f"sample {words} --find-clusters {K} -n 120 --seed 0".split()
        )

    monkeypatch.chdir(tmp_path)
    expected = balanced_indices(labels, 120, rng=0).indices
    counts = scipy.sparse.csr_matrix(ROWS[:, :2])
    anndata.AnnData(counts, obsm={"X_pca": ROWS}).write_h5ad("cells.h5ad")
    assert "pass --cluster-on" in " ".join(run("cells.h5ad -o s.h5ad").stderr.split())
    assert run("cells.h5ad --cluster-on obsm/X_pca -o s.h5ad").exit_code == 0
    assert_same(anndata.read_h5ad("s.h5ad").obsm["X_pca"], ROWS[expected])
    np.save("x.npy", ROWS.T)
    assert run("x.npy --axis 1 -o s.npz").exit_code == 0
    with np.load("s.npz") as saved:
        assert_same(saved["rows"], ROWS[expected])
    vectors = pa.FixedSizeListArray.from_arrays(ROWS.ravel(), 10)
    pq.write_table(pa.table({"kind": KINDS, "x": vectors}), "t.parquet")
    assert run("t.parquet --cluster-on x -o s.parquet").exit_code == 0
    assert_same(pq.read_table("s.parquet")["_row"].to_numpy(), expected)
    assert run("t.parquet -c kind -o other.parquet").exit_code == 2

"""Every kind of table gives the rows that its own library takes."""

import json
import pickle
from pathlib import Path

import dask
import dask.dataframe as dd
import datasets
import lance
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from dask_sampling import (
    SamplingError,
    balanced_indices,
    balanced_take,
    explain,
    iter_batches,
    open_array,
    read_labels,
    save_sample,
    subset,
    take,
)
from tests.arrays import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning:dask_sampling")

N = 240
KINDS = np.random.default_rng(0).permutation(np.repeat(["cat", "dog", "lynx"], [200, 34, 6]))
VECTORS = np.arange(N * 3, dtype="f4").reshape(N, 3)
TABLE = pa.table(
    {
        "n": np.arange(N),
        "kind": KINDS.tolist(),
        "score": [None if row % 7 == 0 else row % 10 / 10 for row in range(N)],
        "x": pa.FixedSizeListArray.from_arrays(VECTORS.ravel(), 3),
    }
)
ROWS = [239, 0, 20, 20, 19, -2]


def in_parts(folder, write=pq.write_table, suffix="parquet"):
    folder.mkdir(exist_ok=True)
    for part in range(12):
        write(TABLE.slice(20 * part, 20), folder / f"part-{part}.{suffix}")
    return folder


def one_file(write, name):
    def make(folder):
        write(TABLE, folder / name)
        return folder / name

    return make


parquet = one_file(lambda table, path: pq.write_table(table, path, 50), "t.parquet")
TABLES = {
    "parquet": parquet,
    "glob": lambda folder: f"{in_parts(folder / 't')}/part-*.parquet",
    "folder": lambda folder: in_parts(folder / "t"),
    "arrow files": lambda folder: in_parts(folder / "t", feather.write_feather, "arrow"),
    "arrow by polars": one_file(lambda table, path: pl.from_arrow(table).write_ipc(path), "t.ipc"),
    "pandas": lambda folder: TABLE.to_pandas(),
    "polars": lambda folder: pl.from_arrow(TABLE),
    "lazy polars": lambda folder: pl.scan_parquet(parquet(folder)),
    "arrow": lambda folder: pa.Table.from_batches(TABLE.to_batches(50)),
    "record batch": lambda folder: TABLE.to_batches()[0],
    "arrow dataset": lambda folder: pyarrow.dataset.dataset(parquet(folder)),
    "dask": lambda folder: dd.read_parquet(in_parts(folder / "t")),
    "hugging face": lambda folder: datasets.Dataset(TABLE.take(np.arange(N)[::-1])).select(
        range(N)[::-1]
    ),
    "lance": lambda folder: lance.write_dataset(TABLE, folder / "t.lance", max_rows_per_file=100),
}


@pytest.fixture(params=TABLES)
def table(request, tmp_path):
    return TABLES[request.param](tmp_path)


def records(small):
    """Return any table's rows as dicts."""
    if isinstance(small, datasets.Dataset):
        return small.to_list()
    small = small.compute() if isinstance(small, dd.DataFrame) else small
    if isinstance(small, pd.DataFrame):
        small = pa.Table.from_pandas(small, preserve_index=False)
    return small.lazy().collect().to_dicts() if hasattr(small, "lazy") else small.to_pylist()


def expected(rows, columns=TABLE.column_names):
    return TABLE.select(columns).take(np.asarray(rows, int) % N).to_pylist()


@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
def test_subset_gives_the_same_kind_of_table(table, scheduler, request):
    if scheduler == "cluster":
        request.getfixturevalue("cluster")
    small = subset(table, ROWS)
    is_stored = isinstance(table, str | Path | pyarrow.dataset.Dataset)
    assert type(small) is (pa.Table if is_stored else type(table))
    assert records(small) == expected(ROWS)
    assert records(subset(table, [3, 50, 51], columns=["x", 0])) == expected(
        [3, 50, 51], ["x", "n"]
    )
    assert records(subset(table, [])) == []
    assert records(subset(table, KINDS == "lynx")) == expected(np.flatnonzero(KINDS == "lynx"))


def test_a_draw_by_name_is_the_draw_from_the_columns(table):
    mask = (TABLE.to_pandas().eval("score > 0.2 and kind != 'dog'")).to_numpy()
    wanted = balanced_indices(KINDS, 30, where=mask, rng=0)
    found = balanced_indices("kind", 30, data=table, where="score > 0.2 and kind != 'dog'", rng=0)
    assert_same(found.indices, wanted.indices)
    assert found.labels.tolist() == wanted.labels.tolist()
    assert records(subset(table, found)) == expected(wanted.indices)
    assert records(subset(table, pickle.loads(pickle.dumps(found)))) == expected(wanted.indices)
    assert records(balanced_take(table, "kind", 30, where=mask, rng=0)) == expected(wanted.indices)


def test_a_table_is_a_member_of_a_mapping(table):
    rows = balanced_indices("kind", 9, data={"t": table, "v": VECTORS}, order="shuffle", rng=1)
    small = subset({"t": table, "v": VECTORS}, rows)
    assert records(small["t"]) == expected(rows.indices)
    assert_same(small["v"].compute(), VECTORS[rows.indices])
    with pytest.raises(SamplingError, match=r"shape|length"):
        subset({"t": table, "v": VECTORS[1:]}, [0])


@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
def test_batches_of_a_table_are_those_of_an_array(table, scheduler, request):
    if scheduler == "cluster":
        request.getfixturevalue("cluster")
    ours = iter_batches(table, "kind", 6, n_batches=50, where="n > 2", rng=0)
    theirs = iter_batches(np.arange(N), KINDS, 6, n_batches=50, where=np.arange(N) > 2, rng=0)
    for (rows, labels), (numbers, wanted) in zip(ours, theirs, strict=True):
        assert records(rows) == expected(numbers)
        assert labels.tolist() == wanted.tolist()


@pytest.mark.parametrize("kind", ["parquet", "polars"])
def test_batches_of_a_table_come_in_each_format(kind, tmp_path):
    def first(format):
        return next(iter_batches(TABLES[kind](tmp_path), "kind", 6, format=format, rng=0))[0]

    rows = first("arrow")["n"].to_pylist()
    assert first("pandas").index.tolist() == first("pandas")["n"].tolist() == rows
    assert first("list") == [tuple(each.values()) for each in expected(rows)]
    pytest.importorskip("torch")
    assert_same(first("torch")["x"].numpy(), VECTORS[rows])
    assert first("torch")["kind"] == KINDS[rows].tolist()


def test_a_saved_table_has_its_rows_and_its_record(table, tmp_path, cluster):
    rows = balanced_indices(
        "kind", per_cluster=8, data=table, oversample=True, order="shuffle", rng=3
    )
    save_sample(tmp_path / "small.parquet", table, rows, columns=["n", "kind", "x"])
    saved, order = pq.read_table(tmp_path / "small.parquet"), np.argsort(rows.indices)
    assert saved.column_names == ["n", "kind", "x", "_row", "_weight"]
    assert records(saved.select(range(3))) == expected(rows.indices[order], ["n", "kind", "x"])
    assert_same(saved["_row"].to_numpy(), rows.indices[order])
    assert_same(saved["_weight"].to_numpy(), rows.weights[order])
    record = json.loads(saved.schema.metadata[b"dask_sampling"])
    assert (record["format_version"], record["seed"], record["sizes"]) == (1, 3, [200, 34, 6])
    assert (
        np.take(record["clusters"], record["cluster_of_row"]).tolist() == saved["kind"].to_pylist()
    )


def test_a_large_table_is_saved_in_blocks(tmp_path):
    pq.write_table(pa.table({"n": np.arange(30_000), "k": np.arange(30_000) % 2}), tmp_path / "t")
    with dask.config.set({"array.chunk-size": "100kB"}):
        save_sample(
            tmp_path / "s.parquet",
            tmp_path / "t",
            rows := balanced_indices("k", 20_000, data=tmp_path / "t"),
        )
    assert pq.read_metadata(tmp_path / "s.parquet").num_row_groups > 2
    assert_same(pq.read_table(tmp_path / "s.parquet")["n"].to_numpy(), rows.indices)


def test_a_saved_sample_can_be_sampled_and_saved_again(tmp_path):
    first, second = tmp_path / "first.parquet", tmp_path / "second.parquet"
    save_sample(first, TABLE, balanced_indices(KINDS, 50))
    save_sample(second, first, rows := balanced_indices("kind", 9, data=first))
    assert pq.read_table(second).column_names == [*TABLE.column_names, "_row", "_weight"]
    assert_same(pq.read_table(second)["_row"].to_numpy(), rows.indices)
    with pytest.raises(SamplingError, match="'_row', which the table has already"):
        save_sample(
            tmp_path / "x.parquet", TABLE.rename_columns({"n": "_row"}), balanced_indices(KINDS)
        )
    assert sorted(tmp_path.iterdir()) == [first, second]


def test_an_index_of_names_is_saved(tmp_path):
    frame = TABLE.to_pandas().set_axis([f"row {n}" for n in range(N)])
    save_sample(tmp_path / "s.parquet", frame, rows := balanced_indices("kind", 9, data=frame))
    assert pd.read_parquet(tmp_path / "s.parquet").index.equals(frame.index[rows.indices])


@pytest.mark.parametrize("kind", ["parquet", "lazy polars", "arrow dataset", "dask", "glob"])
def test_a_save_never_replaces_the_table(kind, tmp_path):
    table = TABLES[kind](tmp_path)
    path = max(tmp_path.rglob("*.parquet"))
    before = path.read_bytes()
    with pytest.raises(SamplingError, match=r"input|may be one"):
        save_sample(path, table, balanced_indices(KINDS, 9), overwrite=True)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: subset(TABLE, [0], columns=["knid"]), "no column 'knid'. It has 'kind'"),
        (lambda: subset(TABLE, [0], columns=["n", "n"]), "each once"),
        (lambda: subset(TABLE, [N]), "out of"),
        (lambda: subset(TABLE, [0], axis=1), "axis does not apply"),
        (lambda: subset(TABLE, balanced_indices(KINDS[1:])), "the table has 240 rows"),
        (lambda: take(TABLE, [0]), "Take its rows with subset"),
        (lambda: save_sample("s.npz", TABLE, balanced_indices(KINDS)), r"saved as \.parquet"),
        (lambda: save_sample("s.parquet", VECTORS, balanced_indices(KINDS)), "Only a whole table"),
        (lambda: subset(datasets.DatasetDict(), [0]), "one split"),
    ],
)
def test_mistakes_are_named(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SamplingError, match=message):
        call()


def test_a_dask_frame_computes_only_touched_partitions():
    made = []

    def part(number):
        made.append(number)
        return TABLE.slice(20 * number, 20).drop_columns("x").to_pandas()

    frame = dd.from_map(part, range(12), meta=part(0).head(0))
    subset(frame, [0])  # It counts the rows of each partition, once.
    made.clear()
    small = subset(frame, [230, 21, 22])
    assert made == []
    assert small.compute()["n"].tolist() == [230, 21, 22]
    assert sorted(made) == [1, 11]


def test_partitions_that_dask_merges_keep_their_rows(tmp_path):
    wide = TABLE.to_pandas().assign(**{f"pad{n}": np.arange(N) / 3 for n in range(30)})
    dd.from_pandas(wide.drop(columns="x"), npartitions=12).to_parquet(tmp_path)
    narrow = dd.read_parquet(tmp_path)[["n"]] + 0
    assert narrow.optimize().npartitions < 12
    assert subset(narrow, ROWS).compute()["n"].tolist() == [row % N for row in ROWS]


def test_a_hive_folder_has_the_columns_that_pyarrow_gives(tmp_path):
    months = pa.array([f"0{row % 3 + 1}" for row in range(N)])
    pq.write_to_dataset(TABLE.append_column("month", months), tmp_path, ["kind", "month"])
    whole = pq.read_table(tmp_path)
    for named in (tmp_path, f"{tmp_path}/*/*/*.parquet"):
        assert subset(named, [239, 0, 100]).equals(whole.take([239, 0, 100]))
        assert subset(named, [239, 0], columns="kind").equals(whole.select(["kind"]).take([239, 0]))
        rows = balanced_indices("kind", per_cluster=99, data=named, where="month >= 3")
        assert sorted(subset(named, rows)["n"].to_pylist()) == list(range(2, N, 3))
    assert_same(
        take(open_array(tmp_path, "n"), [239, 0]).compute(), whole["n"].take([239, 0]).to_numpy()
    )


def test_files_whose_columns_differ_need_a_join(tmp_path):
    pq.write_table(pa.table({"a": [1, 2], "b": [None, None]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"c": ["x"], "b": ["y"], "a": [2.5]}), tmp_path / "1.parquet")
    with pytest.raises(SamplingError, match=r"0\.parquet has no column 'c'.*join"):
        subset(tmp_path, [0])
    assert subset(tmp_path, [2, 0], join="inner").to_pydict() == {"a": [2.5, 1], "b": ["y", None]}
    assert subset(tmp_path, [2, 0], join="outer")["c"].to_pylist() == ["x", None]
    assert subset(tmp_path, [1], columns=["a"]).schema.types == [pa.float64()]
    pq.write_table(pa.table({"a": ["text"], "b": ["z"]}), tmp_path / "2.parquet")
    with pytest.raises(SamplingError, match=r"2\.parquet cannot be joined"):
        subset(tmp_path, [0], join="inner")


def test_large_integers_are_not_rounded_to_join_files(tmp_path):
    pq.write_table(pa.table({"a": [2**60 + 1]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"a": [2.5]}), tmp_path / "1.parquet")
    with pytest.raises(SamplingError, match="does not fit the type double"):
        subset(tmp_path, [0])


def test_a_draw_from_one_file_does_not_fit_the_same_table_in_another_order(tmp_path):
    path = parquet(tmp_path)
    rows = balanced_indices("kind", 30, data=path, rng=0)
    pq.write_table(TABLE.sort_by("kind"), other := tmp_path / "sorted.parquet")
    for table in (other, TABLE.sort_by("kind"), pl.read_parquet(other), pd.read_parquet(other)):
        with pytest.raises(SamplingError, match="mislabelled"):
            subset(table, rows)
    with pytest.raises(SamplingError, match="mislabelled"):
        take(open_array(other, "x"), rows)
    with pytest.raises(SamplingError, match="mislabelled"):
        balanced_take(open_array(other, "x"), read_labels(path, "kind"), 30)


def test_a_file_that_is_rewritten_after_the_draw_or_in_a_loop_is_an_error(tmp_path):
    path = parquet(tmp_path)
    rows, batches = balanced_indices("kind", 30, data=path), iter_batches(path, "kind", 4)
    pq.write_table(TABLE.sort_by("kind"), path)
    with pytest.raises(SamplingError, match="changed"):
        subset(path, rows)
    with pytest.raises(SamplingError, match="changed"):
        next(batches)


def test_a_table_is_read_from_an_object_store(tmp_path, s3):
    url, options = s3.upload(in_parts(tmp_path / "t")), {"storage_options": s3.options}
    rows = balanced_indices("kind", 9, data=f"{url}/part-*.parquet", **options)
    assert records(subset(url, rows, **options)) == expected(rows.indices)


def test_sharing_chunks_reads_fewer_pages(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "t.parquet"
    vectors = pa.FixedSizeListArray.from_arrays(rng.normal(size=10**6).astype("f4"), 10)
    table = pa.table({"label": rng.integers(30, size=10**5), "x": vectors})
    pq.write_table(table, path, data_page_size=20_000, use_dictionary=False)
    draws = (balanced_indices("label", 150, data=path, share_chunks=s, rng=0) for s in (None, True))
    ordinary, shared = (explain(subset(path, rows)).chunks_touched for rows in draws)
    assert ordinary > 4 * shared

"""Labels from elsewhere lie beside the right rows of every kind of table, or are refused."""

import datetime

import dask.dataframe as dd
import datasets
import lance
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dask_sampling import (
    SamplingError,
    balanced_indices,
    balanced_take,
    iter_batches,
    read_labels,
    save_sample,
    subset,
)
from tests.internals import run_command
from tests.interop.test_tables import records

N = 60
ORDER = np.random.default_rng(0).permutation(N)
IDS = {
    "from 0": np.arange(N),
    "from 1": np.arange(1, N + 1),
    "shuffled": ORDER[::-1],
    "text": [f"r{row}" for row in range(N)],
}


def frame_of(ids):
    return pd.DataFrame({"id": IDS[ids], "kind": np.arange(N) // 20})


def saved(frame, folder):
    frame.to_parquet(folder / "t.parquet")
    return folder / "t.parquet"


KINDS = {
    "parquet": saved,
    "indexed parquet": lambda frame, folder: saved(frame.set_index("id"), folder),
    "pandas": lambda frame, folder: frame,
    "indexed pandas": lambda frame, folder: frame.set_index("id"),
    "ids last": lambda frame, folder: pl.from_pandas(frame[["kind", "id"]]),
    "arrow": lambda frame, folder: pa.table(frame),
    "lazy polars": lambda frame, folder: pl.from_pandas(frame).lazy(),
    "dask": lambda frame, folder: dd.from_pandas(frame, 3),
    "indexed dask": lambda frame, folder: dd.from_pandas(frame.set_index("id"), 3, sort=False),
    "hugging face": lambda frame, folder: datasets.Dataset.from_pandas(frame),
    "lance": lambda frame, folder: lance.write_dataset(pa.table(frame), folder / "t.lance"),
}


def assert_beside_their_labels(data, rows):
    assert [row["kind"] for row in records(subset(data, rows))] == rows.labels.tolist()


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize("kind", KINDS)
def test_ids_are_matched_to_the_column_of_their_title(kind, ids, tmp_path):
    frame = frame_of(ids)
    data, labels = KINDS[kind](frame, tmp_path), frame.set_index("id").kind.iloc[ORDER]
    labels.to_csv(tmp_path / "labels.csv")
    for given in (labels, read_labels(tmp_path / "labels.csv", "kind")):
        assert_beside_their_labels(data, balanced_indices(given, 30, data=data, rng=0))
        with pytest.raises(SamplingError, match="row names"):
            subset(data, balanced_indices(given, 30, rng=0))


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"ids last"}))
def test_untitled_text_is_matched_to_the_index_or_the_first_column(kind, tmp_path):
    frame = frame_of("text")
    data, labels = KINDS[kind](frame, tmp_path), frame.set_index("id").kind.iloc[ORDER]
    assert_beside_their_labels(data, balanced_indices(labels.rename_axis(None), data=data))


@pytest.mark.parametrize("ids", IDS)
def test_the_command_line_matches_ids_that_count_the_rows(ids, tmp_path):
    frame = frame_of(ids)
    frame.rename(columns={"kind": "told"}).sort_values("id", ascending=ids != "from 1").to_csv(
        labels := tmp_path / "labels.csv", index=False
    )
    arguments = ["sample", saved(frame, tmp_path), "--labels", labels, "-c", "told", "-n", "30"]
    run_command([*map(str, arguments), "--where", "told == 1", "-o", f"{tmp_path}/ones.parquet"])
    assert pq.read_table(tmp_path / "ones.parquet")["kind"].to_pylist() == [1] * 20


@pytest.mark.filterwarnings("ignore:.*no label")
@pytest.mark.parametrize("kind", ["parquet", "arrow", "pandas"])
def test_what_is_left_of_a_default_index_means_row_numbers_unless_it_is_ambiguous(kind, tmp_path):
    frame = frame_of("text")
    data = KINDS[kind](frame, tmp_path)
    assert_beside_their_labels(data, balanced_indices(frame.kind.iloc[ORDER[:40]], data=data))
    numbered = KINDS[kind](frame_of("shuffled"), tmp_path)
    for other, labels in ((numbered, frame.kind[5:]), (numbered, frame.kind.iloc[ORDER])):
        if kind == "pandas":
            assert_beside_their_labels(other, balanced_indices(labels, data=other))
        else:
            with pytest.raises(SamplingError, match="integers that have no title"):
                balanced_indices(labels, data=other)


def test_a_frame_that_was_saved_without_its_index_is_not_matched_by_it(tmp_path):
    shuffled = frame_of("text").iloc[ORDER]
    with pytest.raises(SamplingError, match="left over from an earlier order"):
        balanced_indices(shuffled.kind, data=pl.from_pandas(shuffled))
    kept = frame_of("text").iloc[::2]
    data = pl.from_pandas(kept)
    assert_beside_their_labels(data, balanced_indices(kept.kind, data=data))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "indexed" not in kind])
def test_a_table_in_another_order_than_the_one_that_was_drawn_from_is_refused(kind, tmp_path):
    frame = frame_of("text")
    rows = balanced_indices("kind", 30, data=KINDS[kind](frame, tmp_path), rng=0)
    assert_beside_their_labels(pa.table(frame), rows)
    with pytest.raises(SamplingError, match="mislabelled"):
        subset(pl.from_pandas(frame[["kind"]].iloc[ORDER]), rows)


def test_a_query_whose_order_changes_is_refused():
    shuffled = pl.from_pandas(frame_of("text")).lazy().sort(pl.col("id").shuffle())
    for call in (
        lambda: subset(shuffled, balanced_indices("kind", data=shuffled)),
        lambda: balanced_take(shuffled, "kind"),
        lambda: next(iter(iter_batches(shuffled, "kind", 30))),
    ):
        with pytest.raises(SamplingError, match="mislabelled"):
            call()


def test_a_named_range_index_is_saved(tmp_path):
    path = saved(frame_of("text").set_axis(pd.RangeIndex(100, 160, name="pid")), tmp_path)
    save_sample(tmp_path / "s.parquet", path, rows := balanced_indices("kind", 9, data=path))
    assert pq.read_table(tmp_path / "s.parquet")["pid"].to_pylist() == list(rows.indices + 100)


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        (f"big == {2**60 + 1}", [2]),
        (f"big != {2**60}", [2, 3]),
        ("~flag", [2]),
        ("datetime > '2020-01-03'", [3]),
    ],
)
def test_expressions_are_exact_beside_nulls(where, rows):
    table = pa.table(
        {
            "big": [None, 2**60, 2**60 + 1, 2**60 + 2],
            "flag": [None, True, False, True],
            "datetime": pd.date_range("2020", periods=4),
        }
    )
    assert balanced_indices(None, data=table, where=where).indices.tolist() == rows


def test_ordered_categories_must_agree_between_files(tmp_path):
    for name, levels in {"a": ["mid", "hi"], "b": ["lo", "mid", "hi"]}.items():
        grades = pd.Categorical(levels, levels, ordered=True)
        pd.DataFrame({"grade": grades}).to_parquet(tmp_path / f"{name}.parquet")
    with pytest.raises(SamplingError, match="ordered categories of 'grade' differ"):
        balanced_indices("grade", data=tmp_path, where="grade >= 'mid'")


def test_an_empty_part_or_a_filtered_one_changes_no_column(tmp_path):
    frame = frame_of("text")
    pd.DataFrame({"id": [], "kind": []}).to_parquet(tmp_path / "0.parquet")
    frame[:20].to_parquet(tmp_path / "1.parquet")
    frame.iloc[[20, 21, 59]].to_parquet(tmp_path / "2.parquet")
    small = balanced_take(tmp_path, "kind")
    assert small.to_pylist() == frame.iloc[[*range(22), 59]].to_dict("records")
    assert small["kind"].type == pa.int64()


def test_batches_do_not_drop_a_hugging_face_transform():
    data = datasets.Dataset.from_pandas(frame_of("text")).with_transform(lambda batch: batch)
    with pytest.raises(SamplingError, match="transform"):
        iter_batches(data, "kind", 6)


@pytest.mark.parametrize("kind", ["pandas", "parquet"])
def test_batches_keep_vectors_and_times(kind, tmp_path):
    times = np.array(["2020-01-01"] * 2, "M8[ns]")
    frame = pd.DataFrame({"kind": [0, 0], "x": list(np.ones((2, 3), "f4")), "t": times})
    data = KINDS[kind](frame, tmp_path)
    rows, _ = next(iter(iter_batches(data, "kind", 1, format="list")))
    assert rows == [(0, [1, 1, 1], datetime.datetime(2020, 1, 1))]
    pytest.importorskip("torch")
    rows, _ = next(iter(iter_batches(data, "kind", 1, format="torch")))
    assert (rows["x"].shape, rows["t"]) == ((1, 3), [datetime.datetime(2020, 1, 1)])

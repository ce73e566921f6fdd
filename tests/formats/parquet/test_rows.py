"""Rows of Parquet files equal pyarrow's, whoever wrote them, and cost about their own pages."""

import datetime
import decimal
import uuid

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_sampling import SamplingError, explain, open_array, subset, take, window_view
from tests.arrays import assert_same, windows_of

N = 9000
RNG = np.random.default_rng(0)
IDS = RNG.permutation(N) * 7919
GAPS = RNG.random(N) < 0.1
SMALL_PAGES = {"data_page_size": 3000, "write_batch_size": 70, "row_group_size": 6100}


def vectors(values, *, fixed=True):
    column = pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[1])
    return column if fixed else column.cast(pa.list_(column.type.value_type))


def with_gaps(values, kind=None):
    return pa.array([None if gap else each for each, gap in zip(values, GAPS, strict=True)], kind)


def every_type():
    floats, words = RNG.normal(size=(N, 12)).astype("f4"), [f"wörd {n}" * (n % 4) for n in IDS]
    rounded, numbers = np.round(floats * 64) / np.float32(64), IDS.tolist()
    ragged = [[n] * (n % 4) for n in numbers]
    # As many values as if each row had three.
    even = [[n] * (3 if 99 < row < N - 100 else 2 + 2 * (row % 2)) for row, n in enumerate(numbers)]
    return pa.table(
        {
            **{kind: IDS.astype(kind) for kind in ("i1", "u2", "i4", "u4", "i8", "f4", "f8")},
            "u8": IDS.astype("u8") + np.uint64(2**63),
            "f2": floats[:, 0].astype("f2"),
            "bool": IDS % 3 == 0,
            "sorted": np.arange(N) // 11 * 7919,
            "int with gaps": with_gaps(numbers),
            "one gap": pa.array(IDS, mask=np.arange(N) == 4000),
            "nothing": pa.nulls(N),
            "text": words,
            "large text": with_gaps(words, pa.large_string()),
            "bytes": [word.encode() for word in words],
            "category": pa.array([f"kind {n % 3000}" for n in numbers]).dictionary_encode(),
            "time": pa.array(IDS, pa.timestamp("ms", "Europe/Paris")),
            "day": [datetime.date.fromordinal(700_000 + n % 50_000) for n in numbers],
            "duration": pa.array(IDS, pa.duration("s")),
            "decimal": [decimal.Decimal(n) / 100 for n in numbers],
            "uuid": pa.array([uuid.UUID(int=n**3).bytes for n in numbers], pa.binary(16)),
            "vector": vectors(floats),
            "rounded": vectors(rounded),
            "as lists": vectors(rounded, fixed=False),
            "mostly zeros": vectors(np.where(floats > 1, floats, 0)),
            "bytes vector": vectors((floats * 50).astype("i1")),
            "halves": vectors(floats.astype("f2")),
            "pairs": vectors(floats[:, :2], fixed=False),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(floats.reshape(N, 3, 4)),
            "missing vectors": with_gaps(floats.tolist(), pa.list_(pa.float32())),
            "missing items": pa.array([[n, None if n % 50 == 0 else n] for n in numbers]),
            "ragged": ragged,
            "seems even": even,
            "lists of lists": [[each, each] for each in ragged],
            "lists of text": [word.split() for word in words],
            "struct": with_gaps([{"a": n, "b": [str(n)]} for n in numbers]),
            "one field": [{"a": n} for n in numbers],
            "map": pa.array([[(str(n), n)] for n in numbers], pa.map_(pa.string(), pa.int64())),
            "struct.a": -IDS,
        }
    )


TABLE = every_type()
NUMBERS = ["i4", "i8", "f4", "f8", "vector"]


def by_pyarrow(columns=TABLE.column_names, **options):
    return lambda path: pq.write_table(TABLE.select(columns), path, **SMALL_PAGES | options)


def by_polars(path):
    frame = pl.from_arrow(TABLE.drop_columns(["tensor", "map"]))
    frame.write_parquet(path, data_page_size=5000, row_group_size=6100)


def by_duckdb(path):
    plain = TABLE.drop_columns(["f2", "halves", "tensor"])
    duckdb.from_arrow(plain).write_parquet(str(path), row_group_size=6144)


def by_fastparquet(path):
    frame = TABLE.select(["i4", "u8", "f8", "bool", "text", "category", "time"]).to_pandas()
    frame.to_parquet(path, engine="fastparquet", row_group_offsets=6100)


WRITERS = {
    "defaults": lambda path: pq.write_table(TABLE, path),
    "v1": by_pyarrow(data_page_version="1.0"),
    "v1 indexed": by_pyarrow(data_page_version="1.0", write_page_index=True, compression="zstd"),
    "v2": by_pyarrow(data_page_version="2.0", write_page_checksum=True),
    "v2 plain": by_pyarrow(data_page_version="2.0", use_dictionary=False, compression="gzip"),
    "small dictionary": by_pyarrow(dictionary_pagesize_limit=5000, compression="lz4"),
    "no schema": by_pyarrow(store_schema=False, compression="none", data_page_version="1.0"),
    "old": by_pyarrow(version="1.0", use_deprecated_int96_timestamps=True, compression="brotli"),
    "planes": by_pyarrow(
        NUMBERS, use_dictionary=False, use_byte_stream_split=[*NUMBERS[:4], "vector.list.element"]
    ),
    "deltas": by_pyarrow(
        ["i8", "text"],
        use_dictionary=False,
        column_encoding={"i8": "DELTA_BINARY_PACKED", "text": "DELTA_BYTE_ARRAY"},
    ),
    "polars": by_polars,
    "duckdb": by_duckdb,
    "fastparquet": by_fastparquet,
}


@pytest.fixture(scope="module", params=WRITERS)
def written(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("parquet") / "table.parquet"
    WRITERS[request.param](path)
    return path, pq.read_table(path)


def assert_same_table(found, expected):
    assert found.schema.equals(expected.schema, check_metadata=False)
    for name in expected.column_names:
        ours, theirs = found[name], expected[name]
        if pa.types.is_dictionary(theirs.type):  # Its categories are those of the touched groups.
            ours, theirs = (each.cast(theirs.type.value_type) for each in (ours, theirs))
        assert ours.equals(theirs), name


@pytest.mark.parametrize(
    "rows",
    [
        [8999, 0, 6099, 6100, 6100, 4000, 99, 100],
        RNG.choice(N, 300),
        np.arange(1000, 8000),
        np.array([], int),
    ],
    ids=["edges", "scattered", "most", "none"],
)
def test_every_type_equals_what_pyarrow_takes(written, rows):
    path, table = written
    assert_same_table(subset(path, rows), table.take(rows))


def test_a_server_gives_the_same(written, http_server):
    (path, table), rows = written, RNG.choice(N, 40)
    http_server.folder = path.parent
    assert_same_table(subset(http_server.url(path.name), rows), table.take(rows))


@settings(max_examples=60)
@given(
    width=st.sampled_from([1, 2, 3, 7, 8, 9, 17, 64, 100, 505, 1025]),
    distinct=st.sampled_from([1, 2, 3, 255, 257, 5000, 10**6]),
    repeats=st.sampled_from([1, 1, 9, 700]),
    page=st.sampled_from([300, 5000, 10**6]),
    flags=st.tuples(*[st.booleans()] * 5),
    seed=st.integers(0, 99),
)
def test_vectors_of_any_width_and_runs(
    width, distinct, repeats, page, flags, seed, tmp_path_factory
):
    fixed, indexed, is_v2, by_polars, has_dictionary = flags
    rng, count = np.random.default_rng(seed), 60_000 // width
    codes = np.repeat(
        rng.integers(distinct, size=count * width),
        rng.choice([1, repeats], count * width, p=[0.99, 0.01]),
    )
    values = codes[: count * width].reshape(count, width).astype("f4")
    path, table = (
        tmp_path_factory.mktemp("vectors") / "x",
        pa.table({"x": vectors(values, fixed=fixed)}),
    )
    if by_polars:
        pl.from_arrow(table).write_parquet(path, data_page_size=page, compression="uncompressed")
    else:
        options = {"write_page_index": indexed, "use_dictionary": has_dictionary}
        version = "2.0" if is_v2 else "1.0"
        pq.write_table(
            table,
            path,
            data_page_size=page,
            data_page_version=version,
            compression="none",
            **options,
        )
    rows = np.append(rng.choice(count, 12), [0, count - 1])
    assert subset(path, rows)["x"].to_pylist() == values[rows].tolist()


VALUES = RNG.normal(size=(40_000, 20)).astype("f4")
ROWS = [39_999, 7, 20_000, 31_000]


@pytest.fixture
def big(tmp_path):
    def write(**options):
        words = [f"text of row {row}" for row in range(len(VALUES))]
        table = pa.table({"id": np.arange(len(VALUES)), "x": vectors(VALUES), "words": words})
        options = {"data_page_size": 8000, "write_batch_size": 100, **options}
        pq.write_table(table, tmp_path / "big.parquet", use_dictionary=False, **options)
        return tmp_path / "big.parquet"

    return write


def cost(sample):
    stats = [task.exec_stats for task in explain(sample, analyze=True).tasks]
    return sum(each.bytes_read for each in stats), sum(each.chunks_decoded for each in stats)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("indexed", [False, True])
def test_a_few_rows_cost_a_page_each_in_each_column(big, version, indexed):
    path = big(write_page_index=indexed, data_page_version=version)
    size, pages = cost(subset(path, ROWS))
    assert pages == 3 * len(ROWS)
    assert size < path.stat().st_size / 25
    plan = explain(take(open_array(path, "x"), ROWS))
    assert (plan.path, plan.chunks_touched) == ("direct", len(ROWS))
    assert 300 < plan.chunks_total < 500


def test_vectors_and_numbers_are_not_decoded_by_pyarrow(big, monkeypatch):
    path = big()
    open_array(path, "x")
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    assert subset(path, ROWS, columns=["id", "x"])["x"].to_pylist() == VALUES[ROWS].tolist()


def test_a_server_is_asked_for_little_in_few_requests(big, http_server):
    path = big(write_page_index=True, row_group_size=10_000)
    assert subset(http_server.url(path), ROWS)["id"].to_pylist() == ROWS
    assert http_server.bytes_sent < path.stat().st_size / 8
    assert len(http_server.requests) < 45


def test_many_small_pages_without_an_index_take_few_requests(big, http_server):
    assert (
        subset(http_server.url(big()), ROWS, columns="x")["x"].to_pylist() == VALUES[ROWS].tolist()
    )
    assert len(http_server.requests) < 300


@pytest.mark.parametrize("fixed", [True, False])
def test_lists_whose_pages_begin_anywhere_are_read_in_parts(tmp_path, fixed):
    values = np.arange(6_000_000, dtype="f4").reshape(-1, 1001 - 1)[:, :997]
    table = pa.table({"x": vectors(values, fixed=fixed)})
    options = {"use_dictionary": False, "compression": "none", "data_page_version": "1.0"}
    pq.write_table(table, tmp_path / "x", **options)
    assert_same(
        take(open_array(tmp_path / "x"), [5999, 3, 3000]).compute(), values[[5999, 3, 3000]]
    )


def test_a_column_is_an_array_with_windows(big, cluster):
    darr = open_array(big(row_group_size=15_000), "x")
    assert_same(darr[14_990:15_020].compute(), VALUES[14_990:15_020])
    found = take(window_view(darr, 301), ROWS).compute()
    assert_same(found, windows_of(VALUES, (301,), (0,), (150,))[ROWS])


@pytest.mark.parametrize(
    ("name", "dtype", "row_shape"),
    [
        ("u2", "u2", ()),
        ("time", "M8[ms]", ()),
        ("text", object, ()),
        ("as lists", "f4", (12,)),
        ("tensor", "f4", (3, 4)),
        ("ragged", object, ()),
    ],
)
def test_the_type_of_a_column_as_an_array(tmp_path, name, dtype, row_shape):
    pq.write_table(TABLE.select([name, "i4"]), tmp_path / "x")
    found, expected = (
        take(open_array(tmp_path / "x", name), [5, 2]).compute(),
        TABLE[name].take([5, 2]),
    )
    assert (found.dtype, found.shape[1:]) == (dtype, row_shape)
    expected = expected.to_numpy().tolist() if name == "time" else expected.to_pylist()
    assert (found.reshape(2, 12) if row_shape else found).tolist() == expected


@pytest.mark.parametrize(
    ("name", "row", "message"), [("one gap", 4000, "missing values"), ("seems even", 0, "unequal")]
)
def test_what_an_array_cannot_hold_is_an_error(tmp_path, name, row, message):
    pq.write_table(TABLE.select([name]), tmp_path / "x")
    assert take(tmp_path / "x", [200]).compute().ravel()[0] == IDS[200]
    with pytest.raises(SamplingError, match=message):
        take(tmp_path / "x", [row]).compute()


def test_a_missing_vector_of_floats_is_nan(tmp_path):
    frame = pl.DataFrame({"x": [[1.0, 2], None, [3, None]]}, {"x": pl.Array(pl.Float32, 2)})
    frame.write_ipc(tmp_path / "x")
    assert_same(
        open_array(tmp_path / "x").compute(), np.float32([[1, 2], [np.nan] * 2, [3, np.nan]])
    )


def test_a_damaged_page_with_a_checksum_is_an_error(big):
    path = big(write_page_checksum=True, compression="none")
    content = bytearray(path.read_bytes())
    content[content.index(VALUES[7].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(SamplingError, match="corrupt"):
        subset(path, [7])


def test_categories_too_many_for_their_codes_are_kept(tmp_path):
    parts = [pd.Categorical([f"{part}-{n}" for n in range(100)]) for part in range(3)]
    tables = [pa.table({"kind": pa.array(each)}) for each in parts]
    with pq.ParquetWriter(tmp_path / "x", tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)
    assert subset(tmp_path / "x", [299, 0, 150])["kind"].to_pylist() == ["2-99", "0-0", "1-50"]

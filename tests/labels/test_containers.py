import blosc2
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
import zarr
from scipy import sparse

from dask_sampling import SamplingError, Strata, balanced_indices, balanced_take

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IDS = np.random.default_rng(0).permutation(np.repeat(np.arange(4), [300, 8, 60, 32]))
TEXT = np.array(["", "007", "None", "nan"])[IDS]
GAPS = np.arange(400) % 9 == 0
OPTIONS = {"N": 50, "order": "cluster", "rng": 3}


def assert_same(found, expected):
    np.testing.assert_array_equal(found.indices, expected.indices, strict=True)
    np.testing.assert_array_equal(found.sizes, expected.sizes, strict=True)
    np.testing.assert_array_equal(found.weights, expected.weights, strict=True)


def spelled(*values, dtype=None):
    return np.array(values, dtype)[IDS]


def with_gaps(values, gap):
    return [gap if absent else value for value, absent in zip(values.tolist(), GAPS, strict=True)]


ARRAYS = {
    **{name: IDS.astype(name) for name in ["i1", "u1", ">i2", "u4", ">u8", "f2", ">f4", "g"]},
    "negative": IDS - 2,
    "int8 ends": spelled(-128, -1, 0, 127, dtype="i1"),
    "sparse": spelled(-(2**63), 5, 10**12, 2**63 - 1),
    "huge and close": spelled(*range(2**64 - 4, 2**64), dtype="u8"),
    "fractions": spelled(-np.inf, 0.1, 0.2, np.inf),
    "signed zeros": np.where(GAPS & (IDS == 0), -0.0, IDS),
    "str": TEXT,
    "bytes": TEXT.astype("S"),
    "days": IDS.astype("M8[D]"),
    "strided": np.repeat(IDS, 2)[::2],
}
CONTAINERS = {
    "list": IDS.tolist,
    "tuple": lambda: tuple(IDS),
    "generator": lambda: iter(IDS),
    "list of str": TEXT.tolist,
    "list of huge ints": lambda: spelled(-1, 2**63, 2**63 + 1, 2**63 + 2, dtype="O").tolist(),
    "objects": lambda: TEXT.astype(object),
    "StringDType": lambda: TEXT.astype("T"),
    "column": lambda: IDS[:, None],
    "row": lambda: IDS[None, :],
    "matrix": lambda: sparse.csr_matrix(IDS).todense().T,
    "Series": lambda: pd.Series(IDS, index=np.arange(400)[::-1]),
    "Index": lambda: pd.Index(TEXT),
    "nullable": lambda: pd.Series(IDS, dtype="UInt8"),
    "pandas strings": lambda: pd.Series(TEXT, dtype="string"),
    "pandas on Arrow": lambda: pd.Series(IDS, dtype="int16[pyarrow]"),
    "categorical": lambda: pd.Categorical(TEXT, ["nan", "unused", "", "None", "007"], ordered=True),
    "intervals": lambda: pd.cut(IDS, 4),
    "time zones": lambda: pd.Series(pd.to_datetime(IDS, unit="D", utc=True)),
    "one column": lambda: pd.DataFrame({"a": TEXT}),
    "two columns": lambda: pd.DataFrame({"a": IDS // 2, "b": pd.Categorical(TEXT)}),
    "MultiIndex": lambda: pd.MultiIndex.from_arrays([IDS // 2, IDS % 2]),
    "tuples": lambda: list(zip(IDS // 2, TEXT, strict=True)),
    "records": lambda: np.rec.fromarrays([IDS // 2, TEXT]),
    "Arrow": lambda: pa.array(TEXT.tolist()),
    "Arrow dictionaries": lambda: pa.chunked_array(
        [pa.array(part.tolist()).dictionary_encode() for part in np.split(TEXT, [3, 200])]
    ),
    "Arrow table": lambda: pa.table({"a": IDS // 2, "b": IDS % 2}),
    "masked, with no mask": lambda: np.ma.array(IDS),
    "dask": lambda: da.from_array(IDS, chunks=((1, 0, 299, 100),)),
    "dask objects": lambda: da.from_array(TEXT.astype(object), chunks=150),
    "dask Series": lambda: dd.from_pandas(pd.Series(IDS), npartitions=2),
    "xarray": lambda: xr.DataArray(IDS, dims="cell"),
    "xarray on dask": lambda: xr.DataArray(IDS, dims="cell").chunk(150),
    "zarr": lambda: zarr.create_array({}, data=IDS, chunks=(64,)),
    "zarr strings": lambda: zarr.create_array({}, data=TEXT.astype("T"), chunks=(64,)),
    "blosc2": lambda: blosc2.asarray(IDS, chunks=(64,)),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_every_dtype_gives_the_sample_of_clean_integers(name):
    selection = balanced_indices(ARRAYS[name], **OPTIONS)
    assert_same(selection, balanced_indices(IDS, **OPTIONS))
    expected = ARRAYS[name][selection.indices]
    np.testing.assert_array_equal(selection.labels, expected)
    assert selection.labels.dtype == expected.dtype.newbyteorder("=")


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_sample_of_clean_integers(name):
    expected, make = balanced_indices(IDS, **OPTIONS), CONTAINERS[name]
    selection = balanced_indices(make(), **OPTIONS)
    assert_same(selection, expected)
    assert_same(Strata(make()).draw(**OPTIONS), expected)
    axes = tuple(range(len(selection.shape)))
    assert len(balanced_take(np.zeros(selection.shape), make(), 9, axis=axes, rng=0)) == 9


@pytest.mark.parametrize("values", [IDS.astype(">i2"), TEXT.astype("S"), TEXT.astype(object)])
def test_an_h5py_dataset_gives_the_sample_of_clean_integers(tmp_path, values):
    with h5py.File(tmp_path / "labels.h5", "w") as file:
        dtype = h5py.string_dtype() if values.dtype == object else None
        dataset = file.create_dataset("labels", data=values, dtype=dtype, chunks=(64,))
        assert_same(balanced_indices(dataset, **OPTIONS), balanced_indices(IDS, **OPTIONS))


def test_booleans_are_two_clusters():
    selection = balanced_indices(IDS > 0, **OPTIONS)
    assert_same(selection, balanced_indices(np.minimum(IDS, 1), **OPTIONS))
    np.testing.assert_array_equal(selection.clusters, [False, True], strict=True)


@pytest.mark.parametrize("n_categories", [127, 128, 255, 256])
def test_a_gap_is_told_from_the_last_category(n_categories):
    codes = np.tile(np.arange(-1, n_categories), 3)
    labels = pd.Categorical.from_codes(codes, np.arange(n_categories))
    selection = balanced_indices(labels, exclude=[None], where=np.arange(len(codes)) > 1)
    assert selection.sizes.tolist() == [2] + [3] * (n_categories - 1)


GAPPY = {
    "NaN": lambda: np.where(GAPS, np.nan, IDS),
    "NaT": lambda: np.where(GAPS, np.datetime64("NaT", "D"), IDS.astype("M8[D]")),
    "None among ints": lambda: with_gaps(IDS, None),
    "NaN among huge ints": lambda: with_gaps(IDS + 2**60, float("nan")),
    "NaN among text": lambda: with_gaps(TEXT, np.nan),
    "pandas NA": lambda: with_gaps(TEXT, pd.NA),
    "StringDType": lambda: np.array(with_gaps(TEXT, None), np.dtypes.StringDType(na_object=None)),
    "masked": lambda: np.ma.array(IDS, mask=GAPS),
    "masked dask": lambda: da.ma.masked_array(da.from_array(IDS, chunks=150), GAPS),
    "nullable": lambda: pd.array(with_gaps(IDS + 2**60, None), "Int64"),
    "categorical": lambda: pd.Series(with_gaps(TEXT, None), dtype="category"),
    "Arrow null": lambda: pa.array(with_gaps(IDS + 2**60, None)),
    "Arrow NaN": lambda: pa.array(np.where(GAPS, np.nan, IDS)),
    "Arrow null in the dictionary": lambda: pa.array(
        with_gaps(IDS + 2**60, None)
    ).dictionary_encode("encode"),
    "one column of two": lambda: pd.DataFrame({"a": IDS // 2, "b": with_gaps(TEXT, None)}),
}


@pytest.mark.parametrize("name", GAPPY)
def test_missing_labels_are_counted_and_left_out(name):
    with pytest.warns(UserWarning, match="45 rows have a missing label") as caught:
        selection = balanced_indices(GAPPY[name](), **OPTIONS)
    assert [warning.filename for warning in caught] == [__file__]
    assert_same(selection, balanced_indices(IDS, where=~GAPS, **OPTIONS))


@pytest.mark.parametrize("asked", [{"exclude": np.nan}, {"exclude": [None]}, {"where": ~GAPS}])
def test_missing_labels_that_the_caller_left_out_give_no_warning(asked):
    assert balanced_indices(GAPPY["NaN"](), **asked).sizes.sum() == 355


def test_numbers_in_a_list_with_gaps_come_back_as_numbers():
    selection = balanced_indices([2, None, 1], exclude=[None])
    np.testing.assert_array_equal(selection.labels, np.array([2, 1]), strict=True)


@pytest.mark.parametrize(
    "labels",
    [
        [],
        np.empty((0, 3)),
        [None],
        da.zeros(0),
        pa.array([None]),
        pd.DataFrame([], columns=["a", "b"]),
    ],
)
def test_no_eligible_row_gives_an_empty_sample_and_a_warning(labels):
    with pytest.warns(UserWarning, match="sample is empty"):
        selection = balanced_indices(labels, exclude=[None])
    assert selection.indices.tolist() == selection.labels.tolist() == []
    assert "0 rows" in repr(selection)


@pytest.mark.parametrize(
    "mask",
    [
        (~GAPS).tolist(),
        (~GAPS).astype("u1"),
        (~GAPS)[:, None],
        pd.Series(~GAPS, index=np.arange(400)[::-1]),
        pd.array(with_gaps(~GAPS, None), "boolean"),
        pa.array(~GAPS),
        np.ma.array(np.ones(400, bool), mask=GAPS),
        da.from_array(~GAPS, chunks=77),
        zarr.create_array({}, data=~GAPS, chunks=(77,)),
    ],
    ids=lambda mask: type(mask).__name__,
)
@pytest.mark.parametrize("labels", [IDS, da.from_array(IDS, chunks=150)], ids=["numpy", "dask"])
def test_a_mask_may_be_held_in_any_container(labels, mask):
    expected = balanced_indices(np.where(GAPS, -1, IDS), exclude=-1, **OPTIONS)
    assert_same(balanced_indices(labels, where=mask, **OPTIONS), expected)


def test_data_arrays_are_matched_by_dimension_name():
    labels = xr.DataArray(IDS.reshape(20, 20), dims=["y", "x"], coords={"x": np.arange(20)})
    mask = labels.copy(data=~GAPS.reshape(20, 20))
    expected = balanced_indices(IDS, where=~GAPS, **OPTIONS)
    assert_same(balanced_indices(labels, where=mask.T, **OPTIONS), expected)
    assert set(balanced_indices(labels, where=labels.x < 2).coords[1]) == {0, 1}
    with pytest.raises(SamplingError, match="dimensions"):
        balanced_indices(labels, where=mask.rename(y="lat"))
    with pytest.raises(SamplingError, match="opposite 'x' coordinates"):
        balanced_indices(labels, where=mask[:, ::-1])


@pytest.mark.parametrize(
    "labels",
    [
        np.eye(4)[IDS],
        da.from_array(np.eye(4, dtype=bool)[IDS]),
        pd.get_dummies(IDS),
        np.eye(4)[IDS] * (IDS != 1)[:, None],
    ],
)
def test_one_hot_labels_are_refused(labels):
    with pytest.raises(SamplingError, match=r"one-hot.*argmax"):
        balanced_indices(labels)


def test_a_raster_that_only_looks_one_hot_is_drawn_from():
    raster = np.eye(4, dtype=int)
    assert balanced_take(raster, raster, per_cluster=1, axis=(0, 1)).compute().sum() == 1
    raster[:2, :2], raster[2:, 2:] = 1, 0
    assert balanced_indices(raster).sizes.tolist() == [12, 4]


def test_a_two_class_raster_gets_no_warning():
    raster = (IDS == 2).reshape(20, 20)
    selection = balanced_indices(raster, per_cluster=5, order="cluster")
    assert raster[selection.coords].tolist() == [False] * 5 + [True] * 5


@pytest.mark.parametrize("labels", [np.linspace(0, 1, 200), np.arange(200)])
def test_nearly_distinct_labels_get_a_warning(labels):
    with pytest.warns(UserWarning, match="continuous: 200 distinct values among 200 rows"):
        balanced_indices(labels)


def test_a_large_array_of_measurements_is_refused_at_its_first_block():
    with pytest.raises(SamplingError, match="look continuous"):
        balanced_indices(np.broadcast_to(np.linspace(0, 1, 2**20), (10**5, 2**20)))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("labels.csv", "read_labels"),
        (3, "one entry for each row"),
        (None, "p or data must say"),
        (np.int64(3), "one entry for each row"),
        ({1, 2}, "is a set"),
        ({"a": [1]}, "is a dict"),
        ([1, "1"], "cannot be put in order"),
        ([[1], [1, 2]], "different lengths"),
        (pd.Series([[1], [1, 2]]), "must be one value"),
        (pd.DataFrame(index=[1]), "no columns"),
        (sparse.eye_array(3), "one-hot"),
        (xr.Dataset(), "is a Dataset"),
        (da.arange(4)[da.arange(4) > 1], "compute_chunk_sizes"),
        (dd.from_pandas(pd.DataFrame({"a": [1]})), "one column"),
        (balanced_indices([1]), "already drawn"),
    ],
)
def test_what_is_not_labels_is_refused_with_advice(labels, message):
    with pytest.raises(SamplingError, match=message):
        balanced_indices(labels)


@pytest.mark.parametrize("second", [pd.Series, pd.Categorical, np.array, pa.array])
def test_a_list_of_columns_is_a_table(second):
    table = pd.DataFrame({"site": list("xxyy") * 5, "kind": list("ab") * 10})
    columns = [table.site, second(table.kind.tolist())]
    expected = balanced_indices(table, 8, rng=0)
    assert_same(balanced_indices(columns, 8, rng=0), expected)
    assert balanced_take(np.arange(20), columns, 8, rng=0).compute().tolist() == list(expected)


def test_listed_columns_must_be_of_the_same_rows():
    column = pd.Series(list("abab"), index=list("wxyz"))
    with pytest.raises(SamplingError, match="row names"):
        balanced_indices([column, column[::-1]])
    with pytest.raises(SamplingError, match="one length"):
        balanced_indices([column, column[1:]])


@pytest.mark.parametrize("odd", ["a\0c", None, np.nan, "\ud800"])
@pytest.mark.parametrize("held", ["few objects", "many objects", "StringDType"])
def test_long_text_gives_the_rows_of_its_codes(held, odd):
    names = np.array(["a\0b", "ab", "né", odd], object)
    codes = np.random.default_rng(0).integers(4, size=300_000)
    labels = names[codes]
    if held == "many objects":
        labels = np.array([x if x is odd else (x + " ")[:-1] for x in labels], object)
    elif held == "StringDType":
        if odd == "\ud800":
            pytest.skip("StringDType holds only UTF-8.")
        labels = labels.astype(
            np.dtypes.StringDType(**{} if isinstance(odd, str) else {"na_object": odd})
        )
    found = balanced_indices(labels, per_cluster=9, exclude=[None], rng=0)
    expected = balanced_indices(
        codes, per_cluster=9, exclude=[] if isinstance(odd, str) else [3], rng=0
    )
    assert found.indices.tolist() == expected.indices.tolist()
    assert found.labels.tolist() == names[codes[found]].tolist()

"""Labels as other tools store them. Those with no library at hand are written here with h5py."""

import pickle
import warnings

import anndata
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner

from dask_sampling import (
    SamplingError,
    balanced_indices,
    balanced_split,
    hdf5_to_zarr,
    open_array,
    read_labels,
)
from dask_sampling.cli.main import cli
from tests.arrays import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KINDS = ["oak", "Föhre", "red fir", "oak", "🌲"]
R_MISSING = -(2**31)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.h5"


@pytest.fixture
def file(path):
    with h5py.File(path, "w") as file:
        yield file


def test_a_factor_counts_from_one_and_may_be_missing(file):
    file["meta.data/kind/levels"] = ["ash", "Föhre"]
    file["meta.data/kind/values"] = np.array([2, R_MISSING, 1], "i4")
    file["meta.data"].attrs["_index"] = "_index"
    for column in ("meta.data/kind", "Kind"):
        assert read_labels(file, column).tolist() == ["Föhre", None, "ash"]
    assert read_labels(file["meta.data/kind"]).tolist() == ["Föhre", None, "ash"]


@pytest.mark.parametrize("code", [0, -1, 3])
def test_a_factor_with_a_code_that_has_no_level_is_refused(file, code):
    file["kind/levels"], file["kind/values"] = ["ash", "fir"], [1, code]
    with pytest.raises(SamplingError, match="codes do not fit its 2"):
        read_labels(file, "kind")


def test_a_missing_integer_of_r_is_missing(file):
    file["meta.data/batch"] = np.array([1, R_MISSING], "i4")
    assert read_labels(file, "batch").tolist() == [1, None]


def test_loom_and_biom_columns_are_found_by_their_bare_names(file):
    labels = [*KINDS, "R&notes"]
    file["col_attrs/kind"] = np.array([x.encode("ascii", "xmlcharrefreplace") for x in labels])
    file["sample/metadata/site"] = ["gut", "&#252;"]
    assert read_labels(file, "kind").tolist() == labels
    assert read_labels(file, "col_attrs/kind").tolist() == labels
    assert read_labels(file, "site").tolist() == ["gut", "&#252;"]


def test_a_modality_of_mudata_has_its_own_obs(file):
    obs = pd.DataFrame({"kind": pd.Categorical(KINDS)}, list("abcde"))
    anndata.io.write_elem(file.create_group("mod"), "rna", anndata.AnnData(obs=obs))
    assert read_labels(file, "mod/rna/obs/kind").tolist() == KINDS
    assert read_labels(file["mod/rna"], "kind").tolist() == KINDS


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
@pytest.mark.parametrize("name", ["kind", "cell"])
def test_netcdf_characters_are_joined(path, engine, name):
    xr.Dataset({name: ("cell", KINDS)}).to_netcdf(
        path, engine=engine, encoding={name: {"dtype": "S1"}}
    )
    assert read_labels(path, name).tolist() == read_labels(path).tolist() == KINDS
    with h5py.File(path) as file:
        assert read_labels(file[name]).tolist() == KINDS


def test_netcdf_characters_of_a_raster_are_in_their_own_encoding(path):
    labels = np.array([["дуб", "ель"], ["ива", "дуб"]])
    with netCDF4.Dataset(path, "w") as file:
        for name, length in {"y": 2, "x": 2, "letters": 5}.items():
            file.createDimension(name, length)
        variable = file.createVariable("kind", "S1", ("y", "x", "letters"))
        variable[:] = np.char.encode(labels, "cp1251").astype("S5").view("S1").reshape(2, 2, 5)
        variable.setncattr("_Encoding", "cp1251")
    assert read_labels(path, "kind").tolist() == labels.tolist()
    with pytest.raises(SamplingError, match="dimension, with no values"):
        read_labels(path, "x")


def test_letters_outside_netcdf_stay_a_raster(file):
    file["kind"] = np.array([["a", "b"], ["c", "a"]], "S1")
    assert read_labels(file).tolist() == [["a", "b"], ["c", "a"]]


def test_bytes_that_are_not_utf8_are_read_in_a_named_encoding(file):
    file["old"], file["new"] = np.array(["дуб".encode("cp1251")]), ["дуб"]
    assert [read_labels(file, name, encoding="cp1251")[0] for name in file] == ["дуб", "дуб"]


def write_land(path, values, **encoding):
    xr.Dataset({"land": ("cell", values)}).to_netcdf(path, encoding={"land": encoding})


@pytest.mark.parametrize("attribute", ["_FillValue", "missing_value"])
@pytest.mark.parametrize(("dtype", "fill"), [("u1", 255), ("f4", float(np.float32(-9.9e36)))])
def test_a_declared_fill_value_is_a_missing_label_in_any_container(path, attribute, dtype, fill):
    write_land(path, [1, np.nan, 2], **{"dtype": dtype, "_FillValue": None, attribute: fill})
    assert pd.isna(read_labels(path, "land")).tolist() == [False, True, False]
    stored = open_array(path, "land")
    with h5py.File(path) as file, xr.open_dataset(path, decode_cf=False) as raw:
        for labels in (
            read_labels(path, "land"),
            stored,
            stored[::1, None],
            file["land"],
            raw["land"],
        ):
            with pytest.warns(UserWarning, match="1 row has a missing label"):
                assert balanced_indices(labels).indices.tolist() == [0, 2]
    assert balanced_indices(stored, exclude=[fill]).labels.tolist() == [1, 2]
    with pytest.warns(UserWarning, match="missing group"):
        assert balanced_split([0, 0, 0], {"all": 1.0}, groups=stored)["all"].indices.tolist() == [
            0,
            2,
        ]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_fill_value_in_a_store_of_xarray_is_missing(tmp_path, zarr_format):
    for name, dtype in (("a.zarr", "i2"), ("b.zarr", "f4")):
        land = xr.Dataset({"land": ("cell", [0, np.nan, 2])})
        land.to_zarr(
            tmp_path / name,
            zarr_format=zarr_format,
            consolidated=False,
            encoding={"land": {"dtype": dtype, "_FillValue": -9}},
        )
        for read in (open_array, read_labels):
            assert balanced_indices(
                read(tmp_path / name, "land"), exclude=[None]
            ).labels.tolist() == [0, 2]


@pytest.mark.parametrize("encoding", [{"dtype": "u1", "_FillValue": 255}, {}])
def test_a_fill_value_that_no_label_has_is_passed_over(path, encoding):
    write_land(path, [1.0, 2.0], **encoding)
    assert read_labels(path, "land").tolist() == [1, 2]


@pytest.mark.parametrize("most_held", [1, 100])
def test_the_command_line_takes_a_fill_value_for_a_missing_label(path, monkeypatch, most_held):
    monkeypatch.setattr("dask_sampling.opening.labels._MOST_LABELS_HELD", most_held)
    write_land(path, [1, np.nan, 2], dtype="u1", _FillValue=255)
    with warnings.catch_warnings(action="always"):
        done = CliRunner().invoke(cli, ["info", str(path), "-d", "land", "-c", "land"])
    assert "rows with no label: 1" in done.output


def matlab(group, name, values, kind, **attributes):
    """Store an array as MATLAB does, with its axes reversed."""
    array = group.create_dataset(name, data=np.atleast_2d(values).T)
    array.attrs.update(MATLAB_class=np.bytes_(kind), **attributes)
    return array


def units(text):
    return np.frombuffer(text.encode("utf-16-le"), "<u2")


def cell(file, items):
    references = [matlab(file, f"#refs#/{at}", *item).ref for at, item in enumerate(items)]
    return np.array(references, h5py.ref_dtype)


@pytest.mark.parametrize("shape", [(-1, 1), (1, -1)])
def test_a_matlab_cell_array_gives_what_its_cells_hold(file, shape):
    items = [*((units(kind), "char") for kind in KINDS), ([0, 0], "char"), (7.0, "double")]
    matlab(file, "kind", cell(file, items).reshape(shape), "cell")
    file["#refs#/5"].attrs["MATLAB_empty"] = 1
    assert read_labels(file, "kind").tolist() == [*KINDS, None, 7.0]


def test_each_row_of_a_matlab_char_matrix_is_a_label(file):
    matlab(file, "kind", [np.append(units(kind), [32] * 7)[:7] for kind in KINDS], "char")
    matlab(file, "row", units("MFM"), "char")
    matlab(file, "column", units("MFM")[:, None], "char")
    matlab(file, "site", [[1.0], [2.0], [1.0]], "double")
    assert read_labels(file, "kind").tolist() == KINDS
    assert read_labels(file, "row").tolist() == [*"MFM"]
    frame = read_labels(file, ["column", "site"])
    assert frame.to_dict("list") == {"column": [*"MFM"], "site": [1, 2, 1]}


def test_real_matlab_and_netcdf_files_give_what_their_writers_meant(corpus):
    assert read_labels(corpus / "JuliaIO+MAT.jl/v7.3/array.mat", "string").tolist() == [*"string"]
    (clouds,) = corpus.glob("Unidata*/*Cloud_Top_Height.nc")
    with netCDF4.Dataset(clouds) as file:
        assert_same(pd.isna(read_labels(clouds, "HT")), file["HT"][:].mask)


@pytest.mark.parametrize(
    ("column", "message"),
    [("string", "MATLAB string object.*cellstr"), ("nested", r"double of size \(1, 2\)")],
)
def test_what_only_matlab_can_read_is_refused(file, column, message):
    matlab(file, "string", [0xDD000000, 2, 1, 1, 1, 1], "string", MATLAB_object_decode=3)
    matlab(file, "nested", cell(file, [([1.0, 2.0], "double")]), "cell")
    with pytest.raises(SamplingError, match=message):
        read_labels(file, column)


FRAME = pd.DataFrame(
    {
        "größe": [1, 2, 3],
        "score": [0.5, np.nan, 1],
        "kind": ["a", "b", "a"],
        "day": pd.to_datetime(["2020-01-01", None, "2021-01-01"]),
        "good": [True, False, True],
        "batch": [7, 8, 7],
    }
)


def test_a_pandas_store_gives_its_columns_by_name_or_position(path):
    FRAME.to_hdf(path, key="table")
    for at, name in enumerate(FRAME):
        for column in () if name == "kind" else (name, at, f"table/{name}", f"table[{at}]"):
            assert_same(read_labels(path, column), FRAME[name].to_numpy())
    FRAME["batch"].to_hdf(path, key="more/series")
    assert read_labels(path, "more/series").tolist() == [7, 8, 7]
    with pytest.raises(SamplingError, match=r"no column 'bach'\. It has 'batch'"):
        read_labels(path, "table/bach")


@pytest.mark.parametrize("column", ["table/kind", "series", "series/values"])
def test_text_in_a_pandas_store_is_refused_and_never_unpickled(path, monkeypatch, column):
    FRAME.to_hdf(path, key="table")
    FRAME["kind"].to_hdf(path, key="series")
    monkeypatch.delattr(pickle, "loads")
    with pytest.raises(SamplingError, match=r"is a pickle.*read_hdf"):
        read_labels(path, column)


@pytest.mark.filterwarnings("ignore")
def test_a_pandas_store_that_was_converted_keeps_its_columns(path, tmp_path):
    FRAME.drop(columns="kind").to_hdf(path, key="table")
    hdf5_to_zarr(path, tmp_path / "a.zarr")
    for name in ("größe", "good"):
        assert read_labels(tmp_path / "a.zarr", f"table/{name}").tolist() == FRAME[name].tolist()


def test_the_placeholder_of_an_empty_pandas_table_is_no_label(path):
    FRAME[:0].to_hdf(path, key="table")
    for name in ("batch", "day"):
        with pytest.raises(SamplingError):
            read_labels(path, name)

"""Whatever anndata, h5netcdf or netCDF4 writes reads back from the store as from the file."""

import tempfile
from pathlib import Path
from urllib.parse import unquote

import anndata
import h5netcdf.legacyapi
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dask_sampling import hdf5_to_zarr
from tests.arrays import assert_same, positional
from tests.convert.test_other_tools import assert_same_frame, assert_same_matrix

pytestmark = pytest.mark.filterwarnings("ignore")

NAMES = ["a", "A", "é", "in\\out", "__x", "zarr.json", "no\xa0break", "c"]
NUMBERS = ["i1", "u2", "i4", "i8", "f4", "f8"]
ATTRIBUTES = [np.nan, [-np.inf, np.inf], np.float32(0.1), np.int8(-3), [1, 2], "NaN", "é", ""]
WRITERS = {"netcdf4": netCDF4.Dataset, "h5netcdf": h5netcdf.legacyapi.Dataset}


def some(data, items, least=0, most=None):
    return data.draw(st.lists(st.sampled_from(items), min_size=least, max_size=most, unique=True))


def one(data, *items):
    return items[data.draw(st.integers(0, len(items) - 1))]


def text(shape):
    return np.array(["NA", "", "é", "long"], object)[positional(shape, "i4") % 4]


def write_variable(data, group, name, lengths, *, engine, zarr_format):
    """Write a variable on some of these dimensions, and maybe only in part."""
    own = some(data, [*lengths], least=int(name in lengths), most=2)
    # h5netcdf gets the lengths of a coordinate's further axes wrong.
    own = [name] if engine == "h5netcdf" and name in lengths else own
    # xarray takes no fill value for characters from format 3.
    kind = one(data, *NUMBERS, str, *["S1"] * bool(own))
    fills = {str: [None, "NA", ""], "S1": [None, *[b"1"] * (zarr_format == 2)]}
    fill = one(data, *fills.get(kind, [None, 1, *[np.nan] * (kind in ("f4", "f8"))]))
    compression = {"zlib": True} if own and kind is not str and data.draw(st.booleans()) else {}
    variable = group.createVariable(name, kind, own, fill_value=fill, **compression)
    # h5netcdf cannot read text that was written in part.
    in_part = kind in NUMBERS or engine == "netcdf4"
    shape = [data.draw(st.integers(0, lengths[d])) if in_part else lengths[d] for d in own[:1]]
    shape += [lengths[d] for d in own[1:]]
    values = (
        text(tuple(shape)) if kind is str else (positional(tuple(shape), "i4") % 7).astype(kind)
    )
    if np.size(values):
        variable[tuple(map(slice, shape))] = values
    if kind in NUMBERS and data.draw(st.booleans()):
        variable.setncattr("missing_value", np.nan if kind[0] == "f" else np.array(2, kind))
    variable.setncattr("note", one(data, *ATTRIBUTES))


def write_netcdf(data, path, **options):
    first, *others = some(data, NAMES[2:], 1, 3)
    lengths = {first: one(data, 3, 700)} | {name: one(data, 1, 2) for name in others}
    with WRITERS[options["engine"]](path, "w") as file:
        for name, length in (lengths | {first: one(data, None, lengths[first])}).items():
            file.createDimension(name, length)
        for group, allowed in ((file, NAMES), (file.createGroup("g"), NAMES[:2])):
            group.setncattr("note", one(data, *ATTRIBUTES))
            names = some(data, allowed, 1, 3)
            for name in names:
                write_variable(data, group, name, lengths, **options)
            if len(names) > 1:
                group.variables[names[0]].setncattr("coordinates", names[1])


def assert_same_attributes(found, expected):
    assert set(found) == set(expected)
    for name, value in expected.items():
        assert isinstance(found[name], str) == isinstance(value, str)
        np.testing.assert_array_equal(found[name], value)


def assert_same_dataset(found, expected):
    assert set(map(unquote, found.variables)) == set(expected.variables)
    assert set(map(unquote, found.coords)) == set(expected.coords)
    assert_same_attributes(found.attrs, expected.attrs)
    for name, stored in found.variables.items():
        variable = expected.variables[unquote(name)]
        assert tuple(map(unquote, stored.dims)) == variable.dims
        assert_same_attributes(stored.attrs, variable.attrs)
        if variable.dtype.kind in "OUT":
            assert repr(stored.values.tolist()) == repr(variable.values.tolist())
        else:
            assert_same(stored.values, variable.values)


@pytest.mark.parametrize("engine", WRITERS)
@settings(max_examples=40, phases=[Phase.generate])
@given(data=st.data())
def test_xarray_reads_any_netcdf_file_back(engine, data):
    zarr_format = one(data, 3, 2)
    with tempfile.TemporaryDirectory() as name:
        source, target = Path(name, "in.nc"), Path(name, "out.zarr")
        write_netcdf(data, source, engine=engine, zarr_format=zarr_format)
        layout = one(data, "sampling", "keep")
        assert not hdf5_to_zarr(source, target, zarr_format=zarr_format, layout=layout).skipped
        for group in (None, "g"):
            expected = xr.load_dataset(source, engine=engine, group=group)
            assert_same_dataset(xr.load_dataset(target, engine="zarr", group=group), expected)


def table(data, rows):
    numbers = np.arange(rows)
    columns = [
        numbers,
        np.where(numbers % 2, np.nan, numbers),
        numbers % 2 == 0,
        np.array([f"é{row}" for row in numbers], object),
        pd.Categorical.from_codes(numbers % 3 - 1, ["b", ""], ordered=True),
        pd.array([None if row % 2 else row for row in numbers], "Int32"),
        pd.array([None if row % 2 else True for row in numbers], "boolean"),
    ]
    index_name, *names = some(data, [*NAMES, "..", "two\nlines"], 2, 3)
    index = pd.Index([f"r{row}" for row in numbers], object, name=one(data, index_name, None))
    return pd.DataFrame({name: one(data, *columns) for name in names}, index)


def matrix(data, shape):
    kind = one(data, np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix)
    return kind((positional(shape, "i4") % 3).astype(one(data, *NUMBERS)))


def unstructured(data):
    record = np.array([("é", 1.5), ("", np.nan)], [("name", "U2"), ("score", "f4")])
    items = [1, np.nan, True, "", "é", None, {}, text((2, 2)), np.empty(0), record, table(data, 2)]
    return {name: one(data, *items) for name in some(data, NAMES, most=3)}


def assert_same_element(found, expected):
    if isinstance(expected, pd.DataFrame):
        found = found.rename(columns=unquote).rename_axis(
            found.index.name and unquote(found.index.name)
        )
        assert_same_frame(found, expected)
    elif hasattr(expected, "keys"):
        assert {name and unquote(name) for name in found} == set(expected)
        for name in found:
            assert_same_element(found[name], expected[name and unquote(name)])
    elif scipy.sparse.issparse(expected) or np.asarray(expected).dtype.kind in "biuf":
        assert_same_matrix(
            *(each if np.ndim(each) else np.asarray(each) for each in (found, expected))
        )
    else:
        assert repr(np.asarray(found).tolist()) == repr(np.asarray(expected).tolist())


@settings(max_examples=20, phases=[Phase.generate])
@given(data=st.data())
def test_anndata_reads_any_of_its_files_back(data):
    cells, genes = one(data, 3, 0, 700), one(data, 2, 1)
    written = anndata.AnnData(
        matrix(data, (cells, genes)),
        table(data, cells),
        table(data, genes),
        uns=unstructured(data),
        obsm={name: matrix(data, (cells, 2)) for name in some(data, NAMES, most=1)},
        layers={name: matrix(data, (cells, genes)) for name in some(data, NAMES, most=1)},
    )
    with tempfile.TemporaryDirectory() as name:
        source, target = Path(name, "in.h5ad"), Path(name, "out.zarr")
        written.write_h5ad(source, compression=one(data, None, "gzip"))
        assert not hdf5_to_zarr(source, target, zarr_format=one(data, 3, 2)).skipped
        found, expected = anndata.read_zarr(target), anndata.read_h5ad(source)
    for part in ("X", "obs", "var", "uns", "obsm", "layers"):
        assert_same_element(getattr(found, part), getattr(expected, part))

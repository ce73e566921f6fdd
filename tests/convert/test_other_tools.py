"""anndata, xarray and TensorStore open the result, and every real file converts."""

import warnings
from types import SimpleNamespace

import anndata
import dask
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr

from dask_sampling import SamplingError, hdf5_to_zarr
from tests.arrays import assert_same
from tests.convert.stores import assert_copy_of, read, read_with_tensorstore

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")


def assert_same_matrix(found, expected):
    assert type(found) is type(expected)
    if scipy.sparse.issparse(expected):
        assert found.shape == expected.shape
        for name in ("data", "indices", "indptr"):
            assert_same(getattr(found, name), getattr(expected, name))
    elif expected is not None:
        assert_same(found, expected)


def assert_same_frame(found, expected):
    # Under pandas 3, anndata gives a column of text as "str" from HDF5, and as objects from Zarr.
    text = {name: expected[name].dtype for name in found if found[name].dtype == object}
    assert all(map(pd.api.types.is_string_dtype, text.values()))
    pd.testing.assert_frame_equal(found.astype(text), expected, check_exact=True)


def assert_anndata_converts(path, target, zarr_format):
    assert not hdf5_to_zarr(path, target, zarr_format=zarr_format, verify=False).skipped
    with warnings.catch_warnings(action="ignore"):
        found, expected = anndata.read_zarr(target), anndata.read_h5ad(path)
    assert_same_matrix(found.X, expected.X)
    assert_same_frame(found.obs, expected.obs)
    assert_same_frame(found.var, expected.var)
    assert (set(found.obsm), set(found.uns)) == (set(expected.obsm), set(expected.uns))
    if expected.raw is not None:
        assert_same_matrix(found.raw.X, expected.raw.X)


def test_anndata_reads_what_it_wrote(tmp_path, target, zarr_format):
    obs = pd.DataFrame({"kind": pd.Categorical(["a", None, "é"])}, index=["x", "y", "z"])
    data = anndata.AnnData(scipy.sparse.csr_matrix(np.eye(3, dtype="f4")), obs, uns={"n": None})
    data.raw = data.copy()
    data.write_h5ad(tmp_path / "in.h5ad")
    assert_anndata_converts(tmp_path / "in.h5ad", target, zarr_format)


def test_anndata_reads_the_real_files(corpus, tmp_path):
    paths = sorted(corpus.rglob("*.h5ad"))
    assert paths
    for number, path in enumerate(paths):
        assert_anndata_converts(path, tmp_path / f"{number}.zarr", 3)


def assert_netcdf_converts(path, target, zarr_format, group=None):
    with warnings.catch_warnings(action="error"):
        assert not hdf5_to_zarr(path, target, zarr_format=zarr_format).skipped
    options = {"decode_times": False, "group": group}
    with xr.open_dataset(path, engine="h5netcdf", **options) as expected:
        found = xr.open_zarr(target, chunks=None, consolidated=True, **options)
        assert set(found.coords) == set(expected.coords)
        assert set(found.variables) == set(expected.variables)
        assert set(found.attrs) == set(expected.attrs)
        for name, variable in expected.variables.items():
            assert found[name].dims == variable.dims
            assert set(found[name].attrs) == set(variable.attrs)
            if "scale_factor" in variable.encoding:
                # JSON has no float32, so xarray unpacks to float64.
                np.testing.assert_allclose(found[name], variable, rtol=1e-6, atol=1e-7)
            else:
                np.testing.assert_array_equal(found[name], variable)
                assert variable.dtype.kind in "OU" or found[name].dtype == variable.dtype


def test_xarray_reads_netcdf_with_zeros_gaps_and_dimensions(tmp_path, target, zarr_format):
    import h5netcdf

    with h5netcdf.File(tmp_path / "in.nc", "w") as file:
        file.dimensions = {"t": 2, "bare": 3, "y": 2, "wide": 2}
        file.attrs["title"] = "test"
        file.create_variable("t", ("t",), "i4")[:] = [0, 1]
        file.create_variable("zeros", ("t", "bare"), "i2")[:] = 0
        file.create_variable("gaps", ("bare",), "f4", fillvalue=-9)[:2] = [0, 1]
        file.create_variable("nans", ("bare",), "f8", fillvalue=np.nan)[:2] = [0, 1]
        file.create_variable("counts", ("bare",), "i2", fillvalue=-1)[1:] = [0, 1]
        file.create_variable("y", ("bare",), "i4")[:] = [3, 0, 5]
        file.create_variable("wide", ("wide", "bare"), "i4")[:] = 4
        file.create_variable("names", ("t",), h5py.string_dtype())[:] = ["a", "é"]
        file.create_group("g").create_variable("inner", ("bare", "t"), "f4")[:] = 0
    assert_netcdf_converts(tmp_path / "in.nc", target, zarr_format)
    assert_netcdf_converts(tmp_path / "in.nc", tmp_path / "g.zarr", zarr_format, group="g")


@pytest.mark.parametrize("remote", [False, True])
def test_short_variables_are_as_long_as_their_unlimited_dimension(
    tmp_path, target, zarr_format, request, remote
):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        file.createDimension("t", None)
        file.createDimension("x", 2)
        file.createVariable("t", "i4", ["t"])[:2] = [5, 6]
        file.createVariable("x", "i2", ["x", "t"])[:, :1600] = 1
        file.createVariable("unfilled", "i2", ["t"], fill_value=False)[:3] = 1
        file.createVariable("unwritten", "f4", ["t", "x"], fill_value=-9)
        file.createVariable("text", str, ["t"], fill_value="NA")[0] = "a"
        file.createGroup("g").createVariable("v", "f8", ["t"])[:600] = np.arange(600)
    source = request.getfixturevalue("http_server").url("in.nc") if remote else tmp_path / "in.nc"
    options = {"zarr_format": zarr_format, "chunks": 500}
    with dask.config.set({"array.chunk-size": 4000, "scheduler": "sync"}):
        hdf5_to_zarr(source, target, **options)
        hdf5_to_zarr(source, tmp_path / "v.zarr", dataset="g/v", layout="keep", **options)
    with netCDF4.Dataset(tmp_path / "in.nc") as file:
        file.set_auto_mask(False)
        assert_same(read(tmp_path / "v.zarr", ""), file["g/v"][:])
        for name in ("t", "x", "unfilled", "unwritten", "text"):
            assert read(target, name).tolist() == file[name][:].tolist()
    assert xr.open_zarr(target, chunks=None).sizes == {"t": 1600, "x": 2}


def test_a_nan_attribute_suits_both_xarray_and_tensorstore(tmp_path, target, zarr_format):
    limits = {"missing_value": np.nan, "valid_range": [0.0, np.inf]}
    xr.DataArray([1.0, 2.0], dims="n", attrs=limits).to_netcdf(tmp_path / "in.nc")
    (array,) = hdf5_to_zarr(tmp_path / "in.nc", target, zarr_format=zarr_format).arrays
    found = xr.load_dataarray(target, engine="zarr", mask_and_scale=False)
    assert found.name is None  # It is stored under a name that starts with "__".
    assert repr({name: found.attrs[name] for name in limits}) == repr(limits)
    assert_same(read_with_tensorstore(target / array.path), np.array([1.0, 2.0]))


def test_a_fill_value_of_text_masks_beside_a_missing_value(tmp_path, target, zarr_format):
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        file.createDimension("n", 3)
        variable = file.createVariable("v", str, ["n"], fill_value="NA")
        variable[:2] = np.array(["a", "?"], object)
        variable.setncattr("missing_value", "?")
    hdf5_to_zarr(tmp_path / "in.nc", target, zarr_format=zarr_format)
    with pytest.warns(xr.SerializationWarning, match="multiple fill values"):
        found = xr.load_dataset(target, engine="zarr")
    assert found["v"].isnull().values.tolist() == [False, True, True]


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_old_links_to_categories_follow_their_new_names(tmp_path, target, monkeypatch, platform):
    names = ["in\\out", "in%5Cout", "KIND", "kind"]
    with h5py.File(tmp_path / "in.h5", "w") as root:
        file = root.create_group("obs")
        file.attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0"})
        file.attrs.update({"_index": "..", "column-order": names})
        file[".."] = ["cell"]
        for name in names:
            file[name], file[f"__categories/{name}"] = [0], [name]
            file[name].attrs["categories"] = file[f"__categories/{name}"].ref
    with monkeypatch.context() as patch:
        patch.setattr("dask_sampling.convert.conversion.sys", SimpleNamespace(platform=platform))
        hdf5_to_zarr(tmp_path / "in.h5", target)
    with warnings.catch_warnings(action="ignore"):
        found = anndata.io.read_elem(zarr.open_group(target, mode="r")["obs"])
    assert found.loc["cell"].tolist() == names


def test_xarray_reads_the_real_files(corpus, tmp_path, zarr_format):
    paths = [path for path in corpus.rglob("*.nc") if h5py.is_hdf5(path)]
    assert paths
    for number, path in enumerate(paths):
        assert_netcdf_converts(path, tmp_path / f"{number}.zarr", zarr_format)


def test_xarray_opens_plain_hdf5_by_scales_labels_and_made_up_names(tmp_path, target, zarr_format):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["time"], file["square"], file["short"] = [0, 1, 2], np.zeros((3, 3), "i2"), [0, 0]
        file["x"], file["scalar"], file["text"] = np.zeros((3, 4)), 0, np.array([b"", b"a"])
        file["table"] = np.zeros(2, [("a", "i4"), ("b", "f4")])
        file["text"].attrs["_FillValue"] = np.bytes_(b"?")
        file["time"].make_scale()
        file["x"].dims[0].attach_scale(file["time"])
        file["short"].dims[0].attach_scale(file["time"])
        file["x"].dims[1].label = "channel"
    hdf5_to_zarr(tmp_path / "in.h5", target, zarr_format=zarr_format)
    found = xr.open_zarr(target, chunks=None).load()
    assert found["x"].dims == ("time", "channel")
    assert found["square"].dims == ("dim0_3", "dim1_3")
    assert found["short"].dims == ("time_2",)
    assert list(found.coords) == ["time"]
    assert not found.attrs
    assert_same(found["square"].values, np.zeros((3, 3), "i2"))


def datasets_of(file):
    found = []
    file.visit(found.append)
    return [name for name in found if isinstance(file.get(name), h5py.Dataset)]


def test_every_real_file_converts_or_reports_what_it_could_not(corpus, tmp_path):
    pytest.importorskip("hdf5plugin")
    paths = [path for path in sorted(corpus.rglob("*")) if path.is_file() and h5py.is_hdf5(path)]
    compared = 0
    for number, path in enumerate(p for p in paths if p.suffix not in (".h5ad", ".nc")):
        target = tmp_path / f"{number}.zarr"
        try:
            file = h5py.File(path)
        except OSError:
            with pytest.raises(SamplingError, match=path.name):
                hdf5_to_zarr(path, target)
            continue
        with file:
            compared += compare_file(file, target)
    assert compared > len(paths)


def compare_file(file, target):
    names = datasets_of(file)
    # One file holds two billion values, which take too long for a test.
    if any((file[name].size or 0) > 10**8 for name in names):
        return 0
    skipped = {
        note.path for note in hdf5_to_zarr(file.filename, target, skip_unsupported=True).skipped
    }
    root = zarr.open_group(target, mode="r")
    for name in names:
        if f"/{name}" in skipped:
            assert name not in root
            assert not is_plain_and_readable(file[name])
        elif file[name].shape is None:
            assert root[name].size == 0
        else:
            expected = file[name][...]
            numeric = expected.dtype.kind in "biufc"
            found = read_with_tensorstore(target / name) if numeric else root[name]
            assert_copy_of(found, expected)
    return len(names)


def is_plain_and_readable(dataset):
    try:
        dtype = dataset[...].dtype
    except (OSError, TypeError, ValueError):
        return False
    return dtype.char not in "gG" and (not dtype.hasobject or h5py.check_string_dtype(dtype))


def test_labels_of_fixed_length_name_axes_and_a_tagged_opaque_type_is_skipped(tmp_path, target):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["x"] = np.eye(3)
        file["x"].attrs["DIMENSION_LABELS"] = np.array([b"a", b"b"])
        tagged = h5py.h5t.create(h5py.h5t.OPAQUE, 4)
        tagged.set_tag(b"mine")
        h5py.h5d.create(file.id, b"blobs", tagged, h5py.h5s.create_simple((3,)))
    report = hdf5_to_zarr(tmp_path / "in.h5", target, skip_unsupported=True)
    assert [note.path for note in report.skipped] == ["/blobs"]
    assert xr.open_zarr(target)["x"].dims == ("a", "b")

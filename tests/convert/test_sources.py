"""`to_zarr` of everything that is not one HDF5 file."""

import itertools
import warnings
import zipfile

import anndata
import blosc2
import dask
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import tifffile
import xarray as xr
import zarr

from dask_sampling import SamplingError, hdf5_to_zarr, open_array, read_labels, to_zarr
from dask_sampling.convert import contents, tasks
from tests.arrays import assert_same, positional
from tests.cells import assert_same_cells, full_cells
from tests.internals import run_command

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:zarr", "ignore::FutureWarning:zarr")

VALUES = positional((600, 12), "f4")
FORMATS = [(2, 2), (2, 3), (3, 2), (3, 3)]


def in_parts(folder):
    folder.mkdir()
    for part in range(12):
        with h5py.File(folder / f"part{part}.h5", "w") as file:
            file["x"] = VALUES[50 * part : 50 * part + 50]
            file["x"].attrs.update({"scale_factor": 0.5, "units": "mV"})
    return folder


def written(write):
    def make(path):
        write(path)
        return path

    return make


def save_npy(path):
    with open(path, "wb") as file:
        np.save(file, VALUES)


SOURCES = {
    "zarr": written(lambda path: zarr.create_array(path, data=VALUES, chunks=(600, 1))),
    "open zarr": lambda path: zarr.create_array(path, data=VALUES, chunks=(70, 5)),
    "zarr in memory": lambda path: zarr.create_array({}, data=VALUES, chunks=(70, 5)),
    "npy": written(save_npy),
    "blosc2": written(lambda path: blosc2.asarray(VALUES, urlpath=str(path))),
    "tiff": written(lambda path: tifffile.imwrite(path, VALUES, compression="zlib")),
    "parquet": written(lambda path: pq.write_table(pa.table({"x": list(VALUES)}), path)),
    "glob": lambda path: f"{in_parts(path)}/*.h5",
    "folder": in_parts,
    "list": lambda path: [
        in_parts(path) / "part0.h5",
        *(path / f"part{n}.h5" for n in range(1, 12)),
    ],
    "numpy": lambda path: VALUES,
    "opened": lambda path: open_array(f"{in_parts(path)}/*.h5"),
    "view": lambda path: open_array(f"{in_parts(path)}/*.h5")[::-1][::-1],
    "computed": lambda path: da.from_array(VALUES * 2, (250, 5)) / 2,
}


@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
@pytest.mark.parametrize("kind", SOURCES)
def test_any_array_is_copied(kind, scheduler, tmp_path, request):
    if scheduler == "cluster":
        request.getfixturevalue("cluster")
    with dask.config.set({"array.chunk-size": "5kB"}):
        report = to_zarr(SOURCES[kind](tmp_path / "source"), tmp_path / "t", chunks=10, shards=100)
    stored = zarr.open_array(tmp_path / "t")
    assert_same(stored[...], VALUES)
    assert (stored.chunks, stored.shards, report.verified) == ((10, 12), (100, 12), True)
    is_packed = kind in ("glob", "folder", "list", "opened", "view")
    assert dict(stored.attrs) == ({"scale_factor": 0.5, "units": "mV"} if is_packed else {})
    assert sorted(each.name for each in (tmp_path / "t").iterdir()) == ["c", "zarr.json"]


@pytest.mark.parametrize(("before", "after"), FORMATS)
def test_xarray_reads_a_group_back_equal(tmp_path, before, after):
    data = xr.Dataset(
        {
            "heat": (
                ("time", "x"),
                np.where(VALUES % 5, VALUES, np.nan),
                {"units": "K", "top": np.nan},
            ),
            "packed": (("time", "x"), np.where(VALUES % 7, VALUES / 2, np.nan)),
            "count": ("x", np.arange(12)),
            "note": ("x", np.array([f"é{n}" * n for n in range(12)], object)),
            "wave": ("x", np.arange(12) * 1j),
            "level": 3.5,
            "crs": 0,
        },
        {"time": pd.date_range("2020", periods=600), "x": list("abcdefghijkl")},
        {"title": "ünits", "nested": {"a": [1, None]}},
    )
    packing = {"packed": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    data.to_zarr(tmp_path / "a", zarr_format=before, encoding=packing)
    data[["count"]].to_zarr(tmp_path / "a", group="inner/most", zarr_format=before, mode="a")
    to_zarr(tmp_path / "a", tmp_path / "b", zarr_format=after)
    for group in (None, "inner/most"):
        xr.testing.assert_identical(*(xr.open_zarr(tmp_path / n, group=group).load() for n in "ab"))


@pytest.mark.parametrize(("before", "after"), FORMATS)
def test_anndata_reads_a_group_back_equal(tmp_path, before, after):
    with warnings.catch_warnings(action="ignore"):
        anndata.io.write_elem(
            zarr.open_group(tmp_path / "a", zarr_format=before), "/", full_cells()
        )
        to_zarr(tmp_path / "a", tmp_path / "b", zarr_format=after)
        assert_same_cells(*(anndata.read_zarr(tmp_path / name) for name in "ba"))


def test_real_stores_are_copied_or_refused(corpus, tmp_path):
    copied = 0
    for number, path in enumerate(sorted(corpus.rglob("*.zarr.zip"))):
        try:
            report = to_zarr(path, tmp_path / str(number))
        except SamplingError:
            continue
        with zipfile.ZipFile(path) as archive:
            tops = {name.partition("/")[0] for name in archive.namelist()} - {"__MACOSX"}
        folder = f"{min(tops)}/" if len(tops) == 1 else ""
        for array in report.arrays[:3]:
            if array.shape and array.dtype not in ("string", "bytes"):
                ours = zarr.open_array(tmp_path / str(number), path=array.path)[...]
                theirs = open_array(path, folder + array.path or None).compute()
                assert_same(ours, theirs.astype(ours.dtype))
                copied += 1
    assert copied > 5


def test_a_store_keeps_its_fill_values_types_and_shards(tmp_path):
    group = zarr.open_group(tmp_path / "a", attributes={"_FillValue": 1.5})
    vast = group.create_array(
        "vast", shape=(10**9, 100), dtype="f4", chunks=(10, 100), shards=(100, 100), fill_value=7
    )
    vast[5000] = 1
    group.create_array("raw", shape=2, dtype=zarr.dtype.VariableLengthBytes())[:] = np.array(
        [b"ab", b"c"], object
    )
    group.create_array("none", shape=(0, 3), dtype="i1")
    assert to_zarr(group, tmp_path / "b", layout="keep").target_bytes < 10_000
    copy = zarr.open_group(tmp_path / "b")
    assert (copy["vast"].shards, copy["vast"][4999:5002, 0].tolist()) == ((100, 100), [7, 1, 7])
    assert (copy["raw"][:].tolist(), copy["none"].shape) == ([b"ab", b"c"], (0, 3))
    assert dict(copy.attrs) == {"_FillValue": 1.5}


def test_a_file_that_is_no_part_of_the_store_is_not_lost_silently(tmp_path):
    zarr.open_group(tmp_path / "a").create_array("x", data=VALUES)
    (tmp_path / "a/shapes.parquet").write_bytes(b"PAR1")
    with pytest.raises(SamplingError, match=r"shapes\.parquet: it is no Zarr array"):
        to_zarr(tmp_path / "a", tmp_path / "b")
    assert not (tmp_path / "b").exists()
    to_zarr(tmp_path / "a", tmp_path / "b", dataset="x")
    assert_same(zarr.open_array(tmp_path / "b")[...], VALUES)


def test_text_masks_and_sparse_rows(tmp_path):
    words = np.array(["a", "bé", ""] * 9, object)
    to_zarr(da.from_array(words, 10), tmp_path / "words")
    assert read_labels(tmp_path / "words").tolist() == words.tolist()
    to_zarr(da.ma.masked_less(da.from_array(VALUES), 9), tmp_path / "masked")
    assert_same(zarr.open_array(tmp_path / "masked")[...], np.where(VALUES < 9, np.nan, VALUES))
    matrix = scipy.sparse.csr_matrix(VALUES * (VALUES % 5 == 0))
    for part in range(2):
        anndata.AnnData(matrix[300 * part : 300 * part + 300]).write_h5ad(tmp_path / f"{part}.h5ad")
    to_zarr(f"{tmp_path}/*.h5ad", tmp_path / "sparse")
    assert (anndata.io.read_elem(zarr.open_group(tmp_path / "sparse")) != matrix).nnz == 0
    assert (open_array(tmp_path / "sparse").compute() != matrix).nnz == 0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.array([1, "a"], object), "only text or bytes"),
        (np.zeros(3, [("a", "f4", 2)]), "no records"),
        (da.ma.masked_less(da.arange(9), 3), "masked values"),
        (da.arange(9).map_blocks(lambda block: block / 2, dtype=int), "Declare what it computes"),
        (xr.DataArray(VALUES), "Only the values"),
    ],
)
def test_what_would_be_lost_is_refused(tmp_path, source, message):
    with pytest.raises(SamplingError, match=message):
        to_zarr(source, tmp_path / "t")
    with pytest.raises(SamplingError):
        open_array(tmp_path / "t")


def interrupted(source, target, monkeypatch):
    def fail_late(part):
        if next(calls) >= 3:
            raise KeyboardInterrupt
        return read(part)

    read, calls = tasks._read, itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "_read", fail_late)
        with pytest.raises(KeyboardInterrupt):
            to_zarr(source, target, chunks=10, shards=100)


@pytest.fixture
def _small_tasks(monkeypatch):
    monkeypatch.setattr(tasks.plan, "TASK_BYTES", 5000)
    with dask.config.set({"array.chunk-size": "5kB", "scheduler": "sync"}):
        yield


@pytest.mark.usefixtures("_small_tasks")
@pytest.mark.parametrize("kind", ["open zarr", "glob", "tiff", "computed", "numpy"])
def test_a_source_with_a_version_resumes_and_any_other_starts_again(kind, tmp_path, monkeypatch):
    source = SOURCES[kind](tmp_path / "source")
    interrupted(source, tmp_path / "t", monkeypatch)
    if kind in ("computed", "numpy"):
        source = source + 1
    report = to_zarr(source, tmp_path / "t", chunks=10, shards=100, verify=False)
    assert (report.resumed_bytes > 0) == (kind not in ("computed", "numpy"))
    assert_same(zarr.open_array(tmp_path / "t")[...], VALUES + (kind in ("computed", "numpy")))


@pytest.mark.usefixtures("_small_tasks")
def test_a_store_whose_chunk_was_rewritten_does_not_resume(tmp_path, monkeypatch):
    source = SOURCES["open zarr"](tmp_path / "source")
    interrupted(source, tmp_path / "t", monkeypatch)
    source[0, 0] = -1
    with pytest.raises(SamplingError, match="cannot be resumed"):
        to_zarr(source, tmp_path / "t", chunks=10, shards=100, verify=False)


@pytest.mark.usefixtures("_small_tasks")
def test_chunks_of_whole_columns_are_not_decoded_for_every_tile(tmp_path, monkeypatch):
    def counted(values, box):
        if "source" in str(values.source.address.location):
            decoded.extend(range(12)[box[1]])
        return read(values, box)

    decoded, read = [], contents.DatasetValues.read
    monkeypatch.setattr(contents.DatasetValues, "read", counted)
    to_zarr(SOURCES["zarr"](tmp_path / "source"), tmp_path / "t", chunks=10, shards=20)
    assert sorted(decoded) == list(range(12))
    assert_same(zarr.open_array(tmp_path / "t")[...], VALUES)


def test_overwrite_never_replaces_an_input(tmp_path):
    zarr.create_array(path := tmp_path / "a", data=VALUES)

    def hidden():
        return zarr.open_array(tmp_path / "a")[...]

    unknown = da.from_delayed(dask.delayed(hidden)(), VALUES.shape, VALUES.dtype)
    for source in (path, da.from_zarr(path) + 1, da.from_zarr(path).cumsum(0), unknown):
        with pytest.raises(SamplingError, match=r"change the input|may be one"):
            to_zarr(source, path, overwrite=True)
    for _ in range(2):
        to_zarr(unknown, tmp_path / "b", overwrite=True)
    assert_same(zarr.open_array(path)[...], VALUES)


def test_stores_on_servers(tmp_path, s3, http_server):
    zarr.open_group(tmp_path / "a").create_array("x", data=VALUES, chunks=(200, 6))
    to_zarr(s3.upload(tmp_path / "a"), s3.url("b"), storage_options=s3.options)
    assert_same(open_array(s3.url("b"), storage_options=s3.options).compute(), VALUES)
    with pytest.raises(SamplingError, match="cannot be listed"):
        to_zarr(http_server.url("a"), tmp_path / "b")
    zarr.consolidate_metadata(tmp_path / "a")
    to_zarr(http_server.url("a"), tmp_path / "b")
    assert_same(zarr.open_array(tmp_path / "b/x")[...], VALUES)


def test_the_command_line_joins_files_and_the_old_name_is_for_hdf5(tmp_path):
    assert (
        run_command(
            ["convert", str(in_parts(tmp_path / "a")), str(tmp_path / "b"), "-d", "x"]
        ).exit_code
        == 0
    )
    assert_same(zarr.open_array(tmp_path / "b")[...], VALUES)
    with pytest.raises(SamplingError, match="with to_zarr"):
        hdf5_to_zarr(tmp_path / "b", tmp_path / "c")


def test_joined_files_keep_the_attributes_and_the_axes_that_they_agree_on(tmp_path):
    for day in range(2):
        attrs = {"long_name": "heat", "day": day}
        xr.Dataset({"v": (("t", "z"), VALUES, attrs)}).to_netcdf(tmp_path / f"{day}.nc")
    report = to_zarr(f"{tmp_path}/*.nc", tmp_path / "t", dataset="v")
    copy = zarr.open_array(tmp_path / "t")
    assert (dict(copy.attrs), copy.metadata.dimension_names) == ({"long_name": "heat"}, ("t", "z"))
    assert "['day']" in str(report.changed[0])


def test_a_single_value_is_refused(tmp_path):
    with pytest.raises(SamplingError, match="single value"):
        to_zarr(da.ones(3).sum(), tmp_path / "t")

"""Zarr's stores, fill values and odd corners."""

import json
import pickle
import shutil
import zipfile

import dask.array as da
import numcodecs
import numpy as np
import pytest
import zarr

from dask_sampling import SamplingError, explain, open_array, take
from tests.arrays import assert_same, positional

VALUES = positional((95, 6))
ROWS = [94, 0, 37, 37, 12]
pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.zarr"


def write(store, values=VALUES, **options):
    options.setdefault("chunks", (10, *values.shape[1:]))
    array = zarr.create_array(store, shape=values.shape, dtype=values.dtype, **options)
    array[...] = values
    return array


@pytest.mark.parametrize(
    "options",
    [
        {"fill_value": np.nan},
        {"fill_value": -0.0, "shards": (20, 4)},
        {"fill_value": 7, "compressors": None, "serializer": zarr.codecs.BytesCodec(endian="big")},
        {"fill_value": None, "zarr_format": 2},
        {"fill_value": np.inf, "zarr_format": 2, "order": "F"},
    ],
)
def test_chunks_never_written_read_as_the_fill_value(path, options):
    array = zarr.create_array(path, shape=(95, 6), dtype="f4", chunks=(10, 2), **options)
    array[30:40, :2] = VALUES[30:40, :2]
    sample = take(path, ROWS)
    assert_same(sample.compute(), array[...][ROWS])
    assert explain(sample).reason is None


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "dtype", ["T", "U7", "S3", "M8[s]", ">m8[ms]", [("a", "<i2"), ("b", "<f4")]]
)
def test_types_beyond_numbers(path, dtype, zarr_format):
    # NumPy keeps text of more than 15 bytes outside the array.
    values = positional((95,), "U7").astype("T") * 9 if dtype == "T" else positional((95,), dtype)
    write(path, values, zarr_format=zarr_format)
    assert_same(take(path, ROWS).compute(), zarr.open_array(path, mode="r")[...][ROWS])


def test_times_with_no_fill_value_read_as_in_zarr(path):
    array = zarr.create_array(
        path, shape=(9,), dtype="M8[s]", chunks=(2,), fill_value=None, zarr_format=2
    )
    assert_same(take(path, [8, 0]).compute(), array[:2])


def test_a_handle_keeps_its_format_in_a_folder_that_has_both(path, tmp_path):
    older = write(path, zarr_format=2)
    write(tmp_path / "newer", -VALUES)
    shutil.copytree(tmp_path / "newer", path, dirs_exist_ok=True)
    assert_same(take(older, ROWS).compute(), VALUES[ROWS])


def test_a_few_rows_of_a_huge_chunk_do_not_cost_the_chunk(path):
    zarr.create_array(path, shape=(100, 4), dtype="i8", chunks=(10**12, 4), fill_value=3)
    assert_same(open_array(path).compute(), np.full((100, 4), 3))


def test_a_format_2_filter_is_left_to_zarr(path):
    write(path, zarr_format=2, filters=[numcodecs.Delta("i4")])
    sample = take(path, ROWS)
    assert_same(sample.compute(), VALUES[ROWS])
    assert "delta" in explain(sample).reason


def test_a_handle_keeps_the_byte_order_that_it_was_created_with(path):
    array = write(path, VALUES.astype(">i4"))
    assert_same(take(array, ROWS).compute(), array[...][ROWS])


def test_irregular_chunks_are_left_to_zarr(path):
    if not hasattr(zarr.config, "get") or zarr.config.get("array.rectilinear_chunks", None) is None:
        pytest.skip("this zarr has no rectilinear chunks")
    with zarr.config.set({"array.rectilinear_chunks": True}):
        write(path, chunks=[[5, 60, 30], [6]])
        assert_same(take(path, ROWS).compute(), VALUES[ROWS])


@pytest.mark.parametrize("codec", [numcodecs.Zstd(), numcodecs.GZip()])
def test_a_chunk_of_several_frames_is_read_whole(path, codec):
    array = write(path, zarr_format=2, compressors=codec)
    (path / "3.0").write_bytes(codec.encode(VALUES[30:33]) + codec.encode(VALUES[33:40]))
    assert_same(take(path, ROWS).compute(), array[...][ROWS])


def test_a_store_in_memory_is_read_by_zarr_on_a_cluster_too(cluster):
    sample = take(da.from_zarr(write(zarr.storage.MemoryStore())), ROWS)
    assert_same(sample.compute(), VALUES[ROWS])
    assert "store" in explain(sample).reason


def test_a_zip_store_being_written_is_read_and_survives_pickling(tmp_path):
    store = zarr.storage.ZipStore(tmp_path / "data.zip", mode="w")
    array = write(store)
    assert_same(pickle.loads(pickle.dumps(take(array, ROWS))).compute(), VALUES[ROWS])
    store.close()
    assert_same(pickle.loads(pickle.dumps(take(array, ROWS))).compute(), VALUES[ROWS])
    assert zipfile.ZipFile(tmp_path / "data.zip").testzip() is None


def test_a_relative_store_after_a_change_of_directory_never_gives_fill_values(path, monkeypatch):
    write(path)
    monkeypatch.chdir(path.parent)
    darr = da.from_zarr(zarr.open_array(path.name, mode="r"))
    sample = take(darr, ROWS)
    monkeypatch.chdir(path)
    assert_same(sample.compute(), VALUES[ROWS])
    with pytest.raises(SamplingError, match="relative path"):
        take(darr, ROWS)


def test_a_store_that_has_gone_is_an_error_where_zarr_decodes_too(path):
    write(path, zarr_format=2, compressors=numcodecs.BZ2())
    sample = take(path, ROWS)
    shutil.rmtree(path)
    with pytest.raises(SamplingError, match=r"data\.zarr"):
        sample.compute()


def test_rewritten_chunks_are_not_served_from_a_persisted_sample(path, cluster):
    array = write(path)
    darr = open_array(path)
    held = take(darr, ROWS).persist()
    assert_same(held.compute(), VALUES[ROWS])
    array[...] = -VALUES
    assert_same(take(darr, ROWS).compute(), -VALUES[ROWS])


def test_an_open_group_takes_a_dataset(path):
    write(path, name="a/x")
    group = zarr.open_group(path, mode="r")
    assert_same(open_array(group, "a/x").compute(), VALUES)
    assert_same(open_array(group).compute(), VALUES)


def test_a_dataset_name_cannot_leave_the_store(tmp_path):
    write(tmp_path / "one.zarr", name="x")
    write(tmp_path / "two.zarr")
    with pytest.raises(KeyError, match="no dataset"):
        open_array(tmp_path / "one.zarr", "../two.zarr")


@pytest.mark.parametrize("place", ["filters", "compressor"])
def test_the_pickle_codec_is_refused(path, place):
    write(path, zarr_format=2)
    document = json.loads((path / ".zarray").read_text())
    document[place] = [{"id": "pickle"}] if place == "filters" else {"id": "pickle"}
    (path / ".zarray").write_text(json.dumps(document))
    with pytest.raises(SamplingError, match="unpickling"):
        open_array(path)


def test_a_shard_gives_only_its_index_and_the_wanted_chunks(path):
    write(path, positional((4000, 50)), chunks=(10, 50), shards=(4000, 50))
    index = np.frombuffer((path / "c/0/0").read_bytes()[-6404:-4], "<u8").reshape(-1, 2)
    (task,) = explain(take(path, [5, 2000]), analyze=True).tasks
    assert task.exec_stats.bytes_read == 6404 + index[[0, 200], 1].sum()

"""Sources and targets behind URLs, and the workers of a cluster."""

import pickle
import traceback
import uuid

import dask
import fsspec
import h5py
import pytest
import zarr

from dask_sampling import SamplingError, hdf5_to_zarr, open_array, take
from dask_sampling.convert import conversion
from dask_sampling.convert.design import share_out
from dask_sampling.storage.location import Location
from dask_sampling.write.folders import RemoteFolder
from tests.arrays import assert_same, positional
from tests.convert.stores import (
    SMALL,
    VALUES,
    assert_nothing_opens,
    failing,
    interrupted_after,
    read,
    read_with_tensorstore,
    snapshot,
    source_in,
)


def objects(s3):
    return {path.removeprefix(f"{s3.root}/"): s3.fs.cat_file(path) for path in s3.fs.find(s3.root)}


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_an_http_source_converts_through_passing_faults(
    http_server, tmp_path, target, six_tasks, libver
):
    with h5py.File(tmp_path / "in.h5", "w", libver=libver) as file:
        file.create_dataset("x", data=VALUES, chunks=(35, 3), compression="gzip")
        file["names"] = ["a", "b"]
    http_server.fault = lambda request: 503 if request.number % 5 == 4 else None
    report = hdf5_to_zarr(http_server.url("in.h5") + "?token=hunter2", target, **SMALL)
    assert_same(read(target), VALUES)
    assert read(target, "names").tolist() == ["a", "b"]
    assert "hunter2" not in str(report) + report._repr_html_() + str(snapshot(target))


def test_a_server_that_fails_is_an_error_never_a_skipped_object(http_server, tmp_path, target):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for name in "abcd":
            file[name] = positional((20_000,))
    hdf5_to_zarr(http_server.url("in.h5"), tmp_path / "whole.zarr")
    for good in (2, 4, 6):
        http_server.reset_counts()
        http_server.fault = lambda request, good=good: 403 if request.number >= good else None
        with pytest.raises(OSError, match="403"):
            hdf5_to_zarr(http_server.url("in.h5"), target)
        assert_nothing_opens(target)


def test_http_is_no_target(http_server, source):
    with pytest.raises(SamplingError, match="cannot be written to"):
        hdf5_to_zarr(source, http_server.url("out.zarr"))


def test_any_fsspec_file_system_is_a_target(source):
    url = f"memory://{uuid.uuid4().hex}/out.zarr"
    hdf5_to_zarr(source, url, zarr_format=2)
    hdf5_to_zarr(source, url, overwrite=True, **SMALL)
    assert_same(open_array(url, "x").compute(), VALUES)


def test_each_end_gets_only_its_own_options():
    def shared(options, *urls):
        return [dict(end.options) for end in share_out(options, *map(Location.of, urls))]

    keys, headers = {"secret": "s"}, {"headers": {}}
    assert shared(keys, "s3://a/b", "s3://c/d") == [keys, keys]
    assert shared(keys, "s3://a/b", "local") == [keys, {}]
    assert shared(keys, "https://a/b", "s3://c/d") == [{}, keys]
    assert shared({"https": headers, "s3": keys}, "https://a/b", "s3://c/d") == [headers, keys]
    assert shared({"source": keys}, "s3://a/b", "s3://c/d") == [keys, {}]


def test_s3_to_s3_resumes_and_stores_no_secret(s3, source, target, six_tasks):
    url, options = s3.url("out [1].zarr"), {"storage_options": s3.options}
    original = s3.upload(source)
    with interrupted_after(tasks=3):
        hdf5_to_zarr(original, url, **SMALL, **options)
    assert_nothing_opens(url, **options)
    unfinished = objects(s3)
    report = hdf5_to_zarr(original, url, **SMALL, **options)
    assert 0 < report.resumed_bytes < report.target_bytes
    assert s3.options["secret"] not in f"{unfinished} {report} {report._repr_html_()}"
    hdf5_to_zarr(source, target, **SMALL)
    expected = {f"out [1].zarr/{key}": content for key, content in snapshot(target).items()}
    assert objects(s3) == expected | {"in.h5": source.read_bytes()}


@pytest.mark.parametrize(
    ("step", "after"),
    [("write", 2), ("copy_from", 0), ("delete_objects", 1), ("copy_from", 2), ("delete", 0)],
)
def test_a_store_on_s3_is_replaced_whenever_that_is_interrupted(s3, source, tmp_path, step, after):
    zarr.open_group(tmp_path / "out.zarr", zarr_format=2).create_array("x", data=-VALUES)
    url, options = s3.upload(tmp_path / "out.zarr"), {"storage_options": s3.options}
    with failing(RemoteFolder, step, after=after):
        hdf5_to_zarr(source, url, overwrite=True, **options)
    left = objects(s3)
    whole = [store for store in ("out.zarr", "out.zarr.converting") if is_whole(left, store)]
    assert (abs(read(s3.url(whole[0]), **options)) == VALUES).all()
    hdf5_to_zarr(source, url, overwrite=True, **options)
    assert set(objects(s3)) == {"out.zarr/zarr.json", "out.zarr/x/zarr.json", "out.zarr/x/c/0/0"}
    assert_same(read(url, **options), VALUES)


def is_whole(stored, store):
    return f"{store}/zarr.json" in stored or f"{store}/.zgroup" in stored


def test_what_is_on_s3_is_refused_like_what_is_on_disk(s3, source):
    s3.upload(source, "data/deep/in.h5")
    hdf5_to_zarr(source, s3.url("data.zarr"), storage_options=s3.options)
    before = objects(s3)
    for name, overwrite in [("data", True), ("data/deep/in.h5", True), ("data.zarr", False)]:
        with pytest.raises(FileExistsError, match="overwrite"):
            hdf5_to_zarr(source, s3.url(name), overwrite=overwrite, storage_options=s3.options)
    assert objects(s3) == before


def test_wrong_keys_give_an_error_without_them(s3, source):
    options = s3.options | {"secret": uuid.uuid4().hex}
    with pytest.raises(SamplingError, match="credentials") as caught:
        hdf5_to_zarr(source, s3.url("out.zarr"), storage_options=options)
    assert options["secret"] not in "".join(traceback.format_exception(caught.value))


def test_workers_copy_from_http_to_s3(cluster, http_server, s3, source, six_tasks):
    url = s3.url("out.zarr")
    hdf5_to_zarr(http_server.url(source), url, storage_options=s3.options, **SMALL)
    sample = take(open_array(url, "x", storage_options=s3.options), [599, 0])
    assert_same(sample.compute(), VALUES[[599, 0]])


def test_no_array_data_passes_through_the_client(cluster, tmp_path, target, monkeypatch):
    expected, travelled = positional((20_000, 25), "f4"), []
    source, real = source_in(tmp_path, expected), conversion.run_tasks

    def watched(*arguments):
        results = real(*arguments)
        travelled.append(pickle.dumps((arguments, results)))
        return results

    monkeypatch.setattr(conversion, "run_tasks", watched)
    # Workers have their own copy of this module, so only a read in this process would fail.
    monkeypatch.setattr("dask_sampling.convert.contents.DatasetValues.read", None)
    with dask.config.set({"array.chunk-size": "500kB"}):
        hdf5_to_zarr(source, target, shards=5000)
    assert sum(map(len, travelled)) < expected.nbytes / 100
    assert_same(read_with_tensorstore(target / "x"), expected)


def test_workers_that_cannot_see_the_target_say_so(cluster, source):
    url = f"memory://{uuid.uuid4().hex}/out.zarr"
    with pytest.raises(SamplingError, match="every worker of a cluster needs the target"):
        hdf5_to_zarr(source, url)
    assert_nothing_opens(url)


def test_a_remote_store_is_not_converted_into_or_replaced_by_its_own_member(source):
    url = f"memory://{uuid.uuid4().hex}/s.zarr"
    hdf5_to_zarr(source, url)
    with pytest.raises(SamplingError, match="consolidated metadata"):
        hdf5_to_zarr(source, f"{url}/x", dataset="x", overwrite=True)
    fsspec.filesystem("memory").pipe_file(f"{url}/src.h5", source.read_bytes())
    with pytest.raises(SamplingError, match="holds, the source"):
        hdf5_to_zarr(f"simplecache::{url}/src.h5", url, overwrite=True)

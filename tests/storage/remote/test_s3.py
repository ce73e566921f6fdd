"""Reads from a real S3 server."""

from dataclasses import replace

import dask.array as da
import pytest
import s3fs
import zarr

from dask_sampling import SamplingError, explain, open_array, take
from tests.arrays import assert_same
from tests.servers import S3_KEY, S3_SECRET
from tests.stores import ROWS, VALUES, WRITERS, sample, write


@pytest.mark.parametrize("name", WRITERS)
def test_rows_are_those_of_the_local_file(name, s3, tmp_path):
    url = s3.upload(write(tmp_path, name), f"a b+{name}")
    assert_same(sample(url, s3.options), VALUES[ROWS])


def test_a_presigned_url_is_read_over_http(s3, tmp_path):
    url = s3.upload(write(tmp_path, "hdf5-gzip"), "a b.h5")
    signer = s3fs.S3FileSystem(**s3.options, config_kwargs={"signature_version": "s3v4"})
    assert_same(sample(signer.url(url)), VALUES[ROWS])


def test_only_the_rows_are_fetched(s3, tmp_path):
    darr = open_array(s3.upload(write(tmp_path, "hdf5")), storage_options=s3.options)
    (task,) = explain(take(darr, [1000, 7000]), analyze=True).tasks
    assert task.exec_stats.bytes_read == 2 * 400


def test_a_store_is_listed_to_find_its_one_array(s3, tmp_path):
    zarr.open_group(tmp_path / "store", mode="w").create_array("deep/x", data=VALUES[:9])
    url = s3.upload(tmp_path / "store")
    assert_same(open_array(f"{url}/", storage_options=s3.options).compute(), VALUES[:9])


def test_a_missing_chunk_is_fill_values_but_a_missing_store_is_an_error(s3, tmp_path):
    url = s3.upload(write(tmp_path, "zarr"))
    darr = open_array(url, storage_options=s3.options)
    s3.fs.rm(f"{url}/c/0/0")
    assert_same(take(darr, [5, 1005]).compute(), VALUES[[5, 1005]] * [[False], [True]])
    s3.fs.rm(url, recursive=True)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        take(darr, [5, 1005]).compute()


def test_a_replaced_object_is_looked_up_again(s3, tmp_path):
    url = s3.upload(write(tmp_path, "hdf5-gzip"))
    planned = take(open_array(url, storage_options=s3.options), ROWS)
    s3.upload(write(tmp_path, "hdf5-gzip", VALUES // 9))
    assert_same(planned.compute(), VALUES[ROWS] // 9)


def test_a_bad_address_says_what_is_wrong(s3):
    s3.fs.pipe(s3.url("empty"), b"")
    with pytest.raises(ValueError, match="empty is empty"):
        open_array(s3.url("empty"), storage_options=s3.options)
    for url in (s3.url("absent.h5"), "s3://no-such-bucket/a.h5"):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            open_array(url, storage_options=s3.options)


def test_a_wrong_key_is_a_refusal_that_shows_no_key(s3, tmp_path):
    url = s3.upload(write(tmp_path, "zarr"))
    with pytest.raises(SamplingError, match=r"403.*credentials") as caught:
        open_array(url, storage_options={**s3.options, "secret": "mistyped-secret"})
    assert S3_KEY not in str(caught.value)
    assert "mistyped" not in str(caught.value)


def test_an_untouched_from_zarr_goes_direct(s3, tmp_path):
    darr = da.from_zarr(s3.upload(write(tmp_path, "zarr-shards")), storage_options=s3.options)
    planned = take(darr, ROWS)
    assert (explain(planned).path, explain(planned).reason) == ("direct", None)
    assert_same(planned.compute(), VALUES[ROWS])


def test_the_s3_client_retries_a_bounded_number_of_times(http_server, tmp_path):
    # A file server answers GetObject as S3 does, and can be made to fail.
    (tmp_path / "bucket").mkdir()
    write(tmp_path / "bucket", "zarr")
    options = {"key": S3_KEY, "secret": S3_SECRET, "endpoint_url": http_server.url()}
    options |= {"requester_pays": True, "s3_additional_kwargs": {"ACL": "private"}}
    darr = open_array("s3://bucket/zarr", storage_options=options)
    faults = iter([503, "reset", "cut", 500])
    http_server.fault = lambda request: next(faults, None)
    assert_same(take(darr, [5]).compute(), VALUES[[5]])
    for status, attempts in [(503, 7), (403, 1)]:
        http_server.reset_counts()
        http_server.fault = lambda request, status=status: status if "/c/" in request.path else None
        with pytest.raises(OSError, match=f"c/0/0 cannot be read.*{status}"):
            take(darr, [5]).compute()
        assert sum("/c/" in request.path for request in http_server.requests) == attempts
    assert http_server.requests[0].headers["x-amz-request-payer"] == "requester"


def test_a_url_that_names_a_version_reads_that_version(s3, tmp_path):
    bucket = replace(s3, root=f"versions-{s3.root.rpartition('/')[2]}")
    bucket.fs.mkdir(bucket.root)
    bucket.fs.make_bucket_versioned(bucket.root)
    url = bucket.upload(write(tmp_path, "hdf5-gzip"))
    first = bucket.fs.call_s3("head_object", Bucket=bucket.root, Key="hdf5-gzip")["VersionId"]
    bucket.upload(write(tmp_path, "hdf5-gzip", -VALUES))
    assert_same(sample(url, s3.options), -VALUES[ROWS])
    assert_same(sample(f"{url}?versionId={first}", s3.options), VALUES[ROWS])
    assert_same(sample(f"simplecache::{url}?versionId={first}", {"s3": s3.options}), VALUES[ROWS])
    folder = bucket.upload(write(tmp_path, "zarr"))
    for bad in (f"{url}?versionId={'0' * 32}", f"{url}?versionId=", f"{folder}?versionId={first}"):
        with pytest.raises(FileNotFoundError, match="Check the versionId"):
            open_array(bad, storage_options=s3.options)


def test_a_server_that_ignores_the_version_is_refused(http_server, tmp_path):
    (tmp_path / "bucket").mkdir()
    write(tmp_path / "bucket", "npy")
    options = {"key": S3_KEY, "secret": S3_SECRET, "endpoint_url": http_server.url()}
    with pytest.raises(OSError, match="not sent in the version"):
        open_array("s3://bucket/npy?versionId=abc", storage_options=options)
    assert_same(sample("s3://bucket/npy?versionId=null", options), VALUES[ROWS])

"""What a reader promises to the formats, in the cases that no format's own checks let through."""

import gc
import threading

import numpy as np
import pytest

from dask_sampling.storage.connect import connect
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Ranges
from dask_sampling.storage.stream import collection_paused


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("start", [90, 100])
def test_a_range_past_the_end_is_an_error(start, ranges, http_server, tmp_path):
    (tmp_path / "a").write_bytes(bytes(100))
    http_server.ranges = ranges
    reader = connect(Location.of(http_server.url("a")))
    with pytest.raises(OSError, match="truncated"):
        reader.read_into(Ranges.one("", start, 20), np.empty(20, "u1"))


def test_a_listing_names_folders_and_objects_up_to_its_limit(s3):
    s3.fs.pipe({s3.url(key): b"{}" for key in ("zarr.json", "deep/zarr.json", "deep/x/zarr.json")})
    reader = connect(Location.of(s3.url(), s3.options))
    assert (reader.names("", 9), len(reader.names("deep", 1))) == (["deep", "zarr.json"], 1)


def test_collection_resumes_only_when_the_last_pause_ends():
    begun, may_end = threading.Event(), threading.Event()

    def pause():
        with collection_paused():
            begun.set()
            may_end.wait()

    other = threading.Thread(target=pause)
    with collection_paused():
        other.start()
        begun.wait()
    enabled_meanwhile = gc.isenabled()
    may_end.set()
    other.join()
    assert (enabled_meanwhile, gc.isenabled()) == (False, True)

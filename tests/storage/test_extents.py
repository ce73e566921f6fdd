import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_sampling import SamplingError
from dask_sampling.storage import local
from dask_sampling.storage.cache import IndexCache
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.local import LocalReader
from dask_sampling.storage.location import Location

CONTENT = np.random.default_rng(0).integers(0, 256, (2, 3_000_000), "u1")
ranges = st.lists(
    st.tuples(
        st.integers(0, 1), st.integers(0, 2_900_000) | st.integers(0, 50), st.integers(1, 40_000)
    ),
    min_size=1,
    max_size=30,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extents")
    for name, content in zip("ab", CONTENT, strict=True):
        content.tofile(folder / name)
    return folder


@pytest.fixture
def reader(folder):
    return LocalReader(Location.of(folder))


@given(ranges)
def test_ranges_in_any_order_overlapping_or_not_come_back_exactly(reader, wanted):
    reader.batch_bytes = 50_000
    extents = Extents(reader, "ab", *np.array(wanted).T)
    expected = [CONTENT[file, start : start + size].tobytes() for file, start, size in wanted]
    assert extents.payloads() == expected == extents.loaded().payloads()
    length = wanted[0][2]
    rows = [CONTENT[file, start : start + length] for file, start, _ in wanted]
    np.testing.assert_array_equal(extents.part(0, length).fetch_equal(length), rows)


def test_near_ranges_are_one_read_and_far_ones_skip_the_gap(reader):
    Extents.within(reader, "a", [0, 1000, 500_000], 10).fetch()
    assert reader.meter.bytes_read == 1010 + 10


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_short_read_is_an_error(reader, size):
    with pytest.raises(SamplingError, match="truncated"):
        Extents.within(reader, "a", [0, 2_999_995], size).fetch()


def test_a_platform_without_pread_reads_the_same(reader, monkeypatch):
    for name in ("pread", "preadv", "posix_fadvise"):
        monkeypatch.delattr(os, name, raising=False)
    rows = Extents.within(reader, "b", [7, 900_000], 5).fetch_equal(5)
    np.testing.assert_array_equal(rows, [CONTENT[1, 7:12], CONTENT[1, 900_000:900_005]])


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the platform takes no advice")
def test_cold_ranges_are_announced(reader, monkeypatch):
    announced = []
    monkeypatch.setattr(local, "_is_cold", lambda *_: True)
    monkeypatch.setattr(os, "posix_fadvise", lambda _, *advice: announced.append(advice))
    Extents.within(reader, "a", [0, 900_000], 5).fetch()
    assert announced == [(0, 5, os.POSIX_FADV_WILLNEED), (900_000, 5, os.POSIX_FADV_WILLNEED)]


def test_the_index_cache_forgets_what_was_used_least_recently():
    cache, built = IndexCache(2), []
    for key in "abacab":
        cache.get(key, lambda key=key: built.append(key))
    assert built == list("abcb")

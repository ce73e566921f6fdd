import itertools
import os
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_sampling import SamplingError
from dask_sampling.storage.cache import IndexCache
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.local import LocalReader
from dask_sampling.storage.location import Location
from tests.internals import has_io_submit, refuse_system_call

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


SCATTERED = np.arange(600) * 4999


def assert_reads_scattered(reader):
    extents = Extents(reader, "ab", np.arange(600) // 300, SCATTERED, np.full(600, 5))
    expected = CONTENT[extents.file[:, None], SCATTERED[:, None] + np.arange(5)]
    np.testing.assert_array_equal(extents.fetch_equal(5), expected)


def test_batches_leave_no_range_to_read_one_by_one(reader, monkeypatch):
    if not has_io_submit():
        pytest.skip("this system has no io_submit")
    calls, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: calls.append(args) or preadv(*args))
    assert_reads_scattered(reader)
    assert not calls


def test_a_short_read_in_a_batch_is_an_error(reader):
    with pytest.raises(SamplingError, match="b ends before"):
        Extents.within(reader, "b", SCATTERED + 5600, 5).fetch()


@pytest.mark.parametrize("refused", ["io_setup", "io_submit"])
def test_a_kernel_that_refuses_batches_reads_the_same(reader, monkeypatch, refused):
    refuse_system_call(monkeypatch, refused)
    assert_reads_scattered(reader)


def test_a_platform_without_pread_reads_the_same(reader, monkeypatch):
    monkeypatch.setenv("DASK_SAMPLING_IO_SUBMIT", "0")
    for name in ("preadv", "posix_fadvise"):
        monkeypatch.delattr(os, name, raising=False)
    assert_reads_scattered(reader)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the platform takes no advice")
@pytest.mark.parametrize(("blocks_a_read", "expected"), [(0, []), (1, SCATTERED.tolist())])
def test_ranges_are_announced_once_a_read_goes_to_disk(
    reader, monkeypatch, blocks_a_read, expected
):
    announced, counter = [], itertools.count(0, blocks_a_read)
    monkeypatch.setattr("resource.getrusage", lambda _: SimpleNamespace(ru_inblock=next(counter)))
    monkeypatch.setattr(os, "posix_fadvise", lambda _, start, *advice: announced.append(start))
    assert_reads_scattered(reader)
    assert announced == expected


def test_the_index_cache_forgets_what_was_used_least_recently():
    cache, built = IndexCache(2), []
    for key in "abacab":
        cache.get(key, lambda key=key: built.append(key))
    assert built == list("abcb")

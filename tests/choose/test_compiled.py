"""The compiled loops give what NumPy gives, and stay in their buffers whatever they are given.

``.ci/check-sanitized`` runs this file under AddressSanitizer.
"""

import contextlib
import threading

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_sampling import SamplingError, balanced_indices
from dask_sampling.choose import compiled
from tests.internals import shrink_label_blocks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
INTEGERS = [f"{kind}{width}" for kind in "iu" for width in (1, 2, 4, 8)]


@pytest.fixture(scope="module", autouse=True)
def _on_both_paths():
    """These tests choose the path themselves."""
    if compiled.loops is None:
        pytest.skip("The package was built without a compiler.")


def outcome(labels, options):
    chosen = balanced_indices(labels, **options)
    return [
        each.tolist() for each in (chosen.indices, chosen.labels, chosen.clusters, chosen.sizes)
    ]


def assert_paths_agree(labels, **options):
    found = outcome(labels, options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "loops", None)
        assert found == outcome(labels, options)


@st.composite
def draws(draw):
    rng, dtype = (
        np.random.default_rng(draw(st.integers(0, 999))),
        np.dtype(draw(st.sampled_from(INTEGERS))),
    )
    shape = draw(st.sampled_from([(1,), (7,), (2049,), (9001,), (37, 53), (5, 9, 11), (300, 1)]))
    limits, count = np.iinfo(dtype), draw(st.sampled_from([1, 3, 40, 256, 3000]))
    count = min(count, limits.max - limits.min + 1)
    low = draw(st.sampled_from([limits.min, max(limits.min, -1), limits.max - count + 1]))
    values = np.array(range(min(low, limits.max - count + 1), limits.max + 1)[:count], dtype)
    labels = rng.choice(values, shape, p=rng.dirichlet([0.3] * count))
    chunk = tuple(draw(st.sampled_from([1, 2, 7, 64, 5000])) for _ in shape)
    return labels, {
        "N": draw(st.sampled_from([1, 50, 1000, 10_000])),
        "rng": draw(st.integers(0, 2**64 - 1)),
        "where": draw(st.sampled_from([None, rng.random(shape) < 0.6])),
        "exclude": draw(st.sampled_from([None, [int(values[0])]])),
        "share_chunks": draw(st.sampled_from([None, chunk])),
    }


@settings(max_examples=250)
@given(draws(), st.sampled_from([None, 100, 777]))
def test_both_paths_draw_the_same_rows(drawn, block_rows):
    labels, options = drawn
    with pytest.MonkeyPatch.context() as patch:
        if block_rows:
            shrink_label_blocks(patch, rows=block_rows, most_grown=10_000)
        assert_paths_agree(labels, **options)


CODES = np.random.default_rng(0).integers(5, size=3000)


@pytest.mark.parametrize("share_chunks", [None, 50])
@pytest.mark.parametrize(
    "labels",
    [
        np.array(["a", "b", None, "c", "d"])[CODES],
        np.ma.masked_equal(CODES, 2),
        CODES.astype(">i2"),
        CODES[::-2],
        np.frombuffer(b"\0" + CODES.tobytes(), CODES.dtype, offset=1),
        pa.DictionaryArray.from_arrays(CODES, ["a", "b", "a", "c", "b"]),
    ],
    ids=["missing", "masked", "big-endian", "strided", "unaligned", "a label listed twice"],
)
def test_both_paths_agree_on_labels_that_are_coded_first(labels, share_chunks):
    assert_paths_agree(labels, N=200, rng=1, share_chunks=share_chunks)


@pytest.mark.parametrize("share_chunks", [None, 64, 5000])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_labels_that_change_between_the_passes_are_an_error(dtype, share_chunks):
    labels, limits = CODES.astype(dtype), np.iinfo(dtype)

    def weights_and_a_change(sizes):
        labels[::2], labels[1::2] = limits.max, limits.min or 9
        return sizes

    with pytest.raises(SamplingError, match="The labels changed"):
        balanced_indices(labels, 50, strategy=weights_and_a_change, share_chunks=share_chunks)


@pytest.mark.parametrize("share_chunks", [None, 64, 5000])
def test_labels_that_change_during_a_loop_give_rows_in_range_or_an_error(share_chunks):
    labels, done = np.arange(200_000, dtype="i4") % 7, threading.Event()

    def scribble():
        noise = np.random.default_rng(0).integers(-40_000, 40_000, len(labels), "i4")
        while not done.is_set():
            np.bitwise_xor(labels, noise, out=labels)
            np.bitwise_xor(labels, noise, out=labels)

    writer = threading.Thread(target=scribble)
    writer.start()
    try:
        for seed in range(10):
            with contextlib.suppress(SamplingError):
                rows = balanced_indices(labels, 100, rng=seed, share_chunks=share_chunks).indices
                assert ((rows >= 0) & (rows < len(labels))).all()
    finally:
        done.set()
        writer.join()


def test_buffers_that_do_not_fit_are_refused():
    integers, words = np.zeros(10, "i4"), np.zeros(4, "u8")
    labels = (integers, 4, 0, 3, None)
    for call in (
        lambda: compiled.loops.count((integers, 3, 0, 3, None)),
        lambda: compiled.loops.count((integers, 4, 0, -1, None)),
        lambda: compiled.loops.count((integers, 4, 0, 3, np.ones(9, bool))),
        lambda: compiled.loops.sieve(labels, words[:1], 0, words[:3]),
        lambda: compiled.loops.sieve(labels, words[:3], 0, words),
        lambda: compiled.loops.sieve(labels, words[:0], 0, words),
        lambda: compiled.loops.sieve_shared(labels, words, words, words, 0, 0, words),
        lambda: compiled.loops.sieve_shared(labels, words[:2], words[:3], words, 0, 0, words),
        lambda: compiled.loops.sieve_shared(labels, words[:3], words[:3], words, 0, 0, words[:3]),
    ):
        with pytest.raises(ValueError, match="do not fit"):
            call()

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

from dask_sampling.choose.coding import encode

DTYPES = (
    arrays.boolean_dtypes()
    | arrays.integer_dtypes()
    | arrays.unsigned_integer_dtypes()
    | arrays.floating_dtypes()
    | arrays.byte_string_dtypes(max_len=9)
    | arrays.unicode_string_dtypes(max_len=3)
    | arrays.datetime64_dtypes()
)


def assert_coded_exactly(labels):
    coded = encode(labels)
    np.testing.assert_array_equal(coded.values[coded.codes], labels.ravel())
    known = labels.ravel() == labels.ravel()
    assert len(np.unique(coded.codes[known])) == len(np.unique(labels.ravel()[known]))


@settings(max_examples=150)
@given(arrays.arrays(DTYPES, arrays.array_shapes(max_dims=2, min_side=0, max_side=9)))
def test_equal_labels_and_no_others_share_a_code(labels):
    assert_coded_exactly(labels)


@pytest.mark.parametrize("dtype", ["i8", "f8", "S20", "U19"])
def test_labels_whose_hashes_collide_stay_apart(dtype):
    rng = np.random.default_rng(0)
    assert_coded_exactly(rng.choice(rng.integers(2**62, size=5000), 8000).astype(dtype))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "i8", "u8"])
def test_the_ends_of_an_integer_range_do_not_overflow(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for ends in ([low, high], [low, low + 1], [high - 1, high]):
        assert_coded_exactly(np.array(ends, dtype))

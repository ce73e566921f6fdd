"""``range_array`` holds each row's position, at any length."""

import numpy as np
import pytest

from dask_sampling import SamplingError, explain, range_array, take, take_points
from tests.arrays import assert_same


@pytest.mark.parametrize("n", [10**12, 10**18])
def test_the_last_of_very_many_rows_costs_one_task(n):
    darr = range_array(n, row_shape=(2,))
    sample = take(darr, [-1])
    assert darr.numblocks[0] <= 2**17
    assert len(explain(sample).tasks) == 1
    assert sample.compute().tolist() == [[n - 1, n - 1]]
    assert take_points(darr, [n // 2], [1]).compute().tolist() == [n // 2]


def test_blocks_of_long_arrays_of_wide_rows_still_fit_in_memory():
    assert np.prod(range_array(10**12, row_shape=(100,)).chunksize) * 8 <= 128 << 20


@pytest.mark.parametrize("shape", [(7,), (0,), (7, 0), (7, 2, 3)])
def test_it_is_an_ordinary_dask_array(shape):
    darr = range_array(shape[0], row_shape=shape[1:], chunks=2)
    assert_same(darr.compute(), np.indices(shape, np.int64)[0])
    assert darr.name == range_array(shape[0], row_shape=shape[1:], chunks=2).name


@pytest.mark.parametrize(
    ("n", "row_shape", "named"),
    [(-1, (), "n"), (1.5, (), "n"), (3, (-1,), "row_shape"), (2**63, (), "n")],
)
def test_an_impossible_shape_is_an_error(n, row_shape, named):
    with pytest.raises(SamplingError, match=f"^{named} "):
        range_array(n, row_shape=row_shape)

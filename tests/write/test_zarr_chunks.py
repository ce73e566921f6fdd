import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numcodecs import Blosc

from dask_sampling.write.zarr_chunks import encode_rows


@given(
    typesize=st.sampled_from([1, 2, 4, 7, 8]),
    items=st.sampled_from([1, 33, 128, 1001, 4000]),
    shuffle=st.integers(0, 2),
    spreads=st.lists(st.sampled_from([1, 4, 256]), min_size=1, max_size=12),
)
def test_chunks_compressed_together_decode_alone(typesize, items, shuffle, spreads):
    rng = np.random.default_rng(0)
    rows = np.stack([rng.integers(0, spread, typesize * items, np.uint8) for spread in spreads])
    codec = Blosc("zstd", 1, shuffle, typesize=typesize)
    for row, chunk in zip(rows, encode_rows(codec, rows), strict=True):
        assert codec.decode(chunk) == row.tobytes()
        assert len(chunk) <= len(row) + 16


def test_they_are_the_bytes_that_blosc_gives_for_each():
    rows = np.arange(300 * 4000, dtype="f4").reshape(300, -1).view(np.uint8)
    codec = Blosc("zstd", 1, Blosc.SHUFFLE, typesize=4)
    assert encode_rows(codec, rows) == [codec.encode(row) for row in rows]

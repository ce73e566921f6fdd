"""A user's own ``Source`` is checked, and is called chunk by chunk in bounded pieces."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from dask_sampling import (
    SamplingError,
    balanced_indices,
    balanced_take,
    open_array,
    take,
    take_points,
)
from tests.arrays import assert_same, positional

VALUES = positional((100, 6))


@dataclass
class Recording:
    shape: object = VALUES.shape
    dtype: object = "int32"
    chunks: object = (10, 2)
    version: object = "first"
    values: np.ndarray = field(default_factory=lambda: VALUES)
    spoil: object = np.asarray
    calls: list = field(default_factory=list)

    def token(self):
        return self.version

    def read(self, rows):
        self.calls.append(rows.copy())
        return self.spoil(self.values[rows])


# Ten of these rows fill the 8 MiB that one call is asked for.
WIDE = np.broadcast_to(VALUES[..., None], (*VALUES.shape, (8 << 20) // VALUES[:10].nbytes + 1))
POINTS = np.arange(300) % 100, np.arange(300) % 6
SAMPLES = {
    "rows": (lambda darr: take(darr, np.arange(99, 0, -2), parallelism=3), np.s_[99:0:-2]),
    "columns": (lambda darr: take(darr, [5, 0], axis=1, parallelism=3), np.s_[:, [5, 0]]),
    "points": (lambda darr: take_points(darr, *POINTS, parallelism=3), POINTS),
    "slice": (lambda darr: darr[5:95, 1:3], np.s_[5:95, 1:3]),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_each_chunk_goes_to_one_bounded_call(name):
    source = Recording(shape=WIDE.shape, chunks=(10, 2, WIDE.shape[2]), values=WIDE)
    sample_of, index = SAMPLES[name]
    sample = sample_of(open_array(source))
    assert source.calls == []
    assert_same(sample.compute(), WIDE[index])
    chunks = np.concatenate([np.unique(rows // 10) for rows in source.calls])
    assert sorted(chunks) == list(range(10))
    assert max(map(len, source.calls)) <= 10


def test_a_new_token_gives_a_new_name():
    source = Recording()
    darr = open_array(source)
    before = take(darr, [1]).name
    assert take(Recording(), [1]).name == before
    source.version = "second"
    assert take(darr, [1]).name != before


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows[:1], r"shape \(1, 6\) for 2 rows.*\(2, 6\)"),
        (lambda rows: rows[:, :1], r"shape \(2, 1\)"),
        (lambda rows: rows.astype("f4"), "dtype float32, but Recording.dtype is int32"),
        (lambda rows: None, "a NoneType"),
        (lambda rows: [rows[0], rows[1, 1:]], "a list"),
        (np.ma.masked_array, "a masked array"),
    ],
)
def test_a_wrong_result_is_a_clear_error(spoil, message):
    with pytest.raises(SamplingError, match=f"Recording.read returned {message}"):
        take(Recording(spoil=spoil), [3, 4]).compute()


@pytest.mark.parametrize(
    ("member", "value"),
    [
        ("shape", 100),
        ("shape", (100.0, 6)),
        ("chunks", (10,)),
        ("chunks", (0, 6)),
        ("chunks", None),
        ("dtype", None),
        ("dtype", "no type"),
        ("token", "text"),
    ],
)
def test_a_wrong_declaration_is_an_error_at_opening(member, value):
    source = Recording()
    setattr(source, member, value)
    with pytest.raises(SamplingError, match=f"Recording.{member} "):
        open_array(source)


def test_missing_members_are_named():
    class Partial:
        shape, dtype, read = VALUES.shape, VALUES.dtype, VALUES.take

    with pytest.raises(TypeError, match="with chunks, token"):
        open_array(Partial())


def test_clusters_share_the_chunks_that_a_source_declares():
    darr, labels = open_array(Recording()), np.arange(100) % 5
    expected = balanced_indices(labels, 10, share_chunks=10, rng=0)
    assert list(balanced_indices(labels, 10, share_chunks=darr, rng=0)) == list(expected)
    assert_same(
        balanced_take(darr, labels, 10, share_chunks=True, rng=0).compute(), VALUES[expected]
    )

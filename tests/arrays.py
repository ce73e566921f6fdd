"""Arrays whose values tell their position, and the exact comparison that the tests use."""

import math

import dask
import numpy as np


def positional(shape, dtype="i4"):
    """Return an array in which neighbouring elements, rows and chunks all differ."""
    dtype = np.dtype(dtype)
    # A prime modulus keeps narrow types from repeating with the period of a row or a chunk.
    counted = np.arange(1, math.prod(shape) + 1).reshape(shape)
    if dtype.names:
        out = np.zeros(shape, dtype)
        for name in dtype.names:
            out[name] = positional(out[name].shape, dtype[name].base)
        return out
    if dtype.kind == "b":
        return counted * counted % 251 % 2 == 0
    if dtype.kind == "c":
        return (counted - 2j * counted).astype(dtype)
    return (counted % {1: 127, 2: 2039}.get(dtype.itemsize, 16_777_213)).astype(dtype)


def assert_same(actual, expected):
    """Assert equal shapes, dtypes and values, bit for bit wherever bits are the value."""
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    if expected.dtype.names:
        for name in expected.dtype.names:
            assert_same(actual[name], expected[name])
    elif expected.dtype == object:
        for ours, theirs in zip(actual.flat, expected.flat, strict=True):
            assert type(ours) is type(theirs)
            if isinstance(theirs, np.ndarray):
                assert_same(ours, theirs)
            else:
                assert ours == theirs or repr(ours) == repr(theirs)
    elif expected.dtype.kind == "T" or expected.dtype.char in "gG":
        np.testing.assert_array_equal(actual, expected)
    elif actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        raise AssertionError("equal values with different bits")


def computed(sample):
    """Return a sample's values, which its own ``compute`` and its plain graph must agree on."""
    own, (plain,) = sample.compute(scheduler="sync"), dask.compute(sample, scheduler="sync")
    assert_same(own, plain)
    return own


def windows_of(values, size, axes, before, fill=0):
    """Return what ``window_view`` should give, by padding and slicing."""
    margins = [max(abs(lead), length) + length for length, lead in zip(size, before, strict=True)]
    shape, inner = list(values.shape), [slice(None)] * values.ndim
    for axis, margin in zip(axes, margins, strict=True):
        shape[axis] += 2 * margin
        inner[axis] = slice(margin, -margin)
    padded = np.full_like(values, fill, shape=shape)
    padded[tuple(inner)] = values
    window = [dict(zip(axes, size, strict=True)).get(at, n) for at, n in enumerate(values.shape)]
    out = np.empty_like(values, shape=[*(values.shape[axis] for axis in axes), *window])
    for position in np.ndindex(*out.shape[: len(axes)]):
        for axis, at, margin, lead in zip(axes, position, margins, before, strict=True):
            inner[axis] = slice(at + margin - lead, at + margin - lead + window[axis])
        out[position] = padded[tuple(inner)]
    return out

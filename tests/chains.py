"""Random chains of steps on dask arrays: those that make views, and others."""

import dask.array as da
import numpy as np


def _axis(x, rng):
    return int(rng.integers(x.ndim))


def _slice(length, rng):
    low, high = sorted(rng.choice(length + 1, 2, replace=False).tolist())
    step = int(rng.choice([1, 1, 1, 2, 3, -1, -2]))
    return slice(low, high, step) if step > 0 else slice(high - 1, low - 1 if low else None, step)


def sliced(x, rng):
    return x[tuple(_slice(n, rng) if rng.random() < 0.6 else slice(None) for n in x.shape)]


def at_integer(x, rng):
    axis = _axis(x, rng)
    at = int(rng.integers(-x.shape[axis], x.shape[axis]))
    return x[(*[slice(None)] * axis, at)] if x.ndim > 1 else x


def with_new_axis(x, rng):
    return x[(*[slice(None)] * int(rng.integers(x.ndim + 1)), None)] if x.ndim < 4 else x


def listed(x, rng):
    axis = _axis(x, rng)
    index = [_slice(n, rng) if rng.random() < 0.3 else slice(None) for n in x.shape]
    index[axis] = rng.integers(-x.shape[axis], x.shape[axis], rng.integers(1, 7)).tolist()
    return x[tuple(index)]


def transposed(x, rng):
    return x.transpose(rng.permutation(x.ndim).tolist())


def moved(x, rng):
    return rng.choice([da.moveaxis, da.swapaxes])(x, _axis(x, rng), _axis(x, rng))


def squeezed(x, rng):
    return x.squeeze() if x.size > 1 else da.expand_dims(x, 0)


def rechunked(x, rng):
    return x.rechunk(tuple(int(rng.integers(-(-n // 4), n + 1)) for n in x.shape))


def concatenated(x, rng):
    axis = _axis(x, rng)
    part = x[(*[slice(None)] * axis, _slice(x.shape[axis], rng))]
    return da.concatenate([part, x, -x][: rng.integers(2, 4)], axis) if x.size < 3000 else x


def stacked(x, rng):
    fits = x.ndim < 4 and x.size < 3000
    return da.stack([x, x[::-1]], int(rng.integers(x.ndim + 1))) if fits else x


def cast(x, rng):
    return x.astype(rng.choice(["f8", "f4", "i8", ">f8"]))


def normalised(x, rng):
    shape = [n if rng.random() < 0.5 else 1 for n in x.shape[_axis(x, rng) :]]
    return (x - rng.integers(0, 9, shape)) / np.float32(4)


def combined(x, rng):
    axis = _axis(x, rng)
    other = x[(*[slice(None)] * axis, rng.choice([slice(None, None, -1), slice(1)]))]
    return x + other * 2


def chosen(x, rng):
    return da.where(x % 3 == 0, x, -1).clip(-50, 700)


def rounded(x, rng):
    return np.sqrt(abs(x)).round(1)


def less_a_column(x, rng):
    return x - x[..., :1] + x[(0,) * x.ndim]


def sorted_blocks(x, rng):
    return x.map_blocks(np.sort, axis=_axis(x, rng), dtype=x.dtype)


def named_like_a_view(x, rng):
    return x.map_blocks(np.roll, 1, dtype=x.dtype, token=str(rng.choice(["getitem", "astype"])))


def summed_up(x, rng):
    return x.cumsum(_axis(x, rng))


def centred(x, rng):
    return x - x.max(axis=0)


def assigned(x, rng):
    x = x.copy()
    x[int(rng.integers(len(x)))] = 5
    return x


def blocks_reversed(x, rng):
    return x.blocks[::-1]


def with_noise(x, rng):
    return x + da.random.default_rng(0).integers(0, 9, x.shape, chunks=x.chunks)


def flattened(x, rng):
    return x.reshape(-1)


def padded(x, rng):
    return da.pad(x, 1, mode="wrap") if x.size < 500 else x


def overlapped(x, rng):
    return x.map_overlap(np.flip, depth={0: 1}, boundary=0, dtype=x.dtype)


#: Those that dask can also build under query planning.
PLANNED = [sliced, at_integer, with_new_axis, transposed, rechunked, concatenated, stacked, cast]
PLANNED += [normalised, combined]
KNOWN = [*PLANNED, listed, moved, squeezed, chosen, rounded, less_a_column]
OTHERS = [sorted_blocks, named_like_a_view, summed_up, centred, assigned, blocks_reversed]
OTHERS += [with_noise, flattened, padded, overlapped]


def chain(x, steps, rng):
    """Apply up to five of the steps. Return the result and their names."""
    drawn = rng.choice(steps, rng.integers(1, 6))
    for step in drawn:
        x = step(x, rng)
    return x, [step.__name__ for step in drawn]

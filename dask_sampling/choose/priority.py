"""The priority formula, which is the only source of randomness in the library.

Users keep seeds for years, so nothing here may ever give another number. Modulo 2**64::

    key      = mix(mix(seed + G) + stream)
    priority = mix(key + (row + 1) * G)
"""

from __future__ import annotations

import secrets
from collections.abc import Container
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dask_sampling.errors import ArgumentError, ArgumentTypeError

Seed: TypeAlias = "int | np.integer[Any] | np.random.Generator | None"

G = np.uint64(0x9E3779B97F4A7C15)

# Each use of randomness has its own stream number. Epochs count up from FIRST_EPOCH, and the
# streams for shared chunks count down from 2**64.
DRAW, SHUFFLE, GROUPS, FIRST_EPOCH = 0, 1, 2, 3
TIES, ROUNDING, TURNS, REPLACEMENT, CLUSTERING = 4 << 60, 5 << 60, 6 << 60, 7 << 60, 8 << 60


def resolve_seed(rng: Seed) -> int:
    """Return the seed that ``rng`` stands for. A generator is advanced by one 64-bit word."""
    if rng is None:
        return secrets.randbits(64)
    if isinstance(rng, np.random.Generator):
        return int(rng.integers(0, 2**64, dtype=np.uint64))
    if isinstance(rng, bool) or not isinstance(rng, int | np.integer):
        raise ArgumentTypeError(
            f"rng must be an int, a numpy.random.Generator or None, not {type(rng).__name__}."
        )
    if not 0 <= int(rng) < 2**64:
        raise ArgumentError(f"rng must lie in [0, 2**64), but is {rng}.")
    return int(rng)


def unused_seed(seed: int, used: Container[int]) -> int:
    """Return the seed for a draw from a pool of rows that the ``used`` seeds chose.

    If the draw reused one of those seeds, the pool would hold exactly the rows that it favours.
    """
    while seed in used:
        seed = int(mix(np.array([seed], np.uint64) + G)[0])
    return seed


def mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply the SplitMix64 finaliser in place."""
    shifted = words >> np.uint64(30)
    words ^= shifted
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= np.right_shift(words, np.uint64(27), out=shifted)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= np.right_shift(words, np.uint64(31), out=shifted)
    return words


def stream_key(seed: int, stream: ArrayLike) -> NDArray[np.uint64]:
    """Return the key of one stream, or of each of several, as a 1-D array."""
    return mix(mix(np.array([seed], np.uint64) + G) + np.asarray(stream, np.uint64))


def priorities(key: NDArray[np.uint64], rows: NDArray[Any]) -> NDArray[np.uint64]:
    """Return each row's priority. Under one key, no two rows have the same."""
    words = rows.astype(np.uint64)
    words *= G
    words += key + G
    return mix(words)


def uniforms(key: NDArray[np.uint64], rows: NDArray[Any]) -> NDArray[np.float64]:
    """Return each row's priority as a number in [0, 1)."""
    return np.asarray((priorities(key, rows) >> np.uint64(11)).view(np.int64) * 2.0**-53)


def order_within(sets: NDArray[Any], priority: NDArray[np.uint64]) -> NDArray[np.intp]:
    """Return the order that sorts by set number, and within a set by priority."""
    # One sort is several times quicker than lexsort, so the set takes the place of a few low bits.
    bits = np.uint64(int(sets.max(initial=1)).bit_length())
    keys = (sets.astype(np.uint64) << (np.uint64(64) - bits)) | (priority >> bits)
    order = np.argsort(keys)
    return order if np.diff(keys[order]).all() else np.lexsort((priority, sets))

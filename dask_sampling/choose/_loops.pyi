"""The compiled loops. Every array must be contiguous. A result in bytes is an array of int64."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

#: Integers, their width in bytes, the one whose code is 0, the number of values, and a mask.
Labels: TypeAlias = tuple[NDArray[Any], int, int, int, bytes | NDArray[Any] | None]

def bounds(labels: Labels, /) -> tuple[int, int]:
    """Return the least and the greatest distance from the integer whose code is 0."""

def count(labels: Labels, /) -> bytes:
    """Count the eligible rows of each code and of no label, and then the other rows likewise."""

def sieve(labels: Labels, firsts: NDArray[Any], key: int, limits: NDArray[Any], /) -> bytes:
    """Return the row and the code of each eligible row within its code's limit of priority."""

def sieve_shared(
    labels: Labels,
    numbers: NDArray[Any],
    corners: NDArray[Any],
    offsets: NDArray[Any],
    chunk_key: int,
    row_key: int,
    cutoffs: NDArray[Any],
    /,
) -> bytes:
    """Return the first rows of each cell, in order: at least all that arrive by the cut-off.

    Each has its priority, its place among the labels, its code and the size of its cell.
    """

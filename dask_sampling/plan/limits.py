"""Size limits for arrays, chunks and samples. A larger size means damage or a mistake."""

from __future__ import annotations

import math

from dask_sampling.errors import ArgumentError, FormatError
from dask_sampling.plan.request import Shape

#: Dask lists the length of every block along every axis.
MOST_BLOCK_LENGTHS = 30_000_000
#: Each block of a sample has tasks of its own.
MOST_SAMPLE_BLOCKS = 1_000_000
#: A row and a decoded chunk must each fit in memory.
MOST_ROW_BYTES, MOST_DECODED_BYTES = 1 << 40, 1 << 36
#: A batch and a window must each fit in memory too.
MOST_BATCH_ROWS, MOST_BATCH_BYTES, MOST_WINDOW_BYTES = 10**8, 1 << 36, 1 << 36
#: A draw passes over every label.
MOST_LABELS, MOST_HELD_LABEL_BYTES = 10**13, 1 << 40


def check_declared(name: str, shape: Shape, chunks: Shape, itemsize: int) -> None:
    """Refuse a shape and chunks that describe no array, or one that int64 cannot address."""
    least = 0 if 0 in shape else 1
    if len(chunks) != len(shape) or min(shape, default=0) < 0 or min(chunks, default=1) < least:
        raise FormatError(
            f"{name} is corrupt: it declares shape {shape} in chunks of {chunks}. Write it again."
        )
    if math.prod(filter(None, shape)) >= 2**63 or math.prod(chunks) * itemsize >= 2**63:
        raise FormatError(
            f"{name} declares shape {shape} in chunks of {chunks}, past the limit of 2**63 "
            "elements, or bytes in a chunk. Unless it is corrupt, write it again in parts."
        )


def check_blocks(shape: Shape, block: Shape) -> None:
    """Refuse a dask array whose blocks are too many to list."""
    count = sum(-(-length // own) for length, own in zip(shape, block, strict=True))
    if count > MOST_BLOCK_LENGTHS:
        raise ArgumentError(
            f"An array of shape {shape} in dask blocks of {block} has {count:,} blocks along its "
            f"axes, and the limit is {MOST_BLOCK_LENGTHS:,}. If that shape is right, pass larger "
            "chunks, or pass the file itself to take."
        )


def check_sample(row_bytes: int, blocks: int) -> None:
    """Refuse a sample that no machine could read, or plan."""
    if row_bytes > MOST_ROW_BYTES:
        raise ArgumentError(
            f"One row of this sample has {row_bytes:,} bytes, and the limit is 1 TiB. Check the "
            "axis and the array's shape, or slice the other axes first."
        )
    if blocks > MOST_SAMPLE_BLOCKS:
        raise ArgumentError(
            f"This sample needs {blocks:,} dask blocks, and the limit is {MOST_SAMPLE_BLOCKS:,}. "
            "Take it in parts, or raise dask's array.chunk-size."
        )

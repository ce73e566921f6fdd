"""Has pyarrow decode rows: of a whole row group, or of some pages that are made a file."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dask_sampling.codecs.decoders import NotOnAllowList
from dask_sampling.formats.parquet.footer import MAGIC, Chunk, Field, Footer
from dask_sampling.formats.parquet.pages import DATA_V1, DICTIONARY, UNEXPECTED, Header
from dask_sampling.formats.parquet.thrift import (
    Buffer,
    binary,
    i32,
    i64,
    listed,
    struct,
    written_struct,
)
from dask_sampling.plan.request import Ints
from dask_sampling.sources.arrow import taken
from dask_sampling.storage.reader import Reader
from dask_sampling.storage.stream import ReaderStream

# Hadoop's LZ4 is not listed, since pyarrow does not name it.
_CODEC_NUMBERS = {"UNCOMPRESSED": 0, "SNAPPY": 1, "GZIP": 2, "BROTLI": 4, "ZSTD": 6, "LZ4": 7}
# About how many bytes are decoded at once: larger batches are slower, as each takes fresh memory.
# Text can be far longer than its codes in a dictionary, so its rows are limited too.
_BATCH_BYTES, _MOST_ROWS, _MOST_TEXT_ROWS = 1 << 20, 1 << 20, 1 << 15
# With many columns, each still gets this much.
_COLUMN_BYTES = 1 << 16


def from_row_group(
    reader: Reader, footer: Footer, group: int, fields: Sequence[Field], rows: Ints
) -> list[list[Any]]:
    """Return the pieces of each column, holding little of the row group at a time."""
    stream = ReaderStream(reader, is_cached=False)
    file = pq.ParquetFile(
        stream,
        metadata=footer.metadata,
        buffer_size=(4 if reader.location.remote else 1) << 20,
        pre_buffer=False,
        page_checksum_verification=True,
    )
    chunks = [chunk for field in fields for chunk in footer.chunks(group, field)]
    reader.meter.chunks_decoded += len(chunks)
    try:
        return _rows_of(file, group, fields, chunks, rows, int(rows[-1]) + 1)[0]
    except (pa.ArrowException, OSError) as error:
        raise stream.failure or error from None


def from_pages(
    footer: Footer,
    field: Field,
    chunk: Chunk,
    contents: Sequence[Buffer],
    length: int,
    rows: Ints,
) -> list[Any]:
    """Return some ``rows`` of pages that hold ``length``, and that follow any dictionary page."""
    if chunk.codec not in _CODEC_NUMBERS:
        raise NotOnAllowList
    try:
        every = (Header.of_page(page).content for page in contents)
        data = [each for each in every if each.kind != DICTIONARY]
        is_flat = not footer.metadata.schema.column(chunk.leaf).max_repetition_level
        counts = [each.n_values if is_flat else each.n_rows for each in data]
        is_counted = is_flat or all(each.kind != DATA_V1 for each in data)
        if is_counted and sum(counts) != length:
            raise NotOnAllowList
        n_values, size = sum(each.n_values for each in data), sum(map(len, contents))
        tail = _footer_for(footer, field, chunk, size, n_values, length)
        whole = b"".join([MAGIC, *contents, tail, len(tail).to_bytes(4, "little"), MAGIC])
        file = pq.ParquetFile(pa.BufferReader(whole), page_checksum_verification=True)
        # Where the headers do not count the rows, decoding all of them does.
        until = int(rows[-1]) + 1 if is_counted else length + 1
        (pieces,), decoded = _rows_of(file, 0, [field], [chunk], rows, until)
    except (*UNEXPECTED, pa.ArrowException, OSError):
        raise NotOnAllowList from None
    if not (is_counted or decoded == length) or pieces[0].type != field.arrow.type:
        raise NotOnAllowList
    return pieces


def _rows_of(
    file: Any, group: int, fields: Sequence[Field], chunks: Sequence[Chunk], rows: Ints, until: int
) -> tuple[list[list[Any]], int]:
    """Decode up to the row ``until``. Return the wanted rows, and how many were decoded."""
    names = [field.arrow.name for field in fields]
    size = sum(max(chunk.decoded_size, 8 * chunk.n_values) for chunk in chunks)
    are_numbers = all(pa.types.is_primitive(field.arrow.type) for field in fields)
    most = _MOST_ROWS if are_numbers else _MOST_TEXT_ROWS
    step = max(
        1, min(max(_BATCH_BYTES, _COLUMN_BYTES * len(chunks)) * chunks[0].rows // size, most)
    )
    columns, done = [list[Any]() for _ in names], 0
    for batch in file.iter_batches(step, [group], names, use_threads=False):
        low, high = rows.searchsorted([done, done + len(batch)])
        for pieces, name in zip(columns, names, strict=True) if low < high else ():
            values = batch.column(name)
            pieces.append(
                values if high - low == len(batch) else taken(values, rows[low:high] - done)
            )
        if (done := done + len(batch)) >= until:
            break
    if done <= rows[-1]:
        raise ValueError("a column has fewer rows than its row group")
    return columns, done


def _footer_for(
    footer: Footer, field: Field, chunk: Chunk, size: int, n_values: int, n_rows: int
) -> bytes:
    """Describe a file of one column chunk. It has a row to spare, so that too many would show."""
    root = struct({4: binary(b"schema"), 5: i32(1)})
    elements = [written_struct(footer.written(each)) for each in field.elements]
    column = {
        1: i32(field.elements[-1][1]),
        2: listed(i32(0)),
        3: listed(*(binary(bytes(each[4])) for each in field.elements)),
        4: i32(_CODEC_NUMBERS[chunk.codec]),
        5: i64(n_values),
        6: i64(chunk.decoded_size),
        7: i64(size),
        9: i64(len(MAGIC)),
    }
    group = {1: listed(struct({2: i64(0), 3: struct(column)})), 2: i64(size), 3: i64(n_rows + 1)}
    arrow_schema = base64.b64encode(pa.schema([field.arrow]).serialize())
    return struct(
        {
            1: i32(2),
            2: listed(root, *elements),
            3: i64(n_rows + 1),
            4: listed(struct(group)),
            5: listed(struct({1: binary(b"ARROW:schema"), 2: binary(arrow_schema)})),
            # pyarrow works round the faults of some writers.
            6: binary((footer.metadata.created_by or "").encode()),
        }
    ).data

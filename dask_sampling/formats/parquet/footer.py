"""What the footer of a Parquet file says: its columns, its row groups, and where they lie."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dask_sampling.errors import FormatError, SamplingError
from dask_sampling.formats.parquet.thrift import SPAN, Struct, read_struct
from dask_sampling.plan.request import Ints
from dask_sampling.storage.cache import IndexCache
from dask_sampling.storage.reader import Reader

MAGIC = b"PAR1"
_TAIL_BYTES = 16 << 10
_FOOTERS: IndexCache[Footer] = IndexCache(128)


@dataclass(frozen=True)
class Chunk:
    """The stored values of one primitive column in one row group."""

    group: int
    leaf: int
    rows: int
    start: int
    size: int
    decoded_size: int
    #: How many values it holds, counting each null and each empty list as one.
    n_values: int
    codec: str
    has_dictionary: bool
    has_index: bool


@dataclass(frozen=True)
class Field:
    """A column of the table. A nested one is stored as several primitive ``leaves``."""

    arrow: Any
    leaves: range
    #: Its part of the file's schema, as Thrift structs.
    elements: list[Struct]


class Footer:
    """One version of a file. The pages of a chunk are added when a read first needs them."""

    def __init__(self, content: bytes, file_size: int) -> None:
        self.content, self.file_size = content, file_size
        whole = MAGIC + content + len(content).to_bytes(4, "little") + MAGIC
        file = pq.ParquetFile(pa.BufferReader(whole))
        self.metadata, self.schema = file.metadata, file.schema_arrow
        self._groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        lengths = [group.num_rows for group in self._groups]
        if min(lengths, default=0) < 0 or sum(lengths) >= 2**62:
            raise ValueError("a row group has an impossible length")
        #: Where each row group begins, followed by the number of rows.
        self.edges: Ints = np.cumsum([0, *lengths])
        self.fields = {each.arrow.name: each for each in self._fields()}
        #: What `find_pages` has found so far.
        self.pages: dict[Chunk, Any] = {}

    @classmethod
    def of(cls, reader: Reader) -> Footer:
        key = reader.location.digest(), reader.pinned[""]
        return _FOOTERS.get(key, lambda: cls._read(reader))

    @classmethod
    def _read(cls, reader: Reader) -> Footer:
        size = reader.pinned[""].size
        tail = reader.read("", max(size - _TAIL_BYTES, 0), _TAIL_BYTES)
        length = int.from_bytes(tail[-8:-4], "little") + 8
        with blaming_file(reader):
            if tail[-4:] != MAGIC or length + len(MAGIC) > size:
                raise ValueError("it does not end in a footer")
            if length > len(tail):
                tail = reader.read("", size - length, length - len(tail)) + tail
            footer = cls(tail[-length:-8], size)
        reader.confirm([""])  # A footer of mixed versions must not be kept.
        return footer

    def _fields(self) -> Iterator[Field]:
        elements, first = iter(read_struct(self.content, until=2)[2][1:]), 0
        for arrow in self.schema:
            own, waiting = [], 1
            while waiting:
                own.append(next(elements))
                waiting += own[-1].get(5, 0) - 1
            count = sum(1 in each and not each.get(5) for each in own)
            yield Field(arrow, range(first, first + count), own)
            first += count
        if first != self.metadata.num_columns:
            raise ValueError("its schema does not fit its columns")

    def chunk(self, group: int, leaf: int) -> Chunk:
        own = self._groups[group].column(leaf)
        first, dictionary = own.data_page_offset, own.dictionary_page_offset
        # Writers give 0 for a page that there is not.
        start = min(filter(None, (first, dictionary)), default=0)
        if own.file_path:
            raise ValueError("its rows are in other files")
        if not 0 <= start <= start + own.total_compressed_size <= self.file_size:
            raise ValueError("a column lies outside the file")
        return Chunk(
            group,
            leaf,
            self._groups[group].num_rows,
            start,
            own.total_compressed_size,
            max(own.total_uncompressed_size, 1),
            own.num_values,
            own.compression,
            own.has_dictionary_page,
            own.has_offset_index,
        )

    def chunks(self, group: int, field: Field) -> list[Chunk]:
        return [self.chunk(group, leaf) for leaf in field.leaves]

    def index_of(self, chunk: Chunk) -> tuple[int, int] | None:
        """Return the start and the size of a chunk's offset index, which pyarrow does not tell."""
        column = self._parsed[4][chunk.group][1][chunk.leaf] if chunk.has_index else {}
        start, size = column.get(4, 0), column.get(5, 0)
        return (start, size) if 0 < start < start + size <= self.file_size else None

    @cached_property
    def _parsed(self) -> Struct:
        return read_struct(self.content, until=4)

    def written(self, element: Struct) -> bytes:
        span: slice = element[SPAN]
        return self.content[span]


@contextmanager
def blaming_file(reader: Reader) -> Iterator[None]:
    """Turn what pyarrow or a parser raises for damaged bytes into an error that names the file."""
    try:
        yield
    except SamplingError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, StopIteration) as error:
        raise FormatError(
            f"{reader.location.name()} cannot be read as Parquet, and may be truncated or corrupt: "
            f"{error}"
        ) from error

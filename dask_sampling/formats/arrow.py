"""Arrow IPC files, which are also called Feather. pyarrow reads each touched record batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_sampling.errors import FormatError, SamplingError
from dask_sampling.formats.node import Node
from dask_sampling.formats.registry import address_of
from dask_sampling.formats.table_file import TableNode, TableSource, grid_of_rows
from dask_sampling.plan.request import Ints, rows_by_part
from dask_sampling.sources.arrow import is_list, taken
from dask_sampling.storage.cache import IndexCache
from dask_sampling.storage.reader import Reader
from dask_sampling.storage.stream import ReaderStream

_EDGES: IndexCache[Ints] = IndexCache(1024)


def open_root(reader: Reader) -> AbstractContextManager[Node]:
    address = address_of(reader)
    with _opened(reader) as file:
        schema = file.schema
    key = reader.location.digest(), address.version
    edges = _EDGES.get(key, lambda: _batch_edges(reader, schema))
    # The file does not say how large a column is, so those of no fixed width share the rest.
    fixed = {field.name: _fixed_bytes(field.type) for field in schema}
    rest = address.version.size // max(int(edges[-1]), 1) - sum(fixed.values())
    share = max(rest // max(list(fixed.values()).count(0), 1), 8)
    sizes = {title: size or share for title, size in fixed.items()}
    return nullcontext(TableNode(ArrowRows.of(address, grid_of_rows(edges), schema, sizes)))


def _fixed_bytes(kind: Any) -> int:
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size * _fixed_bytes(kind.value_type))
    return -(-kind.bit_width // 8) if pa.types.is_primitive(kind) else 0


def _batch_edges(reader: Reader, schema: Any) -> Ints:
    """Only a batch itself says how long it is, so the narrowest column of each is read."""
    widths = [_fixed_bytes(field.type) or np.inf for field in schema]
    with _opened(reader, [int(np.argmin(widths))] if widths else []) as file:
        lengths = [len(file.get_batch(at)) for at in range(file.num_record_batches)]
    reader.confirm([""])
    return np.cumsum([0, *lengths])


@contextmanager
def _opened(reader: Reader, fields: Sequence[int] = ()) -> Iterator[Any]:
    stream = ReaderStream(reader, is_cached=False)
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=sorted(fields))
    try:
        yield pa.ipc.open_file(stream, options=options)
    except SamplingError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise stream.failure or FormatError(
            f"{reader.location.name()} cannot be read as Arrow, and may be truncated or corrupt: "
            f"{error}"
        ) from error


@dataclass(frozen=True, eq=False)
class ArrowRows(TableSource):
    advice = "write the table in short record batches"

    def take(self, reader: Reader, rows: Ints) -> list[list[Any]]:
        assert self.grid.edges is not None
        edges, names = self.grid.edges, self.schema.names
        with _opened(reader) as file:
            fields = list(map(file.schema.get_field_index, names))
        columns: list[list[Any]] = [[] for _ in names]
        with _opened(reader, fields) as file:
            for number, which in rows_by_part(rows, edges):
                batch = file.get_batch(number)
                # pyarrow trusts the offsets in a file, and would follow damaged ones.
                batch.validate(full=True)
                reader.meter.chunks_decoded += 1
                for pieces, name in zip(columns, names, strict=True):
                    pieces.append(taken(batch.column(name), rows[which] - edges[number]))
        return columns

    def list_width(self) -> int | None:
        kind = self.schema.types[0]
        if not is_list(kind) or pa.types.is_nested(kind.value_type):
            return None
        first = self.read_rows(np.arange(min(self.shape[0], self.chunks[0], 1000))).column(0)
        widths = pc.list_value_length(first).unique().to_pylist()
        return widths[0] if len(widths) == 1 and (widths[0] or 0) > 1 else None

"""Saves rows of a table as Parquet, with the record of their draw in the schema's metadata."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dask_sampling.align.dimensions import Dimensions
from dask_sampling.choose.selection import Selection, cluster_numbers
from dask_sampling.display import Advance
from dask_sampling.errors import Argument, ArgumentError, Message
from dask_sampling.graph.dask_compat import block_bytes
from dask_sampling.graph.explain import report_of
from dask_sampling.interop.record import RECORD, record_of
from dask_sampling.interop.tables.base import DataTable
from dask_sampling.interop.tables.files import FileTable
from dask_sampling.plan.report import ReadPlan
from dask_sampling.plan.request import Shape
from dask_sampling.sources.arrow import import_arrow
from dask_sampling.storage.location import Location

ADDED = ("_row", "_weight")
_IN_ROWS = ("indices", "weights", "labels")
# The first block shows how large a row is.
_FIRST_ROWS = 1 << 12
# pyarrow stores the metadata in base64 too, and by default reads no string of over 100 MB.
_MOST_METADATA_BYTES = 70_000_000
_PAGE_BYTES = 64 << 10


@dataclass(frozen=True)
class SampledTable:
    """A table that a sample is saved from."""

    table: DataTable
    #: What the caller gave.
    given: object

    @property
    def files(self) -> Sequence[Location]:
        return self.table.locations or ()

    @property
    def dimensions(self) -> Dimensions:
        return self.table.dimensions()

    def require_fit(self, selection: Selection) -> None:
        self.table.checked_rows(selection)

    def unit(self) -> Shape | None:
        rows = self.table.decoded_rows()
        return (rows,) if rows else None

    def are_inputs_known(self, selection: Selection) -> bool:
        return self.table.locations is not None

    def plan(self, selection: Selection) -> ReadPlan:
        assert isinstance(self.table, FileTable)
        return report_of(self.table.plan(self.table.checked_rows(selection)), selection)

    def write(
        self, path: Path, selection: Selection, origin: Mapping[str, Any] | None, advance: Advance
    ) -> None:
        pa, record = import_arrow("Saving .parquet"), _as_json(selection, origin)
        import pyarrow.parquet as pq

        blocks = self._blocks(selection)
        first = next(blocks)
        schema = first.schema.with_metadata({**(first.schema.metadata or {}), RECORD: record})
        options = {"write_page_index": True, "write_page_checksum": True, "compression": "zstd"}
        try:
            with pq.ParquetWriter(path, schema, data_page_size=_PAGE_BYTES, **options) as writer:
                for block in itertools.chain([first], blocks):
                    writer.write_table(block)
                    advance(len(block) / max(len(selection), 1))
        except pa.ArrowNotImplementedError as error:
            raise ArgumentError(
                Message(f"Parquet cannot hold this table: {error}. Pass ", Argument("columns"), ".")
            ) from error

    def _blocks(self, selection: Selection) -> Iterator[Any]:
        """Yield the rows with the added columns. Types that are inferred need all rows at once."""
        rows, start = self.table.checked_rows(selection), 0
        step = _FIRST_ROWS if self.table.has_schema else max(len(rows), 1)
        while start < max(len(rows), 1):
            part = slice(start, start + step)
            block = _without_added(self.table.to_arrow(rows[part]))
            if isinstance(self.table, FileTable):
                for name, ids in self.table.unstored_ids(rows[part]).items():
                    block = block.append_column(name, [ids])
            for name, values in zip(ADDED, (rows, selection.weights), strict=True):
                block = block.append_column(name, [np.asarray(values[part])])
            yield block
            start, step = part.stop, max(block_bytes() * len(block) // max(block.nbytes, 1), 1)


def _without_added(block: Any) -> Any:
    """Drop the columns that an earlier saved sample has, which are not those of this draw."""
    found = [name for name in ADDED if name in block.schema.names]
    if found and RECORD.encode() not in (block.schema.metadata or {}):
        raise ArgumentError(
            Message(
                f"A saved sample adds the column {found[0]!r}, which the table has already. Rename "
                "it, or leave it out with ",
                Argument("columns"),
                ".",
            )
        )
    return block.drop_columns(found)


def _as_json(selection: Selection, origin: Mapping[str, Any] | None) -> str:
    record = record_of(selection, origin)
    kept = {name: each.tolist() for name, each in record.items() if name not in _IN_ROWS}
    kept["origin"] = json.loads(kept["origin"])
    kept["cluster_of_row"] = cluster_numbers(selection).tolist()
    text = json.dumps(kept, separators=(",", ":"))
    if len(text) > _MOST_METADATA_BYTES:
        raise ArgumentError(
            f"The record of this draw takes {len(text):,} bytes, and Parquet's readers accept "
            f"{_MOST_METADATA_BYTES:,}. Save the sample in parts."
        )
    return text

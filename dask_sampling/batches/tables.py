"""Rows of a table that were read ahead, held so that they can be cut up as an array's are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_sampling.libraries import is_pandas
from dask_sampling.plan.request import Ints
from dask_sampling.sources.arrow import joined_tables, taken


@dataclass(frozen=True)
class TableRows:
    """An Arrow or a pandas table."""

    table: Any

    def __getitem__(self, rows: Ints) -> TableRows:
        return TableRows(
            self.table.take(rows) if is_pandas(self.table) else taken(self.table, rows)
        )

    @classmethod
    def joined(cls, parts: Sequence[TableRows]) -> TableRows:
        tables = [part.table for part in parts]
        if not is_pandas(tables[0]):
            return cls(joined_tables(tables, tables[0].schema))
        from dask.dataframe.dispatch import concat

        return cls(concat(tables))

    @property
    def row_bytes(self) -> int:
        table = self.table
        size = table.memory_usage(deep=True).sum() if is_pandas(table) else table.nbytes
        return int(size // max(len(table), 1))

    @property
    def holds_objects(self) -> bool:
        return is_pandas(self.table) and np.dtype(object) in set(self.table.dtypes)


def unwrapped(block: Any) -> Any:
    return block.table if isinstance(block, TableRows) else block

"""Names that stand for whole arrays: the variables of xarray, and the members of a mapping."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import dask.array as da
import numpy as np

from dask_sampling.align.dimensions import Dimensions
from dask_sampling.align.rule import Pairing
from dask_sampling.errors import ArgumentError
from dask_sampling.graph.open import wrap_source
from dask_sampling.graph.recognise.xarray import is_in_memory
from dask_sampling.graph.sharing import unit_along
from dask_sampling.interop.mappings import Member, Members
from dask_sampling.interop.named.base import Named
from dask_sampling.interop.named.rows import NamedRows
from dask_sampling.interop.xarray import source_of_variable
from dask_sampling.labels.containers import ReadInBlocks, fills_of
from dask_sampling.labels.expression import Expression
from dask_sampling.labels.matching import matched_by_name
from dask_sampling.libraries import is_data_array
from dask_sampling.opening.remembered import remembered_rows
from dask_sampling.plan.request import Shape
from dask_sampling.tables.table import matches, position_of
from dask_sampling.tables.values import decoded, in_native_order


@dataclass(frozen=True)
class NamedVariables(Named):
    """A ``Dataset``, or a ``DataArray`` with its coordinates."""

    data: Any

    def titles(self) -> list[str]:
        return list(map(str, self._keys))

    @cached_property
    def _keys(self) -> list[Any]:
        return list(self.data.coords if is_data_array(self.data) else self.data.variables)

    def _variable(self, name: str) -> Any:
        data = self.data
        is_itself = is_data_array(data) and name == data.name and name not in self._keys
        found = data if is_itself else data[self._keys[position_of(name, self.titles(), "data")]]
        if is_data_array(data):
            found = found.transpose(*(dim for dim in data.dims if dim in found.dims))
        # xarray would load all of a variable that it opened without dask.
        return found if is_in_memory(found.variable) or found.chunks else found.chunk("auto")

    def _broadcast(self, names: Sequence[str]) -> list[Any]:
        import xarray as xr

        found = list(map(self._variable, names))
        dims = max(found, key=lambda each: each.ndim).dims
        return [each.transpose(*dims, ...) for each in xr.broadcast(*found)]

    def _like(self, first: Any, values: Any) -> Any:
        return type(first)(values, first.coords, first.dims)

    def labels(self, names: Sequence[str]) -> Any:
        if len(names) == 1:
            return self._variable(names[0])
        arrays = self._broadcast(names)
        return self._like(arrays[0], _records([a.data for a in arrays], [*map(fills_of, arrays)]))

    def mask(self, expression: Expression) -> Any:
        arrays = self._broadcast(list(expression.columns.values()))
        mask = _evaluated(expression, [each.data for each in arrays], [*map(fills_of, arrays)])
        return self._like(arrays[0], mask)

    def unit(self, labels: Dimensions) -> Shape | None:
        every = [self.data] if is_data_array(self.data) else self.data.variables.values()
        along = [each for each in every if set(labels.dims) <= set(each.dims)]
        if not along:
            raise ArgumentError(
                "share_chunks=True needs labels that name their dimensions. Pass a variable's "
                "name or a DataArray as labels, or give the chunk's shape."
            )
        largest = max(along, key=lambda each: each.size * each.dtype.itemsize)
        source = source_of_variable(getattr(largest, "variable", largest))
        return unit_along(source, tuple(map(largest.dims.index, labels.dims)))

    def all_rows(self) -> Dimensions:
        if len(self.data.dims) != 1:
            raise ArgumentError(
                f"labels is None, and data has the dimensions {tuple(self.data.dims)}, so there is "
                "no telling which are its rows. Pass a variable as p, or labels that are all alike."
            )
        return Dimensions.of_xarray(self.data, self.data.dims)

    def matched(self, labels: Any) -> Any:
        if not is_data_array(labels) or labels.ndim == 1:
            dims = getattr(labels, "dims", None) or [
                getattr(getattr(labels, "index", 0), "name", 0)
            ]
            dims = list(self.data.dims) if len(self.data.dims) == 1 else dims
            is_known = set(dims) <= set(self.data.dims)
            return (
                matched_by_name(labels, Dimensions.of_xarray(self.data, dims))
                if is_known
                else labels
            )
        for dim, index in labels.indexes.items():
            wanted = self.data.indexes.get(dim) if dim in labels.dims else None
            if wanted is not None and index.is_unique and not index.equals(wanted):
                labels = _reindexed(labels, dim, wanted)
        return labels

    def dimensions(self, labels: Dimensions) -> Dimensions | None:
        is_known = set(labels.dims) <= set(self.data.dims)
        return Dimensions.of_xarray(self.data, labels.dims) if is_known else None


def _reindexed(labels: Any, dim: Any, wanted: Any) -> Any:
    """Coordinates that mostly differ are of another grid, which the pairing rule then refuses."""
    found = wanted.isin(labels.indexes[dim])
    if 2 * found.sum() < min(len(wanted), labels.sizes[dim]):
        return labels
    gap = False if labels.dtype == bool else next(iter(fills_of(labels)), np.nan)
    return (
        labels.reindex({dim: wanted})
        if found.all()
        else labels.reindex({dim: wanted}, fill_value=gap)
    )


class NamedMembers(Named):
    """A mapping. A name is that of a member, or of a column in a member that is a table."""

    def __init__(self, data: Mapping[Any, Any], storage_options: Mapping[str, Any] | None) -> None:
        self._data, self._options, self._members = data, storage_options, dict[Any, Member]()

    def _member(self, key: Any) -> Member:
        if key not in self._members:
            self._members[key] = Member.opened(repr(key), self._data[key], self._options)
        return self._members[key]

    @cached_property
    def _owners(self) -> list[tuple[str, Any]]:
        """Each name, with the key of the member that it is or is a column of."""
        tables = [key for key in self._data if self._member(key).is_table]
        wide = [key for key in tables if getattr(self._data[key], "ndim", 2) == 2]
        own = [(str(key), key) for key in self._data if key not in wide]
        return own + [(title, key) for key in wide for title in self._member(key).content.titles()]

    def titles(self) -> list[str]:
        return [title for title, _ in self._owners]

    def _owner(self, name: str) -> Any:
        if name in self._data and not self._member(name).is_table:
            return name
        found = matches(name, self.titles()) or [position_of(name, self.titles(), "data")]
        if len(found) > 1:
            keys = " and ".join(repr(self._owners[at][1]) for at in found)
            raise ArgumentError(f"{name!r} could be that of {keys}. Pass the column itself.")
        return self._owners[found[0]][1]

    def _one_table(self, names: Sequence[str]) -> NamedRows | None:
        # Beside a table's columns, "index" stands for the names of its rows.
        columns = [name for name in names if name != "index" or name in self.titles()]
        key, *others = set(map(self._owner, columns)) or {self._owners[-1][1]}
        is_wide = self._member(key).is_table and getattr(self._data[key], "ndim", 2) == 2
        return NamedRows.of_table(self._member(key).content) if is_wide and not others else None

    def _arrays(self, names: Sequence[str]) -> tuple[list[Any], Dimensions]:
        """Return the values, once they are found to fit each other, and what their rows are."""
        arrays, pairing = [], Pairing()
        for name in names:
            member, given = self._member(key := self._owner(name)), self._data[key]
            pairing = pairing.plus(member.role, member.dimensions)
            if member.is_table:
                is_wide = getattr(given, "ndim", 2) == 2
                arrays.append(member.content.column(name if is_wide else 0).read())
            else:
                arrays.append(
                    given if isinstance(given, np.ndarray) else wrap_source(member.content)
                )
        rows = pairing.merged()
        return [array.reshape(rows.shape) for array in arrays], rows

    def labels(self, names: Sequence[str]) -> Any:
        if table := self._one_table(names):
            return table.labels(names)
        if len(names) == 1:
            member, given = self._member(key := self._owner(names[0])), self._data[key]
            return given if hasattr(given, "shape") else wrap_source(member.content)
        arrays, rows = self._arrays(names)
        return _described(_records(arrays, [*map(fills_of, arrays)]), rows)

    def mask(self, expression: Expression) -> Any:
        names = list(expression.columns.values())
        if table := self._one_table(names):
            return table.mask(expression)
        arrays, rows = self._arrays(names)
        return _described(_evaluated(expression, arrays, [*map(fills_of, arrays)]), rows)

    def unit(self, labels: Dimensions) -> Shape | None:
        members = list(map(self._member, self._data))
        arrays = [each for each in members if not each.is_table]
        if not arrays:
            return NamedRows.of_table(members[0].content).unit(labels)
        largest = max(arrays, key=lambda each: each.content.nbytes(each.content.shape))
        dims, shape = largest.dimensions.dims, largest.dimensions.shape
        if None not in labels.dims and set(labels.dims) <= set(dims):
            return unit_along(largest.content, tuple(map(dims.index, labels.dims)))
        count = len(labels.shape)
        for first in range(len(shape)):
            if shape[first : first + count] == labels.shape:
                return unit_along(largest.content, tuple(range(first, first + count)))
        raise ArgumentError(
            f"The labels have shape {labels.shape}, but {largest.role} has {shape}."
        )

    def all_rows(self) -> Dimensions:
        return next(iter(Members.opened(self._data, self._options).by_name.values())).sampled

    def matched(self, labels: Any) -> Any:
        is_labelled = hasattr(labels, "index") or hasattr(labels, "dims") or remembered_rows(labels)
        for key in self._data if is_labelled and hasattr(labels, "shape") else ():
            found = matched_by_name(labels, self._member(key).dimensions.along([0]))
            if found is not labels:
                return found
        return labels


def _described(values: Any, rows: Dimensions) -> Any:
    is_held = isinstance(values, np.ndarray) and values.ndim == 1
    return ReadInBlocks.held(values, rows) if is_held else values


def _blockwise(function: Callable[..., Any], arrays: Sequence[Any], dtype: Any) -> Any:
    if all(isinstance(each, np.ndarray) for each in arrays):
        return function(*arrays)
    chunks = next(each.chunks for each in arrays if not isinstance(each, np.ndarray))
    alike = (da.asanyarray(each).rechunk(chunks) for each in arrays)
    return da.map_blocks(function, *alike, dtype=dtype, meta=np.empty((0,) * len(chunks), dtype))


def _records(arrays: Sequence[Any], fills: Sequence[tuple[Any, ...]]) -> Any:
    """Return the combinations of several arrays of labels."""
    kinds = [object if own else each.dtype for each, own in zip(arrays, fills, strict=True)]
    dtype = np.dtype([(f"f{at}", kind) for at, kind in enumerate(kinds)])
    return _blockwise(partial(_as_records, dtype, fills), arrays, dtype)


def _as_records(dtype: np.dtype, fills: Sequence[tuple[Any, ...]], *blocks: Any) -> np.ndarray:
    records = np.empty(blocks[0].shape, dtype)
    for name, block, own in zip(dtype.names or (), blocks, fills, strict=True):
        records[name] = np.where(np.isin(block, own), None, block) if own else block
    return records


def _evaluated(
    expression: Expression, arrays: Sequence[Any], fills: Sequence[tuple[Any, ...]]
) -> Any:
    arrays = arrays if expression.is_row_by_row else list(map(np.asanyarray, arrays))
    return _blockwise(partial(_mask_of_blocks, expression, fills), arrays, bool)


def _mask_of_blocks(expression: Expression, fills: Sequence[tuple[Any, ...]], *blocks: Any) -> Any:
    columns = [in_native_order(decoded(block.ravel())) for block in blocks]
    masked = [
        np.ma.masked_where(np.isin(values, own), values) if own else values
        for values, own in zip(columns, fills, strict=True)
    ]
    return expression.evaluate(*masked).reshape(blocks[0].shape)

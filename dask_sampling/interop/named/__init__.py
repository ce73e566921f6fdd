"""Turns the names and expressions among a draw's arguments into the columns that they mean."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from dask_sampling.choose.design import Design
from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError, ArgumentTypeError
from dask_sampling.graph.recognise import source_of
from dask_sampling.interop.anndata import NotAnnData, is_anndata_group, open_parts
from dask_sampling.interop.named.arrays import NamedMembers, NamedVariables
from dask_sampling.interop.named.base import Named
from dask_sampling.interop.named.rows import NamedRows
from dask_sampling.interop.tables import open_table
from dask_sampling.interop.tables.base import DataTable
from dask_sampling.labels.containers import ReadInBlocks, as_meant, one_cluster, shape_of
from dask_sampling.labels.expression import Expression
from dask_sampling.labels.population import Labelled, dimensions_of_labels
from dask_sampling.libraries import is_anndata, is_instance, is_pandas

_MOST_NAMES = 64


def open_named(data: Any, storage_options: Mapping[str, Any] | None = None) -> Named:
    """Open anything that `subset` accepts."""
    if is_instance(data, "xarray", "DataArray", "Dataset"):
        return NamedVariables(data)
    if (table := open_table(data, storage_options)) is not None:
        return NamedRows.of_table(table)
    is_path = isinstance(data, str | os.PathLike | list | tuple)
    if is_path or is_anndata(data) or is_anndata_group(data):
        try:
            return NamedRows.of_cells(open_parts(data, storage_options, only_matrices=True))
        except NotAnnData as error:
            raise ArgumentError(
                f"{error} Nor is it a Parquet or Arrow table, so it cannot be data. Read its "
                "labels with read_labels."
            ) from None
    if isinstance(data, Mapping):
        return NamedMembers(data, storage_options)
    raise ArgumentTypeError(
        f"data must be a table, an AnnData, an xarray object or a mapping, not "
        f"{type(data).__name__}."
    )


@dataclass(frozen=True)
class Arguments:
    """The arguments of a draw that may be names in ``data``, with the names looked up."""

    labels: Any
    design: Design
    groups: Any = None
    data: Named | None = None

    @classmethod
    def of(
        cls,
        labels: Any,
        design: Design,
        data: Any,
        storage_options: Mapping[str, Any] | None,
        groups: Any = None,
    ) -> Arguments:
        if data is None:
            if storage_options is not None:
                raise ArgumentError("storage_options is for the URL of data, which was not given.")
            return cls(labels, design, groups)
        named = data if isinstance(data, Named) else open_named(data, storage_options)
        found = cls(as_meant(labels), design, groups, named)._matched()._looked_up()
        if labels is None:
            rows = (
                named.all_rows() if found.design.p is None else dimensions_of_labels(found.design.p)
            )
            found = replace(found, labels=one_cluster(found.design.p, rows))
        if design.shares_own_chunks:
            unit = named.unit(dimensions_of_labels(found.labels))
            return replace(found, design=replace(found.design, share_chunks=unit))
        return found

    @classmethod
    def in_first(cls, darr: Any, labels: Any, design: Design) -> Arguments:
        """Look up names among the columns of what is sampled, or of the files behind it."""
        given = labels, design.where, design.p
        if not (_may_be_names(labels) or any(isinstance(each, str) for each in given)):
            return cls(labels, design)
        first = darr[0] if isinstance(darr, list | tuple) and darr else darr
        is_xarray = is_instance(darr, "xarray", "DataArray", "Dataset")
        if is_xarray or is_anndata(first) or isinstance(darr, Mapping | DataTable):
            named = open_named(darr)
        elif not (named := NamedRows.behind(source_of(darr))).titles():
            return cls(labels, design)
        return cls(labels, design, None, named)._looked_up()

    def _names(self, given: Any) -> list[str] | None:
        """Tell names from labels. A short list of text could be either."""
        assert self.data is not None
        if isinstance(given, str):
            return [given]
        if not _may_be_names(given):
            return None
        rows = self.data.dimensions(dimensions_of_labels(given))
        are_known = set(given) <= set(self.data.titles()) and len(set(given)) == len(given)
        is_too_short = rows is not None and rows.shape != (len(given),)
        return (
            list(given) if are_known or (is_too_short and len(set(given)) == len(given)) else None
        )

    def _looked_up(self) -> Arguments:
        assert self.data is not None
        data, design = self.data, self.design
        labels, groups = (
            data.labels(names) if (names := self._names(given)) else given
            for given in (self.labels, self.groups)
        )
        if isinstance(design.where, str):
            design = replace(design, where=data.mask(Expression.parse(design.where)))
        if isinstance(design.p, str):
            design = replace(design, p=data.labels([design.p]))
        return Arguments(labels, design, groups, data)

    def _matched(self) -> Arguments:
        assert self.data is not None
        given = {"labels": self.labels, "groups": self.groups, "where": self.design.where}
        given |= {"p": self.design.p}
        given |= {"exclude": self.design.exclude} if is_pandas(self.design.exclude) else {}
        found = {role: self.data.matched(each) for role, each in given.items()}
        for role, each in given.items() if found["labels"] is not self.labels else ():
            if _is_bare(each) and shape_of(each, role) == shape_of(self.labels, "labels"):
                raise ArgumentError(
                    f"The labels are matched to the data by name, but {role} names no rows, so it "
                    "could be in the order of either. Give it the same index, or name a column."
                )
        exclude = found.get("exclude", self.design.exclude)
        design = replace(self.design, where=found["where"], p=found["p"], exclude=exclude)
        return Arguments(found["labels"], design, found["groups"], self.data)

    def labelled(self) -> Labelled:
        """Check the labels against their masks and against the data."""
        labelled = Labelled.of(self.labels, self.design)
        if self.data is None or isinstance(self.labels, ReadInBlocks):
            return labelled
        rows = self.data.dimensions(dimensions_of_labels(labelled.labels))
        return replace(labelled, pairing=labelled.pairing.plus("data", rows)) if rows else labelled


def _may_be_names(given: Any) -> bool:
    is_short = isinstance(given, list | tuple) and 0 < len(given) <= _MOST_NAMES
    return is_short and all(isinstance(each, str) for each in given)


def _is_bare(given: Any) -> bool:
    """Tell an array or a list that says nothing of its rows."""
    if given is None or isinstance(given, str | Selection | Mapping):
        return False
    if isinstance(given, list | tuple) and any(isinstance(each, Selection) for each in given):
        return False
    axes = dimensions_of_labels(given).axes
    return not any(axis.tells_rows_apart or (axis.table and not axis.coords) for axis in axes)

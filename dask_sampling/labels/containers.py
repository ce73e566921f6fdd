"""Labels and masks as people hold them, turned into something with a shape that can be sliced."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any, ClassVar

import dask.array as da
import numpy as np

from dask_sampling.align.dimensions import Dimensions
from dask_sampling.align.rule import Pairing
from dask_sampling.choose.selection import Selection
from dask_sampling.errors import ArgumentError, ArgumentTypeError, import_extra
from dask_sampling.graph.dask_compat import is_dask_array
from dask_sampling.graph.general import computed_parts
from dask_sampling.graph.origins import meaning_behind
from dask_sampling.graph.recognise import source_of
from dask_sampling.libraries import is_data_array, is_instance, is_pandas
from dask_sampling.plan.limits import MOST_LABELS
from dask_sampling.sources.source import ArraySource
from dask_sampling.tables.frames import coded_arrow, coded_pandas
from dask_sampling.tables.meaning import fill_values, meaning_in, refuse_masked_labels

_COLUMN_LIBRARIES = ("pandas", "pyarrow", "polars")


@dataclass(frozen=True, eq=False)
class ReadInBlocks:
    """Labels or a mask along one axis, of which ``read`` gives a range of rows when it is asked."""

    read: Callable[[slice], Any]
    dimensions: Dimensions
    chunks: tuple[int] = (1,)
    is_thread_safe: bool = False
    #: Only its size matters, as that sets the length of a block.
    dtype: ClassVar[np.dtype] = np.dtype(np.int32)

    @classmethod
    def held(cls, values: Any, dimensions: Dimensions) -> ReadInBlocks:
        """Give values that are in memory the rows of something else."""
        return cls(lambda rows: values[rows,], dimensions, is_thread_safe=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.dimensions.shape

    def __getitem__(self, region: tuple[slice]) -> Any:
        return self.read(*region)


def sliceable(labels: Any, argument: str) -> Any:
    """Return a NumPy, dask or on-disk array, or ``Coded`` labels. No file is read."""
    array = _unwrap(labels, argument)
    shape = _known_shape(array, argument)
    if not shape:
        raise _not_an_array(labels, argument)
    return array


def as_meant(labels: Any, argument: str = "labels") -> Any:
    """Return an iterator as a list, which can be read twice, and a list of columns as a table."""
    labels = list(labels) if isinstance(labels, Iterator) else labels
    ends = [*labels[:8], *labels[-8:]] if isinstance(labels, list | tuple) else []
    if not any(_library(each) in _COLUMN_LIBRARIES and hasattr(each, "__len__") for each in ends):
        return labels
    lengths = {shape_of(column, argument) for column in labels}
    if len(lengths) > 1 or len(min(lengths)) > 1:
        raise ArgumentError(
            f"{argument} is a list of columns, which need one length, but their shapes are "
            f"{sorted(lengths)}."
        )
    pairing = Pairing()
    for number, column in enumerate(labels):
        pairing = pairing.plus(f"{argument}[{number}]", Dimensions.of(column, min(lengths)))
    pd = import_extra("pandas", extra="pandas", purpose="A list of label columns")
    columns = [each.array if is_pandas(each) else pd.array(each) for each in labels]
    names = pairing.merged().axes[0].coords
    return pd.DataFrame(dict(enumerate(columns)), index=names and names.values)


def one_cluster(p: Any, data: Dimensions | None) -> Any:
    """Return labels that are all 0, for the rows of the weights, or else for those of the data."""
    if is_data_array(p):
        return p.copy(data=one_cluster(p.data, None)).drop_attrs(deep=False)
    if is_dask_array(p) and stored_source_of(p) is None:
        return da.zeros(_known_shape(p, "p"), chunks=p.chunks, dtype=np.int8)
    if p is None and data is None:
        raise ArgumentTypeError("labels is None, so p or data must say how many rows there are.")
    zeros = np.broadcast_to(np.int8(0), data.shape if data and p is None else shape_of(p, "p"))
    is_named = data is not None and data.shape == zeros.shape == zeros.shape[:1]
    return ReadInBlocks.held(zeros, data) if data and is_named else zeros


def shape_of(labels: Any, argument: str) -> tuple[int, ...]:
    """Return ``sliceable(labels).shape``, without coding a table's columns."""
    if _library(labels) in _COLUMN_LIBRARIES and hasattr(labels, "__len__"):
        return (len(labels),)
    return tuple(map(int, sliceable(labels, argument).shape))


def aligned(other: Any, shape: tuple[int, ...], argument: str) -> Any:
    """Return ``where`` or ``groups`` as a sliceable array of the labels' ``shape``."""
    array = sliceable(other, argument)
    found = tuple(array.shape)
    if found == shape:
        return array
    if [n for n in found if n != 1] != [n for n in shape if n != 1]:
        raise ArgumentError(
            f"{argument} has shape {found}, but labels has shape {shape}. "
            "It needs one entry for each label."
        )
    squeezed = array[tuple(0 if length == 1 else slice(None) for length in found)]
    return squeezed[tuple(None if length == 1 else slice(None) for length in shape)]


def is_stored_array(array: Any) -> bool:
    return is_instance(array, "h5py", "Dataset") or is_instance(array, "zarr", "Array")


def stored_source_of(labels: Any) -> ArraySource | None:
    """Return the source of labels that are an array in a file, just as it is stored there."""
    if not (is_stored_array(labels) or is_dask_array(labels)):
        return None
    source = source_of(sliceable(labels, "labels"))
    is_plain = not (computed_parts(source) or source.sparse or source.annotations)
    leaves = source.leaves() if is_plain else ()
    return (
        source
        if is_plain and all(not leaf.in_process() and leaf.locations() for leaf in leaves)
        else None
    )


def fills_of(labels: Any) -> tuple[Any, ...]:
    """Return the values that a ``DataArray``, or the file behind an array, declares missing."""
    if is_data_array(labels) or is_instance(labels, "h5py", "Dataset"):
        return fill_values(meaning_in(labels.attrs))
    is_stored = is_dask_array(labels) or is_instance(labels, "zarr", "Array")
    if not (is_stored and labels.ndim and labels.size > 0):
        return ()
    meaning = meaning_behind(source := source_of(labels), 0, np.zeros(1, np.int64))
    refuse_masked_labels(source)
    return fill_values(meaning)


def _library(value: object) -> str:
    """Name the package that a container comes from, without importing any."""
    packages = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    known = ("pandas", "pyarrow", "polars", "xarray", "scipy")
    return next((package for package in packages if package in known), "")


def _unwrap(labels: Any, argument: str) -> Any:
    library = _library(labels)
    if library == "xarray" and hasattr(labels, "variable"):
        return _unwrap(labels.data, argument)
    if library == "pandas":
        return coded_pandas(labels, argument)
    if library in ("pyarrow", "polars"):
        return coded_arrow(labels.to_arrow() if library == "polars" else labels, argument)
    if library or isinstance(labels, str | bytes | os.PathLike | Mapping | Set):
        raise _not_an_array(labels, argument)
    return _from_array(labels, argument)


def _from_array(labels: Any, argument: str) -> Any:
    if hasattr(labels, "to_dask_array"):
        return _from_dask_column(labels, argument)
    is_array = isinstance(getattr(labels, "dtype", None), np.dtype) and hasattr(labels, "shape")
    if is_array and not isinstance(labels, np.matrix | Selection):
        return labels
    if hasattr(labels, "__array__"):
        return np.asarray(labels)
    if not isinstance(labels, Iterable):
        raise _not_an_array(labels, argument)
    return _from_list(list(labels), argument)


def _from_dask_column(column: Any, argument: str) -> Any:
    if column.ndim > 1:
        raise ArgumentTypeError(
            f"{argument} is a dask DataFrame. Pass one column, or compute() the columns first."
        )
    if da.array_expr_enabled():  # dask then makes no array of a column
        return coded_pandas(column.compute(), argument)
    # dask may merge partitions as it optimises, after it has counted their rows.
    column = column.optimize()
    if isinstance(column.dtype, np.dtype):
        return column.to_dask_array(lengths=True)
    # As objects, integers beside a missing one are not rounded to floats.
    objects = column.map_partitions(_as_objects, meta=np.empty(0, object))
    return objects.compute_chunk_sizes()


def _as_objects(part: Any) -> Any:
    return part.astype(object).to_numpy(na_value=None)


def _from_list(labels: list[Any], argument: str) -> Any:
    if labels and isinstance(labels[0], str | bytes | tuple):
        return np.fromiter(labels, object, len(labels))
    try:
        array = np.asarray(labels)
    except ValueError as error:
        if not isinstance(labels[0], list | np.ndarray):
            return np.fromiter(labels, object, len(labels))
        raise ArgumentError(f"{argument} has rows of different lengths.") from error
    # NumPy would turn a NaN among strings into "nan", and round huge ints among floats.
    lossy = array.dtype.kind in "SU" or (array.dtype.kind == "f" and (abs(array) >= 2**53).any())
    return np.array(labels, object) if lossy else array


def _known_shape(array: Any, argument: str) -> tuple[int, ...]:
    shape = tuple(array.shape or ())
    if any(length != length for length in shape):
        raise ArgumentError(
            f"{argument} has unknown chunk sizes, so its rows have no positions. "
            f"Call {argument}.compute_chunk_sizes() first."
        )
    if math.prod(shape) > MOST_LABELS:
        raise ArgumentError(f"{argument} has shape {shape}, past the limit of 10**13 labels.")
    return shape


def _not_an_array(labels: object, argument: str) -> ArgumentTypeError:
    if isinstance(labels, str | os.PathLike):
        advice = (
            "For a column's name or an expression, pass the table as data=. To read a file, use "
            "read_labels(source, column)."
        )
    elif _library(labels) == "scipy":
        advice = "If its columns are one-hot classes, pass its argmax(axis=1)."
    else:
        advice = "Pass a list, an array or a column."
    return ArgumentTypeError(
        f"{argument} must have one entry for each row, but is a {type(labels).__name__}. {advice}"
    )

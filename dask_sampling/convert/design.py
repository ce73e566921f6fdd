"""Decides from the options how each array is stored: its type, fill value, chunks and more."""

from __future__ import annotations

import base64
import operator
import struct
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import h5py
import numcodecs
import numpy as np
from numcodecs.abc import Codec

from dask_sampling.convert import elements, plan
from dask_sampling.convert.contents import Contents
from dask_sampling.convert.inventory import FILL, FoundArray
from dask_sampling.convert.report import Note
from dask_sampling.errors import (
    Argument,
    ArgumentError,
    ArgumentTypeError,
    Message,
    UnknownNameError,
    list_nearest,
)
from dask_sampling.formats import anndata
from dask_sampling.plan.request import Ints, Shape
from dask_sampling.storage.location import Location, checked_options
from dask_sampling.write.zarr_metadata import (
    COMPRESSORS,
    SHUFFLES,
    ArrayFormat,
    Chunking,
    Json,
    array_documents,
)

Layout = Literal["sampling", "keep"]
#: A number of whole rows, or a length for each axis, in which -1 is the whole axis.
Size = int | Sequence[int]
Sizes = Size | Mapping[str, Size] | None
_WHOLE_AXIS = -1
_FORMAT_3 = Argument("zarr_format", "3")
_LOSSLESS = ("blosc", "zstd", "gzip", "crc32c", "zlib", "lz4", "bz2", "lzma")
_MISSING = "missing_value"


@dataclass(frozen=True)
class Override:
    """The ``chunks`` or the ``shards`` argument."""

    name: str
    everywhere: int | Shape | None
    by_path: Mapping[str, int | Shape]

    @classmethod
    def parse(cls, name: str, given: Sizes) -> Override:
        if isinstance(given, Mapping):
            sizes = {str(path).strip("/"): _size(name, size) for path, size in given.items()}
            return cls(name, None, sizes)
        return cls(name, None if given is None else _size(name, given), {})

    def check_applies(self, shapes: Mapping[str, Shape]) -> None:
        """Refuse an override that applies to no array."""
        for path, size in self.by_path.items():
            if path not in shapes:
                raise UnknownNameError(
                    f"{self.name} names {path!r}, which is not among the arrays being copied: "
                    f"{list_nearest(path, shapes)}."
                )
            self._check_axes(size, [shapes[path]], repr(path))
        self._check_axes(self.everywhere, list(shapes.values()), "any array being copied")

    def for_array(self, path: str, shape: Shape, multiple: Shape | None = None) -> Shape | None:
        """Return the lengths asked for. A whole axis is rounded up to ``multiple``."""
        size = self.by_path.get(path, self.everywhere)
        if isinstance(size, int):
            size = (size, *[_WHOLE_AXIS] * (len(shape) - 1))
        if size is None or len(size) != len(shape):
            return None
        return tuple(
            max(1, -(-length // step)) * step if asked == _WHOLE_AXIS else asked
            for asked, length, step in zip(size, shape, multiple or [1] * len(shape), strict=True)
        )

    def _check_axes(self, size: int | Shape | None, shapes: list[Shape], which: str) -> None:
        if isinstance(size, tuple) and all(len(shape) != len(size) for shape in shapes):
            raise ArgumentError(
                f"{self.name}={size} has {len(size)} axes, which does not fit {which}. Give one "
                "length for each axis, or a number of rows."
            )


@dataclass(frozen=True)
class ConversionOptions:
    """The arguments that decide what is stored."""

    layout: Layout
    chunks: Override
    shards: Override
    compressors: tuple[Json, ...]
    zarr_format: int

    @classmethod
    def parse(
        cls, layout: Layout, chunks: Sizes, shards: Sizes, compressors: object, zarr_format: int
    ) -> ConversionOptions:
        if layout not in ("sampling", "keep"):
            raise ArgumentError(f"layout must be 'sampling' or 'keep', not {layout!r}.")
        if zarr_format not in (2, 3):
            raise ArgumentError(f"zarr_format must be 2 or 3, not {zarr_format!r}.")
        if zarr_format == 2 and shards is not None:
            raise ArgumentError(
                Message("Zarr format 2 has no shards. Drop shards, or pass ", _FORMAT_3, ".")
            )
        return cls(
            layout,
            Override.parse("chunks", chunks),
            Override.parse("shards", shards),
            _parse_compressors(compressors, zarr_format),
            int(zarr_format),
        )

    def chunking(self, path: str, dtype: np.dtype, itemsize: int, source: Contents) -> Chunking:
        """Return how to store an array."""
        shape, source_chunks = source.values.shape, source.chunks
        # zarr 3.1 cannot read compound or opaque items from a shard.
        can_shard = self.zarr_format == 3 and dtype.kind != "V"
        sharded = can_shard and self.layout == "sampling"
        chunks = self.chunks.for_array(path, shape)
        kept_shards = None
        if chunks is None and self.layout == "keep":
            chunks, kept_shards = source_chunks, source.shards
        shards = (self.shards.for_array(path, shape, chunks) or kept_shards) if can_shard else None
        if chunks is None:
            nbytes = plan.INNER_CHUNK_BYTES if sharded or shards else plan.FILE_CHUNK_BYTES
            chunks = plan.row_chunks(shape, itemsize, nbytes)
            chunks = plan.dividing(chunks, shards) if shards else chunks
        if shards and any(map(operator.mod, shards, chunks)):
            raise ArgumentError(
                f"The shards {shards} of {path or 'the array'!r} are no multiple of its chunks "
                f"{chunks}. Change shards or chunks."
            )
        chunking = plan.clipped(shape, chunks, shards or None)
        if shards or not sharded:
            return chunking
        aligned_to = source_chunks or (1,) * len(shape)
        return Chunking(
            shape, chunking.chunks, plan.shards_around(shape, chunking.chunks, itemsize, aligned_to)
        )


def _size(name: str, given: Any) -> int | Shape:
    many = isinstance(given, list | tuple)
    items = given if many else [given]
    if any(isinstance(item, bool) or not hasattr(item, "__index__") for item in items):
        raise ArgumentTypeError(
            f"{name} must be a number of rows, a tuple of whole numbers, or a mapping from an "
            f"array's path to either, not {given!r}."
        )
    lengths = tuple(map(operator.index, items))
    if any(length < 1 and length != _WHOLE_AXIS for length in lengths):
        raise ArgumentError(f"{name}={given!r} must be positive, or -1 for a whole axis.")
    return lengths if many else lengths[0]


def share_out(
    given: Mapping[str, Any] | None, source: Location | None, target: Location
) -> tuple[Location | None, Location]:
    """Return the source and the target, each with the ``storage_options`` that are meant for it."""
    options = checked_options(given)
    kinds = [end.protocols[-1] if end and end.remote else None for end in (source, target)]
    shares: list[Any] = [options, options]
    if set(options) <= {"source", "target"}:
        shares = [options.get("source"), options.get("target")]
    elif None not in kinds and kinds[0] != kinds[1]:
        # One server's keys must not be sent to another.
        grouped = set(options) <= set(kinds)
        shares = [options.get(str(kind)) for kind in kinds] if grouped else [None, options]
    own = checked_options(shares[0])
    # An open store keeps its own options, unless it is given others.
    if source and source.remote and shares[0] is not None:
        source = replace(source, options=own)
    return source, Location.of(target.url, shares[1])


def _parse_compressors(compressors: object, zarr_format: int) -> tuple[Json, ...]:
    """Return the numcodecs configuration of each compressor, and in format 3 of a checksum."""
    given = compressors if isinstance(compressors, list | tuple) else [compressors]
    configs = [config for item in given if item is not None for config in _configs(item)]
    if zarr_format == 2 and len(configs) > 1:
        raise ArgumentError(
            Message("Zarr format 2 holds one compressor. Pass one, or ", _FORMAT_3, ".")
        )
    if zarr_format == 3 and all(config["id"] != "crc32c" for config in configs):
        configs.append({"id": "crc32c"})
    return tuple(configs)


def _configs(item: Any) -> list[Json]:
    try:
        configs = COMPRESSORS[item] if isinstance(item, str) else [_numcodecs_form(item)]
        return [_checked(config) for config in configs]
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"compressors={item!r} cannot be used. Pass one of "
            f"{', '.join(map(repr, COMPRESSORS))}, or a zarr or numcodecs codec among "
            f"{', '.join(_LOSSLESS)} with valid settings."
        ) from error


def _numcodecs_form(item: Any) -> Json:
    if isinstance(item, Codec):
        return dict(item.get_config())
    described = item if isinstance(item, Mapping) else item.to_dict()
    if "id" in described:
        return dict(described)
    config = {"id": described["name"].removeprefix("numcodecs.")}
    config |= described.get("configuration", {})
    if config.get("shuffle") in SHUFFLES:
        config["shuffle"] = SHUFFLES.index(config["shuffle"])
    return config


def _checked(config: Json) -> Json:
    """Try the codec, and return its configuration with the defaults filled in."""
    if config["id"] not in _LOSSLESS or config.get("location") == "start":
        raise ValueError(config["id"])
    codec = numcodecs.get_codec(config)
    codec.encode(bytes(256))
    return {key: value for key, value in codec.get_config().items() if key != "typesize"}


@dataclass(frozen=True)
class ArrayDesign:
    """How one array will be stored."""

    array: FoundArray
    form: ArrayFormat
    #: About how much memory an item takes.
    itemsize: int
    documents: Json
    #: The grid position of each chunk or shard to write, one in each row, or ``None`` for all.
    objects: Ints | None
    changed: list[Note]


def strings_to_measure(array: FoundArray) -> list[str | None]:
    """Return the fields whose values decide the stored type."""
    dtype = array.contents.values.dtype
    if dtype.kind == "S" and array.may_be_text and anndata.is_marked_as_text(array.attributes):
        return [None]
    return elements.string_fields(dtype)


def design(
    array: FoundArray, measures: elements.Measures, options: ConversionOptions
) -> ArrayDesign:
    contents, values = array.contents, array.contents.values
    keeps_bytes = values.dtype == object and not array.may_be_text
    if keeps_bytes:
        measures = {None: replace(measures[None], are_utf8=False)}
    dtype = elements.stored_dtype(values.dtype, measures)
    itemsize = elements.bytes_in_memory(dtype, measures)
    chunking = options.chunking(array.path, dtype, itemsize, contents)
    unwritten = elements.converted(contents.fill, dtype)
    blank = elements.converted(elements.blank(values.dtype), dtype)
    mask = _mask(array.attributes.get(FILL), dtype)
    fill: np.ndarray | None = _plain_nan(unwritten)
    # xarray reads format 2's fill value as "missing", so it is set only where it means that.
    is_not_a_mask = array.follows_cf or dtype.kind == "V" or elements.identical(unwritten, blank)
    if options.zarr_format == 2 and (is_not_a_mask or mask is not None):
        fill = mask
    absent = blank if fill is None and _reads_as_blank(dtype) else fill
    objects = None
    if absent is not None and elements.identical(absent, unwritten):
        objects = contents.objects_written(chunking)
    form = ArrayFormat(options.zarr_format, chunking, dtype, fill, options.compressors)
    attributes, changes = _attributes(array, form, mask)
    changes += [] if keeps_bytes else _changes_of_type(measures)
    notes = [Note(array.origin, change) for change in changes]
    documents = array_documents(form, attributes, array.dimensions)
    return ArrayDesign(array, form, itemsize, documents, objects, notes)


def _reads_as_blank(dtype: np.dtype) -> bool:
    """Tell whether zarr reads a null fill value as zeros. Times get NaT, and text fields "0"."""
    if dtype.names:
        return all(dtype[name].kind in "biufc" for name in dtype.names)
    return dtype.kind not in "mM"


def _mask(attribute: Any, dtype: np.dtype) -> np.ndarray | None:
    """Return the ``_FillValue`` attribute in the array's dtype, or ``None`` if it does not fit."""
    if dtype.kind in "ST":
        return _text_mask(attribute, dtype) if isinstance(attribute, str) else None
    if dtype.kind not in "biufc" or attribute is None:
        return None
    try:
        numbers = [float(part) if isinstance(part, str) else part for part in np.ravel(attribute)]
        (number,) = [complex(*numbers)] if dtype.kind == "c" else numbers
        with warnings.catch_warnings(action="ignore"):
            mask = np.array(number).astype(dtype)
    except (TypeError, ValueError, OverflowError):
        return None
    return mask if dtype.kind in "fc" or mask == number else None


def _text_mask(text: str, dtype: np.dtype) -> np.ndarray | None:
    if dtype.kind == "T":
        return np.array(text, object)
    # The attribute's bytes were decoded as UTF-8, or else as Latin-1.
    for encoding in ("utf-8", "latin-1"):
        with suppress(UnicodeEncodeError):
            if len(encoded := text.encode(encoding)) <= dtype.itemsize:
                return np.array(encoded, dtype)
    return None


def _plain_nan(fill: np.ndarray) -> np.ndarray:
    """Replace any NaN by the standard one, as the metadata cannot record a NaN's bits."""
    fill = fill.copy()
    if fill.dtype.kind in "fc":
        parts = fill.reshape(1).view(fill.real.dtype)
        parts[np.isnan(parts)] = np.nan
    return fill


def _attributes(
    array: FoundArray, form: ArrayFormat, mask: np.ndarray | None
) -> tuple[Json, list[str]]:
    attributes, changes = dict(array.attributes), []
    if FILL in attributes and form.zarr_format == 3 and (array.follows_cf or array.may_be_text):
        if mask is not None and form.dtype.kind not in "ST":
            attributes[FILL] = _xarray_fill(mask)
        elif mask is not None and form.dtype.kind == "T":
            # xarray refuses a _FillValue of text in format 3, but also masks by missing_value.
            fill, others = attributes.pop(FILL), attributes.get(_MISSING, [])
            marks = [fill, *(mark for mark in np.ravel(others).tolist() if mark != fill)]
            attributes[_MISSING] = marks if len(marks) > 1 else fill
            changes.append(f"xarray would refuse its {FILL}, so that is named {_MISSING}")
        else:
            attributes[f"hdf5{FILL}"] = attributes.pop(FILL)
            changes.append(f"xarray would refuse its {FILL}, so that is named hdf5{FILL}")
            changes[-1] += "" if mask is None else " and masks nothing. Format 2 would keep it"
    if members := _enum_members(array.contents.values.dtype):
        attributes.setdefault("hdf5_enum", members)
    return attributes, changes


def _enum_members(dtype: np.dtype) -> Json:
    if dtype.names:
        return {name: found for name in dtype.names if (found := _enum_members(dtype[name]))}
    members = h5py.check_enum_dtype(dtype) or {}
    return {str(name): int(number) for name, number in members.items()}


def _changes_of_type(measures: elements.Measures) -> list[str]:
    if None in measures:
        return [] if measures[None].are_utf8 else ["its strings are no UTF-8, so they stay bytes"]
    return ["the strings in its fields have a fixed length, that of the longest"] * bool(measures)


def _xarray_fill(fill: np.ndarray) -> Any:
    """Return a numeric ``_FillValue`` attribute in the form that xarray demands of format 3."""

    def packed(number: float) -> str:
        return base64.standard_b64encode(struct.pack("<d", number)).decode()

    item = fill.item()
    if fill.dtype.kind == "c":
        return [packed(item.real), packed(item.imag)]
    return packed(item) if fill.dtype.kind == "f" else item

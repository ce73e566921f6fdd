"""TIFF, BigTIFF, GeoTIFF and OME-TIFF: tifffile finds and decodes the tiles that we fetch."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, cast

import imagecodecs
import numpy as np
import tifffile

from dask_sampling.align.dimensions import Dimensions
from dask_sampling.align.georeference import Georeference
from dask_sampling.codecs.decoders import NotOnAllowList, Runs
from dask_sampling.errors import FormatError, SamplingError
from dask_sampling.formats.node import LoneArray, Node
from dask_sampling.formats.registry import address_of
from dask_sampling.formats.tiff.geokeys import georeference_of
from dask_sampling.plan.grid import Grid
from dask_sampling.plan.layout import ChunkLayout
from dask_sampling.plan.limits import MOST_DECODED_BYTES, check_declared
from dask_sampling.plan.request import Ints, Request, Shape, run_bounds
from dask_sampling.sources.chunked import read_chunked
from dask_sampling.sources.flat import FlatArray
from dask_sampling.sources.library import Slicer
from dask_sampling.sources.source import ArraySource
from dask_sampling.sources.stored import StoredSource
from dask_sampling.storage.cache import IndexCache
from dask_sampling.storage.extents import Extents, batches, gather
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Bytes, Reader
from dask_sampling.storage.stream import ReaderStream

_NODATA, _GDAL_METADATA = 42113, 42112
_TILES: IndexCache[_Tiles] = IndexCache(64)


def open_root(reader: Reader) -> AbstractContextManager[Node]:
    with _opened(reader) as images:
        found = {
            path: _Image.of(reader, path, *each, has_mask="mask" in images)
            for path, each in images.items()
        }
        firsts = [path for path, (image, full) in images.items() if image is full or path == "mask"]
    return nullcontext(_Images(reader.location, found, firsts) if len(found) > 1 else found[""])


def write_example(path: os.PathLike[str], values: np.ndarray, chunks: Shape) -> None:
    if values.ndim == 1:
        tifffile.imwrite(path, values)
    else:
        tifffile.imwrite(
            path, values, photometric="minisblack", compression="zlib", rowsperstrip=chunks[-2]
        )


@contextmanager
def _opened(reader: Reader) -> Iterator[dict[str, tuple[Any, Any]]]:
    """Give each level of each series by its path, with the first level of that series."""
    stream, name = ReaderStream(reader), reader.location.name()
    try:
        with stream, tifffile.TiffFile(cast(IO[bytes], stream), name=name) as file:
            every = [series for series in file.series if not series.keyframe.is_mask]
            masks = [series for series in file.series if series.keyframe.is_mask]
            images = {"mask": (masks[0], every[0])} if masks else {}
            for number, series in enumerate(every):
                for level, image in enumerate(series.levels):
                    path = f"{number}/{level}".removesuffix("/0") if every[1:] else str(level)
                    images[path] = image, series
            yield images if len(images) > 1 else {"": images["0"]}
    except (SamplingError, MemoryError):
        raise
    except Exception as error:  # tifffile and its codecs raise errors of many kinds.
        raise stream.failure or FormatError(
            f"{name} cannot be read as TIFF, and may be truncated or corrupt: {error!r}"
        ) from error
    # tifffile passes over a tag or a page that it cannot read.
    if stream.failure:
        raise stream.failure


class _Image(LoneArray):
    def __init__(self, source: TiffSource, attrs: Mapping[str, Any]) -> None:
        super().__init__(source.address.location, source)
        self.path, self._attrs = source.address.dataset, attrs

    @classmethod
    def of(cls, reader: Reader, path: str, image: Any, full: Any, *, has_mask: bool) -> _Image:
        address, shape, dtype = address_of(reader, path), image.shape, np.dtype(image.dtype)
        chunks, flat = _chunks_of(image), None
        check_declared(str(address), shape, chunks or (1,) * len(shape), dtype.itemsize)
        if image.dataoffset is not None and not (image.transform or image.is_multifile):
            stored = dtype.newbyteorder(image.parent.byteorder)
            flat, grid = FlatArray("", image.dataoffset, shape, stored), Grid.unchunked(shape)
            if image.dataoffset + image.nbytes > address.version.size:
                raise reader.truncated("")
        else:
            grid = Grid(shape, chunks or tuple(max(length, 1) for length in shape))
        reason = None if flat or chunks else "tifffile reads this unusual image whole"
        place = georeference_of(full, image)
        attrs = {} if path == "mask" else _meaning(full.keyframe) | _descriptions(full.keyframe)
        is_masked = has_mask and path != "mask" and "nodata" not in attrs
        source = TiffSource(address, grid, dtype, reason, flat, place, is_masked)
        if chunks and not flat:
            source.tiles(lambda: _Tiles.of(image, grid, attrs.get("nodata", 0)))
        return cls(source, attrs | (place.attrs if place else {}))

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self._attrs


class _Images(Node):
    """A file of several series, or of several levels. It stands for the first, as in tifffile."""

    is_array, path, main = False, "", "0"

    def __init__(self, location: Location, images: Mapping[str, _Image], firsts: list[str]) -> None:
        self.location, self._images = location, images
        self.beside_main = [path for path in firsts if path != "0"]

    def source(self) -> ArraySource:
        return self._images["0"].source()

    def names(self, limit: int) -> list[str]:
        return list(self._images)[:limit]

    def child(self, path: str) -> Node | None:
        path = path.strip("/")
        has_series = any("/" in name for name in self._images)
        spelled = path.removesuffix("/0") if has_series else path.removeprefix("0/")
        return self._images.get(path) or self._images.get(spelled)


def _tile_of(page: Any) -> Shape:
    if page.is_tiled:
        return page.tiledepth, page.tilelength, page.tilewidth, page.shaped[-1]
    return 1, min(page.rowsperstrip, page.imagelength), *page.shaped[-2:]


def _chunks_of(image: Any) -> Shape | None:
    """Return the shape of a tile or a strip among the image's axes, if it is a box of them."""
    page = image.keyframe
    if image.transform or image.is_multifile or len(image) * page.size != image.size:
        return None
    tile = (1, *_tile_of(page))
    if any(size > 1 == length for size, length in zip(tile, page.shaped, strict=True)):
        return None
    # Axes of length 1 come and go, and the first axes count the pages.
    inner = [pair for pair in zip(page.shaped, tile, strict=True) if pair[0] != 1]
    chunks = []
    for length in reversed(image.shape):
        own, size = inner.pop() if inner and length != 1 else (length, 1)
        if own != length:
            return None
        chunks.append(size)
    return None if inner else tuple(reversed(chunks))


def _meaning(page: Any) -> dict[str, Any]:
    """Return the value that marks missing pixels, and the bands' packing, as GDAL writes them."""
    found: dict[str, Any] = {}
    with suppress(TypeError, ValueError):
        text = str(page.tags.valueof(_NODATA)).replace(",", ".")
        found["nodata"] = int(text) if text.strip("- ").isdigit() else float(text)
    xml = str(page.tags.valueof(_GDAL_METADATA))
    for role, name, unset in (("scale", "scale_factor", 1.0), ("offset", "add_offset", 0.0)):
        with suppress(ValueError):
            if texts := dict(re.findall(f'sample="([0-9]+)" role="{role}">([^<]*)<', xml)):
                numbers = [float(texts.get(str(at), unset)) for at in range(page.samplesperpixel)]
                found[name] = numbers if len(set(numbers)) > 1 else numbers[0]
    return found


def _descriptions(page: Any) -> dict[str, Any]:
    """Return the tags that people write and read: band names, OME's XML, the colours of classes."""
    names = ("ImageDescription", "GDAL_METADATA", "ColorMap")
    found = {name: page.tags.valueof(name) for name in names}
    if page.is_shaped:  # tifffile's own description is only the shape.
        del found["ImageDescription"]
    return {name: value for name, value in found.items() if value is not None}


@dataclass(frozen=True)
class _Tiles:
    """Where each tile or strip is, in C order of the grid."""

    starts: Ints
    sizes: Ints
    in_page: int
    #: The depth, length, width and samples of one.
    shape: Shape
    decode: Callable[..., Any]
    #: The value of a tile that was never written.
    fill: Any
    #: Whether each tile has its own mask of NaN, which tifffile gives as zeros.
    is_lerc: bool

    @classmethod
    def of(cls, image: Any, grid: Grid, nodata: float) -> _Tiles:
        page, in_page = image.keyframe, math.prod(grid.counts) // len(image)
        if any(each is None for each in image):
            raise ValueError("some of its pages are missing")
        starts = np.array([each.dataoffsets for each in image], np.int64).reshape(-1)
        sizes = np.array([each.databytecounts for each in image], np.int64).reshape(-1)
        if not len(starts) == len(sizes) == in_page * len(image):
            raise ValueError(f"it has {len(starts)} tiles or strips, which do not fit its shape")
        decode = partial(page.decode, jpegtables=page.jpegtables, jpegheader=page.jpegheader)
        # tifffile's own fill is 0 for a nodata value at the limit of the dtype.
        with np.errstate(all="ignore"):
            fill = np.array(nodata).astype(image.dtype)
        fill = fill if fill.dtype.kind == "f" or fill == nodata else np.zeros_like(fill)
        is_lerc = page.compression == tifffile.COMPRESSION.LERC and image.dtype.kind == "f"
        sizes = np.where(starts > 0, sizes, 0)
        return cls(starts, sizes, in_page, _tile_of(page), decode, fill, is_lerc)


@dataclass(frozen=True, eq=False)
class TiffSource(StoredSource):
    #: The values, if they lie uncompressed and in order.
    flat: FlatArray | None
    place: Georeference | None
    has_mask: bool = False
    advice = "write it in small tiles, or convert it with to_zarr"

    @property
    def dimensions(self) -> Dimensions | None:
        return self.place.dimensions(self.shape) if self.place else None

    def tiles(self, find: Callable[[], _Tiles]) -> _Tiles:
        return _TILES.get(self.token(), find)

    def raw(self, reader: Reader, request: Request) -> np.ndarray:
        if self.flat is not None:
            return self.flat.read(reader, request)
        if self.reason or self.nbytes(self.chunks) > MOST_DECODED_BYTES:
            raise NotOnAllowList
        read_runs = partial(self._read_runs, reader, self.tiles(partial(self._find_tiles, reader)))
        layout = ChunkLayout(self.chunks, self.dtype.itemsize)
        return read_chunked(request, self.grid, layout, self.dtype, read_runs)

    def _find_tiles(self, reader: Reader) -> _Tiles:
        with _opened(reader) as images:
            image, full = images[self.address.dataset]
            nodata = 0 if image.keyframe.is_mask else _meaning(full.keyframe).get("nodata", 0)
            return _Tiles.of(image, self.grid, nodata)

    def _read_runs(self, reader: Reader, tiles: _Tiles, cells: Ints, runs: Runs) -> Bytes:
        numbers, out = np.ravel_multi_index(tuple(cells.T), self.grid.counts), runs.empty()
        stored = Extents.within(reader, "", tiles.starts[numbers], tiles.sizes[numbers])
        size = self.address.version.size
        stored.require(
            (stored.size >= 0) & (stored.size <= size - stored.start), "it lies past the end"
        )
        bounds = run_bounds(runs.owner).tolist()
        for batch in batches(stored.size, reader.batch_bytes):
            payloads = iter(stored[batch][stored.size[batch] > 0].payloads())
            for at in range(batch.start, batch.stop):
                try:
                    payload = bytes(next(payloads)) if stored.size[at] else None
                    values = self._decoded(tiles, payload, int(numbers[at]))
                except Exception as error:  # Each codec has errors of its own.
                    raise stored.corrupt(at, error) from error
                own = slice(bounds[at], bounds[at + 1])
                out[own] = gather(values.reshape(-1).view(np.uint8), runs.offset[own], runs.length)
        reader.meter.chunks_decoded += len(cells)
        return out

    def _decoded(self, tiles: _Tiles, payload: bytes | None, number: int) -> np.ndarray:
        if payload is None:
            return np.full(self.chunks, tiles.fill, self.dtype)
        values = tiles.decode(payload, number % tiles.in_page)[0]
        if tiles.is_lerc and (valid := imagecodecs.lerc_decode(payload, masks=True)[1]) is not None:
            values = np.where(valid.reshape(*values.shape[:-1], -1), values, np.nan)
        if values.shape != tiles.shape:  # At the image's edge, it may be cut short.
            values = np.pad(values, [(0, more) for more in np.subtract(tiles.shape, values.shape)])
        return np.ascontiguousarray(values, self.dtype)

    @contextmanager
    def library(self, reader: Reader) -> Iterator[Slicer]:
        if self.nbytes(self.shape) > MOST_DECODED_BYTES:
            raise FormatError(f"{self.address} must be decoded whole, and has over 64 GiB.")
        with _opened(reader) as images:
            values = images[self.address.dataset][0].asarray(maxworkers=1)
        yield Slicer(values.__getitem__, self.shape, self.dtype, self.chunks, str(self.address))

    def reads_per_box(self, request: Request) -> int:
        return self.flat.runs_per_box(request) if self.flat else super().reads_per_box(request)

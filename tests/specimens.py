"""Small files for the fuzzer to damage, which between them reach every parser of ours."""

import json
import re
import zipfile
from dataclasses import dataclass, field

import blosc2
import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tifffile
import zarr
from zarr.codecs import BytesCodec, ShardingCodec, ZstdCodec

from dask_sampling import open_array, open_frames
from tests.arrays import positional

# Damage may declare long rows that are still within the limits. Only their start is read.
LONGEST_ROW = 1000
ODD_VALUES = [None, True, -1, 0, 1, 8, 2.5, 10**10, 10**18, 10**30, "", "F", [], [0], [8, 4, 1], {}]


@dataclass(frozen=True)
class Specimen:
    shape: tuple[int, ...]
    options: dict = field(default_factory=dict)

    def write(self, path):
        """Write the file, and return its values."""
        values = positional(self.shape)
        self.save(path, values)
        return values

    def open(self, path):
        return open_array(path)

    def damages(self, file):
        return True

    def places(self, content):
        """Return where to strike: near bytes that are not zero, as the rest is mostly padding."""
        return np.flatnonzero(np.convolve(np.frombuffer(content, "u1") > 0, np.ones(9), "same"))

    def damaged(self, whole, rng):
        """Return what was done, and the bytes."""
        at, kind = int(rng.choice(self.places(whole))), rng.integers(12)
        if kind == 0:
            return f"cut at {at}", whole[:at]
        if kind < 7:
            patch = bytes([whole[at] ^ 1 << rng.integers(8)])
        elif kind < 9:
            patch = rng.bytes(kind - 6)
        else:
            patch = bytes([rng.choice([0, 0, 0x7F, 0xFF])]) * rng.choice([1, 1, 4, 8])
        content = (whole[:at] + patch + whole[at + len(patch) :])[: len(whole)]
        return f"{patch.hex()} for {whole[at : at + len(patch)].hex()} at {at}", content


class Hdf5(Specimen):
    def save(self, path, values):
        options = dict(self.options)
        with h5py.File(path, "w", libver=options.pop("libver", None)) as file:
            file.create_dataset("x", data=values, **options)

    def open(self, path):
        return open_array(path, "x")

    def library(self, path, rows):
        with h5py.File(path) as file:
            return np.array([file["x"][row] for row in rows], file["x"].dtype)


class Tiff(Specimen):
    def save(self, path, values):
        tifffile.imwrite(path, values, photometric="minisblack", **self.options)

    def library(self, path, rows):
        return tifffile.imread(path, maxworkers=1)[rows]


class Parquet(Specimen):
    """Vectors, or with one axis numbers. The chunks are large enough to be read by the page."""

    def write(self, path):
        values = positional(self.shape) * 7919 % self.options.get("distinct", 2**30)
        values = values.astype("i4")
        column, options = pa.array(values.ravel()), dict(self.options)
        if values.ndim > 1:
            column = pa.FixedSizeListArray.from_arrays(column, values.shape[1])
        options.pop("distinct", None)
        table = pa.table({"x": column})
        pq.write_table(table, path, data_page_size=2000, write_batch_size=50, **options)
        return values

    def places(self, content):
        """Strike the footer, the indexes and the starts of pages, as the rest is mere values."""
        starts = [found.start() for found in re.finditer(rb"\x15[\0\4\6]\x15", content)]
        near = np.add.outer(starts, np.arange(60)).ravel()
        return np.append(near[near < len(content)], range(len(content) - 900, len(content)))

    def library(self, path, rows):
        column = pq.ParquetFile(path).read(use_threads=False)[0]
        return np.array(column.take(rows % len(column)).to_pylist(), "i4")


class Blosc2(Specimen):
    def save(self, path, values):
        options = dict(self.options)
        cparams = {"nthreads": 1, **options.pop("cparams", {})}
        blosc2.asarray(values, urlpath=str(path), mode="w", cparams=cparams, **options)

    def library(self, path, rows):
        array = blosc2.open(str(path), mode="r", dparams={"nthreads": 1})
        rows = np.arange(array.shape[0])[rows] if rows.min() >= 0 else rows % array.shape[0]
        return np.concatenate([array[row : row + 1] for row in rows.tolist()], dtype=array.dtype)


class Blosc2Constants(Blosc2):
    """Chunks of zeros, and of one value, have no blocks."""

    def write(self, path):
        array = blosc2.full(self.shape, 7, "i4", urlpath=str(path), mode="w", **self.options)
        array[:20] = 0
        array[20:40] = positional((20, *self.shape[1:]))
        return array[:]


class Batches(Specimen):
    def write(self, path):
        items = self.items()
        with blosc2.BatchArray(urlpath=str(path), mode="w", **self.options) as batches:
            for first in range(0, len(items), 4):
                batches.append(items[first : first + 4])
        return self.values(items)

    def items(self):
        return [[row, f"row {row}" * 3] for row in range(self.shape[0])]

    def values(self, items):
        return np.fromiter(items, object)

    def library(self, path, rows):
        batches = blosc2.BatchArray(urlpath=str(path), mode="r", dparams={"nthreads": 1})
        return self.values([batches.items[row] for row in rows.tolist()])


class Frames(Batches):
    def items(self):
        return [blosc2.asarray(frame).to_cframe() for frame in positional(self.shape)]

    def values(self, items):
        return np.stack([blosc2.ndarray_from_cframe(item)[:] for item in items])

    def open(self, path):
        return open_frames(path)


class Zarr(Specimen):
    def save(self, path, values):
        zarr.create_array(path, data=values, overwrite=True, **self.options)

    def damages(self, file):
        return file.name not in ("zarr.json", ".zarray", ".zattrs")

    def library(self, path, rows):
        return zarr.open_array(path, mode="r").oindex[rows]


class LargeChunks(Zarr):
    """Zstandard stops early in these. Their rows repeat, so most of the file is matches."""

    def write(self, path):
        rows = np.random.default_rng(0).integers(300, size=self.shape[0])
        values = positional((300, self.shape[1]), "u2")[rows]
        self.save(path, values)
        return values


class ZarrMetadata(Zarr):
    def damages(self, file):
        return file.name in ("zarr.json", ".zarray")

    def library(self, path, rows):
        array = zarr.open_array(path, mode="r")
        return np.array([array[row, :LONGEST_ROW] for row in rows.tolist()], array.dtype)

    def damaged(self, whole, rng):
        """Change one value. Changed bytes would seldom get past the parser of JSON."""
        document = json.loads(whole)
        places = list(entries(document))
        holder, key = places[rng.integers(len(places))]
        holder[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
        return f"{key} in {holder}", json.dumps(document).encode()


def entries(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from entries(value[key])


class ZippedZarr(Specimen):
    def save(self, path, values):
        with zarr.storage.ZipStore(path, mode="w") as store:
            zarr.create_array(store, data=values, **self.options)

    def library(self, path, rows):
        with zarr.storage.ZipStore(path, mode="r") as store:
            return zarr.open_array(store, mode="r").oindex[rows]


class Npy(Specimen):
    def save(self, path, values):
        with open(path, "wb") as file:
            np.lib.format.write_array(file, values, **self.options)

    def library(self, path, rows):
        return np.load(path)[rows]


class Npz(Specimen):
    def save(self, path, values):
        with zipfile.ZipFile(path, "w", **self.options) as archive:
            for name, array in {"x.npy": values, "y.npy": -values[:1]}.items():
                member = zipfile.ZipInfo(name)  # with no date, so that every run has the same bytes
                member.compress_type = archive.compression
                with archive.open(member, "w", force_zip64=True) as file:
                    np.save(file, array)

    def open(self, path):
        return open_array(path, "x")

    def library(self, path, rows):
        with np.load(path) as members:
            return members["x"][rows]


def sharded(*index_codecs, **options):
    inner = [BytesCodec(), ZstdCodec()]
    serializer = ShardingCodec(
        chunk_shape=(4, 4), codecs=inner, index_codecs=[BytesCodec(), *index_codecs], **options
    )
    return {"chunks": (16, 4), "serializer": serializer, "compressors": None}


def format_2(compressor, chunks):
    return {"chunks": chunks, "zarr_format": 2, "compressors": compressor}


GZIP = {"compression": "gzip", "shuffle": True}
BLOCKS = {"chunks": (20, 16), "blocks": (5, 16)}
CRC32C = zarr.codecs.Crc32cCodec()
NO_SCHEMA = {"store_schema": False, "compression": "none"}
SPECIMENS = {
    "parquet-plain": Parquet(
        (600, 12), {"use_dictionary": False, "data_page_version": "1.0", **NO_SCHEMA}
    ),
    "parquet-indexed": Parquet((900, 20), {"distinct": 900, "write_page_index": True}),
    "parquet-v2": Parquet((900, 20), {"distinct": 900, "data_page_version": "2.0", **NO_SCHEMA}),
    "parquet-numbers": Parquet((12_000,), {"compression": "zstd", "use_dictionary": False}),
    "tiff-flat": Tiff((6, 4)),
    "tiff-tiles": Tiff((40, 20), {"tile": (16, 16), "compression": "zlib"}),
    "hdf5-contiguous": Hdf5((6, 4)),
    "hdf5-chunks": Hdf5((12, 4), {"chunks": (3, 2), "fillvalue": -1}),
    "hdf5-gzip": Hdf5((40, 4), {"chunks": (10, 4), **GZIP}),
    "hdf5-two-levels": Hdf5((210,), {"chunks": (3,), "maxshape": (None,), "fletcher32": True}),
    "hdf5-fixed-array": Hdf5((40, 4), {"chunks": (10, 4), "libver": "latest", **GZIP}),
    "hdf5-extensible": Hdf5((24, 2), {"chunks": (3, 2), "libver": "latest", "maxshape": (None, 2)}),
    "hdf5-zstd": Hdf5((60, 4), {"chunks": (20, 4), **hdf5plugin.Zstd()}),
    "hdf5-blosc": Hdf5((80, 16), {"chunks": (40, 16), **hdf5plugin.Blosc()}),
    "hdf5-blosc2": Hdf5((80, 16), {"chunks": (40, 16), **hdf5plugin.Blosc2()}),
    "blosc2-blocks": Blosc2((40, 16), BLOCKS),
    "blosc2-padded": Blosc2((30, 10), {"chunks": (20, 7), "blocks": (15, 4)}),
    "blosc2-lz4": Blosc2((40, 16), {**BLOCKS, "cparams": {"codec": blosc2.Codec.LZ4}}),
    "blosc2-copied": Blosc2((12, 2), {"chunks": (2, 2), "cparams": {"clevel": 0}}),
    "blosc2-delta": Blosc2((40, 16), {**BLOCKS, "cparams": {"filters": [blosc2.Filter.DELTA]}}),
    "blosc2-folder": Blosc2((40, 16), {**BLOCKS, "contiguous": False}),
    "blosc2-constants": Blosc2Constants((60, 16), BLOCKS),
    "blosc2-batches": Batches((8,), {"items_per_block": 2}),
    "blosc2-frames": Frames((4, 40), {"items_per_block": 2}),
    "zarr-small-zstd": Zarr((120, 4), {"chunks": (20, 4)}),
    "zarr-large-zstd": LargeChunks((8192, 64), {"chunks": (4096, 64)}),
    "zarr-blosc": Zarr((256, 16), format_2(numcodecs.Blosc("zstd", blocksize=2048), (128, 16))),
    "zarr-blosc-lz4": Zarr((80, 16), format_2(numcodecs.Blosc("lz4"), (40, 16))),
    "zarr-gzip": Zarr((20, 4), format_2(numcodecs.GZip(), (10, 4))),
    "zarr-shards": Zarr((32, 4), sharded(CRC32C)),
    "zarr-shards-unsummed": Zarr((32, 4), sharded(index_location="start")),
    "zarr-metadata-2": ZarrMetadata((20, 4), format_2(numcodecs.Zstd(), (10, 4))),
    "zarr-metadata-3": ZarrMetadata((32, 4), sharded(CRC32C)),
    "zip-zarr": ZippedZarr((20, 4), {"chunks": (10, 4), "compressors": None}),
    "npy-1": Npy((6, 2)),
    "npy-3": Npy((6, 2), {"version": (3, 0)}),
    "npz-stored": Npz((6, 2)),
    "npz-deflated": Npz((6, 2), {"compression": zipfile.ZIP_DEFLATED}),
}

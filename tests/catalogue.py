"""The catalogue of layouts that the contract suite runs over. A new layout is one more entry."""

import itertools
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import blosc2
import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from pyarrow import feather
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    Crc32cCodec,
    GzipCodec,
    ShardingCodec,
    TransposeCodec,
    ZstdCodec,
)

from dask_sampling import open_array, open_frames
from dask_sampling.formats import tiff
from dask_sampling.formats.registry import FORMATS

FORMAT_NAMES = [each.name for each in FORMATS]


@dataclass(frozen=True)
class Layout:
    """``write(path, values, chunks)`` stores an array and returns what its own library reads."""

    write: Callable
    dataset: str | None = None
    #: Whether raw bytes are decoded, rather than the format's library being called.
    raw: bool = True
    #: Whether a read decodes chunks, and so counts them; ``None`` if either will do.
    compressed: bool | None = True
    kinds: str = "biufc"
    #: What ``open_array`` is given for the path.
    given: Callable = Path
    #: Whether it is opened by ``open_frames``, which chooses its own blocks.
    stacked: bool = False

    def assert_decodes_once(self, plan):
        decoded = sum(task.exec_stats.chunks_decoded for task in plan.tasks)
        allowed = {True: [plan.chunks_touched], False: [0], None: [0, plan.chunks_touched]}
        assert decoded in allowed[self.compressed]

    def open(self, path, chunks="auto"):
        if self.stacked:
            return open_frames(path) if chunks == "auto" else open_frames(path).rechunk(chunks)
        return open_array(self.given(path), self.dataset, chunks=chunks)


def hdf5(*, chunked=True, file=None, unlimited=None, **options):
    def write(path, values, chunks):
        settings = dict(options)
        if chunked:
            settings["chunks"] = tuple(map(min, chunks, values.shape))
        if unlimited is not None:
            free = {axis % values.ndim for axis in unlimited}
            settings["maxshape"] = [None if i in free else n for i, n in enumerate(values.shape)]
        with h5py.File(path, "w", **(file or {})) as out:
            out.create_dataset("group/x", data=values, **settings)
        with h5py.File(path) as stored:
            return stored["group/x"][...]

    return write


def hdf5_compact(path, values, chunks):
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    if values.nbytes < 60_000:
        creation.set_layout(h5py.h5d.COMPACT)
    else:
        creation.set_external(f"{path}.raw".encode(), 0, values.nbytes)
    return hdf5(chunked=False, dcpl=creation)(path, values, chunks)


def hdf5_virtual(path, values, chunks, plain=True):
    part = path.with_name(path.name + ".part")
    hdf5(compression="gzip")(part, values[::-1], chunks)
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    source = h5py.VirtualSource(part.name, "group/x", values.shape)
    if plain:
        layout[:] = source
    else:
        half = (len(values) + 1) // 2
        layout[::2], layout[1::2] = source[:half], source[half:]
    with h5py.File(path, "w") as out:
        return out.create_virtual_dataset("group/x", layout)[...]


def hdf5_linked(path, values, chunks):
    target = path.with_name(path.name + ".target")
    stored = hdf5(compression="gzip")(target, values, chunks)
    with h5py.File(path, "w") as out:
        out["far"] = h5py.ExternalLink(target.name, "/group")
        out["group/x"] = h5py.SoftLink("/far/x")
    return stored


def zarr_array(settings=None, *, name=None, **options):
    def write(path, values, chunks):
        chosen = {"chunks": chunks, **options, **(settings(chunks) if settings else {})}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # some of these codecs are outside the specification
            zarr.create_array(path, name=name, shape=values.shape, dtype=values.dtype, **chosen)[
                ...
            ] = values
            return zarr.open_array(path, path=name, mode="r")[...]

    return write


def sharded(chunks):
    return {"shards": tuple(3 * chunk for chunk in chunks)}


def transposed(chunks):
    return {"filters": [TransposeCodec(order=[*range(1, len(chunks)), 0])]}


def index_first(chunks):
    codec = ShardingCodec(
        chunk_shape=chunks,
        codecs=[*transposed(chunks)["filters"], BytesCodec(), GzipCodec(), Crc32cCodec()],
        index_codecs=[BytesCodec()],
        index_location="start",
    )
    return {"chunks": sharded(chunks)["shards"], "serializer": codec, "compressors": None}


def sharded_then_compressed(chunks):
    return {**index_first(chunks), "compressors": [ZstdCodec()]}


def zipped(write_folder, compression):
    def write(path, values, chunks):
        folder = path.with_name(path.name + ".folder")
        stored = write_folder(folder, values, chunks)
        with zipfile.ZipFile(path, "w", compression) as archive:
            for member in sorted(folder.rglob("*")):
                archive.write(member, member.relative_to(folder))
        return stored

    return write


def blosc2_array(*, contiguous=True, **cparams):
    def write(path, values, chunks):
        # Blocks that do not divide the chunk, so that chunks are padded.
        blocks = tuple(max(1, 2 * chunk // 5) for chunk in chunks)
        options = {"chunks": chunks, "blocks": blocks, "contiguous": contiguous, "mode": "w"}
        blosc2.asarray(values, urlpath=str(path), cparams=cparams, **options)
        return blosc2.open(str(path), mode="r")[...]

    return write


def npy(order):
    def write(path, values, chunks):
        with open(path, "wb") as out:
            np.save(out, np.asarray(values, order=order))
        return np.load(path)

    return write


def npz(save, order="C"):
    def write(path, values, chunks):
        with open(path, "wb") as out:
            save(out, other=np.arange(3), x=np.asarray(values, order=order))
        with np.load(path) as stored:
            return stored["x"]

    return write


def mapped(path):
    return np.load(path, mmap_mode="r")


def parts(*writers):
    """Write files of unequal lengths and chunks, which only a natural sort puts in order."""

    def write(path, values, chunks):
        pieces = filter(len, np.split(values, [len(values) // 7, len(values) // 2 + 1]))
        stored = [
            writer(
                path.with_name(f"part{number}"), piece, tuple(each + number % 3 for each in chunks)
            )
            for number, writer, piece in zip((2, 9, 10), writers, pieces, strict=False)
        ]
        return np.concatenate(stored, dtype=stored[0].dtype)

    return write


def all_parts(path):
    return path.with_name("part*")


def write_batches(path, items, lengths, per_block, **options):
    """Store items in batches of these lengths, the last of which takes the rest."""
    array = blosc2.BatchArray(per_block, urlpath=str(path), mode="w", **options)
    edges = [0, *np.cumsum(lengths).tolist(), len(items)]
    for start, stop in itertools.pairwise(edges):
        if items[start:stop]:
            array.append(items[start:stop])
    return array


def frames(**options):
    def write(path, values, chunks):
        layout = {"chunks": chunks[1:], "blocks": [max(1, each // 2) for each in chunks[1:]]}
        items = [
            blosc2.asarray(values[row, ...], **layout).to_cframe() for row in range(len(values))
        ]
        write_batches(path, items, [1, len(items) // 2], max(1, chunks[0] // 3), **options)
        stored = blosc2.BatchArray(urlpath=str(path), mode="r").iter_items()
        return np.array([blosc2.ndarray_from_cframe(item)[()] for item in stored], values.dtype)

    return write


class Rows:
    """A user's own source."""

    def __init__(self, path):
        self.path, values = path, mapped(path)
        self.shape, self.dtype = values.shape, values.dtype
        self.chunks = (7, *(1 for _ in values.shape[1:]))

    def token(self):
        return str(self.path)

    def read(self, rows):
        assert rows.dtype == np.int64
        assert (np.diff(rows) > 0).all()
        return np.array(mapped(self.path)[rows])


def example(module):
    def write(path, values, chunks):
        module.write_example(path, values, chunks)
        return values

    return write


def table(write_table, rows_option):
    """A column with an array in each row."""

    def write(path, values, chunks):
        values = values.astype(values.dtype.newbyteorder("="))
        column = pa.array(values.ravel())
        for length in values.shape[:0:-1]:
            column = pa.FixedSizeListArray.from_arrays(column, length)
        write_table(pa.table({"x": column}), path, **{rows_option: chunks[0]})
        return values

    return write


X = "group/x"
LATEST = {"libver": "latest"}
FILTER = blosc2.Filter
LAYOUTS = {
    **{
        each.name: Layout(example(each.module), compressed=None)
        for each in FORMATS
        if hasattr(each.module, "write_example")
    },
    # tifffile cannot write booleans with one axis.
    "tiff": Layout(example(tiff), compressed=None, kinds="iufc"),
    "parquet": Layout(table(pq.write_table, "row_group_size"), "x", kinds="biuf"),
    "arrow": Layout(table(feather.write_feather, "chunksize"), "x", kinds="biuf"),
    "npy-fortran": Layout(npy("F"), compressed=False),
    "npz": Layout(npz(np.savez), "x", compressed=False),
    "npz-compressed": Layout(npz(np.savez_compressed), "x"),
    "npz-compressed-fortran": Layout(npz(np.savez_compressed, "F"), "x"),
    "hdf5-contiguous": Layout(hdf5(chunked=False), X, compressed=False),
    "hdf5-contiguous-user-block": Layout(
        hdf5(chunked=False, file={"userblock_size": 1024}), X, compressed=False
    ),
    "hdf5-compact": Layout(hdf5_compact, X, raw=False),
    "hdf5-virtual": Layout(hdf5_virtual, X),
    "hdf5-virtual-strided": Layout(partial(hdf5_virtual, plain=False), X, raw=False),
    "hdf5-linked": Layout(hdf5_linked, X),
    "hdf5-chunked": Layout(hdf5(), X, compressed=False),
    "hdf5-shuffle": Layout(hdf5(shuffle=True), X, compressed=False),
    "hdf5-gzip": Layout(hdf5(compression="gzip"), X),
    "hdf5-gzip-shuffle": Layout(hdf5(compression="gzip", shuffle=True), X),
    "hdf5-gzip-fletcher32": Layout(hdf5(compression="gzip", shuffle=True, fletcher32=True), X),
    "hdf5-gzip-user-block": Layout(hdf5(compression="gzip", file={"userblock_size": 512}), X),
    "hdf5-gzip-v18": Layout(hdf5(compression="gzip", file={"libver": "v108"}, track_order=True), X),
    "hdf5-latest": Layout(hdf5(compression="gzip", file=LATEST), X),
    "hdf5-latest-user-block": Layout(
        hdf5(compression="gzip", file={**LATEST, "userblock_size": 512}), X
    ),
    "hdf5-latest-unlimited-first": Layout(hdf5(compression="gzip", file=LATEST, unlimited=[0]), X),
    "hdf5-latest-unlimited-last": Layout(hdf5(compression="gzip", file=LATEST, unlimited=[-1]), X),
    "hdf5-latest-unlimited-both": Layout(
        hdf5(compression="gzip", file=LATEST, unlimited=[0, -1]), X
    ),
    "hdf5-lzf": Layout(hdf5(compression="lzf", shuffle=True), X, raw=False),
    "hdf5-scaleoffset": Layout(hdf5(scaleoffset=0), X, raw=False, kinds="iu"),
    "hdf5-zstd": Layout(hdf5(shuffle=True, **hdf5plugin.Zstd()), X),
    "hdf5-blosc": Layout(hdf5(**hdf5plugin.Blosc()), X),
    "hdf5-blosc2": Layout(hdf5(**hdf5plugin.Blosc2()), X),
    "hdf5-lz4": Layout(hdf5(**hdf5plugin.LZ4()), X, raw=False),
    "zarr2-blosc": Layout(zarr_array(zarr_format=2, compressors=numcodecs.Blosc("lz4"))),
    "zarr2-bitshuffle": Layout(
        zarr_array(zarr_format=2, compressors=numcodecs.Blosc("zstd", shuffle=2, blocksize=1000))
    ),
    "zarr2-zlib-fortran": Layout(
        zarr_array(zarr_format=2, compressors=numcodecs.Zlib(), order="F")
    ),
    "zarr2-raw-nested": Layout(
        zarr_array(
            zarr_format=2, compressors=None, chunk_key_encoding={"name": "v2", "separator": "/"}
        ),
        compressed=False,
    ),
    "zarr2-bz2": Layout(zarr_array(zarr_format=2, compressors=numcodecs.BZ2()), raw=False),
    "zarr3-zstd": Layout(zarr_array()),
    "zarr3-in-group": Layout(zarr_array(name=X, compressors=ZstdCodec(checksum=True)), X),
    "zarr3-raw-big-endian": Layout(
        zarr_array(compressors=None, serializer=BytesCodec(endian="big")), compressed=False
    ),
    "zarr3-gzip-transposed": Layout(zarr_array(transposed, compressors=GzipCodec())),
    "zarr3-blosc-crc32c": Layout(zarr_array(compressors=[BloscCodec(), Crc32cCodec()])),
    "zarr3-two-compressors": Layout(zarr_array(compressors=[ZstdCodec(), GzipCodec()]), raw=False),
    "zarr3-shards": Layout(zarr_array(sharded)),
    "zarr3-shards-blosc": Layout(zarr_array(sharded, compressors=BloscCodec(shuffle="shuffle"))),
    "zarr3-shards-raw": Layout(zarr_array(sharded, compressors=None), compressed=False),
    "zarr3-shards-index-first": Layout(zarr_array(index_first)),
    "zarr3-shards-compressed-whole": Layout(zarr_array(sharded_then_compressed), raw=False),
    "zarr3-zip": Layout(zipped(zarr_array(sharded, name=X), zipfile.ZIP_STORED), X),
    "zarr3-zip-deflated": Layout(zipped(zarr_array(sharded), zipfile.ZIP_DEFLATED)),
    "zarr2-zip-deflated": Layout(zipped(zarr_array(zarr_format=2), zipfile.ZIP_DEFLATED)),
    "blosc2": Layout(blosc2_array()),
    "blosc2-lz4-bitshuffle": Layout(
        blosc2_array(codec=blosc2.Codec.LZ4, filters=[FILTER.BITSHUFFLE])
    ),
    "blosc2-bytedelta": Layout(blosc2_array(filters=[FILTER.SHUFFLE, FILTER.BYTEDELTA])),
    "blosc2-delta": Layout(blosc2_array(filters=[FILTER.DELTA, FILTER.SHUFFLE], nthreads=1)),
    "blosc2-dictionary": Layout(blosc2_array(use_dict=True, nthreads=1)),
    "blosc2-uncompressed": Layout(blosc2_array(clevel=0), compressed=False),
    "blosc2-folder": Layout(blosc2_array(contiguous=False), raw=False),
}
# Sources that are more than the path of one file.
COMPOSED = {
    "memmap": Layout(npy("C"), compressed=False, given=mapped),
    "memmap-fortran": Layout(npy("F"), compressed=False, given=mapped),
    "parts-compressed": Layout(
        parts(hdf5(compression="gzip"), blosc2_array(), zarr_array(zarr_format=2, name=X)),
        X,
        given=all_parts,
    ),
    "parts-uncompressed": Layout(
        parts(hdf5(), npy("F"), hdf5(chunked=False)), X, compressed=False, given=all_parts
    ),
    "frames": Layout(frames(), stacked=True),
    "frames-folder": Layout(frames(contiguous=False), stacked=True),
    "custom": Layout(npy("C"), raw=False, given=Rows),
}

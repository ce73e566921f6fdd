"""Tells a file's format by its content, and opens its root."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from dask_sampling.errors import FormatError, MissingFileError, StorageError
from dask_sampling.formats.hierarchy import LoneArray, Node
from dask_sampling.formats.npy import NpySource
from dask_sampling.formats.npz import NpzNode, is_npz
from dask_sampling.storage.archive import ArchiveReader
from dask_sampling.storage.connect import connect
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.local import wait_out_clock_tick
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Reader

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_BLOSC2_FOLDER_INDEX = "chunks.b2frame"
_ADVICE = {
    b"CDF": "It is classic netCDF-3: convert it with `nccopy -k nc4`.",
    b"MATLAB": "It is a MATLAB file older than 7.3: save it with `-v7.3`.",
    b"version https://git-lfs": "It is a Git LFS pointer: fetch it with `git lfs pull`.",
    b"\x1f\x8b": "It is compressed with gzip: unpack it first.",
}


class UnknownFormat(FormatError):
    """The file exists, and is of no format that holds arrays."""


@contextmanager
def open_tree(location: Location) -> Iterator[Node]:
    """Open the root of the file or store at a location."""
    if not location.remote:
        wait_out_clock_tick(location.url)
    with connect(location) as reader, _root(reader) as root:
        yield root


def _root(reader: Reader) -> AbstractContextManager[Node]:
    refusal = None
    try:
        if not reader.location.archive and reader.versions([""])[0] is not None:
            return _file_root(reader)
    except StorageError as error:
        # A server may refuse a folder's own address, or answer with a page, yet serve its files.
        if not reader.location.remote:
            raise
        refusal = error
    try:
        return nullcontext(_folder_root(reader))
    except StorageError as error:
        raise refusal or error from None


def _file_root(reader: Reader) -> AbstractContextManager[Node]:
    location, head = reader.location, reader.read("", 0, 32)
    if head.startswith(b"\x93NUMPY"):
        return nullcontext(LoneArray(location, NpySource.open(reader)))
    if head[2:10] == b"b2frame\0":
        return nullcontext(_blosc2_root(reader, ""))
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return nullcontext(_folder_root(ArchiveReader(replace(location, archive=True), reader)))
    if head.startswith(_HDF5_MAGIC) or _has_user_block(reader):
        from dask_sampling.formats.hdf5 import open_root

        return open_root(reader)
    advice = next((text for magic, text in _ADVICE.items() if head.startswith(magic)), "")
    raise UnknownFormat(
        f"{location.name()} is {'no array file' if head else 'empty'}: it is not HDF5, Zarr, "
        f"Blosc2, .npy or .npz. {advice}".strip()
    )


def _has_user_block(reader: Reader) -> bool:
    last = reader.pinned[""].size - len(_HDF5_MAGIC)
    starts = [1 << power for power in range(9, 40) if 1 << power <= last]
    return _HDF5_MAGIC in Extents.within(reader, "", starts, len(_HDF5_MAGIC)).payloads()


def _folder_root(reader: Reader) -> Node:
    location = reader.location
    if isinstance(reader, ArchiveReader) and is_npz(reader):
        return NpzNode(reader)
    if not (location.remote or location.archive) and reader.versions([_BLOSC2_FOLDER_INDEX])[0]:
        return _blosc2_root(reader, _BLOSC2_FOLDER_INDEX)
    from dask_sampling.formats.zarr import ZarrNode

    root = ZarrNode.at(reader, "")
    if root is None:
        raise MissingFileError(f"{location.name()} does not exist, or is empty. Check the path.")
    return root


def _blosc2_root(reader: Reader, key: str) -> Node:
    from dask_sampling.formats.blosc2 import open_frame

    return LoneArray(reader.location, open_frame(reader, key))

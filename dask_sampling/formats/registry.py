"""The list of formats, and how to detect the format of a file or an open object.

A format is a module here, imported at first use, and a line of ``FORMATS``. The module has:

``open_root(reader)``
    A context manager that gives the file's root `Node`.
``adopt(item)``, if the line names a library
    The `Node` or the source for one of that library's objects, or ``None``.
``write_example(path, values, chunks)``, unless the tests' catalogue has layouts of the format
    Stores an array, for the contract suite.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from types import ModuleType

from dask_sampling.errors import FormatError, StorageError, import_extra
from dask_sampling.formats.node import Node
from dask_sampling.sources.source import ArraySource
from dask_sampling.sources.stored import Address
from dask_sampling.storage.archive import ArchiveReader
from dask_sampling.storage.connect import connect
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.local import wait_out_clock_tick
from dask_sampling.storage.location import Location, key_in
from dask_sampling.storage.reader import Reader

#: Detects a format from a file's first bytes, which are ``None`` for a folder or a zip file.
Test = Callable[[Reader, bytes | None], bool]

#: A Zarr node's metadata, in zarr's order: where a folder has both formats, format 3 counts.
ZARR_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")

# "zarr" with no other suffix after it, as in "a.zarr" and "a.zarr/0", or a slash at the end.
_NAMED_AS_STORE = re.compile(r"(zarr[^.]*|/)$", re.IGNORECASE)
_HEAD_BYTES = 32
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ADVICE = {
    b"CDF": "It is classic netCDF-3: convert it with `nccopy -k nc4`.",
    b"\xff\xff\xff\xff": "If it is an Arrow stream, open it with datasets.Dataset.from_file.",
    b"PARE": "It is encrypted Parquet: read it with pyarrow, and pass the table.",
    b"MATLAB": "It is a MATLAB file older than 7.3: save it with `-v7.3`.",
    b"version https://git-lfs": "It is a Git LFS pointer: fetch it with `git lfs pull`.",
    b"\x1f\x8b": "It is compressed with gzip: unpack it first.",
}


class UnknownFormat(FormatError):
    """The file exists, and is of no format that holds arrays."""


@dataclass(frozen=True)
class Format:
    #: The name of its module in this package.
    name: str
    #: What messages call it.
    title: str
    test: Test
    #: The package whose open arrays and groups it adopts.
    library: str | None = None
    #: The optional package that it needs, and the extra that installs it.
    needs: tuple[str, str] | None = None

    @property
    def module(self) -> ModuleType:
        if self.needs:
            import_extra(self.needs[0], extra=self.needs[1], purpose=f"Reading {self.title}")
        return importlib.import_module(f"{__package__}.{self.name}")


def starts_with(*magic: bytes) -> Test:
    return lambda reader, head: head is not None and head.startswith(magic)


def _is_npz(reader: Reader, head: bytes | None) -> bool:
    names = reader.members if isinstance(reader, ArchiveReader) else ()
    is_zarr = any(name.endswith(ZARR_DOCUMENTS) for name in names)
    return not is_zarr and any(name.endswith(".npy") for name in names)


def _is_blosc2(reader: Reader, head: bytes | None) -> bool:
    if head is not None:
        return head[2:10] == b"b2frame\0"
    is_plain_folder = not (reader.location.remote or reader.location.archive)
    return is_plain_folder and reader.versions(["chunks.b2frame"])[0] is not None


def _is_hdf5(reader: Reader, head: bytes | None) -> bool:
    if head is None or head.startswith(_HDF5_MAGIC):
        return head is not None
    # Behind a user block, the signature is at a power of two.
    last = reader.pinned[""].size - len(_HDF5_MAGIC)
    starts = [1 << power for power in range(9, 40) if 1 << power <= last]
    return _HDF5_MAGIC in Extents.within(reader, "", starts, len(_HDF5_MAGIC)).payloads()


#: The first format whose test passes opens the file. The last two tests are the slowest and
#: broadest, so add new formats above them.
FORMATS = [
    Format("npy", ".npy", starts_with(b"\x93NUMPY"), library="numpy"),
    Format("npz", ".npz", _is_npz),
    Format("parquet", "Parquet", starts_with(b"PAR1"), needs=("pyarrow", "arrow")),
    Format("arrow", "Arrow", starts_with(b"ARROW1"), needs=("pyarrow", "arrow")),
    Format("tiff", "TIFF", starts_with(*_TIFF_MAGIC), needs=("tifffile", "tiff")),
    Format("blosc2", "Blosc2", _is_blosc2, library="blosc2"),
    Format("hdf5", "HDF5", _is_hdf5, library="h5py"),
    Format("zarr", "Zarr", lambda reader, head: head is None, library="zarr"),
]


@contextmanager
def open_tree(location: Location, dataset: str | None = None) -> Iterator[Node]:
    """Open the root of the file or store at a location. ``dataset`` is a hint at what is next."""
    if not location.remote:
        wait_out_clock_tick(location.url)
    with connect(location) as reader, _root(reader, dataset) as root:
        yield root


def address_of(reader: Reader, dataset: str = "", key: str = "") -> Address:
    """Return where an array is, tied to the version of ``key`` that the reader has seen."""
    version = reader.pinned.get(key) or reader.require(key)
    return Address(reader.location, dataset, key, version, _reopen)


def _reopen(location: Location, dataset: str) -> ArraySource | None:
    with open_tree(location, dataset) as root:
        node = root.child(dataset) if dataset else root
        return node.leaf() if node is not None and node.is_array else None


def adopt(item: object) -> Node | ArraySource | None:
    """Return the node of a library's open group, or the source of its open array."""
    packages = {kind.__module__.partition(".")[0] for kind in type(item).__mro__}
    return next((each.module.adopt(item) for each in FORMATS if each.library in packages), None)


def _likely_keys(location: Location, dataset: str | None) -> list[str]:
    """Return the metadata to fetch while the format is still unknown. A name is only a hint."""
    if not _NAMED_AS_STORE.search(location.name()):
        return []
    path = (dataset or "").strip("/")
    is_inside = path and ".." not in path
    return [*ZARR_DOCUMENTS, *([key_in(path, ZARR_DOCUMENTS[0])] if is_inside else [])]


def _root(reader: Reader, dataset: str | None) -> AbstractContextManager[Node]:
    location, refusal = reader.location, None
    try:
        if not location.archive and reader.own_version(_likely_keys(location, dataset)):
            head = reader.read("", 0, _HEAD_BYTES)
            if head.startswith(_ZIP_MAGIC):
                return _open(ArchiveReader(replace(location, archive=True), reader), None)
            return _open(reader, head)
    except StorageError as error:
        # A server may refuse a folder's own address, or answer with a page, yet serve its files.
        if not location.remote:
            raise
        refusal = error
    try:
        return _open(reader, None)
    except StorageError as error:
        raise refusal or error from None


def _open(reader: Reader, head: bytes | None) -> AbstractContextManager[Node]:
    for each in FORMATS:
        if each.test(reader, head):
            root: AbstractContextManager[Node] = each.module.open_root(reader)
            return root
    advice = next((text for magic, text in _ADVICE.items() if head and head.startswith(magic)), "")
    *titles, last = sorted((each.title for each in FORMATS), reverse=True)
    raise UnknownFormat(
        f"{reader.location.name()} is {'no array file' if head else 'empty'}: it is not "
        f"{', '.join(titles)} or {last}. {advice}".strip()
    )

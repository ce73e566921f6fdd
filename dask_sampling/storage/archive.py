"""Reads the members of a zip file. Uncompressed ("stored") members are read by byte range."""

from __future__ import annotations

import struct
import threading
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise

import numpy as np

from dask_sampling.errors import FormatError, StorageError
from dask_sampling.plan.request import Ints, run_bounds
from dask_sampling.storage.cache import IndexCache
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Bytes, Ranges, Reader, Version
from dask_sampling.storage.stream import ReaderStream

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MAGIC = b"PK\x03\x04"
_ENCRYPTED, _UTF8 = 0x01, 0x800
_CRC_STEP_BYTES = 1 << 20


@dataclass
class _Checksum:
    """The running CRC of an uncompressed member.

    ``value`` covers the bytes before ``end``. ``read`` counts all the bytes of the member that this
    process has read.
    """

    end: int = 0
    value: int = 0
    read: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def extend(self, start: int, content: Bytes) -> None:
        if start <= self.end < start + len(content):
            value = zlib.crc32(content[self.end - start :].data, self.value)
            self.value, self.end = value, start + len(content)


@dataclass(frozen=True)
class _Directory:
    members: dict[str, zipfile.ZipInfo]
    checksums: dict[str, _Checksum] = field(default_factory=dict)


_directories: IndexCache[_Directory] = IndexCache(8)


class ArchiveReader(Reader):
    """Reads a zip file, whose members are the keys. Each has the version of the whole file."""

    prefers_whole = True  # a member's checksum covers all of it

    def __init__(self, location: Location, outer: Reader) -> None:
        super().__init__(location)
        self.outer = outer
        self.gap, self.batch_bytes = outer.gap, outer.batch_bytes
        self._version = outer.require("")
        directory = _directories.get((location.digest(), self._version), self._list)
        self.members, self._checksums = directory.members, directory.checksums
        self._data_starts: dict[str, int] = {}
        self._last_inflated: dict[str, bytes] = {}

    def versions(self, keys: Sequence[str]) -> list[Version | None]:
        return [
            self.pin(key, Version(self.members[key].file_size, self._version))
            if key in self.members
            else None
            for key in keys
        ]

    def read_whole(self, keys: Sequence[str]) -> list[bytes | None]:
        present = [key for key in keys if key in self.members]
        self.versions(present)
        sizes = [self.members[key].compress_size for key in present]
        stored = Extents.within(self.outer, "", self.data_starts(present), sizes).payloads()
        found = {key: self._unpack(key, data) for key, data in zip(present, stored, strict=True)}
        return [found.get(key) for key in keys]

    def read_into(self, ranges: Ranges, out: Bytes) -> None:
        keys = ranges.used_keys()
        member_of = np.unique(ranges.file, return_inverse=True)[1]
        sizes = np.array([self.require(key).size for key in keys])
        if (beyond := ranges.start + ranges.size > sizes[member_of]).any():
            raise self.truncated(keys[member_of[beyond.argmax()]])
        if all(map(self.is_stored, keys)):
            starts = np.array(self.data_starts(keys))[member_of] + ranges.start
            self.outer.read_into(Ranges([""], np.zeros_like(starts), starts, ranges.size), out)
            places = np.append(0, np.cumsum(ranges.size))
            for low, high in pairwise(run_bounds(ranges.file).tolist()):
                key, content = ranges.keys[ranges.file[low]], out[places[low] : places[high]]
                self._count_towards_checksum(
                    key, ranges.start[low:high], ranges.size[low:high], content
                )
            return
        for piece in ranges.pieces(out):
            piece.room[:] = memoryview(self._inflated(piece.key))[piece.start : piece.end]

    def names(self, key: str, limit: int) -> list[str]:
        prefix = f"{key}/" if key else ""
        below = (name.removeprefix(prefix) for name in self.members if name.startswith(prefix))
        children = dict.fromkeys(name.partition("/")[0] for name in below if name)
        return sorted(islice(children, limit))

    def confirm(self, keys: Iterable[str]) -> None:
        super().confirm(keys)
        self.outer.confirm([""])

    def close(self) -> None:
        self.outer.close()

    def is_stored(self, key: str) -> bool:
        """Tell whether a member is neither compressed nor encrypted, so ranges can be read."""
        member = self.members[key]
        return member.compress_type == zipfile.ZIP_STORED and not member.flag_bits & _ENCRYPTED

    def verify(self, key: str) -> None:
        """Raise if an uncompressed member's CRC is wrong. Each process computes it only once."""
        member, checksum = self.members[key], self._checksums.setdefault(key, _Checksum())
        with checksum.lock:
            step = self.batch_bytes if self.location.remote else _CRC_STEP_BYTES
            for start in range(checksum.end, member.file_size, step):
                content = np.empty(min(step, member.file_size - start), np.uint8)
                at = self.data_starts([key])[0] + start
                self.outer.read_into(Ranges.one("", at, len(content)), content)
                checksum.extend(start, content)
        if checksum.value != member.CRC:
            raise self._corrupt(key, "its zip checksum does not match")

    def _count_towards_checksum(self, key: str, starts: Ints, sizes: Ints, content: Bytes) -> None:
        """Count the bytes read from a member, and verify its CRC once they add up to its size.

        Verifying at that point at most doubles the bytes read. Ranges that are read in order from
        the start of the member go into the CRC at once, and need not be read again.
        """
        checksum = self._checksums.setdefault(key, _Checksum())
        with checksum.lock:
            checksum.read += len(content)
            if (np.diff(starts) == sizes[:-1]).all():
                checksum.extend(int(starts[0]), content)
        if checksum.read >= self.members[key].file_size:
            self.verify(key)

    def data_starts(self, keys: Sequence[str]) -> list[int]:
        """Return where each member's data begins, which only its local header records."""
        new = [key for key in dict.fromkeys(keys) if key not in self._data_starts]
        offsets = [self._header_offset(key) for key in new]
        names = [_stored_name(self.members[key]) for key in new]
        sizes = [_LOCAL_HEADER.size + len(name) for name in names]
        headers = Extents.within(self.outer, "", offsets, sizes).payloads()
        for key, offset, name, header in zip(new, offsets, names, headers, strict=True):
            magic, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
            # A damaged name in the zip directory could be the name of another Zarr chunk.
            own_name = bytes(header[_LOCAL_HEADER.size :])
            if (magic, name_size, own_name) != (_MAGIC, len(name), name):
                raise self._corrupt(key, "its zip header is missing, or is another member's")
            self._data_starts[key] = offset + _LOCAL_HEADER.size + name_size + extra_size
        return [self._data_starts[key] for key in keys]

    def _header_offset(self, key: str) -> int:
        member = self.members[key]
        is_inside = 0 <= member.header_offset < self._version.size - member.compress_size
        if not is_inside or (self.is_stored(key) and member.compress_size != member.file_size):
            raise self._corrupt(key, "its place or size in the zip directory is wrong")
        return member.header_offset

    def _list(self) -> _Directory:
        stream = ReaderStream(self.outer)
        try:
            with zipfile.ZipFile(stream) as archive:
                # Of two members with one name the later wins, as it does in zarr.
                files = (info for info in archive.infolist() if not info.is_dir())
                members = {info.filename: info for info in files}
            if any(info.file_size >= 2**62 for info in members.values()):
                raise ValueError("a member declares an impossible size")
            return _Directory(members)
        except Exception as error:
            # zipfile passes on whatever its own parsing raises.
            raise stream.failure or FormatError(
                f"{self.location.name()} is a truncated, corrupt or unfinished zip file ({error}). "
                "Close it if it is still being written, or copy it again."
            ) from error

    def _inflated(self, key: str) -> bytes:
        if key not in self._last_inflated:
            self._last_inflated = {key: self.read_whole([key])[0] or b""}
        return self._last_inflated[key]

    def _unpack(self, key: str, data: memoryview) -> bytes:
        member = self.members[key]
        try:
            if self.is_stored(key):
                content = bytes(data)
            elif member.compress_type == zipfile.ZIP_DEFLATED:
                content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, member.file_size + 1)
            else:
                with zipfile.ZipFile(ReaderStream(self.outer)) as archive:
                    content = archive.read(member)
        except (StorageError, MemoryError):
            raise
        except Exception as error:
            # zipfile and each of its codecs have errors of their own.
            raise self._corrupt(key, str(error)) from error
        if len(content) != member.file_size or zlib.crc32(content) != member.CRC:
            raise self._corrupt(key, "its zip checksum does not match")
        return content

    def _corrupt(self, key: str, cause: str) -> StorageError:
        return StorageError(f"{self.location.name(key)} is corrupt or unreadable: {cause}.")


def _stored_name(member: zipfile.ZipInfo) -> bytes:
    return member.orig_filename.encode("utf-8" if member.flag_bits & _UTF8 else "cp437")

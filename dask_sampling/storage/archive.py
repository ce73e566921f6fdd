"""Reads the members of a zip file, stored ones by byte range."""

from __future__ import annotations

import struct
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from dask_sampling.errors import FormatError, StorageError
from dask_sampling.storage.cache import IndexCache
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Bytes, Ranges, Reader, Version
from dask_sampling.storage.stream import ReaderStream

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 0x01
_directories: IndexCache[dict[str, zipfile.ZipInfo]] = IndexCache(8)


class ArchiveReader(Reader):
    """Keys name members. Every member has the version of the zip file itself."""

    prefers_whole = True  # a member's checksum covers all of it

    def __init__(self, location: Location, outer: Reader) -> None:
        super().__init__(location)
        self.outer = outer
        self.gap, self.batch_bytes = outer.gap, outer.batch_bytes
        self._version = outer.require("")
        self.members = _directories.get((location.digest(), self._version), self._list)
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
        """Tell whether a member lies in the zip file as it is, so that ranges of it can be read."""
        member = self.members[key]
        return member.compress_type == zipfile.ZIP_STORED and not member.flag_bits & _ENCRYPTED

    def data_starts(self, keys: Sequence[str]) -> list[int]:
        """Return where each member's bytes begin, which only its own header tells."""
        new = [key for key in dict.fromkeys(keys) if key not in self._data_starts]
        offsets = [self.members[key].header_offset for key in new]
        headers = Extents.within(self.outer, "", offsets, [_LOCAL_HEADER.size] * len(new))
        for key, offset, header in zip(new, offsets, headers.payloads(), strict=True):
            magic, name_size, extra_size = _LOCAL_HEADER.unpack(header)
            if magic != b"PK\x03\x04":
                raise self._corrupt(key, "its zip header is missing")
            self._data_starts[key] = offset + _LOCAL_HEADER.size + name_size + extra_size
        return [self._data_starts[key] for key in keys]

    def _list(self) -> dict[str, zipfile.ZipInfo]:
        stream = ReaderStream(self.outer)
        try:
            with zipfile.ZipFile(stream) as archive:
                # Of two members with one name the later wins, as it does in zarr.
                return {info.filename: info for info in archive.infolist() if not info.is_dir()}
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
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
        except StorageError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
            raise self._corrupt(key, str(error)) from error
        if len(content) != member.file_size or zlib.crc32(content) != member.CRC:
            raise self._corrupt(key, "its zip checksum does not match")
        return content

    def _corrupt(self, key: str, cause: str) -> StorageError:
        return StorageError(f"{self.location.name(key)} is corrupt or unreadable: {cause}.")

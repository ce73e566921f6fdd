"""Takes the first link off a chain such as ``zip://a.npy::s3://b/c.zip``, and reads through it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Bytes, Ranges, Reader, Version


@dataclass(frozen=True)
class FirstLink:
    protocol: str
    path: str
    options: Mapping[str, Any]


def split_chain(location: Location) -> tuple[FirstLink, Location]:
    """Split a chained URL into its first link and the rest.

    As in fsspec, options under a protocol's name go to that link, and all others to the first.
    """
    first, url = location.unchained()
    protocol, rest = location.protocols[0], Location.of(url)
    later = rest.protocols if rest.remote else []
    own = {name: value for name, value in location.options.items() if name not in later}
    own = {**own.pop(protocol, {}), **own}
    passed_on = {name: value for name, value in location.options.items() if name in later}
    rest = Location.of(url, {**(own.pop("target_options", None) or {}), **passed_on})
    return FirstLink(protocol, first.partition("://")[2].strip("/"), own), rest


class MemberReader(Reader):
    """Reads the member of a zip file that is at ``path``, or those below it."""

    def __init__(self, location: Location, archive: Reader, path: str) -> None:
        super().__init__(location)
        self._archive, self._path = archive, path
        self.gap, self.batch_bytes = archive.gap, archive.batch_bytes
        self.prefers_whole = archive.prefers_whole

    def versions(self, keys: Sequence[str]) -> list[Version | None]:
        found = self._archive.versions(self._members(keys))
        return [each and self.pin(key, each) for key, each in zip(keys, found, strict=True)]

    def read_whole(self, keys: Sequence[str]) -> list[bytes | None]:
        self.versions(keys)
        return self._archive.read_whole(self._members(keys))

    def read_into(self, ranges: Ranges, out: Bytes) -> None:
        self.versions(ranges.used_keys())
        self._archive.read_into(replace(ranges, keys=self._members(ranges.keys)), out)

    def names(self, key: str, limit: int) -> list[str]:
        return self._archive.names(self._members([key])[0], limit)

    def confirm(self, keys: Iterable[str]) -> None:
        super().confirm(keys)
        self._archive.confirm([])

    def _members(self, keys: Sequence[str]) -> list[str]:
        return [f"{self._path}/{key}".strip("/") for key in keys]

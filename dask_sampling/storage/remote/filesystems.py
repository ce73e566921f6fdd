"""Creates a location's fsspec file system, and reads protocols other than HTTP and S3."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from typing import Any

import fsspec
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.dirfs import DirFileSystem

from dask_sampling.errors import ArgumentError, import_extra
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Version
from dask_sampling.storage.remote.failures import BadBody, is_absent, is_disconnected, retried
from dask_sampling.storage.remote.polled import PolledReader

_EXTRAS = {
    "http": ("aiohttp", "http"),
    "https": ("aiohttp", "http"),
    "s3": ("s3fs", "s3"),
    "s3a": ("s3fs", "s3"),
}
# The fields in which file systems report an object's version. The first one found is used.
_TAGS = (
    *("generation", "ETag", "etag", "blob_id", "sha", "CRC"),
    *("mtime", "LastModified", "last_modified", "modificationTime", "modify", "created"),
)


def filesystem_of(location: Location) -> tuple[Any, str]:
    """Return a blocking file system that caches no listing, and the location's path in it.

    Its errors may hold secrets: call it through ``retried``.
    """
    require_protocols(location)
    options = options_of(location)
    filesystem, path = retried(
        location, lambda: fsspec.url_to_fs(location.url, **options), verb="opened"
    )
    return filesystem, path


def matching(location: Location) -> list[str]:
    """Return the URLs that a glob matches. They keep its host, and the other links of a chain."""
    filesystem, pattern = filesystem_of(location)
    paths = set(retried(location, lambda: filesystem.glob(pattern), verb="listed"))
    before, found, after = location.url.partition(pattern.lstrip("/"))
    if not found:
        return [filesystem.unstrip_protocol(path) for path in paths]
    return [f"{before}{path.lstrip('/')}{after}" for path in paths]


def require_protocols(location: Location) -> None:
    """Raise unless a file system is installed for every link of a URL."""
    for protocol in location.protocols:
        if protocol in _EXTRAS:
            module, extra = _EXTRAS[protocol]
            import_extra(module, extra=extra, purpose=f"Opening {location.name()}")
        elif protocol not in fsspec.available_protocols() and protocol not in fsspec.registry:
            raise ArgumentError(
                f"{location.name()} has the protocol {protocol!r}, which fsspec does not know. "
                "Check its spelling, or install the package that provides it."
            )


def options_of(location: Location) -> dict[str, Any]:
    """Return the options for a location's file system."""
    options = dict(location.options)
    # fsspec lets options be grouped under their protocol's name.
    own = options.get(location.protocols[0])
    if len(location.protocols) == 1 and isinstance(own, Mapping):
        del options[location.protocols[0]]
        options.update(own)
    # zarr's stores ask for an asynchronous file system, which would belong to zarr's event loop.
    options.pop("asynchronous", None)
    options.pop("loop", None)
    # SFTP caches no listing, and hands the options that it does not know to paramiko.
    if location.protocols[0] not in ("sftp", "ssh"):
        options["use_listings_cache"] = False
    if (protocol := location.protocols[-1]) in ("http", "https"):
        from dask_sampling.storage.remote.redirects import guarding_credentials

        if len(location.protocols) == 1:
            return guarding_credentials(options, location.url)
        options[protocol] = guarding_credentials(options.get(protocol) or {}, location.last_link)
    return options


def _reads_ahead(filesystem: Any) -> bool:
    """Tell whether ``cat_file`` opens a buffered file, which would read megabytes ahead."""
    if isinstance(filesystem, DirFileSystem):
        return _reads_ahead(filesystem.fs)
    return (
        type(filesystem).cat_file is fsspec.AbstractFileSystem.cat_file
        and not filesystem.async_impl
    )


class FsspecReader(PolledReader):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._filesystem, self._root = filesystem_of(location)
        self._one_at_a_time = asyncio.Lock()
        self._no_read_ahead = {"cache_type": "none"} if _reads_ahead(self._filesystem) else {}

    async def _version(self, key: str) -> Version | None:
        began = time.perf_counter()
        info = await self._unless_absent("info", key)
        self.link.latencies.append(time.perf_counter() - began)
        if info is None or info["type"] == "directory":
            return None
        tag = next((str(info[name]) for name in _TAGS if info.get(name)), None)
        size = info["size"]
        if size is None:
            size = len(await self._call("cat_file", key))
        return self.pin(key, Version(int(size), tag))

    async def _whole(self, key: str) -> bytes | None:
        # Get the version first. If the content is newer than it, the next version check shows that.
        version = await self._version(key)
        content = None if version is None else await self._unless_absent("cat_file", key)
        if version is None or content is None:
            return None
        self.meter.bytes_read += len(content)
        if len(content) != version.size:
            raise BadBody(f"the store gave {len(content)} of {version.size} bytes")
        return bytes(content)

    async def _range(self, key: str, start: int, end: int) -> Any:
        # Pass them by keyword: for some file systems the second positional argument is a version.
        return await self._unless_absent(
            "cat_file", key, start=start, end=end, **self._no_read_ahead
        )

    async def _names(self, key: str) -> list[str]:
        folder = self._path(key).strip("/")
        paths = (path.strip("/") for path in await self._call("ls", key, detail=False))
        return sorted({path.rpartition("/")[2] for path in paths if path != folder})

    async def _unless_absent(self, method: str, key: str, **arguments: Any) -> Any:
        try:
            return await self._call(method, key, **arguments)
        except NotADirectoryError:
            return None
        except FileNotFoundError as error:
            if is_absent(error):
                return None
            raise

    async def _call(self, method: str, key: str, **arguments: Any) -> Any:
        filesystem, path = self._filesystem, self._path(key)
        # isinstance would not do, because a caching file system poses as the one that it wraps.
        if issubclass(type(filesystem), AsyncFileSystem):
            return await getattr(filesystem, f"_{method}")(path, **arguments)
        # A blocking file system may have a single connection, or a single file position.
        async with self._one_at_a_time:
            # Hugging Face's file system caches the info, whatever the options say.
            if method == "info":
                filesystem.invalidate_cache(path)
            return await asyncio.to_thread(self._call_blocking, method, path, **arguments)

    def _call_blocking(self, method: str, path: str, **arguments: Any) -> Any:
        try:
            return getattr(self._filesystem, method)(path, **arguments)
        except Exception as error:
            if not is_disconnected(error):
                raise
        # fsspec would go on handing out the instance whose connection is gone.
        type(self._filesystem).clear_instance_cache()
        self._filesystem, _ = filesystem_of(self.location)
        # Keep fsspec from handing the new instance to another reader.
        type(self._filesystem).clear_instance_cache()
        return getattr(self._filesystem, method)(path, **arguments)

    def _path(self, key: str) -> str:
        root: str = self._root
        return f"{root.rstrip('/')}/{key}" if key and root else key or root

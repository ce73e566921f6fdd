"""GET requests to HTTP servers and S3, through the sessions of fsspec's file systems.

Their own methods hide the status and the headers, which tell what version of an object answered,
and report some failures as "not found".
"""

from __future__ import annotations

import html
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import fsspec

from dask_sampling.storage.location import Location
from dask_sampling.storage.remote.concurrent import IN_FLIGHT, Link
from dask_sampling.storage.remote.failures import BadStatus
from dask_sampling.storage.remote.filesystems import options_of

CONNECT_SECONDS, SILENCE_SECONDS = 10, 30
_CONTENT_RANGE = re.compile(r"bytes[ =]\s*(\d+)-\d+/(\d+)", re.IGNORECASE)
_LINK = re.compile(r"""<a\s[^>]*?href=(["'])(.*?)\1""", re.IGNORECASE)
_LONGEST_PAGE = 4 << 20
_PART_BYTES = 1 << 20
_CLIENT_DEFAULTS = {
    "max_pool_connections": IN_FLIGHT,
    "connect_timeout": CONNECT_SECONDS,
    "read_timeout": SILENCE_SECONDS,
    # The reader retries, and botocore's attempts would multiply with its own.
    "retries": {"total_max_attempts": 1},
}


@dataclass(frozen=True)
class Answer:
    """A response whose body has not been read."""

    status: int
    #: By lower-case name.
    headers: Mapping[str, str]
    #: Gives the next part of the body, and nothing at its end.
    read: Callable[[], Awaitable[bytes]]
    #: Whether the body is compressed on the way, so that the headers do not count its bytes.
    encoded: bool = False
    #: The server's own words for an error.
    detail: str = ""

    @property
    def tag(self) -> str | None:
        # A proxy may mark an ETag as weak on some responses only.
        etag = self.headers.get("etag", "").removeprefix("W/").strip('"')
        return etag or self.headers.get("last-modified")

    @property
    def start(self) -> int:
        """Where in the object the body begins."""
        return int(found[1]) if (found := self._range()) else 0

    @property
    def size(self) -> int | None:
        """The size of the whole object, if the headers tell."""
        if self.encoded:
            return None
        if self.status == 206:
            return int(found[2]) if (found := self._range()) else None
        length = self.headers.get("content-length", "")
        return int(length) if length.isdecimal() else None

    def _range(self) -> re.Match[str] | None:
        header = self.headers.get("content-range", "") if self.status == 206 else ""
        return _CONTENT_RANGE.match(header)


class Transport(ABC):
    """The connections to one server, shared by all the readers of a process."""

    def __init__(self, location: Location) -> None:
        self.link = Link()
        # The cache tells options apart by repr, which for some objects is just their address.
        self._options = location.options

    @abstractmethod
    def get(self, url: str, key: str, span: range | None) -> AbstractAsyncContextManager[Answer]:
        """Ask for some bytes, or all, of the object ``key`` below ``url``."""

    @abstractmethod
    async def names(self, url: str, key: str, limit: int) -> list[str]:
        """List the names directly below ``key``."""


def range_header(span: range) -> str:
    """Spell a range. One that starts below 0 is the end of the object."""
    return f"bytes={span.start}" if span.start < 0 else f"bytes={span.start}-{span.stop - 1}"


class HttpTransport(Transport):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        options = options_of(location)
        import aiohttp

        async def get_client(**settings: Any) -> aiohttp.ClientSession:
            pool = settings.pop("connector", None) or aiohttp.TCPConnector(limit=IN_FLIGHT)
            return aiohttp.ClientSession(connector=pool, **settings)

        options = {"get_client": get_client, **options, "skip_instance_cache": True}
        self._filesystem = fsspec.filesystem("http", **options)
        self._arguments: dict[str, Any] = dict(self._filesystem.kwargs)
        headers = dict(self._arguments.pop("headers", None) or {})
        # Ranges count the bytes as they are sent, so these must be the bytes as they are stored.
        self._headers = {**headers, "Accept-Encoding": "identity"}
        if "timeout" not in self._filesystem.client_kwargs:
            # aiohttp's default would wait 5 minutes on a dead server, and cut off a slow one.
            timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
            self._arguments.setdefault("timeout", timeout)
        self._arguments["raise_for_status"] = False

    @asynccontextmanager
    async def get(self, url: str, key: str, span: range | None) -> AsyncIterator[Answer]:
        session = await self._filesystem.set_session()
        headers = self._headers if span is None else {**self._headers, "Range": range_header(span)}
        address = self._filesystem.encode_url(_joined(url, key))
        async with session.get(address, headers=headers, **self._arguments) as response:
            found = response.headers
            encoded = found.get("content-encoding", "").lower() in ("gzip", "deflate", "br", "zstd")
            yield Answer(response.status, found, response.content.readany, encoded)

    async def names(self, url: str, key: str, limit: int) -> list[str]:
        """Read the links of the folder's index page."""
        folder = f"{key}/"
        async with self.get(url, folder, None) as answer:
            if answer.status != 200:
                raise BadStatus(answer.status)
            page = bytearray()
            is_page = "html" in answer.headers.get("content-type", "")
            while is_page and len(page) < _LONGEST_PAGE and (part := await answer.read()):
                page += part
        base = urlsplit(_joined(url, folder)).path
        names = set()
        for _, link in _LINK.findall(page.decode(errors="replace")):
            path = unquote(urlsplit(urljoin(base, html.unescape(link))).path)
            parent, _, name = path.rstrip("/").rpartition("/")
            if name and f"{parent}/" == unquote(base):
                names.add(name)
        return sorted(names)[:limit]


def _joined(url: str, key: str) -> str:
    """Add a key to the path of a URL, ahead of the query that may sign it."""
    if not key:
        return url
    path, mark, query = url.partition("#")[0].partition("?")
    return f"{path.rstrip('/')}/{quote(key.lstrip('/'))}{mark}{query}"


class S3Transport(Transport):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        options = options_of(location)
        options["config_kwargs"] = {**_CLIENT_DEFAULTS, **(options.get("config_kwargs") or {})}
        self._filesystem = fsspec.filesystem("s3", **{**options, "skip_instance_cache": True})

    @asynccontextmanager
    async def get(self, url: str, key: str, span: range | None) -> AsyncIterator[Answer]:
        from botocore.exceptions import ClientError

        bucket, path, version = self._split(url, key)
        if not path or (not key and url.endswith("/")):
            yield Answer(404, {}, _nothing)  # a bucket or a folder is no object
            return
        arguments = {"Key": path}
        if version:
            arguments["VersionId"] = version
        if span is not None:
            arguments["Range"] = range_header(span)
        try:
            response = await self._call("get_object", bucket, arguments)
        except ClientError as error:
            response = error.response
        body = response.get("Body")
        try:
            yield _answer(response)
        finally:
            if body is not None:
                body.close()

    async def names(self, url: str, key: str, limit: int) -> list[str]:
        bucket, path, _ = self._split(url, key)
        prefix = f"{path}/" if path else ""
        arguments: dict[str, Any] = {"Prefix": prefix, "Delimiter": "/"}
        names: set[str] = set()
        while len(names) < limit:
            # One more, for the empty object that some tools make to mark a folder.
            arguments["MaxKeys"] = min(limit - len(names) + 1, 1000)
            page = await self._call("list_objects_v2", bucket, arguments)
            paths = [entry["Key"] for entry in page.get("Contents", ())]
            paths += [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
            names |= {path.removeprefix(prefix).rstrip("/") for path in paths} - {""}
            if not page.get("IsTruncated"):
                break
            arguments["ContinuationToken"] = page["NextContinuationToken"]
        return sorted(names)[:limit]

    def _split(self, url: str, key: str) -> tuple[str, str, str | None]:
        bucket, path, version = self._filesystem.split_path(url)
        return bucket, "/".join(part for part in (path.rstrip("/"), key) if part), version

    async def _call(self, method: str, bucket: str, arguments: dict[str, Any]) -> Any:
        filesystem = self._filesystem
        await filesystem.set_session()
        client = await filesystem.get_s3(bucket)
        # These hold who pays, and the customer's encryption key, but also settings for writing.
        extra = {**filesystem.s3_additional_kwargs, **filesystem.req_kw}
        if extra:
            operation = client.meta.method_to_api_mapping[method]
            accepted = client.meta.service_model.operation_model(operation).input_shape.members
            extra = {name: value for name, value in extra.items() if name in accepted}
        return await getattr(client, method)(**{**extra, "Bucket": bucket, **arguments})


def _answer(response: dict[str, Any]) -> Answer:
    metadata, body = response["ResponseMetadata"], response.get("Body")
    code = response.get("Error", {}).get("Code") or ""
    # S3 reports its own time-out as a bad request.
    status = 408 if code == "RequestTimeout" else metadata["HTTPStatusCode"]
    read = _nothing if body is None else partial(body.read, _PART_BYTES)
    return Answer(status, metadata["HTTPHeaders"], read, detail="" if code.isdigit() else code)


async def _nothing() -> bytes:
    return b""

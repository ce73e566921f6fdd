"""The interface for GET requests that HTTP and S3 share, and its implementation for S3.

Both transports use the sessions of fsspec's file systems, but not their methods. Those hide the
status and the headers that give an object's version, and report some failures as "not found".
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import unquote

import fsspec

from dask_sampling.errors import MissingFileError, StorageError
from dask_sampling.storage.location import Location, without_credentials
from dask_sampling.storage.reader import Piece
from dask_sampling.storage.remote.concurrent import IN_FLIGHT, Link
from dask_sampling.storage.remote.failures import BadStatus
from dask_sampling.storage.remote.filesystems import options_of

CONNECT_SECONDS, SILENCE_SECONDS = 10, 30
_CONTENT_RANGE = re.compile(r"bytes[ =]\s*(\d+)-(\d+)/(\d+)", re.IGNORECASE)
_PART_BYTES = 1 << 20
_CLIENT_DEFAULTS = {
    "max_pool_connections": IN_FLIGHT,
    "connect_timeout": CONNECT_SECONDS,
    "read_timeout": SILENCE_SECONDS,
    # The reader retries, and botocore's attempts would multiply with its own.
    "retries": {"total_max_attempts": 1},
}


@dataclass
class Response:
    """A response whose body has not been read."""

    status: int
    #: By lower-case name.
    headers: Mapping[str, str]
    #: Returns the next part of the body, or empty bytes at its end.
    read: Callable[[], Awaitable[bytes]]
    #: Whether the body is compressed in transit. The sizes in the headers are then not the
    #: object's.
    encoded: bool = False
    #: The server's own words for an error.
    detail: str = ""
    #: The first and the last byte of a partial body, and the object's size.
    _range: re.Match[str] | None = field(init=False)

    def __post_init__(self) -> None:
        header = self.headers.get("content-range", "") if self.status == 206 else ""
        self._range = _CONTENT_RANGE.match(header)

    @property
    def tag(self) -> str | None:
        # A proxy may mark an ETag as weak on some responses only.
        etag = self.headers.get("etag", "").removeprefix("W/").strip('"')
        return etag or self.headers.get("last-modified")

    @property
    def start(self) -> int:
        """Where in the object the body begins."""
        return int(self._range[1]) if self._range else 0

    @property
    def size(self) -> int | None:
        """The size of the whole object, if the headers tell."""
        if self.encoded:
            return None
        if self.status == 206:
            return int(self._range[3]) if self._range else None
        length = self.headers.get("content-length", "")
        return int(length) if length.isdecimal() else None

    def part_of(self, piece: Piece) -> Piece:
        """Return a piece, or its beginning if the server says that it sends no more of it."""
        sent = int(self._range[2]) + 1 - piece.start if self._range else 0
        if 0 < sent < len(piece.room):
            return Piece(piece.key, piece.start, piece.room[:sent])
        return piece

    def failure(self) -> BadStatus:
        headers = self.headers
        return BadStatus(self.status, self.detail, headers.get("retry-after"), headers.get("date"))


class Transport(ABC):
    """The connections to one server, shared by all the readers of a process."""

    def __init__(self, location: Location) -> None:
        self.link = Link()
        # Keep the options alive. The cache is keyed by their repr, which for some objects is only a
        # memory address that could be reused.
        self._options = location.options

    @abstractmethod
    def get(self, url: str, key: str, span: range | None) -> AbstractAsyncContextManager[Response]:
        """Ask for some bytes, or all, of the object ``key`` below ``url``."""

    @abstractmethod
    async def names(self, url: str, key: str, limit: int) -> list[str]:
        """List the names directly below ``key``."""


def range_header(span: range) -> str:
    """Format a Range header. A range that starts below 0 counts from the end of the object."""
    return f"bytes={span.start}" if span.start < 0 else f"bytes={span.start}-{span.stop - 1}"


class S3Transport(Transport):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        options = options_of(location)
        options["config_kwargs"] = {**_CLIENT_DEFAULTS, **(options.get("config_kwargs") or {})}
        # Unless it is aware of versions, s3fs drops the one that a URL names.
        options |= {"skip_instance_cache": True, "version_aware": True}
        self._filesystem = fsspec.filesystem("s3", **options)

    @asynccontextmanager
    async def get(self, url: str, key: str, span: range | None) -> AsyncIterator[Response]:
        from botocore.exceptions import ClientError

        bucket, path, version = self._split(url, key)
        if not path or (not key and url.endswith("/")):
            yield Response(404, {}, _nothing)  # a bucket or a folder is no object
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
            # "null" is the version of an object from before its bucket had versions.
            if version and body is not None and response.get("VersionId", "null") != version:
                raise StorageError(
                    f"{without_credentials(url)} was not sent in the version that its URL names: "
                    "the bucket keeps no versions. Leave out versionId to read the latest."
                )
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
        if "?versionId=" in url and (key or not version):
            raise MissingFileError(
                f"{without_credentials(url)} does not exist in the version that its URL names. "
                "Check the versionId, which names one object, and so never a Zarr folder."
            )
        path = "/".join(part for part in (path.rstrip("/"), key) if part)
        return bucket, path, version and unquote(version)

    async def _call(self, method: str, bucket: str, arguments: dict[str, Any]) -> Any:
        filesystem = self._filesystem
        await filesystem.set_session()
        client = await filesystem.get_s3(bucket)
        # These hold the requester-pays flag and the customer's encryption key, but also settings
        # for writing, which a read would refuse.
        extra = {**filesystem.s3_additional_kwargs, **filesystem.req_kw}
        if extra:
            operation = client.meta.method_to_api_mapping[method]
            accepted = client.meta.service_model.operation_model(operation).input_shape.members
            extra = {name: value for name, value in extra.items() if name in accepted}
        return await getattr(client, method)(**{**extra, "Bucket": bucket, **arguments})


def _answer(response: dict[str, Any]) -> Response:
    metadata, body = response["ResponseMetadata"], response.get("Body")
    code = response.get("Error", {}).get("Code") or ""
    # S3 reports its own time-out as a bad request.
    status = 408 if code == "RequestTimeout" else metadata["HTTPStatusCode"]
    read = _nothing if body is None else partial(body.read, _PART_BYTES)
    return Response(status, metadata["HTTPHeaders"], read, detail="" if code.isdigit() else code)


async def _nothing() -> bytes:
    return b""

"""GET requests through the client of s3fs, whose own reads do not tell which version answered."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import fsspec

from dask_sampling.storage.location import Location
from dask_sampling.storage.remote.concurrent import IN_FLIGHT
from dask_sampling.storage.remote.filesystems import options_of
from dask_sampling.storage.remote.transport import (
    CONNECT_SECONDS,
    SILENCE_SECONDS,
    Answer,
    Transport,
    range_header,
)

_PART_BYTES = 1 << 20
_CLIENT_DEFAULTS = {
    "max_pool_connections": IN_FLIGHT,
    "connect_timeout": CONNECT_SECONDS,
    "read_timeout": SILENCE_SECONDS,
    # The reader retries, and botocore's attempts would multiply with its own.
    "retries": {"total_max_attempts": 1},
}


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

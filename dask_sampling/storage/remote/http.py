"""GET requests through the session of fsspec's HTTP file system.

Its own methods hide the status and the headers, and report some failures as "not found".
"""

from __future__ import annotations

import html
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import fsspec

from dask_sampling.storage.location import Location
from dask_sampling.storage.remote.failures import BadStatus
from dask_sampling.storage.remote.filesystems import options_of
from dask_sampling.storage.remote.transport import (
    CONNECT_SECONDS,
    SILENCE_SECONDS,
    Answer,
    Transport,
    range_header,
)

_LINK = re.compile(r"""<a\s[^>]*?href=(["'])(.*?)\1""", re.IGNORECASE)
_LONGEST_PAGE = 4 << 20


class HttpTransport(Transport):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        options = options_of(location)
        import aiohttp

        self._filesystem = fsspec.filesystem("http", **{**options, "skip_instance_cache": True})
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
            found = {name.lower(): value for name, value in response.headers.items()}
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

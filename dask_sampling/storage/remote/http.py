"""GET requests to HTTP servers: URLs go out exactly as given, so that signatures hold."""

from __future__ import annotations

import html
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import aiohttp
import fsspec
from yarl import URL

from dask_sampling.storage.location import Location
from dask_sampling.storage.remote.concurrent import IN_FLIGHT
from dask_sampling.storage.remote.filesystems import options_of
from dask_sampling.storage.remote.transports import (
    CONNECT_SECONDS,
    SILENCE_SECONDS,
    Response,
    Transport,
    range_header,
)

_LINK = re.compile(r"""<a\s[^>]*?href=(["'])(.*?)\1""", re.IGNORECASE)
_LONGEST_PAGE = 4 << 20
_SERVER_AND_TARGET = re.compile(r"([^/]*//[^/?#]*)([^#]*)")
_NEEDS_ESCAPE = re.compile(r"%(?![0-9A-Fa-f]{2})|[^A-Za-z0-9%._~!$&'()*+,;=:@/?-]")
# Browsers send brackets and the like in a query as they are, and so a signature may cover them.
_NEEDS_ESCAPE_IN_QUERY = re.compile(r'%(?![0-9A-Fa-f]{2})|[^!-~]|["<>]')
_DOT_SEGMENT = re.compile(r"/\.\.?(/|$)")


class HttpTransport(Transport):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        options = {"get_client": _new_session, **options_of(location), "skip_instance_cache": True}
        self._filesystem = fsspec.filesystem("http", **options)
        self._arguments: dict[str, Any] = dict(self._filesystem.kwargs)
        headers = dict(self._arguments.pop("headers", None) or {})
        # Turn compression off, because a Range header counts the bytes as they are sent.
        self._headers = {**headers, "Accept-Encoding": "identity"}
        if "timeout" not in self._filesystem.client_kwargs:
            # aiohttp's default would wait 5 minutes on a dead server, and cut off a slow one.
            timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
            self._arguments.setdefault("timeout", timeout)
        self._arguments["raise_for_status"] = False

    @asynccontextmanager
    async def get(self, url: str, key: str, span: range | None) -> AsyncIterator[Response]:
        session: aiohttp.ClientSession = await self._filesystem.set_session()
        headers = self._headers if span is None else {**self._headers, "Range": range_header(span)}
        response = await session.get(
            _address(_joined(url, key)), headers=headers, **self._arguments
        )
        async with response:
            found = response.headers
            encoded = found.get("content-encoding", "").lower() in ("gzip", "deflate", "br", "zstd")
            yield Response(response.status, found, response.content.readany, encoded)

    async def names(self, url: str, key: str, limit: int) -> list[str]:
        """Read the links of the folder's index page."""
        folder = f"{key}/"
        async with self.get(url, folder, None) as answer:
            if answer.status != 200:
                raise answer.failure()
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


class _EscapedRequest(aiohttp.ClientRequest):
    """A request that escapes the characters which a server left unescaped in a redirect."""

    def __init__(self, method: str, url: URL, **arguments: Any) -> None:
        if _NEEDS_ESCAPE.search(url.raw_path_qs):
            url = _address(str(url))
        super().__init__(method, url, **arguments)


async def _new_session(**settings: Any) -> aiohttp.ClientSession:
    pool = settings.pop("connector", None) or aiohttp.TCPConnector(limit=IN_FLIGHT)
    # A redirect often leads to a signed URL, whose spelling must not change.
    exact: dict[str, Any] = {"requote_redirect_url": False, "request_class": _EscapedRequest}
    return aiohttp.ClientSession(connector=pool, **(exact | settings))


@lru_cache(maxsize=256)
def _address(url: str) -> URL:
    """Escape only illegal characters. yarl would also rewrite escapes, breaking a signature."""
    server, target = _split(url)
    if "?" not in target and _DOT_SEGMENT.search(target):
        return URL(url)
    path, mark, query = target.partition("?")
    path = _NEEDS_ESCAPE.sub(lambda found: quote(found[0]), path)
    query = _NEEDS_ESCAPE_IN_QUERY.sub(lambda found: quote(found[0]), query)
    return URL(f"{URL(server)}{path}{mark}{query}", encoded=True)


def _split(url: str) -> tuple[str, str]:
    """Return the part of a URL that names the server, and the part that is sent to it."""
    found = _SERVER_AND_TARGET.match(url)
    return (found[1], found[2]) if found else (url, "")


def _joined(url: str, key: str) -> str:
    """Add a key to the path of a URL, ahead of the query that may sign it."""
    if not key:
        return url
    path, mark, query = url.partition("#")[0].partition("?")
    return f"{path.rstrip('/')}/{quote(key.lstrip('/'))}{mark}{query}"

"""GET requests to HTTP servers: URLs go out as given, and permanent redirects are remembered."""

from __future__ import annotations

import html
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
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
    Answer,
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
_PERMANENT = (301, 308)
_NOT_TO_BE_KEPT = re.compile(r"no-store|no-cache|max-age=0\b", re.IGNORECASE)
_MOVES_KEPT = 1024
# The options that say how to reach any server, and not who is asking.
_ROUTE = ("timeout", "ssl", "proxy", "proxy_auth", "proxy_headers", "trust_env")


class HttpTransport(Transport):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._settings = options_of(location)
        self._client = _Client(self._settings)
        self._moves: dict[str, _Moves] = {}

    @asynccontextmanager
    async def get(self, url: str, key: str, span: range | None) -> AsyncIterator[Answer]:
        moves = self._moves.get(url)
        response = None if moves is None else await self._get_moved(moves, key, span)
        if response is None:
            response = await self._client.get(_address(_joined(url, key)), span)
            if response.history:
                self._note_move(url, key, response)
        async with response:
            found = response.headers
            encoded = found.get("content-encoding", "").lower() in ("gzip", "deflate", "br", "zstd")
            yield Answer(response.status, found, response.content.readany, encoded)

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

    def forget(self, url: str) -> None:
        self._moves.pop(url, None)

    async def _get_moved(
        self, moves: _Moves, key: str, span: range | None
    ) -> aiohttp.ClientResponse | None:
        """Ask where an object has moved to. Only its own URL may say that it is not to be had."""
        if (place := moves.place_of(key)) is None:
            return None
        if (client := self._client if place.is_same_origin else self._anonymous) is None:
            return None
        with suppress(aiohttp.ClientError, TimeoutError):
            response = await client.get(_address(place.url), span, redirected=True)
            if response.ok:
                return response
            response.release()
            moves.refused |= response.status in (401, 403)
        moves.places.pop(key, None)
        return None

    def _note_move(self, url: str, key: str, response: aiohttp.ClientResponse) -> None:
        if (place := _Place.after(url, [*response.history, response])) is None:
            return
        if len(self._moves) >= _MOVES_KEPT:
            self._moves.clear()
        self._moves.setdefault(url, _Moves()).note(key, place)

    @cached_property
    def _anonymous(self) -> _Client | None:
        """A client with none of the caller's credentials, unless only theirs knows the way."""
        session = self._settings.get("client_kwargs") or {}
        if "get_client" in self._settings or "connector" in session:
            return None
        return _Client({**_route_in(self._settings), "client_kwargs": _route_in(session)})


class _Client:
    """A session, and the arguments of its requests, from the options of fsspec's file system."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        options = {"get_client": _new_session, **options, "skip_instance_cache": True}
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

    async def get(
        self, address: URL, span: range | None, *, redirected: bool = False
    ) -> aiohttp.ClientResponse:
        session: aiohttp.ClientSession = await self._filesystem.set_session()
        headers = self._headers if span is None else {**self._headers, "Range": range_header(span)}
        arguments = {**self._arguments, "params": None} if redirected else self._arguments
        return await session.get(address, headers=headers, **arguments)


class _Request(aiohttp.ClientRequest):
    """Escapes what a server should have escaped in the URL that it redirected to."""

    def __init__(self, method: str, url: URL, **arguments: Any) -> None:
        if _NEEDS_ESCAPE.search(url.raw_path_qs):
            url = _address(str(url))
        super().__init__(method, url, **arguments)


async def _new_session(**settings: Any) -> aiohttp.ClientSession:
    pool = settings.pop("connector", None) or aiohttp.TCPConnector(limit=IN_FLIGHT)
    # A redirect often leads to a signed URL.
    exact: dict[str, Any] = {"requote_redirect_url": False, "request_class": _Request}
    return aiohttp.ClientSession(connector=pool, **(exact | settings))


def _route_in(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _ROUTE if name in options}


@dataclass(frozen=True)
class _Place:
    """Where an object has moved for good."""

    url: str
    is_same_origin: bool

    @classmethod
    def after(cls, url: str, hops: list[aiohttp.ClientResponse]) -> _Place | None:
        """Return the end of the permanent redirects with which a request for ``url`` began."""
        count = next((n for n, hop in enumerate(hops) if not _is_permanent(hop)), 0)
        if not count:
            return None
        if len({hop.url.origin() for hop in hops[: count + 1]}) > 1:
            return cls(str(hops[count].url), is_same_origin=False)
        # With the user and the password, which a response's URL lacks.
        return cls(_split(url)[0] + hops[count].url.raw_path_qs, is_same_origin=True)

    def below(self, key: str) -> _Place:
        return _Place(_joined(self.url, key), self.is_same_origin)


@dataclass
class _Moves:
    """The permanent redirects of one URL, and of the keys below it."""

    places: dict[str, _Place] = field(default_factory=dict)
    #: Where the folder went, if a key went along. One key's move says nothing of the others.
    folder: _Place | None = None
    #: Whether a new place wants what only a request by way of the old one brings.
    refused: bool = False

    def note(self, key: str, place: _Place) -> None:
        if key and "" in self.places and self.places[""].below(key) == place:
            self.folder = self.places[""]
        elif len(self.places) < _MOVES_KEPT:
            self.places[key] = place

    def place_of(self, key: str) -> _Place | None:
        if self.refused:
            return None
        return self.places.get(key) or (self.folder and self.folder.below(key))


def _is_permanent(hop: aiohttp.ClientResponse) -> bool:
    caching = hop.headers.get("cache-control", "")
    return hop.status in _PERMANENT and not _NOT_TO_BE_KEPT.search(caching)


@lru_cache(maxsize=256)
def _address(url: str) -> URL:
    """Escape only what no URL may hold. yarl would also respell escapes, and break a signature."""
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

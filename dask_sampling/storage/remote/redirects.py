"""Keeps a caller's credentials from following a redirect to another server.

aiohttp drops only ``Authorization`` there, and forwards headers such as ``X-API-Key``.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp
from yarl import URL

# These headers describe the request and not the caller, so they may go to any server.
_HARMLESS = {"accept", "accept-encoding", "range", "user-agent"}


def guarding_credentials(options: Mapping[str, Any], url: str) -> dict[str, Any]:
    """Return the options of fsspec's HTTP file system, with a guard on every request."""
    session = options.get("client_kwargs") or {}
    private = {name.lower() for name in dict(options.get("headers") or {})}
    if options.get("auth") or session.get("auth"):
        private.add("authorization")
    if options.get("cookies") or session.get("cookies"):
        private.add("cookie")
    own = options.get("middlewares") or session.get("middlewares") or ()
    guard = _Guard(URL(url).origin(), tuple(sorted(private)))
    return {**options, "middlewares": (*own, guard)}


@dataclass(frozen=True)
class _Guard:
    """Takes the caller's headers off each request that goes to another origin."""

    home: URL
    private: tuple[str, ...]

    async def __call__(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if not self._is_home(request.url):
            session = request.session
            names = {*self.private, *map(str.lower, session.headers)}
            for name in (names | {"authorization"} if session.auth else names) - _HARMLESS:
                request.headers.popall(name, None)
        return await send(request)

    def _is_home(self, url: URL) -> bool:
        home = self.home
        is_upgrade = (home.scheme, home.port, url.scheme, url.port) == ("http", 80, "https", 443)
        is_same_port = (url.scheme, url.port) == (home.scheme, home.port)
        return url.host == home.host and (is_same_port or is_upgrade)

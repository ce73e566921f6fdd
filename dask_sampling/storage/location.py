"""Where a file or folder is, as a small picklable address that never shows a secret."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from dask_sampling.errors import ArgumentTypeError

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_FILE_URL = re.compile(r"file:(?://localhost(?=/)|//|(?=/))", re.IGNORECASE)
_SHORT_LOCAL_SCHEME = re.compile("^(file|local):(?!//)")
# Splits a chained URL into its links. The "::" inside an IPv6 address is not a separator.
_CHAIN = re.compile(r"::(?=[A-Za-z][A-Za-z0-9+.-]+(?:://|::))")
# fsspec takes a last link that has no protocol for a local path.
_ANY_LINK = re.compile(r"::(?![0-9A-Fa-f:.]*\])")
# A password may hold an unescaped "/", "?" or "#", unlike the port that may follow a host.
_ACCOUNT = re.compile(r"(?<=://)(?:[^/?#:@\[]*:(?!\d*(?:[/?#]|$))[^@]*@)?(?:[^/?#]*@)?")


def key_in(path: str, name: str) -> str:
    """Return the key of ``name`` in the folder whose key is ``path``."""
    return f"{path}/{name}" if path else name


def without_credentials(url: str) -> str:
    """Return a URL without its user, password and query."""
    links = (_ACCOUNT.sub("", link, count=1).partition("?")[0] for link in _CHAIN.split(url))
    return "::".join(links)


def credentials_in(url: str) -> Iterator[str]:
    """Give the parts of a URL that ``without_credentials`` leaves out."""
    for link in _CHAIN.split(url):
        if account := _ACCOUNT.search(link):
            yield account[0].removesuffix("@").partition(":")[2]
            yield from re.split("[:/?#@]", account[0])
        for parameter in link.partition("?")[2].split("&"):
            yield parameter.partition("=")[2] or parameter


def _without_local_scheme(text: str) -> str:
    """Return the path that a ``file://`` URL names, and any other text as it is."""
    if not (scheme := _FILE_URL.match(text)):
        return text.removeprefix("local://")
    literal = text[scheme.end() :]
    if literal.startswith("/") and os.path.splitdrive(literal[1:])[0]:
        literal = literal[1:]  # /C:/folder
    path = unquote(literal, errors="surrogateescape")
    # fsspec writes such URLs without escaping, so a percent sign may also be just that.
    return literal if _missing_parts(literal) < _missing_parts(path) else path


def _missing_parts(path: str) -> int:
    parent = os.path.dirname(path)
    return 0 if parent == path or os.path.lexists(path) else 1 + _missing_parts(parent)


def checked_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise ArgumentTypeError(f"storage_options must be a dict, not a {type(given).__name__}.")
    return dict(given or {})


@dataclass(frozen=True, repr=False)
class Location:
    """An absolute path or a URL. Keys name the objects below it, and ``""`` names itself.

    With ``archive`` set, it is a zip file and keys name its members.
    """

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)
    archive: bool = False
    #: Creates the reader for a zarr store that the caller passed in. The URL is then only a name.
    opener: Callable[[Location], Any] | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls, source: str | os.PathLike[str], options: Mapping[str, Any] | None = None
    ) -> Location:
        own = checked_options(options)
        text = _without_local_scheme(os.fsdecode(source))
        if _SCHEME.match(text):
            return cls(text, own)
        # Not abspath: it would drop "link/..", which the system resolves to another folder.
        path = os.path.expanduser(text)
        return cls(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))

    @cached_property
    def remote(self) -> bool:
        return _SCHEME.match(self.url) is not None

    @property
    def protocols(self) -> list[str]:
        """The URL's protocol, or those of a chain such as ``zip://a.npy::s3://bucket/b.zip``."""
        links = (link.partition("://") for link in _CHAIN.split(self.url))
        return [name.lower() for name, mark, _ in links if mark or name.isalnum()]

    @property
    def last_link(self) -> str:
        """The URL that a chain such as ``simplecache::s3://bucket/a.h5`` ends in."""
        return _CHAIN.split(self.url)[-1]

    def public_name(self) -> str:
        """Return a name that is safe to share. The path of an HTTP URL may itself be a secret."""
        if self.remote and self.protocols[-1] in ("http", "https"):
            return "/".join(without_credentials(self.last_link).partition("#")[0].split("/")[:3])
        return self.name()

    def local_path(self) -> str | None:
        """Return the real path on this machine, that of ``zip://a.npy::b.zip`` included."""
        if not self.remote:
            return os.path.realpath(self.url)
        last = Location.of(_SHORT_LOCAL_SCHEME.sub("", _ANY_LINK.split(self.url)[-1]))
        return None if last.remote else last.local_path()

    def unchained(self) -> tuple[str, str]:
        """Return the first link of a chain, and the rest, which is empty if there is no chain."""
        first, *rest = _ANY_LINK.split(self.url, maxsplit=1)
        return first, _SHORT_LOCAL_SCHEME.sub("", "".join(rest))

    def name(self, key: str = "") -> str:
        """Return the address of ``key`` for people to read, without credentials."""
        shown = without_credentials(self.url) if self.remote else self.url
        return f"{shown.rstrip('/')}/{key}" if key else shown

    def digest(self) -> str:
        """Return a hash of the URL and its options, which may name the endpoint."""
        options = sorted((key, repr(value)) for key, value in self.options.items())
        return hashlib.sha256(repr((self.url, options, self.archive)).encode()).hexdigest()[:32]

    def __repr__(self) -> str:
        return f"Location({self.name()!r})"

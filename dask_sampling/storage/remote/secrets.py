"""Takes a location's credentials out of text that another library wrote."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, unquote

from dask_sampling.storage.location import Location, credentials_in, without_credentials

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://\S+")
_PUBLIC_OPTIONS = {"endpoint_url", "region_name", "host", "profile"}
# Shorter values, such as the 1 of "?dl=1", would blot out the rest of the message.
_SHORTEST = 4


def scrub(text: str, location: Location) -> str:
    """Return ``text`` without the credentials of any URL, or any value of the options."""
    found = {*credentials_in(location.url), *_in_options(location.options)}
    spellings = {
        spelling
        for secret in found
        for spelling in (secret, unquote(secret), quote(secret, safe=""), repr(secret)[1:-1])
        if len(spelling) >= _SHORTEST
    }
    # A redirect may have led to a signed URL that the location knows nothing of.
    text = _URL.sub(lambda url: without_credentials(url[0]), text)
    for secret in sorted(spellings, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _in_options(value: object) -> Iterator[str]:
    if isinstance(value, bytes):
        yield value.decode("latin-1")
    elif isinstance(value, str):
        yield from (value, *value.split(), *credentials_in(value))
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from credentials_in(str(item)) if name in _PUBLIC_OPTIONS else _in_options(item)
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _in_options(item)

"""Retries transient failures, and turns permanent ones into errors that show no secret."""

from __future__ import annotations

import random
import re
import socket
import ssl
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC
from email.utils import parsedate_to_datetime
from http.client import responses
from typing import TypeVar
from urllib.parse import quote, unquote

from dask_sampling.errors import (
    Argument,
    Message,
    MissingExtraError,
    MissingFileError,
    SamplingError,
    StorageError,
)
from dask_sampling.storage.location import Location, credentials_in, without_credentials

Result = TypeVar("Result")

#: The longest wait, in seconds, before each new attempt at one request.
BACKOFF: Sequence[float] = (0.04, 0.15, 0.5, 1.5, 3.0, 6.0)
_LONGEST_RETRY_AFTER = 30.0
_NETWORK_ERRORS = {
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "botocore.exceptions": ("ConnectionError", "HTTPClientError", "IncompleteReadError"),
    "botocore.parsers": ("ResponseParserError",),
    "fsspec.exceptions": ("FSTimeoutError",),
}
# A separate generator, so that retries do not disturb the caller's use of ``random``.
_jitter = random.SystemRandom()
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://\S+")
_PUBLIC_OPTIONS = {"endpoint_url", "region_name", "host", "profile"}
# Shorter secrets are not masked. Masking the 1 of "?dl=1" would make the message unreadable.
_SHORTEST_SECRET = 4


class BadStatus(Exception):
    """The server answered with an error."""

    def __init__(
        self, status: int, detail: str = "", retry_after: str | None = None, date: str | None = None
    ) -> None:
        super().__init__(f"the server answered {status} {detail or responses.get(status, '')}")
        self.status = status
        self.retry_after = _seconds_to_wait(retry_after or "", date or "")


def _seconds_to_wait(retry_after: str, date: str) -> float:
    """Parse ``Retry-After``: seconds, or a date that is compared with the server's own clock."""
    if retry_after.strip().isdecimal():
        return float(retry_after)
    return max(0.0, (_timestamp(retry_after) or 0) - (_timestamp(date) or time.time()))


def _timestamp(date: str) -> float | None:
    try:
        moment = parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


class BadBody(Exception):
    """The server sent other bytes than it was asked for, or fewer."""


class Attempts:
    """Counts the failures of one request, and decides whether to try again."""

    def __init__(self, location: Location, key: str, verb: str = "read") -> None:
        self._location, self._key, self._verb = location, key, verb
        self._failed = 0

    def wait_after(self, error: Exception, retries: int | None = None) -> float | SamplingError:
        """Return the seconds until the next attempt, or the error to give up with.

        Raise the error outside the ``except`` block, so that it is not chained to the original
        exception, which may show a secret.
        """
        if isinstance(error, SamplingError):
            return error
        self._failed += 1
        if not is_transient(error) or self._failed > len(BACKOFF[:retries]):
            return self._final(error)
        asked = min(error.retry_after, _LONGEST_RETRY_AFTER) if isinstance(error, BadStatus) else 0
        return asked + BACKOFF[self._failed - 1] * _jitter.uniform(0.5, 1)

    def _final(self, error: Exception) -> SamplingError:
        cause = _underlying_cause(error)
        text = str(cause)
        if not isinstance(cause, BadStatus | BadBody):
            text = f"{type(cause).__name__}: {text}" if text else type(cause).__name__
        text = " ".join(scrub(text, self._location).split()).rstrip(".")
        tried = f" after {self._failed} attempts" if self._failed > 1 else ""
        message = f"{self._location.name(self._key)} cannot be {self._verb}{tried}: {text}."
        if isinstance(error, ImportError):
            return MissingExtraError(message)
        kind = MissingFileError if is_absent(error) else StorageError
        return kind(Message(f"{message} ", _advice(error)))


def retried(
    location: Location, action: Callable[[], Result], *, key: str = "", verb: str = "written"
) -> Result:
    """Call ``action`` until it works or fails for good, with an error that shows no secret."""
    attempts = Attempts(location, key, verb)
    while True:
        try:
            return action()
        except Exception as error:
            wait = attempts.wait_after(error)
        if isinstance(wait, SamplingError):
            raise wait
        time.sleep(wait)


def is_transient(error: BaseException) -> bool:
    """Tell whether the same request may work a moment later."""
    if _caused_by(error, ssl.SSLCertVerificationError):
        return False
    if (status := status_of(error)) is not None:
        return status in (408, 429) or (status >= 500 and status not in (501, 505))
    network = [
        getattr(sys.modules[module], name)
        for module, names in _NETWORK_ERRORS.items()
        for name in names
        if hasattr(sys.modules.get(module), name)
    ]
    return _caused_by(error, BadBody, ConnectionError, TimeoutError, *network)


def is_absent(error: BaseException) -> bool:
    """Tell whether an object is really missing.

    fsspec raises ``FileNotFoundError`` for some other failures too.
    """
    if not isinstance(error, FileNotFoundError):
        return False
    return status_of(error) in (None, 404) and not is_transient(error) and not _is_refusal(error)


def is_unreachable(error: BaseException) -> bool:
    """Tell whether no server answers at all, as after a typo in the host or the port."""
    return _caused_by(error, ConnectionRefusedError, socket.gaierror)


def is_disconnected(error: BaseException) -> bool:
    """Tell whether a file system has lost its connection, including SFTP's by paramiko."""
    if type(error) is OSError:
        return str(error) == "Socket is closed"
    return isinstance(error, EOFError | ConnectionError) or type(error).__name__ == "SSHException"


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error of aiohttp, botocore, gcsfs or Azure."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        found = [getattr(cause, name, None) for name in ("status", "status_code")]
        if isinstance(response, dict):
            found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        # This is gcsfs's error. In other errors, "code" is not an HTTP status.
        elif type(cause).__name__ == "HttpError":
            found.append(getattr(cause, "code", None))
        for status in found:
            if isinstance(status, int) and 300 <= status < 600:
                return status
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is None:
            return
        yield error
        # botocore keeps the cause among its arguments.
        wrapped = getattr(error, "kwargs", None)
        inner = wrapped.get("error") if isinstance(wrapped, dict) else None
        error = error.__cause__ or (inner if isinstance(inner, BaseException) else None)


def _caused_by(error: BaseException, *kinds: type[BaseException]) -> bool:
    return any(isinstance(cause, kinds) for cause in _causes(error))


def _underlying_cause(error: BaseException) -> BaseException:
    if isinstance(error, FileNotFoundError) and not is_absent(error):
        others = (cause for cause in _causes(error) if not isinstance(cause, FileNotFoundError))
        return next(others, error)
    return error


def _is_refusal(error: BaseException) -> bool:
    return status_of(error) in (401, 403) or _caused_by(
        error, PermissionError, ssl.SSLCertVerificationError
    )


def _advice(error: BaseException) -> str:
    options = Argument("storage_options")
    if is_transient(error):
        return "Check that the server is up and that this machine reaches it, then try again."
    if status_of(error) in (401, 403) or isinstance(error, PermissionError):
        return Message(
            "Check the credentials in ",
            options,
            " or in the URL. A store that may not be listed can also answer so for an object "
            "that does not exist.",
        )
    if type(error).__name__ == "NoCredentialsError":
        return Message("Give keys in ", options, ", or {'anon': True} for a public bucket.")
    return Message("Check the URL and ", options, ".")


def scrub(text: str, location: Location) -> str:
    """Return ``text`` without the credentials of any URL, or any value of the options."""
    found = {*credentials_in(location.url), *_in_options(location.options)}
    spellings = {
        spelling
        for secret in found
        for spelling in (secret, unquote(secret), quote(secret, safe=""), repr(secret)[1:-1])
        if len(spelling) >= _SHORTEST_SECRET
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

"""Reads over HTTP or S3, where each response tells which version of the object it came from."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Bytes, Piece, Ranges, Version
from dask_sampling.storage.remote.concurrent import ConcurrentReader, Result, pieces_of
from dask_sampling.storage.remote.failures import BadBody
from dask_sampling.storage.remote.transports import Response, Transport

#: How many bytes the first request for a file fetches. They hold its magic bytes and first headers.
HEAD_BYTES = 1 << 16
_NOT_FOUND, _BEYOND_THE_END = 404, 416
_BUSY = (429, 503)


@dataclass
class _Wanted:
    """The pieces that are wanted from one object.

    If the server answers the request for one piece with the whole object, that piece becomes the
    ``filler``, and all the other pieces are copied from the same response.
    """

    pieces: list[Piece] = field(default_factory=list)
    filler: Piece | None = None


def _new_buffer(size: int) -> memoryview:
    return memoryview(bytearray(size))


class RangeReader(ConcurrentReader):
    """Reads with GET requests only, because servers and signed URLs often refuse HEAD."""

    def __init__(self, location: Location, transport: Transport) -> None:
        super().__init__(location, transport.link)
        self._transport = transport
        #: The bytes that arrived with each object's version, kept to save a later request.
        self._held: dict[str, Piece] = {}
        self._file_was_read = False
        #: Objects that were fetched on a guess. Each is handed out once.
        self._guessed: dict[str, bytes | None] = {}
        #: The keys to confirm beside the next ranges.
        self._due: set[str] = set()
        #: The keys that were confirmed that way, with no other object looked up since.
        self._confirmed: set[str] = set()

    def versions(self, keys: Sequence[str]) -> list[Version | None]:
        return self._look_up(self._version, keys)

    def versions_before(self, keys: Sequence[str], wanted: range) -> list[Version | None]:
        if self.link.ignores_ranges:
            return self.versions(keys)
        self._held = {}
        return self._look_up(partial(self._version_with, wanted), keys)

    def own_version(self, likely: Sequence[str]) -> Version | None:
        async def together() -> Any:
            # A server may refuse a folder's own address, so that must not cancel the guesses.
            both = self._all(self._version, [""]), self._all(self._guess, likely)
            return (await asyncio.gather(*both, return_exceptions=True))[0]

        found: list[Version | None] | BaseException = self._run(together())
        self.gap = self.link.gap()
        if isinstance(found, BaseException):
            raise found
        return found[0]

    def will_confirm(self, key: str) -> None:
        self._due |= {key} - self._confirmed

    def read_whole(self, keys: Sequence[str]) -> list[bytes | None]:
        found = {key: self._guessed.pop(key) for key in self._guessed.keys() & set(keys)}
        others = [key for key in keys if key not in found]
        found.update(zip(others, self._look_up(self._whole, others), strict=True))
        return [found[key] for key in keys]

    def _look_up(
        self, request: Callable[[str], Awaitable[Result]], keys: Sequence[str]
    ) -> list[Result]:
        if keys:
            self._confirmed = set()
        return self.each(request, keys)

    def read_into(self, ranges: Ranges, out: Bytes) -> None:
        wanted: dict[str, _Wanted] = defaultdict(_Wanted)
        for piece in pieces_of(ranges, out):
            held = self._held.get(piece.key)
            if held is not None and held.start <= piece.start and piece.end <= held.end:
                piece.room[:] = held.room[piece.start - held.start : piece.end - held.start]
            else:
                wanted[piece.key].pieces.append(piece)
        if not wanted:
            return
        # A range that comes with its object's pinned tag is of that version, whenever it arrives.
        # So a check that is sent after the pinning need not wait for the ranges.
        is_tagged = all(key in self.pinned and self.pinned[key].tag for key in wanted)
        due, confirmed = (self._due, self._due | self._confirmed) if is_tagged else (set(), set())
        self._due, self._confirmed = set(), set()
        self._fetch_all(wanted, sorted(due))
        self._confirmed = confirmed
        self._file_was_read |= "" in wanted

    def _fetch_all(self, wanted: dict[str, _Wanted], to_confirm: Sequence[str]) -> None:
        async def fetch(item: Piece | str) -> None:
            if isinstance(item, Piece):
                await self._fetch(wanted, item)
            elif await self._version(item) is None:
                raise self.missing(item)

        # If the server probably ignores ranges, first ask for one piece of each object, as its
        # response may hold all the others.
        ahead = 1 if self.link.ignores_ranges else 0
        self.each(fetch, [piece for own in wanted.values() for piece in own.pieces[:ahead]])
        unfilled = [own for own in wanted.values() if own.filler is None]
        rest: list[Piece | str] = [piece for own in unfilled for piece in own.pieces[ahead:]]
        self.each(fetch, [*to_confirm, *rest])

    def download(self, key: str, file: IO[bytes]) -> None:
        if self.link.ignores_ranges:
            self.each(partial(self._stream, file), [key])  # else each batch would start over
        else:
            super().download(key, file)

    def names(self, key: str, limit: int) -> list[str]:
        return self.listed(partial(self._transport.names, self.location.url, limit=limit), key)

    def confirm(self, keys: Iterable[str]) -> None:
        # Each range of a single file arrived with its version, so it needs no further check.
        known = self._confirmed | ({""} if self._file_was_read else set())
        super().confirm(key for key in keys if key not in known)

    @asynccontextmanager
    async def _get(self, key: str, span: range | None) -> AsyncIterator[Response]:
        began = time.perf_counter()
        async with self._transport.get(self.location.url, key, span) as answer:
            self.link.latencies.append(time.perf_counter() - began)
            of_range = span is not None and answer.status in (206, _BEYOND_THE_END)
            if not of_range and answer.status not in (200, _NOT_FOUND):
                raise answer.failure()
            if span is not None and answer.status == 206:
                self.link.ignores_ranges = answer.size is None
            elif span is not None and answer.status == 200:
                self.link.ignores_ranges |= answer.size is None or answer.size > span.stop
            yield answer

    async def _version(self, key: str) -> Version | None:
        opening = not key and key not in self.pinned
        span = range(HEAD_BYTES if opening else 1)
        async with self._get(key, span) as answer:
            if answer.status == _NOT_FOUND:
                return None
            if answer.status != _BEYOND_THE_END and answer.size is not None:
                # Reading the body also frees the connection for the next request.
                head = answer.part_of(Piece(key, 0, _new_buffer(min(len(span), answer.size))))
                await self._fill(answer, [head])
                version = self.pin(key, Version(answer.size, answer.tag))
                if opening:
                    self._held[key] = head
                return version
        # Ask without a range: an empty object has none, and some servers omit the size from a
        # partial response.
        async with self._get(key, None) as answer:
            if answer.status == _NOT_FOUND:
                return None
            size = answer.size
            if size is None:
                size = sum([len(part) async for part in self._body(answer)])
            return self.pin(key, Version(size, answer.tag))

    async def _version_with(self, span: range, key: str) -> Version | None:
        """Get an object's version by fetching ``span``, and keep those bytes for the next read.

        Not every server supports a range that counts from the end. Then only the version is
        fetched.
        """
        async with self._transport.get(self.location.url, key, span) as answer:
            if answer.status == _NOT_FOUND:
                return None
            if answer.status in _BUSY:
                raise answer.failure()
            if answer.status == 206 and answer.size is not None:
                size = min(len(span), answer.size)
                start = answer.size - size if span.start < 0 else 0
                if answer.start == start:
                    piece = answer.part_of(Piece(key, start, _new_buffer(size)))
                    await self._fill(answer, [piece])
                    self._held[key] = piece
                    return self.pin(key, Version(answer.size, answer.tag))
        return await self._version(key)

    async def _whole(self, key: str) -> bytes | None:
        async with self._get(key, None) as answer:
            if answer.status == _NOT_FOUND:
                return None
            content = b"".join([part async for part in self._body(answer)])
        if answer.size not in (None, len(content)):
            raise BadBody(f"the server sent {len(content)} of {answer.size} bytes")
        self.pin(key, Version(len(content), answer.tag))
        return content

    async def _guess(self, key: str) -> None:
        # If the object is needed after all, it is asked for again, with retries and an error.
        with suppress(Exception):
            self._guessed[key] = await self._whole(key)

    async def _stream(self, file: IO[bytes], key: str) -> None:
        file.seek(0)
        async with self._get(key, None) as answer:
            if answer.status == _NOT_FOUND:
                raise self.missing(key)
            size = self.pinned[key].size
            self.pin(key, Version(answer.size or size, answer.tag))
            async for part in self._body(answer):
                file.write(part)
        if file.tell() != size:
            raise BadBody(f"the server sent {file.tell()} of {size} bytes")

    async def _fetch(self, wanted: dict[str, _Wanted], piece: Piece) -> None:
        own = wanted[piece.key]
        left: Piece | None = piece
        while left is not None and (own.filler is None or own.filler is piece):
            left = await self._ask(own, piece, left)

    async def _ask(self, own: _Wanted, piece: Piece, left: Piece) -> Piece | None:
        """Ask for what is left of a piece, and return what is left after that."""
        # When the filler is retried, it must fetch the whole object again for the other pieces.
        span = None if own.filler is piece else range(left.start, left.end)
        async with self._get(piece.key, span) as answer:
            usable_range = answer.status == 206 and answer.size is not None
            if usable_range or answer.status in (200, _NOT_FOUND):
                return await self._accept(answer, own, piece, left)
        if answer.status == _BEYOND_THE_END:
            # This raises if it has been replaced by a shorter one.
            version = await self._version(piece.key)
            if version is not None and version.size < piece.end:
                raise self.truncated(piece.key)
        # The range is of a compressed body, or the server does not say what it is a range of.
        async with self._get(piece.key, None) as answer:
            return await self._accept(answer, own, piece, left)

    async def _accept(
        self, answer: Response, own: _Wanted, piece: Piece, left: Piece
    ) -> Piece | None:
        """Check an answer's version, and copy the piece from it, or every piece if it is whole."""
        key, size = piece.key, answer.size
        if answer.status == _NOT_FOUND:
            raise self.missing(key)
        if size is None:
            size = (self.pinned.get(key) or await self._version(key) or Version(0, None)).size
        self.pin(key, Version(size, answer.tag))
        if answer.status == 200 and own.filler is None:
            own.filler = piece
        if answer.status == 200 and own.filler is not piece:
            return None
        pieces = own.pieces if own.filler is piece else [left]
        if max(wanted.end for wanted in pieces) > size:
            raise self.truncated(key)
        if (sent := answer.part_of(left)) is left:
            await self._fill(answer, pieces)
            return None
        await self._fill(answer, [sent])
        return Piece(key, sent.end, left.room[len(sent.room) :])

    async def _fill(self, answer: Response, pieces: list[Piece]) -> None:
        """Copy pieces out of a response as it streams in, and stop reading after the last."""
        ahead = deque(sorted((piece for piece in pieces if piece.room), key=lambda p: p.start))
        position = answer.start
        if ahead and ahead[0].start < position:
            raise BadBody("the server sent another range than it was asked for")
        begun: list[Piece] = []
        while ahead or begun:
            part = memoryview(await answer.read())
            if not part:
                raise BadBody("the server sent fewer bytes than it was asked for")
            self.meter.bytes_read += len(part)
            end = position + len(part)
            while ahead and ahead[0].start < end:
                begun.append(ahead.popleft())
            for piece in begun:
                low, high = max(piece.start, position), min(piece.end, end)
                room = piece.room[low - piece.start : high - piece.start]
                room[:] = part[low - position : high - position]
            begun, position = [piece for piece in begun if piece.end > end], end

    async def _body(self, answer: Response) -> AsyncIterator[bytes]:
        while part := await answer.read():
            self.meter.bytes_read += len(part)
            yield part

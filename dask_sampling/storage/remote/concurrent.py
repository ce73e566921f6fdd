"""What remote readers share: requests run together on fsspec's event loop, each one retried."""

from __future__ import annotations

import asyncio
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fsspec.asyn import get_loop

from dask_sampling.errors import SamplingError, StorageError
from dask_sampling.storage.location import Location
from dask_sampling.storage.reader import Bytes, Piece, Ranges, Reader
from dask_sampling.storage.remote.failures import Attempts, is_transient, is_unreachable

Item = TypeVar("Item")
Result = TypeVar("Result")

#: The most requests in flight in one process, across all tasks. macOS allows 256 open files.
IN_FLIGHT = 128
# One connection cannot fill the network's bandwidth, so a long range is fetched in pieces.
_PIECE_BYTES = 8 << 20
_LINK_BYTES_PER_SECOND = 100e6
_REQUEST_CPU_SECONDS = 1.5e-4
_WIDEST_GAP = 1 << 20
_RETRIES_OF_UNKNOWN_HOST = 2

# One semaphore for each event loop, because a forked child has a new loop.
_slots: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]
_slots = weakref.WeakKeyDictionary()


@dataclass
class Link:
    """What has been measured about one server: its latency, and whether it ignores ranges."""

    #: The time to the first byte, in seconds, of the latest requests.
    latencies: deque[float] = field(default_factory=lambda: deque(maxlen=4 * IN_FLIGHT))
    ignores_ranges: bool = False

    def gap(self) -> int:
        """Return the widest gap between two ranges that costs less to read than a new request."""
        # Use the lowest latency, as the others include time spent waiting for our own event loop.
        latency = min(self.latencies.copy(), default=0.0)
        seconds = _REQUEST_CPU_SECONDS + latency / IN_FLIGHT
        return min(int(seconds * _LINK_BYTES_PER_SECOND), _WIDEST_GAP)


def pieces_of(ranges: Ranges, out: Bytes) -> Iterator[Piece]:
    for piece in ranges.pieces(out):
        for low in range(0, len(piece.room), _PIECE_BYTES):
            yield Piece(piece.key, piece.start + low, piece.room[low : low + _PIECE_BYTES])


class ConcurrentReader(Reader):
    """Blocks its caller while a batch of requests runs."""

    batch_bytes = 32 << 20
    prefers_whole = True

    def __init__(self, location: Location, link: Link) -> None:
        super().__init__(location)
        self.link, self.gap = link, link.gap()
        self._outage: StorageError | None = None

    def each(
        self, request: Callable[[Item], Awaitable[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Make a request for each key or piece. If one fails after its retries, cancel the rest."""
        if not items:
            return []
        try:
            return self._run(self._all(request, items))
        finally:
            self.gap = self.link.gap()

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(work, get_loop())
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def listed(self, request: Callable[[str], Awaitable[list[str]]], key: str) -> list[str]:
        """List a folder. A refused listing gives no names, but an outage is an error."""

        async def unless_refused(key: str) -> list[str]:
            try:
                return await request(key)
            except Exception as error:
                if is_transient(error):
                    raise
                return []

        return self.each(unless_refused, [key])[0]

    async def _all(
        self, request: Callable[[Item], Awaitable[Result]], items: Sequence[Item]
    ) -> list[Result]:
        slots = _slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(IN_FLIGHT))
        results: list[Any] = [None] * len(items)
        waiting = enumerate(items)

        async def work() -> None:
            for number, item in waiting:
                # The slot is held between attempts, so that a struggling server gets fewer
                # requests.
                async with slots:
                    results[number] = await self._retried(request, item)

        workers = [asyncio.create_task(work()) for _ in range(min(len(items), IN_FLIGHT))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
        return results

    async def _retried(self, request: Callable[[Item], Awaitable[Result]], item: Item) -> Result:
        attempts = Attempts(self.location, item.key if isinstance(item, Piece) else str(item))
        while True:
            try:
                return await request(item)
            except Exception as error:
                wait = attempts.wait_after(error, self._retries(error))
                if isinstance(wait, StorageError) and is_transient(error):
                    wait = self._outage = self._outage or wait
            if isinstance(wait, SamplingError):
                raise wait
            await asyncio.sleep(wait)

    def _retries(self, error: Exception) -> int | None:
        # Callers try other keys after a failure, and should not wait through all the retries for
        # each.
        if self._outage is not None:
            return 0
        unknown = not (self.link.latencies or self.pinned) and is_unreachable(error)
        return _RETRIES_OF_UNKNOWN_HOST if unknown else None

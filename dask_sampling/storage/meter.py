"""Counts what the current read fetches and decodes, for ``explain`` and for the tests."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Meter:
    """What one read cost, and which version of each file answered it."""

    bytes_read: int = 0
    chunks_decoded: int = 0
    versions: dict[str, object] = field(default_factory=dict)


_current: ContextVar[Meter | None] = ContextVar("meter", default=None)


def current_meter() -> Meter:
    """Return the meter of the enclosing ``metered`` block, or one that nobody reads."""
    return _current.get() or Meter()


@contextmanager
def metered() -> Iterator[Meter]:
    meter = Meter()
    token = _current.set(meter)
    try:
        yield meter
    finally:
        _current.reset(token)


@contextmanager
def counting_native_reads() -> Iterator[None]:
    """Add what a C library reads on this thread to the meter, where the kernel tells."""
    before = _thread_bytes_read()
    yield
    current_meter().bytes_read += _thread_bytes_read() - before


def _thread_bytes_read() -> int:
    try:
        with open("/proc/thread-self/io", "rb") as counters:
            return int(counters.readline().split()[1])
    except OSError:
        return 0

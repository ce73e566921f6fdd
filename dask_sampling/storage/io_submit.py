"""Many ``pread`` calls as one system call, through Linux's ``io_submit``.

A loop of short reads spends half its time in Python, so threads that run such loops only compete
for the GIL. A submitted batch releases the GIL, so threads run in parallel. If the system call is
missing or refused, ``read_batch`` reads nothing, and its caller reads the ranges one by one. A
sandbox may kill the process instead of refusing the call, so setting ``DASK_SAMPLING_IO_SUBMIT=0``
in the environment turns it off.
"""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import sys
from dataclasses import dataclass
from functools import cache

import numpy as np

from dask_sampling.plan.request import Ints
from dask_sampling.storage.reader import Bytes

# The most ranges in one call. A context reserves this much of the system's ``fs.aio-max-nr``.
_AT_ONCE = 256

# The 64-bit words of a little-endian kernel's struct iocb and struct io_event. The descriptor is
# the upper half of its word, and the opcode below it is 0, which means pread.
_REQUEST_WORDS, _TAG, _DESCRIPTOR, _ADDRESS, _SIZE, _START = 8, 0, 2, 3, 4, 5
_EVENT_WORDS, _RESULT = 4, 2


@dataclass(frozen=True)
class _CallNumbers:
    setup: int
    destroy: int
    submit: int
    get_events: int


_NUMBERS = {"x86_64": _CallNumbers(206, 207, 209, 208), "aarch64": _CallNumbers(0, 1, 2, 4)}
# Creating an I/O context is slow, so they are reused. They are not valid in a forked child.
_idle_contexts: list[int] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_contexts.clear)


def read_batch(descriptors: Ints, starts: Ints, sizes: Ints, places: Ints, out: Bytes) -> Ints:
    """Read ranges to their places in ``out``; return how much of each arrived."""
    counts = np.zeros(len(starts), np.int64)
    numbers = None if os.environ.get("DASK_SAMPLING_IO_SUBMIT") == "0" else _call_numbers()
    context = _take_context(numbers) if numbers else None
    if numbers is None or context is None:
        return counts
    # The kernel does not know the buffer's bounds, so a bad range would overwrite other memory.
    inside = (places >= 0) & (sizes >= 0) & (sizes <= out.nbytes - places)
    if not (inside.all() and out.flags.c_contiguous and out.flags.writeable):
        raise ValueError("a range lies outside its buffer")
    requests, tags = np.zeros((len(starts), _REQUEST_WORDS), np.int64), np.arange(len(starts))
    requests[:, _TAG], requests[:, _DESCRIPTOR] = tags, descriptors << 32
    requests[:, _ADDRESS] = _address_of(out) + places
    requests[:, _SIZE], requests[:, _START] = sizes, starts
    pointers = _address_of(requests) + tags * requests.strides[0]
    events = np.empty((len(starts), _EVENT_WORDS), np.int64)
    try:
        events = events[
            : _submit(numbers, context, _address_of(pointers), _address_of(events), len(starts))
        ]
    except BaseException:
        _call(numbers.destroy, context)  # waits until the kernel has let go of the buffer
        raise
    _idle_contexts.append(context)
    counts[events[:, _TAG]] = np.maximum(events[:, _RESULT], 0)
    return counts


def _submit(numbers: _CallNumbers, context: int, pointers: int, events: int, count: int) -> int:
    """Run requests until the kernel refuses one; return how many ran, and so left an event."""
    done = 0
    while done < count:
        waiting = _call(numbers.submit, context, min(_AT_ONCE, count - done), pointers + 8 * done)
        if waiting <= 0:
            break
        while waiting:
            room = events + 8 * _EVENT_WORDS * done
            finished = _call(numbers.get_events, context, waiting, waiting, room, 0)
            if finished < 0 and (cause := ctypes.get_errno()) != errno.EINTR:
                raise OSError(cause, os.strerror(cause))
            done, waiting = done + max(finished, 0), waiting - max(finished, 0)
    return done


def _take_context(numbers: _CallNumbers) -> int | None:
    try:
        return _idle_contexts.pop()
    except IndexError:
        context = ctypes.c_ulong(0)
        return None if _call(numbers.setup, _AT_ONCE, ctypes.addressof(context)) else context.value


@cache
def _call_numbers() -> _CallNumbers | None:
    is_linux_64 = sys.platform == "linux" and ctypes.sizeof(ctypes.c_void_p) == 8
    return _NUMBERS.get(platform.machine()) if is_linux_64 else None


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(*arguments: int) -> int:
    return int(_libc().syscall(*map(ctypes.c_long, arguments)))


def _address_of(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])

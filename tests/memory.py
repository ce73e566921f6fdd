"""The peak of what Python and NumPy allocate during a piece of a test."""

import tracemalloc
from contextlib import contextmanager

# Every thread is traced, those of the session's cluster and servers too.
_LEAST_BOUND = 2_000_000


@contextmanager
def allocating_under(bound):
    """Fail if the body ever holds as many new bytes as ``bound``."""
    assert bound >= _LEAST_BOUND, "other threads may allocate that much: use a larger input"
    tracemalloc.start()
    try:
        yield
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < bound, f"{peak:,} bytes were held at once"

"""Reads byte ranges of open files into one buffer, as fast as the platform allows."""

from __future__ import annotations

import os
from dataclasses import dataclass

import numpy as np

from dask_sampling.plan.points import Ints
from dask_sampling.storage.reader import Bytes
from dask_sampling.storage.submit import read_batch

# So few ranges are quicker one by one.
_FEW = 12
_RANGES_A_PROBE = 128


@dataclass(frozen=True)
class OpenRanges:
    """Range ``i`` is ``sizes[i]`` bytes at ``starts[i]`` of a file, bound for ``places[i]``."""

    descriptors: Ints
    starts: Ints
    sizes: Ints
    places: Ints

    def __getitem__(self, which: slice | np.ndarray) -> OpenRanges:
        return OpenRanges(
            self.descriptors[which], self.starts[which], self.sizes[which], self.places[which]
        )

    def read(self, out: Bytes) -> int | None:
        """Fill ``out``, and return the descriptor of any file that ends too early."""
        left = self
        if len(self.starts) > _FEW:
            if self._is_cold():
                self._announce()
            # A range that did not arrive whole is read again, which names the failure, if any.
            counts = read_batch(self.descriptors, self.starts, self.sizes, self.places, out)
            left = self[counts != self.sizes]
        whole = out.data
        for (descriptor, start, size), place in zip(
            left._listed(), left.places.tolist(), strict=True
        ):
            if not read_range(descriptor, start, whole[place : place + size]):
                return descriptor
        return None

    def _is_cold(self) -> bool:
        """Tell whether reading a byte of a few ranges goes to the disk."""
        if not hasattr(os, "posix_fadvise"):
            return False
        before = _blocks_from_disk()
        for descriptor, start, _ in self[
            :: -max(_RANGES_A_PROBE, len(self.starts) // 16)
        ]._listed():
            os.pread(descriptor, 1, start)
        return _blocks_from_disk() > before

    def _announce(self) -> None:
        """Tell the kernel what is coming, so that the disk works on many ranges at once."""
        for descriptor, start, size in self._listed():
            if size:  # a size of 0 would mean the rest of the file
                os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)

    def _listed(self) -> zip[tuple[int, int, int]]:
        return zip(
            self.descriptors.tolist(), self.starts.tolist(), self.sizes.tolist(), strict=True
        )


def read_range(descriptor: int, start: int, room: memoryview) -> bool:
    """Fill ``room``; return false if the file ends first."""
    # One call may give less than was asked: Linux stops at 2 GiB.
    while len(room):
        if hasattr(os, "preadv"):
            count = os.preadv(descriptor, [room], start)
        else:
            os.lseek(descriptor, start, os.SEEK_SET)
            content = os.read(descriptor, min(len(room), 1 << 30))
            count = len(content)
            room[:count] = content
        if not count:
            return False
        room, start = room[count:], start + count
    return True


def _blocks_from_disk() -> int:
    """Return how much this thread has read past the page cache."""
    import resource  # not on Windows

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_inblock

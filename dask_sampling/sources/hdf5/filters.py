"""The allow-list of HDF5 filter pipelines that are decoded outside h5py."""

from __future__ import annotations

from dataclasses import dataclass

import h5py

from dask_sampling.storage.codecs.base import Decoder, Plain, Unshuffle
from dask_sampling.storage.codecs.checksums import Verified, fletcher32_holds
from dask_sampling.storage.codecs.compressed import Inflate, Zstd

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
BLOSC, ZSTD, BLOSC2 = 32001, 32015, 32026


@dataclass(frozen=True)
class Pipeline:
    """Filter numbers in the order of writing: a shuffle, a compressor and a checksum, or fewer."""

    numbers: tuple[int, ...]
    itemsize: int
    #: The header of one chunk's frame, under the Blosc2 filter.
    frame: bytes = b""

    @classmethod
    def of(cls, creation: h5py.h5p.PropDCID, itemsize: int) -> Pipeline | str:
        """Return a dataset's pipeline, or why it is not on the allow-list."""
        filters = [creation.get_filter(index) for index in range(creation.get_nfilters())]
        numbers = tuple(number for number, *_ in filters)
        middle = list(numbers)
        if middle[:1] == [SHUFFLE] and filters[0][2] == (itemsize,):
            del middle[0]
        if middle[-1:] == [FLETCHER32]:
            del middle[-1]
        if middle in ([], [DEFLATE], [ZSTD], [BLOSC]) or numbers == (BLOSC2,):
            return cls(numbers, itemsize)
        return f"h5py decodes the filters {', '.join(map(str, numbers))}"

    def decoder(self, skipped: int, ndim: int) -> Decoder:
        """Return the decoder of chunks that skipped the filters whose bits are set."""
        applied = [number for bit, number in enumerate(self.numbers) if not skipped >> bit & 1]
        decoder: Decoder = Plain()
        if DEFLATE in applied:
            decoder = Inflate()
        elif ZSTD in applied:
            decoder = Zstd()
        elif BLOSC in applied:
            from dask_sampling.storage.codecs.blosc import Blosc

            decoder = Blosc()
        elif BLOSC2 in applied:
            from dask_sampling.storage.codecs.frame import SingleChunkFrames

            decoder = SingleChunkFrames(self.frame, ndim)
        if FLETCHER32 in applied:
            decoder = Verified(decoder, fletcher32_holds)
        return Unshuffle(decoder, self.itemsize) if SHUFFLE in applied else decoder

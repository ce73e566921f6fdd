"""The floor: bare ``pread`` and bare decoding of just the needed bytes, on all cores.

Every address is worked out beforehand, off the clock, and no row is gathered. It shares no code
with the library.
"""

from __future__ import annotations

import os
import struct
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from pathlib import Path

import blosc2
import deflate
import h5py
import numpy as np
import zstandard

ROW_BYTES = 400
_local = threading.local()
_pool = ThreadPoolExecutor(os.cpu_count())


@dataclass(frozen=True)
class Job:
    """Ranges of one file, and what turns their bytes into a count of decoded bytes."""

    path: Path
    starts: list[int]
    sizes: list[int]
    decode: Callable[[list[bytes]], int]

    def __call__(self) -> int:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            return self.decode(list(map(os.pread, repeat(descriptor), self.sizes, self.starts)))
        finally:
            os.close(descriptor)


def run(jobs: list[Job]) -> int:
    """Do the jobs, and return how many bytes they gave."""
    if len(jobs) == 1:
        return jobs[0]()
    waiting, before = iter(jobs), blosc2.set_releasegil(True)
    try:
        cores = range(os.cpu_count() or 1)
        workers = [_pool.submit(sum, map(Job.__call__, waiting)) for _ in cores]
        return sum(worker.result() for worker in workers)
    finally:
        blosc2.set_releasegil(before)


def jobs_for(name: str, path: Path, rows: np.ndarray) -> list[Job]:
    if name == "hdf5-contiguous":
        with h5py.File(path) as file:
            return _plain(path, file["x"].id.get_offset() + rows * ROW_BYTES)
    if name == "hdf5-chunked":
        return _plain(path, _hdf5_chunks(path)[rows // 2500, 0] + rows % 2500 * ROW_BYTES)
    if name == "hdf5-gzip":
        chunks = _hdf5_chunks(path)[np.unique(rows // 1000)]
        return [
            Job(path, *some.T.tolist(), _inflate)
            for some in np.array_split(chunks, -(-len(chunks) // 4))
        ]
    if name == "zarr-zstd":
        return [_zstd_start(path / f"c/{chunk}/0", local) for chunk, local in _grouped(rows, 2000)]
    if name == "zarr-shards":
        return [
            _inner_chunks(path / f"c/{shard}/0", local) for shard, local in _grouped(rows, 64000)
        ]
    if name == "zarr-blosc":
        return [
            _blocks(path / f"{chunk}.0", 0, 16, local) for chunk, local in _grouped(rows, 16000)
        ]
    length = {"blosc2-large": 25600, "blosc2-small": 16384}[name]
    return [
        _blocks(path, _frame_chunks(path)[chunk], 32, local)
        for chunk, local in _grouped(rows, length)
    ]


def _grouped(rows: np.ndarray, length: int) -> list[tuple[int, np.ndarray]]:
    chunks, firsts = np.unique(rows // length, return_index=True)
    return list(zip(chunks.tolist(), np.split(rows % length, firsts[1:]), strict=True))


def _plain(path: Path, starts: np.ndarray) -> list[Job]:
    # One job: threads that loop over such short calls only contend for the GIL.
    return [
        Job(path, starts.tolist(), [ROW_BYTES] * len(starts), lambda parts: sum(map(len, parts)))
    ]


@cache
def _hdf5_chunks(path: Path) -> np.ndarray:
    found: list[h5py.h5d.StoreInfo] = []
    with h5py.File(path) as file:
        file["x"].id.chunk_iter(found.append)
    return np.array([(info.byte_offset, info.size) for info in sorted(found)])


def _inflate(parts: list[bytes]) -> int:
    return sum(len(deflate.zlib_decompress(part, 1000 * ROW_BYTES)) for part in parts)


def _zstd() -> zstandard.ZstdDecompressor:
    if not hasattr(_local, "zstd"):
        _local.zstd = zstandard.ZstdDecompressor()
    return _local.zstd


def _scratch() -> np.ndarray:
    if not hasattr(_local, "scratch"):
        _local.scratch = np.empty(25600 * ROW_BYTES, np.uint8)
    return _local.scratch


def _zstd_start(path: Path, local: np.ndarray) -> Job:
    needed, size = (int(local[-1]) + 1) * ROW_BYTES, path.stat().st_size

    def decode(parts: list[bytes]) -> int:
        return _zstd().stream_reader(parts[0], read_size=size).readinto(_scratch()[:needed])

    return Job(path, [0], [size], decode)


def _inner_chunks(path: Path, local: np.ndarray) -> Job:
    index = np.fromfile(path, "<u8", 2000, offset=path.stat().st_size - 16004).reshape(-1, 2)
    starts, sizes = index[np.unique(local // 64)].T.tolist()
    return Job(path, starts, sizes, lambda parts: _zstd().multi_decompress_to_buffer(parts).size())


@cache
def _frame_chunks(path: Path) -> list[int]:
    with open(path, "rb") as file:
        head = file.read(47)
        starts = [int.from_bytes(head[11:15])]
        while starts[-1] < starts[0] + int.from_bytes(head[39:47]):
            file.seek(starts[-1] + 12)
            starts.append(starts[-1] + int.from_bytes(file.read(4), "little"))
    return starts


def _blocks(path: Path, start: int, header_size: int, local: np.ndarray) -> Job:
    header = bytearray(np.fromfile(path, np.uint8, header_size, offset=start))
    nbytes, blocksize, cbytes = struct.unpack_from("<3i", header, 4)
    table = np.fromfile(path, "<i4", -(-nbytes // blocksize), offset=start + header_size).astype(
        int
    )
    wanted = np.union1d(local * ROW_BYTES // blocksize, ((local + 1) * ROW_BYTES - 1) // blocksize)
    ends = np.append(np.sort(table), cbytes)
    sizes = ends[ends.searchsorted(table[wanted], side="right")] - table[wanted]
    decoded = int(np.minimum(blocksize, nbytes - wanted * blocksize).sum())
    first = header_size + 4 * len(wanted)
    if decoded < blocksize:
        header[2] |= 0x10  # a short block is one stream
    struct.pack_into("<3i", header, 4, decoded, min(blocksize, decoded), first + int(sizes.sum()))
    front = bytes(header) + (first + np.cumsum(sizes) - sizes).astype("<i4").tobytes()

    def decode(parts: list[bytes]) -> int:
        blosc2.decompress2(b"".join([front, *parts]), _scratch()[:decoded], nthreads=1)
        return decoded

    return Job(path, (start + table[wanted]).tolist(), sizes.tolist(), decode)

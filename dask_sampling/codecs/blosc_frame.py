"""Parses a contiguous Blosc2 frame without interpreting what its metalayers describe."""

from __future__ import annotations

import ast
import math
from dataclasses import dataclass

import msgpack
import numpy as np

from dask_sampling.codecs.blosc import Blosc
from dask_sampling.codecs.decoders import NotOnAllowList, Runs
from dask_sampling.errors import FormatError
from dask_sampling.plan.layout import ChunkLayout
from dask_sampling.plan.limits import check_declared
from dask_sampling.plan.request import Ints, grid_shape
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.reader import Bytes, Reader

#: Metalayers that make blosc2.open evaluate an expression, or open other files and URLs.
RECIPES = frozenset({"b2o", "b2remote_store", "LazyArray", "proxy-source"})
_FIRST_READ, _MOST_HEADER_BYTES = 4096, 1 << 28
_HEADER_SIZE, _FRAME_SIZE = slice(11, 15), slice(16, 24)
_NBYTES, _CBYTES, _METALAYERS = slice(30, 38), slice(39, 47), 87
_PARSE_FAILURES = (ValueError, TypeError, LookupError, SyntaxError, msgpack.UnpackException)


@dataclass(frozen=True)
class NdMeta:
    """The ``b2nd`` metalayer: what makes a frame an array."""

    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    blocks: tuple[int, ...]
    dtype_text: str | None

    def dtype(self) -> np.dtype | None:
        """Return the dtype, or ``None`` where it takes the library to work it out."""
        try:
            if self.dtype_text is None:
                return None
            structured = self.dtype_text.startswith(("[", "{", "("))
            return np.dtype(ast.literal_eval(self.dtype_text) if structured else self.dtype_text)
        except _PARSE_FAILURES:
            return None


@dataclass(frozen=True)
class FrameHeader:
    """The fields that open a frame. Chunks follow it, and then the index of their offsets."""

    name: str
    raw: bytes
    frame_size: int
    contiguous: bool
    nbytes: int
    cbytes: int
    typesize: int
    blocksize: int
    chunksize: int
    metalayers: dict[str, bytes]

    @classmethod
    def parse(cls, raw: bytes, name: str) -> FrameHeader:
        """Parse bytes that begin with a whole header. ``name`` is for errors."""
        try:
            unpacker = msgpack.Unpacker(raw=True, strict_map_key=False, max_buffer_size=len(raw))
            unpacker.feed(raw)
            fields = unpacker.unpack()
            (size, frame_size, flags), sizes = fields[1:4], fields[4:9]
            _, names, contents = fields[9:][-1]
            metalayers = dict(zip((key.decode() for key in names), contents, strict=True))
            contiguous = flags[1] & 0x0F == 0
            _require_integers(size, frame_size, *sizes)
            room = frame_size - size if contiguous else math.inf
            if not (unpacker.tell() <= size <= min(len(raw), frame_size) and 0 <= sizes[1] <= room):
                raise ValueError("its sizes disagree")
        except (*_PARSE_FAILURES, AttributeError) as error:
            raise _corrupt(name) from error
        nbytes, cbytes, typesize, blocksize, chunksize = sizes
        frame = raw[:size], frame_size, contiguous, nbytes, cbytes
        return cls(name, *frame, typesize, blocksize, chunksize, metalayers)

    @classmethod
    def read(cls, reader: Reader, key: str, start: int = 0) -> FrameHeader:
        raw = reader.read(key, start, _FIRST_READ)
        size = int.from_bytes(raw[_HEADER_SIZE])
        if len(raw) < size <= min(int.from_bytes(raw[_FRAME_SIZE]), _MOST_HEADER_BYTES):
            raw = reader.read(key, start, size)
        return cls.parse(raw, reader.location.name(key))

    def refuse_recipe(self, name: str) -> None:
        if not RECIPES.isdisjoint(self.metalayers):
            raise FormatError(
                f"{name} is a saved lazy expression, proxy or remote reference, not stored values, "
                "and is never evaluated. If you trust it, compute it with blosc2 and save the "
                "result."
            )

    def nd_meta(self) -> NdMeta | None:
        """Return the array's metadata, after checking it against the sizes in the frame header."""
        if "b2nd" not in self.metalayers:
            return None
        try:
            _, ndim, shape, chunks, blocks, *typing = msgpack.unpackb(self.metalayers["b2nd"])
            _require_integers(*shape, *chunks, *blocks)
        except _PARSE_FAILURES as error:
            raise _corrupt(self.name) from error
        is_typed = len(typing) == 2 and typing[0] == 0 and isinstance(typing[1], str)
        meta = NdMeta(tuple(shape), tuple(chunks), tuple(blocks), typing[1] if is_typed else None)
        for parts in (meta.chunks, meta.blocks):
            check_declared(self.name, meta.shape, parts, self.typesize)
        if ndim != len(shape) or not (0 in meta.shape or self._has_sizes_of(meta)):
            raise _corrupt(self.name)
        return meta

    def _has_sizes_of(self, meta: NdMeta) -> bool:
        # The header has no checksum, and a wrong length would silently shift every row.
        chunksize = ChunkLayout(meta.chunks, self.typesize, blocks=meta.blocks).nbytes
        return (
            self.chunksize == chunksize > 0
            and self.nbytes == chunksize * math.prod(grid_shape(meta.shape, meta.chunks))
            and self.blocksize in (0, self.typesize * math.prod(meta.blocks))
        )

    def chunk_offsets(self, reader: Reader, key: str, numbers: Ints, count: int) -> Ints:
        """Return where these of ``count`` chunks start, counted from the header's end.

        A negative offset stands for a chunk with no bytes; its top byte tells which kind.
        """
        start = len(self.raw) + self.cbytes
        index = Extents.within(reader, key, [start], [self.frame_size - start])
        decoded_before = reader.meter.chunks_decoded
        entries = Blosc().read(index, 8 * count, Runs(np.zeros_like(numbers), 8 * numbers, 8))
        reader.meter.chunks_decoded = decoded_before  # the index is no chunk of the array
        return entries.view("<i8").ravel().astype(np.int64)


def _require_integers(*fields: object) -> None:
    if not all(type(field) is int for field in fields):
        raise TypeError("a size is no integer")


def _corrupt(name: str) -> FormatError:
    return FormatError(f"{name} has a corrupt or truncated Blosc2 header. Copy or write it again.")


@dataclass(frozen=True)
class SingleChunkFrames:
    """Decodes HDF5's Blosc2 filter, which stores each chunk as a frame of its own.

    Every frame's header must match ``model``.
    """

    model: bytes
    ndim: int

    def read(self, chunks: Extents, nbytes: int, runs: Runs) -> Bytes:
        size, model = len(self.model), np.frombuffer(self.model, np.uint8)
        if (chunks.size <= size).any():
            raise NotOnAllowList
        headers = chunks.part(0, size).fetch_equal(size)
        declared = headers[:, _NBYTES].view(">u8").ravel()
        # Blocks of another shape pad a chunk differently, but never to twice its length on an axis.
        chunks.require(
            declared <= nbytes << self.ndim, f"its frame declares far more than {nbytes} bytes"
        )
        if (declared != nbytes).any():
            raise NotOnAllowList
        same = np.r_[: _HEADER_SIZE.stop, _NBYTES, _METALAYERS:size]
        cbytes = headers[:, _CBYTES].view(">i8").ravel().astype(np.int64)
        if (headers[:, same] != model[same]).any() or (cbytes > chunks.size - size).any():
            raise NotOnAllowList
        if not cbytes.all():
            raise NotOnAllowList  # a chunk of zeros, which only the frame's index records
        return Blosc().read(chunks.part(size, cbytes), nbytes, runs)

"""The blocks of a Blosc2 ``BatchArray``: finds and decompresses them, and rebuilds plain items.

A batch is one chunk: a header, a table of block offsets, perhaps a dictionary, and the blocks.
Nothing in an item is evaluated.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import blosc2
import msgpack
import numpy as np
from numpy.lib.format import descr_to_dtype

from dask_sampling.codecs.blosc import without_gil
from dask_sampling.codecs.blosc_frame import FrameHeader
from dask_sampling.errors import StorageError, import_extra
from dask_sampling.plan.request import Ints, run_bounds
from dask_sampling.storage.extents import Extents, batches
from dask_sampling.storage.reader import Reader

_HEADER = 32
_SIZES = struct.Struct("<3i")  # decoded bytes, blocks and stored bytes, at byte 4
_VARIABLE_BLOCKS = 0x01  # in byte 30
_TRAILER_SIZE = slice(-22, -18)
_LENGTHS = b"_batch_array_metadata"
_DAMAGE = (ValueError, TypeError, LookupError, RuntimeError, msgpack.UnpackException)
# The msgpack extension types of blosc2.
CFRAME, _REFERENCE, _COMPLEX, _SET, _NUMPY = range(42, 47)
#: The exceptions that decoding a damaged block can raise.
DAMAGE = (ValueError, TypeError, LookupError, SyntaxError, struct.error, msgpack.UnpackException)
Extension = Callable[[int, bytes], Any]


@dataclass(frozen=True)
class BatchFile:
    """Where the batches are: at offsets of one file, or in numbered files of a folder."""

    contiguous: bool
    places: Ints
    #: Where the batches of one file end.
    end: int

    def chunks(self, reader: Reader, numbers: Ints) -> Extents:
        """Return, for each of these batches, a byte range that starts where the batch does."""
        places = self.places[numbers]
        if self.contiguous:
            return Extents.within(reader, "", places, self.end - places)
        keys = [f"{place:08X}.chunk" for place in places.tolist()]
        sizes = np.array([reader.require(key).size for key in keys], np.int64)
        return Extents(reader, keys, np.arange(len(keys)), np.zeros_like(sizes), sizes)

    def block_counts(self, reader: Reader) -> Ints:
        chunks = self.chunks(reader, np.arange(len(self.places)))
        chunks.require(chunks.size > _HEADER, "a batch is shorter than its header")
        counts = chunks.part(8, 4).fetch_equal(4).view("<i4").ravel().astype(np.int64)
        chunks.require((counts > 0) & (4 * counts < chunks.size), "a batch has no blocks")
        return counts

    def decode(self, reader: Reader, batch: Ints, block: Ints, count: Ints) -> Iterator[bytes]:
        """Yield block ``block[i]`` of batch ``batch[i]``, which has ``count[i]`` blocks.

        ``batch`` is in ascending order.
        """
        bounds = run_bounds(batch)
        chunks = self.chunks(reader, batch[bounds[:-1]])
        head_sizes = _HEADER + 4 * count[bounds[:-1]]
        chunks.require(chunks.size > head_sizes, "a batch is cut short")
        heads = chunks.part(0, head_sizes).payloads()
        starts, stops, dictionary_sizes = np.empty_like(block), np.empty_like(block), []
        for number, (low, high) in enumerate(pairwise(bounds.tolist())):
            table, edges = _block_edges(heads[number], chunks, number)
            starts[low:high] = table[block[low:high]]
            stops[low:high] = edges[edges.searchsorted(starts[low:high], side="right")]
            dictionary_sizes.append(edges[0] - head_sizes[number])
        dictionaries = chunks.part(head_sizes, np.array(dictionary_sizes))
        owner = np.repeat(np.arange(len(chunks)), np.diff(bounds))
        blocks = chunks[owner].part(starts, stops - starts)
        for some in batches(blocks.size + dictionaries.size[owner], reader.batch_bytes):
            needed = [each for each in np.unique(owner[some]).tolist() if dictionaries.size[each]]
            found = dict(zip(needed, dictionaries[np.array(needed, int)].payloads(), strict=True))
            for number, stored in zip(owner[some].tolist(), blocks[some].payloads(), strict=True):
                try:
                    decoded = _decompress(heads[number], found.get(number, b""), stored)
                except _DAMAGE as error:
                    raise chunks.corrupt(number, error) from error
                reader.meter.chunks_decoded += 1
                yield decoded


def _block_edges(head: memoryview, chunks: Extents, number: int) -> tuple[Ints, Ints]:
    """Return where each block starts, and those starts in order followed by the batch's end."""
    _, count, size = _SIZES.unpack_from(head, 4)
    table = np.frombuffer(head, "<i4", offset=_HEADER).astype(np.int64)
    if not head[30] & _VARIABLE_BLOCKS or count != len(table):
        raise chunks.corrupt(number, "a batch does not have the blocks that its length needs")
    # Blocks written by several threads are out of order.
    edges = np.append(np.sort(table), size)
    if edges[0] < len(head) or size > chunks.size[number] or (np.diff(edges) <= 4).any():
        raise chunks.corrupt(number, "a block lies outside its batch")
    return table, edges


def _decompress(head: memoryview, dictionary: memoryview | bytes, block: memoryview) -> bytes:
    """Decode a block as a chunk of its own. It begins with its decoded size."""
    header, start = bytearray(head[:_HEADER]), _HEADER + 4 + len(dictionary)
    nbytes = int.from_bytes(block[:4], "little", signed=True)
    if not 0 < nbytes <= _SIZES.unpack_from(head, 4)[0]:
        raise ValueError("a block is larger than its batch")
    _SIZES.pack_into(header, 4, nbytes, 1, start + len(block))
    chunk = b"".join([header, start.to_bytes(4, "little"), dictionary, block])
    with without_gil():
        decoded: bytes = blosc2.decompress2(chunk, nthreads=1)
    return decoded


def read_index(reader: Reader, key: str, header: FrameHeader) -> tuple[BatchFile, Ints | None]:
    """Return where the batches are, and their lengths if the frame's trailer records them."""
    end = len(header.raw) + (header.cbytes if header.contiguous else 0)
    tail = reader.read(key, end, header.frame_size - end)
    try:
        trailer_start = len(tail) - int.from_bytes(tail[_TRAILER_SIZE])
        places = np.frombuffer(_whole_chunk(tail[:trailer_start]) if trailer_start else b"", "<i8")
        _, (_, names, contents), *_ = msgpack.unpackb(tail[trailer_start:], raw=True)
        recorded = dict(zip(names, contents, strict=True)).get(_LENGTHS)
        listed = recorded and msgpack.unpackb(_whole_chunk(recorded)).get("batch_lengths")
        lengths = np.array(listed or [], np.int64)
        if (places < 0).any():
            raise ValueError("a batch has no place")
    except (*_DAMAGE, AttributeError, OverflowError, MemoryError) as error:
        raise StorageError(
            f"{reader.location.name(key)} has a corrupt index of batches: {error}. "
            "Copy or write it again."
        ) from error
    file = BatchFile(header.contiguous, places + (len(header.raw) if header.contiguous else 0), end)
    return file, lengths if lengths.shape == places.shape and (lengths > 0).all() else None


def _whole_chunk(chunk: bytes) -> bytes:
    # The decoder trusts the header, and would read past the end of a short buffer.
    if len(chunk) < _HEADER or not _HEADER <= _SIZES.unpack_from(chunk, 4)[2] <= len(chunk):
        raise ValueError("it is cut short")
    if _SIZES.unpack_from(chunk, 4)[0] < 0:
        raise ValueError("it declares a negative size")
    decoded: bytes = blosc2.decompress2(chunk, nthreads=1)
    return decoded


class Refused(Exception):
    """An item cannot be rebuilt without running code or opening another file.

    The message says what the item is.
    """


def plain_extension(code: int, data: bytes) -> Any:
    """Rebuild the extension types that are nothing but values."""
    if code == _COMPLEX:
        return complex(*struct.unpack(">dd", data))
    if code == _SET:
        return set(_unpacker(data, plain_extension).unpack())
    if code == _NUMPY:
        return _numpy_array(_unpacker(data, plain_extension).unpack())
    if code == CFRAME:
        raise Refused(
            "holds a Blosc2 container, which is never rebuilt as an item. If the items are "
            "arrays, read them with open_frames"
        )
    kind = "lazy expression or remote reference" if code == _REFERENCE else f"extension {code}"
    raise Refused(
        f"holds a saved {kind}, not stored values, and is never evaluated. If you trust it, "
        "compute it with blosc2 and save the result"
    )


def count_items(payload: bytes, serializer: str) -> int:
    if serializer == "arrow":
        return len(_arrow_column(payload))
    return int(_unpacker(payload[:5], plain_extension).read_array_header())


def pick_items(
    payload: bytes, serializer: str, count: int, places: Sequence[int], extension: Extension
) -> Iterator[Any]:
    """Yield the items at ascending ``places`` in a block of ``count``, and skip the rest."""
    if serializer == "arrow":
        column = _arrow_column(payload)
        _require_count(len(column), count)
        yield from (column[place].as_py() for place in places)
        return
    unpacker, passed = _unpacker(payload, extension), 0
    _require_count(unpacker.read_array_header(), count)
    skip = unpacker.skip
    for place in places:
        for _ in range(place - passed):
            skip()
        item, passed = unpacker.unpack(), place + 1
        if place == places[-1]:
            # Damage that shifts the items shows only in where the last of them ends.
            for _ in range(count - passed):
                skip()
            if unpacker.tell() != len(payload):
                raise ValueError("its block does not end with its last item")
        yield item


def _require_count(found: int, count: int) -> None:
    if found != count:
        raise ValueError(f"its block has {found} items where the batch's length needs {count}")


def _unpacker(payload: bytes, extension: Extension) -> Any:
    size = max(len(payload), 1)
    unpacker = msgpack.Unpacker(
        ext_hook=extension,
        list_hook=_tuple_or_list,
        strict_map_key=False,
        read_size=size,
        max_buffer_size=size,
        max_array_len=2**31 - 1 if size <= 5 else size,
    )
    unpacker.feed(payload)
    return unpacker


def _tuple_or_list(values: list[Any]) -> Sequence[Any]:
    marked = values and isinstance(values[0], str) and values[0] == "__tuple__"
    return tuple(values[1:]) if marked else values


def _numpy_array(fields: dict[str, Any]) -> np.ndarray:
    if "values" in fields:
        return np.fromiter(fields["values"], object).reshape(fields["shape"])
    typing = fields["dtype"]
    dtype = np.dtype(typing["str"]) if "str" in typing else descr_to_dtype(typing["descr"])
    # NumPy refuses to make objects of a buffer.
    return np.frombuffer(bytearray(fields["data"]), dtype).reshape(fields["shape"])


def _arrow_column(payload: bytes) -> Any:
    ipc = import_extra("pyarrow.ipc", extra="arrow", purpose="A BatchArray of Arrow items")
    # Rebuilding an extension type runs whatever code is registered for it.
    if b"ARROW:extension:name" in payload:
        raise Refused("has an Arrow extension type, which is never rebuilt. Save its storage type")
    try:
        column = ipc.open_stream(payload).read_next_batch().column(0)
        column.validate(full=True)
    except (OSError, StopIteration) as error:
        raise ValueError(error) from error
    return column

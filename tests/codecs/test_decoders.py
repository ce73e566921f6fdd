"""Each decoder gives the bytes that were compressed, and refuses what does not fit."""

import gzip
import struct
import zlib

import blosc2
import numcodecs
import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_sampling import SamplingError
from dask_sampling.codecs import blosc
from dask_sampling.codecs.blosc import Blosc
from dask_sampling.codecs.compressors import Inflate, Zstd
from dask_sampling.codecs.decoders import Runs
from dask_sampling.storage.extents import Extents
from dask_sampling.storage.local import LocalReader
from dask_sampling.storage.location import Location
from tests.memory import allocating_under

# Several blocks and a short one, under every codec below.
NBYTES = 1_200_004
CHUNKS = np.random.default_rng(0).integers(0, 3000, (3, NBYTES // 4), "i4")
CHUNKS[1, :200_000] = 0
FILTER = blosc2.Filter


def with_blosc2(**options):
    return lambda chunk: blosc2.compress2(
        chunk, **{"typesize": 4, "clevel": 1, "blocksize": 40_000, **options}
    )


CODECS = {
    "zlib": (Inflate(), lambda chunk: zlib.compress(chunk, 1)),
    "gzip": (Inflate(gzip=True), lambda chunk: gzip.compress(chunk.tobytes(), 1)),
    "zstd": (Zstd(), zstandard.ZstdCompressor().compress),
    "zstd-checksum": (Zstd(), zstandard.ZstdCompressor(write_checksum=True).compress),
    "zstd-unsized": (Zstd(), zstandard.ZstdCompressor(write_content_size=False).compress),
    "blosc-lz4": (Blosc(), numcodecs.Blosc("lz4", 3, 1).encode),
    "blosc-blosclz": (Blosc(), numcodecs.Blosc("blosclz", 3, 2).encode),
    "blosc-zlib": (Blosc(), numcodecs.Blosc("zlib", 1, 0).encode),
    "blosc-zstd": (Blosc(), numcodecs.Blosc("zstd", 1, 2, blocksize=1000).encode),
    "blosc-copied": (Blosc(), numcodecs.Blosc("lz4", 0).encode),
    "blosc2-threads": (Blosc(), with_blosc2(nthreads=4)),
    "blosc2-long-table": (Blosc(), with_blosc2(blocksize=512, codec=blosc2.Codec.LZ4)),
    "blosc2-bytedelta": (Blosc(), with_blosc2(filters=[FILTER.SHUFFLE, FILTER.BYTEDELTA])),
    "blosc2-delta": (Blosc(), with_blosc2(filters=[FILTER.DELTA, FILTER.SHUFFLE], nthreads=1)),
}


def held(payloads):
    return Extents.holding(LocalReader(Location("/store")), ["chunk"] * len(payloads), payloads)


def first_bytes(decoder, payload, nbytes=NBYTES):
    return decoder.read(held([payload]), nbytes, Runs(np.array([0]), np.array([0]), 8))


@pytest.fixture(scope="module", params=CODECS)
def encoded(request):
    decoder, encode = CODECS[request.param]
    return decoder, [bytes(encode(chunk)) for chunk in CHUNKS]


@settings(max_examples=12)
@given(data=st.data())
def test_any_runs_equal_the_original_bytes(encoded, data, monkeypatch):
    monkeypatch.setattr(blosc, "DECODE_BYTES", data.draw(st.sampled_from([100_000, 4 << 20])))
    length = data.draw(st.sampled_from([1, 400, 70_001, NBYTES]))
    last = NBYTES - length
    offsets = st.lists(st.integers(0, last) | st.just(last), min_size=1, max_size=4)
    wanted = [(owner, offset) for owner in range(3) for offset in data.draw(offsets)]
    rows = encoded[0].read(held(encoded[1]), NBYTES, Runs(*np.array(wanted).T, length))
    expected = [CHUNKS[owner].view("u1")[offset : offset + length] for owner, offset in wanted]
    np.testing.assert_array_equal(rows, expected)


def test_whole_items_in_every_block_and_across_blocks(encoded):
    # The last chunk's runs straddle blocks. The others' do not, so are unshuffled by themselves.
    offsets = [[0, 40_000, 600_000, NBYTES - 404], [1_199_600], [39_996, 262_100, 524_284, 4]]
    wanted = [(owner, offset) for owner, own in enumerate(offsets) for offset in own]
    rows = encoded[0].read(held(encoded[1]), NBYTES, Runs(*np.array(wanted).T, 400))
    expected = [CHUNKS[owner, offset // 4 : offset // 4 + 100] for owner, offset in wanted]
    np.testing.assert_array_equal(rows.view("i4"), expected)


def test_a_chunk_larger_than_its_shape_is_refused(encoded):
    with pytest.raises(SamplingError, match="/store/chunk"):
        first_bytes(encoded[0], encoded[1][0], nbytes=NBYTES - 4)


def test_blosc_chunks_of_different_kinds_mix():
    names = ["blosc-lz4", "blosc-copied", "blosc2-delta"]
    chunks = held(
        [bytes(CODECS[name][1](chunk)) for name, chunk in zip(names, CHUNKS, strict=True)]
    )
    rows = Blosc().read(chunks, NBYTES, Runs(np.arange(3), np.full(3, 900_000), 40))
    np.testing.assert_array_equal(rows.view("i4"), CHUNKS[:, 225_000:225_010])


@pytest.mark.parametrize("typesize", [4, 20])
def test_old_blosc1_chunks_without_the_unsplit_flag(typesize):
    values = CHUNKS[0, : 100 if typesize == 4 else 5000]
    chunk = bytearray(numcodecs.Blosc("lz4", 9, 1).encode(values.view(f"V{typesize}")))
    assert chunk[2] & 0x12 == 0x10
    chunk[2] ^= 0x10
    assert numcodecs.Blosc().decode(chunk) == values.tobytes()
    assert first_bytes(Blosc(), bytes(chunk), values.nbytes).tobytes() == values[:2].tobytes()


def test_repeated_values_that_end_in_zeros_are_told_apart():
    def repeated(value):
        array = blosc2.full(100, value, "i8")
        return array.schunk.get_chunk(0)

    rows = Blosc().read(
        held([repeated(7), repeated(256)]), 800, Runs(np.arange(2), np.full(2, 8), 8)
    )
    assert rows.view("i8").tolist() == [[7], [256]]


def test_zstd_stops_early_unless_it_has_a_checksum_to_verify():
    def damaged_at_the_end(name):
        return CODECS[name][1](CHUNKS[0])[:-200] + bytes(200)

    assert first_bytes(Zstd(), damaged_at_the_end("zstd")).tobytes() == CHUNKS[0, :2].tobytes()
    with pytest.raises(SamplingError, match="corrupt"):
        first_bytes(Zstd(), damaged_at_the_end("zstd-checksum"))


@pytest.mark.parametrize("nbytes", [1000, NBYTES])
def test_a_header_that_claims_gigabytes_allocates_nothing(nbytes):
    claim = 2_000_000_000
    zstd = b"\x28\xb5\x2f\xfd\x80\x00" + struct.pack("<I", claim) + b"\x01\x00\x00"
    small = numcodecs.Blosc().encode(np.zeros(nbytes, "u1"))
    bombs = [
        (Zstd(), zstd),
        (Blosc(), small[:4] + struct.pack("<i", claim) + small[8:]),
        (Inflate(gzip=True), gzip.compress(bytes(nbytes))[:-4] + struct.pack("<I", claim)),
    ]
    with allocating_under(3 * NBYTES):
        for decoder, payload in bombs:
            with pytest.raises(SamplingError, match="corrupt"):
                first_bytes(decoder, payload, nbytes)


SMALL = CHUNKS[0, :150_000].reshape(15, 10_000)
PACK = zstandard.ZstdCompressor().compress


def read_small(frames, length):
    runs = Runs(np.arange(len(frames)), np.full(len(frames), 40_000 - length), length)
    return Zstd().read(held(frames), 40_000, runs).view("i4")


@pytest.mark.parametrize("length", [40, 40_000])
@pytest.mark.parametrize("odd_one", ["zstd", "zstd-checksum", "zstd-unsized"])
def test_small_zstd_chunks_decode_whether_or_not_they_are_alike(odd_one, length):
    frames = [CODECS[odd_one if n == 33 else "zstd"][1](SMALL[n % 15]) for n in range(60)]
    expected = SMALL[np.arange(60) % 15, -length // 4 :]
    np.testing.assert_array_equal(read_small(frames, length), expected)


@pytest.mark.parametrize("length", [40, 40_000])
def test_a_damaged_zstd_chunk_never_shifts_its_neighbours(length):
    frames = [PACK(chunk) for chunk in SMALL]
    noise = PACK(np.random.default_rng(0).bytes(40_000))
    # The last is stored raw, and lacks just as many bytes as the next frame has.
    for damaged in (frames[3][:-1], PACK(SMALL[3:5]), noise[: -len(frames[4])]):
        with pytest.raises(SamplingError, match="corrupt"):
            read_small([*frames[:3], damaged, *frames[4:]], length)
    followed = [*frames[:3], frames[3] + frames[9], *frames[4:]]
    np.testing.assert_array_equal(read_small(followed, length), SMALL[:, -length // 4 :])

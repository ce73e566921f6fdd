"""A Blosc2 BatchArray gives blosc2's items, frames and elements, and nothing is evaluated."""

import pickle

import blosc2
import dask
import numpy as np
import pyarrow as pa
import pytest

from dask_sampling import SamplingError, explain, open_array, open_frames, take, take_points
from tests.arrays import assert_same, positional
from tests.catalogue import write_batches
from tests.memory import allocating_under

TEXTS = [f"item {number} of many " * (9 + number % 5) for number in range(900)]
ROWS = [899, 0, 1, 2, 650, 650, -300, 49, 50]
VALUES = positional((30, 6, 10), "f4")
FILTER = blosc2.Filter


def objects(items):
    return np.fromiter(items, object)


def cframes(values):
    return [blosc2.asarray(row, chunks=(4, 6), blocks=(2, 3)).to_cframe() for row in values]


def decoded(sample):
    return sum(task.exec_stats.chunks_decoded for task in explain(sample, analyze=True).tasks)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "items.b2b"


@pytest.mark.parametrize(
    "options",
    [
        {"cparams": {"clevel": 0}},
        {"cparams": {"use_dict": True}},
        {"cparams": {"use_dict": True, "codec": blosc2.Codec.LZ4}},
        {"cparams": {"codec": blosc2.Codec.BLOSCLZ, "nthreads": 4}},
        {"cparams": {"codec": blosc2.Codec.ZLIB, "filters": [FILTER.BITSHUFFLE]}},
        {"cparams": {"filters": [FILTER.DELTA], "nthreads": 1}},
        {"cparams": {"filters": [FILTER.SHUFFLE, FILTER.BYTEDELTA]}},
        {"contiguous": False},
        {"serializer": "arrow"},
    ],
    ids=str,
)
def test_items_of_unequal_batches_are_blosc2s_and_each_block_is_decoded_once(path, options):
    stored = write_batches(path, TEXTS, [1, 620], 50, **options)
    sample = take(open_array(path), ROWS, parallelism=3)
    assert_same(sample.compute(), objects(stored.items[row] for row in ROWS))
    assert decoded(sample) == explain(sample).chunks_touched == 5
    assert explain(sample).chunks_total == 1 + 13 + 6
    assert_same(open_array(path).compute(), objects(TEXTS))


def test_items_keep_their_types(path):
    items = [(1, [2, (3,)]), [1, 2], {"a": b"b"}, None, 1 + 2j, {4}, 2**63, [], 0.5]
    items += [positional((2, 3), ">f4"), positional((2,), "i2,f8"), objects(["a", 1])]
    stored = write_batches(path, items, [], 5)
    assert_same(open_array(path).compute(), objects(stored.iter_items()))
    assert_same(take(path, [1]).compute(), objects([[1, 2]]))


@pytest.mark.parametrize("contiguous", [True, False])
def test_batches_that_were_inserted_replaced_and_deleted_are_found(path, contiguous):
    stored = write_batches(path, TEXTS, [100, 200, 300], 64, contiguous=contiguous)
    stored.insert(1, ["new"] * 3)
    stored[2] = TEXTS[::-1]
    del stored[0]
    assert_same(open_array(path).compute(), objects(stored.iter_items()))


@pytest.mark.parametrize("serializer", ["msgpack", "arrow"])
def test_a_file_without_recorded_lengths_is_counted(path, serializer):
    stored = write_batches(path, TEXTS, [7, 300], 64, serializer=serializer)
    del stored.vlmeta["_batch_array_metadata"]
    assert_same(take(path, ROWS).compute(), objects(TEXTS)[ROWS])


@pytest.mark.parametrize("lengths", [[20, 880], [200, 700]])
def test_wrong_recorded_lengths_are_an_error(path, lengths):
    write_batches(path, TEXTS, [10], 64).vlmeta["_batch_array_metadata"] = {
        "batch_lengths": lengths
    }
    with pytest.raises(SamplingError, match=r"items.b2b.* corrupt"):
        take(path, [3]).compute()


def test_an_empty_batch_array_has_no_items_and_no_frames(path):
    blosc2.BatchArray(urlpath=str(path), mode="w")
    assert open_array(path).compute().shape == (0,)
    with pytest.raises(SamplingError, match=r"items.b2b is empty"):
        open_frames(path)


def test_dask_blocks_end_where_stored_blocks_do(path):
    write_batches(path, TEXTS, [1, 620], 50)
    with dask.config.set({"array.chunk-size": "60kB"}):
        (blocks,) = open_array(path).chunks
    assert 100 <= max(blocks) <= 200
    assert set(np.cumsum(blocks)) <= {*range(1, 621, 50), *range(621, 900, 50), 900}
    assert sum(blocks) == 900


def test_open_batch_arrays_work_on_a_cluster(path, cluster):
    in_memory = blosc2.BatchArray(7)
    in_memory.append(cframes(VALUES))
    for array in (in_memory, write_batches(path, cframes(VALUES), [4], 7)):
        assert_same(take(open_frames(array), [29, 3]).compute(), VALUES[[29, 3]])
        assert take(array, [8]).compute()[0] == array.items[8]


def test_a_url_gives_items_frames_and_elements(path, http_server):
    items = cframes(VALUES)
    write_batches(path, items, [4], 7)
    url = http_server.url(path)
    assert take(url, [20]).compute()[0] == items[20]
    assert_same(take(open_frames(url), [29, 3]).compute(), VALUES[[29, 3]])
    assert_same(take_points(open_frames(url), [5], [1], [9]).compute(), VALUES[[5], 1, 9])


def test_many_files_of_frames_join(tmp_path):
    write_batches(tmp_path / "part2", cframes(VALUES[:9]), [], 4)
    write_batches(tmp_path / "part3", [], [], 4)
    # Arrays appended as they are, in other chunks.
    write_batches(tmp_path / "part10", [blosc2.asarray(row) for row in VALUES[9:]], [], 5)
    assert_same(open_frames(tmp_path / "part*").compute(), VALUES)


def test_opening_looks_at_one_frame(path):
    write_batches(path, [*cframes(VALUES[:1]), *["no frame"] * (len(VALUES) - 1)], [4], 7)
    assert open_frames(path).shape == VALUES.shape


def test_elements_of_huge_frames_never_expand_one(path):
    frames = [blosc2.full(10**9, row, dtype="i8").to_cframe() for row in range(6)]
    write_batches(path, frames, [], 3)
    darr = open_frames(path)
    sample = take_points(darr, [5, 0, 5, 1], [10**9 - 1, 0, 3, 12345])
    with allocating_under(8 << 20):
        assert sample.compute(scheduler="sync").tolist() == [5, 0, 5, 1]
    assert decoded(sample) == 2


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (blosc2.zeros((6, 11), "f4").to_cframe(), r"has shape \(6, 11\)"),
        (blosc2.zeros((6, 10), "i4").to_cframe(), "has .* dtype int32"),
        (cframes(VALUES[:1])[0][:-9], "is truncated"),
        (blosc2.SChunk(data=b"1234", chunksize=4).to_cframe(), "is a Blosc2 frame, but"),
        ("text", "is no Blosc2 frame"),
    ],
    ids=["shape", "dtype", "truncated", "schunk", "text"],
)
def test_an_odd_frame_is_an_error_that_names_it(path, odd, message):
    write_batches(path, [*cframes(VALUES[:5]), odd], [], 7)
    darr = open_frames(path)
    assert_same(take(darr, [4]).compute(), VALUES[[4]])
    for sample in (take(darr, [4, 5]), take_points(darr, [4, 5], [0, 0], [0, 0]), darr):
        with pytest.raises(SamplingError, match=rf"Frame 5 of .*items.b2b {message}"):
            sample.compute()


@pytest.fixture
def expression(tmp_path):
    return blosc2.asarray(VALUES[0], urlpath=str(tmp_path / "operand.b2nd")) + 1


@pytest.mark.parametrize("marker", ["b2o", "LazyArray", "proxy-source", "b2remote_store"])
def test_a_recipe_is_refused_as_a_file_and_as_a_frame(path, marker, monkeypatch):
    recipe = blosc2.zeros((6, 10), "f4", meta={marker: {"kind": "any"}}).to_cframe()
    write_batches(path, [*cframes(VALUES[:1]), recipe], [], 7)
    path.with_name("recipe.b2nd").write_bytes(recipe)
    for name in ("open", "from_cframe", "ndarray_from_cframe"):
        monkeypatch.setattr(blosc2, name, lambda *args, **kwargs: pytest.fail("blosc2 saw it"))
    with pytest.raises(SamplingError, match=r"Frame 1 of .* never evaluated"):
        take(open_frames(path), [1]).compute()
    for opener in (open_array, open_frames):
        with pytest.raises(SamplingError, match=r"recipe.b2nd .* never evaluated"):
            opener(path.with_name("recipe.b2nd"))


def test_a_lazy_expression_is_refused_wherever_it_hides(path, expression):
    write_batches(path, [*cframes(VALUES[:1]), expression, {"deep": [expression]}, "x"], [], 7)
    assert take(path, [3]).compute().tolist() == ["x"]
    for sample in (take(path, [1]), take(path, [2]), take(open_frames(path), [1])):
        with pytest.raises(SamplingError, match=r"Item [12] of .* never evaluated"):
            sample.compute()
    write_batches(path, [expression.to_cframe()], [], 7)
    for refused in (lambda: open_frames(path), lambda: open_array(expression)):
        with pytest.raises(SamplingError, match="never evaluated"):
            refused()


def test_containers_and_arrow_extensions_are_not_rebuilt(path):
    write_batches(path, [blosc2.arange(3)], [], 7)
    with pytest.raises(SamplingError, match=r"Item 0 .* open_frames"):
        take(path, [0]).compute()
    stored = blosc2.BatchArray(7, "arrow", urlpath=str(path), mode="w")
    stored.append(pa.FixedShapeTensorArray.from_numpy_ndarray(VALUES))
    with pytest.raises(SamplingError, match="Arrow extension type"):
        take(path, [0]).compute()


def test_open_frames_refuses_other_files(tmp_path):
    np.savez(tmp_path / "arrays.npz", a=VALUES, b=VALUES)
    blosc2.asarray(VALUES, urlpath=str(tmp_path / "array.b2nd"))
    for name in ("arrays.npz", "array.b2nd"):
        with pytest.raises(SamplingError, match=f"{name} is no Blosc2 BatchArray"):
            open_frames(tmp_path / name)


def test_a_rewritten_file_is_looked_up_again(path):
    write_batches(path, cframes(VALUES), [4], 7)
    sample = take(open_frames(path), [29, 3, 8])
    write_batches(path, cframes(VALUES[::-1].copy()), [11, 2], 3)
    assert_same(sample.compute(), VALUES[::-1][[29, 3, 8]])
    write_batches(path, cframes(VALUES[:9]), [], 3)
    with pytest.raises(SamplingError, match="has changed since it was opened"):
        sample.compute()


def test_damage_to_the_layout_is_an_error_or_harmless(path):
    write_batches(path, TEXTS[:40], [9], 8)
    whole = path.read_bytes()
    header = int.from_bytes(whole[11:15])
    # The first batch's sizes, table and first block's size, and then the index and the trailer.
    for place in [
        *range(header + 4, header + 16),
        *range(header + 32, header + 44),
        *range(-170, 0, 3),
    ]:
        damaged = bytearray(whole)
        damaged[place] ^= 0x14
        path.write_bytes(damaged)
        try:
            with dask.config.set(scheduler="sync"):
                assert take(path, [0, 8, 39]).compute().tolist() == [TEXTS[0], TEXTS[8], TEXTS[39]]
        except SamplingError as error:
            message = str(error)
        else:
            continue
        assert "items.b2b" in message
    path.write_bytes(whole[:-30])
    with pytest.raises(SamplingError, match="truncated"):
        open_array(path)


def test_the_source_holds_no_items(path):
    write_batches(path, TEXTS, [1, 620], 50)
    assert len(pickle.dumps(take(path, [7]))) < 3000

"""Blosc2's special chunks, its handles, and the files that are recipes rather than values."""

from pathlib import Path

import blosc2
import numpy as np
import pytest

from dask_sampling import SamplingError, explain, open_array, take
from tests.arrays import assert_same, positional

VALUES = positional((950, 60), "f4")
ROWS = [949, 0, 370, 370, 120, 555]
GRID = {"chunks": (200, 60), "blocks": (30, 60)}


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "data.b2nd")


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: blosc2.zeros(VALUES.shape, "f4", **options),
        lambda **options: blosc2.nans(VALUES.shape, "f8", **options),
        lambda **options: blosc2.full(VALUES.shape, 2.5, "f4", **options),
        lambda **options: blosc2.full(VALUES.shape, 7, "i8", **options),
    ],
)
def test_special_chunks_beside_written_ones(path, make):
    array = make(urlpath=path, **GRID)
    assert_same(take(path, ROWS).compute(), array[...][ROWS])
    array[350:400] = VALUES[350:400].astype(array.dtype)
    array[0:200] = 0
    sample = take(path, ROWS)
    assert_same(sample.compute(), array[...][ROWS])
    assert explain(sample).reason is None


def test_an_array_that_was_updated_and_resized(path):
    array = blosc2.asarray(VALUES, urlpath=path, **GRID)
    array[300:500] = np.random.default_rng(0).random((200, 60), "f4")
    array.resize((1300, 70))
    assert_same(open_array(path).compute(), array[...])


@pytest.mark.parametrize("dtype", ["U3", "S300", "M8[s]", [("a", ">i2"), ("b", "f4", (2,))]])
def test_types_beyond_numbers(path, dtype):
    array = blosc2.asarray(positional((950,), dtype), urlpath=path, chunks=(200,), blocks=(30,))
    assert_same(take(path, ROWS).compute(), array[...][ROWS])


def test_a_plugin_codec_is_left_to_blosc2(path):
    lossy = {"codec": blosc2.Codec.ZFP_RATE, "codec_meta": 40, "filters": []}
    array = blosc2.asarray(VALUES, urlpath=path, chunks=(200, 60), blocks=(40, 60), cparams=lossy)
    assert_same(take(path, np.arange(950)).compute(), array[...])


def test_a_handle_on_a_file_is_read_raw_and_one_in_memory_by_blosc2(path, cluster):
    on_file, in_memory = (
        blosc2.asarray(VALUES, urlpath=path, **GRID),
        blosc2.asarray(VALUES, **GRID),
    )
    for array, raw in ((on_file, True), (in_memory, False)):
        sample = take(array, ROWS)
        assert_same(sample.compute(), VALUES[ROWS])
        assert (explain(sample).reason is None) == raw


def noise(seed):
    """Return values that do not compress, so that two such frames have equal sizes."""
    return np.random.default_rng(seed).integers(0, 256, (950, 60), "u1")


def test_a_private_map_and_a_frame_at_an_offset_are_not_mistaken_for_the_file(path):
    first = blosc2.asarray(noise(0), urlpath=path, **GRID).to_cframe()
    edited = blosc2.open(path, mmap_mode="c")
    edited[:] = noise(1)
    assert_same(take(edited, ROWS).compute(), noise(1)[ROWS])
    Path(f"{path}.two").write_bytes(first + blosc2.asarray(noise(2), **GRID).to_cframe())
    second = blosc2.open(f"{path}.two", mode="r", offset=len(first))
    assert_same(take(second, ROWS).compute(), noise(2)[ROWS])


def test_a_view_is_not_mistaken_for_its_file(path):
    view = blosc2.expand_dims(blosc2.asarray(VALUES, urlpath=path, **GRID), axis=0)
    assert_same(take(view, ROWS, axis=1).compute(), VALUES[None, ROWS])


def test_a_saved_expression_and_a_proxy_are_refused(path):
    operand = blosc2.asarray(VALUES, urlpath=path, **GRID)
    (operand + 1).save(f"{path}.expression")
    blosc2.Proxy(operand, urlpath=f"{path}.proxy", mode="w")
    for recipe in (f"{path}.expression", f"{path}.proxy"):
        with pytest.raises(SamplingError, match="never evaluated"):
            open_array(recipe)


def test_only_the_wanted_blocks_are_fetched(path):
    values = np.random.default_rng(0).integers(0, 1000, (20_000, 60), "i4")
    array = blosc2.asarray(values, urlpath=path, chunks=(20_000, 60), blocks=(100, 60))
    (task,) = explain(take(path, [5, 12_000]), analyze=True).tasks
    assert task.exec_stats.bytes_read < array.schunk.cbytes / 40


@pytest.mark.parametrize("before", [False, True])
def test_the_gil_switch_is_put_back(path, before):
    blosc2.asarray(VALUES, urlpath=path, **GRID)
    original = blosc2.set_releasegil(before)
    take(path, ROWS, parallelism=3).compute()
    assert blosc2.set_releasegil(original) == before

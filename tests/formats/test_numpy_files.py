"""Members of .npz files and memory maps are sampled without a copy of the whole."""

import os
import sys
import zipfile

import numpy as np
import pytest

from dask_sampling import SamplingError, explain, open_array, take, take_points
from tests.arrays import assert_same, positional
from tests.memory import allocating_under

VALUES = positional((3000, 4), "f8")
ROWS = [99, 0, 41, 41]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what is mapped")


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_compressed_member_streams_once_in_bounded_memory(tmp_path, order):
    values = np.zeros((40_000, 100), order=order)
    values[:, 7] = np.arange(40_000)
    np.savez_compressed(tmp_path / "big.npz", values)
    rows = np.arange(39_999, 0, -97)
    sample = take(tmp_path / "big.npz", rows, parallelism=4)
    with allocating_under(values.nbytes / 2):
        computed = sample.compute(scheduler="sync")
    assert_same(computed, values[rows])
    (task,) = explain(sample, analyze=True).tasks
    assert task.exec_stats.bytes_read < 2 * (tmp_path / "big.npz").stat().st_size + (1 << 17)
    assert "without compression" in repr(explain(take(tmp_path / "big.npz", [0])))


def test_a_stored_member_is_read_by_range(tmp_path):
    np.savez(tmp_path / "arrays.npz", VALUES)
    (task,) = explain(take(tmp_path / "arrays.npz", [5, 2900]), analyze=True).tasks
    assert task.exec_stats.bytes_read < 200


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_members_are_named_as_numpy_names_them(tmp_path, save, http_server):
    path = tmp_path / "arrays.npz"
    save(path, **{"train/x": VALUES, "y": -VALUES, "objects": np.array([{}]), "scalar": 3})
    assert_same(take(open_array(path, "train/x"), ROWS).compute(), VALUES[ROWS])
    assert_same(take(open_array(http_server.url(path), "y.npy"), ROWS).compute(), -VALUES[ROWS])
    for name, message in [
        (None, "more than one array.*'train/x'"),
        ("x", "no dataset 'x'. It has 'train/x'"),
        ("objects", "unpickling"),
        ("scalar", "scalar"),
    ]:
        with pytest.raises(SamplingError, match=message):
            open_array(path, name)


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_other_zip_methods_work(tmp_path, method):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", method) as file, file.open("x.npy", "w") as out:
        np.save(out, VALUES)
    assert_same(take(tmp_path / "a.npz", ROWS).compute(), VALUES[ROWS])


def test_damage_early_in_a_compressed_member_is_caught_by_its_checksum(tmp_path):
    path, noise = tmp_path / "noise.npz", np.random.default_rng(0).integers(0, 256, 99_999, "u1")
    np.savez_compressed(path, noise)
    content = bytearray(path.read_bytes())
    content[content.index(noise[50_000:50_020].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(SamplingError, match=r"noise.npz is corrupt"):
        take(path, [50_000]).compute()


def test_a_rewritten_member_is_looked_up_again(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=VALUES)
    sample = take(tmp_path / "a.npz", ROWS)
    np.savez(tmp_path / "a.npz", first=np.arange(5), x=-VALUES)
    assert_same(sample.compute(), -VALUES[ROWS])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "raw values.bin").write_bytes(bytes(5000) + VALUES.tobytes())
    return tmp_path / "raw values.bin"


def mapped(path, mode="r"):
    return np.memmap(path, VALUES.dtype, mode, offset=5000, shape=VALUES.shape)


@on_linux
def test_contiguous_views_of_a_read_only_map_are_read_by_path(path, cluster):
    whole = mapped(path)
    views = [whole, whole[700:900], whole[900:1100], whole.reshape(100, -1).T, whole.view(">i4")]
    samples = [take(view, ROWS) for view in [*views, np.asarray(whole[5:])]]
    for view, sample in zip([*views, whole[5:]], samples, strict=True):
        assert explain(sample).tasks[0].input_files == (str(path.resolve()),)
        assert_same(sample.compute(), np.array(view[ROWS]))
    assert len({sample.name for sample in samples}) == len(samples)


def test_other_maps_give_their_own_values(path, cluster):
    private, writable, replaced = mapped(path, "c"), mapped(path, "r+"), mapped(path)
    private[41], writable[99] = -1, -2
    path.with_name("new").write_bytes(bytes(path.stat().st_size))
    os.replace(path.with_name("new"), path)
    for view in (private, writable, replaced, mapped(path)[::2], replaced[::-2, 1:], replaced + 1):
        assert_same(take(view, ROWS).compute(), np.array(view[ROWS]))
        assert_same(take_points(view, [41], [2]).compute(), np.array(view[[41], [2]]))
    assert_same(open_array(private[::2]).compute(), np.array(private[::2]))


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_truncated_file_is_an_error_and_no_crash(path, mode):
    whole = mapped(path, mode)
    earlier = [take(whole, [2999]), open_array(whole)]
    os.truncate(path, 6000)
    for sample in [*earlier, take(whole, [2999]), take(whole[::2], [1400])]:
        with pytest.raises(SamplingError, match=r"raw values.bin has been.* truncated"):
            sample.compute()


@on_linux
def test_a_file_replaced_after_opening_is_an_error(path):
    sample = take(mapped(path), ROWS)
    path.with_name("new").write_bytes(bytes(path.stat().st_size))
    os.replace(path.with_name("new"), path)
    with pytest.raises(SamplingError, match="Map it again"):
        sample.compute()


def test_a_writable_map_is_not_copied(tmp_path):
    whole = np.memmap(tmp_path / "big", "f8", "w+", shape=(10**6, 10))
    whole[-1] = 7
    with allocating_under(whole.nbytes / 20):
        computed = take(open_array(whole), [-1]).compute(scheduler="sync")
    assert computed.tolist() == [[7] * 10]

"""The ways in which an HDF5 file's raw bytes can mislead."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import h5py
import hdf5plugin
import numpy as np
import pytest
import tables

from dask_sampling import SamplingError, explain, open_array, take
from tests.arrays import assert_same, positional

VALUES = positional((95, 6))
ROWS = [94, 0, 37, 37, 12]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def write(path, values=VALUES, file=None, **options):
    with h5py.File(path, "w", **(file or {})) as out:
        out.create_dataset("x", data=values, **options)


def assert_reads_as_h5py(path, *, raw, name="x"):
    with h5py.File(path) as file:
        expected = file[name][...]
    rows = np.arange(len(expected))[::-1]
    sample = take(open_array(path, name), rows)
    assert_same(sample.compute(), expected[rows])
    assert_same(open_array(path, name).compute(), expected)
    assert (explain(sample).reason is None) == raw


@pytest.mark.parametrize("options", [{}, {"chunks": (10, 6), "compression": "gzip"}])
def test_unflushed_data_is_read_however_the_file_is_named(path, options):
    write(path, np.zeros_like(VALUES), **options)
    opened_before = open_array(path, "x")
    with h5py.File(path, "r+") as file:
        dataset = file["x"]
        for row in range(len(VALUES)):
            dataset[row] = VALUES[row]
        for array in (dataset, da.from_array(dataset), open_array(path, "x"), opened_before):
            assert_same(take(array, ROWS).compute(), VALUES[ROWS])


def test_unflushed_data_is_read_when_only_the_dataset_holds_the_file_open(path):
    write(path, np.zeros_like(VALUES), chunks=(10, 6))
    darr = open_array(path, "x")
    dataset = h5py.File(path, "r+")["x"]
    dataset[37] = 5
    assert take(darr, [37]).compute().tolist() == [[5] * 6]
    dataset.file.close()


def test_reading_may_flush_a_file_that_is_open_for_writing(path):
    values = positional((4000, 50))
    with h5py.File(path, "w", rdcc_nbytes=1 << 19) as file:
        dataset = file.create_dataset("x", values.shape, "i4", chunks=(50, 50), compression="gzip")
        dataset[...] = values
        copy = file.create_dataset("copy", values.shape, "i4")
        with dask.config.set({"array.chunk-size": "50kB"}):
            da.store(take(dataset, np.arange(4000), parallelism=4), copy)
        assert_same(copy[...], values)


def test_a_file_overwritten_under_an_open_handle_is_an_error(path):
    write(path)
    with h5py.File(path.with_name("new.h5"), "w") as file:
        file["first"], file["x"] = VALUES + 1, -VALUES
    with h5py.File(path) as file:
        sample = take(file["x"], ROWS)
        path.write_bytes(path.with_name("new.h5").read_bytes())
        with pytest.raises(SamplingError, match="while h5py has it open"):
            sample.compute()
    assert_same(sample.compute(), -VALUES[ROWS])


def test_a_name_that_is_not_utf_8_is_read_through_the_handle(path):
    with h5py.File(path, "w") as file:
        file[b"caf\xe9"] = VALUES
    with h5py.File(path) as file:
        assert_same(take(file[b"caf\xe9"], ROWS).compute(), VALUES[ROWS])


def test_external_values_that_are_cut_short_or_out_of_reach_are_errors(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    Path("values.raw").touch()
    write(path, external=[("values.raw", 0, VALUES.nbytes)])
    sample = take(path, ROWS)
    assert_same(sample.compute(), VALUES[ROWS])
    Path("elsewhere").mkdir()
    (-VALUES).tofile("elsewhere/values.raw")
    monkeypatch.chdir("elsewhere")
    with pytest.raises(SamplingError, match="working directory"):
        sample.compute()
    monkeypatch.chdir("..")
    os.truncate("values.raw", 10)
    with pytest.raises(SamplingError, match=r"values\.raw.*changed"):
        sample.compute()


def test_unflushed_data_reaches_a_cluster(path, cluster):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", data=VALUES, chunks=(10, 6), compression="gzip")
        assert_same(take(da.from_array(dataset), ROWS).compute(), VALUES[ROWS])


@pytest.mark.parametrize("options", [{"driver": "core"}, {"driver": "stdio"}, {"swmr": True}])
def test_unusual_handles_are_read_through_h5py(path, options):
    write(path, file={"libver": "latest"})
    with h5py.File(path, "r", **options) as file:
        sample = take(file["x"], ROWS)
        assert_same(sample.compute(), VALUES[ROWS])
        assert "handle" in explain(sample).reason


def test_a_file_object_and_an_anonymous_dataset_are_read_through_h5py(path):
    write(path)
    with open(path, "rb") as stream, h5py.File(stream) as file:
        assert_same(take(file["x"], ROWS).compute(), VALUES[ROWS])
    with h5py.File(path, "r+") as file:
        replaced = file["x"]
        del file["x"]
        file["x"] = VALUES + 1
        assert_same(take(replaced, ROWS).compute(), VALUES[ROWS])
        assert_same(take(file.create_dataset(None, data=-VALUES), ROWS).compute(), -VALUES[ROWS])


def test_a_handle_keeps_its_own_file_when_the_path_leads_elsewhere(tmp_path, monkeypatch):
    for folder, values in (("a", VALUES), ("b", -VALUES)):
        (tmp_path / folder).mkdir()
        write(tmp_path / folder / "data.h5", values)
    monkeypatch.chdir(tmp_path / "a")
    with h5py.File("data.h5") as file:
        monkeypatch.chdir(tmp_path / "b")
        assert_same(take(file["x"], ROWS).compute(), VALUES[ROWS])
        os.replace(tmp_path / "b/data.h5", tmp_path / "a/data.h5")
        assert_same(take(file["x"], ROWS).compute(), VALUES[ROWS])


@pytest.mark.parametrize("locking", [False, True, "best-effort"])
def test_a_file_that_is_open_with_another_locking_setting_opens(path, locking):
    write(path, compression="lzf")
    with h5py.File(path, "r", locking=locking):
        assert_same(take(open_array(path, "x"), ROWS).compute(), VALUES[ROWS])


@pytest.mark.parametrize("options", [{}, {"compression": "lzf"}, {"compression": "gzip"}])
def test_no_handle_outlives_a_sample(path, options):
    write(path, file={"libver": "latest"}, **options)
    sample = take(open_array(path), ROWS)
    sample.compute()
    write(path, -VALUES)
    assert_same(sample.compute(), -VALUES[ROWS])


def test_a_closed_handle_is_a_clear_error(path):
    write(path)
    with h5py.File(path) as file:
        darr = da.from_array(file["x"])
    with pytest.raises(SamplingError, match="closed"):
        take(darr, ROWS)


def test_a_filter_skipped_on_some_chunks_is_honoured(path):
    write(path, chunks=(10, 6), compression="gzip", shuffle=True)
    with h5py.File(path, "r+") as file:
        shuffled = VALUES[10:20].view("u1").reshape(-1, 4).T.tobytes()
        file["x"].id.write_direct_chunk((10, 0), shuffled, filter_mask=2)
        file["x"].id.write_direct_chunk((30, 0), VALUES[30:40].tobytes(), filter_mask=3)
        assert_same(file["x"][...], VALUES)
    assert_reads_as_h5py(path, raw=True)


@pytest.mark.parametrize("codec", [hdf5plugin.Blosc(), hdf5plugin.Blosc2()])
def test_blosc_chunks_that_would_not_shrink_or_are_all_zeros_are_right(path, codec):
    values = positional((400, 50))
    values[100:200] = np.random.default_rng(0).integers(-(2**31), 2**31, (100, 50))
    values[200:300] = 0
    write(path, values, chunks=(100, 50), **codec)
    assert_reads_as_h5py(path, raw=True)


def test_a_blosc2_frame_that_claims_gigabytes_is_refused(path):
    write(path, positional((400, 50)), chunks=(100, 50), **hdf5plugin.Blosc2())
    with h5py.File(path, "r+") as file:
        frame = file["x"].id.read_direct_chunk((100, 0))[1]
        file["x"].id.write_direct_chunk((100, 0), frame[:30] + (10**10).to_bytes(8) + frame[38:])
    with pytest.raises(SamplingError, match="declares far more"):
        take(path, [150]).compute()


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("written", [False, True])
@pytest.mark.parametrize("fill", [{}, {"fillvalue": -7}, {"fillvalue": -7, "fill_time": "never"}])
def test_chunks_never_written_read_as_in_h5py(path, libver, written, fill):
    with h5py.File(path, "w", libver=libver) as file:
        dataset = file.create_dataset("x", (95, 6), ">i4", chunks=(10, 4), compression=1, **fill)
        if written:
            dataset[30:50, :4] = VALUES[30:50, :4]
    assert_reads_as_h5py(path, raw=True)


def test_an_unwritten_dataset_behind_a_user_block_reads_as_its_fill_value(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("x", (4, 2), "i1", fillvalue=9)
    assert_reads_as_h5py(path, raw=False)


def test_a_dataset_that_shrank_and_grew_has_fill_values_where_it_grew(path):
    write(path, positional((900, 9)), chunks=(2, 2), maxshape=(None, None), fillvalue=3)
    with h5py.File(path, "r+") as file:
        file["x"].resize((301, 5))
        file["x"].resize((500, 7))
    assert_reads_as_h5py(path, raw=True)


def test_edge_chunks_that_skip_the_filters_are_read_by_h5py(path):
    try:
        set_chunk_options = ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts
    except (AttributeError, OSError):
        pytest.skip("this build of h5py does not expose the HDF5 library")
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk((10, 6))
    creation.set_shuffle()
    assert set_chunk_options(ctypes.c_int64(creation.id), ctypes.c_uint(2)) >= 0
    with h5py.File(path, "w") as file:
        space = h5py.h5s.create_simple(VALUES.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I32LE, space, creation))[...] = (
            VALUES
        )
    assert_reads_as_h5py(path, raw=False)


PADDED = np.dtype(
    {"names": ["a", "b"], "formats": [">i2", "f8"], "offsets": [0, 5], "itemsize": 16}
)


@pytest.mark.parametrize("options", [{}, {"chunks": (7,), "compression": "gzip", "shuffle": True}])
@pytest.mark.parametrize(
    ("values", "raw"),
    [
        (positional((20,), PADDED), True),
        (positional((20,), [("a", "f4", (2, 3)), ("b", "S5")]), True),
        (positional((20,), "S6"), True),
        (positional((20,), h5py.enum_dtype({"a": 1}, "i2")), True),
        (np.array([f"r{row}é" for row in range(20)], h5py.string_dtype()), False),
    ],
)
def test_types_beyond_numbers(path, values, raw, options):
    write(path, values, **options)
    assert_reads_as_h5py(path, raw=raw)


@pytest.mark.parametrize("options", [{}, {"chunks": (7,), "compression": "gzip"}])
def test_an_array_type_adds_axes(path, options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (95,), ("i4", (6,)), **options)[...] = VALUES
    assert_reads_as_h5py(path, raw=True)
    assert_same(take(open_array(path), [5, 1], axis=1).compute(), VALUES[:, [5, 1]])


def test_integers_of_reduced_precision_are_converted_by_h5py(path):
    kind = h5py.h5t.STD_I32LE.copy()
    kind.set_precision(20)
    kind.set_offset(5)
    with h5py.File(path, "w") as file:
        space = h5py.h5s.create_simple(VALUES.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", kind, space))[...] = -VALUES
    assert_reads_as_h5py(path, raw=False)


@pytest.mark.parametrize("library", ["zlib", "blosc:lz4", "blosc2:zstd"])
def test_pytables_arrays(path, library):
    with tables.open_file(path, "w") as file:
        filters = tables.Filters(5, library)
        file.create_earray(
            "/", "x", obj=positional((3000, 40)), filters=filters, chunkshape=(900, 40)
        )
    assert_reads_as_h5py(path, raw=True)


def test_a_layout_message_in_a_continued_header_is_found(path):
    for libver in ("earliest", "v108"):
        with h5py.File(path, "w", libver=(libver, "latest")) as file:
            dataset = file.create_dataset("x", data=VALUES, chunks=(10, 6))
            file["after"] = 1
            dataset.attrs.update({f"note{index}": np.zeros(index * 9 + 1) for index in range(7)})
        assert_reads_as_h5py(path, raw=True)


def test_h5py_reads_when_the_object_header_cannot_be_located(path, monkeypatch):
    write(path, chunks=(10, 6))
    monkeypatch.delattr(h5py.h5g, "get_objinfo")
    assert_reads_as_h5py(path, raw=False)


def test_the_tree_search_finds_what_hdf5_lists_and_reads_little_of_it(path):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", (30_000, 3), "i1", chunks=(1, 1))
        dataset[:, 2], dataset[100::2, 0] = positional((30_000,), "i1"), 2
        expected = dataset[...]
    assert_same(open_array(path).compute(), expected)
    (task,) = explain(take(path, [5, 20_000]), analyze=True).tasks
    assert task.exec_stats.bytes_read < path.stat().st_size / 50


def bytes_read_by_this_thread():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts what h5py reads")
def test_a_large_modern_index_is_never_listed(path):
    values = positional((10_001, 2), "i1")
    write(path, values, file={"libver": "latest"}, chunks=(1, 1), compression="gzip")
    sample, before = take(path, [10_000, 5]), bytes_read_by_this_thread()
    assert_same(sample.compute(scheduler="sync"), values[[10_000, 5]])
    assert bytes_read_by_this_thread() - before < path.stat().st_size / 5
    assert explain(sample).reason is None
    assert_same(open_array(path)[-500:].compute(), values[-500:])


def test_a_virtual_source_that_has_gone_is_an_error_and_not_fill_values(path):
    part = path.with_name("part.h5")
    write(part)
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    layout[:] = h5py.VirtualSource(part.name, "x", VALUES.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    sample = take(path, ROWS)
    write(part, VALUES[:5])
    with pytest.raises(SamplingError, match=r"part\.h5"):
        sample.compute()
    part.unlink()
    with pytest.raises(SamplingError, match=r"part\.h5.*gone"):
        sample.compute()


def test_threads_share_structs_with_a_variable_length_field(path):
    values = np.array(
        [(row, str(row)) for row in range(400)], [("a", "i4"), ("b", h5py.string_dtype())]
    )
    write(path, values, chunks=(10,))
    expected = [(row, str(row).encode()) for row in range(0, 400, 21)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            samples = pool.map(
                lambda _: take(path, range(0, 400, 21), parallelism=8).compute(), range(20)
            )
            assert all(sample.tolist() == expected for sample in samples)
    finally:
        sys.setswitchinterval(interval)
    write(path)  # refused if a handle were left open


def test_a_missing_plugin_names_the_extra(path):
    write(path, **hdf5plugin.LZ4())
    program = (
        "import sys; sys.modules['hdf5plugin'] = None\n"
        "from dask_sampling import open_array; open_array(sys.argv[1])"
    )
    root = Path(__file__).parents[3]
    run = subprocess.run(
        [sys.executable, "-c", program, path], capture_output=True, text=True, cwd=root
    )
    assert "dask-sampling[hdf5plugin]" in run.stderr.splitlines()[-1]

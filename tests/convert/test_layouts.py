"""Chunks, shards and codecs; the work that they take; and the report."""

import io
import sys

import dask
import h5py
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, ZstdCodec

from dask_sampling import SamplingError, explain, hdf5_to_zarr, open_array, take
from dask_sampling.convert import contents, plan, running
from dask_sampling.formats.hdf5.dataset import Hdf5Source
from dask_sampling.opening.arrays import open_source
from tests.arrays import assert_same, positional
from tests.convert.stores import SMALL, VALUES, read, read_with_tensorstore, source_in
from tests.memory import allocating_under


def test_the_default_layout_samples_by_raw_reads_of_small_chunks(tmp_path, target, zarr_format):
    rows = positional((5000, 100), "f4")
    hdf5_to_zarr(source_in(tmp_path, rows), target, zarr_format=zarr_format)
    array = zarr.open_array(target, path="x", mode="r")
    expected = {3: ((40, 100), (5000, 100)), 2: ((1310, 100), None)}[zarr_format]
    assert (array.chunks, array.shards) == expected
    sample = take(open_array(target, "x"), [4999, 3, 2000])
    assert (explain(sample).path, explain(sample).reason) == ("direct", None)
    assert_same(sample.compute(), rows[[4999, 3, 2000]])


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [((2, 256, 256), (1, 64, 64)), ((2, 100, 100, 3), (1, 34, 34, 3)), ((3, 5000), (1, 2500))],
)
def test_long_rows_are_cut_into_small_even_tiles(tmp_path, target, shape, chunks):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["x"] = positional(shape, "f4")
    assert hdf5_to_zarr(tmp_path / "in.h5", target).arrays[0].chunks == chunks
    assert_same(read_with_tensorstore(target / "x"), positional(shape, "f4"))


def test_zarr_opens_only_a_few_of_many_tiny_arrays(tmp_path, target, monkeypatch):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        for length in range(1, 21):
            file[f"n{length}"], file[f"t{length}"] = np.arange(length), "é" * length
    real, opened = zarr.Array.from_dict, []
    monkeypatch.setattr(zarr.Array, "from_dict", lambda *args: opened.append(args) or real(*args))
    assert hdf5_to_zarr(tmp_path / "in.h5", target).verified
    assert 0 < len(opened) <= 4
    assert (read(target, "n20").tolist(), read(target, "t20").item()) == ([*range(20)], "é" * 20)


@pytest.mark.parametrize(
    ("options", "chunks", "shards"),
    [
        ({"layout": "keep"}, (50, 7), None),
        ({"layout": "keep", "shards": 200}, (50, 7), (200, 7)),
        ({"layout": "keep", "chunks": (8, 2)}, (8, 2), None),
        ({"chunks": 100}, (100, 7), (600, 7)),
        ({"chunks": (64, 2), "shards": (128, -1)}, (64, 2), (128, 8)),
        ({"shards": (599, 7)}, (1, 7), (599, 7)),
        ({"chunks": {"/x": (-1, 1)}}, (600, 1), (600, 7)),
        ({"chunks": (10**9, 10**9)}, (600, 7), None),
        ({"chunks": np.int64(33), "zarr_format": 2}, (33, 7), None),
    ],
)
def test_layout_chunks_and_shards_are_followed(source, target, options, chunks, shards):
    hdf5_to_zarr(source, target, **options)
    array = zarr.open_array(target, path="x", mode="r")
    assert (array.chunks, array.shards) == (chunks, shards)
    assert_same(read_with_tensorstore(target / "x"), VALUES)


@settings(max_examples=25)
@given(st.data())
def test_zarr_and_tensorstore_read_any_grid_from_any_chunks(tmp_path_factory, data):
    ndim = data.draw(st.integers(1, 3))
    shape, stored, chunks, counts = (
        data.draw(st.tuples(*[st.integers(low, high)] * ndim))
        for low, high in ((5, 9), (1, 5), (2, 5), (1, 3))
    )
    folder, expected = tmp_path_factory.mktemp("grid"), positional(shape, "i2")
    expected[:3] = 0
    with h5py.File(folder / "in.h5", "w") as file:
        file.create_dataset("x", shape, "i2", chunks=stored)[3:] = expected[3:]
    with dask.config.set({"array.chunk-size": data.draw(st.integers(100, 2000))}):
        options = {"chunks": chunks, "shards": plan.times(counts, chunks), "verify": False}
        hdf5_to_zarr(folder / "in.h5", folder / "out", **options)
    assert_same(read(folder / "out"), expected)
    assert_same(read_with_tensorstore(folder / "out/x"), expected)


@pytest.mark.parametrize(
    ("compressors", "name"),
    [
        (None, None),
        ("gzip", "gzip"),
        ("lz4", "blosc"),
        (ZstdCodec(level=2), "zstd"),
        ([BloscCodec(cname="lz4", shuffle="bitshuffle")], "blosc"),
        (numcodecs.Blosc(shuffle=-1), "blosc"),
        ({"name": "gzip", "configuration": {"level": 1}}, "gzip"),
    ],
)
def test_compressors_of_either_library_work_in_either_format(
    source, target, zarr_format, compressors, name
):
    hdf5_to_zarr(source, target, compressors=compressors, zarr_format=zarr_format, chunks=200)
    array = zarr.open_array(target, path="x", mode="r")
    found = [type(codec).__name__.lower().removesuffix("codec") for codec in array.compressors]
    assert found == [name] * bool(name) + ["crc32c"] * (zarr_format == 3)
    assert_same(array[...], VALUES)
    assert_same(read_with_tensorstore(target / "x"), VALUES)


def test_a_checksum_can_follow_a_compressor(source, target):
    hdf5_to_zarr(source, target, compressors=[GzipCodec(), Crc32cCodec()], **SMALL)
    assert_same(read_with_tensorstore(target / "x"), VALUES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "fast"}, "layout must be"),
        ({"zarr_format": 4}, "zarr_format must be"),
        ({"zarr_format": 2, "shards": 10}, "no shards"),
        ({"chunks": 0}, "positive"),
        ({"chunks": (1.5, 2)}, "whole numbers"),
        ({"chunks": (1, 2, 3)}, "3 axes"),
        ({"chunks": {"y": 2}}, "'y'.*'x'"),
        ({"chunks": 7, "shards": 10}, "no multiple"),
        ({"compressors": "zip"}, "'zstd'"),
        ({"compressors": numcodecs.Pickle()}, "cannot be used"),
        ({"compressors": ["gzip", "zstd"], "zarr_format": 2}, "one compressor"),
        ({"dataset": "y"}, "no group or dataset 'y'.*'x'"),
        ({"dataset": 3}, "dataset must be"),
        ({"storage_options": "anon"}, "storage_options must be"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(source, target, options, message):
    with pytest.raises(SamplingError, match=message):
        hdf5_to_zarr(source, target, **options)
    assert not target.exists()


def test_a_source_that_is_missing_or_no_hdf5_is_refused(tmp_path, target):
    np.save(tmp_path / "a.npy", VALUES)
    with pytest.raises(SamplingError, match="not an HDF5 file"):
        hdf5_to_zarr(tmp_path / "a.npy", target)
    with pytest.raises(FileNotFoundError, match=r"gone\.h5"):
        hdf5_to_zarr(tmp_path / "gone.h5", target)
    assert not target.exists()


@pytest.fixture
def columns(tmp_path):
    with h5py.File(tmp_path / "columns.h5", "w") as file:
        rows = positional((50_000, 40), "f4")
        file.create_dataset("x", data=rows, chunks=(50_000, 1), compression="gzip", shuffle=True)
    return tmp_path / "columns.h5"


@pytest.mark.parametrize(("budget", "passes"), [("8MB", 1), ("2MB", 4)])
def test_columns_are_decoded_as_often_as_the_memory_bound_forces(
    columns, target, monkeypatch, budget, passes
):
    real, widths = Hdf5Source.read_box, []

    def counting(self, box):
        widths.append(box[1].stop - box[1].start)
        return real(self, box)

    monkeypatch.setattr(Hdf5Source, "read_box", counting)
    with dask.config.set({"array.chunk-size": budget}):
        hdf5_to_zarr(columns, target, shards=2500)
    assert sum(widths) == 40 * passes
    assert_same(read_with_tensorstore(target / "x"), positional((50_000, 40), "f4"))


def test_a_tile_of_tall_chunks_never_holds_the_whole_array(columns, monkeypatch):
    monkeypatch.setattr(contents, "_READ_BYTES", 200_000)
    with h5py.File(columns) as file:
        expected = file["x"][-1000:]
    reader = contents.DatasetValues(open_source(columns, "x"))
    with allocating_under(50_000 * 40 * 4 / 3):
        found = reader.read((slice(49_000, 50_000), slice(0, 40)))
    assert_same(found, expected)


def test_the_report_has_the_true_sizes(source, target):
    report = hdf5_to_zarr(source, target, **SMALL)
    (array,) = report.arrays
    on_disk = sum(path.stat().st_size for path in (target / "x/c").rglob("*") if path.is_file())
    assert (array.path, array.shape, array.nbytes) == ("x", VALUES.shape, VALUES.nbytes)
    assert array.stored_bytes == report.target_bytes == on_disk
    with h5py.File(source) as file:
        assert report.source_bytes == file["x"].id.get_storage_size()
    assert "Copied 1 array and 1 group, skipped 0" in str(report)
    assert "<td>(100, 7)</td>" in report._repr_html_()


@pytest.mark.parametrize("on_cluster", [False, True])
@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_on_a_terminal_only(
    source, target, six_tasks, monkeypatch, capsys, request, terminal, on_cluster
):
    if on_cluster:
        request.getfixturevalue("cluster")
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(running, "_PROGRESS_FROM_BYTES", 1)
    monkeypatch.setattr(running, "_TASKS_IN_GRAPH", 4)
    monkeypatch.setenv("TERM", "xterm")
    hdf5_to_zarr(source, target, **SMALL)
    assert ("16.8/16.8 kB" in stderr.getvalue()) if terminal else not stderr.getvalue()
    assert not capsys.readouterr().out
    assert_same(read(target), VALUES)


def test_long_strings_get_chunks_by_their_weight(tmp_path, target):
    texts = [f"{row:5}" * 1000 for row in range(20)]
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["x"] = texts
    assert hdf5_to_zarr(tmp_path / "in.h5", target).arrays[0].chunks == (3,)
    assert read(target).tolist() == texts

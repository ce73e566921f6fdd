"""Lists and globs join along axis 0, in natural order, and a sample reads only what it touches."""

import pickle
import resource

import dask
import fsspec
import h5py
import numpy as np
import psutil
import pytest

from dask_sampling import SamplingError, explain, open_array, take
from tests.arrays import assert_same, positional
from tests.catalogue import LAYOUTS
from tests.matrices import sparse_values, write_sparse

VALUES = positional((60, 3))
ROWS = [59, 0, 19, 20, 20, 41]


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / f"part{number}.npy" for number in (1, 2, 10)]
    for path, part in zip(paths, np.split(VALUES, 3), strict=True):
        np.save(path, part)
    return paths


def found(source):
    darr = open_array(source)
    (task,) = explain(take(darr, np.arange(len(darr)), parallelism=1)).tasks
    return list(task.input_files)


def test_a_glob_sorts_naturally_and_a_list_keeps_its_order(paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for pattern in ("part*.npy", "par?[12]*", "**/*.npy", f"file://{tmp_path}/*"):
        assert_same(open_array(pattern).compute(), VALUES)
    listed = (paths[2], "part[12].npy", paths[2])
    assert_same(open_array(listed).compute(), VALUES[np.r_[40:60, :60]])


def test_folders_sort_naturally_before_their_files_do(tmp_path):
    names = ["run2/9", "run2/010", "run2-b/1", "run10/1"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        LAYOUTS["npy"].write(tmp_path / name, VALUES, (9, 3))
    assert found(tmp_path / "*" / "*") == [str(tmp_path / name) for name in names]


def test_brackets_in_what_exists_are_no_glob(tmp_path, monkeypatch):
    folder = tmp_path / "run[1]"
    folder.mkdir()
    np.save(folder / "a[1].npy", VALUES)
    np.save(folder / "a1.npy", -VALUES)
    assert_same(open_array(folder / "a[1].npy").compute(), VALUES)
    monkeypatch.chdir(folder)
    assert found("*.npy") == [str(folder / "a1.npy"), str(folder / "a[1].npy")]


def test_a_query_and_an_ipv6_host_are_no_glob(paths, http_server):
    assert_same(open_array(http_server.url(paths[0]) + "?key=*[1]").compute(), VALUES[:20])
    for name, is_glob in [("absent.h5", False), ("[ab]sent.h5", True)]:
        with pytest.raises(FileNotFoundError) as caught:
            open_array(f"memory://[::1]:80/{name}")
        assert ("as a glob" in str(caught.value)) == is_glob


def test_urls_can_be_listed_and_globbed(paths, http_server):
    assert_same(take([http_server.url(path) for path in paths], ROWS).compute(), VALUES[ROWS])
    http_server.folders = "page"
    assert_same(take(http_server.url() + "part*.npy", ROWS).compute(), VALUES[ROWS])
    memory, folder = fsspec.filesystem("memory"), f"memory://{paths[0].parent.name}"
    try:
        for path in paths:
            memory.pipe(f"{folder}/{path.name}", path.read_bytes())
        assert_same(take(f"{folder}/part*.npy", ROWS).compute(), VALUES[ROWS])
        memory.pipe(f"{folder}/part[1].npy", paths[2].read_bytes())
        assert_same(open_array(f"{folder}/part[1].npy").compute(), VALUES[40:])
    finally:
        memory.rm(folder, recursive=True)


def test_a_glob_on_s3_finds_files_and_stores(s3, tmp_path):
    for number, name, part in [(2, "zarr3-zstd", VALUES[:25]), (10, "npy", VALUES[25:])]:
        LAYOUTS[name].write(tmp_path / f"part{number}", part, (10, 3))
        s3.upload(tmp_path / f"part{number}")
    darr = open_array(s3.url("part*"), storage_options=s3.options)
    assert_same(take(darr, ROWS).compute(), VALUES[ROWS])
    with pytest.raises(FileNotFoundError, match="matches no file"):
        open_array(s3.url("other*"), storage_options=s3.options)


def test_open_arrays_and_empty_files_join_too(paths, tmp_path):
    np.save(tmp_path / "empty.npy", VALUES[:0])
    with h5py.File(tmp_path / "open.h5", "w") as file:
        file["x"] = VALUES[20:40]
        entries = [paths[0], tmp_path / "empty.npy", file["x"], np.load(paths[2], mmap_mode="r")]
        assert_same(take(entries, ROWS).compute(), VALUES[ROWS])
    assert open_array([tmp_path / "empty.npy"] * 2).shape == (0, 3)


@pytest.mark.parametrize(
    "odd", [VALUES[:, :2], VALUES.astype("f4"), VALUES.astype(">i4"), VALUES[0]]
)
def test_files_that_differ_are_both_named(paths, odd):
    np.save(paths[2], odd)
    with pytest.raises(ValueError, match=r"part1.npy has rows .* but .*part10.npy has rows"):
        open_array(paths)


def test_sparse_and_dense_files_do_not_join(paths, tmp_path):
    write_sparse(tmp_path / "cells.h5", sparse_values((5, 3), "i4"))
    with pytest.raises(SamplingError, match=r"cells.h5 has sparse rows"):
        open_array([paths[0], tmp_path / "cells.h5"])


def test_what_names_no_file_is_an_error(paths, tmp_path):
    for source, message in [
        (tmp_path / "other*.npy", r"other\*.npy .* matches no file"),
        ([paths[0], tmp_path / "gone.npy"], "gone.npy does not exist"),
        ([], "empty list"),
        ([1, 2], "holds a int"),
        ([VALUES, VALUES], "holds a ndarray"),
    ]:
        with pytest.raises(SamplingError, match=message):
            open_array(source)
    with pytest.raises(KeyError, match="single array, with no 'x'"):
        open_array(paths, "x")


def test_a_sample_needs_only_the_files_that_it_touches(paths):
    darr = open_array(paths)
    paths[1].unlink()
    sample = take(darr, [59, 3], parallelism=2)
    assert_same(sample.compute(), VALUES[[59, 3]])
    files = [task.input_files for task in explain(sample).tasks]
    assert files == [(str(paths[0]),), (str(paths[2]),)]
    with pytest.raises(FileNotFoundError, match=r"part2.npy"):
        take(darr, [25]).compute()


def test_dask_blocks_end_where_files_and_chunks_do(tmp_path):
    for number, length in enumerate([25, 35]):
        LAYOUTS["hdf5-gzip"].write(tmp_path / str(number), VALUES[:length], (7 + number, 3))
    with dask.config.set({"array.chunk-size": VALUES[:16].nbytes}):
        assert open_array(tmp_path / "*").chunks[0] == (14, 11, 16, 16, 3)


def test_a_thousand_files_need_few_descriptors_and_a_task_carries_only_its_own(tmp_path):
    values = positional((2000, 3))
    for number, part in enumerate(np.split(values, 1000)):
        if number % 10:
            np.save(tmp_path / f"part{number}.npy", part)
        else:
            with h5py.File(tmp_path / f"part{number}.h5", "w") as file:
                file["x"] = part
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 50, limits[1]))
    try:
        darr = open_array(tmp_path / "part*", "x")
        assert_same(take(darr, np.arange(1, 2000, 2)).compute(), values[1::2])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(pickle.dumps(take(darr, [5, 1999]))) < 4000
